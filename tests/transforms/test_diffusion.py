import numpy as np
import optax
import pytest

import decentjax as dj
from decentjax.mixers import _needs
from tests.helpers import assert_close
from tests.transforms.quadratic import heavy_ball, problem, run_all

T = dj.topology


def test_equals_the_papers_form_from_different_starts_and_loses_the_bias(x64):
    start, target = problem(6)
    graphs = {"star": T.star(6), "machines": T.hierarchical(T.ring(3), 2), "all": T.complete(6)}
    rules = {name: dj.exact_diffusion(graph, optax.sgd(0.1, 0.5)) for name, graph in graphs.items()}
    rules["plain"] = dj.neighbor_average(T.star(6), optax.sgd(0.1, 0.5))
    ours = run_all(rules, start, target, 600)
    for name, graph in graphs.items():
        x, before, step = start, start, heavy_ball(0.1, 0.5)
        for result in ours[name][:20]:
            adapted = x + step(x - target)
            x, before = (np.eye(6) + graph.matrix()) / 2 @ (adapted + x - before), adapted
            assert_close(result, x, atol=1e-12)
        assert np.abs(ours[name][-1] - target.mean(0)).max() < 1e-10
    assert np.abs(ours["plain"][-1] - target.mean(0)).max() > 0.1


def test_does_not_drift_in_float32():
    start, target = (100 + problem(6)).astype(np.float32)
    ours = run_all({"": dj.exact_diffusion(T.ring(6), optax.sgd(0.01))}, start, target, 100_000)
    assert np.abs(ours[""][-1] - target.mean(0)).max() < 0.002


def test_a_directed_graph_on_which_it_diverges_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="drives the workers apart"):
        dj.exact_diffusion(T.exponential(16), optax.sgd(0.001))
    monkeypatch.setattr(_needs, "_drives_apart", lambda *_: False)
    tx = dj.exact_diffusion(T.exponential(16), optax.sgd(0.001))
    assert np.abs(run_all({"": tx}, *problem(16), 500)[""][-1]).max() > 1000


def test_other_doubtful_and_hopeless_graphs():
    with pytest.raises(ValueError, match="drives the workers apart"):
        dj.exact_diffusion(T.base_graph(9), optax.sgd(0.1))
    with pytest.warns(UserWarning, match="disconnected"):
        dj.exact_diffusion(T.from_matrix(np.eye(2)), optax.sgd(0.1))
    lopsided = np.array([[0.5, 0.5], [0.25, 0.75]])
    with pytest.raises(ValueError, match="doubly stochastic"):
        dj.exact_diffusion(T.from_matrix(lopsided), optax.sgd(0.1))
    with pytest.raises(ValueError, match=r"rows sum to 1.*push_sum"):
        dj.exact_diffusion(T.from_matrix(lopsided.T), optax.sgd(0.1))

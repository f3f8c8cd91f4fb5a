import functools

import numpy as np
import optax
import pytest

import decentjax as dj
from decentjax.mixers import _needs
from tests.helpers import assert_close
from tests.transforms.quadratic import problem, run_all

T = dj.topology
N = 6


def replay(graph, rate, momentum, decay, nesterov=False):
    (x, target), m, result = problem(N), 0.0, []
    for t in range(12):
        grads = x - target
        direction = grads + momentum * m
        direction = grads + momentum * direction if nesterov else direction
        new = graph.matrix(t) @ (x - rate(t) * direction)
        m = decay * m + (1 - decay) * (x - new) / rate(t) if rate(t) else m
        x = new
        result.append(x)
    return np.array(result)


def halved(tx):
    return optax.GradientTransformation(tx.init, functools.partial(tx.update, lr_scale=0.5))


def test_follows_the_dense_rule(x64):
    ring, varying = T.ring(N), T.one_peer_exponential(N)

    def warm_up(step):
        return step / 64

    damped = optax.chain(optax.sgd(0.2), dj.damping.scale_by_damper())
    rules = {
        "plain": dj.quasi_global_momentum(ring, 0.1),
        "schedule": dj.quasi_global_momentum(varying, warm_up, 0.8, decay=0.5, nesterov=True),
        "optimizer": dj.quasi_global_momentum(ring, optax.sgd(0.1)),
        "lr_scale": halved(dj.quasi_global_momentum(ring, 0.2)),
        "damped optimizer": halved(dj.quasi_global_momentum(ring, damped)),
    }
    expected = dict.fromkeys(rules, replay(ring, lambda t: 0.1, 0.9, 0.9))
    expected["schedule"] = replay(varying, warm_up, 0.8, 0.5, nesterov=True)
    assert_close(run_all(rules, *problem(N), 12), expected, atol=1e-10)


def test_a_graph_on_which_momentum_drives_the_workers_apart_is_refused(monkeypatch):
    for graph in (
        T.ring(8, "forward"),
        T.ring(16, "forward"),
        T.shift_one(16),
        T.from_matrix([[0.01, 0.99], [0.99, 0.01]]),
    ):
        with pytest.raises(ValueError, match="drives the workers apart"):
            dj.quasi_global_momentum(graph, 0.1)
    for graph in (T.ring(200), T.ring(4, "forward"), T.base_graph(17), T.complete(4), T.ring(1)):
        dj.quasi_global_momentum(graph, 0.1)
    dj.quasi_global_momentum(T.ring(16, "forward"), 0.1, momentum=0)
    monkeypatch.setattr(_needs, "_drives_apart", lambda *_: False)
    tx = dj.quasi_global_momentum(T.ring(16, "forward"), 1e-4)
    assert np.abs(run_all({"": tx}, *problem(16), 300)[""][-1]).max() > 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": -1}, "learning_rate must be at least 0"),
        ({"momentum": 1.5}, "momentum must be at most 1"),
        ({"decay": float("nan")}, "decay must be finite"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        dj.quasi_global_momentum(T.ring(4), **{"learning_rate": 0.1} | options)

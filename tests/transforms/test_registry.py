import re

import jax
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import assert_close, mapped, place
from tests.transforms.common import pull_to, trajectory
from tests.transforms.named import RULES, START, STEPS, TARGET, N, expected, named
from tests.transforms.quadratic import problem, run_all

T, SGD = dj.topology, optax.sgd(0.1)


def program(tx):
    """The traced step and its constants: cheaper to compare than compiled runs."""
    x = np.ones((N, 12, 12), np.float32), np.ones((N, 3), np.float32)
    traced = jax.make_jaxpr(jax.vmap(lambda x: tx.update(x, tx.init(x), x), axis_name="workers"))(x)
    return str(traced.jaxpr), [np.asarray(constant).tolist() for constant in traced.consts]


@pytest.mark.parametrize("name", dj.algorithm_names())
def test_each_name_is_what_the_docs_say(name, x64):
    run = mapped(lambda *a: trajectory(named(name), pull_to, *a, STEPS), N, "vmap")
    # A few entries of choco round the other way.
    assert_close(run(START, TARGET), expected(name), 1e-3 if name == "choco" else 1e-6)
    for n in (1, 2, 7):
        assert isinstance(named(name, n), optax.GradientTransformationExtraArgs)


def test_every_algorithm_has_a_name():
    parts = {"accumulate", "drop_nonfinite", "by_name", "algorithm_names", "metered", "rebase"}
    parts |= {"share_state", "rule"}
    functions = set(dj.__all__) & set(vars(dj.transforms))
    assert functions - parts <= set(dj.algorithm_names()) == set(RULES)


def test_options_replace_the_defaults():
    pairs = [
        (named("neighbor_allreduce", topology="star", mode="adapt_then_combine"), T.star(N)),
        (named("neighbor_average", np.int64(N), topology=T.ring(N)), T.ring(N)),
    ]
    for tx, graph in pairs:
        assert program(tx) == program(dj.neighbor_average(graph, SGD))
    plain = dj.local_sgd(SGD, 2, topology=T.ring(N))
    assert program(named("diloco", every=2, outer=None, topology="ring")) == program(plain)


def test_global_and_hierarchical_averages_follow_the_dense_rules(x64):
    (start, target), ring, mean = problem(6), T.ring(6).matrix(), np.full((6, 6), 1 / 6)
    machines = np.kron(T.ring(3, "forward").matrix(), np.full((2, 2), 0.5))
    rules = {
        "parameter_allreduce": {},
        "gossip_pga": {"global_every": 3},
        "hierarchical_neighbor_allreduce": {"local_size": 2, "topology": T.ring(3, "forward")},
    }
    dense = {
        "parameter_allreduce": lambda t, x, u: mean @ x + u,
        "gossip_pga": lambda t, x, u: (mean if t % 3 == 2 else ring) @ (x + u),
        "hierarchical_neighbor_allreduce": lambda t, x, u: machines @ x + u,
    }
    ours = run_all({k: named(k, 6, **v) for k, v in rules.items()}, start, target, 7)
    for name, rule in dense.items():
        x = start
        for t, result in enumerate(ours[name]):
            x = rule(t, x, -0.1 * (x - target))
            assert_close(result, x, atol=1e-12)


def test_a_machines_mean_crosses_to_the_next_machine_once():
    size, graph = 1200, T.ring(4, "forward")
    tx = named("hierarchical_neighbor_allreduce", 8, local_size=2, topology=graph)
    step = place(8, "one_a_device").map(lambda x: tx.update(x, tx.init(x), x)[0])
    text = step.lower(np.ones((8, size), np.float32)).compile().as_text()
    crossing = 0
    for line in text.splitlines():
        if found := re.search(r"f32\[([\d,]+)\]\S* collective-permute\(.*pairs=(\S+\}\})", line):
            pairs = np.array(re.findall(r"\{(\d),(\d)\}", found[2]), int) // 2
            elements = np.prod([int(length) for length in found[1].split(",")])
            crossing += elements * (pairs[:, 0] != pairs[:, 1]).sum()
        elif re.search(r" (all-\w+|all-to-all|reduce-scatter)\(", line):
            assert "replica_groups={{0,1},{2,3},{4,5},{6,7}}" in line
    assert crossing == 4 * size


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: named("gossip"), ValueError, "name must be one of 'allreduce', .*got 'gossip'"),
        (lambda: named("async"), ValueError, "dj.BackgroundAverage"),
        (lambda: named("allreduce", 0), ValueError, "n must be at least 1"),
        (lambda: named("allreduce", topology="ring"), TypeError, "allreduce.*'topology'"),
        (lambda: named("empty", every=2), TypeError, "'every'"),
        (lambda: named("push_sum", topology="torus"), ValueError, "topology must be one of"),
        (lambda: named("local_sgd", topology=T.ring(3)), ValueError, "size 3, but there are 4"),
        (lambda: named("hierarchical_neighbor_allreduce", local_size=3), ValueError, "local_size"),
        (lambda: dj.by_name("qadam", N, SGD), TypeError, "Pass a learning rate"),
        (lambda: dj.by_name("allreduce", N, None), TypeError, "must be an optax"),
        (lambda: dj.by_name("empty", N, 0.1), TypeError, "must be an optax"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()

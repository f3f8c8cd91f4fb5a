"""What mixers promise beyond the table: bytes, masks, weights, robustness and exact zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import PLACEMENTS, assert_close, mapped
from tests.mixers.test_table import CURVATURE, OPTIMUM, TARGET
from tests.transforms.common import pull_to, trajectory

T, M, C = dj.topology, dj.mixers, dj.compression
N, SGD = 8, optax.sgd(0.01)
X = np.random.default_rng(1).normal(size=(N, 16)).astype(np.float32)
RING = M.gossip(T.ring(N))


def run(fn, *args, runner="one_device"):
    return mapped(fn, len(args[0]), runner)(*args)


def rounds(mixer, x, steps, **extra):
    """One worker's view: the values after each step."""

    def step(carry, _):
        carry = mixer(*carry, **extra)
        return carry, carry[0]

    return jax.lax.scan(step, (x, mixer.init(x)), length=steps)[1]


def metered_run(tx, x, curvature, target, steps):
    tx = dj.metered(tx)

    def step(carry, _):
        x, state = carry
        updates, state = tx.update(curvature * (x - target), state, x)
        return (x + updates, state), optax.tree.get(state, "bytes_sent")

    (x, _), sent = jax.lax.scan(step, (x, tx.init(x)), length=steps)
    return x, sent


def test_tracking_over_rare_compressed_gossip_reaches_the_optimum_on_a_sixth_of_the_bytes():
    plain = M.gossip(T.base_graph(N))
    frugal = M.every(M.compressed(plain, C.minmax_uint8()), 2)
    curvature, target = np.tile(CURVATURE, 4), np.tile(TARGET, 4)

    def both(*data):
        return [
            metered_run(dj.gradient_tracking(m, SGD), 0 * data[0], *data, 3000)
            for m in (plain, frugal)
        ]

    (_, full), (x, sent) = run(both, curvature, target)
    assert np.abs(x - np.tile(OPTIMUM, 4)).max() < 1e-4
    assert full[0, -1] == 3000 * 2 * 64 * 4
    assert np.diff(sent[0, :5], prepend=0).tolist() == [0, 144, 0, 144, 0]
    assert sent[0, -1] < full[0, -1] / 6


@pytest.mark.parametrize(
    ("rule", "mixer"),
    [
        (dj.gradient_tracking, M.compressed(RING, C.minmax_uint8())),
        (dj.exact_diffusion, M.mean()),
        (dj.exact_diffusion, M.gossip(T.hierarchical(T.ring(4), 2))),
        (dj.exact_diffusion, M.every(RING, 16)),
    ],
    ids=lambda value: getattr(value, "__name__", None) or repr(value),
)
@pytest.mark.optimized
def test_rules_that_add_up_shifts_do_not_drift_in_float32(rule, mixer):
    x, _ = run(
        lambda *data: metered_run(rule(mixer, SGD), 0 * data[0], *data, 50_000), CURVATURE, TARGET
    )
    assert np.abs(x - OPTIMUM).max() < 1e-3


def test_two_level_local_sgd_is_one_expression():
    tx = dj.local_sgd(SGD, 2, topology=M.hierarchical(M.every(M.mean(), 3), 4))
    path = run(lambda x: trajectory(tx, pull_to, x, x, 6), X)
    distinct = [len(np.unique(np.round(path[:, step, 0], 5))) for step in range(6)]
    assert distinct == [8, 2, 8, 2, 8, 1]


@pytest.mark.parametrize("lie", [1e30, np.nan, np.inf])
def test_clipped_withstands_a_liar(lie):
    graph = T.hypercube(N)

    def train(mixer, target):
        tx = dj.neighbor_average(mixer, optax.sgd(0.1))

        def step(carry, _):
            x = jnp.where(dj.rank() == 0, lie, carry[0])
            updates, state = tx.update(x - target, carry[1], x)
            return (x + updates, state), None

        return jax.lax.scan(step, (0 * target, tx.init(target)), length=300)[0][0]

    target = 3 + X / 10
    robust, plain = run(lambda t: (train(M.clipped(graph, 0.2), t), train(graph, t)), target)
    assert np.abs(robust[1:] - target[1:].mean(0)).max() < 0.2
    assert not (np.abs(plain[1:]) < 1e6).any()


MASKABLE = [
    RING,
    M.gossip(T.base_graph(N)),
    M.mean(),
    M.gossip(T.hierarchical(T.ring(4), 2)),
    M.hierarchical(M.mean(), 4),
    M.compressed(RING, C.minmax_uint8()),
    M.clipped(T.ring(N), 1.0),
]


@pytest.mark.parametrize("runner", ["one_device", pytest.param("checked", marks=pytest.mark.slow)])
def test_inactive_workers_neither_give_nor_take_and_the_mean_stays(runner):
    active = np.array([1, 0, 1, 1, 0, 0, 1, 1], bool)
    x = np.where(active[:, None], X, np.nan)

    def mix(x, active):
        state = [mixer.init(x) for mixer in MASKABLE]
        shifts = [m.shift(x, s, mix_active=active)[0] for m, s in zip(MASKABLE, state, strict=True)]
        return shifts, [m(x, s, mix_active=active)[0] for m, s in zip(MASKABLE, state, strict=True)]

    shifts, mixed = run(mix, x, active, runner=runner)
    for mixer, shift, values in zip(MASKABLE, np.array(shifts), np.array(mixed), strict=True):
        assert not shift[~active].any() and shift[active].any(), mixer
        assert_close(shift.sum(0), np.zeros(16))
        assert_close(values, x + shift)
    links = T.ring(N).matrix() * np.outer(active, active)
    assert_close(shifts[0], links @ X - links.sum(1, keepdims=True) * X)
    assert_close(np.array(mixed[2])[active], np.tile(X[active].mean(0), (5, 1)))


def step_of(tx, **extra):
    return jax.eval_shape(
        jax.vmap(lambda x: tx.update(x, tx.init(x), x, **extra), axis_name="workers"), X
    )


def test_masks_on_a_directed_graph_warn_or_are_refused():
    graph = T.ring(N, "forward")
    with pytest.warns(UserWarning, match="mix_active doesn't keep the workers' mean"):
        step_of(dj.neighbor_average(graph, SGD), mix_active=True)
    with pytest.raises(ValueError, match=r"gradient_tracking needs .* symmetric"):
        step_of(dj.gradient_tracking(graph, SGD), mix_active=True)
    with pytest.raises(ValueError, match="gradient_tracking needs a doubly stochastic"):
        dj.gradient_tracking(M.unreliable(M.gossip(graph), 0.1), SGD)


class Still(M.Mixer):
    def shift(self, tree, state, axis_name="workers", **extra):
        return optax.tree.zeros_like(tree), state


@pytest.mark.parametrize(
    ("tx", "extra"),
    [
        (dj.neighbor_average(M.mean(), SGD), {"mix_weights": np.ones(3)}),
        (dj.local_sgd(SGD, 2), {"mix_weights": np.ones(3)}),
        (dj.allreduce(SGD), {"mix_weights": np.ones(3)}),
        (dj.choco(T.ring(N), SGD, C.bfloat16()), {"mix_active": True}),
        (dj.win_put(T.ring(N), SGD), {"mix_active": True}),
        (dj.neighbor_average(Still(), SGD), {"mix_active": True}),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(tx, extra):
    with pytest.raises(ValueError, match=f"can't honour {next(iter(extra))}"):
        step_of(tx, **extra)


@pytest.mark.parametrize("runner", PLACEMENTS)
def test_mix_weights_replace_the_row(runner):
    graph, rows = T.star(4), np.random.default_rng(0).uniform(size=(4, 4))
    matrix = np.zeros((4, 4))
    for i in range(4):
        columns = [i, *graph.in_neighbors(i)]
        matrix[i, columns] = rows[i, : len(columns)]
    tx = dj.neighbor_average(graph, optax.sgd(1.0))
    result = run(
        lambda x, w: x + tx.update(-x, tx.init(x), x, mix_weights=w)[0], X[:4], rows, runner=runner
    )
    assert_close(result, matrix @ (2 * X[:4]))


def test_a_push_sum_of_ones_own_finds_the_mean():
    mixer = M.gossip(T.column_stochastic(T.one_peer(T.star(N))))
    mass, weight = run(lambda x: rounds(mixer, (x, jnp.ones(())), 400), X)
    assert np.ptp(weight[:, -1]) > 0.5
    assert_close(mass[:, -1] / weight[:, -1, None], np.tile(X.mean(0), (N, 1)))


def test_links_fail_both_ways_afresh_and_their_weight_goes_to_self():
    mixer = M.unreliable(RING, 0.3, seed=4)

    def probe(row):
        return jax.lax.scan(lambda s, _: mixer(row, s)[::-1], mixer.init(row), length=500)[1]

    matrices = np.swapaxes(run(probe, np.eye(N)), 0, 1)
    assert_close(matrices, matrices.swapaxes(1, 2))
    assert_close(matrices.sum(2), np.ones((500, N)))
    links = matrices[:, np.arange(N), (np.arange(N) + 1) % N]
    assert set(np.round(3 * links, 4).ravel().tolist()) == {0, 1}
    assert np.abs((links == 0).mean(0) - 0.3).max() < 0.07
    assert np.abs(np.corrcoef(links.T) - np.eye(N)).max() < 0.2


@pytest.mark.parametrize(
    ("mixer", "steps"),
    [
        (M.every(M.mean(), 4), [4, 8, 12]),
        (M.every(M.mean(), 4, offset=1), [1, 5, 9]),
        (M.every(M.mean(), 4, delay=3), [4, 8, 12]),
        (M.delayed(M.mean(), 4), [8, 12]),
        (M.every(M.every(M.mean(), 2), 3), [6, 12]),
        (M.every(M.mean(), optax.piecewise_constant_schedule(2, {4: 2})), [2, 4, 8, 12]),
        (M.every(M.mean(), lambda step: 2 + step, delay=1), [2, 6]),
    ],
    ids=repr,
)
def test_a_mixer_merges_when_it_says_so(mixer, steps):
    def probe(x):
        def step(state, _):
            shift, new = mixer.shift(x, state)
            return new, (mixer.due(state), shift[0] != 0)

        return jax.lax.scan(step, mixer.init(x), length=12)[1]

    for flags in run(probe, X):
        assert (np.flatnonzero(flags[0]) + 1).tolist() == steps


def test_partition_keeps_a_leaf_local_under_tracking_and_sends_none_of_it():
    mixer = M.partition(
        {"all": M.mean(), "own": None}, lambda tree: dict(zip(tree, ["all", "own"], strict=True))
    )
    tx = dj.metered(dj.gradient_tracking(mixer, optax.sgd(0.2)))

    def train(target):
        x = {"body": 0 * target, "head": 0 * target}
        sent = tx.update(x, tx.init(x), x)[1].bytes_sent
        return trajectory(tx, pull_to, x, {"body": target, "head": target}, 200), sent

    path, sent = run(train, X)
    assert_close(path["head"][:, -1], X)
    assert_close(path["body"][:, -1], np.tile(X.mean(0), (N, 1)))
    assert sent[0] == 2 * 64 * 2 * 7 / 8


def test_partition_refuses_adam_only_for_a_mixer_that_has_leaves():
    mixers, adam = {0: M.mean(), 1: M.clipped(T.ring(N), 1.0)}, optax.adam(0.1)
    state = dj.neighbor_average(M.partition(mixers, 0), adam).init(X)
    assert optax.tree.get(state, "nu").shape == X.shape
    with pytest.raises(ValueError, match="shares the optimizer's second moments"):
        dj.neighbor_average(M.partition(mixers, 1), adam).init(X)


def test_neighbors_mask_the_padding():
    graph = T.one_peer(T.star(4))
    found = run(lambda x: [dj.neighbors(graph, step) for step in range(2)], X[:4])
    for step, (ranks, weights, mask) in enumerate(jax.device_get(found)):
        for i in range(4):
            assert tuple(ranks[i][mask[i]]) == graph.in_neighbors(i, step)
            assert_close(weights[i], np.where(mask[i], graph.matrix(step)[i, ranks[i]], 0))


@pytest.mark.parametrize("term", ["gossip", "clipped"])
def test_high_degrees_on_one_device(term):
    n, rng = 40, np.random.default_rng(0)
    matrix = rng.uniform(size=(n, n))
    graph, x = T.from_matrix(matrix / matrix.sum(1, keepdims=True)), rng.normal(size=(n, 3))
    mixer = M.gossip(graph) if term == "gossip" else M.clipped(graph, 100.0)
    shift = mapped(lambda x: mixer.shift(x, mixer.init(x))[0], n, "one_device")
    assert_close(shift(x), graph.matrix() @ x - x)
    assert not shift(x[[0] * n]).any()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: M.every(RING, 2, delay=3), ValueError, "delay must be at most steps"),
        (lambda: M.delayed(M.delayed(RING)), ValueError, "can't be delayed again"),
        (lambda: M.every(RING, 2**40), ValueError, "at most 2,147,483,647"),
        (lambda: M.every(T.ring(4), 2), TypeError, r"dj.mixers.gossip\(topology\)"),
        (lambda: M.compressed(Still(), C.bfloat16()), TypeError, r"through Still\(\)"),
        (lambda: M.compressed(RING, C.qsgd(1, unbiased=True)), ValueError, "diverges"),
        (lambda: M.clipped(T.ring(4), 0), ValueError, "radius must be above 0"),
        (lambda: M.partition({0: RING}, 1).init(X), ValueError, "no mixer for the label 1"),
        (lambda: M.compressed(M.gossip(T.shift_one(20)), C.bfloat16()), UserWarning, "10 rounds"),
        (lambda: dj.gradient_tracking(Still(), SGD), ValueError, "not stated: keeps_mean"),
        (lambda: dj.win_put(T.star(64), SGD, send=lambda t, i: t % 2), UserWarning, "63 copies"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("anchored", [False, True])
@pytest.mark.optimized
def test_a_mean_tells_equal_leaves_from_unequal_ones_of_the_same_shape(anchored):
    values = np.random.default_rng(0).normal(size=(4, 7, 50)).astype("f")
    values[1::2] = values[1::2, :1]
    tx = dj.local_sgd(optax.sgd(1.0), 1, outer=optax.sgd(1.0) if anchored else None)
    moved = dj.Workers(7).map(lambda x: tx.update(optax.tree.zeros_like(x), tx.init(x), x)[0])
    updates = np.array(moved(list(values)))
    assert not updates[1::2].any()
    np.testing.assert_allclose(updates, values.mean(1, keepdims=True) - values, atol=1e-6)

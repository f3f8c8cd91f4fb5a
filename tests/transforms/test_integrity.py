"""Faults that would be silent: stale copies, adding up of rounding, false savings, splits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import PLACEMENTS, assert_close, mapped, place
from tests.transforms.common import pull_to, trajectory

T, M, C = dj.topology, dj.mixers, dj.compression
N, SGD = 6, optax.sgd(0.1)
X = np.random.default_rng(0).normal(size=(N, 8, 6)).astype(np.float32)
SAME = X[[0] * N]


def run(fn, *args, runner="one_device"):
    return mapped(fn, len(args[0]), runner)(*args)


def idle(tx, x, state, steps):
    """`steps` steps without gradients."""

    def step(carry, _):
        updates, state = tx.update(optax.tree.zeros_like(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (x, state), length=steps)[0]


WITH_COPIES = {
    "diloco": dj.by_name("diloco", N, SGD, every=2),
    "compressed": dj.local_sgd(SGD, 2, compressor=C.top_k(0.1)),
    "streaming": dj.streaming_diloco(SGD, 2, outer=optax.sgd(0.7), fragments=1, delay=2),
    "win_put": dj.win_put(T.ring(N), SGD, send=lambda step, rank: step > 3, delay=1),
    "compressed mean": dj.neighbor_average(M.compressed(M.mean(), C.top_k(0.1)), SGD),
}


def test_weights_loaded_after_init_or_before_a_rebase_are_kept():
    def load(x):
        results = {}
        for name, tx in WITH_COPIES.items():
            tx = optax.chain(optax.identity(), tx)
            first, state = idle(tx, x, tx.init(0 * x), 3)
            results[name] = first, idle(tx, 2 * x, dj.rebase(state, 2 * x), 4)[0]
        return results

    assert_close(run(load, SAME), dict.fromkeys(WITH_COPIES, (SAME, 2 * SAME)), 0)


@pytest.mark.parametrize(
    "make", [dj.choco, lambda g, opt, c: dj.neighbor_average(M.compressed(M.gossip(g), c), opt)]
)
def test_compressed_gossip_agrees_after_a_change_of_topology(make):
    lazy = T.from_matrix((T.ring(N).matrix() + np.eye(N)) / 2)
    first, second = (make(graph, SGD, C.minmax_uint8()) for graph in (T.ring(N), lazy))
    x = run(lambda x: idle(second, *idle(first, x, first.init(x), 2), 200)[0], X)
    assert_close(x, np.broadcast_to(X.mean(0), X.shape))


ROUGH_RING = T.from_matrix(np.where(T.ring(N).matrix() > 0, 0.3333331, 0))
ADAM = optax.adam(0.1)
STEADY = {
    "outer adam": dj.local_sgd(SGD, 2, outer=ADAM),
    "outer adam, gossip": dj.local_sgd(SGD, 2, outer=ADAM, topology=T.ring(N)),
    "local_sgd": dj.local_sgd(SGD, 2),
    "complete": dj.neighbor_average(T.complete(N), SGD),
    "machines": dj.neighbor_average(T.hierarchical(T.ring(2), 3), SGD),
    "rough": dj.neighbor_average(ROUGH_RING, SGD),
    "mailboxes": dj.win_put(ROUGH_RING, SGD, send=lambda step, rank: step > rank),
    "push_sum": dj.push_sum(T.one_peer(T.star(N)), SGD),
    "random": dj.neighbor_average(M.compressed(M.gossip(T.ring(N)), C.qsgd(7)), SGD),
}


@pytest.mark.parametrize(
    "runner", [PLACEMENTS[1], pytest.param(PLACEMENTS[0], marks=pytest.mark.slow)]
)
@pytest.mark.optimized
def test_equal_leaves_do_not_move_at_all(runner):
    def train(x):
        grad = lambda x, target: [0 * x[0], x[1] - target]  # noqa: E731
        paths = {k: trajectory(tx, grad, [x[0], x[0]], x[1], 20) for k, tx in STEADY.items()}
        return {k: path[0][-1] for k, path in paths.items()}, dj.mix(x[0], ROUGH_RING)

    frozen, mixed = run(train, np.stack([SAME, X], 1), runner=runner)
    assert_close(frozen | {"mix": mixed}, dict.fromkeys([*STEADY, "mix"], SAME), 0)


@pytest.mark.optimized
def test_equal_entries_of_a_leaf_that_trains_do_not_move_under_an_outer_adam():
    tx, mask = dj.local_sgd(SGD, 2, outer=ADAM), np.arange(6) < 3
    x = run(lambda x, t: trajectory(tx, lambda x, t: mask * (x - t), x, t, 20)[-1], SAME, X)
    assert_close(x[..., 3:], SAME[..., 3:], 0)
    assert (x[..., :3] != SAME[..., :3]).all()


@pytest.mark.optimized
def test_bfloat16_workers_are_equal_after_an_average():
    rules = [
        dj.local_sgd(SGD, 2),
        dj.by_name("diloco", N, SGD, every=2),
        dj.neighbor_average(T.complete(N), SGD),
        dj.accumulate(optax.chain(optax.identity(), dj.neighbor_average(M.mean(), SGD)), 2),
    ]
    start, target = (x.astype(jnp.bfloat16) for x in (SAME / 10, 10 * X))
    for x in run(lambda *a: [trajectory(tx, pull_to, *a, 4)[-1] for tx in rules], start, target):
        assert (x == x[0]).all() and (x != start).any()


def test_float16_gradients_move_float32_parameters():
    rules = [dj.allreduce(optax.sgd(1e-6)), dj.neighbor_average(T.ring(N), optax.sgd(1e-6))]

    def step(x):
        return [tx.update(jnp.full(x.shape, 2**-10, "float16"), tx.init(x), x)[0] for tx in rules]

    for updates in run(step, 0 * X):
        np.testing.assert_allclose(updates, -1e-6 * 2**-10, rtol=1e-5)


def bytes_a_step(tx, n, steps=1):
    tx = dj.metered(tx)
    return run(lambda x: idle(tx, x, tx.init(x), steps)[1], np.ones((n, 4096), "f")).bytes_sent[0]


def test_compression_never_sends_more_than_exact_values():
    machines, eight_bits = T.ring(4), C.minmax_uint8()
    graph = T.hierarchical(machines, 8)
    exact = bytes_a_step(dj.neighbor_average(graph, SGD), 32)
    with pytest.warns(UserWarning, match="saves no bytes.*between the machines"):
        assert bytes_a_step(dj.choco(graph, SGD, eight_bits), 32) == exact
    between = M.hierarchical(M.compressed(M.gossip(machines), eight_bits), 8)
    assert bytes_a_step(dj.neighbor_average(between, SGD), 32) == 4096 * 7 + 2 * (512 + 8)
    everyone = dj.neighbor_average(M.compressed(M.mean(), eight_bits), SGD)
    assert bytes_a_step(everyone, 32, 3) == 31 * 2 * (512 + 2 * (128 + 8))


def test_a_jitted_update_never_counts_as_sending_nothing():
    tx = dj.allreduce(SGD)
    jitted = tx._replace(update=jax.jit(tx.update))
    for _ in range(2):
        with pytest.warns(UserWarning, match="bytes_sent is NaN"):
            assert np.isnan(bytes_a_step(jitted, 2))


def test_metered_keeps_counting_past_the_precision_of_float32():
    assert bytes_a_step(dj.allreduce(SGD), 3, 30_000) == pytest.approx(30_000 * 16384 * 4 / 3, 1e-6)


@pytest.mark.filterwarnings("ignore:.*saves no bytes")
@pytest.mark.parametrize(
    "make",
    [
        lambda n: dj.exact_diffusion(T.complete(n), SGD),
        lambda n: dj.choco(T.complete(n), SGD, C.minmax_uint8()),
        lambda n: dj.win_put(T.star(n), SGD),
        lambda n: dj.exact_diffusion(T.from_matrix(np.full((n, n), 1 / n)), SGD),
    ],
)
def test_memory_is_linear_in_the_workers(make):
    n, x = 320, jnp.zeros((100, 100))
    tx = make(n)
    like = jax.eval_shape(
        jax.vmap(lambda x: (x, tx.init(x))), jax.ShapeDtypeStruct((n, *x.shape), "f")
    )
    step = place(n, "one_device").map(lambda x, state: tx.update(x, state, x))
    memory = step.lower(*like).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes < 25 * n * x.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("runner", PLACEMENTS)
@pytest.mark.optimized
def test_workers_under_allreduce_stay_equal_bit_for_bit(runner):
    compressors = [None, C.minmax_uint8(), C.power_sgd(1), C.random_k(0.5), C.blockwise(4)]
    rules = [dj.allreduce(ADAM, compressor=c) for c in compressors]
    rules += [dj.allreduce(ADAM, local_size=3), dj.decoupled_momentum(0.1, top_k=4)]
    ends = run(
        lambda *a: [trajectory(tx, pull_to, *a, 5)[-1] for tx in rules], SAME, X, runner=runner
    )
    for x in np.array(ends):
        assert (x == x[0]).all() and (x != SAME).any()


@pytest.mark.parametrize(
    "optimizer", [optax.polyak_sgd(0.5), optax.lbfgs()], ids=["polyak", "lbfgs"]
)
def test_allreduce_shows_the_optimizer_the_mean_loss(optimizer):
    def step(tx, loss, x):
        value, grad = jax.value_and_grad(loss)(x)
        return tx.update(grad, tx.init(x), x, value=value, grad=grad, value_fn=loss)[0]

    def loss(target):
        return lambda x: jnp.mean((x - target) ** 4)

    ours = run(lambda x, t: step(dj.allreduce(optimizer), loss(t), x), SAME, X)
    whole = jax.jit(lambda x: step(optax.with_extra_args_support(optimizer), loss(X), x))(SAME[0])
    assert_close(ours, np.broadcast_to(whole, X.shape), 1e-4)


def test_loss_weights_weigh_workers_and_micro_steps():
    weights = np.random.default_rng(0).integers(0, 5, (N, 2)).astype("f")
    weights[0] = 0
    grads = np.stack([X, X[::-1] ** 2], 1)
    expected = np.broadcast_to(np.einsum("ij,ijkl", weights, grads) / weights.sum(), X.shape)
    grads[0] = np.nan
    rules = [dj.allreduce(), dj.allreduce(local_size=2), dj.bytegrad()]

    def step(tx, grads, weights):
        tx = dj.accumulate(tx, 2)
        _, state = tx.update(grads[0], tx.init(grads[0]), loss_weight=weights[0])
        return tx.update(grads[1], state, loss_weight=weights[1])[0]

    flat, machines, rough = run(lambda *a: [step(tx, *a) for tx in rules], grads, weights)
    assert_close([flat, machines], [expected] * 2)
    assert_close(rough, expected, 0.03)


@pytest.mark.parametrize(
    "wrap",
    [
        dj.allreduce,
        dj.bytegrad,
        lambda opt: dj.accumulate(opt, 1),
        lambda opt: dj.local_sgd(opt, 2, outer=optax.sgd(1.0)),
        lambda opt: dj.gradient_tracking(T.ring(2), opt),
        lambda opt: dj.exact_diffusion(T.ring(2), opt),
        lambda opt: dj.push_diging(T.ring(2), opt),
    ],
)
def test_lookahead_works_inside(wrap):
    lookahead = optax.lookahead(SGD, 2, 0.5)

    def train(tx, target):
        start = optax.LookaheadParams.init_synced(0 * target)
        return trajectory(tx, lambda x, t: x.fast - t, start, target, 4).slow[-1]

    ours, plain = run(lambda t: [train(wrap(lookahead), t), train(lookahead, t)], np.ones(2))
    assert_close(ours, plain)


def test_a_chain_may_go_on_from_a_mean_of_replicated_parameters():
    tx = optax.chain(dj.allreduce(), optax.clip(0.5), dj.accumulate(optax.sgd(1.0), 1))

    def step(x, target):
        return tx.update(x - target[0], tx.init(x), x)[0]

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:N], ("workers",))
    run = jax.shard_map(step, mesh=mesh, in_specs=(jax.P(), jax.P("workers")), out_specs=jax.P())
    assert_close(jax.jit(run)(X[0], X), -np.clip(X[0] - X.mean(0), -0.5, 0.5))


def test_a_time_varying_graph_needs_a_step():
    for collective in (dj.mix, dj.neighbor_gather):
        with pytest.raises(ValueError, match="no step was given"):
            jax.eval_shape(
                jax.vmap(lambda x, f=collective: f(x, T.base_graph(N)), axis_name="workers"), X
            )


@pytest.mark.parametrize(
    "graph", [T.one_peer_exponential(4), T.one_peer(T.star(4)), T.complete(4)], ids=repr
)
def test_vmap_over_ones_own_shard_map(graph):
    tx, seeds = dj.push_sum(graph, optax.sgd(0.0)), X[:3, :4]
    step = mapped(lambda x, state: x + tx.update(x, state, x)[0], 4, "checked")
    states = jax.vmap(jax.vmap(tx.init))(seeds)
    matrix = T.column_stochastic(graph).matrix()
    assert_close(jax.jit(jax.vmap(step))(seeds, states), matrix @ seeds / matrix.sum(1)[:, None])


@pytest.mark.parametrize(
    ("runner", "factor"), [("one_a_device", 1), ("vmap", 1), ("checked", 1 / N)]
)
def test_the_gradient_of_a_mean_loss_depends_on_the_back_end(runner, factor):
    """A trap of JAX that the manual lists."""
    assert_close(run(jax.grad(lambda x: dj.mean((x**2).sum() / 2)), X, runner=runner), factor * X)

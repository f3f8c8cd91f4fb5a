"""The collectives against dense NumPy, wherever they may be called."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import decentjax as dj
from decentjax.collectives._axis import resolve
from decentjax.collectives._scatter import all_gather, all_to_all
from tests.helpers import PLACEMENTS, RUNNERS, assert_close, mapped, place, recorded

T = dj.topology


def random_topology(rng, n, period=1, density=0.4):
    matrices = rng.random((period, n, n)) * (rng.random((period, n, n)) < density) + np.eye(n)
    return T.from_matrix(list(matrices / matrices.sum(-1, keepdims=True)))


def random_tree(rng, n):
    shapes = [(), (3,), (2, 0), (2, 1, 3)]
    leaves = [rng.normal(size=(n, *shapes[i])) for i in rng.permutation(4)]
    return {"a": leaves[0], "b": [leaves[1], {"c": leaves[2]}], "d": (leaves[3], None)}


def times(matrix, tree):
    return jax.tree.map(lambda x: np.tensordot(matrix, x, 1), tree)


def odd_size(runner):
    return 9 if runner == "several_a_device" else 7


@pytest.mark.slow
@pytest.mark.parametrize("runner", RUNNERS)
def test_mix_is_the_matrix_product_and_its_gradient_the_transpose(runner, x64):
    rng, n = np.random.default_rng(RUNNERS.index(runner)), odd_size(runner)
    topologies = [random_topology(rng, n, 3, density) for density in (0.1, 0.5)]
    topologies += [T.ring(n, "forward"), T.one_peer_exponential(n), T.star(n)]
    x = random_tree(rng, n)
    cotangent = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), x)

    def run(x, cotangent, step):
        def through_all(x):
            values = [x]
            for topology in topologies:
                values.append(dj.mix(values[-1], topology, step))
            return values[-1], values[1:]

        _, pull, values = jax.vjp(through_all, x, has_aux=True)
        return values, pull(cotangent)[0]

    run = mapped(run, n, runner)
    for step in range(4):
        products = list(
            itertools.accumulate((t.matrix(step) for t in topologies), lambda a, b: b @ a)
        )
        expected = ([times(w, x) for w in products], times(products[-1].T, cotangent))
        assert_close(run(x, cotangent, np.full(n, step)), expected, 1e-12)


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_other_collectives(runner, x64):
    rng, n = np.random.default_rng(0), odd_size(runner)
    topology = random_topology(rng, n, 2)
    x, weights = rng.normal(size=(n, 3)), rng.normal(size=(n, 1 + topology.max_degree))

    def run(x, weights, step):
        return {
            "rank": dj.rank(),
            "mean": dj.mean((x, dj.rank(), x.astype(jnp.bfloat16).round())),
            "broadcast": dj.broadcast((jnp.where(dj.rank() == 2, x, jnp.nan), x > 0), 2),
            "complete": dj.mix(x, T.complete(n)),
            "distance": dj.consensus_distance({"x": x, "y": 2 * x}),
            "gather": dj.neighbor_gather(x, topology, step, fill=0),
            "weighted": dj.mix(x, topology, step, weights=weights),
        }

    gathered = np.zeros((n, topology.max_degree, 3))
    for i in range(n):
        sources = list(topology.in_neighbors(i, 1))
        gathered[i, : len(sources)] = x[sources]

    def everywhere(value):
        return np.stack([value] * n)

    narrow_mean = x.astype(jnp.bfloat16).astype(float).round().mean(0).astype(jnp.bfloat16)
    result = mapped(run, n, runner)(x, weights, np.ones(n, int))
    expected = {
        "rank": np.arange(n),
        "mean": tuple(map(everywhere, (x.mean(0), (n - 1) / 2, narrow_mean))),
        "broadcast": (everywhere(x[2]), everywhere(x[2] > 0)),
        "complete": everywhere(x.mean(0)),
        "distance": everywhere(np.sqrt(5 * ((x - x.mean(0)) ** 2).sum() / n)),
        "gather": gathered,
        "weighted": weights[:, :1] * x + np.einsum("ik,ikd->id", weights[:, 1:], gathered),
    }
    assert_close(result.pop("mean"), expected.pop("mean"), 1e-6)
    assert_close(result, expected, 1e-12)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_one_hot_vectors_give_bluefogs_matrices(placement, x64):
    cases = recorded("bluefog_topologies")
    static = [case["W"] for case in cases["static"] if case["n"] == 8]
    cycles = [case["W_cycle"] for case in cases["dynamic"] if case["n"] == 8]
    cycles += [[matrix] for matrix in static]
    topologies = [T.from_matrix(cycle) for cycle in cycles]
    run = place(8, placement).map(lambda x, step: [dj.mix(x, t, step) for t in topologies])
    for step in range(4):
        expected = [np.array(cycle[step % len(cycle)]) for cycle in cycles]
        assert_close(run(np.eye(8), np.full(8, step)), expected, 1e-10)


@pytest.mark.parametrize(("n", "devices"), [(6, 6), (12, 1), (12, 2), (12, 4), (12, 6)])
def test_groups_however_they_fall_on_the_devices(n, devices, x64):
    x = np.random.default_rng(0).normal(size=(n, 7))
    topologies = [
        T.hierarchical(T.ring(n // 2, "forward"), 2),
        T.hierarchical(T.one_peer_exponential(n // 3), 3),
    ]

    def run(x, step):
        axis = resolve()
        return (
            [dj.mix(x, t, step) for t in topologies],
            all_gather(x, axis.across(3)),
            all_to_all(x[:3], axis.within(3)),
            all_to_all(jnp.arange(n) + 100 * dj.rank(), axis),
        )

    ranks = np.arange(n)
    expected = (
        [t.matrix(1) @ x for t in topologies],
        np.stack([x[i % 3 :: 3] for i in ranks]),
        x[:, :3].reshape(-1, 3, 3).swapaxes(1, 2).reshape(n, 3),
        ranks[:, None] + 100 * ranks,
    )
    result = dj.Workers(n, jax.devices()[:devices]).map(run)(x, np.ones(n, int))
    assert_close(result, expected, 1e-12)


@pytest.mark.parametrize("devices", [1, 2])
def test_high_degrees_are_right_and_a_nan_reaches_only_neighbours(devices, x64):
    rng, n = np.random.default_rng(0), 80
    topologies = [T.star(n), random_topology(rng, n, 2, 0.5), random_topology(rng, n, 1, 0.03)]
    x = rng.normal(size=(n, 2))
    run = dj.Workers(n, jax.devices()[:devices]).map(
        lambda x, step: [dj.mix(x, t, step) for t in topologies]
    )
    assert_close(run(x, np.ones(n, int)), [t.matrix(1) @ x for t in topologies], 1e-12)
    x[5] = np.nan
    assert_close(run(x, np.ones(n, int)), [t.sparse(1) @ x for t in topologies], 1e-12)


def test_per_call_weights_on_a_high_degree():
    rng, n = np.random.default_rng(0), 40
    x, weights = rng.normal(size=(n, 2)), rng.random((n, n))
    expected = weights[:, :1] * x + weights[:, 1:2] * x[0]
    expected[0] = weights[0] @ x
    run = place(n, "one_device").map(lambda x, w: dj.mix(x, T.star(n), weights=w))
    assert_close(run(x, weights), expected)


@pytest.mark.parametrize("runner", [*PLACEMENTS, "checked"])
def test_bfloat16_adds_up_in_float32_and_has_a_gradient(runner):
    x = jnp.ones((6, 4), jnp.bfloat16)
    cotangent = jnp.arange(24, dtype=jnp.bfloat16).reshape(6, 4)

    def run(x, cotangent):
        functions = [lambda x: dj.mix(x, T.ring(6, "forward")), dj.mean, dj.broadcast]
        return dj.mix(x, T.ring(6)), [
            jax.vjp(f, x)[1](typed_like(f(x), cotangent))[0] for f in functions
        ]

    def typed_like(value, cotangent):
        varies = jax.typeof(value).manual_axis_type.varying
        return cotangent if varies or runner != "checked" else jax.lax.psum(cotangent, "workers")

    mixed, gradients = mapped(run, 6, runner)(x, cotangent)
    assert mixed.dtype == jnp.bfloat16
    assert_close(mixed, np.ones((6, 4)), 0)
    matrices = [T.ring(6, "forward").matrix(), np.full((6, 6), 1 / 6), np.eye(6)[[0] * 6]]
    assert_close(gradients, [w.T @ np.asarray(cotangent, float) for w in matrices], 0.1)


def test_a_mean_may_leave_a_checked_shard_map_as_one_copy():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    run = jax.shard_map(
        lambda x: dj.mean((x, x.astype(jnp.bfloat16)), axis_name="data"),
        mesh=mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P(),
    )
    assert_close(jax.jit(run)(jnp.arange(4.0)), (np.array([1.5]), np.array([1.5])))


def test_two_mesh_axes_as_one_worker_axis():
    mesh = jax.make_mesh((2, 3), ("host", "chip"), (jax.sharding.AxisType.Auto,) * 2)
    names, ring = ("host", "chip"), T.ring(6, "forward")
    run = jax.shard_map(
        lambda x: dj.mix(x, ring, axis_name=names),
        mesh=mesh,
        in_specs=jax.P(names),
        out_specs=jax.P(names),
    )
    assert_close(jax.jit(run)(jnp.arange(6.0)), ring.matrix() @ np.arange(6))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_broadcast_carries_keys(placement):
    workers = place(4, placement)
    keys = workers.split(jax.random.key(0))
    result = workers.gather(workers.map(lambda key: dj.broadcast(key, 3))(keys))
    np.testing.assert_array_equal(result, workers.gather(keys)[[3] * 4])


def test_consensus_distance_has_a_finite_gradient_at_consensus():
    run = place(4, "one_device").map(jax.grad(dj.consensus_distance))
    assert_close(run(np.ones((4, 2))), np.zeros((4, 2)), 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dj.mix(x, T.ring(5)), ValueError, "topology has 5 workers.* runs 4"),
        (lambda x: dj.mix(x, np.eye(4)), TypeError, "from_matrix"),
        (lambda x: dj.mix({"n": 1}, T.ring(4)), TypeError, r"floating.*\['n'\]"),
        (lambda x: dj.mix(x, T.ring(4), weights=[0.5, 0.5]), ValueError, r"shape \(3,\)"),
        (lambda x: dj.mix(x, T.ring(4), x), TypeError, "step must be one integer"),
        (lambda x: dj.mean(x, axis_name="data"), NameError, "no worker axis named 'data'"),
        (lambda x: dj.broadcast(x, 4), ValueError, "root must be a rank below 4"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        place(4, "one_device").map(call)(np.zeros(4))


def test_outside_a_mapped_function_the_error_says_how_to_map():
    with pytest.raises(NameError, match=r"dj\.Workers"):
        dj.mean(1.0)


@pytest.mark.parametrize("n", [4, 40])
def test_a_run_in_float32_does_not_round_the_weights_of_one_in_float64(n):
    matrix = np.random.default_rng(n).dirichlet(np.ones(n), n)
    topology, workers = dj.topology.from_matrix(matrix), place(n, "one_device")
    narrow = workers.map(lambda x: dj.mix(x, topology))
    assert_close(narrow(np.eye(n)), matrix)
    with jax.enable_x64():
        assert_close(workers.map(lambda x: dj.mix(x, topology))(np.eye(n)), matrix, atol=1e-15)


def test_the_padding_of_a_gather_is_what_the_caller_says():
    star, workers = dj.topology.star(3), dj.Workers(3, jax.devices()[:1])
    with pytest.raises(ValueError, match="fewer than 2 in-neighbours"):
        workers.map(lambda x: dj.neighbor_gather(x, star))(np.arange(3.0))
    rows = workers.map(lambda x: dj.neighbor_gather(x, star, fill=-1))(np.arange(3.0))
    assert rows.tolist() == [[1, 2], [0, -1], [0, -1]]

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import PLACEMENTS, assert_close, place

everywhere = pytest.mark.parametrize("placement", PLACEMENTS)


@pytest.mark.parametrize(
    ("n", "devices"), [(None, 8), (1, 1), (5, 5), (11, 1), (12, 6), (np.int64(16), 8)]
)
def test_takes_the_most_devices_that_divide_the_workers(n, devices):
    workers = dj.Workers(n)
    assert (workers.size, workers.mesh.size) == (n or 8, devices)
    assert workers.local_ranks == tuple(range(workers.size))
    x = workers.shard(np.zeros((workers.size, 3)))
    assert [s.data.shape for s in x.addressable_shards] == [(workers.size // devices, 3)] * devices


@everywhere
def test_values_go_there_and_back(placement):
    workers = place(4, placement)
    tree = {"w": np.arange(3.0), "half": jnp.ones(2, jnp.bfloat16), "n": 7, "k": jax.random.key(1)}
    spread = workers.replicate(tree)

    def add_rank(tree):
        return {**tree, **{name: tree[name] + dj.rank() for name in ("w", "half", "n")}}

    result = workers.map(add_rank)(spread)
    assert result["w"].sharding == spread["w"].sharding
    assert_close(workers.gather(result)["w"], np.arange(4)[:, None] + np.arange(3.0))
    average = workers.average(result)
    assert average["w"].tolist() == [1.5, 2.5, 3.5]
    assert (average["half"].dtype, average["half"].tolist()) == (jnp.bfloat16, [2.5, 2.5])
    assert average["n"] == 7 and average["k"] == jax.random.key(1)
    assert workers.shard_local([1, 2, 3, 4]).tolist() == [1, 2, 3, 4]


@everywhere
def test_keys_differ_by_worker_and_not_by_placement(placement):
    workers, key = place(4, placement), jax.random.key(0)
    expected = jax.random.key_data(jax.random.split(key, 4))
    np.testing.assert_array_equal(workers.gather(workers.split(key)), expected)


@everywhere
def test_the_axis_name_covers_all_workers(placement):
    workers = place(4, placement)
    mean = workers.map(lambda x: jax.lax.pmean(x, workers.axis_name))
    assert mean(jnp.arange(4.0)).tolist() == [1.5] * 4


def test_the_default_name_never_covers_only_some_workers():
    with pytest.raises(NameError, match="workers"):
        place(4, "several_a_device").map(lambda x: jax.lax.pmean(x, "workers"))(jnp.arange(4.0))


@everywhere
def test_a_mapped_function_can_be_traced_and_differentiated(placement):
    topology, x = dj.topology.ring(4, "forward"), np.arange(4.0)
    mix = place(4, placement).map(lambda x: dj.mix(x, topology))
    grad = jax.jit(jax.grad(lambda x: mix(x) @ jnp.arange(4.0)))(x)
    assert_close(grad, topology.matrix().T @ x)


@everywhere
def test_donation_frees_the_argument(placement):
    workers = place(4, placement)
    x = workers.replicate(np.ones(100))
    assert workers.map(lambda x: x + 1, donate_argnums=0)(x).sum() == 800
    assert x.is_deleted()


@pytest.mark.optimized
def test_a_donated_step_copies_nothing_and_gives_the_same_values():
    workers = place(4, "one_a_device")
    tx = dj.neighbor_average(dj.topology.ring(4), optax.sgd(0.1, 0.9))

    def step(x, state, key):
        updates, state = tx.update(jax.random.normal(key, (30, 30)) @ x, state, x)
        return x + updates, state, jax.random.split(key)[0]

    def start():
        x = np.ones((30, 20), np.float32)
        return *workers.replicate((x, tx.init(x))), workers.split(jax.random.key(0))

    plain, donating = workers.map(step), workers.map(step, donate_argnums=(0, 1))
    expected, held = plain(*plain(*start()))[:2], start()
    assert_close(donating(*donating(*start()))[:2], expected)
    assert_close(jax.jit(lambda: donating(*donating(*held))[:2])(), expected)
    assert not re.search(r"30,20\]\S* copy\(", donating.lower(*start()).compile().as_text())


@everywhere
def test_a_users_explicit_mesh_does_not_get_in_the_way(placement):
    with jax.set_mesh(jax.make_mesh((8,), ("data",))):
        workers = place(4, placement)
        x = workers.map(lambda x: x + dj.mean(dj.rank()))(workers.replicate(1.0))
        assert workers.average(x).item() == 2.5


@pytest.mark.slow
def test_the_plain_loop_runs_5000_steps_on_8_devices():
    tx = optax.chain(dj.neighbor_average(dj.topology.ring(8)), optax.sgd(0.1))

    def step(params, state, batch):
        grads = jax.grad(lambda w: jnp.sum((w - batch) ** 2) / 2)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    workers, batch = dj.Workers(8), np.arange(16.0).reshape(8, 2)
    assert workers.mesh.size == 8
    params, state = workers.replicate((jnp.zeros(2), tx.init(jnp.zeros(2))))
    step = workers.map(step)
    for _ in range(5000):
        params, state = step(params, state, workers.shard(batch))
    assert_close(workers.average(params), batch.mean(0), atol=1e-2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dj.Workers(0), ValueError, "n must be at least 1"),
        (lambda: dj.Workers(2.0), TypeError, "n must be an integer"),
        (lambda: dj.Workers(2, []), ValueError, "devices is empty"),
        (lambda: dj.Workers(mesh=jax.make_mesh((2,), ("x",))), ValueError, "axis named 'workers'"),
        (lambda: dj.Workers(4).shard({"x": np.ones(8)}), ValueError, r"of 4.*\['x'\].*\(8,\)"),
        (lambda: dj.Workers(4).map(jnp.sin)(1.0), ValueError, "Workers.replicate"),
        (lambda: dj.Workers(4).average(np.ones(3)), ValueError, "leading axis of 4"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "traced"])
def test_the_average_of_equal_entries_is_exact_and_finite(wrap):
    constants, workers = np.float32([np.finfo("f").min, -np.inf, *range(1000)]), dj.Workers(7)
    rows = np.column_stack([np.tile(constants, (7, 1)), np.arange(7, dtype="f")])
    *found, unequal = wrap(workers.average)(workers.shard(rows)).tolist()
    assert found == constants.tolist() and unequal == pytest.approx(3)


def test_an_average_shares_no_memory_with_a_numpy_array():
    arrays = [np.ones((4, 16 + i), np.int32) for i in range(32)]  # Some are aligned as XLA wants.
    averages = dj.Workers(4).average(arrays)
    for array in arrays:
        array[:] = 0
    assert all(average.all() for average in averages)

"""What a round computes."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.islands.helpers import Link, Walker, counted, together, until

C = dj.compression
OUTER = optax.sgd(0.7, 0.9, nesterov=True)


@pytest.mark.parametrize(
    ("every", "fragments", "delay", "local_weight"),
    [(4, 1, 0, 0.0), (6, 3, 1, 0.5), (6, 3, 2, 0.0), (7, 2, 5, 0.25), (4, 2, 4, 0.5)],
)
def test_islands_equal_streaming_diloco(url, every, fragments, delay, local_weight):
    rng, inner, steps = np.random.default_rng(0), optax.adam(0.1), 3 * every + 1
    start = {name: rng.normal(size=n).astype("f") for name, n in zip("abc", (5, 3, 2), strict=True)}
    targets = jax.tree.map(lambda x: 3 * rng.normal(size=(3, *x.shape)).astype("f"), start)
    settings = {"fragments": fragments, "delay": delay, "local_weight": local_weight}

    def step(tx, target, params, state):
        updates, state = tx.update(optax.tree.sub(params, target), state, params)
        return optax.apply_updates(params, updates), state

    def reference(target):
        tx = dj.streaming_diloco(inner, every, outer=OUTER, **settings)

        def scanned(carry, _):
            carry = step(tx, target, *carry)
            return carry, carry[0]

        params = jax.tree.map(jnp.add, start, optax.tree.zeros_like(target))
        return jax.lax.scan(scanned, (params, tx.init(params)), length=steps)[1]

    alone = jax.jit(functools.partial(step, inner))

    def island(rank):
        more = {"outer": OUTER, "compressor": None, "min_islands": 3, "grace": 60}
        with dj.Island(url, name=f"n{rank}", every=every, **settings, **more) as island:
            params, path = island.join(start), []
            state, target = inner.init(params), jax.tree.map(lambda x: x[rank], targets)
            for _ in range(steps):
                params, state = alone(target, params, state)
                path.append(params := island.step(params))
            island.finish(params)
        return path

    expected = dj.Workers(3).map(reference)(targets)
    for rank, path in enumerate(together(*(functools.partial(island, r) for r in range(3)))):
        for name in start:
            np.testing.assert_allclose([x[name] for x in path], expected[name][rank], atol=2e-5)


def test_deltas_are_weighed_and_the_steps_made_meanwhile_are_kept(url):
    with Walker(url, "a", 1.0, every=4) as a, Walker(url, "b", 10.0, every=4) as b:
        assert a.walk(4, weight=3).walk(2).value == 6  # No step waits for b.
        until(lambda: b.island._rounds.mailbox.called == 0)
        b.walk(1, weight=jnp.float32(8))  # Though slower, it hands in what it has.
        mean = (12 * 4 + 8 * 10) / 20
        assert (a.reach(1).value, b.reach(1).value) == pytest.approx((mean + 2, mean))
        assert counted(url, 0) == {"a": 12, "b": 8}


def test_a_late_delta_is_measured_again_and_counts_once(url):
    link = Link(url)
    with Walker(url, "a", 1.0, every=2, grace=0.3) as a, Walker(link, "b", 10.0, every=3) as b:
        link.is_cut = True
        b.walk(3), a.walk(2).reach(1)
        link.is_cut = False
        assert counted(url, 0) == {"a": 2}
        both = (2 * 2 + 3 * 30) / 5  # As if b had been in time.
        assert b.reach(1).value == pytest.approx(both)
        b.walk(3)
        until(lambda: a.island._rounds.mailbox.called == 1)
        a.walk(1).reach(2)
        assert counted(url, 1) == {"a": 1, "b": 6}
        assert a.value == b.reach(2).value == pytest.approx((1 * 3 + 6 * (both + 30)) / 7)


@pytest.mark.parametrize("missed", [1, 2])
@pytest.mark.parametrize("steps", [0, 1, 8])
def test_late_progress_is_averaged_with_the_others_and_not_added_to_it(url, missed, steps):
    link = Link(url)
    with Walker(url, "a", every=4, grace=0.2) as a, Walker(link, "b", every=4, grace=0.2) as b:
        link.is_cut = True
        b.walk(steps)
        for round_ in range(missed):
            a.walk(4).reach(round_ + 1)
        theirs = a.finish().value
        link.is_cut = False
        until(lambda: b.replica.round >= missed)
        assert theirs == 4 * missed
        assert b.finish().value == pytest.approx((theirs**2 + steps**2) / (theirs + steps))


def test_error_feedback_sends_all_progress_in_the_end(url):
    stride, sparse = np.array([4.0, 2.0, 1.0, 0.5]), C.top_k(0.25)
    with Walker(url, "a", stride, {"w": np.zeros(4)}, every=1, delay=0, compressor=sparse) as a:
        np.testing.assert_array_equal(a.walk(1).params["w"], [4, 0, 0, 0])
        a.stride = 0
        np.testing.assert_array_equal(a.walk(3).params["w"], stride)


@pytest.mark.parametrize("compressor", [C.blockwise(4), C.random_k(0.5), C.power_sgd(1)], ids=repr)
@pytest.mark.optimized
def test_islands_agree_bit_for_bit_under_compression(url, compressor):
    start, rng = {"w": np.zeros((8, 16)), "b": np.zeros(5)}, np.random.default_rng(0)
    settings = {"compressor": compressor, "outer": OUTER, "fragments": 2, "min_islands": 2}

    def run(name, stride):
        with Walker(url, name, stride, start, every=2, delay=0, **settings) as walker:
            return walker.walk(8).finish().params

    a, b = together(*(functools.partial(run, name, rng.uniform(1, 2)) for name in "ab"))
    jax.tree.map(np.testing.assert_array_equal, a, b)
    assert a["w"].mean() > 4


def test_finish_hands_in_the_rest_and_the_others_go_on(url):
    start, settings = {"w": np.zeros(3), "v": np.zeros(2)}, {"fragments": 2, "min_islands": 2}
    with (
        Walker(url, "a", 1.0, start, every=100, **settings) as a,
        Walker(url, "b", 3.0, start, every=100, **settings) as b,
    ):
        b.walk(2)
        together(a.walk(2).finish, lambda: b.reach(2))
        assert a.value == a.params["v"][0] == b.value == 4
        began = time.monotonic()
        assert b.walk(5).finish().value == 19
        assert time.monotonic() - began < 15  # It waited neither for a nor for min_islands.
    assert dj.load(url)["v"].tolist() == [19, 19]


def test_sharded_and_mixed_leaves_keep_their_kind(url):
    mesh = jax.make_mesh((2, 4), ("x", "y"))
    start = {
        "w": jax.device_put(jnp.zeros((4, 8)), jax.NamedSharding(mesh, jax.P("x", "y"))),
        "half": jnp.zeros(3, jnp.bfloat16),
        "count": jnp.int32(7),
        "key": jax.random.key(1),
        "empty": jnp.zeros((0, 2)),
    }
    with jax.set_mesh(mesh), dj.Island(url, every=np.int64(2), delay=1, outer=None) as island:
        params = island.join(start)
        for _ in range(5):
            params = island.step(params | {name: params[name] + 1 for name in ("w", "half")})
        params = island.finish(params)
    assert params["w"].sharding == start["w"].sharding and params["half"].dtype == jnp.bfloat16
    assert params["count"] is start["count"] and params["key"] is start["key"]
    np.testing.assert_allclose(params["w"], 5)
    assert params["half"].tolist() == [5, 5, 5]


def test_float64_is_not_rounded(url, x64):
    with Walker(url, "a", 1e-12, {"w": np.ones(2)}, every=2, delay=0, outer=optax.sgd(0.5)) as a:
        assert a.walk(4).finish().value == pytest.approx(1 + 2e-12, abs=1e-15)

"""The compressors that work by blocks: their definitions, their bytes, and sharded leaves."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import decentjax as dj
from decentjax._trees import nbytes
from decentjax.compression import Codec
from decentjax.compression._blocks import Blocks
from tests.helpers import assert_close, collectives

C = dj.compression
ROWS = jax.P("workers")


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def through(compressor, tree):
    codec = Codec(compressor, tree)
    return jax.jit(lambda tree: codec.decode(codec.encode(tree)))(tree)


@pytest.mark.parametrize(("bits", "top"), [(4, 7), (8, 127)])
def test_blockwise_rounds_each_run_on_its_own_scale(bits, top):
    runs = normal(24, 64) * np.logspace(-20, 20, 24, dtype=np.float32)[:, None]
    scale = np.abs(runs).max(1, keepdims=True)
    result = through(C.blockwise(bits), runs.reshape(3, 512)).reshape(24, 64)
    assert_close(result / scale, np.round(runs / scale * top) / top, 1e-6)


def test_two_bits_come_close_to_the_best_four_levels_and_never_lose_more_than_a_block():
    x = normal(16, 512)
    x[8:] **= 7
    error = np.asarray(through(C.blockwise(2), x)) - x
    # On normal values the best four levels lose 0.1175, and the best three 0.190 (Max, 1960).
    assert (error[:8] ** 2).mean() < 0.125
    assert ((error**2).reshape(-1, 64).sum(1) < (x**2).reshape(-1, 64).sum(1)).all()


@pytest.mark.parametrize("size", [1, 4, 64, 256, 1024])
def test_block_max_keeps_the_largest_of_each_set_as_one_of_two_sizes(size):
    # Few digits, since the lowest bits of a magnitude don't count.
    sets = normal(3, size, 32).astype(jax.numpy.bfloat16).astype(np.float32)
    result = np.array([through(C.block_max(size), block.ravel()) for block in sets])
    result, largest = result.reshape(sets.shape), np.abs(sets).max(1)
    assert ((result != 0).sum(1) == 1).all()
    assert_close((sets * np.sign(result)).sum(1), largest, 0)
    for sent, exact in zip(np.abs(result).sum(1), largest, strict=True):
        large = exact >= exact.mean()
        expected = np.where(large, exact[large].mean(), exact[~large].mean())
        np.testing.assert_allclose(sent, expected, rtol=2**-7)


def test_block_max_keeps_zeros_and_shows_what_is_not_finite():
    assert not np.any(through(C.block_max(4), np.zeros((5, 70), np.float32)))
    for bad in (np.nan, np.inf, -np.inf):
        x = normal(300)
        x[17] = bad
        assert not np.isfinite(through(C.block_max(4), x)[17])


@pytest.mark.parametrize(
    "compressor", [C.blockwise(2), C.blockwise(8), C.block_max(5), C.block_max(300)], ids=repr
)
def test_the_bytes_that_auto_plans_with_are_those_of_the_payload(compressor):
    for shape in [(), (0, 3), (7,), (48, 144), (1031,), (6, 10, 12), (512, 1024)]:
        payload = jax.eval_shape(compressor.encode, jax.ShapeDtypeStruct(shape, np.float32))
        assert compressor.message_bytes(shape, 4) == nbytes(payload)


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "compressor", [C.block_max(5), C.block_top_k(0.2, 64), C.top_k(0.2), C.blockwise(4)], ids=repr
)
def test_a_sum_of_messages_is_the_sum_of_what_they_decode_to(compressor, sharded):
    trees = [normal(3, 20, 13), normal(3, 50), normal(3, 50)[::-1], normal(3, 6, 36, 310)]
    codec = Codec(compressor, [x[0] for x in trees], sharded)

    @jax.jit
    def both(trees):
        messages = jax.vmap(codec.encode)(trees)
        return codec.add([x[0] for x in trees], messages), jax.vmap(codec.decode)(messages)

    total, each = both(trees)
    assert_close(total, [x[0] + np.sum(y, 0) for x, y in zip(trees, each, strict=True)])


def test_block_top_k_keeps_the_largest_of_each_run():
    runs = normal(24, 64)
    expected = np.where(np.abs(runs) >= np.sort(np.abs(runs))[:, -7:-6], runs, 0).reshape(3, 512)
    assert_close(through(C.block_top_k(0.1, 64), runs.reshape(3, 512)), expected, 0)
    rounded = through(C.block_top_k(0.1, 64, bits=8), runs.reshape(3, 512))
    assert_close(rounded, expected, np.abs(runs).max() / 254)


def test_entries_return_to_their_places_in_awkward_shapes():
    tree = [normal(*shape) for shape in [(1031,), (404, 3), (6, 10, 12), (300,)]]
    assert_close(through(C.block_top_k(1.0), tree), tree, 0)


def test_block_top_k_keeps_what_is_not_finite():
    x = normal(4, 64)
    x[0, 3], x[1, 0], x[3, 63] = np.nan, -np.nan, -np.inf
    result = through(C.block_top_k(0.05, 64), x)
    np.testing.assert_array_equal(np.isfinite(result), np.isfinite(x))


def test_four_bits_take_under_fifteen_hundredths_of_float32_in_any_shape():
    rng = np.random.default_rng(0)
    shapes = [(n,) for n in range(48, 3000)]
    shapes += [tuple(rng.integers(1, 200, rng.integers(2, 5)).tolist()) for _ in range(3000)]
    for shape in shapes:
        blocks, entries = Blocks.of(shape, 64), np.prod(shape)
        if entries >= 48:
            assert 48 <= blocks.size <= 96
            sent = np.prod(blocks.cuts) * blocks.count * (-(-blocks.size // 2) + 4)
            assert sent < 0.15 * 4 * entries, shape
    for shape in [(1000, 1), (1000, 3), (256, 65), (7, 100), (3, 3, 5, 10), (50257, 768), (97,)]:
        x = jax.ShapeDtypeStruct(shape, np.float32)
        assert nbytes(jax.eval_shape(C.blockwise(4).encode, x)) < 0.15 * nbytes(x)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("compressor", [C.blockwise(4), C.block_top_k(0.05, bits=2)])
def test_a_sharded_leaf_stays_where_it_is(compressor, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu")[:4])
    both = ("a", "b")
    cases = [
        ((404, 3), jax.P(both)),
        ((64, 100), jax.P(None, both)),
        ((6, 12, 64), jax.P(None, "a", "b")),
    ]
    tree = [normal(*shape) for shape, _ in cases]
    sharded = jax.device_put(tree, [jax.NamedSharding(mesh, spec) for _, spec in cases])
    codec = Codec(compressor, sharded)
    encode, decode = jax.jit(codec.encode), jax.jit(codec.decode)
    message = encode(sharded)
    result = decode(message)
    assert collectives(encode, sharded) == collectives(decode, message) == []
    for part in jax.tree.leaves((message, result)):
        assert part.addressable_shards[0].data.size == part.size // 4
    for leaf, original in zip(result, sharded, strict=True):
        assert leaf.sharding.is_equivalent_to(original.sharding, leaf.ndim)
    assert_close(result, through(compressor, tree), 1e-6)


@pytest.mark.parametrize("compressor", [C.block_top_k(0.1, 64), C.top_k(0.1), C.power_sgd(2)])
def test_a_sharded_worker_selects_as_a_whole_one_does(compressor):
    # Here lax.top_k of a sharded leaf aborts the process.
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 4)), ("workers", "model"))
    x = normal(2, 32, 48)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=ROWS, out_specs=ROWS, axis_names={"workers"})
    def run(x):
        return through(compressor, x[0])[None]

    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("workers", "model")))
    assert (collectives(run, sharded) == []) == compressor.by_blocks
    assert_close(np.asarray(run(sharded))[1], through(compressor, x[1]))


@pytest.mark.parametrize("compressor", [C.blockwise(2), C.block_top_k(0.1, 64, bits=4)])
def test_joined_leaves_decode_as_each_alone(compressor):
    shapes = [(64, 64), (128,), (), (0, 3), (7, 33), (3, 512), (300, 256), (7, 33)]
    tree = [(i + 1) * normal(*shape) for i, shape in enumerate(shapes)]
    tree[1][5] = np.nan
    codec = Codec(compressor, tree, sharded=False)
    message = jax.jit(codec.encode)(tree)
    for joined, alone in zip(
        jax.jit(codec.decode)(message), through(compressor, tree), strict=True
    ):
        np.testing.assert_allclose(joined, alone, rtol=1e-6)
    assert nbytes(message) == nbytes(jax.eval_shape(Codec(compressor, tree).encode, tree))


def test_leaves_of_all_shapes_are_sorted_as_one():
    tree = [normal(64, 64), normal(128), normal(3, 512)]
    program = jax.jit(Codec(C.block_top_k(0.1, 64), tree, sharded=False).encode).lower(tree)
    assert program.as_text().count("chlo.top_k") == 1

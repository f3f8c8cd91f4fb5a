"""All-gather and all-to-all, over all workers or within groups of them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from decentjax._trees import PyTree, cast_like, nbytes, widen
from decentjax.collectives._axis import Axis, model_is_sharded
from decentjax.collectives._exchange import exchange
from decentjax.collectives._meter import record_on, unmetered
from decentjax.collectives._wire import send_tree
from decentjax.topology import Topology, from_matrix

_MAX_UNROLLED = 16
#: An axis may be split over this many devices, and still be padded in place.
_MOST_SHARDS = 8


def all_gather(tree: PyTree, axis: Axis, *, invariant: bool = False) -> PyTree:
    """Every member's `tree`, on a new leading axis.

    `invariant` tells a checked `shard_map` that the result is the same on all devices.
    """
    tree = axis.vary(tree)
    record_on(axis, axis.world * (axis.size - 1) * nbytes(tree))
    if _on_one_device(axis):
        members = slice(None) if axis.size == axis.per_device else _local_members(axis)
        return jax.tree.map(lambda x: axis.block(x)[members], tree)
    if _needs_shifts(axis):
        return _by_shifts(lambda k: tree, axis)

    def move(x: jax.Array) -> jax.Array:
        to = "invarying" if invariant and axis.is_checked() else "varying"
        gathered = lax.all_gather(
            axis.block(x), axis.device_names, axis_index_groups=_groups(axis), to=to
        )
        return gathered.reshape(axis.size, *x.shape)

    return send_tree(move, tree)


def all_to_all(tree: PyTree, axis: Axis) -> PyTree:
    """Send row `j` of each leaf to member `j`; row `j` of the result came from member `j`."""
    tree = axis.vary(tree)
    record_on(axis, axis.world * (axis.size - 1) * nbytes(tree) // axis.size)
    if _on_one_device(axis):
        return jax.tree.map(lambda x: axis.block(x)[_local_members(axis), axis.rank()], tree)
    if _needs_shifts(axis):
        return _by_shifts(
            lambda k: jax.tree.map(lambda x: x[(axis.rank() + k) % axis.size], tree), axis
        )

    def move(x: jax.Array) -> jax.Array:
        workers = axis.per_device
        # Axes: receiving device, sending row, receiving row.
        block = axis.block(x).reshape(workers, axis.size // workers, workers, *x.shape[1:])
        block = lax.all_to_all(
            block.swapaxes(0, 1), axis.device_names, 0, 0, axis_index_groups=_groups(axis)
        )
        return block[:, :, axis.local_index()].reshape(x.shape)

    return send_tree(move, tree, keep=1)


def to_chunks(leaf: jax.Array, count: int) -> jax.Array:
    """Flatten `leaf`, pad it with zeros and cut it into `count` equal rows."""
    width = math.ceil(leaf.size / count)
    return jnp.pad(leaf.ravel(), (0, count * width - leaf.size)).reshape(count, width)


def from_chunks(chunks: jax.Array, like: Any) -> jax.Array:
    return chunks.ravel()[: like.size].reshape(like.shape)


def _comb_axis(shape: tuple[int, ...], count: int, is_sharded: bool) -> int | None:
    """An axis to deal out entry by entry: the first that `count` divides.

    Flattening would gather a sharded leaf, so there the longest axis is padded instead.
    """
    even = next((i for i, size in enumerate(shape) if size and size % count == 0), None)
    return int(np.argmax(shape)) if even is None and shape and is_sharded else even


def _pieces(length: int, count: int) -> int:
    """An axis that must be padded is padded in this many pieces, so that its shards stay whole."""
    return math.gcd(length, _MOST_SHARDS) if length % count else 1


def dealt_shape(shape: tuple[int, ...], count: int, is_sharded: bool) -> tuple[int, ...]:
    """That of one row of `deal`."""
    if (i := _comb_axis(shape, count, is_sharded)) is None:
        return (-(-math.prod(shape) // count),)
    pieces = _pieces(shape[i], count)
    return (*shape[:i], pieces * -(-shape[i] // (pieces * count)), *shape[i + 1 :])


def _resized(leaf: jax.Array, i: int, pieces: int, length: int) -> jax.Array:
    """`leaf` with axis `i` of this `length`, by padding or cutting each of its `pieces`."""
    before, old, after = leaf.shape[:i], leaf.shape[i], leaf.shape[i + 1 :]
    if old == length:
        return leaf
    leaf = leaf.reshape(*before, pieces, old // pieces, *after)
    edges = [(0, (length - old) // pieces * (axis == i + 1), 0) for axis in range(leaf.ndim)]
    return lax.pad(leaf, jnp.zeros((), leaf.dtype), edges).reshape(*before, length, *after)


def deal(leaf: jax.Array, count: int) -> jax.Array:
    """Like `to_chunks`, but the rows stay sharded as `leaf` is."""
    if (i := _comb_axis(leaf.shape, count, model_is_sharded())) is None:
        return to_chunks(leaf, count)
    row = dealt_shape(leaf.shape, count, model_is_sharded())
    leaf = _resized(leaf, i, _pieces(leaf.shape[i], count), count * row[i])
    return jnp.moveaxis(leaf.reshape(*row[: i + 1], count, *row[i + 1 :]), i + 1, 0)


def collect(rows: jax.Array, like: Any) -> jax.Array:
    """The inverse of `deal`."""
    if (i := _comb_axis(like.shape, len(rows), model_is_sharded())) is None:
        return from_chunks(rows, like)
    shape = (*like.shape[:i], len(rows) * rows.shape[i + 1], *like.shape[i + 1 :])
    leaf = jnp.moveaxis(rows, 0, i + 1).reshape(shape)
    return _resized(leaf, i, _pieces(like.shape[i], len(rows)), like.shape[i])


def chunking(keeps_shards: bool) -> tuple[Callable[..., jax.Array], Callable[..., jax.Array]]:
    """How to cut a leaf into rows, and to join them. Flat chunks are quicker."""
    return (deal, collect) if keeps_shards else (to_chunks, from_chunks)


def mean_of_rows(rows: jax.Array) -> jax.Array:
    """XLA's CPU reduction over a few long rows takes many times longer than adding them up."""
    if len(rows) > _MAX_UNROLLED:
        return rows.mean(0)
    return functools.reduce(jnp.add, [rows[k] for k in range(len(rows))]) / len(rows)


def scatter_mean(tree: PyTree, axis: Axis, *, flat: bool = False) -> PyTree:
    """This member's chunk of each leaf's mean over the group. `gather_chunks` completes it."""
    cut, _ = chunking(model_is_sharded() and not flat)
    chunks = all_to_all(jax.tree.map(lambda x: cut(x, axis.size), tree), axis)
    # About the first row, so that the mean of equal values is that value.
    means = jax.tree.map(lambda rows: rows[0] + mean_of_rows(rows - rows[0]), widen(chunks))
    return cast_like(means, tree)


def gather_chunks(
    chunks: PyTree, like: PyTree, axis: Axis, *, flat: bool = False, invariant: bool = False
) -> PyTree:
    """Join the members' chunks into leaves of the shapes in `like`."""
    _, join = chunking(model_is_sharded() and not flat)
    return jax.tree.map(join, all_gather(chunks, axis, invariant=invariant), like)


def _on_one_device(axis: Axis) -> bool:
    return axis.size == 1 or axis.per_device % (axis.size * axis.stride) == 0


def _needs_shifts(axis: Axis) -> bool:
    """`lax` can't express groups that take part of one device and part of another.

    And before an all-gather or an all-to-all, XLA gathers a sharded array on each of its devices.
    """
    is_sharded = model_is_sharded() and axis.size <= _MAX_UNROLLED and not axis.is_checked()
    return is_sharded or (axis.size < axis.world and axis.per_device > 1)


def _local_members(axis: Axis) -> jax.Array:
    return axis.local_index() + (jnp.arange(axis.size) - axis.rank()) * axis.stride


def _groups(axis: Axis) -> list[list[int]] | None:
    if axis.size == axis.world:
        return None
    ranks = np.arange(axis.world).reshape(-1, axis.size, axis.stride)
    return ranks.swapaxes(1, 2).reshape(-1, axis.size).tolist()


@functools.lru_cache(maxsize=256)
def _shift(size: int, k: int) -> Topology:
    ranks = np.arange(size)
    return from_matrix(scipy.sparse.csr_array((np.ones(size), (ranks, (ranks - k) % size))))


def _by_shifts(message: Any, axis: Axis) -> PyTree:
    """Send `message(k)` k places on, for each k, and sort what arrives by sender."""
    with unmetered():
        parts = [jax.tree.map(lambda x: x[None], message(0))] + [
            exchange(message(k), _shift(axis.size, k), 0, axis, lambda inbox: inbox.stacked(1))
            for k in range(1, axis.size)
        ]
    return jax.tree.map(lambda *rows: jnp.roll(jnp.concat(rows[::-1]), axis.rank() + 1, 0), *parts)

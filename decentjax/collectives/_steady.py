"""Means that weigh the workers, and means that leave equal values as they are."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import lax

from decentjax._packing import Packing
from decentjax._trees import PyTree, cast_like, cut, displacement, on_cpus, widen
from decentjax.collectives._accelerators import without_overlap
from decentjax.collectives._axis import Axis, model_is_sharded
from decentjax.collectives._exchange import weighted
from decentjax.collectives._hashes import hashed
from decentjax.collectives._meter import unmetered
from decentjax.collectives._reduce import mean, record_allreduce
from decentjax.collectives._wire import is_narrow

#: The mean of equal digits, which are below 2048, is off by less than this.
_SAME_DIGIT = 1e-3
#: Leaves whose sizes are multiples of this are compiled as one.
_WIDTH = 64


def weighted_mean(
    tree: PyTree,
    weight: jax.Array | None,
    axis: Axis,
    reduce: Callable[[PyTree], PyTree] | None = None,
) -> PyTree:
    """`sum(weight x) / sum(weight)`, or zeros if no worker has weight. `reduce` is a plain mean."""
    reduce = reduce or (lambda part: mean(part, axis_name=axis))
    if weight is None or any(map(is_narrow, jax.tree.leaves(tree))):  # A product could overflow.
        return reduce(weighted_share(tree, weight, axis))
    sums, usual = reduce((_scaled(tree, weight), weight))
    return jax.tree.map(lambda x: x / _nonzero(usual).astype(x.dtype), sums)


def weighted_share(tree: PyTree, weight: jax.Array | None, axis: Axis) -> PyTree:
    """`tree`, scaled so that the workers' plain mean is their weighted one."""
    return (
        tree if weight is None else _scaled(tree, weight / _nonzero(mean(weight, axis_name=axis)))
    )


def _scaled(tree: PyTree, factor: jax.Array) -> PyTree:
    return cast_like(jax.tree.map(lambda x: weighted(factor, x), widen(tree)), tree)


def _nonzero(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 1, x)


def steady_mean(
    tree: PyTree, axis: Axis, weight: jax.Array | None = None, near: PyTree = None
) -> PyTree:
    """The workers' mean, in which a leaf that is equal on all of them keeps its bits.

    A rounded sum can't promise that, so a checksum of each leaf travels along; like a header, it
    is not counted. Given `near`, such as the last mean, the offsets from it are averaged, and then
    single entries keep their bits too. That needs a `near` that all share, so it is checked first.
    """
    if axis.size == 1 or not jax.tree.leaves(tree):
        return tree
    if axis.size < axis.world and weight is None:  # A group's mean is exact already.
        return mean(tree, axis_name=axis)

    # In XLA's plan for GPUs, joining costs a fifth of a model of scratch. Under a checked
    # shard_map, JAX can't vmap a branch that closes over an array, such as the rows' owners.
    apart = model_is_sharded() or not on_cpus() or axis.is_checked()
    leaves = jax.tree.leaves(tree)
    widths = [_WIDTH if x.size % _WIDTH == 0 else x.size for x in leaves]
    views = [(x.size // width, width) for x, width in zip(leaves, widths, strict=True)]
    rows = Packing(tree, views, apart)
    tree = rows.join(tree)

    def where_shared(values: PyTree, own: jax.Array, usual: jax.Array) -> PyTree:
        flags = cut((abs(own - usual) < _SAME_DIGIT).all(1), list(map(len, rows.groups)), 0)
        return [
            jnp.where(flag[rows.owners(group), None] if len(group) > 1 else flag[0], x, 0)
            for group, flag, x in zip(rows.groups, flags, lax.stop_gradient(values), strict=True)
        ]

    if near is not None:
        digits = _digits(rows, near := rows.join(near))
        with unmetered():
            usual = without_overlap(functools.partial(mean, axis_name=axis), digits, axis)
        near = where_shared(near, digits, usual)
        offset = weighted_mean(displacement(near, tree), weight, axis)
        return rows.split(cast_like(optax.tree.add(widen(near), offset), tree))
    digits = _digits(rows, tree)
    with unmetered():
        result, usual = weighted_mean((tree, digits), weight, axis)
    record_allreduce((tree, weight), axis)
    error = where_shared(displacement(result, tree), digits, usual)
    return rows.split(cast_like(optax.tree.add(widen(result), error), tree))


def _digits(rows: Packing, values: list[jax.Array]) -> jax.Array:
    """A row for each leaf: its hash, as three small numbers that add up exactly."""

    def by_leaf(group: list[int], x: jax.Array) -> jax.Array:
        words = hashed(x)
        if len(group) == 1:
            return words.sum(dtype=jnp.uint32)
        by_row = words.sum(range(1, words.ndim), dtype=jnp.uint32)
        return jax.ops.segment_sum(by_row, rows.owners(group), len(group), True)

    hashes = jnp.hstack(list(map(by_leaf, rows.groups, values)))
    shifts = 21 * lax.broadcasted_iota("uint32", (1, 3), 1) // 2
    return ((hashes[:, None] >> shifts) % 2048).astype(jnp.float32)

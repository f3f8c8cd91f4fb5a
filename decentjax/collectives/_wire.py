"""Put a pytree on the wire: few messages, and no wider than its dtypes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from decentjax._trees import PyTree, cut
from decentjax.collectives._axis import model_is_sharded, varying_axes
from decentjax.collectives._order import in_order

#: Above this size, copying a leaf into a bucket costs more than a message of its own.
SMALL_LEAF_BYTES = 2 * 1024 * 1024
BUCKET_BYTES = 16 * 1024 * 1024

Move = Callable[[jax.Array], jax.Array]


def pack(tree: PyTree, keep: int = 0) -> tuple[list[jax.Array], Callable[[list[Any]], PyTree]]:
    """Join the small leaves of each dtype into flat buckets; a large leaf is its own bucket.

    The first `keep` axes of the leaves stay axes of the buckets. The function returned splits
    buckets again, whatever their leading axes have become.
    """
    leaves, structure = jax.tree.flatten(tree)
    groups = _group(leaves)
    shapes = [leaf.shape[keep:] for leaf in leaves]

    def join(group: list[int]) -> jax.Array:
        if len(group) == 1:
            return leaves[group[0]]
        flat = [leaves[i].reshape(*leaves[i].shape[:keep], math.prod(shapes[i])) for i in group]
        return jnp.concatenate(flat, axis=-1)

    def unpack(buckets: list[Any]) -> PyTree:
        result = {}
        for group, bucket in zip(groups, buckets, strict=True):
            if len(group) == 1:
                result[group[0]] = bucket
                continue
            pieces = cut(bucket, [math.prod(shapes[i]) for i in group], bucket.ndim - 1)
            for i, piece in zip(group, pieces, strict=True):
                result[i] = piece.reshape(bucket.shape[:-1] + shapes[i])
        return jax.tree.unflatten(structure, [result[i] for i in range(len(leaves))])

    return [join(group) for group in groups], unpack


def _group(leaves: list[jax.Array]) -> list[list[int]]:
    # Flattening a leaf that is split over devices would gather it.
    small = -1 if model_is_sharded() else SMALL_LEAF_BYTES
    groups: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for i, leaf in enumerate(leaves):
        size = leaf.size * leaf.dtype.itemsize
        if size > small:
            groups.append([i])
            continue
        kind = (leaf.dtype, varying_axes(leaf))
        group, filled = filling.get(kind, ([], 0))
        if not group or filled + size > BUCKET_BYTES:
            group, filled = [], 0
            groups.append(group)
        group.append(i)
        filling[kind] = (group, filled + size)
    return groups


def in_turn(function: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """`function`, which treats each leaf on its own, of one bucket's leaves after another's."""
    leaves, structure = jax.tree.flatten(tree)
    results: dict[int, jax.Array] = {}
    last: dict[int, jax.Array] = {}
    for group in _group(leaves):
        piece, last = lax.optimization_barrier(({i: leaves[i] for i in group}, last))
        results |= last
        last = function(piece)
    results |= last
    return jax.tree.unflatten(structure, [results[i] for i in range(len(leaves))])


def is_narrow(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating) and jnp.finfo(leaf.dtype).bits in (8, 16)


def send(move: Move, leaf: jax.Array) -> jax.Array:
    """Apply `move`, a collective that only rearranges values, without widening `leaf`.

    XLA's CPU back end sends narrow floats as float32, so they travel as unsigned integers.
    """
    if not is_narrow(leaf):
        return in_order(move, leaf)

    @jax.custom_jvp
    def as_bits(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
        return lax.bitcast_convert_type(move(bits), x.dtype)

    as_bits.defjvp(lambda primals, tangents: (as_bits(*primals), move(*tangents)))
    return in_order(as_bits, leaf)


def send_tree(move: Move, tree: PyTree, keep: int = 0) -> PyTree:
    buckets, unpack = pack(tree, keep)
    return unpack([send(move, bucket) for bucket in buckets])

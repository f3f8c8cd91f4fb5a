"""Put a pytree on the wire: few messages, and no wider than its dtypes."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from decentjax._packing import Packing
from decentjax._trees import PyTree, nbytes
from decentjax.collectives._axis import model_is_sharded
from decentjax.collectives._order import in_order

#: Above this size, copying a leaf into a bucket costs more than a message of its own.
SMALL_LEAF_BYTES = 2 * 1024 * 1024
BUCKET_BYTES = 16 * 1024 * 1024

Move = Callable[[jax.Array], jax.Array]


def buckets_of(tree: PyTree, keep: int = 0) -> Packing:
    """Packs the small leaves of each dtype into flat buckets; a large leaf is its own bucket.

    The first `keep` axes of the leaves stay axes of the buckets.
    """
    return Packing(
        tree,
        [(math.prod(leaf.shape[keep:]),) for leaf in jax.tree.leaves(tree)],
        model_is_sharded(),
        is_small=lambda leaf: nbytes(leaf) <= SMALL_LEAF_BYTES,
        capacity=BUCKET_BYTES,
        keep=keep,
    )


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
    buckets = buckets_of(tree, keep)
    return buckets.split([send(move, bucket) for bucket in buckets.join(tree)])

"""Short stand-ins for an array, by which workers compare arrays without sending them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from decentjax._trees import PyTree, widen

#: A distance between sketches of this length is off by about 6%.
_SKETCH = 128


def hashed(leaf: jax.Array) -> jax.Array:
    """A hash of each entry and its place."""
    leaf = lax.stop_gradient(widen(leaf))
    parts = jnp.stack([leaf.real, leaf.imag], -1) if jnp.iscomplexobj(leaf) else leaf
    words = lax.bitcast_convert_type(parts, jnp.uint32)
    place = jnp.ones_like(words)
    for dimension in range(words.ndim):
        place = place * jnp.uint32(0x9E3779B1) + lax.broadcasted_iota(
            "uint32", words.shape, dimension
        )
    for factor in (place * 2 + 1, jnp.uint32(0x85EBCA6B)):
        words = (words ^ (words >> 15)) * factor + place
    return words ^ (words >> 13)


def checksum(leaf: jax.Array) -> jax.Array:
    return hashed(leaf).sum(dtype=jnp.uint32)


def sketch(tree: PyTree) -> jax.Array:
    """Sums of the entries under random signs, which keep distances. No leaf is flattened."""
    parts = [jnp.zeros(0, jnp.float32)]
    for leaf in map(jnp.atleast_1d, jax.tree.leaves(tree)):
        signed = jnp.where(hashed(jnp.zeros(leaf.shape, jnp.float32)) >> 31 == 1, leaf, -leaf)
        longest = np.argmax(leaf.shape)
        parts.append(signed.sum([axis for axis in range(leaf.ndim) if axis != longest]))
    sums = jnp.concat(parts)
    return jnp.pad(sums, (0, -len(sums) % _SKETCH)).reshape(-1, _SKETCH).sum(0)

"""A compressor that keeps a few entries."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from decentjax._checks import real
from decentjax._trees import PyTree
from decentjax.compression._blocks import add_at
from decentjax.compression._compressor import Compressor, Term, as_real, rebuilt_by, restore
from decentjax.compression._levels import magnitudes


def kept_count(fraction: float, size: int) -> int:
    # Without the margin, 0.07 of 100 entries would be 8.
    return math.ceil(fraction * size * (1 - 1e-12))


def _is_split(mesh: Any) -> bool:
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def _may_be_sharded() -> bool:
    return _is_split(jax.sharding.get_abstract_mesh())


def places_in_rows(x: jax.Array, count: int) -> jax.Array:
    """The places of each row's `count` largest magnitudes. The rows stay on their devices."""
    if not (_may_be_sharded() or _is_split(jax.typeof(x).sharding.mesh)):
        return lax.top_k(magnitudes(x), count)[1]
    # lax.top_k would gather them. Magnitudes are ordered as their bits, and integers sort faster.
    order = lax.bitcast_convert_type(magnitudes(x), f"int{8 * x.itemsize}")
    return jnp.argsort(-order, axis=-1, stable=True)[..., :count]


def whole(x: jax.Array) -> jax.Array:
    """`x` on each of its worker's devices. XLA aborts the process on picking from a sharded one."""
    return lax.with_sharding_constraint(x, jax.P()) if _may_be_sharded() else x


def places_of_largest(x: jax.Array, count: int) -> jax.Array:
    if _may_be_sharded():  # It aborts on lax.top_k even then.
        return jnp.argsort(-whole(x), stable=True)[:count]
    return lax.top_k(x, count)[1]


@dataclasses.dataclass(frozen=True)
class TopK(Compressor):
    fraction: float

    @property
    def fidelity(self) -> float:
        return self.fraction

    def encode(self, x: jax.Array) -> PyTree:
        x = whole(as_real(x)).ravel()
        places = places_of_largest(magnitudes(x), kept_count(self.fraction, x.size))
        return x[places], places.astype(jnp.uint16 if x.size <= 2**16 else jnp.uint32)

    def decode(self, payload: PyTree, like: Any) -> jax.Array:
        values, places = payload
        dense = jnp.zeros_like(values, shape=math.prod(like.shape))
        return restore(
            dense.at[places.astype(jnp.int32)].set(values) if dense.size else dense, like
        )

    def add_decoded(self, total: jax.Array, payloads: PyTree, term: Term) -> jax.Array:
        values, places = payloads
        flat = jnp.zeros_like(values, shape=total.size)
        if total.size:
            flat, _ = lax.scan(lambda x, one: (add_at(x, *one), None), flat, (term(values), places))
        return total + flat.reshape(total.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt_by(top_k, self)


def top_k(fraction: float) -> Compressor:
    """Keep the `ceil(fraction * size)` entries of largest magnitude; the others decode as zero.

    A kept entry takes 6 bytes, or 8 in an array of more than 65,536. It needs error feedback.
    Entries that are not finite count as the largest.

    Args:
      fraction: the share of entries to keep, in (0, 1].

    Returns:
      The compressor.

    >>> compressor, x = dj.compression.top_k(0.5), jnp.array([1.0, -4.0, 3.0, 2.0])
    >>> compressor.decode(compressor.encode(x), x).tolist()
    [0.0, -4.0, 3.0, 0.0]

    Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory", 2018.
    https://arxiv.org/abs/1809.07599
    """
    return TopK(real("fraction", fraction, 0, 1, exclusive=True))

"""Small signed integers that stand for multiples of a scale, packed along the last axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from decentjax._checks import integer
from decentjax._trees import on_cpus
from decentjax.compression._blocks import pad_to

#: With four levels, the small size over the large one. This is best for Gaussian entries.
_SMALL = 0.3


def checked_bits(bits: Any) -> int:
    bits = integer("bits", bits)
    if bits not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, got {bits}. For one bit, use scaled_sign().")
    return bits


def top_level(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def pack_codes(codes: jax.Array, bits: int) -> jax.Array:
    """Whole numbers below `2**bits`, in 1, 2, 4, 8 or 16 bits each."""
    codes = codes.astype(jnp.uint8 if bits <= 8 else jnp.uint16)
    if bits >= 8:
        return codes
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    length = -(-codes.shape[-1] // len(shifts))
    codes = pad_to(codes, length * len(shifts)).reshape(*codes.shape[:-1], length, len(shifts))
    return (codes << shifts.reshape(*[1] * (codes.ndim - 1), -1)).sum(-1, dtype=jnp.uint8)


def unpack_codes(codes: jax.Array, bits: int, length: int) -> jax.Array:
    if bits >= 8:
        return codes
    shifts = np.arange(0, 8, bits, dtype=np.uint8).reshape(*[1] * codes.ndim, -1)
    fields = (codes[..., None] >> shifts) & (2**bits - 1)
    return fields.reshape(*codes.shape[:-1], codes.shape[-1] * shifts.size)[..., :length]


def pack(levels: jax.Array, bits: int) -> jax.Array:
    """Whole numbers of magnitude at most `top_level(bits)`, in `bits` bits each."""
    return pack_codes(levels + top_level(bits), bits)


def unpack(codes: jax.Array, bits: int, length: int, dtype: Any) -> jax.Array:
    return unpack_codes(codes, bits, length).astype(dtype) - top_level(bits)


def magnitudes(x: jax.Array) -> jax.Array:
    """A NaN counts as infinite: on CPUs, the maximum of a long array skips its NaNs."""
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x))


def normalize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row over its largest magnitude, and that; zeros and NaN if the row is not finite."""
    largest = magnitudes(x).max(-1, keepdims=True, initial=0)
    finite = jnp.isfinite(largest)
    # XLA multiplies by the reciprocal, which is rounded, and vanishes for the largest floats.
    shrink = jnp.where(largest > 1, 1 / 16, 1).astype(x.dtype)
    unit = jnp.where(jnp.abs(x) == largest, jnp.sign(x), (x * shrink) / (largest * shrink))
    return jnp.where(finite & (largest > 0), unit, 0), jnp.where(finite, largest, jnp.nan)


def quantize(x: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """Round each row to the nearest of a few values from -scale to scale.

    The error is never larger than the row, as error feedback needs.
    """
    if bits == 2:
        # XLA's CPU back end doesn't vectorize this across an axis of length 1.
        ones = [axis for axis, length in enumerate(x.shape[:-1]) if length == 1]
        codes, scale = _two_bits(x.squeeze(ones))
        return jnp.expand_dims(codes, ones), jnp.expand_dims(scale, ones)
    unit, scale = normalize(x)
    return pack(jnp.round(unit * top_level(bits)), bits), scale


def _two_bits(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The scale is fitted, since the largest magnitude would round most entries to the smallest."""
    unit, scale = normalize(x)
    size = jnp.abs(unit)

    def refit(_: Any, fits: Any) -> Any:
        return _refitted(size, fits[0][0], 0.0), _refitted(size, fits[1][0], _SMALL)

    first = jnp.minimum(2 * size.mean(-1, keepdims=True), 1), 0 * scale
    # A loop compiles sooner, but on accelerators it would hold the sizes of a whole model.
    fits = jax.lax.fori_loop(0, 2, refit, (first, first), unroll=not on_cpus())
    (three, gain_of_three), (four, gain_of_four) = fits
    has_four = (gain_of_four > gain_of_three) & (size.min(-1, keepdims=True, initial=1) > 0)
    is_large = size > jnp.where(has_four, four * (1 + _SMALL), three) / 2
    of_three, of_four = jnp.where(is_large, 2 * (x > 0), 1), 2 * (x < 0) + is_large
    codes = pack_codes(jnp.where(has_four, of_four, of_three), 2)
    return codes, scale * jnp.where(has_four, -four, three)


def _refitted(size: jax.Array, scale: jax.Array, small: float) -> tuple[jax.Array, jax.Array]:
    """One of Lloyd's iterations for the sizes `small * scale` and `scale`.

    Returns the new scale, and by how much it lowers the squared error from that of sending zeros.
    """
    levels = jnp.where(size > scale * (1 + small) / 2, 1, small).astype(size.dtype)
    overlap, norm = (levels * size).sum(-1, keepdims=True), (levels**2).sum(-1, keepdims=True)
    scale = overlap / jnp.where(norm > 0, norm, 1)
    return scale, scale * overlap


def dequantize(payload: tuple[jax.Array, jax.Array], bits: int, length: int) -> jax.Array:
    """With 2 bits, a negative scale marks a row of four levels. The others have zero and ±scale."""
    codes, scale = payload
    levels, top = unpack(codes, bits, length, scale.dtype), top_level(bits)
    if bits == 2:
        of_four = jnp.where(jnp.abs(levels) == 1, _SMALL, 1) * jnp.where(levels > 0, 1, -1)
        return jnp.where(scale < 0, of_four.astype(scale.dtype), levels) * scale
    # XLA divides by a constant through its rounded reciprocal, and the ends must be exact.
    return jnp.where(jnp.abs(levels) == top, jnp.sign(levels), levels / top) * scale

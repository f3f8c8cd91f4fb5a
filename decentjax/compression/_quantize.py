"""Compressors that keep every entry, in fewer bits."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from decentjax._trees import PyTree
from decentjax.compression._compressor import Compressor, as_real, rebuilt_by, restore

#: Bagua adds this to every range.
_RANGE_EPSILON = 1e-7


def saturate(x: jax.Array, dtype: Any) -> jax.Array:
    largest = float(jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else x.dtype).max)
    largest = min(largest, float(jnp.finfo(x.dtype).max))
    return jnp.clip(x, -largest, largest)


@dataclasses.dataclass(frozen=True)
class BFloat16(Compressor):
    fidelity = 1.0

    def encode(self, x: jax.Array) -> PyTree:
        x = as_real(x).astype(jnp.float32)
        x = jnp.where(jnp.isfinite(x), saturate(x, jnp.bfloat16), x)
        return lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16)

    def decode(self, payload: PyTree, like: Any) -> jax.Array:
        # XLA may cancel a cast to bfloat16 against the cast back, and error feedback would then
        # see no error. It leaves a shift alone.
        values = lax.bitcast_convert_type(payload.astype(jnp.uint32) << 16, jnp.float32)
        return restore(jnp.where(jnp.isfinite(values), saturate(values, like.dtype), values), like)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt_by(bfloat16, self)


@dataclasses.dataclass(frozen=True)
class MinMaxUInt8(Compressor):
    fidelity = 1.0

    def encode(self, x: jax.Array) -> PyTree:
        x = as_real(x)
        # On CPUs, the maximum of a long array skips its NaNs.
        low, high = (
            x.min(initial=jnp.inf),
            jnp.where(jnp.isnan(x), jnp.inf, x).max(initial=-jnp.inf),
        )
        # In halves, so that the range of two huge values doesn't overflow.
        scale = 127.5 / (high / 2 - low / 2 + _RANGE_EPSILON / 2)
        top = jnp.round(high * scale)
        codes = jnp.clip(jnp.round(x * scale) - top + 255, 0, 255)
        constant, finite = low == high, jnp.isfinite(low) & jnp.isfinite(high)
        grid = jnp.where(constant, jnp.stack([1, high]), jnp.stack([scale, top]))
        codes = jnp.where(constant | ~finite, 255, codes)
        return codes.astype(jnp.uint8), jnp.where(finite, grid, jnp.nan)

    def decode(self, payload: PyTree, like: Any) -> jax.Array:
        codes, (scale, top) = payload
        below_top = (255 - codes).astype(scale.dtype)
        return restore(saturate((top - below_top) / scale, like.dtype), like)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt_by(minmax_uint8, self)


@dataclasses.dataclass(frozen=True)
class ScaledSign(Compressor):
    fidelity = 0.3

    def encode(self, x: jax.Array) -> PyTree:
        x = as_real(x).ravel()
        # Half the mean can't overflow, so it is finite just when all entries are.
        half = jnp.sum(jnp.abs(x) * (0.5 / max(x.size, 1)))
        scale = jnp.where(jnp.isfinite(half), saturate(2 * half, x.dtype), jnp.nan)
        return jnp.packbits(x >= 0), scale

    def decode(self, payload: PyTree, like: Any) -> jax.Array:
        bits, scale = payload
        positive = jnp.unpackbits(bits, count=math.prod(like.shape))
        return restore(jnp.where(positive, scale, -scale), like)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt_by(scaled_sign, self)


def bfloat16() -> Compressor:
    """Round to bfloat16: 2 bytes an entry, and a relative error of at most 2**-8.

    Returns:
      The compressor.

    >>> compressor, x = dj.compression.bfloat16(), jnp.array([1.0, 257.0])
    >>> compressor.decode(compressor.encode(x), x).tolist()
    [1.0, 256.0]
    """
    return BFloat16()


def minmax_uint8() -> Compressor:
    """Bagua's quantiser: round to 256 evenly spaced values that span the array.

    With `s = 255 / (max - min + 1e-7)` the values are multiples of `1 / s`, the highest being
    `round(max s) / s`. The error is at most `1 / (2 s)`; zeros and constant arrays are exact.
    It takes 1 byte an entry, plus 8. If any entry is not finite, all decode as NaN.

    Returns:
      The compressor.

    >>> compressor, x = dj.compression.minmax_uint8(), jnp.array([0.0, 100.4, 255.0])
    >>> compressor.decode(compressor.encode(x), x).tolist()
    [0.0, 100.0, 255.0]

    Gan et al., "BAGUA: Scaling up Distributed Learning with System Relaxations", 2021.
    https://arxiv.org/abs/2107.01499
    """
    return MinMaxUInt8()


def scaled_sign() -> Compressor:
    """Send `mean(|x|) sign(x)`, zero counting as positive: 1 bit an entry, plus 4 bytes.

    It needs error feedback. If any entry is not finite, all decode as NaN.

    Returns:
      The compressor.

    >>> compressor, x = dj.compression.scaled_sign(), jnp.array([1.0, -3.0])
    >>> compressor.decode(compressor.encode(x), x).tolist()
    [2.0, -2.0]

    Karimireddy et al., "Error Feedback Fixes SignSGD and other Gradient Compression Schemes", 2019.
    https://arxiv.org/abs/1901.09847
    """
    return ScaledSign()

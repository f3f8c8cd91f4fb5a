"""Compressors that draw from a key."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from decentjax._checks import integer, real
from decentjax._trees import PyTree
from decentjax.compression._compressor import Compressor, as_real, checked_key, rebuilt_by, restore
from decentjax.compression._levels import normalize, pack, top_level, unpack
from decentjax.compression._quantize import saturate
from decentjax.compression._sparse import kept_count, whole


@dataclasses.dataclass(frozen=True)
class RandomK(Compressor):
    fraction: float
    unbiased: bool
    needs_key = True

    @property
    def expands(self) -> bool:
        return self.unbiased

    @property
    def fidelity(self) -> float:
        return self.fraction

    def _places(self, seed: jax.Array, size: int) -> jax.Array:
        """One place in each stretch of a ring. Turning the ring makes all places equally likely."""
        count = kept_count(self.fraction, size)
        short, longer = divmod(size, count)
        stretch = jnp.arange(count + 1, dtype=jnp.uint32)
        starts = stretch * short + jnp.minimum(stretch, longer)
        key = jax.random.key(seed, impl="threefry2x32")
        lengths = jnp.concatenate([starts[-1:], jnp.diff(starts)])
        draws = jax.random.randint(key, lengths.shape, 0, lengths, jnp.uint32)
        return (draws[0] + starts[:-1] + draws[1:]) % size

    def encode(self, x: jax.Array, key: jax.Array | None = None) -> PyTree:
        x, seed = whole(as_real(x)).ravel(), jax.random.bits(checked_key(self, key), (), jnp.uint32)
        values = x[self._places(seed, x.size)] if x.size else x
        return jnp.where(jnp.isfinite(x).all(), values, jnp.nan), seed

    def decode(self, payload: PyTree, like: Any) -> jax.Array:
        (values, seed), size = payload, math.prod(like.shape)
        if not size:
            return restore(values, like)
        if self.unbiased:
            values = saturate(values * (size / values.size), like.dtype)
        dense = jnp.zeros_like(values, shape=size).at[self._places(seed, size)].set(values)
        return restore(jnp.where(jnp.isnan(values[0]), jnp.nan, dense), like)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt_by(random_k, self)


@dataclasses.dataclass(frozen=True)
class QSGD(Compressor):
    levels: int
    unbiased: bool
    needs_key = True

    @property
    def expands(self) -> bool:
        return self.unbiased

    @property
    def fidelity(self) -> float:
        return self.fidelity_for((256, 256))

    def fidelity_for(self, shape: tuple[int, ...]) -> float:
        ratio = math.sqrt(math.prod(shape)) / self.levels
        return 1 / (1 + min(ratio**2, ratio))

    @property
    def _bits(self) -> int:
        return next(bits for bits in (2, 4, 8, 16) if self.levels <= top_level(bits))

    def encode(self, x: jax.Array, key: jax.Array | None = None) -> PyTree:
        # The norm itself may overflow, so it travels as two factors.
        unit, largest = normalize(as_real(x).ravel())
        norm = jnp.maximum(jnp.linalg.norm(unit, keepdims=True), 1)
        exact = jnp.minimum(jnp.abs(unit) / norm, 1) * self.levels
        up = jax.random.uniform(checked_key(self, key), unit.shape, unit.dtype) < exact % 1
        levels = jnp.sign(unit) * (jnp.floor(exact) + up)
        return pack(levels, self._bits), jnp.concatenate([largest, norm])

    def decode(self, payload: PyTree, like: Any) -> jax.Array:
        codes, (largest, norm) = payload
        levels = unpack(codes, self._bits, math.prod(like.shape), norm.dtype)
        shrink = 1 if self.unbiased else self.fidelity_for(like.shape)
        return restore(
            saturate(levels * (norm * (shrink / self.levels)) * largest, like.dtype), like
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt_by(qsgd, self)


def random_k(fraction: float, *, unbiased: bool = False) -> Compressor:
    """Keep `k = ceil(fraction * size)` entries at random; the others decode as zero.

    One is drawn from each of k stretches, which needs no sort, and every entry is kept with
    probability `k / size`. A kept entry takes 4 bytes, and a seed of 4 bytes stands for all their
    places. It needs error feedback. If any entry is not finite, all decode as NaN.

    Args:
        fraction: The share of entries to keep, in (0, 1].
        unbiased: Multiply by `size / k`, so that the expected result is the array. The error can
            then exceed the array, which neither error feedback nor CHOCO can bear: use it with
            `allreduce(error_feedback=False)`.

    Returns:
        The compressor, whose `encode` takes a `key`.

    >>> compressor, x = dj.compression.random_k(0.25), jnp.ones(8)
    >>> compressor.decode(compressor.encode(x, key=jax.random.key(0)), x).sum().item()
    2.0

    Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory", 2018,
    https://arxiv.org/abs/1809.07599.
    """
    return RandomK(real("fraction", fraction, 0, 1, exclusive=True), bool(unbiased))


def qsgd(levels: int, *, unbiased: bool = False) -> Compressor:
    """Round each entry at random to a multiple of `norm(x) / levels`, and divide by tau.

    The rounding is unbiased. For d entries, `tau = 1 + min(d / levels**2, sqrt(d) / levels)`, and
    dividing by it keeps the expected squared error under `(1 - 1 / tau) norm(x)**2`. So large
    arrays want many levels. It needs error feedback. If any entry is not finite, all decode as NaN.

    Args:
        levels: The steps from zero to the norm. An entry takes 2 bits for 1 level, 4 up to 7, 8 up
            to 127 and 16 up to 32,767. The norm takes 8 bytes.
        unbiased: Don't divide by tau. The error can then exceed the array, which neither error
            feedback nor CHOCO can bear: use it with `allreduce(error_feedback=False)`.

    Returns:
        The compressor, whose `encode` takes a `key`.

    >>> compressor, x = dj.compression.qsgd(2, unbiased=True), jnp.array([3.0, -3.0, 3.0, 3.0])
    >>> compressor.decode(compressor.encode(x, key=jax.random.key(0)), x).tolist()
    [3.0, -3.0, 3.0, 3.0]

    Alistarh et al., "QSGD", 2017, https://arxiv.org/abs/1610.02132; and for tau, Koloskova, Stich
    and Jaggi, 2019, https://arxiv.org/abs/1902.00340.
    """
    levels = integer("levels", levels)
    if levels > top_level(16):
        raise ValueError(f"levels must be at most {top_level(16)}, got {levels}.")
    return QSGD(levels, bool(unbiased))

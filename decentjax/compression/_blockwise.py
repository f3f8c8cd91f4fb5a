"""Compressors that treat each block of an array on its own."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from decentjax._checks import integer, real
from decentjax._trees import PyTree
from decentjax.compression._blocks import ByBlocks, SparseBlocks
from decentjax.compression._compressor import Compressor, rebuilt_by
from decentjax.compression._levels import checked_bits, dequantize, quantize
from decentjax.compression._sparse import kept_count, places_in_rows


@dataclasses.dataclass(frozen=True)
class Blockwise(ByBlocks):
    bits: int
    block_size: int

    @property
    def fidelity(self) -> float:
        return {2: 0.4, 4: 0.9, 8: 1.0}[self.bits]

    def block_bytes(self, size: int, itemsize: int) -> int:
        return -(-size * self.bits // 8) + itemsize

    def encode_blocks(self, blocks: jax.Array) -> PyTree:
        return quantize(blocks, self.bits)

    def decode_blocks(self, payload: PyTree, size: int) -> jax.Array:
        return dequantize(payload, self.bits, size)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt_by(blockwise, self)


@dataclasses.dataclass(frozen=True)
class BlockTopK(SparseBlocks):
    fraction: float
    block_size: int
    bits: int | None

    @property
    def fidelity(self) -> float:
        return self.fraction * (Blockwise(self.bits, self.block_size).fidelity if self.bits else 1)

    def encode_blocks(self, blocks: jax.Array) -> PyTree:
        size = blocks.shape[-1]
        dtype = jnp.uint8 if size <= 2**8 else jnp.uint16 if size <= 2**16 else jnp.uint32
        places = places_in_rows(blocks, kept_count(self.fraction, size))
        values = jnp.take_along_axis(blocks, places, -1)
        return quantize(values, self.bits) if self.bits else values, places.astype(dtype)

    def entries(self, payload: PyTree, size: int) -> tuple[jax.Array, jax.Array]:
        values, places = payload
        return dequantize(values, self.bits, places.shape[-1]) if self.bits else values, places

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt_by(block_top_k, self)


def blockwise(bits: int, block_size: int = 64) -> Compressor:
    """Round each block to a few values from `-scale` to `scale`.

    With 4 or 8 bits these are `2**bits - 1` evenly spaced values, the scale is the block's largest
    magnitude, and the error is at most `scale / (2**bits - 2)`. With 2 bits the scale is fitted to
    lower the squared error, and the values are ±scale and ±0.3 scale; or ±scale and 0, if that is
    closer or the block holds a zero. Zeros and constant arrays are exact. If an entry is not
    finite, its block decodes as NaN.

    A block is a run along the last axis if that is a multiple of `8 * block_size`, and may
    otherwise span rows. Either way a leaf stays sharded when an axis is split over 2, 4 or 8
    devices, unless it is too small to give each such piece a block.

    Args:
        bits: 2, 4 or 8 for each entry, packed. Below 8 it needs error feedback.
        block_size: The entries that share a scale of 4 bytes. To fit an array without much
            padding, its blocks may have from 0.75 to 1.5 times as many.

    Returns:
        The compressor.

    >>> compressor, x = dj.compression.blockwise(4), jnp.array([7.0, -7.0, 0.4, 0.0])
    >>> compressor.decode(compressor.encode(x), x).tolist()
    [7.0, -7.0, 0.0, 0.0]
    """
    return Blockwise(checked_bits(bits), integer("block_size", block_size))


def block_top_k(
    fraction: float, block_size: int | None = None, *, bits: int | None = None
) -> Compressor:
    """Keep the `ceil(fraction * size)` entries of largest magnitude in each block.

    The blocks are those of `blockwise`, so a sharded leaf stays sharded. A kept entry's place takes
    1 byte, or 2 in a block of more than 256. It needs error feedback. Entries that are not finite
    count as the largest.

    Args:
        fraction: The share of each block to keep, in (0, 1].
        block_size: By default 256, or the power of two in which `fraction` is 2 entries or more.
        bits: 2, 4 or 8, to send the kept values as `blockwise` does, with a scale for each block.
            By default they take 4 bytes each.

    Returns:
        The compressor.

    >>> compressor, x = dj.compression.block_top_k(0.5, 2), jnp.array([5.0, -4.0, 1.0, 2.0])
    >>> compressor.decode(compressor.encode(x), x).tolist()
    [5.0, 0.0, 0.0, 2.0]

    Sarfi et al., "Communication Efficient LLM Pre-training with SparseLoCo", 2025,
    https://arxiv.org/abs/2508.15706.
    """
    fraction = real("fraction", fraction, 0, 1, exclusive=True)
    if block_size is None:
        block_size = max(256, 2 ** math.ceil(1 - math.log2(fraction)))
    bits = None if bits is None else checked_bits(bits)
    return BlockTopK(fraction, integer("block_size", block_size), bits)

"""A sparse compressor that needs no sort: one entry from each small set."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from decentjax._checks import integer
from decentjax._trees import PyTree, computed_once
from decentjax.compression._blocks import SparseBlocks, pad_to
from decentjax.compression._compressor import Compressor, rebuilt_by
from decentjax.compression._levels import pack_codes, unpack_codes

#: A block is laid out as a matrix of about this many columns, each of which sends one entry.
_COLUMNS = 32
#: No block has more, so a sum of magnitudes over this number can't overflow.
_MOST_COLUMNS = 128
#: With more, the row's number would leave too few bits of a float32 to compare magnitudes by.
LARGEST_SET = 2**14


@dataclasses.dataclass(frozen=True)
class BlockMax(SparseBlocks):
    """An entry's code is its row, then a bit for its sign, then a bit for the larger size.

    The code of all ones but the last bit means that nothing is sent, so that zeros stay zeros.
    The payload is the codes' low bytes, their other bits if any, and the sizes as bfloat16's bytes.
    """

    size: int

    @property
    def block_size(self) -> int:  # type: ignore[override]
        return _COLUMNS << (self.size - 1).bit_length()  # As most leaves divide, so without a copy.

    @property
    def fidelity(self) -> float:
        return 0.5 / self.size

    def _layout(self, block_size: int) -> tuple[int, int, int]:
        """The rows and columns of a block, and the bits that a code needs beyond a byte."""
        columns = -(-block_size // self.size)
        rows = -(-block_size // columns)
        return rows, columns, next(bits for bits in (0, 1, 2, 4, 8) if rows <= 64 << bits)

    def block_bytes(self, size: int, itemsize: int) -> int:
        _, columns, more = self._layout(size)
        return columns + -(-columns * more // 8) + 4

    def encode_blocks(self, blocks: jax.Array) -> PyTree:
        rows, columns, more = self._layout(blocks.shape[-1])
        whole, blocks = (rows - 1) * columns, blocks.astype(jnp.float32)

        def largest(flat: jax.Array, first_row: int) -> jax.Array:
            """Magnitudes are ordered as their bits are, with NaN on top.

            With the code in their lowest bits, one maximum gives magnitude, row and sign together.
            """
            matrix = flat.reshape(*flat.shape[:-1], flat.shape[-1] // columns, columns)
            words = lax.bitcast_convert_type(matrix, jnp.int32)
            row = first_row + lax.broadcasted_iota(jnp.int32, words.shape, words.ndim - 2)
            sign = (words >> 31) & 1
            return ((words & (0x7FFFFFFF - in_code)) | row << 2 | sign << 1).max(-2)

        in_code = (256 << more) - 1
        if rows * columns == blocks.shape[-1]:
            best = largest(blocks, 0)
        else:  # Padding all of a block would copy it.
            last = largest(pad_to(blocks[..., whole:], columns), rows - 1)
            best = jnp.maximum(largest(blocks[..., :whole], 0), last)
        best = computed_once(best)
        magnitude = lax.bitcast_convert_type(best & ~in_code, jnp.float32)
        is_large, sizes = _two_sizes(magnitude)
        codes = jnp.where(magnitude == 0, in_code - 1, best & in_code | is_large.astype(jnp.int32))
        high = pack_codes(codes >> 8, more) if more else None
        words = [lax.bitcast_convert_type(size, jnp.int32) for size in sizes]
        halves = jnp.concat([word >> shift for word in words for shift in (16, 24)], axis=-1)
        payload = codes.astype(jnp.uint8), high, halves.astype(jnp.uint8)
        return computed_once(payload)

    def _values_and_rows(self, payload: PyTree, size: int) -> tuple[jax.Array, jax.Array]:
        (low, high, halves), (_, columns, more) = payload, self._layout(size)
        codes = low.astype(jnp.int32)
        if more:
            codes |= unpack_codes(high, more, columns).astype(jnp.int32) << 8
        b = jnp.split(halves.astype(jnp.int32), 4, -1)
        words = jnp.where(codes & 1 == 1, b[3] << 24 | b[2] << 16, b[1] << 24 | b[0] << 16)
        values = lax.bitcast_convert_type(words, jnp.float32)
        values = jnp.where(codes & 2 == 2, -values, values)
        return jnp.where(codes == (256 << more) - 2, 0, values), codes >> 2

    def entries(self, payload: PyTree, size: int) -> tuple[jax.Array, jax.Array]:
        values, row = self._values_and_rows(payload, size)
        column = lax.broadcasted_iota(jnp.int32, row.shape, row.ndim - 1)
        return values, row * row.shape[-1] + column

    def decode_blocks(self, payload: PyTree, size: int) -> jax.Array:
        """By comparing, which fuses with what reads the result, as a scatter would not."""
        (values, row), (rows, columns, _) = self._values_and_rows(payload, size), self._layout(size)
        shape = *row.shape[:-1], rows, columns
        is_sent = row[..., None, :] == lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2)
        matrix = jnp.where(is_sent, values[..., None, :], 0)
        return matrix.reshape(*shape[:-2], rows * columns)[..., :size]

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt_by(block_max, self)


def _two_sizes(magnitude: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    """Which of each row's magnitudes are large, and the means of the small and of the large.

    Each reduction and each division is a kernel to compile, so this has few of them.
    """
    shrunk, is_sent = magnitude / _MOST_COLUMNS, magnitude != 0

    def terms_of(chosen: jax.Array) -> list[jax.Array]:
        return [jnp.where(chosen, x, 0) for x in (shrunk, np.float32(1))]

    def reduced(terms: list[jax.Array], *operations: Any) -> list[jax.Array]:
        def each(first: Any, second: Any) -> list[jax.Array]:
            return [f(a, b) for f, a, b in zip(operations, first, second, strict=True)]

        rows = lax.reduce(terms, [np.float32(0)] * len(terms), each, [magnitude.ndim - 1])
        return [row[..., None] for row in rows]

    total, count, largest = reduced([*terms_of(is_sent), magnitude], lax.add, lax.add, lax.max)
    # The largest always counts as large, and so does NaN.
    is_large = ~((shrunk * count < total) & (magnitude < largest))
    sums = reduced(terms_of(is_sent & ~is_large) + terms_of(is_sent & is_large), *[lax.add] * 4)
    pairs = zip(sums[::2], sums[1::2], strict=True)
    return is_large, [total / jnp.maximum(count, 1) * _MOST_COLUMNS for total, count in pairs]


def block_max(size: int = 64) -> Compressor:
    """Keep the largest of every `size` entries, as a sign and one of two sizes. It needs no sort.

    A kept entry takes one byte up to a `size` of 64, 10 bits at 256, and at most 2 bytes. About 32
    of them share the two sizes, which take 4 bytes. Each set is spread evenly over one of
    `blockwise`'s blocks, so a sharded leaf stays sharded. It needs error feedback. Zeros stay
    zeros, and entries that are not finite count as the largest.

    Args:
        size: The entries from which one is kept, at most 16,384.

    Returns:
        The compressor.

    >>> compressor, x = dj.compression.block_max(2), jnp.array([5.0, 0.5, 1.0, -2.0])
    >>> compressor.decode(compressor.encode(x), x).tolist()
    [5.0, 0.0, 0.0, -2.0]
    """
    return BlockMax(integer("size", size, 1, LARGEST_SET))

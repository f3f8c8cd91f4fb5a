"""`block_max` and `blockwise` in NumPy, for matrices that have a block in each row.

The policy's compressors don't go through XLA, where they would take seconds to compile at each
change of plan, and would wait behind the training steps on a CPU. A row that is not finite decodes
as one that is not. A payload is two arrays with a row for each block: codes, and their scales.
"""

import dataclasses
from typing import Any

import numpy as np

#: Of a sparse code: it means that nothing is sent, so that zeros stay zeros.
_NOTHING = 254
#: With two bits, the small size over the large one, and where they part, in mean magnitudes.
_SMALL, _PARTING = 0.3, 1.23


@dataclasses.dataclass(frozen=True)
class Sparse:
    """A row is `size` runs of equal length, and the largest entry at each place in them is sent.

    Its code is the run's number, then a bit for the sign, then a bit for the larger of two sizes.
    The sizes are bfloat16's bits.
    """

    size: int

    @property
    def width(self) -> int:
        return 32 * self.size

    def payload(self, width: int, dtype: Any) -> list[tuple[int, Any]]:
        return [(width // self.size, np.uint8), (2, np.uint16)]

    def encode(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Magnitudes are ordered as their bits are. So with the code in the lowest bits, one maximum
        # gives the magnitude, the run and the sign.
        words = np.asarray(rows, np.float32).reshape(len(rows), self.size, -1).view(np.uint32)
        keys = words & np.uint32(0x7FFFFF00)
        keys |= words >> 30 & 2
        keys |= np.arange(self.size, dtype=np.uint32)[:, None] << 2
        best = keys.max(1)
        magnitudes = (best & np.uint32(0x7FFFFF00)).view(np.float32).astype(float)
        is_sent = magnitudes != 0
        mean = np.minimum(_mean(magnitudes, is_sent), magnitudes.max(1, keepdims=True))
        is_large = ~(magnitudes < mean) | (best & 0xFF == _NOTHING)
        sizes = np.hstack([_mean(magnitudes, is_sent & x) for x in (~is_large, is_large)])
        codes = np.where(is_sent, best & 0xFF | is_large, _NOTHING)
        return codes, sizes.astype(np.float32).view(np.uint32) >> 16

    def decode(self, codes: np.ndarray, sizes: np.ndarray, values: np.ndarray) -> None:
        """Fills in a value for each code. `places` says where they belong."""
        sizes = (sizes.astype(np.uint32) << 16).view(np.float32)
        chosen = np.hstack([sizes, -sizes]).take(4 * np.arange(len(codes))[:, None] + (codes & 3))
        values[:] = np.where(codes == _NOTHING, 0, chosen)

    def places(self, codes: np.ndarray) -> np.ndarray:
        """Of each code's entry in its row. No two are the same."""
        runs = np.minimum(codes >> 2, self.size - 1).astype(np.intp)
        return runs * codes.shape[1] + np.arange(codes.shape[1])


def _mean(magnitudes: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    total = magnitudes.sum(1, keepdims=True, where=chosen)
    return total / np.maximum(chosen.sum(1, keepdims=True), 1)


@dataclasses.dataclass(frozen=True)
class Dense:
    """Each entry is a level times the row's scale. A byte has codes from equal parts of the row."""

    bits: int
    width: int

    def payload(self, width: int, dtype: Any) -> list[tuple[int, Any]]:
        return [(width * self.bits // 8, np.uint8), (1, dtype)]

    def _levels(self, dtype: Any) -> np.ndarray:
        top = 2 ** (self.bits - 1) - 1
        evenly = np.arange(-top, top + 2) / top
        return np.array([_SMALL, 1, -_SMALL, -1] if self.bits == 2 else evenly, dtype)

    def encode(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale = abs(rows).max(1, keepdims=True)
        units = rows / np.where(scale > 0, scale, 1)
        if self.bits == 2:
            # The scale is fitted by least squares, so the error is never larger than the row.
            sizes = abs(units)
            is_large = sizes > _PARTING * sizes.mean(1, keepdims=True)
            codes = (rows < 0).view(np.uint8) * 2 + is_large
            levels = is_large * rows.dtype.type(1 - _SMALL) + _SMALL
            scale = scale * ((sizes * levels).sum(1) / (levels * levels).sum(1))[:, None]
        else:
            top = 2 ** (self.bits - 1) - 1
            codes = (units * top + (top + 0.5)).astype(np.uint8)
        parts = np.split(codes, 8 // self.bits, axis=1)
        return sum(part << self.bits * i for i, part in enumerate(parts)), scale  # type: ignore[return-value]

    def decode(self, codes: np.ndarray, scale: np.ndarray, values: np.ndarray) -> None:
        parts = [codes >> shift & 2**self.bits - 1 for shift in range(0, 8, self.bits)]
        np.multiply(self._levels(values.dtype).take(np.hstack(parts)), scale, out=values)

"""Encode a fragment for the policy: as rows of blocks, whatever the shapes of its leaves.

Each leaf is flattened and cut into blocks, so leaves of different scales never share one. What is
left over goes into shorter blocks, and the last of those is padded.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from decentjax.islands._row_codes import Dense, Sparse

#: It ends the name of a compressor that is applied this way.
BY_ROWS = " by rows"
#: The short blocks are so many times shorter.
_SHORTER = 8
#: So many entries are encoded at a time, which stay in the cache.
_ENTRIES = 2**16


class _Rows:
    """Blocks of one width and dtype. `spans` has a range of entries for some leaves' numbers."""

    def __init__(self, code: Any, spans: dict[int, range], width: int, dtype: Any) -> None:
        self._code, self._spans, self._width, self._dtype = code, spans, width, dtype
        counts = [-(-len(span) // width) for span in spans.values()]
        *self._starts, self._count = itertools.accumulate(counts, initial=0)
        shapes = (((self._count, length), kind) for length, kind in code.payload(width, dtype))
        self.payload = list(itertools.starmap(jax.ShapeDtypeStruct, shapes))

    def _batches(self) -> list[slice]:
        height = _ENTRIES // self._width
        return [slice(start, start + height) for start in range(0, self._count, height)]

    def _pairs(self, rows: np.ndarray, flat: Sequence[np.ndarray]) -> Iterator[Any]:
        """For each span, its entries in the rows and in its flattened leaf."""
        for (i, span), start in zip(self._spans.items(), self._starts, strict=True):
            yield rows[start:].reshape(-1)[: len(span)], flat[i][span.start : span.stop]

    def encode(self, flat: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = np.zeros((self._count, self._width), self._dtype)
        for in_rows, in_leaf in self._pairs(rows, flat):
            in_rows[:] = in_leaf
        codes, scales = (np.empty(x.shape, x.dtype) for x in self.payload)
        with np.errstate(all="ignore"):
            for batch in self._batches():
                codes[batch], scales[batch] = self._code.encode(rows[batch])
        return [codes, scales]

    def decode(self, codes: np.ndarray, scales: np.ndarray, flat: Sequence[np.ndarray]) -> None:
        rows = np.zeros((self._count, self._width), self._dtype)
        with np.errstate(all="ignore"):
            for batch in self._batches():
                self._code.decode(codes[batch], scales[batch], rows[batch])
        for in_rows, in_leaf in self._pairs(rows, flat):
            in_leaf[:] = in_rows


class RowCoder:
    """Like a `Coder`, for all of a fragment's leaves. It takes a `blockwise` or a `block_max`."""

    def __init__(self, compressor: Any, likes: Sequence[Any]) -> None:
        bits = getattr(compressor, "bits", None)
        code = Sparse(compressor.size) if bits is None else Dense(bits, compressor.block_size)
        groups: dict[tuple[int, Any], dict[int, range]] = {}
        for i, like in enumerate(likes):
            whole = like.size - like.size % code.width
            groups.setdefault((code.width, like.dtype), {})[i] = range(whole)
            groups.setdefault((code.width // _SHORTER, like.dtype), {})[i] = range(whole, like.size)
        self._groups = [_Rows(code, spans, *kind) for kind, spans in groups.items()]
        self._likes, self.count = likes, len(likes)
        self.payload = [like for rows in self._groups for like in rows.payload]

    def encode(self, leaves: Sequence[np.ndarray], *_: Any) -> list[np.ndarray]:
        flat = list(map(np.ravel, leaves))
        return [array for rows in self._groups for array in rows.encode(flat)]

    def decode(self, payload: list[np.ndarray]) -> list[np.ndarray]:
        flat = [np.empty(like.size, like.dtype) for like in self._likes]
        for rows, codes, scales in zip(self._groups, payload[::2], payload[1::2], strict=True):
            rows.decode(codes, scales, flat)
        return [leaf.reshape(like.shape) for leaf, like in zip(flat, self._likes, strict=True)]

    def compile(self) -> None:
        """There is nothing to compile."""

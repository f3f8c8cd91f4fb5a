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
        self._code, self._width, self._dtype = code, width, dtype
        self._spans = {i: span for i, span in spans.items() if span}
        counts = [-(-len(span) // width) for span in self._spans.values()]
        starts = itertools.accumulate(counts, initial=0)
        self._rows = list(itertools.starmap(slice, itertools.pairwise(starts)))
        self._count = sum(counts)
        shapes = (((self._count, length), kind) for length, kind in code.payload(width, dtype))
        self.payload = list(itertools.starmap(jax.ShapeDtypeStruct, shapes))

    def _batches(self, width: int) -> list[slice]:
        height = _ENTRIES // width
        return [slice(start, start + height) for start in range(0, self._count, height)]

    def _parts(self, flat: Sequence[np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        """For each span, its rows, and its entries in its flattened leaf."""
        for (i, span), rows in zip(self._spans.items(), self._rows, strict=True):
            yield rows, flat[i][span.start : span.stop]

    def encode(self, flat: Sequence[np.ndarray]) -> list[np.ndarray]:
        blocks = np.zeros((self._count, self._width), self._dtype)
        for rows, part in self._parts(flat):
            blocks[rows].reshape(-1)[: len(part)] = part
        codes, scales = (np.empty(x.shape, x.dtype) for x in self.payload)
        with np.errstate(all="ignore"):
            for batch in self._batches(self._width):
                codes[batch], scales[batch] = self._code.encode(blocks[batch])
        return [codes, scales]

    def add(
        self, flat: Sequence[np.ndarray], codes: np.ndarray, scales: np.ndarray, factor: float
    ) -> None:
        """A sparse payload costs only its own entries, and no pass over the leaves."""
        is_sparse = isinstance(self._code, Sparse)
        values = np.empty(codes.shape if is_sparse else (self._count, self._width), self._dtype)
        for batch in self._batches(values.shape[1]):
            self._code.decode(codes[batch], scales[batch], values[batch])
        values *= factor
        if not is_sparse:
            for rows, part in self._parts(flat):
                part += values[rows].reshape(-1)[: len(part)]
            return
        places = self._code.places(codes) + self._width * np.arange(self._count)[:, None]
        for rows, part in self._parts(flat):
            own, sent = places[rows] - self._width * rows.start, values[rows]
            if len(part) % self._width:  # Leave the padding out.
                own, sent = own[own < len(part)], sent[own < len(part)]
            part[own] += sent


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
        self.count = len(likes)
        self.payload = [like for rows in self._groups for like in rows.payload]

    def encode(self, leaves: Sequence[np.ndarray], *_: Any) -> list[np.ndarray]:
        flat = list(map(np.ravel, leaves))
        return [array for rows in self._groups for array in rows.encode(flat)]

    def add(self, flat: Sequence[np.ndarray], payload: list[np.ndarray], factor: float) -> None:
        for rows, codes, scales in zip(self._groups, payload[::2], payload[1::2], strict=True):
            rows.add(flat, codes, scales, factor)

    def compile(self) -> None:
        """There is nothing to compile."""

"""Encode a fragment for the policy: as rows of blocks, whatever the shapes of its leaves.

Each leaf is flattened and padded to whole blocks, so leaves of different scales never share one.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from decentjax.islands._row_codes import Dense, Sparse

#: It ends the name of a compressor that is applied this way.
BY_ROWS = " by rows"
#: A leaf of under so many blocks gets blocks that are so many times shorter, for less padding.
_FEW_BLOCKS, _SHORTER = 4, 8
#: So many entries are encoded at a time, which stay in the cache.
_ENTRIES = 2**16


class _Rows:
    """The leaves whose blocks have one width and dtype."""

    def __init__(self, code: Any, likes: dict[int, Any], width: int, dtype: Any) -> None:
        self._code, self._likes, self._width, self._dtype = code, likes, width, dtype
        counts = [-(-like.size // width) for like in likes.values()]
        *self._starts, self._count = itertools.accumulate(counts, initial=0)
        shapes = (((self._count, length), kind) for length, kind in code.payload(width, dtype))
        self.payload = list(itertools.starmap(jax.ShapeDtypeStruct, shapes))

    def _batches(self) -> list[slice]:
        height = _ENTRIES // self._width
        return [slice(start, start + height) for start in range(0, self._count, height)]

    def _leaves_in(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        pairs = zip(self._likes.items(), self._starts, strict=True)
        return {i: rows[at:].reshape(-1)[: x.size].reshape(x.shape) for (i, x), at in pairs}

    def encode(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = np.zeros((self._count, self._width), self._dtype)
        for i, view in self._leaves_in(rows).items():
            view[...] = leaves[i]
        codes, scales = (np.empty(x.shape, x.dtype) for x in self.payload)
        with np.errstate(all="ignore"):
            for batch in self._batches():
                codes[batch], scales[batch] = self._code.encode(rows[batch])
        return [codes, scales]

    def decode(self, codes: np.ndarray, scales: np.ndarray) -> dict[int, np.ndarray]:
        rows = np.zeros((self._count, self._width), self._dtype)
        with np.errstate(all="ignore"):
            for batch in self._batches():
                self._code.decode(codes[batch], scales[batch], rows[batch])
        return self._leaves_in(rows)


class RowCoder:
    """Like a `Coder`, for all of a fragment's leaves. It takes a `blockwise` or a `block_max`."""

    def __init__(self, compressor: Any, likes: Sequence[Any]) -> None:
        bits = getattr(compressor, "bits", None)
        code = Sparse(compressor.size) if bits is None else Dense(bits, compressor.block_size)
        groups: dict[tuple[int, Any], dict[int, Any]] = {}
        for i, like in enumerate(likes):
            width = code.width // (1 if like.size >= _FEW_BLOCKS * code.width else _SHORTER)
            groups.setdefault((width, like.dtype), {})[i] = like
        self._groups = [_Rows(code, group, *kind) for kind, group in groups.items()]
        self.count, self.payload = len(likes), [x for rows in self._groups for x in rows.payload]

    def encode(self, leaves: Sequence[np.ndarray], *_: Any) -> list[np.ndarray]:
        return [array for rows in self._groups for array in rows.encode(leaves)]

    def decode(self, payload: list[np.ndarray]) -> list[np.ndarray]:
        leaves = {}
        for i, rows in enumerate(self._groups):
            leaves |= rows.decode(*payload[2 * i : 2 * i + 2])
        return [leaves[i] for i in range(self.count)]

    def compile(self) -> None:
        """There is nothing to compile."""

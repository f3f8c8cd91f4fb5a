"""Encode a fragment as rows of blocks, so that two small programs serve a model of any shapes.

A program for each shape of leaf takes seconds to compile, and the policy's compressor may change.
Each leaf is flattened and padded to whole blocks, so leaves of different scales never share one.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

#: It ends the name of a compressor that is applied this way.
BY_ROWS = " by rows"
#: A leaf of under so many blocks gets blocks that are so many times shorter, for less padding.
_FEW_BLOCKS, _SHORTER = 4, 8
#: A program takes about so many entries at a call.
_ENTRIES = 2**18


def _width(compressor: Any, like: Any) -> int:
    size = compressor.block_size
    return size if like.size >= _FEW_BLOCKS * size else size // _SHORTER


def bytes_by_rows(compressor: Any, like: Any) -> int:
    width = _width(compressor, like)
    return -(-like.size // width) * compressor.block_bytes(width, like.dtype.itemsize)


@functools.lru_cache(maxsize=64)
def _programs(compressor: Any, shape: tuple[int, int], dtype: Any) -> tuple[Any, Any, list[Any]]:
    encode = jax.jit(compressor.encode_blocks)
    payload, tree = jax.tree.flatten(encode.eval_shape(jax.ShapeDtypeStruct(shape, dtype)))

    @jax.jit
    def decode(payload: list[Any]) -> Any:
        """The rows; or of a sparse compressor, its few values and their places in the rows."""
        rows = getattr(compressor, "entries", compressor.decode_blocks)
        return rows(jax.tree.unflatten(tree, payload), shape[1])

    return encode, decode, payload


class _Rows:
    """The leaves whose blocks have one width and dtype. A payload has a row for each block."""

    def __init__(self, compressor: Any, likes: dict[int, Any], width: int, dtype: Any) -> None:
        self._likes, self._width, self._dtype = likes, width, dtype
        counts = [-(-like.size // width) for like in likes.values()]
        *self._starts, self._count = itertools.accumulate(counts, initial=0)
        self._height = min(self._count, max(_ENTRIES // width, 1))
        self._encode, self._decode, payload = _programs(compressor, (self._height, width), dtype)
        self.payload = [jax.ShapeDtypeStruct((self._count, *x.shape[1:]), x.dtype) for x in payload]

    def _calls(self) -> list[slice]:
        """All have the same height, so the last overlaps the one before."""
        starts = [*range(0, self._count - self._height, self._height), self._count - self._height]
        return [slice(start, start + self._height) for start in starts]

    def encode(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = np.zeros((self._count, self._width), self._dtype)
        for (i, like), start in zip(self._likes.items(), self._starts, strict=True):
            rows[start:].reshape(-1)[: like.size] = np.ravel(leaves[i])
        payload = [np.empty(x.shape, x.dtype) for x in self.payload]
        for call in self._calls():
            for whole, part in zip(payload, jax.tree.leaves(self._encode(rows[call])), strict=True):
                whole[call] = part
        return payload

    def decode(self, payload: list[np.ndarray]) -> dict[int, np.ndarray]:
        rows = np.zeros((self._count, self._width), self._dtype)
        for call in self._calls():
            decoded = self._decode([part[call] for part in payload])
            if isinstance(decoded, tuple):
                values, places = map(np.asarray, decoded)
                sent = np.nonzero((values != 0) & (places < self._width))
                rows[call][sent[0], places[sent]] = values[sent]
            else:
                rows[call] = decoded
        pairs = zip(self._likes.items(), self._starts, strict=True)
        return {i: rows[at:].reshape(-1)[: x.size].reshape(x.shape) for (i, x), at in pairs}

    def compile(self) -> None:
        payload = self._encode(np.zeros((self._height, self._width), self._dtype))
        self._decode(list(map(np.asarray, jax.tree.leaves(payload))))


class RowCoder:
    """Like a `Coder`, for all of a fragment's leaves. The compressor must work by blocks."""

    def __init__(self, compressor: Any, likes: Sequence[Any]) -> None:
        groups: dict[tuple[int, Any], dict[int, Any]] = {}
        for i, like in enumerate(likes):
            if like.size:
                groups.setdefault((_width(compressor, like), like.dtype), {})[i] = like
        self._groups = [_Rows(compressor, group, *kind) for kind, group in groups.items()]
        self._likes, self.count = likes, len(likes)
        self.payload = [like for rows in self._groups for like in rows.payload]

    def encode(self, leaves: Sequence[np.ndarray], *_: Any) -> list[np.ndarray]:
        return [array for rows in self._groups for array in rows.encode(leaves)]

    def decode(self, payload: list[np.ndarray]) -> list[np.ndarray]:
        arrays, leaves = iter(payload), {}
        for rows in self._groups:
            leaves |= rows.decode([next(arrays) for _ in rows.payload])
        return [
            leaves[i] if x.size else np.zeros(x.shape, x.dtype) for i, x in enumerate(self._likes)
        ]

    def compile(self) -> None:
        for rows in self._groups:
            rows.compile()

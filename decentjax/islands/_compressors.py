"""Compressors by name, so that a reader needs no code, and deltas to bytes and back."""

import ast
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from decentjax import compression
from decentjax._trees import PyTree, nbytes
from decentjax.compression import Codec, Compressor
from decentjax.islands._by_rows import BY_ROWS
from decentjax.islands._store import DamageError

EXACT = "None"
#: Of the leaves that share a program.
_MOST_LEAVES, _MOST_BYTES = 32, 2**18


def name_of_compressor(compressor: Compressor | None) -> str:
    """The call that makes it, or the class of someone's own."""
    if compressor is None:
        return EXACT
    if not type(compressor).__module__.startswith("decentjax."):
        return type(compressor).__name__
    call: Any = compressor.__reduce__()[0]
    return f"{call.func.__name__}({', '.join(f'{k}={v!r}' for k, v in call.keywords.items())})"


def needs_code(name: str) -> bool:
    return name != EXACT and "(" not in name


@functools.lru_cache(maxsize=256)
def compressor_named(name: str) -> Compressor | None:
    if name == EXACT:
        return None
    try:
        call: Any = ast.parse(name.removesuffix(BY_ROWS), mode="eval").body
        if call.func.id in compression.__all__:
            options = {option.arg: ast.literal_eval(option.value) for option in call.keywords}
            return getattr(compression, call.func.id)(**options)
    except (SyntaxError, AttributeError, TypeError, ValueError):
        pass
    raise DamageError(f"{name!r:.80} is no compressor that this island knows")


def coders_for(compressor: Compressor | None, likes: Sequence[Any]) -> list["Coder"]:
    """Each takes the next few leaves. Small ones share a program, since a call costs more."""
    groups: list[list[Any]] = []
    for like in likes:
        if groups and len(groups[-1]) < _MOST_LEAVES and nbytes([*groups[-1], like]) < _MOST_BYTES:
            groups[-1].append(like)
        else:
            groups.append([like])
    return [_coder(_Same(compressor), tuple(group)) for group in groups]


@dataclasses.dataclass(frozen=True)
class _Same:
    """A key for a compressor, which may have no hash."""

    compressor: Compressor | None = dataclasses.field(hash=False)


@functools.lru_cache(maxsize=512)
def _coder(key: _Same, likes: tuple[Any, ...]) -> "Coder":
    return Coder(key.compressor, likes)


class Coder:
    """Encodes a list of leaves as a list of arrays. Equal layers use the same one."""

    def __init__(self, compressor: Compressor | None, likes: tuple[Any, ...]) -> None:
        self.encode: Any = lambda leaves, seed, first: leaves
        self.decode: Any = lambda payload: payload
        self.count, self.payload, self._likes = len(likes), list(likes), likes
        self._is_compiled = compressor is None
        if compressor is None:
            return
        known = {like: Codec(compressor, like) for like in set(likes)}
        codecs = [known[like] for like in likes]

        def encode(leaves: list[Any], seed: Any, first: Any) -> PyTree:
            key = jax.random.key(seed) if compressor.needs_key else None
            return [
                codec.encode(leaf, None if key is None else jax.random.fold_in(key, first + i))
                for i, (codec, leaf) in enumerate(zip(codecs, leaves, strict=True))
            ]

        def decode(payload: list[Any]) -> list[Any]:
            return list(map(Codec.decode, codecs, jax.tree.unflatten(tree, payload)))

        self.encode, self.decode = jax.jit(encode), jax.jit(decode)
        self.payload, tree = jax.tree.flatten(self.encode.eval_shape(list(likes), np.uint32(0), 0))

    def add(self, flat: Sequence[np.ndarray], payload: list[np.ndarray], factor: float) -> None:
        """Add `factor` times the decoded payload to the flattened leaves."""
        for total, leaf in zip(flat, self.decode(payload), strict=True):
            total += factor * np.asarray(leaf).reshape(-1)

    def compile(self) -> None:
        if not self._is_compiled:
            payload = self.encode(
                [np.zeros(x.shape, x.dtype) for x in self._likes], np.uint32(0), 0
            )
            self.decode(list(map(np.asarray, jax.tree.leaves(payload))))
            self._is_compiled = True

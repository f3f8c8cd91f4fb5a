"""Compressors by name, so that a reader needs no code, and deltas to bytes and back."""

import ast
import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from decentjax import compression
from decentjax._trees import PyTree
from decentjax.compression import Codec, Compressor
from decentjax.islands._store import DamageError

EXACT = "None"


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
        call: Any = ast.parse(name, mode="eval").body
        if call.func.id in compression.__all__:
            options = {option.arg: ast.literal_eval(option.value) for option in call.keywords}
            return getattr(compression, call.func.id)(**options)
    except (SyntaxError, AttributeError, TypeError, ValueError):
        pass
    raise DamageError(f"{name!r:.80} is no compressor that this island knows")


def coder_for(compressor: Compressor | None, like: Any) -> "Coder":
    return _coder(_Same(compressor), like)


@dataclasses.dataclass(frozen=True)
class _Same:
    """A key for a compressor, which may have no hash."""

    compressor: Compressor | None = dataclasses.field(hash=False)


@functools.lru_cache(maxsize=512)
def _coder(key: _Same, like: Any) -> "Coder":
    return Coder(key.compressor, like)


class Coder:
    """For one shape, so that equal layers are compiled once. A payload is a list of arrays."""

    def __init__(self, compressor: Compressor | None, like: Any) -> None:
        self.encode: Any = lambda leaf, seed, index: [leaf]
        self.decode: Any = lambda payload: payload[0]
        self.payload = [like]
        if compressor is None:
            return
        codec = Codec(compressor, like)

        def encode(leaf: Any, seed: Any, index: Any) -> PyTree:
            key = jax.random.fold_in(jax.random.key(seed), index) if compressor.needs_key else None
            return codec.encode(leaf, key)

        self.encode = jax.jit(encode)
        self.payload, tree = jax.tree.flatten(self.encode.eval_shape(like, np.uint32(0), 0))
        self.decode = jax.jit(lambda payload: codec.decode(jax.tree.unflatten(tree, payload)))

"""Checkpoints and runs of islands, seen alike: as named leaves that are read one at a time."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from decentjax import checkpoint, islands
from decentjax._checks import integer
from decentjax._trees import is_floating, is_key
from decentjax.checkpoint import Keys, Manifest, Store

T = TypeVar("T")


class Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    key_impl: str | None = None


class Source(NamedTuple):
    name: str
    step: int
    #: Takes a part of the state, and whether it must be there.
    leaves: Callable[[str | None, bool], dict[Keys, Leaf]]
    #: Whether a leaf of the user's model is rightly absent, as a frozen one is from islands' store.
    is_local: Callable[[Keys, Any], bool] = lambda path, leaf: False


def read_source(place: Any, step: int | None, read: Callable[[Source], T]) -> T:
    """`read` may be called again, with an older checkpoint, if it meets a corrupt one."""
    if not _holds_islands(place):
        return checkpoint.read_one(place, step, lambda *found: read(_checkpoint(*found)))
    model = islands.read_model(place, None if step is None else integer("step", step, 0))

    def leaves(part: str | None, required: bool) -> dict[Keys, Leaf]:
        parts = {None: model.params, "params": model.params, "model_state": model.model_state}
        if required and not parts.get(part):
            raise ValueError(f"This run of islands has no part {part!r}.")
        return {path: Leaf(x.shape, x.dtype, x.view) for path, x in parts.get(part, {}).items()}

    def is_local(path: Keys, leaf: Any) -> bool:
        return is_key(leaf) or not is_floating(leaf) if model.local is None else path in model.local

    return read(Source("The run of islands", model.step, leaves, is_local))


def _holds_islands(place: Any) -> bool:
    if not isinstance(place, str | os.PathLike) or os.fspath(place).startswith("az://"):
        return True
    store = checkpoint.open_store(place)
    return islands.RUN_FILE in store.names()


def _checkpoint(folder: Store, saved: Manifest) -> Source:
    def leaf(index: int) -> Leaf:
        record = saved["leaves"][index]
        read = functools.partial(checkpoint.average, folder, saved, index)
        return Leaf(tuple(record["shape"]), checkpoint.given_dtype(record), read, record.get("key"))

    def leaves(part: str | None, required: bool) -> dict[Keys, Leaf]:
        indices = checkpoint.leaves_of(folder, saved, part, required=required)
        return {path: leaf(index) for path, index in indices.items()}

    return Source(f"The checkpoint {folder}", saved["step"], leaves)

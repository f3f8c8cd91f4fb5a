"""Checkpoints and runs of islands, seen alike: as named leaves that are read one at a time."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from decentjax import checkpoint, islands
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


def read_source(place: Any, step: int | None, read: Callable[[Source], T]) -> T:
    """`read` may be called again, with an older checkpoint, if it meets a corrupt one."""
    if not _holds_islands(place):
        return checkpoint.read_one(place, step, lambda *found: read(_checkpoint(*found)))
    if step is not None:
        raise ValueError("A run of islands keeps only its newest model. Leave the step out.")
    step, values = islands.newest_model(place)

    def leaves(part: str | None, required: bool) -> dict[Keys, Leaf]:
        if part in (None, "params"):
            return {path: Leaf(x.shape, x.dtype, x.view) for path, x in values.items()}
        if required:
            raise ValueError(f"A run of islands has only parameters, and no part {part!r}.")
        return {}

    return read(Source("The run of islands", step, leaves))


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

"""A checkpoint's model alone, for someone who has neither its optimizer nor its workers."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from decentjax._checks import integer
from decentjax.checkpoint import _arrays as arrays
from decentjax.checkpoint import _checksum as checksum
from decentjax.checkpoint import _folder as folders
from decentjax.checkpoint import _manifest as manifests
from decentjax.checkpoint._manifest import Keys, Manifest
from decentjax.checkpoint._read import require_checksum
from decentjax.checkpoint._store import Store, open_store

T = TypeVar("T")


def read_one(
    directory: str | os.PathLike[str], step: int | None, read: Callable[[Store, Manifest], T]
) -> T:
    """`read` the checkpoint of `step`, or the newest that is whole."""
    store, step = open_store(directory), None if step is None else integer("step", step, 0)

    def entries() -> list[folders.Entry]:
        return folders.complete(folders.scan(store, strict=False))

    def attempt(entry: folders.Entry) -> tuple[T]:
        return (read(store / entry.name, manifests.read(store / entry.name, entry.step)),)

    found = folders.read_newest(
        store, lambda: [e for e in entries() if step in (None, e.step)], attempt, set()
    )
    if found is not None:
        return found[0]
    if steps := sorted({entry.step for entry in entries()}):
        raise FileNotFoundError(f"{store} has no checkpoint of step {step}, only of {steps}.")
    hint = " Name the folder above it, and the step." if "manifest.json" in store.names() else ""
    raise FileNotFoundError(f"There are no checkpoints in {store}.{hint}")


def leaves_of(
    folder: Store, saved: Manifest, part: str | None, *, required: bool = True
) -> dict[Keys, int]:
    """The leaves under `part`, by their paths from there. Frozen parameters are parameters."""
    paths, indices = list(manifests.by_path(saved["leaves"])), {}
    for index, path in enumerate(paths):
        if path[:1] == ("frozen",) and part == "params" and "shared" in saved["leaves"][index]:
            path = (part, *path[1:])
        if part is None or path[:1] == (part,):
            indices[path if part is None else path[1:]] = index
    if required and not indices:
        raise ValueError(
            f"The checkpoint {folder} has no part {part!r}. Name one of "
            f"{sorted({path[0] for path in paths if path})} as the part, or none for the whole."
        )
    return indices


def given_dtype(record: dict[str, Any]) -> np.dtype:
    """The user's dtype, which is narrower than the stored one if that is a float32 master's."""
    return jnp.dtype(record.get("given_dtype", record["dtype"]))


def average(folder: Store, saved: Manifest, index: int) -> np.ndarray:
    """One leaf's average, read a few workers at a time."""
    record, n = saved["leaves"][index], saved["workers"]
    shape, dtype = tuple(record["shape"]), given_dtype(record)
    if not all(shape):
        return np.zeros(shape, dtype)
    (stored,) = arrays.open_saved(folder, saved, [index])
    if "shared" in record:
        (value,) = arrays.read(folder, [stored])
        whole = checksum.Piece((slice(None),) * len(shape), value)
        require_checksum(saved, index, [checksum.share([whole], shape)])
        return value
    height, total, shares = stored.chunk_layout.read_chunk.shape[0], None, []
    is_floating, wide = jnp.issubdtype(dtype, jnp.inexact), complex if dtype.kind == "c" else float
    for start in range(0, n, height):
        where = (slice(start, min(start + height, n)), *(slice(None) for _ in shape))
        (rows,) = arrays.read(folder, [stored[where]])
        shares.append(checksum.share([checksum.Piece(where, rows)], (n, *shape)))
        if total is None:
            total = np.zeros(shape, wide) if is_floating else rows[0]
        for row in rows if is_floating else ():
            total += row.astype(wide)
    require_checksum(saved, index, shares)
    return np.array(total / n if is_floating else total, dtype)

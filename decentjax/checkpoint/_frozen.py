"""Frozen weights are written once, to a folder beside the checkpoints, whose manifests name it.

Such a folder never changes, and its name is never used again. Weights that differ from it, or that
it has lost to damage, get a new one.
"""

import weakref
from typing import Any

import jax

from decentjax._checks import CorruptError
from decentjax._trees import PyTree
from decentjax.checkpoint import _arrays as arrays
from decentjax.checkpoint import _checksum as checksum
from decentjax.checkpoint import _folder as folders
from decentjax.checkpoint._manifest import Manifest, describe, frozen_indices
from decentjax.checkpoint._read import placed_data
from decentjax.checkpoint._store import Store
from decentjax.cluster import on_all, on_first
from decentjax.workers import Workers


class FrozenWeights:
    """Chooses the folder of each save's frozen weights. All processes make the same calls."""

    def __init__(self, directory: Store, workers: Workers) -> None:
        self._directory, self._workers = directory, workers
        # The last save's folder and arrays. JAX's arrays are immutable, so meeting the same ones
        # again spares comparing them with the folder.
        self._name: str | None = None
        self._arrays: list[weakref.ref[jax.Array]] = []

    def assign(self, manifest: Manifest, state: PyTree, previous: Manifest | None) -> None:
        """Name a folder in `manifest`. If it is that of `previous`, copy its checksums too."""
        records, leaves = _records(manifest), _leaves(manifest, state)
        if not records:
            return
        if previous is not None and self._holds(previous, records, leaves):
            manifest["frozen"] = previous["frozen"]
            for record, saved in zip(records, _records(previous), strict=True):
                record["checksum"] = saved["checksum"]
        else:
            manifest["frozen"] = on_first(folders.new_frozen_name)
        self._name = manifest["frozen"]
        self._arrays = [weakref.ref(leaf) for leaf in leaves if isinstance(leaf, jax.Array)]

    def forget(self) -> None:
        """Make the next save compare its weights with the folder, which may be damaged."""
        self._name = None

    def _holds(self, saved: Manifest, records: list[dict[str, Any]], leaves: list[Any]) -> bool:
        """Whether the folder that `saved` names is there, and has exactly these leaves."""
        if "frozen" not in saved or _types(_records(saved)) != _types(records):
            return False
        if not on_first(lambda: saved["frozen"] in self._directory.names()):
            return False
        is_known = saved["frozen"] == self._name and (
            [id(known()) for known in self._arrays] == list(map(id, leaves))
        )
        if all(on_all(lambda: is_known)):
            return True
        data = [placed_data(leaf, True, self._workers) for leaf in leaves]
        by_index = dict(zip(frozen_indices(saved), data, strict=True))
        checkpoint = self._directory / folders.Entry(saved["step"]).name
        try:
            return all(on_all(lambda: arrays.are_saved(checkpoint, saved, by_index)))
        except CorruptError:
            return False


def has_same_frozen_weights(saved: Manifest, like: PyTree, workers: Workers) -> bool:
    """Whether those of `like` have the checksums in `saved`, and so can replace a damaged copy."""
    wanted = describe(like, workers.size)
    records, leaves = _records(saved), _leaves(wanted, like)
    if "frozen" not in saved or _types(records) != _types(_records(wanted)):
        return False
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        return False
    data = [placed_data(leaf, True, workers) for leaf in leaves]
    shares = on_all(
        lambda: [checksum.share(x.pieces, x.shape) for leaf in data for x in arrays.on_host([leaf])]
    )
    columns = zip(records, *shares, strict=True)
    return all(checksum.total(column) == record["checksum"] for record, *column in columns)


def _records(manifest: Manifest) -> list[dict[str, Any]]:
    return [manifest["leaves"][index] for index in frozen_indices(manifest)]


def _leaves(manifest: Manifest, state: PyTree) -> list[Any]:
    leaves = jax.tree.leaves(state)
    return [leaves[index] for index in frozen_indices(manifest)]


def _types(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [record | {"checksum": None} for record in records]

"""The checkpoints of `fit`, which know their run: in a folder, or in memory.

Their metadata is `{"history": ..., "run": ..., "progress": ...}`.
"""

import dataclasses
import os
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from decentjax._trees import PyTree, is_key
from decentjax.checkpoint._checkpoints import Checkpoints, Restored
from decentjax.checkpoint._format_1 import comparable_fingerprints, described_as_then, upgrade_fit
from decentjax.checkpoint._manifest import Manifest, describe, is_of_fit
from decentjax.checkpoint._read import matching_sources, read_into
from decentjax.checkpoint._settings import warn_of_saved_settings
from decentjax.checkpoint._store import Store
from decentjax.cluster import from_processes_of
from decentjax.data import merge_fingerprints, same_data
from decentjax.workers import Workers, local_row


def identify(
    feed: Any, batch_size: Any, sorter: Any, seed: int, workers: Workers
) -> dict[str, Any]:
    """What tells a run from another. Refuses processes that disagree on a worker's data."""
    cure = (
        "Give all the same data and shards, or, if each loads only its own workers' part, pass "
        "local_data=True."
    )
    processes = from_processes_of(workers, feed.fingerprints())
    return {
        "damper": None if isinstance(batch_size, int) else type(batch_size).__name__,
        "order": sorter and type(sorter).__name__,
        "seed": seed,
        "sizes": feed.sizes,
        "data": merge_fingerprints(processes, cure),
        "stream_batch_size": batch_size if feed.sizes is None else None,
    }


class FitCheckpoints(Checkpoints):
    """`run` is from `identify`."""

    _HOW_TO_RESIZE = "To go on from its parameters and optimizer all the same, pass resize=True."

    def __init__(
        self, directory: str | os.PathLike[str], workers: Workers, run: dict[str, Any], keep: int
    ) -> None:
        super().__init__(directory, workers, keep=keep)
        self.run = run

    def restore_run(self, like: PyTree, average: Any) -> tuple[Restored, bool] | None:
        """As `restore`, and whether the checkpoint is of the same workers and data."""
        found = self.restore(like, average=average)
        if found is None:
            return None
        saved = {"metadata": found.metadata, "workers": found.saved_workers}
        is_same = self._difference(saved, self._store) is None
        if "progress" not in found.metadata:
            state, metadata = upgrade_fit(found.state, found.metadata, is_same, self.run)
            found = found._replace(state=state, metadata=metadata)
        return found, is_same

    def _difference(self, saved: Manifest, folder: Store) -> str | None:
        if not is_of_fit(saved):
            raise ValueError(f"The checkpoint {folder} was not saved by fit. Use another folder.")
        theirs, ours = saved["metadata"]["run"], self.run
        for part in ("damper", "order"):
            if theirs[part] != ours[part]:
                raise ValueError(
                    f"The checkpoint {folder} is of another algorithm: its {part} is "
                    f"{theirs[part]}, and here it is {ours[part]}. Use the {part} that saved it, "
                    "or another folder."
                )
        if difference := super()._difference(saved, folder):
            return difference
        if theirs["seed"] != ours["seed"]:
            return f"is of a run with seed={theirs['seed']}, and here it is {ours['seed']}"
        fingerprints = comparable_fingerprints(theirs["data"], ours["data"])
        if theirs["sizes"] != ours["sizes"] or not same_data(*fingerprints):
            return "is of a run whose workers had other data or shards"
        if theirs["stream_batch_size"] != ours["stream_batch_size"]:
            return f"is of a run that drew batches of {theirs['stream_batch_size']}"
        return None


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A checkpoint in memory: a manifest, and the arrays of its leaves, with keys as key data."""

    manifest: Manifest
    leaves: list[Any]

    @classmethod
    def of(cls, state: PyTree, metadata: Any, position: Any) -> "Snapshot":
        """`position` is that of this process's loader."""
        manifest = describe(state, len(state["step"])) | described_as_then(state)
        manifest |= {"metadata": metadata, "position": position}
        leaves = jax.tree.leaves(state)
        return cls(manifest, [jax.random.key_data(x) if is_key(x) else x for x in leaves])

    def leaves_under(self, *path: str) -> list[Any]:
        records = zip(self.manifest["leaves"], self.leaves, strict=True)
        return [leaf for record, leaf in records if tuple(record["path"][: len(path)]) == path]

    def restore(self, like: PyTree, workers: Workers, parts: Collection[str]) -> Restored:
        """`like`, with copies of these parts; averaged, if other workers made them."""
        saved, wanted = self.manifest, {name: like[name] for name in parts}
        sources = matching_sources(saved, wanted, workers.size, None, "resume_from")

        def read(shardings: dict[int, Sharding]) -> list[dict[int, jax.Array]]:
            return [{i: _copied(self.leaves[i], sharding) for i, sharding in shardings.items()}]

        with jax.set_mesh(None):
            state = read_into(wanted, sources, read, saved, workers)
        warn_of_saved_settings(state, wanted)
        step, positions = int(local_row(state["step"])), [saved["position"]] * jax.process_count()
        return Restored(step, like | state, saved["metadata"], saved["workers"], positions)


def _copied(leaf: Any, sharding: Sharding) -> jax.Array:
    if isinstance(leaf, jax.Array) and leaf.sharding.device_set == sharding.device_set:
        return jax.device_put(leaf, sharding, may_alias=False)
    if not getattr(leaf, "is_fully_addressable", True):
        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    return jax.make_array_from_callback(leaf.shape, sharding, np.array(leaf).__getitem__)

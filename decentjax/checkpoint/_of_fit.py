"""The checkpoints of `fit`, which know their run: in a folder, or in memory.

Their metadata is `{"history": ..., "run": ..., "progress": ..., "probe": ...}`.
"""

import dataclasses
import os
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from decentjax._trees import PyTree, is_floating, is_key, widen
from decentjax.checkpoint._checkpoints import Checkpoints, Restored
from decentjax.checkpoint._manifest import Manifest, describe, is_of_fit
from decentjax.checkpoint._old_formats import (
    comparable_fingerprints,
    upgrade_fit,
)
from decentjax.checkpoint._plans import read_with_plans
from decentjax.checkpoint._read import matching_sources, read_into
from decentjax.checkpoint._settings import with_new_settings
from decentjax.checkpoint._store import Store
from decentjax.cluster import from_processes_of
from decentjax.data import Dealer, Shard, from_json, merge_fingerprints, same_data, to_json
from decentjax.transforms import optimizer_names
from decentjax.workers import Workers, local_row

#: A loss that differs by more than this share is another one.
_OTHER_LOSS = 0.05


def identify(
    feed: Any, batch_size: Any, sorter: Any, seed: int, workers: Workers, optimizer: PyTree
) -> dict[str, Any]:
    """What tells a run from another. Refuses processes that disagree on a worker's data."""
    cure = (
        "Give all the same data and shards, or, if each loads only its own workers' part, pass "
        "local_data=True."
    )
    processes = from_processes_of(workers, feed.fingerprints())
    return feed.identity | {
        "damper": None if isinstance(batch_size, int) else type(batch_size).__name__,
        "order": sorter and type(sorter).__name__,
        "seed": seed,
        "data": merge_fingerprints(processes, cure),
        "optimizer": optimizer_names(optimizer),
    }


class FitCheckpoints(Checkpoints):
    """`run` is from `identify`."""

    _HOW_TO_RESIZE = "To go on from its parameters and optimizer all the same, pass resize=True."

    def __init__(
        self, directory: str | os.PathLike[str], workers: Workers, run: dict[str, Any], keep: int
    ) -> None:
        super().__init__(directory, workers, keep=keep)
        self.run, self._last_probe = run, None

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
        theirs, ours = found.metadata["run"].get("optimizer"), self.run["optimizer"]
        if theirs not in (None, ours):
            if average is None:
                self._refuse(f"its optimizer has the states {theirs}, and this one {ours}")
            # A new state takes the workers to be alike, and most rules would never make them so.
            params = self.workers.replicate(self.workers.average(found.state["params"]))
            fresh = {"optimizer": like["optimizer"], "params": params}
            found = found._replace(state=found.state | fresh)
        if average is None and not _same_weights(found.state["frozen"], like["frozen"]):
            self._refuse("it has other frozen weights")
        return found, is_same

    def probe(self, feed: Any, width: int, mean_loss: Callable[[Shard], float]) -> Any:
        """For a later `require_same_loss`. The batch is made up, so that no data is stored."""
        if feed.like is None:  # Nothing has been trained since resuming.
            return self._last_probe
        probe: Any = {"width": width, "loss": mean_loss(self._made_up(feed.like, width))}
        try:  # Arrays show their shapes again, but a loader may have no batch left.
            return probe | {
                "like": feed.sizes is None and to_json(jax.tree.map(lambda x: x[:0], feed.like))
            }
        except TypeError:
            return None

    def require_same_loss(
        self, metadata: Any, feed: Any, mean_loss: Callable[[Shard], float]
    ) -> None:
        """`mean_loss` is this run's, at the restored parameters."""
        self._last_probe = probe = metadata.get("probe")
        if probe is None:
            return
        like = from_json(probe["like"]) if feed.like is None else feed.like
        try:
            loss = mean_loss(self._made_up(like, probe["width"]))
        except Exception as error:
            error.add_note(
                "This came from trying the loss on a batch like those of the run in "
                f"{self.directory}. {self._HOW_TO_RESIZE}"
            )
            raise
        if not np.isclose(loss, probe["loss"], _OTHER_LOSS, 1e-6, equal_nan=True):
            self._refuse(f"its loss is {probe['loss']:.4g} where this one is {loss:.4g}")

    def _made_up(self, like: PyTree, width: int) -> Shard:
        return Dealer(self.workers, False).made_up(like, width)

    def _refuse(self, difference: str) -> None:
        raise ValueError(
            f"The run in {self.directory} is another experiment: {difference}. Use another "
            f"folder. {self._HOW_TO_RESIZE}"
        )

    def _reconciled(self, state: PyTree, like: PyTree) -> PyTree:
        return with_new_settings(state, like)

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
        return None


def _same_weights(first: PyTree, second: PyTree) -> bool:
    """Up to rounding, since another JAX may compute the same initial weights otherwise."""

    def same(a: jax.Array, b: jax.Array) -> jax.Array:
        if not is_floating(a):
            return (a == b).all()
        tolerance, (a, b) = max(1e-5, 2 * float(jnp.finfo(a.dtype).eps)), widen((a, b))
        return jnp.isclose(
            a,
            b,
            tolerance,
            1e-6 * jnp.where(jnp.isfinite(a), abs(a), 0).max(initial=0),
            equal_nan=True,
        ).all()

    with jax.set_mesh(None):
        flags = map(jax.jit(same), jax.tree.leaves(first), jax.tree.leaves(second))
        return all(flag.addressable_data(0) for flag in flags)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A checkpoint in memory: a manifest, and the arrays of its leaves, with keys as key data."""

    manifest: Manifest
    leaves: list[Any]

    @classmethod
    def of(cls, state: PyTree, metadata: Any, position: Any) -> "Snapshot":
        """`position` is that of this process's loader."""
        manifest = describe(state, len(state["step"]))
        manifest |= {"metadata": metadata, "position": position}
        leaves = jax.tree.leaves(state)
        return cls(manifest, [jax.random.key_data(x) if is_key(x) else x for x in leaves])

    def leaves_under(self, *path: str) -> list[Any]:
        records = zip(self.manifest["leaves"], self.leaves, strict=True)
        return [leaf for record, leaf in records if tuple(record["path"][: len(path)]) == path]

    def restore(self, like: PyTree, workers: Workers, parts: Collection[str]) -> Restored:
        """`like`, with copies of these parts; averaged, if other workers made them."""
        saved, wanted = self.manifest, {name: like[name] for name in parts}

        def copies(shardings: dict[int, Sharding]) -> list[dict[int, jax.Array]]:
            return [{i: _copied(self.leaves[i], sharding) for i, sharding in shardings.items()}]

        def read(like: PyTree) -> PyTree:
            sources = matching_sources(saved, like, workers.size, None, "resume_from")
            return read_into(like, sources, copies, saved, workers)

        with jax.set_mesh(None):
            state = with_new_settings(read_with_plans(read, wanted, saved, workers), wanted)
        step, positions = int(local_row(state["step"])), [saved["position"]] * jax.process_count()
        return Restored(step, like | state, saved["metadata"], saved["workers"], positions)


def _copied(leaf: Any, sharding: Sharding) -> jax.Array:
    if isinstance(leaf, jax.Array) and leaf.sharding.device_set == sharding.device_set:
        return jax.device_put(leaf, sharding, may_alias=False)
    if not getattr(leaf, "is_fully_addressable", True):
        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    return jax.make_array_from_callback(leaf.shape, sharding, np.array(leaf).__getitem__)

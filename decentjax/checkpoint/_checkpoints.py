"""Save and restore every worker's state."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from decentjax._checks import CorruptError, integer, warn
from decentjax._trees import PyTree, declared, lists_to_arrays
from decentjax.checkpoint import _arrays as arrays
from decentjax.checkpoint import _folder as folders
from decentjax.checkpoint import _manifest as manifests
from decentjax.checkpoint._claim import Claim, hold
from decentjax.checkpoint._folder import Entry
from decentjax.checkpoint._frozen import FrozenWeights, has_same_frozen_weights
from decentjax.checkpoint._manifest import Manifest
from decentjax.checkpoint._plans import as_saved, read_with_plans
from decentjax.checkpoint._read import (
    comparable,
    matching_sources,
    placed_data,
    read_checked,
    read_into,
)
from decentjax.checkpoint._save import Save
from decentjax.checkpoint._settings import warn_of_saved_settings
from decentjax.checkpoint._store import Store, open_store, writing
from decentjax.cluster import on_all, on_first
from decentjax.workers import Workers, local_row

#: The background saves that nobody has waited for yet, whichever `Checkpoints` began them.
_under_way: dict[Store, Save] = {}


class Restored(NamedTuple):
    """What `Checkpoints.restore` found."""

    step: int
    state: PyTree
    metadata: Any
    saved_workers: int
    #: An entry for each process that saved it.
    process_metadata: list[Any]


class Checkpoints:
    """The last `keep` checkpoints of `workers`, in a folder of their own.

    Every process makes the same calls, and all must see the same folder. From its first save, or
    the start of a `with` block, this job has the folder to itself: another may read it, but not
    save there. The end of the block waits for a background save, and frees the folder.

    Args:
      directory: a path, or a `gs://` or `s3://` URL.
      workers: whose state it is.
      keep: how many checkpoints to keep.

    >>> import tempfile
    >>> workers = dj.Workers(4)
    >>> state = {"params": workers.shard([1.0, 2.0, 3.0, 4.0])}
    >>> with tempfile.TemporaryDirectory() as folder, dj.Checkpoints(folder, workers) as saves:
    ...     saves.save(7, state, {"loss": 0.5}, background=True)
    ...     restored = saves.restore(state)
    >>> restored.step, restored.state["params"].tolist(), restored.metadata
    (7, [1.0, 2.0, 3.0, 4.0], {'loss': 0.5})
    """

    _HOW_TO_RESIZE = (
        "To go on from their average, name the parts to average, as in "
        "restore(like, average=['params'])."
    )

    def __init__(
        self, directory: str | os.PathLike[str], workers: Workers, *, keep: int = 3
    ) -> None:
        if not isinstance(workers, Workers):
            raise TypeError(f"workers must be a dj.Workers, got {workers!r}.")
        if jax.process_count() > 1 and not workers.placement.spans_processes:
            raise ValueError("Checkpoints needs workers that are spread over all processes.")
        self._store = open_store(directory)
        self.directory = self._store.location
        self.workers = workers
        self.keep = integer("keep", keep)
        self._corrupt: set[Entry] = set()
        self._frozen = FrozenWeights(self._store, workers)
        self._claim: Claim | None = None
        self._let_go: Callable[[], object] = lambda: None

    def __enter__(self) -> Self:
        with _no_current_mesh():
            self._scan()
            self._take_claim()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, frames: Any) -> None:
        try:
            if error is None:
                self.wait()
            elif save := _under_way.pop(self._store, None):
                save.finish_alone()  # The error may be this process's alone.
                _report(save)
        finally:
            self._let_go()

    def save(
        self,
        step: int,
        state: PyTree,
        metadata: Any = None,
        *,
        process_metadata: Any = None,
        background: bool = False,
    ) -> None:
        """Save `state`. On return the checkpoint is whole, unless it is left to the `background`.

        Args:
          step: its number. Saving the newest step again replaces it.
          state: a pytree whose leaves have a row for each worker.
          metadata: JSON data. Process 0's is kept.
          process_metadata: JSON data of which every process's is kept, such as a loader's place.
          background: return once the state is copied to the host, where it then takes memory. A
            failure is raised by the next `save`, `restore` or `wait`, or at the end of `with`.

        Raises:
          ValueError: if another job is saving there, or the folder holds a later step, another
            model or algorithm, a newer format, or other files. Nothing is changed.
          OSError: if writing fails, as on a full disk. Earlier checkpoints remain.
        """
        self.wait()
        step = integer("step", step, 0)
        state = lists_to_arrays(state)
        manifest = manifests.describe(state, self.workers.size)
        manifest |= {"step": step, "metadata": manifests.as_json(metadata)}
        with _no_current_mesh():
            steps, own = zip(
                *on_all(lambda: (step, manifests.as_json(process_metadata))), strict=True
            )
            if len(set(steps)) > 1:
                raise ValueError(f"All processes must save the same step, got {list(steps)}.")
            manifest["process_metadata"] = list(own)
            previous = self._require_room(self._scan(), state, manifest)
            self._take_claim()
            self._frozen.assign(manifest, state, previous)
            pieces = self._unsaved_pieces(state, manifest, copy=background)
            entry = Entry(*on_first(lambda: self._begin(step)))
            self._corrupt.discard(entry)
            save = Save(
                self._store, entry, manifest, pieces, {*self._corrupt}, self.keep, self._claim, self
            )
            if background:
                save.start()
                _under_way[self._store] = save
            else:
                save.finish()

    def wait(self) -> None:
        """Wait until a background save is whole, and raise its `OSError` if it has failed."""
        if save := _under_way.pop(self._store, None):
            with _no_current_mesh():
                save.finish()

    def restore(
        self, like: PyTree, *, average: str | Iterable[str] | None = None
    ) -> Restored | None:
        """The newest checkpoint that is whole, or None if there is none at all. Writes nothing.

        Args:
          like: a state with the structure, shapes and dtypes that were saved, such as a new one,
            or its `jax.ShapeDtypeStruct`s. The result is sharded as it is. A `Trainer`'s state
            also takes a checkpoint of `fit`.
          average: keys of a dict state. If another number of workers saved the checkpoint, every
            worker gets their `Workers.average` of these parts, and the rest comes from `like`.

        Returns:
          Its `step`, `state`, `metadata`, the number of `saved_workers`, and `process_metadata`:
          a list with an entry for each process that saved it.

        Raises:
          ValueError: if all checkpoints are corrupt, or the folder holds another model or
            algorithm, a newer format, other files, or (without `average`) another number of
            workers.
        """
        # A reader in another thread must leave the save, and its failure, to the one that trains.
        if (save := _under_way.get(self._store)) and save.caller is threading.current_thread():
            self.wait()
        like = lists_to_arrays(like)
        manifests.describe(like, self.workers.size)  # Refuses a bad one, even in an empty folder.
        parts = _parts(average, like)
        with _no_current_mesh():
            restored = folders.read_newest(
                self._store,
                self._scan,
                lambda entry: self._restore(entry, like, parts),
                self._corrupt,
            )
            return restored and restored._replace(state=self._reconciled(restored.state, like))

    def _reconciled(self, state: PyTree, like: PyTree) -> PyTree:
        """The user's loop may have changed a setting in the state, so the saved ones stay."""
        warn_of_saved_settings(state, like)
        return state

    def _scan(self) -> list[Entry]:
        """The checkpoints, newest first."""
        found = on_first(lambda: folders.complete(folders.scan(self._store)))
        entries = [Entry(*fields) for fields in found]
        for newest in entries[:1]:
            self._require_shared(self._store / newest.name, "manifest.sha256")
        return entries

    def _require_shared(self, folder: Store, name: str) -> None:
        seen = on_all(lambda: folder.read(name) is not None)
        # Look again, since another job may just have retired it.
        if not all(seen) and on_first(lambda: folder.read(name) is not None):
            raise ValueError(
                f"Process {seen.index(False)} can't see {name} in {folder}. Checkpoints need a "
                "bucket, or a file system that all processes share."
            )

    def _take_claim(self) -> None:
        def take() -> str:
            let_go = self._let_go
            self._claim, self._let_go = hold(self._store, self)
            let_go()
            return self._claim.name

        try:
            self._require_shared(self._store, on_first(take))
        except ValueError:
            self._let_go()
            raise

    def _unsaved_pieces(
        self, state: PyTree, manifest: Manifest, copy: bool
    ) -> dict[int, arrays.Local]:
        """This process's part of each leaf, except those that have a checksum, being stored."""
        pairs = zip(jax.tree.leaves(state), manifest["leaves"], strict=True)
        leaves = {
            index: placed_data(leaf, "shared" in record, self.workers)
            for index, (leaf, record) in enumerate(pairs)
            if "checksum" not in record
        }
        return dict(zip(leaves, arrays.on_host(list(leaves.values()), copy=copy), strict=True))

    def _begin(self, step: int) -> Entry:
        with writing(self._store):
            return folders.begin(self._store, step)

    def _manifest(self, entry: Entry) -> Manifest:
        return on_first(lambda: manifests.read(self._store / entry.name, entry.step))

    def _difference(self, saved: Manifest, folder: Store) -> str | None:
        """Why only some parts of a checkpoint carry over, or None if all do."""
        if saved["workers"] == self.workers.size:
            return None
        return f"is of {saved['workers']} workers, and there are {self.workers.size} here"

    def _require_room(self, entries: list[Entry], state: PyTree, new: Manifest) -> Manifest | None:
        """Refuse a save that would push out another run's checkpoints, or be hidden by them.

        Returns the manifest of the checkpoint that the new one follows, if there is one.
        """
        for entry in entries:
            folder = self._store / entry.name
            origin = f"The checkpoint {folder}"
            try:
                saved = self._manifest(entry)
                same = self._difference(saved, folder) is None
                like = as_saved(state, saved, self.workers)
                wanted = new if like is state else manifests.describe(like, self.workers.size)
                upgraded, _ = comparable(saved, like, wanted)
                manifests.require_alike(upgraded, wanted, origin, lambda _: same)  # noqa: B023
                if entry.step <= new["step"]:
                    return saved
                anywhere = NamedSharding(self.workers.mesh, P())
                everything = dict.fromkeys(range(len(saved["leaves"])), anywhere)
                for _ in read_checked(folder, saved, everything):
                    pass
            except CorruptError:
                if entry in self._scan():  # Or else another job has just retired it.
                    self._corrupt.add(entry)
                continue
            self._corrupt.discard(entry)
            raise ValueError(
                f"Can't save step {new['step']}: {self.directory} holds the later step "
                f"{entry.step}. Restore it and go on from there, or use another folder."
            )
        return None

    def _restore(self, entry: Entry, like: PyTree, parts: set[str] | None) -> Restored:
        folder, saved = self._store / entry.name, self._manifest(entry)
        origin, difference = f"The checkpoint {folder}", self._difference(saved, folder)
        carried = None if difference is None else parts or ()

        def read(like: PyTree) -> PyTree:
            sources = matching_sources(saved, like, self.workers.size, carried, origin)
            if difference and parts is None:
                raise ValueError(f"{origin} {difference}. {self._HOW_TO_RESIZE}")
            checked = functools.partial(read_checked, folder, saved)
            try:
                return read_into(like, sources, checked, saved, self.workers)
            except CorruptError as error:
                self._frozen.forget()
                # The earlier checkpoints share the frozen weights, so they would be no help.
                if not has_same_frozen_weights(saved, like, self.workers):
                    raise
                damage = str(error)
            for index in manifests.frozen_indices(saved):
                sources.pop(tuple(saved["leaves"][index]["path"]), None)
            state = read_into(like, sources, checked, saved, self.workers)
            warn(
                f"{self._store / saved['frozen']} is corrupt: {damage}. The frozen weights that "
                "were given have the same checksums, so they are used, and the next save stores "
                "them again."
            )
            return state

        state = read_with_plans(read, like, saved, self.workers)
        if manifests.is_of_fit(saved) and "epoch" not in like:
            _require_closed_windows(state, origin)
        positions = saved.get("process_metadata", [])
        return Restored(entry.step, state, saved["metadata"], saved["workers"], positions)


def _require_closed_windows(state: PyTree, origin: str) -> None:
    """`fit` and `Trainer` weigh the micro-steps of `dj.accumulate` on different scales."""
    if any(local_row(declared(state, "unfinished_steps"))):
        raise ValueError(
            f"{origin} was saved inside a window of dj.accumulate, which only fit can finish. Let "
            "fit run on to the window's end."
        )


def _parts(average: str | Iterable[str] | None, like: PyTree) -> set[str] | None:
    if average is None:
        return None
    if not isinstance(like, Mapping):
        raise TypeError("average names parts of the state, so the state must be a dict of parts.")
    if not isinstance(average, Iterable):
        raise TypeError(f"average must name keys of the state, from {list(like)}; got {average!r}.")
    names = [average] if isinstance(average, str) else list(average)
    if not names or any(name not in like for name in names):
        raise ValueError(f"average must name keys of the state, from {list(like)}; got {names}.")
    return set(map(str, names))


def _report(save: Save) -> None:
    if save.failure is not None:
        print(f"decentjax: a background save has failed. {save.failure}", file=sys.stderr)


@atexit.register
def _report_all() -> None:
    """Python has waited for the threads by now."""
    for save in _under_way.values():
        _report(save)


def _no_current_mesh() -> contextlib.AbstractContextManager[Any]:
    """Set aside a mesh that the user has made current, which would clash with ours."""
    return jax.set_mesh(None)

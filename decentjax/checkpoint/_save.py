"""One save: every process writes its pieces, and then the first commits."""

import contextlib
import dataclasses
import json
import math
import threading
import time

import jax

from decentjax.checkpoint import _arrays as arrays
from decentjax.checkpoint import _checksum as checksum
from decentjax.checkpoint import _folder as folders
from decentjax.checkpoint import _manifest as manifests
from decentjax.checkpoint._claim import Claim
from decentjax.checkpoint._store import Store, writing
from decentjax.cluster import on_all, on_first

#: How long a process that is leaving waits for the others' pieces, in seconds.
_PATIENCE = 300.0


@dataclasses.dataclass
class Save:
    """Call `finish`, and `start` before it to do the work in a thread meanwhile.

    A thread may not run collectives, which would cross those of training. So there the processes
    tell the first that they are done by leaving their shares of the checksums in the folder.
    """

    directory: Store
    entry: folders.Entry
    manifest: manifests.Manifest
    #: By their index in the manifest. Frozen weights that are stored already are left out.
    leaves: dict[int, arrays.Local]
    corrupt: set[folders.Entry]
    keep: int
    #: Only the first process has one. It lasts as long as `owner` does.
    claim: Claim | None
    owner: object

    def __post_init__(self) -> None:
        self.failure: Exception | None = None
        self.caller = threading.current_thread()
        self._folder = self.directory / self.entry.name
        self._indices = list(self.leaves)
        self._shares: list[int] | None = None
        self._committed, self._deadline, self._hurry = False, math.inf, threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="decentjax-save", daemon=False)
        self._thread.start()

    def finish(self) -> None:
        """Return when the checkpoint is whole, or raise, in all processes alike."""
        self._hurry.set()
        self.finish_alone()
        try:
            shares = on_all(self._write)
            on_first(lambda: None if self._committed else self._commit(shares))
        except OSError:
            on_first(self._clean_up)
            raise

    def finish_alone(self) -> None:
        """Let the thread end, when the other processes can't be counted on to call `finish`."""
        self._deadline = time.monotonic() + _PATIENCE
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        try:
            own = self._write()
            if self.claim is None:
                with contextlib.suppress(OSError):  # `finish` hands them over too.
                    name = str(jax.process_index())
                    (self._folder / "shares").write(name, json.dumps(own).encode())
            elif shares := self._gather([own]):
                self._commit(shares)
        except Exception as error:
            self.failure = error

    def _write(self) -> list[int]:
        if self.failure is not None:
            raise self.failure
        if self._shares is None:
            with writing(self._folder):
                is_first = self.claim is not None
                arrays.write(self._folder, self.manifest, self.leaves, is_first)
            self._shares = [checksum.share(x.pieces, x.shape) for x in self.leaves.values()]
            self.leaves = {}
        return self._shares

    def _gather(self, shares: list[list[int]]) -> list[list[int]] | None:
        pause = 0.005
        while len(shares) < jax.process_count():
            try:
                shares.append(json.loads((self._folder / "shares").read(str(len(shares))) or b""))
            except ValueError:  # It is not there yet, or only in part.
                if not threading.main_thread().is_alive():
                    self._deadline = min(self._deadline, time.monotonic() + _PATIENCE)
                pause = min(1.5 * pause, 1.0)
                if self._hurry.wait(pause) or time.monotonic() > self._deadline:
                    return None
        return shares

    def _commit(self, shares: list[list[int]]) -> None:
        assert self.claim is not None
        for index, *column in zip(self._indices, *shares, strict=True):
            self.manifest["leaves"][index]["checksum"] = checksum.total(column)
        with writing(self._folder):
            if not self.claim.is_held():
                raise OSError("this job's claim is gone, so another may have taken the folder over")
            self._folder.delete("shares")
            if set(self._indices) & set(manifests.frozen_indices(self.manifest)):
                (self.directory / self.manifest["frozen"]).flush()
            manifests.write(self._folder, self.manifest)
            manifests.read(self._folder, self.entry.step)
            folders.commit(self.directory, self.entry, self.corrupt, self.keep)
        self._committed = True

    def _clean_up(self) -> None:
        with contextlib.suppress(OSError):
            if self.claim is not None and self.claim.is_held():
                folders.sweep(self.directory)

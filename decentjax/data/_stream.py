"""Feed the workers from a loader."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from decentjax._trees import PyTree
from decentjax.cluster import on_all
from decentjax.damping import Damper
from decentjax.data._feeds import Dealer, Layout, Shard
from decentjax.data._fingerprints import fingerprint, merge_fingerprints
from decentjax.data._generators import random_states, restore_random_states
from decentjax.data._loaders import Pass
from decentjax.workers import Workers

#: Processes that have to compare their batches do so for this many at once.
_CHUNK = 8


def check_stream(data: Any, batch_size: Any, order: Any, shards: Any, epochs: Any) -> None:
    refused = {
        "a damper": isinstance(batch_size, Damper),
        "a sorter": order not in ("random_reshuffle", None),
        "shards": shards is not None,
    }
    if name := next((name for name, given in refused.items() if given), None):
        raise ValueError(
            f"An iterator of batches can't be combined with {name}: it fixes the batches itself. "
            "Pass the data as arrays instead."
        )
    if isinstance(data, Iterator) and epochs is not None and epochs > 1:
        raise ValueError(
            f"data is an iterator, which runs out after one of the {epochs} epochs. Pass an "
            "iterable such as a data loader, or a function of the epoch's number that makes one."
        )


class StreamFeed:
    """Batches from an iterable, or from a function of the epoch that returns one.

    It reads in the caller's thread, while the devices are busy with the step before.
    """

    sizes = None

    def __init__(self, data: Any, workers: Workers, batch_size: int, local: bool) -> None:
        self.data, self._workers, self._local = data, workers, local
        self._dealer = Dealer(workers, local)
        width = math.ceil(batch_size / workers.size)
        self._room = width * len(workers.local_ranks) if local else batch_size
        self.layout = Layout(None, width, True, width)
        self._shares_workers = len(workers.local_ranks) * jax.process_count() > workers.size
        self._compares = workers.placement.spans_processes and (local or self._shares_workers)
        #: Whether every process reads all of every batch.
        self.is_whole = not (local or self._compares)
        self._ready: collections.deque[Shard] = collections.deque()
        self._pass: Pass | None = None
        self._batch_size, self._step = batch_size, 0
        self._skips = self._insists = True
        self.identity = {"sizes": None, "stream_batch_size": batch_size}
        #: This process's place after the last `take`, as JSON.
        self.position: dict[str, Any] | None = None
        self._saved: dict[str, Any] = {}
        #: A batch, for its tree, shapes and dtypes; None until there has been one.
        self.like: PyTree = None
        #: Whether the last `take` came to the end of its epoch.
        self.epoch_over = False

    def resume(
        self, positions: list[Any], run: dict[str, Any], resize: bool, is_in_memory: bool
    ) -> None:
        """Go on from each process's position in an earlier `run`, which had that `identity`."""
        batch_size = run.get("stream_batch_size")
        if len(positions) == jax.process_count():
            self.position = positions[jax.process_index()]
        elif positions and self.is_whole:
            self.position = positions[0]
        self._saved, self._insists = dict(self.position or {}), not resize
        if batch_size not in (None, self._batch_size) and self._saved.keys() - {"loader", "random"}:
            if "examples" not in self._saved and not resize:
                raise ValueError(
                    f"This checkpoint needs batch_size={batch_size}, or else resize=True."
                )
            # A loader's own state counts batches of the old size.
            self._saved |= {"loader": None, "iterator": None}
        # An iterator that is passed again is where the earlier run has left it.
        self._skips = not (is_in_memory and isinstance(self.data, Iterator))
        if not self._skips:
            self._saved.pop("random", None)

    def take(
        self, epoch: int, done: int, limit: int, goes_on: bool, interrupted: Callable[[], bool]
    ) -> Iterator[Shard]:
        """Up to `limit` batches after the epoch's first `done`. If it `goes_on`, it reads ahead."""
        if self._pass is None:
            position, self._saved = self._saved | {"skip": done * self._skips}, {}
            self._pass, self._step = Pass(self.data, epoch, position, self._insists), done
        self.epoch_over = False
        for left in range(limit, 0, -1):
            if not (self._ready or self._fill(epoch, min(left, _CHUNK) if self._compares else 1)):
                return
            yield self._ready.popleft()
            if not self._workers.placement.spans_processes and interrupted():
                goes_on = False
                break
        self.position = self._pass.position()
        if goes_on:
            self._fill(epoch, 1)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Undo the block's draws from the loader's generators, as a resumed run lacks them."""
        states = random_states(self.data, (self.position or {}).get("random", {}))
        try:
            yield
        finally:
            restore_random_states(self.data, states)

    def fingerprints(self) -> list[tuple[int, Any]]:
        return []

    def _fill(self, epoch: int, count: int) -> bool:
        """Put the next batches on the devices, and tell whether there were any."""
        assert self._pass is not None
        batches, sizes, rows = [], [], []
        for step in range(self._step, self._step + count):
            batch = self._pass.read()
            batches.append(jax.tree.map(np.array, batch) if count > 1 else batch)
            sizes.append(self._size(batch))
            rows.append(self._dealer.rows(sizes[-1], step))
        totals = self._compared(batches, rows) if self._compares else sizes
        for batch, own, total in zip(batches, rows, totals, strict=True):
            if total:
                batch = self._padding(epoch) if batch is None else batch
                self.like = batch
                self._ready.append(self._dealer.deal(batch, own, self.layout.longest, total))
        self._step += count
        if not self._ready:
            self.position, self._pass, self.epoch_over = self._pass.next_start(), None, True
        return bool(self._ready)

    def _size(self, batch: PyTree) -> int:
        examples = 0 if batch is None else len(jax.tree.leaves(batch)[0])
        if examples > self._room:
            raise ValueError(
                f"data gave a batch of {examples} examples, but batch_size allows {self._room}"
                f"{' in this process' if self._local else ''}."
            )
        return examples

    def _compared(self, batches: list[PyTree], rows: list[list[np.ndarray]]) -> list[int]:
        """The batches' sizes over all processes, which must agree on any worker they share."""
        mine = [
            [
                (
                    rank,
                    len(own),
                    fingerprint(batch, own) if self._shares_workers and len(own) else 0,
                )
                for rank, own in zip(self._workers.local_ranks, workers, strict=True)
            ]
            for batch, workers in zip(batches, rows, strict=True)
        ]
        totals = []
        for processes in zip(*on_all(lambda: mine), strict=True):
            cure = (
                "Processes that share a worker must load the same batches for it, in the same "
                "order: give their loaders the same seed."
            )
            sizes: dict[int, int] = {}
            for rank, size, _ in (worker for workers in processes for worker in workers):
                if sizes.setdefault(rank, size) != size:
                    raise ValueError(f"The processes disagree on worker {rank}'s data. {cure}")
            if self._shares_workers:
                merge_fingerprints(
                    [[(r, m) for r, n, m in workers if n] for workers in processes], cure
                )
            totals.append(sum(sizes.values()))
        return totals

    def _padding(self, epoch: int) -> PyTree:
        """Stands in while this process has run out of batches and others have not."""
        assert self._pass is not None
        if self._pass.last is None:
            self._pass.last = Pass(self.data, epoch, {}).read()
        if self._pass.last is None:
            raise ValueError(f"data gave no batch in epoch {epoch + 1} in this process.")
        return self._pass.last

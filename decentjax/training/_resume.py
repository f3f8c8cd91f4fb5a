"""What a run of `fit` stores, and how another goes on from that: from a folder, or from memory.

A checkpoint holds a `Trainer`'s state, and three more parts: `damper`, `sorter`, and `epoch`, which
has the rest of the cursor and the tally's `loss_sum`, `dropped` and `sent`.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from decentjax.checkpoint import FitCheckpoints, Restored, Snapshot
from decentjax.training._batches import Cursor
from decentjax.training._history import History
from decentjax.training._loop import Loop
from decentjax.training._step import per_worker
from decentjax.training._stretch import NEVER, Run, Tally

#: The parts that a run with other workers or data takes over; other workers get their average.
_AVERAGED = ("params", "model_state", "optimizer", "damper", "step")
_TALLIED = ("loss_sum", "dropped", "sent")


def _parts(run: Run) -> dict[str, Any]:
    epoch = run.cursor._asdict() | {name: getattr(run.tally, name) for name in _TALLIED}
    parts = {name: epoch.pop(name) for name in ("damper", "sorter")}
    return per_worker(run.state) | parts | {"epoch": epoch, "frozen": run.state["frozen"]}


def stored(loop: Loop, identity: dict[str, Any]) -> tuple[dict[str, Any], Any, Any]:
    """The state, the metadata, and the position of this process's loader."""
    progress = {"counts": loop.history.counts(), "sums": loop.workers.gather(loop.run.tally.sums)}
    metadata = {"history": loop.history.records, "run": identity, "progress": progress}
    return _parts(loop.run), metadata, loop.feed.position if loop.is_stream else None


def snapshot(loop: Loop) -> Snapshot:
    """For `resume_from`. A run keeps its own frozen leaves, and between epochs its own loader."""
    state, metadata, position = stored(loop, {"sizes": loop.feed.sizes})
    return Snapshot.of(state | {"frozen": None}, metadata, position if loop.epoch_steps else None)


def from_snapshot(loop: Loop, saved: Snapshot) -> None:
    like, manifest = _parts(loop.run), saved.manifest
    theirs = manifest["workers"], manifest["metadata"]["run"]["sizes"]
    is_same = theirs == (loop.workers.size, loop.feed.sizes)
    found = saved.restore(like, loop.workers, like.keys() - {"frozen"} if is_same else _AVERAGED)
    loop.source = "resume_from"
    # An iterator that is passed again is where the earlier run has left it.
    is_iterator = loop.is_stream and isinstance(loop.feed.data, Iterator)
    _go_on(loop, found, is_same, skips=not is_iterator)


def from_folder(loop: Loop, checkpoints: FitCheckpoints, resize: bool) -> None:
    """Go on from the newest checkpoint, if there is one."""
    found = checkpoints.restore_run(_parts(loop.run), _AVERAGED if resize else None)
    if found is not None:
        _go_on(loop, *found, skips=True)
        loop.source = f"The run in {checkpoints.directory}"


def _go_on(loop: Loop, found: Restored, is_same: bool, skips: bool) -> None:
    """Unless it `is_same`, with the same workers and data, an unfinished epoch starts again."""
    parts, progress, n = found.state, found.metadata["progress"], loop.workers.size
    epoch, sums = parts["epoch"] | parts, np.array(progress["sums"])
    cursor = Cursor(*(epoch[name] for name in Cursor._fields))
    loop.history = History(list(found.metadata["history"]), **progress["counts"])
    if not is_same:
        loop.history.carry(found.saved_workers, float(sums[:, :1].sum()))
        sums = sums[:1, :0]
    elif loop.is_stream and (positions := found.process_metadata):
        if len(positions) == jax.process_count():
            loop.feed.resume(positions[jax.process_index()], skips)
        elif loop.feed.is_whole:
            loop.feed.resume(positions[0], skips)
    sums = np.broadcast_to(sums, (n, sums.shape[1])).astype(epoch["loss_sum"].dtype)
    sums, bad_step = loop.workers.shard((sums, np.full(n, NEVER, np.int32)))
    tally = Tally(sums=sums, bad_step=bad_step, **{name: epoch[name] for name in _TALLIED})
    state = loop.run.state | per_worker(parts) | {"frozen": parts["frozen"]}
    loop.go_on_from(Run(state, cursor, tally))

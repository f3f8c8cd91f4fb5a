"""What a run of `fit` stores, and how another goes on from that: from a folder, or from memory.

A checkpoint holds a `Trainer`'s state, and three more parts: `damper`, `sorter`, and `epoch`, which
has the rest of the cursor and the tally's `loss_sum`, `dropped` and `sent`.
"""

from typing import Any

import numpy as np

from decentjax.checkpoint import FitCheckpoints, Restored, Snapshot
from decentjax.cluster import from_processes_of
from decentjax.data import same_data
from decentjax.training._batches import Cursor
from decentjax.training._history import History
from decentjax.training._loop import Loop
from decentjax.training._step import per_worker
from decentjax.training._stretch import NEVER, Run

#: The parts that a run with other workers or data makes afresh. It takes over the others' average.
_NOT_CARRIED = {"key", "sorter", "frozen"}
_TALLIED = ("loss_sum", "dropped", "sent")


def _parts(run: Run) -> dict[str, Any]:
    epoch = run.cursor._asdict() | {name: getattr(run.tally, name) for name in _TALLIED}
    parts = {name: epoch.pop(name) for name in ("damper", "sorter")}
    return {**run.state, **parts, "epoch": epoch}


def stored(loop: Loop, identity: dict[str, Any]) -> tuple[dict[str, Any], Any, Any]:
    """The state, the metadata, and the position of this process's loader."""
    progress = {"counts": loop.history.counts(), "sums": loop.workers.gather(loop.run.tally.sums)}
    metadata = {"history": loop.history.records, "run": identity, "progress": progress}
    metadata |= {"island": dict(loop.island)} if loop.island else {}
    return _parts(loop.run), metadata, loop.feed.position if loop.is_stream else None


def snapshot(loop: Loop) -> Snapshot:
    """For `resume_from`. A run keeps its own frozen leaves, and between epochs its own loader."""
    marks = loop.feed.fingerprints() if loop.epoch_steps else None
    state, metadata, position = stored(loop, loop.feed.identity | {"own_data": marks})
    return Snapshot.of(state | {"frozen": None}, metadata, position if loop.epoch_steps else None)


def from_snapshot(loop: Loop, saved: Snapshot, resize: bool) -> None:
    like, manifest = _parts(loop.run), saved.manifest
    run = manifest["metadata"]["run"]
    is_same = (manifest["workers"], run["sizes"]) == (loop.workers.size, loop.feed.sizes)
    if is_same and run.get("own_data"):  # An unfinished epoch says nothing of other examples.
        marks = [[mark for _, mark in x] for x in (run["own_data"], loop.feed.fingerprints())]
        is_same = all(from_processes_of(loop.workers, same_data(*marks)))
    parts = like.keys() - ({"frozen"} if is_same else _NOT_CARRIED)
    found, loop.source = saved.restore(like, loop.workers, parts), "resume_from"
    _go_on(loop, found, is_same, resize, is_in_memory=True)


def from_folder(loop: Loop, checkpoints: FitCheckpoints, resize: bool) -> None:
    """Go on from the newest checkpoint, if there is one."""
    like = _parts(loop.run)
    found = checkpoints.restore_run(like, like.keys() - _NOT_CARRIED if resize else None)
    if found is not None:
        _go_on(loop, *found, resize, is_in_memory=False)
        loop.source = f"The run in {checkpoints.directory}"
        if not resize:
            checkpoints.require_same_loss(found[0].metadata, loop.feed, loop.mean_loss)


def _go_on(loop: Loop, found: Restored, is_same: bool, resize: bool, is_in_memory: bool) -> None:
    """Unless it `is_same`, with the same workers and data, an epoch of arrays starts again."""
    parts, progress, n = found.state, found.metadata["progress"], loop.workers.size
    epoch, sums = parts["epoch"], np.array(progress["sums"])
    loop.history = History(list(found.metadata["history"]), **progress["counts"])
    loop.island = dict(found.metadata.get("island", {}))
    if not is_same:
        loop.history.carry(found.saved_workers, float(sums[:, :1].sum()))
        epoch, sums = _parts(loop.run)["epoch"], sums[:1, :0]
    if loop.is_stream and (run := found.metadata["run"])["sizes"] is None:
        epoch = epoch | {"steps": parts["epoch"]["steps"]}
        loop.feed.resume(found.process_metadata, run, resize, is_in_memory)
    sums = np.broadcast_to(sums, (n, sums.shape[1])).astype(epoch["loss_sum"].dtype)
    sums, bad_step = loop.workers.shard((sums, np.full(n, NEVER, np.int32)))
    tally = loop.run.tally._replace(sums=sums, bad_step=bad_step, **{x: epoch[x] for x in _TALLIED})
    cursor = Cursor(*((epoch | parts)[name] for name in Cursor._fields))
    loop.go_on_from(Run(loop.run.state | per_worker(parts), cursor, tally))

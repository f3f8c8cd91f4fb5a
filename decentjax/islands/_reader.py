"""Read a run's model without joining it. Nothing here writes to the store."""

import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from decentjax.checkpoint import Keys
from decentjax.islands import _snapshots as snapshots
from decentjax.islands._keeper import claimed
from decentjax.islands._log import Entry, Listing, Log
from decentjax.islands._member import is_alive
from decentjax.islands._outer import Fragment
from decentjax.islands._outer_settings import outer_of
from decentjax.islands._records import Position
from decentjax.islands._replica import Replica, needed
from decentjax.islands._run import cut_of, replay_needs_code
from decentjax.islands._statistics import MODEL_STATE
from decentjax.islands._store import DamageError, Store
from decentjax.islands._threads import side_by_side


class SharedModel(NamedTuple):
    step: int
    params: dict[Keys, np.ndarray]
    model_state: dict[Keys, np.ndarray]
    #: The leaves that stay on the islands, such as frozen ones; None if the run doesn't say.
    local: set[Keys] | None


def open_run(place: Any) -> Log:
    log = Log(Store(place))
    log.store.open(make=False)
    if log.describe() is None:
        raise FileNotFoundError(f"There is no run of islands in {log.store}.")
    return log


def kept_steps(log: Log, listing: Listing) -> dict[int, int]:
    """The round of the newest snapshot at each step that has one."""
    reads = side_by_side(log.read, entries := listing.of("snapshot"))
    return {
        read.result()["position"]["step"]: entry.number
        for entry, read in zip(entries, reads, strict=True)
        if not isinstance(read.exception(), DamageError)
    }


def read_model(place: Any, step: int | None) -> SharedModel:
    """The newest, or the one that was kept at `step`."""
    log = open_run(place)
    run = log.run
    like = [jax.ShapeDtypeStruct(x["shape"], np.dtype(x["dtype"])) for x in run["leaves"]]
    fragments = Fragment.all(like, cut_of(run), outer_of(run["outer"]["sgd"] or []))
    empty = Replica(fragments, run["first"], Position.first(run), [])
    while True:
        listing = _once_started(log)
        try:
            return _model_of(_replica(log, listing, empty, step), run)
        except DamageError:
            now = log.listing()
            if (now.snapshots, now.floor) == (listing.snapshots, listing.floor):
                raise  # Otherwise an island has deleted it meanwhile.


def _once_started(log: Log) -> Listing:
    """The first island may still be uploading the starting weights."""
    while not (listing := log.listing()).snapshots:
        writers = [Entry("alive", 0, claim.island) for claim in claimed(listing)]
        time.sleep(0.2)
        if log.listing().snapshots:
            continue
        if not any(is_alive(log, writer) for writer in writers) and not log.listing().snapshots:
            raise FileNotFoundError(f"No island has stored a model in {log.store} yet.")
    return listing


def _replica(log: Log, listing: Listing, empty: Replica, step: int | None) -> Replica:
    kept = kept_steps(log, listing)
    cure = f"The store keeps the models of steps {sorted(kept)}: name one of them as the step."
    if step in kept and kept[step] < listing.snapshots[-1]:
        return snapshots.read(log, kept[step], empty)
    try:
        newest = _newest(log, listing, empty)
    except DamageError as error:
        if step not in kept:
            raise DamageError(
                f"The newest model in {log.store} can't be read: {error}. {cure}"
            ) from None
    else:
        if step in (None, newest.position.step):
            return newest
        if step not in kept:
            raise FileNotFoundError(
                f"The run in {log.store} is at step {newest.position.step}, and has no model of "
                f"step {step}. {cure}"
            )
    return snapshots.read(log, kept[step], empty)


def _newest(log: Log, listing: Listing, empty: Replica) -> Replica:
    fault = DamageError("it has no snapshot")
    for round_ in (round_ for round_ in reversed(listing.snapshots) if round_ >= listing.floor):
        if round_ < listing.head and replay_needs_code(log.run):
            raise DamageError(
                "its last rounds can be replayed only with the run's own outer optimizer and "
                "compressor. An island stores it on leaving, and Island.join returns it"
            )
        try:
            replica = snapshots.read(log, round_, empty)
        except DamageError as error:
            fault = error
            continue
        while replica.round < listing.head:
            replica = _replayed(log, replica)
        return replica
    raise fault


def _replayed(log: Log, replica: Replica) -> Replica:
    commit = log.read(Entry("commit", replica.round))
    if commit["base"] != replica.checksum:
        raise DamageError(f"before round {replica.round}, the islands had another outer state")
    reads = side_by_side(lambda marker: replica.download(log, marker), markers := needed(commit))
    data = {m["checksum"]: read.result() for m, read in zip(markers, reads, strict=True)}
    return replica.after(commit, data)


def _model_of(replica: Replica, run: dict[str, Any]) -> SharedModel:
    def given(record: dict[str, Any]) -> Any:
        return jnp.dtype(record.get("given_dtype", record["dtype"]))

    leaves = [np.empty(record["shape"], given(record)) for record in run["leaves"]]
    for pieces, part in zip(cut_of(run).fragments, replica.parts, strict=True):
        for (leaf, rows), values in zip(pieces, part.params, strict=True):
            leaves[leaf][slice(*rows) if rows else ...] = values
    params = {tuple(x["path"]): leaf for x, leaf in zip(run["leaves"], leaves, strict=True)}
    vectors = (x for name, x in replica.statistics.items() if name in MODEL_STATE)
    model_state, rest = {}, next(vectors, None)
    for record in run["model_state"] or () if rest is not None else ():
        values, rest = np.split(rest, [math.prod(record["shape"])])  # type: ignore[arg-type]
        model_state[tuple(record["path"])] = values.reshape(record["shape"]).astype(given(record))
    local = None if run["local"] is None else set(map(tuple, run["local"]))
    return SharedModel(replica.position.step, params, model_state, local)

"""Write snapshots in the background, and delete what they make needless."""

import threading
import time
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import numpy as np

from decentjax._buckets import StoreError
from decentjax.islands import _snapshots as snapshots
from decentjax.islands._ballot import logger
from decentjax.islands._log import Entry, Listing, Log
from decentjax.islands._member import Member
from decentjax.islands._replica import Replica
from decentjax.islands._store import DamageError
from decentjax.islands._threads import in_background, quietly

#: A snapshot is due when the deltas since the last are this many times its size. Sooner, snapshots
#: would cost more traffic; later, the store would hold more than 8 models.
_DELTAS_A_SNAPSHOT = 1.8
#: But after at most so many rounds, and for a model under this size after at least so many.
_MOST_ROUNDS, _SMALL_MODEL, _LEAST_ROUNDS = 1024, 2**20, 32
#: So many commits stay in any case, for `status`.
RECENT = 32
#: The record of an island that has not written for so many seconds is deleted.
_FORGOTTEN = 86400
#: A snapshot's next object waits at most so many seconds for a pause in the rounds.
_GIVING_WAY = 5.0
#: If an object of the starting weights takes over so many seconds, it holds the rounds up. Until
#: an island asks for them, they then get one part in so many of the link's time.
_SLOW_OBJECT, _START_PARTS = 0.5, 8


def period(replica: Replica) -> int:
    """The rounds between snapshots."""
    least = max(len(replica.fragments), _LEAST_ROUNDS * (replica.state_bytes < _SMALL_MODEL))
    rounds = _DELTAS_A_SNAPSHOT * replica.state_bytes / max(replica.round_bytes, 1)
    return int(np.clip(rounds, least, max(_MOST_ROUNDS, least)))


def claimed(listing: Listing) -> list[Entry]:
    """The snapshots that live islands are writing."""
    return [entry for entry in listing.of("claim") if entry.island in listing.live()]


class Keeper:
    def __init__(self, log: Log, member: Member) -> None:
        self._log, self._member, self._island = log, member, member.island
        self._writing: futures.Future[Any] | None = None
        self._leaving, self._is_needed = threading.Event(), threading.Event()

    def serve(self, listing: Listing, replica: Replica) -> None:
        """Write a snapshot if one is due or wanted, and this is the island with the best link."""
        if listing.of("want"):
            self._is_needed.set()
        if self._writing is not None:
            if not self._writing.done():
                return
            writing, self._writing = self._writing, None
            return writing.result()
        last, live = max(listing.snapshots, default=-1), listing.live()
        wanting = {e.island for e in listing.of("want") if e.number > last} & live - {self._island}
        since, rounds = replica.round - last, period(replica) if last >= 0 else 4
        is_due = since >= rounds or (wanting and since > 0)
        is_crowded = since >= rounds / 2 and listing.floor < last and not listing.of("reading")
        if not (is_due or is_crowded) or any(x.island != self._island for x in claimed(listing)):
            return
        seconds, able = replica.position.members, live - wanting | {self._island}
        if min(able, key=lambda island: (seconds.get(island, np.inf), island)) != self._island:
            return
        if is_due:
            return self.begin(replica)
        self._writing = in_background(quietly, trim, self._log, 1)

    def begin(self, replica: Replica) -> None:
        statistics = {name: len(vector) for name, vector in replica.statistics.items()}
        record = {"position": replica.position._asdict(), "statistics": statistics}
        self._log.write(claim := Entry("claim", replica.round, self._island))
        self._writing = in_background(self._write, claim, record, snapshots.chunks(replica))

    def wait(self, seconds: float | None) -> None:
        """From now on, a failed request is not tried again."""
        self._leaving.set()
        self._is_needed.set()
        if self._writing is not None:
            futures.wait([self._writing], seconds)

    def _write(self, claim: Entry, record: dict[str, Any], chunks: Iterator[bytes]) -> None:
        log, round_, checksums, sizes = self._log, claim.number, [], []
        try:
            seconds = 0.0
            for i, chunk in enumerate(chunks):
                if not round_ and seconds > _SLOW_OBJECT:
                    self._is_needed.wait((_START_PARTS - 1) * seconds)
                end = time.monotonic() + _GIVING_WAY
                while self._member.busy_since and time.monotonic() < end:
                    time.sleep(0.005)
                name, began = f"state.{i}.{self._island}", time.monotonic()
                checksums.append(self._insist(log.write_data, round_, name, chunk))
                sizes.append(len(chunk))
                seconds = time.monotonic() - began
            record |= {"island": self._island, "checksums": checksums, "sizes": sizes}
            self._insist(self._publish, claim, record)
            self._insist(log.delete, [claim])
            self._insist(trim, log, 2)
        except (StoreError, DamageError) as error:
            logger.warning("The snapshot of round %d was not stored. %s", round_, error)
            quietly(log.delete, [claim])

    def _publish(self, claim: Entry, record: dict[str, Any]) -> None:
        """An island that was taken for dead has lost its claim, and its objects with it."""
        log, entry = self._log, Entry("snapshot", claim.number)
        if claim in log.listing(claim.number) and log.create(entry, **record):
            return
        if entry not in log.listing(claim.number) or log.read(entry)["island"] != self._island:
            own = {f"state.{i}.{self._island}" for i in range(len(record["sizes"]))}
            log.delete_data(lambda round_, name: round_ == claim.number and name in own)

    def _insist(self, request: Any, *arguments: Any) -> Any:
        while True:
            try:
                return request(*arguments)
            except StoreError:
                if self._leaving.wait(1.0):
                    raise


def kept_snapshots(rounds: list[int], newest: int) -> list[int]:
    """The start, so many of the `newest`, and two older ones.

    The later of those replaces the earlier when it is a quarter of the run old.
    """
    older, run = rounds[1:-newest], rounds[-1] - rounds[0]
    while len(older) > 2:
        older.pop(0 if rounds[-1] - older[1] >= run / 4 else 2)
    return sorted({rounds[0], *older, *rounds[-newest:]})


def trim(log: Log, newest: int) -> None:
    """Keep so many of the `newest` snapshots with the rounds since, and some older ones without.

    A new snapshot leaves the one before, for islands that lag and in case it is corrupt. That goes
    halfway to the next.
    """
    listing = log.listing()
    if not (rounds := listing.snapshots):
        return
    live, claims = listing.live(), claimed(listing)
    held = [entry.number for entry in listing.of("reading") if entry.island in live]
    floor = max(min([rounds[-newest:][0], *held]), listing.floor)
    kept = {*kept_snapshots(rounds, newest), *held}
    if floor > listing.floor:  # First, so that nobody takes a deleted round for an open one.
        log.write(Entry("floor", floor))
    log.delete(entry for entry in listing.of("snapshot") if entry.number not in kept)
    spent = [e for e in listing.of("floor", "marker") if e.number < floor]
    spent += [e for e in listing.of("commit")[:-RECENT] if e.number < floor]
    spent += [e for e in listing.of("claim", "want", "reading", "busy") if e.island not in live]
    current = set(listing.members().values())
    for entry in listing.of("alive", "done", "left", "probe"):
        is_replaced = entry.kind != "probe" and entry not in current
        spent += [entry] * (is_replaced or listing.now - listing.stamps[entry].time > _FORGOTTEN)
    log.delete(spent)
    kept |= {claim.number for claim in claims}

    def is_spent(round_: int, name: str) -> bool:
        if name.startswith("state."):  # Those of a later round may be of a claim that is new.
            return round_ not in kept and round_ < rounds[-1]
        return round_ < floor

    log.delete_data(is_spent)

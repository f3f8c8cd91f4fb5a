"""One island's part in one round: its delta, the others' markers, and the commit."""

import collections
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from decentjax._buckets import StoreError
from decentjax.islands._fairness import after_others_finish
from decentjax.islands._guard import Seen, judged
from decentjax.islands._log import Entry, Listing, Log
from decentjax.islands._mailbox import Offer, Outcome, Pooled
from decentjax.islands._meter import Meter
from decentjax.islands._outer import Arrays, pack, squared_norm
from decentjax.islands._policy import Policy
from decentjax.islands._records import Marker, checksum, delta_of, name_of
from decentjax.islands._replica import Replica, needed, shares_in
from decentjax.islands._store import DamageError
from decentjax.islands._threads import in_background, quietly, side_by_side

logger = logging.getLogger("decentjax.islands")
#: An island that shows that it is at work on the round is awaited at most this much longer.
_MOST_WAITING = 600.0
#: Without its marker, a delta is downloaded only if it has at most so many times the planned size.
_WITH_STATISTICS = 3


@dataclasses.dataclass
class Ballot:
    log: Log
    island: str
    replica: Replica
    meter: Meter
    #: The markers seen, by island; None for one that can't be used.
    markers: dict[str, Marker | None] = dataclasses.field(default_factory=dict)
    seen: dict[str, Seen] = dataclasses.field(default_factory=dict)
    #: The deltas, by checksum.
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: When the own marker was stored, and when the grace period last began.
    sent_at: float | None = None
    waits_since: float = 0.0
    #: The try to close the round that is under way.
    closing: Future[None] | None = None
    _offer: Offer | None = None
    _progress: Arrays | None = None
    _signs_of_work: Any = None
    _may_count: bool = False
    #: The last try to download the delta of an island whose marker hasn't been seen.
    _early: Future[bool] | None = None

    def send(self, offer: Offer, seconds: float) -> None:
        """The delta goes first. A second try writes the same bytes."""
        if self.island not in self.markers:
            with self.meter.arithmetic():
                self._prepare(offer, seconds)
        own, round_ = self.markers[self.island], self.replica.round
        assert own is not None
        if own["checksum"]:
            with self.meter.transfer("up", len(data := self.data[own["checksum"]])):
                self.log.write_data(round_, delta_of(self.island), data)
        self._may_count = True
        self.fetch_early()
        with self.meter.request("up"):
            self.log.write(Entry("marker", round_, self.island), **own)
        self.sent_at = self.waits_since = time.monotonic()

    def _prepare(self, offer: Offer, seconds: float) -> None:
        replica, store = self.replica, self.log.store
        marker = {"compressor": replica.position.plan["compressor"], **offer.fields}
        marker |= {"island": self.island, "base": replica.checksum, "seconds": seconds}
        marker |= {"checksum": "", "norm": 0.0, "statistics": {}}
        marker["figures"] |= self.meter.figures() | {"sent": store.sent, "received": store.received}
        if offer.values:
            with np.errstate(all="ignore"):
                progress = [x - z for x, z in zip(offer.values, replica.part.params, strict=True)]
                for i, error in enumerate(offer.error or ()):
                    progress[i] += error
            seed = checksum(f"{self.log.run['run']} {replica.round} {self.island}".encode())
            data = replica.fragment.encode(marker["compressor"], progress, int(seed[:8], 16))
            data += pack(vector for _, vector in sorted(offer.statistics.items()))
            marker["statistics"] = {name: len(x) for name, x in offer.statistics.items()}
            marker["checksum"], marker["norm"] = checksum(data), _norm(progress)
            try:
                self.seen[self.island] = replica.inspect(marker, data)
            except DamageError:
                raise FloatingPointError(
                    "This island's progress overflows. It was not sent."
                ) from None
            self.data[marker["checksum"]], self._progress = data, progress
        self.markers[self.island], self._offer = marker, offer

    def fetch_early(self) -> None:
        """Try for the last delta that is missing. Finding its marker first takes three trips."""
        missing = self.replica.position.members.keys() - self.markers.keys()
        has_failed = self._early is None or (self._early.done() and not self._early.result())
        if self._may_count and len(missing) == 1 and has_failed:
            self._early = in_background(self._fetch, *missing)

    def _fetch(self, island: str) -> bool:
        """Whether it was there. It is used only if a marker names its checksum."""
        size = self.replica.fragment.delta_bytes(self.replica.position.plan["compressor"])
        with contextlib.suppress(DamageError, StoreError), self.meter.transfer("down", size):
            most = _WITH_STATISTICS * size
            data = self.log.read_unchecked(self.replica.round, delta_of(island), most)
            self.data[checksum(data)] = data
            return True
        return False

    def collect(self, listing: Listing) -> None:
        """Download and check the deltas that are new."""
        new = [entry for entry in self.entries(listing) if entry.island not in self.markers]
        faults: dict[str, DamageError] = {}
        markers = []
        for entry, read in zip(new, side_by_side(self._read_marker, new), strict=True):
            try:
                markers.append(read.result())
            except DamageError as error:
                faults[entry.island] = error
        faults |= self.download(markers)
        for marker in (marker for marker in markers if marker["island"] not in faults):
            try:
                if marker["checksum"]:
                    with self.meter.arithmetic():
                        seen = self.replica.inspect(marker, self.data[marker["checksum"]])
                    self.seen[marker["island"]] = seen
                self.markers[marker["island"]] = marker
            except DamageError as error:
                faults[marker["island"]] = error
        round_ = self.replica.round
        for island, fault in faults.items():
            self.markers[island] = None
            if Entry("marker", round_, island) in self.log.listing(round_):  # Else it is over.
                logger.warning("Round %d goes without a delta: %s.", round_, fault)

    def _read_marker(self, entry: Entry) -> Marker:
        marker = self.log.read(entry)
        if marker["island"] != entry.island:
            raise DamageError(f"{self.log.key(entry)} names another island")
        self.replica.data_bytes(marker)  # Refuses an unknown compressor.
        return marker

    def download(self, markers: Sequence[Marker]) -> dict[str, DamageError]:
        """Fetch the deltas that aren't here yet. Returns what is wrong, by island."""
        if self._early is not None and self._lacking(markers):
            self._early.result()
        markers, faults = self._lacking(markers), {}
        with self.meter.transfer("down", sum(map(self.replica.data_bytes, markers))):
            reads = side_by_side(lambda marker: self.replica.download(self.log, marker), markers)
            for marker, read in zip(markers, reads, strict=True):
                try:
                    self.data[marker["checksum"]] = read.result()
                except DamageError as error:
                    faults[marker["island"]] = error
        return faults

    def _lacking(self, markers: Sequence[Marker]) -> list[Marker]:
        return [m for m in markers if m["checksum"] and m["checksum"] not in self.data]

    def entries(self, listing: Listing) -> list[Entry]:
        return [entry for entry in listing.of("marker") if entry.number == self.replica.round]

    def awaited(self, listing: Listing) -> dict[str, float]:
        """The last round's islands and those that asked, if still there, with their seconds."""
        asked = {entry.island: float(entry.number) for entry in listing.of("ask")}
        members = listing.members()
        return {
            island: seconds
            for island, seconds in (self.replica.position.members | asked).items()
            if island not in self.markers
            and members.get(name_of(island)) == Entry("alive", 0, island)
        }

    def is_late(self, listing: Listing, grace: float) -> bool:
        """The grace period begins anew while an awaited island shows that it is transferring."""
        assert self.sent_at is not None
        now, awaited = time.monotonic(), self.awaited(listing)
        signs = {listing.stamps.get(Entry("busy", 0, island)) for island in awaited}
        if self._signs_of_work is not None and signs - self._signs_of_work - {None}:
            self.waits_since = now
        self._signs_of_work = signs
        most = grace + _MOST_WAITING + 2 * max(awaited.values(), default=0)
        return now - self.waits_since > grace or now - self.sent_at > most

    def commit(self, listing: Listing, policy: Policy | None) -> Callable[[], None]:
        """A try to close the round. Whoever won, the commit is then read from the store."""
        markers = [marker for _, marker in sorted(self.markers.items()) if marker is not None]
        votes = collections.Counter(marker["base"] for marker in markers)
        base = max(votes, key=lambda base: (votes[base], base))
        markers = [marker for marker in markers if marker["base"] == base]
        position, entry = self.replica.position, Entry("commit", self.replica.round)
        rounding = self.replica.part.rounding
        markers, usual = judged(markers, self.seen, position, self.replica.index, rounding)
        plan = policy.next_plan(position.plan, entry.number, markers) if policy else position.plan
        fields = {"previous": position.previous, "base": base, "markers": markers}
        spent = listing.of("ask") + [e for e in listing.of("marker") if e.number < entry.number]
        log = self.log  # A try that hangs must not hold the deltas.

        def attempt() -> None:
            if log.create(entry, **fields, plan=plan, usual=usual):
                quietly(log.delete, [e for e in spent if e.kind == "ask"])
                in_background(quietly, log.delete, [e for e in spent if e.kind != "ask"])

        return attempt

    def outcome(self, commit: dict[str, Any] | None, new: Replica) -> Outcome | None:
        """If the commit is not known, a delta that was sent is taken to have counted."""
        own = self.markers.get(self.island)
        if not self._may_count or own is None or self._offer is None or self._progress is None:
            return None
        if commit is None:
            verdict = own | {"factor": 0.0, "accepted": 1.0, "share": 0.0}
            return Outcome(verdict, self._offer.values, None, {})
        marker = next((m for m in commit["markers"] if m["island"] == self.island), None)
        if marker is None:
            return None
        statistics = {
            name: Pooled(new.statistics[name], share, own)
            for name, own in self._offer.statistics.items()
            if (share := shares_in(needed(commit), name).get(self.island))
        }
        unsent = self._unsent(marker)
        marker, scale = after_others_finish(marker, commit["markers"])
        if unsent and scale < 1:
            unsent = [scale * piece for piece in unsent]
        return Outcome(marker, self._offer.values, unsent, statistics)

    def _unsent(self, marker: Marker) -> Arrays | None:
        fragment, progress = self.replica.fragment, self._progress
        assert progress is not None
        compressor, accepted = fragment.compressor(marker["compressor"]), marker["accepted"]
        if compressor is None or compressor.expands:  # Sending its error later would diverge.
            return [(1 - accepted) * x for x in progress] if 0 < accepted < 1 else None
        data = self.data[marker["checksum"]]
        return fragment.added(progress, -accepted, marker["compressor"], data)


def _norm(arrays: Arrays) -> float:
    return min(math.sqrt(sum(map(squared_norm, arrays))), 1e300)

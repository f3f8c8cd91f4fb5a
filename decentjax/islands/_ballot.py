"""One island's part in one round: its delta, the others' markers, and the commit."""

import collections
import dataclasses
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from decentjax.islands._log import Entry, Listing, Log, checksum, name_of
from decentjax.islands._mailbox import Offer
from decentjax.islands._outer import Arrays, is_finite
from decentjax.islands._replica import Replica
from decentjax.islands._store import DamageError

logger = logging.getLogger("decentjax.islands")
#: The bounds of a grace period that is fitted to the islands.
_LEAST_GRACE, _MOST_GRACE = 10.0, 600.0


@dataclasses.dataclass
class Ballot:
    log: Log
    island: str
    replica: Replica
    #: The markers seen, by island; None for one that can't be used.
    markers: dict[str, dict[str, Any] | None] = dataclasses.field(default_factory=dict)
    #: The checked deltas, by checksum.
    deltas: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: When the own marker was stored.
    sent_at: float | None = None
    #: What compression left out of the own delta.
    error: Arrays | None = None
    #: The try to close the round that is under way.
    closing: Future[None] | None = None
    #: Entries that the winner of the round deletes.
    spent: list[Entry] = dataclasses.field(default_factory=list)

    def send(self, offer: Offer, error: Arrays | None, seconds: float) -> None:
        """The delta goes first. A second try writes the same bytes."""
        replica, fragment = self.replica, self.replica.fragment
        if self.island not in self.markers:
            digest, self.error = "", error
            if offer.weight:
                delta = [x - z for x, z in zip(offer.values, replica.part.params, strict=True)]
                if error is not None:
                    delta = [a + b for a, b in zip(delta, error, strict=True)]
                seed = checksum(f"{self.log.run} {replica.round} {self.island}".encode())
                data = fragment.encode(delta, int(seed[:8], 16))
                decoded = fragment.decode(data)
                if not is_finite(decoded):
                    raise FloatingPointError("This island's progress overflows. It was not sent.")
                if fragment.compressor is not None and not fragment.compressor.expands:
                    self.error = [a - b for a, b in zip(delta, decoded, strict=True)]
                del delta, decoded
                self.deltas[digest := checksum(data)] = data
            marker = {"weight": offer.weight, "step": offer.step, "seconds": seconds}
            marker |= {"island": self.island, "base": replica.checksum, "checksum": digest}  # type: ignore[dict-item]
            self.markers[self.island] = marker
        own = self.markers[self.island]
        assert own is not None
        if offer.weight:
            self.log.write_data(replica.round, f"delta.{self.island}", self.deltas[own["checksum"]])
        self.log.write(Entry("marker", replica.round, self.island), **own)
        self.sent_at = time.monotonic()

    def collect(self, listing: Listing) -> bool:
        """Download and check the deltas that are new, and tell if there were any."""
        new = [entry for entry in self.entries(listing) if entry.island not in self.markers]
        for entry in new:
            try:
                marker = self.log.read(entry)
                if marker["island"] != entry.island:
                    raise DamageError(f"{entry.key} names another island")
                self.deltas[marker["checksum"]] = self.replica.download(self.log, marker)
                self.markers[entry.island] = marker
            except DamageError as error:
                self.markers[entry.island] = None
                if entry in self.log.listing():  # Else the round is over.
                    logger.warning("Round %d goes without a delta: %s.", entry.number, error)
        return bool(new)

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

    def commit(self, listing: Listing) -> Callable[[], None]:
        """A try to close the round. Whoever won, the commit is then read from the store."""
        markers = [marker for _, marker in sorted(self.markers.items()) if marker is not None]
        votes = collections.Counter(marker["base"] for marker in markers)
        base = max(votes, key=lambda base: (votes[base], base))
        markers = [marker for marker in markers if marker["base"] == base]
        entry, previous = Entry("commit", self.replica.round), self.replica.position.previous
        spent = listing.of("ask") + [e for e in listing.of("marker") if e.number < entry.number]
        log, deleted = self.log, self.spent  # A try that hangs must not hold the deltas.

        def attempt() -> None:
            if log.create(entry, previous=previous, base=base, markers=markers):
                deleted.extend(spent)

        return attempt


def fitted_grace(seconds: list[float]) -> float:
    return min(max([_LEAST_GRACE, *(2 * x for x in seconds)]), _MOST_GRACE)

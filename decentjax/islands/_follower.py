"""Keep an island's replica up with the log, by its commits or by a snapshot."""

import threading
import time
from collections.abc import Callable
from typing import Any

from decentjax.islands import _snapshots as snapshots
from decentjax.islands._ballot import Ballot, logger
from decentjax.islands._keeper import claimed
from decentjax.islands._log import Entry, Listing, Log
from decentjax.islands._mailbox import Mailbox
from decentjax.islands._meter import Meter
from decentjax.islands._records import name_of
from decentjax.islands._replica import Replica, needed
from decentjax.islands._store import DamageError, Stamp

#: A store that lists less than it had may be starting up, for so many seconds.
_STARTING = 10.0
#: A snapshot is awaited so many seconds longer from an island that hasn't left: it may be cut off.
_SLOW_HELP = 60.0
#: It replays rounds for so many seconds before it lists the log again.
_REPLAYING = 1.0


class Follower:
    def __init__(
        self, log: Log, island: str, mailbox: Mailbox, grace: Callable[..., float]
    ) -> None:
        self._log, self._island, self._mailbox, self._grace = log, island, mailbox, grace
        self.meter = Meter()
        self.ballot = Ballot(log, island, mailbox.replica, self.meter)
        #: The seconds between the offers of each island of the last round.
        self.intervals: list[float] = []
        #: Since when the state can't follow the log, and since when the log is behind the state.
        self._lost_at: float | None = None
        self._behind_at: float | None = None
        #: The replica's round and the log's when it last began to catch up.
        self._last_try: tuple[int, int] | None = None
        self._unusable: set[tuple[int, Stamp]] = set()

    @property
    def _replica(self) -> Replica:
        return self._mailbox.replica

    @property
    def is_sound(self) -> bool:
        return self._lost_at is None

    def restart_waiting(self) -> None:
        now = time.monotonic()
        self._lost_at, self.ballot.waits_since = self._lost_at and now, now
        self.ballot.sent_at = self.ballot.sent_at and now

    def is_ahead_of(self, listing: Listing) -> bool:
        """Raises if that lasts."""
        if listing.head >= self._replica.round and listing.stamps:
            self._behind_at = None
            return False
        self._behind_at = self._behind_at or time.monotonic()
        if time.monotonic() - self._behind_at > _STARTING:
            raise self._lost_history(f"it is at round {listing.head}")
        return True

    def _lost_history(self, sign: str) -> RuntimeError:
        return RuntimeError(
            f"{self._log.store} has lost the run's history: {sign}, and this island is at round "
            f"{self._replica.round}. Start a run in a durable store from this island's parameters."
        )

    def at_head(self, listing: Listing) -> None:
        self._last_try = None
        own = [e for e in listing.of("reading", "want") if e.island == self._island]
        self._log.delete(entry for entry in own if entry.kind == "reading" or self.is_sound)

    def is_falling_behind(self, listing: Listing) -> bool:
        """Whether it may never catch up, unless the rounds wait for it."""
        if not self.is_sound or self._island in self._replica.position.members:
            return False
        if self._needs_snapshot(listing):
            return True
        round_, head = self._last_try or (self._replica.round, listing.head)
        return 2 * (listing.head - head) > self._replica.round - round_

    def _needs_snapshot(self, listing: Listing) -> bool:
        """Before the floor, a commit may be one that a stalled island has made anew."""
        replica = self._replica
        skipped = max(listing.snapshots, default=0) - replica.round
        is_cheaper = skipped * replica.round_bytes > replica.state_bytes and skipped > 16
        return replica.round < listing.floor or is_cheaper

    def catch_up(self, listing: Listing, stop: threading.Event) -> None:
        round_, end = self._replica.round, time.monotonic() + _REPLAYING
        self._last_try = round_, listing.head
        if self._needs_snapshot(listing) and self.reload(listing, max(round_ + 1, listing.floor)):
            return
        if round_ < listing.floor:
            return self.want_snapshot(listing, listing.head)
        while self.follow(listing) and self._replica.round < listing.head:
            if stop.is_set() or time.monotonic() > end:
                break

    def follow(self, listing: Listing) -> bool:
        """Apply a commit. If that can't be done right, first hope for another island's snapshot."""
        replica, began = self._replica, time.monotonic()
        if not self.is_sound and self.reload(listing, max(replica.round + 1, listing.floor)):
            return True
        commit: dict[str, Any] = {"markers": [], "checksum": ""}
        faults: list[str] = []
        try:
            with self.meter.request():
                commit = self._log.read(Entry("commit", replica.round))
            faults += map(str, self.ballot.download(needed(commit)).values())
        except DamageError as error:
            faults.append(str(error))
        else:
            chain = commit["previous"], replica.position.previous
            if all(chain) and chain[0] != chain[1]:
                raise self._lost_history("its rounds are others now")
            if commit["base"] != replica.checksum:
                faults.insert(0, "the outer state here differs from the others'")
        if faults:
            if replica.round < (listing := self._log.listing(replica.round)).floor:
                return False  # It has been deleted meanwhile.
            self.want_snapshot(listing, replica.round + 1)
            if self._lost_at is None:
                self._lost_at = time.monotonic()
                logger.warning("Round %d: %s. Asking for a snapshot.", replica.round, faults[0])
            if self._help_may_come(listing, began - self._lost_at):
                return False
            logger.warning("Round %d: %s, and no snapshot came.", replica.round, faults[0])
        else:
            self._lost_at = None
        self._apply(commit)
        return True

    def _help_may_come(self, listing: Listing, waited: float) -> bool:
        overdue = waited - 3 * self._grace(*self._replica.position.members.values())
        lost = {self._island, *(entry.island for entry in listing.of("want"))}
        others = {entry.island for entry in listing.members().values() if entry.kind == "alive"}
        return bool(claimed(listing)) or overdue < (_SLOW_HELP if others - lost else 0)

    def _apply(self, commit: dict[str, Any]) -> None:
        old, mailbox = self._replica, self._mailbox
        with self.meter.arithmetic():
            new = old.after(commit, self.ballot.data)
            outcome = self.ballot.outcome(commit, new)
        self.meter.end_round(outcome is not None)
        self.intervals = [marker["figures"].get("interval", 0) for marker in commit["markers"]]
        self.ballot = Ballot(self._log, self._island, new, self.meter)
        with mailbox.changed:
            mailbox.post(old.index, outcome)
            mailbox.advance(new)
        names = ", ".join(map(name_of, new.position.members))
        details = {"round": old.round, "state": new.checksum, "markers": commit["markers"]}
        logger.info("Round %d: %s.", old.round, names, extra=details)
        if (plan := new.position.plan)["round"] != old.position.plan["round"]:
            message = "From round %d on: every=%d, compressor=%s."
            logger.info(message, new.round, plan["every"], plan["compressor"])

    def reload(self, listing: Listing, least: int) -> bool:
        """Take the newest whole snapshot from round `least` on."""
        for entry in reversed(listing.of("snapshot")):
            version = entry.number, listing.stamps[entry]
            if entry.number < least or version in self._unusable:
                continue
            with self.meter.request():
                self._log.write(Entry("reading", entry.number, self._island))
            self._log.delete(self._wants(listing))  # Or more would be written during the download.
            try:
                self._take(snapshots.read(self._log, entry.number, self._replica, self.meter))
            except DamageError as error:
                logger.warning("The snapshot of round %d is unusable: %s.", entry.number, error)
                self._unusable.add(version)
            else:
                return True
        return False

    def _take(self, new: Replica) -> None:
        mailbox, old, outcome = self._mailbox, self._replica, self.ballot.outcome(None, new)
        self.ballot, self._lost_at = Ballot(self._log, self._island, new, self.meter), None
        with mailbox.changed:
            for fragment in range(len(old.parts)):
                mailbox.post(fragment, outcome if fragment == old.index else None)
            mailbox.offers.clear()
            mailbox.advance(new)

    def want_snapshot(self, listing: Listing, round_: int) -> None:
        """Ask for one from `round_` on, and later than those that are there, which won't do."""
        last = max(listing.snapshots, default=-1)
        if all(entry.number <= last for entry in self._wants(listing)):
            self._log.write(Entry("want", max(round_, last + 1), self._island))

    def _wants(self, listing: Listing) -> list[Entry]:
        return [entry for entry in listing.of("want") if entry.island == self._island]

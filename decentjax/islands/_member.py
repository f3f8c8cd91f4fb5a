"""An island's hold on its name. No round depends on the heartbeat: it is not progress."""

import contextlib
import secrets

from decentjax.cluster import Heartbeat, is_beating
from decentjax.islands._log import Entry, Listing, Log, incarnation_of, name_of
from decentjax.islands._store import DamageError, StoreError

#: A name whose island has missed so many beats is free.
MISSED_BEATS = 3
SLOWEST_BEAT = 2.0


class Member:
    def __init__(self, log: Log, name: str, beat: float) -> None:
        self._log, self._beat = log, beat
        last = log.listing().members().get(name)
        self.island = f"{1 if last is None else incarnation_of(last.island) + 1}.{name}"
        self._entry, fields = Entry("alive", 0, self.island), self._fields()
        taken = last is not None and last.kind == "alive" and self._beats(last)
        if not taken:
            log.create(self._entry, **fields)
            taken = log.read(self._entry) != fields
        if taken:
            raise ValueError(
                f"An island named {name!r} is alive in {log.store}. Give this one another name."
            )
        self._heartbeat = Heartbeat(self._renew, beat)

    def _fields(self) -> dict[str, object]:
        return {"beat": self._beat, "token": secrets.token_hex(8)}

    def _beats(self, entry: Entry) -> bool:
        try:
            silence = MISSED_BEATS * min(self._log.read(entry)["beat"], SLOWEST_BEAT)
            return is_beating(lambda: self._log.read(entry), silence, poll=0.1)
        except DamageError:
            return False

    def _renew(self) -> bool:
        with contextlib.suppress(StoreError):
            self._log.write(self._entry, **self._fields())
        return True

    def company(self) -> set[str]:
        """The islands that seem alive just after joining, by the store's clock."""
        listing = self._log.listing()
        since = listing.times[self._entry] - MISSED_BEATS * SLOWEST_BEAT
        members = listing.members().values()
        return {e.island for e in members if e.kind == "alive" and listing.times[e] > since}

    def require_name(self, listing: Listing) -> None:
        newest = listing.members().get(name_of(self.island), self._entry)
        if incarnation_of(newest.island) > incarnation_of(self.island):
            raise RuntimeError(
                f"While the island {name_of(self.island)!r} was silent, another took its name in "
                f"{self._log.store}. So this one stops."
            )

    def leave(self, kind: str, round_: int) -> None:
        """Say "done" or "left", so that nobody waits."""
        if not self._heartbeat.stopped.is_set():
            self._heartbeat.stopped.set()
            with contextlib.suppress(StoreError):
                self._log.write(Entry(kind, round_, self.island))
            self._heartbeat.stop(self._beat)

"""An island's hold on its name, and its signs of life."""

import secrets
import time

from decentjax.cluster import Heartbeat, is_beating
from decentjax.islands._log import MISSED_BEATS, SLOWEST_BEAT, Entry, Listing, Log
from decentjax.islands._records import incarnation_of, name_of
from decentjax.islands._store import DamageError
from decentjax.islands._threads import quietly


class Member:
    """A heartbeat is not progress, so no round waits for it. Rounds do wait for a "busy" entry."""

    def __init__(self, log: Log, listing: Listing, name: str, beat: float) -> None:
        self._log, self._beat = log, beat
        last = listing.members().get(name)
        self.island = f"{1 if last is None else incarnation_of(last.island) + 1}.{name}"
        self._entry, fields = Entry("alive", 0, self.island), self._fields()
        #: Since when the rounds have been at work without a pause.
        self.busy_since: float | None = None
        taken = last is not None and last.kind == "alive" and is_alive(log, last)
        if not taken and not log.create(self._entry, **fields):
            taken = log.read(self._entry) != fields
        if taken:
            raise ValueError(
                f"An island named {name!r} is alive in {log.store}. Give this one another name."
            )
        self._heartbeat = Heartbeat(self._renew, beat)

    def _fields(self) -> dict[str, object]:
        return {"beat": self._beat, "token": secrets.token_hex(8)}

    def _renew(self) -> bool:
        quietly(self._log.write, self._entry, **self._fields())
        if (since := self.busy_since) is not None and time.monotonic() - since > self._beat / 2:
            quietly(self._log.write, Entry("busy", 0, self.island), **self._fields())
        return True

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
            quietly(self._log.write, Entry(kind, round_, self.island))
            self._heartbeat.stop(self._beat)


def is_alive(log: Log, entry: Entry) -> bool:
    """Watches the heartbeat for up to a few seconds."""
    try:
        silence = MISSED_BEATS * min(log.read(entry)["beat"], SLOWEST_BEAT)
        return is_beating(lambda: log.read(entry), silence, poll=0.1)
    except DamageError:
        return False

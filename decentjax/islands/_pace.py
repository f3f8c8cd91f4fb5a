"""When training hands a fragment over, and when it takes a round in. Process 0 decides for all."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from decentjax.islands._by_rows import BY_ROWS
from decentjax.islands._health import Health
from decentjax.islands._mailbox import Mailbox, Offer
from decentjax.islands._outer import Arrays, is_finite, squared_norm
from decentjax.islands._policy import LAST_COMPRESSOR
from decentjax.islands._pooling import Pooling
from decentjax.islands._progress import Progress, merged, pulled_back
from decentjax.islands._records import Marker
from decentjax.mixers import Period

#: Training waits so many seconds for a store that fails, where it has to wait at all.
_PATIENCE = 600.0
#: Progress is too old to merge once the run has made so many steps without it, and two periods.
_TOO_OLD = 1000
#: A slow round stretches the period, but not to so many times its length.
_MISSED_PERIODS = 16


def first_sends(every: int, count: int, delay: int | None) -> list[int]:
    """The step after which each fragment first leaves, as in `streaming_diloco`."""
    return [(end - (delay or 0) - 1) % every + 1 for end in Period(every).spread(count)]


@dataclasses.dataclass(frozen=True)
class Choices:
    """What this island was given; None where the run's plan holds."""

    every: int | None
    compressor: str | None
    delay: int | None
    local_weight: float | None


class _Flight(NamedTuple):
    step: int
    #: None if the island has gone back to the run's model since.
    progress: Progress | None


class Pace:
    """Gives orders, which all processes carry out. A step here is one that this island has made.

    - `["send", fragment, the names of its statistics]`
    - `["merge", fragment, keep]`, or `["mix", name, keep]` for statistics; then `take` has the rest
    - `["recover"]`: the merges before it have dropped this island's progress
    - `["train", steps, the run's step]`
    """

    def __init__(self, mailbox: Mailbox, choices: Choices, statistics: dict[str, int]) -> None:
        replica = mailbox.replica
        self._mailbox, self._choices, self._pooling = mailbox, choices, Pooling(statistics, replica)
        self._count, self._round, self._health = len(replica.parts), replica.round, Health()
        first = min(first_sends(self._every, self._count, choices.delay))
        self._due = self._gap() if replica.round else first
        self._progress = [Progress() for _ in replica.parts]
        self._errors: dict[int, Arrays | None] = {}
        #: For each fragment whose last delta left something out, that delta's marker.
        self._owed: dict[int, Marker] = {}
        self._flights: dict[int, _Flight] = {}
        #: For each fragment, this island's share of the tokens in its last round.
        self._shares: dict[int, float] = {}
        self._orders: list[tuple[list[Any], Any]] = []
        self._to_reset: list[int] = []
        self._taken: Any = None

    @property
    def _every(self) -> int:
        every = self._choices.every or self._mailbox.replica.position.plan["every"]
        return max(every, self._choices.delay or 0)

    def _gap(self) -> int:
        """The steps from the last round to the next."""
        fragment = self._mailbox.replica.fragment_of(self._round)
        ends = [0, *Period(self._every).spread(self._count)]
        return max(ends[fragment + 1] - ends[fragment], 1)

    def resume(self, step: int, weight_a_step: float) -> None:
        """The parameters are those of the run's `step`, which the run itself hasn't reached."""
        steps = (step - last for last in self._mailbox.replica.position.steps)
        self._progress = [Progress(count, count * weight_a_step) for count in steps]

    def trained(self, steps: int, weight: Any, loss: Any) -> None:
        if self._health.trained(steps, weight, loss) > 1000:
            self._tally()

    def _tally(self) -> None:
        new = Progress(*self._health.tally())
        self._progress = [progress + new for progress in self._progress]

    def order(self, step: int) -> list[Any]:
        """What to do next after `step` steps. It waits only under a `delay`, or to finish."""
        mailbox, waits, delay = self._mailbox, self._mailbox.finishing, self._choices.delay
        with mailbox.changed:
            # Islands drift apart fastest at first, so they don't train through the compilation.
            self._wait(lambda: mailbox.is_ready or step < self._due)
            mailbox.stepped = True
            if self._orders:
                order, self._taken = self._orders.pop(0)
                return order
            if self._to_reset:
                return self._reset(self._to_reset.pop())
            for fragment, flight in self._flights.items():
                if waits or (delay is not None and step >= flight.step + delay):
                    self._wait(lambda: fragment in mailbox.arrivals)  # noqa: B023
                    return self._merge(fragment)
            for fragment, arrival in mailbox.arrivals.items():
                if delay is None or fragment not in self._flights or arrival.outcome is None:
                    return self._merge(fragment)
            self._round = max(self._round if self._flights else 0, mailbox.replica.round)
            fragment = mailbox.replica.fragment_of(self._round)
            called = mailbox.called == self._round and delay is None
            # Without a delay, values that waited behind another round would only grow old.
            free = fragment not in self._flights and (delay is not None or not self._flights)
            if free and (waits or called or step >= self._due):
                self._tally()
                if not waits or self._owed or any(progress.weight for progress in self._progress):
                    return ["send", fragment, self._statistics_due()]
            return ["train", self._free_steps(step), mailbox.replica.position.step]

    def _statistics_due(self) -> list[str]:
        if self._mailbox.finishing:
            return list(self._pooling.sizes)
        return self._pooling.due(self._round, self._mailbox.replica.message_bytes)

    def _free_steps(self, step: int) -> int:
        mailbox, gap, delay = self._mailbox, max(self._every // self._count, 1), self._choices.delay
        most = gap if delay is not None else max(gap // 4, 1)
        if not mailbox.interval:  # The first step: the rounds are to ask for this island.
            mailbox.changed.notify_all()
        seconds = self._health.seconds_a_step
        mailbox.slack, mailbox.interval = most * seconds, gap * seconds
        events = [self._due, *(flight.step + (delay or 0) for flight in self._flights.values())]
        return min([most, *(event - step for event in events if event > step)])

    def _merge(self, fragment: int) -> list[Any]:
        self._tally()
        replica, arrival = self._mailbox.replica, self._mailbox.arrivals[fragment]
        flight, outcome = self._flights.pop(fragment, None), arrival.outcome
        if flight is None or flight.progress is None:
            arrival, outcome = arrival._replace(outcome=None), None
        elif outcome is None or not outcome.marker["accepted"]:
            self._progress[fragment] += flight.progress
        progress = self._progress[fragment]
        if outcome is not None:
            self._health.heard(outcome.marker)
            if not outcome.marker["accepted"]:
                why = "The run has refused this island's progress, as far larger than its usual."
                return self._recover(fragment, why)
        counted = outcome.marker["steps"] if outcome else 0
        overlap = progress.overlap(arrival, replica, fragment, counted)
        if progress.run_steps > max(_TOO_OLD, 2 * self._every):
            why = f"The run has made {progress.run_steps} steps without this island."
            return self._recover(fragment, why)
        del self._mailbox.arrivals[fragment]
        outer, weight = replica.parts[fragment].params, self._choices.local_weight
        keep, self._taken, error = merged(arrival, outer, overlap, weight)
        if outcome is not None:
            self._errors[fragment], self._shares[fragment] = error, outcome.share
            self._note_what_is_owed(fragment, outcome.marker, outcome.unsent is not None)
            self._orders += self._pooling.after_round(outcome.statistics)
        if not (self._flights or self._mailbox.arrivals):  # Else its own may be in those means.
            own = progress.weight + (outcome.marker["weight"] if outcome else 0)
            total = progress.weight + replica.position.weights[fragment] - arrival.weight
            self._orders += self._pooling.after_others(replica, own / max(total, own, 1e-300))
        return ["merge", fragment, keep]

    def _note_what_is_owed(self, fragment: int, marker: Marker, is_partial: bool) -> None:
        self._owed.pop(fragment, None)
        can_send_all = self._choices.compressor is None or marker["accepted"] < 1
        lacks_statistics = self._pooling.sizes.keys() - marker["statistics"].keys()
        is_owed = (is_partial and can_send_all) or lacks_statistics
        if marker.get("is_last"):  # Alone, it gets a clipped delta through, as the limit doubles.
            is_owed = marker["accepted"] < 1 and len(self._mailbox.replica.position.members) == 1
        if is_owed:
            self._owed[fragment] = marker

    def _recover(self, fragment: int, why: str) -> list[Any]:
        """Drop all progress, starting with this fragment's."""
        self._health.dropped(max(progress.steps for progress in self._progress), why)
        self._to_reset = [other for other in range(self._count) if other != fragment]
        return self._reset(fragment)

    def _reset(self, fragment: int) -> list[Any]:
        if self._mailbox.arrivals.pop(fragment, None) is not None:
            self._flights.pop(fragment, None)
        elif fragment in self._flights:
            self._flights[fragment] = self._flights[fragment]._replace(progress=None)
        self._progress[fragment], self._errors[fragment] = Progress(), None
        self._owed.pop(fragment, None)
        self._taken = self._mailbox.replica.parts[fragment].params
        self._orders += [(["recover"], None)] * (not self._to_reset)
        return ["merge", fragment, 0.0]

    def take(self) -> Any:
        """The arrays of the last order."""
        taken, self._taken = self._taken, None
        return taken

    def send(
        self, values: Arrays, statistics: dict[str, np.ndarray], step: int, run_step: int
    ) -> None:
        if not is_finite(values):
            raise FloatingPointError(
                f"This island's parameters are NaN or infinite after step {run_step}. They were "
                "not sent, so the run is unharmed. Lower the learning rate, and join again."
            )
        mailbox, fragment = self._mailbox, self._mailbox.replica.fragment_of(self._round)
        progress, compressor = self._progress[fragment], self._choices.compressor
        figures = self._health.figures()
        figures["interval"] = self._gap() * self._health.step_seconds.value
        fields: dict[str, Any] = progress.fields() | {"step": run_step, "figures": figures}
        if mailbox.finishing:
            fields["is_last"], compressor = True, compressor or LAST_COMPRESSOR
            fields |= {"held_back": self._held_back(fragment)} if fragment in self._owed else {}
        if compressor is None and self._has_saved_up(fragment, progress.steps):
            compressor = LAST_COMPRESSOR
        fields |= {"compressor": compressor} if compressor else {}
        statistics = {name: x for name, x in statistics.items() if is_finite([x])}
        values = values if progress.weight or "held_back" in fields else []
        if values and not mailbox.finishing:
            self._pull_back(fragment, values)
        offer = Offer(values, self._errors.get(fragment), statistics, fields)
        with mailbox.changed:
            if fragment not in mailbox.arrivals:  # Else the round has just closed.
                mailbox.offers[self._round] = offer
                mailbox.changed.notify_all()
        self._flights[fragment], self._progress[fragment] = _Flight(step, progress), Progress()
        self._round += 1
        self._due = step + self._gap()

    def _pull_back(self, fragment: int, values: Arrays) -> None:
        """Move part of the progress from the parameters, and from `values`, to the error."""
        share, choices = self._shares.get(fragment, 1.0), self._choices
        if share >= 1 or choices.delay is not None or choices.local_weight is not None:
            return
        outer, error = self._mailbox.replica.parts[fragment].params, self._errors.get(fragment)
        shift, self._errors[fragment] = pulled_back(values, error, outer, share)
        for i, piece in enumerate(shift):
            values[i] = values[i] + piece
        self._orders.append((["merge", fragment, 1.0], shift))

    def _has_saved_up(self, fragment: int, steps: int) -> bool:
        """Whether so many steps without a round, as in an outage, pay for a delta with every entry.

        Sparse deltas would need many rounds for that much progress, and a crash would lose it.
        """
        replica = self._mailbox.replica
        size, planned = replica.fragments[fragment].delta_bytes, replica.position.plan["compressor"]
        if not planned.endswith(BY_ROWS):  # The run was given its compressor.
            return False
        return steps >= self._every * max(size(LAST_COMPRESSOR) / size(planned), _MISSED_PERIODS)

    def _held_back(self, fragment: int) -> dict[str, float]:
        """The error is the part of it that the parameters haven't kept."""
        last, error = self._owed[fragment], self._errors[fragment] or []
        factor, share = (last[name] / last["accepted"] for name in ("factor", "share"))
        norm = math.sqrt(sum(map(squared_norm, error))) / (1 - share) if error else 0.0
        return {"factor": factor, "share": share, "norm": min(norm, 1e300)}

    def catch_up(self) -> None:
        """Wait until the rounds that are closed by now have been applied."""
        mailbox, began = self._mailbox, time.monotonic()
        with mailbox.changed:
            mailbox.stepped = False
            mailbox.changed.notify_all()
            self._wait(lambda: mailbox.current_at > began)

    def _wait(self, ready: Callable[[], bool]) -> None:
        mailbox = self._mailbox
        while mailbox.error is None and not ready():
            outage = mailbox.outage
            if outage is not None and time.monotonic() - outage[0] > _PATIENCE:
                raise TimeoutError(f"Gave up after {_PATIENCE:.0f} s. {outage[1]}")
            mailbox.changed.wait(0.1)
            mailbox.stepped |= mailbox.finishing and bool(self._flights)
        if mailbox.error is not None:
            raise mailbox.error

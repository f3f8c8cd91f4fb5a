"""What the training thread and the thread of the rounds hand to each other."""

import dataclasses
import threading
from typing import Any, NamedTuple

import numpy as np

from decentjax.islands._outer import Arrays
from decentjax.islands._records import Marker
from decentjax.islands._replica import Replica


class Offer(NamedTuple):
    """A fragment's values, for one round."""

    values: Arrays
    #: The part of earlier progress that has been neither sent nor kept in the parameters.
    error: Arrays | None
    statistics: dict[str, np.ndarray]
    #: The fields of the marker that training knows.
    fields: dict[str, Any]


class Pooled(NamedTuple):
    """A round's mean of a vector of statistics, in which this island's own had a share."""

    mean: np.ndarray
    share: float
    own: np.ndarray


class Outcome(NamedTuple):
    """What a round did with this island's offer."""

    #: With its verdict.
    marker: Marker
    values: Arrays
    #: The progress that the round has not used up, if any.
    unsent: Arrays | None
    statistics: dict[str, Pooled]

    @property
    def share(self) -> float:
        """The island's share of the round's tokens, as if its delta hadn't been clipped."""
        return self.marker["share"] / self.marker["accepted"]


class Arrival(NamedTuple):
    """A fragment as training last merged it. The mailbox's replica has moved on since."""

    round: int
    params: Arrays
    step: int
    weight: float
    outcome: Outcome | None


@dataclasses.dataclass
class Mailbox:
    """Change it under `changed`."""

    replica: Replica
    changed: threading.Condition = dataclasses.field(default_factory=threading.Condition)
    #: By round.
    offers: dict[int, Offer] = dataclasses.field(default_factory=dict)
    #: By fragment.
    arrivals: dict[int, Arrival] = dataclasses.field(default_factory=dict)
    #: The last round in which another island was seen waiting.
    called: int = -1
    #: Whether there was a step since the island last asked to be waited for.
    stepped: bool = False
    finishing: bool = False
    #: Whether the rounds have compiled their compressor.
    is_ready: bool = False
    #: The seconds that training may take to answer a call, and between its offers.
    slack: float = 0.0
    interval: float = 0.0
    #: When the last look began that found no round to catch up on.
    current_at: float = 0.0
    #: When and how the store began to fail, and what has ended the rounds for good.
    outage: tuple[float, Exception] | None = None
    error: BaseException | None = None

    def post(self, fragment: int, outcome: Outcome | None = None) -> None:
        """Call it before `advance`. An island makes no offer while an arrival waits."""
        position, params = self.replica.position, self.replica.parts[fragment].params
        step, weight = position.steps[fragment], position.weights[fragment]
        self.arrivals.setdefault(fragment, Arrival(position.round, params, step, weight, outcome))

    def advance(self, replica: Replica) -> None:
        self.replica = replica
        self.offers = {r: offer for r, offer in self.offers.items() if r >= replica.round}
        self.changed.notify_all()

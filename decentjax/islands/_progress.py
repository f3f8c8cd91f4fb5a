"""What an island has trained and the run hasn't counted yet, and how a round changes that."""

import dataclasses
from typing import Any

from decentjax.islands._mailbox import Arrival, Outcome
from decentjax.islands._outer import Arrays
from decentjax.islands._replica import Replica

#: While its delta is under way, an island keeps at least this share of the steps in it.
_LEAST_KEPT = 0.5


@dataclasses.dataclass
class Progress:
    """Of one fragment."""

    steps: int = 0
    weight: float = 0.0
    #: Those of the steps that the run has made too, and the run's steps and weight meanwhile.
    late_steps: int = 0
    run_steps: int = 0
    run_weight: float = 0.0

    def __add__(self, other: "Progress") -> "Progress":
        return Progress(
            *(a + b for a, b in zip(*map(dataclasses.astuple, (self, other)), strict=True))
        )

    def fields(self) -> dict[str, Any]:
        """For a marker. `_fairness` explains them."""
        late = {
            "steps": self.late_steps,
            "run_steps": self.run_steps,
            "run_weight": self.run_weight,
        }
        return {"steps": self.steps, "weight": self.weight} | (
            {"late": late} if self.late_steps else {}
        )

    def overlap(self, arrival: Arrival, replica: Replica, fragment: int, counted: int) -> float:
        """Note the steps that the run has made without this island, which had `counted` in them.

        Returns the share of the run's movement that the island's own steps stand in for. Adding
        both would go the same way twice.
        """
        moved = replica.position.steps[fragment] - arrival.step
        missed, own = moved - counted, self.steps - self.late_steps
        # While its own round is under way, a slow island falls behind and all make a few steps.
        is_last_round = counted and replica.round - arrival.round <= len(replica.parts)
        if missed <= 0 or not own or (is_last_round and own <= 2 * counted + 2):
            return 0.0
        self.late_steps += min(own, missed)
        self.run_steps += missed
        self.run_weight += (replica.position.weights[fragment] - arrival.weight) * missed / moved
        return min(own, missed) / moved


def pulled_back(
    values: Arrays, error: Arrays | None, outer: Arrays, share: float
) -> tuple[Arrays, Arrays]:
    """A shift of the parameters towards the outer ones, and the error, which takes up that shift.

    A merge adds the steps since the offer to the new outer parameters. Made from the island's own
    values, those steps undo its disagreement with the others, which the merge then undoes again.
    So islands would swing against each other. Made from the outer parameters, they would repeat the
    progress that is under way, and all would swing together. Halfway, both kinds of swing fade.

    Only steps are pulled back. The share of the residual that the parameters hold stays there.
    """
    pull = 1 - max(share, _LEAST_KEPT)
    shift = [pull * (z - x) for z, x in zip(outer, values, strict=True)]
    if error is None:
        return shift, [-piece for piece in shift]
    for i, rest in enumerate(error):
        shift[i] += pull * share / (1 - share) * rest
    return shift, [rest - piece for rest, piece in zip(error, shift, strict=True)]


def merged(
    arrival: Arrival, outer: Arrays, overlap: float, local_weight: float | None
) -> tuple[float, Arrays, Arrays | None]:
    """`keep` and `shift` for `x = keep * x + shift`, and the offer's new error."""
    outcome = arrival.outcome
    if outcome is not None and local_weight is not None:
        return local_weight, [(1 - local_weight) * z for z in outer], outcome.unsent
    # The steps since the offer stay in the parameters, to be measured from the new outer ones.
    shift = [
        z - x for z, x in zip(outer, outcome.values if outcome else arrival.params, strict=True)
    ]
    if overlap:
        for i, (new, old) in enumerate(zip(outer, arrival.params, strict=True)):
            shift[i] -= overlap * (new - old)
    return 1.0, shift, None if outcome is None else _keep_own_share(outcome, shift)


def _keep_own_share(outcome: Outcome, shift: Arrays) -> Arrays | None:
    """Unsent progress will reach the model times the island's share, so the parameters keep that.

    A lone island thus trains as it would without a run. The rest is the error that is fed back.
    """
    share, unsent = outcome.share, outcome.unsent or []
    for i in range(len(unsent)):
        shift[i] += share * unsent[i]
        unsent[i] *= 1 - share
    return unsent if unsent and share < 1 else None

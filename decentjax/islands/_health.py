"""An island's own record: its pace and loss, and what the rounds have said of its deltas."""

import math
import time
from typing import Any

import jax
import numpy as np

from decentjax.islands._ballot import logger
from decentjax.islands._meter import Median
from decentjax.islands._records import Marker

#: It stops at so many refusals, unless so many rounds in a row took its delta whole in between.
_MOST_REFUSALS, _FORGIVEN = 3, 16
#: The loss is a mean over about so many steps.
_LOSS_STEPS = 8


class Health:
    def __init__(self) -> None:
        self._untallied: list[tuple[int, Any, Any]] = []
        self._loss: float | None = None
        self._healthy_loss: float | None = None
        #: The time, steps and weight since the last offer.
        self._since, self._steps, self._weight = time.monotonic(), 0, 0.0
        self.step_seconds, self._speed = Median(), Median()
        self._refusals = self._whole = self._dropped = 0
        self._last_trouble = ""

    def trained(self, steps: int, weight: Any, loss: Any) -> int:
        """Numbers on a device are read only by `tally`, since that waits for their step.

        Returns how many calls haven't been tallied.
        """
        self._untallied.append((steps, weight, loss))
        return len(self._untallied)

    def tally(self) -> tuple[int, float]:
        """The steps and the weight since the last tally."""
        calls, self._untallied = self._untallied, []
        steps, weights = sum(call[0] for call in calls), [float(call[1]) for call in calls]
        if not all(0 <= weight < math.inf for weight in weights):
            raise ValueError(f"weight must be finite and at least 0, got one of {set(weights)}.")
        for count, _, loss in calls:
            if loss is not None and count and not math.isnan(value := _number(loss)):
                value, new = float(np.clip(value, -1e300, 1e300)), min(count / _LOSS_STEPS, 1)
                self._loss = value if self._loss is None else (1 - new) * self._loss + new * value
                self._healthy_loss = value if self._healthy_loss is None else self._healthy_loss
        self._steps, self._weight = self._steps + steps, self._weight + sum(weights)
        return steps, sum(weights)

    @property
    def seconds_a_step(self) -> float:
        steps = self._steps + sum(call[0] for call in self._untallied)
        return self.step_seconds.value or (time.monotonic() - self._since) / max(steps, 1)

    def figures(self) -> dict[str, Any]:
        """For an offer that is made now."""
        if self._steps:
            seconds = max(time.monotonic() - self._since, 1e-9)
            self.step_seconds.add(seconds / self._steps)
            self._speed.add(self._weight / seconds)
            self._since, self._steps, self._weight = time.monotonic(), 0, 0.0
        figures = {"loss": self._loss, "healthy_loss": self._healthy_loss}
        figures |= {"weight_a_second": self._speed.value, "dropped_steps": self._dropped}
        return figures | {"step_seconds": self.step_seconds.is_settled and self.step_seconds.value}

    def dropped(self, steps: int, why: str) -> None:
        self._dropped += steps
        logger.warning("%s So it drops %d steps, and goes on from the run's model.", why, steps)

    def heard(self, marker: Marker) -> None:
        """Tell the user of the verdict on a delta. Raises if the island keeps diverging."""
        trouble = ""
        if not marker["accepted"]:
            self._refusals, self._loss = self._refusals + 1, self._healthy_loss
            if self._refusals >= _MOST_REFUSALS:
                raise FloatingPointError(
                    f"This island diverges: after step {marker['step']} its progress was refused "
                    f"for the {_MOST_REFUSALS}rd time, as far larger than the run's usual. The run "
                    "is unharmed. Check this island's learning rate and data, and join again."
                )
        elif marker["accepted"] < 1:
            trouble = "progress is larger than the run's usual, so only a part counts in each round"
        elif "claimed" in marker:
            trouble = "weight is hundreds of times the run's usual, so it counts as the usual. All "
            trouble += "islands must give it in one unit"
        if trouble and trouble != self._last_trouble:
            logger.warning("After step %d, this island's %s.", marker["step"], trouble)
        self._whole = self._whole + 1 if marker["accepted"] == 1 else 0
        if self._whole:
            self._healthy_loss = marker["figures"]["loss"]
        if self._whole >= _FORGIVEN:
            self._refusals, self._last_trouble = 0, ""
        self._last_trouble = trouble or self._last_trouble


def _number(loss: Any) -> float:
    """The mean, over the workers of this process."""
    if isinstance(loss, jax.Array):
        return float(np.mean([np.mean(np.asarray(x.data, float)) for x in loss.addressable_shards]))
    return float(loss)

"""The history of a run, and the counts that go into its next entry."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from decentjax._checks import warn
from decentjax.collectives import count_value
from decentjax.training._stretch import NEVER, Counts

Record = dict[str, float]


@dataclasses.dataclass
class History:
    records: list[Record] = dataclasses.field(default_factory=list)
    #: Finished passes over the data.
    epochs: int = 0
    #: Since the last entry, over all workers.
    examples: int = 0
    dropped: int = 0
    sent: int = 0
    #: What was counted since the last entry, but before the run was resized.
    carried: Record = dataclasses.field(default_factory=dict)
    #: At the last entry: the names of a `Loss`'s metrics, and the consensus distance relative to
    #: the parameters' norm.
    metrics: Sequence[str] = ()
    spread: float = 0.0

    def counts(self) -> dict[str, Any]:
        """What a checkpoint holds beside the records."""
        return {
            name: vars(self)[name] for name in ("epochs", "examples", "dropped", "sent", "carried")
        }

    def count(self, examples: int, counts: Counts) -> None:
        """Add a stretch of steps to the open entry."""
        self.examples += examples
        self.dropped += int(counts.dropped.sum())
        self.sent += count_value((counts.sent_high[0], counts.sent_low[0]))

    def carry(self, workers: int, tokens: float) -> None:
        """Keep the open entry's counts, though its losses are lost."""
        counts = self._open(workers) | {"tokens": tokens}
        self.carried = {name: self.carried.get(name, 0) + n for name, n in counts.items()}
        self.examples = self.dropped = self.sent = 0

    def add(self, figures: Any, step: int, workers: int, speed: Any = None) -> Record:
        """Close the open entry, with `Stretch.take_sums`'s figures and the examples a second."""
        loss_sum, sums, norm = (figures.pop(name) for name in ("loss_sum", "sums", "norm"))
        outline, self.sent = figures.pop("outline"), self.sent + count_value(figures.pop("sent"))
        metrics = outline.metrics
        counts, means = self._open(workers), {"loss": loss_sum}
        weight: float = self.examples - self.dropped
        if metrics is not None:
            weight = counts["tokens"] = float(sums[0])
            means |= dict(zip(metrics, sums[1:], strict=False))
        record = {
            name: float(x / x.dtype.type(weight)) if weight else np.nan for name, x in means.items()
        }
        record |= {name: value.item() for name, value in figures.items()}
        last = self.records[-1] if self.records else {}
        for name, count in counts.items():
            record[name] = last.get(name, 0) + self.carried.get(name, 0) + count
        if trouble := self._trouble(record["loss"], weight):
            warn(f"Up to step {step}, {trouble}")
        record["steps"] = step
        if speed is not None:
            record["examples_per_second"] = float(speed)
            if metrics is not None:
                record["tokens_per_second"] = float(speed) * weight / self.examples
        if not outline.counts_bytes:
            record["bytes_sent"] = np.nan
            warn(
                "bytes_sent is NaN: the transformation communicates inside a jit, cond or loop of "
                "its own, where the bytes can't be counted."
            )
        self.records.append(record)
        self.metrics = metrics or ()
        self.spread = record["consensus_distance"] / norm if norm else 0
        self.examples, self.dropped, self.sent, self.carried = 0, 0, 0, {}
        return record

    def require_finite(self, counts: Counts) -> None:
        """By now a NaN has reached other workers, so the error names those that had it first."""
        if counts.finite.all():
            return
        step = int(counts.bad_step.min())
        ranks = np.flatnonzero(counts.finite == 0 if step == NEVER else counts.bad_step == step)
        if step == NEVER:
            what = f"the parameters after step {counts.step[0]} are"
            cure = "Lower the learning rate."
        elif step == 0:
            what, cure = "the parameters after step 0 are", "Check the initial parameters."
        else:
            what = f"the gradient of step {step} is"
            cure = (
                "Check the data and the learning rate, or put dj.drop_nonfinite() first in the "
                "chain to survive bad batches."
            )
        names = ", ".join(map(str, ranks[:8])) + ", ..." * (len(ranks) > 8)
        error = FloatingPointError(
            f"The parameters turned non-finite in epoch {self.epochs + 1}: {what} NaN or "
            f"infinite on worker{'s' * (len(ranks) > 1)} {names}. {cure}"
        )
        error.history = self.arrays()  # type: ignore[attr-defined]
        raise error

    def arrays(self) -> dict[str, np.ndarray]:
        names = dict.fromkeys(name for record in self.records for name in record)
        return {name: np.array([r.get(name, np.nan) for r in self.records]) for name in names}

    def _open(self, workers: int) -> Record:
        return {
            "examples": self.examples,
            "dropped": self.dropped,
            "bytes_sent": self.sent / workers,
        }

    def _trouble(self, loss: float, weight: float) -> str | None:
        if self.dropped == self.examples:
            return (
                f"drop_nonfinite dropped all of the last {self.examples} examples, so they trained "
                "nothing. Look for NaN in the data, or lower the learning rate."
            )
        if not weight:
            return "all weights of the loss were zero, so it trained nothing."
        if not np.isfinite(loss):
            return (
                f"the loss is {loss}, though the parameters are finite. Look for labels outside "
                "the model's classes, or for NaN in the data."
            )
        return None

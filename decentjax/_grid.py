"""A grid of settings and seeds, and the table of histories that `sweep` gives for it."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from decentjax._checks import choice, integer

_MOST_RUNS = 100_000
#: `to_frame` and the history have these columns of their own.
_RESERVED = ("seed", "diverged", "steps", "examples", "loss", "batch_size", "metric", "maximize")


@dataclasses.dataclass(frozen=True, eq=False)
class SweepResult:
    """The histories of all runs of a `sweep`. `decentjax.plot.sweep` draws them.

    Attributes:
      grid: for each setting its values, or their labels.
      seeds: the seeds.
      history: the keys of `fit`'s history, without the speeds. Each is an array of shape
        `(*grid, seeds, entries)`, and NaN from where a run diverged.
      diverged: of shape `(*grid, seeds)`: whether the loss or the parameters turned non-finite.
    """

    grid: dict[str, list[Any]]
    seeds: list[int]
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    diverged: np.ndarray = dataclasses.field(repr=False)

    def best(self, metric: str = "loss", *, maximize: bool = False, **fixed: Any) -> dict[str, Any]:
        """The point with the best last entry, in the mean over seeds, none of which diverged.

        Args:
          metric: a key of the history.
          maximize: whether more is better.
          **fixed: look only at the points with these settings, such as `algorithm="gossip"`.

        Returns:
          A value, or its label, for each setting.
        """
        indices = {}
        for name, label in fixed.items():
            if label not in self.grid[choice("A setting", name, self.grid)]:
                raise ValueError(f"{name} has no value {label!r}, only {self.grid[name]}.")
            indices[name] = self.grid[name].index(label)
        index = self.best_index(metric, maximize, indices)
        if index is None:
            raise ValueError(f"At each of these points a run diverged, or its {metric} is NaN.")
        return self.point(index)

    # `decentjax.plot` uses these three. They are not public.

    def best_index(
        self, metric: str, maximize: bool, fixed: dict[str, int]
    ) -> tuple[int, ...] | None:
        scores = self.history[choice("metric", metric, self.history)][..., -1].mean(-1)
        indices = [index for index in self.indices(fixed) if not np.isnan(scores[index])]
        return (max if maximize else min)(indices, key=lambda index: scores[index], default=None)

    def indices(self, fixed: dict[str, int]) -> Iterator[tuple[int, ...]]:
        for index in np.ndindex(self.diverged.shape[:-1]):
            if all(fixed.get(name, i) == i for name, i in zip(self.grid, index, strict=True)):
                yield index

    def point(self, index: tuple[int, ...]) -> dict[str, Any]:
        return {name: self.grid[name][i] for name, i in zip(self.grid, index, strict=True)}

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each entry of each run.

        Returns:
          Its columns are the settings, `seed`, `diverged`, and the keys of the history.
        """
        import pandas

        *points, seeds, _ = np.indices(self.history["loss"].shape).reshape(len(self.grid) + 2, -1)
        columns = zip(self.grid.items(), points, strict=True)
        settings = {name: [labels[i] for i in indices] for (name, labels), indices in columns}
        marks = {"seed": np.take(self.seeds, seeds), "diverged": self.diverged[*points, seeds]}
        history = {name: values.ravel() for name, values in self.history.items()}
        return pandas.DataFrame(settings | marks | history)


def result_of(grid: Any, seeds: list[int], points: list[list[Any]], entries: int) -> SweepResult:
    """`points` has, for each point and seed, the records of a history."""
    runs, shape = [run for point in points for run in point], (*map(len, grid.values()), -1)
    names = dict.fromkeys(name for run in runs for record in run[:1] for name in record)
    history = {name: np.full((len(runs), entries), np.nan) for name in names or ["loss"]}
    for i, run in enumerate(runs):
        for name, values in history.items():
            values[i, : len(run)] = [record[name] for record in run]
    history = {name: values.reshape(*shape, entries) for name, values in history.items()}
    return SweepResult(
        grid, seeds, history, np.reshape([len(run) < entries for run in runs], shape)
    )


def checked_seeds(seeds: Any) -> list[int]:
    if not np.ndim(seeds):
        return list(range(integer("seeds", seeds, 1, _MOST_RUNS)))
    seeds = [integer("a seed", seed, 0) for seed in seeds]
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds must be a number, or a list of different ones; got {seeds}.")
    return seeds


def checked_grid(grid: Any, seeds: int) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
    if not isinstance(grid, Mapping):
        raise TypeError("grid must be a dict of lists, such as {'rate': [0.1, 0.3]}.")
    labels, values = {}, {}
    for name, given in grid.items():
        if isinstance(given, str) or not isinstance(given, Iterable) or name in _RESERVED:
            raise ValueError(
                f"grid needs a list or a dict of values for each setting, and no setting named "
                f"{', '.join(_RESERVED)}; got {name!r}: {given!r}."
            )
        labels[name] = [x.item() if getattr(x, "shape", None) == () else x for x in given]
        values[name] = list(given.values()) if isinstance(given, Mapping) else labels[name]
    runs = seeds * np.prod([len(x) for x in values.values()], dtype=float)
    if not 0 < runs <= _MOST_RUNS:
        raise ValueError(f"A sweep has 1 to {_MOST_RUNS:,} runs; this one has {runs:,.0f}.")
    return labels, values

"""Pictures of topologies and of training histories. Needs the `plot` extra."""

import math
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from decentjax._checks import choice, integer
from decentjax._grid import SweepResult
from decentjax.topology import Topology

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["histories", "sweep", "topology"]

_MAX_PANELS = 64
_MAX_LINKS = 100_000
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_AXIS_LABELS = {
    "bytes_sent": "bytes sent per worker",
    "consensus_distance": "consensus distance",
    "batch_size": "batch size",
}
# Our curves, so that a later call on the same axes also keeps their labels as plain text.
_curves: weakref.WeakSet = weakref.WeakSet()


def topology(
    topology: Topology,
    *,
    steps: int | Iterable[int] | None = None,
    positions: Any = None,
    ax: Any = None,
) -> "Figure":
    """Draw a topology, one panel a round.

    A line is a two-way link and an arrow points from sender to receiver; heavier weights are
    thicker. The workers of one machine share a colour.

    Args:
        topology: What to draw.
        steps: The step or steps to draw. By default, one whole period.
        positions: An (x, y) for each rank, as an array or a dict. By default, a circle.
        ax: Axes to draw on, one for each step. By default, those of a new figure.

    Returns:
        The figure.

    >>> from decentjax.topology import base_graph
    >>> len(topology(base_graph(6)).axes)
    4
    """
    pyplot = _pyplot()
    if not isinstance(topology, Topology):
        raise TypeError(
            f"Expected a Topology, got {type(topology).__name__}. Build one with "
            "decentjax.topology.ring, from_matrix or from_networkx."
        )
    if steps is None:
        if topology.period > _MAX_PANELS:
            raise ValueError(
                f"{topology.period} rounds are too many to draw. Choose some: steps=range(8)."
            )
        steps = range(topology.period)
    chosen: Any = steps if np.iterable(steps) else [steps]
    shown = [integer("steps", step, 0) for step in chosen]
    if not shown:
        raise ValueError("steps is empty. Give at least one step, or leave it out.")
    machines, local_size = topology.machine_topology, topology.local_size
    if max(machines.sparse(step).nnz for step in shown) * local_size**2 > _MAX_LINKS:
        raise ValueError(
            f"A round has over {_MAX_LINKS:,} weights, too many to draw. Draw a smaller graph of "
            "the same kind, or a hierarchical one's machine_topology."
        )
    points, radius = _layout(topology.size, positions)

    if ax is None:
        rows = math.ceil(len(shown) / (4 if len(shown) <= 16 else 8))
        cols = math.ceil(len(shown) / rows)
        figure = pyplot.figure(figsize=(2.8 * cols, 2.8 * rows + 0.4), layout="constrained")
        panels = [figure.add_subplot(rows, cols, index + 1) for index in range(len(shown))]
    else:
        panels = list(np.ravel(ax))
        if len(panels) != len(shown):
            raise ValueError(
                f"Got {len(panels)} axes for {len(shown)} rounds. Pass one for each, or choose "
                "the rounds with steps=."
            )
    titled = ax is None and len(shown) > 1
    if titled:
        figure.suptitle(topology.name, **_PLAIN_TEXT)
    for panel, step in zip(panels, shown, strict=True):
        _draw_links(panel, topology.sparse(step), points, radius)
        _draw_workers(panel, points, radius, local_size)
        title = [] if titled else [topology.name]
        if titled or topology.period > 1:
            title.append(f"step {step}")
        panel.set_title(", ".join(title), fontsize="medium", **_PLAIN_TEXT)
    return panels[0].figure.figure  # A subfigure's own `figure` is the whole one.


def histories(
    histories: Mapping[Any, Any], x: str = "steps", y: str = "loss", ax: "Axes | None" = None
) -> "Axes":
    """Draw one curve a run, with a point for each entry of its history.

    On new axes, positive values that span more than a factor of 50 get a logarithmic scale.

    Args:
        histories: For each name, a result of `fit` or its `history`.
        x: `"steps"`, `"examples"`, `"bytes_sent"`, `"epochs"` or any other key of the histories.
        y: A key of the histories: `"loss"`, `"consensus_distance"`, an evaluation metric...
        ax: Axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> run = {"steps": [10, 20, 30], "loss": [0.9, 0.5, 0.4]}
    >>> histories({"ring": run}).get_xlabel()
    'steps'
    """
    usage = 'Pass a dict of named runs: histories({"ring": result, "allreduce": other.history}).'
    if not isinstance(histories, Mapping):
        raise TypeError(f"Expected a dict, got {type(histories).__name__}. {usage}")
    if not histories:
        raise ValueError(f"There is nothing to draw. {usage}")
    curves = []
    for name, run in histories.items():
        history = getattr(run, "history", run)
        if not isinstance(history, Mapping):
            raise TypeError(f"{name!r} is no history: its type is {type(run).__name__}. {usage}")
        ys = _series(name, history, y)
        counted = x == "epochs" and x not in history
        xs = np.arange(1, len(ys) + 1) if counted else _series(name, history, x)
        if len(xs) != len(ys):
            raise ValueError(
                f"The history of {name!r} has {len(xs)} values of {x!r} but {len(ys)} of {y!r}. "
                "Give one of each an epoch, with NaN for those that were not measured."
            )
        curves.append((str(name), xs, ys))
    return _draw_curves(curves, x, y, ax)


def sweep(
    result: SweepResult,
    x: str = "steps",
    y: str = "loss",
    *,
    tune: str | Iterable[str] = (),
    maximize: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a curve for each point of a sweep: the mean over seeds, in a band from least to most.

    A curve ends where one of its runs diverged, and its label says so.

    Args:
        result: What `dj.sweep` returned.
        x: `"steps"`, `"examples"`, `"bytes_sent"` or any other key of its history.
        y: A key of its history.
        tune: Settings of which only the values with the best last `y` are drawn, such as `"rate"`.
        maximize: Whether more `y` is better.
        ax: Axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> losses, make_tx = lambda w, x: (w - x) ** 2, lambda rate: dj.allreduce(optax.sgd(rate))
    >>> options = {"grid": {"rate": [0.01, 0.1]}, "seeds": 2, "steps": 9, "batch_size": 2}
    >>> result = dj.sweep(losses, 0.0, make_tx, np.ones(8), **options)
    >>> sweep(result, tune="rate").lines[0].get_label()
    'rate=0.1'
    """
    if not isinstance(result, SweepResult):
        raise TypeError(f"Expected a result of dj.sweep, got {type(result).__name__}.")
    tune = [
        choice("tune", name, result.grid) for name in ([tune] if isinstance(tune, str) else tune)
    ]
    xs, ys = (result.history[choice(*pair, result.history)] for pair in (("x", x), ("y", y)))
    curves, bands = [], []
    for first in result.indices(dict.fromkeys(tune, 0)):
        kept = {name: i for name, i in zip(result.grid, first, strict=True) if name not in tune}
        index = result.best_index(y, maximize, kept) or first
        words = [_label(*setting) for setting in result.point(index).items()]
        words += ["diverged"] * bool(result.diverged[index].any())
        curves.append((", ".join(words) or y, xs[index].mean(0), ys[index].mean(0)))
        bands.append((ys[index].min(0), ys[index].max(0)))
    ax = _draw_curves(curves, x, y, ax)
    for line, band in zip(ax.lines[-len(bands) :], bands, strict=True):
        ax.fill_between(line.get_xdata(), *band, color=line.get_color(), alpha=0.2, linewidth=0)
    return ax


def _label(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{name}={value:.3g}"
    text = value if isinstance(value, str) else getattr(value, "__name__", None)
    return text or f"{name}={getattr(value, 'name', value)}"


def _draw_curves(curves: list[tuple[str, Any, Any]], x: str, y: str, ax: "Axes | None") -> "Axes":
    if ax is None:
        ax = _pyplot().subplots(figsize=(6.4, 4.0), layout="constrained")[1]
        values = np.concatenate([ys[np.isfinite(ys)] for _, _, ys in curves])
        if values.size and 0 < 50 * values.min() < values.max():
            ax.set_yscale("log")
        ax.grid(alpha=0.3)
    for name, xs, ys in curves:
        # A line needs two finite points in a row; without a marker the others would not show.
        marker = "." if len(xs) <= 30 or not np.isfinite(ys).all() else None
        _curves.update(ax.plot(xs, ys, label=name, marker=marker))
    ax.set_xlabel(_AXIS_LABELS.get(x, x), **_PLAIN_TEXT)
    ax.set_ylabel(_AXIS_LABELS.get(y, y), **_PLAIN_TEXT)
    if x in ("steps", "epochs") and ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True)
    elif x in ("bytes_sent", "examples"):
        from matplotlib.ticker import EngFormatter

        ax.xaxis.set_major_formatter(EngFormatter(unit="B" if x == "bytes_sent" else ""))
        if ax.get_xscale() == "linear":
            ax.locator_params(axis="x", nbins=5)  # The units make the labels wide.
    _legend(ax)
    return ax


def _pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "decentjax.plot needs matplotlib. Install decentjax with its `plot` extra, "
            "decentjax[plot], or run: pip install matplotlib"
        ) from error
    return pyplot


def _series(name: Any, history: Mapping[str, Any], key: str) -> np.ndarray:
    if key not in history:
        raise ValueError(
            f"The history of {name!r} has no {key!r}. Choose from {', '.join(map(repr, history))}."
        )
    values = np.asarray(history[key], dtype=np.float64)
    if values.ndim != 1:
        raise ValueError(
            f"{key!r} in the history of {name!r} has shape {values.shape}. Reduce it to one "
            "number an epoch."
        )
    return values


def _legend(ax: "Axes") -> None:
    """Label the curves after the legend is made, since it would drop names such as "_a"."""
    theirs = [handle for handle in ax.get_legend_handles_labels()[0] if handle not in _curves]
    ours = [line for line in ax.lines if line in _curves]
    labels = [str(handle.get_label()) for handle in theirs] + [" "] * len(ours)
    legend = ax.legend(theirs + ours, labels)
    for text, line in zip(legend.get_texts()[-len(ours) :], ours, strict=True):
        text.set(text=line.get_label(), **_PLAIN_TEXT)


def _layout(n: int, positions: Any) -> tuple[np.ndarray, float]:
    """Points scaled into [-1, 1], and a radius at which the workers do not overlap."""
    from scipy.spatial import KDTree

    if positions is None:
        angles = 2 * np.pi * np.arange(n) / n
        positions = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    elif isinstance(positions, Mapping):
        if missing := [rank for rank in range(n) if rank not in positions]:
            raise ValueError(f"positions has no rank {missing[0]}. Its keys must be 0 to {n - 1}.")
        positions = [positions[rank] for rank in range(n)]
    points = np.array(positions, dtype=np.float64)
    if points.shape != (n, 2) or not np.isfinite(points).all():
        raise ValueError(
            f"positions must be a finite (x, y) for each of {n} workers; got shape {points.shape}."
        )
    points -= (points.max(axis=0) + points.min(axis=0)) / 2
    points /= np.abs(points).max() or 1.0
    nearest = KDTree(points).query(points, k=2)[0][:, 1].min()
    if nearest == 0:
        raise ValueError("positions puts two workers at one point. Give each its own.")
    return points, min(0.13, 0.32 * nearest)


def _draw_links(ax: "Axes", matrix: Any, points: np.ndarray, radius: float) -> None:
    from matplotlib.collections import LineCollection, PolyCollection

    entries = matrix.tocoo()
    receivers, senders = entries.row, entries.col
    back = matrix[senders, receivers]
    keep = (senders < receivers) | (back == 0)
    weights, one_way = np.maximum(entries.data, back)[keep], (back == 0)[keep]
    start, end = points[senders[keep]], points[receivers[keep]]
    along = (end - start) / np.linalg.norm(end - start, axis=1, keepdims=True)
    tip, head = end - radius * along, 0.8 * radius * along
    wing = 0.4 * head[:, ::-1] * [1, -1]
    lines = np.stack([start + radius * along, tip - head * one_way[:, None]], axis=1)
    heads = np.stack([tip, tip - head + wing, tip - head - wing], axis=1)[one_way]
    ax.add_collection(LineCollection(list(lines), linewidths=0.3 + 3 * weights, colors="0.35"))
    ax.add_collection(PolyCollection(list(heads), facecolors="0.35", linewidths=0))


def _draw_workers(ax: "Axes", points: np.ndarray, radius: float, local_size: int) -> None:
    from matplotlib import colormaps
    from matplotlib.collections import PatchCollection
    from matplotlib.patches import Circle

    machines = np.arange(len(points)) // local_size if local_size > 1 else 0
    colors = colormaps["tab20"](2 * (machines % 10) + 1)
    circles = [Circle(point, radius) for point in points]
    ax.add_collection(
        PatchCollection(circles, facecolors=colors, edgecolors="0.35", linewidths=0.6, zorder=3)
    )
    if radius > 0.06:
        for rank, (x, y) in enumerate(points):
            size = min(9, 95 * radius)
            ax.text(x, y, str(rank), ha="center", va="center_baseline", size=size, color="black")
    ax.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), aspect="equal")
    ax.set_axis_off()

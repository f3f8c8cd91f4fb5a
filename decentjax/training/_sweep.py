"""`sweep`: many small runs as a few compiled programs."""

import collections
import dataclasses
import functools
import inspect
import itertools
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from decentjax._checks import integer
from decentjax._grid import SweepResult, checked_grid, checked_seeds, result_of
from decentjax._progress import progress_bar
from decentjax._trees import PyTree, declared, nbytes, select
from decentjax.collectives import largest_under_vmap
from decentjax.damping import Damper, require_damper_scaling
from decentjax.data import ArrayFeed, Shard, is_stream
from decentjax.ordering import Sorter
from decentjax.training._batches import Batches
from decentjax.training._history import History, Record
from decentjax.training._hooks import checked_metrics
from decentjax.training._model import State, Structure, placed, split
from decentjax.training._step import Step, averaged, check_arguments, per_worker
from decentjax.training._stretch import Counts, Run, Stretch
from decentjax.workers import Workers, compiled_for_each, keys_for, memory_of

_ENTRIES = 50
_RUNS_ONCE = {"xla_backend_optimization_level": 0}


def sweep(
    loss_fn: Callable[..., Any],
    params: Any,
    make_tx: Callable[..., optax.GradientTransformation],
    data: PyTree,
    *,
    grid: Mapping[str, Any],
    seeds: int | Sequence[int],
    steps: int,
    batch_size: int | Damper,
    workers: int | None = None,
    log_every: int | None = None,
    order: str | Sorter | None = "random_reshuffle",
    shards: Sequence[Any] | None = None,
    model_state: PyTree = None,
    trainable: Any = None,
    microbatch_size: int | Sequence[int] | None = None,
    evaluate: Callable[..., Any] | None = None,
    progress: bool | None = None,
    max_bytes: int | None = None,
) -> SweepResult:
    """Run `fit(loss_fn, params, make_tx(**point), data, seed=seed, ...)` for each point and seed.

    Seeds, and settings that are floats, run side by side in one compiled program on one device.
    Other settings, and floats that `make_tx` can't take traced, have a program each. So do
    seeds whose models differ in more than their arrays.

    Args:
      loss_fn: as for `fit`.
      params: as for `fit`, or a function of the seed that gives them.
      make_tx: gets a value of each setting, by name, and returns a transformation.
      data: a pytree of arrays with a leading example axis.
      grid: for each setting its values: a list, or a dict that gives each a label.
      seeds: how many, from 0, or which.
      steps: the length of each run.
      batch_size: as for `fit`.
      workers: their number. By default one a shard, or else 1.
      log_every: the steps of an entry of the history. By default a fiftieth of the run.
      order: as for `fit`.
      shards: as for `fit`. By default each seed has its own split.
      model_state: as for `fit`.
      trainable: as for `fit`.
      microbatch_size: as for `fit`.
      evaluate: as for `fit`, but it is traced: write it with `jax.numpy`.
      progress: whether to show a progress bar. By default, on a terminal.
      max_bytes: the memory that runs side by side may take. By default, half the device's.

    Returns:
      A `SweepResult`.

    >>> x = jnp.arange(64.0) / 64
    >>> losses = lambda w, batch: (w * batch[0] - batch[1]) ** 2
    >>> make_tx = lambda rate: dj.neighbor_average(dj.topology.ring(4), optax.sgd(rate))
    >>> options = {"seeds": 2, "steps": 50, "batch_size": 16, "workers": 4}
    >>> grid = {"rate": [0.01, 0.5, 99]}
    >>> result = dj.sweep(losses, 0.0, make_tx, (x, 3 * x), grid=grid, **options)
    >>> result.best(), result.diverged.any(-1).tolist()
    ({'rate': 0.5}, [False, False, True])
    """
    steps, seeds = integer("steps", steps, 1, 2**31 - 2), checked_seeds(seeds)
    log_every = -(-steps // _ENTRIES) if log_every is None else integer("log_every", log_every)
    labels, values = checked_grid(grid, len(seeds))
    if is_stream(data):
        raise TypeError("sweep needs the data as arrays. For a loader, call fit in a loop.")
    if isinstance(make_tx, optax.GradientTransformation) or not callable(make_tx):
        raise TypeError("make_tx must be a function of the grid's settings that returns a tx.")
    fixed = None if isinstance(batch_size, Damper) else integer("batch_size", batch_size)
    n = (1 if shards is None else len(shards)) if workers is None else integer("workers", workers)
    device = jax.local_devices()[0]
    budget = memory_of(device) // 2 if max_bytes is None else integer("max_bytes", max_bytes)
    shape, team = tuple(map(len, values.values())), Workers(n, [device])
    points = {
        index: {name: values[name][i] for name, i in zip(values, index, strict=True)}
        for index in np.ndindex(shape)
    }
    # With plain values, each point's settings are checked before anything runs.
    txs = [make_tx(**point) for point in points.values()]
    check_arguments(loss_fn, *txs)

    starts, structures, feed = [], [], None
    for seed in seeds:
        is_function = inspect.isroutine(params) or isinstance(params, functools.partial)
        own = params(seed) if is_function else params
        model = placed(split(own, model_state, loss_fn, trainable), team)
        if feed is None or shards is None:
            feed = ArrayFeed(data, team, shards, fixed, False, seed)
        starts.append(_Start({**model, "structure": None}, keys_for(team, seed), feed.shard))
        structures.append(model["structure"])
    assert feed is not None
    for tx in txs if fixed is None else ():
        require_damper_scaling(tx, model["params"])
    has_state = model["model_state"] is not None
    batches = Batches.of(fixed or batch_size, order, microbatch_size, feed.layout, n, has_state)
    lengths = [min(log_every, steps - done) for done in range(0, steps, log_every)]
    first = next(iter(points.values()))
    traced = [name for name in values if _are_floats(values[name]) and _takes(make_tx, first, name)]

    def stretch_for(structure: Structure, point: dict[str, Any]) -> Stretch:
        return Stretch(Step(loss_fn, make_tx(**point), structure, team.placement), batches)

    def untraced(index: tuple[int, ...]) -> list[int]:
        return [i for name, i in zip(values, index, strict=True) if name not in traced]

    groups = _grouped(list(points), untraced), _grouped(range(len(seeds)), structures.__getitem__)
    histories: dict[Any, dict[int, list[Record]]] = collections.defaultdict(dict)
    with progress_bar(progress, "run", len(points) * len(seeds)) as show:
        done = 0
        for indices, columns in itertools.product(*groups):
            stretch = functools.partial(stretch_for, structures[columns[0]])
            side_by_side = _SideBySide(stretch, team, evaluate, lengths, budget, show, done)
            own = [points[i] for i in indices], traced, [starts[i] for i in columns]
            for index, runs in zip(indices, side_by_side.run(*own), strict=True):
                histories[index] |= dict(zip(columns, runs, strict=True))
            done += len(indices) * len(columns)
    rows = [[histories[index][i] for i in range(len(seeds))] for index in points]
    return result_of(labels, seeds, rows, len(lengths))


def _grouped(items: Sequence[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    """The items whose keys are equal. Keys needn't be hashable."""
    groups, keys = collections.defaultdict(list), list(map(key, items))
    for item, own in zip(items, keys, strict=True):
        groups[keys.index(own)].append(item)
    return list(groups.values())


class _Start(NamedTuple):
    """What differs by seed."""

    model: Any
    keys: jax.Array
    shard: Shard


@dataclasses.dataclass
class _SideBySide:
    """Runs the stretches of `fit` under `vmap`, over points and over seeds."""

    stretch_for: Callable[[dict[str, Any]], Stretch]
    workers: Workers
    evaluate: Callable[..., Any] | None
    #: The steps of each entry of the history.
    lengths: list[int]
    max_bytes: int
    #: The progress bar, and the number of runs that the steps so far amount to.
    show: Callable[[float, str], None]
    done: float

    def run(self, points: list[Any], traced: list[str], starts: list[_Start]) -> list[list[Any]]:
        """The records of each point and seed. The points differ only in the `traced` settings."""
        settings = [{name: np.asarray(point[name], float) for name in traced} for point in points]
        try:
            (rows, columns), start, entry = self._compile(points[0], settings, starts)
        except (TypeError, ValueError):
            if not traced:
                raise
            return [self.run([point], [], starts)[0] for point in points]
        records: list[list[Any]] = [[] for _ in points]
        for s, p in itertools.product(range(0, len(starts), columns), range(0, len(points), rows)):
            some_starts = _stacked(starts[s : s + columns], columns)
            some = _stacked(settings[p : p + rows], rows), some_starts
            shape = min(rows, len(points) - p), min(columns, len(starts) - s)
            run, entries = start(*some), []
            for length in self.lengths:
                run, figures = entry(*some, run, np.int32(length))
                entries.append(jax.device_get(figures))
                self.done += np.prod(shape) * length / sum(self.lengths)
                self.show(round(self.done, 6), "")
            for i, j in np.ndindex(shape):
                records[p + i].append(_records(entries, (i, j)))
        return records

    def _compile(self, point: Any, settings: list[Any], starts: list[_Start]) -> tuple[Any, ...]:
        """How many points and seeds fit side by side, and the programs that start and step them."""
        points, seeds = len(settings), len(starts)
        while True:
            some_starts = _stacked.eval_shape(starts[:1], seeds)
            likes = _stacked.eval_shape(settings[:1], points), some_starts
            start = jax.jit(_over_runs(self._start, point, points, 0)).trace(*likes)
            needed, is_one = nbytes(start.out_info), points * seeds == 1
            if needed <= self.max_bytes or is_one:
                stepper = jax.jit(_over_runs(self._entry, point, points, 1), donate_argnums=2)
                entry = stepper.lower(*likes, start.out_info, np.int32(1)).compile()
                if (memory := entry.memory_analysis()) is not None:
                    needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
                if needed <= self.max_bytes or is_one:
                    return (points, seeds), start.lower().compile(_RUNS_ONCE), entry
            runs = max(min(points * seeds * self.max_bytes // needed, points * seeds - 1), 1)
            points, seeds = max(runs // seeds, 1), min(seeds, runs)

    def _start(self, point: dict[str, Any], start: _Start) -> Run:
        first = self._each(self.stretch_for(point).start)
        run = first(start.model["params"], start.keys, start.shard.share)
        return run._replace(state=per_worker(start.model | run.state))

    def _entry(self, point: dict[str, Any], start: _Start, first: Run, length: Any) -> Any:
        """The run after `length` steps, and what the history needs of them."""
        stretch, shard, frozen = self.stretch_for(point), start.shard, start.model["frozen"].tree

        def to_end_of_epoch(carry: tuple[Run, Any, Any]) -> tuple[Run, Any, Any]:
            before, left, examples = carry
            state, cursor, tally = stretch.steps(before, shard, frozen, left)
            left -= largest_under_vmap(cursor.steps[0] - before.cursor.steps[0])
            examples += cursor.position[0] - before.cursor.position[0]
            is_over: Any = cursor.position[0] == stretch.batches.layout.examples

            def next_epoch(*old: Any) -> Any:
                return select(is_over, self._each(stretch.next_epoch)(*old, shard.share), old)

            new = jax.lax.cond(largest_under_vmap(is_over), next_epoch, lambda *x: x, cursor, tally)
            return Run(state, *new), left, examples

        run = first._replace(tally=stretch.outlined(first, shard, frozen))
        run, _, examples = jax.lax.while_loop(lambda c: c[1] > 0, to_end_of_epoch, (run, length, 0))
        if declared(run.state["optimizer"], "unfinished_steps"):
            run = select(run.state["step"][0] == sum(self.lengths), stretch.close_windows(run), run)
        tally, counts = self._each(stretch.take_counts)(run)
        _, figures = self._each(stretch.take_sums)(run._replace(tally=tally))
        metrics = self._evaluated(start.model | run.state | {"structure": stretch.step.structure})
        return run._replace(tally=first.tally), (examples, counts, figures, metrics)

    def _each(self, fn: Callable[..., Any]) -> Any:
        return compiled_for_each(fn, self.workers.placement)

    def _evaluated(self, state: State) -> dict[str, Any]:
        if self.evaluate is None:
            return {}
        is_last = state["step"][0] == sum(self.lengths)
        model = state["structure"].for_evaluation(*averaged(state, self.workers, is_last))
        try:
            metrics = self.evaluate(*model)
        except jax.errors.JAXTypeError as error:
            error.add_note("sweep traces evaluate. Write it with jax.numpy, and without float().")
            raise
        if not isinstance(metrics, Mapping) or any(map(jnp.ndim, metrics.values())):
            checked_metrics(metrics, {})
        return dict(metrics)


def _records(entries: list[Any], index: tuple[int, int]) -> list[Record]:
    """One run's history. It ends before the entry in which the run diverged, if it did."""
    history = History()
    for entry in entries:
        examples, rows, figures, metrics = jax.tree.map(lambda x: x[index], entry)
        figures = jax.tree.map(lambda x: x[0], figures)
        history.count(int(examples), counts := Counts(*rows.T))
        # The mean loss is NaN also if nothing was trained, as when a batch was dropped.
        if not (counts.finite.all() and np.isfinite(figures["loss_sum"])):
            break
        with warnings.catch_warnings(action="ignore"):
            record = history.add(figures, int(counts.step[0]), len(rows))
        record |= checked_metrics(metrics, record)
    return history.records


def _over_runs(fn: Callable[..., Any], point: Any, points: int, stateful: int) -> Any:
    """`fn(point, start)`, or with a run and a length too. Points share their seeds' data."""
    more = (0, None) * stateful
    over_seeds = jax.vmap(lambda settings, *rest: fn(point | settings, *rest), (None, 0, *more))
    return jax.vmap(over_seeds, (0, None, *more), axis_size=points)


@functools.partial(jax.jit, static_argnums=1)
def _stacked(trees: list[Any], count: int) -> PyTree:
    """`count` of the trees, stacked. The last is repeated if there are fewer."""
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees, *trees[-1:] * (count - len(trees)))


def _are_floats(values: list[Any]) -> bool:
    """Traced, a decay as near to 1 as 0.999999 would leave `1 - decay` few digits in float32."""
    is_real = all(isinstance(x, numbers.Real) and not isinstance(x, bool) for x in values)
    if is_real and any(0 < abs(1 - x) < 5e-5 for x in values):
        return False
    return len(values) > 1 and is_real and not all(isinstance(x, numbers.Integral) for x in values)


def _takes(make_tx: Callable[..., Any], point: dict[str, Any], name: str) -> bool:
    """Whether it takes that setting traced. It has taken the plain value, so any error says no."""
    try:
        jax.eval_shape(lambda value: make_tx(**point | {name: value}) and None, 1.0)
    except Exception:
        return False
    return True

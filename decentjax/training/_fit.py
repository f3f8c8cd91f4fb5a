"""`fit`: a whole training run in one call."""

import dataclasses
import os
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax

from decentjax._checks import integer
from decentjax._trees import PyTree
from decentjax.checkpoint import FitCheckpoints, Snapshot, identify
from decentjax.cluster import require_same_run
from decentjax.damping import Damper, require_damper_scaling
from decentjax.data import ArrayFeed, StreamFeed, check_stream, is_stream
from decentjax.islands import Island
from decentjax.ordering import Sorter
from decentjax.training import _hooks as hooks
from decentjax.training import _resume as resume
from decentjax.training._batches import Batches
from decentjax.training._island import Finishing, Joining
from decentjax.training._loop import Hook, Length, Loop
from decentjax.training._model import placed, split
from decentjax.training._step import Step, check_arguments
from decentjax.training._stretch import Stretch
from decentjax.workers import Workers, checked_workers, keys_for, with_auto_mesh

_LOG_EVERY = 100
#: The arguments that all processes must give alike, beside the model, `tx` and the data.
_AGREED = (
    *("epochs", "steps", "log_every", "seed", "batch_size", "order", "local_data"),
    *("checkpoint_every", "keep", "resize", "resume_from", "evaluate", "island"),
)


@dataclasses.dataclass(frozen=True)
class FitResult:
    """What `fit` returns.

    Attributes:
      params: the workers' average, with any frozen leaves.
      worker_params: every worker's own trained leaves, on a leading axis.
      model_state: the workers' average, or None.
      history: an array, of one entry an epoch or every `log_every` steps, for each of `loss`,
        `consensus_distance`, `batch_size`, the cumulative `steps`, `examples`, `dropped` and
        `bytes_sent`, a damper's `lr_scale`, and what `evaluate` returned. A `Loss` adds its
        metrics and `tokens`, the sum of its weights so far. `steps=` adds `examples_per_second`,
        and for a `Loss`, `tokens_per_second`.
      model: if an NNX or Equinox model was given, a trained copy of it.
      snapshot: what `resume_from` goes on from. Its contents are not public.
    """

    params: PyTree = dataclasses.field(repr=False)
    worker_params: PyTree = dataclasses.field(repr=False)
    model_state: PyTree = dataclasses.field(repr=False)
    history: dict[str, np.ndarray]
    model: Any = dataclasses.field(repr=False)
    snapshot: Snapshot = dataclasses.field(repr=False)


def fit(
    loss_fn: Callable[..., Any],
    params: PyTree,
    tx: optax.GradientTransformation,
    data: Any,
    *,
    batch_size: int | Damper,
    epochs: int | None = None,
    steps: int | None = None,
    log_every: int | None = None,
    trainable: Any = None,
    workers: int | Workers | None = None,
    order: str | Sorter | None = "random_reshuffle",
    shards: Sequence[Any] | None = None,
    model_state: PyTree = None,
    microbatch_size: int | Sequence[int] | None = None,
    seed: int = 0,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    checkpoint_every: int | None = None,
    keep: int = 3,
    resize: bool = False,
    resume_from: FitResult | None = None,
    local_data: bool = False,
    evaluate: Callable[..., Any] | None = None,
    callback: Callable[[int, dict[str, float]], Any] | None = None,
    island: Island | None = None,
    overlap: bool = True,
) -> FitResult:
    """Train `params` on `data` with `tx`, minimising the mean loss over all examples.

    Each epoch uses every example once. Workers draw in proportion to their shards, and each
    one's gradient is `n * its sum / the batch size`.

    Args:
      loss_fn: `loss_fn(params, batch)` returns one loss an example, or a `Loss`. With
        `model_state` it is
        `loss_fn(params, model_state, batch, key, mask) -> (losses, model_state)`: the key differs
        by worker and step, and the mask is False for padding. With an NNX model it is
        `loss_fn(model, batch)`, and gets the mask if it has an argument named `mask`, and an
        `nnx.Rngs` if it has one named `rngs`.
      params: the initial parameters of all workers, or an NNX or Equinox model. Leaves narrower
        than float32 are trained through float32 masters.
      tx: a rule such as `dj.neighbor_average(topology, optimizer)`. A plain optimizer gets
        `allreduce`. It is passed each worker's loss as `value=`.
      data: a pytree of arrays with a leading example axis. Or, for data that doesn't fit in
        memory, an iterable of batches, or a function of the epoch (from 0) that returns one.
      batch_size: a number or a damper, summed over the workers.
      epochs: the length of the whole run, the epochs of a resumed one included.
      steps: its length in steps, in place of `epochs`. Data that isn't endless is repeated.
      log_every: with `steps`, how many make an entry of the history; by default 100.
      trainable: which leaves to train, as for `Trainer`.
      workers: a number or a `Workers`. By default one a shard, or else one a device.
      order: a sorter or its name; None keeps the order of the shards.
      shards: an index array for each worker. By default a shuffled even split.
      model_state: state such as batch statistics; `{}` for a model that only needs the key.
      microbatch_size: the most examples that a worker puts through the model at once.
      seed: for the split, the order and the keys.
      checkpoint_dir: a folder to save to and resume from. On SIGTERM, `fit` saves there and
        raises `SystemExit(143)`.
      progress: whether to show a progress bar. By default, on a terminal.
      checkpoint_every: save every so many steps and at the end, instead of at every entry.
      keep: how many of the newest checkpoints stay. They are written in the background.
      resize: accept a checkpoint of another experiment, or of other data or workers, and go on
        from its average. An unfinished epoch of arrays starts again.
      resume_from: an earlier result to go on from, with its optimizer, damper and history. The
        data and the number of workers may differ; an unfinished epoch of arrays then starts again.
      local_data: each process passes only its own workers' data (and `shards` of that).
      evaluate: at each entry, gets the averaged `params` (and `model_state`, if any; or the
        model in evaluation mode), and returns a dict of numbers for the history.
      callback: then gets the epoch (from 1) or the step, and the entry, in every process. Either
        may raise `StopTraining`.
      island: join its run, train with it, and finish. `steps` and all schedules follow the run's
        step. The result, and what `evaluate` gets, is the run's model. The order of arrays and
        the keys differ from other islands'. On SIGTERM, `fit` hands in what it has trained.
      overlap: as for `Trainer`.

    Returns:
      A `FitResult`.

    Raises:
      FloatingPointError: if the parameters turn NaN or infinite; it names step and worker,
        and its attribute `history` is the history so far.

    >>> x = jnp.arange(64.0) / 64
    >>> losses = lambda w, batch: (w * batch[0] - batch[1]) ** 2
    >>> tx = dj.neighbor_average(dj.topology.ring(4), optax.sgd(0.5))
    >>> result = dj.fit(losses, 0.0, tx, (x, 3 * x), workers=4, batch_size=16, epochs=10)
    >>> round(result.params.item(), 3)
    3.0
    """
    given = _checked(types.SimpleNamespace(**locals()))  # The arguments, for the helpers below.
    loop = _start(given)
    checkpoints = _checkpoints(given, loop)
    if resume_from is not None:
        resume.from_snapshot(loop, resume_from.snapshot, resize)
    if checkpoints is not None:
        resume.from_folder(loop, checkpoints, resize)
    loop.train(list(_hooks(given, checkpoints)))
    state, (whole, model_state) = loop.run.state, loop.average()
    model, history = state["structure"].model(whole, model_state), loop.history.arrays()
    own = state["structure"].as_given(state["params"])
    return FitResult(whole, own, model_state, history, model, resume.snapshot(loop))


def _checked(given: Any) -> Any:
    """The arguments of `fit`, checked and with their defaults, and the run's `length`."""
    if (given.epochs is None) == (given.steps is None):
        raise TypeError("fit needs the length of the run: give either epochs or steps.")
    if given.steps is None:
        if given.log_every is not None:
            raise ValueError("log_every needs steps. With epochs, each epoch is logged.")
        given.length = Length("epochs", integer("epochs", given.epochs))
    else:
        given.length = Length("steps", integer("steps", given.steps, 1, 2**31 - 2))
        every = _LOG_EVERY if given.log_every is None else given.log_every
        given.log_every = integer("log_every", every)
    if given.checkpoint_every is not None:
        given.checkpoint_every = integer("checkpoint_every", given.checkpoint_every)
    resizes_nothing = given.resize and given.resume_from is None
    if given.checkpoint_dir is None and (given.checkpoint_every is not None or resizes_nothing):
        raise ValueError("checkpoint_every and resize need a checkpoint_dir.")
    if not isinstance(given.batch_size, Damper):
        given.batch_size = integer("batch_size", given.batch_size)
    if not isinstance(given.island, Island | None):
        raise TypeError("island must be a dj.Island, as in dj.Island(store).")
    given.seed, given.keep = integer("seed", given.seed, 0), integer("keep", given.keep)
    if given.workers is None and given.shards is not None:
        given.workers = len(given.shards) * (jax.process_count() if given.local_data else 1)
    given.workers = checked_workers(given.workers)
    check_arguments(given.loss_fn, given.tx)
    return given


def _start(given: Any) -> Loop:
    """A new run, with its model and its data on the devices."""
    workers, batch_size = with_auto_mesh(given.workers), given.batch_size
    state = split(given.params, given.model_state, given.loss_fn, given.trainable)
    agreed = {name: vars(given)[name] for name in _AGREED} | {
        "workers": workers.size,
        "data": "batches" if is_stream(given.data) else "arrays",
        "checkpoint_dir": None if given.checkpoint_dir is None else "given",
    }
    require_same_run(workers, agreed, given.tx, state)
    fixed = None if isinstance(batch_size, Damper) else batch_size
    if is_stream(given.data):
        check_stream(given.data, batch_size, given.order, given.shards, given.epochs)
        feed: Any = StreamFeed(given.data, workers, batch_size, given.local_data)
    else:
        feed = ArrayFeed(given.data, workers, given.shards, fixed, given.local_data, given.seed)
    drawing = batch_size, given.order, given.microbatch_size, feed.layout
    batches = Batches.of(*drawing, workers.size, state["model_state"] is not None)
    if fixed is None:
        require_damper_scaling(given.tx, state["params"])
    state, explicit = placed(state, workers), tuple(given.workers.mesh.explicit_axes)
    where = workers.placement, explicit, given.overlap
    step = Step(given.loss_fn, given.tx, state["structure"], *where)
    entries = 0 if given.resume_from is None else len(given.resume_from.history["loss"])
    keys = keys_for(workers, given.seed, entries)
    return Loop(Stretch(step, batches), given.workers, feed, given.length, state, keys)


def _checkpoints(given: Any, loop: Loop) -> FitCheckpoints | None:
    if given.checkpoint_dir is None and jax.process_count() == 1:
        return None
    batches, state = loop.stretch.batches, loop.run.state["optimizer"]
    run = identify(loop.feed, batches.batch_size, batches.sorter, given.seed, loop.workers, state)
    if given.checkpoint_dir is None:  # That has compared the processes' data.
        return None
    return FitCheckpoints(given.checkpoint_dir, loop.workers, run, given.keep)


def _hooks(given: Any, checkpoints: FitCheckpoints | None) -> Iterator[Hook]:
    joining = None if given.island is None else Joining(given.island, given.seed)
    if joining is not None:
        yield joining
    yield hooks.Advice()
    yield hooks.Logging(given.log_every)
    yield hooks.Callbacks(given.evaluate, given.callback)
    if joining is not None:
        yield Finishing(joining)
    yield hooks.Progress(given.progress)
    if checkpoints is not None or joining is not None:
        yield hooks.Sigterm()
    if checkpoints is not None:
        yield hooks.Saving(given.checkpoint_every, checkpoints)

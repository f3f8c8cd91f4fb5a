"""`Trainer`: a compiled step for a loop of your own."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from decentjax._checks import integer
from decentjax._trees import PyTree, lists_to_arrays
from decentjax.cluster import measured, planned
from decentjax.data import Dealer, Shard, Share
from decentjax.training._gradients import Draw, microbatch_sizes
from decentjax.training._model import State, Structure, placed, split
from decentjax.training._step import Step, averaged, check_arguments, per_worker
from decentjax.transforms import auto_states
from decentjax.workers import (
    Mapped,
    Queue,
    Regions,
    Workers,
    checked_workers,
    compiled_for_each,
    keys_for,
    require_leading_axis,
)


class Trainer:
    """Trains a model on all workers, one batch at a time.

    Its state is a dict, and a pytree. `params` (the trained leaves, in at least float32),
    `model_state`, `optimizer`, `key`, `step` and `usual_weight` have a leading axis of workers.
    `frozen` has none, and `structure` no leaves.

    Args:
      loss_fn: as for `fit`: it returns one loss an example, or a `Loss`.
      tx: as for `fit`.
      workers: a number or a `Workers`. By default one a device.
      trainable: True or False for each leaf (or subtree) of the parameters, a function of them that
        gives that, or an NNX filter. The other leaves are held once a device, may have any dtype,
        and are never differentiated, sent or changed. `tx` sees None in their place.
      microbatch_size: the most examples that a worker puts through the model at once.
      local_data: each process passes only its own workers' part of a batch, all of one size.
      overlap: on several accelerators, compile the step for each phase of a periodic or
        time-varying rule, as `overlapped` does. False compiles it once.

    >>> losses = lambda w, batch: (w * batch[0] - batch[1]) ** 2
    >>> trainer = dj.Trainer(losses, dj.allreduce(optax.sgd(0.5)), workers=4)
    >>> state, x = trainer.init(0.0), np.linspace(0, 1, 16)
    >>> for _ in range(30):
    ...     state, metrics = trainer.step(state, (x, 3 * x))
    >>> round(trainer.average(state).item(), 3), round(trainer.reduce(metrics)["loss"], 3)
    (3.0, 0.0)
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        tx: optax.GradientTransformation,
        *,
        workers: int | Workers | None = None,
        trainable: Any = None,
        microbatch_size: int | Sequence[int] | None = None,
        local_data: bool = False,
        overlap: bool = True,
    ) -> None:
        check_arguments(loss_fn, tx)
        self.workers, self._overlap = checked_workers(workers), bool(overlap)
        self._loss_fn, self._tx, self._trainable = loss_fn, tx, trainable
        self._sizes = None if microbatch_size is None else microbatch_sizes(microbatch_size)
        self._dealer = Dealer(self.workers, local_data)
        self._stepper = Mapped(self._on_all, self.workers.placement, donate_argnums=0)
        self._forward = Mapped(self._on_all, self.workers.placement)
        self._queue, self._is_new, self._has_auto = Queue(), True, False

    def init(self, params: PyTree, model_state: PyTree = None, *, seed: int = 0) -> State:
        """The first state, with a copy of process 0's `params` for every worker.

        Args:
          params: a pytree, or an NNX or Equinox model. Sharded leaves stay so.
          model_state: as for `fit`.
          seed: for the keys that the loss gets.
        """
        keys = keys_for(self.workers, integer("seed", seed, 0))
        model = placed(split(params, model_state, self._loss_fn, self._trainable), self.workers)
        start = compiled_for_each(self._step(model["structure"]).start, self.workers.placement)
        return planned(model | start(model["params"], keys), self.workers)

    def step(self, state: State, batch: PyTree, **extra: Any) -> tuple[State, dict[str, jax.Array]]:
        """Train on one batch. This compiles once for each shape, and donates the state.

        Args:
          state: from `init` or the last `step`. Don't use it again.
          batch: a pytree of arrays with a leading axis of examples, dealt evenly to the workers.
          **extra: for `tx.update`, such as `mix_active`: a row for each worker, or one number.

        Returns:
          The new state, and each worker's `loss`, `weight` and metrics, for `reduce`.
        """
        shard, extra = self._dealer.deal_whole(batch, state["step"]), lists_to_arrays(extra)
        fixed = state["frozen"].tree, state["structure"]
        if self._is_new or self._has_auto:  # Other rules are spared a search of their state.
            arguments = per_worker(state), shard, *fixed, None
            forward = functools.partial(self._forward, *arguments)
            state = measured(state, self.workers, forward, self._is_new)
            self._is_new, self._has_auto = False, bool(auto_states(state["optimizer"]))
        own, metrics = self._stepper.dispatch(per_worker(state), shard, *fixed, extra)
        self._queue.add(metrics["loss"])
        return state | own, metrics

    def average(self, state: State) -> Any:
        """The workers' average, as the kind of model that `init` was given.

        With a `model_state` of your own, it is the pair `(params, model_state)`.
        """
        structure, (whole, model_state) = state["structure"], averaged(state, self.workers)
        if structure.nnx is not None:
            return structure.model(whole, model_state)
        return whole if model_state is None else (whole, model_state)

    def reduce(self, metrics: Mapping[str, jax.Array]) -> dict[str, float]:
        """The means of a step's metrics over all workers, and their total `weight`.

        It waits for the step, and all processes must call it. So call it only to log.
        """
        rows = self.workers.gather(dict(metrics))
        weights = rows.pop("weight").astype(np.float64)
        total = float(weights.sum())
        means = {
            name: float(weights @ row / total) if total else np.nan for name, row in rows.items()
        }
        return means | {"weight": total}

    def _step(self, structure: Structure) -> Step:
        placement, explicit = self.workers.placement, tuple(self.workers.mesh.explicit_axes)
        return Step(self._loss_fn, self._tx, structure, placement, explicit, self._overlap)

    def _on_all(
        self, state: State, shard: Shard, frozen: PyTree, structure: Structure, extra: Any
    ) -> Any:
        n = self.workers.size
        extra = jax.tree.map(lambda x: x if x.ndim else jnp.full(n, x), extra)
        require_leading_axis(extra, n, "Trainer.step, for an extra argument,")
        width = shard.width(self.workers.placement)
        sizes = tuple(min(size, width) for size in self._sizes or [width])

        def body(step: Step, regions: Regions, state: State, share: Share, extra: Any) -> Any:
            weight = share.places.astype(float) / n
            draw = Draw(share.places, share.size, first=share.first, weight=weight)
            draw = dataclasses.replace(draw, sizes=sizes, bound=width, may_be_empty=width == 1)
            if extra is None:
                return step.forward(regions, state, draw)
            state, batch, dropped = step(regions, state, draw, extra)
            weight = jnp.where(dropped > 0, 0, weight) if batch.weight is None else batch.weight
            return state, {"loss": batch.loss, "weight": weight, **(batch.metrics or {})}

        own = state, shard.share, extra
        return self._step(structure).trace(body, own, shard.pool, frozen).result

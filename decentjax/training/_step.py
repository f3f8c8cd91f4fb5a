"""The training step, and its state. `Trainer`, `fit` and `sweep` all run this one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import PyTree, all_finite, cast_like, declared, new_count, on_cpus, select
from decentjax.collectives import resolve
from decentjax.training._gradients import Accumulator, Draw, Gradients
from decentjax.training._model import State, Structure
from decentjax.transforms import (
    UsualWeight,
    auto_states,
    checked_optimizer,
    complete_update,
    last_shared,
)
from decentjax.workers import Placement, Regions, Traced, Workers, compiled_for_each, trace_step


def averaged(state: State, workers: Workers, is_last: Any = True) -> tuple[PyTree, PyTree]:
    """The whole parameters and the model's state, in arrays of this process where possible."""
    params = state["params"]
    if is_last is not True and any(auto.has_rounds for auto in auto_states(state["optimizer"])):
        params = compiled_for_each(last_shared, workers.placement)(
            state["optimizer"], params, workers.replicate(is_last)
        )
    params, model_state = workers.average((params, state["model_state"]))
    frozen = workers.placement.unshare(state["frozen"].tree)
    return state["structure"].whole(params, frozen), model_state


def per_worker(state: Any) -> Any:
    parts = "params", "model_state", "optimizer", "key", "step", "usual_weight"
    return {part: state[part] for part in parts}


def check_arguments(loss_fn: Any, *txs: Any) -> None:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function, got a {type(loss_fn).__name__}.")
    for tx in txs:
        checked_optimizer(tx, "tx")


@dataclasses.dataclass(frozen=True)
class Step:
    loss_fn: Callable[..., Any]
    tx: optax.GradientTransformation
    structure: Structure
    #: Where the state is, and which axes of the user's mesh are Explicit.
    placement: Placement
    explicit: tuple[str, ...] = ()
    overlap: bool = True
    passes_value: bool = True

    def start(self, params: PyTree, key: jax.Array) -> State:
        """The parts of one worker's first state that aren't the model's own."""
        first = State(optimizer=self.tx.init(params), key=jax.random.split(key)[0])
        first |= State(step=new_count(), usual_weight=UsualWeight.unknown())
        return cast_like(first, first)  # The first step would change weak types.

    def __call__(
        self, regions: Regions, state: State, draw: Draw, extra: Any
    ) -> tuple[State, Gradients, jax.Array]:
        """Train on the examples of `draw`. `extra` are more arguments for `tx.update`.

        It also returns the gradient, and how many examples were lost if that was dropped.
        """
        batch = regions.compute(self.gradients, state, draw)
        return regions.exchange(self._update, state, batch, (draw.batch_size, draw.weight), extra)

    def trace(
        self, body: Callable[..., Any], own: Sequence[Any], pool: PyTree, frozen: PyTree
    ) -> Traced:
        """`body(step, regions, *own)`, which calls the step, for all workers."""
        trace = functools.partial(
            trace_step, placement=self.placement, explicit=self.explicit, overlap=self.overlap
        )
        try:
            return trace(functools.partial(body, self), own, pool, frozen)
        except TypeError:
            # optax asks transformations to ignore unknown arguments, but a few refuse `value=`.
            without_value = dataclasses.replace(self, passes_value=False)
            with contextlib.suppress(TypeError):
                return trace(functools.partial(body, without_value), own, pool, frozen)
            raise

    def gradients(
        self, regions: Regions, state: State, draw: Draw, differentiate: bool = True
    ) -> Gradients:
        structure, pieces = self.structure, self.placement.batch_pieces
        loss_fn = self.loss_fn if structure.nnx is None else structure.nnx.loss_fn
        has_state = state["model_state"] is not None

        def whole_loss(params: PyTree, frozen: PyTree, model_state: PyTree, *inputs: Any) -> Any:
            return loss_fn(structure.whole(params, frozen), *[model_state] * has_state, *inputs)

        def loss(params: PyTree, *rest: Any) -> Any:
            model_state, *inputs = rest if has_state else (None, *rest)
            model = params, regions.shared, model_state
            return regions.call_model(whole_loss, model, structure.specs, inputs)

        def divisible(sizes: Sequence[int]) -> tuple[int, ...]:
            return tuple(sorted({-(-size // pieces) * pieces for size in sizes}, reverse=True))

        # Fillers would change batch statistics, and on an accelerator padding costs less.
        fillers = draw.fillers if on_cpus() and not has_state else ()
        draw = dataclasses.replace(draw, sizes=divisible(draw.sizes), fillers=divisible(fillers))
        key = jax.random.fold_in(state["key"], state["step"]) if has_state else None
        accumulate = Accumulator(loss, resolve(), differentiate)
        return accumulate(state["params"], regions.pooled, draw, state["model_state"], key)

    def forward(self, regions: Regions, state: State, draw: Draw) -> jax.Array:
        """Each worker's loss on the examples of `draw`, without a gradient."""
        forward = functools.partial(self.gradients, differentiate=False)
        return regions.compute(forward, state, draw).loss

    def _update(
        self, _: Regions, state: State, batch: Gradients, drawn: Any, extra: dict[str, Any]
    ) -> tuple[State, Gradients, jax.Array]:
        dropped = jnp.zeros((), jnp.int32)
        if declared(state["optimizer"], "drops_nonfinite"):
            good = all_finite(batch.grads)
            sums = {"loss": batch.loss, "weight": batch.weight, "metrics": batch.metrics}
            sums = jax.tree.map(lambda x: jnp.where(good, x, 0), sums)
            model_state = select(good, batch.model_state, state["model_state"])
            batch = dataclasses.replace(batch, model_state=model_state, **sums)
            dropped = jnp.where(good, 0, batch.count)
        if self.passes_value:
            extra = {"value": batch.loss} | extra
        updates, optimizer, usual = complete_update(self.tx, batch, drawn, state, extra)
        new = state | State(
            params=optax.apply_updates(state["params"], updates),
            model_state=batch.model_state,
            optimizer=optimizer,
            step=state["step"] + 1,
            usual_weight=usual,
        )
        return cast_like(new, state), batch, dropped

    def close_windows(self, _: Regions, state: State, loss: Any, extra: dict[str, Any]) -> State:
        """Apply the gradients that `dj.accumulate` still holds. That counts as no step."""
        params, tx = state["params"], optax.with_extra_args_support(self.tx)
        extra = extra | {"close_window": True} | ({"value": loss} if self.passes_value else {})
        updates, new = tx.update(optax.tree.zeros_like(params), state["optimizer"], params, **extra)
        params = optax.apply_updates(params, updates)
        return cast_like(state | State(params=params, optimizer=new), state)

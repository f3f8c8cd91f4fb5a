"""Gradient accumulation that sends nothing on the micro-steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from decentjax._trees import (
    PyTree,
    cast_like,
    declared,
    new_count,
    per_worker_scalar,
    wide_zeros,
    widen,
)
from decentjax.collectives import WORKERS, Axis, AxisName, cond, weighted
from decentjax.mixers import Every, Period, checked_period
from decentjax.transforms import _transformation
from decentjax.transforms._allreduce import loss_weight
from decentjax.transforms._transformation import Body, Optimizer, Transformation, gradient_like


class AccumulateState(NamedTuple):
    #: How many gradients `total` holds.
    count: jax.Array  # type: ignore[assignment]
    total: PyTree
    #: The sum of their weights.
    weight: jax.Array
    inner: optax.OptState

    @property
    def unfinished_steps(self) -> jax.Array:
        return self.count


def accumulate(
    transformation: Optimizer, steps: int, *, average: bool = True, axis_name: AxisName = WORKERS
) -> Transformation:
    """Run `transformation` once for every `steps` gradients, on their mean.

    On the micro-steps between, the update is zero and the transformation doesn't run, so nothing
    is sent. (`optax.MultiSteps` runs it, and its communication, on every micro-step.) To keep
    moving between messages, use a rule's `every=` instead.

    `fit` applies a window that its last step leaves unfinished. In your own loop, call `update`
    once more with `close_window=True`; it ignores that call's gradient.

    Args:
      transformation: any optax transformation. Its schedules count whole steps, and it gets the
        extra arguments of each step's last micro-step, but the sum of `loss_weight=`, which weighs
        the micro-steps.
      steps: micro-steps a step.
      average: if false, pass on the sum of the gradients. It is kept in at least float32.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.accumulate(dj.allreduce(optax.sgd(1.0)), 2)
    >>> def two_steps(g):
    ...     first, state = tx.update(g, tx.init(g))
    ...     return jnp.stack([first, tx.update(3 * g, state)[0]])
    >>> dj.Workers(2).map(two_steps)(jnp.array([1.0, 3.0])).tolist()
    [[0.0, -4.0], [0.0, -4.0]]
    """
    inner = _transformation.checked_optimizer(transformation, "transformation")
    period = Period(checked_period("steps", steps))

    def init(params: PyTree) -> AccumulateState:
        total, weight = wide_zeros(gradient_like(params)), per_worker_scalar(0, jnp.float32, params)
        return AccumulateState(new_count(), total, weight, inner.init(params))

    def update(
        grads: PyTree, state: AccumulateState, params: PyTree, axis: Axis, extra: dict[str, Any]
    ) -> tuple[PyTree, AccumulateState]:
        closes, given = extra.get("close_window", False), loss_weight(extra)
        if not closes:
            added = widen(grads)
            if given is not None:
                added = jax.tree.map(lambda x: weighted(given, x), added)
            weight = state.weight + (1 if given is None else given)
            state = state._replace(total=optax.tree.add(state.total, added), weight=weight)
        if (on_link := extra.get("on_link")) is not None:  # The link runs once in a window.
            extra = extra | {"on_link": Partial(lambda mixer: on_link(Every(mixer, period)))}
        like = _transformation.promoted(grads, gradient_like(params))

        def release(_: Any, carry: Any) -> tuple[PyTree, AccumulateState]:
            weight, steps = state.weight, state.count if closes else period.steps
            divisor = jnp.where(weight == 0, 1, weight) / (1 if average else steps)
            batch = cast_like(jax.tree.map(lambda x: x / divisor, state.total), like)
            told = {name: value for name, value in extra.items() if name != "close_window"}
            told |= {"loss_weight": weight} if closes or given is not None else {}
            updates, inner_state = inner.update(batch, state.inner, params, **told)
            return updates, AccumulateState(state.count, wide_zeros(batch), 0 * weight, inner_state)

        def close_inner_windows() -> tuple[PyTree, AccumulateState]:
            if not declared(state.inner, "unfinished_steps"):
                return idle
            updates, inner_state = inner.update(like, state.inner, params, **extra)
            return cast_like((updates, state._replace(inner=inner_state)), idle)

        idle = wide_zeros(like if gradient_like(params) is params else params), state
        if closes:
            close = lambda: cast_like(release(0, idle), idle)  # noqa: E731
            updates, new = cond(state.count > 0, close, close_inner_windows, axis)
            return updates, new._replace(count=0 * state.count)
        updates, new = period.run(state.count, release, idle, axis)
        return updates, new._replace(count=(state.count + 1) % period.steps)

    body = Body(init, update, getattr(transformation, "equalizes", False))
    return _transformation.transformation("accumulate", body, axis_name, needs_params=False)

"""Gradient accumulation that sends nothing on the micro-steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import PyTree, cast_like, new_count, per_worker_scalar, wide_zeros, widen
from decentjax.collectives import WORKERS, Axis, AxisName, weighted
from decentjax.mixers import Period, checked_period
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
        added, given = widen(grads), loss_weight(extra)
        if given is not None:
            added = jax.tree.map(lambda x: weighted(given, x), added)
        weight = state.weight + (1 if given is None else given)
        state = state._replace(total=optax.tree.add(state.total, added), weight=weight)
        like = _transformation.promoted(grads, gradient_like(params))

        def release(_: Any, carry: Any) -> tuple[PyTree, AccumulateState]:
            divisor = jnp.where(weight == 0, 1, weight) / (1 if average else period.steps)
            batch = cast_like(jax.tree.map(lambda x: x / divisor, state.total), like)
            weighed = extra if given is None else extra | {"loss_weight": weight}
            updates, inner_state = inner.update(batch, state.inner, params, **weighed)
            return updates, AccumulateState(state.count, wide_zeros(batch), 0 * weight, inner_state)

        idle = wide_zeros(like if gradient_like(params) is params else params)
        updates, state = period.run(state.count, release, (idle, state), axis)
        return updates, state._replace(count=(state.count + 1) % period.steps)

    body = Body(init, update, getattr(transformation, "equalizes", False))
    return _transformation.transformation("accumulate", body, axis_name, needs_params=False)

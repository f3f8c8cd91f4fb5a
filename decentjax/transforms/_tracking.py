"""Gradient tracking."""

from typing import Any, NamedTuple

import jax
import optax

from decentjax._trees import PyTree, Together, cast_like, wide_zeros, widen
from decentjax.collectives import WORKERS, AxisName
from decentjax.mixers import Mixer, Needs, as_mixer
from decentjax.topology import Topology
from decentjax.transforms._link import LINK_STEP, as_link
from decentjax.transforms._rule import Mix, rule
from decentjax.transforms._transformation import (
    Optimizer,
    Transformation,
    gradient_like,
    inner_optimizer,
    promoted,
)


class GradientTrackingState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    #: This worker's estimate y of the mean gradient.
    tracker: PyTree
    previous_grads: PyTree
    optimizer: optax.OptState
    mixer: Any

    @property
    def mixes_parameters(self) -> bool:
        return True

    @property
    def corrects_gradients(self) -> bool:
        return True


def track(mixed_tracker: PyTree, grads: PyTree, previous_grads: PyTree) -> PyTree:
    """`Wy + (g - g_prev)`. The difference comes first: near an optimum y is far smaller than g."""
    return optax.tree.add(mixed_tracker, optax.tree.sub(widen(grads), previous_grads))


def gradient_tracking(
    topology: Topology | Mixer, optimizer: Optimizer | None = None, *, axis_name: AxisName = WORKERS
) -> Transformation:
    """Step along an estimate y of all workers' mean gradient, not along the local one.

    `y = Wy + g - g_prev`, from zeros, and then `x = Wx + u(y)`, the optimizer seeing `Wx`. This
    removes the bias that neighbor averaging has when the workers' data differ, for twice the
    bytes: x and y travel together.

    Args:
      topology: a doubly stochastic one, or a mixer that keeps the mean. The more slowly it mixes,
        the smaller the step must be: a directed ring diverges at a rate that suits the two-way one.
      optimizer: makes the step u. Without it the result is a link for `optax.chain`, as in
        `neighbor_average`.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.gradient_tracking(dj.topology.ring(2), optax.sgd(1.0))
    >>> step = dj.Workers(2).map(lambda x, g: x + tx.update(g, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 4.0]), jnp.array([1.0, -1.0])).tolist()
    [1.0, 3.0]

    Nedić, Olshevsky and Shi, "Achieving Geometric Convergence for Distributed Optimization over
    Time-Varying Graphs", 2017. https://arxiv.org/abs/1607.03218
    """
    inner = inner_optimizer(LINK_STEP if optimizer is None else optimizer)

    def init(params: PyTree) -> dict[str, Any]:
        tracker, previous = (wide_zeros(gradient_like(params)) for _ in range(2))
        return {"tracker": tracker, "previous_grads": previous, "optimizer": inner.init(params)}

    def sends(params: PyTree, state: GradientTrackingState) -> PyTree:
        return Together((params, state.tracker))

    def update(
        grads: PyTree, state: GradientTrackingState, params: PyTree, mix: Mix, **extra: Any
    ) -> tuple[PyTree, GradientTrackingState]:
        mixed = mix(sends(params, state), overlaps_backward=True)
        (mixed_params, mixed_tracker), (shift, _) = mixed.value, mixed.shift
        tracker = track(mixed_tracker, grads, state.previous_grads)
        direction = cast_like(tracker, promoted(grads, gradient_like(params)))
        local, optimizer_state = inner.update(direction, state.optimizer, mixed_params, **extra)
        new = state._replace(
            tracker=tracker, previous_grads=widen(grads), optimizer=optimizer_state
        )
        return optax.tree.add(shift, widen(local)), new

    tx = rule(
        "gradient_tracking",
        topology,
        GradientTrackingState,
        init,
        update,
        needs=Needs(keeps_mean=True),
        sends=sends,
        axis_name=axis_name,
    )
    if optimizer is None:
        return as_link("gradient_tracking", tx, as_mixer(topology), axis_name)
    return tx

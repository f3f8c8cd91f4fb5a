"""Exact diffusion."""

from typing import Any, NamedTuple

import jax
import optax

from decentjax._trees import PyTree, wide_zeros, widen
from decentjax.collectives import WORKERS, AxisName
from decentjax.mixers import Mixer, Needs, as_mixer, require_stable
from decentjax.topology import Topology
from decentjax.transforms._rule import Mix, as_sent, rule
from decentjax.transforms._transformation import (
    Optimizer,
    Transformation,
    inner_optimizer,
)


class ExactDiffusionState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    #: s, the sum of all that mixing has moved this worker. It sums to zero over the workers.
    correction: PyTree
    optimizer: optax.OptState
    mixer: Any

    @property
    def mixes_parameters(self) -> bool:
        return True


def _without_gradients(x: Any, correction: Any, shift: Any, every: int) -> tuple[Any, Any]:
    half = shift(x + correction) / 2
    return x + correction + half, correction + half / every


def exact_diffusion(
    topology: Topology | Mixer, optimizer: Optimizer, *, axis_name: AxisName = WORKERS
) -> Transformation:
    """Neighbor averaging without its bias on differing data, for no more bytes.

    With u the optimizer's update and s from zeros:

        f = x + u + s;   e = (Wf - f) / 2;   x = f + e;   s = s + e

    `W` must be doubly stochastic, and a graph on which the rule diverges at any step size, as it
    does on many directed ones, is refused. The fixed point is where the workers' updates u sum to
    zero, which is the optimum for SGD, and for Adam as far as its second moments are shared.

    Args:
      topology: a topology, which gives `W`. Or a mixer that keeps the mean, whose shift stands for
        `Wf - f`. If it mixes on one step in k, s grows by `e / k`, since s acts on each of those k
        steps.
      optimizer: makes the local step u.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.exact_diffusion(dj.topology.ring(2), optax.sgd(1.0))
    >>> step = dj.Workers(2).map(lambda x, g: x + tx.update(g, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 4.0]), jnp.array([1.0, 1.0])).tolist()
    [0.0, 2.0]

    Yuan, Ying, Zhao and Sayed, "Exact Diffusion for Distributed Optimization and Learning", 2017.
    https://arxiv.org/abs/1702.05122
    """
    mixer, inner = as_mixer(topology), inner_optimizer(optimizer)

    def init(params: PyTree) -> dict[str, Any]:
        return {"correction": wide_zeros(params), "optimizer": inner.init(params)}

    def update(
        grads: PyTree, state: ExactDiffusionState, params: PyTree, mix: Mix, **extra: Any
    ) -> tuple[PyTree, ExactDiffusionState]:
        local, optimizer_state = inner.update(grads, state.optimizer, params, **extra)
        step = optax.tree.add(widen(local), state.correction)
        shift = mix.shift(optax.apply_updates(as_sent(mixer, params), step))
        correction = optax.tree.add_scale(state.correction, 0.5 / mixer.traits.every, shift)
        new = state._replace(correction=correction, optimizer=optimizer_state)
        return optax.tree.add_scale(step, 0.5, shift), new

    tx = rule(
        "exact_diffusion",
        mixer,
        ExactDiffusionState,
        init,
        update,
        needs=Needs(keeps_mean=True, fixed_period=True),
        sends=lambda params, _: as_sent(mixer, params),
        axis_name=axis_name,
    )
    traits = mixer.traits
    is_stable = (
        traits.symmetric and not traits.delay and all(g.period == 1 for g in traits.topologies)
    )
    cure = "Use a static, symmetric topology such as ring(n), or dj.gradient_tracking on this one."
    require_stable("exact_diffusion", mixer, None if is_stable else _without_gradients, cure)
    return tx

"""Rules for directed graphs: push-sum and push-DIGing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import (
    PyTree,
    cast_like,
    displacement,
    per_worker_scalar,
    wide_dtype,
    wide_zeros,
    widen,
)
from decentjax.collectives import WORKERS, AxisName
from decentjax.mixers import (
    Every,
    Mixer,
    Needs,
    Period,
    as_mixer,
)
from decentjax.topology import Topology, column_stochastic
from decentjax.transforms._rule import Mix, rule
from decentjax.transforms._tracking import track
from decentjax.transforms._transformation import (
    Optimizer,
    Transformation,
    gradient_like,
    inner_optimizer,
    promoted,
)


class PushSumState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    #: w, this worker's share of the mass. The shares sum to the number of workers.
    weight: jax.Array
    optimizer: optax.OptState
    mixer: Any

    @property
    def mixes_parameters(self) -> bool:
        return True


class PushDigingState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    weight: jax.Array
    #: `Cy`: the trackers of the last step, already mixed.
    mixed_tracker: PyTree
    previous_grads: PyTree
    optimizer: optax.OptState
    mixer: Any

    @property
    def mixes_parameters(self) -> bool:
        return True

    @property
    def corrects_gradients(self) -> bool:
        return True


def _unit_weight(params: PyTree) -> jax.Array:
    dtype = jnp.result_type(jnp.float32, *map(wide_dtype, jax.tree.leaves(params)))
    return per_worker_scalar(1, jnp.finfo(dtype).dtype, params)


def _pushing(topology: Topology | Mixer) -> Mixer:
    return as_mixer(column_stochastic(topology) if isinstance(topology, Topology) else topology)


def _push(
    mixer: Mixer, mix: Mix, params: PyTree, local: PyTree, old_weight: jax.Array, along: PyTree
) -> tuple[PyTree, jax.Array, PyTree]:
    """The update that leads to `C(w x + u) / Cw`, then `Cw` and `C along`."""
    mass = jax.tree.map(lambda x, u: old_weight * x + u, widen(params), widen(local))
    mixed = mix((cast_like(mass, params), old_weight, along))
    mass, weight, along = mixed.value
    if mixer.traits.equalizes:
        return displacement(params, optax.tree.scale(1 / weight, widen(mass))), weight, along
    moved, gained, _ = mixed.shift

    def step(x: jax.Array, u: jax.Array, shift: jax.Array) -> jax.Array:
        pull = (shift - gained * widen(x)) / weight
        # Equal values times unequal weights round differently, and would drift apart by that.
        noise = (jnp.finfo(x.dtype).eps + 8 * jnp.finfo(pull.dtype).eps) * abs(widen(x))
        is_noise = (u == 0) & (abs(pull) <= noise) & ((weight != 1) | (old_weight != 1))
        return u / weight + jnp.where(is_noise, 0, pull)

    return jax.tree.map(step, params, widen(local), moved), weight, along


def push_sum(
    topology: Topology | Mixer,
    optimizer: Optimizer,
    *,
    every: int = 1,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """Stochastic gradient push: neighbor averaging for any strongly connected directed graph.

    Each worker splits what it has among itself and its out-neighbours, by a column-stochastic
    matrix `C`. A weight w, from 1, travels along and undoes the imbalance:

        x = C(w x + u) / Cw;   w = Cw

    The parameters are always the de-biased x. On a doubly stochastic topology w stays 1, and this
    is `neighbor_average`.

    Args:
      topology: static or time-varying. If its columns sum to 1 it is `C`; otherwise each worker
        gives `1 / (1 + out-degree)` to itself and to each out-neighbour. Or a mixer that keeps the
        mean, and is exact and undelayed.
      optimizer: makes the local step u.
      every: push on steps `every`, 2 `every`, ...; the others are `x + u / w` and send nothing.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> lopsided = dj.topology.from_matrix([[0.5, 0.25], [0.5, 0.75]])
    >>> tx = dj.push_sum(lopsided, optax.sgd(1.0))
    >>> step = dj.Workers(2).map(lambda x: x + tx.update(0 * x, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 15.0])).tolist()
    [5.0, 9.0]

    Assran, Loizou, Ballas and Rabbat, "Stochastic Gradient Push for Distributed Deep Learning",
    2019. https://arxiv.org/abs/1811.10792
    """
    mixer, inner = Every(_pushing(topology), Period.of("every", every)), inner_optimizer(optimizer)

    def init(params: PyTree) -> dict[str, Any]:
        return {"weight": _unit_weight(params), "optimizer": inner.init(params)}

    def update(
        grads: PyTree, state: PushSumState, params: PyTree, mix: Mix, **extra: Any
    ) -> tuple[PyTree, PushSumState]:
        local, optimizer_state = inner.update(grads, state.optimizer, params, **extra)
        updates, weight, _ = _push(mixer, mix, params, local, state.weight, None)
        return updates, state._replace(weight=weight, optimizer=optimizer_state)

    return rule(
        "push_sum",
        mixer,
        PushSumState,
        init,
        update,
        needs=Needs(pushes=True),
        sends=lambda params, state: (params, state.weight, None),
        ends_on_mix=True,
        axis_name=axis_name,
    )


def push_diging(
    topology: Topology | Mixer, optimizer: Optimizer, *, axis_name: AxisName = WORKERS
) -> Transformation:
    """Gradient tracking for any strongly connected directed graph, static or time-varying.

    `push_sum`, stepping along a tracker y of the mean gradient. From y = g_prev = 0 and w = 1:

        y = y + g - g_prev;   x = C(w x + u(y)) / Cw;   w = Cw;   y = Cy

    With a small enough constant step it reaches the exact optimum. x, y and w travel together:
    twice the bytes of `push_sum`.

    Args:
      topology: gives `C`, as for `push_sum`.
      optimizer: makes the step u from the tracker.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> lopsided = dj.topology.from_matrix([[0.5, 0.25], [0.5, 0.75]])
    >>> tx = dj.push_diging(lopsided, optax.sgd(1.0))
    >>> step = dj.Workers(2).map(lambda x, g: x + tx.update(g, tx.init(x), x)[0])
    >>> step(jnp.zeros(2), jnp.array([0.0, 15.0])).tolist()
    [-5.0, -9.0]

    Nedić, Olshevsky and Shi, "Achieving Geometric Convergence for Distributed Optimization over
    Time-Varying Graphs", 2017. https://arxiv.org/abs/1607.03218
    """
    mixer, inner = _pushing(topology), inner_optimizer(optimizer)

    def init(params: PyTree) -> dict[str, Any]:
        return {
            "weight": _unit_weight(params),
            "mixed_tracker": wide_zeros(gradient_like(params)),
            "previous_grads": wide_zeros(gradient_like(params)),
            "optimizer": inner.init(params),
        }

    def update(
        grads: PyTree, state: PushDigingState, params: PyTree, mix: Mix, **extra: Any
    ) -> tuple[PyTree, PushDigingState]:
        tracker = track(state.mixed_tracker, grads, state.previous_grads)
        direction = cast_like(tracker, promoted(grads, gradient_like(params)))
        local, optimizer_state = inner.update(direction, state.optimizer, params, **extra)
        updates, weight, tracker = _push(mixer, mix, params, local, state.weight, tracker)
        return updates, state._replace(
            weight=weight,
            mixed_tracker=tracker,
            previous_grads=widen(grads),
            optimizer=optimizer_state,
        )

    return rule(
        "push_diging",
        mixer,
        PushDigingState,
        init,
        update,
        needs=Needs(pushes=True),
        sends=lambda params, state: (params, state.weight, state.mixed_tracker),
        ends_on_mix=True,
        axis_name=axis_name,
    )

"""Quasi-global momentum."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import PyTree, wide_zeros, widen
from decentjax.collectives import WORKERS, AxisName
from decentjax.mixers import Mixer, as_mixer, require_stable, setting
from decentjax.topology import Topology
from decentjax.transforms._rule import Mix, as_sent, rule
from decentjax.transforms._transformation import (
    Optimizer,
    Transformation,
    inner_optimizer,
)


class QuasiGlobalMomentumState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    #: -m: the running mean of this worker's moves, each divided by its step's rate.
    velocity: PyTree
    optimizer: optax.OptState
    mixer: Any

    @property
    def mixes_parameters(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class _WithoutGradients:
    momentum: float
    decay: float

    def __call__(self, x: Any, velocity: Any, shift: Any, every: int) -> tuple[Any, Any]:
        move = self.momentum * velocity + shift(x + self.momentum * velocity)
        return x + move, self.decay * velocity + (1 - self.decay) * move


def quasi_global_momentum(
    topology: Topology | Mixer,
    learning_rate: optax.ScalarOrSchedule | Optimizer,
    momentum: float = 0.9,
    *,
    decay: float | None = None,
    nesterov: bool = False,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """Neighbor averaging with momentum that follows the mixed model, not the local gradient.

    Ordinary momentum carries each worker further towards its own data. Here the buffer m, from
    zeros, averages the moves that the worker really made, mixing included. It is never sent.

        x' = W(x - lr (g + momentum m));   m = decay m + (1 - decay) (x - x') / lr

    The extra argument `lr_scale=` multiplies lr. A step whose lr is 0 mixes, and leaves m alone.
    On a long one-way ring, or with a long period or delay, m would feed the disagreement; that
    is refused.

    Args:
      topology: a topology, which gives `W`, or any mixer.
      learning_rate: a number or a schedule. Or an optimizer without momentum of its own, whose
        update replaces `-lr g`; with a damper that is
        `optax.chain(optax.sgd(lr), dj.damping.scale_by_damper())`. The rate inside an optimizer
        can't be seen, so if it changes, m follows over `1 / (1 - decay)` steps, not at once.
      momentum: the weight of m in a step.
      decay: how slowly m forgets; by default `momentum`.
      nesterov: step along `g + momentum (g + momentum m)`.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.quasi_global_momentum(dj.topology.ring(2), 1.0)
    >>> step = dj.Workers(2).map(lambda x, g: x + tx.update(g, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 4.0]), jnp.array([1.0, 1.0])).tolist()
    [1.0, 1.0]

    Lin, Karimireddy, Stich and Jaggi, "Quasi-Global Momentum: Accelerating Decentralized Deep
    Learning on Heterogeneous Data", 2021. https://arxiv.org/abs/2102.04761
    """
    mixer, momentum = as_mixer(topology), setting("momentum", momentum, 0, 1)
    decay = momentum if decay is None else setting("decay", decay, 0, 1)
    has_optimizer = hasattr(learning_rate, "init") and not callable(learning_rate)
    inner = inner_optimizer(learning_rate if has_optimizer else optax.identity())
    if callable(learning_rate):
        schedule = learning_rate
    else:
        constant = 1.0 if has_optimizer else setting("learning_rate", learning_rate, 0)
        schedule = optax.constant_schedule(constant)

    def init(params: PyTree) -> dict[str, Any]:
        return {"velocity": wide_zeros(params), "optimizer": inner.init(params)}

    def update(
        grads: PyTree, state: QuasiGlobalMomentumState, params: PyTree, mix: Mix, **extra: Any
    ) -> tuple[PyTree, QuasiGlobalMomentumState]:
        scale = extra.get("lr_scale")
        rate = schedule(state.count) * (1.0 if scale is None else scale)
        plain, optimizer_state = inner.update(grads, state.optimizer, params, **extra)

        def local_step(plain: jax.Array, velocity: jax.Array) -> jax.Array:
            plain = plain if has_optimizer else -rate * plain
            step = plain + rate * (momentum * velocity)
            return plain + momentum * step if nesterov else step

        def remember(velocity: jax.Array, move: jax.Array) -> jax.Array:
            new = decay * velocity + (1 - decay) * move / jnp.where(rate == 0, 1, rate)
            return jnp.where(rate == 0, velocity, new)

        local = jax.tree.map(local_step, widen(plain), state.velocity)
        updates = mix.after(params, local)
        velocity = jax.tree.map(remember, state.velocity, updates)
        return updates, state._replace(velocity=velocity, optimizer=optimizer_state)

    tx = rule(
        "quasi_global_momentum",
        mixer,
        QuasiGlobalMomentumState,
        init,
        update,
        sends=lambda params, _: as_sent(mixer, params),
        ends_on_mix=True,
        axis_name=axis_name,
    )
    if isinstance(momentum, float) and isinstance(decay, float) and momentum:
        step = _WithoutGradients(momentum**2 if nesterov else momentum, decay)
        cure = "Lower the momentum, or mix often and promptly on ring(n) or base_graph(n)."
        require_stable("quasi_global_momentum", mixer, step, cure)
    return tx

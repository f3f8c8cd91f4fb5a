"""Adam whose momentum travels in 8 bits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from decentjax._checks import integer, warn
from decentjax._trees import PyTree, new_count, wide_zeros, widen
from decentjax.collectives import WORKERS, Axis, AxisName, cond, weighted_share
from decentjax.compression import minmax_uint8
from decentjax.mixers import CompressionState, compressed_mean, exact_mean, setting
from decentjax.transforms._allreduce import worker_weight
from decentjax.transforms._transformation import Body, Transformation, transformation

#: After the warm-up, the longest step of a coordinate, in learning rates. It is about what Adam
#: takes when a gradient appears after a long silence: (1 - b1) / sqrt(1 - b2) at the defaults.
MAX_STEP = 3.0


class QAdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    compression: CompressionState
    #: The state of the learning rate's schedule.
    schedule: optax.OptState

    @property
    def averages_gradients(self) -> bool:
        return True


def checked_decay(name: str, value: Any) -> Any:
    value = setting(name, value, 0)
    if isinstance(value, float) and value >= 1:
        raise ValueError(f"{name} must be below 1, got {value:g}.")
    return value


def qadam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    warmup_steps: int = 100,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    local_size: int = 1,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """Bagua's QAdam: exact Adam at first, then a frozen variance and 8-bit momentum.

    The first `warmup_steps` steps are Adam on the exact mean gradient. Then Adam's denominator
    `d = sqrt(v_hat) + eps` is frozen, and step t is

        m = mean8_i (b1 m + (1 - b1) g_i),   x -= learning_rate clip(m / ((1 - b1^t) d), -3, 3),

    where mean8 is `allreduce`'s mean with `minmax_uint8` and error feedback. The clip bounds
    coordinates that were silent during the warm-up, whose d is tiny.

    Args:
      learning_rate: a number or an optax schedule.
      warmup_steps: the exact steps. With 0, d is `eps`, which makes it a kind of sign descent.
      b1: the decay of the momentum m.
      b2: the decay of the variance v.
      eps: added to the denominator.
      weight_decay: adds `weight_decay * x` to the gradient on every step (not as AdamW does).
      local_size: as in `allreduce`.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.qadam(0.5)
    >>> step = dj.Workers(2).map(lambda g: tx.update(g, tx.init(g))[0])
    >>> step(jnp.array([1.0, 3.0])).round(3).tolist()
    [-0.5, -0.5]

    Tang et al., "1-bit Adam: Communication Efficient Large-Scale Training with Adam's Convergence
    Speed", 2021. https://arxiv.org/abs/2102.02888
    """
    if not callable(learning_rate):
        learning_rate = setting("learning_rate", learning_rate, 0)
    if not isinstance(warmup_steps, jax.core.Tracer):
        warmup_steps = integer("warmup_steps", warmup_steps, 0)
        if warmup_steps == 0:
            warn(
                "qadam: with warmup_steps=0 no variance is ever measured, so every step is 3 "
                "learning rates long, and training may diverge. Warm up for about 100 steps."
            )
    b1, b2 = checked_decay("b1", b1), checked_decay("b2", b2)
    eps = setting("eps", eps, 0, exclusive=True)
    weight_decay = setting("weight_decay", weight_decay, 0)
    decays = isinstance(weight_decay, jax.core.Tracer) or weight_decay > 0
    local_size = integer("local_size", local_size)
    estimate = compressed_mean(minmax_uint8(), True, local_size)
    descend = optax.scale_by_learning_rate(learning_rate)

    def init(params: PyTree) -> QAdamState:
        mu, nu = wide_zeros(params), wide_zeros(params)
        return QAdamState(new_count(), mu, nu, estimate.memory(params), descend.init(params))

    def update(
        grads: PyTree, state: QAdamState, params: PyTree, axis: Axis, extra: dict[str, Any]
    ) -> tuple[PyTree, QAdamState]:
        count = optax.safe_increment(state.count)
        grads = weighted_share(widen(grads), worker_weight("qadam", axis, extra), axis)
        if decays:
            grads = optax.tree.add_scale(grads, weight_decay, widen(params))

        def divisors(nu: PyTree) -> PyTree:
            """What turns the momentum into the step."""
            nu_hat = optax.tree.bias_correction(nu, b2, jnp.clip(warmup_steps, 1, count))
            return jax.tree.map(
                lambda v: (1 - b1**count).astype(v.dtype) * (jnp.sqrt(v) + eps), nu_hat
            )

        def warm_up() -> tuple[PyTree, ...]:
            averaged = exact_mean(grads, axis, local_size)
            mu = optax.tree.update_moment(averaged, state.mu, b1, 1)
            nu = optax.tree.update_moment_per_elem_norm(averaged, state.nu, b2, 2)
            return optax.tree.div(mu, divisors(nu)), mu, nu, state.compression

        def compressed() -> tuple[PyTree, ...]:
            own = optax.tree.update_moment(grads, state.mu, b1, 1)
            mu, compression = estimate.average(own, state.compression, axis)
            # Clipping before the mean would move the optimum when the workers' data differ.
            return jax.tree.map(_bounded, mu, divisors(state.nu)), mu, state.nu, compression

        step, mu, nu, compression = cond(count <= warmup_steps, warm_up, compressed, axis)
        updates, rate_state = descend.update(step, state.schedule)
        return updates, QAdamState(count, mu, nu, compression, rate_state)

    return transformation("qadam", Body(init, update), axis_name, needs_params=decays)


def _bounded(momentum: jax.Array, divisor: jax.Array) -> jax.Array:
    """The clip must not hide an infinite gradient."""
    step = jnp.clip(momentum / divisor, -MAX_STEP, MAX_STEP)
    return jnp.where(jnp.isfinite(momentum), step, jnp.nan)

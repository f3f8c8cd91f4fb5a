"""Averaging of gradients over all workers, exact or compressed."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from decentjax._checks import integer
from decentjax._trees import PyTree, cast_like, declared, widen
from decentjax.collectives import WORKERS, Axis, AxisName, unmetered, weighted_mean
from decentjax.compression import Compressor, checked_compressor
from decentjax.mixers import (
    GatheredMean,
    MeanOfIncrements,
    Round,
    compressed_mean,
    exact_mean,
    mean,
)
from decentjax.transforms._transformation import (
    Body,
    Optimizer,
    Transformation,
    gradient_like,
    inner_optimizer,
    promoted,
    transformation,
)


class AllreduceState(NamedTuple):
    #: None for the exact mean.
    compression: Any
    optimizer: optax.OptState

    @property
    def averages_gradients(self) -> bool:
        return True

    @property
    def is_link(self) -> bool:
        return isinstance(self.optimizer, optax.EmptyState)


def loss_weight(extra: dict[str, Any]) -> jax.Array | None:
    weight = extra.get("loss_weight")
    if weight is not None and jnp.shape(weight) != ():
        raise ValueError(f"loss_weight must be one number, but has shape {jnp.shape(weight)}.")
    return None if weight is None else widen(weight)


def worker_weight(name: str, axis: Axis, extra: dict[str, Any]) -> jax.Array | None:
    """This worker's weight in a mean of gradients. An inactive one has none, but still takes."""
    round_, weight = Round.of(0, axis, extra), loss_weight(extra)
    round_.refuse(name, "mix_weights")
    if round_.active is None or weight is None:
        return round_.active if weight is None else weight
    return jnp.where(round_.active > 0, weight, 0)


def _shared_objective(value_fn: Any, weight: jax.Array | None, axis: Axis) -> Any:
    """The workers' mean of a line search's objective, whose gradient is their mean gradient."""

    def objective(params: PyTree, **kwargs: Any) -> jax.Array:
        at = jax.lax.stop_gradient(params)
        value, grads = weighted_mean(jax.value_and_grad(value_fn)(at, **kwargs), weight, axis)
        return value + jnp.real(optax.tree.vdot(optax.tree.conj(grads), optax.tree.sub(params, at)))

    return functools.wraps(value_fn)(objective)


def _reads_value(
    optimizer: Transformation, grads: PyTree, state: Any, params: PyTree, extra: dict[str, Any]
) -> bool:
    """Whether the optimizer computes anything from `value=`. Only then is that worth sending."""

    def update(value: PyTree) -> PyTree:
        return optimizer.update(grads, state, params, **extra | {"value": value})

    with unmetered():
        jaxpr = jax.make_jaxpr(update)(extra["value"]).jaxpr
    read = [*jaxpr.outvars, *(var for equation in jaxpr.eqns for var in equation.invars)]
    return any(var is value for value in jaxpr.invars for var in read)


def mean_of_gradients(
    name: str,
    optimizer: Optimizer | None,
    estimate: MeanOfIncrements | None,
    axis_name: AxisName,
    *,
    local_size: int = 1,
    average: bool = True,
) -> Transformation:
    """Step along `estimate` of the mean gradient, or along the exact mean if that is None."""
    inner = inner_optimizer(optax.identity() if optimizer is None else optimizer)

    def init(params: PyTree) -> AllreduceState:
        compression = None if estimate is None else estimate.memory(gradient_like(params))
        return AllreduceState(compression, inner.init(params))

    def update(
        grads: PyTree, state: AllreduceState, params: PyTree, axis: Axis, extra: dict[str, Any]
    ) -> tuple[PyTree, AllreduceState]:
        weight, compression = worker_weight(name, axis, extra), None
        if optimizer is None and (on_link := extra.get("on_link")) is not None:
            on_link(estimate or mean())
        exact = functools.partial(exact_mean, axis=axis, local_size=local_size)
        # An optimizer that saw each worker's own loss would split the workers.
        shared = {key: extra[key] for key in ("value", "grad") if extra.get(key) is not None}
        if "value" in shared and not _reads_value(inner, grads, state.optimizer, params, extra):
            del shared["value"]
        if estimate is None:
            reduced, shared = weighted_mean((grads, shared), weight, axis, exact)
        else:
            reduced, compression = estimate.average(grads, state.compression, axis, weight)
            reduced = reduced if average else optax.tree.scale(axis.size, reduced)
            reduced = cast_like(reduced, promoted(grads, gradient_like(params)))
            shared = weighted_mean(shared, weight, axis, exact) if shared else {}
        if weight is not None and declared(state.optimizer, "unfinished_steps"):
            shared["loss_weight"] = exact(weight)  # A window must weigh this step alike on all.
        if extra.get("value_fn") is not None:
            shared["value_fn"] = _shared_objective(extra["value_fn"], weight, axis)
        updates, optimizer_state = inner.update(reduced, state.optimizer, params, **extra | shared)
        return updates, AllreduceState(compression, optimizer_state)

    return transformation(name, Body(init, update), axis_name, needs_params=False)


def allreduce(
    optimizer: Optimizer | None = None,
    *,
    compressor: Compressor | None = None,
    error_feedback: bool = True,
    gather: bool = False,
    local_size: int = 1,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """Average what comes in over all workers, then apply the optimizer: `x + u(mean(g))`.

    This is ordinary data parallelism. Without `optimizer` it is a link for `optax.chain`. It
    never touches the parameters, so workers that start apart stay apart. The extra argument
    `loss_weight=` weighs the workers. The optimizer sees their mean of `value=`, `grad=` and
    `value_fn=`.

    With a compressor C, each leaf is cut into one chunk a worker, and chunk j of the result is
    `C(mean_i C(g_i[chunk j]))`, the same on all workers. (`power_sgd` averages its factors
    instead.) A worker sends less than twice the compressed gradient, however many there are.

    Args:
      optimizer: makes the step u.
      compressor: one of `dj.compression`'s, or None for the exact mean.
      error_feedback: add what both compressions lost to the next gradient. The state then differs
        from worker to worker, and worker j's own chunk j, which it doesn't send, goes in exactly.
        Turn it off only for an unbiased compressor, or one of 8 bits or more.
      gather: compress once only, and send that message to each of the others: n / 2 times the
        bytes, but no second residual that makes gradients later still. On data that are alike,
        coarse compressors want that, and momentum before them:
        `chain(optimizer, allreduce(compressor=C, gather=True))`.
      local_size: the workers on each machine. They average exactly, and only the machine's mean
        is sent to other machines. With a single machine or worker, nothing is compressed.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.allreduce(optax.sgd(0.5))
    >>> dj.Workers(2).map(lambda g: tx.update(g, tx.init(g))[0])(jnp.array([1.0, 3.0])).tolist()
    [-1.0, -1.0]

    Tang et al., "DoubleSqueeze: Parallel Stochastic Gradient Descent with Double-Pass
    Error-Compensated Compression", 2019. https://arxiv.org/abs/1905.05957
    """
    local_size = integer("local_size", local_size)
    if gather and (compressor is None or local_size > 1):
        raise ValueError("gather=True needs a compressor, and can't be combined with local_size.")
    estimate: MeanOfIncrements | None = None
    if compressor is not None:
        checked_compressor(compressor)
        if gather:
            estimate = GatheredMean(compressor, decay=float(bool(error_feedback)))
        else:
            estimate = compressed_mean(compressor, bool(error_feedback), local_size)
    return mean_of_gradients("allreduce", optimizer, estimate, axis_name, local_size=local_size)

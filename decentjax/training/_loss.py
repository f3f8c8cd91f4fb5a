"""What a loss function may return."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from decentjax._trees import PyTree, cast_like, widen

#: The names that `Trainer.step` and the history of `fit` use themselves.
_TAKEN = {
    *("loss", "weight", "consensus_distance", "batch_size", "lr_scale", "steps", "examples"),
    *("dropped", "bytes_sent", "tokens", "examples_per_second", "tokens_per_second"),
}


class Loss(NamedTuple):
    """Losses with weights, such as one a token and zero for padding.

    The objective is `sum(weights * values) / sum(weights)`, over all microbatches and workers.
    Under a rule that doesn't average gradients, workers divide by the usual weight of a batch,
    which they measure now and then on a step that sends anyway.

    Attributes:
      values: losses, of shape `(examples, ...)`.
      weights: booleans or numbers from 0 up, of the shape of `values` or of its first axes. By
        default ones. They get no gradient.
      metrics: a dict of what else to report, each one number or shaped as `weights` may be. They
        are averaged with the same weights. Give a mean over the batch as its terms, or it counts
        the padding too.

    >>> loss = lambda w, x: dj.Loss((w - x) ** 2, x > 0, {"too_low": w < x})
    >>> tokens = np.array([[3.0, 3.0, 3.0], [7.0, 0.0, 0.0]])
    >>> tx = dj.allreduce(optax.sgd(0.5))
    >>> result = dj.fit(loss, 0.0, tx, tokens, workers=1, batch_size=2, steps=1)
    >>> round(result.params.item(), 3), result.history["tokens"].tolist()
    (4.0, [4.0])
    """

    values: Any
    weights: Any = None
    metrics: Mapping[str, Any] | None = None


class Extras(NamedTuple):
    """What a loss function gave beside the losses.

    For a `Loss`, `weights` and `metrics` hold each example's sums. So do the losses, but divided by
    `tokens`, the number of values an example, which keeps gradients in the range of float16.
    """

    model_state: PyTree
    weights: jax.Array | None = None
    metrics: dict[str, jax.Array] | None = None
    tokens: int = 1


def call(
    loss_fn: Callable[..., Any],
    params: PyTree,
    model_state: PyTree,
    batch: PyTree,
    key: jax.Array | None,
    mask: jax.Array,
) -> tuple[jax.Array, Extras]:
    """One loss an example, and the rest."""
    if model_state is None:
        losses, new_state = loss_fn(params, batch), None
    else:
        result = loss_fn(params, model_state, batch, key, mask)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError("With model_state, loss_fn must return (losses, model_state).")
        losses, new_state = result[0], _checked_state(result[1], model_state)
    size = len(jax.tree.leaves(batch)[0])
    if isinstance(losses, Loss):
        return _by_example(losses, size, new_state)
    if not hasattr(losses, "shape") and not isinstance(losses, float):
        raise TypeError(
            f"loss_fn must return an array of losses, got {type(losses).__name__}. To report more, "
            "return dj.Loss(losses, metrics={...})."
        )
    if jnp.shape(losses) != (size,):
        cure = "Reduce over the other axes, or return dj.Loss(losses, weights)."
        raise ValueError(
            f"loss_fn must return one loss an example, shape ({size},); got shape "
            f"{jnp.shape(losses)}. {cure if jnp.ndim(losses) else 'Drop the mean.'}"
        )
    return losses, Extras(new_state)


def _checked_state(new: PyTree, old: PyTree) -> PyTree:
    given, returned = map(jax.tree.structure, (old, new))
    if given != returned:  # type: ignore[operator]
        raise TypeError(
            "loss_fn must return a model_state of the structure it was given, "
            f"{given}; got {returned}."
        )

    def kind(leaf: Any) -> int:
        kinds = (jnp.number, jnp.inexact, jnp.complexfloating)
        return sum(jnp.issubdtype(jax.typeof(leaf).dtype, kind) for kind in kinds)

    for (path, was), now in zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True):
        if kind(now) > kind(was):
            raise TypeError(
                f"model_state{jax.tree_util.keystr(path)} starts as {was.dtype}, which can't hold "
                f"the {jax.typeof(now).dtype} that loss_fn returns. Start it as that, as in 0.0 "
                "for 0."
            )
    return cast_like(new, old)


def _by_example(loss: Loss, size: int, model_state: PyTree) -> tuple[jax.Array, Extras]:
    shape = jnp.shape(loss.values)
    if shape[:1] != (size,):
        raise ValueError(
            f"The values of a dj.Loss need a leading axis of {size} examples, got shape {shape}. "
            "Drop the mean, and don't flatten the batch."
        )
    metrics = {} if loss.metrics is None else loss.metrics
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError("The metrics of a dj.Loss must be a dict from names to arrays.")
    if name := min(_TAKEN & metrics.keys(), default=None):
        raise ValueError(f"The history has its own {name!r}. Give the metric another name.")

    def spread(name: str, part: Any) -> jax.Array:
        own = jnp.shape(part)
        if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own, shape, strict=False)):
            raise ValueError(
                f"In a dj.Loss with values of shape {shape}, {name} must have that shape or its "
                f"first axes; got {own}."
            )
        part = jnp.expand_dims(widen(jnp.asarray(part)), range(len(own), len(shape)))
        return jnp.broadcast_to(part, shape)

    weights = lax.stop_gradient(spread("weights", 1.0 if loss.weights is None else loss.weights))
    tokens = max(math.prod(shape[1:]), 1)

    def summed(values: jax.Array) -> jax.Array:
        # A value whose weight is zero may be NaN.
        weighted = jnp.where(weights != 0, values, 0) * weights
        return weighted.sum(tuple(range(1, len(shape))))

    sums = {name: summed(spread(f"metrics[{name!r}]", part)) for name, part in metrics.items()}
    extras = Extras(model_state, summed(jnp.ones_like(weights)), sums, tokens)
    return summed(widen(loss.values)) / tokens, extras

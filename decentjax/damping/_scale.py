"""The transformation that applies a damper's learning-rate scale, and its place in a chain."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import PyTree, cast_like, declared, nodes, widen
from decentjax.transforms import normalises

_EXAMPLE = "dj.neighbor_average(topo, optax.chain(optax.adamw(lr), dj.damping.scale_by_damper()))"


class ScaleByDamperState(NamedTuple):
    """The empty state of `scale_by_damper`, by which `dj.fit` knows that it is there."""

    @property
    def scales_by_damper(self) -> bool:
        return True


def scale_by_damper() -> optax.GradientTransformationExtraArgs:
    """Multiply the updates by the extra argument `lr_scale`.

    It goes right after the optimizer and inside any gossip, so that it scales the optimizer's
    update and never the mixing:
    `dj.neighbor_average(topology, optax.chain(optax.adamw(lr), scale_by_damper()))`.

    Returns:
      A link for `optax.chain`.

    >>> tx = optax.chain(optax.sgd(1.0), dj.damping.scale_by_damper())
    >>> tx.update(jnp.ones(2), tx.init(jnp.zeros(2)), lr_scale=0.25)[0].tolist()
    [-0.25, -0.25]
    """

    def init(params: PyTree) -> ScaleByDamperState:
        return ScaleByDamperState()

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, lr_scale: Any = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        if lr_scale is None:
            raise TypeError(
                "scale_by_damper needs lr_scale: call "
                "tx.update(grads, state, params, lr_scale=damper.lr_scale(damper_state))."
            )
        if jnp.ndim(lr_scale):
            raise ValueError(f"lr_scale must be one number, but has shape {jnp.shape(lr_scale)}.")
        return cast_like(jax.tree.map(lambda x: x * lr_scale, widen(updates)), updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def scales_by_damper(state: PyTree) -> bool:
    return any(declared(state, "scales_by_damper"))


def _in_sequence(node: Any) -> list[Any]:
    """The states of a `chain` or `named_chain`. Those of a `partition` run side by side."""
    if type(node) is tuple:
        return list(node)
    is_chain = isinstance(node, dict) and not all(hasattr(x, "inner_state") for x in node.values())
    return list(node.values()) if is_chain else []


def require_damper_scaling(tx: optax.GradientTransformation, params: PyTree) -> None:
    """A damper's `lr_scale` must reach the optimizer's update, and never the mixing.

    `params` are one worker's, and only their shapes are read.
    """
    # A state that has been through JAX has its dicts sorted, so look at one that has not.
    jax.eval_shape(lambda params: _check_order(tx.init(params)), params)


def _check_order(state: PyTree) -> None:
    if not scales_by_damper(state):
        raise ValueError(
            "Past its cap a damper lowers the learning rate, so the optimizer must be followed by "
            f"scale_by_damper(), as in\n    {_EXAMPLE}"
        )
    for chain in map(_in_sequence, nodes(state)):
        for i, part in enumerate(chain):
            later = chain[i + 1 :]
            if scales_by_damper(part) and normalises(later):
                raise ValueError(
                    "scale_by_damper() comes before the optimizer, which would undo it. "
                    f"Put it after, as in\n    {_EXAMPLE}"
                )
            if scales_by_damper(part) and any(hasattr(x, "scales_by_damper") for x in later):
                raise ValueError("scale_by_damper() is in the chain twice. Leave one out.")
            may_mix = declared(part, "mixes_parameters") or declared(part, "has_budget")
            if may_mix and scales_by_damper(later):
                raise ValueError(
                    "scale_by_damper() comes after the mixing in the chain, and would scale that "
                    f"too. Put it with the optimizer, as in\n    {_EXAMPLE}"
                )

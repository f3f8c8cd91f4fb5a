"""Survive a bad batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from decentjax._trees import PyTree, all_finite, per_worker_scalar
from decentjax.collectives import WORKERS, Axis, AxisName
from decentjax.transforms._transformation import Body, Transformation, transformation


class DropNonfiniteState(NamedTuple):
    #: How many of this worker's gradients were dropped.
    dropped: jax.Array

    @property
    def drops_nonfinite(self) -> bool:
        return True


def drop_nonfinite(*, axis_name: AxisName = WORKERS) -> Transformation:
    """Replace a worker's gradient by zeros if any of it is NaN or infinite, and count that.

    It goes first in the chain. The worker still takes its part in the step's communication.
    (`optax.apply_if_finite` skips the whole update on one worker alone, which around gossip
    spreads the NaN or leaves the neighbours waiting.)

    Args:
      axis_name: the worker axis.

    Returns:
      A link for `optax.chain`, whose state has the count as `dropped`.

    >>> tx = dj.drop_nonfinite()
    >>> step = dj.Workers(2).map(lambda g: tx.update(g, tx.init(g)))
    >>> grads, state = step(jnp.array([1.0, jnp.nan]))
    >>> grads.tolist(), state.dropped.tolist()
    ([1.0, 0.0], [0, 1])
    """

    def update(
        grads: PyTree, state: DropNonfiniteState, params: PyTree, axis: Axis, extra: Any
    ) -> tuple[PyTree, DropNonfiniteState]:
        finite = all_finite(grads)
        kept = jax.tree.map(lambda g: jnp.where(finite, g, jnp.zeros_like(g)), grads)
        return kept, DropNonfiniteState(state.dropped + ~finite)

    body = Body(lambda params: DropNonfiniteState(per_worker_scalar(0, jnp.int32, params)), update)
    return transformation("drop_nonfinite", body, axis_name, needs_params=False)

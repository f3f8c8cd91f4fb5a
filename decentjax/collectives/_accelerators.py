"""Steer XLA's schedule on several accelerators. Nothing here changes a result.

`make plan` shows the effect: the scratch memory of a step, and what overlaps its communication.
"""

from collections.abc import Callable

import jax
from jax import lax

from decentjax._trees import PyTree, Together, shifted
from decentjax.collectives._axis import Axis
from decentjax.collectives._control import cond
from decentjax.collectives._phases import overlaps_collectives
from decentjax.collectives._wire import buckets_of
from decentjax.topology import Topology


def gossip_beside_backward(
    shift_of: Callable[[PyTree], PyTree], tree: PyTree, topology: Topology, axis: Axis
) -> tuple[PyTree, PyTree]:
    """Gossip that runs during the backward pass. Returns the mixed tree or None, and the shift.

    Left alone, XLA receives every neighbour's copy of the model first, and holds them all until
    the gradient is there. `shift_of` must treat each leaf on its own.
    """
    if not (topology.period == 1 < topology.max_degree and overlaps_collectives(axis.devices)):
        return None, shift_of(tree)
    if not isinstance(tree, Together):
        return None, _bucket_by_bucket(shift_of, tree)
    # What travels with the parameters, such as a tracker, is mixed first and in place.
    params, *others = tree
    other_shifts = [_bucket_by_bucket(shift_of, other) for other in others]
    others, params = lax.optimization_barrier((shifted(others, other_shifts), params))
    shift = _bucket_by_bucket(shift_of, params)
    return Together((shifted(params, shift), *others)), Together((shift, *other_shifts))


def _bucket_by_bucket(function: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """`function(tree)`, where each bucket of leaves waits for the result of the one before."""
    leaves, structure = jax.tree.flatten(tree)
    results: dict[int, jax.Array] = {}
    last: dict[int, jax.Array] = {}
    for group in buckets_of(leaves).groups:
        bucket, last = lax.optimization_barrier(({i: leaves[i] for i in group}, last))
        results |= last
        last = function(bucket)
    results |= last
    return jax.tree.unflatten(structure, [results[i] for i in range(len(leaves))])


def computed_before_sending(tree: PyTree, axis: Axis) -> PyTree:
    """`tree`, computed whole before any of it is used, so that its inputs can be freed."""
    return lax.optimization_barrier(tree) if overlaps_collectives(axis.devices) else tree


def without_overlap(
    collective: Callable[[jax.Array], jax.Array], counts: jax.Array, axis: Axis
) -> jax.Array:
    """`collective(counts)`, for a small array of numbers from 0 up that larger messages wait for.

    XLA would overlap the step's work with this collective, and not with the larger ones. It
    overlaps nothing with a collective inside a branch, so this takes one that is always taken.
    """
    if not overlaps_collectives(axis.devices):
        return collective(counts)
    return cond(counts.ravel()[0] >= 0, lambda: collective(counts), lambda: counts, axis)

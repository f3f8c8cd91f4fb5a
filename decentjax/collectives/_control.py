"""Branches and loops that may hold collectives.

Unlike their `lax` counterparts they stay real branches and loops under `vmap`, pass a checked
`shard_map`, keep the byte count, and never overlap other collectives. All workers must agree on
the index or the trip count.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from decentjax._trees import PyTree
from decentjax.collectives._axis import Axis, vary_like, vary_over, varying_axes
from decentjax.collectives._meter import add_counts, as_count, metering, record, unmetered
from decentjax.collectives._order import branch_in_order

Branch = Callable[[], PyTree]


def switch(index: Any, branches: Sequence[Branch], axis: Axis | None) -> PyTree:
    """Run `branches[index]()` and no other."""
    if len(branches) == 1:
        return branches[0]()
    if not isinstance(index, jax.core.Tracer):
        return branches[int(index)]()
    varying = _varying_in_any(branches) if axis is not None and axis.is_checked() else None

    def run(branch: Branch) -> tuple[PyTree, jax.Array]:
        with metering() as meter:
            result = branch()
        if varying is not None:
            leaves, structure = jax.tree.flatten(result)
            result = jax.tree.unflatten(structure, map(vary_over, leaves, varying))
        return result, meter.count()

    index = index.astype(jnp.int32)
    result, sent = branch_in_order(
        lambda index: lax.switch(index, [functools.partial(run, branch) for branch in branches]),
        index if axis is None else axis.shared(index),
        axis,
    )
    record(sent)
    return result


def cond(predicate: Any, if_true: Branch, if_false: Branch, axis: Axis | None) -> PyTree:
    return switch(predicate, [if_false, if_true], axis)


def repeat(
    times: Any, body: Callable[[Any, PyTree], PyTree], carry: PyTree, axis: Axis | None
) -> PyTree:
    """`lax.fori_loop(0, times, body, carry)`."""
    if isinstance(times, int) and times <= 1:
        return body(0, carry) if times == 1 else carry
    if axis is not None:
        times = axis.shared(times)
        carry = _widened_carry(times, body, carry) if axis.is_checked() else carry

    def run(index: Any, state: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
        with metering() as meter:
            result = vary_like(body(index, state[0]), state[0])
        return result, add_counts(state[1], meter.count())

    start = (carry, jnp.asarray(as_count(0)))
    # The count of bytes is known only once the loop has ended, so it can stand for all leaves.
    carry, sent = branch_in_order(
        lambda times: lax.fori_loop(0, times, run, start), times, axis, operator.itemgetter(1)
    )
    record(sent)
    return carry


def _widened_carry(times: Any, body: Callable[[Any, PyTree], PyTree], carry: PyTree) -> PyTree:
    """`carry`, differing by worker wherever the loop will make it do so, and nowhere else."""
    leaves, structure = jax.tree.flatten(carry)
    leaves = [vary_over(leaf, varying_axes(times)) for leaf in leaves]
    while True:
        carry = jax.tree.unflatten(structure, leaves)
        varying = _varying_in_any([functools.partial(body, 0 * times, carry), lambda: leaves])  # noqa: B023
        if varying == [varying_axes(leaf) for leaf in leaves]:
            return carry
        leaves = list(map(vary_over, leaves, varying))


def _varying_in_any(branches: Sequence[Branch]) -> list[frozenset[Any]]:
    """For each result, the axes that it varies over in some branch."""
    found = []

    def look() -> None:
        for branch in branches:
            found.append([varying_axes(leaf) for leaf in jax.tree.leaves(branch())])

    with unmetered():
        jax.eval_shape(look)
    return [frozenset().union(*axes) for axes in zip(*found, strict=True)]

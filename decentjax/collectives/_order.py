"""Keep a branch or loop that holds collectives from overlapping other collectives, on CPUs.

XLA's CPU runtime starts the next collective as soon as such a branch has *started*. If the two
share no data, devices can reach them in different orders, pair up the wrong messages, and abort
or hang. The back end drops `optimization_barrier`, so the order is forced with real, tiny data
dependencies: a branch waits for the collectives traced before it, and later ones wait for it.

Each leaves a token for that: a False which the compiler can't know before the result is computed.
JAX doesn't say when a trace ends, so tokens are held by weak references. A trace keeps the
operands of its operations alive, and they go when it does.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import get_opaque_trace_state

from decentjax._trees import PyTree, is_key, on_cpus
from decentjax.collectives._axis import Axis, largest_under_vmap


class _Token(NamedTuple):
    trace: Any
    value: weakref.ref[Any]
    is_of_branch: bool


class _Pending(threading.local):
    """The tokens since the last branch of each trace that is under way, and that branch's own."""

    tokens: tuple[_Token, ...] = ()


_pending = _Pending()


@jax.jit
def _number_from(leaf: jax.Array) -> jax.Array:
    # JAX can't slice one entry from an array that is split along Explicit axes.
    entry = leaf.sum() if any(jax.typeof(leaf).sharding.spec) else leaf[(0,) * leaf.ndim]
    return entry.real.astype(jnp.float32)


@jax.jit
def _false_after(leaves: list[jax.Array]) -> jax.Array:
    probe = sum(map(_number_from, lax.stop_gradient(leaves)))
    # A value that differs along a vmap axis would turn the branch into a select.
    return largest_under_vmap(jnp.sin(probe) > 2)


def _leave_token(results: PyTree, is_of_branch: bool = False) -> None:
    leaves = [x for x in jax.tree.leaves(results) if isinstance(x, jax.core.Tracer)]
    leaves = [x for x in leaves if x.size and not is_key(x)]
    if not (leaves and on_cpus()):
        return
    trace, token = get_opaque_trace_state(), _false_after(leaves)
    lax.bitwise_not(token)  # As an operand, it lives as long as its trace.
    # A branch has waited for the earlier tokens of its trace, so its own stands for them.
    kept = (t for t in _pending.tokens if not (is_of_branch and t.trace == trace))
    alive = [t for t in kept if t.value() is not None]
    _pending.tokens = (*alive, _Token(trace, weakref.ref(token), is_of_branch))


def _tokens(only_of_branches: bool) -> list[jax.Array]:
    trace = get_opaque_trace_state()
    own = (t for t in _pending.tokens if t.trace == trace)
    values = (t.value() for t in own if t.is_of_branch or not only_of_branches)
    return [value for value in values if value is not None]


def precede_branches(tree: PyTree, axis: Axis) -> None:
    """Have later branches wait for `tree`, which may come from the user's own collectives."""
    if axis.devices > 1:
        _leave_token(tree)


def in_order(collective: Callable[[jax.Array], jax.Array], leaf: jax.Array) -> jax.Array:
    """`collective(leaf)`, after the last branch."""
    for token in _tokens(only_of_branches=True):
        leaf = jnp.where(token, jnp.zeros_like(leaf), leaf)
    result = collective(leaf)
    _leave_token(result)
    return result


def branch_in_order(
    run: Callable[[Any], PyTree],
    index: Any,
    axis: Axis | None,
    witness: Callable[[PyTree], PyTree] = lambda result: result,
) -> PyTree:
    """`run(index)`, where `index` picks a branch or counts the trips of a loop.

    `witness` picks a part of the result that the compiler can't know until `run` has ended.
    """
    if axis is None or axis.devices == 1:
        return run(index)
    result = run(sum(_tokens(only_of_branches=False), index))
    _leave_token(witness(result), is_of_branch=True)
    return result

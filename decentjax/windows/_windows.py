"""One-sided communication, as pure functions on mailboxes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from decentjax._trees import (
    PyTree,
    cast_like,
    per_worker_scalar,
    require_floating,
    wide_zeros,
    widen,
)
from decentjax.collectives import (
    WORKERS,
    Axis,
    AxisName,
    axis_for,
    by_row,
    checked_step,
    constant,
    neighbor_gather,
    require_topology,
    weighted,
)
from decentjax.topology import Topology
from decentjax.windows._mailboxes import layout, routes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """One worker's mailboxes: a pytree, made by `create`.

    Mailbox k belongs to the k-th of the worker's in-neighbours (over a whole period, by ascending
    rank). All workers have as many as the largest degree; those past the last in-neighbour are
    padding, never written and never counted.

    Attributes:
      mailboxes: the window's tree with a leading mailbox axis, in at least float32.
      versions: for each mailbox, how often it was written since the last update.
      topology: whose links the mailboxes stand for. Static.

    Ying et al., "BlueFog: Make Decentralized Algorithms Practical for Optimization and Deep
    Learning", 2021. https://arxiv.org/abs/2111.04287
    """

    mailboxes: PyTree
    versions: jax.Array
    topology: Topology = dataclasses.field(metadata={"static": True})


def create(tree: PyTree, topology: Topology, *, zeros: bool = False) -> Window:
    """A window whose mailboxes hold copies of this worker's own `tree`, or zeros.

    It sends nothing, so it also works outside the mapped function. A window that will be
    accumulated into should start from zeros.

    Args:
      tree: this worker's pytree of floating arrays.
      topology: gives a mailbox for each in-neighbour.
      zeros: start the mailboxes from zeros.

    Returns:
      The window.

    >>> dj.windows.create(jnp.ones(3), dj.topology.ring(8)).mailboxes.shape
    (2, 3)
    """
    slots = layout(require_topology(topology)).slots
    require_floating(tree, "A window", "Cast it, or leave it out of the tree.")
    tree = wide_zeros(widen(tree)) if zeros else widen(tree)
    mailboxes = jax.tree.map(lambda x: jnp.broadcast_to(x, (slots, *x.shape)), tree)
    return Window(mailboxes, jnp.tile(per_worker_scalar(0, jnp.int32, tree), slots), topology)


def put(
    window: Window,
    tree: PyTree,
    step: Any = None,
    *,
    send: Any = True,
    weights: Any = None,
    links: Topology | None = None,
    axis_name: AxisName = WORKERS,
) -> Window:
    """Overwrite this worker's mailbox at each out-neighbour with `tree`.

    All workers call it together.

    Args:
      window: this worker's window.
      tree: this worker's value, shaped as for `create`.
      step: picks the round of time-varying links. May be traced; all workers must agree.
      send: whether this worker sends: one boolean, or one for each out-neighbour, padded like
        `window.versions`. May be traced. Where it is false the mailbox keeps its old value, but
        the bytes still travel, since a compiled step has fixed messages.
      weights: multiplies what is sent: one number, or one for each out-neighbour. May be traced.
      links: send only along this topology's links, which saves the others' bytes. They must be
        links of the window's topology. Its weights are not used.
      axis_name: the worker axis.

    Returns:
      This worker's window, with what has arrived.

    >>> def exchange(x):
    ...     window = dj.windows.create(x, dj.topology.ring(3), zeros=True)
    ...     return dj.windows.put(window, x, send=dj.rank() != 2).mailboxes
    >>> dj.Workers(3).map(exchange)(jnp.array([1.0, 2.0, 3.0])).tolist()
    [[2.0, 0.0], [1.0, 0.0], [1.0, 2.0]]
    """
    return _store(window, *_push(window, tree, step, send, weights, links, axis_name))


def accumulate(
    window: Window,
    tree: PyTree,
    step: Any = None,
    *,
    send: Any = True,
    weights: Any = None,
    links: Topology | None = None,
    axis_name: AxisName = WORKERS,
) -> Window:
    """Add `tree` to this worker's mailbox at each out-neighbour.

    Args:
      window: this worker's window.
      tree: what to add.
      step: as for `put`.
      send: as for `put`.
      weights: as for `put`.
      links: as for `put`.
      axis_name: the worker axis.

    Returns:
      This worker's window, with what has arrived.

    >>> def add(x):
    ...     window = dj.windows.create(x, dj.topology.ring(2))
    ...     return dj.windows.accumulate(window, x, weights=0.5).mailboxes
    >>> dj.Workers(2).map(add)(jnp.array([2.0, 4.0])).tolist()
    [[4.0], [5.0]]
    """
    values, written = _push(window, tree, step, send, weights, links, axis_name)
    return _store(window, jax.tree.map(jnp.add, window.mailboxes, values), written)


def get(
    window: Window,
    tree: PyTree,
    step: Any = None,
    *,
    fetch: Any = True,
    weights: Any = None,
    links: Topology | None = None,
    axis_name: AxisName = WORKERS,
) -> Window:
    """Copy the in-neighbours' `tree` into this worker's mailboxes.

    It is `put` with the choice on the receiver's side.

    Args:
      window: this worker's window.
      tree: what this worker shows to the others.
      step: as for `put`.
      fetch: whether to copy: one boolean, or one for each mailbox. May be traced.
      weights: multiplies what is copied: one number, or one for each mailbox. May be traced.
      links: as for `put`.
      axis_name: the worker axis.

    Returns:
      This worker's window, with what has arrived.

    >>> def fetch(x):
    ...     window = dj.windows.create(x, dj.topology.ring(2), zeros=True)
    ...     return dj.windows.get(window, x, fetch=dj.rank() == 0).mailboxes
    >>> dj.Workers(2).map(fetch)(jnp.array([1.0, 2.0])).tolist()
    [[2.0], [0.0]]
    """
    values, arrived = _push(window, tree, step, True, None, links, axis_name)
    if weights is not None:
        values = _scaled(values, _per_link("weights", weights, window))
    return _store(window, values, arrived & _per_link("fetch", fetch, window).astype(bool))


def update(
    window: Window,
    tree: PyTree,
    step: Any = None,
    *,
    weights: Any = None,
    axis_name: AxisName = WORKERS,
) -> tuple[PyTree, Window]:
    """Average `tree` with the mailboxes, whatever their age: `W[i, i] x + sum_j W[i, j] box[j]`.

    It sends nothing.

    Args:
      window: this worker's window.
      tree: x, this worker's value.
      step: picks `W`, a round of the window's topology.
      weights: replaces this worker's row of `W`, and may be traced: its own weight, then one for
        each mailbox.
      axis_name: the worker axis.

    Returns:
      The average, and the window with its versions back at 0.

    >>> def average(x):
    ...     window = dj.windows.put(dj.windows.create(x, dj.topology.ring(2)), x)
    ...     return dj.windows.update(window, x)[0]
    >>> dj.Workers(2).map(average)(jnp.array([1.0, 3.0])).tolist()
    [2.0, 2.0]
    """
    axis, tree = _checked(window, tree, axis_name)
    boxes = layout(window.topology)
    keeps_equal = weights is None and window.topology.is_row_stochastic
    keeps_equal = keeps_equal and bool(boxes.weights[..., 0].all())
    if weights is None:
        table = constant(boxes.weights)
        weights = table[checked_step(step, window.topology) % len(table), axis.rank()]
    weights = jnp.asarray(weights)
    if weights.shape != (1 + boxes.slots,):
        raise ValueError(
            f"weights must have shape ({1 + boxes.slots},): this worker's own weight, then one "
            f"for each mailbox. Got {weights.shape}."
        )
    theirs = jnp.where(jnp.asarray(boxes.place)[axis.rank()] >= 0, weights[1:], 0)

    def combine(own: jax.Array, mailboxes: jax.Array) -> jax.Array:
        if keeps_equal:
            return own + weighted(theirs, mailboxes - own).sum(0)
        return weights[0].astype(own.dtype) * own + weighted(theirs, mailboxes).sum(0)

    result = cast_like(jax.tree.map(combine, widen(tree), window.mailboxes), tree)
    return result, dataclasses.replace(window, versions=jnp.zeros_like(window.versions))


def update_then_collect(
    window: Window, tree: PyTree, *, axis_name: AxisName = WORKERS
) -> tuple[PyTree, Window]:
    """`tree` plus the sum of the mailboxes, and the window emptied. It sends nothing.

    With `accumulate`, no mass is lost or counted twice, however seldom a worker collects.

    Args:
      window: this worker's window.
      tree: this worker's value.
      axis_name: the worker axis.

    Returns:
      The sum, and the window with zeros in its mailboxes.

    >>> def collect(x):
    ...     window = dj.windows.put(dj.windows.create(x, dj.topology.ring(2)), x)
    ...     return dj.windows.update_then_collect(window, x)[0]
    >>> dj.Workers(2).map(collect)(jnp.array([1.0, 3.0])).tolist()
    [4.0, 4.0]
    """
    ones = jnp.ones(1 + layout(_require_window(window).topology).slots)
    result, window = update(window, tree, weights=ones, axis_name=axis_name)
    return result, dataclasses.replace(window, mailboxes=wide_zeros(window.mailboxes))


def _require_window(window: Any) -> Window:
    if not isinstance(window, Window):
        raise TypeError(
            f"window must come from dj.windows.create, got {type(window).__name__}. Note that "
            "update and update_then_collect return a pair: the result, then the window."
        )
    return window


def _checked(window: Window, tree: PyTree, axis_name: AxisName) -> tuple[Axis, PyTree]:
    axis = axis_for(_require_window(window).topology, axis_name)
    require_floating(tree, "A window", "Cast it, or leave it out of the tree.")
    tree = jax.tree.map(jnp.asarray, tree)
    given = jax.tree.map(lambda x: x.shape, tree)
    expected = jax.tree.map(lambda x: x.shape[1:], window.mailboxes)
    if given != expected:
        raise ValueError(
            f"The window was created for shapes {expected}, but got {given}. Create a window for "
            "each tree, from one worker's value of it."
        )
    return axis, tree


def _per_link(name: str, value: Any, window: Window) -> jax.Array:
    value, slots = jnp.asarray(value), layout(window.topology).slots
    if value.shape not in ((), (slots,)):
        raise ValueError(
            f"{name} must be a scalar or have shape ({slots},): an entry for each neighbour, by "
            f"ascending rank, padded to the largest degree. Got {value.shape}."
        )
    return value


def _scaled(values: PyTree, factors: jax.Array) -> PyTree:
    return jax.tree.map(lambda x: by_row(factors.astype(x.dtype), x) * x, values)


def _push(
    window: Window,
    tree: PyTree,
    step: Any,
    send: Any,
    weights: Any,
    links: Topology | None,
    axis_name: AxisName,
) -> tuple[PyTree, jax.Array]:
    """What the in-neighbours send, laid out by mailbox, and which mailboxes it is meant for."""
    axis, tree = _checked(window, tree, axis_name)
    links = window.topology if links is None else require_topology(links)
    step = checked_step(step, links)
    row = jnp.asarray(routes(window.topology, links))[step % links.period, axis.rank()]
    written = row >= 0
    if links.max_degree == 0:
        return window.mailboxes, written
    flags = None if send is True else _per_link("send", send, window).astype(bool)
    factors = None if weights is None else _per_link("weights", weights, window)
    arrived = neighbor_gather((tree, flags, factors), links, step, fill=0, axis_name=axis)
    values, flags, factors = jax.tree.map(lambda x: x[jnp.maximum(row, 0)], arrived)

    def for_me(choices: jax.Array) -> jax.Array:
        if choices.ndim == 1:
            return choices
        place = jnp.asarray(layout(window.topology).place)[axis.rank()]
        return choices[jnp.arange(len(place)), jnp.maximum(place, 0)]

    values = cast_like(values, window.mailboxes)
    if factors is not None:
        values = _scaled(values, for_me(factors))
    return values, written if flags is None else written & for_me(flags)


def _store(window: Window, values: PyTree, written: jax.Array) -> Window:
    mailboxes = jax.tree.map(
        lambda new, old: jnp.where(by_row(written, old), new, old), values, window.mailboxes
    )
    return Window(mailboxes, window.versions + written, window.topology)

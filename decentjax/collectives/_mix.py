"""Collectives along the edges of a topology."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from decentjax._checks import traceable_integer
from decentjax._trees import PyTree, cast_like, require_floating, widen
from decentjax.collectives._axis import WORKERS, Axis, AxisName, model_is_sharded, resolve
from decentjax.collectives._exchange import Inbox, Term, by_row, constant, difference, exchange
from decentjax.collectives._plan import position
from decentjax.collectives._scatter import gather_chunks, scatter_mean
from decentjax.collectives._steady import steady_mean
from decentjax.topology import Topology


def require_topology(topology: Any) -> Topology:
    if not isinstance(topology, Topology):
        raise TypeError(
            f"topology must be a Topology such as dj.topology.ring(8), got "
            f"{type(topology).__name__}. dj.topology.from_matrix makes one from a matrix."
        )
    return topology


def axis_for(topology: Topology, axis_name: AxisName) -> Axis:
    """Resolve `axis_name`, and check that it has as many workers as the topology."""
    size, axis = require_topology(topology).size, resolve(axis_name)
    if size != axis.size:
        raise ValueError(
            f"The topology has {size} workers, but the mapped function runs {axis.size}. "
            f"Build the topology for {axis.size}, or run {size}: dj.Workers({size}), or "
            f"workers={size} in fit."
        )
    return axis


def checked_step(step: Any, topology: Topology) -> Any:
    """Only a static topology can do without a step."""
    if step is None:
        if topology.period > 1:
            raise ValueError(
                f"{topology.name} changes from step to step, but no step was given. Pass step=, or "
                "use dj.mixers.gossip(topology), which counts its rounds."
            )
        return 0
    return traceable_integer("step", step, 0)


def checked_row(name: str, weights: Any, topology: Topology) -> jax.Array:
    weights = jnp.asarray(weights)
    if weights.shape != (1 + topology.max_degree,):
        raise ValueError(
            f"{name} must have shape ({1 + topology.max_degree},): this worker's own weight, "
            f"then one for each in-neighbour, padded to max_degree. Got {weights.shape}."
        )
    return weights


def mix(
    tree: PyTree,
    topology: Topology,
    step: Any = None,
    *,
    weights: Any = None,
    axis_name: AxisName = WORKERS,
) -> PyTree:
    """Average with the in-neighbours: `x_new[i] = sum_j W[i, j] x[j]`.

    Args:
      tree: this worker's pytree of floating arrays. Sums are taken in at least float32.
      topology: gives `W`.
      step: picks the round of a time-varying topology. May be traced; all workers must agree.
        A static topology needs none.
      weights: replaces this worker's row of `W`, and may be traced. It has
        `1 + topology.max_degree` entries: the worker's own weight, then one for each of
        `topology.in_neighbors(rank, step)`. Entries past those are ignored.
      axis_name: the worker axis.

    Returns:
      The average, in the dtypes of `tree`.

    >>> ring = dj.topology.ring(4, "forward")
    >>> dj.Workers(4).map(lambda x: dj.mix(x, ring))(jnp.arange(4.0)).tolist()
    [1.5, 0.5, 1.5, 2.5]
    """
    axis, step = axis_for(topology, axis_name), checked_step(step, topology)
    require_floating(tree, "mix", "Cast it, or leave it out of the tree.")
    tree = jax.tree.map(jnp.asarray, tree)
    if weights is not None:
        weights = checked_row("weights", weights, topology)
    elif topology.local_size == topology.size > 1:
        return axis.vary(steady_mean(tree, axis))
    elif topology.local_size > 1 and not model_is_sharded():
        # Each worker of a machine carries one chunk of its mean, so that it leaves only once.
        within, across = axis.within(topology.local_size), axis.across(topology.local_size)
        chunks = mix(scatter_mean(tree, within), topology.machine_topology, step, axis_name=across)
        return gather_chunks(chunks, tree, within)

    def read(inbox: Inbox) -> PyTree:
        # Differences leave equal values as they are. They lose digits only for a worker that
        # keeps nothing of its own.
        if weights is None and topology.is_row_stochastic and inbox.plan.self_weight.all():
            return cast_like(optax.tree.add(widen(tree), inbox.sum_over_links(difference)), tree)
        return cast_like(inbox.weighted_sum(weights), tree)

    return exchange(tree, topology, step, axis, read)


def sum_over_links(
    tree: PyTree,
    topology: Topology,
    step: Any,
    axis: Axis,
    *,
    term: Term = difference,
    weights: jax.Array | None = None,
    decode: Callable[[PyTree], PyTree] | None = None,
) -> PyTree:
    """The sum over the in-neighbours of `W[i, j] term(x[j], x[i])`, in at least float32.

    By default that is `Wx - x`, but exactly 0 at consensus. `weights` has one for each
    in-neighbour. With `decode`, `tree` is a payload that crosses as it is, and x is `decode(tree)`.
    """

    def read(inbox: Inbox) -> PyTree:
        return (inbox.decoded(decode) if decode else inbox).sum_over_links(term, weights)

    return exchange(tree, topology, step, axis, read)


def neighbor_gather(
    tree: PyTree,
    topology: Topology,
    step: Any = None,
    *,
    fill: Any = None,
    axis_name: AxisName = WORKERS,
) -> PyTree:
    """The in-neighbours' values of `tree`, on a new leading axis of `topology.max_degree`.

    Row k is from `topology.in_neighbors(rank, step)[k]`.

    Args:
      tree: this worker's pytree.
      topology: gives the links. Its weights are not used.
      step: picks the round of a time-varying topology, as in `mix`.
      fill: the value of the rows past a worker's last neighbour, which `neighbors(...).mask` tells
        from data. It is required if some worker has fewer than `max_degree` in some round.
      axis_name: the worker axis.

    Returns:
      A tree like `tree`, with that axis before each leaf's own.

    >>> ring = dj.topology.ring(4)
    >>> dj.Workers(4).map(lambda x: dj.neighbor_gather(x, ring))(jnp.arange(4)).tolist()
    [[1, 3], [0, 2], [1, 3], [0, 2]]
    """
    axis, step = axis_for(topology, axis_name), checked_step(step, topology)
    if fill is None and (_rows(topology)[0] < 0).any():
        raise ValueError(
            f"On {topology.name} some workers have fewer than {topology.max_degree} in-neighbours, "
            "so some rows would hold no data. Say what they hold, as in fill=0, and leave them out "
            "of a mean with dj.neighbors(topology, step).mask."
        )
    rows = exchange(tree, topology, step, axis, lambda inbox: inbox.stacked(topology.max_degree))
    if fill is None or (isinstance(fill, int) and fill == 0):
        return rows
    mask = neighbors(topology, step, axis_name=axis).mask
    return jax.tree.map(lambda x: jnp.where(by_row(mask, x), x, fill), rows)


class Neighbors(NamedTuple):
    """A worker's in-neighbours by ascending rank, in arrays of length `max_degree`."""

    #: The padding has -1.
    ranks: jax.Array
    #: `W[i, j]` for each, and 0 for the padding.
    weights: jax.Array
    #: True for a neighbour, and False for the padding.
    mask: jax.Array


def neighbors(topology: Topology, step: Any = None, *, axis_name: AxisName = WORKERS) -> Neighbors:
    """This worker's in-neighbours, inside a step. It sends nothing.

    Args:
      topology: gives the links and their weights.
      step: picks the round of a time-varying topology, as in `mix`.
      axis_name: the worker axis.

    Returns:
      `ranks`, `weights` and `mask`, each with an entry for each row of `neighbor_gather`. The
      padding has rank -1, weight 0 and mask False.

    >>> star = dj.topology.star(3)
    >>> dj.Workers(3).map(lambda _: dj.neighbors(star).ranks)(jnp.zeros(3)).tolist()
    [[1, 2], [0, -1], [0, -1]]
    """
    axis, step = axis_for(topology, axis_name), checked_step(step, topology)
    ranks, weights = (
        constant(table)[step % topology.period, axis.rank()] for table in _rows(topology)
    )
    return Neighbors(ranks, weights, ranks >= 0)


@functools.lru_cache(maxsize=64)
def _rows(topology: Topology) -> tuple[np.ndarray, np.ndarray]:
    """The in-neighbours' ranks and weights, as [round, worker, neighbour]."""
    shape = (topology.period, topology.size, topology.max_degree)
    ranks, weights = np.full(shape, -1, np.int32), np.zeros(shape)
    for step in range(topology.period):
        matrix = topology.sparse(step).tocoo()
        between = matrix.row != matrix.col
        target = matrix.row[between]
        at = step, target, position(target)
        ranks[at], weights[at] = matrix.col[between], matrix.data[between]
    return ranks, weights

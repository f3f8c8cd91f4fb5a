"""Neighbor averaging through mailboxes, with missing and late messages."""

from typing import Any

from decentjax.collectives import WORKERS, AxisName, require_topology
from decentjax.mixers import Period, checked_period, mailboxes
from decentjax.topology import Topology
from decentjax.transforms._gossip import gossip_rule
from decentjax.transforms._transformation import (
    Optimizer,
    Transformation,
)


def win_put(
    topology: Topology,
    optimizer: Optimizer,
    *,
    every: int = 1,
    send: Any = True,
    delay: Any = 0,
    max_delay: int | None = None,
    links: Topology | None = None,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """Put the parameters in the neighbours' mailboxes, and average with what one's own hold.

        x = W[i, i] x + sum_j W[i, j] mailbox[j] + u

    The optimizer sees the average as its parameters. By default all mailboxes are fresh, and this
    is `neighbor_average(..., mode="adapt_with_combine")`. A worker that doesn't send leaves its
    last value there; before its first message, a mailbox holds its owner's starting parameters.

    A compiled step is synchronous: this models stragglers, reproducibly, and doesn't outrun them.
    For that, see `dj.BackgroundAverage`. Stale values don't preserve the workers' mean.

    `send` and `delay` are each one value, one a worker, a table `[step, worker]` that repeats, or
    a function of the traced `(step, rank)`. These steps count exchanges, from 0.

    Args:
      topology: gives `W`, and the mailboxes.
      optimizer: makes the local step u.
      every: exchange on steps `every`, 2 `every`, ...; the others are local and send nothing.
      send: whether a worker sends. It saves no bytes: a compiled step has fixed messages.
      delay: a worker sends its parameters of this many exchanges ago.
      max_delay: how many old copies to keep. Needed if `delay` is a function, whose values are
        clipped to it.
      links: send only along this topology's links, such as `one_peer(topology)`, which does save
        bytes. The average still takes in all mailboxes.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> in_turns = [[True, False], [False, True]]
    >>> tx = dj.win_put(dj.topology.ring(2), optax.sgd(1.0), send=in_turns)
    >>> step = dj.Workers(2).map(lambda x: x + tx.update(0 * x, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 4.0])).tolist()
    [0.0, 2.0]

    Ying et al., "BlueFog: Make Decentralized Algorithms Practical for Optimization and Deep
    Learning", 2021. https://arxiv.org/abs/2111.04287
    """
    period = Period(checked_period("every", every))
    mixer = mailboxes(require_topology(topology), period, send, delay, max_delay, links)
    return gossip_rule("win_put", mixer, optimizer, "adapt_with_combine", axis_name=axis_name)

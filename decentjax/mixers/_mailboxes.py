"""Gossip through mailboxes, with missing and late messages."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from decentjax import windows
from decentjax._checks import integer, warn
from decentjax._trees import PyTree, displacement, select, wide_zeros, widen
from decentjax.collectives import axis_for, neighbors, require_topology, sum_over_links
from decentjax.mixers._every import Period
from decentjax.mixers._gossip import Gossip, traits_on
from decentjax.mixers._mixer import Mixer, Route, Traits
from decentjax.mixers._round import Mixed, Round
from decentjax.topology import Topology
from decentjax.windows import layout, routes

#: Each unit of delay is a copy of the parameters.
_LONGEST_DELAY = 10_000
#: More mailboxes than this get a warning if most of them are padding.
_MANY_MAILBOXES = 32


class Mail(NamedTuple):
    #: The last values that each in-neighbour sent, laid out as in a `Window`. None if every
    #: exchange overwrites them all.
    mailboxes: PyTree
    #: This worker's values at its last exchanges, newest first; None without a delay.
    history: PyTree
    #: Until this is set, the next step fills both with its values. None if neither is kept.
    filled: jax.Array | None

    @property
    def rebuilt_on_resize(self) -> tuple[str, ...]:
        return self._fields

    def rebased(self) -> "Mail":
        return self._replace(filled=optax.tree.zeros_like(self.filled))


@dataclasses.dataclass(frozen=True, repr=False)
class Mailboxes(Mixer):
    topology: Topology
    period: Period
    #: These two are functions of the exchange and the rank.
    send: Callable[..., Any]
    delay: Callable[..., Any]
    depth: int
    #: None if every worker always sends on every link.
    links: Topology | None

    def __repr__(self) -> str:
        return f"the mailboxes of {self.topology.name}"

    @property
    def traits(self) -> Traits:
        return traits_on(self.topology)

    def memory(self, tree: PyTree) -> Mail:
        boxes = None if self.links is None else windows.create(tree, self.topology).mailboxes
        history = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.depth, *x.shape)), tree)
        filled = jnp.zeros((), bool) if self.depth or self.links is not None else None
        return Mail(boxes, history if self.depth else None, filled)

    def mix(self, tree: PyTree, mail: Mail, round_: Round) -> tuple[Mixed, Mail]:
        round_.refuse(self, "mix_active", "mix_weights")
        topology, axis = self.topology, axis_for(self.topology, round_.axis)

        def exchange(number: jax.Array, carry: tuple[PyTree, Mail]) -> tuple[PyTree, Mail]:
            sent, mail = tree, carry[1]
            if self.depth:
                age = jnp.clip(self.delay(number, axis.rank()), 0, self.depth)
                copies = jax.tree.map(lambda x, old: jnp.concat([x[None], old]), tree, mail.history)
                sent = jax.tree.map(lambda x: x[age], copies)
                mail = mail._replace(history=jax.tree.map(lambda x: x[:-1], copies))
            if self.links is None:
                given = neighbors(topology, number, axis_name=axis).weights.sum()
                shift = sum_over_links(sent, topology, number, axis)
                return optax.tree.add_scale(shift, given, displacement(tree, sent)), mail
            window = dataclasses.replace(windows.create(tree, topology), mailboxes=mail.mailboxes)
            sends = self.send(number, axis.rank())
            window = windows.put(window, sent, number, send=sends, links=self.links, axis_name=axis)
            mixed, window = windows.update(window, widen(tree), number, axis_name=axis)
            return displacement(tree, mixed), mail._replace(mailboxes=window.mailboxes)

        if mail.filled is not None:
            mail = select(mail.filled, mail, self.memory(tree))
            mail = mail._replace(filled=jnp.ones_like(mail.filled))
        shift, mail = self.period.run(round_.number, exchange, (wide_zeros(tree), mail), axis)
        return Mixed(tree, shift=shift), mail

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        return [Route(Gossip(self.links or self.topology)).slowed(self.period.steps)]


def _table(name: str, value: Any, n: int, kinds: str, what: str) -> np.ndarray:
    """`value` as [exchange, worker]."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be known before the step is traced, or be a function of (step, rank). "
            f"Under optax.inject_hyperparams, list it: static_args=({name!r},)."
        )
    table = np.asarray(value)
    if table.dtype.kind not in kinds:
        raise TypeError(f"{name} must be {what}, or a function of (step, rank); got {value!r}.")
    if table.ndim > 2 or table.shape[-1:] not in ((), (n,)) or table.size == 0:
        raise ValueError(
            f"{name} must be one value, one a worker (shape ({n},)) or a row of those for each "
            f"step (shape (period, {n})); got shape {table.shape}."
        )
    return np.atleast_2d(table)


def _look_up(table: np.ndarray) -> Callable[[jax.Array, jax.Array], Any]:
    if table.size == 1:
        return lambda step, rank: table.item()
    return lambda step, rank: jnp.asarray(table)[step % len(table), rank]


def _delays(delay: Any, max_delay: int | None, n: int) -> tuple[Callable[..., Any], int]:
    if callable(delay):
        if max_delay is None:
            raise ValueError("delay is a function, so pass max_delay=: it sizes the state.")
        return delay, integer("max_delay", max_delay, 0, _LONGEST_DELAY)
    table = _table("delay", delay, n, "iu", "integers")
    integer("delay", table.min(), 0)
    longest = integer("delay", table.max(), 0, _LONGEST_DELAY)
    depth = (
        longest if max_delay is None else integer("max_delay", max_delay, longest, _LONGEST_DELAY)
    )
    return _look_up(table), depth


def _unwritten(topology: Topology, links: Topology, sends: np.ndarray) -> str | None:
    """Words for a mailbox that stays unwritten, if `sends[exchange, worker]` leaves one so."""
    n, boxes = topology.size, layout(topology)
    # Row a of one cycle meets row b of another if a and b agree modulo the lengths' gcd.
    common = math.gcd(len(sends), links.period)
    speaks: Any = np.broadcast_to(sends, (len(sends), n)).reshape(-1, common, n).any(0)
    routed: Any = (routes(topology, links) >= 0).reshape(-1, common, n, boxes.slots).any(0)
    receivers, senders = np.divmod(boxes.links, n)
    missed = np.flatnonzero(~(routed[:, boxes.place >= 0] & speaks[:, senders]).any(0))
    if not missed.size:
        return None
    return (
        f"worker {senders[missed[0]]} never writes to worker {receivers[missed[0]]}'s mailbox, "
        "which holds that worker near its starting parameters for ever"
    )


def mailboxes(
    topology: Topology, period: Period, send: Any, delay: Any, max_delay: Any, links: Any
) -> Mixer:
    """The mixer of `win_put`, which describes the arguments."""
    keeps_mail = not (send is True and links is None)
    links = topology if links is None else require_topology(links)
    if fault := _unwritten(topology, links, np.ones((1, 1), bool)):
        raise ValueError(
            f"With these links, {fault}. Use every link of the topology in some round, as "
            "dj.topology.one_peer(topology) does."
        )
    if not callable(send):
        table = _table("send", send, topology.size, "biu", "booleans")
        if not np.isin(table, (0, 1)).all():
            raise ValueError(f"send says for each worker whether it sends; got {send!r}.")
        if fault := _unwritten(topology, links, table.astype(bool)):
            raise ValueError(f"With this send, {fault}. Let every worker send in some round.")
        send = _look_up(table.astype(bool))
    delay, depth = _delays(delay, max_delay, topology.size)
    boxes = layout(topology)
    if keeps_mail and boxes.slots > max(_MANY_MAILBOXES, 4 * len(boxes.links) / topology.size):
        warn(
            f"win_put: with send= or links=, every worker of {topology.name} keeps {boxes.slots} "
            "copies of the model, as many as the largest degree. Use a graph of even degree, or "
            "dj.neighbor_average with mix_active=, which keeps none."
        )

    return Mailboxes(topology, period, send, delay, depth, links if keeps_mail else None)

"""Mixers that average along the links of a graph."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from decentjax._checks import integer, warn
from decentjax._trees import PyTree, all_finite, widen
from decentjax.collectives import (
    axis_for,
    checked_row,
    constant,
    difference,
    gossip_beside_backward,
    model_is_sharded,
    neighbor_gather,
    neighbors,
    require_topology,
    sum_over_links,
)
from decentjax.compression import Compressor
from decentjax.mixers._mean import Hierarchical, Mean
from decentjax.mixers._mixer import Mixer, Route, Traits, Wrapper, checked_mixer
from decentjax.mixers._round import Mixed, Round
from decentjax.mixers._settings import setting
from decentjax.topology import Topology

#: A row of `mix_weights` whose sum is this close to 1 is taken to sum to 1.
_TOLERANCE = 1e-6


def traits_on(topology: Topology) -> Traits:
    return Traits(
        keeps_mean=topology.is_column_stochastic,
        symmetric=topology.is_symmetric,
        keeps_agreement=topology.is_row_stochastic,
        static=topology.period == 1,
        topologies=(topology,),
    )


def link_weights(who: Mixer, topology: Topology, round_: Round) -> jax.Array | None:
    """The in-neighbours' weights in this round, or None if they are the topology's own."""
    axis = axis_for(topology, round_.axis)
    if round_.weights is None and round_.active is None and not round_.failures:
        return None
    if not topology.is_row_stochastic and round_.weights is None:
        round_.refuse(who, "mix_active", "unreliable")
    links = neighbors(topology, round_.number, axis_name=axis)
    weights = links.weights
    if round_.weights is not None:
        weights = jnp.where(links.mask, checked_row("mix_weights", round_.weights, topology)[1:], 0)
    if round_.active is not None:
        if not topology.is_symmetric:
            warn(
                f"mix_active doesn't keep the workers' mean under {who!r}, whose graph is not "
                "symmetric. Use one such as ring(n) or base_graph(n)."
            )
        weights *= (round_.active > 0) * neighbor_gather(
            round_.active, topology, round_.number, fill=0, axis_name=axis
        )
    return weights * jax.vmap(round_.link_works)(links.ranks) if round_.failures else weights


def with_surplus(shift: PyTree, tree: PyTree, topology: Topology, round_: Round) -> PyTree:
    """Add `(row sum - 1) x`: weighted differences are `Wx - x` only for a row that sums to 1."""
    if round_.weights is not None:
        row = checked_row("mix_weights", round_.weights, topology)
        real = neighbors(topology, round_.number, axis_name=round_.axis).mask
        surplus = row[0] + jnp.where(real, row[1:], 0).sum() - 1
        surplus = jnp.where(abs(surplus) <= _TOLERANCE, 0, surplus)
        surplus = surplus if round_.active is None else surplus * (round_.active > 0)
    elif topology.is_row_stochastic:
        return shift
    else:
        surplus = constant(_net_inflow(topology))[
            round_.number % topology.period, round_.axis.rank()
        ]
    return jax.tree.map(lambda s, x: s + surplus.astype(s.dtype) * x, shift, widen(tree))


@functools.lru_cache(maxsize=64)
def _net_inflow(topology: Topology) -> np.ndarray:
    """[round, worker]. A column that sums to 1 only roughly loses or makes no mass for that."""
    rounds = [topology.sparse(step) for step in range(topology.period)]
    rows, columns = (np.stack([matrix.sum(axis=i) for matrix in rounds]) for i in (1, 0))
    return rows - np.where(abs(columns - 1) > np.finfo(np.float32).eps, columns, 1)


@dataclasses.dataclass(frozen=True, repr=False)
class Gossip(Mixer):
    topology: Topology

    def __repr__(self) -> str:
        return f"gossip({self.topology.name})"

    def __reduce__(self) -> tuple[Any, ...]:
        return gossip, (self.topology,)

    @property
    def traits(self) -> Traits:
        return traits_on(self.topology)._replace(equalizes=self.topology.local_size > 1)

    def mix(self, tree: PyTree, memory: None, round_: Round) -> tuple[Mixed, None]:
        topology = self.topology
        axis_for(topology, round_.axis)
        if topology.local_size > 1 and round_.weights is None:
            if topology.local_size == topology.size:
                return Mean().mix(tree, memory, round_)
            # Chunks are flat, and flattening a sharded leaf gathers it.
            if not model_is_sharded() or round_.active is not None or round_.failures:
                machines = Hierarchical(Gossip(topology.machine_topology), topology.local_size)
                return machines.mix(tree, memory, round_)
        weights = link_weights(self, topology, round_)

        def shift_of(part: PyTree) -> PyTree:
            pull = sum_over_links(part, topology, round_.number, round_.axis, weights=weights)
            return with_surplus(pull, part, topology, round_)

        if not round_.overlaps_backward:
            return Mixed(tree, shift=shift_of(tree)), None
        value, shift = gossip_beside_backward(shift_of, tree, topology, round_.axis)
        return Mixed(tree, value=value, shift=shift), None

    def compressed(self, compressor: Compressor, consensus_rate: Any) -> Mixer:
        from decentjax.mixers._compressed import compressed_gossip

        return compressed_gossip(self.topology, compressor, consensus_rate)


@dataclasses.dataclass(frozen=True, repr=False)
class Clipped(Mixer):
    topology: Topology
    radius: Any

    def __repr__(self) -> str:
        return f"clipped({self.topology.name}, {self.radius})"

    def __reduce__(self) -> tuple[Any, ...]:
        return clipped, (self.topology, self.radius)

    @property
    def traits(self) -> Traits:
        # Among honest workers a symmetric graph keeps the mean, but a liar moves it at every step.
        keeps_mean = None if self.topology.is_symmetric else False
        return traits_on(self.topology)._replace(keeps_mean=keeps_mean)

    def mix(self, tree: PyTree, memory: None, round_: Round) -> tuple[Mixed, None]:
        def clip(theirs: PyTree, own: PyTree) -> PyTree:
            offset = difference(theirs, own)
            usable = all_finite(offset)
            offset = jax.tree.map(lambda x: jnp.where(usable, x, 0), offset)
            squared = optax.tree.norm(offset, squared=True)
            far = squared > self.radius**2
            scale = jnp.where(far, self.radius / jnp.sqrt(jnp.where(far, squared, 1)), 1)
            return jax.tree.map(lambda x: scale.astype(x.dtype) * x, offset)

        topology = self.topology
        weights = link_weights(self, topology, round_)
        shift = sum_over_links(
            tree, topology, round_.number, round_.axis, term=clip, weights=weights
        )
        return Mixed(tree, shift=with_surplus(shift, tree, topology, round_)), None

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        return None  # A neighbour who lies about its second moments could stall or wreck training.


@dataclasses.dataclass(frozen=True, repr=False)
class Unreliable(Wrapper):
    inner: Mixer
    probability: Any
    seed: int

    def __repr__(self) -> str:
        return f"unreliable({self.inner!r}, {self.probability})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(unreliable, self.inner, self.probability, seed=self.seed), ()

    @property
    def traits(self) -> Traits:
        inner = self.inner.traits
        return inner._replace(keeps_mean=inner.symmetric and inner.keeps_mean, static=False)

    def mix(self, tree: PyTree, memory: Any, round_: Round) -> tuple[Mixed, Any]:
        key = jax.random.key(self.seed, impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, len(round_.failures)), round_.number)
        failures = (*round_.failures, (key, self.probability))
        return self.inner.mix(tree, memory, round_._replace(failures=failures))


def as_mixer(mixer: Any) -> Mixer:
    """Wherever a rule takes a mixer, a topology stands for gossip on it."""
    if isinstance(mixer, Mixer):
        return mixer
    try:
        return gossip(mixer)
    except TypeError as error:
        raise TypeError(f"{error} A mixer from dj.mixers will do too.") from None


def gossip(topology: Topology) -> Mixer:
    """Average with the in-neighbours. The shift is `Wx - x`.

    It is summed as weighted differences, so it is exactly zero where the workers agree. On a
    topology of which only the columns sum to 1, such as `dj.topology.column_stochastic` gives, it
    is inflow minus outflow: what a push-sum needs.

    Args:
      topology: gives `W`. A time-varying one advances once a round.

    Returns:
      A mixer.

    >>> mixer = dj.mixers.gossip(dj.topology.ring(4, "forward"))
    >>> dj.Workers(4).map(lambda x: mixer(x, mixer.init(x))[0])(jnp.arange(4.0)).tolist()
    [1.5, 0.5, 1.5, 2.5]
    """
    return Gossip(require_topology(topology))


def clipped(topology: Topology, radius: float) -> Mixer:
    """Gossip that withstands neighbours who lie or send NaN.

    The shift is `sum_j W[i, j] clip(x[j] - x[i])`, where `clip` shortens a difference to `radius`,
    in the norm over the whole tree. One that is not finite counts as zero. So a neighbour can pull
    a worker by at most its weight times `radius` a round.

    Args:
      topology: gives `W`, whose rows must sum to 1.
      radius: about the distance between honest neighbours. Less slows their mixing down.

    Returns:
      A mixer.

    >>> mixer = dj.mixers.clipped(dj.topology.ring(2), 1.0)
    >>> dj.Workers(2).map(lambda x: mixer(x, mixer.init(x))[0])(jnp.array([0.0, 64.0])).tolist()
    [0.5, 63.5]

    He, Karimireddy and Jaggi, "Byzantine-Robust Decentralized Learning via ClippedGossip", 2022.
    https://arxiv.org/abs/2202.01545
    """
    if not require_topology(topology).is_row_stochastic:
        raise ValueError("clipped needs a topology whose rows sum to 1.")
    return Clipped(topology, setting("radius", radius, 0, exclusive=True))


def unreliable(mixer: Mixer, probability: float, *, seed: int = 0) -> Mixer:
    """Let each link of `mixer` fail, afresh in each round. A lost link's weight goes to self.

    A link fails both ways at once, so a symmetric round keeps the workers' mean. Under `mean`, a
    worker whose link fails sits the round out. Under `hierarchical`, the links between machines
    fail. This models a network, reproducibly: the bytes still travel.

    Args:
      mixer: gossip or a mean, alone or wrapped.
      probability: of each link's failing.
      seed: for the failures.

    Returns:
      A mixer.

    >>> mixer = dj.mixers.unreliable(dj.mixers.gossip(dj.topology.ring(8)), 0.2)
    >>> mixer.keeps_mean
    True
    """
    probability, seed = setting("probability", probability, 0, 1), integer("seed", seed, 0)
    return Unreliable(checked_mixer(mixer), probability, seed)

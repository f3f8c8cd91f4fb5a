"""Mixers that average along the links of a graph."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from decentjax._checks import integer
from decentjax._trees import PyTree, all_finite, widen
from decentjax.collectives import (
    axis_for,
    checked_row,
    constant,
    difference,
    has_phases,
    in_turn,
    model_is_sharded,
    neighbor_gather,
    neighbors,
    require_topology,
    sum_over_links,
)
from decentjax.compression import Compressor
from decentjax.mixers._mean import Hierarchical, Mean
from decentjax.mixers._mixer import BuiltIn, Mixer, Round, Together, Traits, checked_mixer, move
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


def link_weights(who: Mixer, topology: Topology, this: Round) -> jax.Array | None:
    """The in-neighbours' weights in this round, or None if they are the topology's own."""
    axis = axis_for(topology, this.axis)
    if this.weights is None and this.active is None and not this.failures:
        return None
    if not topology.is_row_stochastic and this.weights is None:
        this.refuse(who, "mix_active=", "unreliable")
    links = neighbors(topology, this.turn, axis_name=axis)
    weights = links.weights
    if this.weights is not None:
        weights = jnp.where(links.mask, checked_row("mix_weights", this.weights, topology)[1:], 0)
    if this.active is not None:
        if not topology.is_symmetric:
            warnings.warn(
                f"mix_active doesn't keep the workers' mean under {who!r}, whose graph is not "
                "symmetric. Use one such as ring(n) or base_graph(n).",
                stacklevel=1,
            )
        weights *= (this.active > 0) * neighbor_gather(
            this.active, topology, this.turn, axis_name=axis
        )
    return weights * jax.vmap(this.works)(links.ranks) if this.failures else weights


def with_surplus(shift: PyTree, tree: PyTree, topology: Topology, this: Round) -> PyTree:
    """Weighted differences are `Wx - x` only for a row that sums to 1. Add what else it has."""
    if this.weights is not None:
        row = checked_row("mix_weights", this.weights, topology)
        real = neighbors(topology, this.turn, axis_name=this.axis).mask
        surplus = row[0] + jnp.where(real, row[1:], 0).sum() - 1
        surplus = jnp.where(abs(surplus) <= _TOLERANCE, 0, surplus)
        surplus = surplus if this.active is None else surplus * (this.active > 0)
    elif topology.is_row_stochastic:
        return shift
    else:
        surplus = constant(_net_inflow(topology))[this.turn % topology.period, this.axis.rank()]
    return jax.tree.map(lambda s, x: s + surplus.astype(s.dtype) * x, shift, widen(tree))


@functools.lru_cache(maxsize=64)
def _net_inflow(topology: Topology) -> np.ndarray:
    """[round, worker]. A column that sums to 1 only roughly loses or makes no mass for that."""
    rounds = [topology.sparse(step) for step in range(topology.period)]
    rows, columns = (np.stack([matrix.sum(axis=i) for matrix in rounds]) for i in (1, 0))
    return rows - np.where(abs(columns - 1) > np.finfo(np.float32).eps, columns, 1)


@dataclasses.dataclass(frozen=True, repr=False)
class Gossip(BuiltIn):
    topology: Topology

    def __repr__(self) -> str:
        return f"gossip({self.topology.name})"

    @property
    def _traits(self) -> Traits:
        return traits_on(self.topology)._replace(equalizes=self.topology.local_size > 1)

    def _apply(self, tree: PyTree, memory: None, this: Round) -> tuple[PyTree, None]:
        topology = self.topology
        axis_for(topology, this.axis)
        if topology.local_size > 1 and this.weights is None:
            if topology.local_size == topology.size:
                return Mean()._apply(tree, memory, this)
            # Chunks are flat, and flattening a sharded leaf gathers it.
            if not model_is_sharded() or this.active is not None or this.failures:
                machines = Hierarchical(Gossip(topology.machine_topology), topology.local_size)
                return machines._apply(tree, memory, this)
        weights = link_weights(self, topology, this)

        def pull(part: PyTree) -> PyTree:
            return sum_over_links(part, topology, this.turn, this.axis, weights=weights)

        shift = in_turn(pull, tree) if this.ahead and self._piles_up(this) else pull(tree)
        return this.result(tree, with_surplus(shift, tree, topology, this)), None

    def _piles_up(self, this: Round) -> bool:
        """An accelerator holds what each neighbour sends until the gradient comes."""
        topology = self.topology
        return topology.period == 1 < topology.max_degree and has_phases(this.axis.devices)

    def _compressed(self, compressor: Compressor, rate: Any) -> Mixer:
        from decentjax.mixers._compressed import compressed_gossip

        return compressed_gossip(self.topology, compressor, rate)


def move_with(
    mixer: Mixer, params: PyTree, other: PyTree, memory: Any, this: Round
) -> tuple[PyTree, PyTree, PyTree, Any]:
    """`move` of `Together((params, other))`: both mixed trees, the way of `params`, the memory.

    Where much would pile up, and the result is the same, `other` is mixed first, in place.
    """
    this = this._replace(ahead=True)
    if isinstance(mixer, Gossip) and mixer._piles_up(this) and this.active is None:
        other, params = jax.lax.optimization_barrier((move(mixer, other, None, this)[0], params))
        mixed, shift, _ = move(mixer, params, None, this)
    else:
        (mixed, other), (shift, _), memory = move(mixer, Together((params, other)), memory, this)
    return mixed, other, shift, memory


@dataclasses.dataclass(frozen=True, repr=False)
class Clipped(BuiltIn):
    topology: Topology
    radius: Any

    def __repr__(self) -> str:
        return f"clipped({self.topology.name}, {self.radius})"

    @property
    def _traits(self) -> Traits:
        # Among honest workers a symmetric graph keeps the mean, but a liar moves it at every step.
        keeps_mean = None if self.topology.is_symmetric else False
        return traits_on(self.topology)._replace(keeps_mean=keeps_mean)

    def _apply(self, tree: PyTree, memory: None, this: Round) -> tuple[PyTree, None]:
        def clip(theirs: PyTree, own: PyTree) -> PyTree:
            offset = difference(theirs, own)
            usable = all_finite(offset)
            offset = jax.tree.map(lambda x: jnp.where(usable, x, 0), offset)
            squared = optax.tree.norm(offset, squared=True)
            far = squared > self.radius**2
            scale = jnp.where(far, self.radius / jnp.sqrt(jnp.where(far, squared, 1)), 1)
            return jax.tree.map(lambda x: scale.astype(x.dtype) * x, offset)

        topology = self.topology
        weights = link_weights(self, topology, this)
        shift = sum_over_links(tree, topology, this.turn, this.axis, term=clip, weights=weights)
        return this.result(tree, with_surplus(shift, tree, topology, this)), None


@dataclasses.dataclass(frozen=True, repr=False)
class Unreliable(BuiltIn):
    mixer: Mixer
    probability: Any
    seed: int

    def __repr__(self) -> str:
        return f"unreliable({self.mixer!r}, {self.probability})"

    @property
    def _traits(self) -> Traits:
        inner = self.mixer._traits
        return inner._replace(keeps_mean=inner.symmetric and inner.keeps_mean, static=False)

    def _memory(self, tree: PyTree) -> Any:
        return self.mixer._memory(tree)

    def _apply(self, tree: PyTree, memory: Any, this: Round) -> tuple[PyTree, Any]:
        key = jax.random.key(self.seed, impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, len(this.failures)), this.turn)
        failures = (*this.failures, (key, self.probability))
        return self.mixer._apply(tree, memory, this._replace(failures=failures))

    def _due(self, turn: Any, memory: Any) -> Any:
        return self.mixer._due(turn, memory)

    def _compressed(self, compressor: Compressor, rate: Any) -> Mixer:
        return dataclasses.replace(self, mixer=self.mixer._compressed(compressor, rate))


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

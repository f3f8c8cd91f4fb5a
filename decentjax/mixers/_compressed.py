"""Gossip and means that send the compressed change of a public copy."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from decentjax._checks import warn
from decentjax._trees import PyTree, cast_like, nbytes, select, wide_zeros, widen
from decentjax.collectives import (
    by_row,
    cond,
    model_is_sharded,
    neighbor_gather,
    neighbors,
    steady_mean,
    sum_over_links,
    weighted,
)
from decentjax.compression import (
    Codec,
    Compressor,
    checked_compressor,
    compression_ratio,
    require_contraction,
    round_key,
)
from decentjax.mixers._gossip import Gossip, as_mixer, gossip, link_weights, traits_on, with_surplus
from decentjax.mixers._increments import CompressionState
from decentjax.mixers._low_rank import compressed_mean
from decentjax.mixers._mean import mean
from decentjax.mixers._mixer import Mixer, Route, Traits, checked_mixer
from decentjax.mixers._round import Mixed, Round
from decentjax.mixers._settings import setting
from decentjax.topology import Topology

#: A consensus rate above this many times the compressor's fidelity gets a warning.
_RISKY_RATE = 2
#: Copies for more rounds than this get a warning. Past this degree they are kept as a sum.
_MANY_COPIES = 8
#: A tree smaller than this is a toy, and gets no warning if compression doesn't shrink it.
_TOY_BYTES = 1024


class Published(NamedTuple):
    """The copies of one round. A time-varying graph has them for each round, on a leading axis."""

    #: The copy p of this worker's values that its neighbours know. Without `pull`, a leading axis
    #: holds that, and then the in-neighbours' copies.
    public: PyTree
    #: `Wp - p`: all that a worker needs of its neighbours' copies, if their weights never change.
    pull: PyTree
    #: A hash of the topology. Copies that were made for another start again from zeros. None if
    #: there is only one for a number of workers, and -1 if it is not on record.
    graph: Any

    @property
    def rebuilt_on_resize(self) -> tuple[str, ...]:
        return () if self.graph is None else self._fields


@dataclasses.dataclass(frozen=True, repr=False)
class CompressedGossip(Mixer):
    topology: Topology
    compressor: Compressor
    #: None for the compressor's fidelity on each leaf.
    rate: Any = None
    #: Keep two copies whatever the degree. Then rounding errors add up in the pull.
    summed: bool = True

    def __repr__(self) -> str:
        return f"compressed(gossip({self.topology.name}), {self.compressor!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        build = functools.partial(compressed, consensus_rate=self.rate)
        return build, (gossip(self.topology), self.compressor)

    @property
    def traits(self) -> Traits:
        traits = traits_on(self.topology)._replace(exact=False, fidelity=self.compressor.fidelity)
        return traits._replace(keeps_mean=None) if self.summed and traits.keeps_mean else traits

    @property
    def _graph(self) -> int:
        return hash(self.topology) % 2**31

    def memory(self, tree: PyTree) -> Published:
        def stacked(part: PyTree, count: int) -> PyTree:
            return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), part)

        topology, graph = self.topology, jnp.asarray(self._graph, jnp.int32)
        if self.summed:
            copies = Published(wide_zeros(tree), wide_zeros(tree), graph)
        else:
            copies = Published(stacked(wide_zeros(tree), 1 + topology.max_degree), None, graph)
        return copies if topology.period == 1 else stacked(copies, topology.period)

    def mix(self, tree: PyTree, memory: Published, round_: Round) -> tuple[Mixed, Published]:
        period = self.topology.period
        number = round_.axis.shared(round_.number % period)
        copies = memory if period == 1 else jax.tree.map(lambda x: x[number], memory)
        fits = (copies.graph == self._graph) | (copies.graph < 0)
        copies = select(fits, copies, optax.tree.zeros_like(copies))
        if self.summed:
            round_.refuse(self, "mix_active", "mix_weights", "unreliable")
            copies = self.publish(optax.tree.sub(widen(tree), copies.public), copies, round_)
            pull = copies.pull
        else:
            copies, pull = self._link_by_link(widen(tree), copies, round_)
        copies = copies._replace(graph=jnp.full_like(copies.graph, self._graph))
        if period > 1:
            copies = jax.tree.map(lambda old, new: old.at[number].set(new), memory, copies)
        shift = jax.tree.map(lambda x: self._rate_for(x) * x, pull)
        return Mixed(tree, shift=with_surplus(shift, tree, self.topology, round_)), copies

    def _rate_for(self, leaf: jax.Array) -> Any:
        return self.compressor.fidelity_for(leaf.shape) if self.rate is None else self.rate

    def _encode(self, change: PyTree, round_: Round) -> tuple[Codec, PyTree, bool]:
        """The codec, the message, and whether sending that costs less than mixing exactly."""
        codec, topology = Codec(self.compressor, change, model_is_sharded()), self.topology
        # All workers draw alike, so that equal leaves stay equal.
        message = codec.encode(change, round_key(self.compressor, round_.number))
        local, links = topology.local_size, topology.machine_topology.max_degree
        exact = nbytes(change) * (2 * (local - 1) + links) / local
        saves = nbytes(message) * topology.max_degree < exact
        if not saves and exact and nbytes(change) >= _TOY_BYTES:
            cure = "Use a compressor that shrinks these leaves."
            if local > 1:
                cure = (
                    "Compress between the machines only, with dj.mixers.hierarchical(compressed("
                    "gossip(machines), compressor), local_size), or use compressed(mean(), ...)."
                )
            warn(f"{self!r} saves no bytes over exact values. {cure}")
        return codec, message, saves

    def publish(self, change: PyTree, copies: Published, round_: Round) -> Published:
        """Move the public copy by the compressed `change`, and the neighbours' summed pull too."""
        topology = self.topology
        link_weights(self, topology, round_)
        codec, message, saves = self._encode(change, round_)
        change = codec.decode(message)
        if saves or topology.local_size == 1:
            decode = codec.decode_joined
            heard = sum_over_links(message, topology, round_.number, round_.axis, decode=decode)
            heard = codec.split(heard)
        else:
            heard = Gossip(topology).mix(change, None, round_._replace(wants_value=False))[0].shift
        public, pull = optax.tree.add((copies.public, copies.pull), (change, heard))
        return copies._replace(public=public, pull=pull)

    def _link_by_link(
        self, tree: PyTree, copies: Published, round_: Round
    ) -> tuple[Published, PyTree]:
        """The new copies, and the pull, which is made afresh from them and so never drifts."""
        topology, axis = self.topology, round_.axis
        links = neighbors(topology, round_.number, axis_name=axis)
        weights = link_weights(self, topology, round_)
        weights = links.weights if weights is None else weights
        change = jax.tree.map(lambda x, p: x - p[0], tree, copies.public)
        if round_.active is not None:
            change = select(round_.active > 0, change, wide_zeros(change))
        codec, message, _ = self._encode(change, round_)
        heard = neighbor_gather(message, topology, round_.number, fill=0, axis_name=axis)
        # Decoded as one array, so that a copy gets the same bits at both ends of its link.
        messages = jax.tree.map(lambda own, rest: jnp.concat([own[None], rest]), message, heard)
        changes = jax.vmap(codec.decode, axis_size=1 + topology.max_degree)(messages)
        real = jnp.append(True, links.mask)
        public = jax.tree.map(
            lambda p, x: p + jnp.where(by_row(real, x), x, 0), copies.public, changes
        )
        pull = jax.tree.map(lambda p: weighted(weights, p[1:] - p[0]).sum(0), public)
        return copies._replace(public=public), pull

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        return [Route(Gossip(self.topology), compression_ratio(self.compressor, params))]


class Averaged(NamedTuple):
    #: The last mean, if `known`.
    public: PyTree
    known: jax.Array
    compression: CompressionState

    @property
    def rebuilt_on_resize(self) -> tuple[str, ...]:
        return self._fields

    def rebased(self) -> "Averaged":
        return self._replace(known=jnp.zeros_like(self.known))


@dataclasses.dataclass(frozen=True, repr=False)
class CompressedAverage(Mixer):
    """An exact mean once, and then the mean of the increments from the last one."""

    compressor: Compressor

    def __post_init__(self) -> None:
        require_contraction(self.compressor)

    @property
    def _increments(self) -> Mixer:
        return compressed_mean(self.compressor)

    def __repr__(self) -> str:
        return f"compressed(mean(), {self.compressor!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return compressed, (mean(), self.compressor)

    @property
    def traits(self) -> Traits:
        return self._increments.traits

    def memory(self, tree: PyTree) -> Averaged:
        return Averaged(wide_zeros(tree), jnp.zeros((), bool), self._increments.memory(tree))

    def mix(self, tree: PyTree, memory: Averaged, round_: Round) -> tuple[Mixed, Averaged]:
        round_.refuse(self, "mix_active", "mix_weights", "unreliable")
        public, known, compression = memory

        def from_last() -> tuple[PyTree, CompressionState]:
            mixed, new = self._increments.mix(
                widen(tree), compression, round_._replace(near=public)
            )
            return cast_like((mixed.value, new), (public, compression))

        def first() -> tuple[PyTree, CompressionState]:
            return cast_like(steady_mean(tree, round_.axis), public), compression

        value, new = cond(known, from_last, first, round_.axis)
        return Mixed(tree, value=value), Averaged(value, jnp.ones_like(known), new)

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        return self._increments.routes(params, workers, number)


def compressed_gossip(
    topology: Topology, compressor: Compressor, rate: Any, *, summed: bool = False
) -> CompressedGossip:
    require_contraction(compressor)
    if not topology.is_row_stochastic:
        raise ValueError(
            f"compressed needs a topology whose rows sum to 1, but only the columns of "
            f"{topology.name} do."
        )
    if topology.period > _MANY_COPIES:
        warn(
            f"compressed keeps copies of the model for each of the {topology.period} rounds of "
            f"{topology.name}, which takes much memory. Use a graph with a short period, such as "
            "base_graph(n) or a static one."
        )
    summed = summed or topology.local_size > 1 or topology.max_degree > _MANY_COPIES
    return CompressedGossip(topology, compressor, rate, summed)


def with_compressor(graph: Any, compressor: Compressor, rate: Any = None) -> Mixer:
    """The mixer of a rule that takes a topology and a compressor.

    On a topology it is CHOCO's form with two buffers. That lets rounding move the mean, which
    these rules bear, since they don't add up their shifts.
    """
    if isinstance(graph, Topology):
        return compressed_gossip(graph, compressor, rate, summed=True)
    return as_mixer(graph).compressed(compressor, rate)


def checked_rate(name: str, rate: Any, compressor: Compressor) -> Any:
    if rate is None:
        return None
    rate = setting("consensus_rate", rate, 0, 1, exclusive=True)
    if isinstance(rate, float) and rate > _RISKY_RATE * compressor.fidelity:
        warn(
            f"{name}: consensus_rate={rate:g} may diverge with {compressor!r}. If the workers "
            "drift apart, lower it, or leave it out to get one that suits the compressor."
        )
    return rate


def compressed(
    mixer: Mixer, compressor: Compressor, *, consensus_rate: float | None = None
) -> Mixer:
    """Send only the compressed change of a public copy p of the values.

    Over gossip this is CHOCO: `p += C(x - p)` from zeros, and the shift is
    `consensus_rate (Wp - p)`. What C loses stays in `x - p` and is sent later. A worker keeps its
    own copy and each in-neighbour's, for each round of the topology's period.

    Over `mean`, the copy is the last mean. The first round is exact, and later ones average
    `x - p` as a compressed `allreduce` does, with error feedback.

    This is for parameters. For gradients, use `dj.allreduce(compressor=...)`.

    Args:
      mixer: gossip or a mean, alone or wrapped. In `hierarchical`, only what leaves a machine is
        compressed.
      compressor: C, applied to each leaf.
      consensus_rate: for gossip, in (0, 1]. The coarser the compressor, the smaller it must be.
        By default it is `compressor.fidelity`.

    Returns:
      A mixer.

    >>> m = dj.mixers
    >>> mixer = m.compressed(m.gossip(dj.topology.ring(2)), dj.compression.bfloat16())
    >>> dj.Workers(2).map(lambda x: mixer(x, mixer.init(x))[0])(jnp.array([0.0, 4.0])).tolist()
    [2.0, 2.0]

    Koloskova, Stich and Jaggi, "Decentralized Stochastic Optimization and Gossip Algorithms with
    Compressed Communication", 2019. https://arxiv.org/abs/1902.00340
    """
    rate = checked_rate("compressed", consensus_rate, checked_compressor(compressor))
    return checked_mixer(mixer).compressed(compressor, rate)

"""The mixer of Bagua's low-precision decentralized SGD."""

import dataclasses
from typing import Any

import optax

from decentjax._trees import PyTree, displacement, wide_zeros, widen
from decentjax.collectives import (
    axis_for,
    cond,
    gather_chunks,
    scatter_mean,
    sum_over_links,
)
from decentjax.compression import (
    Compressor,
    compression_ratio,
)
from decentjax.mixers._compressed import CompressedGossip, Published
from decentjax.mixers._gossip import Gossip
from decentjax.mixers._mean import machines, own_chunk
from decentjax.mixers._mixer import Mixer, Route, Traits
from decentjax.mixers._round import Mixed, Round
from decentjax.topology import Topology, hierarchical


@dataclasses.dataclass(frozen=True, repr=False)
class Replicas(Mixer):
    """Machines go to their public copy, `p += C(x - p + Wp - p)`, and drop what C loses.

    The first round sends the round's `start` in full, as the first copy.
    """

    machines: Topology
    compressor: Compressor
    local_size: int

    traits = Traits(keeps_mean=False, exact=False)

    def __repr__(self) -> str:
        return "low_precision_decentralized"

    def memory(self, tree: PyTree) -> Published:
        return Published(*(wide_zeros(own_chunk(tree, self.local_size)) for _ in range(2)), None)  # type: ignore[call-arg]

    def mix(self, tree: PyTree, memory: Published, round_: Round) -> tuple[Mixed, Published]:
        round_.refuse(self, "mix_active", "mix_weights")
        graph, local_size = self.machines, self.local_size
        within, across = machines(
            axis_for(hierarchical(graph, local_size), round_.axis), local_size
        )

        def share(part: PyTree) -> PyTree:
            return widen(part) if local_size == 1 else scatter_mean(widen(part), within, flat=True)

        def introduce() -> Published:
            public = share(round_.start)
            return Published(public, sum_over_links(public, graph, 0, across), None)

        target = share(tree)
        if graph.size > 1:
            memory = cond(round_.number == 0, introduce, lambda: memory, round_.axis)
            change = optax.tree.add(optax.tree.sub(target, memory.public), memory.pull)
            gossip = CompressedGossip(graph, self.compressor)
            memory = gossip.publish(change, memory, round_._replace(axis=across))
            target = memory.public
        target = target if local_size == 1 else gather_chunks(target, tree, within, flat=True)
        return Mixed(tree, shift=displacement(tree, target)), memory

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        exact = Gossip(hierarchical(self.machines, self.local_size))
        return [Route(exact, compression_ratio(self.compressor, params))]

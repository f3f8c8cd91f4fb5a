"""Gossip with compressed messages."""

from decentjax import mixers
from decentjax.collectives import WORKERS, AxisName
from decentjax.compression import Compressor, checked_compressor
from decentjax.mixers import Mixer
from decentjax.topology import Topology
from decentjax.transforms._gossip import gossip_rule
from decentjax.transforms._transformation import (
    Optimizer,
    Transformation,
)


def choco(
    topology: Topology | Mixer,
    optimizer: Optimizer,
    compressor: Compressor,
    *,
    consensus_rate: float | None = None,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """CHOCO-SGD: gossip that sends only the compressed change of a public copy p.

    `x += u; p += C(x - p); x += consensus_rate (Wp - p)`, with p from zeros. What C loses stays
    in `x - p` and is sent later. Gossip keeps the workers' mean, from any start. On a topology the
    state is two copies of the parameters for each round of its period, whatever the degree. On a
    mixer this is `neighbor_average(dj.mixers.compressed(mixer, compressor), optimizer)`.

    Args:
      topology: a topology, which gives `W`, or a mixer.
      optimizer: makes the local step u.
      compressor: C, applied to each leaf.
      consensus_rate: in (0, 1]. The coarser the compressor, the smaller it must be. By default it
        is `compressor.fidelity`; for `power_sgd`, the rank over each matrix's shorter side.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.choco(dj.topology.ring(2), optax.sgd(1.0), dj.compression.bfloat16())
    >>> step = dj.Workers(2).map(lambda x, g: x + tx.update(g, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 4.0]), jnp.array([1.0, 1.0])).tolist()
    [1.0, 1.0]

    Koloskova, Stich and Jaggi, "Decentralized Stochastic Optimization and Gossip Algorithms with
    Compressed Communication", 2019. https://arxiv.org/abs/1902.00340
    """
    rate = mixers.checked_rate("choco", consensus_rate, checked_compressor(compressor))
    mixer = mixers.with_compressor(topology, compressor, rate)
    return gossip_rule("choco", mixer, optimizer, "adapt_then_combine", axis_name=axis_name)

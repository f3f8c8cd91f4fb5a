"""Bagua's ByteGrad and its two decentralized algorithms."""

from decentjax import mixers
from decentjax._checks import choice, integer
from decentjax.collectives import (
    WORKERS,
    AxisName,
)
from decentjax.compression import minmax_uint8
from decentjax.mixers import checked_period, require_whole_machines
from decentjax.topology import complete, from_matrix, hierarchical, ring, shift_one
from decentjax.transforms._allreduce import mean_of_gradients
from decentjax.transforms._gossip import gossip_rule
from decentjax.transforms._transformation import (
    Optimizer,
    Transformation,
)

PEERS = {"all": complete, "shift_one": shift_one}


def bytegrad(
    optimizer: Optimizer | None = None,
    *,
    average: bool = True,
    local_size: int = 1,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """Bagua's ByteGrad: allreduce in 8 bits, without error feedback.

    Each leaf is cut into one chunk a worker, and chunk j of the gradient becomes `Q(mean_i
    Q(g_i[chunk j]))`, where Q is `dj.compression.minmax_uint8`.

    Args:
      optimizer: makes the step. Without it, this is a link for `optax.chain`.
      average: if false, give the sum.
      local_size: as in `allreduce`.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.bytegrad(optax.sgd(0.5))
    >>> dj.Workers(2).map(lambda g: tx.update(g, tx.init(g))[0])(jnp.array([1.0, 3.0])).tolist()
    [-1.0, -1.0]

    Gan et al., "BAGUA: Scaling up Distributed Learning with System Relaxations", 2021.
    https://arxiv.org/abs/2107.01499
    """
    estimate = mixers.compressed_mean(minmax_uint8(), False, integer("local_size", local_size))
    return mean_of_gradients("bytegrad", optimizer, estimate, axis_name, average=bool(average))


def decentralized(
    n: int,
    optimizer: Optimizer,
    *,
    peers: str = "all",
    interval: int = 1,
    local_size: int = 1,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """Bagua's decentralized SGD: `Wx + u`, the gradient being taken at the unmixed x.

    Args:
      n: the number of workers.
      optimizer: makes the local step u.
      peers: "all" averages all workers. "shift_one" averages pairs, as `dj.topology.shift_one`.
      interval: mix on the first step and on every `interval`-th after it.
      local_size: the workers on each machine. They average exactly, and the peers are machines.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.decentralized(2, optax.sgd(1.0), peers="shift_one")
    >>> step = dj.Workers(2).map(lambda x, g: x + tx.update(g, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 4.0]), jnp.array([1.0, -1.0])).tolist()
    [1.0, 3.0]

    Gan et al., "BAGUA: Scaling up Distributed Learning with System Relaxations", 2021.
    https://arxiv.org/abs/2107.01499
    """
    n, local_size = integer("n", n), integer("local_size", local_size)
    count, interval = require_whole_machines(n, local_size), checked_period("interval", interval)
    if choice("peers", peers, PEERS) == "shift_one" and count > 1 and count % 2:
        raise ValueError(
            f'peers="shift_one" makes pairs, so n / local_size must be even; got {count}. Use '
            'peers="all", or dj.neighbor_average with dj.topology.base_graph(n).'
        )
    mixer = mixers.every(mixers.gossip(hierarchical(PEERS[peers](count), local_size)), interval)
    options = {"first_count": interval - 1, "axis_name": axis_name}
    return gossip_rule("decentralized", mixer, optimizer, "adapt_with_combine", **options)


def low_precision_decentralized(
    n: int,
    optimizer: Optimizer,
    *,
    interval: int = 1,
    local_size: int = 1,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """Bagua's 8-bit gossip on a ring: send only the change of the last published parameters p.

    `x += u; p += Q(x - p + Wp - p); x = p`, where Q is `dj.compression.minmax_uint8` and W gives a
    third each to a worker, its left and its right. The first step also sends the starting
    parameters in full, so that workers may start apart.

    Args:
      n: the number of workers.
      optimizer: makes the local step u.
      interval: as in `decentralized`.
      local_size: as in `decentralized`.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.low_precision_decentralized(3, optax.sgd(1.0))
    >>> step = dj.Workers(3).map(lambda x, g: x + tx.update(g, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 3.0, 6.0]), jnp.ones(3)).tolist()
    [2.0, 2.0, 2.0]

    Tang et al., "Communication Compression for Decentralized Training", 2018.
    https://arxiv.org/abs/1803.06443
    """
    n, local_size = integer("n", n), integer("local_size", local_size)
    count, interval = require_whole_machines(n, local_size), checked_period("interval", interval)
    # Of two, each is both the left and the right of the other.
    graph = from_matrix([[1 / 3, 2 / 3], [2 / 3, 1 / 3]]) if count == 2 else ring(count)
    mixer = mixers.every(mixers.Replicas(graph, minmax_uint8(), local_size), interval, offset=1)
    name, mode = "low_precision_decentralized", "adapt_then_combine"
    return gossip_rule(name, mixer, optimizer, mode, needs=None, axis_name=axis_name)

"""Every algorithm by name, for command lines and configuration files."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

from decentjax import compression, mixers
from decentjax import topology as graphs
from decentjax._checks import choice, integer
from decentjax.collectives import WORKERS, AxisName, require_topology
from decentjax.mixers import Mixer, require_whole_machines
from decentjax.topology import Topology
from decentjax.transforms._adam import accum_adam
from decentjax.transforms._allreduce import allreduce
from decentjax.transforms._auto import planning
from decentjax.transforms._bagua import bytegrad, decentralized, low_precision_decentralized
from decentjax.transforms._choco import choco
from decentjax.transforms._decoupled import decoupled_momentum
from decentjax.transforms._diffusion import exact_diffusion
from decentjax.transforms._diloco import noloco, sparse_loco, streaming_diloco
from decentjax.transforms._gossip import consensus_penalty, neighbor_average
from decentjax.transforms._local import local_sgd
from decentjax.transforms._push import push_diging, push_sum
from decentjax.transforms._qadam import qadam
from decentjax.transforms._quasi_global import quasi_global_momentum
from decentjax.transforms._sharing import kept_local
from decentjax.transforms._tracking import gradient_tracking
from decentjax.transforms._transformation import Optimizer, Transformation, checked_optimizer
from decentjax.transforms._win_put import win_put

#: `build(n, optimizer, **options)`.
_Build = Callable[..., Transformation]

#: The builders that need only the number of workers.
_TOPOLOGIES: dict[str, Callable[[int], Topology]] = {
    build.__name__: build
    for build in (
        graphs.ring,
        graphs.exponential,
        graphs.symmetric_exponential,
        graphs.hypercube,
        graphs.star,
        graphs.complete,
        graphs.one_peer_exponential,
        graphs.shift_one,
        graphs.base_graph,
    )
}


def _topology(topology: Topology | str, n: int, members: str = "workers") -> Any:
    if isinstance(topology, Mixer):
        return topology
    if isinstance(topology, str):
        return _TOPOLOGIES[choice("topology", topology, _TOPOLOGIES)](n)
    if require_topology(topology).size != n:
        raise ValueError(f"The topology has size {topology.size}, but there are {n} {members}.")
    return topology


def _global(rule: Callable[..., Transformation], **defaults: Any) -> _Build:
    return lambda n, optimizer, **options: rule(optimizer, **defaults | options)


def _gossip(rule: Callable[..., Transformation], graph: str, **defaults: Any) -> _Build:
    def build(
        n: int, optimizer: Any, *, topology: Topology | str = graph, **options: Any
    ) -> Transformation:
        return rule(_topology(topology, n), optimizer, **defaults | options)

    return build


def _local(
    n: int, optimizer: Any, *, every: int = 8, topology: Topology | str | None = None, **rest: Any
) -> Transformation:
    graph = None if topology is None else _topology(topology, n)
    return local_sgd(optimizer, every, topology=graph, **rest)


def _penalized(topology: Topology, optimizer: Any, **options: Any) -> Transformation:
    return optax.chain(consensus_penalty(topology, **options), checked_optimizer(optimizer))


def _parameter_allreduce(n: int, optimizer: Any, **options: Any) -> Transformation:
    options.setdefault("mode", "adapt_with_combine")
    return neighbor_average(graphs.complete(n), optimizer, **options)


def _hierarchical(
    n: int,
    optimizer: Any,
    *,
    topology: Topology | str = "exponential",
    local_size: int | None = None,
    **options: Any,
) -> Transformation:
    if local_size is None:
        local_size = max(1, n // jax.process_count())
    machines = require_whole_machines(n, integer("local_size", local_size))
    between = _topology(topology, machines, "machines")
    nest: Any = mixers.hierarchical if isinstance(between, Mixer) else graphs.hierarchical
    options.setdefault("mode", "adapt_with_combine")
    return neighbor_average(nest(between, local_size), optimizer, **options)


def _accum_adam(
    topology: Topology, rate: Any, *, axis_name: AxisName = WORKERS, **options: Any
) -> Transformation:
    adam = accum_adam(rate, **options)
    return neighbor_average(topology, adam, mode="adapt_with_combine", axis_name=axis_name)


def _noloco(n: int, optimizer: Any, *, topology: Any = None, **options: Any) -> Transformation:
    graph = graphs.random_matchings(n, 16) if topology is None else _topology(topology, n)
    return noloco(graph, optimizer, **{"every": 8} | options)


def _empty(n: int, optimizer: Any, *, axis_name: AxisName = WORKERS) -> Transformation:
    return kept_local(optimizer, sends_nothing=True)


def _auto(
    n: int, optimizer: Any, *, bytes_per_step: Any = None, axis_name: AxisName = WORKERS
) -> Transformation:
    return planning(optimizer, bytes_per_step, n, axis_name, exact_by_default=True)


#: These are optimizers themselves.
TAKE_A_RATE = ("qadam", "decoupled_momentum", "accum_adam")
_NESTEROV = optax.sgd(0.8, momentum=0.5, nesterov=True)
_ALGORITHMS: dict[str, _Build] = {
    "allreduce": _global(allreduce),
    "parameter_allreduce": _parameter_allreduce,
    "neighbor_average": _gossip(neighbor_average, "one_peer_exponential"),
    "gossip_pga": _gossip(neighbor_average, "ring", global_every=8),
    "consensus_penalty": _gossip(_penalized, "ring"),
    "gradient_tracking": _gossip(gradient_tracking, "ring"),
    "exact_diffusion": _gossip(exact_diffusion, "ring"),
    "push_sum": _gossip(push_sum, "one_peer_exponential"),
    "push_diging": _gossip(push_diging, "exponential"),
    "quasi_global_momentum": _gossip(quasi_global_momentum, "one_peer_exponential"),
    "win_put": _gossip(win_put, "exponential"),
    "local_sgd": _local,
    "slowmo": functools.partial(_local, outer=optax.sgd(1.0, momentum=0.5)),
    "diloco": functools.partial(_local, outer=_NESTEROV),
    "power_sgd": _global(allreduce, compressor=compression.power_sgd(4)),
    # In an allreduce, the signs' error comes so late that it makes momentum unstable.
    "scaled_sign": _gossip(choco, "ring", compressor=compression.scaled_sign()),
    "top_k": _global(allreduce, compressor=compression.top_k(0.05)),
    "choco": _gossip(choco, "ring", compressor=compression.minmax_uint8()),
    # Bagua's registry.
    "gradient_allreduce": _global(allreduce),
    "bytegrad": _global(bytegrad),
    "decentralized": decentralized,
    "low_precision_decentralized": low_precision_decentralized,
    "qadam": _global(qadam),
    # The other values of BlueFog's --dist-optimizer.
    "neighbor_allreduce": _gossip(neighbor_average, "exponential", mode="adapt_with_combine"),
    "hierarchical_neighbor_allreduce": _hierarchical,
    "pull_get": _gossip(win_put, "exponential"),
    "horovod": _global(allreduce),
    "empty": _empty,
    # Later methods come last, so that the others keep their places.
    "streaming_diloco": _global(streaming_diloco, every=8, outer=_NESTEROV, fragments=2),
    "sparse_loco": _global(sparse_loco, every=8),
    "noloco": _noloco,
    "decoupled_momentum": _global(decoupled_momentum),
    "accum_adam": _gossip(_accum_adam, "one_peer_exponential"),
    "auto": _auto,
}


def algorithm_names() -> tuple[str, ...]:
    """The names that `by_name` builds, BlueFog's and Bagua's included.

    Returns:
      The names, in a fixed order.

    >>> dj.algorithm_names()[:3]
    ('allreduce', 'parameter_allreduce', 'neighbor_average')
    """
    return tuple(_ALGORITHMS)


def by_name(
    name: str, n: int, optimizer: Optimizer | optax.ScalarOrSchedule, **options: Any
) -> Transformation:
    """The algorithm called `name`, for `n` workers, with a default for all that it needs.

    It takes our functions' names, Bagua's registry names and the values of BlueFog's
    `--dist-optimizer`. One clashes: "allreduce" is `dj.allreduce`, which averages gradients, and
    what BlueFog calls so is "parameter_allreduce". Without `bytes_per_step`, "auto" is exact
    where nothing measures the links.

    Args:
      name: one of `algorithm_names()`.
      n: the number of workers.
      optimizer: an optax optimizer. "qadam", "decoupled_momentum" and "accum_adam" take a learning
        rate instead, and "quasi_global_momentum" that or an optimizer without momentum.
      **options: keyword arguments of the function behind the name. `topology` may also be a
        mixer, or the name of a builder that needs only `n`, such as "ring".

    Returns:
      A transformation.

    >>> tx = dj.by_name("neighbor_average", 2, optax.sgd(1.0), topology="ring")
    >>> step = dj.Workers(2).map(lambda x, g: x + tx.update(g, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 4.0]), jnp.array([1.0, 1.0])).tolist()
    [1.0, 1.0]
    """
    if name == "async":
        raise ValueError(
            'Bagua\'s "async" runs beside the compiled step, so it is not a transformation. '
            'Train with by_name("empty"), and use dj.BackgroundAverage.'
        )
    build = _ALGORITHMS[choice("name", name, _ALGORITHMS)]
    if name in TAKE_A_RATE and hasattr(optimizer, "update") and not callable(optimizer):
        raise TypeError(
            f"{name} is an optimizer itself. Pass a learning rate or a schedule in place of the "
            f'optimizer: dj.by_name("{name}", n, 1e-3).'
        )
    if optimizer is None:  # Some of the functions would take that for a link.
        checked_optimizer(optimizer)
    return build(integer("n", n), optimizer, **options)

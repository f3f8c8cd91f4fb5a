"""Neighbor averaging, and a penalty that pulls neighbours together."""

from typing import Any, NamedTuple

import jax
import optax

from decentjax import mixers
from decentjax._checks import choice
from decentjax._trees import PyTree, displacement, new_count, widen
from decentjax.collectives import WORKERS, Axis, AxisName
from decentjax.mixers import (
    Mixer,
    Period,
    Round,
    averaging,
    checked_period,
    memory_for,
    move,
    traits_of,
)
from decentjax.topology import Topology
from decentjax.transforms._rule import (
    Optimizer,
    Rule,
    Transformation,
    gradient_like,
    transformation,
    wrapper_or_link,
)

MODES = ("adapt_then_combine", "adapt_with_combine")


class NeighborAverageState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    optimizer: optax.OptState
    mixer: Any


class ConsensusPenaltyState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mixer: Any


def as_sent(mixer: Mixer, params: PyTree, step: PyTree) -> PyTree:
    """`params + step`. It travels in the parameters' dtypes, unless a compressor picks the bits."""
    return optax.apply_updates(params if traits_of(mixer).exact else widen(params), step)


def memory_for_sent(mixer: Mixer, params: PyTree) -> Any:
    return memory_for(mixer, params if traits_of(mixer).exact else widen(params))


def step_then_mix(
    mixer: Mixer, params: PyTree, step: PyTree, memory: Any, this: Round
) -> tuple[PyTree, Any]:
    """The update that leads to the mix of `params + step`, and the mixer's new memory."""
    mixed, shift, memory = move(
        mixer, as_sent(mixer, params, step), memory, this._replace(start=params)
    )
    if traits_of(mixer).equalizes:
        return displacement(params, mixed), memory
    return optax.tree.add(widen(step), shift), memory


def gossip_rule(mixer: Mixer, optimizer: Transformation, mode: str, first_count: Any = 0) -> Rule:
    adapts_first = mode == "adapt_then_combine"

    def init(params: PyTree) -> NeighborAverageState:
        memory = memory_for_sent(mixer, params)
        return NeighborAverageState(new_count() + first_count, optimizer.init(params), memory)

    def update(
        grads: PyTree, state: NeighborAverageState, params: PyTree, axis: Axis, extra: Any
    ) -> tuple[PyTree, NeighborAverageState]:
        this = Round.of(state.count, axis, extra)
        if adapts_first:
            local, inner = optimizer.update(grads, state.optimizer, params, **extra)
            updates, memory = step_then_mix(mixer, params, local, state.mixer, this)
        else:
            mixed, shift, memory = move(mixer, params, state.mixer, this._replace(ahead=True))
            local, inner = optimizer.update(grads, state.optimizer, mixed, **extra)
            updates = optax.tree.add(shift, widen(local))
        return updates, NeighborAverageState(optax.safe_increment(state.count), inner, memory)

    return Rule(init, update, adapts_first and traits_of(mixer).equalizes)


def neighbor_average(
    topology: Topology | Mixer,
    optimizer: Optimizer | None = None,
    *,
    mode: str = "adapt_then_combine",
    every: int = 1,
    global_every: int | None = None,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """Decentralized SGD: take a local step u, and average the parameters with the neighbours'.

    With `optimizer`, the rule acts on the real parameters, and is exact for any optimizer and
    any start. Without, it is a link for `optax.chain` that runs the rule on the running sum of
    its own outputs. From a common start the link equals the wrapper after any optimizer (one
    without weight decay for "adapt_with_combine"), and before constant-rate SGD (or momentum, on
    a static graph with `every=1`). But a link never sees the parameters: if it stands before Adam
    or a decaying rate, or after different starts or bfloat16 rounding, nothing pulls the workers
    together. Then pass the optimizer here, or add `consensus_penalty`.

    With Adam on data that differ, share its second moment, or the workers agree on a biased model:
    `dj.share_state(adam, dj.mixers.every(dj.mixers.gossip(topology), 8), "nu")`. A local Adam also
    wants a higher rate than under `allreduce`.

    Args:
      topology: a topology, which gives `W`, or any mixer.
      optimizer: makes the local step u.
      mode: "adapt_then_combine" is `W(x + u)`. "adapt_with_combine" is `Wx + u`, the optimizer
        seeing `Wx` as its parameters.
      every: mix on steps `every`, 2 `every`, ...; the others are local and send nothing.
      global_every: make one mix in this many the exact average of all workers.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.neighbor_average(dj.topology.ring(2), optax.sgd(1.0))
    >>> step = dj.Workers(2).map(lambda x, g: x + tx.update(g, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 4.0]), jnp.array([1.0, 1.0])).tolist()
    [1.0, 1.0]

    Lian et al., "Can Decentralized Algorithms Outperform Centralized Algorithms?", 2017.
    https://arxiv.org/abs/1705.09056
    """
    mixer, mode = averaging("neighbor_average", topology), choice("mode", mode, MODES)
    if global_every is not None:
        rarely = Period(checked_period("global_every", global_every))
        mixer = mixers.Alternating(mixer, mixers.mean(), rarely)
    mixer = mixers.on_period(mixer, Period.of("every", every))
    return wrapper_or_link(
        "neighbor_average", lambda inner: gossip_rule(mixer, inner, mode), optimizer, axis_name
    )


def consensus_penalty(
    topology: Topology | Mixer, strength: float = 1.0, *, axis_name: AxisName = WORKERS
) -> Transformation:
    """Add `strength * (x - Wx)` to the gradient, which pulls each worker to its neighbours.

    It goes before the optimizer, like `optax.add_decayed_weights`. With plain SGD, keep `strength`
    times the learning rate below 1.

    Args:
      topology: a topology, which gives `W`, or any mixer without a delay.
      strength: at least 0.
      axis_name: the worker axis.

    Returns:
      A link for `optax.chain`.

    >>> tx = dj.consensus_penalty(dj.topology.ring(2))
    >>> step = dj.Workers(2).map(lambda x: tx.update(0 * x, tx.init(x), x)[0])
    >>> step(jnp.array([0.0, 4.0])).tolist()
    [-2.0, 2.0]
    """
    mixer = averaging("consensus_penalty", topology)
    if traits_of(mixer).delay:
        raise ValueError(
            f"consensus_penalty can't take {mixer!r}: a delayed mixer counts on its whole shift "
            "being applied, and diverges otherwise. Use dj.neighbor_average with it."
        )
    strength = mixers.setting("strength", strength, 0)

    def update(
        grads: PyTree, state: ConsensusPenaltyState, params: PyTree, axis: Axis, extra: Any
    ) -> tuple[PyTree, ConsensusPenaltyState]:
        this = Round.of(state.count, axis, extra)
        pull, memory = mixers.shift_of(mixer, params, state.mixer, this)
        updates = jax.tree.map(lambda g, p: g - strength * p, widen(grads), gradient_like(pull))
        return updates, ConsensusPenaltyState(optax.safe_increment(state.count), memory)

    rule = Rule(lambda x: ConsensusPenaltyState(new_count(), memory_for(mixer, x)), update)
    return transformation("consensus_penalty", rule, axis_name)

"""Neighbor averaging, and a penalty that pulls neighbours together."""

from typing import Any, NamedTuple

import jax
import optax

from decentjax import mixers
from decentjax._checks import choice
from decentjax._trees import PyTree, new_count, widen
from decentjax.collectives import WORKERS, AxisName
from decentjax.mixers import (
    Mixer,
    Needs,
    Period,
    as_mixer,
    checked_period,
)
from decentjax.topology import Topology
from decentjax.transforms._link import LINK_STEP, as_link
from decentjax.transforms._rule import Mix, as_sent, rule
from decentjax.transforms._transformation import (
    Optimizer,
    Transformation,
    gradient_like,
    inner_optimizer,
)

MODES = ("adapt_then_combine", "adapt_with_combine")


class NeighborAverageState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    optimizer: optax.OptState
    mixer: Any

    @property
    def mixes_parameters(self) -> bool:
        return True


class ConsensusPenaltyState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mixer: Any

    @property
    def corrects_gradients(self) -> bool:
        return True


def gossip_rule(
    name: str,
    mixer: Mixer,
    optimizer: Optimizer,
    mode: str,
    *,
    first_count: Any = 0,
    **options: Any,
) -> Transformation:
    """Neighbor averaging in one of `MODES`. `options` are for `rule`."""
    inner, adapts_first = inner_optimizer(optimizer), mode == "adapt_then_combine"

    def init(params: PyTree) -> dict[str, Any]:
        return {"count": new_count() + first_count, "optimizer": inner.init(params)}

    def update(
        grads: PyTree, state: NeighborAverageState, params: PyTree, mix: Mix, **extra: Any
    ) -> tuple[PyTree, NeighborAverageState]:
        if adapts_first:
            local, optimizer_state = inner.update(grads, state.optimizer, params, **extra)
            updates = mix.after(params, local)
        else:
            mixed = mix(params, overlaps_backward=True)
            local, optimizer_state = inner.update(grads, state.optimizer, mixed.value, **extra)
            updates = optax.tree.add(mixed.shift, widen(local))
        return updates, state._replace(optimizer=optimizer_state)

    options |= {"sends": lambda params, _: as_sent(mixer, params), "ends_on_mix": adapts_first}
    return rule(name, mixer, NeighborAverageState, init, update, **options)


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

    Without `optimizer` it is a link for `optax.chain`, which works before or after any optimizer:
    it measures how far the parameters move for what it hands on, and pulls on them accordingly.
    At the end of a chain, or before constant-rate SGD, that is exactly this rule.

    The optimizer's second moments are shared now and then; see `share_state`. A local Adam wants a
    higher rate than under `allreduce`.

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
    mixer, mode = as_mixer(topology), choice("mode", mode, MODES)
    if global_every is not None:
        rarely = Period(checked_period("global_every", global_every))
        mixer = mixers.Alternating(mixer, mixers.mean(), rarely)
    name, mixer = "neighbor_average", mixers.Every(mixer, Period.of("every", every))
    inner = LINK_STEP if optimizer is None else optimizer
    tx = gossip_rule(name, mixer, inner, mode, axis_name=axis_name)
    return as_link(name, tx, mixer, axis_name) if optimizer is None else tx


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
    strength = mixers.setting("strength", strength, 0)

    def update(grads: PyTree, state: Any, params: PyTree, mix: Mix, **extra: Any) -> Any:
        pull = gradient_like(mix.shift(params))
        return jax.tree.map(lambda g, p: g - strength * p, widen(grads), pull), state

    return rule(
        "consensus_penalty",
        topology,
        ConsensusPenaltyState,
        lambda params: {},
        update,
        needs=Needs(no_delay=True),  # A delayed mixer counts on its whole shift being applied.
        axis_name=axis_name,
    )

"""What a rule asks of its mixer, checked when the transformation is built."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from decentjax._checks import warn
from decentjax.mixers._mixer import Mixer, Traits
from decentjax.topology import Topology

#: The lowest fidelity with which such rules converge.
_FINE_ENOUGH = 0.9
#: `_drives_apart` follows so many steps, and takes a longer period for this one.
_STEPS, _LONGEST_PERIOD = 2000, 100


class Needs(NamedTuple):
    """What a rule asks of its mixer's `Traits`. `dj.rule` refuses a mixer that falls short.

    Unless it `pushes`, every rule needs a mixer that leaves workers who agree as they are.

    Attributes:
      keeps_mean: the rule adds up its shifts, so they must sum to zero over the workers.
      fixed_period: the rule reads `traits.every`, which must be a number.
      no_delay: the rule applies only part of a shift, or can't bear a late one.
      exact: the rule can't bear compression.
      pushes: the rule moves mass and weight alike, as push-sum does. It needs a mixer that keeps
        the mean, is exact and undelayed, and treats all leaves alike.

    >>> dj.mixers.Needs(no_delay=True).check("my rule", dj.mixers.mean())
    """

    keeps_mean: bool = False
    fixed_period: bool = False
    no_delay: bool = False
    exact: bool = False
    pushes: bool = False

    def check(self, name: str, mixer: Mixer) -> None:
        """Raise a `ValueError`, or warn, if `mixer` doesn't suit the rule called `name`."""
        traits = mixer.traits
        depends_on = {
            "keeps_mean": self.keeps_mean or self.pushes,
            "every": self.fixed_period,
            "delay": self.fixed_period or self.no_delay or self.pushes,
        }
        if unstated := [trait for trait in sorted(traits.unstated) if depends_on.get(trait)]:
            raise ValueError(
                f"{name} depends on traits that {mixer!r} has not stated: {', '.join(unstated)}. "
                "Set them as attributes of the mixer (see dj.mixers.Traits). If it is around "
                "another mixer, subclass dj.mixers.Wrapper, which passes that one's traits on."
            )
        if self.pushes:
            _check_pushing(name, mixer)
        else:
            _check_averaging(name, mixer, self.keeps_mean)
        if self.fixed_period and traits.every is None:
            raise ValueError(f"{name} needs a fixed period, but {mixer!r} has a schedule.")
        if (self.no_delay and traits.delay) or (self.exact and not traits.exact):
            kind = ", ".join(["exact"] * self.exact + ["undelayed"] * self.no_delay)
            raise ValueError(
                f"{name} needs an {kind} mixer, and may diverge with {mixer!r}. To send less, mix "
                "more rarely, with dj.mixers.every. dj.neighbor_average takes any mixer."
            )
        if not all(topology.is_connected for topology in traits.topologies):
            warn(
                f"{name}: the topology is disconnected, so some workers never learn from the data "
                "of others. Add links between its parts."
            )


def _check_averaging(name: str, mixer: Mixer, needs_mean: bool) -> None:
    traits = mixer.traits
    if not traits.keeps_agreement:
        raise ValueError(
            f"{name} needs a topology whose rows sum to 1, but only the columns of {mixer!r} do. "
            "Use dj.push_sum or dj.push_diging, which take such weights, or normalise the rows."
        )
    cure = (
        "Use doubly stochastic weights, symmetric ones where links fail or are clipped, or "
        "dj.push_sum or dj.push_diging on this graph."
    )
    if traits.keeps_mean is None and needs_mean:
        warn(
            f"{name} adds up whatever changes the workers' mean, and {mixer!r} doesn't promise to "
            "keep it, so training may drift from the optimum. Use dj.neighbor_average with it."
        )
    elif traits.keeps_mean is False and needs_mean:
        raise ValueError(
            f"{name} needs a doubly stochastic topology, but the columns of {mixer!r} don't sum "
            f"to 1. {cure}"
        )
    elif traits.keeps_mean is False:
        warn(
            f"{name}: {mixer!r} doesn't preserve the mean (its columns don't sum to 1), so "
            f"some workers' data counts for more than others'. {cure}"
        )


def _check_pushing(name: str, mixer: Mixer) -> None:
    traits = mixer.traits
    if not (traits.keeps_mean and traits.exact) or traits.delay or traits.by_leaf:
        raise ValueError(
            f"{name} needs a mixer that keeps the mean, is exact and undelayed, and treats all "
            f"leaves alike, which {mixer!r} is not. Use gossip on a column_stochastic topology, "
            "alone or in every, or use dj.neighbor_average or dj.gradient_tracking."
        )
    for graph in traits.topologies:
        machines = graph.machine_topology
        rounds = [machines.sparse(step) for step in range(machines.period)]
        union = sum(rounds[1:], rounds[0])
        part = scipy.sparse.csgraph.connected_components(union, connection="strong")[1]
        receivers, senders = union.nonzero()
        drained = [senders[part[receivers] != part[senders]]]
        drained += [np.flatnonzero(matrix.sum(axis=1) == 0) for matrix in rounds]
        if (ranks := np.concatenate(drained)).size:
            raise ValueError(
                f"{name} divides by each worker's weight, but on this topology worker "
                f"{ranks[0] * graph.local_size} gives its weight away until none is left. Every "
                "link needs a path back, and every worker must keep or receive some weight each "
                "round."
            )


def require_stable(name: str, mixer: Mixer, step: Callable[..., Any] | None, cure: str) -> None:
    """Refuse a mixer over which a rule with a memory of its moves diverges at any rate.

    `step` is for `_drives_apart`; None if the pair is known to be stable, or a setting is traced.
    """
    if mixer.traits.fidelity < _FINE_ENOUGH:
        raise ValueError(
            f"{name} feeds the errors of {mixer!r} back into the workers' moves, and diverges. "
            f"Use a finer compressor, such as blockwise(4). {cure}"
        )
    if step is not None and _drives_apart(mixer.traits, step):
        raise ValueError(
            f"{name} drives the workers apart over {mixer!r}, however small the rate. {cure}"
        )


def _drives_apart(traits: Traits, step: Callable[..., tuple[Any, Any]]) -> bool:
    """Whether a rule, given no gradients at all, makes a small disagreement grow for ever.

    `step(x, kept, shift, every)` is the rule in NumPy, and gives the next `x` and `kept`. A period
    that isn't known yet counts as long.
    """
    every = min(traits.every, _LONGEST_PERIOD) if isinstance(traits.every, int) else _LONGEST_PERIOD
    graphs = [
        graph.machine_topology for graph in traits.topologies if graph.machine_topology.size > 1
    ]
    if traits.equalizes or not traits.topologies:
        graphs.append(Topology([[0.5, 0.5], [0.5, 0.5]]))
    return any(_grows(graph, every, min(traits.delay, every), step) for graph in graphs)


@functools.lru_cache(maxsize=64)
def _grows(graph: Topology, every: int, delay: int, step: Callable[..., tuple[Any, Any]]) -> bool:
    rounds = [graph.sparse(number) for number in range(graph.period)]
    state = np.random.default_rng(0).normal(size=(3, graph.size))  # x, kept, and a snapshot.
    half = every * len(rounds) * math.ceil(_STEPS / 2 / (every * len(rounds)))
    growth = []

    def shift(x: np.ndarray) -> np.ndarray:
        sent = state[2] if delay else x
        moved = 0 * x if t % every else rounds[t // every % len(rounds)] @ sent - sent
        if (t + delay) % every == 0:
            state[2] = x + moved
        return moved

    for t in range(1, 2 * half + 1):  # noqa: B007
        state[:2] = step(state[0].copy(), state[1].copy(), shift, every)
        state -= state.mean(1, keepdims=True)
        if (size := np.linalg.norm(state)) < 1e-12:
            return False
        state /= size
        growth.append(np.log(size))
    # The first half is for the fastest-growing part to take over.
    return bool(sum(growth[half:]) > 1)

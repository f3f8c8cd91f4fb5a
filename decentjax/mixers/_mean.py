"""Mixers that take an exact mean: of all workers, or of each machine's."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from decentjax import collectives
from decentjax._checks import integer
from decentjax._trees import PyTree, cast_like, displacement, select, wide_zeros, widen
from decentjax.collectives import (
    Axis,
    all_gather,
    all_to_all,
    from_chunks,
    gather_chunks,
    mean_of_rows,
    model_is_sharded,
    scatter_mean,
    steady_mean,
    to_chunks,
    weighted,
    weighted_mean,
)
from decentjax.compression import Compressor
from decentjax.mixers._mixer import Mixer, Route, Traits, Wrapper, checked_mixer
from decentjax.mixers._round import Mixed, Round


def machines(axis: Axis, local_size: int) -> tuple[Axis, Axis]:
    """The axes within a machine, and across the machines."""
    require_whole_machines(axis.size, local_size)
    return axis.within(local_size), axis.across(local_size)


def require_whole_machines(n: int, local_size: int) -> int:
    """The number of machines."""
    if n % local_size:
        raise ValueError(
            f"local_size is the number of workers on each machine, so it must divide the number "
            f"of workers, {n}; got {local_size}."
        )
    return n // local_size


def exact_mean(tree: PyTree, axis: Axis, local_size: int) -> PyTree:
    """The mean. Each worker of a machine carries one chunk of it, so that it leaves only once."""
    within, across = machines(axis, local_size)
    if within.size == 1 or across.size == 1:
        return collectives.mean(tree, axis_name=axis)
    chunks = collectives.mean(scatter_mean(tree, within), axis_name=across)
    return gather_chunks(chunks, tree, within)


def own_chunk(tree: PyTree, local_size: int) -> PyTree:
    """A tree like the part of `tree` that each worker of a machine carries."""
    return tree if local_size == 1 else jax.tree.map(lambda x: to_chunks(x, local_size)[0], tree)


def _by_machine(
    tree: PyTree, memory: Any, round_: Round, local_size: int, between: Mixer | None
) -> tuple[PyTree, Any]:
    """Each worker of a machine averages one chunk, and mixes it with the other machines.

    Returns what the round wants, and the memory. The sums are of offsets from one worker's values,
    so that rounding errors scale with the workers' differences, and not with the values.
    """
    within, across = machines(round_.axis, local_size)
    rows = widen(all_to_all(jax.tree.map(lambda x: to_chunks(x, local_size), tree), within))
    first: Any = 0
    active = shares = None
    if round_.active is not None:
        shares = all_gather(round_.active, within)
        first, active = jnp.argmax(shares), shares.mean()

    def centre(offsets: jax.Array) -> jax.Array:
        if shares is None:
            return mean_of_rows(offsets)
        return weighted(shares, offsets).sum(0) / jnp.where(shares.any(), shares.sum(), 1)

    offsets = jax.tree.map(lambda x: x - x[first], rows)
    centres = jax.tree.map(centre, offsets)
    chunks = cast_like(jax.tree.map(lambda x, c: x[first] + c, rows, centres), tree)
    result = chunks if round_.wants_value else wide_zeros(chunks)
    if between is not None:
        mixed, memory = between.mix(
            chunks, memory, round_._replace(axis=across, active=active, near=None)
        )
        result = round_.wanted(mixed)
    if round_.wants_value:
        return gather_chunks(result, tree, within, flat=True), memory
    shifts = jax.tree.map(lambda c, x, far: (c - x) + far, centres, offsets, result)
    shifts = all_to_all(cast_like(shifts, tree), within)
    return widen(jax.tree.map(from_chunks, shifts, tree)), memory


def _if_active(result: PyTree, tree: PyTree, round_: Round) -> Mixed:
    if round_.active is not None:
        result = select(round_.active > 0, result, tree if round_.wants_value else wide_zeros(tree))
    return round_.mixed(tree, result)


def _shift_to_mean(tree: PyTree, axis: Axis, weight: jax.Array | None) -> PyTree:
    """For sharded leaves, which chunks would gather. A second mean takes out the first's error."""
    shift = displacement(tree, steady_mean(tree, axis, weight))
    return optax.tree.sub(shift, weighted_mean(shift, weight, axis))


@dataclasses.dataclass(frozen=True, repr=False)
class Mean(Mixer):
    traits = Traits(equalizes=True)

    def __repr__(self) -> str:
        return "mean()"

    def __reduce__(self) -> tuple[Any, ...]:
        return mean, ()

    def mix(self, tree: PyTree, memory: None, round_: Round) -> tuple[Mixed, None]:
        round_.refuse(self, "mix_weights")
        if round_.failures:
            works = round_.link_works(round_.axis.rank()).astype(jnp.float32)
            round_ = round_._replace(
                active=works if round_.active is None else works * round_.active
            )
        if round_.wants_value:
            result = steady_mean(tree, round_.axis, round_.active, round_.near)
        elif model_is_sharded():
            result = _shift_to_mean(tree, round_.axis, round_.active)
        else:
            result, _ = _by_machine(tree, None, round_, round_.axis.size, None)
        return _if_active(result, tree, round_), None

    def compressed(self, compressor: Compressor, consensus_rate: Any) -> Mixer:
        from decentjax.mixers._compressed import CompressedAverage

        if consensus_rate is not None:
            raise ValueError("consensus_rate is for gossip. A compressed mean takes whole steps.")
        return CompressedAverage(compressor)


@dataclasses.dataclass(frozen=True, repr=False)
class MachineMean(Mean):
    """The mean, of which only each machine's own leaves it. Sharded leaves stay so."""

    local_size: int

    def mix(self, tree: PyTree, memory: None, round_: Round) -> tuple[Mixed, None]:
        if round_.active is not None:
            return super().mix(tree, memory, round_)
        return Mixed(tree, value=exact_mean(tree, round_.axis, self.local_size)), None


@dataclasses.dataclass(frozen=True, repr=False)
class Hierarchical(Wrapper):
    inner: Mixer
    local_size: int

    def __repr__(self) -> str:
        return f"hierarchical({self.inner!r}, {self.local_size})"

    def __reduce__(self) -> tuple[Any, ...]:
        return hierarchical, (self.inner, self.local_size)

    @property
    def traits(self) -> Traits:
        return self.inner.traits._replace(equalizes=True)

    def memory(self, tree: PyTree) -> Any:
        return self.inner.memory(own_chunk(tree, self.local_size))

    def mix(self, tree: PyTree, memory: Any, round_: Round) -> tuple[Mixed, Any]:
        round_.refuse(self, "mix_weights")
        result, memory = _by_machine(tree, memory, round_, self.local_size, self.inner)
        return _if_active(result, tree, round_), memory

    def merges(self, number: Any, memory: Any) -> Any:
        return True  # Each machine takes its mean, whatever passes between machines.

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        routes, size = (
            self.inner.routes(params, workers // self.local_size, number),
            self.local_size,
        )
        return routes and [r._replace(mixer=Hierarchical(r.mixer, size)) for r in routes]


def mean() -> Mixer:
    """The exact average of all workers. The shift is `mean(x) - x`.

    Calling the mixer gives every worker the same bits, and leaves a leaf that is equal on all of
    them as it is.

    Returns:
      A mixer.

    >>> mixer = dj.mixers.mean()
    >>> dj.Workers(3).map(lambda x: mixer(x, mixer.init(x))[0])(jnp.arange(3.0)).tolist()
    [1.0, 1.0, 1.0]
    """
    return Mean()


def hierarchical(mixer: Mixer, local_size: int) -> Mixer:
    """An exact mean in each machine, and `mixer` between the machines.

    Each worker carries one flat chunk of its machine's mean, so that the mean leaves only once.

    Args:
      mixer: mixes the machines' means. Its topology has a node for each machine.
      local_size: the workers on each machine, which have consecutive ranks.

    Returns:
      A mixer.

    Two-level local SGD averages a machine every 4 steps, and all machines every 32:

    >>> m = dj.mixers
    >>> tx = dj.local_sgd(optax.sgd(0.1), 4, topology=m.hierarchical(m.every(m.mean(), 8), 2))
    """
    mixer, local_size = checked_mixer(mixer), integer("local_size", local_size)
    return mixer if local_size == 1 else Hierarchical(mixer, local_size)

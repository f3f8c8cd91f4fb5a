"""Trace a training step for all workers.

A step is a straight line of regions, each written as one worker's view. A `compute` region runs the
model, and an `exchange` region runs collectives. Where workers are sharded, the first kind is left
to XLA's partitioner and the second runs under `shard_map`. Otherwise the whole step is one
`shard_map`. So the code between regions must only pass arrays on.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec as P

from decentjax._trees import PyTree, is_key
from decentjax.collectives import (
    Fork,
    Phase,
    add_counts,
    metering,
    over_phases,
    overlaps_collectives,
)
from decentjax.workers._axis_types import retyped, with_types
from decentjax.workers._placement import Placement, WorkerFn
from decentjax.workers._tracing import first_that_traces, with_auto_axes, without_abort


@dataclasses.dataclass(frozen=True)
class Regions:
    """What a step is traced in. A region's function gets one too, as its first argument."""

    placement: Placement
    #: The axes of the mesh that the model sees as Explicit.
    explicit: tuple[str, ...]
    phase: Phase
    #: The examples, which the workers of a device share, and what all workers share.
    pooled: PyTree
    shared: PyTree
    #: Whether this is inside a region already.
    is_mapped: bool = False
    #: What each region so far has sent, or None where that can't be counted.
    sent: list[jax.Array | None] = dataclasses.field(default_factory=list)

    def compute(self, fn: Callable[..., Any], *own: PyTree) -> Any:
        if self.is_mapped:
            return fn(self, *own)
        explicit_rows = self.placement.mesh_axis in self.explicit
        mapper = functools.partial(self.placement.under_vmap, explicit_rows=explicit_rows)
        return self._enter(mapper, Phase(), fn, own)

    def exchange(self, fn: Callable[..., Any], *own: PyTree) -> Any:
        if self.is_mapped:
            return fn(self, *own)
        placement = self.placement
        in_place = not placement.is_sharded
        mapper = functools.partial(without_abort, placement=placement, in_place=in_place)
        return self._enter(mapper, self.phase, fn, own)

    def call_model(
        self, fn: Callable[..., Any], model: PyTree, specs: Sequence[P], inputs: PyTree
    ) -> Any:
        """`fn(*model, *inputs)` with the user's axis types, and with the inputs' rows split.

        `specs` says how each leaf of `model` is sharded within a worker.
        """
        placement = self.placement

        def batch_spec(leaf: jax.Array) -> P:
            fits = not is_key(leaf) and len(leaf) % placement.batch_pieces == 0
            return P(placement.batch_axes) if fits and placement.batch_axes else P()

        def split(leaf: jax.Array) -> jax.Array:
            spec = batch_spec(leaf)
            return jax.lax.with_sharding_constraint(leaf, spec) if spec else leaf

        inputs = jax.tree.map(split, inputs)
        if not self.explicit:
            return fn(*model, *inputs)
        typed = with_types(placement.mesh, self.explicit)
        input_specs = [batch_spec(leaf) for leaf in jax.tree.leaves(inputs)]
        with jax.sharding.use_abstract_mesh(typed.abstract_mesh):
            result = fn(*retyped(model, typed, specs), *retyped(inputs, typed, input_specs))
        return retyped(result, placement.auto_mesh)

    def _enter(
        self, mapper: Callable[[WorkerFn], WorkerFn], phase: Phase, fn: Any, own: PyTree
    ) -> Any:
        def region(own: PyTree, pooled: PyTree, shared: PyTree) -> PyTree:
            inside = dataclasses.replace(self, pooled=pooled, shared=shared, is_mapped=True)
            try:
                with phase.taken(), metering() as meter:
                    result = fn(inside, *own)
            except Fork as fork:  # Its index has to leave the region as a result.
                return fork.index, None, _Static(fork.count)
            return result, meter.count() if meter.complete else None, _Static(0)

        result, sent, sides = mapper(region)(own, self.pooled, self.shared)
        if sides.value:
            raise Fork(self.placement.agreed(result), sides.value)
        self.sent.append(sent)
        return result


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any


class Traced(NamedTuple):
    """A step, traced for all workers."""

    result: PyTree
    #: A row for each worker, with a count of what all have sent; None if that can't be counted.
    sent: jax.Array | None
    #: Its `value` names the axes that the model could be traced with as Explicit.
    explicit: _Static


def trace_step(
    step: Callable[..., PyTree],
    own: Sequence[PyTree],
    pooled: PyTree,
    shared: PyTree,
    *,
    placement: Placement,
    explicit: tuple[str, ...],
    overlap: bool,
) -> Traced:
    """`step(regions, *own)` for all workers. Results that mirror `own[0]` are sharded as it is.

    Args:
      step: a straight line of regions.
      own: trees with a leading axis of workers.
      pooled: a tree with a leading axis of devices, or of groups of devices for sharded workers.
      shared: a tree with no such axis.
      placement: where the workers are.
      explicit: the axes of the user's mesh that are Explicit.
      overlap: whether to compile the step for each phase of its rule, on accelerators.
    """
    with jax.sharding.use_abstract_mesh(placement.auto_mesh.abstract_mesh):
        has_phases = overlap and overlaps_collectives(placement.groups)

    def attempt(explicit: tuple[str, ...]) -> Traced:
        def all_workers(rows: list[PyTree], rest: PyTree) -> tuple[PyTree, jax.Array | None]:
            def in_phase(phase: Phase) -> tuple[PyTree, jax.Array | None]:
                regions, args = Regions(placement, explicit, phase, *rest[1:]), (*rows, *rest[0])
                result = (
                    step(regions, *args) if placement.is_sharded else regions.exchange(step, *args)
                )
                if any(sent is None for sent in regions.sent):
                    return result, None
                return result, functools.reduce(jax.vmap(add_counts), regions.sent)

            return over_phases(in_phase, jax.lax.switch) if has_phases else in_phase(Phase())

        # A trace of its own leaves nothing behind if it fails.
        traced = jax.jit(functools.partial(with_auto_axes, placement, all_workers), inline=True)
        result, sent = traced([own[0]], (own[1:], pooled, shared))
        return Traced(result, sent, _Static(explicit))

    # With the workers' axis Explicit, `vmap` gathers the batch around a model's own `shard_map`;
    # but a model that names its mesh needs that. With no Explicit axis, the compiler decides.
    within_workers = tuple(name for name in explicit if name != placement.mesh_axis)
    choices = [within_workers, explicit, ()] if placement.is_sharded else [()]
    return first_that_traces(attempt, choices, explicit)

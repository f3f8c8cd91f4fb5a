"""Trace one worker's function for all workers, on any kind of mesh."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from decentjax._checks import warn
from decentjax._trees import PyTree, is_floating
from decentjax.collectives import equations
from decentjax.workers._arrays import require_leading_axis
from decentjax.workers._axis_types import (
    mirrored_arguments,
    retyped,
    sharded_like,
    typed_specs,
    with_types,
)
from decentjax.workers._placement import Placement, WorkerFn


def first_that_traces(
    trace: Callable[[tuple[str, ...]], Any],
    choices: Sequence[tuple[str, ...]],
    users: tuple[str, ...],
) -> Any:
    """`trace(explicit)` for the first choice of Explicit axes with which the user's code traces.

    Code that doesn't say how its results are sharded traces only with Auto axes. If all choices
    fail, this raises the error of the `users` own.
    """
    errors = {}
    for explicit in dict.fromkeys(choices):
        try:
            return trace(explicit)
        except Exception as error:
            errors[explicit] = error
    failure = errors.get(users, errors[()])
    if failure is not errors[()]:
        failure.add_note(f"With Auto axes in place of the Explicit ones: {errors[()]}")
    raise failure


def with_auto_axes(
    placement: Placement,
    fn: Callable[[list[PyTree], PyTree], PyTree],
    rows: list[PyTree],
    rest: PyTree,
    specs: Callable[[], list[P] | None] = lambda: None,
) -> PyTree:
    """`fn(rows, rest)`, traced with Auto axes. A result that mirrors one of `rows` is sharded so.

    Along Explicit axes, `specs` may know better once `fn` has run.
    """
    mesh, auto = placement.mesh, placement.auto_mesh
    if not (mesh.explicit_axes or placement.is_sharded):
        return fn(rows, rest)
    given = typed_specs(rows)
    with jax.sharding.use_abstract_mesh(auto.abstract_mesh):
        if mesh.explicit_axes:
            rows, rest = retyped((rows, rest), auto)
        results = fn(rows, rest)
        (leaves, structure), sources = jax.tree.flatten(results), jax.tree.leaves(rows)
        found = mirrored_arguments(results, rows)
        if mesh.auto_axes:
            # This also tells `jit` of the devices, if no argument is on them yet.
            by_rows = (P(placement.mesh_axis, *[P.UNCONSTRAINED] * (x.ndim - 1)) for x in leaves)
            leaves = [
                jax.lax.with_sharding_constraint(leaf, NamedSharding(auto, spec))
                if index is None
                else sharded_like(leaf, sources[index])
                for leaf, index, spec in zip(leaves, found, by_rows, strict=True)
            ]
    if mesh.explicit_axes:
        inner = specs() or [
            P() if i is None else P(*[None] * (leaf.ndim - sources[i].ndim), *tuple(given[i])[1:])
            for leaf, i in zip(leaves, found, strict=True)
        ]
        leaves = retyped(leaves, mesh, [P(placement.mesh_axis, *spec) for spec in inner])
    return jax.tree.unflatten(structure, leaves)


def over_workers(
    fn: Callable[..., Any],
    placement: Placement,
    shared_argnums: Sequence[int],
    in_place: bool,
    is_users: bool = True,
) -> Callable[..., Any]:
    """`fn` for all workers, to be traced. A user's may hold a model, and gets the axes' types."""
    explicit = tuple(name for name in placement.mesh.explicit_axes if name != placement.mesh_axis)

    def all_workers(*args: Any, **kwargs: Any) -> PyTree:
        if beyond := [i for i in shared_argnums if i >= len(args)]:
            raise ValueError(f"shared_argnums has {beyond[0]}, but only {len(args)} were passed.")
        shared = {i: args[i] for i in shared_argnums}
        own = [*(None if i in shared else arg for i, arg in enumerate(args)), kwargs]
        require_leading_axis(tuple(own), placement.size, "Workers.map")
        specs = [P(*tuple(spec)[1:]) for spec in typed_specs(own)] + typed_specs(shared)
        result_specs: list[P] = []

        def untyped(own: PyTree, _: None, shared: PyTree) -> PyTree:
            return fn(*(shared.get(i, arg) for i, arg in enumerate(own[:-1])), **own[-1])

        def typed(own: PyTree, _: None, shared: PyTree) -> PyTree:
            outside = jax.sharding.get_abstract_mesh()
            with jax.sharding.use_abstract_mesh(inside := with_types(outside, explicit)):
                own, shared = retyped((own, shared), inside, specs)
                result = untyped(own, None, shared)
            result_specs[:] = typed_specs(result)
            return retyped(result, outside)

        def run(own: PyTree, shared: PyTree) -> PyTree:
            def attempt(axes: tuple[str, ...]) -> PyTree:
                result_specs.clear()
                mapped = without_abort(typed if axes else untyped, placement, in_place, is_users)
                return mapped(own, None, shared)

            return first_that_traces(attempt, [explicit if is_users else (), ()], explicit)

        return with_auto_axes(placement, run, own, shared, lambda: result_specs)

    functools.update_wrapper(all_workers, fn, ("__name__", "__doc__"), ())
    del all_workers.__wrapped__  # type: ignore[attr-defined]
    return all_workers


def without_abort(
    fn: WorkerFn, placement: Placement, in_place: bool, may_hold_model: bool = False
) -> WorkerFn:
    """`placement.under_shard_map(fn)`, unless XLA's partitioner might abort the process there."""
    mapped = placement.under_shard_map(fn, in_place)
    if not placement.is_sharded:
        return mapped
    model_axes = [
        size for name, size in placement.mesh.shape.items() if name != placement.mesh_axis
    ]
    lookups_abort = may_hold_model and sum(size > 1 for size in model_axes) > 1

    def aborts(equation: Any) -> bool:
        name, operands = equation.primitive.name, [var.aval for var in equation.invars]
        if lookups_abort and name.startswith(("gather", "scatter")):
            table, indices = operands[:2]
            return table.ndim > 1 and is_floating(table.dtype) and indices.size > indices.shape[-1]
        return name == "top_k"

    def run(*arguments: PyTree) -> PyTree:
        # A trace of its own leaves nothing behind if it fails or isn't used.
        traced = jax.jit(mapped)
        found = equations(traced.trace(*arguments).jaxpr.jaxpr)
        culprit = next(filter(aborts, found), None) if placement.groups > 1 else None
        if culprit is None:
            return traced(*arguments)
        cure = (
            "Use a sort."
            if culprit.primitive.name == "top_k"
            else ("dj.Trainer and Workers.lift have no such cost.")
        )
        warn(
            f"XLA can't partition a {culprit.primitive.name} inside a sharded worker, so the "
            f"compiler arranges the workers' exchanges too, and may gather all they send. {cure}"
        )
        return jax.jit(placement.under_vmap(fn))(*arguments)

    return run

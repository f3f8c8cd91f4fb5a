"""Cross between a mesh's Explicit axes and Auto ones, and say how results are sharded.

Our own code is traced with Auto axes, where indexing and reshaping need no annotation, and where
`shard_map` over the workers leaves a sharded model as it is. The user's code gets its own types.
"""

from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from decentjax._trees import PyTree, is_key


def with_types(mesh: Any, explicit: Collection[str]) -> Any:
    """`mesh`, with just these axes Explicit. Manual axes stay so."""
    types = (
        AxisType.Explicit
        if name in explicit
        else AxisType.Auto
        if kind == AxisType.Explicit
        else kind
        for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True)
    )
    return mesh.update(axis_types=tuple(types))


def only(spec: Iterable[Any], axes: Collection[str]) -> P:
    """What `spec` says of these mesh axes."""
    entries = (tuple(name for name in jax.tree.leaves(entry) if name in axes) for entry in spec)
    return P(*(entry or None for entry in entries))


def retyped(tree: PyTree, mesh: Any, specs: P | Iterable[P] = P()) -> PyTree:  # noqa: B008
    """A traced `tree` with the axis types of `mesh`, under one spec or one for each leaf."""
    leaves, structure = jax.tree.flatten(tree)
    mesh = mesh.abstract_mesh
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.unflatten(
            structure,
            [
                jax.sharding.reshard(leaf, NamedSharding(mesh, only(spec, mesh.explicit_axes)))
                for leaf, spec in zip(
                    leaves, [specs] * len(leaves) if isinstance(specs, P) else specs, strict=True
                )
            ],
        )


def typed_specs(tree: PyTree) -> list[P]:
    return [jax.typeof(leaf).sharding.spec for leaf in jax.tree.leaves(tree)]


def mirrored_arguments(results: PyTree, arguments: Iterable[PyTree]) -> list[int | None]:
    """For each result, which leaf of the arguments it mirrors, as Adam's moments do a parameter.

    Its path ends as the argument's does, and so does its shape. All have a leading axis of workers.
    """
    by_path: dict[Any, list[tuple[int, tuple[int, ...]]]] = {}
    pairs = (pair for argument in arguments for pair in jax.tree.leaves_with_path(argument))
    for index, (path, leaf) in enumerate(pairs):
        by_path.setdefault(path, []).append((index, leaf.shape[1:]))

    def find(path: Any, leaf: Any) -> int | None:
        for start in range(len(path) + 1):
            for index, shape in by_path.get(path[start:], ()):
                if shape and leaf.shape[1:][-len(shape) :] == shape:
                    return index
        return None

    return [find(*pair) for pair in jax.tree.leaves_with_path(results)]


def sharded_like(result: jax.Array, source: jax.Array) -> jax.Array:
    """Left alone, the compiler would give every device whole copies of, say, Adam's zeros."""
    if is_key(result) or is_key(source):
        return result
    source = jnp.expand_dims(source, range(1, 1 + result.ndim - source.ndim))
    source = source.real.astype(result.dtype)
    # The compiler passes shardings through this before it simplifies it away.
    return jnp.where(False, source, result)

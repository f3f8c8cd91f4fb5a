"""Types and dtype rules for pytrees that every package shares."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

PyTree: TypeAlias = Any


class Shared(NamedTuple):
    """A part of a state that is the same for all workers, and so has no axis of workers."""

    tree: PyTree


class Together(tuple[PyTree, ...]):
    """Several trees like the parameters that travel as one, each labelled as the parameters are."""


jax.tree_util.register_pytree_node(Together, lambda x: (x, None), lambda _, parts: Together(parts))


def dtype_of(leaf: Any) -> Any:
    """The dtype that JAX gives `leaf`. `result_type` is slow, and this is asked of every leaf."""
    return leaf.dtype if isinstance(leaf, jax.Array) else jnp.result_type(leaf)


def is_floating(leaf: Any) -> bool:
    return jnp.issubdtype(dtype_of(leaf), jnp.inexact)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def wide_dtype(leaf: Any) -> Any:
    """The dtype that sums of `leaf` accumulate in: its own, but at least float32."""
    dtype = dtype_of(leaf)
    return dtype if is_floating(leaf) and dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def widen(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, wide_dtype(leaf)), tree)


def wide_zeros(tree: PyTree) -> PyTree:
    """An accumulator for `tree`. Built `_like` it, so that it is per-worker where `tree` is."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, dtype=wide_dtype(leaf)), tree)


def per_worker_scalar(value: float, dtype: Any, params: PyTree) -> jax.Array:
    """A scalar of state that may come to differ by worker, built `_like` a parameter."""
    like = next(iter(jax.tree.leaves(params)), jnp.zeros(()))
    return jnp.full_like(like, value, dtype, shape=())


def cast_like(tree: PyTree, reference: PyTree) -> PyTree:
    def cast(leaf: Any, like: Any) -> Any:
        return leaf if is_key(leaf) else jnp.asarray(leaf).astype(dtype_of(like))

    return jax.tree.map(cast, tree, reference)


def all_finite(tree: PyTree) -> jax.Array:
    flags = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree) if is_floating(leaf)]
    return jnp.all(jnp.array(flags, dtype=bool))


def select(condition: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def count_examples(tree: PyTree, name: str) -> int:
    """The length of the leading axis, which all leaves of `tree` must share."""
    shapes = {
        name + jax.tree_util.keystr(path): np.shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        # One leaf of each length is enough, and there may be thousands.
        examples = list(
            {shape[:1]: (leaf, shape) for leaf, shape in reversed(shapes.items())}.values()
        )
        found = ", ".join(f"{leaf} has shape {shape}" for leaf, shape in examples[::-1][:4])
        if isinstance(tree, list) and len(tree) > 8:
            found += f". If its {len(tree)} items are examples, stack them into arrays"
        raise ValueError(
            f"{name} must be arrays of equal length, with a row for each example and at least "
            f"one, but {found or 'it is empty'}."
        )
    return lengths.pop()[0]


def nbytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def on_cpus() -> bool:
    """Of the mapped function's devices, which on a host with GPUs may still be CPUs."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (jax.default_backend() if device is None else device.platform) == "cpu"


def computed_once(tree: PyTree) -> PyTree:
    """On CPUs, XLA would compile all that leads to `tree` into each kernel that reads it."""
    return jax.lax.optimization_barrier(tree) if on_cpus() else tree


def cut(array: jax.Array, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    """`array` in pieces of these sizes.

    XLA fuses a slice into all that reads it, and compiles each kernel that differs from the others,
    if only by its offset. With the offsets hidden, pieces of one size share their kernels.
    """
    starts: Any = np.cumsum([0, *sizes[:-1]]).tolist()
    if on_cpus() and len(set(sizes)) < len(sizes) and array.shape[axis] < 2**31:
        starts = jax.lax.optimization_barrier([np.uint32(start) for start in starts])
        return [
            jax.lax.dynamic_slice_in_dim(array, start, size, axis)
            for start, size in zip(starts, sizes, strict=True)
        ]
    return jnp.split(array, starts[1:], axis)


def require_floating(tree: PyTree, caller: str, cure: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not is_floating(leaf):
            raise TypeError(
                f"{caller} needs floating-point leaves, but leaf "
                f"{jax.tree_util.keystr(path) or '(root)'} is {jnp.result_type(leaf)}. {cure}"
            )


def is_number_list(node: Any) -> bool:
    """Whether `node` is a list that spells out an array, as opposed to a pytree of arrays."""
    while isinstance(node, list) and node:
        node = node[0]
        if isinstance(node, numbers.Number | np.bool_):
            return True
    return False


def lists_to_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda node: np.asarray(node) if isinstance(node, list) else node,
        tree,
        is_leaf=is_number_list,
    )


def nodes(tree: PyTree) -> list[Any]:
    """`tree` and everything in it, parents first."""
    found: list[Any] = []
    jax.tree.leaves(tree, is_leaf=lambda node: bool(found.append(node)))  # type: ignore[func-returns-value]
    return found


def is_module_of(library: str, node: Any) -> bool:
    """Nobody holds a `Module` without having imported its library, which is slow to import."""
    return isinstance(node, getattr(sys.modules.get(library), "Module", ()))


def has_equinox_module(tree: PyTree) -> bool:
    return any(is_module_of("equinox", node) for node in nodes(tree))


def is_constant(leaf: Any, is_equinox: bool) -> bool:
    """Whether a model's leaf is neither trained nor stored. Equinox's numbers are settings."""
    if is_equinox:
        return not isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
    is_array = hasattr(leaf, "__array__") or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    return not (is_array or isinstance(leaf, numbers.Number))


def declared(state: PyTree, attribute: str) -> list[Any]:
    """What the parts of `state` say of themselves: the value of each one that has `attribute`."""
    return [getattr(node, attribute) for node in nodes(state) if hasattr(type(node), attribute)]


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def survives_resizing(state: PyTree) -> PyTree:
    """For each leaf of `state`, whether another number of workers can go on from its average.

    The others come from a new state. A named tuple lists them in its attribute `rebuilt_on_resize`.
    """

    def declares(node: Any) -> bool:
        return hasattr(node, "rebuilt_on_resize")

    def mark(node: Any) -> PyTree:
        if not declares(node):
            return True
        return node._make(
            jax.tree.map(lambda _: False, part)
            if field in node.rebuilt_on_resize
            else survives_resizing(part)
            for field, part in node._asdict().items()
        )

    return jax.tree.map(mark, state, is_leaf=declares)


def displacement(start: PyTree, end: PyTree) -> PyTree:
    """The update that leads from `start` to `end`, in at least float32."""
    return jax.tree.map(jnp.subtract, widen(end), widen(start))


def shifted(tree: PyTree, shift: PyTree) -> PyTree:
    """`tree + shift`, added in at least float32, in the dtypes of `tree`."""
    return cast_like(jax.tree.map(jnp.add, widen(tree), shift), tree)


def new_count() -> jax.Array:
    return jnp.zeros((), jnp.int32)

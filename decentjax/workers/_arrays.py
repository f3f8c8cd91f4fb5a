"""Arrays with a row for each worker, and the checks on their way to the devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from decentjax._trees import PyTree, is_floating, is_key, wide_dtype, widen


def repeat_rows(leaf: jax.Array, times: int) -> jax.Array:
    return jnp.broadcast_to(leaf, (times, *leaf.shape))


def wide_mean_of_rows(leaf: Any) -> Any:
    """Of a JAX or NumPy array. Where the rows are equal, it is their value.

    A sum would round that, and turn a mask's `finfo.min` into an infinity.
    """
    leaf, where = leaf.astype(wide_dtype(leaf)), leaf.__array_namespace__().where
    return where((largest := leaf.max(0)) == leaf.min(0), largest, leaf.mean(0))


def average_rows(leaf: jax.Array, mean: Callable[[Any], Any] = wide_mean_of_rows) -> jax.Array:
    return mean(leaf).astype(leaf.dtype) if is_floating(leaf) else leaf[0]


def average_far_rows(leaf: jax.Array) -> jax.Array:
    """Between processes, where comparing the rows would send them two more times."""
    return average_rows(leaf, lambda leaf: widen(leaf).mean(0))


def each_array(fn: Callable[[Any], jax.Array], tree: PyTree) -> PyTree:
    """Map `fn` over the leaves, showing it random keys as their key data."""

    def apply(leaf: Any) -> jax.Array:
        if not is_key(leaf):
            return fn(leaf)
        impl = jax.random.key_impl(leaf)
        return jax.random.wrap_key_data(fn(jax.random.key_data(leaf)), impl=impl)

    return jax.tree.map(apply, tree)


def local_row(tree: PyTree) -> Any:
    """The values of one of this process's workers, in NumPy."""

    def fetch(leaf: jax.Array) -> Any:
        if leaf.addressable_data(0).shape[1:] != leaf.shape[1:]:
            leaf = jax.device_put(leaf, leaf.sharding.update(spec=jax.P(leaf.sharding.spec[0])))  # type: ignore[attr-defined]
        return np.array(leaf.addressable_data(0))[0]

    return jax.tree.map(fetch, tree)


def require_leading_axis(tree: PyTree, size: int, caller: str, row: str = "worker") -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if np.shape(leaf)[:1] != (size,):
            raise ValueError(
                f"{caller} needs a leading axis of {size}, a row for each {row}, but leaf "
                f"{jax.tree_util.keystr(path) or '(root)'} has shape {np.shape(leaf)}. "
                "Workers.replicate gives every worker the same value."
            )


def require_exact(tree: PyTree, name: str) -> None:
    """Refuse host arrays that JAX would wrap round, overflow or unmask. Rounding is expected."""
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)):
        return
    for path, leaf in jax.tree.leaves_with_path(tree):
        if _is_host(leaf) and (fault := _fault(leaf)):
            raise ValueError(f"{name}{jax.tree_util.keystr(path)} {fault}")


def _is_host(leaf: Any) -> bool:
    is_array = hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array | jax.core.Tracer)
    return is_array or isinstance(leaf, int | float)


def _fault(leaf: Any) -> str | None:
    if np.ma.is_masked(leaf):
        return (
            "is a masked array, and JAX would use the values under the mask. Fill them with "
            ".filled(), and pass the mask as an array of its own."
        )
    leaf = np.asarray(leaf)
    if leaf.dtype.kind not in "iuf" or not leaf.size:
        return None
    narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
    if narrow == leaf.dtype:
        return None
    limits = np.finfo(narrow) if leaf.dtype.kind == "f" else np.iinfo(narrow)
    if limits.min <= leaf.min() and leaf.max() <= limits.max:
        return None
    outside = leaf[np.isfinite(leaf) & ((leaf < limits.min) | (leaf > limits.max))]
    if not outside.size:
        return None
    return (
        f"holds {outside[0]}, which doesn't fit in {narrow}, the widest that JAX uses by default. "
        "Shift or scale the values, or set jax_enable_x64."
    )

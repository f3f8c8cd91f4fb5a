"""Move arrays between the island's devices and the host of process 0, one at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from decentjax._trees import dtype_of, is_floating, wide_dtype
from decentjax.mixers import replace_rows, rows_of
from decentjax.workers import wide_mean_of_rows

#: Large odd numbers, to hash an entry's place with.
_ODD = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)


def computed(fn: Callable[..., Any], leaf: Any, *static: Any) -> Any:
    """`fn(leaf, *static)`, as NumPy arrays. All processes call it."""
    whole = getattr(leaf, "sharding", None)
    whole = jax.NamedSharding(whole.mesh, jax.P()) if isinstance(whole, jax.NamedSharding) else None
    with jax.set_mesh(None):
        result = jax.block_until_ready(_jitted(fn, whole, len(static))(leaf, *static))
    return jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), result)


def evaluated(fn: Callable[..., Any], leaf: Any, *static: Any) -> Any:
    """As `computed`, for a function that NumPy can run on a leaf that `is_on_host`."""
    with np.errstate(all="ignore"):
        return fn(np.asarray(leaf), *static) if is_on_host(leaf) else computed(fn, leaf, *static)


def update(fn: Callable[..., Any], leaf: Any, arguments: tuple[Any, ...], *static: Any) -> Any:
    """`fn(leaf, arguments, *static)`, which is sharded as `leaf` is. All processes call it."""
    with jax.set_mesh(None):
        leaf = jnp.asarray(leaf)
        sharding = leaf.sharding if leaf.committed else None
        new = _jitted(fn, sharding, len(static), 2)(leaf, arguments, *static)
    return jax.block_until_ready(new) if jax.process_count() > 1 else new


def is_on_host(leaf: Any) -> bool:
    """If so, NumPy can work on it where it is. JAX would first compile for each shape."""
    if jax.process_count() > 1 or not isinstance(leaf, jax.Array):
        return jax.process_count() == 1
    return [device.platform for device in leaf.devices()] == ["cpu"]


def blended(leaf: Any, keep: float, shift: np.ndarray) -> jax.Array:
    """`keep * leaf + shift`, for a leaf that `is_on_host`."""
    old = np.asarray(leaf)
    with np.errstate(all="ignore"):
        new = shift + (old if keep == 1 else shift.dtype.type(keep) * old) if keep else shift
        new = new if is_floating(leaf) else np.round(new)
        # JAX may share the memory of a NumPy array, and a step that donates it would overwrite it.
        whole = np.empty(old.shape, dtype_of(leaf))
        whole[...] = new
    if getattr(leaf, "committed", False):  # This takes a third of the time of `device_put`.
        return jax.make_array_from_callback(whole.shape, leaf.sharding, whole.__getitem__)
    with jax.set_mesh(None):
        return jax.device_put(whole)


def from_first(values: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Process 0's array, in every process."""
    if jax.process_count() == 1:
        return values
    with jax.set_mesh(None):
        own = np.zeros(shape, dtype) if values is None else np.asarray(values, dtype)
        return multihost_utils.broadcast_one_to_all(own)


def fetch(leaf: Any, rows: tuple[int, int] | None, is_stacked: bool) -> np.ndarray:
    """Some rows of a leaf; of the workers' mean, if it has a leading axis of them."""
    if is_stacked and rows is None and len(leaf) == 1 and leaf.is_fully_addressable:
        return np.array(leaf, wide_dtype(leaf))[0]  # One worker is its own mean.
    if is_stacked or not getattr(leaf, "is_fully_addressable", True):
        return computed(_mean_of_rows, leaf, rows, is_stacked)
    if rows is not None and isinstance(leaf, jax.Array):
        return computed(_mean_of_rows, leaf, rows, False)
    return np.array(leaf if rows is None else leaf[slice(*rows)], wide_dtype(leaf))


def fetch_state(leaf: Any) -> np.ndarray:
    """The workers' mean of a leaf of the model's state, whose constants keep their bits."""
    return evaluated(wide_mean_of_rows, leaf)


def placed_like(leaf: Any, values: np.ndarray, is_stacked: bool) -> Any:
    """`values`, sharded as the rows of `leaf` that they stand for, as far as they divide."""
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return values
    spec = list(sharding.spec)[is_stacked:]
    if spec and np.shape(values) != leaf.shape[is_stacked:]:
        spec[0] = None
    sharding, values = jax.NamedSharding(sharding.mesh, jax.P(*spec)), np.asarray(values)
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


@functools.lru_cache(maxsize=1024)
def _jitted(fn: Any, sharding: Any, statics: int, traced: int = 1) -> Any:
    """XLA lays out what is inside, also over a mesh's Explicit axes."""

    def call(*arguments: Any) -> Any:
        inner = lambda *arrays: fn(*arrays, *arguments[traced:])  # noqa: E731
        if sharding is None or not getattr(getattr(sharding, "mesh", 0), "explicit_axes", 0):
            return inner(*arguments[:traced])
        axes = sharding.mesh.explicit_axes
        return jax.sharding.auto_axes(inner, axes=axes, out_sharding=sharding)(*arguments[:traced])

    return jax.jit(call, out_shardings=sharding, static_argnums=range(traced, traced + statics))


def mean_of_workers(leaf: jax.Array, is_stacked: bool) -> jax.Array:
    return leaf.mean(0, wide_dtype(leaf)) if is_stacked else leaf.astype(wide_dtype(leaf))


def _mean_of_rows(leaf: jax.Array, rows: Any, is_stacked: bool) -> jax.Array:
    return mean_of_workers(rows_of(leaf, rows, int(is_stacked)), is_stacked)


def equalized(leaf: jax.Array, _: Any) -> jax.Array:
    return jnp.broadcast_to(mean_of_workers(leaf, True).astype(leaf.dtype), leaf.shape)


def moved(leaf: jax.Array, change: tuple[Any, Any], rows: Any, is_stacked: bool) -> jax.Array:
    """`keep * x + shift` in these rows."""
    (keep, shift), old = change, rows_of(leaf, rows, int(is_stacked))
    new = jnp.where(keep == 0, shift, keep * old.astype(shift.dtype) + shift)
    return replace_rows(leaf, rows, new.astype(leaf.dtype), int(is_stacked))


def following(
    copy: jax.Array, change: tuple[Any, Any], rows: Any, is_stacked: bool, averages: bool
) -> jax.Array:
    """A copy of a parameter's rows, moved as that was from the first array to the second."""
    old, new = (rows_of(x, rows, int(is_stacked)).astype(wide_dtype(copy)) for x in change)
    return (copy + mean_of_workers(new - old, averages)).astype(copy.dtype)


def summary(leaf: jax.Array) -> jax.Array:
    """The norm, and two sums with signs that depend on the place. Rounding barely changes them."""
    leaf, place = leaf.astype(jnp.float32), jnp.zeros(leaf.shape, jnp.uint32)
    leaf = jnp.where(jnp.isfinite(leaf), leaf, 0)
    for axis in range(leaf.ndim):
        place = (place + jax.lax.broadcasted_iota(jnp.uint32, leaf.shape, axis)) * np.uint32(
            _ODD[0]
        )
        place ^= place >> 15
    signed = (jnp.where(place * np.uint32(odd) >> 31, -leaf, leaf).sum() for odd in _ODD[1:])
    return jnp.stack([jnp.sqrt(jnp.square(leaf).sum()), *signed])

"""Find out how the workers of the running mapped function are laid out."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from decentjax._trees import PyTree

#: An axis name as JAX takes it, or an `Axis` that is already resolved.
AxisName: TypeAlias = Hashable

WORKERS = "workers"
#: With several workers a device, `WORKERS` stands for this pair: the mesh axis, the vmap axis.
SPLIT_WORKERS = ("worker_device", "worker_on_device")


@dataclasses.dataclass(frozen=True)
class Axis:
    """The workers that a collective spans.

    Worker `r` is row `r % per_device` of device `r // per_device`. The axis may be cut into
    groups that act side by side: a group has `size` members whose ranks are `stride` apart.
    """

    device_names: tuple[Hashable, ...]
    local_names: tuple[Hashable, ...]
    devices: int
    per_device: int
    size: int
    stride: int = 1

    @property
    def names(self) -> tuple[Hashable, ...]:
        return self.device_names + self.local_names

    @property
    def world(self) -> int:
        """The number of workers in all groups together."""
        return self.devices * self.per_device

    @property
    def is_machine(self) -> bool:
        """Whether this came from `within`."""
        return self.stride == 1 and self.size < self.world

    def within(self, local_size: int) -> "Axis":
        """Groups of `local_size` consecutive workers: the workers of one machine."""
        return dataclasses.replace(self, size=local_size)

    def across(self, local_size: int) -> "Axis":
        """Groups of the workers that hold the same place on their machines."""
        return dataclasses.replace(
            self, size=self.size // local_size, stride=self.stride * local_size
        )

    def device_index(self) -> jax.Array:
        return _index(self.device_names)

    def local_index(self) -> jax.Array:
        return _index(self.local_names)

    def rank(self) -> jax.Array:
        """This worker's rank in its group."""
        rank = self.device_index() * self.per_device + self.local_index()
        return rank if self.size == self.world else rank // self.stride % self.size

    def block(self, leaf: jax.Array) -> jax.Array:
        """`leaf` of all this device's workers, stacked. Moves no data."""
        if not self.local_names:
            return leaf[None]
        for name in reversed(self.local_names):
            leaf = lax.all_gather(leaf, name)
        return leaf.reshape(self.per_device, *leaf.shape[len(self.local_names) :])

    def shared(self, value: Any) -> Any:
        """Tell `vmap` that all workers hold the same scalar, so that a branch on it stays one.

        Otherwise `cond` becomes `select` and every branch runs. Devices exchange nothing.
        """
        if self.local_names and isinstance(value, jax.core.Tracer):
            return lax.pmax(value.astype(jnp.int32), self.local_names).astype(value.dtype)
        return value

    def is_checked(self) -> bool:
        """Whether we are under a `shard_map` that tracks which values differ by device."""
        return bool(varying_axes(self.device_index()))

    def vary(self, tree: PyTree) -> PyTree:
        """Mark `tree` as differing by worker, for a checked `shard_map`."""
        axes = varying_axes(self.device_index())
        return jax.tree.map(lambda leaf: vary_over(leaf, axes), tree)


def _index(names: tuple[Hashable, ...]) -> jax.Array:
    index = jnp.zeros((), jnp.int32)
    for name in names:
        index = index * lax.axis_size(name) + lax.axis_index(name)
    return index


def varying_axes(leaf: Any) -> frozenset[Hashable]:
    return jax.typeof(leaf).manual_axis_type.varying


def vary_over(leaf: Any, axes: frozenset[Hashable]) -> Any:
    missing = axes - varying_axes(leaf)
    return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf


def vary_like(tree: PyTree, reference: PyTree) -> PyTree:
    """Make each leaf differ by worker where `reference` does, as a checked `scan` demands."""
    return jax.tree.map(lambda leaf, like: vary_over(leaf, varying_axes(like)), tree, reference)


@jax.custom_batching.custom_vmap
def largest_under_vmap(value: jax.Array) -> jax.Array:
    """The largest of a scalar along all `vmap` axes, so that a branch on it stays a branch."""
    return value


largest_under_vmap.def_vmap(lambda size, is_batched, x: (largest_under_vmap(x.max()), False))


def model_is_sharded() -> bool:
    """Whether the compiler may have split a worker's arrays over several devices."""
    mesh = jax.sharding.get_abstract_mesh()
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


_aliases: contextvars.ContextVar[dict[str, AxisName]] = contextvars.ContextVar("aliases")


@contextlib.contextmanager
def default_axis(name: str, axis_name: AxisName) -> Iterator[None]:
    """Let `WORKERS` and the user's `name` stand for `axis_name`, wherever they aren't bound."""
    token = _aliases.set({alias: axis_name for alias in (WORKERS, name) if alias != axis_name})
    try:
        yield
    finally:
        _aliases.reset(token)


def find_axis(axis_name: AxisName = WORKERS) -> Axis | None:
    """The layout of `axis_name`, or None outside a function mapped over it."""
    if isinstance(axis_name, Axis):
        return axis_name
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    try:
        sizes = {name: lax.axis_size(name) for name in names}
    except NameError:
        aliases: dict[Any, AxisName] = {WORKERS: SPLIT_WORKERS} | _aliases.get({})
        return find_axis(aliases[names[0]]) if len(names) == 1 and names[0] in aliases else None
    manual = jax.sharding.get_abstract_mesh().manual_axes
    device_names = tuple(name for name in names if name in manual)
    local_names = tuple(name for name in names if name not in manual)
    if names != device_names + local_names:
        raise ValueError(f"In axis_name={axis_name!r}, put the mesh axes before the vmap axes.")
    devices = math.prod(sizes[name] for name in device_names)
    per_device = math.prod(sizes[name] for name in local_names)
    return Axis(device_names, local_names, devices, per_device, devices * per_device)


def resolve(axis_name: AxisName = WORKERS) -> Axis:
    """The layout of `axis_name`, or an error that says how to bind it."""
    axis = find_axis(axis_name)
    if axis is None:
        raise NameError(
            f"There is no worker axis named {axis_name!r} here. Call this inside a function "
            "mapped with dj.Workers(n).map(fn), or inside your own shard_map, pmap or vmap, "
            "passing the name of its axis as axis_name=."
        )
    return axis


def rank(*, axis_name: AxisName = WORKERS) -> jax.Array:
    """This worker's index, from 0, as an int32 scalar.

    Args:
      axis_name: the worker axis.

    Returns:
      The rank.

    >>> dj.Workers(3).map(lambda _: dj.rank())(jnp.zeros(3)).tolist()
    [0, 1, 2]
    """
    return resolve(axis_name).rank()

"""Where the workers are, and two ways to map one worker's function over all of them.

Such a function is `fn(own, pooled, shared)`. Leaves of `own` have a leading axis of workers, those
of `pooled` one of groups (a group is a device, or the devices of a sharded worker), and those of
`shared` none. Everything here runs with Auto axes; see `_axis_types`.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from decentjax._trees import PyTree, is_key, is_traced
from decentjax.collectives import SPLIT_WORKERS, default_axis
from decentjax.workers._arrays import each_array
from decentjax.workers._axis_types import retyped, with_types

WorkerFn: TypeAlias = Callable[[PyTree, PyTree, PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class Placement:
    size: int
    mesh: Mesh
    #: The axis of the mesh that the groups lie along.
    mesh_axis: str
    #: What the user calls the workers' axis.
    name: str
    batch_axes: tuple[str, ...] = ()

    @property
    def groups(self) -> int:
        return self.mesh.shape[self.mesh_axis]

    @property
    def per_group(self) -> int:
        return self.size // self.groups

    @property
    def is_sharded(self) -> bool:
        return len(self.mesh.axis_names) > 1

    @property
    def axis_name(self) -> Hashable:
        return SPLIT_WORKERS if 1 < self.groups < self.size else self.name

    @property
    def batch_pieces(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.batch_axes)

    @functools.cached_property
    def auto_mesh(self) -> Mesh:
        return with_types(self.mesh, ())

    @functools.cached_property
    def rows(self) -> NamedSharding:
        """The sharding of an array with a row for each worker."""
        return NamedSharding(self.mesh, P(self.mesh_axis))

    @functools.cached_property
    def spans_processes(self) -> bool:
        """Whether the job has several processes, and all take part."""
        processes = {device.process_index for device in self.mesh.devices.flat}
        return len(processes) == jax.process_count() > 1

    def model_spec(self, leaf: Any) -> tuple[Any, ...]:
        """How `leaf` is split over the mesh axes other than the workers'."""
        concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if not concrete or not isinstance(leaf.sharding, NamedSharding):
            return ()
        model_axes = set(self.mesh.axis_names) - {self.mesh_axis}
        return tuple(
            entry if set(jax.tree.leaves(entry)) <= model_axes else None
            for entry in leaf.sharding.spec
        )

    def of_first_process(self, tree: PyTree) -> PyTree:
        """`tree`, with process 0's values in the leaves that are neither sharded nor traced.

        The processes compare checksums first, so that weights which all have loaded cross no link.
        """
        leaves, structure = jax.tree.flatten(tree)
        whole = [i for i, x in enumerate(leaves) if not (is_traced(x) or any(self.model_spec(x)))]
        if self.rows.is_fully_addressable or not whole:
            return tree
        with jax.set_mesh(None):
            sums = multihost_utils.process_allgather(
                np.stack([_checksum(leaves[i]) for i in whole])
            )
            for i in itertools.compress(whole, (sums != sums[0]).any((0, 2))):
                leaves[i] = each_array(_broadcast, leaves[i])
        return jax.tree.unflatten(structure, leaves)

    def share(self, tree: PyTree) -> PyTree:
        """Process 0's `tree`, once on each group of devices: no axis of workers, and no copy."""

        def share(leaf: Any) -> jax.Array:
            spec = self.model_spec(leaf)
            sharding = NamedSharding(self.mesh, P(*spec))
            if any(spec) or sharding.is_fully_addressable:
                return jax.device_put(leaf, sharding)
            value = np.asarray(leaf)
            return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)

        return each_array(share, self.of_first_process(tree))

    def unshare(self, tree: PyTree) -> PyTree:
        """What `share` gave, in arrays that go with those of `Workers.average`."""

        def unshare(leaf: jax.Array) -> jax.Array:
            if any(spec := self.model_spec(leaf)):
                return jax.device_put(leaf, NamedSharding(self.mesh, P(*spec)))
            if is_traced(leaf) or (self.mesh.size == 1 and not self.mesh.explicit_axes):
                return leaf
            return jnp.asarray(np.asarray(leaf))

        return each_array(unshare, tree)

    def pool(self, tree: PyTree, local_ranks: Sequence[int]) -> PyTree:
        """Place NumPy arrays that have a row for each of this process's groups."""
        mine = [rank // self.per_group for rank in local_ranks[:: self.per_group]]

        def place(leaf: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(
                (self.groups, *leaf.shape[1:]),
                self.rows,
                lambda index: leaf[mine.index(index[0].start or 0)][None],  # type: ignore[index]
            )

        return jax.tree.map(place, tree)

    def under_shard_map(self, fn: WorkerFn, in_place: bool = False) -> WorkerFn:
        """`fn` under `shard_map`, where a collective sends just what it says."""

        def apart(leaf: jax.Array) -> jax.Array:
            # An update that is fused with the reshape doesn't happen in place.
            return jax.lax.optimization_barrier(leaf) if in_place else leaf

        def on_group(own: PyTree, pooled: PyTree, shared: PyTree) -> PyTree:
            pooled = jax.tree.map(lambda x: x[0], pooled)
            if self.per_group > 1:
                return self._in_group(fn)(own, pooled, shared)
            result = self._named(fn)(jax.tree.map(lambda x: apart(x[0]), own), pooled, shared)
            return jax.tree.map(lambda x: apart(jnp.asarray(x))[None], result)

        def alone(*arguments: PyTree) -> PyTree:
            # This `vmap` only names the axis. Batching a model, even by one, makes it slower.
            named = jax.vmap(lambda: on_group(*arguments), axis_name=self.name, axis_size=1)
            return jax.tree.map(lambda x: x[0], named())

        if self.size == 1:
            return alone
        if self.groups == 1:
            return on_group
        rows = P(self.mesh_axis)
        return jax.shard_map(
            on_group,
            mesh=self.auto_mesh,
            in_specs=(rows, rows, P()),
            out_specs=rows,
            axis_names={self.mesh_axis},
            check_vma=False,
        )

    def under_vmap(self, fn: WorkerFn, explicit_rows: bool = False) -> WorkerFn:
        """`fn` under `vmap`, for the compiler to partition. It may gather what is exchanged.

        This is for a sharded model, whose embedding can abort XLA inside `under_shard_map`. With
        `explicit_rows`, `fn` may make the workers' own axis Explicit too.
        """
        auto, groups = self.auto_mesh, self.groups
        outside = with_types(auto, (self.mesh_axis,)) if explicit_rows else auto

        def on_group(*arguments: PyTree) -> PyTree:
            run = self._in_group(fn) if self.per_group > 1 or groups == 1 else self._named(fn)
            with jax.sharding.use_abstract_mesh(auto.abstract_mesh):
                result = run(*(retyped(arguments, auto) if explicit_rows else arguments))
            return retyped(result, outside) if explicit_rows else result

        def run(own: PyTree, pooled: PyTree, shared: PyTree) -> PyTree:
            split = self.per_group > 1 or groups == 1
            if split:
                own = jax.tree.map(lambda x: x.reshape(groups, self.per_group, *x.shape[1:]), own)
            with jax.sharding.use_abstract_mesh(outside.abstract_mesh):
                if explicit_rows:
                    own, pooled = retyped((own, pooled), outside, P(self.mesh_axis))
                    shared = retyped(shared, outside)
                result = jax.vmap(
                    on_group,
                    (0, 0, None),
                    axis_name=SPLIT_WORKERS[0] if split else self.name,
                    axis_size=groups,
                    spmd_axis_name=None if explicit_rows else self.mesh_axis,
                )(own, pooled, shared)
            if explicit_rows:
                result = retyped(result, auto)
            if split:
                result = jax.tree.map(lambda x: x.reshape(self.size, *x.shape[2:]), result)
            return result

        return run

    def agreed(self, rows: jax.Array) -> jax.Array:
        """The value that all workers hold. Each device reads its own, so nothing is sent."""
        if self.groups == 1:
            return rows[0]
        return jax.shard_map(
            lambda own: own[0],
            mesh=self.auto_mesh,
            in_specs=P(self.mesh_axis),
            out_specs=P(),
            axis_names={self.mesh_axis},
            check_vma=False,
        )(rows)

    def _in_group(self, fn: WorkerFn) -> WorkerFn:
        name = self.name if self.groups == 1 else SPLIT_WORKERS[1]
        return jax.vmap(self._named(fn), (0, None, None), axis_name=name, axis_size=self.per_group)

    def _named(self, fn: WorkerFn) -> WorkerFn:
        return default_axis(self.name, self.axis_name)(fn)


def _checksum(leaf: Any) -> np.ndarray:
    value = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    digest = hashlib.sha256(np.ravel(value).view(np.uint8).data).digest()
    return np.frombuffer(digest[:16], np.uint8)


def _broadcast(leaf: Any) -> Any:
    value = np.asarray(leaf)
    return multihost_utils.broadcast_one_to_all(value).astype(value.dtype)

"""Place workers on devices, and move pytrees to and from them."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from decentjax._checks import integer
from decentjax._trees import PyTree, is_floating, is_key, is_traced, lists_to_arrays
from decentjax.collectives import SPLIT_WORKERS, WORKERS, checksum
from decentjax.transforms import checked_optimizer
from decentjax.workers._arrays import (
    average_far_rows,
    average_rows,
    each_array,
    local_row,
    repeat_rows,
    require_exact,
    require_leading_axis,
)
from decentjax.workers._axis_types import mirrored_arguments
from decentjax.workers._compile import Mapped, on_mesh
from decentjax.workers._devices import choose_devices
from decentjax.workers._placement import Placement
from decentjax.workers._tracing import over_workers

_MOST_WORKERS = 10_000_000
#: Up to this size, a copy through the host is quicker than compiling one.
_VIA_HOST_BYTES = 4 * 2**20


class Workers:
    """`n` workers, placed on devices.

    Each worker gets a device where there are enough. Otherwise they share the most devices
    that divide `n`, and the results are the same. The workers of a process have adjacent ranks.

    Args:
      n: the number of workers; by default, one a device. At most 10,000,000.
      devices: the devices to choose from; by default, those of all processes.
      mesh: instead of `devices`, a mesh with an axis for the workers. Each worker is then the
        group of devices along the other axes, Auto or Explicit, and arrays stay sharded over those.
      axis_name: the name of the workers' axis. Transformations find it without being told.
      batch_axis: other axes of the mesh, such as "fsdp", over which `Trainer` and `fit` split a
        worker's batch.

    Attributes:
      size: the number of workers.
      mesh: the devices in use.
      axis_name: the name for your own `lax.pmean` or Flax's BatchNorm inside `map`. It is a
        tuple when there are several devices with several workers each.
      local_ranks: the ranks of this process's workers.

    >>> workers = dj.Workers(4)
    >>> x = workers.map(lambda x: x + dj.rank())(workers.replicate(1.0))
    >>> workers.gather(x).tolist(), workers.average(x).item()
    ([1.0, 2.0, 3.0, 4.0], 2.5)
    """

    def __init__(
        self,
        n: int | None = None,
        devices: Sequence[Any] | None = None,
        *,
        mesh: Mesh | None = None,
        axis_name: str = WORKERS,
        batch_axis: str | Sequence[str] | None = None,
    ) -> None:
        n = None if n is None else integer("n", n, 1, _MOST_WORKERS)
        if mesh is not None and devices is not None:
            raise ValueError("Give Workers either devices or mesh, not both.")
        if not isinstance(axis_name, str):
            raise TypeError(f"axis_name must name one axis of the mesh, got {axis_name!r}.")
        is_users = mesh is not None
        mesh = Mesh(choose_devices(n, devices), (axis_name,)) if mesh is None else mesh
        if axis_name not in mesh.axis_names:
            raise ValueError(
                f"The mesh needs an axis named {axis_name!r}, got {mesh.axis_names}. "
                "Say which holds the workers with axis_name=."
            )
        batch_axes = tuple(jax.tree.leaves(batch_axis))
        if not set(batch_axes) <= (others := set(mesh.axis_names) - {axis_name}):
            raise ValueError(
                f"batch_axis must be among the mesh's other axes, {sorted(others)}; "
                f"got {batch_axis!r}."
            )
        groups = mesh.shape[axis_name]
        self.size: int = groups if n is None else n
        if self.size % groups:
            raise ValueError(f"n must be a multiple of the mesh's {groups} workers, got {n}.")

        # A collective over the workers' name must never cover only some of them.
        renamed = 1 < groups < self.size or (groups == 1 and not is_users)
        self._mesh_axis = SPLIT_WORKERS[0] if renamed else axis_name
        names = tuple(self._mesh_axis if name == axis_name else name for name in mesh.axis_names)
        self.mesh = Mesh(mesh.devices, names, axis_types=mesh.axis_types)
        # For the other packages of decentjax, and not for users.
        self.placement = Placement(self.size, self.mesh, self._mesh_axis, axis_name, batch_axes)
        self.axis_name: Hashable = self.placement.axis_name
        held = self.placement.rows.addressable_devices_indices_map((self.size,)).values()
        self.local_ranks: tuple[int, ...] = tuple(
            sorted({rank for index in held for rank in range(self.size)[index[0]]})  # type: ignore[index]
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workers) and self.placement == other.placement

    def __hash__(self) -> int:
        return hash(self.placement)

    def __repr__(self) -> str:
        platform = self.mesh.devices.flat[0].platform
        return f"Workers({self.size}, on {self.mesh.size} {platform} device(s))"

    def map(
        self,
        fn: Callable[..., Any],
        donate_argnums: int | Sequence[int] = (),
        *,
        shared_argnums: int | Sequence[int] = (),
    ) -> Mapped:
        """Compile `fn`, which is one worker's view, to run on all workers.

        Args:
          fn: a function of pytrees, in which our collectives and transformations work.
          donate_argnums: as for `jax.jit`.
          shared_argnums: arguments that every worker gets whole, such as frozen weights.

        Returns:
          A function whose results, and other arguments, have a leading axis of workers. It has
          `lower`, can be traced and differentiated, and is safe to call in a plain loop.

        >>> dj.Workers(2).map(jnp.dot, shared_argnums=1)(jnp.eye(2), jnp.array([3, 4])).tolist()
        [3.0, 4.0]
        """
        shared = [integer("shared_argnums", i, 0) for i in np.ravel(shared_argnums)]
        run = over_workers(fn, self.placement, shared, in_place=donate_argnums != ())
        return Mapped(run, self.placement, donate_argnums)

    def lift(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """`tx` for a plain `jax.jit` loop, which takes its gradients with `jax.vmap`.

        Args:
          tx: any transformation.

        Returns:
          A transformation whose `init` and `update` take and return trees with a leading axis of
          workers, sharded as they came. An extra argument has that axis too, or is one number.

        >>> tx, params = dj.Workers(2).lift(dj.allreduce(optax.sgd(1.0))), jnp.zeros(2)
        >>> jax.jit(tx.update)(jnp.array([1.0, 3.0]), tx.init(params), params)[0].tolist()
        [-2.0, -2.0]
        """
        tx, placement = checked_optimizer(tx, "tx"), self.placement

        def step(params: PyTree, grads: PyTree, state: PyTree, own: Any, shared: Any) -> PyTree:
            return tx.update(grads, state, params, **own, **shared)

        init = Mapped(over_workers(tx.init, placement, (), False, is_users=False), placement)
        stepper = Mapped(over_workers(step, placement, (4,), False, is_users=False), placement)

        def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> PyTree:
            shared = {k: v for k, v in extra.items() if not any(map(np.ndim, jax.tree.leaves(v)))}
            own = {name: value for name, value in extra.items() if name not in shared}
            return stepper(params, grads, state, own, shared)

        return optax.GradientTransformationExtraArgs(init, update)

    def replicate(self, tree: PyTree) -> PyTree:
        """Give every worker a copy of process 0's `tree`.

        A leaf that is sharded over the other axes of the mesh stays so.
        """

        def spread(leaf: Any) -> jax.Array:
            spec = self.placement.model_spec(leaf)
            if isinstance(leaf, jax.core.Tracer):
                return repeat_rows(leaf, self.size)
            is_large = isinstance(leaf, jax.Array) and leaf.nbytes > _VIA_HOST_BYTES
            if any(spec) or (is_large and self.placement.rows.is_fully_addressable):
                leaf = jax.device_put(leaf, NamedSharding(self.mesh, P(*spec)))
                return self._compute(repeat_rows, P(self._mesh_axis, *spec), leaf, self.size)
            return self._assemble(np.asarray(leaf)[None], np.zeros_like)

        require_exact(tree, "tree")
        return each_array(spread, self.placement.of_first_process(tree))

    def split(self, key: jax.Array) -> jax.Array:
        """A different key for each worker, the same in every placement."""
        return self.shard(jax.random.split(key, self.size))

    def shard(self, tree: PyTree) -> PyTree:
        """Give worker i row i of each leaf. Every process passes the rows of all workers."""
        tree = lists_to_arrays(tree)
        require_leading_axis(tree, self.size, "Workers.shard")
        require_exact(tree, "tree")
        return each_array(self._place, tree)

    def shard_local(self, tree: PyTree) -> PyTree:
        """Like `shard`, but each process passes only the rows of its `local_ranks`."""
        tree = lists_to_arrays(tree)
        require_leading_axis(
            tree, len(self.local_ranks), "Workers.shard_local", "worker of this process"
        )
        require_exact(tree, "tree")
        rows = functools.partial(np.searchsorted, self.local_ranks)
        return each_array(lambda leaf: self._assemble(np.asarray(leaf), rows), tree)

    def average(self, tree: PyTree) -> PyTree:
        """One copy of `tree`: the workers' mean of floating leaves, rank 0's of the others.

        The results are ordinary arrays of this process, except where the model is sharded.
        """
        is_far = self.placement.spans_processes
        mean = average_far_rows if is_far else average_rows
        is_on_host = not is_far and self.mesh.devices.flat[0].platform == "cpu"

        def average(leaf: Any, is_agreed: bool) -> jax.Array:
            if isinstance(leaf, jax.core.Tracer):
                return mean(leaf)
            spec = self.placement.model_spec(leaf)[1:]
            if is_on_host and not any(spec):  # NumPy needn't compile, nor copy one worker's row.
                with np.errstate(all="ignore"):
                    rows: Any = np.asarray(leaf) if isinstance(leaf, jax.Array) else np.array(leaf)
                    return jax.device_put(rows[0] if self.size == 1 else mean(rows))
            if is_agreed and any(spec):
                return self._compute(_own_row, P(*spec), leaf, self.placement)
            if is_agreed:
                return jnp.asarray(local_row(leaf))
            result = self._compute(mean, P(*spec), self._place(leaf))
            return result if any(spec) else jnp.asarray(np.asarray(result))

        tree = lists_to_arrays(tree)
        require_leading_axis(tree, self.size, "Workers.average")
        agreed = self._agreed(jax.tree.leaves(tree))
        return each_array(lambda leaf: average(leaf, id(leaf) in agreed), tree)

    def _agreed(self, leaves: list[Any]) -> set[int]:
        """The ids of the leaves that would cross a link, though all workers have the same bits."""
        if is_traced(leaves) or not self.placement.spans_processes:
            return set()
        far = [x for x in leaves if not getattr(x, "is_fully_addressable", True) and is_floating(x)]
        far = [x for x in far if x.sharding.spec[:1] == (self._mesh_axis,)]
        sums: Any = np.asarray(self._compute(_checksums, P(), far)) if far else []
        return {id(leaf) for leaf, row in zip(far, sums, strict=True) if len(set(row)) == 1}

    def gather(self, tree: PyTree) -> PyTree:
        """All workers' values as NumPy arrays, on every process. Keys come as their key data."""

        def fetch(leaf: Any) -> np.ndarray:
            leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
            if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
                leaf = self._compute(_same, P(), leaf)
            return np.array(leaf)

        require_leading_axis(tree, self.size, "Workers.gather")
        return jax.tree.map(fetch, tree)

    def _place(self, leaf: Any) -> jax.Array:
        sharding = NamedSharding(
            self.mesh, P(self._mesh_axis, *self.placement.model_spec(leaf)[1:])
        )
        if isinstance(leaf, jax.core.Tracer) or (
            isinstance(leaf, jax.Array)
            and (sharding.is_fully_addressable or not leaf.is_fully_addressable)
        ):
            return jax.device_put(leaf, sharding)
        return self._assemble(np.asarray(leaf), _same)

    def _assemble(self, source: np.ndarray, rows: Callable[[np.ndarray], Any]) -> jax.Array:
        """An array whose worker r holds a copy of `source[rows(r)]`."""
        ranks = np.arange(self.size)
        return jax.make_array_from_callback(
            (self.size, *source.shape[1:]),
            self.placement.rows,
            lambda index: source[rows(ranks[index[0]])],  # type: ignore[index]
        )

    def _compute(self, fn: Callable[..., Any], spec: P, tree: PyTree, *static: Any) -> jax.Array:
        if (auto := with_auto_mesh(self)) is not self:
            layout = jax.tree.map(lambda x: NamedSharding(auto.mesh, x.sharding.spec), tree)
            result = auto._compute(fn, spec, jax.device_put(tree, layout), *static)
            return jax.device_put(result, NamedSharding(self.mesh, spec))
        sharding = NamedSharding(self.mesh, spec)
        compiled = jax.jit(fn, static_argnums=range(1, 1 + len(static)), out_shardings=sharding)
        with on_mesh(self.mesh, tree):
            return compiled(tree, *static).block_until_ready()


def checked_workers(workers: Any) -> Workers:
    if isinstance(workers, Workers):
        return workers
    return Workers(None if workers is None else integer("workers", workers))


def keys_for(workers: Workers, seed: int, stream: int = 0) -> jax.Array:
    """A key for each worker. Each `stream` of a seed has others."""
    with jax.set_mesh(None):
        return workers.split(jax.random.fold_in(jax.random.key(seed), stream))


def with_auto_mesh(workers: Workers) -> Workers:
    """The same workers on a mesh without Explicit axes."""
    if not workers.mesh.explicit_axes:
        return workers
    auto = copy.copy(workers)
    auto.mesh = workers.placement.auto_mesh
    auto.placement = dataclasses.replace(workers.placement, mesh=auto.mesh)
    return auto


def zeros_for(workers: Workers, shapes: PyTree, params: PyTree) -> PyTree:
    """A row of zeros for each worker. A leaf that mirrors one of `params` is sharded as that is."""
    rows = jax.tree.map(lambda x: x.update(shape=(workers.size, *x.shape)), shapes)
    (leaves, structure), sources = jax.tree.flatten(rows), jax.tree.leaves(params)

    def zeros(leaf: Any, source: int | None) -> jax.Array:
        sharding = None if source is None else getattr(sources[source], "sharding", None)
        sharding = sharding if isinstance(sharding, NamedSharding) else workers.placement.rows
        return jnp.zeros(leaf.shape, leaf.dtype, device=sharding)

    with jax.set_mesh(None):
        return jax.tree.unflatten(structure, map(zeros, leaves, mirrored_arguments(rows, [params])))


def _checksums(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack(list(map(jax.vmap(checksum), leaves)))


def _own_row(leaf: jax.Array, placement: Placement) -> jax.Array:
    return placement.agreed(leaf)


def _same(value: Any) -> Any:
    return value

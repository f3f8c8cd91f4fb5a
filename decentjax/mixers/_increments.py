"""The mean of increments, such as gradients or progress, from compressed messages.

What compression loses is fed back into the next increment. That suits increments only: a sparse
message of the parameters themselves would zero the model.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from decentjax._trees import (
    PyTree,
    new_count,
    per_worker_scalar,
    wide_dtype,
    wide_zeros,
)
from decentjax.collectives import (
    Axis,
    all_gather,
    all_to_all,
    by_row,
    from_chunks,
    gather_chunks,
    has_phases,
    mean,
    mean_of_rows,
    model_is_sharded,
    scatter_mean,
    to_chunks,
    weighted_share,
)
from decentjax.compression import (
    Codec,
    Compressor,
    PowerSGD,
    as_matrix,
    as_real,
    orthonormal,
    product,
    unit_columns,
)


class CompressionState(NamedTuple):
    #: What this worker still owes, or None without error feedback. The results so far, plus the
    #: workers' mean residual, add up to the exact means so far.
    residual: PyTree
    #: PowerSGD's right factors, of all leaves that have one, as one flat array; or None.
    factors: jax.Array | None
    #: How many rounds have drawn random numbers; None if the compressor needs none.
    draws: jax.Array | None = None


def round_key(compressor: Compressor, turn: Any, *more: Any) -> jax.Array | None:
    """A random key for each value of these integers, if the compressor wants one."""
    if not compressor.needs_key:
        return None
    key = jax.random.key(0, impl="threefry2x32")
    for number in (turn, *more):
        key = jax.random.fold_in(key, number)
    return key


def require_contraction(compressor: Compressor) -> None:
    if compressor._expands:
        raise ValueError(
            f"The error of {compressor!r} can exceed the array, so sending it later diverges. "
            "Leave unbiased=True out, or use dj.allreduce(..., error_feedback=False)."
        )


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
        return mean(tree, axis_name=axis)
    return gather_chunks(mean(scatter_mean(tree, within), axis_name=across), tree, within)


@dataclasses.dataclass(frozen=True)
class CompressedMean:
    """An estimate of the mean that is the same on all workers, in at least float32."""

    compressor: Compressor
    error_feedback: bool = True
    local_size: int = 1

    def __post_init__(self) -> None:
        if self.error_feedback:
            require_contraction(self.compressor)

    def init(self, params: PyTree) -> CompressionState:
        factors = None
        if isinstance(self.compressor, PowerSGD):
            leaves = jax.tree.leaves(params)
            first = [
                _first_factor(leaves[i], rank) for i, (_, rank) in self._shapes(leaves).items()
            ]
            factors = _flat(first) + per_worker_scalar(0, jnp.float32, params)
        residual = wide_zeros(params) if self.error_feedback else None
        return CompressionState(
            residual, factors, new_count() if self.compressor.needs_key else None
        )

    def __call__(
        self, tree: PyTree, state: CompressionState, axis: Axis, weight: jax.Array | None = None
    ) -> tuple[PyTree, CompressionState]:
        within, across = machines(axis, self.local_size)
        tree = weighted_share(jax.tree.map(as_real, tree), weight, axis)
        _, factors, draws = state
        keys = [round_key(self.compressor, draws, axis.rank(), stage) for stage in range(2)]
        if self.error_feedback:
            tree = optax.tree.add(tree, state.residual)
        if across.size == 1:  # Nothing leaves the machine.
            result, residual = mean(tree, axis_name=axis), wide_zeros(tree)
        elif factors is not None:
            result, residual, factors = self._power_iteration(tree, factors, axis)
        elif within.size == 1:
            result, residual = self._scatter_then_gather(tree, axis, keys)
        else:
            chunks, owed = self._scatter_then_gather(scatter_mean(tree, within), across, keys)
            result = gather_chunks(chunks, tree, within)
            residual = jax.tree.map(
                lambda chunk, leaf: from_chunks(
                    _own_row(within, within.size * chunk[None], 0), leaf
                ),
                owed,
                tree,
            )
        residual = residual if self.error_feedback else None
        return result, CompressionState(residual, factors, None if draws is None else draws + 1)

    def _comb_axis(self, leaf: jax.Array, count: int) -> int | None:
        """An axis to deal out entry by entry. Unlike flattening, that keeps a sharding."""
        even = (i for i, size in enumerate(leaf.shape) if size and size % count == 0)
        return next(even, None) if self.compressor.by_blocks else None

    def _deal(self, leaf: jax.Array, count: int) -> jax.Array:
        if (i := self._comb_axis(leaf, count)) is None:
            return to_chunks(leaf, count)
        shape = (*leaf.shape[:i], leaf.shape[i] // count, count, *leaf.shape[i + 1 :])
        return jnp.moveaxis(leaf.reshape(shape), i + 1, 0)

    def _collect(self, chunks: jax.Array, like: jax.Array) -> jax.Array:
        if (i := self._comb_axis(like, len(chunks))) is None:
            return from_chunks(chunks, like)
        return jnp.moveaxis(chunks, 0, i + 1).reshape(like.shape)

    def _scatter_then_gather(
        self, tree: PyTree, axis: Axis, keys: list[Any]
    ) -> tuple[PyTree, PyTree]:
        """Worker j averages chunk j of each leaf, and hands it out compressed again.

        With error feedback a worker's own chunk, which goes nowhere, is not compressed the first
        time. Its place in the residual holds the second compression's error instead.
        """
        each_row = functools.partial(jax.vmap, axis_size=axis.size)
        dealt = jax.tree.map(lambda leaf: self._deal(leaf, axis.size), tree)
        codec = Codec(self.compressor, jax.tree.map(lambda x: x[0], dealt), model_is_sharded())
        chunks, decode_rows = each_row(codec.join)(dealt), each_row(codec.decode_joined)

        def average(received: jax.Array, own: jax.Array) -> jax.Array:
            if self.error_feedback:
                received = _own_row(axis, jnp.broadcast_to(own, received.shape), received)
            return mean_of_rows(received)

        def collect(rows: list[jax.Array]) -> PyTree:
            return jax.tree.map(self._collect, each_row(codec.split)(rows), tree)

        row_keys = None if keys[0] is None else jax.random.split(keys[0], axis.size)
        sent = each_row(codec.encode_joined)(chunks, row_keys)
        owed = lost(chunks, decode_rows(sent))
        own = [lax.dynamic_index_in_dim(rows, axis.rank()) for rows in chunks]
        if self.error_feedback and has_phases(axis.devices):
            # Or an accelerator holds the gradients, and what it decodes of them, while it sends.
            sent, owed, own = lax.optimization_barrier((sent, owed, own))
        averaged = list(map(average, decode_rows(all_to_all(sent, axis)), own))
        averaged = codec.without_padding(averaged, axis.rank(), axis.size, tree)
        handed_out = codec.encode_joined(averaged, keys[1])
        result = decode_rows(all_gather(handed_out, axis, invariant=axis.size == axis.world))
        residual = [
            lax.dynamic_update_index_in_dim(first, axis.size * second, axis.rank(), 0)
            for first, second in zip(
                owed, lost(averaged, codec.decode_joined(handed_out)), strict=True
            )
        ]
        return collect(result), collect(residual)

    def _shapes(self, leaves: list[jax.Array]) -> dict[int, tuple[int, int]]:
        """For each leaf that PowerSGD shrinks, the shape of its right factor."""
        power: Any = self.compressor
        return {
            i: (x.shape[-1], power.rank) for i, x in enumerate(leaves) if power.shrinks(x.shape)
        }

    def _power_iteration(
        self, tree: PyTree, factors: jax.Array, axis: Axis
    ) -> tuple[PyTree, PyTree, jax.Array]:
        """PowerSGD. Leaves without a factor travel whole, with the left factors."""
        leaves, structure = jax.tree.flatten(tree)
        starts, end = {}, 0
        for i, (columns, rank) in self._shapes(leaves).items():
            start, end = end, end + columns * rank
            starts[i] = factors[start:end].reshape(columns, rank).astype(leaves[i].dtype)
        matrices = {i: as_matrix(leaves[i]) for i in starts}
        first = [
            product(matrices[i], starts[i]) if i in starts else x for i, x in enumerate(leaves)
        ]
        result = exact_mean(first, axis, self.local_size)
        left = {i: orthonormal(result[i]) for i in starts}
        own_right = {i: product(matrices[i].T, left[i]) for i in starts}
        right = exact_mean(own_right, axis, self.local_size)

        residual, kept = wide_zeros(leaves), []
        for i in starts:
            result[i] = product(left[i], right[i].T).reshape(leaves[i].shape)
            residual[i] = lost(leaves[i], product(left[i], own_right[i].T).reshape(leaves[i].shape))
            # The iteration would never recover from a column of zeros or NaNs.
            usable = jnp.isfinite(right[i]).all(0) & (right[i] != 0).any(0)
            kept.append(jnp.where(usable, unit_columns(right[i]), starts[i]))
        return (
            jax.tree.unflatten(structure, result),
            jax.tree.unflatten(structure, residual),
            _flat(kept),
        )


def _flat(arrays: list[jax.Array]) -> jax.Array:
    return jnp.concat([jnp.zeros(0, jnp.float32), *map(jnp.ravel, arrays)])


def lost(exact: PyTree, decoded: PyTree) -> PyTree:
    """What compression lost. The result shows a NaN; keeping it would spoil every later step."""
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), optax.tree.sub(exact, decoded))


def _first_factor(leaf: jax.Array, rank: int) -> jax.Array:
    """Random, and the same on every worker."""
    values = np.random.RandomState(0).standard_normal((leaf.shape[-1], rank))
    return jnp.asarray(values, wide_dtype(leaf))


def _own_row(axis: Axis, own: jax.Array, others: jax.Array | int) -> jax.Array:
    """One row a worker: this worker's from `own`, and the rest from `others`."""
    return jnp.where(by_row(jnp.arange(axis.size) == axis.rank(), own), own, others)

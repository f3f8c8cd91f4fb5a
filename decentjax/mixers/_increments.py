"""The mean of increments, such as gradients or progress, from compressed messages.

What compression loses is fed back into the next increment. That suits increments only: a sparse
message of the parameters themselves would zero the model.
"""

import abc
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from decentjax._trees import (
    PyTree,
    displacement,
    new_count,
    wide_zeros,
)
from decentjax.collectives import (
    Axis,
    all_gather,
    all_to_all,
    by_row,
    computed_before_sending,
    from_chunks,
    gather_chunks,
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
    as_real,
    compression_ratio,
    require_contraction,
    round_key,
)
from decentjax.mixers._mean import Mean, machines, require_whole_machines
from decentjax.mixers._mixer import Mixer, Route, Traits
from decentjax.mixers._round import Mixed, Round


class CompressionState(NamedTuple):
    #: What compression has lost so far, or None without error feedback. The results so far, plus
    #: the workers' mean residual, add up to the exact means so far.
    residual: PyTree
    #: PowerSGD's right factors, of all leaves that have one, as one flat array; or None.
    factors: jax.Array | None
    #: How many rounds have drawn random numbers; None if the compressor needs none.
    draws: jax.Array | None = None


class MeanOfIncrements(Mixer, abc.ABC):
    """An estimate of the workers' mean that is the same on all of them, in at least float32.

    Rules for gradients call `average`. As a mixer, it averages the progress from an anchor that all
    workers share, which is the round's `near`. An inactive worker then gives nothing, but takes
    the result, or the anchors would differ.
    """

    compressor: Compressor

    def __repr__(self) -> str:
        return f"the mean of increments in {self.compressor!r}"

    @property
    def traits(self) -> Traits:
        return Traits(exact=False, fidelity=self.compressor.fidelity, equalizes=True)

    @abc.abstractmethod
    def average(
        self, tree: PyTree, state: CompressionState, axis: Axis, weight: jax.Array | None = None
    ) -> tuple[PyTree, CompressionState]:
        """The estimate, in which this worker counts by `weight`, and the new memory."""

    def mix(self, tree: PyTree, memory: Any, round_: Round) -> tuple[Mixed, Any]:
        round_.refuse(self, "mix_weights", "unreliable")
        progress = displacement(round_.near, tree)
        progress, memory = self.average(progress, memory, round_.axis, round_.active)
        return Mixed(tree, value=optax.tree.add(round_.near, progress)), memory

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        return [Route(Mean(), compression_ratio(self.compressor, params))]


@dataclasses.dataclass(frozen=True, repr=False)
class CompressedMean(MeanOfIncrements):
    """Worker j averages chunk j of each leaf, and hands it out compressed again."""

    compressor: Compressor
    error_feedback: bool = True
    local_size: int = 1

    def __post_init__(self) -> None:
        if self.error_feedback:
            require_contraction(self.compressor)

    def memory(self, tree: PyTree) -> CompressionState:
        residual = wide_zeros(tree) if self.error_feedback else None
        return CompressionState(residual, None, new_count() if self.compressor.needs_key else None)

    def average(
        self, tree: PyTree, state: CompressionState, axis: Axis, weight: jax.Array | None = None
    ) -> tuple[PyTree, CompressionState]:
        tree = weighted_share(jax.tree.map(as_real, tree), weight, axis)
        if self.error_feedback:
            tree = optax.tree.add(tree, state.residual)
        if require_whole_machines(axis.size, self.local_size) == 1:  # Nothing leaves the machine.
            result, state = mean(tree, axis_name=axis), state._replace(residual=wide_zeros(tree))
        else:
            result, state = self._between_machines(tree, state, axis)
        return result, state._replace(
            residual=state.residual if self.error_feedback else None,
            draws=None if state.draws is None else state.draws + 1,
        )

    def _between_machines(
        self, tree: PyTree, state: CompressionState, axis: Axis
    ) -> tuple[PyTree, CompressionState]:
        within, across = machines(axis, self.local_size)
        keys = [round_key(self.compressor, state.draws, axis.rank(), stage) for stage in range(2)]
        if within.size == 1:
            result, residual = self._scatter_then_gather(tree, axis, keys)
            return result, state._replace(residual=residual)

        def in_own_chunk(error: jax.Array, leaf: jax.Array) -> jax.Array:
            return from_chunks(_own_row(within, within.size * error[None], 0), leaf)

        chunks, errors = self._scatter_then_gather(scatter_mean(tree, within), across, keys)
        residual = jax.tree.map(in_own_chunk, errors, tree)
        return gather_chunks(chunks, tree, within), state._replace(residual=residual)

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
        """The estimate, and this worker's residual.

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
        errors = lost(chunks, decode_rows(sent))
        own = [lax.dynamic_index_in_dim(rows, axis.rank()) for rows in chunks]
        if self.error_feedback:
            sent, errors, own = computed_before_sending((sent, errors, own), axis)
        averaged = list(map(average, decode_rows(all_to_all(sent, axis)), own))
        averaged = codec.without_padding(averaged, axis.rank(), axis.size, tree)
        handed_out = codec.encode_joined(averaged, keys[1])
        result = decode_rows(all_gather(handed_out, axis, invariant=axis.size == axis.world))
        residual = [
            lax.dynamic_update_index_in_dim(first, axis.size * second, axis.rank(), 0)
            for first, second in zip(
                errors, lost(averaged, codec.decode_joined(handed_out)), strict=True
            )
        ]
        return collect(result), collect(residual)


@dataclasses.dataclass(frozen=True, repr=False)
class GatheredMean(MeanOfIncrements):
    """Every worker hears every other's message, so nothing is compressed twice.

    `e = decay e + x; s = C(e); e -= s`, and the result is the mean of s.
    """

    compressor: Compressor
    decay: Any
    #: Average each entry over the workers that sent one that is not zero, and not over all.
    over_senders: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.decay, float) or self.decay:
            require_contraction(self.compressor)

    def memory(self, tree: PyTree) -> CompressionState:
        draws = new_count() if self.compressor.needs_key else None
        return CompressionState(wide_zeros(tree), None, draws)

    def average(
        self, tree: PyTree, state: CompressionState, axis: Axis, weight: jax.Array | None = None
    ) -> tuple[PyTree, CompressionState]:
        tree = weighted_share(jax.tree.map(as_real, tree), weight, axis)
        pending = optax.tree.add_scale(tree, self.decay, state.residual)
        codec = Codec(self.compressor, pending, model_is_sharded())
        pending = codec.join(pending)
        message = codec.encode_joined(pending, round_key(self.compressor, state.draws, axis.rank()))
        messages = all_gather(message, axis, invariant=axis.size == axis.world)
        result = codec.sum_joined(messages)
        if self.over_senders:
            senders = codec.sum_joined(messages, lambda x: (x != 0).astype(x.dtype))
            result = [x / jnp.maximum(count, 1) for x, count in zip(result, senders, strict=True)]
        else:
            result = [x / axis.size for x in result]
        draws = None if state.draws is None else state.draws + 1
        residual = lost(pending, codec.decode_joined(message))
        result, residual = map(codec.split, (result, residual))
        return result, CompressionState(residual, None, draws)

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        # Each worker sends n - 1 messages, where a mean sends 2 (n - 1) / n times the tree.
        return [Route(Mean(), compression_ratio(self.compressor, params) * 2 / workers)]


def lost(exact: PyTree, decoded: PyTree) -> PyTree:
    """What compression lost. The result shows a NaN; keeping it would spoil every later step."""
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), optax.tree.sub(exact, decoded))


def _own_row(axis: Axis, own: jax.Array, others: jax.Array | int) -> jax.Array:
    """One row a worker: this worker's from `own`, and the rest from `others`."""
    return jnp.where(by_row(jnp.arange(axis.size) == axis.rank(), own), own, others)

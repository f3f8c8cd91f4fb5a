"""The mean of sparse increments, in which every worker hears every other's message."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import PyTree, new_count, wide_zeros
from decentjax.collectives import Axis, all_gather, model_is_sharded, weighted_share
from decentjax.compression import Codec, Compressor, as_real
from decentjax.mixers._increments import CompressionState, lost, require_contraction, round_key


@dataclasses.dataclass(frozen=True)
class GatheredMean:
    """Like `CompressedMean`, but compressed once only, and with a residual that decays.

    `e = decay e + x; s = C(e); e -= s`, and the result is the mean of s. Nothing is lost to a
    second compression, but a worker sends its message to each of the others.
    """

    compressor: Compressor
    decay: Any
    #: Average each entry over the workers that sent one that is not zero, and not over all.
    over_senders: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.decay, float) or self.decay:
            require_contraction(self.compressor)

    def init(self, params: PyTree) -> CompressionState:
        draws = new_count() if self.compressor.needs_key else None
        return CompressionState(wide_zeros(params), None, draws)

    def __call__(
        self, tree: PyTree, state: CompressionState, axis: Axis, weight: jax.Array | None = None
    ) -> tuple[PyTree, CompressionState]:
        tree = weighted_share(jax.tree.map(as_real, tree), weight, axis)
        owed = optax.tree.add_scale(tree, self.decay, state.residual)
        codec = Codec(self.compressor, owed, model_is_sharded())
        owed = codec.join(owed)
        message = codec.encode_joined(owed, round_key(self.compressor, state.draws, axis.rank()))
        messages = all_gather(message, axis, invariant=axis.size == axis.world)

        def heard(message: PyTree) -> tuple[PyTree, PyTree]:
            values = codec.decode_joined(message)
            sent = jax.tree.map(lambda x: (x != 0).astype(x.dtype), values)
            return values, sent if self.over_senders else None

        # One message at a time, since all decoded at once would take a model's memory for each.
        (total, senders), _ = jax.lax.scan(
            lambda sums, message: (optax.tree.add(sums, heard(message)), None),
            heard(jax.tree.map(lambda x: x[0], messages)),
            jax.tree.map(lambda x: x[1:], messages),
            length=axis.size - 1,
        )
        if self.over_senders:
            result = jax.tree.map(lambda x, count: x / jnp.maximum(count, 1), total, senders)
        else:
            result = jax.tree.map(lambda x: x / axis.size, total)
        draws = None if state.draws is None else state.draws + 1
        residual = lost(owed, codec.decode_joined(message))
        result, residual = map(codec.split, (result, residual))
        return result, CompressionState(residual, None, draws)

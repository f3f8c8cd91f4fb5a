"""Apply a compressor to a whole pytree, as one message."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from decentjax._packing import Packing
from decentjax._trees import PyTree, computed_once, nbytes, on_cpus, wide_dtype
from decentjax.compression._blocks import Blocks, ByBlocks, SparseBlocks
from decentjax.compression._compressor import Compressor, Term, as_real, checked_key

#: A smaller leaf stays in the cache, so copying it costs little.
_LARGE = 2**16


class Codec:
    """Encodes trees shaped like `like`, each leaf on its own.

    Small leaves are joined, unless a compressor has to keep them `sharded`. Between `join` and
    `split`, a caller may work on the joined arrays, entry by entry.
    Collectives send one message for each dtype, so payloads of mixed dtypes travel as bytes.
    """

    def __init__(self, compressor: Compressor, like: PyTree, sharded: bool = True) -> None:
        self._layout: _ByLeaf | _ByBlock
        self._by_blocks = compressor.by_blocks
        if isinstance(compressor, ByBlocks) and not sharded:
            self._layout = _ByBlock(compressor, like)
        else:
            self._layout = _ByLeaf(compressor, like, sharded and compressor.by_blocks)
        self.join, self.split = self._layout.join, self._layout.split
        self._payloads = jax.eval_shape(
            lambda leaves: self._layout.encode(self.join(leaves), jax.random.key(0)), _types(like)
        )
        self._mixed = len({part.dtype for part in jax.tree.leaves(self._payloads)}) > 1

    def encode(self, tree: PyTree, key: jax.Array | None = None) -> PyTree:
        """The message. A compressor that `needs_key` wants a new one for each worker and round."""
        return self.encode_joined(self.join(tree), key)

    def decode(self, message: PyTree) -> PyTree:
        return self.split(self.decode_joined(message))

    def encode_joined(self, joined: list[jax.Array], key: jax.Array | None = None) -> PyTree:
        payloads = self._layout.encode(joined, key)
        return jax.tree.map(_to_bytes, payloads) if self._mixed else payloads

    def decode_joined(self, message: PyTree) -> list[jax.Array]:
        return self._layout.decode(self._payloads_in(message))

    def add(self, tree: PyTree, messages: PyTree, term: Term = lambda x: x) -> PyTree:
        """`tree`, plus `term` of the decoded entries of each message on a leading axis."""
        return self._layout.add(tree, self._payloads_in(messages), term)

    def _payloads_in(self, message: PyTree) -> list[PyTree]:
        return jax.tree.map(_from_bytes, message, self._payloads) if self._mixed else message

    def without_padding(
        self, joined: list[jax.Array], number: Any, count: int, whole: PyTree
    ) -> list[jax.Array]:
        """Zero the padding in `joined`, which is chunk `number` of `count` of the tree `whole`.

        A compressor may decode padding as something other than zero. Those by blocks don't.
        """

        def zeroed(_: int, x: jax.Array, size: Any) -> jax.Array:
            return jnp.where(number * x.size + jnp.arange(x.size).reshape(x.shape) < size, x, 0)

        layout, sizes = self._layout, [leaf.size for leaf in jax.tree.leaves(whole)]
        if isinstance(layout, _ByBlock) or self._by_blocks:
            return joined
        padded = [any(sizes[i] % count for i in group) for group in layout.groups]
        new = layout.map(zeroed, joined, layout.spread(sizes))
        return [x if pads else old for x, old, pads in zip(new, joined, padded, strict=True)]


def compression_ratio(compressor: Compressor, like: PyTree) -> float:
    """How many times smaller than the tree its message is."""
    kinds = collections.Counter((x.shape, wide_dtype(x).itemsize) for x in jax.tree.leaves(like))
    sent = sum(count * compressor.message_bytes(*kind) for kind, count in kinds.items())
    return max(nbytes(like), 1) / max(sent, 1)


class _ByLeaf(Packing):
    """Leaves of equal shape are stacked, and compiled as one."""

    def __init__(self, compressor: Compressor, like: PyTree, apart: bool) -> None:
        self._compressor, self._leaves = compressor, _types(like)
        super().__init__(like, [(1, *leaf.shape) for leaf in self._leaves], apart)

    def encode(self, stacks: list[jax.Array], key: jax.Array | None) -> list[PyTree]:
        keys, count = None, len(self._leaves)
        if self._compressor.needs_key:
            keys = jax.random.split(checked_key(self._compressor, key), count)

        def encode(_: int, x: jax.Array, i: Any) -> PyTree:
            return self._compressor.encode(as_real(x), **{} if keys is None else {"key": keys[i]})

        return self.map(encode, stacks, self.spread(range(count)))

    def decode(self, payloads: list[PyTree]) -> list[jax.Array]:
        return self.map(self._decode_leaf, payloads)

    def add(self, tree: PyTree, payloads: list[PyTree], term: Term) -> PyTree:
        def add(place: int, total: jax.Array, payloads: PyTree) -> jax.Array:
            total = self._compressor.add_decoded(total, payloads, term)
            return self._checked(total, self._leaves[place])

        stack_first = functools.partial(jax.tree.map, lambda x: x.swapaxes(0, 1))
        pairs = zip(self.groups, payloads, strict=True)
        payloads = [stack_first(x) if len(group) > 1 else x for group, x in pairs]
        return self.split(self.map(add, self.join(tree), payloads))

    def _decode_leaf(self, place: int, payload: PyTree) -> jax.Array:
        like = self._leaves[place]
        return self._checked(self._compressor.decode(payload, like), like)

    def _checked(self, decoded: Any, like: Any) -> jax.Array:
        leaf = jnp.asarray(decoded, like.dtype)
        if leaf.shape != like.shape:
            raise ValueError(
                f"{type(self._compressor).__name__}.decode must return an array of like.shape, "
                f"{like.shape}, but returned {leaf.shape}."
            )
        return leaf


class _ByBlock(Packing):
    """Leaves of all shapes are compiled as one, if their blocks are of one size."""

    def __init__(self, compressor: ByBlocks, like: PyTree) -> None:
        self._compressor, self._leaves = compressor, _types(like)
        self._blocks = [Blocks.of(x.shape, compressor.block_size) for x in self._leaves]
        shapes = [blocks.split_shape for blocks in self._blocks]
        super().__init__(like, [(math.prod(s[:-1]), s[-1]) for s in shapes], False)
        self._shapes = shapes  # The leaves are padded to whole blocks before they are packed.

    def join(self, tree: PyTree) -> list[jax.Array]:
        return super().join(list(map(Blocks.split, self._blocks, jax.tree.leaves(tree))))

    def split(self, matrices: Sequence[jax.Array]) -> PyTree:
        pairs = zip(self.groups, matrices, strict=True)
        matrices = [computed_once(x) if len(group) > 1 else x for group, x in pairs]
        leaves, structure = jax.tree.flatten(super().split(matrices))
        return jax.tree.unflatten(structure, map(Blocks.join, self._blocks, leaves))

    def encode(self, matrices: list[jax.Array], key: jax.Array | None) -> list[PyTree]:
        return [self._compressor.encode_blocks(as_real(x)) for x in matrices]

    def decode(self, payloads: list[PyTree]) -> list[jax.Array]:
        return [
            self._compressor.decode_blocks(x, self._blocks[i].size).astype(self._leaves[i].dtype)
            for (i, *_), x in zip(self.groups, payloads, strict=True)
        ]

    def add(self, tree: PyTree, payloads: list[PyTree], term: Term) -> PyTree:
        compressor, old = self._compressor, jax.tree.leaves(tree)
        totals = map(functools.partial(compressor.add_blocks, term=term), self.join(tree), payloads)
        leaves, structure = jax.tree.flatten(self.split(list(totals)))
        if isinstance(compressor, SparseBlocks) and on_cpus():
            for (i, *others), payload in zip(self.groups, payloads, strict=True):
                if not others and _LARGE < old[i].size < 2**31:
                    leaves[i] = compressor.add_in_place(old[i], payload, term)
        return jax.tree.unflatten(structure, leaves)


def _types(tree: PyTree) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def _is_bitcast(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.number) and dtype.itemsize > 1


def _to_bytes(part: Any) -> jax.Array:
    part = jnp.asarray(part)
    return lax.bitcast_convert_type(part, jnp.uint8) if _is_bitcast(part.dtype) else part


def _from_bytes(part: jax.Array, like: Any) -> jax.Array:
    return lax.bitcast_convert_type(part, like.dtype) if _is_bitcast(like.dtype) else part

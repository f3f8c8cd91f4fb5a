"""Cut an array into blocks that do not straddle the devices it may be split over."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from decentjax._trees import PyTree, on_cpus
from decentjax.compression._compressor import Compressor, Term, as_real, restore, sum_of

#: The last axis can be split over this many devices, even if blocks must then span rows.
_LAST_AXIS_CUTS = 8


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A grid of equal cells, each of which is flattened and cut into `count` blocks of `size`.

    Flattening a sharded array gathers it. Flattening a cell does not, if each axis is split over
    a number of devices that divides its `cuts`. The layout follows from the shape alone, so a
    result never depends on the sharding.
    """

    shape: tuple[int, ...]
    cuts: tuple[int, ...]
    count: int
    size: int

    @classmethod
    def of(cls, shape: tuple[int, ...], block_size: int) -> "Blocks":
        """Blocks of 0.75 to 1.5 times `block_size`, unless the whole array is smaller."""
        entries = math.prod(shape)
        cuts = [n & -n if entries else 1 for n in shape]
        while cuts and cuts[-1] > _LAST_AXIS_CUTS and shape[-1] // cuts[-1] % block_size:
            cuts[-1] //= 2
        while entries // math.prod(cuts) < block_size and max(cuts, default=1) > 1:
            cuts[max(range(len(cuts)), key=lambda axis: (cuts[axis], axis))] //= 2
        cell = entries // math.prod(cuts)
        count = max(round(cell / block_size), min(cell, 1))
        return cls(tuple(shape), tuple(cuts), count, -(-cell // count) if cell else 1)

    @property
    def _cell(self) -> list[int]:
        return [n // cuts for n, cuts in zip(self.shape, self.cuts, strict=True)]

    @property
    def split_shape(self) -> tuple[int, ...]:
        return (*self.cuts, self.count, self.size)

    def split(self, x: jax.Array) -> jax.Array:
        """The blocks, padded with zeros."""
        x = x.reshape([n for pair in zip(self.cuts, self._cell, strict=True) for n in pair])
        x = x.transpose([*range(0, x.ndim, 2), *range(1, x.ndim, 2)])
        x = pad_to(x.reshape(*self.cuts, math.prod(self._cell)), self.count * self.size)
        return x.reshape(self.split_shape)

    def join(self, blocks: jax.Array) -> jax.Array:
        x = blocks.reshape(*self.cuts, self.count * self.size)
        x = x[..., : math.prod(self._cell)].reshape((*self.cuts, *self._cell))
        rank = len(self.shape)
        order = [n for axis in range(rank) for n in (axis, rank + axis)]
        return x.transpose(order).reshape(self.shape)

    def indices(self, places: jax.Array) -> tuple[jax.Array, ...]:
        """Where in the array these places of each block are. Padding is past its end."""
        *corner, number, _ = (
            jax.lax.broadcasted_iota(jnp.int32, places.shape, axis) for axis in range(places.ndim)
        )
        rest, indices = number * self.size + places, []
        is_padding = (places >= self.size) | (rest >= math.prod(self._cell))
        for cut, length in reversed(list(zip(corner, self._cell, strict=True))):
            indices.append(cut * length + jax.lax.rem(rest, jnp.int32(length)))
            rest = jax.lax.div(rest, jnp.int32(length))
        return jnp.where(is_padding, self.shape[0], indices[-1]), *indices[-2::-1]

    def keeping_explicit_axes(self, fn: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
        """`fn(tree)`, with its leading axes sharded like those of `tree`."""
        sharding = jax.typeof(jax.tree.leaves(tree)[0]).sharding
        if not any(sharding.spec):
            return fn(tree)

        def fits(names: str | tuple[str, ...], cuts: int) -> bool:
            names = (names,) if isinstance(names, str) else names
            return cuts % math.prod(sharding.mesh.shape[name] for name in names) == 0

        spec = [
            names if names and fits(names, cuts) else None
            for names, cuts in zip(sharding.spec, self.cuts, strict=False)
        ]
        out = jax.NamedSharding(sharding.mesh, jax.P(*spec))
        return jax.sharding.auto_axes(fn, axes=sharding.mesh.explicit_axes, out_sharding=out)(tree)


class ByBlocks(Compressor):
    """Encodes each block on its own, and zeros exactly."""

    by_blocks = True
    block_size: int

    @abc.abstractmethod
    def encode_blocks(self, blocks: jax.Array) -> PyTree:
        """Each run along the last axis is a block. The payload keeps the other axes."""

    @abc.abstractmethod
    def decode_blocks(self, payload: PyTree, size: int) -> jax.Array: ...

    def block_bytes(self, size: int, itemsize: int) -> int:
        """The payload of one block. The compressors that `dj.auto` plans with have a formula."""
        return super().message_bytes((size,), itemsize)

    def message_bytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        blocks = Blocks.of(shape, self.block_size)
        return math.prod(blocks.split_shape[:-1]) * self.block_bytes(blocks.size, itemsize)

    def add_blocks(self, total: jax.Array, payloads: PyTree, term: Term) -> jax.Array:
        return sum_of(lambda x: term(self.decode_blocks(x, total.shape[-1])), payloads, total)

    def encode(self, x: jax.Array) -> PyTree:
        x = as_real(x)
        blocks = Blocks.of(x.shape, self.block_size)
        return blocks.keeping_explicit_axes(lambda x: self.encode_blocks(blocks.split(x)), x)

    def decode(self, payload: PyTree, like: Any) -> jax.Array:
        def join(payload: PyTree) -> jax.Array:
            return blocks.join(self.decode_blocks(payload, blocks.size))

        blocks = Blocks.of(like.shape, self.block_size)
        return restore(blocks.keeping_explicit_axes(join, payload), like)

    def add_decoded(self, total: jax.Array, payloads: PyTree, term: Term) -> jax.Array:
        def add(both: PyTree) -> jax.Array:
            return blocks.join(self.add_blocks(blocks.split(both[0]), both[1], term))

        blocks = Blocks.of(total.shape, self.block_size)
        return blocks.keeping_explicit_axes(add, (total, payloads))


class SparseBlocks(ByBlocks):
    """Sends a few entries of each block. A sum of many payloads costs only those entries."""

    @abc.abstractmethod
    def entries(self, payload: PyTree, size: int) -> tuple[jax.Array, jax.Array]:
        """The values that were sent, and their places in the block, which all differ."""

    def decode_blocks(self, payload: PyTree, size: int) -> jax.Array:
        values, places = self.entries(payload, size)
        return add_at(jnp.zeros_like(values, shape=(*values.shape[:-1], size)), values, places)

    def add_blocks(self, total: jax.Array, payloads: PyTree, term: Term) -> jax.Array:
        values, places = self.entries(payloads, total.shape[-1])
        sent = term(values).astype(total.dtype), places
        if on_cpus():
            return add_at(total, *map(_by_block, sent))
        # An accelerator adds to one place in any order, and workers would round differently.
        return jax.lax.scan(lambda total, one: (add_at(total, *one), None), total, sent)[0]

    def add_in_place(self, total: jax.Array, payloads: PyTree, term: Term) -> jax.Array:
        """`add_decoded` for a CPU and an unsharded array, which it doesn't copy into blocks."""
        blocks = Blocks.of(total.shape, self.block_size)
        values, places = map(_by_block, self.entries(payloads, blocks.size))
        at = total.at[blocks.indices(places.astype(jnp.int32))]
        return at.add(term(values).astype(total.dtype), mode="drop", wrap_negative_indices=False)


def _by_block(sent: jax.Array) -> jax.Array:
    """The entries of all payloads side by side, so that a block is visited once."""
    return jnp.moveaxis(sent, 0, -2).reshape(*sent.shape[1:-1], len(sent) * sent.shape[-1])


@functools.partial(jnp.vectorize, signature="(n),(k),(k)->(n)")
def add_at(block: jax.Array, values: jax.Array, places: jax.Array) -> jax.Array:
    """Places past the block's end are padding, and are dropped."""
    return block.at[places.astype(jnp.int32)].add(values, mode="drop", wrap_negative_indices=False)


def pad_to(x: jax.Array, length: int) -> jax.Array:
    """`x` with zeros appended to its last axis."""
    missing = length - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x

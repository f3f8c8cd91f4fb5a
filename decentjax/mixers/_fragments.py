"""Cut a model into fragments, which take turns to be sent."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from decentjax._checks import integer
from decentjax._trees import PyTree
from decentjax.mixers._partition import label_leaves

_MOST_FRAGMENTS = 1024
#: Leaves stay whole if no fragment is then larger than this many times an even share.
_UNEVEN = 1.25
#: A leaf with fewer entries always stays whole.
_SMALL = 1024


class Piece(NamedTuple):
    """A leaf, by its place in the tree, or a range of its first axis."""

    leaf: int
    rows: tuple[int, int] | None = None

    def shape_in(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape) if self.rows is None else (self.rows[1] - self.rows[0], *shape[1:])


@dataclasses.dataclass(frozen=True)
class Cut:
    """Each fragment's pieces, in the leaves' order. It has at most one piece of a leaf."""

    fragments: tuple[tuple[Piece, ...], ...]

    @classmethod
    def by_labels(cls, labels: Sequence[int], count: int) -> "Cut":
        """Whole leaves, each in the fragment that its label numbers."""
        leaves = range(len(labels))
        return cls(tuple(tuple(Piece(i) for i in leaves if labels[i] == f) for f in range(count)))

    @property
    def keeps_leaves_whole(self) -> bool:
        return all(piece.rows is None for pieces in self.fragments for piece in pieces)

    def take(self, tree: PyTree, fragment: int) -> PyTree:
        """`tree` with the fragment's pieces, and None for the other leaves."""
        leaves, structure = jax.tree.flatten(tree)
        taken = {i: rows_of(leaves[i], rows) for i, rows in self.fragments[fragment]}
        return jax.tree.unflatten(structure, map(taken.get, range(len(leaves))))

    def merged(self, tree: PyTree, parts: Sequence[PyTree]) -> PyTree:
        """`tree` with the values of `parts`, one for each fragment, as `take` gives them."""
        leaves, structure = jax.tree.flatten(tree)
        for pieces, part in zip(self.fragments, parts, strict=True):
            for (i, rows), values in zip(pieces, jax.tree.leaves(part), strict=True):
                leaves[i] = replace_rows(leaves[i], rows, values)
        return jax.tree.unflatten(structure, leaves)


def rows_of(leaf: Any, rows: tuple[int, int] | None, axis: int = 0) -> Any:
    if rows is None:
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(Piece(0, rows).shape_in(leaf.shape), leaf.dtype)
    return _across_shards(lambda x: jax.lax.slice_in_dim(x, *rows, axis=axis), axis, False, leaf)


def replace_rows(leaf: Any, rows: tuple[int, int] | None, values: Any, axis: int = 0) -> Any:
    if rows is None:
        return values
    update = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=rows[0], axis=axis)
    return _across_shards(update, axis, True, leaf, values)


def _across_shards(fn: Callable[..., Any], axis: int, is_whole: bool, leaf: Any, *rest: Any) -> Any:
    """JAX won't slice along an Explicit axis of a mesh, but XLA can."""
    sharding = jax.typeof(leaf).sharding
    if not any(sharding.spec):
        return fn(leaf, *rest)
    spec = [None if i == axis and not is_whole else x for i, x in enumerate(sharding.spec)]
    out = jax.NamedSharding(sharding.mesh, jax.P(*spec))
    return jax.sharding.auto_axes(fn, axes=sharding.mesh.explicit_axes, out_sharding=out)(
        leaf, *rest
    )


class Fragments:
    """A user's `fragments`: so many of about equal size, or a label for each leaf."""

    def __init__(self, fragments: Any) -> None:
        is_labels = callable(fragments) or not jax.tree_util.all_leaves([fragments])
        self._labels = fragments if is_labels else None
        self._count = None if is_labels else integer("fragments", fragments, 1, _MOST_FRAGMENTS)

    def of(self, params: PyTree) -> Cut:
        """Large leaves are cut along their first axis, such as that of stacked layers."""
        whole, shapes = self.of_whole_leaves(params), list(map(np.shape, jax.tree.leaves(params)))
        if self._count is None:
            return whole
        sizes = [sum(math.prod(shapes[i]) for i, _ in pieces) for pieces in whole.fragments]
        is_even = max(sizes) <= _UNEVEN * sum(sizes) / self._count
        cut = whole if is_even else _dealt(shapes, self._count, sum(sizes) / self._count)
        return whole if cut.keeps_leaves_whole else cut

    def of_whole_leaves(self, params: PyTree) -> Cut:
        if self._count is not None:
            return _dealt(list(map(np.shape, jax.tree.leaves(params))), self._count, math.inf)
        labels = label_leaves(self._labels, params)
        names = sorted(set(labels or jax.tree.leaves(self._labels)))  # type: ignore[type-var]
        return Cut.by_labels([names.index(label) for label in labels], len(names))


def _dealt(shapes: list[tuple[int, ...]], count: int, share: float) -> Cut:
    """The largest leaf first, each to the smallest fragment. So equal layers are dealt in turn.

    The rows of a leaf that would fill a fragment past `share` go on to the next smallest.
    """
    filled, fragments = [0] * count, [list[Piece]() for _ in range(count)]
    for leaf in sorted(range(len(shapes)), key=lambda leaf: -math.prod(shapes[leaf])):
        size, start = math.prod(shapes[leaf]), 0
        length = shapes[leaf][0] if size >= _SMALL else 1
        row, free = size // length, set(range(count))
        while start < length:
            free.remove(f := min(free, key=lambda f: (filled[f], f)))
            rows = length - start
            if free and filled[f] + rows * row > share + min(_SMALL, share / 8):
                rows = min(max(round((share - filled[f]) / row), 1), rows)
            fragments[f].append(Piece(leaf, None if rows == length else (start, start + rows)))
            filled[f], start = filled[f] + rows * row, start + rows
    return Cut(tuple(tuple(sorted(pieces)) for pieces in fragments))

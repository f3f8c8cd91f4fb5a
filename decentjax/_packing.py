"""Pack small leaves into a few arrays, so that they are compiled once and sent as one message."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from decentjax._trees import PyTree, cut

#: Leaves with up to this many entries cost more to compile than to copy.
_CHEAP_TO_COPY = 2**16


def is_cheap_to_copy(leaf: Any) -> bool:
    return leaf.size <= _CHEAP_TO_COPY


class Packing:
    """Views each leaf as rows, and concatenates the small leaves whose rows are alike.

    A leaf that is alone in its group stays as it is.

    Args:
      like: the tree to pack, or its shapes.
      views: for each leaf, a shape `(rows, *row)` that its entries can be reshaped to.
      apart: whether to pack nothing. Packing a leaf that is split over devices would gather it.
      is_small: which leaves may be packed.
      capacity: the most bytes in a group.
      keep: how many leading axes are left out of the views, and stay axes of the packed arrays.

    Attributes:
      groups: for each packed array, the indices of its leaves.
    """

    def __init__(
        self,
        like: PyTree,
        views: Sequence[tuple[int, ...]],
        apart: bool,
        *,
        is_small: Callable[[Any], bool] = is_cheap_to_copy,
        capacity: float = math.inf,
        keep: int = 0,
    ) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        self._shapes = [leaf.shape[keep:] for leaf in leaves]
        self._views, self._keep = views, keep
        self.groups: list[list[int]] = []
        filling: dict[Hashable, tuple[list[int], int]] = {}
        for i, leaf in enumerate(leaves):
            if apart or not is_small(leaf):
                self.groups.append([i])
                continue
            # Under a checked shard_map, a leaf that differs by worker would mark its whole group.
            kind = views[i][1:], leaf.dtype, jax.typeof(leaf).manual_axis_type.varying
            size = leaf.size * leaf.dtype.itemsize
            group, filled = filling.get(kind, ([], 0))
            if not group or filled + size > capacity:
                group, filled = [], 0
                self.groups.append(group)
            group.append(i)
            filling[kind] = group, filled + size

    def join(self, tree: PyTree) -> list[jax.Array]:
        leaves, keep = jax.tree.leaves(tree), self._keep

        def joined(group: list[int]) -> jax.Array:
            rows = [leaves[i].reshape(leaves[i].shape[:keep] + self._views[i]) for i in group]
            return jnp.concat(rows, axis=keep)

        return [joined(group) if len(group) > 1 else leaves[group[0]] for group in self.groups]

    def split(self, arrays: Sequence[jax.Array]) -> PyTree:
        """The inverse of `join`, whatever the leading axes of the arrays have become."""
        leaves: dict[int, jax.Array] = {}
        for group, array in zip(self.groups, arrays, strict=True):
            if len(group) == 1:
                leaves[group[0]] = array
                continue
            axis = array.ndim - len(self._views[group[0]])
            for i, rows in zip(group, cut(array, self._row_counts(group), axis), strict=True):
                leaves[i] = rows.reshape(array.shape[:axis] + self._shapes[i])
        return jax.tree.unflatten(self._structure, [leaves[i] for i in sorted(leaves)])

    def owners(self, group: list[int]) -> np.ndarray:
        """For each row of the group's array, which of the group's leaves it came from."""
        return np.repeat(np.arange(len(group), dtype=np.int32), self._row_counts(group))

    def map(self, function: Callable[..., Any], *stacks: list[Any]) -> list[Any]:
        """Apply `function(index of the group's first leaf, *rows)` to leaves of one row each."""
        return [
            function(group[0], *parts)
            if len(group) == 1
            else jax.vmap(lambda *x, i=group[0]: function(i, *x), axis_size=len(group))(*parts)
            for group, *parts in zip(self.groups, *stacks, strict=True)
        ]

    def spread(self, numbers: Sequence[int]) -> list[Any]:
        """A number for each leaf, stacked as `map` takes its arguments."""
        rows = [[numbers[i] for i in group] for group in self.groups]
        return [jnp.array(row) if len(row) > 1 else row[0] for row in rows]

    def _row_counts(self, group: list[int]) -> list[int]:
        return [self._views[i][0] for i in group]

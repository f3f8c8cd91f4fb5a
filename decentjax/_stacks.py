"""Join small leaves, so that what is done to them is compiled once."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from decentjax._trees import PyTree, cut

#: Leaves up to this size cost more to compile than to copy.
_SMALL = 2**16


def _groups(
    leaves: list[Any], apart: bool, kind: Callable[[int, Any], Hashable]
) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for i, leaf in enumerate(leaves):
        groups.setdefault(i if apart or leaf.size > _SMALL else kind(i, leaf), []).append(i)
    return list(groups.values())


class Stacks:
    """Stacks the leaves of equal type. One that is alone in its group gets no new axis.

    With `apart` all stay alone, as sharded ones must: equal shapes may be split differently.
    """

    def __init__(self, like: PyTree, apart: bool) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        #: The places of each stack's leaves.
        self.groups = _groups(leaves, apart, lambda _, leaf: jax.typeof(leaf))

    def join(self, tree: PyTree) -> list[jax.Array]:
        leaves = jax.tree.leaves(tree)
        return [
            leaves[group[0]] if len(group) == 1 else jnp.stack([leaves[i] for i in group])
            for group in self.groups
        ]

    def map(self, function: Callable[..., Any], *stacks: list[Any]) -> list[Any]:
        """`function` of each leaf. Its first argument is the place of the first in that stack."""
        return [
            function(group[0], *parts)
            if len(group) == 1
            else jax.vmap(lambda *x, i=group[0]: function(i, *x), axis_size=len(group))(*parts)
            for group, *parts in zip(self.groups, *stacks, strict=True)
        ]

    def spread(self, numbers: Sequence[int]) -> list[Any]:
        """A number for each leaf, as `map` takes it."""
        rows = [[numbers[i] for i in group] for group in self.groups]
        return [jnp.array(row) if len(row) > 1 else row[0] for row in rows]

    def split(self, stacks: list[jax.Array]) -> PyTree:
        leaves: dict[int, jax.Array] = {}
        for group, stack in zip(self.groups, stacks, strict=True):
            rows = (x[0] for x in cut(stack, [1] * len(group), 0)) if len(group) > 1 else [stack]
            leaves.update(zip(group, rows, strict=True))
        return jax.tree.unflatten(self._structure, [leaves[i] for i in sorted(leaves)])


class Rows:
    """Cuts leaves of any shape into rows, and joins those of equal width into one matrix.

    A leaf that is alone in its group stays as it is. `shapes` replace those of `like`.
    """

    def __init__(
        self,
        like: PyTree,
        apart: bool,
        widths: Sequence[int],
        shapes: Sequence[tuple[int, ...]] | None = None,
    ) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        self._shapes = [leaf.shape for leaf in leaves] if shapes is None else shapes
        self._rows = [(math.prod(s) // n, n) for s, n in zip(self._shapes, widths, strict=True)]
        self.groups = _groups(
            leaves, apart, lambda i, leaf: (widths[i], jax.typeof(jnp.zeros_like(leaf, shape=())))
        )

    def _counts(self, group: list[int]) -> list[int]:
        return [self._rows[i][0] for i in group]

    def owners(self, group: list[int]) -> np.ndarray:
        """For each row of that group's matrix, which of its leaves it is from."""
        return np.repeat(np.arange(len(group), dtype=np.int32), self._counts(group))

    def join(self, tree: PyTree) -> list[jax.Array]:
        leaves = jax.tree.leaves(tree)
        return [
            leaves[group[0]]
            if len(group) == 1
            else jnp.concat([leaves[i].reshape(self._rows[i]) for i in group])
            for group in self.groups
        ]

    def split(self, matrices: list[jax.Array]) -> PyTree:
        leaves: dict[int, jax.Array] = {}
        for group, matrix in zip(self.groups, matrices, strict=True):
            pieces = cut(matrix, self._counts(group), 0) if len(group) > 1 else [matrix]
            leaves |= {i: x.reshape(self._shapes[i]) for i, x in zip(group, pieces, strict=True)}
        return jax.tree.unflatten(self._structure, [leaves[i] for i in sorted(leaves)])

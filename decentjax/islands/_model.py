"""What is passed to an island, as leaves that it reads and changes."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from decentjax._trees import PyTree, declared, is_key, lists_to_arrays, wide_dtype
from decentjax.checkpoint import Keys, walk
from decentjax.islands import _devices as devices
from decentjax.islands._outer import Arrays
from decentjax.mixers import Piece, rows_of
from decentjax.transforms import (
    MOMENTUM,
    after_shift,
    copies_of_parameters,
    roles_of_leaves,
    with_new_copies,
    without_progress,
)


def is_trainer_state(tree: PyTree) -> bool:
    return isinstance(tree, dict) and hasattr(tree.get("structure"), "has_worker_axis")


class Leaves:
    """A tree, flattened so that its leaves can be replaced."""

    def __init__(self, tree: PyTree) -> None:
        self.structure: Any
        self.all, self.structure = jax.tree.flatten(tree)
        self._given, self._given_leaves = tree, list(self.all)

    @functools.cached_property
    def floating(self) -> list[int]:
        return [i for i, leaf in enumerate(self.all) if _is_floating(leaf)]

    @property
    def tree(self) -> PyTree:
        """A model's own pytree may be slow to rebuild, so an unchanged one is not."""
        is_unchanged = all(map(operator.is_, self.all, self._given_leaves))
        return self._given if is_unchanged else jax.tree.unflatten(self.structure, self.all)

    @functools.cached_property
    def paths(self) -> list[Keys]:
        return [path for path, _, is_leaf in walk(self.tree) if is_leaf]

    def paths_without(self, places: list[int]) -> list[Keys]:
        left_out = set(places)
        return [path for i, path in enumerate(self.paths) if i not in left_out]


class _Copy(NamedTuple):
    """A leaf of the optimizer's state that holds a parameter, or some of its rows."""

    place: int
    rows: tuple[int, int] | None


class Model:
    """Parameters and perhaps their optimizer's `state`; or a state of `Trainer` or of `fit`.

    The latter has an axis of workers, and the island shares their mean.
    """

    def __init__(self, tree: PyTree, state: PyTree = None) -> None:
        self._tree, self.is_stacked = tree, is_trainer_state(tree)
        if self.is_stacked and state is not None:
            raise TypeError("A Trainer's state holds the optimizer's. Leave state= out.")
        parts = tree if self.is_stacked else {"params": lists_to_arrays(tree), "optimizer": state}
        self.params = Leaves(parts["params"])
        self.model_state = Leaves(parts.get("model_state"))
        self._state = parts["optimizer"]
        #: Whether there was a merge, and whether the island has gone back to the run's model.
        self._is_merged = self._is_reset = False

    @functools.cached_property
    def optimizer(self) -> Leaves:
        return Leaves(self._state)

    @functools.cached_property
    def roles(self) -> list[str | None]:
        """Of the optimizer's leaves."""
        return roles_of_leaves(self._state, between_islands=True)

    @property
    def shares_moments(self) -> bool:
        return not declared(self._state, "keeps_local")

    @functools.cached_property
    def batch_statistics(self) -> list[int]:
        """The shared leaves of the model's state. One with an infinity, as a mask, has no mean."""
        state = self.model_state
        return [i for i in state.floating if np.isfinite(devices.fetch_state(state.all[i])).all()]

    def like_of(self, leaf: Any) -> Any:
        """As the store has it."""
        return jax.ShapeDtypeStruct(np.shape(leaf)[self.is_stacked :], wide_dtype(leaf))

    @functools.cached_property
    def likes(self) -> list[Any]:
        """Of all the parameters' leaves, with None for those that aren't shared."""
        shared, leaves = set(self.params.floating), enumerate(self.params.all)
        return [self.like_of(leaf) if i in shared else None for i, leaf in leaves]

    @property
    def like(self) -> PyTree:
        return jax.tree.unflatten(self.params.structure, self.likes)

    def describe(self) -> dict[str, Any]:
        """The fields of a run that tell its model from another. All processes call it."""

        def records(leaves: Leaves, places: list[int], dtypes: Any) -> list[dict[str, Any]]:
            return [
                {"path": list(leaves.paths[i]), "shape": list(like.shape), "dtype": like.dtype.name}
                | {"given_dtype": dtypes.get(i) or jnp.result_type(leaves.all[i]).name}
                for i in places
                for like in [self.like_of(leaves.all[i])]
            ]

        masters = dict(enumerate(self._tree["structure"].given_dtypes)) if self.is_stacked else {}
        frozen = Leaves(self._tree["frozen"].tree if self.is_stacked else None)
        local = self.params.paths_without(self.params.floating)
        local += self.model_state.paths_without(self.batch_statistics)
        summaries = [
            {"path": list(path), "shape": list(x.shape), "dtype": x.dtype.name}
            | {"summary": devices.computed(devices.summary, x).tolist()}
            for path, x in zip(frozen.paths, frozen.all, strict=True)
            if not is_key(x)
        ]
        return {
            "leaves": records(self.params, self.params.floating, masters),
            "model_state": records(self.model_state, self.batch_statistics, {}),
            "local": list(map(list, local + frozen.paths)),
            "frozen": summaries if self.is_stacked else None,
        }

    def fetch(self, pieces: tuple[Piece, ...]) -> Arrays:
        """All processes call it, and process 0 gets the values."""
        leaves = [(self.params.all[self.params.floating[i]], rows) for i, rows in pieces]
        values = (devices.fetch(leaf, rows, self.is_stacked) for leaf, rows in leaves)
        return [array for array in values if jax.process_index() == 0]

    def merge(self, pieces: tuple[Piece, ...], keep: float, shifts: Arrays | None) -> None:
        """`x = keep * x + shift`, with the shifts that process 0 has."""
        self._is_merged = True
        for j, piece in enumerate(pieces):
            old = self.params.all[i := self.params.floating[piece.leaf]]
            like = self.likes[i]
            shift = devices.from_first(shifts and shifts[j], piece.shape_in(like.shape), like.dtype)
            if piece.rows is None and devices.is_on_host(old):
                new = devices.blended(old, keep, np.asarray(shift, like.dtype))
            else:
                placed = devices.placed_like(old, shift, self.is_stacked)
                change = np.asarray(keep, like.dtype), placed
                new = devices.update(devices.moved, old, change, piece.rows, self.is_stacked)
            self.params.all[i] = new
            # Workers that differ are moved differently, but must keep one anchor.
            averages = self.is_stacked and keep != 1
            for place, rows in self._copies.get(i, ()):
                state, how = self.optimizer.all, (rows, self.is_stacked, averages)
                state[place] = devices.update(devices.following, state[place], (old, new), *how)

    def replace(self, pieces: tuple[Piece, ...], values: Arrays | None) -> None:
        """Take the values that process 0 has."""
        self._is_reset = True
        self.merge(pieces, 0.0, values)

    @functools.cached_property
    def _copies(self) -> dict[int | None, list[_Copy]]:
        """By the parameter's leaf. Those of None match no parameter, as under `optax.flatten`."""
        copies: dict[int | None, list[_Copy]] = {}
        if not _holds_copies(self.optimizer.structure):
            return copies
        state, numbered = self.optimizer, _numbered(self.optimizer.structure)
        rows = dict(pair for pairs in declared(numbered, "rows_of_copies") for pair in pairs)
        leaves = {self.params.paths[i]: i for i in self.params.floating}
        for tree in map(Leaves, copies_of_parameters(numbered)):
            for path, place in zip(tree.paths, tree.all, strict=True):
                leaf, copy = leaves.get(path), _Copy(place, rows.get(place))
                like = None if leaf is None else rows_of(self.likes[leaf], copy.rows)
                fits = like is not None and like.shape == self.like_of(state.all[place]).shape
                copies.setdefault(leaf if fits else None, []).append(copy)
        return copies

    def restart_optimizer(self) -> None:
        """Forget where it was going: its momentum, its unsent progress, and its own copies."""
        self.optimizer = Leaves(without_progress(self.optimizer.tree))
        state = self.optimizer.all
        for i in (i for i, role in enumerate(self.roles) if role == MOMENTUM):
            state[i] = devices.update(_cleared, state[i], ())
        for i in self.params.floating:
            for place, rows in self._copies.get(i, ()):
                new, how = (self.params.all[i],), (rows, self.is_stacked)
                state[place] = devices.update(_replaced, state[place], new, *how)
        self._is_reset = True

    def result(self) -> tuple[PyTree, PyTree]:
        """The tree and the state that were given, with the changes."""
        state = self.optimizer.tree
        if self._is_merged and _holds_copies(self.optimizer.structure):
            state = self._with_new_copies(state)
        if not self.is_stacked:
            return self.params.tree if self._is_merged else self._tree, state
        parts = {"params": self.params.tree, "model_state": self.model_state.tree}
        return self._tree | parts | {"optimizer": state}, None

    def _with_new_copies(self, state: PyTree) -> PyTree:
        """A rule takes afresh the copies that haven't followed, and needs equal workers for it."""
        have_followed = not self._is_reset and None not in self._copies
        state = after_shift(state) if have_followed else with_new_copies(state)
        if self.is_stacked and any(
            map(operator.is_not, jax.tree.leaves(state), self.optimizer.all)
        ):
            for i in self.params.floating:
                self.params.all[i] = devices.update(devices.equalized, self.params.all[i], ())
        return state


def _numbered(structure: Any) -> PyTree:
    return jax.tree.unflatten(structure, range(structure.num_leaves))


@functools.lru_cache(maxsize=8)
def _holds_copies(structure: Any) -> bool:
    """Of the parameters, in an optimizer's state. Searching that at every merge would be slow."""
    state = _numbered(structure)
    return bool(copies_of_parameters(state) or declared(state, "rebased"))


def _is_floating(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("An island talks to its store from the host. Call it outside of jit.")
    if type(leaf).__module__.startswith("torch"):
        raise TypeError("An island takes NumPy or JAX arrays. Pass tensor.detach().cpu().numpy().")
    if isinstance(leaf, complex) or (hasattr(leaf, "dtype") and jnp.iscomplexobj(leaf)):
        raise TypeError("An island needs real parameters. Keep real and imaginary parts apart.")
    return isinstance(leaf, float) or (
        hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
    )


def _cleared(leaf: jax.Array, _: Any) -> jax.Array:
    return jnp.zeros_like(leaf)


def _replaced(leaf: jax.Array, new: tuple[jax.Array], rows: Any, is_stacked: bool) -> jax.Array:
    return rows_of(new[0], rows, int(is_stacked)).astype(leaf.dtype)

"""What is passed to an island, as leaves that it reads and changes."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from decentjax._trees import PyTree, declared, is_key, lists_to_arrays, wide_dtype
from decentjax.checkpoint import Keys, walk
from decentjax.islands import _devices as devices
from decentjax.islands._outer import Arrays
from decentjax.mixers import Piece
from decentjax.transforms import COPY, MOMENTUM, roles_of_leaves, with_new_copies, without_progress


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

    @property
    def other_paths(self) -> list[Keys]:
        """Of the leaves that aren't floating-point."""
        floating = set(self.floating)
        return [path for i, path in enumerate(self.paths) if i not in floating]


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
        #: The `keep` of each merge so far.
        self._keeps: set[float] = set()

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

        def records(leaves: Leaves, dtypes: Any) -> list[dict[str, Any]]:
            return [
                {"path": list(leaves.paths[i]), "shape": list(like.shape), "dtype": like.dtype.name}
                | {"given_dtype": dtypes.get(i) or jnp.result_type(leaves.all[i]).name}
                for i in leaves.floating
                for like in [self.like_of(leaves.all[i])]
            ]

        masters = dict(enumerate(self._tree["structure"].given_dtypes)) if self.is_stacked else {}
        frozen = Leaves(self._tree["frozen"].tree if self.is_stacked else None)
        local = self.params.other_paths + self.model_state.other_paths
        summaries = [
            {"path": list(path), "shape": list(x.shape), "dtype": x.dtype.name}
            | {"summary": devices.computed(devices.summary, x).tolist()}
            for path, x in zip(frozen.paths, frozen.all, strict=True)
            if not is_key(x)
        ]
        return {
            "leaves": records(self.params, masters),
            "model_state": records(self.model_state, {}),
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
        self._keeps.add(keep)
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
            for copy in self._copies.get(i, ()):
                state = self.optimizer.all
                state[copy] = devices.update(devices.following, state[copy], (old, new))

    @functools.cached_property
    def _copies(self) -> dict[int, list[int]]:
        """For a parameter's leaf, the optimizer's copies of it. Their paths end as its own does."""
        copies: dict[int, list[int]] = {}
        if COPY in self.roles:
            places = {path: i for i, path in enumerate(self.params.paths)}
            for copy in (i for i, role in enumerate(self.roles) if role == COPY):
                path, shape = self.optimizer.paths[copy], np.shape(self.optimizer.all[copy])
                ends = (places[path[i:]] for i in range(len(path) + 1) if path[i:] in places)
                leaf = next(ends, None)
                if leaf is not None and np.shape(self.params.all[leaf]) == shape:
                    copies.setdefault(leaf, []).append(copy)
        return copies

    def restart_optimizer(self) -> None:
        """Forget where it was going: its momentum, its unsent progress, and its own copies."""
        self.optimizer = Leaves(without_progress(self.optimizer.tree))
        state = self.optimizer.all
        for i in (i for i, role in enumerate(self.roles) if role == MOMENTUM):
            state[i] = devices.update(_cleared, state[i], ())
        for i, copies in self._copies.items():
            for copy in copies:
                state[copy] = devices.update(_replaced, state[copy], (self.params.all[i],))

    def result(self) -> tuple[PyTree, PyTree]:
        """The tree and the state that were given, with the changes."""
        state = self.optimizer.tree
        if self._keeps and self._needs_new_copies(state):
            # A rule takes its copies afresh, and needs the same ones on all workers.
            for i in self.params.floating if self.is_stacked else ():
                self.params.all[i] = devices.update(devices.equalized, self.params.all[i], ())
            state = with_new_copies(state)
        if not self.is_stacked:
            return self.params.tree if self._keeps else self._tree, state
        parts = {"params": self.params.tree, "model_state": self.model_state.tree}
        return self._tree | parts | {"optimizer": state}, None

    def _needs_new_copies(self, state: PyTree) -> bool:
        """Unless they have followed a shift that was the same for all workers.

        A new anchor would hide the steps before it from the rule's outer optimizer.
        """
        if not (holders := declared(state, "rebased")):
            return False
        are_known = len(holders) == len(declared(state, "copies_of_parameters"))
        have_followed = sum(map(len, self._copies.values())) == self.roles.count(COPY)
        return not (self._keeps == {1} and are_known and have_followed)


def _is_floating(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("An island talks to its store from the host. Call it outside of jit.")
    if isinstance(leaf, complex) or (hasattr(leaf, "dtype") and jnp.iscomplexobj(leaf)):
        raise TypeError("An island needs real parameters. Keep real and imaginary parts apart.")
    return isinstance(leaf, float) or (
        hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
    )


def _cleared(leaf: jax.Array, _: Any) -> jax.Array:
    return jnp.zeros_like(leaf)


def _replaced(leaf: jax.Array, new: tuple[jax.Array]) -> jax.Array:
    return new[0].astype(leaf.dtype)

"""Move a fragment between the island's devices and the host of process 0, a leaf at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from decentjax._trees import PyTree, lists_to_arrays, nodes, wide_dtype
from decentjax.checkpoint import walk
from decentjax.islands._outer import Arrays
from decentjax.transforms import rebase


class Model:
    """What is passed to an island: parameters, or the state of a `Trainer` or of `fit`.

    A state's parameters have an axis of workers, and the island shares their mean.
    """

    def __init__(self, tree: PyTree) -> None:
        structure = tree.get("structure") if isinstance(tree, dict) else None
        self._tree, self.stacked = tree, getattr(structure, "has_worker_axis", False)
        self._params = lists_to_arrays(tree["params"] if self.stacked else tree)
        self.structure: Any
        self._all, self.structure = jax.tree.flatten(self._params)
        self._shared = [i for i, leaf in enumerate(self._all) if _is_shared(leaf)]
        self._changed = False

    @property
    def likes(self) -> list[Any]:
        """The shared leaves as the store has them, with None for the others."""
        likes: list[Any] = [None] * len(self._all)
        for i in self._shared:
            shape = np.shape(self._all[i])[self.stacked :]
            likes[i] = jax.ShapeDtypeStruct(shape, wide_dtype(self._all[i]))
        return likes

    @property
    def like(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.likes)

    @property
    def paths(self) -> list[tuple[str, ...]]:
        return [path for path, _, is_leaf in walk(self.like) if is_leaf]

    def fetch(self, places: list[int]) -> Arrays:
        """All processes call it, and process 0 gets the values."""
        values = []
        for leaf in (self._all[self._shared[place]] for place in places):
            if self.stacked or not getattr(leaf, "is_fully_addressable", True):
                whole = leaf.sharding
                if isinstance(whole, jax.NamedSharding):
                    whole = jax.NamedSharding(whole.mesh, jax.P())
                with jax.set_mesh(None):
                    leaf = _jitted(_mean if self.stacked else jnp.copy, whole)(leaf)
                leaf = jax.block_until_ready(leaf).addressable_data(0)
            if jax.process_index() == 0:
                values.append(np.array(leaf, wide_dtype(leaf)))
        return values

    def merge(self, places: list[int], keep: float, shifts: Arrays | None) -> None:
        """`x = keep * x + shift`, with the shifts that process 0 has."""
        for j, i in enumerate(self._shared[place] for place in places):
            with jax.set_mesh(None):
                leaf = jnp.asarray(self._all[i])
                shape, sharding = leaf.shape[self.stacked :], leaf.sharding
                shift: Any = np.zeros(shape, wide_dtype(leaf)) if shifts is None else shifts[j]
                if jax.process_count() > 1:
                    shift = multihost_utils.broadcast_one_to_all(shift)
                shift = np.broadcast_to(shift, leaf.shape)
                if leaf.committed:
                    shift = jax.make_array_from_callback(leaf.shape, sharding, shift.__getitem__)
                self._all[i] = _jitted(_moved, sharding if leaf.committed else None)(
                    leaf, np.asarray(keep, shift.dtype), shift
                )
                if jax.process_count() > 1:
                    jax.block_until_ready(self._all[i])
        self._changed = True

    def result(self) -> PyTree:
        if not self._changed:
            return self._tree
        if not self.stacked:
            return jax.tree.unflatten(self.structure, self._all)
        state = self._tree["optimizer"]
        if any(hasattr(node, "rebased") for node in nodes(state)):
            # A rule with an anchor takes it afresh, and needs the same one on all workers.
            with jax.set_mesh(None):
                for i in self._shared:
                    leaf = self._all[i]
                    self._all[i] = jax.block_until_ready(_jitted(_equalized, leaf.sharding)(leaf))
        params = jax.tree.unflatten(self.structure, self._all)
        return self._tree | {"params": params, "optimizer": rebase(state, params)}


def _is_shared(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("An island talks to its store from the host. Call it outside of jit.")
    if isinstance(leaf, complex) or (hasattr(leaf, "dtype") and jnp.iscomplexobj(leaf)):
        raise TypeError("An island needs real parameters. Keep real and imaginary parts apart.")
    return isinstance(leaf, float) or (
        hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
    )


@functools.lru_cache(maxsize=1024)
def _jitted(function: Any, sharding: Any) -> Any:
    return jax.jit(function, out_shardings=sharding)


def _mean(rows: jax.Array) -> jax.Array:
    return rows.mean(0, wide_dtype(rows))


def _equalized(rows: jax.Array) -> jax.Array:
    return jnp.broadcast_to(_mean(rows).astype(rows.dtype), rows.shape)


def _moved(leaf: jax.Array, keep: jax.Array, shift: jax.Array) -> jax.Array:
    return jnp.where(keep == 0, shift, keep * leaf.astype(shift.dtype) + shift).astype(leaf.dtype)

"""Batch statistics and an optimizer's second moments, which islands average as they are.

Each kind travels as one vector. Of a second moment's matrix, the means of its rows and columns
travel, as in a job on a slow link.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from decentjax._trees import is_floating, nbytes, wide_dtype
from decentjax.islands import _devices as devices
from decentjax.islands._model import Leaves, Model
from decentjax.islands._records import checksum
from decentjax.transforms import COUNT, SECOND_MOMENT, from_margins, margins_of

_STATE, _STATE_IN_FLOAT64 = "model_state", "model_state-float64"
#: The names of the vector of a model's state, which travels in float64 if any of that is.
MODEL_STATE = (_STATE, _STATE_IN_FLOAT64)
#: A mean of equal numbers may differ from them by so many rounding errors.
_ROUNDINGS = 4


def vectors_like(lengths: Mapping[str, int]) -> dict[str, Any]:
    """The shapes and dtypes of the vectors of these names, in the order of their bytes."""
    return {
        name: jax.ShapeDtypeStruct((length,), "f8" if name == _STATE_IN_FLOAT64 else "f4")
        for name, length in sorted(lengths.items())
    }


class _Vector(NamedTuple):
    #: The attribute of a `Model` that has the leaves, and their places in it.
    part: str
    places: list[int]
    #: For each leaf, the shapes of what travels.
    shapes: list[list[tuple[int, ...]]]

    @property
    def size(self) -> int:
        return sum(map(math.prod, itertools.chain(*self.shapes)))


class Statistics:
    """The layout of a model's vectors. All processes make the same calls."""

    def __init__(self, model: Model, places: list[int]) -> None:
        """`places` are those of the batch statistics, among the leaves of the model's state."""
        self._places, leaves = places, model.model_state.all
        self._structures = model.model_state.structure, model.optimizer.structure
        likes = [model.like_of(leaves[i]) for i in places]
        name = _STATE_IN_FLOAT64 if any(like.dtype == "f8" for like in likes) else _STATE
        self._vectors = {name: _Vector("model_state", places, [[like.shape] for like in likes])}
        roles = model.roles if model.shares_moments else []
        places = [i for i, role in enumerate(roles) if role in (SECOND_MOMENT, COUNT)]
        likes = [model.like_of(model.optimizer.all[i]) for i in places]
        margins = {like: jax.eval_shape(margins_of, like) for like in set(likes)}
        shapes = [[x.shape for x in margins[like]] for like in likes]
        # Only islands whose optimizers have states of one kind average them.
        layout = [(roles[i], like.shape) for i, like in zip(places, likes, strict=True)]
        name = f"moments-{checksum(repr(layout).encode())[:8]}"
        self._vectors[name] = _Vector("optimizer", places, shapes)
        self._vectors = {name: vector for name, vector in self._vectors.items() if vector.size}
        self._likes = vectors_like({name: vector.size for name, vector in self._vectors.items()})

    def fitted_to(self, model: Model) -> "Statistics":
        """The same vectors, whose leaves may have moved, as when `auto` has chosen its plan."""
        if (model.model_state.structure, model.optimizer.structure) == self._structures:
            return self
        new = Statistics(model, self._places)
        if new.bytes != self.bytes:
            raise ValueError("The state must be of the same optimizer and model as in join.")
        return new

    @property
    def names(self) -> list[str]:
        return list(self._vectors)

    @property
    def bytes(self) -> dict[str, int]:
        return {name: nbytes(like) for name, like in self._likes.items()}

    def fetch(self, model: Model, name: str) -> np.ndarray:
        part, places, _ = self._vectors[name]
        leaves: Leaves = getattr(model, part)
        if name in MODEL_STATE:
            arrays = [devices.fetch_state(leaves.all[i]) for i in places]
        else:
            found = (devices.evaluated(_margins, leaves.all[i], model.is_stacked) for i in places)
            arrays = list(itertools.chain(*found))
        with np.errstate(all="ignore"):
            return np.concatenate([x.ravel() for x in arrays], dtype=self._likes[name].dtype)

    def mix(self, model: Model, name: str, keep: float, others: np.ndarray | None) -> None:
        """`x = keep * x + others`. Process 0 has the vector `others`."""
        vector = self._vectors[name]
        leaves: Leaves = getattr(model, vector.part)
        rest = devices.from_first(others, (vector.size,), self._likes[name].dtype)
        rest = rest if name in MODEL_STATE else np.maximum(rest, 0)  # It is a rounded difference.
        for i, shapes in zip(vector.places, vector.shapes, strict=True):
            *arrays, rest = np.split(rest, np.cumsum(list(map(math.prod, shapes))))
            arrays = [x.reshape(shape) for x, shape in zip(arrays, shapes, strict=True)]
            leaf, change = leaves.all[i], (rest.dtype.type(keep), *arrays)
            if name in MODEL_STATE:
                leaves.all[i] = devices.update(_mixed_where_unlike, leaf, change)
            elif devices.is_on_host(leaf):
                leaves.all[i] = devices.blended(leaf, keep, from_margins(tuple(arrays), arrays[0]))
            else:
                leaves.all[i] = devices.update(_mixed, leaf, change)


def _margins(moment: Any, is_stacked: bool) -> tuple[jax.Array, ...]:
    return margins_of(devices.mean_of_workers(moment, is_stacked))


def _mixed(leaf: jax.Array, change: tuple[Any, ...]) -> jax.Array:
    keep, *margins = change
    others = from_margins(tuple(margins), margins[0])
    new = jnp.where(keep == 0, others, keep * leaf + others)
    return (new if is_floating(leaf) else jnp.round(new)).astype(leaf.dtype)


def _mixed_where_unlike(leaf: jax.Array, change: tuple[Any, ...]) -> jax.Array:
    """Constants that all islands have, such as a mask of ones or positions, keep their bits."""
    new, rounding = _mixed(leaf, change), _ROUNDINGS * jnp.finfo(wide_dtype(leaf)).eps
    return jnp.where(abs(new - leaf) <= rounding * abs(new), leaf, new)

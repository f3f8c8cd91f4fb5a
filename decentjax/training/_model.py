"""Split a model into what is trained, what is frozen, and what is no array at all."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import numpy as np

from decentjax._nnx import NnxModel, mask_of_filter, require_plain_modules
from decentjax._trees import (
    PyTree,
    Shared,
    has_equinox_module,
    is_constant,
    is_floating,
    is_key,
    is_module_of,
    require_floating,
)
from decentjax.workers import Workers, require_exact

_TRAINED, _FROZEN, _CONSTANT = range(3)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Structure:
    """How to put a model together again. It holds no parameter."""

    treedef: Any
    roles: tuple[int, ...]
    #: Such as an Equinox model's activation functions.
    constants: tuple[Any, ...] = dataclasses.field(hash=False)
    is_equinox: bool
    #: Tells NNX models apart.
    graph: Any = dataclasses.field(hash=False)
    nnx: NnxModel | None = dataclasses.field(compare=False)
    #: How each leaf of `(params, frozen, model_state)` is sharded within a worker.
    specs: tuple[Any, ...] = ()
    #: For each trained leaf, the dtype that it came in, if the state holds a float32 master of it.
    given_dtypes: tuple[str | None, ...] = ()
    #: Tells an island that the state around this has a row for each worker.
    has_worker_axis = True

    def __repr__(self) -> str:
        trained, frozen = map(self.roles.count, (_TRAINED, _FROZEN))
        return f"Structure({trained} trained and {frozen} frozen leaves)"

    def as_given(self, params: PyTree) -> PyTree:
        dtypes = iter(self.given_dtypes)
        return jax.tree.map(lambda x: x.astype(dtype) if (dtype := next(dtypes)) else x, params)

    def whole(self, params: PyTree, frozen: PyTree) -> PyTree:
        arrays = map(jax.tree.leaves, (self.as_given(params), frozen))
        parts = [iter(part) for part in (*arrays, self.constants)]
        return self.treedef.unflatten(next(parts[role]) for role in self.roles)

    def model(self, whole: PyTree, model_state: PyTree, evaluating: bool = False) -> Any:
        """The NNX or Equinox model, or None if it was a plain pytree."""
        if self.nnx is not None:
            model = self.nnx.merge(whole, model_state)
            if evaluating:
                model.eval()
            return model
        if self.is_equinox:
            return sys.modules["equinox"].nn.inference_mode(whole) if evaluating else whole
        return None

    def for_evaluation(self, whole: PyTree, model_state: PyTree) -> tuple[Any, ...]:
        """The arguments of a user's `evaluate`."""
        if self.nnx is not None:
            return (self.model(whole, model_state, evaluating=True),)
        whole = self.model(whole, None, evaluating=True) if self.is_equinox else whole
        return (whole,) if model_state is None else (whole, model_state)


class State(TypedDict, total=False):
    """The state of a `Trainer`, and of a run of `fit` or `sweep`."""

    #: The trained leaves, with None for the others. This and the next five have a row a worker.
    params: PyTree
    model_state: PyTree
    optimizer: Any
    key: jax.Array
    step: jax.Array
    usual_weight: Any
    #: The other leaves. This and the next never change, so a compiled step doesn't return them.
    frozen: Shared
    structure: Structure


def placed(state: State, workers: Workers) -> State:
    """What `split` gave, on the devices."""
    params, frozen, model_state = parts = state["params"], state["frozen"], state["model_state"]
    specs = tuple(jax.P(*workers.placement.model_spec(leaf)) for leaf in jax.tree.leaves(parts))
    params = workers.replicate(params)
    # A narrow leaf would round small updates away, so a float32 master takes them.
    dtypes = tuple(x.dtype.name if x.itemsize < 4 else None for x in jax.tree.leaves(params))
    return State(
        params=jax.tree.map(lambda x: x.astype("float32") if x.itemsize < 4 else x, params),
        frozen=workers.placement.share(frozen),
        model_state=workers.replicate(model_state),
        structure=dataclasses.replace(state["structure"], specs=specs, given_dtypes=dtypes),
    )


def split(model: Any, model_state: PyTree, loss_fn: Callable[..., Any], trainable: Any) -> State:
    """The model's own parts of a state, for one worker."""
    nnx = graph = None
    if is_module_of("flax.nnx", model):
        if model_state is not None:
            raise ValueError("An NNX model carries its own state; leave model_state out.")
        nnx = NnxModel(model, loss_fn)
        model, model_state, graph = nnx.params, nnx.model_state, nnx.identity()
        nnx.params = None  # So that the first parameters can be freed.
    else:
        require_plain_modules(model)
    is_equinox = has_equinox_module(model)
    leaves, treedef = jax.tree.flatten(model)
    chosen = [True] * len(leaves) if trainable is None else _mask(trainable, model, nnx is not None)
    # Beside a module, a Python float may be meant as a parameter, or as a setting.
    outer = jax.tree.leaves_with_path(model, functools.partial(is_module_of, "equinox"))
    unclear = {path for path, leaf in outer if isinstance(leaf, float)}

    def role(path: Any, leaf: Any, is_chosen: bool) -> int:
        if is_constant(leaf, is_equinox):
            if is_chosen and (not is_equinox or path in unclear):
                raise TypeError(
                    f"params{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, not an array. "
                    "Make it one, take it out, or freeze it with trainable=."
                )
            return _CONSTANT
        if is_equinox and (is_key(leaf) or not is_floating(leaf)):
            return _FROZEN
        return _TRAINED if is_chosen else _FROZEN

    pairs = zip(jax.tree.leaves_with_path(model), chosen, strict=True)
    roles = tuple(role(*pair, is_chosen) for pair, is_chosen in pairs)
    if _TRAINED not in roles:
        raise ValueError(
            f"{'params has' if trainable is None else 'trainable selects'} no array to train."
        )

    def part(wanted: int) -> PyTree:
        own = [leaf if role == wanted else None for leaf, role in zip(leaves, roles, strict=True)]
        return jax.tree.unflatten(treedef, own) if wanted in roles else None

    params, frozen = part(_TRAINED), part(_FROZEN)
    cure = "Write 0.0 for 0, freeze the leaf with trainable=, or move it to model_state."
    require_floating(params, "Training", cure)
    require_exact((params, frozen), "params")
    require_exact(model_state, "model_state")
    constants = tuple(leaf for leaf, role in zip(leaves, roles, strict=True) if role == _CONSTANT)
    structure = Structure(treedef, roles, constants, is_equinox, graph, nnx)
    return State(params=params, frozen=Shared(frozen), model_state=model_state, structure=structure)


def _mask(trainable: Any, params: PyTree, is_nnx: bool) -> list[bool]:
    if _is_function_of_one(trainable):
        trainable = trainable(params)
    elif is_nnx and not all(isinstance(x, bool | np.bool_) for x in jax.tree.leaves(trainable)):
        trainable = mask_of_filter(trainable, params)
    if odd := [x for x in jax.tree.leaves(trainable) if np.ndim(x) or np.asarray(x).dtype != bool]:
        raise TypeError(
            "trainable must be True or False for each leaf of the parameters, a function of them "
            f"that gives such a mask, or for an NNX model a filter; got a {type(odd[0]).__name__}."
        )
    try:
        return [bool(x) for x in jax.tree.leaves(jax.tree.broadcast(trainable, params))]
    except ValueError as error:
        raise ValueError(
            f"trainable must have the tree of the parameters, or its top. {str(error)[:500]}"
        ) from None


def _is_function_of_one(value: Any) -> bool:
    """An NNX filter is a type, or takes two arguments. An Equinox mask is callable, but no leaf."""
    if isinstance(value, type) or not callable(value) or not jax.tree_util.all_leaves([value]):
        return False
    try:
        inspect.signature(value).bind(None)
    except TypeError:
        return False
    return True

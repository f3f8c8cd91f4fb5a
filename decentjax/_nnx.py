"""A Flax NNX model as parameters, state and a loss, for training and for the estimators."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from decentjax._trees import PyTree, is_key, is_module_of, nodes


def require_plain_modules(tree: PyTree) -> None:
    """In a dict or a list, an NNX module is a tree of arrays, with no state and no shared leaf."""
    if not any(is_module_of("flax.nnx", node) for node in nodes(tree)):
        return
    from flax import nnx

    variables = [node for node in nodes(tree) if isinstance(node, nnx.Variable)]
    params = {id(variable) for variable in variables if isinstance(variable, nnx.Param)}
    if len(params) < len(variables):
        raise TypeError(
            f"params is a {type(tree).__name__} of NNX modules, which would lose their batch "
            "statistics, random streams and tied weights. Put them in one nnx.Module, nnx.Dict or "
            "nnx.List."
        )


def mask_of_filter(nnx_filter: Any, params: PyTree) -> PyTree:
    from flax import nnx

    for kind in nnx_filter if isinstance(nnx_filter, tuple | list) else [nnx_filter]:
        if isinstance(kind, type) and not issubclass(kind, nnx.Param) and kind is not nnx.Variable:
            raise TypeError(
                f"trainable names {kind.__name__}, but only an nnx.Param is trained. Make it a "
                "subclass of that."
            )
    return nnx.map_state(nnx.filterlib.to_predicate(nnx_filter), params)


class NnxModel:
    """A model split into parameters, state such as batch statistics, and random streams.

    `loss_fn(model, batch)` also gets `mask` and `rngs`, if it has arguments of those names.
    """

    def __init__(self, model: Any, loss_fn: Callable[..., Any]) -> None:
        from flax import nnx

        # A clone, since a split shares its variables with the model, which the user may change.
        parts: Any = nnx.split(nnx.clone(model), nnx.Param, nnx.RngState, ...)
        self._graph, self.params, self._rngs, self._rest = parts
        if not jax.tree.leaves(self.params):
            raise ValueError(f"{type(model).__name__} has no nnx.Param to train.")
        self._user_loss = loss_fn
        arguments = list(inspect.signature(loss_fn).parameters)
        offered = {"mask", "rngs"} - set(getattr(loss_fn, "keywords", ()))  # Of a `partial`.
        self._extras = [name for name in arguments if name in offered]
        if set(self._extras) & set(arguments[:2]):
            raise TypeError(
                "The loss of an NNX model takes the model and the batch first: "
                f"loss_fn(model, batch, {', '.join(self._extras)})."
            )
        stateful = self._extras or jax.tree.leaves((self._rngs, self._rest))
        self.model_state = self._rest if stateful else None
        self.loss_fn = self._loss_with_state if stateful else self._loss

    def identity(self) -> Any:
        """All that the loss depends on, apart from its arguments."""
        counts = [np.asarray(x).tolist() for x in jax.tree.leaves(self._rngs) if not is_key(x)]
        return self._graph, counts

    def merge(self, params: PyTree, model_state: PyTree, rngs: PyTree = None) -> Any:
        """A new model; the user's own is never changed."""
        from flax import nnx

        rest = self._rest if model_state is None else model_state
        return nnx.merge(self._graph, params, self._rngs if rngs is None else rngs, rest, copy=True)

    def _loss(self, params: PyTree, batch: PyTree) -> jax.Array:
        return self._user_loss(self.merge(params, None), batch)

    def _loss_with_state(
        self, params: PyTree, model_state: PyTree, batch: PyTree, key: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        from flax import nnx

        leaves, structure = jax.tree.flatten(self._rngs)
        reseeded = [
            jax.random.split(jax.random.fold_in(key, i), leaf.shape) if is_key(leaf) else leaf
            for i, leaf in enumerate(leaves)
        ]
        model = self.merge(params, model_state, jax.tree.unflatten(structure, reseeded))
        extras = {"mask": mask, "rngs": nnx.Rngs(jax.random.fold_in(key, len(leaves)))}
        losses = self._user_loss(model, batch, **{name: extras[name] for name in self._extras})
        # Variables that the call has added, such as intermediates, are no state to carry.
        carried = {path for path, _ in nnx.to_flat_state(model_state)}
        return losses, nnx.state(model, lambda path, _: path in carried)

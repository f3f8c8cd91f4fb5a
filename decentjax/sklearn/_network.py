"""One face for a Linen module, an NNX module and the default MLP."""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from flax import linen, nnx

from decentjax._nnx import NnxModel
from decentjax._trees import PyTree

#: One loss an example, from the module's outputs and the targets.
Criterion: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

#: Arguments of a module's `__call__` that set its mode, and their values in training.
_MODES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
#: Predictions are made in blocks of one size: one compilation, and bounded memory.
_BLOCK = 256


class MLP(linen.Module):
    """The default module: one hidden layer of 100 rectified units."""

    outputs: int

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(linen.Dense, kernel_init=linen.initializers.glorot_uniform())
        hidden = linen.relu(dense(100)(x))
        return dense(self.outputs)(hidden)


class Network(abc.ABC):
    """A module with `width` outputs an example. Called, it is the loss for `fit`.

    It equals only itself, so compiled programs are reused for as long as it is.
    """

    #: So `fit` may keep its programs for the next call, and needn't trace again.
    reads_only_arguments = True

    def __init__(self, module: Any, criterion: Criterion, width: int) -> None:
        self._criterion, self.width = criterion, width
        self._arguments = set(inspect.signature(module.__call__).parameters)
        #: Stands for this network in caches that must not keep its arrays alive.
        self.token = object()

    @property
    @abc.abstractmethod
    def module(self) -> Any:
        """The module as it was given, for `network_for`."""

    @abc.abstractmethod
    def __call__(self, params: PyTree, *rest: Any) -> Any: ...

    @abc.abstractmethod
    def init(self, seed: int, x: np.ndarray) -> tuple[PyTree, PyTree]:
        """The first `params` and `model_state`."""

    @abc.abstractmethod
    def trained(self, params: PyTree, model_state: PyTree) -> Any:
        """A module that holds these variables."""

    def predict(self, params: PyTree, model_state: PyTree, x: np.ndarray) -> np.ndarray:
        blocks = (x[np.arange(i, i + _BLOCK) % len(x)] for i in range(0, len(x), _BLOCK))
        outputs = [np.asarray(self._evaluate(params, model_state, block)) for block in blocks]
        return np.concatenate(outputs)[: len(x)]

    def require_predictions(self, params: PyTree, model_state: PyTree, x: np.ndarray) -> None:
        """Raise before training what `predict` would raise after it."""
        block = jax.ShapeDtypeStruct((_BLOCK, *x.shape[1:]), x.dtype)
        self._evaluate.eval_shape(params, model_state, block)

    @functools.cached_property
    def _evaluate(self) -> Any:
        def evaluate(params: PyTree, model_state: PyTree, x: jax.Array) -> jax.Array:
            return self._checked(self._outputs(self.trained(params, model_state), x), x)

        return jax.jit(evaluate)

    def _outputs(self, module: Any, x: jax.Array) -> Any:
        return module(x, **self._mode(False))

    def _mode(self, training: bool) -> dict[str, Any]:
        return {name: on == training for name, on in _MODES.items() if name in self._arguments}

    def _checked(self, outputs: Any, x: Any) -> jax.Array:
        shape, wanted = getattr(outputs, "shape", None), (len(x), self.width)
        if shape != wanted and (shape, self.width) != ((len(x),), 1):
            found = f"a {type(outputs).__name__}" if shape is None else f"shape {shape}"
            raise ValueError(
                f"module must return {self.width} number(s) an example, one for each class or "
                f"target: shape {wanted} for a batch of {len(x)}. It returned {found}."
            )
        return outputs.reshape(wanted).astype(float)

    def _losses(self, outputs: Any, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        return self._criterion(self._checked(outputs, batch[0]), batch[1])


class LinenNetwork(Network):
    def __init__(self, module: linen.Module, criterion: Criterion, width: int) -> None:
        super().__init__(module, criterion, width)
        self._module = module

    @property
    def module(self) -> Any:
        return None if isinstance(self._module, MLP) else self._module

    def __call__(self, params: PyTree, *rest: Any) -> Any:
        if len(rest) == 1:
            (batch,) = rest
            return self._losses(self.trained(params, None)(batch[0]), batch)
        state, batch, key, _ = rest
        # Linen derives every other random stream, such as "dropout", from "params".
        outputs, state = self._module.apply(
            {"params": params, **state}, batch[0], rngs=key, mutable=list(state), **self._mode(True)
        )
        return self._losses(outputs, batch), dict(state)

    def init(self, seed: int, x: np.ndarray) -> tuple[PyTree, PyTree]:
        state = dict(_init(self, seed, x[:1]))
        if "params" not in state:
            raise ValueError(f"{type(self._module).__name__} has no parameters to train.")
        return state.pop("params"), state if state or self._mode(True) else None

    def trained(self, params: PyTree, model_state: PyTree) -> Any:
        return self._module.bind({"params": params, **(model_state or {})})


@functools.partial(jax.jit, static_argnums=0)
def _init(network: LinenNetwork, seed: int, x: jax.Array) -> PyTree:
    return network._module.init(jax.random.key(seed), x, **network._mode(False))


class NnxNetwork(Network):
    def __init__(self, module: nnx.Module, criterion: Criterion, width: int) -> None:
        super().__init__(module, criterion, width)
        module = nnx.clone(module)
        module.train()
        takes_rngs = "rngs" in self._arguments
        self._model = NnxModel(module, self._loss_with_rngs if takes_rngs else self._loss)

    @property
    def module(self) -> Any:
        return self._model.merge(self._model.params, None)

    def __call__(self, params: PyTree, *rest: Any) -> Any:
        return self._model.loss_fn(params, *rest)

    def init(self, seed: int, x: np.ndarray) -> tuple[PyTree, PyTree]:
        return self._model.params, self._model.model_state

    def trained(self, params: PyTree, model_state: PyTree) -> Any:
        module = self._model.merge(params, model_state)
        module.eval()
        return module

    def _outputs(self, module: Any, x: jax.Array) -> Any:
        rngs = {"rngs": nnx.Rngs(0)} if "rngs" in self._arguments else {}
        return module(x, **rngs, **self._mode(False))

    def _loss(self, module: Any, batch: Any) -> jax.Array:
        return self._losses(module(batch[0], **self._mode(True)), batch)

    def _loss_with_rngs(self, module: Any, batch: Any, rngs: nnx.Rngs) -> jax.Array:
        return self._losses(module(batch[0], rngs=rngs, **self._mode(True)), batch)


def network_for(module: Any, criterion: Criterion, width: int, reuse: bool) -> Network:
    """With `reuse`, the default MLP comes with the programs that were compiled for it before."""
    if module is None:
        return (_shared_mlp if reuse else _mlp)(criterion, width)
    if isinstance(module, linen.Module):
        return LinenNetwork(module, criterion, width)
    if isinstance(module, nnx.Module):
        return NnxNetwork(module, criterion, width)
    hint = " Pass an instance, not the class." if isinstance(module, type) else ""
    raise ValueError(f"module must be a Flax module, NNX or Linen, or None; got {module!r}.{hint}")


def _mlp(criterion: Criterion, width: int) -> Network:
    return LinenNetwork(MLP(width), criterion, width)


_shared_mlp = functools.lru_cache(maxsize=32)(_mlp)

"""The casts and checks that all our transformations share, around the body of each."""

import dataclasses
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import PyTree, cast_like, require_floating, wide_dtype
from decentjax.collectives import Axis, AxisName, precede_branches, resolve, vary_like, varying_axes

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
Optimizer: TypeAlias = optax.GradientTransformation


class Body(NamedTuple):
    """A transformation without the casts and checks.

    `init(params)` gives the state. `update(grads, state, params, axis, extra)` gives the updates
    and the new state, in any floating dtypes; `extra` is the dict of optax's extra arguments.
    """

    init: Callable[[PyTree], Any]
    update: Callable[[PyTree, Any, PyTree, Axis, dict[str, Any]], tuple[PyTree, Any]]
    #: Whether the updates lead all workers to one point. In a narrow dtype they would miss it.
    equalizes: bool = False


class _Equalizing(Transformation):
    """Says so to a transformation around it, which must then keep its updates wide too."""

    equalizes = True


def transformation(
    name: str, body: Body, axis_name: AxisName, *, needs_params: bool = True
) -> Transformation:
    """The optax transformation of `body`, whose errors call it `name`. Its state keeps its type."""

    def init(params: PyTree) -> Any:
        require_floating(params, name, "Leave it out with optax.masked.")
        return body.init(jax.tree.map(jnp.asarray, params))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        axis = resolve(axis_name)
        if needs_params and params is None:
            raise ValueError(f"{name} needs the parameters: call tx.update(grads, state, params).")
        _refuse_summed_gradients(name, updates, params, axis)
        updates, params = jax.tree.map(jnp.asarray, (updates, params))
        precede_branches(updates, axis)
        result, new_state = body.update(updates, state, params, axis, extra)
        result = _emit(result, updates, params, body.equalizes)
        result = vary_like(result, params) if _alike(result, params) else axis.vary(result)
        if axis.is_checked():
            _checked.update((id(x), x) for x in jax.tree.leaves((result, params)) if _is_traced(x))
        return result, vary_like(cast_like(new_state, state), state)

    return (_Equalizing if body.equalizes else Transformation)(init, update)


def pickled_as(call: Callable[[], Transformation], tx: Transformation) -> Transformation:
    """`tx`, whose pickle holds the public `call` that built it, and none of our closures."""
    return Transformation(*(_Picklable(fn, _ResultOf(call), i) for i, fn in enumerate(tx)))


@dataclasses.dataclass(frozen=True, eq=False)
class _ResultOf:
    call: Callable[[], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call, ()


@dataclasses.dataclass(frozen=True, eq=False)
class _Picklable:
    """A transformation's `init` or `update`, which is pickled as `tx[index]`."""

    function: Callable[..., Any]
    tx: _ResultOf
    index: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self.tx, self.index)


def checked_optimizer(optimizer: Any, name: str = "optimizer") -> Transformation:
    """`optimizer`, taking any extra arguments."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"{name} must be an optax transformation such as optax.sgd(0.1), got {optimizer!r}."
        )
    return optax.with_extra_args_support(optimizer)


def inner_optimizer(optimizer: Any, name: str = "optimizer") -> Transformation:
    """`optimizer` inside a rule. It never works in a narrower dtype than the parameters'."""
    inner = checked_optimizer(optimizer, name)

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        extra.pop("mix_weights", None)  # They are a row of the rule's own graph.
        return inner.update(promoted(grads, gradient_like(params)), state, params, **extra)

    return Transformation(inner.init, update)


def gradient_like(params: PyTree) -> PyTree:
    """What a gradient is shaped like. `optax.lookahead` has two sets of parameters for one."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def _alike(first: PyTree, second: PyTree) -> bool:
    return bool(jax.tree.structure(first) == jax.tree.structure(second))  # type: ignore[operator]


def promoted(tree: PyTree, params: PyTree) -> PyTree:
    """`tree`, with each leaf at least as wide as its parameter."""

    def promote(leaf: jax.Array, param: jax.Array) -> jax.Array:
        return leaf.astype(param.dtype) if param.dtype.itemsize > leaf.dtype.itemsize else leaf

    return jax.tree.map(promote, tree, params) if _alike(tree, params) else tree


def _emit(result: PyTree, incoming: PyTree, params: PyTree, wide: bool) -> PyTree:
    """Updates have the dtypes of what came in, or the parameters' if those are wider."""
    like = promoted(incoming, params) if _alike(result, incoming) else params
    if wide:
        return jax.tree.map(lambda x, y: x.astype(wide_dtype(y)), result, like)
    return cast_like(result, like)


#: The tracers that our transformations have returned, and their parameters, by id. Further down a
#: chain these may be the same on all workers, and must not be taken for a summed gradient.
_checked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _refuse_summed_gradients(name: str, updates: PyTree, params: PyTree, axis: Axis) -> None:
    if not axis.is_checked():
        return

    def is_replicated(leaf: Any) -> bool:
        return not varying_axes(leaf) >= set(axis.device_names)

    def check(update: Any, param: Any) -> None:
        is_gradient = _is_traced(update) and not any(
            _checked.get(id(x)) is x for x in (update, param)
        )
        if is_gradient and is_replicated(update) and is_replicated(param):
            raise ValueError(
                f"{name} got a gradient that is the same on all workers. Under shard_map with "
                "check_vma=True, the gradient of a replicated (P()) parameter arrives already "
                f"summed over the workers: {axis.size} times too large. Give each worker its own "
                "parameters (and pass them to update), or differentiate at "
                f"jax.lax.pcast(params, {axis.device_names[0]!r}, to='varying'), or use "
                "check_vma=False or dj.Workers.map."
            )

    jax.tree.map(check, updates, updates if params is None else gradient_like(params))

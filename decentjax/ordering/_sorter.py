"""What all sorters share: the order, the place in it, and the checks."""

import abc
import dataclasses
import warnings
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from decentjax._checks import integer
from decentjax._trees import PyTree, lists_to_arrays
from decentjax.collectives import largest_under_vmap, model_is_sharded, vary_over, varying_axes

Memory: TypeAlias = dict[str, Any]


class SorterState(NamedTuple):
    """One worker's state of any sorter.

    Attributes:
      order: this epoch's order, a permutation of `range(num_examples)`.
      position: how many of its examples have been fed.
      overflow: how many were fed, and ignored, past the end of this epoch.
      memory: what the rule needs for the next order. It refers to positions, never to examples.
    """

    order: jax.Array
    position: jax.Array
    overflow: jax.Array
    memory: Memory


@dataclasses.dataclass(frozen=True)
class Sorter(abc.ABC):
    """A rule for the order of one worker's examples. It holds settings only.

    Attributes:
      num_examples: the number of examples of one worker.
      needs_gradients: whether the order depends on what `update` is given.

    >>> sorter = dj.ordering.grab(4)
    >>> state = sorter.update(sorter.init(0.0, order=[3, 2, 1, 0]), jnp.ones(3))
    >>> state.order[state.position].item()  # The next example.
    0
    """

    num_examples: int
    needs_gradients: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "num_examples", integer("num_examples", self.num_examples))

    @property
    def sends_gradients(self) -> bool:
        # For `fit`, and not public: whether whole gradients cross the links.
        return False

    def init(self, params: PyTree, key: Any = None, order: Any = None) -> SorterState:
        """The state before the first epoch. It uses no collective.

        The first order is `order` if given, else random if there is a `key`, else the identity.

        Args:
          params: one worker's parameters, for the shapes of the gradients.
          key: a different one for each worker.
          order: a permutation of `range(num_examples)`.

        Returns:
          The state.
        """
        if order is not None:
            order = checked_order(order, self.num_examples)
            if order.ndim > 1:
                raise ValueError(f"order must be one worker's, but has shape {order.shape}.")
        elif key is not None:
            order = jax.random.permutation(key, self.num_examples)
        else:
            order = jnp.arange(self.num_examples)
        position, overflow = (jnp.zeros((), jnp.int32) for _ in range(2))
        memory = self._first_memory(lists_to_arrays(params), key)
        return vary_together(SorterState(order.astype(jnp.int32), position, overflow, memory))

    def update(
        self, state: SorterState, per_example_grads: PyTree, count: Any = None
    ) -> SorterState:
        """Take in the gradients of the next examples of `state.order`.

        Args:
          state: this worker's state.
          per_example_grads: like the parameters, with a leading axis of examples, of any length.
          count: how many of the rows are real; the rest are padding. It may be traced.

        Returns:
          The new state. Feeding more than the epoch holds is an error where that is known without
          running the compiled program. Otherwise the excess is ignored, `state.overflow` counts it,
          and `next_epoch` warns.
        """
        state = self.checked_state(state)
        grads = jax.tree.map(jnp.asarray, lists_to_arrays(per_example_grads))
        count = self._checked_count(state, grads, count)
        state, grads, count = vary_together((state, grads, count))
        taken = jnp.minimum(count, self.num_examples - state.position)
        has_rows = any(len(leaf) for leaf in jax.tree.leaves(grads))
        memory = self._observe(state, grads, taken) if has_rows else state.memory
        overflow = state.overflow + (count - taken)
        return SorterState(state.order, state.position + taken, overflow, memory)

    def next_epoch(self, state: SorterState) -> SorterState:
        """The state at the start of the next epoch, with its order. This one may be unfinished."""
        overflow, state = state.overflow, vary_together(self.checked_state(state))
        if not isinstance(overflow, jax.core.Tracer):
            _warn_of(overflow)
        elif not model_is_sharded():
            most = largest_under_vmap(overflow)
            lax.cond(most > 0, lambda: jax.debug.callback(_warn_of, most), lambda: None)
        order, memory = self._reorder(state)
        position, overflow = (jnp.zeros_like(state.position, jnp.int32) for _ in range(2))
        return vary_together(SorterState(order, position, overflow, memory))

    @abc.abstractmethod
    def _first_memory(self, params: PyTree, key: Any) -> Memory: ...

    @abc.abstractmethod
    def _observe(self, state: SorterState, grads: PyTree, count: jax.Array) -> Memory:
        """The memory after the first `count` rows of `grads`, which all fit in the epoch."""

    @abc.abstractmethod
    def _reorder(self, state: SorterState) -> tuple[jax.Array, Memory]:
        """The next epoch's order, and the memory that it starts with."""

    def checked_state(self, state: SorterState) -> SorterState:
        if np.shape(state.order) != (self.num_examples,):
            raise ValueError(
                f"This sorter has num_examples={self.num_examples}, but state.order has shape "
                f"{np.shape(state.order)}. Pass one worker's state, inside the mapped function."
            )
        return jax.tree.map(jnp.asarray, state)

    def _checked_count(self, state: SorterState, grads: PyTree, count: Any) -> jax.Array:
        lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(grads)}
        if not lengths and count is not None and not self.needs_gradients:
            rows = np.iinfo(np.int32).max
        elif len(lengths) != 1 or lengths == {()}:
            raise ValueError(
                "Every leaf of per_example_grads needs the same leading axis, a row for each "
                f"example; got shapes {jax.tree.map(jnp.shape, grads)}."
            )
        else:
            ((rows,),) = lengths
        if isinstance(count, jax.core.Tracer):
            if count.ndim or not jnp.issubdtype(count.dtype, jnp.integer):
                raise TypeError(f"count must be one integer, got {jax.typeof(count)}.")
            return jnp.clip(count.astype(jnp.int32), 0, rows)
        count = rows if count is None else integer("count", count, 0)
        if count > rows:
            raise ValueError(f"count is {count}, but per_example_grads has only {rows} rows.")
        fed = count + (0 if isinstance(state.position, jax.core.Tracer) else int(state.position))
        if fed > self.num_examples:
            raise ValueError(
                f"That makes {fed} examples in an epoch of num_examples={self.num_examples}. "
                "Call next_epoch between epochs, and pass count= for a padded batch."
            )
        return jnp.asarray(count, jnp.int32)


def checked_order(order: Any, size: int) -> jax.Array:
    """`order`, whose last axis must be a permutation of `range(size)`."""
    traced = isinstance(order, jax.core.Tracer)
    order = order if traced else np.asarray(order)
    fits = order.shape[-1:] == (size,) and jnp.issubdtype(order.dtype, jnp.integer)
    if not fits or not (traced or (np.sort(order) == np.arange(size)).all()):
        raise ValueError(f"order must hold each integer from 0 to {size - 1} once, got {order}.")
    # Ranking leaves a permutation as it is, and makes one of anything else.
    return jnp.argsort(jnp.argsort(order)) if traced else jnp.asarray(order)


def padding_last(state: SorterState, size: jax.Array) -> SorterState:
    """For a shard of only `size` examples: move the other indices to the end of the order."""
    order, is_real = state.order, state.order < size
    places = jnp.where(is_real, jnp.cumsum(is_real), size + jnp.cumsum(~is_real)) - 1
    return state._replace(order=order.at[places].set(order, unique_indices=True))


def vary_together(tree: PyTree) -> PyTree:
    """Make all leaves differ by worker if one does, as a loop under a checked `shard_map` needs."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: vary_over(leaf, axes), tree)


def _warn_of(overflow: Any) -> None:
    if np.asarray(overflow) > 0:
        warnings.warn(
            f"A sorter was fed {overflow} more examples than its epoch holds, and ignored them. "
            "Call next_epoch between epochs, and pass count= for a padded batch.",
            RuntimeWarning,
            stacklevel=3,
        )

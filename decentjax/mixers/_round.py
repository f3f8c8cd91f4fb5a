"""What a mixer is told about a round, and what it gives back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from decentjax._trees import PyTree, cast_like, displacement, shifted
from decentjax.collectives import Axis

_CURES = {
    "mix_active": "Leave it out, or use gossip on a graph of low degree or an exact mean.",
    "mix_weights": "It is a row of one topology's matrix, so use gossip on that topology.",
    "unreliable": "Use gossip on a graph of low degree, or an exact mean.",
}


class Mixed:
    """The result of a round. Give either the mixed tree or the shift; the other follows.

    Args:
      tree: the values that were mixed.
      value: the mixed tree. A mean gives this, so that all workers get the same bits.
      shift: `value - tree`. Gossip gives this, so that it is exactly zero where workers agree.

    >>> dj.mixers.Mixed(jnp.array(1.0), shift=jnp.array(0.5)).value.item()
    1.5
    """

    def __init__(self, tree: PyTree, *, value: PyTree = None, shift: PyTree = None) -> None:
        self._tree, self._value, self._shift = tree, value, shift

    @property
    def value(self) -> PyTree:
        """The mixed tree, in the dtypes of `tree`."""
        if self._value is None:
            return shifted(self._tree, self._shift)
        return cast_like(self._value, self._tree)

    @property
    def shift(self) -> PyTree:
        """How far this worker moves, in at least float32."""
        return displacement(self._tree, self._value) if self._shift is None else self._shift


class Round(NamedTuple):
    """What one exchange depends on, besides the values and the mixer's memory.

    A wrapper hands it on, or a copy that it makes with `_replace`.

    Attributes:
      number: how many rounds the mixer has made before. It is traced.
      axis: the workers that take part. Pass it as the `axis_name` of `dj`'s collectives.
      extra: the extra arguments of `tx.update`.
      active: from `mix_active`: 0 if this worker sits the round out. None if all take part.
      failures: from `unreliable`: a random key and a probability for each way in which links fail.
      near: values close to the tree's that all workers may share, such as an anchor; or None.
      start: the tree before this step's update, where the rule mixes after it; or None.
      wants_value: whether the rule goes to the mixed tree, and doesn't add the shift. A mean then
        computes its value exactly, and otherwise its shift.
      overlaps_backward: whether the tree is known before the gradient, so that the exchange can
        overlap the backward pass.

    >>> class Fading(dj.mixers.Wrapper):
    ...     def mix(self, tree, memory, round_):
    ...         mixed, memory = self.inner.mix(tree, memory, round_)
    ...         shift = optax.tree.scale(1 / (2 + round_.number), mixed.shift)
    ...         return dj.mixers.Mixed(tree, shift=shift), memory
    >>> mixer = Fading(dj.mixers.mean())
    >>> dj.Workers(2).map(lambda x: mixer(x, mixer.init(x))[0])(jnp.array([0.0, 4.0])).tolist()
    [1.0, 3.0]
    """

    number: Any
    axis: Axis
    extra: dict[str, Any]
    active: jax.Array | None = None
    failures: tuple[tuple[jax.Array, Any], ...] = ()
    near: PyTree = None
    start: PyTree = None
    wants_value: bool = False
    overlaps_backward: bool = False

    @classmethod
    def of(cls, number: Any, axis: Axis, extra: dict[str, Any]) -> "Round":
        active = extra.get("mix_active")
        if active is not None:
            if jnp.shape(active) != ():
                raise ValueError(
                    "mix_active must be one boolean, this worker's own, but has shape "
                    f"{jnp.shape(active)}. Index an array of all workers' with dj.rank()."
                )
            active = axis.vary(jnp.asarray(active).astype(bool).astype(jnp.float32))
        return cls(number, axis, extra, active)

    @property
    def weights(self) -> Any:
        """The extra argument `mix_weights`, or None."""
        return self.extra.get("mix_weights")

    def refuse(self, mixer: Any, *names: str) -> None:
        """Raise if the round asks for something that `mixer` can't honour.

        Args:
          mixer: for the message.
          *names: any of "mix_active", "mix_weights" and "unreliable".
        """
        asked = {
            "mix_active": self.active is not None,
            "mix_weights": self.weights is not None,
            "unreliable": bool(self.failures),
        }
        for name in names:
            if asked[name]:
                raise ValueError(f"{mixer} can't honour {name}. {_CURES[name]}")

    def link_works(self, peer: jax.Array) -> jax.Array:
        """Whether the link between this worker and `peer` works. Both ends get the same answer."""
        rank, works = self.axis.rank(), jnp.ones((), bool)
        for key, probability in self.failures:
            key = jax.random.fold_in(key, jnp.minimum(rank, peer))
            key = jax.random.fold_in(key, jnp.maximum(rank, peer))
            works &= jax.random.uniform(key, dtype=jnp.float32) >= probability
        return works

    def wanted(self, mixed: Mixed) -> PyTree:
        """The value or the shift, whichever the rule wants: arrays to pass through a branch."""
        return mixed.value if self.wants_value else mixed.shift

    def mixed(self, tree: PyTree, wanted: PyTree) -> Mixed:
        """The inverse of `wanted`."""
        return Mixed(tree, value=wanted) if self.wants_value else Mixed(tree, shift=wanted)

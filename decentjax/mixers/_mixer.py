"""The interface of a mixer, and how rules and wrappers call one."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import (
    PyTree,
    cast_like,
    displacement,
    new_count,
    require_floating,
    widen,
)
from decentjax.collectives import WORKERS, Axis, AxisName, resolve, vary_like
from decentjax.compression import Compressor
from decentjax.topology import Topology

_CURES = {
    "mix_active=": "Leave it out, or use gossip on a graph of low degree or an exact mean.",
    "mix_weights=": "It is a row of one topology's matrix, so use gossip on that topology.",
    "unreliable": "Use gossip on a graph of low degree, or an exact mean.",
}


class Traits(NamedTuple):
    """All that a rule needs to know of its mixer."""

    #: Whether the shifts sum to zero over the workers; None if that is not certain.
    keeps_mean: bool | None = True
    symmetric: bool = True
    #: Whether values travel as they are.
    exact: bool = True
    #: Whether workers who agree stay as they are. A push mixer moves them.
    keeps_agreement: bool = True
    #: Whether every round is the same map.
    static: bool = True
    #: The compressor's.
    fidelity: float = 1.0
    #: Whether calling the mixer gives workers the same bits, which adding its shift doesn't.
    equalizes: bool = False
    #: The steps from one round to the next, at most; None for a schedule.
    every: Any = 1
    #: The steps by which a shift is late, at most.
    delay: int = 0
    #: Whether some leaves are treated otherwise than others.
    by_leaf: bool = False
    #: The graphs that it mixes over.
    topologies: tuple[Topology, ...] = ()


class Round(NamedTuple):
    """What one exchange depends on, besides the values and the mixer's memory."""

    #: How many rounds the mixer has made before.
    turn: Any
    axis: Axis
    #: optax's extra arguments.
    extra: dict[str, Any]
    #: How many workers this one stands for, as a share: 0 if inactive. None if all are active.
    active: jax.Array | None = None
    #: A random key and a probability for each way in which links fail.
    failures: tuple[tuple[jax.Array, Any], ...] = ()
    #: Values near the tree's that the workers may share, such as an anchor.
    near: PyTree = None
    #: The tree before this step's update, where the rule mixes after it.
    start: PyTree = None
    #: Whether the mixed tree is wanted, and not the shift.
    whole: bool = False
    #: Whether the tree is there before this step's gradient, and its mix has to wait for that.
    ahead: bool = False

    @classmethod
    def of(cls, turn: Any, axis: Axis, extra: dict[str, Any]) -> "Round":
        active = extra.get("mix_active")
        if active is not None:
            if jnp.shape(active) != ():
                raise ValueError(
                    "mix_active must be one boolean, this worker's own, but has shape "
                    f"{jnp.shape(active)}. Index an array of all workers' with dj.rank()."
                )
            active = axis.vary(jnp.asarray(active).astype(bool).astype(jnp.float32))
        return cls(turn, axis, extra, active)

    @property
    def weights(self) -> Any:
        return self.extra.get("mix_weights")

    def refuse(self, who: Any, *names: str) -> None:
        """Raise if any of these keys of `_CURES` was asked for."""
        asked = {
            "mix_active=": self.active is not None,
            "mix_weights=": self.weights is not None,
            "unreliable": bool(self.failures),
        }
        for name in names:
            if asked[name]:
                raise ValueError(f"{who} can't honour {name.rstrip('=')}. {_CURES[name]}")

    def works(self, peer: jax.Array) -> jax.Array:
        """Whether the link between this worker and `peer` works. Both ends get the same answer."""
        rank, works = self.axis.rank(), jnp.ones((), bool)
        for key, probability in self.failures:
            key = jax.random.fold_in(key, jnp.minimum(rank, peer))
            key = jax.random.fold_in(key, jnp.maximum(rank, peer))
            works &= jax.random.uniform(key, dtype=jnp.float32) >= probability
        return works

    def result(self, tree: PyTree, shift: PyTree) -> PyTree:
        """Whichever is wanted of the shift and the mixed tree."""
        return shifted(tree, shift) if self.whole else shift


def shifted(tree: PyTree, shift: PyTree) -> PyTree:
    return cast_like(optax.tree.add(widen(tree), shift), tree)


class Mixer(abc.ABC):
    """Says with whom a worker averages, how often, how late and in how many bits.

    A mixer holds settings only. To make your own, subclass this and write `shift`, and `init` if
    it has a state. Then set the attributes that hold for it: the rules check them.

    Attributes:
      keeps_mean: whether the shifts sum to zero over the workers; None if that is not certain.
      symmetric: whether two workers always give each other the same weight.
      exact: whether values travel uncompressed.
      extra_args: which of "mix_active" and "mix_weights" your `shift` honours. The others are
        refused.

    >>> class Halfway(dj.mixers.Mixer):
    ...     keeps_mean = symmetric = True
    ...
    ...     def shift(self, tree, state, axis_name="workers", **extra):
    ...         mean = dj.mean(tree, axis_name=axis_name)
    ...         return jax.tree.map(lambda m, x: (m - x) / 2, mean, tree), state
    >>> dj.Workers(2).map(lambda x: Halfway()(x, None)[0])(jnp.array([0.0, 4.0])).tolist()
    [1.0, 3.0]
    """

    keeps_mean: bool | None = None
    symmetric: bool = False
    exact: bool = True
    extra_args: tuple[str, ...] = ()

    def init(self, tree: PyTree) -> Any:
        """The state for mixing trees like `tree`. It uses no collective."""
        return None

    @abc.abstractmethod
    def shift(
        self, tree: PyTree, state: Any, axis_name: AxisName = WORKERS, **extra: Any
    ) -> tuple[PyTree, Any]:
        """How far this worker moves, such as `Wx - x`, and the new state. Call it on every step.

        Args:
          tree: this worker's pytree of floating arrays.
          state: from `init`, or from the last call.
          axis_name: the worker axis, or a group of its workers. Hand it on to `dj`'s collectives.
          **extra: the extra arguments of `tx.update`. Those of no use here are ignored.

        Returns:
          The shift, a tree like `tree`, and the new state.
        """

    def __call__(
        self, tree: PyTree, state: Any, axis_name: AxisName = WORKERS, **extra: Any
    ) -> tuple[PyTree, Any]:
        """The mixed tree, `tree + shift`, and the new state. A mean gives all the same bits."""
        shift, state = self.shift(tree, state, axis_name=axis_name, **extra)
        return shifted(tree, shift), state

    def due(self, state: Any) -> Any:
        """Whether the next call merges anything."""
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    # Rules and wrappers go through the methods below. They hand a mixer the number of its round,
    # so a state has one count however deep its mixer is, and outlasts a new period or graph. What
    # else a mixer keeps is its *memory*.

    @property
    def _traits(self) -> Traits:
        equalizes = type(self).__call__ is not Mixer.__call__
        return Traits(self.keeps_mean, self.symmetric, self.exact, equalizes=equalizes)

    def _memory(self, tree: PyTree) -> Any:
        return self.init(tree)

    def _apply(self, tree: PyTree, memory: Any, this: Round) -> tuple[PyTree, Any]:
        """`this.result` of the round, and the new memory."""
        unheard = [f"{n}=" for n in ("mix_active", "mix_weights") if n not in self.extra_args]
        this.refuse(self, "unreliable", *unheard)
        axis, extra = this.axis, this.extra
        if this.active is not None:
            extra = extra | {"mix_active": this.active > 0}
        name = axis.names if axis.size == axis.world else axis
        result, new = (self if this.whole else self.shift)(tree, memory, axis_name=name, **extra)
        return cast_like(result, tree if this.whole else widen(tree)), cast_like(new, memory)

    def _due(self, turn: Any, memory: Any) -> Any:
        return self.due(memory)

    def _compressed(self, compressor: Compressor, rate: Any) -> "Mixer":
        raise TypeError(
            f"compressed can't put its messages through {self!r}. It takes gossip or mean, alone "
            "or inside every, hierarchical, unreliable or partition."
        )


class MixerState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    memory: Any


class BuiltIn(Mixer):
    """A mixer that is written as the private methods, from which the public ones follow."""

    keeps_mean = property(lambda self: self._traits.keeps_mean)
    symmetric = property(lambda self: self._traits.symmetric)
    exact = property(lambda self: self._traits.exact)

    def init(self, tree: PyTree) -> MixerState:
        require_floating(tree, repr(self), "Cast it, or leave it out of the tree.")
        return MixerState(new_count(), self._memory(jax.tree.map(jnp.asarray, tree)))

    def shift(
        self, tree: PyTree, state: MixerState, axis_name: AxisName = WORKERS, **extra: Any
    ) -> tuple[PyTree, MixerState]:
        return self._step(tree, state, axis_name, extra, whole=False)

    def __call__(
        self, tree: PyTree, state: MixerState, axis_name: AxisName = WORKERS, **extra: Any
    ) -> tuple[PyTree, MixerState]:
        return self._step(tree, state, axis_name, extra, whole=True)

    def due(self, state: MixerState) -> Any:
        return self._due(state.count, state.memory)

    def _step(
        self, tree: PyTree, state: Any, axis_name: AxisName, extra: dict[str, Any], whole: bool
    ) -> tuple[PyTree, MixerState]:
        if not isinstance(state, MixerState):
            raise TypeError(f"state must come from mixer.init(tree), got {type(state).__name__}.")
        require_floating(tree, repr(self), "Cast it, or leave it out of the tree.")
        this = Round.of(state.count, resolve(axis_name), extra)._replace(whole=whole)
        result, memory = self._apply(jax.tree.map(jnp.asarray, tree), state.memory, this)
        new = MixerState(optax.safe_increment(state.count), cast_like(memory, state.memory))
        return this.axis.vary(result), vary_like(new, state)

    def _memory(self, tree: PyTree) -> Any:
        return None

    def _due(self, turn: Any, memory: Any) -> Any:
        return True


def checked_mixer(mixer: Any) -> Mixer:
    if not isinstance(mixer, Mixer):
        hint = " Wrap it: dj.mixers.gossip(topology)." if isinstance(mixer, Topology) else ""
        raise TypeError(
            f"mixer must be a dj.mixers.Mixer such as dj.mixers.mean(), got {mixer!r}.{hint}"
        )
    return mixer


def traits_of(mixer: Mixer) -> Traits:
    return mixer._traits


def memory_for(mixer: Mixer, tree: PyTree) -> Any:
    return mixer._memory(tree)


def shift_of(mixer: Mixer, tree: PyTree, memory: Any, this: Round) -> tuple[PyTree, Any]:
    """The shift and the new memory. These shifts sum to zero as closely as floats can."""
    return mixer._apply(tree, memory, this._replace(whole=False))


def move(mixer: Mixer, tree: PyTree, memory: Any, this: Round) -> tuple[PyTree, PyTree, Any]:
    """The mixed tree, the way there, and the new memory."""
    if mixer._traits.equalizes:
        mixed, memory = mixer._apply(tree, memory, this._replace(whole=True))
        return mixed, displacement(tree, mixed), memory
    shift, memory = shift_of(mixer, tree, memory, this)
    return shifted(tree, shift), shift, memory


class Together(tuple[PyTree, ...]):
    """Several trees like the parameters that travel as one, each labelled as the parameters are."""


jax.tree_util.register_pytree_node(Together, lambda x: (x, None), lambda _, parts: Together(parts))

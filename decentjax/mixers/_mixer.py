"""The contract of a mixer, which the built-in ones and a user's are written against."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import PyTree, cast_like, new_count, require_floating, shifted, widen
from decentjax.collectives import WORKERS, AxisName, resolve, vary_like
from decentjax.compression import Compressor
from decentjax.mixers._round import Mixed, Round
from decentjax.topology import Topology


class Traits(NamedTuple):
    """All that a rule needs to know of its mixer.

    Attributes:
      keeps_mean: whether the shifts sum to zero over the workers; None if that is not certain.
      symmetric: whether two workers always give each other the same weight.
      exact: whether values travel uncompressed.
      keeps_agreement: whether workers who agree stay as they are. A push mixer moves them.
      static: whether every round is the same map.
      fidelity: that of the compressor, or 1.
      equalizes: whether the mixed tree has the same bits on several workers, as a mean's has.
      every: the most steps from one round to the next; None for a schedule.
      delay: the most steps by which a shift is late.
      by_leaf: whether some leaves are treated otherwise than others.
      topologies: the graphs that it mixes over.
      unstated: the traits that a mixer of your own, or one inside it, has not stated. A rule that
        depends on one of them refuses the mixer.

    >>> dj.mixers.every(dj.mixers.mean(), 8, delay=2).traits.delay
    2
    """

    keeps_mean: bool | None = True
    symmetric: bool = True
    exact: bool = True
    keeps_agreement: bool = True
    static: bool = True
    fidelity: float = 1.0
    equalizes: bool = False
    every: Any = 1
    delay: int = 0
    by_leaf: bool = False
    topologies: tuple[Topology, ...] = ()
    unstated: frozenset[str] = frozenset()


class Route(NamedTuple):
    """An exact form of a mixer, over which a rule shares its optimizer's state."""

    #: It has the same links, but no period, delay, compression or memory.
    mixer: "Mixer"
    #: In so many steps, the real mixer sends as much as one round of that does.
    steps: Any = 1
    #: The real mixer's period.
    every: Any = 1
    #: The paths of the parameters that it is for; None for all.
    paths: frozenset[Any] | None = None

    def slowed(self, period: Any) -> "Route":
        return self._replace(steps=period * self.steps, every=period * self.every)


class MixerState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    memory: Any


class Mixer:
    """Says with whom a worker averages, how often, how late and in how many bits.

    A mixer holds settings only. The built-in ones write `mix`, and `memory` if they keep any, and
    the other methods follow from those. A subclass may write `shift` and `init` instead. For a
    mixer around another, subclass `Wrapper`.

    State the `Traits` that hold for it as attributes of the same names, or override `traits`. By
    default a mixer is taken to be exact and not symmetric, and `keeps_mean`, `every` and `delay`
    are unstated. One that writes only `shift`, and so has no state, mixes on every step at once.

    Attributes:
      extra_args: which of "mix_active" and "mix_weights" your `shift` honours. The others are
        refused. In `mix`, call `Round.refuse` yourself.

    >>> class Halfway(dj.mixers.Mixer):
    ...     keeps_mean = symmetric = True
    ...
    ...     def shift(self, tree, state, axis_name="workers", **extra):
    ...         mean = dj.mean(tree, axis_name=axis_name)
    ...         return jax.tree.map(lambda m, x: (m - x) / 2, mean, tree), state
    >>> dj.Workers(2).map(lambda x: Halfway()(x, None)[0])(jnp.array([0.0, 4.0])).tolist()
    [1.0, 3.0]
    """

    extra_args: tuple[str, ...] = ()

    @property
    def traits(self) -> Traits:
        """What the rules check. Each trait can also be read as an attribute."""
        is_stateless = self._writes("shift") and not self._writes("init")
        unstated = {"keeps_mean"} if is_stateless else {"keeps_mean", "every", "delay"}
        equalizes = self._writes("__call__")
        return self._with_stated(
            Traits(None, symmetric=False, equalizes=equalizes, unstated=frozenset(unstated))
        )

    # What rules and wrappers call. They hand a mixer the number of its round, so that a state has
    # one count however deep its mixer is, and outlasts a new period or graph.

    def memory(self, tree: PyTree) -> Any:
        """What the mixer keeps between rounds, for trees like `tree`. It uses no collective."""
        return self.init(tree) if self._writes("shift") else None

    def mix(self, tree: PyTree, memory: Any, round_: Round) -> tuple[Mixed, Any]:
        """Make one round.

        Args:
          tree: this worker's pytree of floating arrays.
          memory: from `memory`, or from the last round.
          round_: its number, its workers, and what the rule asks for.

        Returns:
          The result, and the new memory.
        """
        if not self._writes("shift"):
            raise TypeError(f"{type(self).__name__} must have a method mix, or a method shift.")
        unheard = [name for name in ("mix_active", "mix_weights") if name not in self.extra_args]
        round_.refuse(self, "unreliable", *unheard)
        axis, extra = round_.axis, round_.extra
        if round_.active is not None:
            extra = extra | {"mix_active": round_.active > 0}
        name = axis.names if axis.size == axis.world else axis
        method = self if round_.wants_value else self.shift
        result, new = method(tree, memory, axis_name=name, **extra)
        result = result if round_.wants_value else cast_like(result, widen(tree))
        return round_.mixed(tree, result), cast_like(new, memory)

    def merges(self, number: Any, memory: Any) -> Any:
        """Whether the round of that number merges anything."""
        return self.due(memory) if self._writes("shift") else True

    def compressed(self, compressor: Compressor, consensus_rate: Any) -> "Mixer":
        """This mixer with compressed messages, for `dj.mixers.compressed`."""
        raise TypeError(
            f"compressed can't put its messages through {self!r}. It takes gossip or mean, alone "
            "or inside every, hierarchical, unreliable, partition or a Wrapper."
        )

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        # How to share an optimizer's state; None if there is no safe way. This is not public.
        traits, has_memory = self.traits, jax.tree.leaves(jax.eval_shape(self.memory, params))
        is_prompt = traits.every == 1 and not traits.delay
        return [Route(self)] if traits.exact and is_prompt and not has_memory else None

    # For using a mixer on its own. Its state counts the rounds.

    def init(self, tree: PyTree) -> Any:
        """The state for mixing trees like `tree`. It uses no collective."""
        if self._writes("shift"):
            return None
        require_floating(tree, repr(self), "Cast it, or leave it out of the tree.")
        return MixerState(new_count(), self.memory(jax.tree.map(jnp.asarray, tree)))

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
        return self._counted_round(tree, state, axis_name, extra, wants_value=False)

    def __call__(
        self, tree: PyTree, state: Any, axis_name: AxisName = WORKERS, **extra: Any
    ) -> tuple[PyTree, Any]:
        """The mixed tree, `tree + shift`, and the new state. A mean gives all the same bits."""
        if not self._writes("shift"):
            return self._counted_round(tree, state, axis_name, extra, wants_value=True)
        shift, state = self.shift(tree, state, axis_name=axis_name, **extra)
        return shifted(tree, shift), state

    def due(self, state: Any) -> Any:
        """Whether the next call merges anything."""
        return True if self._writes("shift") else self.merges(state.count, state.memory)

    def __getattr__(self, name: str) -> Any:
        if name not in Traits._fields:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self.traits, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _writes(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Mixer, method)

    def _with_stated(self, traits: Traits) -> Traits:
        """`traits`, with those that this mixer has as attributes."""
        stated = {name: getattr(self, name) for name in set(Traits._fields) & set(dir(self))}
        return traits._replace(unstated=traits.unstated.difference(stated))._replace(**stated)

    def _counted_round(
        self, tree: PyTree, state: Any, axis_name: AxisName, extra: Any, wants_value: bool
    ) -> tuple[PyTree, MixerState]:
        if not isinstance(state, MixerState):
            raise TypeError(f"state must come from mixer.init(tree), got {type(state).__name__}.")
        require_floating(tree, repr(self), "Cast it, or leave it out of the tree.")
        round_ = Round.of(state.count, resolve(axis_name), extra)._replace(wants_value=wants_value)
        mixed, memory = self.mix(jax.tree.map(jnp.asarray, tree), state.memory, round_)
        new = MixerState(optax.safe_increment(state.count), cast_like(memory, state.memory))
        return round_.axis.vary(round_.wanted(mixed)), vary_like(new, state)


class Wrapper(Mixer):
    """The base of a mixer around another. All that it doesn't override passes through.

    Override `mix`, and `memory` if you keep more than `inner` does. State the traits that you
    change as attributes, or override `traits`.

    Args:
      inner: the mixer inside.

    >>> class Lazy(dj.mixers.Wrapper):
    ...     def mix(self, tree, memory, round_):
    ...         mixed, memory = self.inner.mix(tree, memory, round_)
    ...         return dj.mixers.Mixed(tree, shift=optax.tree.scale(0.5, mixed.shift)), memory
    >>> Lazy(dj.mixers.every(dj.mixers.mean(), 8)).traits.every
    8
    """

    def __init__(self, inner: Mixer) -> None:
        self.inner = checked_mixer(inner)

    def __init_subclass__(cls) -> None:
        for method, instead in {"shift": "mix", "__call__": "mix", "init": "memory"}.items():
            if getattr(cls, method) is not getattr(Mixer, method):
                raise TypeError(
                    f"{cls.__name__} overrides {method}, which the rules don't call on a Wrapper. "
                    f"Override {instead}, and {method} follows from it."
                )

    @property
    def traits(self) -> Traits:
        return self._with_stated(self.inner.traits)

    def memory(self, tree: PyTree) -> Any:
        return self.inner.memory(tree)

    def mix(self, tree: PyTree, memory: Any, round_: Round) -> tuple[Mixed, Any]:
        return self.inner.mix(tree, memory, round_)

    def merges(self, number: Any, memory: Any) -> Any:
        return self.inner.merges(number, memory)

    def compressed(self, compressor: Compressor, consensus_rate: Any) -> Mixer:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), inner=self.inner.compressed(compressor, consensus_rate))
        return copy

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        return self.inner.routes(params, workers, number)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner!r})"


def checked_mixer(mixer: Any) -> Mixer:
    if not isinstance(mixer, Mixer):
        hint = " Wrap it: dj.mixers.gossip(topology)." if isinstance(mixer, Topology) else ""
        raise TypeError(
            f"mixer must be a dj.mixers.Mixer such as dj.mixers.mean(), got {mixer!r}.{hint}"
        )
    return mixer


def move(mixer: Mixer, tree: PyTree, memory: Any, round_: Round) -> tuple[Mixed, Any]:
    """A round for a rule that goes to the mixed tree. After a mean, workers have the same bits."""
    equalizes = mixer.traits.equalizes
    mixed, memory = mixer.mix(tree, memory, round_._replace(wants_value=equalizes))
    return Mixed(tree, value=mixed.value) if equalizes else mixed, memory

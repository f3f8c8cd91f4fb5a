"""Periods and delays: do something every few steps, and run none of it on the steps between."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from decentjax._checks import integer
from decentjax._trees import PyTree, cast_like, declared, new_count, select, wide_zeros
from decentjax.collectives import Axis, Turn, repeat, scheduled, switch
from decentjax.mixers._mixer import Mixer, Route, Traits, Wrapper, checked_mixer
from decentjax.mixers._round import Mixed, Round
from decentjax.mixers._settings import checked_period

_DELAYED_TWICE = (
    "A delayed mixer can't be delayed again: with two exchanges in flight, mixing diverges. Use "
    "one longer delay, as in delayed(mixer, steps)."
)


class Clock(NamedTuple):
    """What a period with a delay or a schedule has to remember."""

    rounds: jax.Array
    #: The step on which the current period began.
    began: jax.Array
    #: What is in flight, if `in_flight`; None without a delay.
    snapshot: PyTree
    in_flight: jax.Array

    @property
    def is_delayed(self) -> bool:
        return self.snapshot is not None

    def rebased(self) -> "Clock":
        return self._replace(in_flight=jnp.zeros_like(self.in_flight))


@dataclasses.dataclass(frozen=True)
class Period:
    """Steps `offset`, `offset + steps`, ..., counted from 1."""

    steps: Any
    offset: int = 0
    delay: int = 0

    @classmethod
    def of(cls, name: str, steps: Any, offset: int = 0, delay: int = 0) -> "Period":
        """Checked. Errors call `steps` by `name`."""
        offset, delay = integer("offset", offset, 0), integer("delay", delay, 0)
        if callable(steps):
            if offset:
                raise ValueError(f"offset can't be combined with a schedule for {name}.")
            return cls(steps, 0, delay)
        steps = checked_period(name, steps)
        if isinstance(steps, int) and delay > steps:
            raise ValueError(
                f"delay must be at most {name}, {steps}, so that one exchange lands before the "
                f"next is sent; got {delay}. With two in flight, mixing diverges."
            )
        return cls(steps, offset, delay)

    @property
    def is_every_step(self) -> bool:
        return isinstance(self.steps, int) and self.steps == 1 and not self.delay

    def clock(self, tree: PyTree) -> Clock | None:
        if not (self.delay or callable(self.steps)):
            return None
        snapshot = jax.tree.map(jnp.zeros_like, tree) if self.delay else None
        return Clock(new_count(), new_count(), snapshot, jnp.zeros((), bool))

    def _left(self, step: Any, clock: Any) -> Any:
        """The steps from `step` to the end of its period."""
        if not callable(self.steps):
            return (self.offset - step) % self.steps
        length = jnp.round(jnp.asarray(self.steps(clock.began))).astype(jnp.int32)
        return jnp.maximum(clock.began + jnp.maximum(length, max(self.delay, 1)) - step, 0)

    def due(self, count: Any, clock: Clock | None = None) -> Any:
        """Whether the step that follows `count` steps acts."""
        ends = self._left(count + 1, clock) == 0
        return ends & clock.in_flight if clock is not None and self.delay else ends

    def rounds(self, count: Any, clock: Clock | None = None) -> Any:
        """How many of the first `count` steps acted."""
        if clock is not None:
            return clock.rounds
        return (count - self.offset) // self.steps - (-self.offset) // self.steps

    def run(
        self,
        count: Any,
        action: Callable[[Any, PyTree], PyTree],
        carry: PyTree,
        axis: Axis,
        clock: Clock | None = None,
        *,
        in_place: bool = False,
    ) -> PyTree:
        """`action(number, carry)` if it is due after `count` steps, and else `carry`.

        A branch copies what passes through it, and a loop that doesn't run copies nothing. So
        `in_place` uses a loop, which has no reverse-mode derivative.
        """
        if self.is_every_step:
            return action(count, carry)
        due, number = self.due(count, clock), self.rounds(count, clock)

        def act(carry: PyTree) -> PyTree:
            return cast_like(action(number, carry), carry)

        def unsettled() -> PyTree:
            if in_place:
                return repeat(due.astype(jnp.int32), lambda _, carry: act(carry), carry, axis)
            return switch(due, sides, axis)

        sides = [lambda: carry, lambda: act(carry)]
        is_fixed = isinstance(self.steps, int) and isinstance(self.offset, int)
        only = Turn(count, self.steps, self.offset % self.steps) if is_fixed else None
        return scheduled(due, sides, axis, otherwise=unsettled, turn=only)

    def advance(self, count: Any, clock: Clock | None, tree: Callable[[], PyTree]) -> Clock | None:
        """The clock after step `count + 1`, which left the values at `tree()`."""
        if clock is None:
            return None
        step, due = count + 1, self.due(count, clock)
        began = jnp.where(self._left(step, clock) == 0, step, clock.began)
        clock = clock._replace(rounds=clock.rounds + due, began=began)
        if not self.delay:
            return clock
        sends = self._left(step + 1, clock) == self.delay - 1
        snapshot = select(sends, cast_like(tree(), clock.snapshot), clock.snapshot)
        return clock._replace(snapshot=snapshot, in_flight=sends | (clock.in_flight & ~due))

    def spread(self, count: int) -> list[Any]:
        """The offsets of `count` things that take turns in this period."""
        return [(i + 1) * self.steps // count for i in range(count)]

    def traits(self, inner: Traits) -> Traits:
        """Those of a mixer that runs on this period."""
        if self.delay and inner.delay:
            raise ValueError(_DELAYED_TWICE)
        unknown = callable(self.steps) or inner.every is None
        stretch = self.steps if isinstance(self.steps, int) else 1
        return inner._replace(
            every=None if unknown else self.steps * inner.every,
            delay=self.delay + stretch * inner.delay,
            equalizes=inner.equalizes and not self.delay,
        )


class Clocked(NamedTuple):
    clock: Clock | None
    memory: Any


@dataclasses.dataclass(frozen=True, repr=False)
class Every(Wrapper):
    inner: Mixer
    period: Period

    def __post_init__(self) -> None:
        self.period.traits(self.inner.traits)  # Refuses a second delay.

    def __repr__(self) -> str:
        period = self.period
        if period.is_every_step:
            return repr(self.inner)
        options = "".join(f", {k}={v}" for k in ("offset", "delay") if (v := getattr(period, k)))
        steps = "schedule" if callable(period.steps) else period.steps
        return f"every({self.inner!r}, {steps}{options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(every, self.inner, **vars(self.period)), ()

    @property
    def traits(self) -> Traits:
        return self.period.traits(self.inner.traits)

    def memory(self, tree: PyTree) -> Any:
        clock, memory = self.period.clock(tree), self.inner.memory(tree)
        # A user's mixer that hasn't stated its delay may still hold a delayed one.
        if self.period.delay and any(declared(memory, "is_delayed")):
            raise ValueError(_DELAYED_TWICE)
        return memory if clock is None else Clocked(clock, memory)

    def _split(self, memory: Any) -> tuple[Any, Any]:
        return (None, memory) if self.period.clock(None) is None else memory

    def mix(self, tree: PyTree, memory: Any, round_: Round) -> tuple[Mixed, Any]:
        period, (clock, memory) = self.period, self._split(memory)
        if period.is_every_step:
            return self.inner.mix(tree, memory, round_)
        if period.delay:  # The shift of the snapshot is added to the tree of today.
            round_ = round_._replace(wants_value=False)

        def exchange(number: Any, carry: tuple[PyTree, Any]) -> tuple[PyTree, Any]:
            sent = clock.snapshot if period.delay else tree
            mixed, memory = self.inner.mix(sent, carry[1], round_._replace(number=number))
            return round_.wanted(mixed), memory

        idle = tree if round_.wants_value else wide_zeros(tree)
        result, memory = period.run(round_.number, exchange, (idle, memory), round_.axis, clock)
        mixed = round_.mixed(tree, result)
        if clock is not None:
            memory = Clocked(period.advance(round_.number, clock, lambda: mixed.value), memory)
        return mixed, memory

    def merges(self, number: Any, memory: Any) -> Any:
        period, (clock, memory) = self.period, self._split(memory)
        return period.due(number, clock) & self.inner.merges(period.rounds(number, clock), memory)

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        routes, steps = self.inner.routes(params, workers, number), self.period.steps
        if callable(steps):
            steps = jnp.maximum(jnp.round(jnp.asarray(steps(number))), 1).astype(jnp.int32)
        return routes and [route.slowed(steps) for route in routes]


@dataclasses.dataclass(frozen=True, repr=False)
class Alternating(Wrapper):
    """Mixes with `rare`, which has no memory, once in a period, and otherwise with `inner`."""

    inner: Mixer
    rare: Mixer
    period: Period

    def __post_init__(self) -> None:
        if self.inner.traits.delay:
            raise ValueError(
                f"global_every can't be combined with {self.inner!r}: a shift that lands after "
                "the global average would pull the workers apart again."
            )

    def __repr__(self) -> str:
        return repr(self.inner)

    @property
    def traits(self) -> Traits:
        return self.inner.traits._replace(equalizes=True, static=False)

    def mix(self, tree: PyTree, memory: Any, round_: Round) -> tuple[Mixed, Any]:
        def usual() -> tuple[PyTree, Any]:
            mixed, new = self.inner.mix(tree, memory, round_)
            return round_.wanted(mixed), new

        def rare() -> tuple[PyTree, Any]:
            return round_.wanted(self.rare.mix(tree, None, round_)[0]), memory

        result, new = scheduled(self.period.due(round_.number), [usual, rare], round_.axis)
        return round_.mixed(tree, result), new

    def routes(self, params: PyTree, workers: int, number: Any) -> list[Route] | None:
        # A round of `rare` may send less than the one that it replaces.
        routes = self.inner.routes(params, workers, number)
        return routes and [route._replace(steps=2 * route.steps) for route in routes]


def every(mixer: Mixer, steps: Any, *, offset: int = 0, delay: int = 0) -> Mixer:
    """Mix on steps `steps`, 2 `steps`, ... The others have a shift of zero, and send nothing.

    Args:
      mixer: makes one round on each of those steps.
      steps: the period. Or a schedule, which gets the number of steps made when a period begins,
        and gives its length.
      offset: mix on the steps that leave this remainder instead, counting from 1.
      delay: apply the shift of a snapshot that was taken this many steps before. It is at most
        `steps`, so one exchange is in flight, and it lands before the next snapshot.

    Returns:
      A mixer.

    >>> mixer = dj.mixers.every(dj.mixers.mean(), 2)
    >>> def two_steps(x):
    ...     first, state = mixer(x, mixer.init(x))
    ...     return jnp.stack([first, mixer(first, state)[0]])
    >>> dj.Workers(2).map(two_steps)(jnp.array([0.0, 4.0])).tolist()
    [[0.0, 2.0], [4.0, 2.0]]
    """
    return Every(checked_mixer(mixer), Period.of("steps", steps, offset, delay))


def delayed(mixer: Mixer, steps: int = 1) -> Mixer:
    """Let each exchange take `steps` steps: `every(mixer, steps, delay=steps)`.

    What is sent doesn't depend on the step in which it lands, so it can travel meanwhile.

    Args:
      mixer: mixes the snapshots.
      steps: from a snapshot to its shift, and to the next snapshot.

    Returns:
      A mixer.

    >>> tx = dj.gradient_tracking(dj.mixers.delayed(dj.mixers.mean()), optax.sgd(0.1))
    """
    return every(mixer, steps, delay=integer("steps", steps))

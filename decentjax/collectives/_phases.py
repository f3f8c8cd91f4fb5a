"""Put a whole step inside each branch of its schedule.

XLA overlaps no work with a collective that is inside a conditional. So the step is traced up to its
first branch on a schedule, only for that branch's index, and then once for each value of it, with
the branch taken at trace time. The compiler drops what the index doesn't depend on.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state, jaxprs_in_params

from decentjax._trees import PyTree, on_cpus
from decentjax.collectives._axis import WORKERS, Axis, AxisName, resolve
from decentjax.collectives._control import Branch, switch

#: Each is a copy of the step to compile. Branches beyond these stay conditionals.
_MOST_PHASES = 9
#: Primitives that the compiler keeps though nothing reads their results.
_EFFECTS = ("io_callback", "debug_callback", "debug_print", "swap", "addupdate")


def overlaps_collectives(devices: int) -> bool:
    """Whether XLA runs collectives beside other work. One device has none, and CPUs don't."""
    return devices > 1 and not on_cpus()


class Fork(Exception):
    """The trace has come to a branch that its phase leaves open."""

    def __init__(self, index: jax.Array, count: int) -> None:
        self.index, self.count = index, count


class Turn(NamedTuple):
    """The steps on which `(count + 1) % period` is `place`."""

    count: Any
    period: int
    place: int

    def excludes(self, other: "Turn") -> bool:
        same_clock = self.count is other.count and self.period == other.period
        return same_clock and self.place != other.place


@dataclasses.dataclass
class _Cursor:
    trace: Any
    choices: list[int]
    room: int
    #: The turn that this phase is known to be.
    turn: Turn | None = None


_cursor: contextvars.ContextVar[_Cursor | None] = contextvars.ContextVar("cursor", default=None)


@dataclasses.dataclass(frozen=True)
class Phase:
    #: The sides that the first branches take.
    choices: tuple[int, ...] = ()
    #: If the next has more sides than this, it and all later ones stay conditionals.
    room: int = 0

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """The block may raise a `Fork`. Branches under a `jit` or control flow don't count."""
        token = _cursor.set(_Cursor(get_opaque_trace_state(), list(self.choices), self.room))
        try:
            yield
        finally:
            _cursor.reset(token)


def scheduled(
    index: Any,
    branches: Sequence[Branch],
    axis: Axis,
    *,
    otherwise: Branch | None = None,
    turn: Turn | None = None,
) -> PyTree:
    """`switch`, on an index that follows from counters, so that a phase can settle it.

    A branch whose first side does nothing gives `otherwise`, which runs if no phase settles it.
    If its second side comes only on a `turn`, then the phase of another turn settles it too.
    """
    cursor = _cursor.get()
    is_open = len(branches) > 1 and isinstance(index, jax.core.Tracer)
    if is_open and cursor is not None and cursor.trace == get_opaque_trace_state():
        if turn and cursor.turn and turn.excludes(cursor.turn):
            return branches[0]()
        if cursor.choices:
            choice = cursor.choices.pop(0)
            result = branches[choice]()
            # Things that take turns, such as fragments, would make many phases that never come.
            if choice or otherwise is None:
                cursor.room, cursor.turn = 0, turn
            return result
        if len(branches) <= cursor.room:
            raise Fork(axis.shared(index.astype(jnp.int32)), len(branches))
        cursor.room = 0
    return switch(index, branches, axis) if otherwise is None else otherwise()


def over_phases(run: Callable[[Phase], PyTree], choose: Callable[..., PyTree]) -> PyTree:
    """`run(phase)`, where `choose(index, branches)` picks among the sides of each `Fork`."""
    room = _MOST_PHASES

    def visit(choices: tuple[int, ...]) -> PyTree:
        nonlocal room
        sides = 0

        @jax.jit
        def attempt() -> PyTree:
            nonlocal sides
            try:
                return run(Phase(choices, room))
            except Fork as fork:
                sides = fork.count
                return fork.index

        jaxpr = attempt.trace().jaxpr.jaxpr
        if not sides:
            return attempt()
        if any(equation.primitive.name in _EFFECTS for equation in equations(jaxpr)):
            return run(Phase(choices))  # They would happen twice.
        room -= sides - 1
        return choose(attempt(), [functools.partial(visit, (*choices, i)) for i in range(sides)])

    return visit(())


def equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def has_collectives(jaxpr: Any) -> bool:
    """`pmax` and `pmin` don't count: they also tell `vmap` that a counter is the same for all."""
    sending = ("psum", "ppermute", "all_gather", "all_to_all", "reduce_scatter", "ragged_all")
    return any(equation.primitive.name.startswith(sending) for equation in equations(jaxpr))


def overlapped(step: Callable[..., Any], *, axis_name: AxisName = WORKERS) -> Callable[..., Any]:
    """Let the exchanges of a periodic or time-varying rule overlap the step's other work.

    On several accelerators, the whole step is compiled once for each phase of the rule, up to 9:
    a round of the topology, a step that sends nothing, a fragment's turn. The results are the
    same. Elsewhere, and if the step prints or calls back, this changes nothing. `Trainer` and
    `fit` do it themselves.

    Args:
      step: one worker's step, from the gradient to the new parameters. It returns only arrays, and
        calls `tx.update` outside any `jit` or control flow of its own.
      axis_name: the worker axis.

    Returns:
      A function to use in its place, inside `Workers.map` or a `shard_map`.

    >>> tx = dj.neighbor_average(dj.topology.one_peer_exponential(4), optax.sgd(0.5))
    >>> step = lambda x: x + tx.update(x, tx.init(x), x)[0]
    >>> dj.Workers(4).map(dj.overlapped(step))(jnp.full(4, 2.0)).tolist()
    [1.0, 1.0, 1.0, 1.0]
    """

    @functools.wraps(step)
    def run(*args: Any, **kwargs: Any) -> Any:
        axis, whole = resolve(axis_name), functools.partial(step, *args, **kwargs)
        if not overlaps_collectives(axis.devices):
            return whole()
        choose = functools.partial(switch, axis=axis)
        return over_phases(lambda phase: phase.taken()(whole)(), choose)

    return run

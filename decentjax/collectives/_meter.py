"""Count the bytes that collectives send, while a step is traced.

A count is the payload that all workers together hand to other workers, whatever devices they
share. It is a pair of int32 digits in base 2**30, because JAX has no int64 by default.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from decentjax.collectives._axis import Axis

_BASE = 2**30

# A function that comes from JAX's cache is not traced, and so records nothing. This context is part
# of the cache's key, and gets a new value whenever such a trace has held a collective.
_cache_key = jax.make_user_context(None)
_cache_generation = 0


def as_count(nbytes: int) -> np.ndarray:
    return np.array(divmod(nbytes, _BASE), np.int32)


def count_value(count: Any) -> int:
    return int(count[0]) * _BASE + int(count[1])


def count_as_float(count: jax.Array) -> jax.Array:
    return count[0].astype(float) * _BASE + count[1]


def add_counts(first: Any, second: Any) -> jax.Array:
    high, low = jnp.add(first, second)
    return jnp.stack([high + low // _BASE, low % _BASE])


class Meter:
    """What was sent inside one `metering` block.

    `complete` turns false if a collective ran under control flow other than our own, where
    there is no telling how often it runs.
    """

    def __init__(self, parent: "Meter | None") -> None:
        self.complete = True
        self._parent = parent
        self._trace = get_opaque_trace_state()
        self._fixed = 0
        self._traced: jax.Array | None = None

    def add(self, sent: int | jax.Array) -> None:
        global _cache_generation
        if get_opaque_trace_state() != self._trace:
            _cache_generation += 1
            meter: Meter | None = self
            while meter is not None:
                meter.complete, meter = False, meter._parent
        elif isinstance(sent, int):
            self._fixed += sent
        else:
            self._traced = sent if self._traced is None else add_counts(self._traced, sent)

    def count(self) -> jax.Array:
        fixed = jnp.asarray(as_count(self._fixed))
        return fixed if self._traced is None else add_counts(fixed, self._traced)


_active: contextvars.ContextVar[Meter | None] = contextvars.ContextVar("meter", default=None)


@contextlib.contextmanager
def _activate(meter: Meter | None) -> Iterator[Any]:
    token = _active.set(meter)
    try:
        yield meter
    finally:
        _active.reset(token)


@contextlib.contextmanager
def metering() -> Iterator[Meter]:
    """Count what the block sends, apart from any enclosing count."""
    with _cache_key(_cache_generation), _activate(Meter(_active.get())) as meter:
        yield meter


def unmetered() -> contextlib.AbstractContextManager[None]:
    return _activate(None)


_counts_machines = contextvars.ContextVar("counts_machines", default=True)


@contextlib.contextmanager
def between_machines_only() -> Iterator[None]:
    """Leave out of the count what the workers of one machine hand to each other."""
    token = _counts_machines.set(False)
    try:
        yield
    finally:
        _counts_machines.reset(token)


def record_on(axis: Axis, sent: int) -> None:
    if _counts_machines.get() or not axis.is_machine:
        record(sent)


def record(sent: int | jax.Array) -> None:
    """Add a number of bytes, or a traced count, to the active meter if there is one."""
    meter = _active.get()
    if meter is not None:
        meter.add(sent)


def record_one_of(choices: Sequence[int], index: Any) -> None:
    if len(set(choices)) == 1:
        record(choices[0])
    else:
        record(jnp.asarray(np.stack([as_count(choice) for choice in choices]))[index])

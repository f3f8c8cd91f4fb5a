"""The random generators that a loader without a state may shuffle with."""

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeAlias

import numpy as np

from decentjax.data._json import from_json, to_json

#: Where a loader may keep generators of its own, by PyTorch's names.
_OWNERS = ("sampler", "batch_sampler", "batch_sampler.sampler", "dataset")
_Methods: TypeAlias = tuple[Callable[[], Any], Callable[[Any], Any]]


def _generators(loader: Any) -> dict[str, _Methods]:
    found: dict[str, _Methods] = {
        "python": (random.getstate, random.setstate),
        "numpy": (lambda: np.random.get_state(legacy=False), np.random.set_state),
    }
    if (torch := sys.modules.get("torch")) is not None:
        found["torch"] = torch.get_rng_state, torch.set_rng_state
    owners = {"loader": loader}
    for path in _OWNERS:
        owners[path] = functools.reduce(
            lambda x, name: getattr(x, name, None), path.split("."), loader
        )
    for path, owner in owners.items():
        for name, value in getattr(owner, "__dict__", {}).items():
            if methods := _methods(value):
                found[path if name == "generator" else f"{path}.{name}"] = methods
    for name, value in _variables(getattr(type(loader), "__iter__", loader), set()):
        if methods := _methods(value):
            found[f"variable.{name}"] = methods
    return found


def _variables(function: Any, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """What a function names or has bound, and so on for the functions of its module among those."""
    if isinstance(function, functools.partial):
        bound = [*enumerate(function.args), *function.keywords.items()]
        yield from ((f"argument.{name}", value) for name, value in bound)
        yield from _variables(function.func, seen)
    elif inspect.isfunction(function) and function not in seen:
        seen.add(function)
        with contextlib.suppress(ValueError):  # A variable that has no value yet.
            named = inspect.getclosurevars(function)
            for name, value in {**named.globals, **named.nonlocals}.items():
                yield f"{function.__name__}.{name}", value
                if inspect.isfunction(value) and value.__globals__ is function.__globals__:
                    yield from _variables(value, seen)


def _methods(value: Any) -> _Methods | None:
    """Those that get and set its state, if it is a generator."""
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if type(value) is random.Random:
        return value.getstate, value.setstate
    torch = sys.modules.get("torch")
    if isinstance(value, np.random.RandomState) or (torch and isinstance(value, torch.Generator)):
        return value.get_state, value.set_state
    return None


def random_states(loader: Any, names: Container[str] | None = None) -> dict[str, Any]:
    """As JSON: all of them, or those that are named."""
    found = _generators(loader).items()
    return {name: to_json(get()) for name, (get, _) in found if names is None or name in names}


def restore_random_states(loader: Any, states: dict[str, Any]) -> None:
    for name, (_, put) in _generators(loader).items():
        if name in states:
            put(from_json(states[name]))

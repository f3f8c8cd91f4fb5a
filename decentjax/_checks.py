"""Argument checks, warnings and errors that every package shares."""

import contextlib
import inspect
import math
import numbers
import operator
import os
import warnings
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

#: A warning points past these files. Our context managers are called from the second.
_NOT_THE_USERS = os.path.dirname(__file__) + os.sep, contextlib.__file__


class CorruptError(ValueError):
    """Stored data that is not what was saved. An older copy may still be whole."""


def warn(message: str) -> None:
    """Warn at the first line outside decentjax that led here."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def integer(
    name: str, value: Any, minimum: int = 1, maximum: int | None = None, *, if_traced: str = ""
) -> int:
    """Return `value` as a Python int in range, or raise an error naming `name`.

    `if_traced` is the advice for a traced value. The default suits the settings of a
    transformation, which `optax.inject_hyperparams` traces.
    """
    try:
        if isinstance(value, bool):
            raise TypeError
        result = operator.index(value)
    except TypeError:
        if not isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} must be an integer, got {value!r}.") from None
        cure = if_traced or f"Under optax.inject_hyperparams, list it: static_args=({name!r},)."
        raise TypeError(f"{name} must be an integer, got a traced value. {cure}") from None
    if result < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {result}.")
    if maximum is not None and result > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {result:,}.")
    return result


def traceable_integer(name: str, value: Any, minimum: int) -> Any:
    """Like `integer`, but a traced scalar passes too, as an int32 whose range is not checked."""
    if not isinstance(value, jax.core.Tracer):
        return integer(name, value, minimum)
    if value.ndim or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be one integer, got {jax.typeof(value)}.")
    return value.astype(jnp.int32)


def real(
    name: str,
    value: Any,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    *,
    exclusive: bool = False,
) -> float:
    """Return `value` as a finite float in range; `exclusive` leaves out `minimum` itself."""
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if isinstance(value, bool) or not is_scalar:
        raise TypeError(f"{name} must be a number, got {value!r}.")
    result = float(value)
    if not math.isfinite(result):
        raise ValueError(f"{name} must be finite, got {result}.")
    if result < minimum or (exclusive and result == minimum):
        bound = "above" if exclusive else "at least"
        raise ValueError(f"{name} must be {bound} {minimum:g}, got {result:g}.")
    if result > maximum:
        raise ValueError(f"{name} must be at most {maximum:g}, got {result:g}.")
    return result


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """Return `value` if it is one of `options`, or raise an error that lists them."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")
    return value

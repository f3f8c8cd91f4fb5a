"""The interface of a compressor."""

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from decentjax._checks import real
from decentjax._trees import PyTree, nbytes, wide_dtype

#: What a decoded entry adds to a sum. It must be zero for zero.
Term: TypeAlias = Callable[[jax.Array], jax.Array]


class Compressor(abc.ABC):
    """Encodes one array as a smaller payload, and decodes it. Subclass it to make your own.

    Both methods must be traceable and deterministic, and take arrays of any shape, also empty.
    To draw random numbers, set `needs_key = True`: `encode(x, key=key)` then gets a new key for
    each worker, round and leaf. `decode` gets none, so put what it needs in the payload.

    >>> class Float16(dj.compression.Compressor):
    ...     fidelity = 1.0
    ...
    ...     def encode(self, x):
    ...         return x.astype(jnp.float16)
    ...
    ...     def decode(self, payload, like):
    ...         return payload.astype(like.dtype)
    >>> tx = dj.allreduce(optax.sgd(0.1), compressor=Float16())
    """

    #: Whether `encode` takes a `key`.
    needs_key = False
    # Whether a whole leaf is encoded without being flattened, and so stays sharded.
    by_blocks = False
    # Whether the payload is a pair of low-rank factors, which workers can average as they are.
    sends_factors = False

    @abc.abstractmethod
    def encode(self, x: jax.Array) -> PyTree:
        """The payload: a pytree of arrays. Exactly these bytes cross the wire."""

    @abc.abstractmethod
    def decode(self, payload: PyTree, like: Any) -> jax.Array:
        """An approximation of the encoded array, whose `shape` and `dtype` are those of `like`."""

    def add_decoded(self, total: jax.Array, payloads: PyTree, term: Term) -> jax.Array:
        # Adds `term(decode(payload))` for each of a leading axis. Sparse ones have a faster way.
        return sum_of(lambda payload: term(self.decode(payload, total)), payloads, total)

    def message_bytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        # The payload of an array of floats.
        def encode(x: jax.Array) -> PyTree:
            return self.encode(x, **{"key": round_key(self)} if self.needs_key else {})

        return nbytes(jax.eval_shape(encode, jax.ShapeDtypeStruct(shape, f"f{itemsize}")))

    @property
    def fidelity(self) -> float:
        """A cautious guess, in (0, 1], at how much of an array one message carries.

        It is `choco`'s default consensus rate.
        """
        return 0.1

    def fidelity_for(self, shape: tuple[int, ...]) -> float:
        return self.fidelity

    @property
    def expands(self) -> bool:
        # Whether the error may exceed the array, which makes error feedback and CHOCO diverge.
        return False


def sum_of(decode: Callable[[PyTree], jax.Array], payloads: PyTree, start: jax.Array) -> jax.Array:
    """One payload at a time, since all decoded at once would take a model's memory for each."""
    first, rest = (jax.tree.map(operator.itemgetter(i), payloads) for i in (0, slice(1, None)))
    total = start + decode(first)
    return jax.lax.scan(lambda total, one: (total + decode(one), None), total, rest)[0]


def checked_compressor(compressor: Any) -> Compressor:
    if not isinstance(compressor, Compressor):
        hint = " Did you forget to call it?" if callable(compressor) else ""
        raise TypeError(
            "compressor must be a dj.compression.Compressor such as "
            f"dj.compression.minmax_uint8(), got {compressor!r}.{hint}"
        )
    real(f"{type(compressor).__name__}.fidelity", compressor.fidelity, 0, 1, exclusive=True)
    return compressor


def require_contraction(compressor: Compressor) -> None:
    if compressor.expands:
        raise ValueError(
            f"The error of {compressor!r} can exceed the array, so sending it later diverges. "
            "Leave unbiased=True out, or use dj.allreduce(..., error_feedback=False)."
        )


def round_key(compressor: Compressor, *numbers: Any) -> jax.Array | None:
    """A random key for each value of these integers, if the compressor needs one."""
    if not compressor.needs_key:
        return None
    return functools.reduce(jax.random.fold_in, numbers, jax.random.key(0, impl="threefry2x32"))


def rebuilt_by(factory: Callable[..., Compressor], compressor: Any) -> tuple[Any, ...]:
    """A `__reduce__` that names the public `factory`, whose arguments are the fields."""
    return functools.partial(factory, **dataclasses.asdict(compressor)), ()


def checked_key(compressor: Compressor, key: jax.Array | None) -> jax.Array:
    if key is None:
        raise TypeError(
            f"{type(compressor).__name__} draws random numbers, so it needs a key: "
            "encode(x, key=jax.random.key(0))."
        )
    return key


def as_real(x: Any) -> jax.Array:
    """`x` as an array of at least float32."""
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        raise TypeError(
            f"Compressors take real arrays, got {x.dtype}. Keep the real and imaginary parts as "
            "separate leaves, or send this one uncompressed with optax.partition."
        )
    return x.astype(wide_dtype(x))


def restore(values: jax.Array, like: Any) -> jax.Array:
    """`values` in the shape of `like`, and in its dtype if that is a floating one."""
    is_floating = jnp.issubdtype(like.dtype, jnp.floating)
    return values.reshape(like.shape).astype(like.dtype if is_floating else values.dtype)

"""A compressor that sends two thin factors of a matrix."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from decentjax._checks import integer
from decentjax._trees import PyTree
from decentjax.compression._compressor import Compressor, as_real, rebuilt_by, restore
from decentjax.compression._sparse import places_of_largest, whole


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def as_matrix(x: jax.Array) -> jax.Array:
    """The last axis gives the columns: a Flax kernel's outputs."""
    return x.reshape(-1, x.shape[-1])


def unit_columns(factor: jax.Array) -> jax.Array:
    """Scale each column's largest magnitude to 1, so that products neither overflow nor vanish."""
    largest = jnp.abs(factor).max(0)
    return factor / jnp.where(largest == 0, 1, largest)


def orthonormal(factor: jax.Array) -> jax.Array:
    # Unlike Gram-Schmidt, Householder's QR copes with columns that are zero or dependent.
    basis = jnp.linalg.qr(unit_columns(factor))[0]
    # It leaves rounding errors in rows of zeros, as of unused embeddings, which Adam scales up.
    return jnp.where((factor == 0).all(1, keepdims=True), 0, basis)


@dataclasses.dataclass(frozen=True)
class PowerSGD(Compressor):
    rank: int
    sends_factors = True

    @property
    def fidelity(self) -> float:
        return min(0.01 * self.rank, 0.5)

    def fidelity_for(self, shape: tuple[int, ...]) -> float:
        """The share of the matrix's full rank. No fixed rate keeps `choco` stable at all sizes."""
        return self.rank / min(math.prod(shape[:-1]), shape[-1]) if self.shrinks(shape) else 1.0

    def shrinks(self, shape: tuple[int, ...]) -> bool:
        """Whether the two factors are smaller than the array."""
        if len(shape) < 2:
            return False
        return self.rank * (math.prod(shape[:-1]) + shape[-1]) < math.prod(shape)

    def encode(self, x: jax.Array) -> PyTree:
        x = as_real(x)
        if not self.shrinks(x.shape):
            return x
        matrix = as_matrix(whole(x))
        # With no last step to start from, start from the largest rows. A fixed start would never
        # see what it has missed once.
        rows = places_of_largest(jnp.abs(matrix).sum(1), self.rank)
        left = orthonormal(product(matrix, unit_columns(matrix[rows].T)))
        return left, product(matrix.T, left)

    def decode(self, payload: PyTree, like: Any) -> jax.Array:
        if not self.shrinks(like.shape):
            return restore(payload, like)
        left, right = payload
        return restore(product(left, right.T), like)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt_by(power_sgd, self)


def power_sgd(rank: int) -> Compressor:
    """Send a matrix M as `P Q^T`, from one power iteration: `P = orthonormal(M Q); Q = M^T P`.

    An array is a matrix whose columns are its last axis, and takes `4 rank (rows + columns)`
    bytes. Vectors, and matrices that this would not shrink, go whole. It needs error feedback.

    In `allreduce` and `local_sgd` this is PowerSGD: Q starts from the last step's, and P and Q
    are each averaged exactly. Alone and in `choco`, Q starts from the largest rows of M.

    Args:
      rank: the columns of P and of Q.

    Returns:
      The compressor.

    >>> compressor, x = dj.compression.power_sgd(1), jnp.ones((100, 20))
    >>> [factor.shape for factor in compressor.encode(x)]
    [(100, 1), (20, 1)]

    Vogels, Karimireddy and Jaggi, "PowerSGD: Practical Low-Rank Gradient Compression for
    Distributed Optimization", 2019. https://arxiv.org/abs/1905.13727
    """
    return PowerSGD(integer("rank", rank))

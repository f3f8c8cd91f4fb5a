"""The spectral gap of a periodic sequence of stochastic matrices.

A period's product can be far smaller than rounding error without being zero, and can be zero
although rounding leaves 1e-16, whose period-th root is not small. So the product is taken on the
disagreement alone, rescaled after each factor, and counts as zero when one factor wipes it out.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse

Rounds = Sequence[sparse.csr_array]

_WIPED_OUT = 1e-13
_LARGEST_DENSE = 1024


def is_quick(rounds: Rounds) -> bool:
    """Whether `gap` is sure to take a fraction of a second."""
    n, weights = rounds[0].shape[0], sum(matrix.nnz for matrix in rounds)
    if n <= 256 and len(rounds) <= 256 and n * weights <= 50_000_000:
        return True
    return weights <= 5_000_000 and len(rounds) <= 256 and all(map(_is_circulant, rounds))


def gap(rounds: Rounds, components: np.ndarray, rows_sum_to_one: bool) -> float:
    """One minus the second-largest eigenvalue modulus, per step.

    `components` labels the strongly connected parts of the union of the rounds.
    """
    if not rows_sum_to_one:  # The product's transpose has the same eigenvalues.
        rounds = [matrix.T.tocsr() for matrix in reversed(rounds)]
    if components.any():
        log_modulus = _reducible(rounds, components)
    else:
        log_modulus = _log_radius(rounds, center=True)
    result = -math.expm1(log_modulus / len(rounds))
    return result if result > 1e-14 else 0.0


def _reducible(rounds: Rounds, components: np.ndarray) -> float:
    """The product is block triangular, so its eigenvalues are those of its diagonal blocks."""
    listens = np.zeros(components.max() + 1, bool)
    for matrix in rounds:
        receivers, senders = (components[ranks] for ranks in matrix.nonzero())
        listens[receivers[receivers != senders]] = True
    if (~listens).sum() > 1:  # Each part that hears no other has an eigenvalue 1.
        return 0.0
    sizes = np.bincount(components)
    alone = ((sizes == 1) & listens)[components]
    with np.errstate(divide="ignore"):
        logs = np.sum([np.log(matrix.diagonal()[alone]) for matrix in rounds], axis=0)
    result = float(logs.max(initial=-math.inf))
    for part in np.flatnonzero(sizes > 1):
        ranks = np.flatnonzero(components == part)
        block = [matrix[ranks][:, ranks] for matrix in rounds]
        result = max(result, _log_radius(block, center=not listens[part]))
    return result


def _log_radius(rounds: Rounds, center: bool) -> float:
    """Log of the product's largest eigenvalue modulus; `center` leaves out that of agreement."""
    if center and all(map(_is_circulant, rounds)):
        return _by_fft(rounds)
    method = _by_dense if rounds[0].shape[0] <= _LARGEST_DENSE else _by_iteration
    return method(rounds, center)


def _first_row(matrix: sparse.csr_array) -> np.ndarray:
    return matrix[:1].toarray()[0]


def _is_circulant(matrix: sparse.csr_array) -> bool:
    n, counts = matrix.shape[0], np.diff(matrix.indptr)
    if (counts != counts[0]).any():
        return False
    hops = (matrix.indices - np.repeat(np.arange(n), counts)) % n
    return np.array_equal(matrix.data, _first_row(matrix)[hops])


def _by_fft(rounds: Rounds) -> float:
    logs = np.zeros(rounds[0].shape[0] // 2)
    for matrix in rounds:
        moduli = np.abs(np.fft.rfft(_first_row(matrix)))
        with np.errstate(divide="ignore"):
            logs += np.log(np.where(moduli[1:] < _WIPED_OUT, 0.0, moduli[1:] / moduli[0]))
    return float(logs.max(initial=-math.inf))


def _apply(matrix: sparse.csr_array, x: np.ndarray, center: bool) -> np.ndarray:
    x = matrix @ x
    return x - x.mean(axis=0) if center else x


def _one_period(rounds: Rounds, x: np.ndarray, center: bool) -> tuple[np.ndarray, list[float]]:
    """The product times `x`, rescaled, and each round's scale; no scales if it is wiped out."""
    x, scales = x / np.linalg.norm(x), []
    for matrix in rounds:
        x = _apply(matrix, x, center)
        scales.append(float(np.linalg.norm(x)))
        if scales[-1] < _WIPED_OUT:
            return x, []
        x /= scales[-1]
    return x, scales


def _by_dense(rounds: Rounds, center: bool) -> float:
    n = rounds[0].shape[0]
    product, scales = _one_period(rounds, np.eye(n), center)
    if not scales:
        return -math.inf
    if np.abs(product - product.T).max() < 1e-15:
        eigenvalues = np.linalg.eigvalsh(product)
    else:
        # A solver finds eps ** (1 / k) for the zero eigenvalues of a matrix whose k-th power is 0.
        power = product
        for _ in range(n.bit_length()):
            power = power @ power
            if (norm := np.linalg.norm(power)) < _WIPED_OUT:
                return -math.inf
            power /= norm
        eigenvalues = np.linalg.eigvals(product)
    # `_one_period` began by dividing the identity by its norm, sqrt(n).
    return math.log(np.abs(eigenvalues).max() * math.sqrt(n)) + float(np.log(scales).sum())


def _by_iteration(rounds: Rounds, center: bool) -> float:
    n = rounds[0].shape[0]
    start = np.random.default_rng(0).standard_normal(n)
    for _ in range(n.bit_length() + 1):
        start, scales = _one_period(rounds, start, center)
        if not scales:
            return -math.inf

    def multiply(x: np.ndarray) -> np.ndarray:
        for matrix, scale in zip(rounds, scales, strict=True):
            x = _apply(matrix, x, center) / scale
        return x

    symmetric = len(rounds) == 1 and (rounds[0] != rounds[0].T).nnz == 0
    try:
        eigenvalues = (sparse.linalg.eigsh if symmetric else sparse.linalg.eigs)(
            sparse.linalg.LinearOperator((n, n), multiply, dtype=np.float64),
            # Among crowded complex eigenvalues, a search for one can settle on a lesser one.
            k=1 if symmetric else 6,
            v0=start,
            ncv=64,
            tol=1e-10,
            maxiter=1000,
            return_eigenvectors=False,
        )
    except sparse.linalg.ArpackNoConvergence as error:
        raise RuntimeError(
            f"The spectral gap of this graph of {n} workers was not found: its largest eigenvalues "
            "lie too close together. Measure a smaller graph of the same kind."
        ) from error
    return math.log(np.abs(eigenvalues).max()) + float(np.log(scales).sum())

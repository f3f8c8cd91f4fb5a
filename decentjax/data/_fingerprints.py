"""Tell cheaply whether two processes, or two runs, gave a worker the same data."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import jax
import numpy as np

from decentjax._trees import PyTree

Fingerprint: TypeAlias = list[float]


def fingerprint(data: PyTree, shard: np.ndarray) -> list[float]:
    """Numbers from a sample of a shard: other data moves one by about 1, rounding hardly.

    The first projects all leaves at unit length. Then each leaf has its own projection, and the
    logarithm of its length.
    """
    if not len(shard):
        return [0.0]
    rows, marks = shard[:: -(-len(shard) // 64)], [float(len(shard))]
    for leaf in jax.tree.leaves(data):
        values = leaf[rows].ravel()
        values = values[:: values.size // 4096 | 1]
        projection, length = _project(values.real)
        marks[0] += projection
        marks += [projection, length, *(_project(values.imag) if np.iscomplexobj(values) else ())]
    return marks


def _project(values: np.ndarray) -> tuple[float, float]:
    values = values.astype(np.float64)
    values = np.where(np.isfinite(values), values, 0)
    largest = np.abs(values).max(initial=1e-300)
    norm = np.linalg.norm(values := values / largest) or 1
    weights = np.sin(np.arange(1.0, values.size + 1) ** 2)
    return float(weights @ values / norm), float(np.log(largest) + np.log(norm))


def same_data(a: Sequence[Fingerprint], b: Sequence[Fingerprint]) -> bool:
    """Compare fingerprints, allowing for the rounding of another machine's preprocessing."""
    return len(a) == len(b) and all(map(_same, a, b))


def _same(a: Fingerprint, b: Fingerprint) -> bool:
    return len(a) == len(b) and bool(np.allclose(a, b, rtol=0, atol=1e-4))


def merge_fingerprints(
    processes: Iterable[Iterable[tuple[int, Fingerprint]]], cure: str
) -> list[Fingerprint]:
    """The workers' fingerprints, from each process's pairs of rank and fingerprint."""
    merged: dict[int, Fingerprint] = {}
    for rank, mark in (pair for pairs in processes for pair in pairs):
        if not _same(merged.setdefault(rank, mark), mark):
            raise ValueError(f"The processes disagree on worker {rank}'s data. {cure}")
    return [merged[rank] for rank in sorted(merged)]

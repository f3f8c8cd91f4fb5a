"""The `Topology` class."""

import functools
import hashlib
from typing import Any

import numpy as np
import scipy.sparse

from decentjax._checks import integer
from decentjax.topology import _spectrum, _weights
from decentjax.topology._limits import check_fits, checked_size

_IN_A_STEP = (
    "A Topology's methods run in Python. Inside a step, dj.neighbors(topology, step) gives this "
    "worker's in-neighbours and their weights."
)


class Topology:
    """An immutable, periodic sequence of sparse mixing matrices.

    Step t mixes with `W = matrix(t)`: `x_new[i] = sum_j W[i, j] * x[j]`. Make one with a builder
    such as `ring` or `from_matrix`. Two topologies are equal, and hash alike, when they have the
    same weights and the same `local_size`, whatever their names.

    Args:
      matrices: the weights, as for `from_matrix`.
      name: a label.
      local_size: the workers that each node of `matrices` stands for, as in `hierarchical`.

    >>> from decentjax import topology
    >>> topo = topology.ring(8)
    >>> topo
    Topology(ring, size=8, max_degree=2, period=1, spectral_gap=0.195)
    >>> topo.in_neighbors(0)
    (1, 7)
    """

    _rounds: tuple[scipy.sparse.csr_array, ...]  # Between machines.
    _name: str
    _local_size: int

    def __init__(self, matrices: Any, name: str = "custom", local_size: int = 1) -> None:
        self.__dict__.update(
            _rounds=_weights.checked_rounds(matrices),
            _name=str(name),
            _local_size=checked_size(local_size, "local_size"),
        )
        checked_size(self.size, "The number of workers")

    @property
    def name(self) -> str:
        """A label for people; it takes no part in equality."""
        return self._name

    @property
    def size(self) -> int:
        """The number of workers."""
        return int(self._rounds[0].shape[0]) * self._local_size

    @property
    def period(self) -> int:
        """The number of rounds; step t uses round `t % period`."""
        return len(self._rounds)

    @property
    def local_size(self) -> int:
        """L, where `W = kron(W_machine, ones((L, L)) / L)`; 1 for a flat topology."""
        return self._local_size

    @property
    def machine_topology(self) -> "Topology":
        """The flat topology between machines; a flat topology's is itself."""
        return self if self._local_size == 1 else self._between_machines

    @functools.cached_property
    def _between_machines(self) -> "Topology":
        return Topology(self._rounds, f"machines of {self._name}")

    def sparse(self, step: int = 0) -> scipy.sparse.csr_array:
        """A copy of that step's matrix: float64, indices sorted, no explicit zeros."""
        matrix, local = self._round(step), self._local_size
        if local == 1:
            return matrix.copy()
        check_fits(
            matrix.nnz * local**2, "The sparse matrix", "Use machine_topology and local_size."
        )
        block = np.full((local, local), 1.0 / local)
        result = scipy.sparse.csr_array(scipy.sparse.kron(matrix, block, format="coo"))
        result.sort_indices()
        return result

    def matrix(self, step: int = 0) -> np.ndarray:
        """That step's matrix, dense, in float64."""
        check_fits(self.size**2, "The dense matrix", "Use sparse(step).")
        return self.sparse(step).toarray()

    def in_neighbors(self, rank: int, step: int = 0) -> tuple[int, ...]:
        """The other workers that `rank` receives from at that step, ascending."""
        rank, matrix = self._rank(rank), self._round(step)
        machine = rank // self._local_size
        start, stop = matrix.indptr[machine : machine + 2]
        return self._others(rank, matrix.indices[start:stop])

    def out_neighbors(self, rank: int, step: int = 0) -> tuple[int, ...]:
        """The other workers that `rank` sends to at that step, ascending."""
        rank, matrix = self._rank(rank), self._round(step)
        entries = np.flatnonzero(matrix.indices == rank // self._local_size)
        return self._others(rank, np.searchsorted(matrix.indptr, entries, side="right") - 1)

    @functools.cached_property
    def max_degree(self) -> int:
        """The most other workers that any worker sends to, or receives from, in one round."""
        degree = 0
        for matrix in self._rounds:
            sends = np.bincount(matrix.indices, minlength=matrix.shape[0])
            machines = np.maximum(np.diff(matrix.indptr), sends)
            degree = max(degree, (machines * self._local_size - (matrix.diagonal() > 0)).max())
        return int(degree)

    @functools.cached_property
    def is_symmetric(self) -> bool:
        """Whether every round equals its transpose."""
        return all(map(_weights.is_symmetric, self._rounds))

    @functools.cached_property
    def is_row_stochastic(self) -> bool:
        """Whether all rows sum to 1, so that workers who agree stay as they are."""
        return _weights.first_bad_sum(self._rounds, axis=1) is None

    @functools.cached_property
    def is_column_stochastic(self) -> bool:
        """Whether all columns sum to 1, so that mixing preserves the mean."""
        return _weights.first_bad_sum(self._rounds, axis=0) is None

    @property
    def is_doubly_stochastic(self) -> bool:
        """Whether all rows and all columns sum to 1."""
        return self.is_row_stochastic and self.is_column_stochastic

    @property
    def is_connected(self) -> bool:
        """Whether the links of one period, together, lead from every worker to every other."""
        return not self._components.any()

    @functools.cached_property
    def _components(self) -> np.ndarray:
        union = sum(self._rounds[1:], self._rounds[0].copy())
        return scipy.sparse.csgraph.connected_components(union, connection="strong")[1]

    @functools.cached_property
    def spectral_gap(self) -> float:
        """`1 - |lambda_2| ** (1 / period)`, of the product of one period's matrices.

        In the long run disagreement shrinks by the factor `1 - spectral_gap` a step: 1 means exact
        agreement after finitely many steps, 0 that the workers never agree. Quick for small graphs
        and for circulant ones of any size; others take an iterative solver, which can be slow.
        """
        return _spectrum.gap(self._rounds, self._components, self.is_row_stochastic)

    def _round(self, step: int) -> scipy.sparse.csr_array:
        return self._rounds[integer("step", step, 0, if_traced=_IN_A_STEP) % self.period]

    def _rank(self, rank: int) -> int:
        rank = integer("rank", rank, 0, if_traced=_IN_A_STEP)
        if rank >= self.size:
            raise ValueError(f"rank must be below the topology's size, {self.size}; got {rank}.")
        return rank

    def _others(self, rank: int, machines: np.ndarray) -> tuple[int, ...]:
        local = self._local_size
        ranks = (machines.astype(np.int64)[:, None] * local + np.arange(local)).ravel()
        return tuple(ranks[ranks != rank].tolist())

    @functools.cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256(f"{self.size} {self._local_size} {self.period}".encode())
        for matrix in self._rounds:
            for part in (matrix.indptr.astype("<i8"), matrix.indices.astype("<i8"), matrix.data):
                digest.update(part.tobytes())
        return digest.digest()

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, Topology) else NotImplemented

    def __hash__(self) -> int:
        return int.from_bytes(self._digest[:7], "little")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A Topology is immutable. Build another, with from_matrix for one.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Topology, (self._rounds, self._name, self._local_size)

    def __repr__(self) -> str:
        text = f"{self._name}, size={self.size}, max_degree={self.max_degree}, period={self.period}"
        if _spectrum.is_quick(self._rounds):
            text += f", spectral_gap={self.spectral_gap:.3g}"
        return f"Topology({text})"

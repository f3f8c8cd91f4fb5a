"""A copy of the outer state that follows the log."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from decentjax._trees import nbytes
from decentjax.islands._guard import Seen
from decentjax.islands._log import Log
from decentjax.islands._outer import Fragment, Part, squared_norm, state_checksum, unpack
from decentjax.islands._records import Marker, Position, delta_of
from decentjax.islands._statistics import vectors_like
from decentjax.islands._store import DamageError

#: About so many entries of a delta stand for it when it is compared with others.
_SAMPLE = 2**16


@dataclasses.dataclass(frozen=True)
class Replica:
    fragments: Sequence[Fragment]
    #: The fragment of round 0. They take turns by the shared round, never by an island's steps.
    first: int
    position: Position
    parts: Sequence[Part]
    #: The islands' latest mean of each vector of statistics, by its name.
    statistics: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def fragment_of(self, round_: int) -> int:
        return (self.first + round_) % len(self.fragments)

    @property
    def round(self) -> int:
        return self.position.round

    @property
    def index(self) -> int:
        """The open round's fragment."""
        return self.fragment_of(self.round)

    @property
    def fragment(self) -> Fragment:
        return self.fragments[self.index]

    @property
    def part(self) -> Part:
        return self.parts[self.index]

    @property
    def checksum(self) -> str:
        return state_checksum(self.parts)

    @property
    def state_bytes(self) -> int:
        return sum(fragment.state_bytes for fragment in self.fragments)

    @property
    def message_bytes(self) -> float:
        """Of one island's delta in an average round, under the plan."""
        name = self.position.plan["compressor"]
        return sum(x.delta_bytes(name) for x in self.fragments) / len(self.fragments)

    @property
    def round_bytes(self) -> int:
        return math.ceil(self.message_bytes * max(len(self.position.members), 1))

    def data_bytes(self, marker: Marker) -> int:
        """The delta, and then its vectors of statistics in the order of their names."""
        if not marker["checksum"]:
            return 0
        delta = self.fragment.delta_bytes(marker["compressor"])
        return delta + nbytes(vectors_like(marker["statistics"]))

    def download(self, log: Log, marker: Marker) -> memoryview:
        name, size = delta_of(marker["island"]), self.data_bytes(marker)
        return log.read_data(self.round, name, size, marker["checksum"])

    def statistics_in(self, marker: Marker, data: Any) -> dict[str, np.ndarray]:
        start = self.fragment.delta_bytes(marker["compressor"])
        likes = vectors_like(marker["statistics"])
        return dict(zip(likes, unpack(memoryview(data)[start:], likes.values()), strict=True))

    def inspect(self, marker: Marker, data: Any) -> Seen:
        fragment, squares, samples = self.fragment, 0.0, [np.zeros(0)]
        stride = sum(leaf.size for leaf in fragment.leaves) // _SAMPLE | 1
        for piece in fragment.decode(marker["compressor"], data):
            squares += squared_norm(piece)
            samples.append(piece.reshape(-1)[::stride])
        vectors = self.statistics_in(marker, data).items()
        totals = {name: float(abs(vector).sum(dtype=float)) for name, vector in vectors}
        if not math.isfinite(squares + sum(totals.values())):
            raise DamageError(f"the delta of {marker['island']} is not finite")
        return Seen(math.sqrt(squares), np.concatenate(samples), totals)

    def after(self, commit: dict[str, Any], data: Mapping[str, Any]) -> "Replica":
        """`data` is by checksum. The deltas that it lacks are left out."""
        markers = [marker for marker in needed(commit) if marker["checksum"] in data]
        deltas = [(m["factor"], m["compressor"], data[m["checksum"]]) for m in markers]
        parts, statistics = list(self.parts), dict(self.statistics)
        parts[self.index] = self.fragment.step(self.part, deltas)
        for name in {name for marker in markers for name in marker["statistics"]}:
            shares = shares_in(markers, name)
            senders = [m for m in markers if m["island"] in shares]
            vectors = [self.statistics_in(m, data[m["checksum"]])[name] for m in senders]
            statistics |= {name: _mean(vectors, shares.values())} if vectors else {}
        position = self.position.after(commit, self.index)
        return Replica(self.fragments, self.first, position, parts, statistics)


def _mean(vectors: list[np.ndarray], shares: Iterable[float]) -> np.ndarray:
    """Taken as a change of the first, so that it is exact where all agree."""
    first = vectors[0]
    return first + sum(share * (x - first) for x, share in zip(vectors, shares, strict=True))


def needed(commit: dict[str, Any]) -> list[Marker]:
    """The markers whose deltas count."""
    return [marker for marker in commit["markers"] if marker["checksum"] and marker["factor"]]


def shares_in(markers: Sequence[Marker], name: str) -> dict[str, float]:
    """Each island's share in the mean of a vector of statistics."""
    senders = [m for m in markers if name in m["statistics"] and m["share"] and "withheld" not in m]
    return {m["island"]: m["share"] / sum(x["share"] for x in senders) for m in senders}

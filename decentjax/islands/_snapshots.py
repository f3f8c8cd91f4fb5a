"""Whole outer states in the store: their objects, and reading them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from decentjax._trees import nbytes
from decentjax.islands._log import Entry, Log
from decentjax.islands._meter import Meter
from decentjax.islands._outer import Part, as_bytes, unpack
from decentjax.islands._records import Position
from decentjax.islands._replica import Replica
from decentjax.islands._statistics import vectors_like
from decentjax.islands._store import DamageError

#: A snapshot is cut into about so many objects, of a size within these bounds. A round then never
#: waits long behind one, and a failed transfer loses little.
_OBJECTS, _LEAST_BYTES, _MOST_BYTES = 32, 2**16, 2**24


def chunks(replica: Replica) -> Iterator[bytes]:
    """Each fragment's parameters and outer optimizer, and then the statistics, as one stream.

    It lets go of each array once that is out, since the rounds replace them meanwhile.
    """
    size = int(np.clip(replica.state_bytes // _OBJECTS, _LEAST_BYTES, _MOST_BYTES))
    arrays = [array for part in replica.parts for array in part.params + part.optimizer]
    arrays += [vector for _, vector in sorted(replica.statistics.items())]

    def stream() -> Iterator[bytes]:
        chunk = bytearray()
        while arrays:
            rest = as_bytes(arrays.pop(0))
            while len(chunk) + len(rest) >= size:
                room = size - len(chunk)
                yield b"".join([chunk, rest[:room]])
                chunk, rest = bytearray(), rest[room:]
            chunk += memoryview(rest)
        if chunk:
            yield bytes(chunk)

    return stream()


def read(log: Log, round_: int, like: Replica, meter: Meter | None = None) -> Replica:
    """`like` has the fragments. A reader that lacks the outer optimizer skips its state."""
    record, sizes = log.read(Entry("snapshot", round_)), log.run["outer"]["state_bytes"]
    likes = vectors_like(record["statistics"])
    if sum(record["sizes"]) != sum(sizes) + nbytes(likes):
        raise DamageError(f"the snapshot of round {round_} is of another model")

    def download() -> Iterator[memoryview]:
        for i, (size, digest) in enumerate(zip(record["sizes"], record["checksums"], strict=True)):
            with meter.transfer("down", size) if meter else contextlib.nullcontext():
                data = log.read_data(round_, f"state.{i}.{record['island']}", size, digest)
            yield data

    stream, parts = _Stream(download()), []
    for fragment, size in zip(like.fragments, sizes, strict=True):
        arrays = [stream.take(leaf) for leaf in fragment.state_likes]
        stream.read(size - fragment.state_bytes)
        parts.append(Part.of(arrays[: len(fragment.leaves)], arrays[len(fragment.leaves) :]))
    vectors = {name: stream.take(vector) for name, vector in likes.items()}
    position = Position(*(record["position"][field] for field in Position._fields))
    return dataclasses.replace(like, position=position, parts=parts, statistics=vectors)


class _Stream:
    def __init__(self, objects: Iterator[memoryview]) -> None:
        self._objects, self._rest = objects, memoryview(b"")

    def read(self, size: int) -> bytearray:
        data, filled = bytearray(size), 0
        while filled < size:
            rest = self._rest or next(self._objects)
            count = min(size - filled, len(rest))
            data[filled : filled + count] = rest[:count]
            self._rest, filled = rest[count:], filled + count
        return data

    def take(self, like: Any) -> np.ndarray:
        return unpack(self.read(nbytes(like)), [like])[0]

"""A checkpoint's arrays, in Zarr. Nothing here waits for another process.

TensorStore does the work, as it does for Orbax, which itself can't address S3.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from decentjax._checks import CorruptError
from decentjax.checkpoint._checksum import Piece
from decentjax.checkpoint._manifest import Manifest, frozen_indices, stored_shape
from decentjax.checkpoint._old_formats import orbax_database
from decentjax.checkpoint._store import Store, summary

#: Arrays travel in groups of about this many bytes, which bounds the memory on the way.
_GROUP_BYTES = 1 << 28
_CHUNK_BYTES = 1 << 26
#: Zeros are stored too, so that a missing file is an error.
_ZARR = {
    "driver": "zarr3",
    "store_data_equal_to_fill_value": True,
    "fill_missing_data_reads": False,
}
#: TensorStore's words for a file that is missing or damaged, as opposed to out of reach.
_DAMAGE = ("NOT_FOUND", "DATA_LOSS", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE")


class Local(NamedTuple):
    """This process's part of an array. No other process has the same pieces."""

    shape: tuple[int, ...]
    dtype: Any
    shard_shape: tuple[int, ...]
    pieces: list[Piece]


def on_host(arrays: list[jax.Array], *, copy: bool = False) -> list[Local]:
    """With `copy`, the result outlives `arrays`, whose memory it may otherwise share."""
    shards = [[s for s in x.addressable_shards if s.replica_id == 0 and x.size] for x in arrays]
    for shard in (shard for own in shards for shard in own):
        shard.data.copy_to_host_async()

    def piece(shard: Any) -> Piece:
        is_shared = shard.device.platform == "cpu"
        return Piece(shard.index, (np.array if copy and is_shared else np.asarray)(shard.data))

    return [
        Local(x.shape, x.dtype, x.sharding.shard_shape(x.shape), list(map(piece, own)))
        for x, own in zip(arrays, shards, strict=True)
    ]


def groups(sizes: dict[int, int]) -> Iterator[list[int]]:
    group, total = [], 0
    for index, size in sizes.items():
        group.append(index)
        total += size
        if total >= _GROUP_BYTES:
            yield group
            group, total = [], 0
    if group:
        yield group


def _locations(folder: Store, saved: Manifest) -> list[Any]:
    """The key-value store of each leaf of the checkpoint in `folder`."""
    own = orbax_database(folder) if saved["format"] == 1 else (folder / "arrays").kvstore()
    locations = [own / f"{index}/" for index in range(len(saved["leaves"]))]
    if "frozen" in saved:
        frozen = (folder.parent / saved["frozen"]).kvstore()
        for number, index in enumerate(frozen_indices(saved)):
            locations[index] = frozen / f"{number}/"
    return locations


def write(folder: Store, manifest: Manifest, arrays: dict[int, Local], is_first: bool) -> None:
    """Write this process's pieces, and read them back. The first process describes the arrays."""
    import tensorstore as ts

    locations = _locations(folder, manifest)
    sizes = {i: sum(p.data.nbytes for p in x.pieces) for i, x in arrays.items() if all(x.shape)}
    for group in groups(sizes):
        # Creating an array would take a conditional write, which some S3 servers never accept.
        stored = {
            i: ts.open(
                _ZARR,
                kvstore=locations[i],
                dtype=arrays[i].dtype,
                shape=arrays[i].shape,
                chunk_layout=ts.ChunkLayout(chunk_shape=_chunk(arrays[i])),
                open=True,
                assume_metadata=True,
            ).result()
            for i in group
        }
        if is_first:
            texts = {i: json.dumps(_metadata(array)) for i, array in stored.items()}
            _results([locations[i].write("zarr.json", text) for i, text in texts.items()])
            reopening = [ts.open(_ZARR, kvstore=locations[i]) for i in group]
            stored = dict(zip(group, _results(reopening), strict=True))
        places = [(stored[i][index], data) for i in group for index, data in arrays[i].pieces]
        _results(
            [at.write(data, can_reference_source_data_indefinitely=True) for at, data in places]
        )
        for found, (_, data) in zip(_results([at.read() for at, _ in places]), places, strict=True):
            if not np.array_equal(_bytes(found), _bytes(data)):
                raise OSError("an array reads back other than it was written")


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).view(np.uint8)


def _chunk(array: Local) -> list[int]:
    """The shape of a file. It divides a shard, so that one process writes it whole."""
    chunk = list(array.shard_shape)
    for factor, axis in itertools.product(range(2, 100), range(len(chunk))):
        while math.prod(chunk) * array.dtype.itemsize > _CHUNK_BYTES and chunk[axis] % factor == 0:
            chunk[axis] //= factor
    return chunk


def _metadata(array: Any) -> dict[str, Any]:
    return {"zarr_format": 3} | array.spec().to_json()["metadata"]


def _results(futures: list[Any]) -> list[Any]:
    """Wait for all, even if one fails: none may go on writing in a folder that is being swept."""
    for future in futures:
        future.exception()
    return [future.result() for future in futures]


def open_saved(folder: Store, saved: Manifest, indices: list[int]) -> list[Any]:
    """The TensorStores of these leaves."""
    import tensorstore as ts

    with _reading(folder):
        locations = _locations(folder, saved)
        found = _results([ts.open(_ZARR, kvstore=locations[i], read=True) for i in indices])
    for index, array in zip(indices, found, strict=True):
        wanted = stored_shape(saved, index), jnp.dtype(saved["leaves"][index]["dtype"])
        if (array.shape, array.dtype.numpy_dtype) != wanted:
            raise CorruptError(f"array {index} is not the one in the manifest")
    return found


def read(folder: Store, places: list[Any]) -> list[np.ndarray]:
    """The values in slices of what `open_saved` returned."""
    with _reading(folder):
        return _results([place.read() for place in places])


def are_saved(folder: Store, saved: Manifest, arrays: dict[int, jax.Array]) -> bool:
    """Whether this process's pieces of these leaves are in the checkpoint, bit for bit."""
    for group in groups({index: x.nbytes for index, x in arrays.items() if x.size}):
        pairs = zip(
            open_saved(folder, saved, group), on_host([arrays[i] for i in group]), strict=True
        )
        places = [(stored[index], data) for stored, own in pairs for index, data in own.pieces]
        for found, (_, data) in zip(read(folder, [at for at, _ in places]), places, strict=True):
            if not np.array_equal(_bytes(found), _bytes(data)):
                return False
    return True


@contextlib.contextmanager
def _reading(folder: Store) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if str(error).startswith(_DAMAGE):
            raise CorruptError(f"its arrays can't be read ({summary(error)})") from None
        raise OSError(f"Can't read {folder}: {summary(error)}.") from None

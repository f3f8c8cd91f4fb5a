"""Read a checkpoint's arrays on all processes, and accept them only if their checksums hold."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from decentjax._checks import CorruptError
from decentjax._trees import PyTree, is_key, survives_resizing
from decentjax.checkpoint import _arrays as arrays
from decentjax.checkpoint import _checksum as checksum
from decentjax.checkpoint._manifest import (
    Keys,
    Manifest,
    by_path,
    describe,
    is_of_fit,
    key_impl,
    require_alike,
    show,
    stored_shape,
)
from decentjax.checkpoint._old_formats import Source, upgrade
from decentjax.checkpoint._store import Store
from decentjax.cluster import on_all
from decentjax.workers import Workers, average_rows, each_array, repeat_rows


class _Wanted(NamedTuple):
    sharding: NamedSharding
    source: Source
    #: The saved leaves that it is made of.
    needs: list[int]
    is_averaged: bool


def comparable(
    saved: Manifest, like: PyTree, wanted: Manifest
) -> tuple[Manifest, dict[Keys, Source]]:
    """`saved` as today's format would describe it, and where each of its leaves comes from.

    Of a checkpoint of `fit`, only the parts in `like` count, so that a `Trainer` can go on from it.
    """
    upgraded, sources = upgrade(saved, like, wanted)
    if is_of_fit(saved) and isinstance(like, Mapping):
        for field in ("states", "leaves"):
            upgraded = upgraded | {field: [x for x in upgraded[field] if x["path"][0] in like]}
    return upgraded, sources


def matching_sources(
    saved: Manifest, like: PyTree, workers: int, parts: Collection[str] | None, origin: str
) -> dict[Keys, Source]:
    """The leaves of `like` that carry over: those of `parts`, or all. Refuses another model."""
    wanted, resized = describe(like, workers), saved["workers"] != workers
    records = by_path(wanted["leaves"])
    survives = dict(zip(records, jax.tree.leaves(survives_resizing(like)), strict=True))

    def is_read(path: Keys) -> bool:
        if "shared" in records.get(path, {}):
            return True
        if resized and not survives.get(path, True):
            return False
        return parts is None or any(name in parts for name in path[:1])

    upgraded, sources = comparable(saved, like, wanted)
    require_alike(upgraded, wanted, origin, is_read)
    return {path: source for path, source in sources.items() if is_read(path)}


def read_into(
    like: PyTree,
    sources: dict[Keys, Source],
    read: Callable[[dict[int, Sharding]], Iterable[dict[int, jax.Array]]],
    saved: Manifest,
    workers: Workers,
) -> PyTree:
    """`like`, with the leaves that have `sources`; averaged, if other workers saved them.

    `read` gets a sharding for each saved leaf that is needed, and gives those leaves in groups.
    """
    leaves, structure = jax.tree.flatten(like)
    rows, resized = workers.placement.rows, saved["workers"] != workers.size
    number = {path: index for index, path in enumerate(by_path(saved["leaves"]))}
    waiting: dict[int, _Wanted] = {}
    shardings: dict[int, Sharding] = {}
    for i, (path, record) in enumerate(by_path(describe(like, workers.size)["leaves"]).items()):
        leaf, source, shared = leaves[i], sources.get(path), "shared" in record
        if source is not None and math.prod(np.shape(leaf)):
            sharding, needs = _sharding(leaf, rows, shared), [number[old] for old in source.paths]
            waiting[i] = _Wanted(sharding, source, needs, resized and not shared)
            spec = sharding.spec if source.make is None else rows.spec
            spec = P(None, *spec[1:]) if waiting[i].is_averaged else spec
            shardings |= dict.fromkeys(needs, NamedSharding(rows.mesh, spec))
        elif not isinstance(leaf, jax.ShapeDtypeStruct):
            leaves[i] = place(leaf, shared, workers)
        elif not leaf.size:
            leaves[i] = place(np.zeros(leaf.shape, leaf.dtype), shared, workers)
        else:
            raise ValueError(
                f"Leaf {show(path)} doesn't carry over from the checkpoint, so it comes from like. "
                "Give its value there, and not a ShapeDtypeStruct."
            )

    def make(wanted: dict[int, _Wanted], parts: dict[int, list[jax.Array]]) -> dict[int, jax.Array]:
        made = {i: leaf.source(parts[i], saved["workers"]) for i, leaf in wanted.items()}
        averaged = (i for i in made if wanted[i].is_averaged)
        return made | {i: repeat_rows(average_rows(made[i]), workers.size) for i in averaged}

    found: dict[int, jax.Array] = {}
    for group in itertools.chain(read(shardings), [{}]):
        found |= group
        ready = {i: waiting.pop(i) for i in list(waiting) if found.keys() >= set(waiting[i].needs)}
        parts = {i: [found[index] for index in leaf.needs] for i, leaf in ready.items()}
        changed = {i: leaf for i, leaf in ready.items() if leaf.is_averaged or leaf.source.make}
        made = {i: parts.pop(i)[0] for i in ready if i not in changed}
        if changed:
            layout = {i: leaf.sharding for i, leaf in changed.items()}
            compiled = jax.jit(functools.partial(make, changed), out_shardings=layout)
            made |= jax.block_until_ready(compiled(parts))
        for i, array in made.items():
            wrap = is_key(leaves[i])
            leaves[i] = jax.random.wrap_key_data(array, impl=key_impl(leaves[i])) if wrap else array
        needed = {index for leaf in waiting.values() for index in leaf.needs}
        found = {index: array for index, array in found.items() if index in needed}
    return jax.tree.unflatten(structure, leaves)


def place(leaf: Any, shared: bool, workers: Workers) -> jax.Array:
    """`leaf` on the workers' devices."""
    if not shared:
        return workers.shard(leaf)
    if isinstance(getattr(leaf, "sharding", None), NamedSharding):
        return leaf
    everywhere = NamedSharding(workers.mesh, P())
    return each_array(lambda x: jax.device_put(np.asarray(x), everywhere), leaf)


def placed_data(leaf: Any, shared: bool, workers: Workers) -> jax.Array:
    """`leaf` on the workers' devices, as it is stored: a random key as its data."""
    array = place(leaf, shared, workers)
    return jax.random.key_data(array) if is_key(array) else array


def _sharding(leaf: Any, rows: NamedSharding, shared: bool) -> NamedSharding:
    """A row for each worker, unless `shared`; and split over the mesh's other axes as `leaf` is."""
    given, first = getattr(leaf, "sharding", None), () if shared else rows.spec[:1] or (None,)
    others = set(rows.mesh.axis_names) - set(jax.tree.leaves(tuple(rows.spec)))
    spec = given.spec[len(first) :] if isinstance(given, NamedSharding) else ()
    kept = (axes if set(jax.tree.leaves(axes)) <= others else None for axes in spec)
    return NamedSharding(rows.mesh, P(*first, *kept))


def read_checked(
    folder: Store, saved: Manifest, shardings: Mapping[int, Sharding]
) -> Iterator[dict[int, jax.Array]]:
    """The leaves in `shardings` that aren't empty, a group at a time."""
    records = saved["leaves"]
    shapes = {index: stored_shape(saved, index) for index in shardings}
    sizes = {
        i: math.prod(shardings[i].shard_shape(shape)) * jnp.dtype(records[i]["dtype"]).itemsize
        for i, shape in shapes.items()
        if all(shape)
    }

    def load(group: list[int], found: dict[int, jax.Array]) -> list[int]:
        places = {
            (i, str(index)): stored[index]
            for i, stored in zip(group, arrays.open_saved(folder, saved, group), strict=True)
            for index in shardings[i].addressable_devices_indices_map(shapes[i]).values()
        }
        pieces = dict(zip(places, arrays.read(folder, list(places.values())), strict=True))
        for i in group:
            found[i] = jax.make_array_from_callback(
                shapes[i],
                shardings[i],
                lambda index: pieces[i, str(index)],  # noqa: B023
            )
        return [checksum.share(x.pieces, x.shape) for x in arrays.on_host(list(found.values()))]

    for group in arrays.groups(sizes):
        found: dict[int, jax.Array] = {}
        for index, *shares in zip(
            group, *on_all(functools.partial(load, group, found)), strict=True
        ):
            require_checksum(saved, index, shares)
        yield found


def require_checksum(saved: Manifest, index: int, shares: Iterable[int]) -> None:
    record = saved["leaves"][index]
    if checksum.total(shares) != record["checksum"]:
        raise CorruptError(f"leaf {show(record['path'])} fails its checksum")

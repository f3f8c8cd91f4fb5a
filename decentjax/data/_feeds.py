"""Put examples on the workers: a whole data set at once, or one batch."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from decentjax._trees import PyTree, count_examples, is_floating, is_traced
from decentjax.data._arrays import as_arrays
from decentjax.data._fingerprints import fingerprint
from decentjax.data._shards import checked_shards, interleave, shard_evenly
from decentjax.workers import Placement, Workers, local_row, retyped

#: The different examples in a made-up batch.
_MADE_UP = 8


class Share(NamedTuple):
    """Where a worker's examples lie in its pool: `size` of them, from row `first`."""

    first: Any
    size: Any
    #: See `interleave`. For one batch, which is drawn whole, the size of all of it.
    places: Any


class Shard(NamedTuple):
    """Examples on the devices. The workers of a device share a pool, so none is padded."""

    pool: PyTree
    share: Share

    def width(self, placement: Placement) -> int:
        """How many rows each worker has room for, if this is one batch."""
        return jax.tree.leaves(self.pool)[0].shape[1] // placement.per_group


@dataclasses.dataclass(frozen=True)
class Layout:
    """What the compiled step knows of the data."""

    #: The number of examples in an epoch; None for an iterator.
    examples: int | None
    longest: int
    #: Whether the workers simply take turns.
    even: bool
    #: The most examples that a worker draws in a step, if the batch size is fixed.
    most: int | None


class ArrayFeed:
    """Data in memory. Each worker's shard goes to its device once."""

    def __init__(
        self,
        data: PyTree,
        workers: Workers,
        shards: Sequence[Any] | None,
        batch_size: int | None,
        local: bool,
        seed: int,
    ) -> None:
        data, mine = as_arrays(data, "data"), list(workers.local_ranks)
        examples, n = count_examples(data, "data"), len(mine) if local else workers.size
        if shards is None:
            shards = shard_evenly(examples, n, seed)
        else:
            shards = checked_shards(shards, examples, n)
        #: Some examples, for their tree, shapes and dtypes.
        self.like = self._data = data
        self._known = dict(zip(mine if local else range(n), shards, strict=True))
        sizes = np.array([len(shard) for shard in shards])
        if local:
            sizes = workers.gather(workers.shard_local(sizes))
        else:
            shards = [shards[rank] for rank in mine]

        total, longest, places = int(sizes.sum()), int(sizes.max()), interleave(sizes)
        most = None
        if batch_size is not None:
            # A batch may start anywhere, once the last two are evened out or the size has changed.
            ends = (np.searchsorted(own, own + np.int64(min(batch_size, total))) for own in places)
            most = max(int((end - np.arange(len(end))).max()) for end in ends)
        self.sizes: list[int] | None = sizes.tolist()
        self.identity = {"sizes": self.sizes, "stream_batch_size": None}
        self.layout = Layout(total, longest, bool(np.ptp(sizes) <= 1), most)
        width = 1 if self.layout.even else longest
        padded = [np.append(places[r], np.full(longest - sizes[r], total))[:width] for r in mine]
        per_pool = workers.placement.per_group
        by_pool = sizes.reshape(-1, per_pool)
        first, length = (by_pool.cumsum(1) - by_pool).ravel(), by_pool.sum(1).max()
        pools = (np.concatenate(shards[i : i + per_pool]) for i in range(0, len(mine), per_pool))
        rows = np.stack([np.resize(pool, length) for pool in pools]).astype(np.intp)
        share = Share(*(np.array(x, np.int32) for x in (first[mine], sizes[mine], padded)))
        self.shard = Shard(
            workers.placement.pool(jax.tree.map(lambda leaf: leaf[rows], data), mine),
            workers.shard_local(share),
        )

    def fingerprints(self) -> list[tuple[int, Any]]:
        """One for each worker whose data this process has."""
        return [(rank, fingerprint(self._data, shard)) for rank, shard in self._known.items()]


class Dealer:
    """Deals batches to the workers. With `local`, this process has only its own workers' part."""

    def __init__(self, workers: Workers, local: bool) -> None:
        self._workers, self._local = workers, local
        #: How many workers a batch is for.
        self._receivers = len(workers.local_ranks) if local else workers.size
        self._share = functools.lru_cache(maxsize=64)(self._new_share)

    def rows(self, examples: int, step: int) -> list[np.ndarray]:
        """The examples of each of this process's workers."""
        rows = np.array_split(np.arange(examples), self._receivers)
        # Rotated, so that what doesn't divide goes to each worker in turn.
        rows = [rows[(i - step * examples) % self._receivers] for i in range(self._receivers)]
        return rows if self._local else [rows[rank] for rank in self._workers.local_ranks]

    def deal(self, batch: PyTree, rows: list[np.ndarray], width: int, total: int) -> Shard:
        """`total` counts the examples of all processes, and no worker has more than `width`."""
        placement = self._workers.placement
        padded = np.stack([np.resize(own, width) for own in rows])
        padded = padded.reshape(-1, placement.per_group * width)
        # Indexing copies, so a loader is free to reuse its buffer.
        pool = placement.pool(
            jax.tree.map(lambda leaf: leaf[padded], batch), self._workers.local_ranks
        )
        return Shard(pool, self._share(tuple(map(len, rows)), width, total))

    def made_up(self, like: PyTree, width: int) -> Shard:
        """A fixed batch of examples shaped as those of `like`. Integers are 0 or 1."""

        def fill(number: int, leaf: np.ndarray) -> np.ndarray:
            places = np.arange(1.0, 1 + _MADE_UP * math.prod(leaf.shape[1:])) + 1000 * number
            values = ((places * 0.6180339887) % 1).reshape(_MADE_UP, *leaf.shape[1:])
            return (values if is_floating(leaf) else values > 0.25).astype(leaf.dtype)

        leaves, structure = jax.tree.flatten(like)
        batch = jax.tree.unflatten(structure, itertools.starmap(fill, enumerate(leaves)))
        rows = [(rank * width + np.arange(width)) % _MADE_UP for rank in self._workers.local_ranks]
        return self.deal(batch, rows, width, width * self._workers.size)

    def deal_whole(self, batch: PyTree, step: jax.Array) -> Shard:
        """Deal a user's batch evenly. `step` has a row for each worker."""
        batch = as_arrays(batch, "batch", keep_jax=True)
        examples, receivers = count_examples(batch, "batch"), self._receivers
        leaves = [leaf for leaf in jax.tree.leaves(batch) if isinstance(leaf, jax.Array)]
        if is_traced((batch, step)) or not all(leaf.is_fully_addressable for leaf in leaves):
            return jax.jit(self._deal_on_devices)(batch)
        # Reading the step waits for it, so only do that if it matters whose turn it is.
        rows = self.rows(examples, int(local_row(step)) if examples % receivers else 0)
        width, total = math.ceil(examples / receivers), examples * self._workers.size // receivers
        return self.deal(as_arrays(batch, "batch"), rows, width, total)

    def _deal_on_devices(self, batch: PyTree) -> Shard:
        placement, n = self._workers.placement, self._workers.size
        examples = count_examples(batch, "batch")
        if examples % n:
            raise ValueError(
                f"A batch that is traced, or spans processes, must divide among the {n} workers; "
                f"it has {examples} examples."
            )
        width, mesh = examples // n, placement.mesh
        first = np.arange(n, dtype=np.int32) % placement.per_group * width

        def deal(batch: PyTree) -> Shard:
            pool = jax.tree.map(lambda x: x.reshape(placement.groups, -1, *x.shape[1:]), batch)
            return Shard(pool, Share(jnp.asarray(first), jnp.full(n, width), jnp.full(n, examples)))

        if not mesh.explicit_axes:
            return deal(batch)
        with jax.sharding.use_abstract_mesh(placement.auto_mesh.abstract_mesh):
            shard = deal(retyped(batch, placement.auto_mesh))
        return retyped(shard, mesh, jax.P(placement.mesh_axis))

    def _new_share(self, sizes: tuple[int, ...], width: int, total: int) -> Share:
        first = np.array(self._workers.local_ranks) % self._workers.placement.per_group * width
        parts = (first, sizes, [total] * len(sizes))
        with jax.ensure_compile_time_eval():
            return self._workers.shard_local(Share(*(np.array(x, np.int32) for x in parts)))

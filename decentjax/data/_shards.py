"""Split a data set among workers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from decentjax._checks import integer, real, warn


def require_enough(examples: int, workers: int) -> None:
    if examples < workers:
        raise ValueError(
            f"There are fewer examples ({examples}) than workers ({workers}). "
            "Use more data or fewer workers."
        )


def _classes(labels: Any, n: int) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.ndim != 1:
        raise ValueError(
            f"labels must hold one label an example, got shape {labels.shape}. "
            "For one-hot labels, pass labels.argmax(-1)."
        )
    require_enough(len(labels), n)
    return np.unique(labels, return_inverse=True)[1]


def shard_evenly(examples: int, n: int, seed: int) -> list[np.ndarray]:
    require_enough(examples, n)
    return np.array_split(np.random.default_rng(seed).permutation(examples), n)


def shard_by_label(labels: Any, n: int) -> list[np.ndarray]:
    """Sort the examples by label and cut them into `n` even shards, for `fit(shards=...)`.

    Each worker sees as few classes as it can: the hardest case for decentralized training.

    Args:
      labels: one for each example.
      n: the number of workers.

    Returns:
      An array of indices for each worker.

    >>> [shard.tolist() for shard in dj.shard_by_label(["b", "a", "b", "a"], 2)]
    [[1, 3], [0, 2]]
    """
    n = integer("n", n)
    return np.array_split(np.argsort(_classes(labels, n), kind="stable"), n)


def shard_by_dirichlet(labels: Any, n: int, alpha: float, seed: int = 0) -> list[np.ndarray]:
    """Deal each class to `n` workers in shares drawn from Dirichlet(`alpha`).

    A small `alpha`, such as 0.1, gives each worker a few classes and shards of unequal size; a
    large one approaches an even shuffle. Every example is in one shard, and no shard is empty.

    Args:
      labels: one for each example.
      n: the number of workers.
      alpha: the concentration, above 0.
      seed: for the shares and the deal.

    Returns:
      An array of indices for each worker.

    >>> shards = dj.shard_by_dirichlet([0, 1, 2] * 10, 4, alpha=0.1)
    >>> len(shards), sum(map(len, shards))
    (4, 30)
    """
    n, alpha = integer("n", n), real("alpha", alpha, 0, exclusive=True)
    classes, rng = _classes(labels, n), np.random.default_rng(integer("seed", seed, 0))
    counts = np.bincount(classes)
    owner = np.empty(len(classes), int)
    for members in np.split(np.argsort(classes, kind="stable"), np.cumsum(counts)[:-1]):
        shares = rng.multinomial(len(members), rng.dirichlet(np.full(n, alpha)))
        owner[rng.permutation(members)] = np.repeat(np.arange(n), shares)
    sizes = np.bincount(owner, minlength=n)
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        owner[rng.choice(np.flatnonzero(owner == largest))] = empty
        sizes[largest], sizes[empty] = sizes[largest] - 1, 1
    return np.split(np.argsort(owner, kind="stable"), np.cumsum(sizes)[:-1])


def checked_shards(shards: Sequence[Any], examples: int, n: int) -> list[np.ndarray]:
    shards = [np.asarray(shard) for shard in shards]
    if len(shards) != n:
        raise ValueError(
            f"shards must hold an index array for each of {n} workers, got {len(shards)}."
        )
    used = np.zeros(examples, bool)
    for rank, shard in enumerate(shards):
        if not shard.size:
            raise ValueError(f"shards[{rank}] is empty. Give each worker at least one example.")
        if shard.ndim != 1 or shard.dtype.kind not in "iu":
            raise ValueError(
                f"shards[{rank}] must be a flat array of integer indices, got "
                f"{shard.dtype}{list(shard.shape)}. np.flatnonzero makes one from a mask."
            )
        if shard.min() < 0 or shard.max() >= examples:
            raise ValueError(f"shards[{rank}] has indices outside the data's 0 to {examples - 1}.")
        used[shard] = True
    if not used.all():
        warn(f"{examples - used.sum()} of {examples} examples are in no shard, and won't be used.")
    return shards


def interleave(sizes: np.ndarray) -> list[np.ndarray]:
    """For each worker, the places of its examples in an epoch's sequence of all examples.

    A batch is a stretch of that sequence, so workers draw in proportion to their shards and
    all finish together. Shards within one example of each other simply take turns.
    """
    progress = np.concatenate([np.arange(size) / size for size in sizes])
    sequence = np.lexsort((-np.repeat(sizes, sizes), progress))
    places = np.empty(len(sequence), np.int32)
    places[sequence] = np.arange(len(sequence))
    return np.split(places, np.cumsum(sizes)[:-1])

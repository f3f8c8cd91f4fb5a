"""A small regression problem, and training on it in plain NumPy."""

import math

import numpy as np

_rng = np.random.default_rng(0)
X = _rng.normal(size=(53, 3)).astype(np.float32)
Y = (X @ [1.0, -2.0, 0.5] + 0.1 * _rng.normal(size=53)).astype(np.float32)
W0 = np.zeros(3, np.float32)
UNEQUAL = np.split(np.arange(53), [2, 12, 29])


def losses(w, batch):
    return (batch[0] @ w - batch[1]) ** 2 / 2


def example_grads(w, rows):
    return (X[rows] @ w - Y[rows])[:, None] * X[rows]


def batches(shards, sizes):
    """Each step's rows for each worker, in order: the worker least far through its shard draws."""
    drawn, sizes = [0] * len(shards), iter(sizes)
    while left := sum(map(len, shards)) - sum(drawn):
        batch = [[] for _ in shards]
        size = next(sizes)
        for _ in range(math.ceil(left / 2) if size < left < 2 * size else min(size, left)):
            i = min(range(len(shards)), key=lambda i: (drawn[i] / len(shards[i]), -len(shards[i])))
            batch[i].append(shards[i][drawn[i]])
            drawn[i] += 1
        yield batch


def gossip_step(w, batch, matrix, rate):
    size = sum(map(len, batch))
    grads = [example_grads(own, rows).sum(0) for own, rows in zip(w, batch, strict=True)]
    return matrix @ (w - rate * len(w) * np.array(grads) / size)

"""The work of a sparse round, in steps of AdamW on the same 10M parameters, on one core.

    taskset --cpu-list 0 python -m benchmarks.speed.sparse

A worker encodes its own progress, and decodes and applies the messages of 8 workers.
"""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import decentjax as dj
from benchmarks.speed import timing
from decentjax.compression import Codec

WORKERS, SHAPES, ROUNDS = 8, [(1024, 2048)] * 5, 15
C = dj.compression
COMPRESSORS = {
    "`block_max(50)`: 2%": C.block_max(50),
    "`block_max(64)`": C.block_max(64),
    "`block_top_k(0.02, 4096, bits=2)`": C.block_top_k(0.02, 4096, bits=2),
}


def normal(seed):
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in SHAPES]


def repeated(step, state, *fixed):
    """A call of `step`, which works in place."""
    step = jax.jit(step, donate_argnums=0)

    def call():
        nonlocal state
        state = jax.block_until_ready(step(state, *fixed))

    return call


def adamw():
    def step(state, grads):
        updates, moments = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    tx, params = optax.adamw(1e-3), normal(0)
    return repeated(step, (params, tx.init(params)), normal(1))


def sparse_round(compressor):
    def step(params, progress, heard):
        own = codec.encode(progress)
        messages = jax.tree.map(lambda own, heard: jnp.stack([own, *heard]), own, heard)
        return codec.add(params, messages, lambda x: x / WORKERS)

    codec = Codec(compressor, params := normal(0), sharded=False)
    others = [jax.jit(codec.encode)(normal(seed)) for seed in range(2, WORKERS + 1)]
    return repeated(step, params, normal(1), jax.tree.map(lambda *x: jnp.stack(x), *others))


def report():
    core = str(min(os.sched_getaffinity(0)))
    subprocess.run(["taskset", "--cpu-list", core, sys.executable, "-m", __name__], check=True)


if __name__ == "__main__":
    calls = {"AdamW": adamw()} | {name: sparse_round(c) for name, c in COMPRESSORS.items()}
    samples = timing.interleave(calls, ROUNDS)
    rows = [
        [k, timing.figure(1e3 * x), timing.ratio(x, samples["AdamW"])] for k, x in samples.items()
    ]
    timing.table("A sparse round on one core", ["", "ms", "steps of AdamW"], rows)

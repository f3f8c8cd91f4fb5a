"""The first step of each algorithm against AdamW's alone: tracing and compiling, on 4 devices."""

import subprocess
import sys
import time

import jax
import optax

import decentjax as dj
from benchmarks.speed import mlp, timing

WORKERS, LEAVES = 4, (20, 300)
NAMES = (
    *("allreduce", "neighbor_average", "gradient_tracking", "diloco", "streaming_diloco"),
    *("bytegrad", "choco", "sparse_loco", "decoupled_momentum", "auto 1/100", "auto 1/500"),
)


def first_step(name, leaves):
    """Seconds of CPU, of all threads."""
    jax.config.update("jax_num_cpu_devices", WORKERS)
    tx = 1e-3 if name in dj.transforms.TAKE_A_RATE else optax.adamw(1e-3)
    params, (name, _, share) = mlp.initial((64,) * (leaves // 2) + (10,)), name.partition(" 1/")
    exact = 2 * (WORKERS - 1) / WORKERS * sum(x.nbytes for x in jax.tree.leaves(params))
    tx = dj.by_name(name, WORKERS, tx, **{"bytes_per_step": exact / int(share)} if share else {})
    trainer = dj.Trainer(mlp.losses, tx, workers=WORKERS)
    state = trainer.init(params)
    began = time.process_time()
    jax.block_until_ready(trainer.step(state, mlp.random_examples((8 * WORKERS,), 64)))
    return time.process_time() - began


def report():
    def measure(name, leaves):
        return float(subprocess.check_output([sys.executable, "-m", __name__, name, str(leaves)]))

    alone = {leaves: measure("empty", leaves) for leaves in LEAVES}
    rows = [["AdamW alone", *(f"{timing.number(seconds)} s" for seconds in alone.values())]]
    rows += [[name, *(timing.ratio(measure(name, n), alone[n]) for n in LEAVES)] for name in NAMES]
    timing.table("The first step, in CPU time", ["", *(f"{n} leaves" for n in LEAVES)], rows)


if __name__ == "__main__":
    print(first_step(sys.argv[1], int(sys.argv[2])))

"""Ways to use Adam on a ring of eight workers whose data differ, as a Markdown table.

    python benchmarks/adam.py

The digits are split by label. A method's best rate is chosen on held-out images, with a seed of its
own; the accuracies are of the test images and three other seeds.
"""

import argparse

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import decentjax as dj
from decentjax.transforms import TAKE_A_RATE

WORKERS, BATCH, HIDDEN = 8, 16, 64
RATES, SHOWN = (0.001, 0.003, 0.01, 0.03, 0.1), (0.01, 0.001)
SEEDS, TUNING_SEED = (0, 1, 2), 3

M, RING = dj.mixers, dj.topology.ring(WORKERS)
#: Each is a function of the rate's schedule.
METHODS = {
    "allreduce": lambda rate: dj.allreduce(optax.adam(rate)),
    "gradient_tracking": lambda rate: dj.gradient_tracking(RING, optax.adam(rate)),
    "gradient_tracking in 4 bits": lambda rate: dj.gradient_tracking(
        M.compressed(M.gossip(RING), dj.compression.blockwise(4)), optax.adam(rate)
    ),
    "the link, then Adam": lambda rate: optax.chain(dj.neighbor_average(RING), optax.adam(rate)),
    "neighbor_average": lambda rate: dj.neighbor_average(RING, optax.adam(rate)),
    "the same with a local nu": lambda rate: dj.neighbor_average(RING, local_adam(rate)),
    "local_sgd every 8": lambda rate: dj.local_sgd(optax.adam(rate), 8),
    "local_sgd with a local nu": lambda rate: dj.local_sgd(local_adam(rate), 8),
}


def local_adam(rate):
    return dj.share_state(optax.adam(rate), None)


def named(name):
    def build(rate):
        return dj.by_name(name, WORKERS, rate if name in TAKE_A_RATE else optax.adam(rate))

    return build


def logits(params, x):
    return jax.nn.relu(x @ params[0] + params[1]) @ params[2] + params[3]


def trainer(method, x, y, steps, by_label=True):
    """A function of the rate and the seed that gives the averaged model and the last states."""
    workers = dj.Workers(WORKERS, jax.devices()[:1])
    even = np.array_split(np.arange(len(y)), WORKERS)
    shards = dj.shard_by_label(y, WORKERS) if by_label else even

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()

    @workers.map
    def run(params, rate, batches):
        shape = optax.cosine_decay_schedule(1.0, steps)
        tx = dj.metered(method(lambda step: rate * shape(step)))

        def step(carry, batch):
            updates, state = tx.update(jax.grad(loss)(carry[0], *batch), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), batches)[0]

    def train(rate, seed):
        rng = np.random.default_rng(seed)
        first, last = rng.normal(0, 1 / 8, (64, HIDDEN)), rng.normal(0, 1 / 8, (HIDDEN, 10))
        start = first, np.zeros(HIDDEN), last, np.zeros(10)
        rows = np.stack([rng.choice(shard, (steps, BATCH)) for shard in shards])
        params, state = run(*workers.replicate((start, rate)), workers.shard((x[rows], y[rows])))
        return workers.average(params), state

    return train


def load():
    """Training, held-out and test data."""
    x, y = load_digits(return_X_y=True)
    test, held_out, training = np.split(np.random.default_rng(0).permutation(len(y)), [360, 560])
    return [(x[rows].astype(np.float32) / 16, y[rows]) for rows in (training, held_out, test)]


def accuracy(params, data):
    return 100 * np.mean(np.argmax(logits(params, data[0]), 1) == data[1])


def row(name, method, data, steps):
    training, held_out, test = data
    train = trainer(method, *training, steps)
    try:
        best = max(RATES, key=lambda rate: accuracy(train(rate, TUNING_SEED)[0], held_out))
    except ValueError as refusal:
        return f"| {name} | | refused: {refusal} | | | |"
    runs = {rate: [train(rate, seed) for seed in SEEDS] for rate in {best, *SHOWN}}
    scores = {rate: np.array([accuracy(p, test) for p, _ in runs[rate]]) for rate in runs}
    cells = [
        f"{runs[best][0][1].bytes_sent[0] / 1e6:.1f}",
        f"{scores[best].mean():.1f} ± {scores[best].std(ddof=1):.1f}",
        f"{best:g}",
        *(f"{scores[rate].mean():.1f}" for rate in SHOWN),
    ]
    return f"| {name} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--names", nargs="*", help="these names of by_name, or all of them")
    args, data, methods = parser.parse_args(), load(), METHODS
    if args.names is not None:
        methods = {name: named(name) for name in args.names or dj.algorithm_names()}
    print("| | MB a worker | at the best rate | rate |", *(f"at {rate:g} |" for rate in SHOWN))
    print("|---" + "|--:" * (3 + len(SHOWN)) + "|")
    for name, method in methods.items():
        print(row(name, method, data, args.steps), flush=True)


if __name__ == "__main__":
    main()

"""Each algorithm's accuracy and bytes on Fashion-MNIST, as a Markdown table.

    python benchmarks/algorithms.py [--only choco qadam]

For each algorithm and split, the learning rate is the best of RATES on held-out training images,
with a seed of its own. The test images are used only for the figures printed.
"""

import argparse
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import decentjax as dj

# dj.fit counts bytes with the same meter, but would compile anew for every seed and rate.
from decentjax.collectives._meter import count_value, metering
from decentjax.transforms import TAKE_A_RATE

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import fashion_data

WORKERS, BATCH, HIDDEN, HELD_OUT = 8, 32, 64, 5000
RATES = (0.01, 0.03, 0.1, 0.3, 1.0)
SEEDS, TUNING_SEED = (0, 1, 2), 3
SPLITS = ("shuffled", "Dirichlet(0.1)")

#: A name for dj.by_name, and its options. Names that only repeat another row are left out.
ROWS = [
    ("allreduce", {}),
    ("parameter_allreduce", {}),
    ("neighbor_average", {}),
    ("neighbor_average", {"topology": "ring"}),
    ("neighbor_average", {"every": 8}),
    ("neighbor_allreduce", {}),
    ("hierarchical_neighbor_allreduce", {"local_size": 2, "topology": "one_peer_exponential"}),
    ("gossip_pga", {}),
    ("consensus_penalty", {}),
    ("gradient_tracking", {}),
    ("exact_diffusion", {}),
    ("quasi_global_momentum", {}),
    ("push_sum", {}),
    ("push_diging", {}),
    ("win_put", {"delay": 1}),
    ("decentralized", {"peers": "shift_one"}),
    ("local_sgd", {}),
    ("slowmo", {}),
    ("diloco", {}),
    ("streaming_diloco", {}),
    ("sparse_loco", {}),
    ("noloco", {}),
    ("decoupled_momentum", {}),
    ("accum_adam", {}),
    ("bytegrad", {}),
    ("qadam", {}),
    ("scaled_sign", {}),
    ("top_k", {}),
    ("power_sgd", {}),
    ("low_precision_decentralized", {}),
    ("choco", {}),
    ("empty", {}),
]


def load(folder):
    """Training, held-out and test data, pooled to 14 x 14 and centred."""
    (x, y), (x_test, y_test) = fashion_data.load(folder)
    x, x_test = (a.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196) for a in (x, x_test))
    centre = x[HELD_OUT:].mean(0)
    x, x_test = x - centre, x_test - centre
    return (x[HELD_OUT:], y[HELD_OUT:]), (x[:HELD_OUT], y[:HELD_OUT]), (x_test, y_test)


def new_model(rng):
    def layer(inputs, outputs):
        kernel = rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
        return kernel.astype(np.float32), np.zeros(outputs, np.float32)

    return layer(196, HIDDEN), layer(HIDDEN, 10)


def logits(params, x):
    (w1, b1), (w2, b2) = params
    return jnp.maximum(x @ w1 + b1, 0) @ w2 + b2


def accuracy(params, data):
    """In percent; NaN for a run that diverged."""
    scores = np.asarray(logits(params, data[0]))
    return 100 * np.mean(scores.argmax(1) == data[1]) if np.isfinite(scores).all() else np.nan


def draw(labels, split, seed, steps):
    """A start, each worker's batches, and its weight, which makes all examples count alike."""
    rng = np.random.default_rng(seed)
    params = new_model(rng)
    if split == "shuffled":
        shards = np.array_split(rng.permutation(len(labels)), WORKERS)
    else:
        shards = dj.shard_by_dirichlet(labels, WORKERS, 0.1, seed)
    needed = steps * BATCH
    passes = [[rng.permutation(s) for _ in range(needed // len(s) + 1)] for s in shards]
    batches = np.stack([np.concatenate(p)[:needed].reshape(steps, BATCH) for p in passes])
    return params, batches, np.array([WORKERS * len(s) / len(labels) for s in shards], np.float32)


def build(name, options, rate, steps):
    """Heavy-ball SGD under a cosine, except for the rules that bring their own momentum."""

    def schedule(step):
        return rate * optax.cosine_decay_schedule(1.0, steps)(step)

    if name in TAKE_A_RATE:
        return dj.by_name(name, WORKERS, lambda step: schedule(step) / 10, **options)
    if name == "quasi_global_momentum":
        # Its momentum is a mean and not a sum, but its steps add up to 1 / (1 - 0.9) just as well.
        return dj.by_name(name, WORKERS, schedule, **options)
    return dj.by_name(name, WORKERS, optax.sgd(schedule, momentum=0.9), **options)


def trainer(name, options, data, steps):
    """A function of (split, seed, rate) that gives the averaged model and the bytes a worker."""
    workers = dj.Workers(WORKERS, jax.devices()[:1])

    def loss(params, x, y, weight):
        return weight * optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()

    def run(params, rate, batches, weight, x, y):
        tx = build(name, options, rate, steps)

        def step(carry, rows):
            params, state = carry
            grads = jax.grad(loss)(params, x[rows], y[rows], weight)
            with metering() as meter:
                updates, state = tx.update(grads, state, params)
            assert meter.complete
            return (optax.apply_updates(params, updates), state), meter.count()

        (params, _), sent = jax.lax.scan(step, (params, tx.init(params)), batches)
        return params, sent

    @jax.jit
    def run_all(inputs, x, y):
        return workers.map(functools.partial(run, x=x, y=y))(*inputs)

    def train(split, seed, rate):
        params, batches, weights = draw(np.asarray(data[1]), split, seed, steps)
        inputs = *workers.replicate((params, rate)), *workers.shard((batches, weights))
        params, sent = run_all(inputs, *data)
        return workers.average(params), sum(map(count_value, np.asarray(sent)[0])) / WORKERS

    return train


def row(name, options, data, steps):
    training, held_out, test = data
    train, cells = trainer(name, options, jax.device_put(training), steps), []
    for split in SPLITS:
        tried = [accuracy(train(split, TUNING_SEED, rate)[0], held_out) for rate in RATES]
        rate = RATES[np.argmax(np.nan_to_num(tried))]
        models, sent = zip(*(train(split, seed, rate) for seed in SEEDS), strict=True)
        scores = np.array([accuracy(model, test) for model in models])
        if diverged := np.isnan(scores).sum():
            cells.append(f"{diverged} of {len(SEEDS)} diverged")
        else:
            cells.append(f"{scores.mean():.1f} ± {scores.std(ddof=1):.1f}")
        cells.append(f"{rate / 10 if name in TAKE_A_RATE else rate:g}")
    label = ", ".join([name, *(f"{key}={value}" for key, value in options.items())])
    return f"| `{label}` | {sent[0] / 1e6:.1f} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default=fashion_data.DEFAULT_FOLDER, help="the IDX files' folder")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=sorted(dict(ROWS)), metavar="NAME")
    args = parser.parse_args()
    try:
        data = load(args.data)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print("| algorithm | MB a worker |", *(f"{split} | rate |" for split in SPLITS))
    print("|---|--:|" + "--:|--:|" * len(SPLITS), flush=True)
    for name, options in ROWS:
        if args.only is None or name in args.only:
            print(row(name, options, data, args.steps), flush=True)


if __name__ == "__main__":
    main()

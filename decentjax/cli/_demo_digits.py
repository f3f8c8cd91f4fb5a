"""`decentjax demo`: eight workers learn handwritten digits, each from its own few classes."""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import decentjax as dj

_WORKERS, _BATCH_SIZE, _RATE = 8, 64, 0.1
#: What `auto` may send in a step: about a fiftieth of allreduce's bytes.
_BUDGET = 700


def run(epochs: int, plot: Path | None) -> None:
    """Train with each rule, and print a table."""
    # This only shapes the CPU back end; JAX still prefers accelerators.
    jax.config.update("jax_num_cpu_devices", _WORKERS)
    workers, topology = dj.Workers(_WORKERS), dj.topology.one_peer_exponential(_WORKERS)
    rules = {
        "allreduce": dj.allreduce(optax.sgd(_RATE)),
        "auto": dj.auto(optax.sgd(_RATE), bytes_per_step=_BUDGET),
        "neighbor_average": optax.chain(dj.neighbor_average(topology), optax.sgd(_RATE)),
        "gradient_tracking": dj.gradient_tracking(topology, optax.sgd(_RATE)),
    }
    digits = _Digits()
    print(
        f"{len(digits.train[1])} digits, split by label over {_WORKERS} workers on "
        f"{workers.mesh.size} {jax.default_backend()} device(s).\n"
        f"auto may send {_BUDGET} bytes a step, and gossip has one peer a step.\n\n"
        f"{'':18}{'test accuracy':^24}{'consensus':>11}{'MB sent':>10}\n"
        f"{'':18}{'average':>10}{'worst worker':>14}{'distance':>11}{'a worker':>10}{'seconds':>9}"
    )
    results = {}
    for name, tx in rules.items():
        start = time.perf_counter()
        results[name] = result = digits.fit(tx, workers, epochs)
        seconds = time.perf_counter() - start
        worst = jax.vmap(digits.accuracy)(workers.gather(result.worker_params)).min()
        last = {key: values[-1] for key, values in result.history.items()}
        print(
            f"{name:18}{last['test_accuracy']:10.3f}{worst:14.3f}"
            f"{last['consensus_distance']:11.3f}{last['bytes_sent'] / 1e6:10.1f}{seconds:9.1f}",
            flush=True,
        )
    if plot is not None:
        _draw(topology, results, plot)


class _Digits:
    """scikit-learn's digits, and a Flax MLP for them."""

    def __init__(self) -> None:
        from flax import linen as nn
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split

        x, y = load_digits(return_X_y=True)
        x, x_test, y, y_test = train_test_split(x / 16, y, test_size=0.2, random_state=0)
        self.train, self.test = (x, y), (x_test, y_test)
        self.model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])
        self.params = self.model.init(jax.random.key(0), x[:1])
        self.accuracy = jax.jit(self._accuracy)

    def _losses(self, params: Any, batch: Any) -> jax.Array:
        logits: Any = self.model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])

    def _accuracy(self, params: Any) -> jax.Array:
        logits: Any = self.model.apply(params, self.test[0])
        return np.mean(logits.argmax(-1) == self.test[1])

    def fit(self, tx: Any, workers: dj.Workers, epochs: int) -> dj.FitResult:
        return dj.fit(
            self._losses,
            self.params,
            tx,
            self.train,
            workers=workers,
            shards=dj.shard_by_label(self.train[1], workers.size),
            batch_size=_BATCH_SIZE,
            epochs=epochs,
            evaluate=lambda params: {"test_accuracy": self.accuracy(params)},
        )


def _draw(topology: dj.topology.Topology, results: dict[str, dj.FitResult], path: Path) -> None:
    from matplotlib.figure import Figure

    from decentjax import plot

    figure = Figure((9, 6.5), layout="constrained")
    rows = figure.add_gridspec(2, 1)
    plot.topology(topology, ax=rows[0].subgridspec(1, topology.period).subplots())
    below = rows[1].subgridspec(1, 2)
    accuracy, distance = figure.add_subplot(below[0]), figure.add_subplot(below[1])
    plot.histories(results, x="bytes_sent", y="test_accuracy", ax=accuracy)
    plot.histories(results, y="consensus_distance", ax=distance)
    figure.savefig(path)

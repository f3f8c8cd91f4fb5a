"""`dj.auto` against allreduce, at allreduce's rate with nothing tuned, as Markdown tables.

    python -m benchmarks.auto [skewed] [budgets]

Each figure is over 3 seeds. `benchmarks/language.py` has the rows of the small language model.
"""

import argparse

import jax
import numpy as np
import optax

import decentjax as dj
from benchmarks import algorithms as fashion
from benchmarks.speed import timing

SEEDS, STEPS, BATCH, RANK = 3, 1000, 256, 8
#: SGD's peak rate is allreduce's best in algorithms.py. The others are common choices.
OPTIMIZERS = {
    "SGD with momentum": optax.sgd(optax.cosine_decay_schedule(0.3, STEPS), 0.9),
    "Adam": optax.adam(optax.cosine_decay_schedule(0.01, STEPS)),
    "Muon": optax.contrib.muon(optax.cosine_decay_schedule(0.03, STEPS)),
}


def sweep_budgets(losses, params, optimizer, data, n, shares, trained=None, **options):
    """A sweep over these shares of allreduce's bytes, each of which must be kept."""
    size = sum(leaf.size for leaf in jax.tree.leaves(trained or params(0)))
    budgets = {share: 2 * (n - 1) / n * 4 * size / share for share in shares}
    result = dj.sweep(
        losses,
        params,
        lambda budget: dj.auto(optimizer, bytes_per_step=budget),
        data,
        grid={"budget": budgets},
        seeds=SEEDS,
        workers=n,
        **options,
    )
    allowed = np.reshape(list(budgets.values()), (-1, 1, 1)) * result.history["steps"]
    assert not (result.history["bytes_sent"] > allowed).any()
    return result.history


def header(shares):
    return ["", "allreduce", *(f"1/{share}" for share in shares[1:])]


def cells(figures, digits):
    return [f"{x.mean():.{digits}f} ± {x.std(ddof=1):.{digits}f}" for x in figures]


def cross_entropy(params, batch):
    logits = fashion.logits(params, batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])


def new_model(seed):
    return fashion.new_model(np.random.default_rng(seed))


def skewed():
    training, _, test = fashion.load(fashion.fashion_data.DEFAULT_FOLDER)
    options = {"steps": STEPS, "log_every": STEPS, "batch_size": BATCH}
    options["shards"] = dj.shard_by_dirichlet(training[1], 8, 0.1, 0)
    options["evaluate"] = lambda params: {
        "accuracy": 100 * (fashion.logits(params, test[0]).argmax(1) == test[1]).mean()
    }
    shares, rows = (1, 9, 28, 100), []
    for name in ("SGD with momentum", "Adam"):
        task = cross_entropy, new_model, OPTIMIZERS[name], training
        rows.append([name, *cells(sweep_budgets(*task, 8, shares, **options)["accuracy"], 1)])
    timing.table("Accuracy on Dirichlet(0.1) shards", header(shares), rows)


def adapted(params):
    """The frozen layers, each plus a product of two thin matrices."""
    pairs = zip(params["frozen"], params["adapters"], strict=True)
    return [(kernel + down @ up, bias) for (kernel, bias), (down, up) in pairs]


def lora(training):
    """A model that has learnt half the classes, with adapters, as a function of the seed."""
    half = jax.tree.map(lambda x: x[training[1] < 5], training)
    options = {"steps": STEPS, "batch_size": BATCH, "workers": 1, "progress": False}
    frozen = dj.fit(cross_entropy, new_model(0), OPTIMIZERS["Adam"], half, **options).params

    def with_adapters(seed):
        rng, shapes = np.random.default_rng(seed), [kernel.shape for kernel, _ in frozen]
        adapters = [(rng.normal(0, i**-0.5, (i, RANK)), np.zeros((RANK, o))) for i, o in shapes]
        return {"frozen": frozen, "adapters": jax.tree.map(np.float32, adapters)}

    return with_adapters


def budgets():
    training, _, test = fashion.load(fashion.fashion_data.DEFAULT_FOLDER)
    shares, rows = (1, 10, 100, 500, 2000), []

    def row(label, losses, params, name, n, **options):
        options |= {"steps": STEPS, "log_every": STEPS, "batch_size": BATCH}
        options["evaluate"] = lambda params: {"test": losses(params, test).mean()}
        history = sweep_budgets(losses, params, OPTIMIZERS[name], training, n, shares, **options)
        rows.append([label, *cells(history["test"], 3)])

    for name, n in [("Adam", 2), ("Adam", 8), ("Adam", 32), ("Muon", 8)]:
        row(f"{name}, {n} workers", cross_entropy, new_model, name, n)
    params, trainable = lora(training), {"frozen": False, "adapters": True}
    task = lambda params, batch: cross_entropy(adapted(params), batch), params, "Adam", 8
    row("LoRA with Adam, 8 workers", *task, trainable=trainable, trained=params(0)["adapters"])
    timing.table("Test loss", header(shares), rows)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (skewed, budgets)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(sections)}")
    for name in parser.parse_args().sections or sections:
        sections[name]() if name in sections else parser.error(f"There is no section {name!r}.")

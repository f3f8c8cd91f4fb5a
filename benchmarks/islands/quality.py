"""What islands with no settings reach on the small language model, beside one job.

    python -m benchmarks.islands.quality [--store directory|s3] [--only few unequal eight]

Each island is a process. Its steps are slowed to a fixed time, so that two cores can stand for
several machines, and a slow link is a pause for each byte that it reads or writes. S3 needs root.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import logging
import os
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import network, s3
from benchmarks.islands.costs import in_processes
from benchmarks.speed import timing

MODEL, STEPS = {"context": 32, "width": 48, "layers": 1, "heads": 2}, 1500
RATES = (0.004, 0.008, 0.016, 0.032)


class Member(NamedTuple):
    step_seconds: float
    rows: int = 8
    text: int = 0
    #: In bytes a second.
    link: float | None = None
    joins_after: float = 0.0


@functools.cache
def texts():
    """Three that differ: Python's sources, the same in capitals, and the same backwards."""
    from decentjax import _language as language

    text = language.read_text()
    kinds = text, text.upper(), text[::-1]
    return [language.split_windows(x, MODEL["context"], held_out=2048) for x in kinds]


def training(rate, steps, seed):
    import jax
    import optax
    from flax import nnx

    from decentjax import _language as language

    jax.config.update("jax_compilation_cache_dir", os.environ["COMPILED"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    graph, nested = nnx.split(language.Transformer(**MODEL, seed=seed))
    params, structure = jax.tree.flatten(nested)  # A list is quicker to pass to each step.
    model_of = lambda params: nnx.merge(graph, jax.tree.unflatten(structure, params))  # noqa: E731
    tx, _ = language.adamw(rate, steps)

    @jax.jit
    def step(params, state, rows):
        loss = lambda p: language.token_losses(model_of(p), rows).mean()  # noqa: E731
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def score(params, shares=(1,)):
        model = model_of(params)
        return sum(x * language.held_out_loss(model, texts()[i][1]) for i, x in enumerate(shares))

    return params, tx.init(params), step, score


def one_job(rate, rows, seed, shares=(1,)):
    """The held-out loss after STEPS steps of so many rows on average, from texts by `shares`."""
    params, state, step, score = training(rate, STEPS, seed)
    rng, data = np.random.default_rng(seed), [rows for rows, _ in texts()]
    for size in np.diff(np.round(rows * np.arange(STEPS + 1))).astype(int):
        sizes = enumerate(rng.multinomial(size, shares))
        batch = [data[i][rng.integers(len(data[i]), size=n)] for i, n in sizes]
        params, state, _ = step(params, state, np.concatenate(batch))
    return score(params, shares)


def slow_down(store, link):
    wire, read, write = threading.Lock(), store.read, store.write

    def carry(data):
        with wire:
            time.sleep(len(data or b"") / link)
        return data

    store.read = lambda *arguments: carry(read(*arguments))
    store.write = lambda key, data, **options: write(key, carry(data), **options)


def be_an_island(url, index, member, rate, steps, seed, start_at):
    """Returns its tokens, each island's weight in effect in the rounds it saw, and its bytes."""
    import decentjax as dj
    from decentjax.islands._status import _weights_in_effect

    params, state, step, _ = training(rate, steps, seed)
    rows, weights = texts()[member.text][0], collections.Counter()
    step(params, state, rows[: member.rows])
    logger = logging.getLogger("decentjax.islands")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda x: weights.update(_weights_in_effect(getattr(x, "markers", []))) or 1)
    time.sleep(max(start_at + member.joins_after - time.time(), 0))
    with dj.Island(url, name=str(index)) as island:
        if member.link:
            slow_down(island.store, member.link)
        (params, state), tokens = island.join(params, state=state), 0
        rng, due = np.random.default_rng(island.seed), time.monotonic()
        while island.steps < steps:
            params, state, loss = step(params, state, rng.choice(rows, member.rows))
            time.sleep(max(due + member.step_seconds - time.monotonic(), 0))
            due = time.monotonic()
            tokens += (weight := member.rows * MODEL["context"])
            params, state = island.step(params, weight, state=state, loss=loss)
        island.finish(params, state=state)
    return tokens, weights


def scored(url, seed, shares):
    import decentjax as dj
    from decentjax.islands import status

    params, *_, score = training(1.0, STEPS, seed)
    found = status(url, waits=False)
    plan = f"every {found['plan']['every']}, `{found['plan']['compressor']}`"
    return score(dj.load(url, params), shares), plan


def islands(place, members, rate, seed, steps=STEPS):
    """The held-out loss, the last plan, and each island's share of the tokens and of the model."""
    url, start_at = f"{place}/{time.monotonic_ns()}", time.time() + s3.WARM_UP + len(members)
    jobs = ((url, i, member, rate, steps, seed, start_at) for i, member in enumerate(members))
    tokens, (weights, *_) = zip(*in_processes(be_an_island, *jobs), strict=True)
    shares = np.bincount([member.text for member in members], tokens) / sum(tokens)
    [(loss, plan)] = in_processes(scored, (url, seed, shares))
    counted = np.array([weights[str(i)] for i in range(len(members))])
    return loss, plan, np.array(tokens), counted / counted.sum()


@functools.cache
def best_rate(rows):
    losses = in_processes(one_job, *((rate, rows, 99) for rate in RATES))
    return RATES[np.argmin(losses)]


def few(place, seeds):
    rate, fast = best_rate(8), Member(0.04)
    cases = {
        "one island": ([fast], STEPS),
        "two, in 0.8 of the steps": ([fast, fast], STEPS * 4 // 5),
        "two, one five times slower": ([fast, Member(0.2)], STEPS),
    }
    yield "no island", np.array(in_processes(one_job, *((rate, 8, seed) for seed in seeds))), ""
    for name, (members, steps) in cases.items():
        with concurrent.futures.ThreadPoolExecutor(3) as pool:  # They mostly sleep.
            runs = list(
                pool.map(functools.partial(islands, place, members, rate, steps=steps), seeds)
            )
        yield name, np.array([run[0] for run in runs]), runs[-1][1]


def unequal(place, seeds):
    """The slowest island has the fastest link, and the middle one joins a fifth of the way in."""
    members = [Member(0.03, 8, 0, 2e5), Member(0.09, 8, 1, 5e4, 9.0), Member(0.3, 8, 2, 8e5)]
    rate = best_rate(8)
    runs = [islands(place, members, rate, seed) for seed in seeds]
    rows = [sum(tokens) / STEPS / MODEL["context"] for _, _, tokens, _ in runs]
    jobs = zip(rows, seeds, (tokens / sum(tokens) for _, _, tokens, _ in runs), strict=True)
    yield (
        "one job on the pooled tokens",
        np.array(in_processes(one_job, *((rate, *x) for x in jobs))),
        "",
    )
    _, plan, tokens, counted = runs[-1]
    shares = ", ".join(
        f"{a:.1%} for {b:.1%}" for a, b in zip(counted, tokens / sum(tokens), strict=True)
    )
    yield "three unequal islands", np.array([run[0] for run in runs]), f"{plan}; shares {shares}"


def eight(place, seeds):
    rate = best_rate(16)
    yield "allreduce", np.array(in_processes(one_job, *((rate, 16, seed) for seed in seeds))), ""
    runs = [islands(place, [Member(0.12, 2)] * 8, rate, seed) for seed in seeds]
    yield "eight islands", np.array([run[0] for run in runs]), runs[-1][1]


def main():
    sections = {section.__name__: section for section in (few, unequal, eight)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", choices=["directory", "s3"], default="directory")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    with contextlib.ExitStack() as stack:
        place = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ.setdefault("COMPILED", f"{place}/compiled")
        if args.store == "s3":
            if reason := network.unavailable() or s3.unavailable():
                parser.error(reason)
            network.enter(stack.enter_context(network.network(1))[0].namespace)
            os.environ |= s3.environment()
            stack.callback(s3.Server(Path(place)).kill)
            place = "s3://runs"
        for name in args.only:
            results = list(sections[name](place, range(args.seeds)))
            rows = [
                [
                    case,
                    *(f"{x:.3f}" for x in losses),
                    f"{losses.mean() / results[0][1].mean() - 1:+.1%}",
                    note,
                ]
                for case, losses, note in results
            ]
            seeds = [f"seed {seed}" for seed in range(args.seeds)]
            timing.table(
                f"{name}, on {args.store}", ["", *seeds, "mean, above the first", "plan"], rows
            )


if __name__ == "__main__":
    main()

"""Each method's held-out loss and bytes on a small language model, as a table and a plot.

    python benchmarks/language.py [--only allreduce diloco] [--results language.jsonl]
    python benchmarks/language.py --report [--plot language.png]

All methods get the same model, tokens and inner AdamW. A method's peak rate is the best of a grid,
which grows until that is not at its edge, on a seed of its own; the figures are from three others.
Each run adds a line to the results, and no line is run twice: so a sweep can be resumed, or shared
between processes with --only. After changing a method, rename it or delete its lines.
"""

import argparse
import functools
import hashlib
import json
import math
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import decentjax as dj
from decentjax import _language as language
from decentjax.collectives._meter import count_value, metering

WORKERS, ROWS_A_WORKER, STEPS = 8, 2, 1500
MODEL = {"context": 32, "width": 48, "layers": 1, "heads": 2}
RATES, MOST_RATES = (0.016, 0.032), 8
SEEDS, TUNING_SEED = (0, 1, 2), 3
BASELINE = "allreduce"

M, FOUR_BITS = dj.mixers, dj.compression.blockwise(4)
GOSSIP = M.gossip(dj.topology.base_graph(WORKERS))
OUTER = optax.sgd(1.0, 0.6, nesterov=True)
#: `auto` gets these shares of allreduce's bytes, and allreduce's rate. It is never tuned.
SHARES, ALLREDUCE_BYTES = (
    (10, 12.5, 20, 70, 100, 140, 500),
    2 * (WORKERS - 1) / WORKERS * 4 * 42_192,
)
AUTO = {
    f"auto 1/{share}": functools.partial(dj.auto, bytes_per_step=ALLREDUCE_BYTES / share)
    for share in SHARES
}

#: A name, and a function of the inner optimizer. A method that is an optimizer itself takes its
#: rate from `inner.schedule`.
METHODS = {
    "allreduce": dj.allreduce,
    "gossip_4_bits": lambda inner: dj.neighbor_average(M.compressed(GOSSIP, FOUR_BITS), inner),
    "none": lambda inner: inner,
    "gossip": lambda inner: dj.neighbor_average(GOSSIP, inner),
    "local_sgd": lambda inner: dj.local_sgd(inner, 10),
    "diloco": lambda inner: dj.local_sgd(inner, 10, outer=OUTER),
    "gossip_local_nu": lambda inner: dj.neighbor_average(GOSSIP, dj.share_state(inner, None)),
    "gradient_tracking": lambda inner: dj.gradient_tracking(GOSSIP, inner),
    "noloco": lambda inner: dj.by_name("noloco", WORKERS, inner, every=10),
    "accum_adam": lambda inner: dj.by_name(
        "accum_adam", WORKERS, inner.schedule, topology=GOSSIP, b2=0.99, weight_decay=0.01
    ),
    "streaming_diloco": lambda inner: dj.streaming_diloco(
        inner, 10, outer=OUTER, fragments=2, compressor=FOUR_BITS
    ),
    "sparse_loco": lambda inner: dj.sparse_loco(inner, 10),
    "decoupled_momentum": lambda inner: dj.decoupled_momentum(inner.schedule, weight_decay=0.01),
    **AUTO,
}


class Inner(optax.GradientTransformationExtraArgs):
    schedule: optax.Schedule


def runner(method, training, held_out, steps):
    """A function of the rate and the seed that trains once. All its calls share a compilation."""
    workers = dj.Workers(WORKERS, jax.devices()[:1])
    graph = nnx.graphdef(language.Transformer(**MODEL))

    def loss(params, rows):
        return language.token_losses(nnx.merge(graph, params), rows).mean()

    def train(params, batches, rate):
        optimizer, schedule = language.adamw(rate, steps)
        inner = Inner(*optimizer)
        inner.schedule = schedule
        tx = method(inner)

        def step(carry, rows):
            params, state = carry
            grads = jax.grad(loss)(params, rows)
            with metering() as meter:
                updates, state = tx.update(grads, state, params)
            assert meter.complete
            return (optax.apply_updates(params, updates), state), meter.count()

        (params, _), sent = jax.lax.scan(step, (params, tx.init(params)), batches)
        return params, sent

    @jax.jit
    def train_all(params, batches, rate):
        return workers.map(functools.partial(train, rate=rate))(params, batches)

    def score(params):
        value = language.held_out_loss(nnx.merge(graph, params), held_out)
        return value if math.isfinite(value) else None

    def run(rate, seed):
        rng, needed = np.random.default_rng(seed), WORKERS * steps * ROWS_A_WORKER
        passes = [rng.permutation(len(training)) for _ in range(needed // len(training) + 1)]
        order = np.concatenate(passes)[:needed].reshape(steps, WORKERS, -1).swapaxes(0, 1)
        start = nnx.state(language.Transformer(**MODEL, seed=seed))
        params, sent = train_all(workers.replicate(start), workers.shard(training[order]), rate)
        return {
            "loss": score(workers.average(params)),
            "first_worker_loss": score(jax.tree.map(lambda leaf: leaf[0], params)),
            "bytes": sum(map(count_value, np.asarray(sent)[0])) / WORKERS,
        }

    return run


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def tuning_losses(records, name):
    """The loss at each rate tried. A run that diverged has an infinite one."""
    name = BASELINE if name in AUTO else name
    runs = [run for run in records if (run["method"], run["seed"]) == (name, TUNING_SEED)]
    return {run["rate"]: run["loss"] or math.inf for run in runs}


def best_rate(losses):
    return min(sorted(losses), key=losses.get)


def sweep(name, run, rates, task, path):
    """Add to `path` the runs of method `name` that it lacks."""

    def ensure(rate, seed):
        settings = {"method": name, "rate": rate, "seed": seed}
        if not any(settings.items() <= record.items() for record in read(path)):
            record = settings | run(rate, seed)
            print(record, flush=True)
            with path.open("a") as file:
                file.write(
                    json.dumps(record | {"device": jax.devices()[0].device_kind, "task": task})
                    + "\n"
                )

    for rate in () if name in AUTO else rates:
        ensure(rate, TUNING_SEED)
    while name not in AUTO:
        losses = tuning_losses(read(path), name)
        best = best_rate(losses)
        if min(losses) < best < max(losses) or len(losses) >= MOST_RATES:
            break
        ensure(best / 2 if best == min(losses) else best * 2, TUNING_SEED)
    for seed in SEEDS:
        ensure(best_rate(tuning_losses(read(path), name)), seed)


def summary(records):
    """For each method that has all its seeds: its rate, whether at an edge, bytes and losses."""
    rows = {}
    for name in dict.fromkeys([*METHODS, *(run["method"] for run in records)]):
        if tried := tuning_losses(records, name):
            rate = best_rate(tried)
            runs = {r["seed"]: r for r in records if (r["method"], r["rate"]) == (name, rate)}
            if runs.keys() >= set(SEEDS):
                losses = np.array([runs[seed]["loss"] for seed in SEEDS], float)
                sent = np.mean([runs[seed]["bytes"] for seed in SEEDS])
                rows[name] = rate, rate in (min(tried), max(tried)), sent, losses
    return rows


def table(rows):
    lines = [
        f"| method | held-out loss | above {BASELINE} | MB a worker | of {BASELINE}'s | rate |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, (rate, at_edge, sent, losses) in rows.items():
        loss, above, share = f"{losses.mean():.3f} ± {losses.std(ddof=1):.3f}", "", ""
        if BASELINE in rows:
            *_, base_sent, base_losses = rows[BASELINE]
            above = f"{losses.mean() / base_losses.mean() - 1:+.1%}"
            share = f"{sent / base_sent:.2%}"
        if diverged := np.isnan(losses).sum():
            loss, above = f"{diverged} of {len(SEEDS)} diverged", ""
        edge = " (the grid's edge)" if at_edge else ""
        lines.append(f"| {name} | {loss} | {above} | {sent / 1e6:.1f} | {share} | {rate:g}{edge} |")
    return "\n".join(lines)


def draw(rows, path):
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure((8.5, 4.8), layout="constrained")
    ax = figure.subplots()
    if curve := [(rows[name][2], rows[name][3].mean()) for name in AUTO if name in rows]:
        start = [(rows[BASELINE][2], rows[BASELINE][3].mean())] * (BASELINE in rows)
        ax.plot(*zip(*start, *curve, strict=True), "k.-", label="auto, untuned", zorder=1)
    tuned = {name: row for name, row in rows.items() if name not in AUTO}
    for i, (name, (_, _, sent, losses)) in enumerate(tuned.items()):
        style = {"color": colormaps["tab10"](i % 10), "label": name}
        if np.isnan(losses).any():
            ax.plot([], [], "x", **style | {"label": f"{name} (diverged)"})
        elif sent:
            ax.errorbar(sent, losses.mean(), losses.std(ddof=1), fmt="os^D"[i // 10 % 4], **style)
        else:
            ax.axhline(losses.mean(), linestyle=":", **style)
    if BASELINE in rows:
        best = rows[BASELINE][-1].mean()
        ax.axhspan(best, 1.02 * best, color="0.9", zorder=0, label=f"within 2% of {BASELINE}")
    ax.set(xscale="log", xlabel="sent by each worker", ylabel="held-out loss, nats a byte")
    ax.xaxis.set_major_formatter(EngFormatter(unit="B"))
    ax.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    figure.savefig(path, dpi=130)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=METHODS, default=METHODS, metavar="METHOD")
    parser.add_argument("--results", type=Path, default=Path("language.jsonl"))
    parser.add_argument("--text", type=Path, help="a file or folder (default: Python's sources)")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--rates", type=float, nargs="+", default=RATES, help="the first grid")
    parser.add_argument("--report", action="store_true", help="run nothing; show the results")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw loss against bytes")
    args = parser.parse_args(argv)
    if args.steps < 1 or not all(rate > 0 for rate in args.rates):
        parser.error("--steps and --rates must be positive.")

    if not args.report:
        try:
            text = language.read_text(args.text)
            data = language.split_windows(text, MODEL["context"], held_out=4096)
            args.results.touch()
        except (OSError, ValueError) as error:
            parser.error(str(error))
        task = MODEL | {
            "workers": WORKERS,
            "rows_a_worker": ROWS_A_WORKER,
            "steps": args.steps,
            "text": args.text.name if args.text else language.STANDARD_LIBRARY,
            "text_bytes": len(text),
            "text_sha256": hashlib.sha256(text).hexdigest()[:16],
        }
        for other in (run["task"] for run in read(args.results) if run["task"] != task):
            parser.error(f"{args.results} is of another task, {other}. Choose other --results.")
        for name in [BASELINE] * bool(AUTO.keys() & set(args.only)) + list(args.only):
            sweep(name, runner(METHODS[name], *data, args.steps), args.rates, task, args.results)

    records = read(args.results)
    if len({json.dumps(run["task"]) for run in records}) != 1:
        parser.error(f"{args.results} must hold runs, all of one task.")
    rows = summary(records)
    print(f"\n{records[0]['task']}\n\n{table(rows)}")
    if args.plot:
        draw(rows, args.plot)


if __name__ == "__main__":
    main()

"""Seconds from starting two processes to a held-out loss, between hosts with 100 Mbit/s links.

    python -m benchmarks.speed.language [--only REGEX] [--rates 0.001 0.002] [--fast-links]

One host has Python code, the other has prose, and the held-out text is half of each. Both hosts'
models must get there. Each run is in new processes, with a core each, so imports, joining and
compiling count. The clock stops while the hosts score their models. The options are for tuning.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import network, torchft_peer, transformer
from benchmarks.speed import timing

TARGET, CHECK_EVERY, MOST_STEPS = 1.6, 40, 4000
#: For both sides. Otherwise glibc maps a scratch area of over 32 MB anew on every step.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
DILOCO = {"every": 20, "outer": (0.7, 0.6)}
STREAMING = DILOCO | {"fragments": 2, "delay": 4}
#: The rate of each, and its other settings: the fastest of those tried.
METHODS = {
    "ours: DiLoCo, 4 bits, flat": (
        0.002,
        {"every": 10, "outer": (0.4, 0.7), "bits": 4, "flat": True},
    ),
    "peer: torchft, streaming": (0.002, STREAMING),
    "peer: post-local SGD": (0.002, {"every": 40}),
    "ours: DiLoCo": (0.002, DILOCO),
    "peer: torchft": (0.002, DILOCO),
    "peer: torchft, streaming, compiled": (0.002, STREAMING | {"compile": True}),
    "ours: PowerSGD": (0.0014, {"rank": 8}),
    "peer: PowerSGD hook": (0.0014, {"rank": 8}),
    "peer: DDP's fp16 hook": (0.002, {"fp16": True}),
    "DDP": (0.002, {}),
    "peer: decent-dp": (0.002, {}),
    "no communication": (0.001, {}),
}
#: The fastest of each side are close, so they get this many seeds. The others get one.
SEEDS, CLOSE = 3, list(METHODS)[:2]


def our_rule(inner, every=None, outer=None, bits=None, rank=None, flat=False):
    import optax

    import decentjax as dj

    if rank:
        return dj.allreduce(inner, compressor=dj.compression.power_sgd(rank))
    if every:
        compressor = bits and dj.compression.blockwise(bits)
        outer = optax.sgd(*outer, nesterov=True)
        inner = dj.local_sgd(inner, every, outer=outer, compressor=compressor)
    else:
        inner = dj.by_name("empty", 2, inner)
    return optax.flatten(inner) if flat else inner


def jax_side(stack, method, rate, settings, weights, addresses, rank):
    import jax

    import decentjax as dj
    from decentjax import _language as language

    def losses(model, rows):
        return language.token_losses(model, rows).mean(-1)

    dj.initialize(coordinator=f"{addresses[0]}:29500", num_processes=2, process_id=rank)
    tx = our_rule(transformer.jax_adamw(rate), **settings)
    trainer, model = dj.Trainer(losses, tx, local_data=True), transformer.jax_model(weights)
    state = trainer.init(model)

    def train(batches):
        nonlocal state
        for rows in batches:
            state, _ = trainer.step(state, rows)
        jax.block_until_ready(state)

    def score(rows):
        own = [np.asarray(x.addressable_data(0))[0] for x in jax.tree.leaves(state["params"])]
        return language.held_out_loss(jax.tree.unflatten(jax.tree.structure(model), own), rows)

    return train, score


def torch_side(stack, method, rate, settings, weights, addresses, rank):
    import torch

    from benchmarks.speed import peers

    settings = dict(settings)
    plain = model = transformer.torch_model(weights)
    if settings.pop("compile", False):
        model.compile()
    if "torchft" not in method:
        peers.join(f"tcp://{addresses[0]}:29500", rank, 2)
    if "decent-dp" in method:
        model = peers.DecentralizedDataParallel(
            model,
            lambda named: transformer.torch_adamw([leaf for _, leaf in named], rate),
            transformer.torch_warm_up,
            bucket_size_in_mb=1,
        )
        after = []
    else:
        inner = transformer.torch_adamw(model.parameters(), rate)
        schedule = transformer.torch_warm_up(inner)
        if "torchft" in method:
            ends = addresses[rank], addresses[0]
            stack.enter_context(torchft_peer.diloco(model, inner, *ends, **settings))
        else:
            model, inner = peers.ddp(model, inner, **settings)
        after = [inner.step, schedule.step, inner.zero_grad]

    def train(batches):
        for rows in batches:
            model(rows).backward()
            for call in after:
                call()

    return train, torch.no_grad()(lambda rows: plain(rows).item())


def work(folder, method, rate, settings, addresses, rank, seed):
    rows, held_out, weights = transformer.load(folder, rank)
    side = torch_side if method.startswith(("DDP", "peer")) else jax_side
    with contextlib.ExitStack() as stack:
        train, score = side(stack, method, rate, settings, weights, addresses, rank)
        stream = transformer.batches(rows, [seed, rank])
        for steps in itertools.chain([1, CHECK_EVERY - 1], itertools.repeat(CHECK_EVERY)):
            train(itertools.islice(stream, steps))
            print("> paused", flush=True)
            input()
            print(">", score(held_out), flush=True)
            input()


def race(folder, hosts, method, rate, settings, seed):
    """Seconds and steps to the target, MB sent, seconds to the first step's end, the best loss."""
    cores, addresses = sorted(os.sched_getaffinity(0)), [host.address for host in hosts]

    def start(rank, *arguments):
        pinned = ["taskset", "--cpu-list", str(cores[rank % len(cores)]), "chrt", "--batch", "0"]
        command = [*hosts[rank].prefix, *pinned, sys.executable, "-m", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        child = stack.enter_context(subprocess.Popen(command, text=True, env=environment, **pipes))
        stack.callback(child.kill)
        return child

    def hear(child):
        while not (line := child.stdout.readline()).startswith("> "):
            if not line:
                sys.exit(f"{method} failed:\n{Path(log.name).read_text()[-3000:]}")
        return line[2:]

    def go():
        for child in children:
            print(file=child.stdin, flush=True)

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(Path(folder, "log").open("w"))
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        environment |= KEEP_MEMORY | {"GLOO_SOCKET_IFNAME": "eth0"}
        environment["JAX_ENABLE_COMPILATION_CACHE"] = "0"
        environment["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
        if "torchft" in method:
            hear(start(0, "benchmarks.torchft_peer", addresses[0], "2"))
        sent, began, seconds, marks = hosts[0].bytes_sent(), time.monotonic(), 0.0, []
        tasks = [json.dumps([folder, method, rate, settings, addresses, i, seed]) for i in range(2)]
        children = [start(i, __spec__.name, "--work", task) for i, task in enumerate(tasks)]
        for steps in [1, *range(CHECK_EVERY, MOST_STEPS + 1, CHECK_EVERY)]:
            list(map(hear, children))
            seconds += time.monotonic() - began
            go()
            loss = np.max([float(hear(child)) for child in children])
            marks.append((seconds, steps, (hosts[0].bytes_sent() - sent) / 1e6, loss))
            if loss <= TARGET:
                break
            began = time.monotonic()
            go()
    *counts, losses = np.array(marks).T
    print(method, rate, settings, losses.round(2).tolist(), file=sys.stderr)
    reached = [np.interp(TARGET, losses[:-3:-1], count[:-3:-1]) for count in counts]
    return *(reached if loss <= TARGET else [np.inf] * 3), marks[0][0], np.nanmin(losses)


def report(only="", rates=None, settings=None, link="100mbit", seeds=None):
    if reason := network.unavailable():
        return print(f"\nTime to a held-out loss was not measured: {reason}.")
    results = {
        (method, rate): []
        for method, (tuned, _) in METHODS.items()
        for rate in rates or [tuned]
        if re.search(only, method)
    }
    with tempfile.TemporaryDirectory() as folder:
        transformer.prepare(folder, code_and_prose=True)
        for seed, ((method, rate), runs) in itertools.product(
            range(seeds or SEEDS), results.items()
        ):
            if seed and not seeds and method not in CLOSE:
                continue
            with network.network(2, link) as hosts:
                chosen = METHODS[method][1] | (settings or {})
                runs.append(race(folder, hosts, method, rate, chosen, seed))
            print(np.round(runs[-1], 2).tolist(), file=sys.stderr, flush=True)
    columns = {f"{method}, {rate}": np.array(runs).T for (method, rate), runs in results.items()}
    rows = [[name, *map(timing.figure, run)] for name, run in columns.items()]
    if not only:
        times = {name: run[0] for name, run in columns.items()}
        ours = times[timing.fastest(times, "ours")]
        for rival, prefix in [("DDP", "DDP"), ("the best peer", "peer")]:
            ratio = timing.ratio(times[timing.fastest(times, prefix)], ours)
            rows.append([f"**our best against {rival}**", ratio, "", "", "", ""])
    header = ["method, rate", "seconds", "steps", "MB a host", "first step ends, s", "best loss"]
    timing.table(f"To a held-out loss of {TARGET} on 2 hosts", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--rates", type=float, nargs="+")
    parser.add_argument("--settings", type=json.loads, help='such as {"compile": true}')
    parser.add_argument("--fast-links", action="store_true", help="don't limit the links")
    parser.add_argument("--seeds", type=int, help="for every row")
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        work(*args.work)
    report(args.only, args.rates, args.settings, None if args.fast_links else "100mbit", args.seeds)

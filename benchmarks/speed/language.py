"""Seconds from starting two hosts to a held-out loss, on links of 100, 10 and 1 Mbit/s.

    python -m benchmarks.speed.language [--short] [--links 10] [--only REGEX] [--plot FILE]
    python -m benchmarks.speed.language --tune

One host has Python code, the other has prose, and the held-out text is half of each. The model
that they share must get there; for a peer, both hosts' own models will do too. Each run is in new
processes, with a core each, so imports, joining and compiling count. The clock stops while the
hosts score their models. The islands' S3 server, and the thread that delays packets, run on the
same two cores.
"""

import argparse
import contextlib
import json
import math
import os
import re
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import network, s3, transformer
from benchmarks.speed import racers, timing

TARGET, MOST_STEPS, MODEL_BYTES = 1.6, 3000, 3.34e6
#: In Mbit/s, with the round trip in seconds.
LINKS = {100: None, 10: 0.05, 1: 0.05}
#: The rate that is best under allreduce. Our side gets no other tuning.
RATE = 0.002
OURS = {"dj.auto": "auto", "dj.Island": "island"}
#: A peer is stopped at this many times our time.
PATIENCE = 6


def streaming(every, outer, delay, alpha=0.0, rate=RATE):
    settings = {"every": every, "outer": outer, "fragments": 2, "delay": delay, "alpha": alpha}
    return "torchft", {"rate": rate} | settings


def post_local(every, rate=RATE):
    return "DDP", {"rate": rate, "every": every}


def power_sgd(rank, rate=0.0014):
    return "DDP", {"rate": rate, "rank": rank}


#: The peers' settings that were tried, with their steps to the target. `--tune` measures those.
TRIED = [
    (streaming(20, (0.7, 0.6), 4), 929),
    (streaming(50, (0.8, 0.5), 16, 0.5, rate=0.0014), 1136),
    (streaming(100, (1.0, 0.5), 38, 0.5), 1482),
    (streaming(100, (0.8, 0.6), 20, rate=0.001), 1180),
    (streaming(100, (1.0, 0.5), 20, rate=0.0014), 1258),
    (streaming(200, (1.0, 0.5), 20, rate=0.0014), 1299),
    (streaming(400, (1.0, 0.5), 40, rate=0.0014), 1573),
    (streaming(400, (1.0, 0.6), 40, rate=0.001), 1580),
    (streaming(400, (1.0, 0.5), 150, 0.5, rate=0.0014), 2581),
    (post_local(40), 1060),
    (post_local(200, rate=0.0014), 1391),
    (power_sgd(8), 1093),
]


class Result(NamedTuple):
    #: If it was stopped, `steps` is infinite and `seconds` a lower bound.
    seconds: float
    steps: float
    megabytes: float
    first_step: float
    step_seconds: float


def modelled_seconds(method, settings, steps, link, step_seconds=0.055):
    """The cost model of docs/performance.md. A delay hides that many steps of an exchange."""
    parts = 2 if method == "torchft" else 1
    if "rank" in settings:  # Three sums a step, of two factors and of the vectors.
        exchanges, size, trips = steps, 41_000 * settings["rank"], 6
    else:
        exchanges, size, trips = steps * parts / settings["every"], MODEL_BYTES / parts, 2
    each = size * 8 / (0.94e6 * link) + trips * (LINKS[link] or 0)
    return steps * step_seconds + exchanges * max(each - settings.get("delay", 0) * step_seconds, 0)


def name_of(method, settings):
    kind = "PowerSGD hook" if "rank" in settings else "post-local SGD"
    return "torchft's Streaming DiLoCo" if method == "torchft" else f"DDP's {kind}"


def best_peers(link):
    """The best settings of each peer by the cost model, with the best peer first."""
    best = {}
    for peer, steps in sorted(TRIED, key=lambda x: modelled_seconds(*x[0], x[1], link)):
        best.setdefault(name_of(*peer), (peer, modelled_seconds(*peer, steps, link)))
    return best


def race(folder, method, settings, link, seed, most_seconds=math.inf, most_steps=MOST_STEPS):
    """`link` is None for links without a limit."""
    cores, rate = sorted(os.sched_getaffinity(0)), link and f"{link}mbit"

    def start(rank, *arguments):
        pinned = ["taskset", "--cpu-list", str(cores[rank % len(cores)])]
        command = [*hosts[rank].prefix, *pinned, sys.executable, "-m", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
        child = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        stack.callback(child.kill)
        return child

    def hear(child, end=math.inf):
        while select.select([child.stdout], [], [], max(min(end - time.monotonic(), 1e6), 0))[0]:
            if not (line := child.stdout.readline()):
                sys.exit(f"{method} failed:\n{Path(log.name).read_text()[-3000:]}")
            if line.startswith(b"> "):
                return line[2:]
        return None

    def go():
        for child in children:
            child.stdin.write(b"\n")

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(Path(folder, "log").open("w"))
        *hosts, store = stack.enter_context(network.network(3, [rate, rate, None], LINKS.get(link)))
        addresses = [host.address for host in hosts]
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        environment |= {"GLOO_SOCKET_IFNAME": "eth0", "JAX_ENABLE_COMPILATION_CACHE": "0"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Or both sides would compile each import.
        if method == "torchft":
            hear(start(0, "benchmarks.torchft_peer", addresses[0], "2"))
        if method == "island":
            server = s3.Server(Path(tempfile.mkdtemp(dir=folder)), store.address, store.prefix)
            stack.callback(server.kill)
            time.sleep(s3.WARM_UP)
            environment |= s3.environment(store.address)
            settings = settings | {"store": "s3://runs/race"}
        began, paused, marks = time.monotonic(), 0.0, []
        tasks = [json.dumps([folder, method, settings, addresses, i, seed]) for i in range(2)]
        children = [start(i, racers.__name__, task) for i, task in enumerate(tasks)]
        for steps in racers.marks():
            if not all(hear(child, began + paused + most_seconds) for child in children):
                break
            now, loss = time.monotonic(), math.inf
            sent = max(host.bytes_sent() for host in hosts) / 1e6
            if steps >= racers.FIRST_PAUSE:
                go()
                loss = max(float(hear(child)) for child in children)
                go()
            marks.append((now - began - paused, steps, sent, loss))
            print(np.round(marks[-1], 3).tolist(), file=sys.stderr, flush=True)
            paused += (time.monotonic() - now) * (steps >= racers.FIRST_PAUSE)
            if loss <= TARGET or steps >= most_steps:
                break
        seconds = time.monotonic() - began - paused
        print(*re.findall("dj.auto.*", Path(log.name).read_text()), file=sys.stderr)
    return result_of(marks, seconds)


def result_of(marks, seconds):
    if len(marks) < 3:
        return Result(seconds, math.inf, math.nan, marks[0][0] if marks else math.nan, math.nan)
    times, steps, sent, losses = np.array(marks).T
    pace = (times[2] - times[1]) / (steps[2] - steps[1])
    if losses[-1] > TARGET:
        return Result(seconds, math.inf, sent[-1], times[0], pace)
    last = slice(None, -3 if np.isfinite(losses[-2]) else -2, -1)
    reached = (np.interp(TARGET, losses[last], x[last]) for x in (times, steps, sent))
    return Result(*reached, times[0], pace)


def limit(run, seed):
    """Allreduce's steps, at the pace and with the start-up of hosts that send nothing."""
    steps = run("allreduce", {"rate": RATE}, None, seed).steps
    alone = run("empty", {"rate": RATE}, None, seed, most_steps=racers.FIRST_PAUSE)
    return alone._replace(seconds=alone.first_step + steps * alone.step_seconds, steps=steps)


def report(links=tuple(LINKS), seeds=3, only="", plot=None):
    """The sides take turns. Only the close rows, of the two faster links, get several seeds."""
    if reason := network.unavailable() or s3.unavailable():
        return print(f"\nTime to a held-out loss was not measured: {reason}.")
    results = {}

    def run(*arguments, **options):
        result = race(folder, *arguments, **options)
        print(arguments, np.round(result, 3).tolist(), file=sys.stderr, flush=True)
        return result

    def add(name, link, race):
        if re.search(only, name):
            results.setdefault((link, name), []).append(race())

    with tempfile.TemporaryDirectory() as folder:
        transformer.prepare(folder, code_and_prose=True)
        for seed in range(seeds):
            add("the limit", None, lambda: limit(run, seed))  # noqa: B023
            for link in (link for link in links if link > 1 or seed == 0):
                for name, method in OURS.items():
                    add(name, link, lambda: run(method, {"rate": RATE}, link, seed))  # noqa: B023
                ours = [x.seconds for name in OURS for x in results.get((link, name), [])]
                most = PATIENCE * min(ours, default=math.inf)
                for i, (name, (peer, modelled)) in enumerate(best_peers(link).items()):
                    if i == 0 or (seed == 0 and modelled < most):
                        add(name, link, lambda: run(*peer, link, seed, most))  # noqa: B023
    show(results)
    if plot:
        draw({key: np.median([x.seconds for x in runs]) for key, runs in results.items()}, plot)


def show(results):
    rows = []
    for (link, name), runs in results.items():
        seconds, steps, sent, first, _ = np.array(runs).T
        time_ = "over " * bool(np.isinf(steps).any()) + timing.figure(seconds)
        rows.append([link or "any", name, time_, *map(timing.figure, (first, steps, sent))])
    header = ["Mbit/s", "", "seconds", "to the first step's end", "steps", "MB sent a host"]
    timing.table(f"To a held-out loss of {TARGET} on 2 hosts", header, rows)


def draw(seconds, path):
    """`seconds` is by link and name. The limit's link is None."""
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    ax = figure.subplots()
    for name in dict.fromkeys(name for link, name in seconds if link):
        points = [(link, value) for (link, other), value in seconds.items() if other == name]
        ax.plot(*zip(*points, strict=True), "o-" if name in OURS else "s--", label=name)
    for value in (value for (link, _), value in seconds.items() if link is None):
        ax.axhline(value, color="0.4", linestyle=":", label="the limit: allreduce on a free link")
    ax.set(xscale="log", xlabel="link, Mbit/s", ylabel=f"seconds to a held-out loss of {TARGET}")
    ax.set(xticks=list(LINKS), xticklabels=list(map(str, LINKS)), ylim=(0, None))
    ax.invert_xaxis(), ax.minorticks_off(), ax.grid(alpha=0.3), ax.legend(framealpha=1)
    figure.savefig(path, dpi=130)


def tune():
    with tempfile.TemporaryDirectory() as folder:
        transformer.prepare(folder, code_and_prose=True)
        for peer, _ in TRIED:
            print(peer, f"{race(folder, *peer, None, 0).steps:.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--links", type=int, nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--short", action="store_true", help="one seed, at 10 Mbit/s")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw time against the link")
    parser.add_argument("--tune", action="store_true", help="the peers' steps, on fast links")
    args = parser.parse_args()
    links, seeds = ([10], 1) if args.short else (args.links, args.seeds)
    tune() if args.tune else report(links, seeds, args.only, args.plot)

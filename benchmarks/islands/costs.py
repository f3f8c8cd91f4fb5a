"""What an island costs: its memory, the size of its store, and its requests.

    python -m benchmarks.islands.costs

Islands have the default settings but for the period. A step only scales the parameters.
"""

import collections
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import network, s3
from benchmarks.speed import timing

LEAVES = 32
#: Parameters, and rounds. The smaller model has many snapshots, so its store comes to its peak.
SIZES = {5 * 10**6: 72, 10**8: 20}


def in_processes(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["decentjax"])
    with concurrent.futures.ProcessPoolExecutor(len(arguments), context) as pool:
        return [future.result() for future in [pool.submit(function, *x) for x in arguments]]


def model(size):
    import jax

    keys = jax.random.split(jax.random.key(0), LEAVES)
    params = [jax.random.normal(key, (size // LEAVES // 512, 512)) for key in keys]
    step = jax.jit(lambda params: [1.001 * x for x in params], donate_argnums=0)
    return jax.block_until_ready(step(params)), step


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def memory(folder, size, name):
    """Beyond the parameters, in MB: between rounds, and at the peak, snapshots included."""
    import decentjax as dj

    params, step = model(size)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    with dj.Island(folder, name=name, every=8, min_islands=2) as island:
        params = island.join(params)
        while island._rounds.replica.round < SIZES[size]:
            params = island.step(step(params))
            time.sleep(size / 2e8)
        between = megabytes("VmRSS") - before
        island.finish(params)
    return between, megabytes("VmHWM") - before


def with_peak_size(folder, work):
    """`work()`, and the most MB that `folder` held meanwhile."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result, peak = pool.submit(work), 0
        while not concurrent.futures.wait([result], 0.1).done:
            with contextlib.suppress(FileNotFoundError):
                peak = max(peak, sum(path.stat().st_size for path in Path(folder).rglob("*")))
    return result.result(), peak / 1e6


def requests(url, namespace, step_seconds, seconds=40):
    """Requests a second, by kind, with a round every 5 s."""
    import decentjax as dj

    network.enter(namespace)
    os.environ |= s3.environment()
    (params, step), counts = model(2**20), collections.Counter()

    def counted(name, method):
        def call(key, *arguments, **options):
            counts[name] += bool(key)
            return method(key, *arguments, **options)

        return call

    with dj.Island(url, every=20) as island:
        for name in ("stamps", "read", "write", "create", "delete"):
            setattr(island.store, name, counted(name, getattr(island.store, name)))
        params = island.join(params)
        for length in (20, seconds):
            counts.clear()
            for _ in range(round(length / step_seconds)):
                params = island.step(step(params))
                time.sleep(step_seconds)
    kinds = counts["stamps"], counts["write"] + counts["create"], counts["read"], counts["delete"]
    return np.divide(kinds, seconds)


def report_memory():
    rows = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            work = functools.partial(in_processes, memory, *((folder, size, x) for x in "ab"))
            used, stored = with_peak_size(folder, work)
        cells = [f"{x:,.0f} MB, {x / (4e-6 * size):.1f} models" for x in (*np.max(used, 0), stored)]
        rows.append([f"{size:,}", *cells])
    header = ["parameters", "between rounds", "peak", "the store's peak"]
    timing.table("Memory, with two islands", header, rows)


def report_requests():
    if reason := network.unavailable() or s3.unavailable():
        return print(f"\nRequests were not counted: {reason}.")
    rows, paces = [], {"2": [0.25] * 2, "3, unequal": [0.25, 0.75, 2.5], "8": [0.25] * 8}
    with tempfile.TemporaryDirectory() as folder, network.network(1) as [host]:
        s3.Server(Path(folder), prefix=host.prefix)
        for i, (name, steps) in enumerate(paces.items()):
            rates = in_processes(requests, *((f"s3://runs/{i}", host.namespace, x) for x in steps))
            rows.append([name, *(f"{x:.2f}" for x in np.max(rates, axis=0))])
    title = "An island's requests a second, at most, with a round every 5 s"
    timing.table(title, ["islands", "LIST", "PUT", "GET", "DELETE"], rows)


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    report_memory()
    report_requests()

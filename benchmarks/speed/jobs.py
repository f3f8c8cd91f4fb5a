"""Run a section's `job` in several CPU processes that hold both JAX and PyTorch.

Both sides then share the cores, the scheduling class and the moment.
"""

import importlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.network import network


def on_loopback(module, launch_options, **settings):
    """What `module.job(**settings)` returns in the first of two processes with their own cores."""
    return _run([["-n", "2", "--pin-cores", *launch_options]], [[]], "lo", module, settings)


def on_hosts(module, count, rate, **settings):
    """The same, with one process on each of `count` hosts whose links run at `rate`."""
    cores = sorted(os.sched_getaffinity(0))
    with network(count, rate) as hosts:
        common = ["--nnodes", str(count), "--coordinator", f"{hosts[0].address}:29500"]
        options = [[*common, "--node-rank", str(i), "--sched-batch"] for i in range(count)]
        prefixes = [
            [*host.prefix, "taskset", "--cpu-list", str(cores[i % len(cores)])]
            for i, host in enumerate(hosts)
        ]
        return _run(options, prefixes, "eth0", module, settings)


def bytes_on_link():
    """What this host has sent so far, by its interface's counter."""
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def _run(options, prefixes, interface, module, settings):
    on_cpus = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": interface}
    secret = {"DECENTJAX_SECRET": secrets.token_hex(16)}
    with tempfile.TemporaryDirectory() as folder:
        script = ["-m", "benchmarks.speed.jobs", module, json.dumps(settings), folder]
        launchers = [
            subprocess.Popen(
                [*prefix, sys.executable, "-m", "decentjax", "launch", *own, *script],
                env=os.environ | on_cpus | secret,
                stdout=sys.stderr,
            )
            for prefix, own in zip(prefixes, options, strict=True)
        ]
        codes = [launcher.wait() for launcher in launchers]
        if any(codes):
            sys.exit(f"The job of {module} failed.")
        return json.loads(Path(folder, "result").read_text())


def _work(module, settings, folder):
    import jax
    import torch.distributed

    import decentjax as dj
    from benchmarks.speed import peers

    dj.initialize()
    peers.join(Path(folder, "store").as_uri(), jax.process_index(), jax.process_count())
    result = importlib.import_module(module).job(**json.loads(settings))
    if jax.process_index() == 0:
        Path(folder, "result").write_text(json.dumps(result, default=list))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _work(*sys.argv[1:])

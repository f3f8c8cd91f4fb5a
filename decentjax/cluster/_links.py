"""Measure what a step costs: its gradient, the links between machines, and a codec."""

import itertools
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from decentjax.cluster._agree import from_processes_of
from decentjax.collectives import resolve
from decentjax.compression import Codec, blockwise
from decentjax.mixers import exact_mean
from decentjax.transforms import Plan, Task
from decentjax.workers import Workers, compiled_for_each, with_auto_mesh

#: Messages grow from this many entries, until one takes this many seconds.
_FIRST_MESSAGE, _LONG_ENOUGH = 2**12, 0.1
#: The next is sized to take twice that, but a short time is too noisy to go further than this by.
_MOST_GROWTH = 16
#: Neither a message nor a codec is tried on more entries than this.
_MOST_ENTRIES = 2**22
#: A gradient takes about so many forward passes. Compiling it only to time it would take long.
_PASSES = 3


class Costs(NamedTuple):
    """In seconds, at the slowest process."""

    gradient: float
    latency: float
    per_byte: float
    #: To encode and decode all that one device sends.
    codec: float

    def __str__(self) -> str:
        return (
            f"a gradient takes {1e3 * self.gradient:.3g} ms, and the links carry "
            f"{8e-6 / self.per_byte:,.1f} Mbit/s after {1e3 * self.latency:.3g} ms"
        )


def workers_a_machine(workers: Workers) -> int:
    """How many adjacent workers share fast links; 1 unless all machines have as many.

    Processes on a single host stand for machines, and in a single process each worker does.
    """
    placement, hosts = workers.placement, from_processes_of(workers, socket.gethostname())
    if not placement.spans_processes:
        return 1
    hosts = hosts if len(set(hosts)) > 1 else list(range(len(hosts)))
    along = workers.mesh.axis_names.index(placement.mesh_axis)
    groups = np.moveaxis(workers.mesh.devices, along, 0)
    places = [{hosts[device.process_index] for device in np.ravel(group)} for group in groups]
    runs = [len(list(run)) for _, run in itertools.groupby(places)]
    return runs[0] * placement.per_group if len(runs) > 1 and len(set(runs)) == 1 else 1


def measure(workers: Workers, task: Task, forward: Callable[[], Any]) -> Costs:
    """All processes get the same figures. `forward()` makes a forward pass on every worker."""
    workers = with_auto_mesh(workers)
    ones, entries = workers.replicate(np.float32(1)), max(sum(x.size for x in task.leaves), 1)

    def seconds(run: Callable[[], Any], times: int = 1) -> float:
        taken = []
        for _ in range(1 + times):  # The first compiles, and fills the link's buffers.
            began = time.perf_counter()
            jax.block_until_ready(run())
            taken.append(time.perf_counter() - began)
        return max(from_processes_of(workers, float(np.median(taken[1:]))))

    def on_array(fn: Callable[[jax.Array], jax.Array], size: int, times: int = 1) -> float:
        program = compiled_for_each(
            lambda one: fn(one * jnp.arange(size, dtype=jnp.float32)),
            workers.placement,
        )
        return seconds(lambda: program(ones), times)

    def mean(x: jax.Array) -> jax.Array:
        return exact_mean(x, resolve(), task.local_size)

    latency, size = on_array(mean, workers.size, 3), _FIRST_MESSAGE
    most = min(max(entries, _FIRST_MESSAGE), _MOST_ENTRIES)
    while (taken := on_array(mean, size) - latency) < _LONG_ENOUGH and size < most:
        size = min(int(size * 2 * _LONG_ENOUGH / max(taken, 2 * _LONG_ENOUGH / _MOST_GROWTH)), most)
    probe = Task((jax.ShapeDtypeStruct((size,), jnp.float32),), task.workers, task.local_size)
    per_byte = max(taken, 1e-6) / probe.bytes_per_step(Plan(local_size=task.local_size))
    own = entries / (task.local_size * workers.mesh.size / workers.placement.groups)
    codec = on_array(_there_and_back, most) * own / most
    return Costs(_PASSES * seconds(forward, 3), latency, per_byte, codec)


def _there_and_back(x: jax.Array) -> jax.Array:
    """This compressor stands for all of the plans': it is the quickest to compile."""
    codec = Codec(blockwise(4), x, sharded=False)
    return codec.decode(jax.lax.optimization_barrier(codec.encode(x)))

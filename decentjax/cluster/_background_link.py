"""What passes between the processes in one round of background averaging."""

import enum
import os
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from decentjax._trees import widen
from decentjax.cluster._agree import on_all
from decentjax.collectives import WORKERS, mean, mix
from decentjax.topology import Topology
from decentjax.workers import Workers

# A dead process is found by its heartbeat, not by this: a live one may take as long as it likes.
_PATIENCE_MS = 7 * 24 * 3600 * 1000


class Wish(enum.IntEnum):
    """Why a process comes to a round."""

    GO = 0
    STOP = 1
    FINISH = 2
    LEAVE = 3


class Link:
    """One device of each process, as a worker. All processes make the same calls, in order."""

    def __init__(self, topology: Topology | None) -> None:
        first = {device.process_index: device for device in reversed(jax.devices())}
        in_order = Mesh([first[process] for process in sorted(first)], (WORKERS,))
        self._workers = workers = Workers(mesh=in_order)
        self._device = first[jax.process_index()]
        self._rows = NamedSharding(workers.mesh, P(*workers.mesh.axis_names))
        self._barrier = _host_barrier()

        def correction(leaves: list[jax.Array], step: jax.Array) -> list[jax.Array]:
            wide = widen(leaves)
            mixed = mean(wide) if topology is None else mix(wide, topology, step)
            return jax.tree.map(jnp.subtract, mixed, wide)

        self._correction, self._mean = workers.map(correction), workers.map(mean)

    def meet(self, intent: Wish, signature: str = "") -> list[Wish]:
        """Wait for all processes, and learn their intents. Raises if they can't go on together."""
        # A collective that waits would hold up the training steps queued behind it on the device.
        # On a GPU it can still wait for the steps that a peer has queued before its own part.
        self._barrier(key="decentjax.background", timeout_ms=_PATIENCE_MS)
        answers = on_all(lambda: (intent, zlib.crc32(signature.encode())), self._gather)
        intents = [Wish(value) for value, _ in answers]
        if intent == Wish.LEAVE:
            return intents
        if Wish.LEAVE in intents:
            raise RuntimeError(
                f"Process {intents.index(Wish.LEAVE)} left background averaging: it failed, or "
                "ended without calling finish(params) or abort(params)."
            )
        if len({checksum for _, checksum in answers}) > 1:
            raise ValueError(
                "The processes differ in their parameters' names, shapes or dtypes, or in "
                "warmup_steps or topology. Background averaging needs the same on all."
            )
        if Wish.FINISH in intents and len(set(intents)) > 1:
            raise RuntimeError("Some processes called finish and others went on. All must call it.")
        return intents

    def _gather(self, row: np.ndarray) -> np.ndarray:
        """Over one device a process only, since the others are training meanwhile."""
        return self._workers.gather(self._workers.shard_local(row[None]))

    def stack(self, leaves: list[Any]) -> list[jax.Array]:
        """Make this process's `leaves` its row of arrays over all processes. Sends nothing."""
        # Moved to one device, an array of an explicit mesh would keep that mesh in its type.
        leaves = [np.asarray(x) if isinstance(x.sharding, NamedSharding) else x for x in leaves]
        rows = [jax.device_put(leaf, self._device)[None] for leaf in leaves]
        return [
            jax.make_array_from_single_device_arrays(
                (self._workers.size, *row.shape[1:]), self._rows, [row]
            )
            for row in jax.block_until_ready(rows)
        ]

    def mean(self, stacked: list[jax.Array]) -> list[jax.Array]:
        return _own_rows(self._mean(stacked))

    def correction(self, stacked: list[jax.Array], step: int) -> list[jax.Array]:
        """`Ws - s` for this process, in at least float32."""
        steps = self._workers.shard_local(np.array([step], np.int32))
        return _own_rows(self._correction(stacked, steps))


def _own_rows(stacked: list[jax.Array]) -> list[jax.Array]:
    return [leaf.addressable_data(0).squeeze(0) for leaf in jax.block_until_ready(stacked)]


def _host_barrier() -> Callable[..., None]:
    """The barrier of JAX's coordination service, which only Orbax makes public."""
    from orbax.checkpoint import multihost

    return multihost.get_barrier_sync_fn()


def warn_if_single_threaded() -> None:
    """XLA starts a thread for each core or device. A waiting collective holds one."""
    one_core = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1
    one_cpu = jax.default_backend() == "cpu" and jax.local_device_count() == 1
    if one_core and one_cpu and "PJRT_NPROC" not in os.environ:
        warnings.warn(
            "This process has one core, so XLA has one thread, and training will stall during each "
            "background exchange. Set PJRT_NPROC=2 in the environment before JAX starts.",
            stacklevel=3,
        )

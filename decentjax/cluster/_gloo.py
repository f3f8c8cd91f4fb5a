"""The connections of Gloo, JAX's transport between CPUs: open them early, and hang up at exit."""

import contextlib
import dataclasses
import functools
import os
import socket
import stat
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax

from decentjax._checks import warn
from decentjax.cluster._address import LOOPBACK

_NAME_BYTES = 80


def warn_of_loopback_name() -> None:
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        if (ip := socket.gethostbyname(name)).startswith("127."):
            warn(
                f"This host's name, {name}, resolves to {ip}, and that is where CPU collectives "
                "will tell other hosts to connect. In /etc/hosts, give the name an address that "
                "they can reach."
            )


@contextlib.contextmanager
def listening_on_loopback() -> Iterator[None]:
    """For a backend that starts within. Gloo would listen at the address of the host's name.

    JAX has no setting for that, so this hands the address to the private function that makes Gloo.
    """
    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(make, hostname=LOOPBACK)
    try:
        yield
    finally:
        _jax.make_gloo_tcp_collectives = make


def listeners() -> set[str]:
    """The addresses at which this process listens."""
    found = set()
    for sock in _tcp_sockets():
        with contextlib.suppress(OSError):
            if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.add(_name(sock.getsockname()))
    return found


def connect(other_listeners: set[str]) -> "Connections":
    """Open Gloo's connections now, while the processes are in step.

    A group of devices connects at its first collective and allows 30 s for that, whatever the
    settings. Afterwards a peer may be half an hour late. So run a sum over the usual groups: all
    devices, and the k-th of every process.

    `other_listeners` are those from before the backend started. The one that is new is Gloo's.
    """
    devices = jax.devices()
    by_process = [[d for d in devices if d.process_index == p] for p in range(jax.process_count())]
    for group in dict.fromkeys([tuple(devices), *zip(*by_process, strict=False)]):
        everywhere = NamedSharding(Mesh(np.array(group), "devices"), PartitionSpec())
        jax.jit(lambda x: x.sum(), out_shardings=everywhere)(_ones(group)).block_until_ready()

    new = listeners() - other_listeners
    own = new.pop() if len(new) == 1 else ""
    rows = multihost_utils.process_allgather(np.frombuffer(own.ljust(_NAME_BYTES).encode(), "u1"))
    return Connections(frozenset(row.tobytes().decode().strip() for row in rows))


@dataclasses.dataclass(frozen=True)
class Connections:
    """Gloo's connections, which are those with a process's listener at one end."""

    ends: frozenset[str]

    @property
    def span_hosts(self) -> bool:
        return len({end.split()[0] for end in self.ends if end}) > 1

    def after_queued_work(self) -> list[jax.Array]:
        """Arrays that are ready once all is done that this thread has started, awaited or not.

        XLA keeps an order among programs over several local devices, and one on each device. It
        lets tiny programs jump the queue, so these are not tiny.
        """
        local = jax.local_devices()
        groups = dict.fromkeys([tuple(local), *zip(local)])
        return [jax.jit(lambda x: x + 1)(_ones(group, 10_000)) for group in groups]

    def hang_up(self, after: list[jax.Array]) -> None:
        """Close them all, so that a peer's collective with this process fails at once.

        JAX has no call for this. It keeps them until the process is gone, and the process has to
        stay for the others, or their coordinator would take it for dead.
        """
        with contextlib.suppress(RuntimeError):  # Work that has failed is over too.
            jax.block_until_ready(after)
        for sock in _tcp_sockets():
            with contextlib.suppress(OSError):
                if {_name(sock.getsockname()), _name(sock.getpeername())} & self.ends:
                    sock.shutdown(socket.SHUT_WR)


def _ones(devices: Sequence[Any], each: int = 1) -> jax.Array:
    sharding = NamedSharding(Mesh(np.array(devices), "devices"), PartitionSpec("devices"))
    shape = (len(devices) * each,)
    return jax.make_array_from_callback(shape, sharding, lambda _: np.ones(each, np.float32))


def _name(address: tuple[Any, ...]) -> str:
    return f"{address[0]} {address[1]}"


def _tcp_sockets() -> Iterator[socket.socket]:
    """Each of this process's TCP sockets, borrowed until the next."""
    for fd in map(int, os.listdir("/dev/fd")):
        try:
            if not stat.S_ISSOCK(os.fstat(fd).st_mode):
                continue
            blocks = os.get_blocking(fd)
            sock = socket.socket(fileno=fd)
        except OSError:
            continue
        try:
            if blocks and socket.getdefaulttimeout() is not None:  # Then wrapping changed the mode.
                sock.setblocking(True)
            if sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type == socket.SOCK_STREAM:
                yield sock
        finally:
            sock.detach()

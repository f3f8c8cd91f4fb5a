"""Several hosts on one Linux machine, as network namespaces joined by a bridge.

    with network(2, rate="100mbit") as hosts:
        subprocess.run([*hosts[0].prefix, "python", "server.py", hosts[0].address])
        print(hosts[0].bytes_sent())

It needs root and iproute2. The bridge has a namespace of its own, so the machine's real network
is neither changed nor reachable.
"""

import collections
import concurrent.futures
import contextlib
import ctypes
import dataclasses
import fcntl
import functools
import json
import os
import secrets
import select
import shutil
import signal
import struct
import subprocess
import threading
import time

_TUNSETIFF, _PLAIN_TAP = 0x400454CA, 0x1002
_USUAL_QUEUE = ["burst", "32kb", "latency", "50ms"]


@dataclasses.dataclass(frozen=True)
class Host:
    """One namespace, with the interface `eth0` plugged into `port` of the switch."""

    namespace: str
    address: str
    switch: str
    port: str

    @property
    def prefix(self):
        """Put this before a command to run it on the host. The command keeps the process id.

        Gloo advertises the address of the host's name, so each host is named after its address.
        """
        rename = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.address]
        return ["ip", "netns", "exec", self.namespace, *rename]

    def bytes_sent(self):
        """What the host has put on its link so far, headers included and loopback left out."""
        return self._counters()["tx"]["bytes"]

    def bytes_received(self):
        return self._counters()["rx"]["bytes"]

    def cut(self):
        """Drop every packet to and from the host without telling anyone, as a dead switch does."""
        _ip(self.switch, "link", "set", self.port, "nomaster")

    def mend(self):
        _ip(self.switch, "link", "set", self.port, "master", "bridge0")

    def _counters(self):
        [link] = json.loads(_ip(self.namespace, "-json", "-stats", "link", "show", "eth0"))
        return link["stats64"]


@contextlib.contextmanager
def network(count, rate=None, round_trip=None):
    """Yield a list of `count` hosts. On the way out, remove them and whatever still runs on them.

    `rate`, in tc's words ("100mbit", "1gbit"), limits each host's link in both directions. It may
    be a list with a rate or None for each. With a `round_trip`, in seconds, a thread of this
    process holds each packet back, since not every kernel can. To spare that thread work, packets
    then have 9,000 bytes, unless all limits are of 1 Mbit/s.
    """
    if not 1 <= count <= 254:
        raise ValueError(f"A network has 1 to 254 hosts, got {count}.")
    name = f"decentjax-{os.getpid()}-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(_namespace(f"{name}-switch"))
        _ip(switch, "link", "add", "bridge0", "up", "type", "bridge")
        hosts, wires, rates = [], {}, rate if isinstance(rate, list) else [rate] * count
        # On so slow a link, a whole message would fit in the usual burst, and pass at once.
        is_crawling = set(rates) - {None} == {"1mbit"}
        packet = 1500 if is_crawling else 9000
        queue = ["burst", "3kb", "limit", "64kb"] if is_crawling else _USUAL_QUEUE
        for index, rate in enumerate(rates):
            namespace = stack.enter_context(_namespace(f"{name}-{index}"))
            host = Host(namespace, f"10.77.0.{index + 1}", switch, f"port{index}")
            if round_trip is None:
                peer = ["peer", "name", "eth0", "netns", namespace]
                _ip(switch, "link", "add", host.port, "type", "veth", *peer)
            else:
                ends = (
                    _tap(stack, namespace, "eth0", packet),
                    _tap(stack, switch, host.port, packet),
                )
                wires |= dict([ends, ends[::-1]])
            _ip(switch, "link", "set", host.port, "master", "bridge0", "up")
            _ip(namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
            _ip(namespace, "link", "set", "eth0", "up")
            _ip(namespace, "link", "set", "lo", "up")
            if rate is not None:
                bucket = ["root", "tbf", "rate", rate, *queue]
                _run("tc", "-n", namespace, "qdisc", "add", "dev", "eth0", *bucket)
                _run("tc", "-n", switch, "qdisc", "add", "dev", host.port, *bucket)
            hosts.append(host)
        if wires:
            stop = threading.Event()
            thread = threading.Thread(target=_relay, args=(wires, round_trip / 4, stop))
            thread.start()
            stack.callback(lambda: (stop.set(), thread.join()))
        yield hosts


def enter(namespace):
    """Move this thread, and all that it starts from now on, into a host's namespace."""
    with open(f"/run/netns/{namespace}") as file:
        if ctypes.CDLL(None).setns(file.fileno(), 0):
            raise OSError(f"Can't enter {namespace}.")


def _tap(stack, namespace, name, packet):
    """An interface whose other end is the file descriptor returned."""

    def make():
        enter(namespace)
        descriptor = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _PLAIN_TAP))
        return descriptor

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        descriptor = pool.submit(make).result()
    stack.callback(os.close, descriptor)
    _ip(namespace, "link", "set", name, "mtu", str(packet))
    return descriptor


def _relay(wires, delay, stop):
    held = collections.deque()
    while not stop.is_set():
        wait = max(held[0][0] - time.monotonic(), 0) if held else 0.1
        for end in select.select(list(wires), [], [], wait)[0]:
            held.append((time.monotonic() + delay, wires[end], os.read(end, 2**14)))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


@functools.cache
def unavailable():
    """Why `network` cannot work on this machine, or None if it can."""
    for tool in ("ip", "tc", "unshare", "hostname"):
        if shutil.which(tool) is None:
            return f"network namespaces need the program {tool}"
    if os.geteuid() != 0:
        return "network namespaces need root"
    try:
        with network(1) as [host]:
            _run(*host.prefix, "true")
    except RuntimeError as error:
        return f"network namespaces do not work here: {error}"
    return None


@contextlib.contextmanager
def _namespace(name):
    _run("ip", "netns", "add", name)
    try:
        yield name
    finally:
        try:
            for pid in set(_run("ip", "netns", "pids", name).split()) - {str(os.getpid())}:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        finally:
            _run("ip", "netns", "delete", name)


def _ip(namespace, *arguments):
    return _run("ip", "-n", namespace, *arguments)


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed: {result.stderr.strip()}")
    return result.stdout

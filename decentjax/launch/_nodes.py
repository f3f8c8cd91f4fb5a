"""How the launchers of one job agree to start, stop and restart. No training data passes here.

For each attempt the other nodes connect to node 0 and exchange lines of JSON, `[kind, value]`.
First each side proves that it has the job's secret, by a keyed hash of the other's challenge:
`challenge`, `hello`, `welcome`, `ready`. Node 0 then says `start` or `refuse`, and `ping` flows
both ways until the attempt ends.
"""

import contextlib
import hmac
import json
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from decentjax.cluster import Address
from decentjax.launch._processes import say

#: The variable that holds the secret. Unlike an argument, other users can't read it.
SECRET = "DECENTJAX_SECRET"
_LONGEST_LINE = 1 << 24


class Link:
    """A connection to the launcher of another node."""

    def __init__(self, sock: socket.socket, host: str) -> None:
        self.socket = sock
        self.host = host
        self._lines = sock.makefile("rb")
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._reader: threading.Thread | None = None

    def send(self, kind: str, value: Any = None) -> None:
        # Whoever receives on this link notices that it is broken.
        with self._lock, contextlib.suppress(OSError):
            self.socket.sendall(json.dumps([kind, value]).encode() + b"\n")

    def receive(self) -> tuple[str, Any]:
        try:
            kind, value = json.loads(self._lines.readline(_LONGEST_LINE))
        except (ValueError, TypeError, RecursionError):
            raise ConnectionError from None
        return kind, value

    def readable(self, timeout: float = 0) -> bool:
        return bool(select.select([self.socket], [], [], timeout)[0])

    def listen(self, timeout: float, deliver: Callable[[str, Any], None]) -> None:
        """Deliver each message from now on, and at last `("lost", reason)`."""

        def read() -> None:
            try:
                while True:
                    deliver(*self.receive())
            except TimeoutError:
                deliver("lost", f"silent for {timeout:g} s, so the link is cut or the host is down")
            except OSError:
                deliver("lost", "the connection closed, so its launcher or the link has died")

        def ping() -> None:
            while not self._closed.wait(min(1, timeout / 5)):
                self.send("ping")

        self.socket.settimeout(timeout)
        self._reader = threading.Thread(target=read, daemon=True)
        self._reader.start()
        threading.Thread(target=ping, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._reader:
            # Let the other end close too: a reset could discard our last message.
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
            self._reader.join(1)
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
            self._reader.join()
        self._lines.close()
        self.socket.close()


def gather(
    address: Address,
    nnodes: int,
    shared: Mapping[str, Any],
    secret: bytes,
    timeout: float,
    check: Callable[[], None],
) -> tuple[dict[int, Link], int]:
    """On node 0, wait for the other nodes. Return their links and their highest restart count.

    `shared` holds the options that must be the same everywhere. `check` raises to give up.
    """
    links: dict[int, Link] = {}
    restarts = 0
    deadline = time.monotonic() + timeout
    try:
        with address.bind() as server:
            server.listen(socket.SOMAXCONN)
            server.settimeout(0.1)
            while len(links) < nnodes - 1:
                check()
                if time.monotonic() > deadline:
                    missing = ", ".join(str(n) for n in range(1, nnodes) if n not in links)
                    raise TimeoutError(
                        f"Node {missing} did not reach the coordinator at {address} within "
                        f"{timeout:g} s. Start the same command on every node, each with its own "
                        "--node-rank."
                    )
                greeting = _accept(server, secret)
                for node in [node for node, link in links.items() if link.readable()]:
                    links.pop(node).close()  # A waiting node says nothing, so this one has left.
                if greeting is None:
                    continue
                link, hello = greeting
                if problem := _problem(hello, shared, links):
                    link.send("refuse", problem)
                    link.close()
                    raise ConnectionError(problem)
                links[hello["node"]] = link
                restarts = max(restarts, hello["restarts"])
    except BaseException as error:
        for link in links.values():
            link.send("refuse", str(error))
            link.close()
        raise
    return links, restarts


def join(
    address: Address,
    hello: Mapping[str, Any],
    secret: bytes,
    timeout: float,
    check: Callable[[], None],
) -> tuple[Link, Any]:
    """On any other node, wait for node 0's `start`. Return the link and that message's value."""
    link, challenge = Link(address.connect(timeout, check), address.host), secrets.token_hex(16)
    # Node 0 began to wait before we did, so its better-informed time-out comes first.
    deadline = time.monotonic() + timeout + 1

    def expect(wanted: str) -> Any:
        while not link.readable(0.1) and time.monotonic() < deadline:
            check()
        try:
            link.socket.settimeout(1)
            kind, value = link.receive()
        except OSError:
            raise ConnectionError(
                f"The coordinator at {address} took the connection but did not start the job. "
                "Check that node 0's launcher is running, and not another program on that port."
            ) from None
        if kind != wanted:
            raise ConnectionError(f"Node 0 gave up: {value}")
        return value

    try:
        link.send("hello", [hello, challenge, _proof(secret, "hello", expect("challenge"), hello)])
        if not _is_proof(expect("welcome"), secret, "welcome", challenge):
            raise ConnectionError(f"The launcher at {address} lacks this job's {SECRET}.")
        link.send("ready")
        return link, expect("start")
    except BaseException:
        link.close()
        raise


def _proof(secret: bytes, *message: Any) -> str:
    return hmac.new(secret, json.dumps(message).encode(), "sha256").hexdigest()


def _is_proof(given: Any, secret: bytes, *message: Any) -> bool:
    return hmac.compare_digest(ascii(given), ascii(_proof(secret, *message)))


def _accept(server: socket.socket, secret: bytes) -> tuple[Link, dict[str, Any]] | None:
    """The next launcher of this job that calls, if any. Other callers are dropped."""
    try:
        sock, peer = server.accept()
    except (TimeoutError, ConnectionError):
        return None
    sock.settimeout(10)
    link, challenge = Link(sock, peer[0].removeprefix("::ffff:")), secrets.token_hex(16)
    link.send("challenge", challenge)
    with contextlib.suppress(OSError):
        match link.receive():
            case "hello", [hello, theirs, proof] if _is_proof(
                proof, secret, "hello", challenge, hello
            ):
                link.send("welcome", _proof(secret, "welcome", theirs))
                if link.receive()[0] == "ready":
                    return link, hello
            case "hello", _:
                say(f"refused a launcher at {link.host}, which lacks this job's {SECRET}")
                link.send("refuse", f"it has another {SECRET} than this node, and refuses it.")
    link.close()
    return None


def _problem(
    hello: Mapping[str, Any], shared: Mapping[str, Any], links: Mapping[int, Link]
) -> str | None:
    node = hello["node"]
    for option, ours in shared.items():
        if (theirs := hello["shared"].get(option)) != ours:
            return (
                f"{option} is {theirs} on node {node} but {ours} on node 0. "
                "It must be the same on every node."
            )
    if node in links:
        return f"Two launchers have --node-rank {node}. Give each node its own."
    return None

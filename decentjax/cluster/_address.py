"""The coordinator's address: reading it, listening on it and waiting for it."""

import contextlib
import ipaddress
import re
import socket
import time
from collections.abc import Callable
from typing import NamedTuple, Self

from decentjax._urls import without_secrets

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        pattern = r"(?:\[([0-9a-fA-F:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?)):([0-9]{1,5})"
        match = re.fullmatch(pattern, text) if isinstance(text, str) else None
        if not match or not 0 < int(match[3]) < 65536:
            raise ValueError(
                f"The coordinator must be HOST:PORT, such as 10.0.0.1:29500 or [fd00::1]:29500, "
                f"with a port from 1 to 65535; got {without_secrets(repr(text))}."
            )
        host = match[1] or match[2]
        return cls(LOOPBACK if host == "localhost" else host, int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return self.host.startswith("127.") or self.host == "::1"

    @property
    def listening(self) -> "Address":
        """Where to bind: at an IP address, or everywhere for a name.

        A name may mean one interface to its own host and another to the rest.
        """
        try:
            ipaddress.ip_address(self.host)
        except ValueError:
            return self._replace(host="::" if socket.has_dualstack_ipv6() else "0.0.0.0")
        return self

    def bind(self) -> socket.socket:
        """A socket that is bound here and does not yet listen."""
        local = self.listening
        sock = socket.socket(socket.AF_INET6 if ":" in local.host else socket.AF_INET)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if local.host == "::":
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            sock.bind(local)
        except OSError as error:
            sock.close()
            raise ConnectionError(
                f"Cannot listen on the coordinator's address {self}: {error.strerror}. It must be "
                "an address of the host that runs process 0, with a port that nothing else uses."
            ) from None
        return sock

    def connect(self, timeout: float, check: Callable[[], None] = lambda: None) -> socket.socket:
        """Try to connect for `timeout` seconds, calling `check` between tries."""
        deadline = time.monotonic() + timeout
        while True:
            check()
            try:
                sock = socket.create_connection(self, timeout=min(timeout, 5))
            except OSError as error:
                reason = error.strerror or str(error)
            else:
                # Tried often enough, a local port that nobody listens on connects to itself.
                with contextlib.suppress(OSError):
                    if sock.getsockname() != sock.getpeername():
                        return sock
                sock.close()
                reason = "Connection refused"
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Could not reach the coordinator at {self} within {timeout:g} s ({reason}). "
                    "Check that this is the address of the host that runs process 0, that the job "
                    "has started there, and that no firewall is in the way."
                )
            time.sleep(0.1)

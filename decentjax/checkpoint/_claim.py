"""One job writes to a directory at a time.

The job keeps a file there and rewrites it every few seconds, which works wherever checkpoints do.
A claim that has gone still is taken over. Should its job wake up, it finds that it may not commit.
"""

import contextlib
import functools
import hashlib
import os
import re
import secrets
import socket
import threading
import weakref
from collections.abc import Callable

from decentjax.checkpoint._store import Store, writing
from decentjax.cluster import Heartbeat, is_beating

_BEAT, _SILENCE = 2.0, 15.0  # seconds
_NAME = re.compile(r"\.claim-(\w+)-([0-9]{1,9})-\w+")

_claims: dict[Store, "Claim"] = {}
_lock = threading.RLock()  # A collected owner lets go wherever the collector happens to run.


class Claim:
    """This process's right to write to `directory`, which all its `Checkpoints` share."""

    def __init__(self, directory: Store) -> None:
        self.directory, self._pid = directory, os.getpid()
        self.name = f".claim-{_machine()}-{self._pid}-{secrets.token_hex(4)}"
        self._holders = 0
        self._outwait_others()
        with writing(directory):
            # Try now all that a save will do, some of which a mounted bucket may refuse.
            directory.write(self.name, b"")
            directory.delete(self.name)
            directory.write(self.name, b"")
            directory.write(self.name, b"0")
        if self._others():  # Another job has started at the same moment.
            directory.delete(self.name)
            raise self._refusal()
        self._heartbeat = Heartbeat(self._renew, _BEAT)

    def is_held(self) -> bool:
        return self._pid == os.getpid() and self.directory.read(self.name) is not None

    def _others(self) -> list[str]:
        return [n for n in self.directory.names() if _NAME.fullmatch(n) and n != self.name]

    def _outwait_others(self) -> None:
        others = self._others()
        for name in others:
            read = functools.partial(self.directory.read, name)
            if not _has_ended(name) and is_beating(read, _SILENCE, _BEAT / 8):
                raise self._refusal()
        for name in others:
            self.directory.delete(name)

    def _refusal(self) -> ValueError:
        return ValueError(
            f"Another job is saving checkpoints in {self.directory}. Wait for it to end, or use "
            "another folder."
        )

    def _renew(self) -> bool:
        with contextlib.suppress(OSError):  # If the trouble lasts, the next save reports it.
            if not self.is_held():
                return False
            self.directory.write(self.name, secrets.token_hex(4).encode())
        return True

    def _let_go(self) -> None:
        with _lock:
            self._holders -= 1
            if self._holders or self._pid != os.getpid():
                return
            if _claims.get(self.directory) is self:
                del _claims[self.directory]
            self._heartbeat.stop()
            with contextlib.suppress(OSError):
                self.directory.delete(self.name)


def hold(directory: Store, owner: object) -> tuple[Claim, Callable[[], object]]:
    """Claim `directory` until the returned function is called, or `owner` is no more."""
    with _lock:
        claim = _claims.get(directory)
        if claim is not None:
            claim._holders += 1  # First, so that no collection can end it meanwhile.
            let_go = weakref.finalize(owner, claim._let_go)
            if claim.is_held():
                return claim, let_go
            let_go()
        claim = _claims[directory] = Claim(directory)
        claim._holders += 1
        return claim, weakref.finalize(owner, claim._let_go)


def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        marks += [boot.read(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:12]


def _has_ended(name: str) -> bool:
    """Whether the claim is surely no live job's, so that a restart needn't wait."""
    _, machine, pid, _ = name.split("-")
    if machine != _machine() or os.name != "posix":
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return int(pid) == os.getpid()  # It came with a copy of a folder.

"""Hold something in a store by rewriting a file, and tell whether another holder still does.

Checkpoints hold their folder this way, and islands their names.
"""

import threading
import time
from collections.abc import Callable
from typing import Any


class Heartbeat:
    """Calls `renew` every so many seconds, in a thread, until it returns False or is stopped."""

    def __init__(self, renew: Callable[[], bool], seconds: float) -> None:
        self.stopped = threading.Event()

        def beat() -> None:
            while not self.stopped.wait(seconds) and renew():
                pass

        self._thread = threading.Thread(target=beat, name="decentjax-heartbeat", daemon=True)
        self._thread.start()

    def stop(self, timeout: float | None = None) -> None:
        """End the beats, and wait up to `timeout` seconds for one that is under way."""
        self.stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)


def is_beating(read: Callable[[], Any], silence: float, poll: float) -> bool:
    """Whether what `read` gives changes within `silence` seconds. None means that it is gone.

    This watches the file, since the clocks of two hosts can't be compared.
    """
    first = now = read()
    deadline = time.monotonic() + silence
    while now is not None and now == first and time.monotonic() < deadline:
        time.sleep(poll)
        now = read()
    return now is not None and now != first

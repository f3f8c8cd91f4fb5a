"""Let all processes learn of a SIGTERM at the same step."""

import signal
import threading
from typing import Any, Self

from decentjax.cluster._agree import on_all


class SigtermNotice:
    """Within `with`, SIGTERM is only noted, so that a loop can save and stop in its own time.

    Your own handler is set aside meanwhile. Python gives signals to the main thread only, so in
    another thread nothing is noted.

    Attributes:
      received: whether this process has had the signal.

    >>> import signal
    >>> with dj.SigtermNotice() as notice:
    ...     for step in range(100):
    ...         if step == 3:
    ...             signal.raise_signal(signal.SIGTERM)
    ...         if notice.arrived():
    ...             break
    >>> step
    3
    """

    def __init__(self) -> None:
        self.received = False
        self._previous: list[Any] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "received", True))
            self._previous.append(signal.SIG_DFL if previous is None else previous)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous:
            signal.signal(signal.SIGTERM, self._previous.pop())

    def arrived(self) -> bool:
        """Whether any process has had the signal. All must ask at the same step.

        With several processes this waits for all of them, so ask every so many steps.
        """
        return any(on_all(lambda: self.received))

"""Work in other threads. An executor would refuse it once the main thread has ended."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from decentjax._buckets import StoreError

_AT_ONCE = 8


def in_background(work: Callable[..., Any], *arguments: Any) -> futures.Future[Any]:
    future: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def side_by_side(work: Callable[[Any], Any], items: Sequence[Any]) -> list[futures.Future[Any]]:
    """`work` on each item, a few at a time, to hide the store's latency. All are done on return."""
    done: list[futures.Future[Any]] = []
    for start in range(0, len(items), _AT_ONCE):
        done += [in_background(work, item) for item in items[start : start + _AT_ONCE]]
        futures.wait(done)
    return done


def quietly(request: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    """A request that nothing depends on, so that it may fail."""
    with contextlib.suppress(StoreError):
        request(*arguments, **options)

"""Let all processes learn each other's results and errors, so that they act alike."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from decentjax._checks import CorruptError
from decentjax.workers import Workers

#: Where processes fail differently, all raise the kind that comes first here. So an error that
#: ends the job wins over one that only makes it fall back to an older checkpoint.
_KINDS = (RuntimeError, OSError, TypeError, ValueError, CorruptError)
#: Small, since `fit` agrees on something every second, over links that may be slow.
_PAGE = 128

#: Takes an array of this process, and gives a row for each process.
Gather = Callable[[np.ndarray], np.ndarray]


def _over_all_devices(row: np.ndarray) -> np.ndarray:
    with jax.set_mesh(None):  # A mesh that the user has made current would clash.
        return multihost_utils.process_allgather(row)


def on_all(action: Callable[[], Any], gather: Gather = _over_all_devices) -> list[Any]:
    """Run `action` on every process, and return each one's JSON result. If any raises, all do."""
    if jax.process_count() == 1:
        return [action()]
    failure = None
    try:
        report = {"result": action()}
    except Exception as error:
        failure = error
        kind = max((i for i, k in enumerate(_KINDS) if isinstance(error, k)), default=0)
        report = {"kind": kind, "message": str(error)}
    reports = _exchange(report, gather)
    failed = [(r["kind"], process) for process, r in enumerate(reports) if "kind" in r]
    if not failed:
        return [r["result"] for r in reports]
    kind, process = min(failed)
    if failure is not None and report["kind"] == kind:
        raise failure
    raise _KINDS[kind](f"(process {process}) {reports[process]['message']}")


def on_first(action: Callable[[], Any]) -> Any:
    """Like `on_all`, but only process 0 acts."""
    return on_all(action if jax.process_index() == 0 else lambda: None)[0]


def from_processes_of(workers: Workers, value: Any) -> list[Any]:
    """The JSON `value` of each process that holds some of these workers."""
    return on_all(lambda: value) if workers.placement.spans_processes else [value]


def _exchange(report: Any, gather: Gather) -> list[Any]:
    """Each report follows its length. If all fit in a page, as most do, one exchange is enough."""
    text, size = json.dumps(report).encode(), _PAGE
    message = len(text).to_bytes(8, "little") + text
    while True:
        sent = np.frombuffer(message.ljust(size)[:size], np.uint8)
        rows = [row.tobytes() for row in gather(sent)]
        longest = 8 + max(int.from_bytes(row[:8], "little") for row in rows)
        if longest <= size:
            return [json.loads(row[8:]) for row in rows]
        size = _PAGE << (longest // _PAGE).bit_length()  # Few sizes, few compilations.

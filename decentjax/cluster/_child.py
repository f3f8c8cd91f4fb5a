"""What each launched process runs: the user's script, and a report of how it ended.

A failed JAX process does not exit: it waits for its peers, while they wait for it. So the launcher
is told through a pipe, before the interpreter begins to shut down.

This file is run by its path and imports only the standard library, so that the script still gets
to set environment variables before JAX is imported.
"""

import contextlib
import importlib.util
import json
import os
import pkgutil
import sys
import traceback
import types
from pathlib import Path
from typing import Any

SCRIPT = __file__
JOINING = "joining"  # In the place of an exit status: the process has begun to wait for the others.
_PIPE = "DECENTJAX_REPORT"


def report(status: int | str, text: str = "") -> None:
    """Tell the launcher, if it started this very process: a fork speaks only for itself."""
    pid, _, fd = os.environ.get(_PIPE, "").partition(" ")
    if pid == str(os.getpid()):
        with contextlib.suppress(OSError), open(int(fd), "w", closefd=False) as pipe:
            print(json.dumps([status, text]), file=pipe)


def exit_status(code: Any) -> int:
    """The status with which the interpreter exits on `SystemExit(code)`."""
    if code is None:
        return 0
    return code % 256 if isinstance(code, int) else 1


def _run(module: bool) -> None:
    """Unlike `runpy`, this leaves the script as `__main__` after its last line.

    So its threads and exit handlers can still pickle its classes, and its open files get closed.
    """
    target, path = sys.argv[0], os.path.abspath(sys.argv[0])
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if module else os.path.dirname(os.path.realpath(target))
    if module:
        main, code = _found(target, importlib.util.find_spec)
        sys.argv[0] = main.__file__ or target
    elif archive := pkgutil.get_importer(path):  # A folder or a zip file.
        sys.path.insert(0, path)
        main, code = _found("__main__", archive.find_spec)
    else:
        main, code = types.ModuleType("__main__"), compile(Path(path).read_bytes(), path, "exec")
        main.__file__ = path
    main.__name__, sys.modules["__main__"] = "__main__", main
    exec(code, vars(main))


def _found(name: str, find_spec: Any) -> tuple[types.ModuleType, types.CodeType]:
    """An empty module, and its code. For a package, those of its `__main__`."""
    if (spec := find_spec(name)) is None:
        raise ModuleNotFoundError(f"No module named {name}")
    if spec.submodule_search_locations is not None:
        return _found(f"{name}.__main__", find_spec)
    return importlib.util.module_from_spec(spec), spec.loader.get_code(spec.name)


def _main() -> None:
    settings = json.loads(sys.argv[1])
    del sys.argv[:2]
    os.set_inheritable(settings["report"], False)
    # Threads inherit both of these, and there are none yet.
    if settings["cores"]:
        os.sched_setaffinity(0, settings["cores"])
    if settings["sched_batch"]:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ[_PIPE] = f"{os.getpid()} {settings['report']}"
    try:
        _run(settings["module"])
    except SystemExit as stop:
        report(exit_status(stop.code), "" if isinstance(stop.code, int) else str(stop.code))
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == _main.__code__.co_filename:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        report(status, "".join(traceback.format_exception(error)))
        sys.exit(status)
    report(0)


if __name__ == "__main__":
    _main()

"""The folder in which JAX keeps compiled programs for a job's next start."""

import os
import time
from pathlib import Path

_MOST_BYTES, _MOST_SECONDS = 2 * 2**30, 30 * 24 * 3600


def private_cache() -> Path | None:
    """The folder, pruned and closed to other users, or None if it can't be.

    A program holds the arrays that its function closed over, which may be training data.
    """
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "decentjax")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        if folder.stat().st_uid != os.getuid():
            return None
        files = {path: path.stat() for path in folder.glob("*-cache")}
        last_use = {path: max(status.st_atime, status.st_mtime) for path, status in files.items()}
        size = 0
        for path in sorted(files, key=last_use.__getitem__, reverse=True):
            size += files[path].st_size
            if size > _MOST_BYTES or last_use[path] < time.time() - _MOST_SECONDS:
                path.unlink(missing_ok=True)
    except OSError:
        return None
    return folder

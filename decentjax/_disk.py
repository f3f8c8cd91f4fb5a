"""Write files that outlast a power cut."""

import os
from pathlib import Path
from typing import Any


def write_synced(path: Path, data: Any) -> None:
    """The file's name is safe only once its folder is synced too."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path | str) -> None:
    if os.name == "posix":  # Windows can't open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

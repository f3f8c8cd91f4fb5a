"""The names in a checkpoint directory, and the marks that keep it whole through any kill.

A folder counts unless a mark stands beside it. It is marked before it is written and before it is
deleted, so one file's coming or going makes or unmakes a checkpoint. A folder of frozen
weights needs no mark: it is whole before a checkpoint names it, and is deleted once none does.
"""

import contextlib
import re
import secrets
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from decentjax._checks import CorruptError
from decentjax.checkpoint import _manifest as manifests
from decentjax.checkpoint._old_formats import LEFT_OVER
from decentjax.checkpoint._store import Store

UNFINISHED, CORRUPT = ".unfinished", ".corrupt"
_OURS = re.compile(r"decentjax-([0-9]{8,})(?:-([1-9][0-9]*))?(\.[a-z]+)?")
_FROZEN = re.compile(r"frozen-[0-9a-f]{16}")
# Claims, and what file systems and everyday tools leave in any folder.
_HARMLESS = re.compile(
    r"\.claim-.*|lost\+found|\.DS_Store|\._.*|\.nfs\w+|\.git(ignore|keep|attributes)"
    r"|\.ipynb_checkpoints"
)

T = TypeVar("T")


class Entry(NamedTuple):
    """A folder or mark of ours. A step that is saved again gets the next `copy`."""

    step: int
    copy: int = 0
    suffix: str = ""

    @property
    def name(self) -> str:
        copy = f"-{self.copy}" if self.copy else ""
        return f"decentjax-{self.step:08d}{copy}{self.suffix}"


def scan(directory: Store, *, strict: bool = True) -> list[Entry]:
    """All our entries, newest first. If `strict`, refuses a directory that holds anything else."""
    entries, foreign = [], []
    for name, is_file in sorted(directory.names().items()):
        match = _OURS.fullmatch(name)
        entry = match and Entry(int(match[1]), int(match[2] or 0), match[3] or "")
        suffixes = (UNFINISHED, CORRUPT) if is_file else ("", CORRUPT, *LEFT_OVER)
        if entry and entry.name == name and entry.suffix in suffixes:
            entries.append(entry)
        elif not (_HARMLESS.fullmatch(name) or _FROZEN.fullmatch(name)):
            foreign.append(name)
    if foreign and strict:
        names = ", ".join(map(repr, foreign[:3])) + (", ..." if len(foreign) > 3 else "")
        raise ValueError(
            f"{directory} holds files that are not decentjax checkpoints: {names}. "
            "Give checkpoints a folder of their own."
        )
    return sorted(entries, reverse=True)


def complete(entries: list[Entry]) -> list[Entry]:
    marked = {entry[:2] for entry in entries if entry.suffix in (UNFINISHED, CORRUPT)}
    return [entry for entry in entries if not entry.suffix and entry[:2] not in marked]


def begin(directory: Store, step: int) -> Entry:
    """Mark an entry for `step` that sorts after every earlier save of it."""
    sweep(directory)
    entry = Entry(step, 1 + max((e.copy for e in scan(directory) if e.step == step), default=-1))
    directory.write(entry.name + UNFINISHED, b"")
    return entry


def new_frozen_name() -> str:
    return f"frozen-{secrets.token_hex(8)}"


def commit(directory: Store, entry: Entry, corrupt: set[Entry], keep: int) -> None:
    """Make `entry` a checkpoint, and only then retire others."""
    (directory / entry.name).flush()
    directory.delete(entry.name + UNFINISHED)
    kept: set[int] = set()
    for old in complete(scan(directory, strict=False)):
        if old not in corrupt and old.step not in kept and len(kept) < keep:
            kept.add(old.step)
        else:
            directory.write(old.name + (CORRUPT if old in corrupt else UNFINISHED), b"")
    sweep(directory)


def sweep(directory: Store) -> None:
    """Delete what interrupted saves and removals left."""
    for entry in scan(directory, strict=False):
        # On NFS a file that someone has open can't go yet; the next sweep takes it.
        with contextlib.suppress(OSError):
            if entry.suffix == UNFINISHED:
                directory.delete(entry._replace(suffix="").name)
            if entry.suffix in (UNFINISHED, *LEFT_OVER):
                directory.delete(entry.name)
    # A manifest that is out of reach, or of a newer format, may name any folder, so all stay.
    with contextlib.suppress(OSError, ValueError):
        for name in _unused_frozen(directory):
            directory.delete(name)


def _unused_frozen(directory: Store) -> set[str]:
    """The folders of frozen weights that no checkpoint names, not even one marked corrupt."""
    unused = set(filter(_FROZEN.fullmatch, directory.names()))
    for entry in scan(directory, strict=False) if unused else ():
        if unused and not entry.suffix:
            with contextlib.suppress(CorruptError):
                unused.discard(manifests.read(directory / entry.name, entry.step).get("frozen", ""))
    return unused


def read_newest(
    directory: Store,
    candidates: Callable[[], list[Entry]],
    read: Callable[[Entry], T],
    corrupt: set[Entry],
) -> T | None:
    """`read` the newest of `candidates()` that is whole, and note in `corrupt` which are not."""
    faults: dict[Entry, str] = {}
    while True:
        # Look again after a failure: a job that is writing here may have retired the entry.
        entries = candidates()
        entry = next((entry for entry in entries if entry not in faults), None)
        newer = entries if entry is None else entries[: entries.index(entry)]
        corrupt.update(newer)
        told = "; ".join(f"{entry.name}: {faults[entry]}" for entry in newer)
        if entry is None and not newer:
            return None
        if entry is None:
            raise ValueError(
                f"Every checkpoint in {directory} is corrupt. {told}. "
                "To start afresh, move them away or use another folder."
            )
        try:
            found = read(entry)
        except CorruptError as error:
            faults[entry] = str(error)
            continue
        corrupt.discard(entry)
        if newer:
            warnings.warn(
                f"Falling back to step {entry.step} in {directory}, because what is newer is "
                f"corrupt. {told}.",
                stacklevel=3,
            )
        return found

"""Turn a folder of text into rows of tokens."""

import os
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

#: How to name the default text, which differs between versions of Python.
STANDARD_LIBRARY = f"the sources of Python {sysconfig.get_python_version()}'s standard library"
_HELD_OUT_EVERY = 20


def read_text(path: str | os.PathLike[str] | None = None) -> bytes:
    """A UTF-8 file, or all files in a folder and below it that are not hidden, in order.

    By default, the standard library's modules that are single files. A byte-order mark is dropped
    and every line ending becomes a line feed. A file that can't be read is an error that names it.
    """
    files: Iterable[Path]
    if path is None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[!_]*.py"))
    else:
        files = _visible_files(Path(path))
    text = "\n".join(filter(None, map(_read_file, files)))
    if not text:
        raise ValueError(f"Found no text in {path or STANDARD_LIBRARY}.")
    return text.encode()


def _visible_files(path: Path) -> Iterator[Path]:
    """Unlike `rglob`, this follows links, and raises on a folder that can't be listed."""
    if path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _visible_files(child)
    elif path.is_file():
        yield path
    else:
        raise ValueError(f"There is no file or folder {path}.")


def _read_file(file: Path) -> str:
    cure = "Save it as UTF-8, or leave it out."
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{file} is not UTF-8 text: line {line} has other bytes. {cure}") from None
    if "\0" in text:  # Valid UTF-8, but the sign of a binary file or of UTF-16.
        raise ValueError(f"{file} is not UTF-8 text: it has NUL bytes. {cure}")
    return text


def split_windows(
    tokens: bytes | np.ndarray, context: int, held_out: int = 1024
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of `context + 1` tokens that don't overlap: those to train on, and those held out.

    One row in 20 is held out, or fewer, so that they are at most `held_out`.
    """
    tokens = np.frombuffer(tokens, np.uint8) if isinstance(tokens, bytes) else np.asarray(tokens)
    count = len(tokens) // (context + 1)
    if count < _HELD_OUT_EVERY:
        raise ValueError(
            f"The text has {len(tokens)} tokens, but a context of {context} needs at least "
            f"{_HELD_OUT_EVERY * (context + 1)}."
        )
    rows = tokens[: count * (context + 1)].reshape(count, context + 1)
    every = max(_HELD_OUT_EVERY, count // held_out)
    held = np.arange(every - 1, count, every)[:held_out]
    return np.delete(rows, held, axis=0), rows[held]


def readable(sample: Iterable[int]) -> str:
    """Bytes that a model drew, without the control characters that a terminal would obey."""
    text = bytes(sample).decode(errors="replace")
    return "".join(
        c if c.isprintable() or c in "\n\t" else "\N{REPLACEMENT CHARACTER}" for c in text
    )

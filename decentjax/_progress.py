"""A progress bar for `fit` and `sweep`."""

import contextlib
from collections.abc import Callable, Iterator

import jax


@contextlib.contextmanager
def progress_bar(
    show: bool | None, unit: str, length: int
) -> Iterator[Callable[[float, str], None]]:
    """Yield a function of the units done so far and a note. By default it shows on a terminal."""
    if show is False or jax.process_index() != 0:
        yield lambda done, note: None
        return

    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    with progress.Progress(
        progress.TextColumn(unit + " {task.fields[done]}"),
        progress.BarColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        disable=not (show or console.is_terminal),
        transient=not show,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("compiling", total=length, done=f"0/{length}")
        yield lambda done, note: bar.update(
            task, completed=done, description=note, done=f"{int(done)}/{length}"
        )

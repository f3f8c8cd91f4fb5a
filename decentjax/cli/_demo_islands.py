"""`decentjax demo --islands`: of three processes one is killed, and a fourth joins."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import decentjax as dj
from decentjax.cli._status import table
from decentjax.islands import status

_NAMES, _FRESH = ("paris", "tokyo", "lima"), "oslo"
_ROWS, _CONTEXT, _RATE, _GRACE = 8, 32, 0.004, 2.0
#: Steps take at least this long, so that there is time to come and go.
_STEP_SECONDS = 0.008


def _task() -> tuple[Any, Any, Any]:
    from decentjax import _language as language

    model = language.Transformer(context=_CONTEXT, width=48, layers=1, heads=2)
    return model, *language.split_windows(language.read_text(), _CONTEXT)


def run(steps: int, plot: Path | None) -> None:
    """Tell what happens, and show the members at the end."""
    from decentjax import _language as language

    print(
        f"Three processes train a transformer on {language.STANDARD_LIBRARY}.\n"
        "They share nothing but a directory. The held-out loss is in nats a byte.\n",
        flush=True,
    )
    model, _, held_out = _task()
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory())
        children = {name: _start(stack, store, name, steps) for name in (*_NAMES, _FRESH)}
        for name, child in children.items():
            if not child.stdout.readline():
                raise RuntimeError(f"The island {name} could not start.")
        for name in _NAMES:
            print(file=children[name].stdin, flush=True)
        print(f"{'round':>5}{'step':>7}{'loss':>7}   what happens")
        story = _Story(store, model, lambda model: language.held_out_loss(model, held_out))
        while any(children[name].poll() is None for name in _NAMES[:2]):
            time.sleep(0.1)
            if not story.look():
                continue
            if story.step > steps / 4 and story.once(f"{_NAMES[2]} is killed"):
                children[_NAMES[2]].kill()
            elif story.step > steps / 2 and story.once(f"{_FRESH} starts, from nothing"):
                print(file=children[_FRESH].stdin, flush=True)
        if _FRESH in story.known:
            children[_FRESH].wait()
        if failed := [name for name in (*_NAMES[:2], _FRESH) if children[name].poll()]:
            raise RuntimeError(f"The island {failed[0]} failed.")
        story.look()
        story.once("all have finished")
        print(f"\n$ decentjax status DIRECTORY\n{table(status(store))}")
    if plot is not None:
        story.draw(plot)


def _start(stack: contextlib.ExitStack, store: str, name: str, steps: int) -> Any:
    script = f"import sys, {__name__} as demo; demo.be_an_island(*sys.argv[1:])"
    command = [sys.executable, "-c", script, store, name, str(steps)]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    child = subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, **pipes)
    stack.enter_context(child)
    stack.callback(child.kill)
    return child


class _Story:
    """What an onlooker learns from the store."""

    def __init__(self, store: str, like: Any, loss: Any) -> None:
        self._store, self._like, self._loss = store, like, loss
        self.round = self.step = 0
        self.known: set[str] = set()
        self._told: dict[str, tuple[int, float]] = {}

    def look(self) -> bool:
        """Returns whether the run has begun."""
        with contextlib.suppress(FileNotFoundError):
            islands = self._status()["islands"]
            self.known = {island["name"] for island in islands}
            if counted := [island["name"] for island in islands if island["lag"] == 0]:
                if _FRESH in counted:
                    self.once(f"{_FRESH} has the model, and its progress counts")
                elif len(counted) == len(_NAMES):
                    self.once(f"{', '.join(counted)} train together")
                elif f"{_NAMES[2]} is killed" in self._told and _NAMES[2] not in counted:
                    self.once(f"the rounds go on without {_NAMES[2]}, and no step has waited")
        return self.round > 0

    def _status(self) -> dict[str, Any]:
        found = status(self._store, waits=False)
        self.round, self.step = found["round"], found["step"]
        return found

    def once(self, event: str) -> bool:
        if event in self._told:
            return False
        model = dj.load(self._store, self._like)
        self._status()
        self._told[event] = self.step, self._loss(model)
        print(f"{self.round:5}{self.step:7}{self._told[event][1]:7.3f}   {event}", flush=True)
        return True

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure((9, 3.5), layout="constrained")
        ax = figure.subplots()
        ax.plot(*zip(*self._told.values(), strict=True), "o-")
        for event, place in self._told.items():
            ax.annotate(event.partition(",")[0], place, fontsize=8, rotation=30)
        ax.set(xlabel="steps", ylabel="held-out loss")
        figure.savefig(path)


def be_an_island(store: str, name: str, length: str) -> None:
    """Say when ready, wait for a line of input, and train."""
    from decentjax import _language as language

    steps = int(length)
    (model, rows, _), tx = _task(), dj.allreduce(language.adamw(_RATE, steps)[0])

    def losses(model: Any, rows: Any) -> dj.Loss:
        return dj.Loss(language.token_losses(model, rows))

    due = 0.0

    def keep_pace(*_: Any) -> None:
        nonlocal due
        time.sleep(max(due - time.monotonic(), 0))
        due = time.monotonic() + 5 * _STEP_SECONDS

    options = dict[str, Any](batch_size=_ROWS, workers=1, log_every=5, progress=False)
    with tempfile.TemporaryDirectory() as rehearsal:  # Compile now, to be quick when called.
        dj.fit(losses, model, tx, rows, steps=1, island=dj.Island(rehearsal), **options)
    print("ready", flush=True)
    if not sys.stdin.readline():
        return
    # The pipe closes if the demo is killed.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    island = dj.Island(store, name=name, grace=_GRACE)
    dj.fit(losses, model, tx, rows, steps=steps, island=island, callback=keep_pace, **options)

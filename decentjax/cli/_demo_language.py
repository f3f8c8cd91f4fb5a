"""`decentjax demo --task language`: four workers train a small transformer on Python's sources."""

import time
from pathlib import Path
from typing import Any

import optax

import decentjax as dj

_WORKERS, _ROWS, _CONTEXT, _RATE, _EVERY = 4, 16, 32, 0.008, 10
#: What `auto` may send in a step: a hundredth of allreduce's bytes.
_BUDGET = 2500


def run(steps: int, plot: Path | None) -> None:
    """Train with each rule, and print a table and a sample of the last model's text."""
    from decentjax import _language as language

    training, held_out = language.split_windows(language.read_text(), _CONTEXT)
    model = language.Transformer(context=_CONTEXT, width=48, layers=1, heads=2)
    workers, (adamw, _) = dj.Workers(_WORKERS), language.adamw(_RATE, steps)
    rules = {
        "allreduce": dj.allreduce(adamw),
        "diloco": dj.local_sgd(adamw, _EVERY, outer=optax.sgd(1.0, momentum=0.6, nesterov=True)),
        "auto": dj.auto(adamw, bytes_per_step=_BUDGET),
    }

    def losses(model: Any, rows: Any) -> dj.Loss:
        return dj.Loss(language.token_losses(model, rows))

    print(
        f"{_WORKERS} workers train a transformer on {language.STANDARD_LIBRARY}.\n"
        f"DiLoCo exchanges once in {_EVERY} steps, and auto may send {_BUDGET:,} bytes a step. "
        "The loss is in nats a byte.\n\n"
        f"{'':12}{'held-out loss':>13}{'MB sent a worker':>19}{'seconds':>10}"
    )
    results = {}
    for name, tx in rules.items():
        start = time.perf_counter()
        results[name] = result = dj.fit(
            losses,
            model,
            tx,
            training,
            workers=workers,
            batch_size=_ROWS,
            steps=steps,
            log_every=_EVERY * max(steps // (10 * _EVERY), 1),
            evaluate=lambda model: {"held_out_loss": language.held_out_loss(model, held_out)},
        )
        loss, sent = (result.history[key][-1] for key in ("held_out_loss", "bytes_sent"))
        seconds = time.perf_counter() - start
        print(f"{name:12}{loss:13.3f}{sent / 1e6:19.1f}{seconds:10.1f}", flush=True)
    sample = language.sample(result.model, b"def __init__(self", 300)
    print(f"\nWhat auto's model writes:\n\n{language.readable(sample)}")
    if plot is not None:
        _draw(results, plot)


def _draw(results: dict[str, dj.FitResult], path: Path) -> None:
    from matplotlib.figure import Figure

    from decentjax import plot

    figure = Figure((9, 3.5), layout="constrained")
    for x, ax in zip(("steps", "bytes_sent"), figure.subplots(1, 2), strict=True):
        plot.histories(results, x=x, y="held_out_loss", ax=ax)
    figure.savefig(path)

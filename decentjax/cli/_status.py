"""`decentjax status`: the plan and the islands of a run."""

import argparse
import json
import sys
import time
from typing import Any

from decentjax.islands import status

_WATCH_SECONDS = 5
_CLEAR_SCREEN = "\033[H\033[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `decentjax status` to `parser`."""
    parser.add_argument("store", help="the run's directory or URL")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument(
        "--watch", action="store_true", help=f"print it every {_WATCH_SECONDS} s, until Ctrl-C"
    )


def run(args: argparse.Namespace) -> int:
    """Print the run's figures, and return the exit code."""
    clear = _CLEAR_SCREEN if args.watch and not args.json and sys.stdout.isatty() else ""
    try:
        while True:
            found = status(args.store)
            print(clear + (json.dumps(found) if args.json else table(found)), flush=True)
            if not args.watch:
                return 0
            time.sleep(_WATCH_SECONDS)
    except KeyboardInterrupt:
        return 0
    except (OSError, ValueError) as error:
        print(f"decentjax status: {error}", file=sys.stderr)
        return 1


def table(found: dict[str, Any]) -> str:
    """The run's round and plan, and a line for each island."""
    header = "island", "loss", "tokens/s", "MB up", "MB down", "Mbit/s", "share", "lag"
    rows = [(*header, "clipped", "refused", "dropped", "state"), *map(_row, found["islands"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    plan = found["plan"]
    lines = [
        f"Round {found['round']}, after step {found['step']}. Models are kept of steps "
        f"{', '.join(map(str, found['kept_steps'])) or 'none'}.",
        f"Plan since round {plan['since_round']}: every={plan['every']}, "
        f"compressor={plan['compressor']}, fragments={plan['fragments']}.",
        f"Share, clipped and refused are of the last {found['recent_rounds']} rounds. Lag is in "
        "rounds, and dropped in steps.\n",
    ]
    for name, *cells, state in rows:
        numbers = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=False))
        lines.append("  ".join([name.ljust(widths[0]), *numbers, state]))
    return "\n".join(lines)


def _row(island: dict[str, Any]) -> tuple[str, ...]:
    def shown(name: str, form: str, unit: float = 1) -> str:
        return "-" if island[name] is None else format(island[name] / unit, form)

    link = shown("link_bits_per_second", ",.1f", 1e6)
    return (
        island["name"],
        shown("loss", ".4g"),
        shown("tokens_per_second", ",.0f"),
        *(shown(name, ",.1f", 1e6) for name in ("bytes_sent", "bytes_received")),
        ">" + link if island["link_is_lower_bound"] and link != "-" else link,
        shown("share", ".0%"),
        *(shown(name, ".0f") for name in ("lag", "clipped", "refused", "dropped_steps")),
        island["state"],
    )

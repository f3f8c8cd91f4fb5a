"""The `decentjax` command."""

import argparse
from collections.abc import Sequence

from decentjax import __version__
from decentjax.cli import _demo, _export, _launch, _status

__all__ = ["main"]

_COMMANDS = {
    "demo": (_demo, "compare a few rules, on handwritten digits or on a language model"),
    "export": (_export, "write a run's averaged parameters as a safetensors file"),
    "launch": (_launch, "run a script as several processes, on one node or many"),
    "status": (_status, "show the plan of a run of islands, and how each island is doing"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="decentjax",
        description="Data-parallel training that communicates less.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (module, text) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=text, description=text))
    args = parser.parse_args(argv)
    if args.version:
        print(__version__)
        return 0
    if args.command is None:
        parser.error(f"name a command: {' or '.join(_COMMANDS)}")
    status: int = _COMMANDS[args.command][0].run(args)
    return status

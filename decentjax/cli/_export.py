"""The command line of `decentjax export`."""

import argparse
import sys

from decentjax._saved import export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `decentjax export` to `parser`."""
    parser.add_argument(
        "checkpoints", help="the folder or bucket of a run's checkpoints, or of its islands"
    )
    parser.add_argument("file", help="the file to write, such as model.safetensors")
    parser.add_argument(
        "--step", type=int, help="which checkpoint or kept model (default: the newest)"
    )
    parser.add_argument(
        "--part",
        default="params",
        help="the key of the saved state, or '' for all (default: params)",
    )


def run(args: argparse.Namespace) -> int:
    """Write the file, and return the exit code."""
    try:
        step, tensors = export(args.checkpoints, args.file, args.step, args.part or None)
    except (OSError, ValueError) as error:
        print(f"decentjax export: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {tensors} tensor{'s' * (tensors != 1)} of step {step} to {args.file}.")
    return 0

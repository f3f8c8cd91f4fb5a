"""Measure decentjax beside its peers, and print Markdown tables. `make bench` runs this."""

import argparse
import importlib
import importlib.metadata
import os
import platform

SECTIONS = (
    "language",
    "steps",
    "wire",
    "compiling",
    "overheads",
    "sparse",
    "scaling",
    "balancing",
    "saving",
    "sweeping",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}; by default all")
sections = parser.parse_args().sections or SECTIONS
for unknown in set(sections) - set(SECTIONS):
    parser.error(f"there is no section {unknown!r}; choose from {', '.join(SECTIONS)}")

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch"))
device = importlib.import_module("jax").devices()[0].device_kind
print(f"{os.cpu_count()} {platform.machine()} cores, default device {device}, {versions}.")
print("Each figure is a median, with its range or, past 7 samples, its quartiles.")
for section in sections:
    importlib.import_module(f"benchmarks.speed.{section}").report()

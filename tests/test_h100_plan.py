"""XLA's plan for eight H100s is deterministic, so the manual's table is held to it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks import h100
from tests.processes import QUICK_COMPILER

ROOT = Path(__file__).parents[1]
MANUAL = (ROOT / "docs/performance.md").read_text()
SECTION = MANUAL.partition("## The compiler's plan")[2].partition("\n## ")[0]
ROWS = {row[0]: row[1:] for row in re.findall(r"\| (.+) \| \d \| ([\d.]+) \| (.+) \|", SECTION)}


def test_the_manual_has_every_rule():
    assert list(ROWS) == list(h100.rules())


@pytest.mark.slow
@pytest.mark.skipif(not h100.PLUGIN.exists(), reason="needs the plug-in that `make plan` installs")
@pytest.mark.skipif(f"JAX {jax.__version__}" not in MANUAL, reason="the table is of another JAX")
@pytest.mark.parametrize("name", ROWS)
def test_no_plan_is_worse_than_the_manual_says(name):
    command = [sys.executable, "-m", "benchmarks.h100", "--json", name]
    environment = {key: value for key, value in os.environ.items() if key not in QUICK_COMPILER}
    plan = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))[name]
    scratch, beside = ROWS[name]
    assert plan["scratch"] <= float(scratch) + 0.01
    for (found, _), stated in zip(plan["overlaps"], beside.split(", "), strict=True):
        assert found >= int(stated)


@pytest.mark.parametrize("shape, beside", [("f32[22,3]", 1), ("f32[1024,1024]", 3)])
def test_only_a_part_of_the_model_counts_as_a_collective(shape, beside):
    product = '%p = f32[8,8] custom-call(%x), custom_call_target="__cublas$gemm"'
    lines = [
        f"%first = {shape}{{1,0}} all-reduce-start(%a)",
        *[product] * 2,
        f"%b = {shape}{{1,0}} all-reduce-done(%first)",
        product,
        "%second = f32[65536]{0} all-reduce-start(%b)",
        product,
        "%c = f32[65536]{0} all-reduce-done(%second)",
    ]
    assert h100.overlaps("\n".join(lines)) == [(beside, 4)]

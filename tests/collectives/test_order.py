"""On CPUs, a collective and a branch that holds one never overlap: one reads the other's result."""

import contextlib
import gc
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import decentjax as dj
from tests.helpers import mapped

pytestmark = pytest.mark.optimized
COMMUNICATION = ("all-reduce", "collective-permute", "conditional")


def step_for(n):
    """Three exchanges that share no data: a mean, a mix in a branch, and another mean."""

    def step(first, second, third):
        number = dj.rank() * 0 + second[0].astype(int)
        varying = dj.topology.one_peer_exponential(n)
        return dj.mean(first), dj.mix(second, varying, number), dj.mean(third)

    return step


def waits_of(text):
    """For each exchange in the program's main part, in order, how many others it depends on."""
    sources, waits = {}, []
    for line in text[text.index("\nENTRY") :].splitlines():
        if found := re.match(r"\s*(?:ROOT )?(%\S+) = .*? ([a-z-]+)\((.*)", line):
            name, operation, rest = found.groups()
            operands = re.findall(r"%[\w.-]+", rest)
            sources[name] = set().union(*(sources.get(operand, ()) for operand in operands))
            if operation in COMMUNICATION:
                waits.append((operation, len(sources[name])))
                sources[name].add(name)
    return waits


@pytest.mark.parametrize("checks_leaks", [False, True])
@pytest.mark.parametrize(("n", "runner"), [(4, "one_a_device"), (8, "several_a_device")])
def test_the_compiled_program_runs_them_one_after_another(n, runner, checks_leaks):
    with jax.checking_leaks() if checks_leaks else contextlib.nullcontext():
        lowered = mapped(step_for(n), n, runner).lower(*[jnp.ones((n, 3))] * 3)
    expected = [("all-reduce", 0), ("conditional", 1), ("all-reduce", 2)]
    assert waits_of(lowered.compile().as_text()) == expected


def test_no_tracer_outlives_its_trace():
    def tracers():
        gc.collect()
        return sum(issubclass(type(thing), jax.core.Tracer) for thing in gc.get_objects())

    before = tracers()
    mapped(step_for(4), 4, "one_a_device").lower(*[jnp.ones((4, 3))] * 3)
    assert tracers() <= before


@pytest.mark.parametrize(("default", "platform"), [("gpu", "cpu"), ("cpu", "gpu"), ("cpu", None)])
def test_the_guard_follows_the_workers_devices(monkeypatch, default, platform):
    device = platform and AbstractDevice(device_kind=platform, num_cores=None, platform=platform)
    mesh = AbstractMesh((4,), ("workers",), (jax.sharding.AxisType.Auto,), abstract_device=device)
    rows = jax.P("workers")
    step = jax.shard_map(step_for(4), mesh=mesh, in_specs=rows, out_specs=rows)
    first, *others = [jnp.ones(4)] * 3
    monkeypatch.setattr(jax, "default_backend", lambda: default)
    # A program for the last mean alone keeps the first only if it has to wait for it.
    last = jax.jit(lambda *args: step(*args)[2]).trace(first, *others)
    text = last.lower(lowering_platforms=("cpu",)).as_text()
    assert text.count("stablehlo.all_reduce") == (1 if platform == "gpu" else 2)

"""Mixers and rules of a user's own."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import assert_close, mapped
from tests.transforms.common import trajectory

M, N, SGD = dj.mixers, 8, optax.sgd(0.01)
RING = M.gossip(dj.topology.ring(N))
TARGET = np.arange(N, dtype=float)


class Lazy(M.Wrapper):
    def mix(self, tree, memory, round_):
        mixed, memory = self.inner.mix(tree, memory, round_)
        return M.Mixed(tree, shift=optax.tree.scale(0.5, mixed.shift)), memory


class ByShift(M.Mixer):
    """A wrapper that writes only `shift`, and so hides the other mixer's period and delay."""

    def __init__(self, mixer):
        self.mixer = mixer
        self.keeps_mean, self.symmetric, self.exact = mixer.keeps_mean, mixer.symmetric, mixer.exact

    def init(self, tree):
        return self.mixer.init(tree)

    def shift(self, tree, state, axis_name="workers", **extra):
        return self.mixer.shift(tree, state, axis_name, **extra)


def ends_at(tx, steps=4000):
    def run(target):
        return trajectory(tx, jnp.subtract, 0 * target, target, steps)[-1]

    return mapped(run, N, "one_device")(TARGET)


def test_exact_diffusion_reads_the_period_through_a_wrapper():
    assert_close(ends_at(dj.exact_diffusion(Lazy(M.every(RING, 8)), SGD)), np.full(N, 3.5), 1e-3)


@pytest.mark.parametrize(
    ("make", "traits"),
    [
        (lambda mixer: dj.exact_diffusion(mixer, SGD), "delay, every"),
        (lambda mixer: dj.exact_diffusion(M.partition({0: M.every(mixer, 2)}, 0), SGD), "every"),
        (lambda mixer: dj.push_sum(mixer, SGD), "delay"),
        (lambda mixer: dj.share_state(optax.adam(0.1), mixer, "nu"), "delay"),
        (dj.consensus_penalty, "delay"),
    ],
)
def test_a_rule_refuses_a_mixer_that_has_not_stated_what_it_depends_on(make, traits):
    mixer = ByShift(M.every(RING, 8))
    with pytest.raises(ValueError, match=f"has not stated: .*{traits}.*Wrapper"):
        make(mixer)
    mixer.every, mixer.delay = 8, 0
    make(mixer)


def test_a_stated_period_reaches_the_rule():
    mixer = ByShift(M.every(RING, 8))
    assert_close(ends_at(dj.gradient_tracking(mixer, SGD)), np.full(N, 3.5), 1e-3)
    mixer.every, mixer.delay = 8, 0
    assert_close(ends_at(dj.exact_diffusion(mixer, SGD)), np.full(N, 3.5), 1e-3)


def test_a_mixer_without_a_state_has_no_period_or_delay_to_state(x64):
    class Halfway(M.Mixer):
        def shift(self, tree, state, axis_name="workers", **extra):
            return (dj.mean(tree, axis_name=axis_name) - tree) / 2, state

    with pytest.raises(ValueError, match=r"has not stated: keeps_mean\."):
        dj.exact_diffusion(Halfway(), SGD)
    Halfway.keeps_mean = Halfway.symmetric = True
    assert_close(ends_at(dj.exact_diffusion(Halfway(), SGD)), np.full(N, 3.5), 1e-3)


def test_a_second_delay_is_refused_around_any_wrapper():
    with pytest.raises(ValueError, match="delayed again"):
        M.delayed(Lazy(M.delayed(RING)))
    with pytest.raises(ValueError, match="delayed again"):
        M.delayed(ByShift(M.delayed(RING))).init(0.0)


def test_compression_and_failures_pass_through_a_wrapper():
    def paths(mixer):
        return ends_at(dj.neighbor_average(mixer, SGD), steps=9)

    sparse = dj.compression.bfloat16()
    outside = M.unreliable(M.compressed(Lazy(RING), sparse), 0.3)
    inside = Lazy(M.unreliable(M.compressed(RING, sparse), 0.3))
    np.testing.assert_array_equal(paths(outside), paths(inside))
    assert not outside.exact and np.any(paths(outside) != paths(Lazy(RING)))


def test_a_wrapper_may_not_override_what_the_rules_would_pass_by():
    with pytest.raises(TypeError, match=r"overrides shift.*Override mix"):
        type("Unheard", (M.Wrapper,), {"shift": lambda *_: None})


class State(NamedTuple):
    count: Any
    moved: Any
    mixer: Any


def descent(mixer, rounds=1, **options):
    def update(grads, state, params, mix, **extra):
        shift = sum(mix(params).shift for _ in range(rounds))
        return shift - 0.1 * grads, state._replace(moved=state.moved + shift)

    return dj.rule("descent", mixer, State, lambda x: {"moved": 0 * x}, update, **options)


def test_the_skeleton_counts_a_rules_rounds_and_keeps_its_mixers_memory():
    x = snapshot = np.zeros(N)
    for step in range(1, 10):
        shift = dj.topology.ring(N).matrix() @ snapshot - snapshot
        is_due = step % 2 == 0
        snapshot_after = x + shift * (is_due and step > 2)
        x, snapshot = snapshot_after - 0.1 * (x - TARGET), snapshot_after if is_due else snapshot
    assert_close(ends_at(descent(M.delayed(RING, 2)), steps=9), x)


def test_the_skeleton_checks_a_rules_mixer_and_its_body():
    with pytest.raises(ValueError, match="descent needs an undelayed mixer"):
        descent(M.delayed(RING), needs=M.Needs(no_delay=True))
    for rounds in (0, 2):
        with pytest.raises(ValueError, match=f"must mix once a step, and mixed {rounds} times"):
            ends_at(descent(RING, rounds), steps=1)
    with pytest.raises(TypeError, match="named tuple with count and mixer"):
        dj.rule("bare", RING, dict, dict, print)

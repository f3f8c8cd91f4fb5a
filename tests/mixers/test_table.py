"""Every rule against every mixer, on unequal quadratics."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import PLACEMENTS, assert_close, mapped
from tests.mixers import dense
from tests.transforms.common import trajectory
from tests.transforms.dense import top_quarter, uint8

T, M, C = dj.topology, dj.mixers, dj.compression
N, RATE = 8, 0.01
SGD = optax.sgd(RATE)
_rng = np.random.default_rng(0)
CURVATURE, TARGET = _rng.uniform(0.5, 2, (N, 16)), _rng.normal(size=(N, 16))
START = _rng.normal(size=(1, 16)).repeat(N, 0)
OPTIMUM = (CURVATURE * TARGET).sum(0) / CURVATURE.sum(0)
RING, BASE, ONE_WAY = T.ring(N), T.base_graph(N), T.one_peer_exponential(N)
LOPSIDED = T.column_stochastic(T.one_peer(T.star(N)))


def momentum_tracking(mixer, rate, momentum):
    """A user's own rule, of public names only."""

    def init(params):
        zeros = optax.tree.zeros_like(params)
        return zeros, zeros, mixer.init((params, zeros))

    def update(grads, state, params, **extra):
        old, tracker, mixing = state
        new = optax.tree.update_moment(grads, old, momentum, 1)
        (shift, pull), mixing = mixer.shift((params, tracker), mixing, **extra)
        tracker = optax.tree.add(tracker, pull, optax.tree.sub(new, old))
        return optax.tree.add_scale(shift, -rate, tracker), (new, tracker, mixing)

    return optax.GradientTransformationExtraArgs(init, update)


class Lazy(M.Mixer):
    """A user's own mixer."""

    keeps_mean = symmetric = True
    every, delay = 1, 0

    def init(self, tree):
        return jnp.zeros((), int)

    def shift(self, tree, state, axis_name="workers", **extra):
        mixed = dj.mix(tree, RING, state, axis_name=axis_name)
        return optax.tree.scale(0.5, optax.tree.sub(mixed, tree)), state + 1


RULES = {
    "adapt_then_combine": lambda m: dj.neighbor_average(m, SGD),
    "adapt_with_combine": lambda m: dj.neighbor_average(m, SGD, mode="adapt_with_combine"),
    "consensus_penalty": lambda m: optax.chain(dj.consensus_penalty(m, 20.0), SGD),
    "quasi_global_momentum": lambda m: dj.quasi_global_momentum(m, RATE, 0.5),
    "local_sgd": lambda m: dj.local_sgd(SGD, 2, topology=m),
    "local_sgd outer": lambda m: dj.local_sgd(SGD, 2, topology=m, outer=optax.sgd(0.7, 0.5)),
    "noloco": lambda m: dj.noloco(m, SGD, 2),
    "push_sum": lambda m: dj.push_sum(m, SGD),
    "push_diging": lambda m: dj.push_diging(m, SGD),
    "gradient_tracking": lambda m: dj.gradient_tracking(m, SGD),
    "exact_diffusion": lambda m: dj.exact_diffusion(m, SGD),
    "momentum_tracking": lambda m: momentum_tracking(m, RATE, 0.5),
}


def rounds(topology):
    return [topology.matrix(step) for step in range(topology.period)]


def failing_ring():
    """The matrices that a mixer draws. `test_mixers` checks that they are what they should be."""
    mixer = M.unreliable(M.gossip(RING), 0.2)

    def probe(row):
        return jax.lax.scan(lambda s, _: mixer(row, s)[::-1], mixer.init(row), length=12)[1]

    return dense.gossip(np.swapaxes(mapped(probe, N, "one_device")(np.eye(N)), 0, 1))


def ring():
    return dense.gossip(rounds(RING))


def mean(n=N):
    return dense.gossip([np.full((n, n), 1 / n)])


# For each of RULES in turn: "=" reaches the optimum, "~" ends near it, "w" warns, "x" is refused,
# and "." is a user's own rule on a mixer that it should not be given.
TABLE = {
    "ring": ("~~~~~~~~====", lambda: M.gossip(RING), ring),
    "mean": ("~~~~~~~~====", M.mean, mean),
    "base graph": ("~~~~~~~~====", lambda: M.gossip(BASE), lambda: dense.gossip(rounds(BASE))),
    "directed": ("~~~~~~~~====", lambda: M.gossip(ONE_WAY), lambda: dense.gossip(rounds(ONE_WAY))),
    "pushing": ("xxxxxxx~=xx.", lambda: M.gossip(LOPSIDED), lambda: dense.gossip(rounds(LOPSIDED))),
    "clipped": (
        "~~~~~~~xxww=",
        lambda: M.clipped(RING, 2.0),
        lambda: dense.clipped(RING.matrix(), 2),
    ),
    "every 4": ("~~~x~~~~====", lambda: M.every(M.gossip(RING), 4), lambda: dense.every(ring(), 4)),
    "delayed": (
        "~~x~~xxxx===",
        lambda: M.delayed(M.gossip(RING)),
        lambda: dense.every(ring(), 1, 1),
    ),
    "delayed by 4": (
        "~~x~~~~xx===",
        lambda: M.delayed(M.gossip(BASE), 4),
        lambda: dense.every(dense.gossip(rounds(BASE)), 4, 4),
    ),
    "late mean": (
        "~~x~~~~xx===",
        lambda: M.every(M.mean(), 3, delay=2),
        lambda: dense.every(mean(), 3, 2),
    ),
    "8 bits": (
        "~~~~~~~xx===",
        lambda: M.compressed(M.gossip(BASE), C.minmax_uint8()),
        lambda: dense.choco(rounds(BASE), uint8, 1),
    ),
    "top quarter": (
        "~~~x~xxxx=x=",
        lambda: M.compressed(M.gossip(RING), C.top_k(0.25)),
        lambda: dense.choco(rounds(RING), top_quarter, 0.25),
    ),
    "compressed mean": (
        "~~~~~~~xx===",
        lambda: M.compressed(M.mean(), C.minmax_uint8()),
        lambda: dense.compressed_mean(uint8),
    ),
    "hierarchical": (
        "~~~~~~~~====",
        lambda: M.hierarchical(M.gossip(T.ring(4)), 2),
        lambda: dense.hierarchical(dense.gossip(rounds(T.ring(4))), 2),
    ),
    "two levels": (
        "~~~~~~~~====",
        lambda: M.every(M.hierarchical(M.every(M.mean(), 2), 4), 2),
        lambda: dense.every(dense.hierarchical(dense.every(mean(2), 2), 4), 2),
    ),
    "unreliable": ("~~~~~~~~====", lambda: M.unreliable(M.gossip(RING), 0.2), failing_ring),
    "partition": ("~~~~~~~xx===", lambda: M.partition({0: M.gossip(RING), 1: None}, 0), ring),
    "own": ("~~~~~~~~====", Lazy, lambda: dense.gossip([(RING.matrix() + np.eye(N)) / 2])),
}
PERIODS = {"every 4": 4, "delayed by 4": 4, "late mean": 3, "two levels": 4}


def build(name):
    """The transformations that are accepted in silence, and for each rule "w", "x" or None."""
    silent, objections = {}, dict.fromkeys(RULES)
    mixer = TABLE[name][1]()
    for (rule, make), mark in zip(RULES.items(), TABLE[name][0], strict=True):
        try:
            with warnings.catch_warnings(action="error"):
                tx = make(mixer)
        except (UserWarning, ValueError) as objection:
            objections[rule] = "w" if isinstance(objection, UserWarning) else "x"
            called = "neighbor_average" if rule.startswith("adapt") else rule.split()[0]
            assert called in str(objection) and repr(mixer) in str(objection)
        else:
            if mark != ".":
                silent[rule] = tx
    return silent, objections


def train(transformations, steps, runner):
    def grad(x, data):
        return data[0] * (x - data[1])

    def run(start, data):
        return {k: trajectory(tx, grad, start, data, steps) for k, tx in transformations.items()}

    return mapped(run, N, runner)(START, (CURVATURE, TARGET))


def assert_as_in_numpy(name, paths):
    for rule, path in paths.items():
        run = functools.partial(dense.run, rule, TABLE[name][2](), PERIODS.get(name, 1))
        expected = run(START, lambda x: CURVATURE * (x - TARGET), RATE, 12)
        # The quantiser's scale is a float32 in NumPy.
        assert_close(path[:, :12], expected, 1e-5 if "8" in name or "compr" in name else 1e-12)


@pytest.mark.parametrize("name", TABLE)
def test_each_pair_converges_or_objects(name, x64):
    silent, objections = build(name)
    marks = dict(zip(RULES, TABLE[name][0], strict=True))
    assert objections == {rule: mark if mark in "wx" else None for rule, mark in marks.items()}
    paths = train(silent, 6000, "one_device")
    assert_as_in_numpy(name, paths)
    for rule, path in paths.items():
        end = np.asarray(path[:, -1])
        if marks[rule] == "=":
            assert np.abs(end - OPTIMUM).max() < 1e-8, rule
        else:
            # Alone, the worst worker would be 2.5 away.
            assert np.abs(end - OPTIMUM).max() < 1, rule
            assert np.abs(end.mean(0) - OPTIMUM).max() < 0.15, rule


@pytest.mark.slow
@pytest.mark.parametrize("runner", [PLACEMENTS[0], PLACEMENTS[2]])
@pytest.mark.parametrize("name", TABLE)
def test_values_are_the_same_on_several_devices(name, runner, x64):
    assert_as_in_numpy(name, train(build(name)[0], 12, runner))


class Same(M.Wrapper):
    """A user's wrapper that goes through the contract, and changes nothing."""

    def mix(self, tree, memory, round_):
        return self.inner.mix(tree, memory, round_)


def verdicts(mixer):
    """The transformations that are built, and each rule's refusal or warnings."""
    built, said = {}, {}
    for rule, make in RULES.items():
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                built[rule] = make(mixer)
                said[rule] = [str(warning.message) for warning in caught]
            except ValueError as refusal:
                said[rule] = ["refused", str(refusal)]
    return built, {
        rule: [x.replace(repr(mixer), "") for x in texts] for rule, texts in said.items()
    }


@pytest.mark.parametrize("name", TABLE)
def test_a_wrapper_that_passes_all_on_changes_no_refusal_or_warning(name):
    mixer = TABLE[name][1]()
    assert verdicts(M.Wrapper(mixer))[1] == verdicts(Same(mixer))[1] == verdicts(mixer)[1]


@pytest.mark.parametrize(
    "name", [x if x == "every 4" else pytest.param(x, marks=pytest.mark.slow) for x in TABLE]
)
def test_a_wrapper_that_passes_all_on_changes_no_result(name):
    mixer = TABLE[name][1]()
    bare, wrapped = (train(verdicts(m)[0], 12, "one_device") for m in (mixer, Same(mixer)))
    np.testing.assert_equal(jax.device_get(wrapped), jax.device_get(bare))

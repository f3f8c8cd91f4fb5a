"""What follows the run beside the parameters: moments, schedules, statistics and the data."""

import functools
import os
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import decentjax as dj
from decentjax.cli import main
from decentjax.islands._model import Model
from decentjax.mixers import Piece
from decentjax.transforms import Plan
from decentjax.workers import zeros_for
from tests.islands.helpers import PLAIN, Walker, together, until

SGD, ONES = dj.allreduce(optax.sgd(1.0)), np.ones(16, "f")


def climb(w, x):
    """Its gradient is -x, whatever the parameters."""
    return -w.sum() * x


def fit(url, steps, tx=SGD, name="a", start=None, data=ONES, every=4, **options):
    island = dj.Island(url, name=name, every=every, **PLAIN)
    options = {"batch_size": 4, "workers": 1, "steps": steps, "island": island} | options
    return dj.fit(climb, np.zeros(1) if start is None else start, tx, data, **options)


def own_loop(url, tx, gradient, steps, start, weight=1.0, **settings):
    with dj.Island(url, **PLAIN | settings) as island:
        params, state = island.join(start, state=tx.init(start))
        while island.steps < steps:
            updates, state = tx.update(gradient(params), state, params)
            params, state = island.step(params + updates, weight, state=state)
        return island.finish(params, state=state)


@pytest.mark.parametrize("shape", [(), (3, 4)])
def test_adam_finds_the_pooled_optimum_of_unlike_data(url, shape):
    tx, settings = optax.adam(optax.cosine_decay_schedule(0.1, 200)), {"min_islands": 2}
    run = functools.partial(own_loop, url, tx, steps=200, every=4, delay=0, **settings)
    start = jnp.ones(shape)
    (w, _), _ = together(
        lambda: run(lambda w: w, start=start, weight=3),
        lambda: run(lambda w: w - 8, start=start, weight=1),
    )
    np.testing.assert_allclose(w, 2, atol=0.15)  # With moments of their own, they end near 0.


def test_a_joiner_takes_the_runs_second_moment_unless_it_keeps_its_own(url):
    own_loop(url, tx := optax.adam(0.1), lambda w: 0 * w + 3, 10, start := jnp.zeros((3, 4)))
    _, state = own_loop(url, tx, None, 0, start)
    assert state[0].count == 10 and not state[0].mu.any()
    np.testing.assert_allclose(state[0].nu, 9 * (1 - 0.999**10), rtol=1e-4)
    _, state = own_loop(url, dj.share_state(tx, None), None, 0, start)
    assert not optax.tree.get(state, "nu").any()


def test_an_optimizers_copy_of_the_parameters_follows_the_model(url):
    tx = optax.contrib.schedule_free_sgd(0.5)
    first, _ = own_loop(url, tx, lambda w: w - 3, 60, jnp.zeros(2), every=5, delay=0)
    later, state = own_loop(url, tx, lambda w: w - 3, 62, jnp.full(2, -50.0))
    np.testing.assert_allclose([first, later, state.z], 3, atol=0.05)


def rate(count):
    return count + 1.0


@pytest.mark.parametrize(
    "tx",
    [dj.accumulate(dj.allreduce(optax.sgd(rate)), 4), optax.MultiSteps(optax.sgd(rate), 4)],
    ids=["accumulate", "MultiSteps"],
)
def test_a_joiners_schedule_follows_the_run_in_its_own_unit(url, tx):
    fit(url, 12, tx)
    assert fit(url, 24, tx, "late").params[0] == sum(range(1, 7))


@pytest.mark.parametrize("is_restored", [False, True])
def test_an_own_loops_schedule_follows_the_run(url, is_restored):
    tx, start = optax.sgd(rate), jnp.zeros(1)
    _, old = own_loop(url, tx, lambda w: 0 * w - 1, 2, start)
    own_loop(url, tx, lambda w: 0 * w - 1, 5, start)
    again = tx._replace(init=lambda _: old) if is_restored else tx
    assert own_loop(url, again, lambda w: 0 * w - 1, 8, start)[0][0] == sum(range(1, 9))


def test_a_joiners_damper_follows_the_run(url):
    Walker(url, "a", 0.0, {"w": np.zeros(1)}).walk(10).finish()
    damper, island = dj.damping.padadamp(1, rate=1.0), dj.Island(url)
    options = {"workers": 1, "steps": 13, "log_every": 1, "island": island, "batch_size": damper}
    tx = dj.allreduce(optax.chain(optax.sgd(1.0), dj.damping.scale_by_damper()))
    result = dj.fit(lambda p, x: climb(p["w"], x), {"w": np.zeros(1)}, tx, np.ones(64), **options)
    assert np.diff(result.history["examples"]).tolist() == [12, 13]


D = dj.damping


@pytest.mark.parametrize(
    "damper",
    [
        D.geodamp(4, 2, 1, max_batch_size=8),
        D.adadamp(2, max_batch_size=4),
        pytest.param(D.padadamp(2, 1.0, dwell=10, max_batch_size=4), marks=pytest.mark.slow),
        pytest.param(D.radadamp(2, rho=0.0, max_batch_size=2), marks=pytest.mark.slow),
    ],
    ids=lambda damper: type(damper).__name__,
)
def test_a_joiners_damper_scales_the_rate_as_the_runs_would(url, damper):
    def scale(steps, place):
        tx = optax.chain(optax.sgd(0.05), D.scale_by_damper())
        options = {
            "batch_size": damper,
            "workers": 1,
            "island": place and dj.Island(place, **PLAIN),
        }
        result = dj.fit(lambda w, x: (w - x) ** 2, 0.0, tx, ONES, steps=steps, **options)
        return result.history["lr_scale"][-1]

    scale(12, url)
    assert scale(16, url) == pytest.approx(scale(16, None), rel=0.2) and scale(16, None) < 0.5


def test_a_joiner_does_not_freeze_again_what_the_run_has_thawed(url):
    tx = optax.conditionally_mask(optax.sgd(1.0), lambda step: step >= 20)
    for steps in (40, 60):
        w, _ = own_loop(url, tx, lambda w: 0 * w - 1, steps, jnp.zeros(1))
    assert w[0] == 40


def test_what_comes_out_is_the_runs_model(url, tmp_path):
    """The outer rate halves the island's steps, so its own model is not the run's."""
    island, seen = dj.Island(url, every=10, delay=0, **PLAIN | {"outer": optax.sgd(0.5)}), []
    options = {"batch_size": 4, "steps": 25, "log_every": 15, "checkpoint_dir": tmp_path / "own"}
    evaluate = lambda w: seen.append(float(w[0])) or {}  # noqa: E731
    result = dj.fit(
        climb, np.zeros(1), SGD, ONES, workers=2, island=island, evaluate=evaluate, **options
    )
    assert seen == [5, 12.5] and result.history["bytes_sent"][-1] > 25 * 4 + 1000
    assert result.params[0] == dj.load(url)[0] == dj.load(tmp_path / "own")[0] == 12.5


@pytest.mark.slow
def test_batch_statistics_are_pooled_and_stored(url, tmp_path):
    def model():
        return nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))

    def train(mean, size):
        island, data = (
            dj.Island(url, every=4, delay=0, min_islands=2),
            np.full((size, 2), mean, "f"),
        )
        options = {"batch_size": size, "steps": 30, "workers": 1, "island": island}
        return dj.fit(lambda m, x: m(x).sum(-1), model(), SGD, data, **options).model.mean[...]

    means = together(lambda: train(0, 6), lambda: train(8, 2))
    file = tmp_path / "model.safetensors"
    assert main(["export", url, str(file)]) == 0
    means += [dj.load(url, model()).mean[...], load_file(file)["model_state.mean"]]
    np.testing.assert_allclose(means, 2, rtol=1e-4)


@pytest.mark.parametrize("is_founder", [True, False])
def test_float64_statistics_keep_their_digits(url, x64, is_founder):
    def losses(w, state, x, key, mask):
        return climb(w, x), state | {"now": state["origin"] + x.mean()}

    if not is_founder:  # Then the run has no record of a model's state.
        own_loop(url, optax.sgd(1.0), jnp.ones_like, 2, jnp.zeros(1))
    start = {"origin": np.float64(1_700_000_050), "now": np.float64(0)}
    options = {"batch_size": 4, "workers": 1, "steps": 8, "model_state": start}
    result = dj.fit(losses, np.zeros(1), SGD, ONES, island=dj.Island(url), **options)
    expected = {"origin": 1_700_000_050, "now": 1_700_000_051}
    assert result.model_state == expected
    assert not is_founder or dj.load(url, part="model_state") == expected


def test_constants_in_the_models_state_keep_their_bits(url):
    def train(size):
        losses = lambda w, state, x, key, mask: (climb(w, x), state)  # noqa: E731
        island = dj.Island(url, every=2, delay=0, min_islands=3, **PLAIN)
        options = {"batch_size": size, "steps": 8, "workers": size, "model_state": positions}
        return dj.fit(losses, np.zeros(1), SGD, np.ones(size), island=island, **options).model_state

    positions = np.float32([np.finfo("f").min, *range(1000)])
    states = together(*(functools.partial(train, size) for size in (1, 3, 3)))
    np.testing.assert_array_equal([*states, dj.load(url, part="model_state")], [positions] * 4)


def test_a_mask_with_infinities_stays_local_and_the_start_has_batch_statistics(url):
    def losses(w, state, x, key, mask):
        return climb(w, x), state | {"mean": x.mean()}

    start = {"mask": np.array([0, -np.inf], "f"), "mean": np.float32(7)}
    options = {"batch_size": 4, "workers": 1, "steps": 8, "model_state": start}
    dj.fit(losses, np.zeros(1), SGD, 3 * ONES, island=dj.Island(url), **options)
    for step, mean in [(0, 7), (None, 3)]:
        found = dj.load(url, start | {"mean": 0.0}, step, part="model_state")
        assert found["mean"] == mean and found["mask"].tolist() == [0, -np.inf]


def test_a_running_maximum_that_starts_infinite_does_not_keep_an_island_from_resuming(
    url, tmp_path
):
    def losses(w, state, x, key, mask):
        return climb(w, x), {"mean": x.mean(), "top": jnp.maximum(state["top"], x.max())}

    start = {"top": np.float32(-np.inf), "mean": np.float32(7)}
    options = {"batch_size": 4, "workers": 1, "model_state": start}
    options["checkpoint_dir"] = tmp_path / "checkpoints"
    for steps in (4, 8):
        island = dj.Island(url)
        result = dj.fit(losses, np.zeros(1), SGD, 3 * ONES, island=island, steps=steps, **options)
    assert result.model_state == {"mean": 3, "top": 3} and island.steps == 8


def test_frozen_weights_must_be_the_runs_and_come_from_like(url):
    def train(base, steps):
        start, island = {"base": base, "adapter": np.zeros(1)}, dj.Island(url, **PLAIN)
        options = {"trainable": {"base": False, "adapter": True}, "island": island, "workers": 1}
        losses = lambda p, x: climb(p["adapter"], x)  # noqa: E731
        return dj.fit(losses, start, SGD, ONES, batch_size=4, steps=steps, **options).params

    base = np.random.default_rng(0).normal(size=(8, 8)).astype("f")
    like = train(base, 2)
    train(base * (1 + 1e-6), 3)
    for other in (base.T, base + 0.02):
        with pytest.raises(ValueError, match="other frozen weights: base differs"):
            train(other, 4)
    loaded = dj.load(url, like)
    assert loaded["adapter"][0] == 3 and loaded["base"] is like["base"]


@pytest.mark.parametrize("had_island", [True, False])
def test_a_checkpoint_of_another_run_is_refused_but_may_start_one(url, tmp_path, had_island):
    saves = {"checkpoint_dir": tmp_path / "own"}
    fit(f"{url}old", 300, **saves, **{} if had_island else {"island": None})
    fit(url, 2)
    with pytest.raises(ValueError, match="not of the run in"):
        fit(url, 310, **saves)
    assert dj.load(url)[0] == 2 and fit(f"{url}new", 310, **saves).params[0] == 310


@pytest.mark.parametrize("saves", [False, True])
def test_sigterm_hands_in_what_was_trained(url, tmp_path, saves):
    def terminate(step, _):
        os.kill(os.getpid(), signal.SIGTERM)

    options = {"every": 1000, "log_every": 7, "checkpoint_dir": tmp_path / "own" if saves else None}
    with pytest.raises(SystemExit, match="143"):
        fit(url, 20, callback=terminate, **options)
    assert dj.load(url)[0] == 7 and fit(url, 20, **options).params[0] == 20


def test_epochs_that_only_the_checkpoint_has_are_handed_in_after_a_crash(url, tmp_path):
    fit(url, 3)  # The run's step is then not the island's own.
    options = {"epochs": 5, "every": 1000, "checkpoint_dir": tmp_path / "own"}
    with pytest.raises(ZeroDivisionError):
        fit(url, None, callback=lambda epoch, _: 1 / (4 - epoch), **options)
    assert dj.load(url)[0] == 3 and fit(url, None, **options).params[0] == 3 + 5 * 4


def test_steps_that_only_the_checkpoint_has_are_handed_in_after_a_crash(url, tmp_path):
    options = {"every": 1000, "log_every": 7, "checkpoint_dir": tmp_path / "own"}
    with pytest.raises(ZeroDivisionError):
        fit(url, 20, callback=lambda step, _: 1 / (14 - step), **options)
    assert dj.load(url)[0] == 0 and fit(url, 20, **options).params[0] == 20


def test_a_resumed_island_keeps_its_order_of_data(url, tmp_path):
    def train(steps):
        island = dj.Island(url, name="a", **PLAIN)
        loader = lambda _: list(np.random.default_rng(island.seed).permutation(40).reshape(-1, 4))  # noqa: E731
        options = {"batch_size": 4, "workers": 1, "checkpoint_dir": tmp_path / "own"}
        losses = lambda w, rows: -4 * w[rows]  # noqa: E731
        return dj.fit(losses, jnp.zeros(40), SGD, loader, steps=steps, island=island, **options)

    train(5)
    assert train(10).params.tolist() == [1] * 40


def test_moments_are_shared_after_auto_has_measured_and_so_changed_its_state(url):
    """On several hosts, a `Trainer`'s first step does that, and it comes after `join`."""
    start, plan = {"a": np.ones(4, "f"), "b": np.ones(4, "f")}, Plan(every=2, bits=4, gathers=True)

    def losses(w, x):
        return x * (w["a"].sum() + 10 * w["b"].sum())

    def run(x):
        trainer = dj.Trainer(losses, dj.auto(optax.adam(1e-3, b2=0.5)), workers=2)
        with dj.Island(url, every=4, delay=0, min_islands=2, **PLAIN) as island:
            state = island.join(trainer.init(start))
            zeros = functools.partial(zeros_for, trainer.workers, params=state["params"])
            state["optimizer"] = state["optimizer"].with_plan(plan, zeros)
            for _ in range(4):
                state = island.step(trainer.step(state, np.full(2, x, "f"))[0])
        return state["optimizer"].state.optimizer[0]

    for x, adam in zip((1, 3), together(lambda: run(1), lambda: run(3)), strict=True):
        for name, scale in {"a": 1, "b": 10}.items():
            np.testing.assert_allclose(adam.nu[name], 5 * scale**2 * (1 - 0.5**4), 1e-5)
            np.testing.assert_allclose(adam.mu[name], x * scale * (1 - 0.9**4), 1e-5)


def test_the_state_of_another_optimizer_is_refused(url):
    start = jnp.ones(3)
    with dj.Island(url, every=1, **PLAIN) as island:
        params, _ = island.join(start, state=optax.adam(1.0).init(start))
        with pytest.raises(ValueError, match="same optimizer"):
            island.step(params, state=optax.sgd(1.0, 0.9).init(start))


@pytest.mark.parametrize(
    ("tx", "steps"),
    [
        (optax.contrib.prodigy(), 30),
        (dj.by_name("accum_adam", 1, 0.01), 10),
        (optax.contrib.mechanize(optax.sgd(1.0)), 10),
    ],
    ids=["prodigy", "accum_adam", "mechanic"],
)
def test_a_joiner_keeps_moments_whose_scale_the_run_does_not_have(url, tx, steps):
    def train(place, steps, start):
        options = {"batch_size": 4, "workers": 1, "island": place and dj.Island(place, **PLAIN)}
        return dj.fit(climb, start, tx, ONES, steps=steps, **options).params

    first = train(url, steps, np.zeros(1))
    np.testing.assert_allclose(train(url, 2 * steps, np.zeros(1)), train(None, steps, first), 1e-3)


def test_a_joiners_weight_decay_follows_the_run(url):
    decay = optax.add_decayed_weights(optax.piecewise_constant_schedule(0.1, {10: 0.0}))
    for steps in (20, 40):
        w, _ = own_loop(url, optax.chain(decay, optax.sgd(1.0)), jnp.zeros_like, steps, jnp.ones(1))
    assert w[0] == pytest.approx(0.9**10)


NESTEROV, LOCAL = optax.sgd(0.7, 0.9, nesterov=True), optax.sgd(1.0)


@pytest.mark.parametrize(
    ("tx", "settings"),
    [
        (dj.local_sgd(LOCAL, 10, outer=NESTEROV), {"delay": 1}),
        (dj.local_sgd(LOCAL, 10, outer=NESTEROV), {"delay": 0, "local_weight": 0.5}),
        (dj.streaming_diloco(LOCAL, 10, outer=NESTEROV, fragments=2, delay=4), {"delay": 1}),
    ],
    ids=["DiLoCo", "local_weight", "a delay and a cut leaf"],
)
def test_merges_hide_no_steps_from_a_rules_outer_optimizer(url, tx, settings):
    options = {"batch_size": 4, "workers": 2, "steps": 30}
    island = dj.Island(url, every=3, **settings, **PLAIN)
    alone, found = (
        dj.fit(climb, np.zeros(2048), tx, ONES, island=x, **options) for x in (None, island)
    )
    np.testing.assert_allclose(found.params, alone.params, 1e-5)
    assert alone.params.min() > 40


def test_a_merge_shifts_every_copy_of_a_cut_leaf_and_keeps_the_workers_progress():
    tx = dj.streaming_diloco(LOCAL, 10, outer=NESTEROV, fragments=2, delay=4)
    trainer, shift = dj.Trainer(climb, tx, workers=2), np.arange(2048, dtype="f")
    state = trainer.step(trainer.init(np.zeros(2048)), np.array([1.0, 3.0]))[0]
    model = Model(state)
    model.merge((Piece(0),), 0.5, [shift])
    new = model.result()[0]
    np.testing.assert_allclose(new["params"], [shift + 0.5, shift + 1.5])
    anchors = [part.anchor for part in new["optimizer"].outer.states]
    np.testing.assert_allclose(np.hstack(anchors), [shift - 1] * 2)
    assert all(part.anchored.all() for part in new["optimizer"].outer.states)


def test_a_copy_follows_its_own_parameter_though_another_is_named_like_the_copy(url):
    tx, start = optax.contrib.schedule_free_sgd(0.1), {"z": {"w": jnp.zeros(1)}, "w": jnp.zeros(1)}
    for own in ({"z": {"w": jnp.ones(1)}, "w": jnp.full(1, 5.0)}, start):
        with dj.Island(url) as island:
            _, state = island.join(own, state=tx.init(own))
    assert (state.z["z"]["w"][0], state.z["w"][0]) == (1, 5)


def with_statistics(url, name):
    """`train(steps, value)` sets the model's state to `value`. It returns the island's state."""

    def losses(w, _, x, key, mask):
        return w[0] * x, x.mean()

    trainer = dj.Trainer(losses, dj.allreduce(optax.adam(0.01)), workers=1)
    island = dj.Island(url, name=name, every=1, **PLAIN | {"grace": 0.2})
    state = island.join(trainer.init(np.zeros(500, "f"), np.float32(0)))

    def train(steps, value):
        nonlocal state
        for _ in range(steps):
            state = island.step(trainer.step(state, np.full(1, value, "f"))[0])
        return state

    return island, train


def test_the_last_island_to_finish_counts_in_the_statistics_by_its_tokens(url):
    (fast, train_fast), (slow, train_slow) = (with_statistics(url, name) for name in "ab")
    with fast, slow:
        slow._pace._due = 99  # It stalls before its first round.
        state = train_slow(1, 100.0)
        fast.finish(train_fast(99, 0.0))
        until(lambda: slow._rounds.replica.position.weight == 99)
        assert slow.finish(state)["model_state"][0] == pytest.approx(1)


def test_batch_statistics_go_with_every_round_though_moments_are_too_large_to(url):
    island, train = with_statistics(url, "a")
    with island:
        for round_ in range(1, 6):
            state = train(1, round_)
            until(lambda: island._rounds.replica.round == round_)  # noqa: B023
            assert island.shared(state)["model_state"][0] == round_

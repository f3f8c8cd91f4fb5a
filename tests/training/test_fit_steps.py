"""`fit` by steps: its history, stopping, loaders that keep their place, and compiling once."""

import itertools
import json

import grain
import jax
import numpy as np
import optax
import pytest

import decentjax as dj
from decentjax.data._loaders import restore_state, saved_state
from tests.cluster import fit_runs
from tests.helpers import assert_close, place
from tests.training.common import W0, X, Y, example_grads, losses

WORKERS = place(4, "one_device")
SGD = dj.allreduce(optax.sgd(0.05))
ROWS = np.random.default_rng(0).integers(53, size=(99, 8))


def fit(data=(X, Y), **options):
    return fit_runs.fit(WORKERS, SGD, data, **{"epochs": None, "batch_size": 8} | options)


def descend(batches):
    w, seen = np.zeros(3), []
    for rows in batches:
        seen.append(losses(w, (X[rows], Y[rows])).mean())
        w = w - 0.05 * example_grads(w, rows).mean(0)
    return w, np.array(seen)


def stream(order=ROWS):
    return ((X[rows], Y[rows]) for rows in itertools.cycle(order))


def stop_at(when):
    def callback(step, entry):
        if step == when:
            raise dj.StopTraining

    return callback


def test_an_endless_stream_is_logged_by_steps_and_read_no_further():
    batches, calls = stream(), []
    result = fit(batches, steps=7, log_every=3, callback=lambda step, _: calls.append(step))
    w, seen = descend(ROWS[:7])
    assert calls == result.history["steps"].tolist() == [3, 6, 7]
    assert result.history["examples"].tolist() == [24, 48, 56]
    assert (result.history["examples_per_second"] > 0).all()
    assert_close(result.history["loss"], np.array([x.mean() for x in np.split(seen, [3, 6])]))
    assert_close(result.params, w)
    longer = fit(batches, steps=9, resume_from=result)
    assert_close((longer.params, result.worker_params[0]), (descend(ROWS[:9])[0], w))


@pytest.mark.optimized
def test_steps_go_through_the_epochs_of_arrays():
    by_epochs, by_steps = fit(epochs=3), fit(steps=21, log_every=10, resume_from=fit(steps=4))
    np.testing.assert_array_equal(by_steps.worker_params, by_epochs.worker_params)
    assert by_steps.history["examples"].tolist() == [32, 77, 153, 159]
    assert by_steps.history["bytes_sent"].tolist() == [18 * step for step in (4, 10, 20, 21)]


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [8, dj.damping.padadamp(8, 2.0)])
def test_a_large_models_single_steps_equal_the_compiled_loop(batch_size, monkeypatch):
    tx = dj.allreduce(optax.chain(optax.sgd(0.05), dj.damping.scale_by_damper()))
    looped = fit_runs.fit(WORKERS, tx, batch_size=batch_size)
    monkeypatch.setattr("decentjax.training._loop._LOOPED_BYTES", 0)
    stepped = fit_runs.fit(WORKERS, tx, batch_size=batch_size)
    assert_close((stepped.params, stepped.history), (looped.params, looped.history))


def test_a_loader_is_repeated_and_an_iterator_that_runs_out_loses_nothing():
    few = lambda _: itertools.islice(stream(), 3)  # noqa: E731
    assert_close(fit(few, steps=7).params, descend(ROWS[np.arange(7) % 3])[0])
    with pytest.warns(UserWarning, match="ran out after 3 of 7 steps"):
        result = fit(few(0), steps=7, log_every=2)
    assert result.history["steps"].tolist() == [2, 3]
    assert_close(result.params, descend(ROWS[:3])[0])


def test_the_next_batch_is_read_before_a_step_is_waited_for():
    read, ahead = [], []
    batches = (read.append(1) or batch for batch in stream())
    fit(batches, steps=3, log_every=1, callback=lambda step, _: ahead.append(len(read) - step))
    assert ahead == [1, 1, 0]


def test_grain_goes_on_and_reads_only_its_first_batch_again(tmp_path):
    read = []

    def load(row):
        read.append(row)
        return X[row], Y[row]

    rows = grain.MapDataset.range(53).shuffle(seed=1).repeat()
    batches = rows.map(load).to_iter_dataset(grain.ReadOptions(0, 0)).batch(8)
    options = {"steps": 9, "log_every": 3, "checkpoint_dir": tmp_path, "keep": 1}
    assert fit(batches, callback=stop_at(6), **options).history["steps"].tolist() == [3, 6]
    read.clear()
    result, order = fit(batches, **options), [rows[i] for i in range(72)]
    assert read == order[:8] + order[48:]
    assert_close(result.params, descend(np.reshape(order, (9, 8)))[0])
    assert [path.name for path in tmp_path.iterdir()] == ["decentjax-00000009"]


def visits(data, steps, **options):
    """A run in which parameter i counts how often example i was trained on."""
    options |= {"workers": 2, "batch_size": 4, "steps": steps}
    return dj.fit(lambda w, i: -4 * w[i], np.zeros(80), optax.sgd(1.0), data, **options)


def test_another_grain_loader_is_refused_or_read_from_its_start(tmp_path):
    old, new = (grain.MapDataset.range(start, start + 40).batch(4) for start in (0, 40))
    visits(old, 3, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="starts with another batch"):
        visits(new, 5, checkpoint_dir=tmp_path)
    visits(new, 5, checkpoint_dir=tmp_path, resize=True)
    result = visits(new, 6, checkpoint_dir=tmp_path)
    assert np.flatnonzero(result.params).tolist() == [*range(12), *range(40, 52)]


def test_a_grain_loader_whose_batches_are_random_keeps_its_place(tmp_path):
    rng = np.random.default_rng(0)
    noisy = grain.MapDataset.range(40).batch(4).map(lambda i: (i, rng.normal(size=4)))
    options = {"workers": 2, "batch_size": 4, "checkpoint_dir": tmp_path}
    for steps in (3, 5):
        loss, tx = lambda w, batch: -4 * w[batch[0]], optax.sgd(1.0)
        result = dj.fit(loss, np.zeros(40), tx, noisy, steps=steps, **options)
    assert result.params.tolist() == [1] * 20 + [0] * 20


def test_checking_a_loader_leaves_its_later_epochs_as_they_were(tmp_path):
    class Noisy:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __iter__(self):
            rows = grain.MapDataset.range(16).shuffle(int(self.rng.integers(99))).batch(4)
            return iter(rows.map(lambda i: i + np.random.default_rng().uniform(0, 0.5, 4)))

    def train(steps, **options):
        loss, options = lambda w, i: -4 * w[i.astype(int)], options | {"batch_size": 4}
        return dj.fit(loss, np.zeros(16), optax.sgd(1.0), Noisy(), steps=steps, **options).params

    train(2, checkpoint_dir=tmp_path, workers=2)
    np.testing.assert_array_equal(train(6, checkpoint_dir=tmp_path, workers=2), train(6, workers=2))


@pytest.mark.parametrize("start, steps", [(0, 10), (40, 13)])
def test_an_unfinished_epoch_goes_on_only_with_its_own_arrays(start, steps):
    result = visits(start + np.arange(40), steps, resume_from=visits(np.arange(40), 3))
    assert result.params[start : start + 40].tolist() == [1] * 40


class Reshuffling:
    """Like TorchData's loader, it holds its place, and a generator that lasts over the epochs."""

    def __init__(self):
        self.rng, self.left = np.random.default_rng(0), np.zeros((0, 8), int)

    def __iter__(self):
        self.left = self.left if len(self.left) else self.rng.integers(53, size=(3, 8))
        while len(self.left):
            rows, self.left = self.left[0], self.left[1:]
            yield X[rows], Y[rows]

    def state_dict(self):
        return {"rng": self.rng.bit_generator.state, "left": self.left}

    def load_state_dict(self, state):
        self.rng.bit_generator.state, self.left = state["rng"], state["left"]


@pytest.mark.parametrize(
    ("length", "when"), [({"steps": 9, "log_every": 2}, 4), ({"epochs": 3}, 1)]
)
def test_a_loaders_state_dict_is_restored(tmp_path, length, when):
    fit(Reshuffling(), checkpoint_dir=tmp_path, callback=stop_at(when), **length)
    resumed = fit(Reshuffling(), checkpoint_dir=tmp_path, **length)
    assert_close(resumed.params, descend(np.random.default_rng(0).integers(53, size=(9, 8)))[0])


def test_a_state_comes_back_with_its_types():
    class Holder:
        value = None
        get_state = lambda self: self.value  # noqa: E731
        set_state = lambda self, value: setattr(self, "value", value)  # noqa: E731

    first, second = Holder(), Holder()
    first.value = {1: (b"\xff", [2**100, None]), "bytes": {"tuple": 0.1}}
    assert restore_state(second, json.loads(json.dumps(saved_state(first))))
    assert second.value == first.value
    first.value = {"file": object()}
    with pytest.warns(UserWarning, match="can't be saved.*object"):
        assert saved_state(first) is None


def test_a_loader_that_comes_back_in_another_order_is_noticed():
    first = fit(lambda _: stream(), steps=3)
    assert_close(fit(lambda _: stream(), steps=5, resume_from=first).params, descend(ROWS[:5])[0])
    with pytest.raises(ValueError, match="come back with other batches"):
        fit(lambda _: stream(ROWS[::-1]), steps=5, resume_from=first)


@pytest.mark.optimized
def test_weights_metrics_and_frozen_leaves_resume_within_an_entry(tmp_path):
    def loss_fn(params, batch):
        values = losses(params["w"] + params["base"], batch)
        return dj.Loss(values, batch[1] > 0, {"x": batch[0][:, 0]})

    def run(data, **options):
        params = {"w": W0, "base": np.ones(3, "f")}
        options |= {"workers": WORKERS, "batch_size": 8, "steps": 6, "log_every": 6}
        return dj.fit(loss_fn, params, SGD, data, trainable={"w": True, "base": False}, **options)

    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 2}
    with pytest.raises(ZeroDivisionError):
        run((1 // (5 - i) * 0 or batch for i, batch in enumerate(stream())), **saving)
    resumed, whole = run(stream(), **saving), run(stream())
    for name in ("loss", "x", "tokens", "examples", "bytes_sent"):
        assert resumed.history[name] == whole.history[name]
    assert_close(whole.history["x"][0], X[ROWS[:6]][Y[ROWS[:6]] > 0, 0].mean())
    assert_close((resumed.params, dj.load(tmp_path)), (whole.params, whole.params), 1e-6)


def test_examples_of_an_unfinished_epoch_still_count_after_resizing(tmp_path):
    options = {"checkpoint_dir": tmp_path, "batch_size": 8}
    with pytest.raises(ZeroDivisionError):
        fit(epochs=2, checkpoint_every=3, callback=lambda *_: 1 / 0, **options)
    history = fit_runs.fit(place(2, "one_device"), SGD, epochs=1, resize=True, **options).history
    assert (history["steps"], history["examples"]) == (6 + 7, 5 * 8 + 7 + 53)
    assert history["bytes_sent"] == 6 * 18 + 7 * 12


def test_a_run_that_diverges_hands_over_its_history():
    batches = ((x * (np.nan if i == 4 else 1), y) for i, (x, y) in enumerate(stream()))
    with pytest.raises(FloatingPointError, match="gradient of step 5") as failed:
        fit(batches, steps=9, log_every=2)
    assert_close(failed.value.history["loss"], descend(ROWS[:4])[1].reshape(2, 2).mean(1))


def test_fit_traces_again_but_compiles_only_what_has_changed(monkeypatch):
    compile_, compiled, changing = jax.stages.Lowered.compile, [], {}
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda x: compiled.append(1) or compile_(x))

    def run(column, scale, size=100):
        changing.update(column=column, scale=np.full(size, scale, "f"))
        loss_fn = lambda w, b: -w * b[changing["column"]] * jax.numpy.max(changing["scale"])  # noqa: E731
        data, tx = (np.ones(4), np.full(4, 2.0)), dj.allreduce(optax.sgd(1.0))
        compiled.clear()
        result = dj.fit(loss_fn, 0.0, tx, data, workers=WORKERS, batch_size=4, epochs=1)
        return result.params.item(), len(compiled)

    assert run(0, 1)[0] == 1
    assert [run(0, 1), run(0, 3), run(1, 3)] == [(1, 0), (3, 1), (6, 1)]
    # Newer versions of JAX keep a large constant out of the program's text.
    assert [run(0, scale, 5000)[0] for scale in (1, 3)] == [1, 3]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "either epochs or steps"),
        ({"steps": 1, "epochs": 1}, TypeError, "either epochs or steps"),
        ({"epochs": 1, "log_every": 1}, ValueError, "log_every needs steps"),
        ({"steps": 2**40}, ValueError, "steps must be at most"),
        ({"steps": 1, "data": iter([])}, ValueError, "no batch"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        fit(**options)

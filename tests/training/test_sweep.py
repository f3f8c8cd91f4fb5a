import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from matplotlib.figure import Figure

import decentjax as dj
from decentjax import plot
from decentjax.training._sweep import _SideBySide

X = np.random.default_rng(0).normal(size=(50, 3)).astype("f")
DATA, RING = (X, X @ np.array([1, -2, 3], "f")), dj.topology.ring(4)
OPTIONS = {"steps": 11, "log_every": 4, "batch_size": 16, "workers": 4}


def losses(w, batch):
    return (batch[0] @ w - batch[1]) ** 2


def start(seed):
    return np.full(3, seed, "f")


def gossip(rate, topology=RING):
    return dj.neighbor_average(topology, optax.sgd(rate))


def assert_equals_separate_runs(make_tx, grid, seeds, loss=losses, params=start, **options):
    fit_options = OPTIONS | {name: x for name, x in options.items() if name != "max_bytes"}
    result = dj.sweep(loss, params, make_tx, DATA, grid=grid, seeds=seeds, **OPTIONS | options)
    for *index, s in np.ndindex(result.diverged.shape):
        point = {name: grid[name][i] for name, i in zip(grid, index, strict=True)}
        seed, tx = result.seeds[s], make_tx(**point)
        history = dj.fit(loss, params(seed), tx, DATA, seed=seed, **fit_options).history
        assert result.history.keys() == {name for name in history if "second" not in name}
        for name, values in result.history.items():
            np.testing.assert_allclose(values[*index, s], history[name], 1e-4, 1e-6, err_msg=name)
    return result


@pytest.fixture
def shapes(monkeypatch):
    """The points and seeds of each program."""
    found, fitting = [], _SideBySide._compile

    def spy(*args):
        result = fitting(*args)
        found.append(result[0])
        return result

    monkeypatch.setattr(_SideBySide, "_compile", spy)
    return found


def test_three_rates_by_five_seeds_are_one_program_and_equal_the_separate_runs(shapes):
    def evaluate(w):
        return {"error": losses(w, DATA).mean()}

    result = assert_equals_separate_runs(gossip, {"rate": [0.01, 0.03, 0.1]}, 5, evaluate=evaluate)
    assert result.history["error"].shape == (3, 5, 3) and shapes == [(3, 5)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*far apart")
def test_settings_that_can_not_be_traced_have_a_program_each(shapes):
    def make_tx(rate, topology, fraction):
        return dj.choco(topology, optax.sgd(rate), dj.compression.top_k(fraction))

    grid = {"topology": [RING], "rate": [0.01, 0.1], "fraction": [0.3, 0.6]}
    assert_equals_separate_runs(make_tx, grid, [7])
    assert shapes == [(2, 1)] * 2


@pytest.mark.slow
def test_a_setting_that_fails_only_in_the_update_is_not_traced():
    def make_tx(rate):
        return dj.allreduce(optax.stateless(lambda grads, _: -float(rate) * grads))

    assert_equals_separate_runs(make_tx, {"rate": [0.01, 0.1]}, 1)


@pytest.mark.slow
def test_a_damper_a_sorter_and_uneven_shards():
    def make_tx(rate):
        return dj.allreduce(optax.chain(optax.sgd(rate), dj.damping.scale_by_damper()))

    options = {"batch_size": dj.damping.adadamp(4), "order": "cd_grab", "steps": 14}
    shards = np.split(np.arange(50), [10, 22, 34])
    assert_equals_separate_runs(make_tx, {"rate": [0.01, 0.05]}, 1, shards=shards, **options)


@pytest.mark.slow
def test_an_nnx_model_with_a_loss_of_tokens():
    def loss(model, batch):
        error = model(batch[0])[:, 0] - batch[1]
        return dj.Loss(error**2, weights=batch[1] > 0, metrics={"size": abs(error)})

    def model(seed):
        return nnx.Linear(3, 1, rngs=nnx.Rngs(seed))

    def evaluate(model):
        return {"bias": model.bias[0]}

    assert_equals_separate_runs(gossip, {"rate": [0.1]}, 2, loss, model, evaluate=evaluate)


@pytest.mark.slow
def test_it_splits_itself_to_fit_in_memory(shapes):
    options = OPTIONS | {"grid": {"rate": [0.01, 0.03, 0.1]}, "seeds": 3}
    whole, *parts = (
        dj.sweep(losses, start, gossip, DATA, max_bytes=most, **options)
        for most in (None, 20_000, 1)
    )
    assert shapes[0] == (3, 3) and 1 < np.prod(shapes[1]) < 9 and shapes[2] == (1, 1)
    for part in parts:
        np.testing.assert_allclose(part.history["loss"], whole.history["loss"], rtol=1e-5)


@pytest.fixture(scope="module")
def result():
    graphs = {"ring": RING, "$all_": dj.topology.complete(4)}
    grid = {"topology": graphs, "rate": np.array([0.01, 0.2, 1e3])}
    return dj.sweep(losses, np.zeros(3), gossip, DATA, grid=grid, seeds=[3, 5], **OPTIONS)


def test_a_point_that_diverges_is_marked_and_spoils_no_other(result):
    assert result.diverged.tolist() == [[[False] * 2, [False] * 2, [True] * 2]] * 2
    loss = result.history["loss"]
    assert np.isnan(loss[:, 2, :, -1]).all() and np.isfinite(loss[:, :2]).all()
    assert result.best(topology="ring") == {"topology": "ring", "rate": 0.2}
    assert result.best(maximize=True)["rate"] == 0.01
    with pytest.raises(ValueError, match="a run diverged"):
        result.best(rate=1e3)


def test_an_entry_whose_batches_were_all_dropped_is_no_divergence():
    def make_tx(rate):
        return optax.chain(dj.drop_nonfinite(), optax.sgd(rate))

    data = X, np.where(np.arange(50) == 3, np.nan, DATA[1])
    options = {"grid": {"rate": [0.1]}, "seeds": 1, "steps": 50, "batch_size": 10}
    result = dj.sweep(losses, np.zeros(3), make_tx, data, **options)
    loss = result.history["loss"][0, 0]
    assert not result.diverged.any() and np.isnan(loss).sum() == 10 and np.nanmin(loss) < 1e-3


def test_seeds_whose_models_differ_in_a_constant_have_a_program_each(shapes):
    class Scaled(nnx.Module):
        def __init__(self, seed):
            self.gain, self.w = 1 + seed % 2, nnx.Param(jnp.full(3, seed + 1, "f"))

    def loss(model, batch):
        return losses(model.gain * model.w[...], batch)

    options = {"grid": {"rate": [0.1]}, "seeds": 3, "steps": 1, "batch_size": 50}
    result = dj.sweep(
        loss, lambda seed: Scaled(seed), lambda rate: optax.sgd(rate), DATA, **options
    )
    expected = [losses(np.full(3, w), DATA).mean() for w in (1, 4, 3)]
    np.testing.assert_allclose(result.history["loss"].ravel(), expected, 1e-5)
    assert shapes == [(1, 2), (1, 1)]


def test_a_model_with_an_attribute_func_is_no_function_of_the_seed():
    model = nnx.Dict(func=nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
    options = {"grid": {"rate": [0.1]}, "seeds": 1, "steps": 1, "batch_size": 50}
    loss = lambda model, batch: model.func(batch[0])[:, 0] ** 2  # noqa: E731
    result = dj.sweep(loss, model, lambda rate: optax.sgd(rate), DATA, **options)
    np.testing.assert_allclose(result.history["loss"], loss(model, DATA).mean(), 1e-3)


@pytest.mark.slow
def test_a_decay_that_float32_can_not_tell_from_its_neighbors_is_not_traced():
    assert_equals_separate_runs(lambda b2: optax.adam(0.1, b2=b2), {"b2": [0.99, 0.999999]}, 1)


def test_the_frame_has_a_row_for_each_entry(result):
    frame = result.to_frame()
    rows = frame.query("topology == 'ring' and rate == 0.2 and seed == 5")
    assert len(frame) == 2 * 3 * 2 * 3 and rows.steps.tolist() == [4, 8, 11]
    np.testing.assert_array_equal(rows.loss, result.history["loss"][0, 1, 1])
    assert frame.diverged.equals(frame.rate == 1e3)


def test_the_plot_has_the_mean_and_the_range_of_the_seeds(result):
    ax = plot.sweep(result, "bytes_sent", tune="rate", ax=(figure := Figure()).subplots())
    figure.canvas.draw()
    assert [line.get_label() for line in ax.lines] == ["ring, rate=0.2", "$all_, rate=0.2"]
    loss, sent = (result.history[key][0, 1] for key in ("loss", "bytes_sent"))
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [sent[0], loss.mean(0)])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == set(loss.ravel())
    labels = [line.get_label() for line in plot.sweep(result, ax=Figure().subplots()).lines]
    assert labels[2] == "ring, rate=1e+03, diverged" and len(labels) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"rate": 0.1}}, "list or a dict"),
        ({"grid": {"rate": []}}, "1 to 100,000 runs"),
        ({"grid": {"rate": range(1000)}, "seeds": 1000}, "1 to 100,000 runs"),
        ({"seeds": [1, 1]}, "different"),
        ({"make_tx": gossip(0.1)}, "make_tx must be a function"),
        ({"data": itertools.repeat(DATA)}, "as arrays"),
        ({"evaluate": lambda w: {"w": float(w[0])}}, "sweep traces evaluate"),
        ({"evaluate": lambda w: {"w": w}}, "dict of numbers"),
        ({"evaluate": lambda w: {"loss": jnp.sum(w)}}, "its own 'loss'"),
    ],
)
def test_bad_input(change, message):
    arguments = {"make_tx": gossip, "data": DATA, "grid": {"rate": [0.1]}, "seeds": 1} | OPTIONS
    with pytest.raises((TypeError, ValueError, jax.errors.JAXTypeError), match=message):
        dj.sweep(losses, start, **arguments | change)

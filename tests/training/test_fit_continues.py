"""A folder goes on only with its own experiment, and a loader from where it was."""

import functools
import random

import grain
import numpy as np
import optax
import pytest

import decentjax as dj

START = {"w": 0.0, "base": np.array([1.0, 2.0])}


def pull(sign=1):
    return lambda params, x: (params["w"] - sign * params["base"].sum() * x) ** 2


@pytest.fixture
def train(tmp_path):
    def train(steps, loss=None, start=START, tx=None, data=None, **options):
        usual = {"batch_size": 4, "workers": 2, "trainable": {"w": True, "base": False}}
        usual |= {"steps": steps, "checkpoint_dir": tmp_path}
        data = np.ones(8) if data is None else data
        return dj.fit(loss or pull(), start, tx or optax.adam(0.5), data, **usual | options)

    return train


OTHERS = {
    "its loss is": {"loss": pull(-1)},
    "other frozen weights": {"start": START | {"base": np.array([2.0, 1.0])}},
    "ScaleByBeliefState": {"tx": optax.adabelief(0.5)},
}


@pytest.mark.parametrize("message", OTHERS)
def test_another_experiment_is_refused_unless_resized(train, message):
    train(4)
    for steps in (4, 8):
        with pytest.raises(ValueError, match=f"another experiment.*{message}.*resize=True"):
            train(steps, **OTHERS[message])
    result = train(8, resize=True, **OTHERS[message])
    assert result.history["steps"].tolist() == [4, 8]
    assert result.params["base"].tolist() == OTHERS[message].get("start", START)["base"].tolist()


def test_a_finished_run_of_a_loader_is_checked_too(train):
    train(4, data=lambda epoch: [np.ones(4)] * 2)
    with pytest.raises(ValueError, match="another experiment"):
        train(4, pull(-1), data=lambda epoch: [np.ones(4)] * 2)


def test_a_new_rate_and_batch_size_are_a_continuation(train):
    def slope(params, x):
        return params["w"] * x

    sgd = optax.inject_hyperparams(optax.sgd)
    first = train(10, slope, tx=sgd(1.0))
    assert np.isclose(train(20, slope, tx=sgd(0.001), batch_size=8).params["w"], -10.01)
    in_memory = train(20, slope, tx=sgd(0.5), checkpoint_dir=None, resume_from=first)
    assert np.isclose(in_memory.params["w"], -15)


def uses(loader, steps, folder, batch_size=8, **options):
    """How often each of 80 examples has been used, times the share of a batch that it was."""
    options = {"workers": 2, "batch_size": batch_size, "checkpoint_dir": folder} | options
    result = dj.fit(
        lambda w, i: -8 * w[i], np.zeros(80), optax.sgd(1.0), loader, steps=steps, **options
    )
    return np.asarray(result.params).round(3)


def by_numpy():
    np.random.seed(0)
    return lambda epoch: np.random.permutation(80).reshape(-1, 8)


def by_python():
    random.seed(0)
    return lambda epoch: np.reshape(random.sample(range(80), 80), (-1, 8))


def by_torch(own_generator=False, **options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(1) if own_generator else None
    return torch.utils.data.DataLoader(np.arange(80), 8, True, generator=generator, **options)


def by_batch_sampler():
    torch = pytest.importorskip("torch")
    sampler = torch.utils.data.RandomSampler(range(80), generator=torch.Generator().manual_seed(1))
    batches = torch.utils.data.BatchSampler(sampler, 8, False)
    return torch.utils.data.DataLoader(np.arange(80), batch_sampler=batches)


class ByItsOwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(80).reshape(-1, 8))


def by_closure():
    def order():
        return rng.permutation(80)

    rng = np.random.default_rng(0)
    return lambda epoch: order().reshape(-1, 8)


def by_partial():
    def batches(rng, epoch):
        return rng.permutation(80).reshape(-1, 8)

    return functools.partial(batches, np.random.default_rng(0))


def test_an_evaluation_that_draws_from_the_loaders_generator_changes_no_order(tmp_path):
    """As iterating any `DataLoader` does."""
    options = {"evaluate": lambda _: {"drawn": np.random.random()}, "log_every": 5}
    for steps in (10, 15, 25):
        found = uses(by_numpy(), steps, tmp_path, **options)
    np.testing.assert_array_equal(found, uses(by_numpy(), 25, None, **options))


@pytest.mark.parametrize(
    "make",
    [
        by_numpy,
        ByItsOwnGenerator,
        by_closure,
        pytest.param(by_partial, marks=pytest.mark.slow),
        pytest.param(by_batch_sampler, marks=pytest.mark.slow),
        pytest.param(by_python, marks=pytest.mark.slow),
        pytest.param(by_torch, marks=pytest.mark.slow),
        pytest.param(lambda: by_torch(own_generator=True), marks=pytest.mark.slow),
    ],
)
def test_a_shuffling_loader_goes_on_as_if_it_had_not_stopped(make, tmp_path):
    for steps in (10, 14, 20, 25):
        found = uses(make(), steps, tmp_path)
    np.testing.assert_array_equal(found, uses(make(), 25, None))


def test_a_loader_that_comes_back_in_another_order_is_refused(tmp_path):
    def loader(seed):
        return lambda epoch: np.random.default_rng(seed).permutation(80).reshape(-1, 8)

    uses(loader(0), 4, tmp_path)
    with pytest.raises(ValueError, match=r"repeated and others missed.*resize=True"):
        uses(loader(1), 10, tmp_path)
    assert uses(loader(1), 10, tmp_path, resize=True).sum() == 80


def endless(size):
    return grain.MapDataset.source(np.arange(80)).shuffle(seed=0).repeat().batch(size)


def test_resizing_keeps_the_place_in_an_endless_loader(tmp_path):
    uses(endless(8), 5, tmp_path, workers=4)
    assert (uses(endless(8), 10, tmp_path, resize=True) == 1).all()


def test_a_new_batch_size_keeps_it_too(tmp_path):
    uses(endless(8), 5, tmp_path)
    # What is left of the third batch of 16, and then two whole ones.
    found = uses(endless(16), 8, tmp_path, batch_size=16)
    assert sorted(found) == [0.5] * 32 + [1] * 48

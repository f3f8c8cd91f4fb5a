"""What the release c0f79d1 computed is reproduced, and what it stored opens and goes on."""

import json
import pickle
import re
import shutil
import warnings

import jax
import numpy as np
import pytest

import decentjax as dj
from tests.checkpoint import recorded, released
from tests.checkpoint.test_released import assert_same_up_to_rounding, shapes, with_a_module

pytestmark = pytest.mark.filterwarnings(
    "ignore:The workers ended far apart",
    "ignore:.*saves no bytes",
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
)


@pytest.fixture(scope="module")
def archive(old_defaults, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    shutil.unpack_archive(recorded.ARCHIVE, folder)
    return folder


@pytest.fixture(scope="module")
def expected(archive):
    return json.loads((archive / "expected.json").read_text())


@pytest.fixture
def copy_of(archive, tmp_path):
    return lambda name: shutil.copytree(archive / name, tmp_path / name)


def slow_but(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def assert_same_outcome(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert_same_up_to_rounding(actual[name], values, name)


@pytest.mark.parametrize("name", slow_but(recorded.settings(), "short_batch", "loader_tokens"))
def test_fit_reproduces_the_history(expected, name):
    assert_same_outcome(recorded.outcome(recorded.fit_with(name)), expected["fit"][name])


@pytest.mark.parametrize("name", slow_but(recorded.CHECKPOINTED, "tokens"))
@pytest.mark.optimized
def test_fit_goes_on_from_inside_an_entry(expected, copy_of, name):
    entries = []
    saving = {"checkpoint_dir": copy_of(name), "checkpoint_every": 6}
    result = recorded.fit_with(name, callback=lambda _, entry: entries.append(entry), **saving)
    assert_same_outcome(recorded.outcome(result), expected["fit"][name])
    assert min(entry["steps"] for entry in entries) > 6


@pytest.mark.slow
def test_resume_from_reproduces_a_run_that_gained_workers(expected):
    assert_same_outcome(recorded.outcome(recorded.resumed_with_more_workers()), expected["resized"])


@pytest.mark.slow
def test_sweep_reproduces_the_histories(expected):
    assert_same_outcome(recorded.swept(), expected["sweep"])


def test_a_trainer_goes_on(expected, copy_of):
    assert_same_outcome(recorded.trainer_steps(copy_of("trainer")), expected["trainer"])


@pytest.mark.slow
def test_every_mixer_stays_on_its_trajectory(archive, expected):
    with warnings.catch_warnings(action="ignore"):  # Some are ill-advised.
        txs = recorded.algorithms()
    restored = dj.Checkpoints(archive / "algorithms", released.four_workers()).restore(shapes(txs))
    state, step = restored.state, released.stepper(txs)
    for _ in range(restored.step, released.LAST):
        state = step(state)
    found = {name: released.flat(params) for name, params in state["params"].items()}
    assert_same_outcome(found, expected["algorithms"])


@pytest.mark.parametrize("name", slow_but(recorded.ISLANDS, "default"))
def test_a_run_of_two_islands_opens_and_goes_on(expected, copy_of, name):
    folder, (stored, later) = copy_of(f"islands_{name}"), expected["islands"][name]
    if name != "sparse":  # The islands' last step ended a round of "v".
        assert_same_up_to_rounding(dj.load(folder)["v"].ravel(), stored[:30])
    recorded.island_steps(folder, name, "oslo", 4)
    # What was recorded is the run's model, and one more step of "w".
    v, w = jax.tree.leaves(dj.load(folder))
    found = np.concatenate([v.ravel(), (w + recorded.waves(w.shape, 4) / 8).ravel()])
    if name == "default":
        assert_same_up_to_rounding(found, later)
    else:  # Stored deltas decode as they did, but new ones use all four codes of 2 bits.
        assert np.linalg.norm(np.subtract(found, later)) < 0.3 * np.linalg.norm(
            np.subtract(later, stored)
        )


PLAIN = ["growing", "diloco", "streaming_diloco", "sparse_loco", "gradient_tracking", "top_k"]
WITH_CODE = ["power_sgd", "choco", "qadam", "win_put", "batch_norm"]
WITH_CODE += ["own_parts", "built_parts", "built_mixers"]


@pytest.mark.parametrize("name", ["default", *slow_but(PLAIN), *map(with_a_module, WITH_CODE)])
def test_a_pickled_estimator_predicts_and_goes_on(archive, expected, name):
    estimator = pickle.loads((archive / f"{name}.pickle").read_bytes())
    before, after = expected["estimators"][name]
    assert_same_up_to_rounding(released.predictions(estimator), before)
    estimator = pickle.loads(pickle.dumps(estimator))
    estimator.partial_fit(released.X, released.targets(estimator))
    assert_same_up_to_rounding(released.predictions(estimator), after, name)


@pytest.mark.parametrize("name", slow_but(["default", *WITH_CODE[-4:], "win_put"], "default"))
def test_a_new_pickle_names_nothing_private(name):
    estimator = recorded.estimators()[name]
    data = pickle.dumps(estimator.fit(released.X, released.targets(estimator)))
    assert re.findall(rb"decentjax[\w.]*\._\w*", data) == []
    copy = pickle.loads(data)
    for one in (estimator, copy):
        one.partial_fit(released.X, released.targets(one))
    np.testing.assert_array_equal(released.predictions(copy), released.predictions(estimator))


def test_a_pickle_of_a_newer_format_is_refused():
    estimator = recorded.estimators()["default"]
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        estimator.__setstate__(estimator.__getstate__() | {"format": 4})

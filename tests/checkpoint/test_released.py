"""What version 0.2.0 stored opens, and goes on as it did there."""

import json
import pickle
import re
import shutil
import sys
import warnings

import jax
import numpy as np
import pytest

import decentjax as dj
from tests.checkpoint import released

#: One for each thing that the conversion does.
FEW = ["injected", "win_put_send", "local_power_sgd", "accumulate", "qadam_warm"]
#: With 8-bit messages, rounding now and then tips a value over to the next of 255 levels.
EIGHT_BITS = re.compile(r"choco|local_everything|.*bytegrad|low_precision.*|qadam(_warm.*)?")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(released.ARCHIVE, folder)
    return folder


@pytest.fixture(scope="module")
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@pytest.fixture(scope="module")
def txs(old_defaults):
    with warnings.catch_warnings(action="ignore"):  # Some are ill-advised.
        return released.algorithms()


def shapes(txs, n=4):
    one = jax.eval_shape(lambda: released.start(txs))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((n, *x.shape), x.dtype), one)


@pytest.fixture(scope="module")
def restored(stored, txs):
    return dj.Checkpoints(stored / "algorithms", released.four_workers()).restore(shapes(txs))


def assert_same_up_to_rounding(actual, expected, name=""):
    atol = 1e-3 if EIGHT_BITS.fullmatch(name) else 2e-5
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("few", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:.*saves no bytes")
def test_every_algorithm_stays_on_its_trajectory(restored, txs, expected, few):
    chosen = {name: tx for name, tx in txs.items() if (name in FEW) == few}
    state, step = restored.state, released.stepper(chosen)
    for _ in range(restored.step, released.LAST):
        state = step(state)
    for name in chosen:
        found = released.flat(state["params"][name])
        if name in ("link_gossip", "link_tracking"):  # They follow another rule now.
            left = abs(released.flat(restored.state["params"][name]) - expected["algorithms"][name])
            assert abs(found - expected["algorithms"][name]).mean() < left.mean() / 3, name
        else:
            assert_same_up_to_rounding(found, expected["algorithms"][name], name)


@pytest.mark.slow
def test_the_next_checkpoint_is_saved_beside_the_old(stored, restored, tmp_path):
    folder = shutil.copytree(stored / "algorithms", tmp_path / "run")
    with dj.Checkpoints(folder, released.four_workers()) as checkpoints:
        checkpoints.save(6, restored.state)
    old, new = (dj.load(folder, step=step)["choco"]["v"] for step in (5, 6))
    np.testing.assert_array_equal(old, new)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "other", "message"),
    [
        ("choco", "win_put", r"choco/mixer is PublishedState there and a state of \(mailboxes"),
        ("gradient_tracking", "push_sum", "is GradientTrackingState there"),
        ("allreduce", "top_k", "allreduce/compression is absent there"),
        ("power_sgd_1", "power_sgd", "factors is float32"),
        ("power_sgd_1", "top_k", "factors/1 is float32"),
        ("local_sgd", "local_compressed", "outer/compression is absent there"),
    ],
)
def test_another_algorithm_is_refused(stored, txs, name, other, message):
    checkpoints = dj.Checkpoints(stored / "algorithms", released.four_workers())
    with pytest.raises(ValueError, match=message):
        checkpoints.restore(shapes(txs | {name: txs[other]}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batches", "damped"])
@pytest.mark.filterwarnings("ignore:The workers ended far apart")
def test_fit_goes_on(old_defaults, stored, expected, name, tmp_path):
    folder = shutil.copytree(stored / name, tmp_path / "run")
    before = (folder / "decentjax-00000006/manifest.json").read_bytes()
    assert_same_up_to_rounding(released.train(name, folder), expected["fit"][name])
    assert (folder / "decentjax-00000006/manifest.json").read_bytes() == before


def test_a_checkpoint_that_orbax_never_joined_opens(stored, tmp_path):
    """As under a path with brackets."""
    folder = shutil.copytree(stored / "damped", tmp_path / "layers=[64, 64]")
    next(folder.glob("*/arrays/manifest.ocdbt")).unlink()
    np.testing.assert_array_equal(dj.load(folder), dj.load(stored / "damped"))


def with_a_module(name):
    """The pickle of a Flax module holds Python's bytecode, and JAX's and Flax's private names."""
    differs = sys.version_info[:2] != (3, 11) or jax.__version_info__[:2] != (0, 10)
    skip = pytest.mark.skipif(differs, reason="it was pickled by Python 3.11 with JAX 0.10")
    return pytest.param(name, marks=[skip, pytest.mark.slow])


@pytest.mark.parametrize(
    "name",
    [
        "default",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("growing", "diloco")),
        *map(with_a_module, ["power_sgd", "choco", "qadam", "win_put"]),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.filterwarnings("ignore:The workers ended far apart")
def test_a_pickled_estimator_predicts_and_goes_on(old_defaults, stored, expected, name):
    estimator = pickle.loads((stored / f"{name}.pickle").read_bytes())
    before, after = expected["estimators"][name]
    assert_same_up_to_rounding(released.predictions(estimator), before)
    for _ in range(2):  # It can be pickled again, before its state is converted and after.
        estimator = pickle.loads(pickle.dumps(estimator))
        if estimator.n_iter_ == 1:
            estimator.partial_fit(released.X, released.targets(estimator))
        assert_same_up_to_rounding(released.predictions(estimator), after, name)

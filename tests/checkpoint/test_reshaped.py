"""Stored states that have another shape today open whole, and go on."""

import json
import pickle
import shutil

import numpy as np
import pytest

from tests.checkpoint import reshaped
from tests.checkpoint.released import X, Y
from tests.helpers import assert_close

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:The workers ended far apart",
        "ignore::sklearn.exceptions.InconsistentVersionWarning",
    ),
]


@pytest.fixture
def expected(tmp_path):
    shutil.unpack_archive(reshaped.ARCHIVE, tmp_path)
    return {k: np.array(x) for k, x in json.loads((tmp_path / "expected.json").read_text()).items()}


@pytest.mark.parametrize("name", reshaped.RUNS)
def test_a_run_opens_whole_and_goes_on(tmp_path, expected, name):
    saved, later = expected[name]
    with pytest.warns(UserWarning, match="has done all 10 steps"):
        assert_close(reshaped.fit(name, 10, tmp_path / name).worker_params, saved, 1e-6)
    result = reshaped.fit(name, 15, tmp_path / name)
    assert result.params.dtype == reshaped.RUNS[name][0].dtype
    # The link now pulls otherwise, and a master rounds otherwise, but the run heads the same way.
    found = np.asarray(result.worker_params, float)
    assert np.linalg.norm((found - later).mean(0)) < 0.3 * np.linalg.norm((later - saved).mean(0))


def test_an_estimator_under_scaled_sign_goes_on_with_the_rule_of_its_time(tmp_path, expected):
    estimator = pickle.loads((tmp_path / "scaled_sign.pickle").read_bytes())
    found = [estimator.predict(X), estimator.partial_fit(X, Y).predict(X)]
    assert_close(np.array(found), expected["scaled_sign"], 1e-4)

"""States of the release c0f79d1 that have another shape today, in tests/data/reshaped_c0f79d1.zip.

`python -m tests.checkpoint.reshaped` wrote the archive, with that release on the path. What this
file asks for must never change.
"""

import json
import pickle
import shutil
import tempfile
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import decentjax as dj
from tests.checkpoint.released import X, Y, four_workers, waves

ARCHIVE = Path(__file__).parents[1] / "data/reshaped_c0f79d1.zip"
RING, START = dj.topology.ring(4), waves(X.shape[1:], 1.0)
#: The first parameters and the rule of each run.
RUNS = {
    "link": (START, optax.chain(dj.neighbor_average(RING), optax.sgd(0.05))),
    "link_before_adam": (START, optax.chain(dj.neighbor_average(RING), optax.adam(0.05))),
    "bfloat16": (jnp.bfloat16(START), dj.allreduce(optax.adam(0.05))),
}


def fit(name, steps, folder):
    def losses(w, batch):
        return (batch[0] @ w - batch[1]) ** 2

    options = {"batch_size": 8, "workers": four_workers(), "log_every": 5, "checkpoint_dir": folder}
    return dj.fit(losses, *RUNS[name], (X, Y), steps=steps, **options)


def write(folder):
    from decentjax.sklearn import DampedRegressor

    expected = {}
    for name in RUNS:
        saved = fit(name, 10, folder / name)
        with tempfile.TemporaryDirectory() as scratch:
            later = fit(name, 15, shutil.copytree(folder / name, f"{scratch}/run"))
        expected[name] = [saved.worker_params, later.worker_params]
    two = {"max_epochs": 1, "random_state": 0, "batch_size": 8, "min_workers": 2, "max_workers": 2}
    estimator = DampedRegressor(algorithm="scaled_sign", **two).fit(X, Y)
    (folder / "scaled_sign.pickle").write_bytes(pickle.dumps(estimator))
    expected["scaled_sign"] = [estimator.predict(X), estimator.partial_fit(X, Y).predict(X)]
    text = json.dumps(expected, default=lambda array: np.asarray(array, float).round(7).tolist())
    (folder / "expected.json").write_text(text)


if __name__ == "__main__":
    assert not ARCHIVE.exists()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        write(Path(scratch))
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", scratch)

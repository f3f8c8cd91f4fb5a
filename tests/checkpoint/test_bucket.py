"""Checkpoints on an S3 server: SeaweedFS, in a network namespace that has only a loopback.

Run as a module, in such a namespace, this starts the server and tries it.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorstore

import decentjax as dj
from benchmarks import s3
from decentjax.checkpoint import _arrays, _store
from decentjax.checkpoint._store import open_store
from decentjax.cli import main
from tests.processes import Job, launch, write_script

ROOT = Path(__file__).parents[2]
TRAIN = """
import sys, numpy as np, optax, decentjax as dj
dj.initialize()
x = np.linspace(-1, 1, 16)
tx = dj.neighbor_average(dj.topology.ring(2), optax.sgd(0.1, momentum=0.5))
losses = lambda w, x: (w["slope"] * x - w["goal"] * x) ** 2
options = {"batch_size": 8, "order": None, "workers": 2, "checkpoint_dir": sys.argv[1]}
options["trainable"] = {"slope": True, "goal": False}
dj.fit(losses, {"slope": 0.0, "goal": 3.0}, tx, x, epochs=2, **options)
result = dj.fit(losses, {"slope": 9.0, "goal": 3.0}, tx, x, epochs=5, **options)
print("slope", result.params["slope"])
"""


def test_urls_name_the_bucket_and_the_prefix():
    """Google's side is never reached by a test."""
    store = open_store("gs://my-bucket/runs/a/") / "arrays"
    assert (store.bucket, store.prefix) == ("my-bucket", "runs/a/arrays/")
    spec = tensorstore.KvStore.Spec(_store.bucket_spec(store.scheme, store.bucket)).to_json()
    assert (spec["driver"], spec["bucket"]) == ("gcs", "my-bucket")
    assert dj.Checkpoints("s3://my-bucket", dj.Workers(2)).directory == "s3://my-bucket"


@pytest.mark.slow
def test_on_a_local_s3_server(tmp_path):
    if reason := s3.unavailable():
        pytest.skip(reason)
    command = [*s3.ISOLATED, sys.executable, "-m", "tests.checkpoint.test_bucket", tmp_path]
    with Job(command, s3.environment(), ROOT) as job:
        assert job.wait() == 0, job.output


def try_it(folder):
    workers, rows = dj.Workers(4), np.arange(12, dtype=np.float32).reshape(4, 3)
    _arrays._CHUNK_BYTES = 8  # So that a shard is several files.
    store = open_store(url := "s3://runs/layers=[64, 64]")
    with dj.Checkpoints(url, workers, keep=2) as checkpoints:
        assert checkpoints.restore({"params": rows}) is None
        for step in (1, 2, 3):
            checkpoints.save(step, {"params": step * rows}, background=step > 1)
    assert sorted(store.names()) == ["decentjax-00000002", "decentjax-00000003"]
    np.testing.assert_array_equal(checkpoints.restore({"params": rows}).state["params"], 3 * rows)
    assert main(["export", url, str(folder / "model.safetensors")]) == 0

    (store / "decentjax-00000003/arrays/0").delete("c")
    with pytest.warns(UserWarning, match="Falling back to step 2"):
        np.testing.assert_array_equal(dj.load(url), 2 * rows.mean(0))
    with pytest.raises(ValueError, match="not decentjax checkpoints"):
        dj.Checkpoints("s3://runs", workers).save(1, rows)

    script = write_script(folder, TRAIN)
    (slope,) = {*launch(script, "s3://runs/fit", n=2).wait_for(r"slope (.*)", 2)}
    assert 2 < float(slope) < 4 and dj.load("s3://runs/fit")["slope"] == np.float32(slope)
    assert dj.load("s3://runs/fit")["goal"] == 3
    kinds = sorted(name.split("-")[0] for name in open_store("s3://runs/fit").names())
    assert kinds == [*["decentjax"] * 3, "frozen"]

    os.environ["AWS_SECRET_ACCESS_KEY"] = "wrong"
    _store._connect.cache_clear()
    _store._lister.cache_clear()
    with (
        pytest.raises(OSError, match="Can't use s3://runs/other"),
        dj.Checkpoints("s3://runs/other", workers),
    ):
        pass


if __name__ == "__main__":
    s3.Server(Path(sys.argv[1], "server"))
    try_it(Path(sys.argv[1]))

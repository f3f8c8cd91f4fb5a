"""The tests of islands again, on an S3 server in a network namespace.

Run as a module, in such a namespace, this starts the server and runs them.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import decentjax as dj
from benchmarks import s3
from tests.islands.helpers import Walker, log_of
from tests.processes import Job

ROOT, BUCKET = Path(__file__).parents[2], os.getenv("ISLANDS_TEST_BUCKET")
inside = pytest.mark.skipif(not BUCKET, reason="test_on_a_local_s3_server runs it")


@pytest.mark.slow
def test_on_a_local_s3_server(tmp_path):
    if reason := s3.unavailable():
        pytest.skip(reason)
    command = [*s3.ISOLATED, sys.executable, "-m", "tests.islands.test_s3", tmp_path]
    with Job(command, s3.environment() | {"ISLANDS_TEST_BUCKET": "s3://runs"}, ROOT) as job:
        assert job.wait(900) == 0, job.output


@inside
@pytest.mark.parametrize(
    ("variable", "value", "bucket", "message"),
    [
        ("AWS_SECRET_ACCESS_KEY", "hunter2", BUCKET, "access was denied"),
        ("AWS_SESSION_TOKEN", "hunter2", BUCKET, "Can't use s3://runs/a"),
        ("AWS_REGION", "us-east-1", "s3://missing", "no such bucket"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:1", BUCKET, "Can't use s3://runs/a: .*127.0.0.1"),
    ],
)
def test_a_bucket_that_can_not_be_used(monkeypatch, variable, value, bucket, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(OSError, match=message) as caught:
        dj.Island(f"{bucket}/a").join({"w": np.zeros(2)})
    assert "hunter2" not in str(caught.value) and s3.KEYS["secretKey"] not in str(caught.value)


@inside
def test_large_objects_go_in_parts_and_no_secret_is_stored(url):
    Walker(url, "a", 1.0, {"w": np.zeros(5_000_000)}).walk(2).finish()
    assert (dj.load(url)["w"] == 2).all()
    store = log_of(url).store
    keys = ["islands.json", *(f"islands-log/{name}" for name in store.stamps("islands-log"))]
    text = b"".join(store.read(key, 2**20) for key in keys).decode()
    assert not any(secret in text for secret in s3.KEYS.values())


if __name__ == "__main__":
    s3.Server(Path(sys.argv[1], "server"))
    options = ["-q", "--tb=short", "-m", "not slow", f"--basetemp={sys.argv[1]}/tests"]
    # The other files test arithmetic and reading, which are the same on any store.
    files = [f"tests/islands/test_{name}.py" for name in ("s3", "buckets", "faults", "joining")]
    sys.exit(pytest.main([*options, *files]))

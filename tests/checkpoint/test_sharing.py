"""Saves in the background, and other jobs and readers in the same folder."""

import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import decentjax as dj
from decentjax.checkpoint import _arrays, _claim
from tests.processes import Job, write_script

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def workers():
    return dj.Workers(4)


@pytest.fixture
def gate(monkeypatch):
    """Arrays are written only once this is set."""
    event, write = threading.Event(), _arrays.write
    monkeypatch.setattr(_arrays, "write", lambda *a, **k: event.wait(60) and write(*a, **k))
    yield event
    event.set()


def test_a_background_save_keeps_the_state_of_its_moment(tmp_path, workers, gate):
    state = workers.shard({"params": ROWS})
    with dj.Checkpoints(tmp_path, workers) as checkpoints:
        checkpoints.save(1, state, metadata := [1], process_metadata=metadata, background=True)
        metadata.append(2)
        workers.map(lambda x: jax.tree.map(lambda x: -x, x), donate_argnums=0)(state)
        assert state["params"].is_deleted()
        with pytest.raises(FileNotFoundError):
            dj.load(tmp_path)
        with ThreadPoolExecutor() as reader:
            assert reader.submit(checkpoints.restore, {"params": ROWS}).result() is None
        gate.set()
    assert os.listdir(tmp_path) == ["decentjax-00000001"]
    step, state, metadata, saved_workers, _ = restored = checkpoints.restore({"params": ROWS})
    np.testing.assert_array_equal(state["params"], ROWS)
    assert (step, metadata, saved_workers, restored.process_metadata) == (1, [1], 4, [[1]])


def test_objects_of_one_job_share_the_folder_and_its_saves(tmp_path, workers):
    first, second = dj.Checkpoints(tmp_path, workers), dj.Checkpoints(tmp_path, workers)
    first.save(1, ROWS, background=True)
    second.save(2, ROWS, background=True)
    assert first.restore(ROWS).step == 2
    shutil.rmtree(tmp_path)  # With the claim.
    first.save(1, ROWS)
    del first, second
    assert os.listdir(tmp_path) == ["decentjax-00000001"]


@pytest.mark.parametrize("then", ["save", "restore", "wait", "end"])
def test_a_failure_in_the_background_reaches_the_caller(tmp_path, workers, monkeypatch, then):
    with (
        pytest.raises(OSError, match=r"Not a directory.*Earlier checkpoints are intact"),
        dj.Checkpoints(tmp_path, workers, keep=1) as checkpoints,
    ):
        checkpoints.save(1, ROWS)
        monkeypatch.setattr(_arrays, "write", lambda *_, **__: os.mkdir("/dev/null/full"))
        checkpoints.save(2, ROWS, background=True)
        if then != "end":
            getattr(checkpoints, then)(*{"save": (3, ROWS), "restore": (ROWS,), "wait": ()}[then])
            pytest.fail("no error")
    assert os.listdir(tmp_path) == ["decentjax-00000001"]


def test_an_error_in_the_loop_does_not_lose_the_save(tmp_path, workers):
    with pytest.raises(KeyError), dj.Checkpoints(tmp_path, workers) as checkpoints:
        checkpoints.save(1, ROWS, background=True)
        raise KeyError
    assert os.listdir(tmp_path) == ["decentjax-00000001"]


def test_a_reader_follows_a_job_that_retires_what_it_reads(tmp_path, workers, monkeypatch):
    checkpoints, read = dj.Checkpoints(tmp_path, workers, keep=1), _arrays.read
    checkpoints.save(1, {"params": ROWS})

    def overtaken(*args):
        monkeypatch.setattr(_arrays, "read", read)
        checkpoints.save(2, {"params": 2 * ROWS})
        return read(*args)

    monkeypatch.setattr(_arrays, "read", overtaken)
    np.testing.assert_array_equal(dj.load(tmp_path), 2 * ROWS.mean(0))  # And with no warning.


def test_a_claim_from_another_machine_counts_while_it_moves(tmp_path, workers, monkeypatch):
    monkeypatch.setattr(_claim, "_BEAT", 0.05)
    theirs, over = tmp_path / ".claim-elsewhere-1-ab", threading.Event()
    theirs.write_text("")

    def beat():
        while not over.wait(0.01):
            theirs.write_bytes(os.urandom(8))

    (heart := threading.Thread(target=beat)).start()
    try:
        with pytest.raises(ValueError, match="Another job is saving"):
            dj.Checkpoints(tmp_path, workers).save(1, ROWS)
    finally:
        over.set()
        heart.join()
    assert os.listdir(tmp_path) == [theirs.name]
    monkeypatch.setattr(_claim, "_SILENCE", 0.2)
    dj.Checkpoints(tmp_path, workers).save(1, ROWS)
    assert os.listdir(tmp_path) == ["decentjax-00000001"]


def test_a_job_that_has_lost_its_claim_commits_and_removes_nothing(tmp_path, workers, gate):
    checkpoints = dj.Checkpoints(tmp_path, workers, keep=1)
    checkpoints.save(1, ROWS, background=True)
    next(tmp_path.glob(".claim-*")).unlink()
    (tmp_path / "decentjax-00000007.unfinished").touch()  # The new owner's.
    gate.set()
    with pytest.raises(OSError, match="claim is gone"):
        checkpoints.wait()
    assert checkpoints.restore(ROWS) is None
    assert (tmp_path / "decentjax-00000007.unfinished").exists()


FIRST_JOB = """
import sys, time, numpy as np, decentjax as dj
checkpoints = dj.Checkpoints(sys.argv[1], dj.Workers(4))
checkpoints.save(int(sys.argv[2]), np.ones((4, 3)), background=True)
if sys.argv[2] == "1":
    checkpoints.wait()
    print("saved", flush=True)
    time.sleep(400)
"""


@pytest.mark.slow
def test_a_second_job_is_refused_until_the_first_is_killed(tmp_path, workers, monkeypatch):
    monkeypatch.setattr(_claim, "_SILENCE", 1e9)  # A restart must not need to wait it out.
    command = [sys.executable, write_script(tmp_path, FIRST_JOB), folder := tmp_path / "run"]
    checkpoints = dj.Checkpoints(folder, workers)
    with Job([*command, 1]) as first:
        first.wait_for("saved")
        assert checkpoints.restore(ROWS).step == 1
        with pytest.raises(ValueError, match="Another job is saving"), checkpoints:
            pass
        first.process.send_signal(signal.SIGKILL)
        first.wait()
    with checkpoints:
        checkpoints.save(2, ROWS)
    with Job([*command, 3]) as last:  # It ends without waiting for its save.
        assert last.wait() == 0, last.output
    assert sorted(os.listdir(folder)) == [f"decentjax-0000000{step}" for step in (1, 2, 3)]

"""`fit` in real processes."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import decentjax as dj
from tests.cluster import fit_runs
from tests.helpers import assert_close
from tests.processes import launch
from tests.training.common import X, Y, example_grads, losses

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fit")


@pytest.fixture(scope="module")
def both(folder):
    root = Path(__file__).parents[2]
    job = launch("tests.cluster.fit_runs", folder, devices=2, options=["-m"], cwd=root)
    return [json.loads(line[5:]) for p in (0, 1) for line in job.lines(p) if line[:5] == "seen "]


@pytest.fixture
def seen(both):
    return both[0]


@pytest.fixture(scope="module")
def workers():
    return dj.Workers(4, jax.devices()[:4])


def test_both_processes_see_the_same_and_have_adjacent_ranks(both):
    assert both[0] == both[1] | {"ranks": [0, 1, 2, 3]}
    assert both[1]["ranks"] == [4, 5, 6, 7]


@pytest.mark.filterwarnings("ignore:The workers ended far apart")
@pytest.mark.parametrize("name", fit_runs.RUNS)
def test_two_processes_of_two_devices_agree_with_one_of_four(seen, workers, name):
    alone = fit_runs.summary(fit_runs.RUNS[name](workers))
    assert alone["loss"][-1] < alone["loss"][0]
    assert_close(seen[name], alone)


@pytest.mark.filterwarnings("ignore:jax.sharding.SingleDeviceSharding")  # In Orbax.
def test_sigterm_to_one_process_saves_and_stops_both(seen, folder, workers):
    assert seen["stopped"] == ["SystemExit: 143"] * 2
    assert seen["checkpoints"] == ["decentjax-00000006", "decentjax-00000018"]
    assert seen["resumed"] == seen["gossip"]
    with pytest.warns(UserWarning, match="has done all 3 epochs"):
        alone = fit_runs.fit(workers, checkpoint_dir=folder / "run")
    assert fit_runs.summary(alone) == seen["gossip"]


def test_processes_that_share_a_worker_agree_on_when_to_pause_and_stop(seen):
    assert seen["uneven pace"] == seen["sharded_model"]
    assert seen["shared stopped"] == ["SystemExit: 143"] * 2


def test_processes_that_share_a_worker_must_load_the_same_batches(seen):
    same, other, fewer = seen["shared batches"]
    assert same["examples"] == [18]
    assert "disagree on worker 0's data" in other and "the same seed" in other
    assert fewer == other


def test_a_process_may_run_out_of_batches_first(seen):
    steps = [[[0, 1], [2, 3], [12, 13], [14, 15]], [[4, 5], [6, 7], [16], [17]]]
    steps += [[[8, 9], [10, 11], [], []]]
    w, trace = np.zeros((4, 3)), 0
    for step, batch in enumerate(steps * 2):
        sums = np.array([example_grads(w[i], rows).sum(0) for i, rows in enumerate(batch)])
        trace = 0.5 * trace + 4 * sums / sum(map(len, batch))
        w = dj.topology.one_peer_exponential(4).matrix(step) @ (w - 0.05 * trace)
    assert_close(np.array(seen["stream"]["worker_params"]), w)
    assert seen["stream"]["examples"] == [18, 36]


def test_one_process_stops_all_and_each_loader_goes_on_from_its_own_place(seen):
    (whole, _), (stopped, _), (resumed, reads) = seen["by steps"]
    assert resumed == whole != stopped and reads == 2
    assert seen["left"] == "SystemExit: 0"


def test_a_trainer_takes_each_processs_part_of_a_batch(seen):
    w = -0.1 * example_grads(np.ones(3), slice(12)).mean(0)
    loss = losses(np.ones(3), (X[:12], Y[:12])).mean()
    trained = {name: np.array(value) for name, value in seen["trainer"].items()}
    assert_close(trained, {"w": w, "base": np.ones(3), "loss": loss, "weight": 12})


def test_mistakes_are_named_in_both_processes(seen):
    seed, folder, data, nan = seen["refused"]
    assert "seed is 0 in process 0 and 1 in process 1" in seed
    assert "checkpoint_dir is given in process 0 and None in process 1" in folder
    assert "disagree on worker 0's data" in data and "local_data=True" in data
    assert nan.startswith("FloatingPointError") and "on worker 3." in nan
    assert_close(seen["rounded"], seen["gossip"])

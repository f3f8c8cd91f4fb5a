"""`fit` saving and resuming in one process."""

import shutil
import signal
import threading
import warnings

import jax
import numpy as np
import optax
import pytest

import decentjax as dj
from decentjax.checkpoint import Snapshot
from tests.checkpoint.test_checkpoint import contents, flip, names
from tests.cluster.fit_runs import fit
from tests.helpers import assert_close, place
from tests.training.common import W0, X, Y, example_grads

WORKERS = place(4, "one_device")


def assert_same_run(actual, expected):
    np.testing.assert_array_equal(actual.worker_params, expected.worker_params)
    np.testing.assert_equal(actual.history, expected.history)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, fit(WORKERS, checkpoint_dir=folder, checkpoint_every=5)


@pytest.fixture
def whole(saved):
    return saved[1]


@pytest.fixture
def folder(saved, tmp_path):
    """Three epochs of six steps, saved at steps 10, 15 and 18."""
    return shutil.copytree(saved[0], tmp_path / "run")


@pytest.mark.optimized
def test_each_epoch_is_saved_and_more_can_follow(tmp_path, whole):
    options = {"checkpoint_dir": str(tmp_path), "evaluate": lambda w: {"first": w[0]}}
    fit(WORKERS, epochs=2, **options)
    assert names(tmp_path) == ["06", "12"]
    called = []
    longer = fit(WORKERS, callback=lambda epoch, _: called.append(epoch), **options)
    assert called == [3] and np.isfinite(longer.history.pop("first")).all()
    assert_same_run(longer, whole)
    assert_same_run(fit(WORKERS), whole)


@pytest.mark.optimized
def test_a_corrupt_checkpoint_falls_back_to_the_middle_of_an_epoch(folder, whole):
    assert names(folder) == ["10", "15", "18"]
    flip(folder / "decentjax-00000018/manifest.json", 50)
    with pytest.warns(UserWarning, match="Falling back to step 15"):
        assert_same_run(fit(WORKERS, checkpoint_dir=folder), whole)
    with pytest.warns(UserWarning, match="has done all 3 epochs"):
        assert_same_run(fit(WORKERS, checkpoint_dir=folder), whole)


@pytest.mark.optimized
def test_another_placement_goes_on(folder, whole):
    shutil.rmtree(folder / "decentjax-00000018")
    moved = fit(place(4, "several_a_device"), checkpoint_dir=folder)
    assert_close((moved.worker_params, moved.history), (whole.worker_params, whole.history))


def test_a_thread_can_save_too(tmp_path):
    thread = threading.Thread(target=lambda: fit(WORKERS, epochs=2, checkpoint_dir=tmp_path))
    thread.start()
    thread.join()
    assert names(tmp_path) == ["06", "12"]


RING = dj.topology.ring(4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "with seed=0, and here it is 1.*resize=True"),
        ({"data": (X, -Y)}, "other data or shards"),
        ({"data": (X[:40], Y[:40])}, "other data or shards"),
        ({"shards": np.array_split(np.arange(53), 4)}, "other data or shards"),
        ({"order": "grab", "resize": True}, "order is random_reshuffle, and here it is grab"),
        ({"tx": dj.gradient_tracking(RING, optax.sgd(1, 0.5))}, r"mixer\) there and .*tracker"),
        (
            {"tx": dj.neighbor_average(RING, optax.adam(1))},
            r"\(trace\) there and .*\(count, mu, nu\)",
        ),
        ({"params": W0[:2], "data": (X[:, :2], Y), "resize": True}, r"another model: .*\[3\]"),
        ({"epochs": 2}, "has done 3 epochs, more than epochs=2"),
        ({"checkpoint_every": 0}, "checkpoint_every must be at least 1"),
        ({"checkpoint_dir": None, "resize": True}, "need a checkpoint_dir"),
    ],
)
def test_another_run_is_refused_and_left_untouched(folder, change, message):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        fit(WORKERS, **{"checkpoint_dir": folder, "epochs": 4} | change)
    assert contents(folder) == before


def test_a_folder_of_someone_else_is_refused_before_training(tmp_path):
    dj.Checkpoints(tmp_path / "loop", WORKERS).save(1, np.zeros(4))
    for folder, message in [(tmp_path, "not decentjax checkpoints"), (tmp_path / "loop", "by fit")]:
        with pytest.raises(ValueError, match=message):
            fit(WORKERS, checkpoint_dir=folder, callback=pytest.fail)


def test_resizing_goes_on_from_the_average_with_its_momentum(folder, whole):
    tx = dj.neighbor_average(dj.topology.complete(3), optax.sgd(0.05, momentum=0.5))
    options = {"tx": tx, "batch_size": 53, "epochs": 4, "checkpoint_dir": folder}
    with pytest.raises(ValueError, match=r"of 4 workers, and there are 3 here.*resize=True"):
        fit(3, **options)
    result = fit(3, resize=True, **options)
    [trace] = [x for x in whole.snapshot.leaves_under("optimizer") if x.shape == (4, 3)]
    w = np.asarray(whole.params)
    assert_close(result.params, w - 0.05 * (0.5 * trace.mean(0) + example_grads(w, ...).mean(0)))
    assert result.history["steps"].tolist() == [6, 12, 18, 19]


def test_resizing_to_other_data_keeps_each_workers_own_model(folder, whole):
    options = {"data": (X[:20], Y[:20]), "epochs": 5}
    fit(WORKERS, checkpoint_dir=folder, resize=True, **options | {"epochs": 4})
    result = fit(WORKERS, checkpoint_dir=folder, **options)
    assert result.history["examples"].tolist() == [53, 106, 159, 179, 199]
    with pytest.warns(UserWarning, match="has done all"):
        back = fit(WORKERS, checkpoint_dir=folder, resize=True, epochs=5)
    assert_same_run(back, result)


@pytest.mark.parametrize("name", dj.algorithm_names())
def test_resume_from_accepts_every_algorithms_state_from_other_workers(name):
    def state(n):
        tx = dj.by_name(name, n, 0.1 if name in dj.transforms.TAKE_A_RATE else optax.sgd(0.1))
        one = {"optimizer": tx.init(np.zeros((7, 5), np.float32)), "step": np.int32(n)}
        return place(n, "one_device").replicate(one)

    like = state(8)
    found = Snapshot.of(state(2), None, None).restore(like, place(8, "one_device"), like)
    assert found.step == 2
    assert jax.tree.map(np.shape, found.state) == jax.tree.map(np.shape, like)


def test_a_rule_with_a_state_for_each_edge_is_resized(tmp_path):
    def run(n, **options):
        tx = dj.win_put(dj.topology.star(n), optax.sgd(0.02))
        return fit(dj.Workers(n, jax.devices()[:1]), tx, epochs=1, **options)

    with warnings.catch_warnings(action="ignore"):  # Far apart; nothing left to train.
        first = run(4, checkpoint_dir=tmp_path)
        results = run(3, checkpoint_dir=tmp_path, resize=True), run(3, resume_from=first)
    for result in results:
        counts = [run.snapshot.leaves_under("optimizer", "count")[0] for run in (result, first)]
        assert_close(result.worker_params, np.array([first.params] * 3))
        assert counts[0].tolist() == counts[1].tolist()[:3]


@pytest.mark.optimized
def test_sigterm_saves_within_an_epoch_of_a_stream(tmp_path):
    def stream(stop):
        def batches(epoch):
            for step, rows in enumerate(np.split(np.roll(np.arange(48), 5 * epoch), 6)):
                if (epoch, step) == stop:
                    signal.raise_signal(signal.SIGTERM)
                yield X[rows], Y[rows]

        return {"data": batches, "batch_size": 8}

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as stopped:
        fit(WORKERS, checkpoint_dir=tmp_path, **stream((1, 2)))
    assert stopped.value.code == 143 and names(tmp_path) == ["06", "09"]
    assert signal.getsignal(signal.SIGTERM) == handler
    resumed = fit(WORKERS, checkpoint_dir=tmp_path, **stream(None))
    assert_same_run(resumed, fit(WORKERS, **stream(None)))

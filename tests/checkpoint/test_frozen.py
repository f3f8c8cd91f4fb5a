"""Frozen weights are stored once, beside the checkpoints that name them."""

import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from decentjax._trees import Shared
from decentjax.checkpoint import _arrays, _store

BASE = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)
MODEL, TRAINABLE = {"base": BASE, "w": np.zeros(64, np.float32)}, {"base": False, "w": True}
X = np.random.default_rng(1).normal(size=(8, 256)).astype(np.float32) / 16


def losses(params, x):
    return (x @ params["base"].T @ params["w"] - 1) ** 2


def fit(steps, **options):
    tx, workers = dj.allreduce(optax.sgd(0.01)), dj.Workers(2, jax.devices()[:1])
    options |= {"trainable": TRAINABLE, "batch_size": 4, "log_every": 1, "workers": workers}
    return dj.fit(losses, MODEL, tx, X, steps=steps, **options)


def state(value, base):
    frozen = {"base": base, "empty": jnp.zeros(0), "key": jax.random.key(3)}
    return {"params": {"w": np.full((2, 3), value, np.float32)}, "frozen": Shared(frozen)}


def copies(folder):
    return sorted(folder.glob("frozen-*"))


def files(folder):
    return {path: path.stat() for path in folder.rglob("*") if path.is_file()}


def damage(folder):
    (chunk,) = folder.glob("frozen-*/0/c/0/0")
    chunk.write_bytes(bytes(chunk.stat().st_size))


@pytest.fixture(scope="module")
def workers():
    return dj.Workers(2)


def test_fit_writes_them_once_however_often_it_saves_and_resumes(tmp_path):
    fit(2, checkpoint_dir=tmp_path)
    (frozen,) = copies(tmp_path)
    written = {path: stat.st_mtime_ns for path, stat in files(frozen).items()}
    result = fit(7, checkpoint_dir=tmp_path)
    assert copies(tmp_path) == [frozen] and len(list(tmp_path.glob("decentjax-*"))) == 3
    assert {path: stat.st_mtime_ns for path, stat in files(frozen).items()} == written
    assert sum(stat.st_size for stat in files(tmp_path).values()) < 1.5 * BASE.nbytes
    np.testing.assert_array_equal(result.params["w"], fit(7).params["w"])
    np.testing.assert_array_equal(dj.load(tmp_path, step=5)["base"], BASE)


def test_fit_goes_on_and_mends_a_damaged_copy(tmp_path):
    fit(2, checkpoint_dir=tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match="frozen/base fails its checksum"):
        dj.load(tmp_path)
    with pytest.warns(UserWarning, match=r"frozen-\w+ is corrupt.*same checksums"):
        result = fit(5, checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(result.params["w"], fit(5).params["w"])
    np.testing.assert_array_equal(dj.load(tmp_path)["base"], BASE)
    assert len(copies(tmp_path)) == 1


def test_later_saves_of_a_trainer_neither_copy_nor_read_them(tmp_path, workers, monkeypatch):
    trainer = dj.Trainer(
        losses, dj.allreduce(optax.sgd(0.01)), workers=workers, trainable=TRAINABLE
    )
    run, copied, on_host = trainer.init(MODEL), [], _arrays.on_host

    def spy(arrays, **options):
        copied.extend(x.shape for x in arrays)
        return on_host(arrays, **options)

    monkeypatch.setattr(_arrays, "on_host", spy)
    with dj.Checkpoints(tmp_path, workers, keep=1) as checkpoints:
        for step in (1, 2, 3):
            run, _ = trainer.step(run, X)
            checkpoints.save(step, run, background=True)
    assert copied.count(BASE.shape) == 1
    restored = checkpoints.restore(trainer.init(MODEL | {"base": 0 * BASE})).state
    jax.tree.map(np.testing.assert_array_equal, trainer.average(restored), trainer.average(run))


@pytest.mark.parametrize("to_array", [jnp.array, np.asarray])
def test_changed_weights_get_a_copy_that_lasts_as_long_as_its_checkpoints(
    tmp_path, workers, to_array
):
    checkpoints, base = dj.Checkpoints(tmp_path, workers, keep=2), np.zeros(4, np.float32)
    for step, last, expected in [(1, 0.0, 1), (2, 0.0, 1), (3, -0.0, 2), (4, -0.0, 1)]:
        base[-1] = last  # A NumPy array stays the same object.
        checkpoints.save(step, state(step, to_array(base)))
        assert len(copies(tmp_path)) == expected
        assert np.asarray(dj.load(tmp_path)["base"]).tobytes() == base.tobytes()
        if step == 3:
            assert not np.signbit(dj.load(tmp_path, step=2)["base"][-1])


def test_only_the_same_weights_replace_a_damaged_or_lost_copy(tmp_path, workers):
    checkpoints, saved = dj.Checkpoints(tmp_path, workers, keep=1), state(1, jnp.array(BASE))
    checkpoints.save(1, saved)
    damage(tmp_path)
    for other in (BASE + 1e-6, jax.ShapeDtypeStruct(BASE.shape, BASE.dtype)):
        with pytest.raises(ValueError, match=r"Every checkpoint .* is corrupt"):
            dj.Checkpoints(tmp_path, workers).restore(state(0, other))
    with pytest.warns(UserWarning, match="same checksums"):
        assert checkpoints.restore(state(0, BASE)).state["params"]["w"][0, 0] == 1
    checkpoints.save(2, saved)
    np.testing.assert_array_equal(dj.load(tmp_path)["base"], BASE)
    shutil.rmtree(*copies(tmp_path))
    checkpoints.save(3, saved)
    np.testing.assert_array_equal(dj.load(tmp_path)["base"], BASE)


def test_a_failed_save_leaves_no_copy_and_the_next_writes_its_own(tmp_path, workers, monkeypatch):
    checkpoints, changed = dj.Checkpoints(tmp_path, workers, keep=1), state(2, jnp.array(2 * BASE))
    checkpoints.save(1, state(1, BASE))
    before = copies(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="are intact"):
        patch.setattr(_store.Folder, "flush", lambda _: os.mkdir("/dev/null/full"))
        checkpoints.save(2, changed)
    assert copies(tmp_path) == before
    checkpoints.save(2, changed)
    np.testing.assert_array_equal(dj.load(tmp_path)["base"], 2 * BASE)


def test_a_kill_at_any_write_or_removal_loses_nothing(tmp_path, workers, monkeypatch):
    """Copy the folder at those moments, which is what a kill would leave, and go on from each."""
    run, moments, done = tmp_path / "run", [], 0
    bases = {1: BASE[0], 2: BASE[0], 3: BASE[1]}
    run.mkdir()

    def spy(real):
        def call(*args, **kwargs):
            if ".claim" not in str(args):
                moments.append((shutil.copytree(run, tmp_path / str(len(moments))), done))
            return real(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("write", "delete"):
            patch.setattr(_store.Folder, name, spy(getattr(_store.Folder, name)))
        patch.setattr(os, "rmdir", spy(os.rmdir))
        for step, base in bases.items():
            dj.Checkpoints(run, workers, keep=1).save(step, state(step, base))
            done = step
    assert any(len(copies(left)) == 2 for left, _ in moments)
    for left, done in moments:
        checkpoints = dj.Checkpoints(left, workers, keep=1)
        restored = checkpoints.restore(state(0, 0 * BASE[0]))
        assert (restored.step if restored else 0) in (done, done + 1)
        if restored:
            found = restored.state["frozen"].tree["base"]
            np.testing.assert_array_equal(found, bases[restored.step])
        checkpoints.save(4, state(4, BASE[0]))
        assert len(copies(left)) == 1
        np.testing.assert_array_equal(dj.load(left)["base"], BASE[0])

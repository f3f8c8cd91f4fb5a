import json
import math
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import decentjax as dj
from decentjax.checkpoint import _arrays, _checksum, _store
from decentjax.checkpoint._checkpoints import Checkpoints
from tests.helpers import PLACEMENTS, place
from tests.processes import TIMEOUT, environment, launch, write_script


def small(workers, value=0.0):
    rows = np.arange(workers.size * 3, dtype=np.float32).reshape(-1, 3) + value
    opt = optax.TraceState(-rows)
    return workers.shard({"params": {"w": rows}, "opt": opt})


def names(folder):
    return sorted(path.name.removeprefix("decentjax-000000") for path in folder.glob("[!.]*"))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("[!.]*")}


def assert_same_bits(workers, actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert [x.dtype for x in jax.tree.leaves(actual)] == [
        x.dtype for x in jax.tree.leaves(expected)
    ]
    for a, b in zip(*(jax.tree.leaves(workers.gather(t)) for t in (actual, expected)), strict=True):
        assert (a.shape, a.tobytes()) == (b.shape, b.tobytes())


def flip(path, at, bit=1):
    data = bytearray(path.read_bytes())
    data[at] ^= bit
    path.write_bytes(data)


@pytest.fixture(scope="module")
def workers():
    return dj.Workers(4)


@pytest.fixture(scope="module")
def two_steps(workers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_steps")
    for step in (1, 2):
        Checkpoints(folder, workers).save(step, small(workers, step), {"step": step})
    return folder


@pytest.fixture
def folder(two_steps, tmp_path):
    """A folder of this test's own, with steps 1 and 2."""
    return shutil.copytree(two_steps, tmp_path / "run")


def everything(workers, seed):
    rng, n = np.random.default_rng(seed), workers.size
    params = {"a/b": jnp.ones(2), "frozen": jnp.ones(1)}
    tx = optax.chain(optax.masked(optax.adam(0.1), {"a/b": True, "frozen": False}), optax.sgd(0.1))
    dtypes = ["bfloat16", "float16", "float8_e4m3fn", "int4", "int8", "uint32", "complex64"]
    return workers.shard(
        {
            "numbers": [rng.integers(0, 7, (n, 3)).astype(jnp.dtype(name)) for name in dtypes],
            "odd": np.tile(np.float32([-0.0, np.nan, np.inf, 1e-45, seed]), (n, 1)),
            "minus_zero": np.full(n, -0.0 if seed else 1, np.float32),
            "flags": rng.random(n) > 0.5,
            "empty": np.zeros((n, 0, 2), np.float32),
            "keys": [workers.split(jax.random.key(seed, impl=i)) for i in ("threefry2x32", "rbg")],
            "opt": workers.replicate(jax.tree.map(lambda x: x + seed, tx.init(params))),
            "nnx": workers.replicate(nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)))),
            "nothing": (None, {}, []),
        }
    )


def test_every_kind_of_leaf_comes_back_in_every_placement(tmp_path):
    saver = place(4, "several_a_device")
    state = everything(saver, 1)
    metadata = {"loss": np.float32([1.5, np.nan]), "n": np.int64(2**40), "x": (jnp.ones(()), "é")}
    Checkpoints(tmp_path, saver).save(np.int32(5), state, metadata)
    for placement in PLACEMENTS:
        workers = place(4, placement)
        like = everything(workers, 0)
        restored = Checkpoints(str(tmp_path), workers).restore(like)
        assert_same_bits(workers, restored.state, state)
        assert restored.state["odd"].sharding == like["odd"].sharding
    assert (restored.step, restored.saved_workers) == (5, 4)
    assert json.dumps(restored.metadata) == json.dumps(
        {"loss": [1.5, math.nan], "n": 2**40, "x": [1.0, "é"]}
    )
    manifest = json.loads((tmp_path / "decentjax-00000005/manifest.json").read_text())
    assert ["nnx", "kernel"] in [leaf["path"] for leaf in manifest["leaves"]]
    adam = {"path": ["opt", "0", "inner_state", "0"], "fields": ["count", "mu", "nu"]}
    assert adam in manifest["states"] and "State" not in json.dumps(manifest)


def test_wide_numbers_and_states_without_data(tmp_path, workers, x64):
    wide = {"f": np.arange(4) / 3, "i": np.arange(4) + 2**40, "c": np.arange(4) * 1j / 3}
    for name, state in {"wide": wide, "bare": {}, "root": np.zeros((4, 0))}.items():
        checkpoints = Checkpoints(tmp_path / name, workers)
        checkpoints.save(0, state)
        restored = checkpoints.restore(jax.tree.map(np.zeros_like, state))
        assert_same_bits(workers, restored.state, state)


def test_a_sharded_model_stays_sharded(tmp_path, workers):
    def on_mesh(shape, value):
        mesh = jax.make_mesh(shape, ("workers", "model"))
        rows = jax.device_put(value, jax.NamedSharding(mesh, jax.P("workers", None, "model")))
        return mesh, dj.Workers(mesh=mesh), {"params": rows}

    value = np.random.default_rng(0).integers(0, 99, (4, 3, 8)).astype(np.float32)
    mesh, grid, state = on_mesh((4, 2), value)
    with jax.set_mesh(mesh):
        Checkpoints(tmp_path, grid).save(1, state)
        same = Checkpoints(tmp_path, grid).restore(state).state["params"]
        shapes = jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=state["params"].sharding)
        again = Checkpoints(tmp_path, grid).restore({"params": shapes}).state["params"]
    assert again.sharding == same.sharding
    assert same.addressable_data(0).shape == (1, 3, 4)
    flat = Checkpoints(tmp_path, workers).restore({"params": 0 * value}).state["params"]
    np.testing.assert_array_equal([same, flat], [value, value])
    _, grid, like = on_mesh((2, 4), value[:2])
    resized = Checkpoints(tmp_path, grid).restore(like, average="params").state["params"]
    assert resized.addressable_data(0).shape == (1, 3, 2)
    assert resized.sharding.is_equivalent_to(like["params"].sharding, 3)
    np.testing.assert_array_equal(resized, [value.mean(0)] * 2)


def test_the_checksum_is_the_documented_one(two_steps, monkeypatch):
    def documented(array):
        total, words = 0, np.asarray(array).view(np.uint32).ravel().tolist()
        for i, word in enumerate(words):
            z = ((i + 1) * 0x9E3779B97F4A7C15 + word) % 2**64
            z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
            total += z ^ z >> 31
        return total % 2**64

    value = np.arange(12, dtype=np.float32).reshape(4, 3) + 1
    manifest = json.loads((two_steps / "decentjax-00000001/manifest.json").read_text())
    leaf = {"shape": [3], "dtype": "float32"}
    assert manifest == {
        "format": 3,
        "workers": 4,
        "step": 1,
        "metadata": {"step": 1},
        "process_metadata": [None],
        "states": [{"path": ["opt"], "fields": ["trace"]}],
        "leaves": [
            {"path": ["opt", "trace"], **leaf, "checksum": f"{documented(-value):016x}"},
            {"path": ["params", "w"], **leaf, "checksum": f"{documented(value):016x}"},
        ],
    }
    monkeypatch.setattr(_checksum, "_BLOCK", 5)
    mesh = jax.make_mesh((2, 2, 2), ("a", "b", "c"))
    value = np.arange(96, dtype=np.float32).reshape(4, 6, 4)
    for spec in (jax.P(), jax.P("a"), jax.P("a", "b"), jax.P(None, "c", "a")):
        array = jax.device_put(value, jax.NamedSharding(mesh, spec))
        (local,) = _arrays.on_host([array])
        assert _checksum.share(local.pieces, value.shape) == documented(value)


def test_another_number_of_workers(tmp_path, workers, monkeypatch):
    def state(workers, seed):
        n = workers.size
        params = {"w": np.arange(n) * 2.0 + seed, "count": np.arange(n) + seed}
        params["key"] = workers.split(jax.random.key(seed))
        return workers.shard({"params": params, "order": np.full((n, 12 // n), seed)})

    monkeypatch.setattr(_arrays, "_GROUP_BYTES", 20)
    saved, three = state(workers, 5), dj.Workers(3)
    Checkpoints(tmp_path, workers).save(1, saved)
    same = Checkpoints(tmp_path, workers).restore(state(workers, 0), average=["params"])
    assert_same_bits(workers, same.state, saved)

    checkpoints, like = Checkpoints(tmp_path, three), state(three, 0)
    with pytest.raises(ValueError, match=r"of 4 workers, and there are 3 .*average="):
        checkpoints.restore(like)
    with pytest.raises(ValueError, match=r"order is int32\[3\] there and int32\[4\] here"):
        checkpoints.restore(like, average=["order"])
    restored = checkpoints.restore(like, average=["params"])
    assert restored.saved_workers == 4 and restored.state["params"]["w"].tolist() == [8] * 3
    expected = {**like, "params": three.replicate(workers.average(saved["params"]))}
    assert_same_bits(three, restored.state, expected)
    checkpoints.save(2, restored.state)
    assert checkpoints.restore(like).saved_workers == 3


def test_the_last_few_are_kept_and_a_step_can_be_saved_again(folder, workers):
    checkpoints = Checkpoints(folder, workers, keep=2)
    checkpoints.save(3, small(workers))
    assert names(folder) == ["02", "03"]
    checkpoints.save(3, small(workers, 9))
    assert names(folder) == ["02", "03-1"]
    assert_same_bits(workers, checkpoints.restore(small(workers)).state, small(workers, 9))


def test_no_checkpoint_is_none_and_makes_nothing(tmp_path, workers):
    assert Checkpoints(tmp_path / "new", workers).restore(small(workers)) is None
    assert not (tmp_path / "new").exists()
    (tmp_path / "lost+found").mkdir()
    assert Checkpoints(tmp_path, workers).restore(small(workers)) is None


def test_damage_to_any_file_never_restores_wrong_values(folder, workers):
    newest, outcomes = folder / "decentjax-00000002", {}
    for path, original in contents(newest).items():
        for damage in ("truncate", "flip", "delete") if original else ():
            if damage == "flip":
                flip(path, len(original) // 2)
            elif damage == "truncate":
                path.write_bytes(original[: len(original) // 2])
            else:
                path.unlink()
            with warnings.catch_warnings(
                record=True, action="always", category=UserWarning
            ) as caught:
                restored = Checkpoints(folder, workers).restore(small(workers))
            assert_same_bits(workers, restored.state, small(workers, restored.step))
            assert restored.metadata == {"step": restored.step}
            assert ("Falling back to step 1" in str([w.message for w in caught])) == (
                restored.step == 1
            )
            outcomes.setdefault(path.name, set()).add(restored.step)
            path.write_bytes(original)
    assert outcomes["manifest.json"] == outcomes["manifest.sha256"] == {1}


def test_a_flipped_bit_in_an_array_is_caught(tmp_path, workers):
    noise = np.random.default_rng(0).integers(0, 256, (4, 4096), np.uint8)
    checkpoints = Checkpoints(tmp_path, workers)
    checkpoints.save(1, noise)
    for path, data in contents(tmp_path).items():
        if data and (at := data.find(noise[2, 100:120].tobytes())) >= 0:
            flip(path, at)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"Every checkpoint .* leaf \(root\) fails its checksum"):
        checkpoints.restore(noise)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("restores", "step", "left"),
    [
        (True, 2, ["01", "02", "02-1", "02.corrupt"]),
        (True, 3, ["01", "02", "02.corrupt", "03"]),
        (False, 1, ["01-1", "02", "02.corrupt"]),
    ],
)
def test_saving_goes_on_past_a_corrupt_checkpoint(folder, workers, restores, step, left):
    shutil.rmtree(folder / "decentjax-00000002/arrays")
    checkpoints = Checkpoints(folder, workers, keep=2)
    if restores:
        with pytest.warns(UserWarning, match="Falling back to step 1"):
            checkpoints.restore(small(workers))
    checkpoints.save(step, small(workers, 7))
    assert names(folder) == left
    assert_same_bits(workers, checkpoints.restore(small(workers)).state, small(workers, 7))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": {"w": np.zeros((4, 5))}}, r"model: params/w is float32\[3\] there and .*\[5\]"),
        ({"params": {"w": np.zeros((4, 3), "float16")}}, r"model: .* and float16\[3\] here"),
        ({"params": {"v": np.zeros((4, 3))}}, "model: params/w .* absent here; params/v is absent"),
        (
            {"opt": optax.ScaleByRmsState(np.zeros((4, 3)))},
            r"algorithm: opt is .*\(trace\) there and .*\(nu\) here",
        ),
        ("format", "has format 4.*Upgrade"),
        ("notes.txt", "not decentjax checkpoints: 'notes.txt'"),
        ("decentjax-00000009", "not decentjax checkpoints: 'decentjax-00000009'"),
    ],
)
def test_what_is_not_ours_is_refused_and_untouched(folder, workers, change, message):
    state, manifest = small(workers), folder / "decentjax-00000002/manifest.json"
    if change == "format":
        manifest.write_text('{"format": 4}')
    elif isinstance(change, str):
        (folder / change).write_text("mine")
    else:
        state |= change
    (folder / "decentjax-00000003.partial").mkdir()
    before, checkpoints = contents(folder), Checkpoints(folder, workers, keep=1)
    with pytest.raises(ValueError, match=message):
        checkpoints.restore(state)
    with pytest.raises(ValueError, match=message):
        checkpoints.save(3, state)
    assert contents(folder) == before


def test_bad_calls_change_nothing(folder, workers):
    before, checkpoints, state = contents(folder), Checkpoints(folder, workers), small(workers)
    for call, message in [
        (lambda: checkpoints.save(1, state), "holds the later step 2"),
        (lambda: checkpoints.save(-1, state), "step must be at least 0"),
        (lambda: checkpoints.save(3, {"epoch": 3}), r"leaf epoch has shape \(\)"),
        (lambda: checkpoints.save(3, np.full(4, 2**40)), "don't fit JAX's int32"),
        (lambda: checkpoints.save(3, state, {"f": len}), "metadata must be JSON"),
        (lambda: checkpoints.restore(state, average=["model"]), "average must name keys"),
        (lambda: checkpoints.restore([state], average="params"), "must be a dict"),
        (lambda: Checkpoints(folder, workers, keep=0), "keep must be at least 1"),
        (lambda: Checkpoints(folder, 4), "must be a dj.Workers"),
        (lambda: Checkpoints("ftp://host/run", workers), "starts with one of gs://, s3://"),
        (lambda: Checkpoints(Path("s3://bucket/run"), workers), "a string that starts with"),
        (lambda: Checkpoints(folder / "a\\b", workers), "has a backslash"),
        (lambda: Checkpoints(folder / "a.__lock", workers), "or .__lock"),
        (lambda: Checkpoints(folder / os.fsdecode(b"\xff"), workers), "is not UTF-8"),
        (lambda: Checkpoints(__file__, workers).restore(state), "is not a folder"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert contents(folder) == before


@pytest.mark.slow
def test_a_kill_at_any_write_or_removal_leaves_a_checkpoint(tmp_path, workers, monkeypatch):
    """Copy the folder at those moments, which is what a kill would leave, and go on from each."""
    run, moments, done = tmp_path / "run", [], 0
    run.mkdir()

    def spy(real, every):
        def call(*args, **kwargs):
            calls.append(None)
            if len(calls) % every == 0 and ".claim" not in str(args):
                moments.append((shutil.copytree(run, tmp_path / str(len(moments))), done))
            return real(*args, **kwargs)

        calls = []
        return call

    with monkeypatch.context() as patch:
        patch.setattr(_store.Folder, "write", spy(_store.Folder.write, 1))
        patch.setattr(_store.Folder, "delete", spy(_store.Folder.delete, 1))
        patch.setattr(os, "unlink", spy(os.unlink, 5))
        for value, step in enumerate((1, 1, 2), 1):
            Checkpoints(run, workers, keep=1).save(step, small(workers, value), value)
            done = value
    assert len(moments) >= 20
    for left, done in moments:
        checkpoints = Checkpoints(left, workers, keep=1)
        restored = checkpoints.restore(small(workers))
        assert (restored.metadata if restored else 0) in (done, done + 1)
        if restored:
            assert_same_bits(workers, restored.state, small(workers, restored.metadata))
        checkpoints.save(2, small(workers))
        assert names(left) in (["02"], ["02-1"])


def test_what_format_1_left_over_is_swept_but_not_its_corrupt_ones(folder, workers):
    for name in ("03.partial", "00.removed", "04.corrupt"):
        (folder / f"decentjax-000000{name}/arrays").mkdir(parents=True)
    Checkpoints(folder, workers).save(4, small(workers))
    assert names(folder) == ["01", "02", "04-1", "04.corrupt"]


def test_shapes_alone_will_do_for_like(tmp_path, workers):
    def shapes(tree):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)

    state = everything(workers, 1)
    Checkpoints(tmp_path, workers).save(1, state)
    restored = Checkpoints(tmp_path, workers).restore(shapes(state)).state
    assert_same_bits(workers, restored, state)
    assert restored["odd"].sharding.is_equivalent_to(state["odd"].sharding, 2)
    two = dj.Workers(2)
    with pytest.raises(ValueError, match=r"Leaf flags doesn't carry over .* not a ShapeDtype"):
        Checkpoints(tmp_path, two).restore(shapes(everything(two, 0)), average="odd")


@pytest.mark.parametrize("name", ["layers=[64, 64]", "a*b?%20#{c} é\n", "gs:"])
def test_any_path_works(tmp_path, workers, name):
    Checkpoints(tmp_path / name, workers).save(1, small(workers, 1))
    restored = Checkpoints(tmp_path / name, workers).restore(small(workers))
    assert_same_bits(workers, restored.state, small(workers, 1))
    assert os.listdir(tmp_path) == [name]


def test_a_save_that_does_not_read_back_removes_nothing(folder, workers, monkeypatch):
    def lose_a_file(futures, results=_arrays._results):
        found = results(futures)
        for path in folder.glob("decentjax-00000003/arrays/1/c/2/0"):
            path.write_bytes(bytes(path.stat().st_size))
        return found

    monkeypatch.setattr(_arrays, "_results", lose_a_file)
    with pytest.raises(OSError, match="reads back other than it was written"):
        Checkpoints(folder, workers, keep=1).save(3, small(workers))
    assert names(folder) == ["01", "02"]


def test_a_large_shard_is_cut_into_files(tmp_path, monkeypatch):
    monkeypatch.setattr(_arrays, "_CHUNK_BYTES", 64)
    workers = dj.Workers(6, jax.devices()[:2])
    rows = np.arange(6 * 35, dtype=np.float32).reshape(6, 7, 5)
    Checkpoints(tmp_path, workers).save(1, rows)
    assert len(list(tmp_path.glob("*/arrays/0/c/*/*/*"))) == 6 * 5
    np.testing.assert_array_equal(Checkpoints(tmp_path, workers).restore(0 * rows).state, rows)


def test_saved_settings_that_override_new_ones_are_named(tmp_path, workers):
    def state(rate, momentum, initial_loss=2.0):
        tx = optax.inject_hyperparams(optax.sgd)(rate, optax.constant_schedule(momentum))
        damper = dj.damping.adadamp(8, initial_loss=initial_loss)
        return {"deep": workers.replicate((tx.init(jnp.ones(2)), damper.init()))}

    checkpoints = Checkpoints(tmp_path, workers)
    checkpoints.save(1, state(1.0, 0.9))
    checkpoints.restore(state(1.0, 0.5, None))
    with pytest.warns(UserWarning, match=r"initial_loss .* is 2.0 there and 3.0 here"):
        checkpoints.restore(state(1.0, 0.9, 3.0))
    with pytest.warns(UserWarning, match=r"new: learning_rate is 1.0 there and 0.01 here\. "):
        checkpoints.restore(state(0.01, 0.5))


TWO_PROCESSES = """
import signal, sys, time
from pathlib import Path
import jax, numpy as np, optax, pytest
import decentjax as dj
from decentjax._trees import Shared
from decentjax.checkpoint import _arrays
from decentjax.checkpoint._checkpoints import Checkpoints

dj.initialize()
me, folder, workers = jax.process_index(), Path(sys.argv[1]), dj.Workers(4)
rows = np.arange(12, dtype=np.float32).reshape(4, 3)
state = lambda value: {"params": {"w": rows + value}, "opt": optax.TraceState(-rows - value)}
checkpoints = Checkpoints(folder, workers)

restored = checkpoints.restore(state(0))
np.testing.assert_array_equal(workers.gather(restored.state)["params"]["w"], rows + 2)
checkpoints.save(3, state(3), {"process": me}, process_metadata=me * 9000 * "x")
assert checkpoints.restore(state(0)).process_metadata == ["", 9000 * "x"]

# A background save becomes a checkpoint by itself, though one process is late.
write = _arrays.write
_arrays.write = lambda *args, **kwargs: time.sleep(me / 2) or write(*args, **kwargs)
checkpoints.save(4, state(4), background=True)
while (folder / "decentjax-00000004.unfinished").exists():
    time.sleep(0.01)
np.testing.assert_array_equal(dj.load(folder)["w"], rows.mean(0) + 4)
checkpoints.wait()
_arrays.write = write

with dj.SigtermNotice() as notice:
    for step in range(9):
        if (me, step) == (1, 3):
            signal.raise_signal(signal.SIGTERM)
        if notice.arrived():
            break
assert (step, notice.received) == (3, me == 1)

# Only process 1's rows are lost, and both fall back.
big = {"w": np.random.default_rng(0).random((4, 4096), np.float32)}
other = Checkpoints(folder.with_name("big"), workers)
other.save(1, big)
other.save(2, big)
if me == 0:
    (other.directory / "decentjax-00000002/arrays/0/c/3/0").unlink()
with pytest.warns(UserWarning, match="Falling back"):
    assert other.restore(big).step == 1

if me == 1:
    _arrays.write = lambda *_, **__: open("/dev/null/full", "w")
with pytest.raises(OSError, match="Earlier checkpoints are intact"):
    other.save(2, big)
other.save(2, big, background=True)
with pytest.raises(OSError, match="Earlier checkpoints are intact"):
    other.save(3, big)
_arrays.write = write
other.save(2, big)
assert other.restore(big).step == 2

# Frozen weights that are split over the processes are stored anew if either one's part differs.
grid = dj.Workers(mesh=jax.make_mesh((1, 4), ("workers", "model")))
split = jax.NamedSharding(grid.mesh, jax.P("model"))
def tuned(last):
    base = np.float32([1, 2, 3, last])
    frozen = jax.make_array_from_callback((4,), split, base.__getitem__)
    return {"params": {"w": rows[:1]}, "frozen": Shared({"base": frozen})}
saves = Checkpoints(folder.with_name("tuned"), grid)
for step, last, copies in [(1, 4, 1), (2, 4, 1), (3, 5, 2)]:
    saves.save(step, tuned(last), background=True)
    saves.wait()
    assert len(list(saves.directory.glob("frozen-*"))) == copies
    assert dj.load(saves.directory)["base"].tolist() == [1, 2, 3, last]
assert saves.restore(tuned(0)).step == 3
if me == 0:
    for path in saves.directory.glob("frozen-*/0/c/3"):
        path.unlink()
with pytest.warns(UserWarning, match="have the same checksums"):
    assert saves.restore(tuned(5)).step == 3

with pytest.raises(ValueError, match="the same step"):
    checkpoints.save(5 + me, state(5))
with pytest.raises(ValueError, match="that all processes share"):
    Checkpoints(folder.with_name(f"own{me}"), workers).save(1, state(1))
with pytest.raises(ValueError, match="another model"):
    checkpoints.restore({**state(0), "params": {"w": rows[:, :2]}})

def fit(width=3, seed=0, initial=8, scale=1):
    optimizer = optax.chain(optax.sgd(0.1), dj.damping.scale_by_damper())
    tx = dj.neighbor_average(dj.topology.random_matchings(4, 2, seed=seed), optimizer)
    options = {"workers": workers, "batch_size": dj.damping.geodamp(initial, 2, 9), "epochs": 1}
    dj.fit(lambda w, x: w.sum() * x, np.zeros(width), tx, scale * np.arange(64.0), **options)

for difference, message in [
    ({"width": 3 + me}, r"params is float32.3. in process 0 and float32.4. in process 1"),
    ({"initial": 8 + me}, "batch_size.initial is 8 in process 0 and 9 in process 1"),
    ({"seed": me}, "tx computes something else in process 1"),
    ({"scale": 1 + 99 * me}, "disagree on worker 0's data"),
]:
    with pytest.raises(ValueError, match=message):
        fit(**difference)

six = dj.Workers(6)
like = six.replicate(jax.tree.map(lambda x: x[0], state(0)))
resized = Checkpoints(folder, six).restore(like, average="params")
np.testing.assert_array_equal(six.gather(resized.state)["params"]["w"], [rows.mean(0) + 4] * 6)
"""


@pytest.mark.slow
def test_two_processes_and_one_read_each_other_and_fail_together(folder, workers, tmp_path):
    launch(write_script(tmp_path, TWO_PROCESSES), folder, n=2, devices=2)
    assert names(folder) == ["02", "03", "04"]
    shutil.rmtree(folder / "decentjax-00000004")
    restored = Checkpoints(folder, workers).restore(small(workers))
    assert restored.metadata == {"process": 0}
    assert_same_bits(workers, restored.state, small(workers, 3))


FULL_DISK = """
import shutil, sys
from pathlib import Path
import numpy as np, pytest
import decentjax as dj
from decentjax.checkpoint._checkpoints import Checkpoints

disk = Path(sys.argv[1])
checkpoints = Checkpoints(disk / "run", dj.Workers(2), keep=1)
noise = np.random.default_rng(0).random((2, 2, 25_000), np.float32)
checkpoints.save(1, noise[0])
for room in (0, 8192, 100_000, 210_000):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
    with pytest.raises(OSError, match="No space left"):
        checkpoints.save(2, noise[1], "x" * 50_000)
    assert [path.name for path in disk.glob("run/[!.]*")] == ["decentjax-00000001"]
    np.testing.assert_array_equal(checkpoints.restore(noise[1]).state, noise[0])
    (disk / "filler").unlink()
checkpoints.save(2, noise[1])
np.testing.assert_array_equal(checkpoints.restore(noise[0]).state, noise[1])
"""


@pytest.mark.parametrize("first", ["source locations", "os_error_code", "tensorstore_spec"])
def test_the_reason_survives_in_a_long_error(first):
    error = ValueError(f"Writing {'/long' * 200}: No space left [{first}='{'x' * 900}'] [b='c']")
    assert _store.summary(error).endswith("/long: No space left")


@pytest.mark.slow
def test_a_full_disk_loses_nothing(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    # The mount is in a namespace of its own, and goes with the process.
    mount = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    on_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, disk]
    if not shutil.which("unshare") or subprocess.run([*on_disk, "true"]).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    command = [*on_disk, sys.executable, write_script(tmp_path, FULL_DISK), disk]
    job = subprocess.run(
        command, env=environment(), capture_output=True, text=True, timeout=TIMEOUT
    )
    assert job.returncode == 0, job.stderr

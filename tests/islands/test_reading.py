"""`dj.load`, `export` and `status` on a run, and the runs that released versions stored."""

import json
import re
import shutil
import time
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import decentjax as dj
from decentjax.cli import main
from decentjax.islands import _status, status
from tests.islands.helpers import Walker, log_of, together, until

C = dj.compression
START = {"w": np.zeros(3), "layers": [np.zeros((2, 2)), np.zeros(1)]}
#: `dj.Island(folder, name="paris", every=2, delay=0, fragments=2)` wrote it, for ten steps that
#: each add 1 to the parameters START, and then left.
FORMAT_1 = Path(__file__).parents[1] / "data" / "islands_format_1"


def walk(island, params, steps):
    for _ in range(steps):
        params = island.step(optax.tree.add(params, optax.tree.ones_like(params)))
    return params


@pytest.mark.parametrize(
    "settings",
    [{}, {"outer": optax.sgd(0.7, 0.9)}, {"outer": optax.sgd(0.25)}, {"outer": None}],
    ids=["default", "momentum", "plain", "mean"],
)
def test_load_replays_the_rounds_of_a_live_run(url, settings, tmp_path, capsys):
    with dj.Island(url, every=2, delay=0, fragments=1, **settings) as island:
        params = walk(island, island.join(START), 6)
        np.testing.assert_allclose(dj.load(url)["layers"][0], params["layers"][0], rtol=1e-6)
        assert main(["export", url, str(tmp_path / "model.safetensors")]) == 0
    assert "3 tensors of step 6" in capsys.readouterr().out
    np.testing.assert_allclose(load_file(tmp_path / "model.safetensors")["w"], params["w"], 1e-6)


@pytest.mark.parametrize("outer", [optax.adam(0.5), optax.chain(optax.clip(0.5), optax.sgd(1.0))])
def test_load_neither_guesses_the_outer_optimizer_nor_gives_an_old_model(url, outer):
    with Walker(url, "a", every=1, delay=0, outer=outer) as a:
        a.walk(2)
        with pytest.raises(ValueError, match=r"own outer optimizer.* steps \[0\]"):
            dj.load(url)
        assert dj.load(url, step=0)["w"][0] == 0
        with pytest.raises(ValueError, match="an outer optimizer of its own"):
            dj.Island(url).join({"w": np.zeros(3)})
    assert a.value == dj.load(url)["w"][0] == pytest.approx(1, rel=1e-4)
    with pytest.raises(ValueError, match="another model"):
        dj.load(url, {"w": np.zeros(4)})


@pytest.mark.parametrize("compressor", [C.bfloat16(), C.top_k(0.5), C.power_sgd(1)], ids=repr)
def test_load_knows_the_built_in_compressors(url, compressor):
    with Walker(
        url, "a", 1.0, {"w": np.zeros((4, 4))}, every=1, delay=0, compressor=compressor
    ) as a:
        a.walk(3)
        np.testing.assert_array_equal(dj.load(url)["w"], a.replica.part.params[0])
        assert dj.load(url)["w"].mean() > 2


def test_load_takes_the_tree_that_joined_and_gives_its_dtypes(url, tmp_path):
    start = {"w": jnp.ones(4, jnp.bfloat16), "seen": np.int32(7)}
    with dj.Island(url) as island:
        island.finish(island.step(island.join(start) | {"w": 3 * start["w"]}))
    loaded = dj.load(url, start)
    assert (loaded["w"].dtype, loaded["w"][0], loaded["seen"]) == (jnp.bfloat16, 3, 7)
    with pytest.raises(ValueError, match="another model"):
        dj.load(url, start | {"extra": np.int32(0)})
    assert main(["export", url, str(tmp_path / "start.safetensors"), "--step", "0"]) == 0
    header = (tmp_path / "start.safetensors").read_bytes()
    assert b'"dtype": "BF16"' in header and b'"format": "pt"' in header


def test_status_shows_the_plan_and_each_island(url, capsys):
    with Walker(url, "a", every=1, delay=0) as a, Walker(url, "b", every=1, delay=0) as b:
        together(lambda: a.walk(2), lambda: b.walk(2, weight=3, loss=2.5).finish())
        a.walk(4)
        assert main(["status", url]) == main(["status", url, "--json"]) == 0
    text, line = capsys.readouterr().out.rstrip().rsplit("\n", 1)
    assert text.startswith("Round 6, after step 6.") and "every=1, compressor=None" in text
    assert re.search(r"^a +- .* 50% +0 +0 +0 +0 +alive\nb +2.5 .* 50% +4 .* finished$", text, re.M)
    first, second = json.loads(line)["islands"]
    assert (first["share"], first["lag"], second["loss"]) == (pytest.approx(0.5), 0, 2.5)
    assert first["bytes_sent"] > second["bytes_sent"] > 0 < first["tokens_per_second"]


@pytest.mark.parametrize("offset", [-86400, 86400])
def test_status_does_not_depend_on_the_readers_clock(url, monkeypatch, offset):
    monkeypatch.setattr(_status, "SLOWEST_BEAT", 0.6)
    now = time.time
    with Walker(url, "a", grace=1) as a:
        until(lambda: log_of(url).listing().snapshots and not log_of(url).listing().of("claim"))
        with monkeypatch.context() as patch:  # A bucket's signatures would need the true time.
            patch.setattr(_status.time, "time", lambda: now() + offset * ("://" not in url))
            assert status(url)["islands"][0]["state"] == "alive"
        a.die()
    assert status(url)["islands"][0]["state"] == "silent"


def test_status_watches_until_it_is_interrupted(url, monkeypatch, capsys):
    Walker(url, "a").finish()
    # Not a real SIGINT, which a job in a shell's background ignores.
    monkeypatch.setattr(time, "sleep", mock.Mock(side_effect=[None, None, KeyboardInterrupt]))
    assert main(["status", url, "--watch", "--json"]) == 0
    assert [json.loads(x)["round"] for x in capsys.readouterr().out.splitlines()] == [0, 0, 0]


def test_status_of_no_run(tmp_path, capsys):
    assert main(["status", str(tmp_path)]) == main(["status", str(tmp_path / "none")]) == 1
    assert "no run of islands" in capsys.readouterr().err and not (tmp_path / "none").exists()


def test_a_run_in_format_1_opens_and_goes_on(tmp_path):
    def nesterov(*deltas):
        momenta = np.cumsum(deltas * 2.0 ** np.arange(len(deltas))) / 2.0 ** np.arange(len(deltas))
        return np.sum(deltas + momenta / 2)

    # The fragment of layers[0] goes first, after one step.
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    model = dj.load(folder)
    np.testing.assert_allclose(model["layers"][0], nesterov(1, 2, 2, 2, 2), rtol=1e-6)
    np.testing.assert_allclose(model["w"], nesterov(2, 2, 2, 2, 2), rtol=1e-6)
    assert main(["export", str(folder), str(tmp_path / "model.safetensors")]) == 0
    assert status(folder)["step"] == 10
    for rounds in (6, 7):  # The first to join upgrades it.
        with dj.Island(folder, name="paris", every=2, delay=0) as island:
            params = walk(island, island.join(START), 2)
        np.testing.assert_allclose(params["w"], nesterov(*[2] * rounds), rtol=1e-6)
        np.testing.assert_array_equal(dj.load(folder)["w"], params["w"])
    assert log_of(folder).format == 2

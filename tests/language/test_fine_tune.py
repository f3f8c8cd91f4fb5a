"""The command, on a tiny model: alone, under the launcher, and on two islands.

Run as a module, in a network namespace, this starts an S3 server and the islands.
"""

import re
import struct
import sys
from pathlib import Path

import fine_tune
import pytest
import safetensors.numpy
from tensorboardX.proto.event_pb2 import Event

from benchmarks import fine_tune as benchmark
from benchmarks import s3
from tests.language import tiny_models
from tests.processes import Job, launch

CONTEXT, HELD_OUT = 96, 4
OPTIONS = ["--context", CONTEXT, "--held-out", HELD_OUT, "--rate", 0.01]
#: A tiny model's run would be over before the other island had compiled. So each island goes
#: slowly, and waits at its 3rd batch for the other, and at its 40th for the killed one to be back.
#: And `transformers` finds no PyTorch there, since the example must work without it.
IN_STEP = """
import itertools, os, pathlib, sys, time
sys.modules["torch"] = None
from fine_tuning import data, folders
del sys.modules["torch"]

started, count, packed = pathlib.Path({folder!r}), itertools.count(1), data.packed

def paced(batch):
    time.sleep(0.1)
    if awaited := {{3: 2, 40: 3}}.get(next(count)):
        (started / f"started-{{os.getpid()}}").touch()
        while len(list(started.glob("started-*"))) < awaited:
            time.sleep(0.1)
    return batch

data.packed = lambda *a, **k: packed(*a, **k) if k else packed(*a).map(paced)
"""


def reported_loss(output):
    return float(re.search(r"with a held-out loss of (\d+\.\d+)", output)[1])


def logged(files, tag):
    """A scalar of the TensorBoard files, by step. Each record has a length and two checksums."""
    values = {}
    for file in sorted(files):
        rest = file.read_bytes()
        while rest:
            (size,) = struct.unpack_from("<Q", rest)
            event, rest = Event.FromString(rest[12 : 12 + size]), rest[16 + size :]
            for scalar in event.summary.value:
                if scalar.tag == tag:
                    values[event.step] = scalar.simple_value
    return values


@pytest.mark.slow
def test_two_islands_train_adapters_through_s3_and_one_is_killed_and_comes_back(tmp_path):
    pytest.importorskip("peft")
    if reason := s3.unavailable():
        pytest.skip(reason)
    tiny_models.save(tmp_path / "base", "qwen3", "bfloat16", head_dim=8)
    command = [*s3.ISOLATED, sys.executable, "-m", "tests.language.test_fine_tune", tmp_path]
    with Job(command, s3.environment() | {"PYTHONPATH": "examples"}, benchmark.ROOT) as job:
        assert job.wait(900) == 0, job.output
    assert job.output.count("for which transformers gets") == 2
    # The island that came back has kept the history of its checkpoint: it counts on from there.
    # Its first life may have logged an entry after that checkpoint, so the files are read apart.
    files = sorted((tmp_path / "model-1/logs").iterdir())
    before, after = (list(logged([file], "examples").values()) for file in files)
    examples = [before[0], *after]
    assert len(examples) > 2 and examples == sorted(examples) and after[0] > before[0]


@pytest.mark.slow
def test_all_weights_resume_and_load_in_transformers(tmp_path, capsys):
    base = tiny_models.save(tmp_path / "my model", "qwen2", "bfloat16", tie_word_embeddings=True)
    chats, out = tiny_models.save_sums(tmp_path / "chats.jsonl"), tmp_path / "out"
    arguments = [base, chats, "--out", out, "--all-weights", "--log-every", 8, *OPTIONS]
    for steps in (8, 16):
        capsys.readouterr()
        fine_tune.main([*map(str, arguments), "--steps", str(steps)])
    output = capsys.readouterr()
    assert re.findall(r"step (\d+):", output.err) == ["0", "16"]

    ours, losses = reported_loss(output.out), logged((out / "logs").iterdir(), "held_out_loss")
    assert ours == pytest.approx(losses[16], abs=1e-4) and losses[16] < losses[0] - 1
    theirs = benchmark.loss_in_transformers(out, chats, CONTEXT, HELD_OUT)
    assert ours == pytest.approx(theirs, abs=benchmark.TOLERANCE)
    weights = safetensors.numpy.load_file(out / "model.safetensors")
    assert {x.dtype.name for x in weights.values()} == {"bfloat16"}


@pytest.mark.slow
def test_under_the_launcher_peft_loads_the_adapters(tmp_path):
    peft = pytest.importorskip("peft")
    base, out = tiny_models.save(tmp_path / "base", num_hidden_layers=1), tmp_path / "out"
    chats = tiny_models.save_sums(tmp_path / "chats.jsonl")
    adapters = ["--rank", 4, "--targets", "v_proj", "down_proj"]
    job = launch(fine_tune.__file__, base, chats, "--out", out, *adapters, *OPTIONS, n=2)
    assert job.output.count("Wrote") == 1
    ours = reported_loss(job.output)
    assert ours < logged((out / "logs").iterdir(), "held_out_loss")[0] - 0.1
    theirs = benchmark.loss_in_transformers(out, chats, CONTEXT, HELD_OUT)
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert peft.AutoPeftModelForCausalLM.from_pretrained(out).peft_config["default"].r == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jsonl"], "No such file or directory: 'missing.jsonl'"),
        (["bad.jsonl"], "bad.jsonl, line 1: "),
        (["chats.jsonl", "--context", "257"], "--context can be at most 256"),
        (["chats.jsonl", "--out", "base"], "--out would overwrite the model"),
        (["chats.jsonl", "--steps", "0"], "--steps: must be positive"),
        (["chats.jsonl"], "model.safetensors"),
    ],
)
def test_a_mistake_gets_a_message(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    tiny_models.save_all_but_weights(tmp_path / "base")
    tiny_models.save_sums(tmp_path / "chats.jsonl")
    (tmp_path / "bad.jsonl").write_text("{")
    with pytest.raises(SystemExit, match="2"):
        fine_tune.main(["base", "--out", "out", "--context", "64", *arguments])
    assert message in capsys.readouterr().err


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    s3.Server(folder / "server")
    chats = tiny_models.save_sums(folder / "chats.jsonl")
    run = ["--store", "s3://runs/a", "--steps", 120, "--log-every", 12, "--batch-size", 2]
    setup = IN_STEP.format(folder=str(folder))
    islands = benchmark.kill_and_return(folder, [folder / "base", chats, *run, *OPTIONS], setup)
    benchmark.check(islands, chats, CONTEXT, HELD_OUT)

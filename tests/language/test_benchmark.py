"""The language benchmark's search for a rate, its resuming, and its bytes."""

import math

import pytest

from benchmarks import language


def test_the_grid_grows_past_its_edge_and_no_run_is_repeated(tmp_path):
    path, calls = tmp_path / "runs.jsonl", []

    def run(rate, seed):
        calls.append((rate, seed))
        return {
            "loss": None if rate > 3 else 2 + abs(math.log(rate / 0.5)) + seed / 10,
            "bytes": 2e6,
        }

    for _ in range(2):
        language.sweep("allreduce", run, (1, 2, 4), {}, path)
    assert calls == [(rate, 3) for rate in (1, 2, 4, 0.5, 0.25)] + [(0.5, 0), (0.5, 1), (0.5, 2)]
    row = language.table(language.summary(language.read(path))).splitlines()[-1]
    assert row == "| allreduce | 2.100 ± 0.100 | +0.0% | 2.0 | 100.00% | 0.5 |"


@pytest.mark.slow
def test_a_short_sweep_counts_its_bytes_and_keeps_to_one_task(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(language, "MOST_RATES", 1)
    language.main(["--only", "local_sgd", "--steps", "20", "--rates", "0.01", "--plot", "a.png"])
    runs = language.read(tmp_path / "language.jsonl")
    # Two means over 8 workers, of 42,192 floats, and at most an eighth more for Adam's `nu`.
    (sent,) = {run["bytes"] for run in runs}
    assert 1 < sent / (2 * 1.75 * 42_192 * 4) <= 9 / 8
    assert len({run["loss"] for run in runs if run["loss"] < 4}) == 4
    assert (tmp_path / "a.png").stat().st_size
    with pytest.raises(SystemExit):
        language.main(["--steps", "30"])
    assert "another task" in capsys.readouterr().err

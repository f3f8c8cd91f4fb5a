import re
import subprocess
import sys

import matplotlib.image
import pytest

from decentjax.cli import main


@pytest.mark.slow
def test_the_demo_learns_and_draws(tmp_path):
    # Drawing needs no networkx.
    script = "import sys; sys.modules['networkx'] = None; import decentjax.cli as c; c.main()"
    command = [sys.executable, "-c", script, "demo", "--epochs", "20", "--plot", "a b.png"]
    output = subprocess.run(command, cwd=tmp_path, check=True, text=True, capture_output=True)
    lines = [line.split() for line in output.stdout.splitlines()[5:9]]
    allreduce, auto, gossip, tracking = rows = [list(map(float, line[1:])) for line in lines]
    assert all(average > 0.9 for average, *_ in rows)
    assert gossip[1] < gossip[0] and tracking[1] > 0.85 and allreduce[2] == 0 < gossip[2]
    # 460 steps of a model of 4810 floats.
    model = 460 * 4810 * 4 / 1e6
    assert 0 < auto[3] <= 460 * 700 / 1e6
    assert [row[3] for row in (allreduce, gossip, tracking)] == [
        round(k * model, 1) for k in (2 * 7 / 8, 1, 2)
    ]
    assert matplotlib.image.imread(tmp_path / "a b.png").std() > 0


@pytest.mark.slow
def test_the_language_demo_learns_and_writes(tmp_path, capsys):
    plot = tmp_path / "loss.png"
    assert main(["demo", "--task", "language", "--steps", "50", "--plot", str(plot)]) == 0
    output = capsys.readouterr().out
    allreduce, diloco, auto = (list(map(float, x.split()[1:])) for x in output.split("\n")[4:7])
    assert max(allreduce[0], diloco[0], auto[0]) < 3.2 and auto[1] == 0.1
    # 50 steps of a model of 42,192 floats, on four workers.
    sent = 50 * 42_192 * 4 * 1.5 / 1e6
    assert (allreduce[1], diloco[1]) == (round(sent, 1), round(sent / 10, 1))
    assert "def __init__(self" in output
    assert matplotlib.image.imread(plot).std() > 0


@pytest.mark.slow
def test_the_islands_demo_survives_a_kill_and_takes_a_joiner(tmp_path, capsys):
    assert main(["demo", "--islands", "--plot", str(tmp_path / "loss.png")]) == 0
    output = capsys.readouterr().out
    assert "go on without lima" in output and "oslo has the model" in output, output
    assert float(re.search(r"([0-9.]+) +all have finished", output)[1]) < 2
    assert len(re.findall(r"^\w+ .*%.* finished$", output, re.MULTILINE)) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epochs", "0"], "at least 1"),
        (["--task", "language", "--epochs", "3"], "language takes --steps"),
        (["--plot", "demo.txt"], ".png"),
        (["--plot", "no/such/demo.png"], "no folder no/such"),
    ],
)
def test_bad_options_are_refused_before_training(arguments, message, capsys):
    assert main(["demo", *arguments]) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out

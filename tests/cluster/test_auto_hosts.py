"""`auto` between hosts with slow links, against what their interfaces count."""

import contextlib
import json
import re
import sys

import pytest

from benchmarks import network
from tests.processes import Job, write_script

pytestmark = pytest.mark.slow
SOURCE = """
import json, pathlib, sys
import jax, numpy as np, optax, decentjax as dj
from jax.experimental.multihost_utils import sync_global_devices

jax.config.update("jax_num_cpu_devices", 2)
coordinator, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
dj.initialize(coordinator=coordinator, num_processes=2, process_id=rank)
rng = np.random.default_rng(0)
x = rng.normal(size=(512, 512)).astype("f")
data, start = (x, x @ rng.normal(size=(512, 512)).astype("f") / 23), np.zeros((512, 512), "f")
losses = lambda w, batch: ((batch[0] @ w - batch[1]) ** 2).mean(-1)
sent = lambda: int(pathlib.Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())
seen, counted = {}, []


def fit(budget, steps, **options):
    tx = dj.auto(optax.adam(3e-3), bytes_per_step=budget)
    return dj.fit(losses, start, tx, data, batch_size=64, steps=steps, log_every=40, **options)


evaluate, callback = lambda w: {"size": abs(w).sum()}, lambda *_: counted.append(sent())
result = fit(4000, 400, evaluate=evaluate, callback=callback)
seen["history"] = {name: result.history[name].tolist() for name in ("bytes_sent", "loss", "size")}
seen["budgeted"] = result.snapshot.manifest["plans"][0]["plan"]
for name, steps in [("measured", 8), ("resumed", 16)]:
    seen[name] = fit(None, steps, checkpoint_dir=folder).snapshot.manifest["plans"][0]["plan"]

trainer = dj.Trainer(losses, optax.chain(optax.clip(1.0), dj.auto(optax.adam(3e-3))))
sync_global_devices("sent")  # Or the last fit's bytes may still be in this host's queue.
before = sent()
state = trainer.init(start)
counted.append(sent() - before)
mixed = {"same": np.ones(3, "f"), "own": np.full(2, rank + 5), "key": jax.random.key(rank)}
seen["replicated"] = {
    name: x.tolist() for name, x in trainer.workers.gather(trainer.workers.replicate(mixed)).items()
}
for _ in range(3):
    state, _ = trainer.step(state, data)
seen["trainer"] = str(state["optimizer"][1].plan)
print("seen", json.dumps([seen, counted]))
"""


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    if reason := network.unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("auto")
    script = write_script(folder, SOURCE)
    with network.network(2, "10mbit") as hosts, contextlib.ExitStack() as stack:
        command = [sys.executable, script, f"{hosts[0].address}:29500"]
        jobs = [
            stack.enter_context(Job([*host.prefix, *command, rank, folder / "run"]))
            for rank, host in enumerate(hosts)
        ]
        assert [job.wait() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    return [job.output for job in jobs]


def seen_in(output):
    return json.loads(re.search("^seen (.*)", output, re.MULTILINE)[1])


def test_all_that_crosses_the_link_is_within_the_budget_but_for_packets_headers(outputs):
    seen, (*counted, at_end, _) = seen_in(outputs[0])
    history = seen["history"]
    assert seen["budgeted"]["local_size"] == 2 and history["loss"][-1] < 0.3 * history["loss"][0]
    # A host has two workers. One average of the model would be over a third of all this.
    crossed, payload = (
        counted[-1] - counted[0],
        history["bytes_sent"][-2] - history["bytes_sent"][0],
    )
    assert 2 * payload < crossed < 2 * 320 * 4000 * 1.15
    # Two machines differ even after a round, so the last entry averages the model once.
    one_average = 2 * (4 - 1) / 4 * 4 * 512**2
    assert at_end - counted[-1] < (2 * 40 * 4000 + one_average) * 1.15


def test_only_the_first_weights_that_differ_cross_the_link(outputs):
    assert seen_in(outputs[0])[1][-1] < 20_000  # The model has 1 MB.
    rows = {"same": [1, 1, 1], "own": [5, 5], "key": [0, 0]}
    assert seen_in(outputs[1])[0]["replicated"] == {name: [row] * 4 for name, row in rows.items()}


def test_the_processes_measure_one_plan_and_keep_it(outputs):
    seen = seen_in(outputs[0])[0]
    assert seen == seen_in(outputs[1])[0]
    assert seen["measured"] == seen["resumed"] and seen["measured"]["every"] >= 4
    lines = re.findall(
        r"^dj.auto: (.*), as with bytes_per_step=\d+;.* (\S+) Mbit/s", outputs[0], re.MULTILINE
    )
    assert len(lines) == 2 and lines[1][0] == seen["trainer"]
    # Each of a host's two workers has half its link.
    assert all(2.5 < float(rate) < 7 for _, rate in lines)

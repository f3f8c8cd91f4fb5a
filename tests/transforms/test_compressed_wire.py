"""Compression is real: what crosses in the compiled program, and what `fit` reports of it."""

import re

import jax
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import PLACEMENTS, bytes_per_worker, collectives, place, with_bytes

C, T, SGD, N = dj.compression, dj.topology, optax.sgd(0.1), 4
PARAMS = {"kernel": np.ones((128, 128), np.float32), "bias": np.ones(128, np.float32)}
MODEL = 4 * (128 * 128 + 128)
#: What a worker sends in float32: for an allreduce, and to its two neighbours on a ring.
ALLREDUCE, RING = 2 * (N - 1) / N * MODEL, 2 * MODEL


def compiled(tx, placement="one_a_device"):
    workers = place(N, placement)
    return workers.map(tx.update), *workers.replicate((PARAMS, tx.init(PARAMS), PARAMS))


def crossing(found):
    """The bytes that a device sends, if each of these collectives runs once over all devices."""
    share = {"collective-permute": 1, "all-reduce": 2 * (N - 1) / N}
    return sum(
        share.get(name, (N - 1) / N) * elements * int(dtype[1:]) / 8
        for name, results in found
        for dtype, elements in results
    )


def bytes_sent(tx, epochs=1):
    """`fit`'s count, at one step an epoch."""

    def losses(params, batch):
        return batch * (params["kernel"].mean() + params["bias"].mean())

    data = np.ones(N, np.float32)
    result = dj.fit(losses, PARAMS, tx, data, workers=N, batch_size=N, epochs=epochs)
    return np.diff(result.history["bytes_sent"], prepend=0).tolist()


def bytes_metered(tx, steps):
    """The count that `fit` adds up, for each step; this compiles much sooner."""
    workers = place(N, "one_a_device")
    params, state = workers.replicate((PARAMS, tx.init(PARAMS)))
    update, counts = workers.map(with_bytes(tx.update)), []
    for _ in range(steps):
        (_, state), count = update(params, state, params)
        counts.append(bytes_per_worker(count))
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "plain", "ratio", "through_fit"),
    [
        (dj.bytegrad(SGD), ALLREDUCE, 3.9, True),
        (dj.allreduce(SGD, compressor=C.scaled_sign()), ALLREDUCE, 30, True),
        (dj.allreduce(SGD, compressor=C.power_sgd(1)), ALLREDUCE, 40, False),
        (dj.allreduce(SGD, compressor=C.bfloat16()), ALLREDUCE, 2, False),
        (dj.allreduce(SGD, compressor=C.top_k(0.01)), ALLREDUCE, 60, False),
        (dj.choco(T.ring(N), SGD, C.scaled_sign()), RING, 30, False),
        (dj.choco(T.ring(N), SGD, C.minmax_uint8()), RING, 3.9, False),
    ],
    ids=["bytegrad", "sign", "power_sgd", "bfloat16", "top_k", "choco sign", "choco uint8"],
)
def test_the_small_arrays_cross_in_two_messages_and_fit_counts_them(tx, plain, ratio, through_fit):
    found = collectives(*compiled(tx))
    assert len(found) == 2
    assert ratio <= plain / crossing(found) < 1.15 * ratio
    if through_fit:
        assert bytes_sent(tx) == [crossing(found)]


def test_qadam_sends_floats_while_it_warms_up_and_bytes_after():
    tx = dj.qadam(0.1, warmup_steps=1)
    found = collectives(*compiled(tx))
    small = crossing([collective for collective in found if collective[0] != "all-reduce"])
    assert ALLREDUCE / small >= 3.9
    assert crossing(found) == ALLREDUCE + small
    assert bytes_metered(tx, 3) == [ALLREDUCE, small, small]


def test_low_precision_gossip_sends_floats_once():
    tx = dj.low_precision_decentralized(N, SGD, interval=2)
    small = crossing([c for c in collectives(*compiled(tx)) if c[1][0][0] == "u8"])
    assert RING / small >= 3.9
    assert bytes_metered(tx, 4) == [RING + small, 0, small, 0]


def test_compressed_outer_steps_are_all_that_local_sgd_sends():
    tx = dj.local_sgd(SGD, 2, outer=optax.sgd(0.7, 0.9), compressor=C.scaled_sign())
    small = crossing(collectives(*compiled(tx)))
    assert ALLREDUCE / small >= 30
    assert bytes_sent(tx, 4) == [0, small, 0, small]


def test_between_machines_only_bytes_cross():
    run, *arguments = compiled(dj.bytegrad(SGD, local_size=2))
    text = run.lower(*arguments).compile().as_text()
    found = re.findall(r"= \(?(\w+)\[.* all-[\w-]+\(.*replica_groups=(\{[\d,{}]+\})", text)
    assert sorted(found) == [("f32", "{{0,1},{2,3}}")] * 2 + [("u8", "{{0,2},{1,3}}")] * 2


PERIODIC = {
    "local_sgd": dj.local_sgd(SGD, 3, outer=optax.sgd(0.7, 0.9), compressor=C.top_k(0.1)),
    "decentralized": dj.decentralized(N, SGD, peers="shift_one", interval=3),
    "low precision": dj.low_precision_decentralized(N, SGD, interval=3),
}


@pytest.mark.parametrize(
    ("name", "placement"),
    [(name, PLACEMENTS[0]) for name in PERIODIC] + [("local_sgd", p) for p in PLACEMENTS[1:]],
)
def test_a_step_that_does_not_communicate_runs_no_collective(name, placement):
    run, *arguments = compiled(PERIODIC[name], placement)
    text = run.lower(*arguments).compile().as_text()
    entry = text[text.index("\nENTRY") :]

    def bodies(names):
        return "".join(re.search(rf"(?ms)^{re.escape(x)} .*?^\}}", text)[0] for x in names)

    entry += bodies(re.findall(r" call\(.*to_apply=(%[\w.-]+)", entry))  # Small loops, on JAX 0.12.
    # What runs on an idle step: the first branch, or the condition of a loop that makes no trip.
    gate = r"condition=" if name == "local_sgd" else r"branch_computations=\{"
    idle = re.findall(gate + r"(%[\w.-]+)", entry)
    assert len(idle) == 1 + (name == "local_sgd")  # A second loop takes the first anchor.
    branch = bodies(idle)
    collective = r" (all-[\w-]+|collective-permute|reduce-scatter)\("
    assert not re.search(collective, entry + branch)
    assert not re.search(r" (conditional|while|call)\(", branch)
    assert bool(re.search(collective, text)) == (placement != "one_device")
    assert " sort(" not in text


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_compressed_local_sgd_encodes_only_on_the_steps_that_send(placement):
    calls = []

    class Spy(C.Compressor):
        def encode(self, x):
            jax.debug.callback(lambda: calls.append(None))
            return x

        def decode(self, payload, like):
            return payload

    tx, workers, encoded = dj.local_sgd(SGD, 3, compressor=Spy()), place(N, placement), []
    step = workers.map(lambda x, state: tx.update(x, state, x)[1])
    x, state = workers.replicate((np.ones(8), tx.init(np.ones(8))))
    for _ in range(6):
        state = jax.block_until_ready(step(x, state))
        jax.effects_barrier()
        encoded.append(bool(calls))
        calls.clear()
    assert encoded == [False, False, True] * 2

"""Every algorithm, saved by four workers in the middle of a period, and resumed by two."""

import jax
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import assert_close, place
from tests.transforms.named import START, STEPS, TARGET, expected, named

SAVED = 11
# Under a linear rule the workers' mean doesn't depend on their number. These differ by rounding.
ROUNDED = {"bytegrad": 0.01, "low_precision_decentralized": 0.01}
NOT_LINEAR = {"power_sgd", "scaled_sign", "top_k", "sparse_loco", "decoupled_momentum"}
NOT_LINEAR |= {"accum_adam"}
#: These keep a copy for each neighbour, which can't be averaged.
REBUILT = {"choco", "scaled_sign", "low_precision_decentralized", "win_put", "pull_get"}
QUICK = {"gradient_tracking", "diloco", "choco", "top_k"}


def begin(name, n):
    workers = place(n, "one_device")
    return workers, workers.replicate({"x": START[0], "tx": named(name, n).init(START[0])})


def train(name, workers, state, target, steps):
    def run(state, target):
        def step(state, _):
            x = state["x"]
            updates, new = named(name, workers.size).update(x - target, state["tx"], x)
            return {"x": optax.apply_updates(x, updates), "tx": new}, None

        return jax.lax.scan(step, state, length=steps)[0]

    return workers.map(run)(state, target)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in dj.algorithm_names()],
)
def test_two_workers_go_on_from_the_average_of_four(name, tmp_path, x64):
    (four, state), (two, fresh) = begin(name, 4), begin(name, 2)
    saved = train(name, four, state, TARGET, SAVED)
    dj.Checkpoints(tmp_path, four).save(SAVED, saved)
    state = dj.Checkpoints(tmp_path, two).restore(fresh, average=["x", "tx"]).state

    means = expected(name).mean(0)
    assert_close(state["x"], np.stack([means[SAVED - 1]] * 2), 1e-6)
    if name not in REBUILT:
        averages = [np.stack([np.mean(x, 0)] * 2) for x in jax.tree.leaves(saved)]
        assert_close(jax.tree.leaves(state), averages, 1e-6)

    pairs = TARGET.reshape(2, 2, *TARGET.shape[1:]).mean(1)
    end = np.mean(train(name, two, state, pairs, STEPS - SAVED)["x"], 0)
    if name in NOT_LINEAR:
        of_two, of_four = (np.linalg.norm(x - TARGET.mean(0)) for x in (end, means[-1]))
        assert of_two < 1.5 * of_four
    else:
        assert_close(end, means[-1], ROUNDED.get(name, 1e-6))

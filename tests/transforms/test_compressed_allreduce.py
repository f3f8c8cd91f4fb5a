"""Allreduce with a compressor, and its error feedback."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import PLACEMENTS, assert_close, mapped
from tests.transforms import dense

C, SGD = dj.compression, optax.sgd(0.1)
START, TARGET = np.random.default_rng(0).normal(size=(2, 4, 8, 6)).astype(np.float32)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_equals_dense_numpy(placement):
    cases = {
        "sign": (C.scaled_sign(), 1, dense.TwoPassMean(dense.sign)),
        "top_k by machine": (C.top_k(0.25), 2, dense.TwoPassMean(dense.top_quarter, True, 2)),
        "power_sgd": (C.power_sgd(2), 1, dense.PowerSGD(6, 2)),
        "power_sgd by machine": (C.power_sgd(1), 2, dense.PowerSGD(6, 1)),
    }
    ours = {
        k: dj.allreduce(SGD, compressor=c, local_size=size) for k, (c, size, _) in cases.items()
    }
    expected = {
        name: dense.iterate(lambda x, t, mean=mean: x - 0.1 * mean(x - TARGET), START, 6)
        for name, (*_, mean) in cases.items()
    }
    assert_close(dense.run_all(ours, START, TARGET, 6, placement), expected)


def test_power_sgd_leaves_rows_without_a_gradient_alone():
    """Adam would scale a rounding error up to a whole step."""
    tx = dj.allreduce(optax.adam(1.0), compressor=C.power_sgd(2))
    grads = TARGET * (np.arange(8) > 2)[:, None]
    updates = mapped(lambda g: tx.update(g, tx.init(g), g)[0], 4, "one_device")(grads)
    assert not updates[:, :3].any() and updates[:, 3:].all()


#: Gradients as [worker, step, ...], in sizes that need padding.
_rng = np.random.default_rng(1)
GRADS = [_rng.normal(size=(4, 5, *s)).astype(np.float32) for s in [(3, 3, 7), (), (0, 2)]]
LINKS = {
    "bfloat16": dict(compressor=C.bfloat16()),
    "uint8": dict(compressor=C.minmax_uint8()),
    "sign": dict(compressor=C.scaled_sign(), local_size=2),
    "top_k": dict(compressor=C.top_k(0.1)),
    "power_sgd": dict(compressor=C.power_sgd(2)),
}
every_link = pytest.mark.parametrize("name", LINKS)


@functools.cache
def link(name):
    """Maps gradients to each step's result and residual."""
    tx = dj.allreduce(**LINKS[name])

    def step(state, grads):
        result, state = tx.update(grads, state)
        return state, (result, state.compression.residual)

    def run(grads):
        return jax.lax.scan(step, tx.init([g[0] for g in grads]), grads)[1]

    compiled = mapped(run, 4, "one_device")
    return lambda grads: jax.tree.map(np.asarray, compiled(grads))


@every_link
@pytest.mark.optimized
def test_sent_plus_residual_equals_the_input_and_all_workers_agree(name):
    results, residuals = link(name)(GRADS)
    for grad, result, residual in zip(GRADS, results, residuals, strict=True):
        assert (result == result[0]).all()
        assert_close(result[0].cumsum(0) + residual.mean(0), grad.mean(0).cumsum(0))
    assert np.abs(residuals[0]).max() > 1e-3


@every_link
def test_zeros_stay_zeros_and_do_no_harm_later(name):
    later = [np.concatenate([0 * g[:, :2], g[:, :3]], 1) for g in GRADS]
    for result, usual in zip(link(name)(later)[0], link(name)(GRADS)[0], strict=True):
        assert not result[:, :2].any()
        assert_close(result[:, 2:], usual[:, :3])


@every_link
@pytest.mark.parametrize("scale", [2.0**-12, 2.0**100])
def test_the_size_of_the_gradient_does_not_matter(name, scale):
    result = link(name)([g * np.float32(scale) for g in GRADS])[0][0] / scale
    assert_close(result, link(name)(GRADS)[0][0], 0.03 if name == "uint8" else 1e-5)


@every_link
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("worker", [0, 3])
def test_a_bad_gradient_shows_on_every_worker_for_one_step_only(name, value, worker):
    grads = [g.copy() for g in GRADS]
    grads[0][worker, 1, 0, 0, 0] = value
    results, residuals = link(name)(grads)
    assert not np.isfinite(results[0][:, 1, 0, 0, 0]).any()
    assert all(np.isfinite(x).all() for x in [results[0][:, 2:], results[1], *residuals])


def test_error_feedback_reaches_the_optimum_and_going_without_stalls():
    without = dj.allreduce(SGD, compressor=C.top_k(0.25), error_feedback=False)
    sgd = optax.sgd(optax.cosine_decay_schedule(0.1, 600))
    cases = {
        "without": without,
        "top_k": dj.allreduce(sgd, compressor=C.top_k(0.25)),
        "sign": dj.allreduce(sgd, compressor=C.scaled_sign()),
        "power_sgd": dj.allreduce(sgd, compressor=C.power_sgd(1)),
        "bytegrad": dj.bytegrad(sgd),
        "qadam": dj.qadam(optax.cosine_decay_schedule(0.1, 600), warmup_steps=10),
    }
    # Some coordinates start near the optimum, so that QAdam freezes a tiny variance for them.
    paths = dense.run_all(cases, 0 * START, TARGET, 600, "vmap")
    errors = {name: np.abs(np.array(x)[:, -1] - TARGET.mean(0)).max() for name, x in paths.items()}
    assert errors.pop("without") > 0.1
    assert max(errors.values()) < 0.02, errors


def test_a_compressor_of_ones_own_and_many_workers():
    class Halves(C.Compressor):
        def encode(self, x):
            return {"steps": jnp.round(2 * jnp.abs(x)).astype(jnp.int16), "negative": x < 0}

        def decode(self, payload, like):
            return jnp.where(payload["negative"], -0.5, 0.5) * payload["steps"]

    start, target = np.random.default_rng(0).normal(size=(2, 18, 36)).astype(np.float32)
    mean = dense.TwoPassMean(lambda x: np.round(2 * x) / 2)
    ours = dense.run_all({0: dj.allreduce(SGD, compressor=Halves())}, start, target, 3, "vmap")
    assert_close(ours[0], dense.iterate(lambda x, t: x - 0.1 * mean(x - target), start, 3))


def test_machines_may_straddle_devices():
    start, target = np.random.default_rng(0).normal(size=(2, 6, 12)).astype(np.float32)
    mean = dense.TwoPassMean(dense.sign, local_size=2)
    cases = {
        "exact": dj.allreduce(SGD, local_size=2),
        "sign": dj.allreduce(SGD, compressor=C.scaled_sign(), local_size=2),
    }
    expected = {
        "exact": dense.iterate(lambda x, t: x - 0.1 * (x - target).mean(0), start, 3),
        "sign": dense.iterate(lambda x, t: x - 0.1 * mean(x - target), start, 3),
    }
    assert_close(dense.run_all(cases, start, target, 3, "several_a_device"), expected)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import decentjax as dj
from decentjax.collectives import _permute

pytestmark = pytest.mark.optimized

SIZE = 2**16


@pytest.fixture(autouse=True)
def several_hosts(monkeypatch):
    monkeypatch.setattr(_permute, "_may_span_hosts", lambda: True)


def sums(fn, *arguments):
    return "all_reduce" in jax.jit(fn).lower(*arguments).as_text()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.uint8, jnp.int32])
@pytest.mark.parametrize("n", [2, 4])
def test_a_swap_between_hosts_keeps_every_bit(n, dtype):
    partner = np.arange(n) ^ 1
    pairs = dj.topology.from_matrix((np.eye(n) + np.eye(n)[partner]) / 2)
    bits = np.random.default_rng(0).integers(256, size=(n, SIZE * 4), dtype=np.uint8)
    if dtype == jnp.bfloat16:  # No NaNs: XLA's CPU code doesn't keep those of this type apart.
        bits &= 0xBF
    workers, x = dj.Workers(n, jax.devices()[:n]), bits.view(dtype)
    swap = workers.map(lambda x: dj.neighbor_gather(x, pairs)[0])
    assert sums(swap, x)
    assert_array_equal(np.asarray(swap(x)).view(np.uint8), bits[partner])


@pytest.mark.parametrize("n", [4, 8])
def test_mixing_between_hosts_and_its_gradient_match_the_matrix(n):
    topology, workers = dj.topology.one_peer_exponential(n), dj.Workers(n, jax.devices()[:4])
    x, y = np.random.default_rng(0).normal(size=(2, n, SIZE)).astype(np.float32)
    last = topology.period - 1

    def both(x, y):
        mixed, pull_back = jax.vjp(lambda x: dj.mix(x, topology, last), x)
        return mixed, pull_back(y)[0]

    matrix = (np.eye(n) + np.roll(np.eye(n), n // 2, 0)) / 2
    assert sums(workers.map(both), x, y)
    assert_allclose(workers.map(both)(x, y), [matrix @ x, matrix.T @ y], atol=1e-6)


def test_small_messages_and_jobs_on_one_host_are_sent_plainly(monkeypatch):
    def mix():
        return dj.Workers(2, jax.devices()[:2]).map(lambda x: dj.mix(x, dj.topology.ring(2)))

    assert not sums(mix(), np.zeros((2, 100), np.float32))
    monkeypatch.undo()
    assert not sums(mix(), np.zeros((2, SIZE), np.float32))
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)  # As in a job of two processes.
    assert sums(mix(), np.zeros((2, SIZE), np.float32))
    monkeypatch.setattr(_permute, "_is_on_one_host", True)
    assert not sums(mix(), np.zeros((2, SIZE), np.float32))

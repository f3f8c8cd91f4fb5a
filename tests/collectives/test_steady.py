"""The mean that leaves equal values as they are, on leaves that are compiled as one."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import decentjax as dj
from decentjax.collectives import resolve, steady_mean

pytestmark = pytest.mark.optimized

N, SHAPES = 6, [(64,), (3, 64), (5,), (0,), (8, 16), (5,), (), (2, 32)]


def leaves(seed, equal):
    """A row for each worker. Those at the places `equal` are the same on all."""
    rng = np.random.default_rng(seed)
    rows = [rng.normal(size=(N, *shape)).astype(np.float32) for shape in SHAPES]
    return [np.broadcast_to(x[0], x.shape) if i in equal else x for i, x in enumerate(rows)]


@pytest.mark.parametrize("devices", [1, 3, 6])
def test_each_leaf_is_judged_on_its_own(devices):
    workers, equal = dj.Workers(N, jax.devices()[:devices]), {0, 2, 4}
    tree, near = leaves(0, equal), leaves(1, {1, 2, 4, 7})
    tree[1][:, 0] = near[1][:, 0]
    plain, offset = workers.map(
        lambda tree, near: [steady_mean(tree, resolve(), near=x) for x in (None, near)]
    )(tree, near)
    for i, leaf in enumerate(tree):
        for result in (plain[i], offset[i]):
            assert_allclose(result[0], leaf.mean(0, np.float64), atol=1e-6)
            assert_array_equal(result, np.broadcast_to(result[0], result.shape))
        if i in equal:
            assert_array_equal(plain[i], leaf)
    assert_array_equal(offset[1][:, 0], near[1][:, 0])

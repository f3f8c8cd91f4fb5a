"""Local SGD, SlowMo and DiLoCo."""

import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import PLACEMENTS, assert_close, mapped
from tests.transforms import dense
from tests.transforms.common import trajectory

C, T, SGD = dj.compression, dj.topology, optax.sgd(0.1)
NESTEROV = optax.sgd(0.7, momentum=0.9, nesterov=True)
APART, TARGET = np.random.default_rng(0).normal(size=(2, 4, 8, 6)).astype(np.float32)
START = APART[[0] * 4]


def sgd(x, t):
    return x - 0.1 * (x - TARGET)


def adamw():
    m = v = 0

    def step(x, t):
        nonlocal m, v
        m, v = 0.9 * m + 0.1 * (x - TARGET), 0.999 * v + 0.001 * (x - TARGET) ** 2
        direction = m / (1 - 0.9 ** (t + 1)) / (np.sqrt(v / (1 - 0.999 ** (t + 1))) + 1e-8)
        return x - 0.05 * (direction + 0.1 * x)

    return step


def rounds(inner, average, rate=1.0, momentum=0.0, nesterov=False):
    """Every second step ends a round; `average(x, anchor, round)` gives the point to move to."""
    anchor, velocity = np.float64(START), 0

    def step(x, t):
        nonlocal anchor, velocity
        x = inner(x, t)
        if t % 2 == 0:
            return x
        gradient = anchor - average(x, anchor, t // 2)
        velocity = momentum * velocity + gradient
        anchor = anchor - rate * (gradient + momentum * velocity if nesterov else velocity)
        return anchor

    return dense.iterate(step, START, 7)


def exact(x, anchor, turn):
    return x.mean(0)


def over(topology):
    return lambda x, anchor, turn: np.tensordot(topology.matrix(turn), x, 1)


def progress_by(mean):
    return lambda x, anchor, turn: anchor + mean(x - anchor)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_equals_dense_numpy(placement):
    ring, pairs = T.ring(4), T.one_peer_exponential(4)
    gossip = dense.Choco(ring.matrix(), dense.sign, 0.3)
    cases = {
        "diloco": (
            dj.local_sgd(optax.adamw(0.05, weight_decay=0.1), 2, outer=NESTEROV),
            rounds(adamw(), exact, 0.7, 0.9, True),
        ),
        "slowmo on a ring": (
            dj.local_sgd(SGD, 2, outer=optax.sgd(1.0, momentum=0.5), topology=ring),
            rounds(sgd, over(ring), 1.0, 0.5),
        ),
        "time-varying": (dj.local_sgd(SGD, 2, topology=pairs), rounds(sgd, over(pairs))),
        "diloco with signs": (
            dj.local_sgd(SGD, 2, outer=NESTEROV, compressor=C.scaled_sign()),
            rounds(sgd, progress_by(dense.TwoPassMean(dense.sign)), 0.7, 0.9, True),
        ),
        "power_sgd": (
            dj.local_sgd(SGD, 2, compressor=C.power_sgd(2)),
            rounds(sgd, progress_by(dense.PowerSGD(6, 2))),
        ),
        "choco": (
            dj.local_sgd(SGD, 2, topology=ring, compressor=C.scaled_sign()),
            rounds(sgd, lambda x, anchor, turn: gossip(x)),
        ),
    }
    ours = dense.run_all({name: tx for name, (tx, _) in cases.items()}, START, TARGET, 7, placement)
    assert_close(ours, {name: path for name, (_, path) in cases.items()})


def test_an_outer_sgd_of_one_and_a_complete_graph_are_plain_averaging_from_any_start():
    cases = {
        "plain": dj.local_sgd(SGD, np.int64(3)),
        "outer": dj.local_sgd(SGD, 3, outer=optax.sgd(1.0)),
        "complete": dj.local_sgd(SGD, 3, topology=T.complete(4)),
    }
    expected = dense.iterate(lambda x, t: sgd(x, t).mean(0) if t % 3 == 2 else sgd(x, t), APART, 7)
    assert_close(dense.run_all(cases, APART, TARGET, 7, "vmap"), dict.fromkeys(cases, expected))


def test_a_period_of_one_is_central_sgd_and_outer_schedules_count_rounds():
    cases = {
        "local": dj.local_sgd(optax.sgd(0.1, 0.9), 1),
        "central": dj.allreduce(optax.sgd(0.1, 0.9)),
        "two rounds": dj.local_sgd(SGD, 2, outer=optax.sgd(lambda turn: 1.0 * (turn < 2))),
    }
    paths = {k: np.array(x) for k, x in dense.run_all(cases, START, TARGET, 6, "vmap").items()}
    assert_close(paths["local"], paths["central"])
    assert_close(paths["two rounds"][:, [1, 3, 5]], rounds(sgd, exact)[:, [1, 3, 3]])


def test_outer_momentum_reaches_the_optimum():
    inner = optax.sgd(optax.cosine_decay_schedule(0.02, 1600))
    cases = {
        "exact": dj.local_sgd(inner, 4, outer=NESTEROV),
        "uint8": dj.local_sgd(inner, 4, outer=NESTEROV, compressor=C.minmax_uint8()),
        "uint8 on a ring": dj.local_sgd(
            inner, 4, outer=NESTEROV, topology=T.ring(4), compressor=C.minmax_uint8()
        ),
    }
    for name, path in dense.run_all(cases, START, TARGET, 1600, "vmap").items():
        assert np.abs(np.array(path)[:, -1] - TARGET.mean(0)).max() < 0.01, name


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"every": 0}, ValueError, "every must be at least 1"),
        ({"outer": 0.7}, TypeError, "outer must be an optax transformation"),
        ({"topology": T.from_matrix([[0.5, 0.2], [0.5, 0.8]])}, ValueError, "rows sum to 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        dj.local_sgd(SGD, **{"every": 2} | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"topology": T.ring(8, "forward")},
        {"topology": T.shift_one(16)},
        {"topology": T.ring(4), "compressor": C.scaled_sign()},
    ],
)
def test_outer_momentum_over_lagging_gossip_is_refused(settings):
    with pytest.raises(ValueError, match=r"drives the workers apart|diverges"):
        dj.local_sgd(SGD, 2, outer=NESTEROV, **settings)


def test_a_delay_of_streaming_diloco_loses_no_step():
    """Every gradient is -1, so each step that counts moves by 1."""

    def end(**options):
        tx = dj.streaming_diloco(
            optax.sgd(1.0), 4, outer=optax.sgd(1.0), fragments=1, delay=2, **options
        )
        path = mapped(lambda x: trajectory(tx, lambda *_: -1.0, x, None, 12), 4, "one_device")
        return path(np.zeros(4))[:, -1].tolist()

    assert (end(), end(local_weight=0)) == ([12] * 4, [6] * 4)


STACKED = {
    "layers": np.zeros((12, 16, 16), "f"),
    "embed": np.zeros((100, 16), "f"),
    "b": np.zeros(3, "f"),
}


def test_fragments_are_even_and_hold_each_entry_once():
    rng = np.random.default_rng(0)
    for _ in range(50):
        shapes = [(rng.integers(32, 200), rng.integers(32, 64)) for _ in range(rng.integers(1, 6))]
        tree, count = [np.zeros(shape) for shape in shapes], int(rng.integers(1, 9))
        sizes = np.zeros(count)
        for i, pieces in enumerate(dj.mixers.Fragments(count).of(tree).fragments):
            for leaf, rows in pieces:
                (piece := tree[leaf][slice(*rows or [None])])[:] += 1
                sizes[i] += piece.size
        assert all((leaf == 1).all() for leaf in tree) and sizes.max() <= 1.3 * sizes.mean()


def fit_stacked(fragments, steps, **options):
    """Worker i adds i to every entry on each step."""
    tx = dj.streaming_diloco(optax.sgd(1.0), 4, outer=optax.sgd(1.0), fragments=fragments)
    losses = lambda p, x: -x * sum(leaf.sum() for leaf in p.values())  # noqa: E731
    options |= {"shards": [[0], [1]], "batch_size": 2, "steps": steps, "log_every": 1}
    return dj.fit(losses, STACKED, tx, np.arange(2.0), **options)


@pytest.mark.filterwarnings("ignore:The workers ended far apart")
def test_streaming_diloco_cuts_stacked_leaves():
    result = fit_stacked(4, 5)
    sent = np.diff(result.history["bytes_sent"], prepend=0)[:4]
    assert sent.max() < 1.25 * sent.mean()
    first, second = result.worker_params["layers"]
    np.testing.assert_allclose(first + second, 5)
    # Each fragment has drifted apart by the steps since its turn.
    assert set(np.unique(second - first)) == {0, 2, 3}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The workers ended far apart")
def test_a_run_that_was_saved_with_whole_leaves_goes_on_with_them(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dj.mixers.Fragments, "of", dj.mixers.Fragments.of_whole_leaves)
        expected = fit_stacked(4, 7).worker_params["layers"]
        fit_stacked(4, 2, checkpoint_dir=tmp_path)
    fit_stacked(4, 5, checkpoint_dir=tmp_path)
    found = fit_stacked(4, 7, checkpoint_dir=tmp_path).worker_params["layers"]
    np.testing.assert_array_equal(found, expected)

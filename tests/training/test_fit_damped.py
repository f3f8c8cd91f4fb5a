"""`fit` with dampers and sorters."""

import itertools
import logging
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from decentjax import damping as D
from tests.helpers import PLACEMENTS, assert_close, place
from tests.ordering.reference import mean_signs, next_orders, pair_signs
from tests.training.common import UNEQUAL, W0, X, Y, batches, example_grads, gossip_step, losses

RING = dj.topology.ring(4)
EVEN = np.array_split(np.arange(53), 4)


def damped(optimizer=None):
    return optax.chain(optimizer or optax.sgd(0.05), D.scale_by_damper())


def fit(batch_size, tx=None, loss_fn=losses, data=(X, Y), **options):
    defaults = {"epochs": 3, "workers": place(4, "one_device"), "order": None, "shards": UNEQUAL}
    tx = tx or dj.neighbor_average(RING, damped())
    return dj.fit(loss_fn, W0, tx, data, batch_size=batch_size, **defaults | options)


def in_numpy(first, rule, cap=53, epochs=3, shards=UNEQUAL):
    """Damped gossip. `rule(w before, w after, batch)` gives the next wanted size."""
    w, wanted, history = np.zeros((4, 3)), first, []
    for _ in range(epochs):
        for batch in batches(shards, iter(lambda: min(wanted, cap), None)):  # noqa: B023
            history.append((min(wanted, cap), min(1, cap / wanted)))
            before, w = w, gossip_step(w, batch, RING.matrix(), 0.05 * history[-1][1])
            wanted = rule(before, w, batch)
    return w, history


def full_loss(w):
    return sum(losses(own, (X[s], Y[s])).sum() for own, s in zip(w, UNEQUAL, strict=True)) / 53


def full_norm2(w):
    grads = sum(example_grads(own, s).sum(0) for own, s in zip(w, UNEQUAL, strict=True)) / 53
    return grads @ grads


@pytest.mark.parametrize(
    ("kind", "measure", "placement"),
    [
        (D.adadamp, full_loss, "one_a_device"),
        (D.adadamp_norm, full_norm2, "several_a_device"),
    ],
)
def test_adadamp_equals_numpy(kind, measure, placement):
    damper = kind(3, max_batch_size=9)
    result = fit(damper, workers=place(4, placement), microbatch_size=2)
    baseline = measure(np.zeros((4, 3)))
    w, history = in_numpy(3, lambda _, w, batch: math.ceil(3 * baseline / measure(w)), cap=9)
    assert history[-1][1] < 1
    assert_close(result.worker_params, w)
    last = [result.history[name][-1] for name in ("steps", "batch_size", "lr_scale")]
    assert_close(last, [len(history), *history[-1]])


def test_noise_scale_equals_numpy():
    averages, wanted = np.zeros(2), [8]

    def rule(w, _, batch):
        size = sum(map(len, batch))
        own = np.array([example_grads(*a).sum(0) for a in zip(w, batch, strict=True)]) * 4 / size
        weight2 = np.mean([(4 * len(rows) / size) ** 2 for rows in batch])
        if weight2 < 4:
            norms = [(own**2).sum(1).mean(), (own.mean(0) ** 2).sum()]
            estimate = np.linalg.solve([[weight2, 4 / size], [1, 1 / size]], norms)
            averages[:] = 0.95 * averages + 0.05 * estimate
            ratio = math.ceil(3 * averages[1] / averages[0])
            wanted.append(int(np.clip(ratio, 8, 2 * wanted[-1])) if averages[0] > 0 else wanted[-1])
        return wanted[-1]

    result = fit(D.noise_scale(8, 3), workers=place(4, "one_a_device"), microbatch_size=4)
    assert_close(result.worker_params, in_numpy(8, rule)[0])
    assert max(wanted) > 8


def test_past_the_cap_equals_a_schedule_written_by_hand():
    """Adam with weight decay, at 6 steps an epoch. The mixing must not be scaled."""
    damper = D.geodamp(10, 2, 1, max_batch_size=10)
    result = fit(damper, dj.neighbor_average(RING, damped(optax.adamw(0.1))), epochs=4)
    by_hand = optax.adamw(optax.piecewise_constant_schedule(0.1, {6: 0.5, 12: 0.5, 18: 0.5}))
    # A fixed batch leaves scale_by_damper at 1.
    expected = fit(10, dj.neighbor_average(RING, damped(by_hand)), epochs=4)
    assert_close(result.worker_params, expected.worker_params, 1e-6)
    assert result.history["lr_scale"].tolist() == [1, 0.5, 0.25, 0.125]
    # The mix, the largest share, and the second moment.
    assert result.history["bytes_sent"][-1] == 24 * (2 * 12 + 6) + 3 * 2 * 12


@pytest.mark.slow
def test_every_algorithm_scales_the_optimizer_and_not_the_mixing():
    def steps(tx, x, **extra):
        state = tx.init(x)
        updates, state = tx.update(x - 1, state, x, **extra)
        return updates

    def run(x):
        scaled, halved = {}, {}
        for name in set(dj.algorithm_names()) - set(dj.transforms.TAKE_A_RATE):
            scaled[name] = steps(dj.by_name(name, 4, damped(optax.sgd(0.5))), x, lr_scale=0.5)
            halved[name] = steps(dj.by_name(name, 4, optax.sgd(0.25)), x)
        return scaled, halved

    assert_close(*place(4, "one_device").map(run)(X[:4]), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["random_reshuffle", "cd_grab"])
def test_a_batch_that_grows_from_16_to_4096_compiles_once(caplog, order):
    data = np.resize(X, (4096, 3)), np.resize(Y, 4096)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        result = fit(D.geodamp(16, 4, 1), data=data, shards=None, epochs=5, order=order)
    assert result.history["batch_size"].tolist() == [16, 64, 256, 1024, 4096]
    assert np.diff(result.history["steps"], prepend=0).tolist() == [256, 64, 16, 4, 1]
    compiled = [line.split()[1] for line in caplog.messages if line.startswith("Compiling jit(")]
    assert compiled.count("jit(steps)") == 1


def test_fit_measures_only_what_is_needed_and_when():
    rows = []

    def counting(w, batch):
        jax.debug.callback(lambda x: rows.append(len(x)), batch[1])
        return losses(w, batch)

    # One microbatch a step, and a pass over the data at the start and for steps 3, 6 and 9.
    damper, options = D.adadamp(13, max_batch_size=13, dwell=3), {"workers": 1, "shards": None}
    result = fit(damper, damped(), counting, (X[:39], Y[:39]), microbatch_size=13, **options)
    jax.effects_barrier()
    assert result.history["steps"][-1] == 9
    assert sum(rows) == 3 * 39 + 4 * 39


def test_the_bytes_include_the_dampers():
    history = fit(D.radadamp(10), shards=EVEN, microbatch_size=4).history
    # Two neighbours; the mean gradient; the two measurements.
    assert history["bytes_sent"][-1] == history["steps"][-1] * (2 * 12 + 1.5 * 12 + 1.5 * 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "placement"),
    [("grab", "one_a_device"), ("pair_grab", "one_device"), *(("cd_grab", p) for p in PLACEMENTS)],
)
def test_a_damper_and_a_sorter_together_equal_numpy(name, placement):
    class FromIdentity(getattr(dj.ordering, name)):
        def init(self, params, key=None, order=None):
            return super().init(params)

    damper, workers = D.padadamp(3, 0.5, max_batch_size=9), place(4, placement)
    result = fit(damper, workers=workers, order=FromIdentity(24), microbatch_size=2)

    w, shards, means, step = np.zeros((4, 3)), list(UNEQUAL), np.zeros((4, 3)), 0
    for _ in range(3):
        seen, sequence = [[] for _ in shards], []
        sizes = (min(9, math.ceil(3 + k / 2)) for k in itertools.count(step))
        for batch in batches(shards, sizes):
            # Microbatch after microbatch, and in each the workers in turn.
            for t, j, i in itertools.product(range(0, 9, 2), range(4), range(2)):
                if t + i < len(batch[j]):
                    seen[j].append(example_grads(w[j], batch[j])[t + i])
                    if len(seen[j]) % 2 == 0:
                        sequence.append((j, seen[j][-2:]))
            rate = 0.05 * min(1, 9 / math.ceil(3 + step / 2))
            w, step = gossip_step(w, batch, RING.matrix(), rate), step + 1
        shared = pair_signs(np.concatenate([pair for _, pair in sequence])[None], True)[0]
        owners = np.repeat([j for j, _ in sequence], 2)
        for j, own in enumerate(map(np.array, seen)):
            signs = {
                "grab": mean_signs(own[None], means[j])[0],
                "pair_grab": pair_signs(own[None], False)[0],
                "cd_grab": np.pad(shared[owners == j], (0, len(own) % 2)),
            }[name]
            shards[j], means[j] = next_orders([shards[j]], [signs])[0], own.mean(0)
    assert_close(result.worker_params, w)


@pytest.mark.slow
def test_batchnorm_with_a_damper_and_a_sorter():
    def normalised(w, visits, batch, key, mask):
        x = batch[0] - batch[0].mean(0, where=mask[:, None])
        return losses(w, (x, batch[1])), visits.at[batch[2]].add(mask)

    def run(placement):
        options = {"model_state": jnp.zeros(53), "order": "cd_grab", "workers": place(4, placement)}
        return fit(D.adadamp(12), loss_fn=normalised, data=(X, Y, np.arange(53)), **options)

    result, on_devices = run("one_device"), run("one_a_device")
    assert_close(result.worker_params, on_devices.worker_params)
    # The passes that only measure leave the model's state alone.
    assert_close(4 * result.model_state, np.full(53, 3))
    assert result.history["batch_size"][-1] > 12


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (dj.neighbor_average(RING, optax.sgd(0.1)), r"neighbor_average\(topo, optax.chain\(optax"),
        (damped(dj.neighbor_average(RING, optax.sgd(0.1))), "after the mixing"),
        (optax.chain(dj.gradient_tracking(RING), damped()), "after the mixing"),
        (dj.allreduce(optax.chain(D.scale_by_damper(), optax.adam(0.1))), "before the optimizer"),
        (dj.allreduce(damped(damped())), "twice"),
    ],
)
def test_the_scale_must_reach_the_optimizer_and_nothing_else(tx, message):
    with pytest.raises(ValueError, match=message):
        fit(D.geodamp(8, 2, 1), tx)


def test_an_unforeseen_batch_is_exact_and_hardly_padded():
    sizes = [16, 17, 129, 260, 321, 384, 500, 1024, 1150, 1409]
    rows, seen = np.arange(sum(sizes)) % 53, []

    def counted(w, batch):
        jax.debug.callback(lambda x: seen.append(len(x)), batch[1])
        return losses(w, batch)

    damper = D.from_schedule(lambda step: jnp.array(sizes)[jnp.minimum(step, len(sizes) - 1)])
    options = {"workers": 1, "shards": [np.arange(len(rows))], "epochs": 1}
    result = fit(damper, damped(), counted, (X[rows], Y[rows]), **options)
    w = W0
    for batch in np.split(rows, np.cumsum(sizes)[:-1]):
        w = w - 0.05 * example_grads(w, batch).mean(0)
    assert_close(result.params, w)
    assert seen == [
        *(16, 32, 128, 16, 256, 16, 256, 64, 16, 256, 64, 64, 512, 1024),
        *(128, 1024, 256, 64, 64, 16, 1024),
    ]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_small_microbatches_follow_a_large_one_on_unequal_shards(placement):
    rows, sizes = np.arange(1400) % 53, [64, 660, 676]
    shards = np.split(np.arange(1400), [2, 302, 802])
    damper = D.from_schedule(lambda step: jnp.array(sizes)[jnp.minimum(step, 2)])
    options = {"workers": place(4, placement), "shards": shards, "epochs": 1}
    result = fit(damper, data=(X[rows], Y[rows]), **options)
    w = np.zeros((4, 3))
    for batch in batches(shards, sizes):
        w = gossip_step(w, [rows[own] for own in batch], RING.matrix(), 0.05)
    assert_close(result.params, w.mean(0))

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from decentjax.training._loop import _steps_a_stretch
from tests.helpers import PLACEMENTS, assert_close, place
from tests.training.common import UNEQUAL, W0, X, Y, batches, gossip_step, losses

T = dj.topology
EVEN = np.array_split(np.arange(53), 4)


def gossip(**options):
    return dj.neighbor_average(T.ring(4), optax.sgd(0.05), **options)


def fit(tx=None, data=(X, Y), loss_fn=losses, params=W0, **options):
    options = {"batch_size": 10, "epochs": 3, "workers": place(4, "one_device")} | options
    return dj.fit(loss_fn, params, tx or gossip(), data, **options)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("shards", "batch_size", "microbatch_size"), [(EVEN, 3, None), (UNEQUAL, 10, 2)]
)
def test_equals_numpy(placement, shards, batch_size, microbatch_size):
    result = fit(
        workers=place(4, placement),
        shards=shards,
        order=None,
        batch_size=batch_size,
        microbatch_size=microbatch_size,
    )
    w, history = np.zeros((4, 3)), {"loss": [], "consensus_distance": []}
    for _ in range(3):
        seen = []
        for batch in batches(shards, itertools.repeat(batch_size)):
            for own, rows in zip(w, batch, strict=True):
                seen.extend(losses(own, (X[rows], Y[rows])))
            w = gossip_step(w, batch, T.ring(4).matrix(), 0.05)
        history["loss"].append(np.mean(seen))
        history["consensus_distance"].append(np.linalg.norm(w - w.mean(0)) / 2)
    steps = -(-53 // batch_size) * np.arange(1, 4)
    history |= {
        "batch_size": [batch_size] * 3,
        "steps": steps,
        "examples": [53, 106, 159],
        "dropped": [0, 0, 0],
        "bytes_sent": steps * 2 * 12,
    }
    assert_close((result.worker_params, result.params), (w, w.mean(0)))
    assert_close(result.history, {name: np.array(value) for name, value in history.items()})


def test_a_full_batch_on_unequal_shards_is_gradient_descent():
    w = np.zeros(3)
    for _ in range(3):
        w -= 0.1 * X.T @ (X @ w - Y) / len(X)
    assert_close(fit(dj.allreduce(optax.sgd(0.1)), shards=UNEQUAL, batch_size=1000).params, w)


@pytest.mark.parametrize("order", ["random_reshuffle", "grab", "cd_grab"])
def test_every_example_is_used_once_an_epoch(order):
    def count_visits(w, visits, batch, key, mask):
        return losses(w, batch), visits.at[batch[2]].add(mask)

    result = fit(
        data=(X, Y, np.arange(53)),
        loss_fn=count_visits,
        model_state=np.zeros(53),
        shards=UNEQUAL,
        batch_size=7,
        microbatch_size=2,
        order=order,
    )
    assert_close(result.model_state * 4, np.full(53, 3))


@pytest.mark.slow
def test_the_seed_decides_and_the_placement_does_not():
    first, *others = (fit(workers=place(4, placement)).params for placement in PLACEMENTS)
    assert_close(others, [first, first], 1e-6)
    assert np.abs(fit(seed=1).params - first).max() > 1e-4


def test_keys_differ_by_worker_step_and_microbatch():
    def keep_keys(w, state, batch, key, mask):
        value = jax.random.bits(key, dtype=jnp.uint32)
        return losses(w, batch), jnp.roll(state, 1).at[0].set(value)

    result = fit(
        data=(X[:16], Y[:16]),
        loss_fn=keep_keys,
        model_state=np.zeros(8, np.uint32),
        batch_size=8,
        microbatch_size=1,
        epochs=2,
        tx=dj.allreduce(optax.sgd(0.1)),
    )
    assert len(np.unique(result.snapshot.leaves_under("model_state")[0])) == 4 * 8


def test_bytes_follow_what_is_sent():
    uneven = T.from_matrix([T.ring(4).matrix(), T.ring(4, "forward").matrix()])
    sent = fit(dj.neighbor_average(uneven, optax.sgd(0.05), every=2)).history["bytes_sent"]
    assert sent.tolist() == [12 * messages for messages in (2 + 1 + 2, 9, 14)]
    masked = optax.masked(dj.allreduce(), {"w": True, "frozen": False})
    result = fit(
        optax.chain(masked, optax.sgd(0.05)),
        loss_fn=lambda params, batch: losses(params["w"], batch),
        params={"w": W0, "frozen": np.zeros(100)},
    )
    assert result.history["bytes_sent"][0] == 6 * 2 * 3 / 4 * 12


def test_bytes_that_cannot_be_counted_are_not_guessed():
    tx = gossip()
    with pytest.warns(UserWarning, match="bytes_sent is NaN"):
        result = fit(optax.GradientTransformation(tx.init, jax.jit(tx.update)))
    assert np.isnan(result.history["bytes_sent"]).all()


class Net(nn.Module):
    axis_name: object = None
    dropout: float = 0.1

    @nn.compact
    def __call__(self, x, mask=None):
        x = nn.BatchNorm(False, momentum=0.5, axis_name=self.axis_name)(x, mask=mask)
        return nn.Dense(1)(nn.Dropout(self.dropout, deterministic=False)(x))[:, 0]


def fit_net(net, tx, x=X + 5, **options):
    def loss_fn(params, stats, batch, key, mask):
        predicted, stats = net.apply(
            {"params": params, **stats}, batch[0], mask[:, None], rngs=key, mutable="batch_stats"
        )
        return (predicted - batch[1]) ** 2, stats

    variables = net.init(jax.random.key(0), X)
    params = variables.pop("params")
    return fit(tx, (x, Y), loss_fn, params, model_state=variables, **options)


def test_batchnorm_and_dropout_train_even_when_a_worker_draws_nothing():
    tx = dj.allreduce(optax.sgd(0.05))
    result = fit_net(Net(), tx, shards=UNEQUAL, batch_size=20, epochs=15)
    assert result.history["loss"][-1] < 0.5 * result.history["loss"][0]
    assert np.abs(result.model_state["batch_stats"]["BatchNorm_0"]["mean"] - 5).max() < 1


@pytest.mark.slow
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_synchronised_batchnorm_equals_one_worker(placement):
    def run(workers):
        net = Net(workers.axis_name, dropout=0.0)
        tx = dj.allreduce(optax.sgd(0.1))
        result = fit_net(net, tx, workers=workers, batch_size=52, shards=shards[: workers.size])
        return result.params, result.model_state

    shards = np.split(np.arange(52), 4)
    with pytest.warns(UserWarning, match="1 of 53 examples are in no shard"):
        together = run(place(4, placement))
        shards = [np.arange(52)]
        alone = run(dj.Workers(1))
    assert_close(together, alone, 1e-4)


@pytest.mark.parametrize("placement", ["one_a_device", "one_device"])
def test_non_finite_parameters_name_the_epoch_and_the_first_worker(placement):
    def fails_in_epoch_2(w, calls, batch, key, mask):
        bad = (calls == 7) & (dj.rank() == 2)
        return losses(w, batch) + 0 * jnp.sqrt(jnp.where(bad, 0 * w[0], 1)), calls + 1

    with pytest.raises(FloatingPointError, match=r"epoch 2: the gradient of step 8 .* worker 2\."):
        fit(loss_fn=fails_in_epoch_2, model_state=0, workers=place(4, placement))


def test_drop_nonfinite_survives_a_bad_batch_and_keeps_the_model_state():
    x = X + 5
    x[20] = np.nan
    options = {"x": x, "shards": EVEN, "batch_size": 53, "epochs": 2}
    result = fit_net(Net(), optax.chain(dj.drop_nonfinite(), gossip()), **options)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((result.params, result.history)))
    means = result.snapshot.leaves_under("model_state", "batch_stats", "BatchNorm_0", "mean")[0]
    assert (np.abs(means).max(1) > 0).tolist() == [True, False, True, True]
    assert result.history["dropped"].tolist() == [13, 26]


def test_warns_when_the_workers_end_far_apart():
    with pytest.warns(UserWarning, match="far apart.*Mix more often"):
        fit(
            dj.by_name("empty", 4, optax.sgd(0.1)),
            data=(X, Y + 10 * np.repeat([1, -1], [26, 27]) * X[:, 0]),
            shards=EVEN,
        )


def test_evaluate_and_callback():
    calls = []
    result = fit(
        evaluate=lambda w: {"test_loss": losses(w, (X, Y)).mean()},
        callback=lambda epoch, entry: calls.append((epoch, entry["steps"], entry["test_loss"])),
    )
    assert calls == list(zip([1, 2, 3], [6, 12, 18], result.history["test_loss"], strict=True))
    assert_close(calls[-1][2], losses(result.params, (X, Y)).mean())


@pytest.mark.optimized
def test_resume_from_a_result_equals_one_run():
    tx = dj.gradient_tracking(T.ring(4), optax.adam(0.05))
    whole = fit(tx, epochs=4)
    parts = fit(tx, epochs=4, resume_from=fit(tx, epochs=2))
    assert_close((parts.worker_params, parts.history), (whole.worker_params, whole.history), 0)


def test_resume_from_other_workers_keeps_the_optimizer():
    tx, options = dj.allreduce(optax.adam(0.1)), {"batch_size": 53}
    parts = fit(tx, epochs=4, workers=3, resume_from=fit(tx, epochs=2, **options), **options)
    assert_close(parts.params, fit(tx, epochs=4, **options).params)


@pytest.mark.parametrize(
    ("steps_a_second", "steps"), [(1000, 1000), (4, 16), (0.5, 4), (0.01, 1), (np.inf, 2**30)]
)
def test_fit_looks_up_every_second_or_with_slow_steps_within_eight(steps_a_second, steps):
    assert _steps_a_stretch(steps_a_second) == steps


def test_ordinary_input_just_works():
    result = dj.fit(
        lambda w, batch: (w * batch["x"] - batch["y"]) ** 2,
        0.0,
        dj.allreduce(optax.sgd(0.1)),
        {"x": [1, 2, 1, 2], "y": np.array([2.0, 4.0, 2.0, 4.0])},
        batch_size=np.int64(4),
        epochs=np.int32(20),
        shards=[[0, 1], range(2, 4)],
    )
    assert_close(result.params, 2.0)


def test_progress_shows_when_asked_and_not_in_a_pipe(capsys):
    fit()
    assert capsys.readouterr().err.strip() == ""
    fit(progress=True)
    assert "epoch 3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": (X, Y[:-1])}, ValueError, r"equal length.*data\[1\] has shape \(52,\)"),
        ({"data": (X[:3], Y[:3])}, ValueError, r"fewer examples \(3\) than workers \(4\)"),
        ({"data": (X, Y.astype(str))}, TypeError, "not numbers"),
        ({"workers": 5}, ValueError, "topology has 4 workers"),
        ({"loss_fn": lambda *a: losses(*a).mean()}, ValueError, "Drop the mean"),
        ({"loss_fn": lambda *a: losses(*a)[:, None]}, ValueError, "one loss an example"),
        ({"loss_fn": lambda w, s, *a: losses(w, a[0]), "model_state": {}}, TypeError, "losses, m"),
        ({"params": [0, 0, 0]}, TypeError, "floating"),
        ({"params": W0 * np.nan}, FloatingPointError, "initial parameters"),
        ({"tx": optax.sgd}, TypeError, "tx must be an optax"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, TypeError, "batch_size must be an integer"),
        ({"epochs": 0}, ValueError, "epochs"),
        ({"order": "sorted"}, ValueError, "order must be one of"),
        ({"order": dj.ordering.grab(53)}, ValueError, "largest shard has 14"),
        ({"shards": EVEN[:3]}, ValueError, "each of 4 workers"),
        ({"shards": [*EVEN[:3], []]}, ValueError, r"shards\[3\] is empty"),
        ({"shards": [*EVEN[:3], [53]]}, ValueError, "outside"),
        ({"shards": [Y > 0] * 4}, ValueError, "flatnonzero"),
        ({"checkpoint_every": 5}, ValueError, "need a checkpoint_dir"),
        ({"evaluate": lambda w: {"loss": 1}}, ValueError, "its own 'loss'"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        fit(**options)

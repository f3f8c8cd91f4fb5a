"""What `fit`, `Trainer` and `sweep` do unasked, so that the defaults give the right model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import PLACEMENTS, assert_close, place
from tests.training.common import UNEQUAL, W0, X, Y, losses

RING, SGD = dj.topology.ring(4), optax.sgd(0.1)
ADAM = optax.adam(optax.cosine_decay_schedule(0.1, 600))


def squares(w, x):
    return (w - x) ** 2 / 2


def fit(loss, start, tx, data, placement="one_device", **options):
    return dj.fit(loss, start, tx, data, workers=place(4, placement), **options)


@pytest.mark.parametrize("placement", PLACEMENTS[:2])
@pytest.mark.parametrize("optimizer", [optax.adam(0.1), dj.accumulate(optax.adam(0.1), 2)])
def test_a_plain_optimizer_trains_one_model(optimizer, placement):
    def weighted(w, batch):
        return dj.Loss(losses(w, batch), batch[1] > -1)

    options = {"batch_size": 53, "steps": 6}
    alone = dj.fit(weighted, W0, optimizer, (X, Y), workers=1, **options)
    result = fit(weighted, W0, optimizer, (X, Y), placement, shards=UNEQUAL, **options)
    assert_close(result.worker_params, np.tile(alone.params, (4, 1)))


def test_trainer_and_sweep_give_allreduce_too():
    trainer = dj.Trainer(squares, optax.sgd(1.0), workers=4)
    state, _ = trainer.step(trainer.init(0.0), np.arange(4.0))
    assert state["params"].tolist() == [1.5] * 4
    options = {"grid": {"rate": [1.0]}, "seeds": 1, "steps": 1, "batch_size": 4, "workers": 4}
    swept = dj.sweep(squares, 0.0, lambda rate: optax.sgd(rate), np.arange(4.0), **options)
    assert swept.history["consensus_distance"].item() == 0


def test_empty_and_a_rule_of_ones_own_are_left_alone():
    own = optax.chain(optax.stateless(lambda g, _: dj.mix(g, RING)), optax.sgd(1.0))
    for tx, matrix in [(dj.by_name("empty", 4, optax.sgd(1.0)), np.eye(4)), (own, RING.matrix())]:
        trainer = dj.Trainer(squares, tx, workers=4)
        state, _ = trainer.step(trainer.init(0.0), np.arange(4.0))
        assert_close(state["params"], matrix @ np.arange(4.0))


@pytest.mark.parametrize(
    "tx",
    [
        dj.neighbor_average(RING, ADAM),
        dj.local_sgd(ADAM, 4),
        optax.chain(dj.neighbor_average(RING), ADAM),
        optax.chain(ADAM, dj.neighbor_average(RING)),
    ],
    ids=["gossip", "local", "link before", "link after"],
)
def test_adam_finds_the_optimum_of_data_that_differ(tx):
    targets, shards = np.repeat([0.0, 1.0, 2.0, 13.0], 4), np.arange(16).reshape(4, 4)
    result = fit(squares, 0.0, tx, targets, shards=shards, batch_size=16, steps=600)
    assert abs(result.worker_params - 4).max() < 0.25  # With a local `nu` it is over 1.


RULES = {
    "tracking": dj.gradient_tracking(RING, SGD),
    "diffusion": dj.exact_diffusion(RING, SGD),
    "local": dj.local_sgd(optax.sgd(optax.cosine_decay_schedule(0.1, 400)), 4),
}


@pytest.mark.parametrize("name", RULES)
def test_workers_count_by_their_tokens(name):
    values, tokens = (
        np.repeat([0.0, 1, 2, 3], [2, 4, 4, 10]),
        np.repeat([8.0, 1, 0, 2], [2, 4, 4, 10]),
    )
    options = {"shards": np.split(np.arange(20), [2, 6, 10]), "batch_size": 20, "steps": 400}

    def loss(w, batch):
        return dj.Loss(squares(w, batch[0]), batch[1])

    result = fit(loss, 0.0, RULES[name], (values, tokens), **options)
    assert (
        abs(result.params - np.average(values, weights=tokens)) < 0.02
    )  # Counted alike, they give 1.33.


def test_the_usual_weight_is_measured_only_on_a_step_that_sends():
    def loss(w, x):
        return dj.Loss(squares(w, x), x)

    trainer = dj.Trainer(loss, dj.local_sgd(SGD, 3), workers=4)
    state, found = trainer.init(0.0), []
    for _ in range(3):
        state, _ = trainer.step(state, np.arange(4.0))
        found.append(state["usual_weight"].per_example.tolist())
    assert found == [[0] * 4, [0] * 4, [1.5] * 4]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_leaves_train_through_masters_and_come_back_narrow(dtype, tmp_path):
    def loss(params, x):
        assert (params["w"].dtype, params["b"].dtype) == (dtype, jnp.float32)
        return -x * params["w"].astype("float32").sum() + params["b"]

    start = {"w": jnp.ones(3, dtype), "b": jnp.zeros(())}
    options = {"batch_size": 4, "checkpoint_dir": tmp_path}
    for steps in (500, 1000):
        result = fit(
            loss, start, optax.sgd(2.5e-4), np.ones(4), steps=steps, log_every=500, **options
        )
    for w in (result.params["w"], result.worker_params["w"][0], dj.load(tmp_path)["w"]):
        assert (w.dtype, w.tolist()) == (dtype, [1.25] * 3)


@pytest.mark.parametrize("placement", PLACEMENTS[:2])
def test_an_unfinished_window_is_applied_at_the_end(placement):
    tx = dj.accumulate(dj.allreduce(optax.sgd(0.5)), 8)
    options = {"batch_size": 4, "evaluate": lambda w: {"w": w}}
    result = fit(squares, 0.0, tx, np.ones(60), placement, epochs=1, **options)
    assert result.params == result.history["w"][-1] == 0.75
    assert result.history["bytes_sent"][-1] == 3 * 1.5 * 4  # Two gradients and a weight.

    def stop(step, entry):
        raise dj.StopTraining

    assert (
        fit(squares, 0.0, tx, np.ones(60), placement, epochs=9, callback=stop, **options).params
        == 0.75
    )


def test_a_sweep_applies_it_too():
    def make_tx(rate):
        return dj.accumulate(dj.allreduce(optax.sgd(rate)), 8)

    options = {"seeds": 1, "steps": 15, "log_every": 5, "batch_size": 4, "workers": 2}
    options |= {"grid": {"rate": [0.5, 1.0]}, "evaluate": lambda w: {"w": w}}
    result = dj.sweep(squares, 0.0, make_tx, np.ones(60), **options)
    assert result.history["w"][:, 0].tolist() == [[0, 0.5, 0.75], [0, 1, 1]]


def test_the_last_two_batches_are_evened_out():
    result = fit(squares, 0.0, SGD, np.ones(33), batch_size=16, steps=4, log_every=1)
    assert np.diff(result.history["examples"], prepend=0).tolist() == [16, 9, 8, 16]


def test_apply_if_finite_is_refused_around_a_rule_and_works_around_an_optimizer():
    data, options = np.where(np.arange(16) == 5, np.nan, 1), {"batch_size": 8, "epochs": 2}
    tx = optax.apply_if_finite(dj.neighbor_average(RING, SGD), 10)
    with pytest.raises(ValueError, match=r"apply_if_finite.*drop_nonfinite"):
        fit(squares, 0.0, tx, data, **options)
    with pytest.warns(UserWarning, match="the loss is nan"):
        result = fit(squares, 0.0, optax.apply_if_finite(optax.sgd(0.5), 10), data, **options)
    assert jax.device_get(result.worker_params).tolist() == [0.75] * 4

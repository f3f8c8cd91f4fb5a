"""`Trainer`, `Loss` and `trainable=`."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import decentjax as dj
from tests.helpers import assert_close, collectives, place
from tests.training.common import W0, X, Y, example_grads, losses

SGD = dj.allreduce(optax.sgd(0.1))
_rng = np.random.default_rng(0)
#: Eleven sequences of up to five tokens. The first three, a worker's whole share, are empty.
FEATURES, TARGETS = _rng.normal(size=(11, 5, 3)), _rng.normal(size=(11, 5))
REAL = np.arange(5) < np.array([0, 0, 0, 5, 1, 2, 5, 5, 3, 1, 4])[:, None]
RAGGED = FEATURES, TARGETS, REAL


def one_device(n=4):
    return place(n, "one_device")


def token_loss(w, batch):
    errors = batch[0] @ w - batch[1]
    # What has no weight may be anything.
    return dj.Loss(errors**2 / 2, batch[2], {"low": jnp.where(batch[2], errors < 0, jnp.nan)})


def token_step(rows=slice(None)):
    """From zero: the step, the loss and the metric over all real tokens."""
    x, y = FEATURES[rows][REAL[rows]], TARGETS[rows][REAL[rows]]
    return 0.1 * x.T @ y / len(y), np.mean(y**2) / 2, np.mean(y > 0)


@pytest.mark.parametrize(
    ("n", "placement", "microbatch_size"),
    [(1, "one_device", 4), (4, "one_a_device", None), (4, "several_a_device", 2)],
)
def test_a_step_on_ragged_sequences_is_the_mean_over_all_tokens(n, placement, microbatch_size):
    workers = place(n, placement)
    trainer = dj.Trainer(token_loss, SGD, workers=workers, microbatch_size=microbatch_size)
    state, metrics = trainer.step(trainer.init(W0), RAGGED)
    w, loss, low = token_step()
    assert_close(state["params"], np.tile(w, (n, 1)), 1e-6)
    assert_close(trainer.reduce(metrics), {"loss": loss, "low": low, "weight": 26}, 1e-6)


@pytest.mark.parametrize("options", [{"microbatch_size": [1, 2]}, {"order": "grab"}])
def test_fit_weighs_tokens_and_shows_their_metrics(options, capsys):
    options |= {"workers": one_device(), "batch_size": 11, "steps": 1, "progress": True}
    result = dj.fit(token_loss, W0, SGD, RAGGED, **options)
    history, (w, loss, low) = result.history, token_step()
    assert_close((result.params, history["loss"][0], history["low"][0]), (w, loss, low), 1e-6)
    assert history["tokens"].tolist() == [26]
    assert history["tokens_per_second"] / history["examples_per_second"] == pytest.approx(26 / 11)
    assert f"low {low:.4g}" in capsys.readouterr().err


def test_until_the_first_exchange_each_worker_goes_by_its_own_weights():
    trainer = dj.Trainer(token_loss, dj.local_sgd(optax.sgd(0.1), 9), workers=one_device())
    state, metrics = trainer.step(trainer.init(W0), RAGGED)
    own = [token_step(rows)[0] for rows in (slice(3, 6), slice(6, 9), slice(9, 11))]
    shares = 4 * np.array([[3], [3], [3], [2]]) / 11  # Of the batch's examples.
    assert_close(state["params"], W0 + shares * (np.array([W0, *own]) - W0), 1e-6)
    assert metrics["weight"].tolist() == [0, 8, 13, 5]


def test_accumulate_gradients_hands_on_the_weight():
    part = dj.accumulate_gradients(token_loss, W0, RAGGED, 11, microbatch_size=3)
    w, loss, low = token_step()
    assert_close(
        (part.grads, part.loss, part.weight, part.metrics), (-10 * w, loss, 26, {"low": low})
    )


def test_a_step_donates_compiles_once_and_equals_fit():
    traces = []

    def noisy(w, state, batch, key, mask):
        traces.append(1)
        return losses(w + jax.random.normal(key, w.shape), batch), state

    tx = dj.neighbor_average(dj.topology.ring(4), optax.sgd(0.01, 0.5))
    batches = [(X[i : i + 10], Y[i : i + 10]) for i in range(0, 50, 10)]
    trainer, start = dj.Trainer(noisy, tx, workers=4), jnp.ones(3)
    state = first = trainer.init(start, {}, seed=3)
    for batch in batches:
        state, _ = trainer.step(state, batch)
    assert len(traces) == 1 and first["params"].is_deleted() and not start.is_deleted()
    options = {"workers": 4, "batch_size": 10, "steps": 5, "seed": 3, "model_state": {}}
    with warnings.catch_warnings(action="ignore"):  # The noise drives the workers apart.
        result = dj.fit(noisy, start, tx, iter(batches), **options)
    assert_close(state["params"], result.worker_params, 1e-6)


def test_a_step_can_be_scanned():
    trainer = dj.Trainer(losses, SGD, workers=one_device())
    batches = X[:48].reshape(4, 12, 3), Y[:48].reshape(4, 12)
    state, _ = jax.lax.scan(trainer.step, trainer.init(W0), batches)
    w = np.zeros(3)
    for rows in np.arange(48).reshape(4, 12):
        w -= 0.1 * example_grads(w, rows).mean(0)
    assert_close(trainer.average(state), w)


def test_an_optimizer_that_wants_the_loss_gets_the_mean_of_all_workers():
    trainer = dj.Trainer(losses, dj.allreduce(optax.polyak_sgd(1e3)), workers=one_device())
    state, _ = trainer.step(trainer.init(W0), (X, Y))
    grad = example_grads(W0, ...).mean(0)
    assert_close(state["params"], np.tile(-np.mean(Y**2) / 2 * grad / (grad @ grad), (4, 1)))


@pytest.mark.parametrize("is_inside", [True, False])
def test_an_optimizer_gets_the_loss_without_asking_for_it(is_inside):
    def update(updates, state, params=None, *, value=None, **extra):
        return updates, state if value is None else value

    spy = optax.GradientTransformationExtraArgs(lambda params: jnp.nan, update)
    tx = dj.allreduce(spy) if is_inside else optax.chain(spy, SGD)
    trainer = dj.Trainer(losses, tx, workers=one_device())
    state, _ = trainer.step(trainer.init(W0), (X[:8], Y[:8]))
    own = (Y[:8] ** 2 / 2).reshape(4, 2).mean(1)
    assert_close(
        jax.tree.leaves(state["optimizer"]), [np.full(4, own.mean()) if is_inside else own]
    )


def test_an_optimizer_that_refuses_the_loss_goes_without():
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))
    trainer = dj.Trainer(losses, dj.allreduce(sam), workers=one_device())
    state, _ = trainer.step(trainer.init(W0), (X[:8], Y[:8]))
    assert_close(trainer.average(state), 0.01 * example_grads(W0, slice(8)).mean(0))


def test_a_trainer_goes_on_from_a_checkpoint_of_fit(tmp_path):
    tx = dj.local_sgd(optax.adam(0.1), 2, outer=optax.sgd(0.7, 0.5))
    batches = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 48, 8)]
    shared = {"workers": one_device(), "trainable": {"base": False, "w": True}}
    with warnings.catch_warnings(action="ignore"):  # The workers end between two rounds.
        dj.fit(
            adapted,
            BASE,
            tx,
            iter(batches),
            batch_size=8,
            steps=3,
            checkpoint_dir=tmp_path,
            **shared,
        )
    whole = dj.fit(adapted, BASE, tx, iter(batches), batch_size=8, steps=6, **shared)
    trainer = dj.Trainer(adapted, tx, **shared)
    with dj.Checkpoints(tmp_path, trainer.workers) as checkpoints:
        restored = checkpoints.restore(trainer.init(BASE))
        state = restored.state
        for batch in batches[restored.step :]:
            state, _ = trainer.step(state, batch)
        checkpoints.save(6, state)
    assert_close((trainer.average(state), dj.load(tmp_path)), (whole.params, whole.params), 1e-6)


def test_a_trainer_refuses_a_window_that_fit_has_left_open(tmp_path):
    tx, options = dj.accumulate(SGD, 2), {"workers": one_device(), "checkpoint_dir": tmp_path}
    options |= {"checkpoint_every": 3, "callback": lambda *_: 1 / 0}
    with pytest.raises(ZeroDivisionError):
        dj.fit(losses, W0, tx, (X, Y), batch_size=8, steps=4, **options)
    trainer = dj.Trainer(losses, tx, workers=one_device())
    with pytest.raises(ValueError, match="only fit can finish"):
        dj.Checkpoints(tmp_path, trainer.workers).restore(trainer.init(W0))


def test_fit_traces_the_loss_once():
    traces = []
    options = {"workers": one_device(), "batch_size": 11, "epochs": 2}
    dj.fit(lambda *args: traces.append(1) or token_loss(*args), W0, SGD, RAGGED, **options)
    assert len(traces) == 1


def test_complex_parameters_descend():
    trainer = dj.Trainer(lambda w, z: jnp.abs(w - z) ** 2, SGD, workers=one_device(1))
    state, _ = trainer.step(trainer.init(0j), np.array([1 + 2j]))
    assert complex(trainer.average(state)) == pytest.approx(0.2 + 0.4j)


BASE = {"base": {"table": np.arange(1000, dtype=np.int8), "w": np.ones(3, "f")}, "w": W0}


def adapted(params, batch):
    return losses(params["w"] + params["base"]["w"] * params["base"]["table"][1], batch)


def test_frozen_leaves_are_held_once_and_never_sent_or_changed():
    workers, tx = place(4, "several_a_device"), dj.allreduce(optax.adamw(0.1, weight_decay=0.5))
    trainer = dj.Trainer(adapted, tx, workers=workers, trainable={"base": False, "w": True})
    state, _ = trainer.step(trainer.init(BASE), (X[:8], Y[:8]))
    assert state["frozen"].tree["base"]["table"].addressable_data(0).shape == (1000,)
    assert max(leaf.size for leaf in jax.tree.leaves(state["optimizer"])) == 4 * 3
    assert collectives(jax.jit(trainer.step), state, (X[:8], Y[:8])) == [
        ("all-reduce", [("f32", 3)])
    ]
    trained = trainer.average(state)
    np.testing.assert_equal(jax.device_get(trained["base"]), BASE["base"])
    assert_close(trained["w"], -0.1 * np.sign(example_grads(np.ones(3), slice(8)).mean(0)))


def test_fit_trains_the_adapters_of_an_nnx_model():
    model = nnx.LoRALinear(3, 1, lora_rank=2, rngs=nnx.Rngs(0))
    options = {"workers": one_device(), "batch_size": 53, "steps": 30, "log_every": 15}
    loss_fn = lambda model, batch: (model(batch[0])[:, 0] - batch[1]) ** 2  # noqa: E731
    result = dj.fit(loss_fn, model, SGD, (X, Y), trainable=nnx.LoRAParam, **options)
    np.testing.assert_array_equal(result.model.kernel[...], model.kernel[...])
    assert loss_fn(result.model, (X, Y)).mean() < 0.05
    assert result.history["bytes_sent"][-1] == 30 * 2 * 3 / 4 * (6 + 2) * 4


def test_a_python_float_beside_an_equinox_module_is_not_frozen_in_silence():
    params = {"net": eqx.nn.Linear(3, 1, key=jax.random.key(0)), "offset": 0.0}
    trainer = dj.Trainer(lambda params, x: params["offset"] * x, SGD)
    with pytest.raises(TypeError, match=r"params\['offset'\] is a float, not an array"):
        trainer.init(params)


def test_an_equinox_model_trains_and_is_evaluated_in_inference_mode():
    key = jax.random.key(0)
    layers = [eqx.nn.Linear(3, 1, key=key), eqx.nn.Lambda(jnp.sum), eqx.nn.Dropout(0.0)]
    model = eqx.nn.Sequential(layers)
    result = dj.fit(
        lambda model, batch: (jax.vmap(model)(batch[0]) - batch[1]) ** 2 / 2,
        model,
        SGD,
        (X, Y),
        trainable=lambda m: eqx.tree_at(lambda m: m[0].bias, jax.tree.map(eqx.is_array, m), False),
        evaluate=lambda model: {"inference": model[2].inference},
        **{"workers": one_device(), "batch_size": 53, "epochs": 1},
    )
    w, bias = np.array(model[0].weight[0]), np.array(model[0].bias)
    assert_close(result.model[0].weight[0], w - 0.1 * X.T @ (X @ w + bias - Y) / 53)
    assert result.model[0].bias == bias and not result.model[2].inference
    assert result.history["inference"].tolist() == [1]


def weighted(**parts):
    return lambda w, batch: dj.Loss(**{"values": batch[0] * w} | parts)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loss_fn": weighted(values=1.0)}, ValueError, "leading axis of 2 examples"),
        ({"loss_fn": weighted(weights=np.ones(3))}, ValueError, r"weights must have.*\(3,\)"),
        ({"loss_fn": weighted(metrics={"loss": 1})}, ValueError, "its own 'loss'"),
        ({"loss_fn": lambda *a: (losses(*a), {})}, TypeError, "got tuple.*dj.Loss"),
        ({"trainable": False}, ValueError, "selects no array"),
        ({"trainable": np.ones(3, bool)}, TypeError, "True or False for each leaf"),
        ({"trainable": {"w": True}}, ValueError, "the tree of the parameters"),
        ({"params": {"act": jnp.tanh}}, TypeError, r"params\['act'\] is a.*trainable="),
        ({"params": BASE}, TypeError, r"\['table'\] is int8.*trainable="),
        ({"batch": (X[:8], np.full(8, 2**40))}, ValueError, r"batch\[1\] holds 1099511627776"),
    ],
)
def test_bad_input(options, error, message):
    options = {"loss_fn": losses, "params": W0, "batch": (X[:8], Y[:8])} | options
    with pytest.raises(error, match=message):
        trainable = options.get("trainable")
        trainer = dj.Trainer(options["loss_fn"], SGD, workers=one_device(), trainable=trainable)
        trainer.step(trainer.init(options["params"]), options["batch"])

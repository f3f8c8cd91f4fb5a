"""The scikit-learn estimators."""

import dataclasses
import functools
import pickle

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import linen as nn
from flax import nnx
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import decentjax as dj
from decentjax.sklearn import DampedClassifier, DampedRegressor
from tests.helpers import assert_close

_rng = np.random.default_rng(0)
X = _rng.normal(size=(64, 3)).astype(np.float32)
Y = X @ np.array([1.0, -2.0, 0.5], np.float32)
LABELS = np.array(["low", "middle", "high"])[np.digitize(Y, [-1, 1])]


# The checks compile for some thirty shapes of data, and a sorter doubles what each costs.
UNSORTED = {"order": None, "max_workers": 1}


@pytest.mark.slow
@parametrize_with_checks([DampedClassifier(**UNSORTED), DampedRegressor(**UNSORTED)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_column_names_are_checked():
    check_dataframe_column_names_consistency("DampedRegressor", DampedRegressor(**UNSORTED))


class Centred(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)((x - 128) / 128)


@dataclasses.dataclass
class Unhashable:
    rate: float

    def __call__(self, step):
        return self.rate


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.int32, marks=pytest.mark.slow)])
def test_narrow_integers_are_predicted_as_the_same_numbers_under_any_schedule(dtype):
    pixels = np.arange(192, dtype=np.uint8).reshape(64, 3)
    model = DampedRegressor(Centred(), learning_rate=Unhashable(0.01), max_epochs=1, **UNSORTED)
    model.fit(pixels.astype(dtype), Y)
    assert_close(model.predict(pixels), model.predict(pixels.astype(float)))


def zeros(outputs):
    return nnx.Linear(
        3, outputs, use_bias=False, kernel_init=jax.nn.initializers.zeros, rngs=nnx.Rngs(0)
    )


def test_the_classifier_descends_the_cross_entropy():
    module = zeros(3)
    model = DampedClassifier(
        module, optimizer=optax.sgd(0.5), batch_size=64, grads_per_worker=20, max_epochs=3
    ).fit(X, LABELS)
    w, one_hot = np.zeros((3, 3)), LABELS[:, None] == ["high", "low", "middle"]
    for _ in range(3):
        w -= 0.5 * X.T @ (softmax(X @ w, 1) - one_hot) / 64
    assert_close(model.module_.kernel[...], w)
    many = np.tile(X, (5, 1))  # More than a block.
    assert_close(model.predict_proba(many), softmax(many @ w, 1))
    assert model.score(X, LABELS) == one_hot[np.arange(64), (X @ w).argmax(1)].mean()
    assert model.history_["workers"].tolist() == [3, 3, 3]
    assert not module.kernel[...].any()


@pytest.mark.slow
def test_workers_follow_the_batch_and_the_optimizer_goes_with_them():
    """All examples are alike, so the batches don't matter, only their number and the rate."""
    x, y = np.tile(X[:1], (64, 1)), np.full((64, 2), [1.0, -3.0])
    model = DampedRegressor(
        zeros(2),
        optimizer=optax.sgd(0.01, momentum=0.9),
        batch_size="geodamp",
        batch_size__initial=4,
        batch_size__factor=4,
        batch_size__delay=2,
        max_batch_size=32,
        grads_per_worker=5,
        min_workers=2,
        max_workers=3,
        max_epochs=5,
    ).fit(x, y)
    assert model.history_["batch_size"].tolist() == [4, 4, 16, 16, 32]
    assert model.history_["workers"].tolist() == [2, 2, 3, 3, 3]
    w, trace = np.zeros((3, 2)), 0
    for scale in [1] * (16 + 16 + 4 + 4) + [32 / 64] * 2:
        trace = 0.9 * trace + np.outer(x[0], x[0] @ w - y[0]) / 2
        w -= 0.01 * scale * trace
    assert_close(model.predict(X), X @ w)


GROWING = {
    "batch_size": "geodamp",
    "batch_size__initial": 16,
    "batch_size__delay": 2,
    "grads_per_worker": 16,
    "max_workers": 2,
    "max_epochs": 5,
    "random_state": 0,
}


@pytest.mark.slow
def test_partial_fit_carries_the_run_on_and_compiles_nothing_more(monkeypatch):
    whole = DampedClassifier(**GROWING).fit(X, LABELS)
    assert whole.history_["batch_size"].tolist() == [16, 16, 32, 32, 64]
    assert whole.history_["workers"].tolist() == [1, 1, 2, 2, 2]
    lowered, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda x: lowered.append(x) or compile_(x))
    parts = clone(whole)
    for epoch in range(5):
        assert parts.partial_fit(X, LABELS).n_iter_ == epoch + 1
    assert_close(parts.history_, whole.history_, atol=0)
    assert_close(parts.predict_proba(X), whole.predict_proba(X), atol=0)
    assert_close(parts.fit(X, LABELS).history_, whole.history_, atol=0)
    assert lowered == []
    other = clone(whole).set_params(random_state=1).fit(X, LABELS)
    assert other.history_["loss"][0] != whole.history_["loss"][0]


def test_a_dampers_epoch_keeps_its_length_when_the_chunks_change():
    model = DampedClassifier(**GROWING | {"max_workers": 1})
    model.partial_fit(X, LABELS)
    for _ in range(3):
        model.partial_fit(X[:32], LABELS[:32])
    assert model.history_["examples"].tolist() == [64, 96, 128, 160]
    assert model.history_["batch_size"].tolist() == [16, 16, 16, 32]


def test_partial_fit_refuses_and_loses_nothing():
    model, seen = DampedClassifier(**GROWING), np.where(LABELS == "high", "low", LABELS)
    before = model.partial_fit(X, seen, classes=["middle", "low", "high"]).predict_proba(X)
    assert before.shape == (64, 3)
    with pytest.raises(ValueError, match=r"labels \['lower'\]"):
        model.partial_fit(X, np.where(LABELS == "high", "lower", LABELS))
    with pytest.raises(ValueError, match="differs from the first call's"):
        model.partial_fit(X, seen, classes=["low", "middle"])
    with pytest.raises(ValueError, match="too large for dtype"):
        model.partial_fit(X.astype(float) * 1e300, LABELS)
    with pytest.raises(ValueError, match="fewer examples"):
        model.set_params(min_workers=2).partial_fit(X[:1], LABELS[:1])
    assert_close(model.predict_proba(X), before, atol=0)
    assert model.n_iter_ == 1


def test_grid_search_in_a_pipeline_on_a_data_frame():
    frame = pd.DataFrame(X * 100, columns=list("abc"))
    labels = pd.Series(LABELS, dtype="category")
    model = DampedClassifier(**GROWING | {"max_workers": 1})
    search = GridSearchCV(
        make_pipeline(StandardScaler(), model).set_output(transform="pandas"),
        {"dampedclassifier__batch_size__factor": [2, 1]},
        scoring=lambda pipeline, *_: pipeline[-1].history_["steps"][-1],
        cv=[(np.arange(64), np.arange(64))],
        error_score="raise",
    ).fit(frame, labels)
    assert search.cv_results_["mean_test_score"].tolist() == [4 + 4 + 2 + 2 + 1, 5 * 4]
    best = search.best_estimator_
    assert best[-1].feature_names_in_.tolist() == ["a", "b", "c"]
    assert best.score(frame, labels) > 0.9


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x.reshape(len(x), -1))
        return nn.Dense(1)(nn.Dropout(0.5, deterministic=not train)(x))[:, 0]


class NnxNet(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
        self.drop, self.linear = nnx.Dropout(0.5), nnx.Linear(3, 1, rngs=nnx.Rngs(0))

    def __call__(self, x, rngs):
        return self.linear(self.drop(self.norm(x.reshape(len(x), -1)), rngs=rngs))


@pytest.mark.slow
@pytest.mark.parametrize("module", [LinenNet, NnxNet])
def test_a_module_trains_with_dropout_predicts_without_and_pickles(module):
    x = X[:, :, None] + 5
    model = DampedRegressor(
        module(),
        optimizer=optax.sgd(0.1),
        batch_size=64,
        max_epochs=100,
        random_state=0,
        **UNSORTED,
    ).fit(x, Y)
    # Dropout at a half is ridge regression that halves the weights of uncorrelated features.
    normed = (X - X.mean(0)) / X.std(0)
    ridge = np.linalg.solve(normed.T @ normed + 64 * np.eye(3), normed.T @ Y)
    assert np.abs(model.predict(x) - Y.mean() - normed @ ridge).mean() < 0.2
    copy = pickle.loads(pickle.dumps(model))
    assert_close(copy.predict(x), model.predict(x), atol=0)
    assert_close(copy.partial_fit(x, Y).predict(x), model.partial_fit(x, Y).predict(x), atol=0)
    with pytest.raises(NotFittedError):
        clone(model).predict(x)


def test_a_module_that_cannot_predict_fails_before_training(monkeypatch):
    monkeypatch.setattr("decentjax.sklearn._estimators.fit", pytest.fail)
    always_training = nn.Sequential([nn.BatchNorm(use_running_average=False)])
    with pytest.raises(flax.errors.ModifyScopeVariableError):
        DampedClassifier(always_training).fit(X, LABELS)


def test_a_module_gets_integers_as_they_are():
    module = nn.Sequential([nn.Embed(4, 2), lambda x: x.sum(1)])
    tokens = np.arange(64)[:, None] % 4
    model = DampedClassifier(module, learning_rate=0.5, max_epochs=3, **UNSORTED).fit(
        tokens, tokens[:, 0] > 1
    )
    assert model.predict([[0], [3]]).tolist() == [False, True]
    with pytest.raises(ValueError, match="don't fit in int32"):
        model.predict([[2**32]])


def test_other_algorithms_and_orders_are_those_of_fit():
    damper = dj.damping.padadamp(16, rate=100.0, max_batch_size=64)
    model = DampedRegressor(
        zeros(1),
        optimizer="sgd",
        learning_rate=0.05,
        algorithm=lambda n, inner: dj.gradient_tracking(dj.topology.ring(n), inner),
        order="pair_grab",
        batch_size=damper,
        batch_size__rate=4.0,
        max_batch_size=24,
        min_workers=4,
        max_workers=4,
        max_epochs=4,
        random_state=0,
    ).fit(X, Y)
    expected = tracked()
    assert_close(model.module_.kernel[:, 0], expected.params)
    assert_close(model.history_["bytes_sent"], expected.history["bytes_sent"])


def tracked():
    inner = optax.chain(optax.sgd(0.05), dj.damping.scale_by_damper())
    return dj.fit(
        lambda w, batch: (batch[0] @ w - batch[1]) ** 2 / 2,
        jnp.zeros(3),
        dj.gradient_tracking(dj.topology.ring(4), inner),
        (X, Y),
        batch_size=dj.damping.padadamp(16, rate=4.0, max_batch_size=24),
        epochs=4,
        workers=4,
        order="pair_grab",
        seed=np.random.RandomState(0).randint(2**31 - 1),
    )


@pytest.mark.slow
def test_auto_follows_the_workers_and_keeps_a_budget_through_a_pickle():
    growing = {"batch_size": "geodamp", "batch_size__initial": 8, "batch_size__delay": 1}
    growing |= {"grads_per_worker": 8, "max_epochs": 3, "random_state": 0}
    auto, exact = (DampedRegressor(algorithm=x, **growing).fit(X, Y) for x in ("auto", "allreduce"))
    assert auto.history_["workers"].tolist() == [1, 2, 4]
    assert_close(auto.predict(X), exact.predict(X))

    algorithm = functools.partial(dj.by_name, "auto", bytes_per_step=100)
    two = {"min_workers": 2, "max_workers": 2, "batch_size": 8, "max_epochs": 1, "random_state": 0}
    model = DampedRegressor(algorithm=algorithm, **two).fit(X, Y)
    copy = pickle.loads(pickle.dumps(model))
    assert_close(copy.partial_fit(X, Y).predict(X), model.partial_fit(X, Y).predict(X), 0)
    assert 0 < model.history_["bytes_sent"][-1] <= 16 * 100


def test_qadam_takes_the_learning_rate_and_a_damper_scales_it():
    """Adam's first step moves each weight by the learning rate."""
    damper = dj.damping.padadamp(256, rate=0)
    model = DampedRegressor(
        zeros(1), algorithm="qadam", learning_rate=0.1, batch_size=damper, **UNSORTED
    ).partial_fit(X, Y)
    assert_close(model.module_.kernel[:, 0], 0.1 * 64 / 256 * np.sign(X.T @ Y))
    with pytest.raises(ValueError, match="y has 2 target"):
        model.partial_fit(X, np.stack([Y, Y], 1))


def test_a_users_function_is_read_afresh_by_each_fit():
    rates = [0.0]
    model = DampedRegressor(learning_rate=lambda step: rates[0], random_state=0, **UNSORTED)
    assert model.fit(X, Y).score(X, Y) < 0.5
    rates[0] = 0.01
    assert model.fit(X, Y).score(X, Y) > 0.95


def test_options_are_parameters():
    model = DampedClassifier(batch_size="geodamp", batch_size__delay=60)
    assert model.set_params(batch_size__factor=5, max_epochs=1) is model
    assert clone(model).get_params() == DampedClassifier().get_params() | {
        "batch_size": "geodamp",
        "batch_size__delay": 60,
        "batch_size__factor": 5,
        "max_epochs": 1,
    }
    assert "batch_size__delay=60" in repr(model)
    with pytest.raises(TypeError, match="no parameter 'max_epoch'"):
        DampedClassifier(max_epoch=1)
    with pytest.raises(ValueError, match="max_epoch"):
        model.set_params(max_epoch=1)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        *(({"batch_size": bad}, "an integer, a damper's name") for bad in (32.0, None, True, [8])),
        ({"batch_size": dj.damping.geodamp}, "an integer, a damper's name"),
        ({"batch_size": optax.constant_schedule(8)}, "an integer, a damper's name"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": "geo"}, "must be one of .*'geodamp'"),
        ({"batch_size__delay": 5}, "batch_size is the number 32"),
        ({"batch_size": "geodamp", "batch_size__latency": 5}, "batch_size__latency is unknown"),
        ({"batch_size": dj.damping.adadamp(8), "batch_size__delay": 5}, "adadamp has no 'delay'"),
        ({"batch_size": "from_schedule"}, "needs batch_size__schedule"),
        ({"min_workers": 9}, "above max_workers"),
        ({"algorithm": "local_sgd"}, "one number"),
        ({"order": "grab"}, "one number"),
        ({"algorithm": "gossip"}, "algorithm must be one of"),
        ({"order": "sorted"}, "order must be one of"),
        ({"optimizer": optax.adam}, "optimizer must be"),
        ({"optimizer": optax.adam(0.1), "learning_rate": 0.1}, "its own learning rate"),
        ({"algorithm": "qadam", "optimizer": "sgd", "max_workers": 1}, "form of Adam"),
        ({"module": nn.Dense}, "not the class"),
        ({"module": nn.Dense(2)}, r"must return 3 number\(s\)"),
        ({"module": nn.Dense(4)}, r"must return 3 number\(s\)"),
    ],
)
def test_bad_parameters_are_value_errors(params, message):
    model = DampedClassifier().set_params(**params)
    with pytest.raises(ValueError, match=message):
        model.fit(X, LABELS)
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("module__hidden", "Set module as a whole"),
        ("optimizer__lr", "Set learning_rate"),
        ("algorithm__topology", "functools.partial"),
        ("order__seed", "Set order as a whole"),
    ],
)
def test_other_nested_parameters_are_refused_with_advice_and_change_nothing(key, advice):
    model = DampedClassifier()
    with pytest.raises(ValueError, match=f"{key}.*{advice}"):
        model.set_params(max_epochs=1, **{key: 1})
    assert model.get_params() == DampedClassifier().get_params()

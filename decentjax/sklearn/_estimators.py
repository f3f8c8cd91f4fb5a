"""The estimators: scikit-learn's conventions around `fit`.

Pickles of version 0.2 name the classes by this file, so it must stay.
"""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from decentjax.damping import Damper
from decentjax.sklearn import _pickles, _settings
from decentjax.sklearn._network import Criterion, Network, network_for
from decentjax.sklearn._settings import PREFIX, Settings
from decentjax.training import FitResult, fit
from decentjax.workers import local_row


@dataclasses.dataclass(frozen=True)
class _Progress:
    """A run so far. Replaced whole, so that a call that fails leaves it as it was."""

    network: Network
    seed: int
    #: The examples of the first call: a damper's epoch, unless it has a size of its own.
    dataset_size: int
    result: FitResult | None = None
    #: The number of workers in each epoch.
    workers: tuple[int, ...] = ()
    #: Of the first call's `X`. Later integers are widened to it, or the module's sums might wrap.
    dtype: str = "bool"


class _Damped(BaseEstimator):
    _criterion: ClassVar[Criterion]
    _progress: _Progress

    def __init__(
        self,
        module: Any = None,
        *,
        optimizer: Any = "adam",
        learning_rate: Any = None,
        algorithm: Any = "allreduce",
        order: Any = "random_reshuffle",
        batch_size: int | str | Damper = 32,
        max_batch_size: int | None = None,
        max_epochs: int = 20,
        grads_per_worker: int = 128,
        min_workers: int = 1,
        max_workers: int = 8,
        random_state: Any = None,
        **batch_size__options: Any,
    ) -> None:
        self.module = module
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.algorithm = algorithm
        self.order = order
        self.batch_size = batch_size
        self.max_batch_size = max_batch_size
        self.max_epochs = max_epochs
        self.grads_per_worker = grads_per_worker
        self.min_workers = min_workers
        self.max_workers = max_workers
        self.random_state = random_state
        for key, value in batch_size__options.items():
            if not key.startswith(PREFIX):
                raise TypeError(f"{type(self).__name__} has no parameter {key!r}.")
            setattr(self, key, value)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters, with each `batch_size__*` that has been set."""
        options = {key: value for key, value in vars(self).items() if key.startswith(PREFIX)}
        return super().get_params(deep) | options

    def set_params(self, **params: Any) -> Self:
        """Set parameters. `fit` checks each `batch_size__*` against the damper."""
        options = {key: params.pop(key) for key in list(params) if key.startswith(PREFIX)}
        _settings.refuse_nested(params, self.get_params(deep=False) | params)
        super().set_params(**params)
        for key, value in options.items():
            setattr(self, key, value)
        return self

    @property
    def module_(self) -> Any:
        """The trained module: a copy of an NNX one in evaluation mode, or a bound Linen one."""
        result = self._result()
        return self._progress.network.trained(result.params, result.model_state)

    @property
    def history_(self) -> dict[str, np.ndarray]:
        """The history of `dj.fit`, and the number of `workers` in each epoch."""
        return self._result().history | {"workers": np.array(self._progress.workers)}

    @property
    def n_iter_(self) -> int:
        """The epochs so far, each call of `partial_fit` counting as one."""
        return len(self._result().history["loss"])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_progress")

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(super().__getstate__())
        if (progress := attributes.get("_progress")) is not None:
            network, run = progress.network, _pickles.plain_result(progress.result)
            plain = {"network": (network.module, network.width), "result": run}
            attributes["_progress"] = vars(progress) | plain
        return _pickles.dump(attributes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = _pickles.load(state)
        if (progress := attributes.get("_progress")) is not None:
            module, width = progress["network"]
            network = network_for(module, type(self)._criterion, width, reuse=False)
            result = _pickles.result_from(progress["result"])
            attributes["_progress"] = _Progress(**progress | {"network": network, "result": result})
        super().__setstate__(attributes)

    def _result(self) -> FitResult:
        check_is_fitted(self)
        assert self._progress.result is not None
        return self._progress.result

    def _begin(self, afresh: bool) -> tuple[Settings, bool]:
        """The checked parameters, and whether this call starts a run."""
        settings = _settings.check(self.get_params(deep=False))
        if afresh and self.__sklearn_is_fitted__():
            del self._progress
        return settings, not self.__sklearn_is_fitted__()

    def _validate(self, X: Any, y: Any = "no_validation", **options: Any) -> Any:
        """`X`, or `X` and `y`. A user's module may take more axes, and gets integers as such."""
        own = self.module is not None
        data = validate_data(self, X, y, dtype="numeric", allow_nd=own, **options)
        X = data[0] if isinstance(data, tuple) else data
        first = self._progress.dtype if self.__sklearn_is_fitted__() else X.dtype
        if own and X.dtype.kind in "iu" and np.dtype(first).kind != "f":
            narrow = X.astype(jax.dtypes.canonicalize_dtype(np.promote_types(X.dtype, first)))
            if (narrow != X).any():
                raise ValueError(f"X has integers that don't fit in {narrow.dtype}. Pass floats.")
        else:
            narrow = _floats(X, "X")
        return (narrow, data[1]) if isinstance(data, tuple) else narrow

    def _train(
        self, settings: Settings, X: np.ndarray, y: np.ndarray, width: int, epochs: int
    ) -> Self:
        if self.__sklearn_is_fitted__():
            progress, result = self._progress, self._result()
            params, model_state = result.params, result.model_state
        else:
            network = network_for(self.module, type(self)._criterion, width, settings.is_plain)
            seed = check_random_state(self.random_state).randint(2**31 - 1)
            progress = _Progress(network, seed, len(X), dtype=X.dtype.name)
            params, model_state = network.init(seed, X)
            network.require_predictions(params, model_state, X)
        batch_size = settings.batch_size
        if isinstance(batch_size, Damper) and batch_size.dataset_size is None:
            batch_size = dataclasses.replace(batch_size, dataset_size=progress.dataset_size)
        may_resize = isinstance(batch_size, Damper) and settings.min_workers < settings.max_workers

        for stretch in [1] * epochs if may_resize else [epochs]:
            n = settings.workers_for(min(_next_batch_size(batch_size, progress.result), len(X)))
            workers = progress.workers + (n,) * stretch
            result = fit(
                progress.network,
                params,
                settings.transformation(n, progress.network.token),
                (X, y),
                batch_size=batch_size,
                epochs=len(workers),
                workers=n,
                order=settings.order,
                model_state=model_state,
                seed=progress.seed,
                progress=False,
                resume_from=progress.result,
            )
            progress = dataclasses.replace(progress, result=result, workers=workers)
        self._progress = progress
        return self

    def _outputs(self, X: Any) -> np.ndarray:
        result = self._result()
        X = self._validate(X, reset=False)
        return self._progress.network.predict(result.params, result.model_state, X)


def _floats(array: np.ndarray, name: str) -> np.ndarray:
    """In JAX's float type; a value that is too large for it is an error."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    with np.errstate(over="ignore", invalid="ignore"):
        return check_array(array, dtype=dtype, ensure_2d=False, allow_nd=True, input_name=name)


def _next_batch_size(batch_size: int | Damper, result: FitResult | None) -> int:
    if not isinstance(batch_size, Damper):
        return batch_size
    state = batch_size.init()
    for wanted in [] if result is None else result.snapshot.leaves_under("damper", "wanted"):
        state = state._replace(wanted=local_row(jnp.asarray(wanted)))
    return int(batch_size(state))


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def _squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.l2_loss(outputs, targets).mean(-1)


class DampedClassifier(ClassifierMixin, _Damped):
    """A neural classifier whose batch, and number of workers, can grow as it trains.

    It minimises the softmax cross-entropy with `dj.fit`.

    Args:
      module: a Flax module, NNX or Linen, that returns one logit for each class. By default an
        MLP with 100 hidden units.
      optimizer: "adam", "adamw", "sgd" or an optax optimizer, which does not communicate.
      learning_rate: a number or a schedule, for an optimizer given by name. By default 0.01.
      algorithm: one of `dj.algorithm_names()`, or a function `(n, optimizer) -> transformation`.
      order: as for `dj.fit`.
      batch_size: an integer, the name of one of `dj.damping`'s dampers, or a damper.
      max_batch_size: the largest batch. Past it, a damper lowers the learning rate instead.
      max_epochs: the number of epochs of `fit`.
      grads_per_worker: each epoch runs on `batch size // grads_per_worker` workers...
      min_workers: ...but on at least this many...
      max_workers: ...and at most this many. The two must be equal unless `order` is the default,
        and `algorithm` is too or is "auto".
      random_state: for the order, dropout, and the first parameters of all but an NNX module.
      **batch_size__options: the damper's arguments, such as `batch_size__delay=60`. A damper
        given by name starts from `initial=128, factor=2, delay=5, rate=0.001`.

    Attributes:
      classes_: the labels, sorted; the order of the logits and of `predict_proba`'s columns.

    >>> from decentjax.sklearn import DampedClassifier
    >>> x = np.linspace(-1, 1, 256)[:, None]
    >>> model = DampedClassifier(batch_size="geodamp", batch_size__delay=2, max_epochs=4)
    >>> model.fit(x, np.where(x[:, 0] > 0, "up", "down")).history_["workers"].tolist()
    [1, 1, 2, 2]
    """

    _criterion = _cross_entropy

    def fit(self, X: Any, y: Any) -> Self:
        """Train from the start, for `max_epochs` epochs."""
        return self._fit(X, y, None, afresh=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Make one pass over `X`, going on with the parameters, the optimizer and the damper.

        Args:
          X: the examples, one a row.
          y: their labels.
          classes: all labels, if the first call's `y` lacks some.

        Returns:
          The estimator.
        """
        return self._fit(X, y, classes, afresh=False)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each example."""
        best = self._outputs(X).argmax(-1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """For each example, the probability of each of `classes_`."""
        return softmax(self._outputs(X), axis=-1)

    def _fit(self, X: Any, y: Any, classes: Any, afresh: bool) -> Self:
        settings, first = self._begin(afresh)
        X, y = self._validate(X, y, reset=first)
        check_classification_targets(y)
        known = unique_labels(y if classes is None else classes) if first else self.classes_
        if classes is not None and not np.array_equal(unique_labels(classes), known):
            raise ValueError(f"classes={classes!r} differs from the first call's, {known!r}.")
        if len(known) < 2:
            raise ValueError(
                f"There is only one class, {known[0]}. With partial_fit, list all in classes=."
            )
        if unknown := set(unique_labels(y).tolist()) - set(known.tolist()):
            raise ValueError(
                f"y has labels {sorted(unknown)} that are not among the classes {known.tolist()}. "
                "List all in classes= on the first call of partial_fit."
            )
        labels = np.searchsorted(known, y).astype(np.int32)
        self._train(settings, X, labels, len(known), settings.max_epochs if afresh else 1)
        self.classes_: np.ndarray = known
        return self


class DampedRegressor(RegressorMixin, _Damped):
    """A neural regressor whose batch, and number of workers, can grow as it trains.

    It minimises half the squared error, averaged over the targets. The arguments are those of
    `DampedClassifier`; a `module` returns one number for each target.

    >>> from decentjax.sklearn import DampedRegressor
    >>> x = np.linspace(-1, 1, 256)[:, None]
    >>> DampedRegressor(random_state=0).fit(x, 2 * x[:, 0]).score(x, 2 * x[:, 0]) > 0.99
    True
    """

    _criterion = _squared_error

    def fit(self, X: Any, y: Any) -> Self:
        """Train from the start, for `max_epochs` epochs."""
        return self._fit(X, y, afresh=True)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Make one pass over `X`, going on with the parameters, the optimizer and the damper."""
        return self._fit(X, y, afresh=False)

    def predict(self, X: Any) -> np.ndarray:
        """The targets of each example, in the shape that `y` had."""
        return self._outputs(X).astype(np.float64).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit(self, X: Any, y: Any, afresh: bool) -> Self:
        settings, first = self._begin(afresh)
        X, y = self._validate(X, y, reset=first, multi_output=True, y_numeric=True)
        y = _floats(y, "y")
        targets = y.reshape(len(y), -1)
        width = targets.shape[1]
        if not first and width != (known := int(np.prod(self._target_shape))):
            raise ValueError(f"y has {width} target(s), but the first call's had {known}.")
        self._train(settings, X, targets, width, settings.max_epochs if afresh else 1)
        if first:
            self._target_shape: tuple[int, ...] = y.shape[1:]
        return self


# A pickle names a class by its module, so give it the public one.
DampedClassifier.__module__ = DampedRegressor.__module__ = "decentjax.sklearn"

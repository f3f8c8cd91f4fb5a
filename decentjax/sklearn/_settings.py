"""Turn an estimator's parameters into the arguments of `fit`."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import optax

from decentjax import damping, ordering
from decentjax._checks import choice, integer, real
from decentjax.damping import Damper
from decentjax.transforms import TAKE_A_RATE, algorithm_names, by_name

#: Parameters that start with this are the damper's.
PREFIX = "batch_size__"

#: For the arguments that a damper, given by name, has no default for.
_DAMPER_DEFAULTS = {"initial": 128, "factor": 2, "delay": 5, "rate": 1e-3}
_OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "adam": optax.adam,
    "adamw": optax.adamw,
    "sgd": optax.sgd,
}
_LEARNING_RATE = 0.01
_INSTEAD_OF_NESTED = {
    "module": 'Set module as a whole; in a grid, {"module": [MLP(32), MLP(64)]}.',
    "optimizer": "Set learning_rate, or give an optax optimizer such as optax.sgd(0.1, 0.9).",
    "algorithm": (
        "Give a function of the number of workers and the optimizer, such as "
        'functools.partial(dj.by_name, "neighbor_average", topology="ring").'
    ),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """An estimator's checked parameters, apart from its module."""

    batch_size: int | Damper
    optimizer: Any
    learning_rate: Any
    algorithm: Any
    order: Any
    max_epochs: int
    grads_per_worker: int
    min_workers: int
    max_workers: int

    @property
    def is_plain(self) -> bool:
        """Whether none is a user's function, whose values may change from one `fit` to the next."""
        return (
            isinstance(self.optimizer, str)
            and isinstance(self.algorithm, str)
            and not callable(self.learning_rate)
            and not isinstance(self.batch_size, damping.from_schedule)
        )

    def workers_for(self, batch_size: int) -> int:
        return min(max(batch_size // self.grads_per_worker, self.min_workers), self.max_workers)

    def transformation(self, n: int, owner: object) -> optax.GradientTransformation:
        """The same object each time for one `owner`, since compiled programs are found by it."""
        damped = isinstance(self.batch_size, Damper)
        can_be_kept = all(isinstance(x, Hashable) for x in (self.algorithm, self.learning_rate))
        build = _transformation if can_be_kept else _transformation.__wrapped__
        return build(self.algorithm, n, self.optimizer, self.learning_rate, damped, owner)


def check(params: dict[str, Any]) -> Settings:
    options = {key.removeprefix(PREFIX): params[key] for key in params if key.startswith(PREFIX)}
    algorithm, order = params["algorithm"], params["order"]
    if not callable(algorithm):
        choice("algorithm", algorithm, algorithm_names())
    if order is not None and not isinstance(order, ordering.Sorter):
        choice("order", order, ordering.BY_NAME)
    least = integer("min_workers", params["min_workers"])
    most = integer("max_workers", params["max_workers"])
    if least > most:
        raise ValueError(f"min_workers={least} is above max_workers={most}.")
    if least < most and (algorithm not in ("allreduce", "auto") or order != "random_reshuffle"):
        raise ValueError(
            'The number of workers can change only with algorithm="allreduce" or "auto", and '
            f'order="random_reshuffle"; got {algorithm!r} and {order!r}. Set min_workers and '
            f"max_workers to one number; they are {least} and {most}."
        )
    return Settings(
        _batch_size(params["batch_size"], options, params["max_batch_size"]),
        params["optimizer"],
        _learning_rate(params["optimizer"], params["learning_rate"], algorithm),
        algorithm,
        order,
        integer("max_epochs", params["max_epochs"]),
        integer("grads_per_worker", params["grads_per_worker"]),
        least,
        most,
    )


def refuse_nested(keys: Iterable[str], params: dict[str, Any]) -> None:
    """For `module__hidden`, scikit-learn would call a `set_params` that the module lacks."""
    for key in keys:
        part, nested, _ = key.partition("__")
        if nested and part in params and not hasattr(params[part], "set_params"):
            raise ValueError(
                f"Invalid parameter {key!r}: only batch_size has nested parameters. "
                + _INSTEAD_OF_NESTED.get(part, f"Set {part} as a whole.")
            )


def _batch_size(given: Any, options: dict[str, Any], cap: Any) -> int | Damper:
    cap = None if cap is None else integer("max_batch_size", cap)
    if isinstance(given, numbers.Integral) and not isinstance(given, bool):
        if options:
            raise ValueError(
                f"{PREFIX}{next(iter(options))} is for a damper, but batch_size is the number "
                f'{given}. Name a damper, as in batch_size="geodamp".'
            )
        size = integer("batch_size", given)
        return min(size, cap or size)
    if isinstance(given, str):
        kind = damping.BY_NAME[choice("batch_size", given, damping.BY_NAME)]
    elif isinstance(given, Damper):
        kind = type(given)
    else:
        raise ValueError(
            'batch_size must be an integer, a damper\'s name such as "geodamp", or a damper from '
            f"dj.damping; got {given!r}."
        )

    fields = {field.name: field for field in dataclasses.fields(kind)}
    for key in options.keys() - fields.keys():
        raise ValueError(
            f"{kind.__name__} has no {key!r}, so {PREFIX}{key} is unknown. It takes "
            f"{', '.join(PREFIX + name for name in fields)}."
        )
    if isinstance(given, Damper):
        damper = dataclasses.replace(given, **options)
    else:
        options = {key: _DAMPER_DEFAULTS[key] for key in fields.keys() & _DAMPER_DEFAULTS} | options
        for key in fields.keys() - options.keys():
            if fields[key].default is dataclasses.MISSING:
                raise ValueError(f"batch_size={given!r} needs {PREFIX}{key}.")
        damper = kind(**options)
    if cap is None:
        return damper
    return dataclasses.replace(damper, max_batch_size=min(cap, damper.max_batch_size or cap))


def _learning_rate(optimizer: Any, rate: Any, algorithm: Any) -> Any:
    if algorithm in TAKE_A_RATE and optimizer != "adam":
        raise ValueError(
            f'"{algorithm}" is a form of Adam or another optimizer itself: leave optimizer out, '
            "and set learning_rate."
        )
    if isinstance(optimizer, str):
        choice("optimizer", optimizer, _OPTIMIZERS)
        if rate is None:
            return _LEARNING_RATE
        return rate if callable(rate) else real("learning_rate", rate, 0)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            f"optimizer must be one of {', '.join(map(repr, _OPTIMIZERS))}, or an optax "
            f"transformation such as optax.sgd(0.1); got {optimizer!r}."
        )
    if rate is not None:
        raise ValueError(
            "An optax optimizer has its own learning rate. Leave learning_rate out, or give the "
            "optimizer by name."
        )
    return None


@functools.lru_cache(maxsize=32)
def _transformation(
    algorithm: Any, n: int, optimizer: Any, learning_rate: Any, damped: bool, owner: object
) -> optax.GradientTransformation:
    def scaled(tx: optax.GradientTransformation) -> optax.GradientTransformation:
        return optax.chain(tx, damping.scale_by_damper()) if damped else tx

    if algorithm in TAKE_A_RATE:
        return scaled(by_name(algorithm, n, learning_rate))
    if isinstance(optimizer, str):
        optimizer = _OPTIMIZERS[optimizer](learning_rate)
    build = algorithm if callable(algorithm) else functools.partial(by_name, algorithm)
    return build(n, scaled(optimizer))

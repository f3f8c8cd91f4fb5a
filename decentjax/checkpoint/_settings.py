"""Settings that are kept in the state, and so are both saved and given anew."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from decentjax._checks import warn
from decentjax._trees import PyTree, declared
from decentjax.transforms import injected_numbers, with_injected_numbers_of


def with_new_settings(saved: PyTree, new: PyTree) -> PyTree:
    """The state of a run of `fit`, with the settings of the `new` one."""
    saved = saved | {"optimizer": with_injected_numbers_of(new["optimizer"], saved["optimizer"])}
    if saved.get("damper") is None:
        return saved
    return saved | {"damper": saved["damper"].with_settings_of(new["damper"])}


def warn_of_saved_settings(saved: PyTree, new: PyTree) -> None:
    """Warn of the settings that are kept in `saved`, and that `new` has other values for."""
    changes = {
        f"{name} is {theirs!s} there and {ours!s} here": None
        for (name, theirs), (_, ours) in zip(_settings(saved), _settings(new), strict=False)
        # A resize may round, since it averages.
        if theirs is not None
        and ours is not None
        and not np.allclose(np.float64(theirs), np.float64(ours), 1e-5, 0, equal_nan=True)
    }
    if changes:
        warn(
            "Some settings are state, as the numbers under optax.inject_hyperparams are, so "
            f"training goes on with the saved ones, and not the new: {'; '.join(changes)}. To "
            "change one, set it in the restored state. An injected schedule, such as "
            "optax.constant_schedule(rate), is not state."
        )


def _settings(state: PyTree) -> Iterator[tuple[str, Any]]:
    """Each setting that is kept in `state`, with its value or None."""
    yield from ((name, _first_row(leaf)) for name, leaf in injected_numbers(state))
    for settings in declared(state, "measured_settings"):
        for name, value in ((name, _first_row(leaf)) for name, leaf in settings.items()):
            yield name, value if np.any(value) else None


def _first_row(leaf: Any) -> Any:
    """The value of one of this process's workers, or None if `leaf` holds no values."""
    if isinstance(leaf, jax.Array):
        leaf = np.asarray(leaf.addressable_data(0))
    return leaf[0] if isinstance(leaf, np.ndarray) else None

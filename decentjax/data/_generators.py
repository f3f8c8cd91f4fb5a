"""The random generators that a loader without a state may shuffle with."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from decentjax.data._json import from_json, to_json


def _generators(loader: Any) -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    found: dict[str, Any] = {
        "python": (random.getstate, random.setstate),
        "numpy": (lambda: np.random.get_state(legacy=False), np.random.set_state),
    }
    if (torch := sys.modules.get("torch")) is not None:
        sampler = getattr(loader, "sampler", None)
        own = {
            "loader": getattr(loader, "generator", None),
            "sampler": getattr(sampler, "generator", None),
        }
        for name, generator in ({"torch": torch.default_generator} | own).items():
            if isinstance(generator, torch.Generator):
                found[name] = generator.get_state, generator.set_state
    return found


def random_states(loader: Any) -> dict[str, Any]:
    """As JSON."""
    return {name: to_json(get()) for name, (get, _) in _generators(loader).items()}


def restore_random_states(loader: Any, states: dict[str, Any]) -> None:
    for name, (_, put) in _generators(loader).items():
        if name in states:
            put(from_json(states[name]))

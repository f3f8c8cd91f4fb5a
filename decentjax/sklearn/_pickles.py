"""Pickle an estimator's attributes by public names only, and convert the pickles of version 0.2.

An estimator's state is `{"cloudpickle": bytes, "format": 3}`: optax transformations and Flax
modules hold closures, which plain pickle refuses. Format 2, and format 1, which has no such key,
name our private classes by the files where they then were.
"""

import functools
import io
import pickle
import pkgutil
import sys
from typing import Any

import cloudpickle
import jax
import numpy as np
from flax import nnx

from decentjax._trees import is_key
from decentjax.checkpoint import OLD_LINK, OLD_STATES, Snapshot, described_as_then
from decentjax.compression import scaled_sign
from decentjax.training import FitResult
from decentjax.transforms import by_name

_FORMAT = 3
_PUBLIC = (
    "",
    ".topology",
    ".mixers",
    ".compression",
    ".damping",
    ".ordering",
    ".windows",
    ".sklearn",
)


def dump(attributes: dict[str, Any]) -> dict[str, Any]:
    _Pickler(file := io.BytesIO()).dump(attributes)
    return {"cloudpickle": file.getvalue(), "format": _FORMAT}


def load(state: dict[str, Any]) -> dict[str, Any]:
    version = state.get("format", 1)
    if version > _FORMAT:
        raise ValueError(
            f"The estimator was pickled in format {version}, and this decentjax reads formats up "
            f"to {_FORMAT}. Upgrade decentjax."
        )
    attributes = _Unpickler(io.BytesIO(state["cloudpickle"]), version).load()
    if version < _FORMAT and "_progress" in attributes:
        attributes["_progress"] = _converted(attributes["_progress"])
    if version < _FORMAT and attributes["algorithm"] == "scaled_sign":  # Its state is allreduce's.
        attributes["algorithm"] = functools.partial(by_name, "allreduce", compressor=scaled_sign())
    return attributes


def plain_result(result: FitResult) -> dict[str, Any]:
    """What an estimator needs of `result`."""
    snapshot = result.snapshot.manifest, [np.asarray(leaf) for leaf in result.snapshot.leaves]
    return vars(result) | {"worker_params": None, "snapshot": snapshot}


def result_from(plain: Any) -> FitResult:
    return FitResult(**plain | {"snapshot": Snapshot(*plain["snapshot"])})


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if path := _public_paths().get(id(thing)):
            return pkgutil.resolve_name, (path,)
        return super().reducer_override(thing)


@functools.cache
def _public_paths() -> dict[int, str]:
    modules = [sys.modules[f"decentjax{name}"] for name in _PUBLIC]
    named = ((m, name) for m in modules for name in m.__all__ if callable(getattr(m, name)))
    return {id(getattr(module, name)): f"{module.__name__}:{name}" for module, name in named}


# Formats 1 and 2.

#: Classes that are gone or have changed. `_converted` reads what their instances held.
_RECORDS = ("_Progress", "FitResult", "LinenNetwork", "NnxNetwork", "NnxModel", "MLP")
_GENERATORS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


class _Record:
    """Takes the attributes of an instance of one of `_RECORDS`."""


class _Ending(tuple[Any, ...]):
    """What `FitResult._ending` held: the state, the records, the shards' sizes, and a place."""

    def __new__(cls, *fields: Any) -> "_Ending":
        return super().__new__(cls, fields)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, version: int) -> None:
        super().__init__(file)
        self._version = version

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("decentjax."):
            return super().find_class(module, name)
        # An estimator of format 1 that was pickled again before training kept its old states.
        was_format_1 = self._version == 1 or module == "decentjax.checkpoint._format_1"
        if was_format_1 and name in OLD_STATES:
            return OLD_STATES[name]
        if name == "LinkState":
            return OLD_LINK
        if name.partition(".")[0] in _RECORDS:
            return _Record
        if name == "Ending":
            return _Ending
        for home in (module, *(m for m in list(sys.modules) if m.startswith("decentjax."))):
            if hasattr(sys.modules.get(home), name.partition(".")[0]):
                return _with_old_names(super().find_class(home, name))
        return super().find_class(module, name)


@functools.cache
def _with_old_names(found: Any) -> Any:
    """Wrappers called their inner mixer `mixer`, and `accum_adam`'s code calls `Period.turn`."""

    def set_state(self: Any, state: dict[str, Any]) -> None:
        vars(self).update(inner=state.pop("mixer"), **state)

    name = getattr(found, "__name__", None)
    if name in ("Every", "Hierarchical", "Unreliable"):
        return type(name, (found,), {"__setstate__": set_state})
    return type(name, (found,), {"turn": found.rounds}) if name == "Period" else found


def _converted(progress: Any) -> dict[str, Any]:
    """The run of an old pickle, as `_Damped.__getstate__` gives it today."""
    network, result = vars(progress.network), vars(progress.result)
    if (model := network.get("_model")) is not None:
        parts = (vars(model)[name] for name in ("_graph", "params", "_rngs", "_rest"))
        module = nnx.merge(*parts)
    else:
        module = None if isinstance(network["_module"], _Record) else network["_module"]
    state, records, sizes, *_ = result.pop("_ending")
    progress_ = {"counts": {"epochs": len(records)}, "sums": [[]]}
    metadata = {"history": records, "run": {"sizes": sizes}, "progress": progress_}
    snapshot = Snapshot.of(jax.tree.map(_own_key, state), metadata, None)
    snapshot.manifest.update(described_as_then(state))
    plain = plain_result(FitResult(**{"model": None} | result, snapshot=snapshot))
    return vars(progress) | {"network": (module, network["_width"]), "result": plain}


def _own_key(leaf: Any) -> Any:
    """A random key that another version of JAX pickled has a dtype that equals none here."""
    if is_key(leaf) and (impl := _GENERATORS.get(leaf.dtype.name)):
        return jax.random.wrap_key_data(jax.random.key_data(leaf), impl=impl)
    return leaf

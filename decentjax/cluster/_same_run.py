"""Refuse processes that would run different programs, and so hang or mix up their messages."""

import dataclasses
import hashlib
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import PyTree
from decentjax.cluster._agree import on_all
from decentjax.damping import Damper, scales_by_damper
from decentjax.ordering import Sorter
from decentjax.transforms import AutoState, Plan, map_auto_states
from decentjax.workers import Workers

_SAME = "Every process must give fit the same arguments"


def require_same_run(workers: Workers, arguments: dict[str, Any], tx: Any, state: Any) -> None:
    """Compare the `arguments`, the shapes of the model in `state`, and what `tx` compiles to."""
    if not workers.placement.spans_processes:
        return
    _require_same(lambda: _described(arguments))
    # Gloo allows a group of devices 30 s to connect, so do it now and not after a long compilation.
    workers.gather(workers.replicate(0))
    model = jax.eval_shape(
        lambda: {part: state[part] for part in ("params", "model_state", "frozen")}
    )
    leaves = {
        path[0].key + jax.tree_util.keystr(path[1:]): f"{leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(model)
    }
    _require_same(lambda: leaves)
    digests = on_all(lambda: _digest(workers, tx, model["params"]))
    if differing := [process for process, digest in enumerate(digests) if digest != digests[0]]:
        raise ValueError(
            f"{_SAME}, but tx computes something else in process {differing[0]} than in process 0. "
            "Compare their topologies (a random one needs the same seed everywhere), periods, "
            "compressors and learning rates."
        )


def _described(arguments: dict[str, Any]) -> dict[str, str]:
    """Numbers and words as they are, dampers and sorters by their settings, others as given."""
    described = {}
    for name, value in arguments.items():
        if isinstance(value, Damper | Sorter):
            settings = value.settings() if isinstance(value, Damper) else vars(value)
            described[name] = type(value).__name__
            described |= _described({f"{name}.{key}": x for key, x in settings.items()})
        else:
            described[name] = (
                str(value) if isinstance(value, numbers.Number | str | None) else "given"
            )
    return described


def _digest(workers: Workers, tx: Any, params: PyTree) -> str:
    """A digest of what `tx` compiles to, with its constants, such as a topology's weights."""

    def step(params: PyTree) -> PyTree:
        state = map_auto_states(_with_some_plan, tx.init(params))
        extra = {"value": jnp.ones(())} | ({"lr_scale": 1.0} if scales_by_damper(state) else {})
        return optax.with_extra_args_support(tx).update(params, state, params, **extra)

    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((workers.size, *x.shape), x.dtype), params)
    with warnings.catch_warnings(action="ignore"):  # They come again when training starts.
        return hashlib.sha256(workers.map(step).lower(rows).as_text().encode()).hexdigest()


def _with_some_plan(auto: AutoState) -> AutoState:
    return dataclasses.replace(auto, plan=auto.plan or Plan())


def _require_same(describe: Callable[[], dict[str, Any]]) -> None:
    first, *others = on_all(describe)
    for process, theirs in enumerate(others, 1):
        for name in first | theirs:
            if (a := first.get(name, "absent")) != (b := theirs.get(name, "absent")):
                raise ValueError(
                    f"{_SAME}, but {name} is {a} in process 0 and {b} in process {process}."
                )

"""An outer optimizer as data: exactly if it is SGD, and otherwise well enough to compare it."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import Literal

from decentjax._trees import nbytes
from decentjax.islands._compressors import EXACT
from decentjax.islands._outer import Fragment


def describe_outer(fragments: list[Fragment]) -> dict[str, Any]:
    """`sgd` is its arguments, [] for none, and None if only the user's code can take its steps."""
    return {
        "sgd": _as_sgd(fragments),
        "response": response(fragments),
        "state_bytes": [nbytes(fragment.state_likes) for fragment in fragments],
    }


def outer_of(arguments: list[Any]) -> Any:
    return optax.sgd(*arguments) if arguments else None


def is_same_outer(first: dict[str, Any], second: dict[str, Any]) -> bool:
    alike = np.allclose(first["response"], second["response"], rtol=1e-5, atol=0)
    return bool(alike) and first["state_bytes"] == second["state_bytes"]


def _tiny(fragment: Fragment, outer: Any) -> Fragment:
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2,) * x.ndim, np.float32), fragment.like)
    return Fragment(like, outer)


def response(fragments: list[Fragment]) -> list[float]:
    """How the outer optimizer moves a tiny model on deltas of 1, 0 and 0."""
    if fragments[0].outer is None:
        return [1.0, 1.0, 1.0]
    moves = []
    for tiny in (_tiny(fragment, fragment.outer) for fragment in fragments if fragment.leaves):
        part = tiny.start([np.zeros(x.shape, x.dtype) for x in tiny.leaves])
        for delta in (1, 0, 0):
            data = tiny.encode(EXACT, [np.full(x.shape, delta, x.dtype) for x in tiny.leaves], 0)
            part = tiny.step(part, [(1.0, EXACT, data)])
            moves.append(np.mean([leaf.mean(dtype=float) for leaf in part.params]))
    return np.reshape(moves, (-1, 3)).mean(0).tolist()


def _as_sgd(fragments: list[Fragment]) -> list[Any] | None:
    """The arguments with which `optax.sgd` traces to the very same program, if there are any."""
    if fragments[0].outer is None:
        return []
    traced = [fragment.traced_step for fragment in fragments]
    inputs = (x for step in traced for op in step.jaxpr.eqns for x in op.invars)
    numbers = {float(x.val) for x in inputs if isinstance(x, Literal) and not np.ndim(x.val)}
    if len(numbers) > 2 or any(step.consts for step in traced):
        return None
    for rate, momentum, nesterov in itertools.product(numbers, [None, *numbers], (False, True)):
        sgd = outer_of(arguments := [-rate, momentum, nesterov])
        programs = (dataclasses.replace(fragment, outer=sgd).traced_step for fragment in fragments)
        if all(str(ours) == str(theirs) for ours, theirs in zip(programs, traced, strict=True)):
            return arguments
    return None

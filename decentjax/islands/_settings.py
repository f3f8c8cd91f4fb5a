"""What all islands of a run must have in common, in a form that is stored without any code."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
import optax

from decentjax.checkpoint import Keys, show
from decentjax.compression import blockwise
from decentjax.islands._outer import Fragment

DEFAULT_OUTER = optax.sgd(1.0, momentum=0.5, nesterov=True)
DEFAULT_COMPRESSOR = blockwise(4)
#: Ends the name of a 2-bit compressor, so that 0.2.0 refuses a run whose deltas it would misread.
_FOUR_LEVELS = " with four levels"


def describe(paths: list[Keys], like: Any, labels: list[int], fragments: list[Fragment]) -> Any:
    leaves = zip(paths, jax.tree.leaves(like), labels, strict=True)
    return {
        "leaves": [
            {"path": list(path), "shape": list(x.shape), "dtype": x.dtype.name, "fragment": label}
            for path, x, label in leaves
        ],
        "compressor": _compressor_name(fragments[0].compressor),
        "delta_bytes": [fragment.delta_bytes for fragment in fragments],
        "outer": _response(fragments),
        "state_bytes": [fragment.state_bytes for fragment in fragments],
    }


def _compressor_name(compressor: Any) -> str:
    """The `repr` of someone's own class could hold anything."""
    is_ours = type(compressor).__module__.startswith("decentjax.")
    name = repr(compressor) if is_ours or compressor is None else type(compressor).__name__
    return name + _FOUR_LEVELS * (is_ours and getattr(compressor, "bits", None) == 2)


def _codec(run: Any) -> str:
    return run["compressor"].removesuffix(_FOUR_LEVELS)


def _response(fragments: list[Fragment]) -> list[float]:
    """An outer optimizer is known by how it moves a tiny model on deltas of 1, 0 and 0."""
    moves = []
    for fragment in (fragment for fragment in fragments if fragment.leaves):
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((2,) * x.ndim, np.float32), fragment.like
        )
        tiny = dataclasses.replace(fragment, like=like, compressor=None)
        part = tiny.start([np.zeros(x.shape, x.dtype) for x in tiny.leaves])
        for delta in (1, 0, 0):
            data = tiny.encode([np.full(x.shape, delta, x.dtype) for x in tiny.leaves], 0)
            part = tiny.step(part, [(1.0, data)])
            moves.append(np.mean([leaf.mean(dtype=float) for leaf in part.params]))
    return np.reshape(moves, (-1, 3)).mean(0).tolist()


def require_same_model(run: Any, paths: list[Keys], like: Any, store: Any) -> None:
    theirs = {tuple(x["path"]): f"{x['dtype']}{x['shape']}" for x in run["leaves"]}
    leaves = zip(paths, jax.tree.leaves(like), strict=True)
    ours = {path: f"{x.dtype.name}{list(x.shape)}" for path, x in leaves}
    for path in (path for path in theirs | ours if theirs.get(path) != ours.get(path)):
        raise ValueError(
            f"The run in {store} is of another model: {show(path)} is "
            f"{theirs.get(path, 'absent')} there and {ours.get(path, 'absent')} here."
        )
    if list(theirs) != list(ours):
        raise ValueError(f"The run in {store} has the same leaves, but in another order.")


def require_same_settings(run: Any, own: Any, store: Any) -> None:
    def refuse(what: str) -> None:
        raise ValueError(f"The run in {store} has {what}. All its islands need the same.")

    if run["leaves"] != own["leaves"] or len(run["delta_bytes"]) != len(own["delta_bytes"]):
        refuse(f"other fragments ({len(run['delta_bytes'])} of them)")
    if (_codec(run), run["delta_bytes"]) != (_codec(own), own["delta_bytes"]):
        refuse(f"another compressor: {run['compressor']}, and not {own['compressor']}")
    if not _same_outer(run, own):
        refuse("another outer optimizer")


def _same_outer(run: Any, own: Any) -> bool:
    alike = np.allclose(run["outer"], own["outer"], rtol=1e-5, atol=0)
    return alike and run["state_bytes"] == own["state_bytes"]


def rebuilt(run: Any) -> list[Fragment] | None:
    """The fragments, if the run has SGD and `blockwise` or no compressor, and so needs no code."""
    compressors = {repr(c): c for c in (None, *map(blockwise, (2, 4, 8)))}
    if _codec(run) not in compressors:
        return None
    first, second, third = np.diff(run["outer"], prepend=0)
    momentum = third / second if second else 0.0
    for digits, nesterov in itertools.product((3, 4), (True, False)):
        rate, kept = (
            float(f"{x:.{digits}g}") for x in (first / (1 + nesterov * momentum), momentum)
        )
        for outer in (optax.sgd(rate, kept or None, nesterov), None):
            fragments = plain(run, outer, compressors[_codec(run)])
            sizes = [fragment.state_bytes for fragment in fragments]
            if _same_outer(run, {"outer": _response(fragments), "state_bytes": sizes}):
                return fragments
    return None


def plain(run: Any, outer: Any = None, compressor: Any = None) -> list[Fragment]:
    """The run's fragments, over a list of its leaves."""
    like = [jax.ShapeDtypeStruct(x["shape"], np.dtype(x["dtype"])) for x in run["leaves"]]
    labels = [leaf["fragment"] for leaf in run["leaves"]]
    return Fragment.all(like, labels, len(run["delta_bytes"]), outer, compressor)

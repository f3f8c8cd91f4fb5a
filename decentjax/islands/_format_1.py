"""Read the records of format 1 as today's. Its deltas and snapshots need no change."""

import itertools
import math
from typing import Any

import jax
import numpy as np

from decentjax._trees import nbytes
from decentjax.islands._outer import Fragment
from decentjax.islands._outer_settings import is_same_outer, outer_of, response
from decentjax.islands._records import COMMIT, FORMAT, POSITION, checked
from decentjax.islands._store import DamageError
from decentjax.mixers import Cut

#: It named a compressor by its class.
_FACTORIES = {
    "BFloat16": "bfloat16",
    "BlockMax": "block_max",
    "BlockTopK": "block_top_k",
    "Blockwise": "blockwise",
    "MinMaxUInt8": "minmax_uint8",
    "PowerSGD": "power_sgd",
    "QSGD": "qsgd",
    "RandomK": "random_k",
    "ScaledSign": "scaled_sign",
    "TopK": "top_k",
}
#: It didn't store the period. This was the default.
_EVERY = 100


def upgraded_run(run: dict[str, Any]) -> dict[str, Any]:
    kind, bracket, arguments = run["compressor"].removesuffix(" with four levels").partition("(")
    compressor = _FACTORIES.get(kind, kind) + bracket + arguments
    cut = Cut.by_labels([leaf["fragment"] for leaf in run["leaves"]], len(run["delta_bytes"]))
    outer = {"response": run["outer"], "state_bytes": run["state_bytes"]}
    return {
        "format": FORMAT,
        "run": run["run"],
        "parent": None,
        "leaves": [
            {name: leaf[name] for name in ("path", "shape", "dtype")} for leaf in run["leaves"]
        ],
        # What stayed on the islands was not recorded.
        "model_state": None,
        "local": None,
        "frozen": None,
        "fragments": [[[leaf, None] for leaf, _ in pieces] for pieces in cut.fragments],
        "first": run["first"],
        "outer": outer | {"sgd": _inferred_sgd(run["leaves"], cut, outer)},
        "given": {"every": _EVERY, "compressor": compressor},
        "plan": {"every": _EVERY, "compressor": compressor, "round": 0},
        "start": {"step": 0, "checksums": []},
    }


def _inferred_sgd(leaves: list[Any], cut: Cut, outer: dict[str, Any]) -> list[Any] | None:
    """Only its response is stored. A replay checks the result against the next commit's `base`."""
    like = [jax.ShapeDtypeStruct(leaf["shape"], np.dtype(leaf["dtype"])) for leaf in leaves]
    first, second, third = np.diff(outer["response"], prepend=0)
    momentum = third / second if second else 0.0
    for digits, nesterov in itertools.product((3, 4), (True, False)):
        exact = first / (1 + nesterov * momentum), momentum
        rate, kept = (float(f"{x:.{digits}g}") for x in exact)
        for arguments in (list[Any](), [rate, kept or None, nesterov]):
            fragments = Fragment.all(like, cut, outer_of(arguments))
            sizes = [nbytes(fragment.state_likes) for fragment in fragments]
            if is_same_outer(outer, {"response": response(fragments), "state_bytes": sizes}):
                return arguments
    return None


def upgraded_entry(kind: str, fields: dict[str, Any], run: dict[str, Any], key: str) -> Any:
    if kind == "marker":
        raise DamageError(f"{key} is of format 1")
    if kind == "commit":
        markers = checked(fields, COMMIT, key)["markers"]
        total = math.fsum(checked(x, {"weight": float}, key)["weight"] for x in markers) or 1.0
        unknown = {"statistics": {}, "steps": 1, "norm": 0.0, "figures": {}, "accepted": 1.0}
        for marker in markers:
            marker |= unknown | {"compressor": run["plan"]["compressor"]}
            marker |= dict.fromkeys(("factor", "share"), marker["weight"] / total)
    elif kind == "snapshot":
        position, count = checked(fields.get("position"), POSITION, key), len(run["fragments"])
        position |= {"steps": [position["step"]] * count, "plan": run["plan"], "usual": {}}
        position |= {"weights": [position["weight"] / count] * count}
        fields["statistics"] = {}
    elif kind == "alive":
        fields["is_old"] = True
    return fields

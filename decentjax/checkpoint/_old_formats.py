"""Convert checkpoints of formats 1 and 2, and the states in pickles of that time.

Format 1 named each state's class, so these names are data now, and must stay as they are.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from decentjax._trees import PyTree
from decentjax.checkpoint._manifest import (
    FORMAT,
    Keys,
    Manifest,
    by_path,
    walk,
)
from decentjax.checkpoint._store import Store
from decentjax.workers import local_row

_Table = dict[Keys, Any]

#: The endings of the folders that a save of format 1 was writing or removing.
LEFT_OVER = (".partial", ".removed")
#: The states that have changed: their fields then, and the fields that stand in their place now.
_GOSSIP = "count optimizer mixer"
_CHANGED = {
    "AccumulateState": ("count total inner", "count total weight inner"),
    "AllreduceState": ("optimizer", "compression optimizer"),
    "ChocoState": ("published optimizer", _GOSSIP),
    "CompressedAllreduceState": ("compression optimizer", "compression optimizer"),
    "CompressionState": ("residual factors", "residual factors draws"),
    "LowPrecisionState": ("count published optimizer", _GOSSIP),
    "OuterState": ("anchor optimizer compression", "anchor optimizer compression anchored clock"),
    "PublishedState": ("public pull", "public pull graph"),
    "QAdamState": ("count mu nu compression learning_rate", "count mu nu compression schedule"),
    "WinPutState": ("count mailboxes history optimizer", _GOSSIP),
} | {
    name: (fields, f"{fields} mixer")
    for name, fields in {
        "ConsensusPenaltyState": "count",
        "ExactDiffusionState": "count correction optimizer",
        "GradientTrackingState": "count tracker previous_grads optimizer",
        "NeighborAverageState": "count optimizer",
        "PushDigingState": "count weight mixed_tracker previous_grads optimizer",
        "PushSumState": "count weight optimizer",
        "QuasiGlobalMomentumState": "count velocity optimizer",
    }.items()
}
_NARROW = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
_MOVED = {
    ("ChocoState", "published"): ("mixer",),
    ("LowPrecisionState", "published"): ("mixer",),
    ("QAdamState", "learning_rate"): ("schedule",),
    ("WinPutState", "mailboxes"): ("mixer", "mailboxes"),
    ("WinPutState", "history"): ("mixer", "history"),
}
#: What a pickle gets for those classes.
OLD_STATES: dict[str, Any] = {
    name: collections.namedtuple(name, fields, module=__name__)
    for name, (fields, _) in _CHANGED.items()
}
#: Up to format 2, a link acted on the sum of its own outputs.
OLD_LINK = collections.namedtuple("OLD_LINK", "total rule", module=__name__)


def orbax_database(folder: Store) -> Any:
    """The arrays, which are today's, but which Orbax packed into one database."""
    import tensorstore as ts

    base = folder / "arrays"
    if base.read("manifest.ocdbt") is None:
        base /= "ocdbt.process_0"  # Under a path with brackets, Orbax never joined the parts.
    return ts.KvStore.open({"driver": "ocdbt", "base": base.kvstore().spec()}).result()


def comparable_fingerprints(saved: list[Any], ours: list[Any]) -> tuple[list[Any], list[Any]]:
    """Format 1 kept only the first number of each worker's fingerprint."""
    if all(isinstance(mark, list) for mark in saved):
        return saved, ours
    return [[mark] for mark in saved], [mark[:1] for mark in ours]


class Source(NamedTuple):
    """A leaf of today's state: the stored leaf at a path, or `make(workers, *those at paths)`."""

    paths: tuple[Keys, ...]
    make: Callable[..., Any] | None = None

    def __call__(self, parts: list[Any], workers: int) -> Any:
        return parts[0] if self.make is None else self.make(workers, *parts)


def upgrade(saved: Manifest, like: PyTree, wanted: Manifest) -> tuple[Manifest, dict[Keys, Source]]:
    """`saved` as today's format would describe it, and where each of its leaves comes from.

    `wanted` describes `like`, the state that is restored into.
    """
    records = by_path(saved["leaves"])
    states, sources = by_path(saved.get("states", [])), {path: Source((path,)) for path in records}
    if saved["format"] == FORMAT:
        return saved, sources
    today = {path: node for path, node, _ in walk(like)}
    if saved["format"] == 1:
        states, sources = _from_format_1(saved, records, today)
    states, sources, fresh = _from_format_2(states, sources, records, today, wanted)

    def describe_leaf(source: Source) -> dict[str, Any]:
        if source.make is None:
            return records[source.paths[0]]
        parts = [records[path] for path in source.paths]
        structs = [jax.ShapeDtypeStruct((1, *p["shape"]), jnp.dtype(p["dtype"])) for p in parts]
        made = jax.eval_shape(lambda parts: source(parts, 1), structs)
        return {"shape": list(made.shape[1:]), "dtype": made.dtype.name}

    leaves = [describe_leaf(source) | {"path": path} for path, source in sources.items()]
    return saved | {
        "states": [state | {"path": path} for path, state in states.items()],
        "leaves": leaves + fresh,
    }, sources


def _from_format_2(
    states: _Table, sources: _Table, records: _Table, today: _Table, wanted: Manifest
) -> tuple[_Table, _Table, list[Any]]:
    """Also the records of the leaves that start afresh, from the state that is restored into."""
    new, has_masters = [], False
    for path, node in today.items():
        if getattr(node, "_fields", ()) == ("params", "handed_on", "gains", "rule"):
            if _under(sources, (*path, "total")):
                # Its mixer's copies were of that sum, and not of the parameters.
                new += [(*path, field) for field in ("params", "handed_on", "gains")]
                new.append((*path, "rule", "mixer"))
                states = _without(states, (*path, "total")) | {path: {"fields": node._fields}}
                sources = _without(sources, (*path, "total"))
        elif path[-1:] == ("usual_weight",):
            new.append(path)
        has_masters |= any(getattr(node, "given_dtypes", ()))
    fresh = []
    for prefix in new:
        states = _without(states, prefix) | _under(by_path(wanted["states"]), prefix)
        sources = _without(sources, prefix)
        for path, record in _under(by_path(wanted["leaves"]), prefix).items():
            if isinstance(today[path], jax.ShapeDtypeStruct):
                sources[path] = Source((), functools.partial(_zeros, record))
            else:
                fresh.append(record)
    for path, record in by_path(wanted["leaves"]).items() if has_masters else ():
        is_stored = path in records and path in sources and sources[path].make is None
        if is_stored and records[path]["dtype"] in _NARROW and record["dtype"] == "float32":
            sources[path] = Source((path,), lambda _, leaf: leaf.astype(jnp.float32))
    return states, sources, fresh


def _zeros(record: dict[str, Any], workers: int) -> jax.Array:
    return jnp.zeros((workers, *record["shape"]), record["dtype"])


def _from_format_1(saved: Manifest, records: _Table, today: _Table) -> tuple[_Table, _Table]:
    changed: dict[Keys, str] = {}

    def moved(path: Keys) -> Keys:
        steps = (_MOVED.get((changed.get(path[:i], ""), key), (key,)) for i, key in enumerate(path))
        return tuple(key for keys in steps for key in keys)

    states = {}
    for path, record in by_path(saved["classes"]).items():  # Parents come first.
        name, node = record["name"], today.get(moved(path))
        fields = getattr(node, "_fields", None)
        if name in _CHANGED and fields == tuple(_CHANGED[name][1].split()):
            changed[path] = name
        elif name != type(node).__name__:
            states[moved(path)] = {"name": name}
            continue
        if fields:
            states[moved(path)] = {"fields": fields}

    sources = {moved(path): Source((path,)) for path in records}
    for path, name in changed.items():
        here = moved(path)
        if name == "WinPutState":
            states[(*here, "mixer")] = {"fields": ("mailboxes", "history", "filled")}
            if today.get(unread := (*here, "mixer", "mailboxes"), ()) is None:
                sources, states = _without(sources, unread), _without(states, unread)
        for keys, source in _new_leaves(name, path, records).items():
            if today.get((*here, *keys)) is not None:
                sources = _without(sources, (*here, *keys)) | {(*here, *keys): source}
    return states, sources


def _under(table: _Table, prefix: Keys) -> _Table:
    return {path: value for path, value in table.items() if path[: len(prefix)] == prefix}


def _without(table: _Table, prefix: Keys) -> _Table:
    return {path: value for path, value in table.items() if path[: len(prefix)] != prefix}


def _new_leaves(name: str, path: Keys, stored: dict[Keys, Any]) -> dict[Keys, Source]:
    """The leaves that the old state at `path` may have gained, by their paths from there."""
    count = ((*path, "count"),)
    match name:
        case "AccumulateState":
            return {("weight",): Source(count, lambda _, count: count.astype(jnp.float32))}
        case "ChocoState":
            return {("count",): Source((), lambda n: jnp.zeros(n, jnp.int32))}
        case "CompressionState" if factors := tuple(
            p for p in stored if p[:-1] == (*path, "factors")
        ):
            return {("factors",): Source(factors, _flat)}
        case "CompressionState":
            return {("factors",): Source((), lambda n: jnp.zeros((n, 0), jnp.float32))}
        case "OuterState":
            return {("anchored",): Source(((*path[:-1], "count"),), lambda _, count: count > 0)}
        case "PublishedState":  # Its topology is not on record.
            return {("graph",): Source((), lambda n: jnp.full(n, -1, jnp.int32))}
        case "WinPutState":
            return {("mixer", "filled"): Source(count, lambda _, count: count > 0)}
    return {}


def _flat(workers: int, *factors: jax.Array) -> jax.Array:
    return jnp.concat([factor.reshape(workers, -1) for factor in factors], axis=1)


def _weigh_windows(state: PyTree, weight: float) -> PyTree:
    """Give each micro-step in a converted window of `accumulate` this weight, in place of 1."""

    def is_window(node: Any) -> bool:
        return getattr(node, "_fields", ()) == tuple(_CHANGED["AccumulateState"][1].split())

    def weigh(node: Any) -> Any:
        if not is_window(node):
            return node
        total = jax.tree.map(lambda x: weight * x, node.total)
        return node._replace(total=total, weight=weight * node.weight)

    return jax.tree.map(weigh, state, is_leaf=is_window)


def upgrade_fit(state: PyTree, metadata: Any, is_same_run: bool, run: Any) -> tuple[PyTree, Any]:
    """The restored state and metadata of `fit`, for the `run` that goes on from them."""
    epoch, records = local_row(state["epoch"]), metadata["history"]
    # The history has an entry for each epoch, and the open entry's counts are all in the state.
    counts = {"epochs": len(records), "examples": int(epoch["position"]) if is_same_run else 0}
    # Where batches may differ in size, `fit` now weighs a micro-step by its examples.
    size = int(epoch["batch_size"]) or (records[-1]["batch_size"] if records else 1)
    if run["damper"] or run["sizes"] is None or sum(run["sizes"]) % size:
        with jax.set_mesh(None):
            state = state | {"optimizer": _weigh_windows(state["optimizer"], float(size))}
    return state, metadata | {"progress": {"counts": counts, "sums": [[]]}}


def described_as_then(state: PyTree) -> Manifest:
    """What the manifest of `state`, from an old pickle, would have said of its format."""
    tuples = [(path, type(node)) for path, node, _ in walk(state) if getattr(node, "_fields", None)]
    if not any(kind in OLD_STATES.values() for _, kind in tuples):
        return {"format": 2}
    return {
        "format": 1,
        "classes": [
            {"path": path, "name": "LinkState" if t is OLD_LINK else t.__name__}
            for path, t in tuples
        ],
    }

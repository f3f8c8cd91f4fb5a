"""A checkpoint's manifest: what was saved, in words that outlast library versions."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from decentjax._checks import CorruptError
from decentjax._trees import PyTree, Shared, is_key
from decentjax.checkpoint._plans import describe_plans
from decentjax.checkpoint._store import Store

FORMAT = 3

Manifest: TypeAlias = dict[str, Any]
Keys: TypeAlias = tuple[str, ...]


def describe(state: PyTree, workers: int) -> Manifest:
    """The part of a manifest that depends only on the shape of `state`; leaves in JAX's order."""
    leaves, states, shared, masters = [], [], set(), {}
    for path, node, is_leaf in walk(state):
        if isinstance(node, Shared):
            shared.add(path)
        elif is_leaf and any(path[: len(above)] == above for above in shared):
            leaves.append({"path": list(path), **_describe_leaf(path, node, 0), "shared": True})
        elif is_leaf:
            if np.shape(node)[:1] != (workers,):
                raise ValueError(
                    f"A checkpoint needs a leading axis of {workers}, a row for each worker, but "
                    f"leaf {show(path)} has shape {np.shape(node)}. Use Workers.replicate, or "
                    "put plain values in metadata."
                )
            leaves.append({"path": list(path), **_describe_leaf(path, node, 1)})
        elif isinstance(node, tuple) and (fields := getattr(node, "_fields", None)):
            states.append({"path": list(path), "fields": list(fields)})
        elif hasattr(type(node), "given_dtypes"):
            masters[(*path[:-1], "params")] = node.given_dtypes
    for above, dtypes in masters.items():
        below = (leaf for leaf in leaves if tuple(leaf["path"][: len(above)]) == above)
        for leaf, dtype in zip(below, dtypes, strict=False):
            leaf |= {"given_dtype": dtype} if dtype else {}
    if len(by_path(leaves)) < len(leaves):
        raise ValueError("Two leaves of the state have keys that print alike. Rename one.")
    plans = describe_plans(state)
    return {"format": FORMAT, "workers": workers, "states": states, "leaves": leaves, **plans}


def _describe_leaf(path: Keys, leaf: Any, skip: int) -> dict[str, Any]:
    if is_key(leaf):
        data = jax.eval_shape(jax.random.key_data, leaf)
        return {
            "shape": list(data.shape[skip:]),
            "dtype": data.dtype.name,
            "key": str(key_impl(leaf)),
        }
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    narrows = isinstance(leaf, np.ndarray) and dtype.kind in "iu" and dtype != leaf.dtype
    if narrows and np.any(leaf.astype(dtype) != leaf):
        raise ValueError(
            f"Leaf {show(path)} has values that don't fit JAX's {dtype}. Put them in metadata."
        )
    return {"shape": list(leaf.shape[skip:]), "dtype": dtype.name}


def key_impl(key: Any) -> Any:
    """`jax.random.key_impl`, of a `ShapeDtypeStruct` too."""
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), key)
    return found[0]


def walk(node: Any, path: Keys = ()) -> Iterator[tuple[Keys, Any, bool]]:
    """Every node under `node`, with its path and whether it is a leaf."""
    is_leaf = jax.tree_util.all_leaves([node])
    yield path, node, is_leaf
    if is_leaf:
        return
    nnx = sys.modules.get("flax.nnx")
    # The attribute under which an NNX variable keeps its array is Flax's own affair.
    is_variable = nnx is not None and isinstance(node, nnx.Variable)
    is_box = is_variable or isinstance(node, Shared) or hasattr(type(node), "is_box")
    for (key,), child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        name = jax.tree_util.keystr((key,), simple=True)
        yield from walk(child, path if is_box else (*path, name))


def is_of_fit(saved: Manifest) -> bool:
    metadata = saved["metadata"]
    run = metadata.get("run") if isinstance(metadata, dict) and "history" in metadata else None
    return isinstance(run, dict) and "sizes" in run


def stored_shape(saved: Manifest, index: int) -> tuple[int, ...]:
    record = saved["leaves"][index]
    return tuple(record["shape"] if "shared" in record else [saved["workers"], *record["shape"]])


def frozen_indices(manifest: Manifest) -> list[int]:
    """The leaves that have no row for each worker, which are a model's frozen weights."""
    return [index for index, record in enumerate(manifest["leaves"]) if "shared" in record]


def by_path(records: list[dict[str, Any]]) -> dict[Keys, dict[str, Any]]:
    return {tuple(record["path"]): record for record in records}


def show(path: Keys) -> str:
    return "/".join(path) or "(root)"


def require_alike(
    saved: Manifest, wanted: Manifest, origin: str, same_type: Callable[[Keys], bool]
) -> None:
    """Refuse another algorithm or model. Shapes and dtypes count where `same_type(path)`."""

    def compare(field: str, kind: str, label: Callable[[Any], str]) -> None:
        theirs, ours = by_path(saved[field]), by_path(wanted[field])
        differences = []
        for path in {**theirs, **ours}:
            a, b = (label(side[path]) if path in side else "absent" for side in (theirs, ours))
            if a != b:
                differences.append(f"{show(path)} is {a} there and {b} here")
        if differences:
            more = f"; and {len(differences) - 3} more" if len(differences) > 3 else ""
            raise ValueError(
                f"{origin} is of another {kind}: {'; '.join(differences[:3])}{more}. Use the "
                f"{kind} that saved it, or start a new run, in a folder of its own."
            )

    def leaf_type(leaf: dict[str, Any]) -> str:
        if not same_type(tuple(leaf["path"])):
            return "present"
        return "shared " * ("shared" in leaf) + f"{leaf.get('key', leaf['dtype'])}{leaf['shape']}"

    def state_type(state: dict[str, Any]) -> str:
        return state.get("name") or f"a state of ({', '.join(state['fields'])})"

    compare("states", "algorithm", state_type)
    compare("leaves", "model", leaf_type)


def as_json(metadata: Any) -> Any:
    """`metadata` as it will be restored."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | jax.Array):
            return np.asarray(value).tolist()
        raise TypeError(f"found a {type(value).__name__}")

    try:
        return json.loads(json.dumps(metadata, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(
            f"metadata must be JSON data (dicts, lists, strings, numbers) or arrays: {error}."
        ) from None


def write(folder: Store, manifest: Manifest) -> None:
    text = json.dumps(manifest).encode() + b"\n"
    folder.write("manifest.json", text)
    folder.write("manifest.sha256", _digest(text))


def read(folder: Store, step: int) -> Manifest:
    text = folder.read("manifest.json")
    if text is None:
        raise CorruptError("it has no manifest")
    try:
        manifest = json.loads(text)
        version = manifest["format"]
        # A later format may be checked in another way, so its number is believed unchecked.
        is_newer = version > FORMAT
        is_whole = is_newer or folder.read("manifest.sha256") == _digest(text)
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptError(f"its manifest can't be read ({error})") from None
    if is_newer:
        raise ValueError(
            f"The checkpoint {folder} has format {version}, and this decentjax reads formats up "
            f"to {FORMAT}. Upgrade decentjax."
        )
    if not is_whole:
        raise CorruptError("its manifest fails its checksum")
    if manifest["step"] != step:
        raise CorruptError(f"it holds step {manifest['step']}")
    return manifest


def _digest(text: bytes) -> bytes:
    return f"{hashlib.sha256(text).hexdigest()}  manifest.json\n".encode()

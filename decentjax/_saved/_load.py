"""A saved model alone, for someone who has neither its optimizer nor its workers."""

import os
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from decentjax._saved._sources import Leaf, Source, read_source
from decentjax._trees import PyTree, has_equinox_module, is_constant, is_key
from decentjax.checkpoint import Keys, show, walk


def load(
    directory: str | os.PathLike[str],
    like: PyTree = None,
    step: int | None = None,
    *,
    part: str | None = "params",
) -> PyTree:
    """The average of the workers' parameters in a checkpoint, or a run of islands' newest model.

    Any process may call it, alone.

    Args:
      directory: where `fit`, `Checkpoints` or `Island` stores, which it may be doing meanwhile.
      like: one worker's parameters, or their `jax.ShapeDtypeStruct`s. The result has their
        structure and shardings. For an NNX model it is a copy with the saved variables. Without
        `like` it is made of dicts, and of lists where the keys count from 0. What islands
        don't share, such as frozen and integer leaves, comes from `like`, and so do leaves that
        aren't arrays, such as an Equinox model's activations.
      step: which checkpoint; by default the newest that is whole. Of a run of islands, one of the
        steps that `decentjax status` lists.
      part: the key of the saved state to load, such as "model_state". None is the whole state.

    Returns:
      The workers' mean of each floating-point leaf, and worker 0's value of the others.

    Raises:
      FileNotFoundError: if there is no such checkpoint.
      ValueError: if it is corrupt, lacks `part`, or is not of `like`'s model.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     dj.Checkpoints(folder, dj.Workers(2)).save(1, {"params": {"w": [1.0, 3.0]}})
    ...     dj.load(folder)["w"].item()
    2.0
    """
    nnx = sys.modules.get("flax.nnx")
    is_model = nnx is not None and isinstance(like, nnx.Module)
    if nnx is not None and is_model:
        graph, rngs, like = nnx.split(like, nnx.RngState, ...)

    is_equinox = has_equinox_module(like)

    def read(source: Source) -> PyTree:
        saved = source.leaves(part, True)
        if is_model:
            saved |= source.leaves("model_state", False)
            for path, _, _ in walk(rngs):  # A loop of the user's own saves them with the model.
                saved.pop(path, None)
        if like is None:
            return _nested({path: _array(leaf, None) for path, leaf in saved.items()})
        wanted = {path: leaf for path, leaf, is_leaf in walk(like) if is_leaf}
        absent = ((path, leaf) for path, leaf in wanted.items() if path not in saved)
        own = {p: x for p, x in absent if source.is_local(p, x) or is_constant(x, is_equinox)}
        for path in (path for path, x in own.items() if isinstance(x, jax.ShapeDtypeStruct)):
            raise ValueError(f"Islands don't store {show(path)}, so like must have its values.")
        found = {path: leaf.shape for path, leaf in saved.items()}
        shapes = {path: np.shape(_data(leaf)) for path, leaf in wanted.items()}
        shapes = {path: shape for path, shape in shapes.items() if path not in own}
        for path in (path for path in found | shapes if found.get(path) != shapes.get(path)):
            raise ValueError(
                f"{source.name} is of another model: the shape of {show(path)} is "
                f"{found.get(path, 'absent')} there and {shapes.get(path, 'absent')} in like."
            )
        leaves = [x if path in own else _array(saved[path], x) for path, x in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    tree = read_source(directory, step, read)
    return nnx.merge(graph, rngs, tree, copy=True) if nnx is not None and is_model else tree


def _data(leaf: Any) -> Any:
    return jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf


def _array(leaf: Leaf, like: Any) -> Any:
    value, impl = leaf.read(), leaf.key_impl
    if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        return value  # JAX would round it.
    sharding = getattr(like, "sharding", None)
    array: jax.Array
    if isinstance(sharding, jax.NamedSharding):
        array = jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
    else:
        array = jnp.asarray(value)
    return array if impl is None else jax.random.wrap_key_data(array, impl=impl)


def _nested(leaves: dict[Keys, Any]) -> PyTree:
    if () in leaves:
        return leaves[()]
    children: dict[str, dict[Keys, Any]] = {}
    for path, leaf in leaves.items():
        children.setdefault(path[0], {})[path[1:]] = leaf
    counting = [str(i) for i in range(len(children))]
    if children.keys() == set(counting):
        return [_nested(children[key]) for key in counting]
    return {key: _nested(child) for key, child in children.items()}

"""Collectives that give all workers one value."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from decentjax._checks import integer
from decentjax._trees import PyTree, cast_like, is_floating, is_key, nbytes, widen
from decentjax.collectives._axis import WORKERS, Axis, AxisName, model_is_sharded, resolve
from decentjax.collectives._meter import record_on, unmetered
from decentjax.collectives._scatter import all_gather, gather_chunks, scatter_mean
from decentjax.collectives._wire import buckets_of, is_narrow, send_tree


def record_allreduce(tree: PyTree, axis: Axis) -> None:
    """A scatter and a gather: each worker sends 2 (n - 1) / n times the tree."""
    record_on(axis, 2 * (axis.size - 1) * nbytes(tree) * (axis.world // axis.size))


def _reduce(operation: Callable[..., Any], tree: PyTree, axis: Axis) -> PyTree:
    """Reduce on each device, then between the devices."""
    if axis.local_names:
        tree = operation(tree, axis.local_names)
    if axis.device_names:
        tree = send_tree(lambda x: operation(x, axis.device_names), tree)
    return tree


def _prepare(tree: PyTree, axis: Axis) -> PyTree:
    return axis.vary(jax.tree.map(jnp.asarray, tree))


def total(tree: PyTree, axis: Axis) -> PyTree:
    """The sum over the workers. Narrow floats become float32."""
    tree = _prepare(jax.tree.map(lambda x: widen(x) if is_floating(x) else x, tree), axis)
    record_allreduce(tree, axis)
    if axis.size < axis.world:
        with unmetered():
            return jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), all_gather(tree, axis))
    return _reduce(lax.psum, tree, axis)


def maximum(value: Any, axis: Axis) -> jax.Array:
    """The largest of the workers' integers, over the whole axis."""
    value = _prepare(value, axis)
    record_allreduce(value, axis)
    return _reduce(lax.pmax, value, axis)


def mean(tree: PyTree, *, axis_name: AxisName = WORKERS) -> PyTree:
    """The mean of `tree` over the workers, summed in at least float32.

    Args:
      tree: this worker's pytree.
      axis_name: the worker axis.

    Returns:
      The mean. Floating leaves keep their dtype; any others become float32.

    >>> workers = dj.Workers(4)
    >>> workers.map(dj.mean)(jnp.arange(4.0)).tolist()
    [1.5, 1.5, 1.5, 1.5]
    """
    axis = resolve(axis_name)
    tree = _prepare(jax.tree.map(lambda x: x if is_floating(x) else widen(x), tree), axis)
    if axis.size < axis.world:
        return gather_chunks(scatter_mean(tree, axis), tree, axis)

    def summed(part: PyTree) -> PyTree:
        return cast_like(jax.tree.map(lambda x: x / axis.size, total(part, axis)), part)

    def scattered(bucket: jax.Array) -> jax.Array:
        # `psum` would either send float32 or add in the narrow dtype.
        return gather_chunks(scatter_mean(bucket, axis), bucket, axis, invariant=True)

    if model_is_sharded():
        return summed(tree)
    record_allreduce(tree, axis)
    with unmetered():
        if axis.devices == 1:
            return summed(tree)
        buckets = buckets_of(tree)
        means = [(scattered if is_narrow(x) else summed)(x) for x in buckets.join(tree)]
        return buckets.split(means)


def broadcast(tree: PyTree, root: Any = 0, *, axis_name: AxisName = WORKERS) -> PyTree:
    """Worker `root`'s value of `tree`, on every worker.

    Args:
      tree: this worker's pytree. Leaves may have any dtype.
      root: a rank. May be traced; all workers must agree.
      axis_name: the worker axis.

    Returns:
      The root's tree.

    >>> dj.Workers(3).map(lambda x: dj.broadcast(x, root=2))(jnp.array([5, 6, 7])).tolist()
    [7, 7, 7]
    """
    axis = resolve(axis_name)
    if not isinstance(root, jax.core.Tracer) and integer("root", root, 0) >= axis.size:
        raise ValueError(f"root must be a rank below {axis.size}, got {root}.")
    tree = jax.tree.map(jnp.asarray, tree)

    def encode(leaf: jax.Array) -> jax.Array:
        if is_key(leaf):
            return jax.random.key_data(leaf)
        return leaf.astype(jnp.uint8) if leaf.dtype == bool else leaf

    def decode(leaf: jax.Array, like: jax.Array) -> jax.Array:
        if is_key(like):
            return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like))
        return leaf.astype(like.dtype)

    sent = axis.vary(jax.tree.map(encode, tree))
    sent = jax.tree.map(lambda x: jnp.where(axis.rank() == root, x, jnp.zeros_like(x)), sent)
    record_allreduce(sent, axis)
    return jax.tree.map(decode, _reduce(lax.psum, sent, axis), tree)


def consensus_distance(tree: PyTree, *, axis_name: AxisName = WORKERS) -> jax.Array:
    """How far apart the workers are: `sqrt(mean_i |x_i - mean(x)|^2)`, over the whole tree.

    Args:
      tree: this worker's pytree.
      axis_name: the worker axis.

    Returns:
      A scalar, the same on all workers.

    >>> dj.Workers(2).map(dj.consensus_distance)(jnp.array([0.0, 4.0])).tolist()
    [2.0, 2.0]
    """
    tree = widen(tree)
    deviation = optax.tree.sub(tree, mean(tree, axis_name=axis_name))
    squared = mean(optax.tree.norm(deviation, squared=True), axis_name=axis_name)
    # The inner `where` keeps the derivative finite when all workers agree.
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))

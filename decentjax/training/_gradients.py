"""Turn a batch of traced size into a gradient."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from decentjax._checks import integer, traceable_integer
from decentjax._trees import (
    PyTree,
    cast_like,
    count_examples,
    lists_to_arrays,
    require_floating,
    select,
    wide_zeros,
    widen,
)
from decentjax.collectives import (
    WORKERS,
    Axis,
    AxisName,
    all_gather,
    find_axis,
    repeat,
    resolve,
    switch,
    total,
    unmetered,
)
from decentjax.ordering import Sorter
from decentjax.training._loss import Extras, call
from decentjax.workers import require_exact

#: On a CPU, adding a microbatch's gradient to the others costs about as much as so many examples.
_ADDING = 24
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gradients:
    """One worker's part of a batch, as `accumulate_gradients` describes it."""

    grads: PyTree
    loss: jax.Array
    count: jax.Array
    model_state: PyTree
    sorter_state: Any
    #: None for a plain loss.
    weight: Any = None
    metrics: Any = None

    def __getitem__(self, index: Any) -> Any:
        return tuple(vars(self).values())[: 5 if self.weight is None else 7][index]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draw:
    """Of a batch, this worker takes `count` examples from place `start` of its order."""

    batch_size: Any
    count: Any
    start: Any = None
    #: No worker's `count` is larger. It is traced, and the same on all, so that they run as many
    #: microbatches. If it is None, `bound` stands for it.
    most: Any = None
    #: Indices that count from row `first` of the data; by default the first `bound` rows.
    order: Any = None
    first: Any = 0
    sorter_state: Any = None
    #: Its weight among the micro-steps of `dj.accumulate`; None if all have the same.
    weight: Any = None
    #: An upper limit on `most`, if one is known.
    bound: int | None = dataclasses.field(default=None, metadata=_STATIC)
    sorter: Sorter | None = dataclasses.field(default=None, metadata=_STATIC)
    #: The sizes of microbatches, largest first, and of small ones that may follow the first.
    sizes: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC)
    fillers: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC)
    #: False if every worker is known to draw something.
    may_be_empty: bool = dataclasses.field(default=True, metadata=_STATIC)


def accumulate_gradients(
    loss_fn: Callable[..., Any],
    params: PyTree,
    data: PyTree,
    batch_size: Any = None,
    *,
    microbatch_size: int | Sequence[int],
    start: Any = None,
    count: Any = None,
    order: Any = None,
    model_state: PyTree = None,
    key: jax.Array | None = None,
    sorter: Sorter | None = None,
    sorter_state: Any = None,
    axis_name: AxisName = WORKERS,
) -> Gradients:
    """This worker's gradient for a batch whose size may be traced.

    It runs as many microbatches as the batch needs, so a growing batch neither recompiles nor
    pays for its maximum. Outside a mapped function there is one worker.

    Args:
      loss_fn: as for `fit`: one loss an example, or a `Loss`.
      params: where to take the gradient.
      data: this worker's examples, a pytree of arrays with a leading example axis.
      batch_size: summed over the workers, and the same on all. They take turns to draw.
      microbatch_size: how many examples go through the model at once. Given several sizes, it
        uses the largest, and for what is left over the smallest that holds it.
      start: how many examples were drawn before this batch: by all workers together, or with
        `count`, by this one. By default 0, or as many as the sorters have been fed. Without a
        sorter, drawing wraps round at the end of the order.
      count: in place of `batch_size`, for unequal shards: how many examples this worker draws.
        The batch is the workers' sum.
      order: indices into `data`. By default the sorter's order, or else that of `data`.
      model_state: for a loss with state; it passes from microbatch to microbatch.
      key: for a loss with state; each microbatch gets a key derived from it.
      sorter: is fed the per-example gradients, from the same pass.
      sorter_state: the state of `sorter`.
      axis_name: the worker axis.

    Returns:
      `grads, loss, count, model_state, sorter_state`, by name or unpacked. `grads` and `loss` are
      `workers * this worker's sum / the batch size`, so their mean over the workers is the mean
      over the batch. `count` is how many examples this worker drew. For a `Loss` they are this
      worker's weighted means, and two fields follow: `weight`, to pass to `tx.update` as
      `loss_weight`, and `metrics`. As with `jax.grad`, conjugate complex gradients to descend.

    >>> losses = lambda w, x: w * x
    >>> dj.accumulate_gradients(losses, 1.0, jnp.arange(9.0), 5, microbatch_size=2).grads.item()
    2.0
    """
    axis = find_axis(axis_name) if axis_name == WORKERS else resolve(axis_name)
    require_exact(data, "data")
    params, data = (jax.tree.map(jnp.asarray, lists_to_arrays(tree)) for tree in (params, data))
    require_floating(params, "accumulate_gradients", "Write 0.0 for 0, or use model_state.")
    examples = count_examples(data, "data")
    if (sorter is None) != (sorter_state is None):
        raise ValueError("Give both sorter and sorter_state, or neither.")
    if sorter is None:
        place = None
        order = jnp.arange(examples) if order is None else _checked_indices(order, examples)
    elif order is not None:
        raise ValueError("A sorter brings its own order; leave order out.")
    elif sorter.num_examples != examples:
        raise ValueError(
            f"The sorter is for {sorter.num_examples} examples, but this worker's data has "
            f"{examples}."
        )
    else:
        sorter_state = sorter.checked_state(sorter_state)
        order, place = sorter_state.order, sorter_state.position
    draw = _draw(batch_size, start, count, place, axis)
    sizes = microbatch_sizes(microbatch_size)
    draw = replace(draw, order=order, sorter=sorter, sorter_state=sorter_state, sizes=sizes)
    return Accumulator(loss_fn, axis, checks=True)(params, data, draw, model_state, key)


def _draw(batch_size: Any, start: Any, count: Any, place: Any, axis: Axis | None) -> Draw:
    """The batch that the arguments describe. `place` is the sorter's, if there is one."""
    if (batch_size is None) == (count is None):
        raise ValueError("Give either batch_size, for all workers, or count, for this one.")
    start = None if start is None else traceable_integer("start", start, 0)
    if count is not None:
        if start is not None and place is not None:
            raise ValueError("A sorter keeps this worker's place; with count, leave start out.")
        count = most = batch_size = traceable_integer("count", count, int(axis is None))
        if axis is not None:
            counts = all_gather(jnp.maximum(count, 0), axis, invariant=True)
            batch_size, most = counts.sum(), counts.max()
        own_start = 0 if start is None else start
    else:
        batch_size = traceable_integer("batch_size", batch_size, 1)
        n, rank = (1, 0) if axis is None else (axis.size, axis.rank())
        if start is None:
            # Whose turn it is only matters if the batch may not divide.
            divides = isinstance(batch_size, int) and batch_size % n == 0
            start = 0 if place is None or axis is None or divides else total(place, axis)
        own_start = share_of(start, rank, n)
        count, most = share_of(start + batch_size, rank, n) - own_start, share_of(batch_size, 0, n)
    largest = {"bound" if isinstance(most, int) else "most": most}
    return Draw(batch_size, count, own_start if place is None else place, **largest)


def share_of(examples: Any, rank: Any, n: int) -> Any:
    """How many of so many examples go to worker `rank`, when `n` take turns from rank 0."""
    return examples // n + (rank < examples % n)


def _checked_indices(order: Any, examples: int) -> jax.Array:
    traced = isinstance(order, jax.core.Tracer)
    order = order if traced else np.asarray(order)
    if order.ndim != 1 or not order.size or not jnp.issubdtype(order.dtype, jnp.integer):
        raise ValueError(
            f"order must be a flat array of indices, got {order.dtype}{list(order.shape)}."
        )
    if not traced and (order.min() < 0 or order.max() >= examples):
        raise ValueError(f"order has indices outside the data's 0 to {examples - 1}.")
    return jnp.asarray(order)


def microbatch_sizes(sizes: Any) -> tuple[int, ...]:
    sizes = sizes if isinstance(sizes, Sequence) and sizes else [sizes]
    return tuple(sorted({integer("microbatch_size", size) for size in sizes}, reverse=True))


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """`accumulate_gradients` for checked arguments."""

    loss_fn: Callable[..., Any]
    axis: Axis | None
    #: If false, only the loss.
    differentiate: bool = True
    #: Whether a traced index outside the data gives NaN. JAX would take the nearest example.
    checks: bool = False

    def __call__(
        self, params: PyTree, data: PyTree, draw: Draw, model_state: PyTree, key: jax.Array | None
    ) -> Gradients:
        most: Any = draw.bound if draw.most is None else draw.most
        start = 0 if draw.start is None else draw.start
        order = jnp.arange(draw.bound or 0) if draw.order is None else draw.order
        if self.axis is not None:
            # Under a checked shard_map, replicated parameters would get the workers' sum.
            params = self.axis.vary(params)
        n = 1 if self.axis is None else self.axis.size
        scale = n / jnp.maximum(draw.batch_size, 1).astype(float)

        def microbatch(size: int, done: Any, before: Gradients) -> Gradients:
            count = jnp.clip(draw.count - done, 0, size)
            # Padding repeats this microbatch's own examples, so it brings in no other's NaN and
            # leaves batch statistics sound even if the model ignores the mask.
            places = start + done + jnp.arange(size) % jnp.maximum(count, 1)
            rows = order[jnp.where(count > 0, places % len(order), 0)]
            batch = jax.tree.map(lambda leaf: leaf[draw.first + rows], data)
            own_key = None if key is None else jax.random.fold_in(key, done)
            weight = scale
            if self.checks:
                inside = (rows >= 0) & (rows < len(jax.tree.leaves(data)[0]))
                weight = jnp.where(inside.all() | (count == 0), scale, jnp.nan)
            return self._one(params, batch, count, weight, own_key, draw.sorter, before)

        def forward(size: int) -> PyTree:
            batch = jax.tree.map(lambda leaf: leaf[jnp.zeros(size, int)], data)
            _, extras = call(self.loss_fn, params, model_state, batch, key, jnp.ones(size, bool))
            return None if extras.weights is None else (0, 0), extras.metrics

        sizes, largest, loops = draw.sizes, draw.sizes[0], []
        result = Gradients(None, jnp.zeros((), float), draw.count, model_state, draw.sorter_state)
        if draw.most is None and most > largest and len(sizes) == 1:
            done: Any = 0
            result = replace(result, grads=wide_zeros(params) if self.differentiate else None)
            # Only tracing tells whether there are weights and metrics to add up.
            with unmetered():
                shapes = jax.eval_shape(lambda: forward(largest))
            zeros = jax.tree.map(lambda _: jnp.zeros((), float), shapes)
            result = replace(result, weight=zeros[0], metrics=zeros[1])
        else:
            # The first microbatch has nothing to add to, which saves two passes over the model.
            left_over = (most - 1) % largest + 1
            index = sum(left_over <= size for size in sizes) - 1
            if draw.fillers:
                plans = _cheapest(sizes, draw.fillers)
                index, *times = jnp.asarray(plans)[left_over - 1]
                loops = [(s, times[i]) for i, s in enumerate(draw.fillers) if plans[:, 1 + i].any()]
            done = jnp.array(sizes, jnp.int32)[index] if len(sizes) > 1 else largest
            firsts = [functools.partial(microbatch, size, 0, result) for size in sizes]
            result = switch(index, firsts, self.axis)

        def add_one(size: int, done: Any, trip: Any, before: Gradients) -> Gradients:
            part = microbatch(size, done + trip * size, before)
            part = _unless_empty(part, before.model_state)
            grads = optax.tree.add(before.grads, widen(part.grads))
            sums = ((x.loss, x.weight, x.metrics) for x in (before, part))
            loss, weight, metrics = optax.tree.add(*sums)
            return replace(
                part, grads=grads, loss=loss, count=before.count, weight=weight, metrics=metrics
            )

        if draw.bound is None or draw.bound > largest:
            trips = (most - 1) // largest + int(isinstance(done, int) and done == 0)
            loops.append((largest, trips))
        for size, trips in loops:
            add = functools.partial(add_one, size, done)
            result = repeat(trips, add, replace(result, grads=widen(result.grads)), self.axis)
            done += trips * size
        result = replace(result, count=jnp.asarray(draw.count, jnp.int32))
        if draw.may_be_empty:
            cleaned = _unless_empty(result, model_state)
            if draw.most is not None and self.axis is not None:
                # That is a pass over the model, and seldom needed. Unlike a branch, a loop that
                # doesn't run copies nothing.
                trips = self.axis.shared((result.count == 0).astype(jnp.int32))
                clean = functools.partial(_finite_if_empty, result.count)
                grads = lax.fori_loop(0, trips, lambda _, grads: clean(grads), result.grads)
                cleaned = replace(cleaned, grads=grads)
            result = cleaned
        if result.weight is not None:
            result = _as_means(result)
        grads = cast_like(result.grads, params) if self.differentiate else None
        return replace(result, grads=grads)

    def _one(
        self,
        params: PyTree,
        batch: PyTree,
        count: jax.Array,
        scale: Any,
        key: jax.Array | None,
        sorter: Sorter | None,
        before: Gradients,
    ) -> Gradients:
        size = len(jax.tree.leaves(batch)[0])
        model_state, sorter_state = before.model_state, before.sorter_state
        real = jnp.arange(size) < count
        # With nothing drawn the results count for nothing, but a mask without a single True
        # would make batch statistics NaN, and synchronised ones on all workers.
        mask = jnp.arange(size) < jnp.maximum(count, 1)

        def losses_of(params: PyTree, batch: PyTree = batch) -> tuple[jax.Array, Extras]:
            with unmetered():
                return call(self.loss_fn, params, model_state, batch, key, mask)

        def alone(params: PyTree, example: PyTree) -> tuple[jax.Array, Extras]:
            losses, extras = losses_of(params, jax.tree.map(lambda leaf: leaf[None], example))
            return losses[0], jax.tree.map(lambda x: jnp.ravel(x)[0], extras)

        sorts = sorter is not None and sorter.needs_gradients
        grads = each = None
        if not self.differentiate:
            losses, extras = losses_of(params)
        elif sorts and model_state is None:
            jax.eval_shape(losses_of, params)  # Some wrong shapes pass on a single example.
            by_example = jax.vmap(jax.value_and_grad(alone, has_aux=True), (None, 0))
            (losses, extras), each = by_example(params, batch)
        else:
            losses, pull_back, extras = jax.vjp(losses_of, params, has_aux=True)
            with unmetered():
                if sorts:
                    # Rows of the Jacobian: examples that share batch statistics can't run alone.
                    rows = jnp.zeros_like(losses) + jnp.diag(real).astype(losses.dtype)
                    (each,) = jax.vmap(pull_back)(rows)
                else:
                    (grads,) = pull_back(
                        jnp.zeros_like(losses) + (real * scale).astype(losses.dtype)
                    )
        if each is not None:
            weights = real * scale if model_state is None else jnp.full(size, scale)
            grads = jax.tree.map(
                lambda g: jnp.tensordot(weights.astype(g.dtype), g, 1, precision="highest"),
                widen(each),
            )
        if sorter is not None:
            sorter_state = sorter.update(sorter_state, each, count)
        loss = scale * jnp.where(real, widen(losses), 0).sum()
        part = Gradients(grads, loss.astype(float), count, extras.model_state, sorter_state)
        if extras.weights is None:
            return part
        weight, metrics = jax.tree.map(
            lambda sums: jnp.where(real, sums, 0).sum().astype(float),
            (extras.weights, extras.metrics),
        )
        # The second is on the scale of the loss and the gradient.
        scaled = weight * scale / jnp.ravel(extras.tokens)[0]
        return replace(part, weight=(weight, scaled), metrics=metrics)


def _cheapest(sizes: Sequence[int], fillers: Sequence[int]) -> np.ndarray:
    """Row i is for i + 1 examples: which of `sizes` comes first, and how many of each filler."""
    plans = np.zeros((max(sizes) + 1, 1 + len(fillers)), np.int32)
    costs = np.full(len(plans), np.inf)
    for count in range(1, len(plans)):
        costs[count], plans[count, 0] = min((s, i) for i, s in enumerate(sizes) if s >= count)
        for i, size in enumerate(fillers, 1):
            if size < count and (cost := costs[count - size] + size + _ADDING) < costs[count]:
                costs[count], plans[count] = cost, plans[count - size]
                plans[count, i] += 1
    return plans[1:]


def _as_means(part: Gradients) -> Gradients:
    """Divide the sums over all microbatches by their weight. No weight at all gives zeros."""

    def divided(tree: PyTree, weight: jax.Array) -> PyTree:
        return jax.tree.map(lambda x: x / jnp.where(weight == 0, 1, weight).astype(x.dtype), tree)

    weight, scaled = part.weight
    grads, loss = divided(widen((part.grads, part.loss)), scaled)
    return replace(
        part, grads=grads, loss=loss, weight=weight, metrics=divided(part.metrics, weight)
    )


def _unless_empty(part: Gradients, model_state: PyTree) -> Gradients:
    """Undo what a batch of nothing but padding did."""
    model_state = select(part.count > 0, part.model_state, model_state)
    return replace(part, grads=_finite_if_empty(part.count, part.grads), model_state=model_state)


def _finite_if_empty(count: jax.Array, grads: PyTree) -> PyTree:
    # Zero times the padding's NaN is still NaN. A finite gradient stays: through synchronised
    # batch statistics, it is part of the other workers' losses' gradient.
    return jax.tree.map(lambda g: jnp.where((count > 0) | jnp.isfinite(g), g, 0), grads)

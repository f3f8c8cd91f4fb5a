"""CD-GraB: pair balance against one running sum for all workers.

Worker j keeps chunk j of each leaf of that sum, and zeros elsewhere, however it is placed.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from decentjax._trees import PyTree
from decentjax.collectives import (
    WORKERS,
    Axis,
    AxisName,
    all_to_all,
    from_chunks,
    record,
    repeat,
    resolve,
    to_chunks,
    total,
    unmetered,
)
from decentjax.ordering._balance import balance, choose_sign
from decentjax.ordering._grab import PairBalancer, Pairs
from decentjax.ordering._sorter import Memory, vary_together

#: The Gram matrix grows with the square of the pairs, so longer calls take several rounds.
_PAIRS_A_ROUND = 64


@dataclasses.dataclass(frozen=True)
class cd_grab(PairBalancer):
    """CD-GraB: `pair_grab` with one running sum, so that the workers' errors cancel too.

    The sum sees the first pair of workers 0, 1, ..., then the second pair of each, and so on.
    Examples never change worker. All workers call `update` together, inside a mapped function, with
    the same number of rows; `count` may differ. No device receives whole gradients: each gets one
    slice of all of them, and the signs come from their inner products.

    Args:
      num_examples: the number of examples of one worker.
      sketch_size: balance, and send, a random projection of this size in place of the gradients.
      seed: the projection's seed, the same for all workers.
      axis_name: the axis of the workers.

    >>> sorter = dj.ordering.cd_grab(2)
    >>> def epoch(grads):
    ...     return sorter.next_epoch(sorter.update(sorter.init(0.0), grads)).order
    >>> dj.Workers(2).map(epoch)(jnp.array([[1.0, -1.0], [1.0, -1.0]])).tolist()
    [[0, 1], [1, 0]]

    Cooper et al., "CD-GraB", 2023. https://arxiv.org/abs/2302.00845
    """

    axis_name: AxisName = dataclasses.field(default=WORKERS, kw_only=True)

    @property
    def sends_gradients(self) -> bool:
        return self.sketch_size is None

    def _balance(
        self, memory: Memory, vectors: PyTree, position: jax.Array, count: jax.Array
    ) -> Memory:
        axis = resolve(self.axis_name)
        memory, vectors, position, count = axis.vary((memory, vectors, position, count))
        pairs = Pairs(memory["waiting"], vectors, position % 2, count)
        run = _on_one_device if axis.devices == 1 else _across_devices
        chunks, signs = run(memory["sum"], pairs, axis)
        is_mine = (jnp.arange(axis.size) == axis.rank())[:, None]
        running = jax.tree.map(
            lambda chunk, like: from_chunks(jnp.where(is_mine, chunk, 0), like),
            chunks,
            memory["sum"],
        )
        mine = signs.reshape(-1, axis.size)[: pairs.most, axis.rank()]
        return self._record(memory, pairs, position, running, mine)


def _rounds(pairs: Pairs, axis: Axis) -> tuple[int, int]:
    """The number of rounds, and how many pairs each worker brings to one."""
    rounds = math.ceil(pairs.most / max(1, _PAIRS_A_ROUND // axis.size))
    return rounds, math.ceil(pairs.most / rounds)


def _on_one_device(running: PyTree, pairs: Pairs, axis: Axis) -> tuple[PyTree, jax.Array]:
    """All gradients are at hand, so one loop reads them where they lie."""
    n, everyone = axis.size, pairs.map(axis.block)

    def difference(i: jax.Array) -> PyTree:
        return everyone.map(lambda x: x[i % n]).difference(i // n)

    live = (jnp.arange(pairs.most)[:, None] < everyone.complete).ravel()
    with unmetered():
        shared = total(running, axis)
    shared, live = vary_together((shared, live))
    shared, signs, _ = balance(shared, difference, live)
    chunks = jax.tree.map(lambda x: to_chunks(x, n), shared)

    # Byte counts don't depend on the placement: these are those of `_across_devices`.
    (rounds, each), leaves = _rounds(pairs, axis), jax.tree.leaves(chunks)
    slices = each * sum(leaf.nbytes for leaf in leaves)
    products = n * each * (n * each + 1) * jnp.result_type(*leaves).itemsize
    record(rounds * (n - 1) * (slices + 2 * products))
    return chunks, signs


def _across_devices(running: PyTree, pairs: Pairs, axis: Axis) -> tuple[PyTree, jax.Array]:
    """Each worker takes one slice of all differences; their inner products are summed."""
    n, (rounds, each) = axis.size, _rounds(pairs, axis)

    def chunked_difference(pair: jax.Array) -> PyTree:
        live = pair < pairs.complete
        return jax.tree.map(lambda x: to_chunks(jnp.where(live, x, 0), n), pairs.difference(pair))

    def one_round(index: jax.Array, carry: PyTree) -> PyTree:
        chunks, signs = carry
        numbers = jnp.asarray(index * each + jnp.arange(each), jnp.int32)
        received = all_to_all(jax.vmap(chunked_difference, out_axes=1)(numbers), axis)
        # A row for each pair and worker, in the order that the sum sees them.
        slices = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(n * each, -1), received)
        products = sum(jax.tree.leaves(jax.tree.map(_products, slices, chunks)))
        new = _signs_from_products(total(products, axis))

        def add(chunk: jax.Array, x: jax.Array) -> jax.Array:
            return chunk + jnp.where(new[:, None] == 0, 0, new[:, None] * x).sum(0)

        return jax.tree.map(add, chunks, slices), signs.at[index].set(new)

    chunks = jax.tree.map(lambda x: to_chunks(x, n)[axis.rank()], running)
    return repeat(rounds, one_round, (chunks, jnp.zeros((rounds, n * each), jnp.int8)), axis)


def _products(rows: jax.Array, running: jax.Array) -> jax.Array:
    """The rows' inner products with `running`, on top of those with each other."""
    with jax.default_matmul_precision("highest"):
        return jnp.concatenate([(rows @ running)[None], rows @ rows.T])


def _signs_from_products(products: jax.Array) -> jax.Array:
    """The signs that `balance` gives, from inner products alone."""

    def step(with_sum: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        sign = jnp.where(finite[i] & jnp.isfinite(with_sum[i]), choose_sign(with_sum[i]), 0)
        return jnp.where(sign == 0, with_sum, with_sum + sign * gram[i]), sign

    gram = products[1:]
    finite = jnp.isfinite(jnp.diagonal(gram))
    return lax.scan(step, products[0], jnp.arange(len(gram)))[1]

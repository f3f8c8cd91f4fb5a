"""Decoupled momentum (DeMo)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from decentjax._checks import integer
from decentjax._packing import Packing
from decentjax._trees import PyTree
from decentjax.collectives import WORKERS, AxisName, model_is_sharded
from decentjax.compression import TileTopK, cosine_transform
from decentjax.mixers import GatheredMean, setting
from decentjax.transforms._allreduce import mean_of_gradients
from decentjax.transforms._transformation import Transformation


def _each_leaf(fn: Any) -> optax.GradientTransformation:
    def update(updates: PyTree, _: PyTree) -> PyTree:
        views = [(1, *leaf.shape) for leaf in jax.tree.leaves(updates)]
        stacks = Packing(updates, views, model_is_sharded())
        return stacks.split(stacks.map(lambda _, x: fn(x), stacks.join(updates)))

    return optax.stateless(update)


def decoupled_momentum(
    learning_rate: optax.ScalarOrSchedule,
    *,
    decay: float = 0.999,
    top_k: int = 32,
    tile: int = 64,
    weight_decay: float = 0.0,
    axis_name: AxisName = WORKERS,
) -> Transformation:
    """DeMo: each worker keeps its own momentum e, and sends its strongest frequencies.

        e = decay e + lr g;   c = the top_k coefficients of the DCT of each tile of e;   e -= c
        x = (1 - lr weight_decay) x - lr sign(inverse DCT of mean(c))

    A coefficient's mean is over the workers that sent it. Each worker sends to each of the others
    on every step, so the bytes grow with their number. This is the rule of the authors' first
    release. Its updates are float32 for narrower gradients.

    Args:
      learning_rate: a number or a schedule.
      decay: of the momentum.
      top_k: the coefficients sent of each tile.
      tile: the longest side of a tile. Each axis takes its largest divisor up to this.
      weight_decay: as in AdamW.
      axis_name: the worker axis.

    Returns:
      A transformation.

    >>> tx = dj.decoupled_momentum(0.5)
    >>> step = dj.Workers(2).map(lambda g: tx.update(g, tx.init(g), g)[0])
    >>> step(jnp.array([1.0, 3.0])).tolist()
    [-0.5, -0.5]

    Peng, Quesnelle and Kingma, "DeMo: Decoupled Momentum Optimization", 2024.
    https://arxiv.org/abs/2411.19870
    """
    rate = learning_rate if callable(learning_rate) else setting("learning_rate", learning_rate, 0)
    tile, decay = integer("tile", tile, 1, 1024), setting("decay", decay, 0, 1)
    estimate = GatheredMean(TileTopK(integer("top_k", top_k), tile), decay, over_senders=True)
    transform = functools.partial(cosine_transform, side=tile)
    # The transform is linear, so e is kept as its coefficients.
    return optax.chain(
        _each_leaf(transform),
        optax.scale_by_learning_rate(rate, flip_sign=False),
        mean_of_gradients("decoupled_momentum", None, estimate, axis_name),
        _each_leaf(lambda x: jnp.sign(transform(x, inverse=True))),
        optax.add_decayed_weights(setting("weight_decay", weight_decay, 0)),
        optax.scale_by_learning_rate(rate),
    )

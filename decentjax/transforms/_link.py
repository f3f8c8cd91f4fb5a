"""A rule as a link of `optax.chain`: before the optimizer, after it, or inside it.

A link doesn't know what follows it, but it sees the parameters. So it measures c: how far a leaf
has moved back for each unit that the link handed on. It runs the rule on the real parameters with a
step of `-c` times what comes in, and hands on the rule's update divided by `-c`.

Before constant-rate SGD c is the rate, and at the end of a chain it is -1: there the link is the
rule around the optimizer. Before Adam it is the rate over the gradient's usual size.

A worker's gradient counts by its c, so all must use the same. They share it as they would Adam's
second moment, and each keeps how far its own measurement lies from the common one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import PyTree, per_worker_scalar, wide_zeros, widen
from decentjax.collectives import Axis, AxisName
from decentjax.mixers import Mixer, Round
from decentjax.transforms._sharing import shared_numbers
from decentjax.transforms._transformation import Body, Transformation, transformation

_SMOOTHING = 0.9
#: c before anything has moved. It is so large that the pull, whose sign isn't known yet, is lost
#: beside the average of what comes in.
_FIRST_RATE = 64.0
#: An optimizer that normalises gets at most so many times the largest gradient. A larger pull
#: wouldn't move it faster, and would stay in its second moment for thousands of steps.
_MOST_PULL = 10.0


def _scaled(
    updates: PyTree, state: Any, params: PyTree = None, *, link_rates: Any, **_: Any
) -> Any:
    return jax.tree.map(lambda x, c: -c.astype(x.real.dtype) * x, updates, link_rates), state


#: The optimizer to build a rule around, for `as_link`.
LINK_STEP = Transformation(optax.identity().init, _scaled)


class Gains(NamedTuple):
    """Smoothed sums of squares, with an entry for each leaf. All start from zero."""

    moved: jax.Array
    handed_on: jax.Array
    product: jax.Array
    #: Of the largest gradient so far, or of the first output if that was larger.
    largest: jax.Array
    #: The logarithm of the workers' common c over this one's own.
    offset: jax.Array
    #: The sign of c, from the first step that moved anything.
    sign: jax.Array


class LinkState(NamedTuple):
    #: The parameters that the last step saw, and what it handed on.
    params: PyTree
    handed_on: PyTree
    gains: Gains
    rule: Any

    @property
    def is_link(self) -> bool:
        return True

    def rebased(self) -> "LinkState":
        # A change from outside is no answer to what was handed on.
        return self._replace(handed_on=optax.tree.zeros_like(self.handed_on))


def _products(first: PyTree, second: PyTree) -> jax.Array:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return jnp.array([(a.conj() * b).real.sum() for a, b in pairs])


def _measure(state: LinkState, params: PyTree, incoming: PyTree) -> tuple[Gains, jax.Array]:
    """The new gains, and c for each leaf, which is 0 while it isn't known."""
    old, step, out = state.gains, optax.tree.sub(params, state.params), state.handed_on
    last = _products(step, step), _products(out, out), _products(step, out)
    rounding = (16 * jnp.finfo(last[0].dtype).eps) ** 2 * _products(params, params)
    is_measured = (last[0] > rounding) & (last[1] > 0)
    moved, handed_on, product = (
        jnp.where(is_measured, _SMOOTHING * total + new, total)
        for total, new in zip(old[:3], last, strict=True)
    )
    largest = jnp.maximum(
        jnp.where(old.handed_on > 0, old.largest, handed_on), _products(incoming, incoming)
    )
    sign = jnp.where(old.sign == 0, -jnp.sign(product.sum()), old.sign)

    def ratio(above: jax.Array, below: jax.Array) -> jax.Array:
        is_known = (above > 0) & (below > 0)
        return jnp.where(
            is_known, jnp.sqrt(jnp.where(is_known, above, 1) / jnp.where(is_known, below, 1)), 0
        )

    rate = ratio(moved, handed_on)
    is_proportional = abs(product) >= 0.99 * rate * handed_on
    # A smoothed c lags behind a rate that warms up, and would pull too hard.
    latest = jnp.clip(jnp.where(is_measured, ratio(*last[:2]), 0), rate, 2 * rate)
    floor = ratio((1 - _SMOOTHING) * moved, largest) / _MOST_PULL
    rate = jnp.where(is_proportional, latest, jnp.maximum(rate, floor))
    is_last = (sign < 0) & ((rate == 0) | (abs(rate - 1) < 1e-3))
    gains = Gains(moved, handed_on, product, largest, old.offset, sign)
    return gains, jax.lax.stop_gradient(jnp.where(is_last, -1, sign * rate))


def as_link(name: str, tx: Transformation, mixer: Mixer, axis_name: AxisName) -> Transformation:
    """The link of `tx`, which is a rule over `mixer` around `LINK_STEP`."""

    def init(params: PyTree) -> LinkState:
        leaves = jax.tree.leaves(widen(params))
        zero = per_worker_scalar(0, jnp.finfo(jnp.result_type("float32", *leaves)).dtype, params)
        each = jnp.broadcast_to(zero, len(leaves))
        gains = Gains(each, each, each, each, each, zero)
        return LinkState(wide_zeros(params), wide_zeros(params), gains, tx.init(widen(params)))

    def update(
        incoming: PyTree, state: LinkState, params: PyTree, axis: Axis, extra: dict[str, Any]
    ) -> tuple[PyTree, LinkState]:
        if (on_link := extra.get("on_link")) is not None:
            on_link(mixer)
        params, incoming, structure = widen(params), widen(incoming), jax.tree.structure(params)
        gains, rates = _measure(state, params, incoming)
        if not hasattr(state.rule, "corrects_gradients"):  # A tracker's fixed point is free of c.
            own = jnp.log(jnp.where(rates == 0, 1, abs(rates)))
            common = shared_numbers(
                own + gains.offset, params, mixer, Round.of(state.rule.count, axis, extra)
            )
            rates, gains = rates * jnp.exp(gains.offset), gains._replace(offset=common - own)
        # A mixer with a memory would keep a step of a guessed length, so it gets none.
        has_memory = bool(jax.tree.leaves(state.rule.mixer))
        rates = jax.tree.unflatten(
            structure, jnp.where(rates == 0, 0 if has_memory else _FIRST_RATE, rates)
        )
        updates, inner = tx.update(incoming, state.rule, params, **extra | {"link_rates": rates})

        def hand_on(update: jax.Array, own: jax.Array, rate: jax.Array) -> jax.Array:
            return jnp.where(
                rate == 0, own, update / jnp.where(rate == 0, 1, -rate).astype(own.real.dtype)
            )

        out = jax.tree.map(hand_on, updates, incoming, rates)
        return out, LinkState(params, out, gains, inner)

    return transformation(name, Body(init, update, getattr(tx, "equalizes", False)), axis_name)

"""What `fit`, `Trainer` and `sweep` add around a transformation, whose whole state they see."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from decentjax._trees import PyTree, all_finite, cast_like, declared, nodes, select, widen
from decentjax.collectives import cond, has_collectives, metering, record, resolve, total, unmetered
from decentjax.mixers import Mixer, Round
from decentjax.transforms._allreduce import AllreduceState, allreduce
from decentjax.transforms._optax_states import roles_of_fields, skips_by_worker
from decentjax.transforms._sharing import sharing
from decentjax.transforms._transformation import Optimizer

#: The most steps for which the workers go by one measurement of their usual weight.
_LONGEST_WAIT = 256


class UsualWeight(NamedTuple):
    """The weight of an example of a `Loss`, such as its tokens, on average over all workers.

    A worker that divides by this, and not by its own weights, counts by its tokens. Any value that
    all share gives the right optimum, so it is measured rarely, and only on steps that send anyway.
    """

    #: 0 until the first such step. Till then each worker goes by its own examples.
    per_example: Any
    #: This worker's sums since the last measurement, and the steps until the next.
    weight: Any
    examples: Any
    wait: Any

    @classmethod
    def unknown(cls) -> "UsualWeight":
        return cls(*(jnp.zeros((), jnp.float32) for _ in cls._fields))

    def measured(self, has_sent: Any, step: jax.Array) -> "UsualWeight":
        def measure() -> "UsualWeight":
            with unmetered():  # Like a header, these 8 bytes are not counted.
                weight, examples = total((self.weight, self.examples), resolve())
            per_example = jnp.where(weight > 0, weight / jnp.maximum(examples, 1), self.per_example)
            return cast_like(UsualWeight(per_example, 0, 0, jnp.minimum(step, _LONGEST_WAIT)), self)

        waited = self._replace(wait=jnp.maximum(self.wait - 1, 0))
        return cond(has_sent & (self.wait == 0), measure, lambda: waited, resolve())


def _mixes(state: PyTree) -> bool:
    return bool(declared(state, "mixes_parameters") or declared(state, "corrects_gradients"))


def _has_rule(state: PyTree) -> bool:
    return _mixes(state) or bool(declared(state, "averages_gradients"))


def _is_plain(tx: Any, grads: PyTree, state: PyTree, params: PyTree, extra: Any) -> bool:
    """Whether it would train a separate model on each worker, without having been told to."""
    if resolve().size == 1 or _has_rule(state) or any(declared(state, "sends_nothing")):
        return False
    with unmetered():  # A user's own rule shows only in what it computes.
        traced = jax.make_jaxpr(lambda: tx.update(grads, state, params, **extra))()
    return not has_collectives(traced.jaxpr)


def _needs_usual_weight(state: PyTree) -> bool:
    """A mean of gradients weighs the workers itself, and exactly."""
    has_no_use = declared(state, "averages_gradients") or any(declared(state, "sends_nothing"))
    return _mixes(state) or not has_no_use


def _has_link_after_moments(state: PyTree) -> bool:
    has_moments = False
    for node in nodes(state):
        if getattr(node, "is_link", False):
            return has_moments
        has_moments |= bool(roles_of_fields(node))
    return False


def complete_update(
    tx: Optimizer, batch: Any, drawn: tuple[Any, Any], state: Any, extra: dict[str, Any]
) -> tuple[PyTree, optax.OptState, UsualWeight]:
    """`tx.update` for one worker, of a `batch` from `accumulate_gradients` and a `Trainer`'s state.

    A plain optimizer gets allreduce. Workers count by a `Loss`'s weights under every rule. An
    optimizer's second moments are shared for a link that follows it, and so can't reach them.
    `drawn` is the batch's size, and its weight in a window of `accumulate` if those differ.
    """
    tx, axis, links = optax.with_extra_args_support(tx), resolve(), list[Mixer]()
    batch_size, weight = drawn
    optimizer, params, usual = state["optimizer"], state["params"], state["usual_weight"]
    # JAX's gradient for a complex parameter is the conjugate of the steepest ascent.
    grads = jax.tree.map(jnp.conj, batch.grads)
    if axis.size > 1 and any(map(_has_rule, skips_by_worker(optimizer))):
        raise ValueError(
            "optax.apply_if_finite decides on each worker alone, so around a rule it spreads NaN "
            "or leaves the others waiting. Put dj.drop_nonfinite() first in the chain instead."
        )
    is_in_window = weight is not None and declared(optimizer, "unfinished_steps")
    by_examples = ({"loss_weight": weight} if is_in_window else {}) | extra
    weighted = by_examples if batch.weight is None else {"loss_weight": batch.weight} | extra
    if _is_plain(tx, grads, optimizer, params, weighted):
        if declared(optimizer, "drops_nonfinite"):  # It has to come before the mean.
            grads = select(all_finite(grads), grads, optax.tree.zeros_like(grads))
        updates, new = allreduce(tx).update(
            grads, AllreduceState(None, optimizer), params, **weighted
        )
        return updates, new.optimizer, usual

    scales = batch.weight is not None and axis.size > 1 and _needs_usual_weight(optimizer)
    if scales:
        usual = cast_like(
            usual._replace(
                weight=usual.weight + batch.weight, examples=usual.examples + batch.count
            ),
            usual,
        )
        own = jnp.where(usual.weight > 0, usual.weight / jnp.maximum(usual.examples, 1), 1)
        per_example = jnp.where(usual.per_example > 0, usual.per_example, own)
        share = axis.size * batch.weight / (per_example * jnp.maximum(batch_size, 1))
        grads = cast_like(optax.tree.scale(share, widen(grads)), grads)
    extra = by_examples if scales else weighted
    if _has_link_after_moments(optimizer):
        extra = extra | {"on_link": jax.tree_util.Partial(links.append)}
    with metering() as meter:
        updates, optimizer = tx.update(grads, optimizer, params, **extra)
    record(sent := meter.count())
    for mixer in links[-1:]:
        optimizer = sharing(optimizer, params, mixer, Round.of(state["step"], axis, extra))(
            optimizer
        )
    if scales:
        usual = usual.measured(sent.any() | (not meter.complete), state["step"])
    return updates, optimizer, usual

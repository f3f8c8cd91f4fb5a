"""A stretch of steps on the devices, and the sums that the history needs of them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from decentjax._trees import PyTree, all_finite, cast_like, declared, widen
from decentjax.collectives import (
    add_counts,
    consensus_distance,
    largest_under_vmap,
    mean,
    metering,
    resolve,
    sketch,
    total,
)
from decentjax.damping import scales_by_damper
from decentjax.data import Shard, Share
from decentjax.training._batches import Batches, Cursor
from decentjax.training._gradients import Draw
from decentjax.training._model import State
from decentjax.training._step import Step
from decentjax.workers import Regions, Traced

#: The `bad_step` of a worker that has had none.
NEVER = np.iinfo(np.int32).max
#: Looking for NaN in a larger leaf's gradient would cost time, and keep it in memory.
_CHECKED_SIZE = 2**16


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Outline:
    """What tracing a step has shown."""

    #: The sorted names of a `Loss`'s metrics; None for a plain loss.
    metrics: tuple[str, ...] | None
    counts_bytes: bool
    #: Whether the loss works with the Explicit axes of the user's mesh.
    is_explicit: bool


class Tally(NamedTuple):
    """One worker's sums over some steps."""

    #: Since the history's last entry: the loss, and a `Loss`'s weight and then its metrics.
    loss_sum: Any
    sums: Any
    #: Since the host last looked: the examples dropped, the bytes that all workers have sent, and
    #: the first step whose gradient was not finite.
    dropped: Any
    sent: Any
    bad_step: Any
    last_loss: Any
    #: None until `Stretch.outlined` has made room in `sums`.
    outline: Any = None


class Counts(NamedTuple):
    """What the host reads after a stretch, with an entry for each worker."""

    step: Any
    epoch_steps: Any
    position: Any
    finite: Any
    bad_step: Any
    dropped: Any
    sent_high: Any
    sent_low: Any


class Run(NamedTuple):
    state: State
    cursor: Cursor
    tally: Tally


def _extra(state: State, cursor: Cursor) -> dict[str, Any]:
    return {"lr_scale": cursor.lr_scale} if scales_by_damper(state["optimizer"]) else {}


@dataclasses.dataclass(frozen=True)
class Stretch:
    """The functions that `fit` and `sweep` compile."""

    step: Step
    batches: Batches

    def steps(self, run: Run, shard: Shard, frozen: PyTree, limit: Any) -> Run:
        """Up to `limit` steps of all workers, as one loop. It ends where the epoch does."""

        def goes_on(carry: tuple[Run, jax.Array]) -> jax.Array:
            position = self.step.placement.agreed(carry[0].cursor.position)
            # Runs side by side all stop when one does, so that the loop has one counter.
            return (carry[1] > 0) & ~largest_under_vmap(position == self.batches.layout.examples)

        def body(carry: tuple[Run, jax.Array]) -> tuple[Run, jax.Array]:
            return self.one_step(carry[0], shard, frozen)[0], carry[1] - 1

        return jax.lax.while_loop(goes_on, body, (run, limit))[0]

    def one_step(self, run: Run, shard: Shard, frozen: PyTree) -> tuple[Run, jax.Array]:
        """One step of all workers, and an array to wait on that isn't donated with the run."""
        (state, cursor, own), sent, _ = self._traced(run.state, run.cursor, shard, frozen)
        tally, sums = run.tally, [own["weight"], *jax.tree.leaves(own["metrics"])]
        tally = Tally(
            tally.loss_sum + own["loss_sum"],
            tally.sums if own["weight"] is None else tally.sums + jnp.stack(sums, axis=1),
            tally.dropped + own["dropped"],
            tally.sent if sent is None else jax.vmap(add_counts)(tally.sent, sent),
            jnp.minimum(tally.bad_step, own["bad_step"]),
            own["loss"],
            tally.outline,
        )
        return Run(state, cursor, cast_like(tally, run.tally)), own["loss_sum"]

    def outlined(self, run: Run, shard: Shard, frozen: PyTree) -> Tally:
        """The tally, with room for what a step adds to it. Call this before the first step."""
        self.batches.require_within_budget(run.state["optimizer"])
        (*_, own), sent, explicit = self._traced.eval_shape(run.state, run.cursor, shard, frozen)
        names = None if own["metrics"] is None else tuple(sorted(own["metrics"]))
        width = 0 if names is None else 1 + len(names)
        sums = jnp.pad(run.tally.sums, [(0, 0), (0, width)])[:, :width]
        return run.tally._replace(
            sums=sums, outline=Outline(names, sent is not None, explicit.value != ())
        )

    def close_windows(self, run: Run) -> Run:
        def body(step: Step, regions: Regions, *own: Any) -> State:
            return regions.exchange(step.close_windows, *own)

        tally, own = run.tally, (run.state, run.tally.last_loss, _extra(run.state, run.cursor))
        state, sent, _ = self.step.trace(body, own, None, None)
        sent = tally.sent if sent is None else jax.vmap(add_counts)(tally.sent, sent)
        return Run(state, run.cursor, tally._replace(sent=sent))

    def losses(self, state: State, shard: Shard, frozen: PyTree) -> jax.Array:
        """Each worker's loss on a batch that fills its pool."""
        width = shard.width(self.step.placement)

        def body(step: Step, regions: Regions, state: State, share: Share) -> jax.Array:
            draw = Draw(share.places, share.size, first=share.first, sizes=(width,), bound=width)
            return step.forward(regions, state, draw)

        return self.step.trace(body, (state, shard.share), shard.pool, frozen).result

    def forward(self, run: Run, shard: Shard, frozen: PyTree) -> jax.Array:
        """The forward pass of the next step, for `auto` to time."""

        def body(step: Step, regions: Regions, state: State, *place: Any) -> jax.Array:
            _, draw = regions.compute(self._draw, state, *place)
            return step.forward(regions, state, draw)

        return self._trace(body, run.state, run.cursor, shard, frozen).result

    def baseline(self, run: Run, shard: Shard, frozen: PyTree) -> Any:
        """The damper's state, for an island that won't make the run's first step."""

        def measure(regions: Regions, state: State, cursor: Cursor, share: Share) -> Any:
            run_model = functools.partial(self.step.gradients, regions, state)
            return self.batches.with_baseline(cursor, share, run_model)

        def body(_: Step, regions: Regions, *own: Any) -> Any:
            return regions.compute(measure, *own)

        return self._trace(body, run.state, run.cursor, shard, frozen).result

    def _trace(self, body: Any, state: State, cursor: Cursor, shard: Shard, frozen: Any) -> Traced:
        return self.step.trace(body, (state, cursor, shard.share), shard.pool, frozen)

    @functools.cached_property
    def _traced(self) -> Any:
        """One step, jitted so that `outlined` and the step itself share one trace."""
        return jax.jit(functools.partial(self._trace, self._body), inline=True)

    def _body(self, step: Step, regions: Regions, state: State, cursor: Cursor, share: Any) -> Any:
        cursor, draw = regions.compute(self._draw, state, cursor, share)
        state, batch, dropped = step(regions, state, draw, _extra(state, cursor))
        cursor, own = regions.compute(self._after, state, cursor, share, draw.batch_size, batch)
        return state, cursor, own | {"dropped": dropped}

    def _draw(self, regions: Regions, state: State, cursor: Cursor, share: Share) -> Any:
        run_model = functools.partial(self.step.gradients, regions, state)
        return self.batches.draw(cursor, share, run_model)

    def _after(
        self, regions: Regions, state: State, cursor: Cursor, share: Share, size: Any, batch: Any
    ) -> tuple[Cursor, dict[str, Any]]:
        """The new cursor, and what the step adds to the tally."""
        run_model = functools.partial(self.step.gradients, regions, state)
        bad_step: Any = NEVER
        if not declared(state["optimizer"], "drops_nonfinite"):
            grads = jax.tree.leaves(batch.grads)
            checked = [leaf for leaf in grads if leaf.size <= _CHECKED_SIZE]
            checked += [batch.loss] * (len(checked) < len(grads))  # It stands in for the others.
            bad_step = jnp.where(all_finite(checked), NEVER, state["step"])
        weight = size / resolve().size if batch.weight is None else batch.weight
        return self.batches.advance(cursor, share, run_model, size, batch), {
            "loss": batch.loss,
            "loss_sum": batch.loss * weight,
            "weight": batch.weight,
            "metrics": jax.tree.map(lambda value: value * batch.weight, batch.metrics),
            "bad_step": bad_step,
        }

    # The methods below are one worker's view, and give back only what changes.

    def start(self, params: PyTree, key: jax.Array, share: Share) -> Run:
        """Without the model's own parts of the state."""
        bad_step = jnp.where(all_finite(params), NEVER, 0).astype(jnp.int32)
        counts = jnp.zeros((), jnp.int32), jnp.zeros(2, jnp.int32), bad_step
        tally = Tally(jnp.zeros((), float), jnp.zeros(0, float), *counts, jnp.zeros((), float))
        return Run(self.step.start(params, key), self.batches.start(params, key, share), tally)

    def next_epoch(self, cursor: Cursor, tally: Tally, share: Share) -> tuple[Cursor, Tally]:
        with metering() as meter:
            cursor = self.batches.next_epoch(cursor, share)
        return cursor, tally._replace(sent=add_counts(tally.sent, meter.count()))

    def leap(self, cursor: Cursor, step: jax.Array) -> Cursor:
        return cast_like(
            cursor._replace(damper=self.batches.damper.leapt(cursor.damper, step)), cursor
        )

    def take_counts(self, run: Run) -> tuple[Tally, jax.Array]:
        """The tally without its counts, and `Counts` as one array, to gather in one message."""
        tally, cursor = run.tally, run.cursor
        # Unlike a flag for each entry, sums take no memory.
        finite = all_finite([leaf.sum() for leaf in jax.tree.leaves(widen(run.state["params"]))])
        place = run.state["step"], cursor.steps, cursor.position
        counts = jnp.array([*place, finite, tally.bad_step, tally.dropped, *tally.sent], jnp.int32)
        cleared = tally._replace(dropped=0, sent=0 * tally.sent, bad_step=NEVER)
        return cast_like(cleared, tally), counts

    def take_sums(self, run: Run) -> tuple[Tally, dict[str, Any]]:
        """The tally without its sums, and figures for the history, the same on all workers."""
        params, tally = widen(run.state["params"]), run.tally
        loss_sum, sums = total((tally.loss_sum, tally.sums), resolve())
        compared = sketch(params) if declared(run.state["optimizer"], "has_budget") else params
        figures = {
            "loss_sum": loss_sum,
            "sums": sums,
            "sent": tally.sent,
            "outline": tally.outline,
            "consensus_distance": consensus_distance(compared),
            "batch_size": run.cursor.batch_size,
            "norm": jnp.sqrt(mean(optax.tree.norm(params, squared=True))),
        }
        if self.batches.damper is not None:
            figures["lr_scale"] = run.cursor.lr_scale
        kept = {"bad_step": tally.bad_step, "last_loss": tally.last_loss}
        return optax.tree.zeros_like(tally)._replace(**kept), figures

"""`Island`: a job's way into a run that other jobs share."""

import secrets
import time
from typing import Any, Self

import jax
import numpy as np

from decentjax._checks import integer, real
from decentjax._trees import PyTree
from decentjax.cluster import on_first
from decentjax.compression import Compressor, checked_compressor
from decentjax.islands import _settings as settings
from decentjax.islands import _snapshots as snapshots
from decentjax.islands._devices import Model
from decentjax.islands._log import NAME, Log, Position, checksum
from decentjax.islands._member import SLOWEST_BEAT, Member
from decentjax.islands._outer import Arrays, Fragment, is_finite
from decentjax.islands._pace import Pace, first_sends
from decentjax.islands._replica import Replica
from decentjax.islands._rounds import Rounds, Rules
from decentjax.islands._store import Store
from decentjax.mixers import Fragments, Period
from decentjax.transforms import checked_optimizer

_FRAGMENTS, _WARM_UP = 4, 10


class Island:
    """One job among several that train a model together, by DiLoCo through a store.

    Islands may differ in devices and speed, and may die, stall and join at any time. In each round
    they store their progress on one fragment of the model, and each takes the same outer step from
    the weighted mean. That runs behind the training steps. All of a job's processes make the same
    calls, and process 0 talks to the store.

    Args:
      store: a directory, a URL (`s3://`, `gs://`, `az://`) or an obstore store, for this run alone.
      name: letters, digits, `_`, `.` and `-`. No live island may have it. By default a random one.
      every: the steps in which each fragment has one round. The fastest island sets the pace.
      outer: an optax optimizer, or None to average. By default Nesterov's SGD with a rate of 1 and
        a momentum of 0.5.
      compressor: for the progress, with error feedback, or None. By default `blockwise(4)`.
      fragments: as for `streaming_diloco`. By default the run's, or 4 for a new run.
      min_islands: a round waits for so many. Those that have finished count.
      grace: the seconds that a round waits for the last round's islands. By default twice what the
        slowest of them needs, from 10 to 600.
      delay: merge each round exactly so many steps after it left, and wait if need be. By default a
        round is merged when it arrives.
      local_weight: merge by `x = local_weight x + (1 - local_weight) z`, as `streaming_diloco`
        does. By default `x = z + (x - x_sent)`, which keeps the steps made meanwhile.

    Attributes:
      steps: the run's step, for schedules and for when to end. It counts this island's steps, and
        leaps ahead where a faster or earlier island has come further.
      seed: after `join`, a seed for the data's order that no other island or start has.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as run, dj.Island(run, every=5, outer=None) as island:
    ...     params = island.join({"w": 0.0})
    ...     for _ in range(20):
    ...         params = island.step({"w": params["w"] + 1})
    ...     round(island.finish(params)["w"].item(), 3)
    20.0

    Douillard et al., "Streaming DiLoCo with overlapping communication", 2025.
    https://arxiv.org/abs/2501.18512
    """

    #: Only process 0 has them, and only in a run.
    _pace: Pace
    _rounds: Rounds | None = None

    def __init__(
        self,
        store: Any,
        *,
        name: str | None = None,
        every: int = 100,
        outer: Any = settings.DEFAULT_OUTER,
        compressor: Compressor | None = settings.DEFAULT_COMPRESSOR,
        fragments: Any = None,
        min_islands: int = 1,
        grace: float | None = None,
        delay: int | None = None,
        local_weight: float | None = None,
    ) -> None:
        self.name = f"island-{secrets.token_hex(3)}" if name is None else name
        if not isinstance(self.name, str) or not NAME.fullmatch(self.name) or self.name[-1] == ".":
            raise ValueError(f"name must be 1 to 64 letters, digits, _, . and -; got {name!r}.")
        self.store, self._every = Store(store), integer("every", every)
        self._delay = None if delay is None else Period.of("every", self._every, 0, delay).delay
        self._outer = None if outer is None else checked_optimizer(outer, "outer")
        self._compressor = None if compressor is None else checked_compressor(compressor)
        self._fragments = None if fragments is None else Fragments(fragments)
        self._rules = Rules(
            integer("min_islands", min_islands),
            None if grace is None else real("grace", grace, 0, exclusive=True),
            None if local_weight is None else real("local_weight", local_weight, 0, 1),
        )
        self.steps, self.seed = 0, 0
        #: The steps made here, and those that may follow before there is something to do.
        self._made, self.steps_until_due = 0, 1
        self._joined = False

    def __repr__(self) -> str:
        return f"Island({str(self.store)!r}, name={self.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._leave("left")

    def join(self, params: PyTree) -> PyTree:
        """Start the run from `params`, or take its newest parameters if it has begun.

        Args:
          params: a pytree, sharded or not, or a `Trainer`'s state. Its floating-point leaves are
            shared with the other islands; the rest stay as they are.

        Returns:
          The same kind of tree, with the same shardings.

        Raises:
          OSError: if the store refuses, can't be reached or lacks atomic creation.
          ValueError: if the run has another model or settings, or the name is a live island's.
        """
        if self._joined:
            raise RuntimeError("This island has joined already.")
        model = Model(params)
        self._structure, self._leaves = model.structure, model.likes
        if not any(like is not None for like in self._leaves):
            raise ValueError("params has no floating-point leaf to share.")
        try:
            labels, count, is_new = on_first(lambda: self._open(model))
            self._places = [[i for i, x in enumerate(labels) if x == f] for f in range(count)]
            start = [model.fetch(places) for places in self._places] if is_new else []
            self.steps, self.seed = on_first(lambda: self._enter(start))
            self._made, self.steps_until_due = 0, 1
            self._take_outer(model)
            if self._rounds is not None:
                self._rounds.go_on()
        except BaseException:
            self._leave("left")
            raise
        self._joined, self._trains_since = True, time.monotonic()
        return model.result()

    def step(self, params: PyTree, weight: Any = 1.0) -> PyTree:
        """Count a training step, hand over a fragment if one is due, and merge what has arrived.

        Args:
          params: as for `join`, after the step.
          weight: what the whole island trained on in it, such as its tokens.

        Returns:
          The parameters to go on from.

        Raises:
          FloatingPointError: if they are not finite when due. The run never sees them.
          RuntimeError: if the store has lost the run's history, or another island took the name.
        """
        if not isinstance(weight, jax.Array) or weight.ndim:
            weight = real("weight", weight, 0)
        return self.advance(params, 1, weight)

    def finish(self, params: PyTree) -> PyTree:
        """Hand in the last progress, and leave. The other islands go on.

        Args:
          params: as for `join`.

        Returns:
          The run's newest outer parameters.
        """
        self._require_joined()
        if self._rounds is not None:
            self._rounds.mailbox.finishing = True
        model = Model(self._send_and_merge(params))
        on_first(lambda: self._pace.catch_up())
        rounds = self._rounds
        on_first(lambda: self._leave("done"))
        self._joined = False
        self._take_outer(model, rounds)
        return model.result()

    def advance(self, params: PyTree, steps: int, weight: Any) -> PyTree:
        # `step`, for the several steps that `fit` has made at once. It is not public.
        self._require_joined()
        self.steps += steps
        self._made += steps
        self.steps_until_due -= steps
        if self._rounds is not None:
            self._pace.trained(weight, (time.monotonic() - self._trains_since) / max(steps, 1))
        # To agree, the processes wait for each other. So they don't at every step.
        if self.steps_until_due <= 0 or jax.process_count() == 1:
            params = self._send_and_merge(params)
        self._trains_since = time.monotonic()
        return params

    def _send_and_merge(self, params: PyTree) -> PyTree:
        if jax.process_count() > 1:
            jax.block_until_ready(params)
        model = None
        while (order := on_first(lambda: self._pace.order(self._made)))[0] != "train":
            model = model or self._checked(params)
            self._carry_out(model, *order)
        self.steps_until_due, self.steps = order[1], max(self.steps, order[2])
        return params if model is None else model.result()

    def _carry_out(self, model: Model, verb: str, fragment: int, keep: float = 1.0) -> None:
        if verb == "send":
            values = model.fetch(self._places[fragment])
            on_first(lambda: self._pace.send(fragment, values, self._made, self.steps))
        else:
            shift = None if self._rounds is None else self._pace.take_shift()
            model.merge(self._places[fragment], keep, shift)

    def _checked(self, params: PyTree) -> Model:
        model = Model(params)
        if model.structure != self._structure or model.likes != self._leaves:
            raise ValueError("params must have the structure and shapes that it had in join.")
        return model

    def _require_joined(self) -> None:
        if not self._joined:
            raise RuntimeError("This island is not in a run. Call params = island.join(params).")

    def _take_outer(self, model: Model, rounds: Rounds | None = None) -> None:
        rounds = rounds or self._rounds
        for i, places in enumerate(self._places):
            model.merge(places, 0.0, None if rounds is None else rounds.replica.parts[i].params)

    def _leave(self, kind: str) -> None:
        rounds, self._rounds, self._joined = self._rounds, None, False
        if rounds is not None:
            vars(self).pop("_pace", None)  # With its copies of the model.
            rounds.stop(kind)

    def _open(self, model: Model) -> tuple[list[int], int, bool]:
        """Find or describe the run. Returns its fragments, and whether it lacks a start."""
        self.store.open(make=True)
        self._log = log = Log(self.store)
        log.require_atomic_creation()
        like, paths, run = model.like, model.paths, log.describe()
        while True:
            if run is not None:
                settings.require_same_model(run, paths, like, log.store)
            if self._fragments is None and run is not None:
                labels, count = [x["fragment"] for x in run["leaves"]], len(run["delta_bytes"])
            else:
                default = Fragments(min(_FRAGMENTS, self._every, len(paths)))
                labels, count = (self._fragments or default).of(like)
            if self._delay is not None and count > self._every:
                raise ValueError(f"With a delay, every must be at least the fragments, {count}.")
            fragments = Fragment.all(like, labels, count, self._outer, self._compressor)
            own = settings.describe(paths, like, labels, fragments)
            if run is not None:
                break
            sends = first_sends(self._every, count, self._delay)
            run = log.describe(own | {"first": sends.index(min(sends))})
        settings.require_same_settings(run, own, log.store)
        self._empty = Replica(fragments, run["first"], Position(), [])
        return labels, count, not log.listing().of("snapshot", "commit")

    def _enter(self, start: list[Arrays]) -> tuple[int, int]:
        """Returns the run's step and the seed."""
        log, fragments, grace = self._log, self._empty.fragments, self._rules.grace
        if not all(map(is_finite, start)):
            raise ValueError("A run can't start from parameters that are NaN or infinite.")
        beat = SLOWEST_BEAT if grace is None else float(np.clip(grace / 2, 0.5, SLOWEST_BEAT))
        member = Member(log, self.name, beat)
        self._rounds = Rounds(log, member, self._empty, self._rules)
        if start:
            parts = [fragment.start(x) for fragment, x in zip(fragments, start, strict=True)]
            snapshots.write(log, member.island, Position(), parts)
            del parts
            start.clear()
        self._rounds.start()
        position = self._rounds.replica.position
        # A new optimizer's first steps are wild. Where others carry the run, they are left out.
        warm_up = min(_WARM_UP, self._every) * bool(member.company() & position.members.keys())
        self._pace = Pace(self._rounds.mailbox, self._every, self._delay, warm_up)
        seed = checksum(f"{log.run} {member.island} {position.round}".encode())
        return position.step, int(seed[:7], 16)

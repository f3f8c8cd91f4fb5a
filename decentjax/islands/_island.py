"""`Island`: a job's way into a run that other jobs share."""

import math
import secrets
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from decentjax._checks import integer, real
from decentjax._trees import PyTree
from decentjax.cluster import on_first
from decentjax.compression import Compressor, checked_compressor
from decentjax.islands._joining import Entrance, Resumed, require_not_far_ahead
from decentjax.islands._log import NAME
from decentjax.islands._model import Model, is_trainer_state
from decentjax.islands._pace import Choices, Pace
from decentjax.islands._records import checksum
from decentjax.islands._rounds import Rounds, Rules
from decentjax.islands._run import AUTO, Settings, cut_of
from decentjax.islands._schedules import Schedules, advanced, first_entry
from decentjax.islands._statistics import MODEL_STATE, Statistics
from decentjax.islands._store import Store
from decentjax.mixers import Fragments, Period
from decentjax.transforms import checked_optimizer


class Island:
    """One job among several that train a model together, through a folder or a bucket.

    Islands may differ in devices, speed and link, and may die, stall and join at any time. In each
    round they store their progress on one fragment of the model, and each applies the mean, in
    which every token counts alike. That runs behind the training steps. All of a job's processes
    make the same calls, and process 0 talks to the store.

    Only `store` is needed. The first island's `every`, `outer`, `compressor` and `fragments` become
    the run's, and `auto`'s policy chooses those that it wasn't given.

    Args:
      store: a directory, a URL (`s3://`, `gs://`, `az://`) or an obstore store, for this run alone.
      name: letters, digits, `_`, `.` and `-`. No live island may have it. By default a random one.
      every: the steps in which each fragment has one round. The fastest island sets the pace.
      outer: an optax optimizer for the outer step, or None to average, as a new run does.
      compressor: for the progress, with error feedback, or None to send it exactly.
      fragments: as for `streaming_diloco`. A new run has one for each 32 MiB, and at most 8.
      min_islands: a round waits for so many. Those that have finished count.
      grace: the seconds that a round waits for an island that is not transferring. By default twice
        what the slowest island needs, from 10 to 600.
      delay: merge each round exactly so many steps after it left, and wait if need be. The plan
        then never changes. By default a round is merged when it arrives.
      local_weight: merge by `x = local_weight x + (1 - local_weight) z`, as `streaming_diloco`
        does. By default `x = z + (x - x_sent)`, which keeps the steps made meanwhile. Unless this
        or `delay` is given, an island also goes up to halfway back to z when its delta leaves.

    Attributes:
      steps: the run's step, for schedules and for when to end. It counts this island's steps, and
        leaps ahead where a faster or earlier island has come further.
      seed: after `join`, a seed for the data's order that no other island or start has. One
        that `fit` resumes from its checkpoint keeps its seed.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as run, dj.Island(run) as island:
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
        every: int | None = None,
        outer: Any = AUTO,
        compressor: Compressor | None = AUTO,
        fragments: Any = None,
        min_islands: int = 1,
        grace: float | None = None,
        delay: int | None = None,
        local_weight: float | None = None,
    ) -> None:
        self.name = f"island-{secrets.token_hex(3)}" if name is None else name
        if not isinstance(self.name, str) or not NAME.fullmatch(self.name) or self.name[-1] == ".":
            raise ValueError(f"name must be 1 to 64 letters, digits, _, . and -; got {name!r}.")
        every = None if every is None else integer("every", every)
        delay = None if delay is None else integer("delay", delay, 0)
        if every is not None and delay is not None:
            Period.of("every", every, 0, delay)
        self.store = Store(store)
        self._settings = Settings(
            every,
            outer if outer is None or outer is AUTO else checked_optimizer(outer, "outer"),
            compressor
            if compressor is None or compressor is AUTO
            else checked_compressor(compressor),
            None if fragments is None else Fragments(fragments),
            delay,
        )
        self._rules = Rules(
            integer("min_islands", min_islands),
            None if grace is None else real("grace", grace, 0, exclusive=True),
        )
        weight = None if local_weight is None else real("local_weight", local_weight, 0, 1)
        self._choices = Choices(every, self._settings.compressor_name, delay, weight)
        self.steps = self.seed = self._made = 0
        # These are for `fit`, and not public: the steps that may follow before there is something
        # to do, the bytes uploaded, the run's id, and the last step that schedules may leap to.
        self.steps_until_due, self.bytes_sent, self.run_id, self.last_step = 1, 0, "", math.inf
        self._joined = False

    def __repr__(self) -> str:
        return f"Island({str(self.store)!r}, name={self.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._leave("left")

    def join(self, params: PyTree, *, state: PyTree = None) -> Any:
        """Start the run from `params`, or take its newest parameters if it has begun.

        Args:
          params: a pytree, sharded or not, or a `Trainer`'s state. Its floating-point leaves are
            shared with the other islands; the rest stay as they are.
          state: an optax optimizer's state, to be passed to `step` and `finish` too. Its second
            moments are then shared, its schedules follow the run's step, and its copies of the
            parameters follow the model. A `Trainer`'s state holds this already.

        Returns:
          The same kind of tree, with the same shardings. With a `state`, `(params, state)`.

        Raises:
          OSError: if the store refuses, can't be reached or lacks atomic creation.
          ValueError: if the run has another model or settings, or the name is a live island's.
        """
        return self._as_given(self.rejoin(params, state, Resumed()))

    def step(
        self, params: PyTree, weight: Any = 1.0, *, state: PyTree = None, loss: Any = None
    ) -> Any:
        """Count a training step, hand over a fragment if one is due, and merge what has arrived.

        Args:
          params: as for `join`, after the step.
          weight: what the whole island trained on in it, such as its tokens.
          state: as for `join`, after the step.
          loss: the step's, or each worker's. `decentjax status` shows it, and it helps to tell a
            divergence from a rate that was raised on purpose.

        Returns:
          The parameters to go on from. With a `state`, `(params, state)`.

        Raises:
          FloatingPointError: if they are not finite, or keep diverging. The run is unharmed.
          RuntimeError: if the store has lost the run's history, or another island took the name.
        """
        if not isinstance(weight, jax.Array) or weight.ndim:
            weight = real("weight", weight, 0)
        if loss is not None and not isinstance(loss, jax.Array):
            loss = float(np.mean(np.asarray(loss, float)))
        return self._as_given(self.advance(params, state, 1, weight, loss))

    def finish(self, params: PyTree, *, state: PyTree = None) -> Any:
        """Hand in the last progress, and leave. The other islands go on.

        Args:
          params: as for `join`.
          state: as for `join`.

        Returns:
          The run's newest parameters. With a `state`, `(params, state)`.
        """
        return self._as_given(self.hand_in(params, state, "done"))

    # The next four methods are for `fit`, and not public. They return the tree and the state.

    def rejoin(self, tree: PyTree, state: PyTree, resumed: Resumed) -> tuple[PyTree, PyTree]:
        if self._joined:
            raise RuntimeError("This island has joined already.")
        model, self._has_state, self._made = Model(tree, state), state is not None, 0
        self._structure, self._likes = model.params.structure, model.likes
        if not model.params.floating:
            raise ValueError("params has no floating-point leaf to share.")
        entrance = Entrance(self.store, self._settings, model.like, model.describe())
        own_step = first_entry(tree["step"]) if model.is_stacked else None
        try:
            pieces, needs_values, shared = on_first(entrance.open)
            self._statistics = Statistics(model, [model.batch_statistics[i] for i in shared])
            cut = cut_of({"fragments": pieces})
            values = [model.fetch(pieces) for pieces in cut.fragments if needs_values]
            names = [name for name in self._statistics.names if name in MODEL_STATE]
            statistics = {name: self._statistics.fetch(model, name) for name in names}
            entered = on_first(lambda: self._enter(entrance, values, statistics, resumed))
            pieces, run_step, self.seed, self.run_id, is_ahead = entered
            self._pieces = cut_of({"fragments": pieces}).fragments
            if not is_ahead:
                fresh = [x for x in self._statistics.names if self._is_fresh(model, x, own_step)]
                self._take_shared(model, self._rounds, fresh)
            if self._rounds is not None:
                self._rounds.go_on()
        except BaseException:
            self._leave("left")
            raise
        self.steps, self._joined = max(run_step, resumed.step), True
        tree, state = model.result()
        self._schedules = Schedules(_optimizer_in(tree, state), own_step, self.steps)
        self.steps_until_due = 1
        return self._at_run_step(tree, state)

    def advance(
        self, tree: PyTree, state: PyTree, steps: int, weight: Any, loss: Any
    ) -> tuple[PyTree, PyTree]:
        self._require_joined(state)
        self.steps += steps
        self._made += steps
        self.steps_until_due -= steps
        if self._rounds is not None:
            self._pace.trained(steps, weight, loss)
        # To agree, the processes wait for each other. So they don't at every step.
        if self.steps_until_due <= 0 or jax.process_count() == 1:
            tree, state = self._send_and_merge(tree, state)
        return self._at_run_step(tree, state)

    def hand_in(self, tree: PyTree, state: PyTree, kind: str) -> tuple[PyTree, PyTree]:
        self._require_joined(state)
        if (rounds := self._rounds) is not None:
            rounds.mailbox.finishing = True
        model = self._checked(*self._send_and_merge(tree, state))
        on_first(lambda: self._pace.catch_up())
        on_first(lambda: self._leave(kind))
        self.bytes_sent, self._joined = on_first(lambda: self.store.sent), False
        self._take_shared(model, rounds, MODEL_STATE)
        return model.result()

    def shared(self, tree: PyTree) -> PyTree:
        """A `Trainer`'s state, with the run's model in place of this island's."""
        if not self._joined:
            return tree
        model = Model(tree | {"optimizer": None})
        self._take_shared(model, self._rounds, MODEL_STATE)
        return model.result()[0]

    def _as_given(self, both: tuple[PyTree, PyTree]) -> Any:
        return both if self._has_state else both[0]

    def _enter(
        self, entrance: Entrance, values: list[Any], statistics: Any, resumed: Resumed
    ) -> list[Any]:
        self._rounds = rounds = entrance.enter(self.name, values, statistics, self._rules, resumed)
        rounds.start(entrance.is_founder)
        position, run = rounds.replica.position, entrance.log.run["run"]
        require_not_far_ahead(resumed, position, self.store)
        self._pace = Pace(rounds.mailbox, self._choices, self._statistics.bytes)
        # It was killed before it had handed in the steps of its last checkpoint.
        if is_ahead := resumed.run == run and resumed.step > position.step:
            self._pace.resume(resumed.step, resumed.weight_a_step)
        seed = int(checksum(f"{run} {rounds.island} {position.round}".encode())[:7], 16)
        seed = seed if resumed.seed is None else resumed.seed
        return [entrance.cut.fragments, position.step, seed, run, is_ahead]

    def _is_fresh(self, model: Model, name: str, own_step: int | None) -> bool:
        """An optimizer that has trained keeps its own moments, which say more than the run's."""
        if name in MODEL_STATE or own_step is not None:
            return name in MODEL_STATE or not own_step
        return not self._statistics.fetch(model, name).any()

    def _send_and_merge(self, tree: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        if jax.process_count() > 1:
            jax.block_until_ready((tree, state))
        model = None
        while (order := on_first(self._next_order))[0] != "train":
            model = model or self._checked(tree, state)
            self._carry_out(model, *order)
        _, self.steps_until_due, run_step, self.bytes_sent = order
        self.steps = max(self.steps, run_step)
        return (tree, state) if model is None else model.result()

    def _next_order(self) -> list[Any]:
        order = self._pace.order(self._made)
        return [*order, self.store.sent] if order[0] == "train" else order

    def _carry_out(self, model: Model, verb: str, which: Any = None, how: Any = None) -> None:
        taken = None if self._rounds is None else self._pace.take()
        if verb == "send":
            values = model.fetch(self._pieces[which])
            statistics = {name: self._statistics.fetch(model, name) for name in how}
            on_first(lambda: self._pace.send(values, statistics, self._made, self.steps))
        elif verb == "merge":
            model.merge(self._pieces[which], how, taken)
        elif verb == "mix":
            self._statistics.mix(model, which, how, taken)
        else:
            model.restart_optimizer()
            self._take_statistics(model, self._rounds, self._statistics.names)

    def _at_run_step(self, tree: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        schedules, lag = self._schedules, self._schedules.lag
        step = min(self.steps, self.last_step)
        optimizer = schedules.follow(_optimizer_in(tree, state), self._made, step)
        if schedules.needs_every_step:
            self.steps_until_due = min(self.steps_until_due, 1)
        if not is_trainer_state(tree):
            return tree, optimizer
        step = advanced(tree["step"], schedules.lag - lag)
        return tree | {"optimizer": optimizer, "step": step}, None

    def _checked(self, tree: PyTree, state: PyTree) -> Model:
        model = Model(tree, state)
        if model.params.structure != self._structure or model.likes != self._likes:
            raise ValueError("params must have the structure and shapes that it had in join.")
        self._statistics = self._statistics.fitted_to(model)
        return model

    def _require_joined(self, state: PyTree) -> None:
        if not self._joined:
            raise RuntimeError("This island is not in a run. Call params = island.join(params).")
        if (state is not None) != self._has_state:
            raise TypeError("Pass state= to all of join, step and finish, or to none of them.")

    def _take_shared(self, model: Model, rounds: Rounds | None, statistics: Sequence[str]) -> None:
        replica = None if rounds is None else rounds.replica
        for i, pieces in enumerate(self._pieces):
            model.replace(pieces, None if replica is None else replica.parts[i].params)
        self._take_statistics(model, rounds, statistics)

    def _take_statistics(self, model: Model, rounds: Rounds | None, names: Sequence[str]) -> None:
        shared = {} if rounds is None else rounds.replica.statistics
        for name in on_first(lambda: [x for x in self._statistics.names if x in shared]):
            if name in names:
                self._statistics.mix(model, name, 0.0, shared.get(name))

    def _leave(self, kind: str) -> None:
        rounds, self._rounds, self._joined = self._rounds, None, False
        if rounds is not None:
            vars(self).pop("_pace", None)  # With its copies of the model.
            rounds.stop(kind)


def _optimizer_in(tree: PyTree, state: PyTree) -> PyTree:
    return tree["optimizer"] if is_trainer_state(tree) else state

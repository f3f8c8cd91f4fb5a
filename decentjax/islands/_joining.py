"""Process 0's way into a run: find or start it, and catch up with its rounds."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from decentjax._trees import PyTree
from decentjax.islands import _run as runs
from decentjax.islands._log import SLOWEST_BEAT, Log
from decentjax.islands._member import Member, is_alive
from decentjax.islands._outer import Arrays, host_device, is_finite
from decentjax.islands._policy import Policy
from decentjax.islands._records import FORMAT, Position
from decentjax.islands._replica import Replica
from decentjax.islands._rounds import Rounds, Rules
from decentjax.islands._store import Store
from decentjax.islands._threads import in_background
from decentjax.mixers import Cut

#: A checkpoint that names no run may be so many steps ahead of the run, and two periods.
_AHEAD = 100


class Resumed(NamedTuple):
    """What `fit` knows of the checkpoint that an island goes on from. It stores all but `step`."""

    step: int = 0
    #: The run that it was in, the island's seed there, and its weight a step.
    run: str | None = None
    seed: int | None = None
    weight_a_step: float = 0.0
    #: How far the run's step was ahead of `step`. Under `epochs` an island counts its own steps.
    lead: int = 0


class Entrance:
    """Call `open`, and then `enter`."""

    def __init__(self, store: Store, settings: runs.Settings, like: PyTree, own: Any) -> None:
        """`own` describes the model."""
        self.log, self._settings, self._like, self._own = Log(store), settings, like, own

    def open(self) -> tuple[Any, bool, list[int]]:
        """Returns the run's fragments, whether `enter` needs this island's parameters, and which of
        its batch statistics the run shares.
        """
        host_device()
        self.log.store.open(make=True)
        # Some servers would make a missing bucket for a write, so this comes first.
        self._listing = self.log.listing()
        run, own = self.log.describe(), self._own["model_state"]
        shared = [i for i, leaf in enumerate(own) if not runs.keeps_local(run, leaf["path"])]
        self._own["model_state"] = [own[i] for i in shared]
        self._fit(run)
        self._probe = in_background(self.log.require_atomic_creation)
        has_start = not self.log.run or self.log.run["start"]["checksums"]
        return self._cut.fragments, bool(has_start and not self._listing.floor), shared

    def _fit(self, run: dict[str, Any] | None) -> None:
        store, settings, like = self.log.store, self._settings, self._like
        if run is not None:
            runs.require_same_model(run, self._own, store)
        self._cut = runs.cut_for(settings, like, run, store)
        self._fragments = runs.fragments_for(settings, like, self._cut, run, store)

    @property
    def cut(self) -> Cut:
        return self._cut

    def enter(
        self, name: str, values: list[Arrays], statistics: Any, rules: Rules, resumed: Resumed
    ) -> Rounds:
        """`values` are this island's parameters, by fragment. The rounds have yet to `start`.

        If they are the run's start, so are its batch `statistics`.
        """
        log, cut, self.is_founder = self.log, self._cut, False
        start = [fragment.start(x) for fragment, x in zip(self._fragments, values, strict=False)]
        self._probe.result()
        if not log.run:
            if not all(map(is_finite, values)):
                raise ValueError("A run can't start from parameters that are NaN or infinite.")
            own = runs.proposal(self._settings, cut, self._fragments, start, log) | self._own
            own["start"]["step"], own["parent"] = resumed.step, resumed.run
            log.describe(own)
            self.is_founder = log.run["run"] == own["run"]
            if not self.is_founder:  # Another island has started it meanwhile.
                self._fit(log.run)
                pairs = zip(self._fragments, values, strict=True) if cut == self._cut else ()
                start, self._listing = [fragment.start(x) for fragment, x in pairs], log.listing()
        values.clear()
        run = log.run
        if resumed.run not in (None, run["run"], run["parent"]):
            raise ValueError(_other_run(log.store, "it is of another run of islands"))
        if log.format < FORMAT:
            self._upgrade()
        has_start = [part.checksum for part in start] == run["start"]["checksums"]
        replica = Replica(self._fragments, run["first"], Position.first(run), start * has_start)
        replica = dataclasses.replace(replica, statistics=statistics if has_start else {})
        policy = Policy(self._fragments, run["given"], log.store.is_bucket)
        rules = dataclasses.replace(
            rules,
            policy=policy if self._settings.delay is None else None,
            needs_code=runs.replay_needs_code(run),
        )
        grace = SLOWEST_BEAT * 2 if rules.grace is None else rules.grace
        member = Member(log, self._listing, name, float(np.clip(grace / 2, 0.5, SLOWEST_BEAT)))
        return Rounds(log, member, replica, rules)

    def _upgrade(self) -> None:
        log = self.log
        for entry in self._listing.members().values():
            if entry.kind == "alive" and is_alive(log, entry) and "is_old" in log.read(entry):
                raise ValueError(
                    f"An island of an older decentjax is running in {log.store}. Stop all of them, "
                    "and start them again with this version."
                )
        log.upgrade(self._listing)


def require_not_far_ahead(resumed: Resumed, position: Position, store: Store) -> None:
    """All islands would leap to its step. A checkpoint that names the run has been checked."""
    if resumed.run is None and resumed.step > position.step + _AHEAD + 2 * position.plan["every"]:
        why = f"it is at step {resumed.step}, and the run at {position.step}"
        raise ValueError(_other_run(store, why))


def _other_run(store: Store, why: str) -> str:
    return (
        f"The checkpoint to resume is not of the run in {store}: {why}. Give this island another "
        "checkpoint_dir, or start a run from the checkpoint in an empty store."
    )

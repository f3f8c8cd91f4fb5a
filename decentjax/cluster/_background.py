"""Asynchronous model averaging: each process at its own pace."""

import atexit
import contextlib
import math
import threading
import time
import warnings
import zlib
from collections.abc import Callable
from types import TracebackType
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from decentjax._checks import integer, real
from decentjax._trees import PyTree, is_floating
from decentjax.cluster._background_link import Link, Wish, warn_if_single_threaded
from decentjax.topology import Topology

# Seconds that a failing process spends on telling the others.
_FAREWELL = 2.0


class _Outcome(NamedTuple):
    layout: str
    values: list[jax.Array]
    is_correction: bool  # To be added to the parameters, as opposed to replacing them.


class _Job(threading.Thread):
    """One call, started in a thread once the job before it is over.

    A daemon, so that a lost peer can't keep this process from exiting.
    """

    _last: ClassVar["_Job | None"] = None

    def __init__(self, work: Callable[[], _Outcome | None]) -> None:
        super().__init__(name="decentjax-background", daemon=True)
        self._work: Any = work
        self._x64 = jax.enable_x64(jax.enable_x64.value)  # The caller's may be for its thread only.
        self.outcome: _Outcome | None = None
        self.error: BaseException | None = None
        self.ended: float | None = None
        self._before = _Job._last
        self.start()
        _Job._last = self

    def run(self) -> None:
        if self._before is not None:
            self._before.join()
        try:
            with self._x64:
                self.outcome = self._work()
        except BaseException as error:
            self.error = error
        self._work = self._before = None
        self.ended = time.monotonic()


class BackgroundAverage:
    """Average the processes' models in a thread, while each trains at its own pace.

    Each process is one worker and steps on its own devices, with no collective. In each round,
    process i takes a snapshot `s[i]` of its parameters, and when the exchange is over::

        x[i] += sum_j W[i, j] * s[j] - s[i]

    So the steps made meanwhile survive, and the corrections sum to zero. `W` is the mean, or the
    topology's next matrix. Leaves that aren't floating are left alone. In a lone process every
    method returns the parameters as they are. This is Bagua's asynchronous model average
    (https://github.com/BaguaSys/bagua).

    >>> params = jnp.array(8.0)
    >>> with dj.BackgroundAverage(sync_interval_ms=100) as background:
    ...     for _ in range(3):
    ...         params = params / 2  # your training step
    ...         params = background.step(params)
    ...     params = background.finish(params)
    >>> params.item()
    1.0

    Args:
      sync_interval_ms: the pause from the end of one round to the next; 0 for none.
      warmup_steps: this many first calls of `step` wait for all processes and return their exact
        mean. From a common start that equals averaging the gradients, if the optimizer is linear
        (SGD, momentum, weight decay).
      topology: a doubly stochastic topology over the processes, to gossip on after the warm-up.

    Attributes:
      rounds: how many rounds this process has folded in, the warm-up's included.

    Gan et al., "BAGUA: Scaling up Distributed Learning with System Relaxations", 2021.
    https://arxiv.org/abs/2107.01499
    """

    # The one that is exchanging. Two would mix up each other's collectives.
    _active: ClassVar["BackgroundAverage | None"] = None

    def __init__(
        self,
        *,
        sync_interval_ms: float = 500,
        warmup_steps: int = 0,
        topology: Topology | None = None,
    ) -> None:
        self._interval = real("sync_interval_ms", sync_interval_ms, 0) / 1000
        self._warmup = integer("warmup_steps", warmup_steps, 0)
        self._settings = f"{self._warmup} {_fingerprint(topology)}"
        self._period = 1 if topology is None else topology.period
        self._link = Link(topology) if jax.process_count() > 1 else None
        if self._link is not None:
            warn_if_single_threaded()
        self.rounds = 0
        self._running = True
        self._job: _Job | None = None
        self._due = 0.0
        self._latest: PyTree = None
        self._error: BaseException | None = None

    def step(self, params: PyTree) -> PyTree:
        """Call after each training step, and go on from the result. You may donate it.

        Folds in a correction that has arrived, and starts a round that is due. After the warm-up
        it never waits for another process. An error in the thread is raised here.
        """
        self._raise_earlier_error()
        if not self._running:
            return params
        if self._link is None:
            if not self._due:  # Refuse at the first step what a cluster would refuse.
                _floating_leaves(params)
                self._due = math.inf
            return params
        if self._job is not None and self._job.ended is not None:
            params = self._fold(params)
        if self._job is None and time.monotonic() >= self._due:
            self._start(params, Wish.GO)
        if self._job is not None and self.rounds < self._warmup:
            params = self._fold(params)
        self._latest = params
        return params

    def abort(self, params: PyTree) -> PyTree:
        """Stop averaging, and return `params` with every correction folded in.

        It waits, still taking part in rounds, until all processes have called it. The models then
        still differ. Until `resume`, `step` and `abort` do nothing.
        """
        self._raise_earlier_error()
        while self._running and self._link is not None:
            if self._job is None:
                self._start(params, Wish.STOP)
            params = self._fold(params)
        self._running, self._latest = False, None
        return params

    def resume(self) -> None:
        """Average again after `abort` or `finish`. All processes must; a repeat does nothing."""
        self._raise_earlier_error()
        self._running = True

    def finish(self, params: PyTree) -> PyTree:
        """`abort`, and then return the exact mean of the processes' models. All must call it."""
        params = self.abort(params)
        if self._link is not None:
            self._start(params, Wish.FINISH)
            params = self._fold(params)
        return params

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        if error is None and self._running and self._latest is not None and self._error is None:
            warnings.warn(
                "The block ended while averaging, so the last corrections are lost. "
                "End it with params = finish(params) or params = abort(params).",
                stacklevel=2,
            )
            try:
                self.abort(self._latest)
            finally:
                self._leave()
        else:
            self._leave()

    def _start(self, params: PyTree, intent: Wish) -> None:
        leaves, layout = _floating_leaves(params)
        snapshot = _copy(leaves)  # The caller's next step may donate the originals.
        if BackgroundAverage._active is None:
            BackgroundAverage._active = self
            atexit.register(self._leave)
        elif BackgroundAverage._active is not self:
            raise RuntimeError(
                "Another BackgroundAverage is running. Abort it first, or give one of them both "
                "models, as a tuple."
            )
        self._job = _Job(lambda: self._round(snapshot, layout, intent))

    def _round(self, snapshot: list[jax.Array], layout: str, intent: Wish) -> _Outcome | None:
        """Runs in the thread. None means that all processes want to stop."""
        assert self._link is not None
        try:
            stacked = self._link.stack(snapshot)
        except Exception:
            self._link.meet(Wish.LEAVE)
            raise
        if set(self._link.meet(intent, f"{self._settings} {layout}")) == {Wish.STOP}:
            return None
        exact = intent == Wish.FINISH or self.rounds < self._warmup
        step = (self.rounds - self._warmup) % self._period
        values = self._link.mean(stacked) if exact else self._link.correction(stacked, step)
        values = jax.device_put(values, [leaf.sharding for leaf in snapshot])
        return _Outcome(layout, jax.block_until_ready(values), not exact)

    def _fold(self, params: PyTree) -> PyTree:
        """Wait for the round in flight, and apply it."""
        job = self._job
        assert job is not None
        job.join()
        if job.error is not None or job.outcome is None:
            self._job, self._running, self._error = None, False, job.error
            self._release()
            self._raise_earlier_error()
            return params
        leaves, layout = _floating_leaves(params)
        if layout != job.outcome.layout:
            raise ValueError(
                "The parameters' names, shapes or dtypes have changed since the last step. "
                "Call abort before such a change, and resume after it."
            )
        values = job.outcome.values
        new = iter(_add(leaves, values) if job.outcome.is_correction else values)
        params = jax.tree.map(lambda leaf: next(new) if is_floating(leaf) else leaf, params)
        self._job = job.outcome = None
        if self._running:
            self.rounds += 1
            self._due = 0.0 if self.rounds < self._warmup else (job.ended or 0.0) + self._interval
        else:
            self._release()
        return params

    def _leave(self) -> None:
        """Tell the other processes not to wait for this one."""
        link, pending = self._link, self._job
        is_expected = self._running and BackgroundAverage._active in (None, self)
        self._running, self._job, self._latest = False, None, None
        self._release()
        if link is None or not is_expected:
            return
        self._error = RuntimeError("This BackgroundAverage was left while running. Make a new one.")

        def farewell() -> None:
            if pending is None or pending.outcome is not None:  # Else it is over for everyone.
                link.meet(Wish.LEAVE)

        with contextlib.suppress(RuntimeError):  # Some Pythons start no thread at exit.
            _Job(farewell).join(_FAREWELL)

    def _release(self) -> None:
        if BackgroundAverage._active is self:
            BackgroundAverage._active = None
            atexit.unregister(self._leave)

    def _raise_earlier_error(self) -> None:
        if self._error is not None:
            raise self._error


@jax.jit
def _copy(leaves: list[Any]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]


@jax.jit
def _add(leaves: list[Any], corrections: list[jax.Array]) -> list[jax.Array]:
    return [(x + c).astype(x.dtype) for x, c in zip(leaves, corrections, strict=True)]


def _floating_leaves(params: PyTree) -> tuple[list[Any], str]:
    """The leaves to average, and their names and types as text."""
    leaves, layout = [], []
    for path, leaf in jax.tree.leaves_with_path(params):
        name = jax.tree_util.keystr(path) or "(root)"
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError("Call BackgroundAverage from your Python loop, outside of jit.")
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            raise ValueError(
                f"Leaf {name} spans several processes. Background averaging needs each process "
                "to train its own copy, on jax.local_devices()."
            )
        if is_floating(leaf):
            leaves.append(leaf)
            layout.append(f"{name} {jnp.result_type(leaf)} {jnp.shape(leaf)}")
    if not leaves:
        raise ValueError("params has no floating-point leaf to average.")
    return leaves, "\n".join(layout)


def _fingerprint(topology: Topology | None) -> int | None:
    """Check `topology`, and reduce it to a number that the processes can compare."""
    if topology is None:
        return None
    if not isinstance(topology, Topology):
        raise TypeError(f"topology must be a dj.topology.Topology, got {topology!r}.")
    if not topology.is_doubly_stochastic:
        raise ValueError(
            "topology must be doubly stochastic, or the corrections would move the models' mean."
        )
    if topology.size != jax.process_count():
        raise ValueError(
            f"topology has {topology.size} workers, but each process is one and there are "
            f"{jax.process_count()}. Build it for jax.process_count(), after dj.initialize()."
        )
    checksum = 0
    for step in range(topology.period):
        checksum = zlib.crc32(topology.matrix(step).astype("float32").tobytes(), checksum)
    return checksum

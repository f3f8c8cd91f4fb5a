"""`decentjax launch`: run a job's processes on this node until they finish, fail or are stopped."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import queue
import signal
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from decentjax import _checks
from decentjax.cluster import (
    HEARTBEAT_TIMEOUT,
    JOIN_TIMEOUT,
    LOOPBACK,
    Address,
    for_process,
    seconds,
)
from decentjax.launch import _nodes
from decentjax.launch._cache import private_cache
from decentjax.launch._nodes import SECRET, Link
from decentjax.launch._processes import Cause, Processes, say

GRACE_PERIOD = 30.0
# After a failure there is nothing to save, and the survivors may be stuck in a collective.
_FAILURE_GRACE = 3.0
_CACHE = "JAX_COMPILATION_CACHE_DIR"
_SHORTEST_SECRET = 16
_SIGTERM_STATUS = 128 + signal.SIGTERM


@dataclasses.dataclass(frozen=True)
class Options:
    """The command line of `decentjax launch`, checked."""

    command: Sequence[str]
    module: bool = False
    nproc_per_node: int = 1
    nnodes: int = 1
    node_rank: int | None = None
    coordinator: Address | None = None
    devices_per_process: int | None = None
    max_restarts: int = 0
    join_timeout: float = JOIN_TIMEOUT
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT
    grace_period: float = GRACE_PERIOD
    pin_cores: bool = False
    sched_batch: bool = False

    def __post_init__(self) -> None:
        _checks.integer("-n", self.nproc_per_node)
        _checks.integer("--nnodes", self.nnodes)
        _checks.integer("--max-restarts", self.max_restarts, 0)
        seconds("--join-timeout", self.join_timeout)
        seconds("--heartbeat-timeout", self.heartbeat_timeout)
        _checks.real("--grace-period", self.grace_period, 0)
        if self.devices_per_process is not None:
            _checks.integer("--devices-per-process", self.devices_per_process)
        if self.nnodes > 1 and (self.coordinator is None or self.node_rank is None):
            raise ValueError(
                "With --nnodes above 1, give each node its own --node-rank, from 0, and the same "
                "--coordinator HOST:PORT, an address of node 0."
            )
        if not 0 <= self.node < self.nnodes:
            raise ValueError(
                f"--node-rank must be at least 0 and below --nnodes ({self.nnodes}), "
                f"got {self.node}."
            )
        if (self.pin_cores or self.sched_batch) and sys.platform != "linux":
            raise ValueError("--pin-cores and --sched-batch need Linux.")
        if not self.command:
            raise ValueError("Name the script to run: decentjax launch -n 2 train.py")
        if not self.module and not Path(self.command[0]).exists():
            raise ValueError(
                f"There is no script {self.command[0]!r}. Give the path of a Python file, without "
                "'python' before it, or -m and the name of a module."
            )
        if self.nnodes > 1 and len(os.environ.get(SECRET, "")) < _SHORTEST_SECRET:
            raise ValueError(
                f"With --nnodes above 1, set the variable {SECRET} to the same text on every node, "
                f"of at least {_SHORTEST_SECRET} characters. `openssl rand -hex 16` makes one."
            )

    @property
    def script(self) -> str:
        """What the nodes compare. The same file may lie in another place on each."""
        path = Path(self.command[0])
        if self.module or not path.is_file():
            return path.name
        return f"a file of SHA-256 {hashlib.sha256(path.read_bytes()).hexdigest()[:12]}..."

    @property
    def node(self) -> int:
        return self.node_rank or 0


def launch(options: Options) -> int:
    """Run the job, with its restarts, and return the exit code. Call it from the main thread."""
    with _caught_signals() as signals:
        restarts = 0
        while True:
            attempt = _Attempt(options, restarts, signals)
            try:
                cause = attempt.run()
            except OSError as error:
                say(str(error))
                return 128 + signals[0] if signals else 1
            if cause is None:
                return 0
            detail = f":\n{textwrap.indent(cause.detail, '    ')}" if cause.detail else ""
            say(f"the job ended because {cause.summary}{detail}")
            if cause.requested or signals or attempt.restarts >= options.max_restarts:
                return cause.code
            restarts = attempt.restarts + 1
            say(f"restart {restarts} of {options.max_restarts}")


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """A list that grows by each signal that asks the launcher to stop."""
    caught: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)
    before = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Attempt:
    """One run of the processes, as this node sees it.

    Each cause to end goes to node 0, which passes it on. When every node is `done`, node 0 picks
    the first cause as its `verdict`, so that all launchers exit, or restart, alike.
    """

    def __init__(self, options: Options, restarts: int, signals: list[int]) -> None:
        self.options = options
        self.restarts = restarts
        self._signals = signals
        self._links: dict[int, Link] = {}
        self._causes: list[Cause] = []
        # Before Python 3.13, a SimpleQueue waits for ever if a signal comes as its timeout ends.
        self._events: queue.Queue[tuple[int, str, Any]] = queue.Queue()

    def run(self) -> Cause | None:
        """Return why the job ended early, or None if every process succeeded."""
        with contextlib.ExitStack() as stack:
            coordinator = self._meet(stack)
            for node, link in self._links.items():
                stack.callback(link.close)
                link.listen(self.options.heartbeat_timeout, functools.partial(self._post, node))
            processes = Processes(functools.partial(self._post, self.options.node, "failure"))
            stack.callback(processes.close)
            for local_id in range(self.options.nproc_per_node):
                self._start(processes, local_id, coordinator)
            return self._supervise(processes)

    def _post(self, node: int, kind: str, value: Any) -> None:
        self._events.put((node, kind, value))

    def _signalled(self) -> Cause:
        number = self._signals[0]
        where = f" of node {self.options.node}" if self.options.nnodes > 1 else ""
        summary = f"the launcher{where} received {signal.Signals(number).name}"
        return Cause(128 + number, summary, requested=True)

    def _check_signals(self) -> None:
        if self._signals:
            raise InterruptedError(f"{self._signalled().summary} before the job started")

    def _meet(self, stack: contextlib.ExitStack) -> Address:
        """Wait for the other nodes, and return the address of this attempt's JAX coordinator."""
        options = self.options
        address = options.coordinator or Address(LOOPBACK, 0)
        shared = {
            "--nnodes": options.nnodes,
            "-n": options.nproc_per_node,
            "--devices-per-process": options.devices_per_process,
            "--max-restarts": options.max_restarts,
            "The script": options.script,
        }
        secret = os.fsencode(os.environ.get(SECRET, ""))
        if options.nnodes > 1:
            say(f"node {options.node} of {options.nnodes} is waiting for the others at {address}")
        if options.node > 0:
            hello = {"node": options.node, "restarts": self.restarts, "shared": shared}
            self._links[0], (port, self.restarts) = _nodes.join(
                address, hello, secret, options.join_timeout, self._check_signals
            )
            return address._replace(port=port)
        if options.nnodes > 1:
            self._links, restarts = _nodes.gather(
                address, options.nnodes, shared, secret, options.join_timeout, self._check_signals
            )
            self.restarts = max(self.restarts, restarts)
            address = address._replace(port=0)  # No straggler of an earlier attempt knows it.
        # Linux lets process 0 listen on a port that we hold, and hands it to nobody else meanwhile.
        holder = stack.enter_context(address.bind())
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        self._tell("start", [port, self.restarts])
        return address._replace(port=port)

    def _start(self, processes: Processes, local_id: int, coordinator: Address) -> None:
        options = self.options
        process_id = options.node * options.nproc_per_node + local_id
        env = for_process(
            coordinator=coordinator,
            num_processes=options.nnodes * options.nproc_per_node,
            process_id=process_id,
            local_num_processes=options.nproc_per_node,
            local_process_id=local_id,
            devices_per_process=options.devices_per_process,
            restart_count=self.restarts,
            join_timeout=options.join_timeout,
            heartbeat_timeout=options.heartbeat_timeout,
        )
        # Only process 0 writes there, and GPUs that compile wait for those that needn't.
        if options.nnodes == 1 and _CACHE not in env and (folder := private_cache()):
            env[_CACHE] = str(folder)
        env.pop(SECRET, None)  # A script may well log its environment.
        cores = []
        if options.pin_cores:
            cores = share_of(sorted(os.sched_getaffinity(0)), local_id, options.nproc_per_node)
        processes.start(
            process_id,
            options.command,
            env,
            module=options.module,
            cores=cores,
            sched_batch=options.sched_batch,
        )

    def _supervise(self, processes: Processes) -> Cause | None:
        me = self.options.node
        awaited = set(self._links)  # Node 0 awaits each `done`; the others, its `verdict`.
        signal_seen = done = False
        while awaited or not done:
            if self._signals and not signal_seen:
                signal_seen = True
                self._end(self._signalled(), me, processes)
            if signal_seen and signal.SIGINT in self._signals[1:]:  # A second Ctrl-C.
                return self._signalled()
            if processes.overdue and (killed := processes.kill()) and self._causes[0].requested:
                say(f"the grace period is over; killed process {', '.join(map(str, killed))}")
            # Read before the queue is: then an empty queue means that no failure is still to come.
            finished = processes.finished
            try:
                node, kind, value = self._events.get(timeout=0.05)
            except queue.Empty:
                if finished and not done:
                    done = True
                    if me > 0:
                        self._tell("done", None)
                continue
            if kind == "failure":
                self._end(value, me, processes)
            elif kind == "cause":
                self._end(Cause(**value), node, processes)
            elif kind == "verdict":
                return value and Cause(**value)
            elif kind == "done":
                awaited.discard(node)
            elif kind == "lost" and node in awaited:
                awaited.remove(node)
                summary = f"node {me} lost node {node} ({self._links[node].host}): {value}"
                self._end(Cause(1, summary), node, processes)
        verdict = min(self._causes, key=lambda c: (not c.requested, c.blame), default=None)
        if me == 0:
            self._tell("verdict", verdict and dataclasses.asdict(verdict))
        return verdict

    def _end(self, cause: Cause, source: int, processes: Processes) -> None:
        """Note a cause that came from node `source`, pass it on, and stop our processes."""
        saving = cause.requested or cause.code == _SIGTERM_STATUS
        grace = self.options.grace_period if saving else _FAILURE_GRACE
        if saving and not self._causes:
            say(f"{cause.summary}; the processes have {grace:g} s to stop")
        self._causes.append(cause)
        self._tell("cause", dataclasses.asdict(cause), but=source)
        processes.stop(grace)

    def _tell(self, kind: str, value: Any, but: int | None = None) -> None:
        for node, link in self._links.items():
            if node != but:
                link.send(kind, value)


def share_of(cores: Sequence[int], index: int, count: int) -> list[int]:
    """Equal, adjacent shares of `cores` for `count` processes; one each, in turn, if too few."""
    size = len(cores) // count
    return list(cores[index * size : (index + 1) * size]) or [cores[index % len(cores)]]

"""Do four islands agree, go on and learn, whatever happens to them?

    python -m benchmarks.islands.soak [--faults 100] [--seed 0] [--store directory|s3]

They differ in speed, and train the language model for a number of the run's steps, twice:
undisturbed, and with seeded faults that are spread over the first nine tenths of it and may
overlap. A ledger counts every step that any of them trained. With S3, each process has a network
namespace, which needs root.
"""

import argparse
import collections
import contextlib
import itertools
import json
import logging
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import network, s3

#: Each island's steps are slowed to so many seconds, so that faults overlap little on any machine.
NAMES = {"paris": 0.025, "tokyo": 0.025, "lima": 0.05, "oslo": 0.1}
ROWS, CONTEXT, RATE = 8, 32, 0.004
SETTINGS = {"fragments": 2, "grace": 1.5}
STEPS_A_FAULT = 240
#: A store takes long to restart, so that is one fault in 50.
FAULTS = ("kill", "stop", "cut", "late join", "corrupt", "NaN parameters", "NaN delta")
FAULTS += ("divergence", "SIGTERM", "power cut")
#: Only a hang goes so many seconds without a round.
HANG = 180


def task():
    """The parameters as a list, which is quick to pass; what makes them a model; the text."""
    import jax

    from decentjax import _language as language

    model = language.Transformer(context=CONTEXT, width=48, layers=1, heads=2)
    leaves, structure = jax.tree.flatten(model)
    return (
        leaves,
        structure.unflatten,
        *language.split_windows(language.read_text(), CONTEXT, held_out=4096),
    )


def unplug(store, cut):
    """Make a directory fail while `cut` is set, as one over a network does."""
    from decentjax._buckets import StoreError

    def guarded(method):
        def call(*args, **options):
            if cut.value:
                raise StoreError("The link is cut.")
            return method(*args, **options)

        return call

    for name in ("stamps", "read", "write", "create", "delete"):
        setattr(store, name, guarded(getattr(store, name)))


def identity(stat):
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}"


def note_synced_files(path):
    file, fsync = path.open("a", buffering=1), os.fsync
    os.fsync = lambda fd: (fsync(fd), file.write(identity(os.fstat(fd)) + "\n"))


class Record(logging.Handler):
    def __init__(self, path):
        super().__init__()
        self.file = path.open("w", buffering=1)

    def emit(self, record):
        fields = {key: getattr(record, key, None) for key in ("round", "state", "markers")}
        self.write(text=record.getMessage(), **fields)

    def write(self, **fields):
        print(json.dumps({"time": time.time(), **fields}), file=self.file)


def be_an_island(name, url, steps, path, namespace, cut, rate_factor, trained):
    if namespace:
        network.enter(namespace)
    import jax
    import numpy as np
    import optax

    import decentjax as dj
    from decentjax import _language as language

    jax.config.update("jax_compilation_cache_dir", str(path.parents[1] / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    logger = logging.getLogger("decentjax.islands")
    logger.addHandler(record := Record(path))
    logger.setLevel(logging.INFO)
    note_synced_files(path.parent / "synced")
    (model, whole, rows, _), (tx, _) = task(), language.adamw(RATE, steps)

    @jax.jit
    def step(model, state, batch, factor):
        loss, grads = jax.value_and_grad(lambda x: language.token_losses(whole(x), batch).mean())(
            model
        )
        updates, state = tx.update(grads, state, model)
        return optax.tree.add_scale(model, factor, updates), state, loss

    step(model, state := tx.init(model), rows[:ROWS], 0.0)
    with dj.Island(url, name=name, **SETTINGS) as island, dj.SigtermNotice() as notice:
        if not namespace:
            unplug(island.store, cut)
        try:
            model, state = island.join(model, state=state)
        except OSError:  # The store is away. This island is started again.
            sys.exit(3)
        record.write(joined=island._rounds.island)
        rng = np.random.default_rng(island.seed)
        try:
            while island.steps < steps and not notice.received:
                began = time.monotonic()
                model, state, loss = step(model, state, rng.choice(rows, ROWS), rate_factor.value)
                trained.value += 1
                model, state = island.step(model, ROWS * CONTEXT, state=state, loss=loss)
                time.sleep(max(began + NAMES[name] - time.monotonic(), 0))
            island.finish(model, state=state)
        except FloatingPointError:
            sys.exit(3)
    sys.exit(3 * notice.received)


class Run:
    """Keeps the islands running, as a cluster's scheduler would, and reads what they log."""

    def __init__(self, context, folder, steps, hosts, server):
        self.context, self.folder, self.steps = context, folder, steps
        self.hosts, self.server = hosts, server
        self.url = f"s3://runs/{folder.name}" if server else str(folder / "store")
        self.cuts = {name: context.RawValue("b") for name in NAMES}
        self.processes, self.rate_factors, self.trained, self.files = {}, {}, {}, {}
        self.events, self.rounds, self.later, self.away = [], {}, [], set()
        self.paths, self.ended = {}, {}
        folder.mkdir()

    def start(self, name):
        path = self.folder / f"{len(self.files)}.{name}.jsonl"
        path.touch()
        self.paths[name] = path
        self.files[path], self.trained[path] = path.open(), self.context.RawValue("q")
        self.rate_factors[name] = self.context.RawValue("d", 1.0)
        namespace = self.hosts and self.hosts[name].namespace
        shared = self.cuts[name], self.rate_factors[name], self.trained[path]
        arguments = name, self.url, self.steps, path, namespace, *shared
        self.processes[name] = self.context.Process(target=be_an_island, args=arguments)
        self.processes[name].start()

    def look(self):
        """Returns the share of the steps that is done."""
        for path, file in self.files.items():
            while (line := file.readline()).endswith("\n"):
                self.events.append(event := json.loads(line) | {"path": path})
                if event.get("state"):
                    self.rounds.setdefault(event["round"], event)
            file.seek(file.tell() - len(line.encode()))
        for due in [due for due in self.later if due[0] < time.monotonic()]:
            self.later.remove(due)
            due[1]()
        for name in set(NAMES) - self.away:
            code = self.processes[name].exitcode if name in self.processes else 3
            assert code in (None, 0, 3, -signal.SIGKILL), f"{name} ended with {code}"
            if code:
                self.ended.setdefault(self.paths.get(name), time.time())
                self.start(name)
        markers = (m for e in self.rounds.values() for m in e["markers"] if m["accepted"])
        return max((marker["step"] for marker in markers), default=0) / self.steps

    def cut(self, name, is_cut):
        if self.hosts:
            self.hosts[name].cut() if is_cut else self.hosts[name].mend()
        self.cuts[name].value = is_cut

    def inflict(self, fault, rng):
        """Returns False if it has to wait, since too few islands are well."""
        joined = {event["path"] for event in self.events if "joined" in event}
        well = [n for n in NAMES if n not in self.away and self.paths[n] in joined]
        well = [name for name in well if self.processes[name].exitcode is None]
        if len(well) < 2:
            return False
        name, seconds = rng.choice(well), rng.uniform(0.5, 4)
        process = self.processes[name]

        def until(seconds, undo=lambda: None, names=(name,)):
            self.away.update(names)
            end = time.monotonic() + seconds
            self.later.append((end, lambda: (undo(), self.away.difference_update(names))))

        if fault in ("kill", "late join"):
            process.kill()
            process.join()
            self.ended[self.paths[name]] = time.time()
            until(3 * seconds if fault == "late join" else 0)
        elif fault == "stop":
            os.kill(process.pid, signal.SIGSTOP)
            until(seconds, lambda: process.is_alive() and os.kill(process.pid, signal.SIGCONT))
        elif fault == "cut":
            self.cut(name, True)
            until(seconds, lambda: self.cut(name, False))
        elif fault in ("NaN parameters", "divergence"):
            self.rate_factors[name].value = 1000 if fault == "divergence" else math.nan
            until(1)
        elif fault == "SIGTERM":
            process.terminate()
            until(1)
        elif fault == "power cut":
            return self.cut_power()
        elif fault == "restart of the store" and self.server:
            self.server.kill()
            self.server.start()
        elif fault == "restart of the store":
            for name in well:
                self.cut(name, True)
            until(5, lambda: [self.cut(name, False) for name in well], well)
        else:
            return self.tamper(fault, rng)
        return True

    def cut_power(self):
        """All islands die. A directory loses the contents of each file that wasn't synced."""
        if self.away:
            return False
        for name, process in self.processes.items():
            process.kill()
            process.join()
            self.ended[self.paths[name]] = time.time()
        if not self.server:
            synced = set((self.folder / "synced").read_text().splitlines())
            for path in Path(self.url).rglob("*"):
                if path.is_file() and identity(path.stat()) not in synced:
                    path.write_bytes(b"")
        return True

    def tamper(self, fault, rng):
        from decentjax.islands._log import Entry, Log
        from decentjax.islands._store import Store

        with contextlib.suppress(OSError):
            log = Log(Store(self.url))
            log.store.open(make=False)
            log.describe()
            head = log.listing().head
            if fault == "corrupt":
                times = {
                    f"{folder}/{name}": at.time
                    for folder in ("islands-data", "islands-log")
                    for name, at in log.store.stamps(folder).items()
                    if not name.startswith(("alive", "ask", "left"))
                }
                key = rng.choice(sorted(times, key=times.get)[-12:])
                data = bytearray(log.store.read(key, 2**30) or b" ")
                data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
                log.store.write(key, bytes(data))
                return True
            for round_ in (head, head + 1):
                marker = self.rounds[max(self.rounds)]["markers"][0] | {"island": "1.nan"}
                marker |= {"base": self.rounds[max(self.rounds)]["state"], "compressor": "None"}
                marker["statistics"], turn = {}, (log.run["first"] + round_) % SETTINGS["fragments"]
                nans = b"\xff" * log.run["outer"]["state_bytes"][turn]
                marker["checksum"] = log.write_data(round_, "delta.1.nan", nans)
                log.write(Entry("marker", round_, "1.nan"), **marker)
            return True
        return False

    def train(self, faults, rng):
        inflicted, moved_at, last = [], time.monotonic(), 0
        try:
            while (done := self.look()) < 1 or any(p.is_alive() for p in self.processes.values()):
                if done > last:
                    moved_at, last = time.monotonic(), done
                assert time.monotonic() - moved_at < HANG, "the run hangs"
                count = len(inflicted)
                due = count < len(faults) and done > 0.9 * (length_of(faults[:count]) + 1) / (
                    length_of(faults) + 1
                )
                if due and self.inflict(faults[count], rng):
                    inflicted.append(faults[count])
                time.sleep(0.05)
        finally:
            for process in self.processes.values():
                process.kill()
        assert inflicted == faults, f"the run ended after {len(inflicted)} faults"

    def check(self):
        """Returns the longest time between rounds, the rounds lost, and the share of steps counted.

        A round is lost if it is corrupted, and all who had applied it die before another has.
        """
        seen, lost = collections.defaultdict(list), 0
        for event in sorted(self.events, key=lambda event: event["time"]):
            lost += "fails its checksum, and no snapshot came" in event.get("text", "")
            for other in seen[event["round"]] if event.get("state") else ():
                is_dead = self.ended.get(other["path"], math.inf) < event["time"]
                same = event["state"] == other["state"]
                assert same or (lost and is_dead), f"they disagree: {event} and {other}"
            if event.get("state"):
                seen[event["round"]].append(event)
        assert sorted(self.rounds) == list(range(len(self.rounds)))
        markers = [(r, marker) for r, event in self.rounds.items() for marker in event["markers"]]
        deltas = collections.Counter(
            m["checksum"] for _, m in markers if m["steps"] and m["checksum"]
        )
        assert max(deltas.values()) == 1, "a delta counted twice"
        trained = {e["joined"]: self.trained[e["path"]].value for e in self.events if "joined" in e}
        counted = collections.Counter()
        for round_, marker in markers:
            counted[marker["island"], round_ % SETTINGS["fragments"]] += marker["steps"] * (
                marker["factor"] > 0
            )
        for (island, _), steps in counted.items():
            assert steps <= trained.get(island, 0), f"{island} counted for more than it trained"
        times = [self.rounds[round_]["time"] for round_ in sorted(self.rounds)]
        reached = sum(counted.values()) / SETTINGS["fragments"] / sum(trained.values())
        return max(b - a for a, b in itertools.pairwise(times)), lost, reached

    def loss(self):
        import decentjax as dj
        from decentjax import _language as language

        model, whole, _, held_out = task()
        return language.held_out_loss(whole(dj.load(self.url, model)), held_out)


def length_of(faults):
    """In turns of `STEPS_A_FAULT`. A restart lasts for several, and the next fault waits for it."""
    return len(faults) + 5 * faults.count("restart of the store")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", choices=["directory", "s3"], default="directory")
    parser.add_argument("--folder", type=Path, help="keep the stores and the logs in this new one")
    args = parser.parse_args(argv)
    if args.store == "s3" and (reason := network.unavailable() or s3.unavailable()):
        parser.error(reason)
    rng, faults = random.Random(args.seed), []
    while len(faults) < args.faults:
        faults += rng.sample(FAULTS, len(FAULTS))
    for place in range(2, args.faults, 50):
        faults.insert(place, "restart of the store")
    faults = faults[: args.faults]
    steps = STEPS_A_FAULT * max(length_of(faults), 1)

    with contextlib.ExitStack() as stack:
        folder = args.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        hosts = server = None
        os.environ["JAX_PLATFORMS"] = "cpu"
        if args.store == "s3":
            store, *others = stack.enter_context(network.network(len(NAMES) + 1))
            hosts = dict(zip(NAMES, others, strict=True))
            network.enter(store.namespace)
            os.environ |= s3.environment(store.address)
            server = s3.Server(folder / "server", store.address)
            stack.callback(server.kill)
            time.sleep(s3.WARM_UP / 2)  # The islands take the other half to start.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["decentjax", "decentjax._language"])
        losses = []
        for name, planned in (("undisturbed", []), ("disturbed", faults)):
            run, began = Run(context, folder / name, steps, hosts, server), time.monotonic()
            run.train(planned, rng)
            longest, lost, reached = run.check()
            sizes = [len(event["markers"]) for event in run.rounds.values()]
            losses.append(run.loss())
            print(
                f"{name}: {len(run.rounds)} rounds agree, {lost} lost to corruption, "
                f"{reached:.1%} of the trained steps reached the model, "
                f"{sum(sizes) / len(sizes):.1f} islands a round, {len(run.files)} starts, "
                f"{time.monotonic() - began:.0f} s, at most {longest:.1f} s between rounds, "
                f"held-out loss {losses[-1]:.4f}",
                flush=True,
            )
    print(f"{len(faults)} faults: {dict(collections.Counter(faults))}")
    print(f"The loss differs by {losses[1] / losses[0] - 1:+.1%}.")
    return int(losses[1] > 1.03 * losses[0] or reached < 0.9)


if __name__ == "__main__":
    sys.exit(main())

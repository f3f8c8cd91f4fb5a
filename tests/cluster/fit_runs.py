"""Runs of `fit` with 4 workers that must not depend on the number of processes.

Under the launcher, this module runs them and some failures, and prints what it saw.
"""

import functools
import json
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax

import decentjax as dj
from tests.training.common import UNEQUAL, W0, X, Y, losses

T = dj.topology
GOSSIP = dj.neighbor_average(T.one_peer_exponential(4), optax.sgd(0.05, momentum=0.5))
ADAM_RING = dj.neighbor_average(T.ring(8), optax.adam(0.05))
WIDE_X = np.hstack([X, X**2])


class Losses:
    """So that runs which differ only on the host share a compiled program."""

    reads_only_arguments = True
    __call__ = staticmethod(losses)


LOSSES = Losses()


def fit(workers, tx=GOSSIP, data=(X, Y), params=W0, **options):
    options = {"batch_size": 10, "epochs": 3} | options
    return dj.fit(LOSSES, params, tx, data, workers=workers, **options)


def tracking(workers):
    """Each process loads only its own workers' examples, and not as many as the other."""
    own = [UNEQUAL[rank] for rank in workers.local_ranks]
    rows = np.concatenate(own)
    tx = dj.gradient_tracking(T.ring(4), optax.sgd(0.05))
    shards = [shard - rows[0] for shard in own]
    return fit(workers, tx, (X[rows], Y[rows]), shards=shards, local_data=True)


def bytegrad(workers):
    return fit(workers, optax.chain(dj.bytegrad(local_size=2), optax.sgd(0.05)))


def damper(workers):
    tx = dj.neighbor_average(T.ring(4), optax.chain(optax.sgd(0.05), dj.damping.scale_by_damper()))
    return fit(workers, tx, batch_size=dj.damping.adadamp(4, max_batch_size=20))


def cd_grab(workers):
    return fit(workers, dj.allreduce(optax.sgd(0.05)), order="cd_grab")


def sharded_model(workers, data=(WIDE_X, Y), **options):
    """Eight workers on a 2 x 2 mesh. A process has half of each worker's model."""
    mesh = jax.sharding.Mesh(workers.mesh.devices.reshape(2, 2).T, ("workers", "model"))
    start = jax.device_put(np.zeros(6, np.float32), jax.NamedSharding(mesh, jax.P("model")))
    result = fit(dj.Workers(8, mesh=mesh), ADAM_RING, data, start, **options)
    assert result.worker_params.addressable_data(0).shape == (4, 3)
    assert result.params.addressable_data(0).shape == (3,)
    return result


RUNS = {"gossip": fit} | {
    run.__name__: run for run in (tracking, bytegrad, damper, cd_grab, sharded_model)
}


class Counting:
    """An endless loader with a state."""

    def __init__(self, place):
        self.place, self.reads = place, 0

    def __iter__(self):
        while True:
            rows = np.arange(self.place, self.place + 4) % 53
            self.place, self.reads = self.place + 4, self.reads + 1
            yield X[rows], Y[rows]

    def get_state(self):
        return self.place

    def set_state(self, place):
        self.place = place


def summary(result):
    rows = result.worker_params
    whole = jax.NamedSharding(rows.sharding.mesh, jax.P())
    arrays = {"worker_params": jax.jit(lambda x: x, out_shardings=whole)(rows), **result.history}
    return {name: np.asarray(array).tolist() for name, array in arrays.items()}


def main(folder):
    dj.initialize()
    me, workers, seen = jax.process_index(), dj.Workers(), {}
    for name, run in RUNS.items():
        seen[name] = summary(run(workers))

    def outcome(run=fit, **options):
        try:
            return summary(run(workers, **options))
        except (ValueError, FloatingPointError, SystemExit) as error:
            return f"{type(error).__name__}: {error}"

    def sigterm(when, epoch, _):
        if (me, epoch) == (1, when):
            signal.raise_signal(signal.SIGTERM)

    saving = {"checkpoint_dir": folder / "run", "checkpoint_every": 1000}
    seen["stopped"] = [outcome(callback=functools.partial(sigterm, e), **saving) for e in (1, 3)]
    seen["checkpoints"] = sorted(path.name for path in (folder / "run").iterdir())
    seen["resumed"] = outcome(**saving)

    # Processes that share workers, and differ in how long a call should be and in when to stop.
    with mock.patch("decentjax.training._loop._steps_a_stretch", lambda _: 1 + 3 * me):
        seen["uneven pace"] = outcome(sharded_model)
    seen["shared stopped"] = [
        outcome(
            sharded_model, callback=functools.partial(sigterm, e), checkpoint_dir=folder / "shared"
        )
        for e in (1, 3)
    ]
    seen["shared batches"] = [
        outcome(
            sharded_model, data=lambda _, own=own: ((WIDE_X[i::6], Y[i::6]) for i in own), epochs=1
        )
        for own in ([0, 1], [0, 1 + me], range(1 + me))
    ]

    # Process 0 has three batches and process 1 has two, the last of them short.
    rows = [[range(0, 4), range(4, 8), range(8, 12)], [range(12, 16), range(16, 18)]][me]
    stream = lambda _: ((X[batch], Y[batch]) for batch in rows)  # noqa: E731
    seen["stream"] = outcome(data=stream, batch_size=8, epochs=2, local_data=True)

    # Process 1 alone ends the run. Each process's loader has a place of its own.
    def leave(how, step, _):
        if (me, step) == (1, 2):
            raise how

    def by_steps(how=None, **options):
        loader = Counting(100 * me)
        callback = how and functools.partial(leave, how)
        options |= {"batch_size": 8, "epochs": None, "steps": 4, "log_every": 2, "local_data": True}
        result = outcome(data=loader, callback=callback, **options)
        return result if isinstance(result, str) else [result["worker_params"], loader.reads]

    saving = {"checkpoint_dir": folder / "steps"}
    seen["by steps"] = [by_steps(), by_steps(dj.StopTraining, **saving), by_steps(**saving)]
    seen["left"] = by_steps(SystemExit(0))

    trainer = dj.Trainer(
        lambda params, batch: losses(params["w"] + params["base"], batch),
        dj.allreduce(optax.sgd(0.1)),
        workers=workers,
        trainable={"w": True, "base": False},
        local_data=True,
    )
    state = trainer.init({"w": W0, "base": W0 + 1 + me})
    state, metrics = trainer.step(state, (X[me:12:2], Y[me:12:2]))
    model = jax.tree.map(lambda leaf: leaf.tolist(), trainer.average(state))
    seen["trainer"] = model | trainer.reduce(metrics)

    spoilt = X.copy()
    spoilt[np.array_split(np.random.default_rng(0).permutation(53), 4)[3], 0] = np.nan
    seen["refused"] = [
        outcome(seed=me),
        outcome(checkpoint_dir=None if me else folder / "unused"),
        outcome(data=(X[me:52:2], Y[me:52:2])),
        outcome(data=(spoilt, Y)),
    ]
    seen["rounded"] = outcome(data=(np.nextafter(X, 9) if me else X.astype(float), Y))
    seen["ranks"] = dj.Workers(8).local_ranks
    print("seen", json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

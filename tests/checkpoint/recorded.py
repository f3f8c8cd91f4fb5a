"""What the release c0f79d1 computed and stored in tests/data/released_c0f79d1.zip.

`python -m tests.checkpoint.recorded` wrote the archive, with that release on the path. So this file
uses only that release's public names, and what it asks for must never change.
"""

import concurrent.futures
import functools
import json
import pickle
import shutil
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import decentjax as dj
from tests.checkpoint import released
from tests.checkpoint.released import LAST, SAVED, X, Y, four_workers, waves

ARCHIVE = Path(__file__).parents[1] / "data/released_c0f79d1.zip"
T, M, C, D = dj.topology, dj.mixers, dj.compression, dj.damping
SGD = optax.sgd(0.05, momentum=0.5)
DAMPED = optax.chain(SGD, D.scale_by_damper())
OUTER = optax.sgd(0.7, momentum=0.5)
UNEQUAL = np.split(np.arange(40), [5, 15, 28])


def algorithms():
    """The rules and mixers whose states the older archive lacks."""
    ring, varying = T.ring(4), T.one_peer_exponential(4)
    gossip, labels = M.gossip(ring), {"b": 0, "v": 1, "w": 2}
    parts = {0: None, 1: M.delayed(M.mean(), 2), 2: M.compressed(gossip, C.top_k(0.5))}
    return {
        "delayed": dj.gradient_tracking(M.delayed(gossip, 2), SGD),
        "scheduled": dj.neighbor_average(M.every(gossip, lambda step: 2 + step // 4), SGD),
        "compressed_links": dj.neighbor_average(M.compressed(M.gossip(varying), C.top_k(0.5)), SGD),
        "compressed_mean": dj.neighbor_average(M.compressed(M.mean(), C.top_k(0.5)), SGD),
        "two_level": dj.exact_diffusion(M.hierarchical(M.every(M.mean(), 2), 2), SGD),
        "unreliable": dj.neighbor_average(M.unreliable(gossip, 0.3), SGD),
        "clipped": dj.neighbor_average(M.clipped(ring, 0.1), SGD),
        "partition": dj.neighbor_average(M.partition(parts, labels), SGD),
        "gathered": dj.allreduce(SGD, compressor=C.top_k(0.5), gather=True),
        "random_k": dj.allreduce(SGD, compressor=C.random_k(0.5)),
        "streaming": dj.streaming_diloco(
            SGD, 4, outer=OUTER, fragments=2, delay=2, local_weight=0.5, compressor=C.top_k(0.5)
        ),
        "sparse_loco": dj.sparse_loco(SGD, 3, compressor=C.top_k(0.5)),
        "noloco": dj.noloco(T.random_matchings(4, 3), SGD, 3),
        "demo": dj.decoupled_momentum(0.01, top_k=2),
        "accum_adam": dj.neighbor_average(ring, dj.accum_adam(0.02, every=3)),
        "shared": dj.local_sgd(dj.share_state(optax.adam(0.02), M.every(M.mean(), 4), "nu"), 3),
        "metered": dj.metered(dj.neighbor_average(varying, SGD, every=2)),
    }


def squares(w, batch):
    return (batch[0] @ w - batch[1]) ** 2


def weighted(params, batch):
    errors = batch[0] * params["w"] * params["scale"] - batch[1][:, None]
    return dj.Loss(errors**2, batch[0] > -0.5, {"small": abs(errors) < 1})


def noisy(w, state, batch, key, mask):
    noise = 0.1 * jax.random.normal(key, batch[1].shape)
    return squares(w, (batch[0], batch[1] + noise)), {"seen": state["seen"] + mask.sum()}


def loader(epoch):
    return ((X[i::6] + epoch / 4, Y[i::6]) for i in range(6))


def settings():
    """For each run, the arguments of `fit` that differ from `fit_with`'s."""
    ring, varying = T.ring(4), T.one_peer_exponential(4)
    with_nan = np.where(np.arange(40)[:, None] == 7, np.nan, X)
    tokens = {
        "loss_fn": weighted,
        "params": {"w": np.ones(3), "scale": np.full(3, 0.5)},
        "trainable": {"w": True, "scale": False},
    }
    by_steps = {"epochs": None, "steps": 11, "log_every": 4}
    return {
        "plain": {},
        "short_batch": {"batch_size": 12, "tx": dj.neighbor_average(varying, SGD, every=2)},
        "unequal": {"shards": UNEQUAL, "tx": dj.gradient_tracking(ring, SGD)},
        "microbatches": {"batch_size": 20, "microbatch_size": 2, "seed": 3},
        "tokens": tokens | by_steps | {"shards": UNEQUAL},
        "tokens_local": tokens | {"tx": dj.local_sgd(SGD, 3, outer=OUTER)},
        "state": {"loss_fn": noisy, "model_state": {"seen": 0.0}} | by_steps,
        "window": {"tx": dj.accumulate(dj.allreduce(SGD), 2), "batch_size": 12},
        "dropping": {
            "tx": optax.chain(dj.drop_nonfinite(), dj.allreduce(SGD)),
            "data": (with_nan, Y),
        },
        "loader": {"data": loader, "tx": dj.push_sum(varying, SGD)} | by_steps,
        "loader_tokens": tokens | {"data": loader},
        "geodamp": {
            "batch_size": D.geodamp(4, 2, 1, max_batch_size=6),
            "tx": dj.neighbor_average(ring, DAMPED),
        },
        "adadamp": {"batch_size": D.adadamp(8, max_batch_size=10), "tx": dj.allreduce(DAMPED)},
        "radadamp": tokens | {"batch_size": D.radadamp(8), "tx": dj.allreduce(DAMPED)},
        "grab": {"order": "grab", "epochs": 3},
        "cd_grab": {"order": "cd_grab"} | by_steps,
        "polyak": {"tx": dj.allreduce(optax.polyak_sgd(0.1))},
        "evaluated": {"evaluate": lambda w: {"test_loss": squares(w, (X, Y)).mean()}} | by_steps,
    }


#: Of these runs the archive has step 6, which is inside an epoch and an entry of the history.
CHECKPOINTED = ("tokens", "state", "window", "loader", "loader_tokens", "adadamp", "cd_grab")


def fit_with(name, **more):
    usual = {"loss_fn": squares, "params": np.ones(3), "tx": dj.allreduce(SGD), "data": (X, Y)}
    usual |= {"workers": four_workers(), "batch_size": 8, "epochs": 2}
    return dj.fit(**usual | settings()[name] | more)


def outcome(result):
    history = {name: x for name, x in result.history.items() if "per_second" not in name}
    return history | {"params": released.flat(result.worker_params)}


def resumed_with_more_workers():
    first = fit_with("geodamp", tx=dj.allreduce(DAMPED), workers=dj.Workers(2, jax.devices()[:1]))
    return fit_with("geodamp", tx=dj.allreduce(DAMPED), epochs=4, resume_from=first)


def swept():
    def make_tx(rate):
        return dj.neighbor_average(T.ring(4), optax.sgd(rate), every=2)

    options = {"seeds": 2, "steps": 11, "log_every": 4, "batch_size": 12, "workers": 4}
    grid = {"rate": [0.02, 0.1]}
    return dj.sweep(
        squares, np.ones(3), make_tx, (X, Y), grid=grid, order="grab", **options
    ).history


def trainer_steps(folder):
    """Six steps of a `Trainer`, which go on from the third if that is in `folder`."""
    tokens, tx = settings()["tokens"], dj.local_sgd(SGD, 2, outer=OUTER)
    trainer = dj.Trainer(weighted, tx, workers=four_workers(), trainable=tokens["trainable"])
    state, start = trainer.init(tokens["params"]), 0
    with dj.Checkpoints(folder, trainer.workers) as checkpoints:
        if restored := checkpoints.restore(state):
            state, start = restored.state, restored.step
        for step in range(start, 6):
            state, metrics = trainer.step(state, (X[step::6], Y[step::6]))
            if step == 2:
                checkpoints.save(3, state)
    return trainer.reduce(metrics) | {"params": released.flat(state["params"])}


#: The settings of each stored run of islands. `dj.load` needs no code for the first two.
ISLANDS = {
    "default": {},
    "two_bits": {"compressor": C.blockwise(2), "outer": None},
    "sparse": {"compressor": C.block_top_k(1 / 8, 32, bits=2), "outer": optax.adam(0.1)},
}


def island_steps(folder, settings, name, steps, min_islands=1):
    """The parameters after an island has joined, taken `steps` steps and left unannounced."""
    options = {"name": name, "every": 2, "delay": 0, "fragments": 2, "min_islands": min_islands}
    with dj.Island(folder, **options, **ISLANDS[settings]) as island:
        params = island.join({"v": waves((6, 5), 1.0), "w": waves((9, 16), 2.0)})
        for _ in range(steps):
            moved = jax.tree.map(lambda x: x + waves(x.shape, len(name)) / 8, params)
            params = island.step(moved, len(name))
    return jnp.concat([leaf.ravel() for leaf in jax.tree.leaves(params)])


def estimators():
    from flax import linen, nnx

    from decentjax.sklearn import DampedClassifier, DampedRegressor

    two = {"max_epochs": 1, "random_state": 0, "batch_size": 8, "min_workers": 2, "max_workers": 2}

    def compressed_gossip(n, optimizer):
        return dj.neighbor_average(M.compressed(M.gossip(T.ring(n)), C.top_k(0.5)), optimizer)

    class Normed(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.linear = nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
            self.dropout = nnx.Dropout(0.25, rngs=rngs)

        def __call__(self, x):
            return self.linear(self.dropout(self.norm(x)))

    pair = M.compressed(M.gossip(T.ring(2)), C.top_k(0.5), consensus_rate=0.4)
    mixers = M.partition(
        {
            "bias": M.delayed(M.unreliable(pair, 0.2), 2),
            "kernel": M.hierarchical(M.compressed(M.mean(), C.random_k(0.5)), 2),
            "unused": M.clipped(T.ring(2), 1.0),
        },
        lambda params: jax.tree.map_with_path(lambda path, _: path[-1].key, params),
    )
    named = ("streaming_diloco", "sparse_loco", "gradient_tracking", "top_k")
    return {
        **released.estimators(),
        **{name: DampedRegressor(**two, algorithm=name, optimizer="sgd") for name in named},
        "own_parts": DampedRegressor(
            linen.Dense(1),
            **two,
            optimizer=optax.adamw(0.01),
            algorithm=compressed_gossip,
            order=dj.ordering.grab(20),
        ),
        "built_parts": DampedRegressor(
            linen.Dense(1),
            **two,
            optimizer=dj.accum_adam(0.01, every=2),
            algorithm=functools.partial(
                dj.by_name, "choco", topology=M.every(M.gossip(T.ring(2)), 2), compressor=C.top_k(1)
            ),
        ),
        "built_mixers": DampedRegressor(
            **two, algorithm=functools.partial(dj.by_name, "neighbor_average", topology=mixers)
        ),
        "batch_norm": DampedClassifier(Normed(nnx.Rngs(0)), **two),
    }


def write(folder):
    workers, txs, expected = four_workers(), algorithms(), {}
    state, step = workers.replicate(released.start(txs)), released.stepper(txs)
    for done in range(1, LAST + 1):
        state = step(state)
        if done == SAVED:
            dj.Checkpoints(folder / "algorithms", workers).save(done, state)
    expected["algorithms"] = {name: released.flat(x) for name, x in state["params"].items()}

    expected["fit"] = {name: outcome(fit_with(name)) for name in settings()}
    for name in CHECKPOINTED:
        fit_with(name, checkpoint_dir=folder / name, checkpoint_every=6)
        shutil.rmtree(max((folder / name).iterdir()))
    expected["resized"], expected["sweep"] = outcome(resumed_with_more_workers()), swept()
    expected["trainer"] = trainer_steps(folder / "trainer")

    expected["islands"] = {}
    for name in ISLANDS:
        run = folder / f"islands_{name}"
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(island_steps, run, name, who, 6, 2) for who in ("oslo", "lisbon")]
            stored, _ = (job.result() for job in jobs)
        with tempfile.TemporaryDirectory() as scratch:
            later = island_steps(shutil.copytree(run, f"{scratch}/run"), name, "oslo", 4)
        expected["islands"][name] = [stored, later]

    expected["estimators"] = {}
    for name, estimator in estimators().items():
        targets = released.targets(estimator)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(estimator.fit(X, targets)))
        before = released.predictions(estimator)
        after = released.predictions(estimator.partial_fit(X, targets))
        expected["estimators"][name] = [before, after]
    text = json.dumps(expected, default=lambda array: np.float64(array).round(7).tolist())
    (folder / "expected.json").write_text(text)


if __name__ == "__main__":
    assert not ARCHIVE.exists()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        write(Path(scratch))
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", scratch)

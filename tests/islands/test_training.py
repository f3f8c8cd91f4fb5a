"""Islands under `fit` and `Trainer`, and in several processes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import decentjax as dj
from tests.islands.helpers import PLAIN, Walker, counted, together, until
from tests.processes import start, write_script

X = np.linspace(-1, 1, 64, dtype="f")


def losses(params, x):
    """Its gradient is -x, whatever the parameters."""
    return -params["w"].sum() * x


def test_fit_weighs_by_tokens_and_returns_the_outer_parameters(url):
    def run(name, slope, tokens):
        def loss(params, x):
            return dj.Loss(losses(params, x), weights=jnp.full(len(x), tokens))

        island = dj.Island(url, name=name, every=4, delay=0, min_islands=2, **PLAIN)
        tx, data = dj.allreduce(optax.sgd(1.0)), np.full(16, slope, "f")
        options = {"batch_size": 8, "steps": 10, "log_every": 3, "workers": 1, "island": island}
        return dj.fit(loss, {"w": np.zeros(2)}, tx, data, **options).params["w"]

    a, b = together(functools.partial(run, "a", 1, 3.0), functools.partial(run, "b", 5, 1.0))
    np.testing.assert_allclose([a, b, dj.load(url)["w"]], 10 * (3 * 1 + 1 * 5) / 4, rtol=1e-6)
    assert counted(url, 0) == {"a": 4 * 8 * 3, "b": 4 * 8}


@pytest.mark.slow
def test_a_joiner_goes_on_from_the_runs_step_and_schedule(url):
    def run(steps, tx):
        island = dj.Island(url, name="a", every=2, delay=0, **PLAIN)
        options = {"batch_size": 8, "steps": steps, "workers": 2, "island": island}
        return dj.fit(losses, {"w": np.zeros(2)}, dj.allreduce(tx), np.ones(16), **options)

    run(4, optax.sgd(lambda step: step + 1.0))
    run(7, optax.sgd(lambda step: step + 1.0))
    result = run(9, optax.inject_hyperparams(optax.sgd)(lambda step: step + 1.0))
    assert result.params["w"][0] == sum(range(1, 10)) and result.history["examples"][-1] == 16
    with pytest.warns(UserWarning, match="has done all 5 steps"):
        assert run(5, optax.sgd(1.0)).params["w"][0] == 45


def test_a_slow_island_keeps_up_with_the_runs_schedule_and_ends_with_it(url):
    def wait_for_the_other(step, _):
        if step == 1:
            with Walker(url, "fast", 0.0, every=10, delay=0, grace=0.1) as fast:
                fast.walk(90)
            until(lambda: island._rounds.replica.position.step == 90)

    island = dj.Island(url, name="slow", every=10, **PLAIN)
    options = {"batch_size": 2, "steps": 100, "log_every": 1, "callback": wait_for_the_other}
    tx, start = dj.allreduce(optax.sgd(lambda step: step + 1.0)), {"w": np.zeros(3)}
    result = dj.fit(losses, start, tx, np.ones(2), workers=1, island=island, **options)
    assert result.history["steps"].tolist() == [1, *range(90, 101)]
    assert result.params["w"][0] == sum(range(91, 101)) + 1 + 2  # With its two steps before.


def test_each_island_draws_its_own_order(url):
    def first_batch(name):
        island = dj.Island(f"{url}{name}", name=name, **PLAIN)
        options = {"batch_size": 8, "steps": 1, "workers": 2, "island": island}
        return dj.fit(losses, {"w": np.zeros(1)}, dj.allreduce(optax.sgd(1.0)), X**3, **options)

    assert len({first_batch(name).params["w"].item() for name in "abc"}) == 3


def test_a_loader_is_made_after_the_seed_is_known(url):
    island, seeds = dj.Island(url, **PLAIN), []

    def loader(epoch):
        seeds.append(island.seed)
        return [X[:8], X[8:16]]

    tx = dj.allreduce(optax.sgd(1.0))
    dj.fit(losses, {"w": np.zeros(1)}, tx, loader, batch_size=8, epochs=2, workers=2, island=island)
    assert set(seeds) == {island.seed} != {0}


@pytest.mark.parametrize("compressor", [None, dj.compression.minmax_uint8()], ids=repr)
def test_a_rule_with_an_anchor_does_not_pull_a_merge_back(url, compressor):
    tx = dj.local_sgd(optax.sgd(1.0), 4, outer=optax.sgd(1.0), compressor=compressor)
    trainer, batch = dj.Trainer(losses, tx, workers=2), np.array([0.0, 2.0])
    with dj.Island(url, every=3, delay=0, **PLAIN | {"outer": optax.sgd(2.0)}) as island:
        state = island.join(trainer.init({"w": np.zeros(2)}))
        for _ in range(4):
            state = island.step(trainer.step(state, batch)[0])
    np.testing.assert_allclose(trainer.workers.gather(state["params"]["w"]), 2 * 3 + 1, rtol=1e-6)


@pytest.mark.slow
def test_an_nnx_model_with_a_checkpoint(url, tmp_path):
    def run(steps, seed):
        return dj.fit(
            lambda model, x: (model(x[:, None])[:, 0] - 3 * x) ** 2,
            nnx.Linear(1, 1, rngs=nnx.Rngs(seed)),
            dj.neighbor_average(dj.topology.ring(4), optax.sgd(0.2)),
            X,
            batch_size=16,
            steps=steps,
            workers=4,
            checkpoint_dir=tmp_path / "own",
            island=dj.Island(url, name="a", every=5, delay=1),
        )

    run(40, 0)
    model = run(120, 1).model
    loaded = dj.load(url, nnx.Linear(1, 1, rngs=nnx.Rngs(2)))
    assert model.kernel[0, 0] == loaded.kernel[0, 0] == pytest.approx(3, abs=0.05)


SHARDED = """
import sys, jax, jax.numpy as jnp, numpy as np, optax, decentjax as dj
dj.initialize()
plain = dict(outer=None, compressor=None, fragments=1, grace=300, min_islands=2, every=8)
mesh = jax.make_mesh((2, 2), ("x", "y"))
sharding = jax.NamedSharding(mesh, jax.P("x", "y"))
ramp = jax.make_array_from_callback((2, 2), sharding, np.arange(4.0).reshape(2, 2).__getitem__)
with dj.Island(sys.argv[1], name="pod", delay=0, **plain) as island:
    params = island.join({"w": ramp * 0 - 5})
    print("joined")
    for _ in range(8):
        params = island.step({"w": params["w"] + ramp})
    params = island.finish(params)
assert params["w"].sharding.is_equivalent_to(sharding, 2)
print("own", [shard.data.item() for shard in params["w"].addressable_shards])
island = dj.Island(sys.argv[1], name="pod", **plain | {"min_islands": 1})
losses, tx = lambda p, x: -p["w"].sum() * x, dj.allreduce(optax.sgd(1.0))
start = {"w": np.zeros((2, 2))}
result = dj.fit(losses, start, tx, np.ones(8), batch_size=4, steps=30, island=island)
print("fit", result.params["w"].tolist())
try:
    dj.Island(sys.argv[1]).join({"w": jnp.zeros(3)})
except ValueError as error:
    print("refused", "another model" in str(error))
"""


@pytest.mark.slow
def test_an_island_of_two_processes_with_a_sharded_model(url, tmp_path):
    settings = {"every": 8, "delay": 0, "min_islands": 2, "grace": 300}
    with (
        Walker(url, "laptop", 2.0, {"w": np.ones((2, 2))}, **settings) as a,
        start(write_script(tmp_path, SHARDED), url, n=2, devices=2) as job,
    ):
        job.wait_for("joined", 2)
        a.walk(8).finish()
        assert job.wait() == 0, job.output
    mean = 1 + 8 * (2 + np.arange(4.0).reshape(2, 2)) / 2
    jax.tree.map(np.testing.assert_allclose, a.params, {"w": mean})
    for process in range(2):
        said = dict(re.findall(r"^(own|fit|refused) (.*)", "\n".join(job.lines(process)), re.M))
        fitted = str((mean + 22).tolist())
        assert said == {"own": str(mean[process].tolist()), "fit": fitted, "refused": "True"}

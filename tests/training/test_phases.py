"""Accelerators compile a step for each phase of its rule. Here CPUs pose as them."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import decentjax as dj
from decentjax.collectives import _phases, _wire
from decentjax.workers._compile import compiler_options

m, sgd, N = dj.mixers, optax.sgd(0.1, 0.5), 4
one_peer = dj.topology.one_peer_exponential(N)
#: Each rule, and how many phases it has.
RULES = {
    "allreduce": (dj.allreduce(sgd), 1),
    "one peer": (dj.neighbor_average(one_peer, sgd), 2),
    "one peer, seldom": (dj.neighbor_average(m.every(m.gossip(one_peer), 2), sgd), 3),
    "DiLoCo": (dj.local_sgd(sgd, 3, outer=optax.sgd(0.7, 0.9)), 2),
    "streaming": (dj.streaming_diloco(sgd, 4, outer=sgd, fragments=2, delay=1), 3),
    "tracking": (dj.gradient_tracking(one_peer, sgd), 2),
    "tracking on a ring": (dj.gradient_tracking(dj.topology.ring(N), sgd), 1),
    "ring": (dj.neighbor_average(dj.topology.ring(N), sgd, mode="adapt_with_combine"), 1),
    "top-k": (dj.allreduce(sgd, compressor=dj.compression.top_k(0.5)), 1),
    "fragments that coincide": (dj.streaming_diloco(sgd, 2, outer=sgd, fragments=3), 4),
}
rng = np.random.default_rng(0)
PARAMS = {"a": jnp.ones((4, 2)), "b": jnp.ones((4, 2))}
DATA = rng.normal(size=(9, 8, 4)).astype(np.float32)


def losses(params, x):
    return ((jnp.tanh(x @ params["a"]) - x @ params["b"] - 1) ** 2).sum(-1)


def by_trainer(tx, workers):
    trainer = dj.Trainer(losses, tx, workers=workers)
    state = trainer.init(PARAMS)
    for batch in DATA:
        state, metrics = trainer.step(state, batch)
    return state["params"], metrics


def by_fit(tx, workers):
    run = {"workers": workers, "batch_size": 8, "epochs": 1}
    result = dj.fit(losses, PARAMS, tx, DATA.reshape(-1, 4), **run)
    return result.worker_params, np.array(result.history["bytes_sent"])


def by_own_loop(tx, workers):
    def step(params, state, x):
        grads = jax.grad(lambda params: losses(params, x).mean())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    step, carry = workers.map(dj.overlapped(step)), workers.replicate((PARAMS, tx.init(PARAMS)))
    for batch in DATA.reshape(9, N, 2, 4):
        carry = step(*carry, batch)
    return carry[0]


def by_sharded_trainer(tx, _):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(N, 2), ("workers", "fsdp"))
    return by_trainer(tx, dj.Workers(mesh=mesh))


def assert_same(first, second):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), first, second)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The workers ended far apart")
@pytest.mark.parametrize(
    "name, train, devices",
    [
        *((name, by_trainer, 4) for name in RULES),
        ("one peer, seldom", by_trainer, 2),
        ("streaming", by_fit, 4),
        ("one peer, seldom", by_fit, 2),
        ("streaming", by_own_loop, 4),
        ("one peer", by_own_loop, 2),
        ("DiLoCo", by_sharded_trainer, 4),
        ("ring", by_fit, 2),
        ("ring", by_sharded_trainer, 4),
        ("top-k", by_sharded_trainer, 4),
        ("tracking on a ring", by_fit, 2),
        ("tracking on a ring", by_sharded_trainer, 4),
    ],
)
def test_phases_change_no_result(name, train, devices, monkeypatch):
    (tx, _), workers = RULES[name], dj.Workers(N, jax.devices()[:devices])
    expected = train(tx, workers)
    monkeypatch.setattr(_phases, "on_cpus", lambda: False)
    monkeypatch.setattr(_wire, "SMALL_LEAF_BYTES", 0)  # As in a large model, each goes alone.
    assert_same(train(tx, workers), expected)


@pytest.mark.parametrize("name", RULES)
def test_the_model_is_compiled_once_a_phase(name, monkeypatch):
    monkeypatch.setattr(_phases, "on_cpus", lambda: False)
    tx, phases = RULES[name]
    for overlap, copies in [(True, phases), (False, 1)]:
        trainer = dj.Trainer(losses, tx, workers=dj.Workers(N, jax.devices()[:N]), overlap=overlap)
        program = jax.jit(trainer.step).lower(trainer.init(PARAMS), DATA[0])
        assert program.as_text().count("stablehlo.tanh") == copies


@pytest.mark.parametrize("offset, sums", [(1, 2), (4, 3)])
def test_a_fragments_phase_holds_no_other_unless_they_coincide(offset, sums, monkeypatch):
    monkeypatch.setattr(_phases, "on_cpus", lambda: False)
    mixers = {i: m.every(m.mean(), 4, offset=i * offset) for i in range(2)}
    tx = dj.neighbor_average(m.partition(mixers, {"a": 0, "b": 1}), sgd)
    trainer = dj.Trainer(losses, tx, workers=dj.Workers(N, jax.devices()[:N]))
    program = jax.jit(trainer.step).lower(trainer.init(PARAMS), DATA[0])
    assert program.as_text().count("stablehlo.all_reduce") == sums


@pytest.mark.parametrize("name", ["tracking on a ring", "ring", "DiLoCo"])
@pytest.mark.parametrize("devices", [2, 4])
def test_an_accelerators_order_has_the_same_derivative(name, devices, monkeypatch):
    tx, workers = RULES[name][0], dj.Workers(N, jax.devices()[:devices])

    def three_steps(x):
        state = tx.init(x)
        for _ in range(3):
            updates, state = tx.update(x**2, state, x)
            x += updates
        return x

    def derivative():
        return jax.grad(lambda x: (workers.map(three_steps)(x) ** 2).sum())(jnp.arange(4.0) / 4)

    expected = derivative()
    monkeypatch.setattr(_phases, "on_cpus", lambda: False)
    assert_same(derivative(), expected)


def test_a_callback_runs_once_a_step(monkeypatch):
    monkeypatch.setattr(_phases, "on_cpus", lambda: False)
    calls = []

    def noisy(params, x):
        jax.debug.callback(lambda: calls.append(1))
        return losses(params, x)

    trainer = dj.Trainer(noisy, RULES["one peer"][0], workers=dj.Workers(N, jax.devices()[:N]))
    jax.block_until_ready(trainer.step(trainer.init(PARAMS), DATA[0]))
    jax.effects_barrier()
    assert len(calls) == N


def test_xla_knows_the_options_for_gpus_and_a_users_flags_win(monkeypatch):
    cards = np.array([SimpleNamespace(platform="gpu")] * 2)
    placement = SimpleNamespace(mesh=SimpleNamespace(devices=cards), groups=2)
    options = compiler_options(placement, donates=True)
    assert jax.jit(jnp.negative, compiler_options=options)(1) == -1
    first, *others = options
    monkeypatch.setenv("XLA_FLAGS", f"--{first}=false")
    assert list(compiler_options(placement, donates=True)) == others

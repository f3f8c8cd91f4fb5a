"""The example's transformer on a mesh of 2 workers x 2 FSDP x 2 tensor-parallel devices."""

import collections
import functools
import math
import re

import jax
import numpy as np
import optax
import pytest

import decentjax as dj
from decentjax._language import Transformer, token_losses
from tests.helpers import assert_close, collectives

pytestmark = pytest.mark.slow

ROWS = np.random.default_rng(0).integers(256, size=(4, 2, 4, 9), dtype=np.uint8)
# A large eps: the gradient of the keys' bias is rounding noise, which Adam would blow up.
ADAMW = optax.adamw(0.01, eps=1e-3)
RULES = {
    "gossip": dj.neighbor_average(dj.topology.ring(2), ADAMW),
    "diloco": dj.local_sgd(ADAMW, 2, outer=optax.sgd(0.7, momentum=0.9, nesterov=True)),
}


def new_model():
    return Transformer(context=8, width=16, layers=1, heads=2)


def mean_loss(model, rows):
    return token_losses(model, rows).mean()


@functools.cache
def unsharded(rule):
    """Both workers' parameters after the last step, from a plain `vmap` on one device."""
    tx = RULES[rule]

    def train(batches):
        def step(carry, rows):
            model, state = carry
            updates, state = tx.update(jax.grad(mean_loss)(model, rows), state, model)
            return (optax.apply_updates(model, updates), state), None

        return jax.lax.scan(step, (start, tx.init(start)), batches)[0][0]

    start = new_model()
    return jax.tree.leaves(jax.jit(jax.vmap(train, 1, axis_name="workers"))(ROWS))


@functools.cache
def on_mesh():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2, 2)), ("data", "fsdp", "tp"))
    return dj.Workers(mesh=mesh, axis_name="data", batch_axis="fsdp")


def sharded_model(mesh):
    """Vectors are split over "tp". Matrices are split over both axes, in either order."""

    def place(path, leaf):
        into_width = re.search("tokens|out|down", jax.tree_util.keystr(path))
        spec = ["tp"] if leaf.ndim == 1 else ["fsdp", "tp"][:: -1 if into_width else 1]
        return jax.device_put(leaf, jax.NamedSharding(mesh, jax.P(*spec)))

    return jax.tree.map_with_path(place, new_model())


def share(shape):
    """The entries that a device should hold, of a leaf that one worker has in this shape."""
    return math.prod(shape) // {1: 2, 2: 4}[len(shape)]


def assert_each_device_holds_its_share(state):
    arrays = [leaf for leaf in jax.tree.leaves(state) if leaf.size >= 2 * 16]
    assert len(arrays) >= 3 * len(jax.tree.leaves(new_model()))
    for leaf in arrays:
        assert leaf.addressable_shards[0].data.size == share(leaf.shape[1:])


def assert_only_shards_cross(received, rule):
    """A device swaps its share of the model and of Adam's `nu`, and gathers nothing."""
    assert (+received).keys() <= {"collective-permute", "all-reduce"}
    leaves = jax.tree.leaves(new_model())
    checksums = 3 * len(leaves) if rule == "diloco" else 0  # A mean sends three numbers a leaf.
    assert received.total() == 2 * (sum(share(leaf.shape) for leaf in leaves) + checksums)


def entries_received(fn, *args):
    """By kind of collective. Counters, which are smaller than any share, apart."""
    counts = collections.Counter()
    for kind, results in collectives(fn, *args):
        counts[kind] += sum(size for _, size in results if size >= share((16,)))
    return counts


def trainer_for(tx):
    """A trainer, its first state, and what the collectives of its step receive."""
    workers = on_mesh()
    trainer = dj.Trainer(lambda *args: dj.Loss(token_losses(*args)), tx, workers=workers)
    state = trainer.init(sharded_model(workers.mesh))
    return trainer, state, entries_received(jax.jit(trainer.step), state, ROWS[0].reshape(8, -1))


@functools.cache
def within_a_worker():
    """FSDP and tensor parallelism have collectives of their own, under any rule."""
    return trainer_for(dj.by_name("empty", 2, ADAMW))[2]


@pytest.mark.parametrize("rule", RULES)
def test_a_trainer_matches_the_unsharded_run(rule):
    trainer, state, received = trainer_for(RULES[rule])
    for rows in ROWS:
        state, _ = trainer.step(state, rows.reshape(8, -1))
    assert_close(jax.tree.leaves(state["params"]), unsharded(rule))
    assert_each_device_holds_its_share(state)
    assert_only_shards_cross(received - within_a_worker(), rule)


@pytest.mark.parametrize("rule", RULES)
def test_a_lifted_rule_under_plain_jit_matches_the_unsharded_run(rule):
    workers = on_mesh()
    tx, model = workers.lift(RULES[rule]), workers.replicate(sharded_model(workers.mesh))

    @jax.jit
    def step(model, state, rows):
        grads = jax.vmap(jax.grad(mean_loss), spmd_axis_name="data")(model, rows)
        updates, state = tx.update(grads, state, model)
        return optax.apply_updates(model, updates), state

    state = tx.init(model)
    for rows in ROWS:
        rows = jax.device_put(rows, jax.NamedSharding(workers.mesh, jax.P("data", "fsdp")))
        model, state = jax.block_until_ready(step(model, state, rows))
    assert_close(jax.tree.leaves(model), unsharded(rule))
    assert_each_device_holds_its_share((model, state))
    assert_only_shards_cross(entries_received(jax.jit(tx.update), model, state, model), rule)

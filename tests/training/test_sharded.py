"""`Trainer`, `lift` and `map` with workers that are groups of devices."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import decentjax as dj
from decentjax._language import Transformer, token_losses
from tests.helpers import assert_close, place

P = jax.P
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
_rng = np.random.default_rng(0)
TOKENS = _rng.integers(32, size=(3, 8, 5), dtype=np.int32)
TABLE = {"w": _rng.normal(size=(32, 16)).astype("f") / 4}
INNER = optax.sgd(0.1, momentum=0.9)
RULES = {
    "gossip": dj.neighbor_average(dj.topology.ring(2), INNER),
    "diloco": dj.local_sgd(INNER, 2, outer=optax.sgd(0.7, 0.9, nesterov=True)),
}


def cube(kind):
    mesh = jax.make_mesh((2, 2, 2), ("data", "fsdp", "tp"), (kind,) * 3, devices=jax.devices("cpu"))
    return dj.Workers(mesh=mesh, axis_name="data", batch_axis="fsdp")


def sharded(tree, workers):
    specs = jax.tree.map(lambda x: P("tp", "fsdp") if x.ndim == 2 else P(), tree)
    return jax.tree.map(
        lambda x, s: jax.device_put(x, jax.NamedSharding(workers.mesh, s)), tree, specs
    )


def assert_split(tree):
    """Each device holds a quarter of one worker's matrices."""
    matrices = [leaf for leaf in jax.tree.leaves(tree) if leaf.ndim == 3]
    assert {leaf.size // leaf.addressable_data(0).size for leaf in matrices} == {8}


def _groups(line):
    def numbers(text):
        return [int(n) for n in re.findall(r"\d+", text or "")]

    if found := re.search(r"(?:groups|pairs)=\{(\{.*?\})\}", line):
        return [numbers(group) for group in found[1].split("},")]
    iota = re.search(r"(?:<=|device_ids=\()\[([\d,]+)\](?:T\(([\d,]+)\))?", line)
    ids = np.arange(8)
    if iota:
        ids = ids.reshape(numbers(iota[1])).transpose(numbers(iota[2]) or None)
    if found := re.search(r"groups=\[([\d,]+)\]", line):
        return ids.reshape(numbers(found[1]))
    axes, over = re.search(r"mesh\[(.*?)\].*?\{(.*?)\}", line).groups()
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", axes)}
    over = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", over)]
    ids = np.moveaxis(ids.reshape(*sizes.values()), over, range(len(over)))
    return ids.reshape(math.prod(ids.shape[: len(over)]), -1).T


def between_workers(fn, *args):
    """For each collective between the two workers: its name, size, and whether it always runs."""
    found = []
    for line in jax.jit(fn).lower(*args).compile().as_text().splitlines():
        match = re.search(r"= (.+?) (all-[a-z-]+|collective-permute|reduce-scatter)\(", line)
        if match and any(len({device // 4 for device in group}) > 1 for group in _groups(line)):
            shapes = re.findall(r"\[([\d,]*)\]", match[1])
            size = max(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)
            found.append((match[2], size, "/cond/" not in line))
    return found


def assert_sends_only_shares(sent, rule, largest):
    sent = [message for message in sent if message[1] > 2]  # The usual weight is two numbers.
    assert {name for name, _, _ in sent} == {
        "collective-permute" if rule == "gossip" else "all-reduce"
    }
    assert max(size for _, size, _ in sent) == largest // 4
    assert any(always for _, _, always in sent) == (rule == "gossip")


def train(loss_fn, params, tx, workers):
    trainer = dj.Trainer(loss_fn, tx, workers=workers)
    state = trainer.init(params)
    for batch in TOKENS:
        state, _ = trainer.step(state, batch)
    return trainer, state


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "kind"), [("gossip", EXPLICIT), ("diloco", AUTO)])
def test_a_transformer_on_three_axes_matches_the_unsharded_run(rule, kind):
    def loss_fn(model, rows):
        return dj.Loss(token_losses(model, rows))

    model = Transformer(context=4, width=8, layers=1, heads=2, vocabulary=32)
    tx, workers = RULES[rule], cube(kind)
    expected = train(loss_fn, model, tx, place(2, "one_device"))[1]["params"]
    trainer, state = train(loss_fn, sharded(model, workers), tx, workers)
    assert_close(state["params"], expected)
    assert_split(state)
    assert_sends_only_shares(between_workers(trainer.step, state, TOKENS[0]), rule, 256)

    # The embedding lookup of plain JAX needs Auto axes.
    workers = cube(AUTO)
    graph, params = nnx.split(sharded(model, workers))
    lifted, params = workers.lift(tx), workers.replicate(params)

    @jax.jit
    def step(params, state, rows):
        def loss(params, rows):
            rows = jax.lax.with_sharding_constraint(rows, P("fsdp"))
            return token_losses(nnx.merge(graph, params), rows).mean()

        grads = jax.vmap(jax.grad(loss), spmd_axis_name="data")(params, rows)
        updates, state = lifted.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    with jax.set_mesh(workers.mesh):
        state = jax.jit(lifted.init)(params)
        for rows in TOKENS:
            rows = workers.shard(rows.reshape(2, 4, 5))
            params, state = jax.block_until_ready(step(params, state, rows))
        assert_sends_only_shares(between_workers(step, params, state, rows), rule, 256)
    assert_close(params, expected)
    assert_split((params, state))


def plain_loss(params, rows):
    return jnp.tanh(2 * params["w"][rows]).mean((1, 2))


@pytest.mark.parametrize(
    ("kind", "names_mesh"),
    [
        (EXPLICIT, False),
        *(pytest.param(kind, True, marks=pytest.mark.slow) for kind in (AUTO, EXPLICIT)),
    ],
)
def test_a_model_may_have_types_and_a_shard_map_of_its_own(kind, names_mesh):
    workers, seen = cube(kind), set()

    def loss_fn(params, rows):
        seen.add(jax.typeof(rows).sharding.spec[0])
        x = params["w"].at[rows].get(out_sharding=P("fsdp") if kind == EXPLICIT else None)
        mesh = workers.mesh if names_mesh else None
        specs = {"in_specs": P("fsdp"), "out_specs": P("fsdp")}
        return jnp.tanh(jax.shard_map(lambda x: jax.lax.psum(x, "tp"), mesh=mesh, **specs)(x)).mean(
            (1, 2)
        )

    trainer, state = train(loss_fn, sharded(TABLE, workers), RULES["diloco"], workers)
    expected = train(plain_loss, TABLE, RULES["diloco"], place(2, "one_device"))[1]
    assert_close(state["params"], expected["params"])
    assert_split(state)
    assert seen == {"fsdp" if kind == EXPLICIT else None}
    assert trainer.average(state)["w"].sharding == sharded(TABLE, workers)["w"].sharding
    if not (names_mesh and kind == EXPLICIT):
        assert_sends_only_shares(between_workers(trainer.step, state, TOKENS[0]), "diloco", 512)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_lift_and_map_keep_trees_sharded_as_they_came(kind):
    workers, tx = cube(kind), RULES["diloco"]
    assert workers.mesh.axis_types == (kind,) * 3 and workers.axis_name == "data"
    params, lifted = workers.replicate(sharded(TABLE, workers)), workers.lift(tx)
    state = lifted.init(params)
    assert_split((state, workers.map(tx.init)(params)))
    results = jax.jit(lifted.update)(params, state, params, loss_weight=1.0)
    assert_split(results)
    assert_close(results[0], jax.tree.map(lambda x: -0.1 * np.asarray(x), params))
    for update in (lifted.update, workers.map(tx.update)):
        assert_sends_only_shares(between_workers(update, params, state, params), "diloco", 512)


def test_map_gives_a_function_explicit_axes_and_shared_arguments():
    def product(w, shared):
        return dj.mean(jnp.einsum("ab,ac->bc", w * dj.rank(), shared, out_sharding=P("tp", None)))

    workers = cube(EXPLICIT)
    w = sharded(TABLE, workers)["w"]
    with jax.set_mesh(workers.mesh):
        result = workers.map(product, shared_argnums=1)(workers.replicate(w), w)
    assert result.sharding.spec == P("data", "tp", None)
    assert_close(result, np.stack([TABLE["w"].T @ TABLE["w"] / 2] * 2))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_map_goes_round_what_would_abort_the_compiler(kind):
    def lookup(params, rows):
        rows = jax.lax.with_sharding_constraint(rows, P("fsdp"))
        return dj.mean(jax.grad(lambda params: params["w"][rows].sum())(params))["w"]

    workers = cube(kind)
    params = workers.replicate(sharded(TABLE, workers))
    with pytest.warns(UserWarning, match="can't partition a (gather|scatter).*Workers.lift"):
        counts = workers.map(lookup)(params, TOKENS[:2])
    assert_close(np.asarray(counts)[0, :, 0], np.bincount(TOKENS[:2].ravel(), minlength=32) / 2)
    with pytest.warns(UserWarning, match="can't partition a top_k"):
        largest = workers.map(lambda x: jax.lax.top_k(x["w"].ravel(), 1)[0])(params)
    assert_close(largest, np.full((2, 1), TABLE["w"].max()))

"""What every transformation promises."""

import functools
import importlib
import typing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import assert_close, mapped, place
from tests.transforms.common import pull_to, trajectory

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("cases_*.py"))
    for case in importlib.import_module(f"tests.transforms.{path.stem}").CASES
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)

N, STEPS = 4, 5
_rng = np.random.default_rng(0)
START = _rng.normal(size=(1, 6, 5)).astype(np.float32).repeat(N, 0)
TARGET = _rng.normal(size=(N, 6, 5)).astype(np.float32)


def momentum(rate=0.1):
    return optax.sgd(rate, momentum=0.5)


def train(tx, start, target):
    return trajectory(tx, pull_to, start, target, STEPS)


@functools.cache
def baseline(case):
    return mapped(functools.partial(train, case.make(N, momentum())), N, "vmap")(START, TARGET)


def test_every_transformation_is_in_the_table():
    functions = {name: getattr(dj, name) for name in dj.__all__ if hasattr(dj.transforms, name)}
    exported = {
        name
        for name, function in functions.items()
        if typing.get_type_hints(function).get("return") is optax.GradientTransformationExtraArgs
    }
    # DeMo's signs would turn the rounding of another placement into whole steps.
    assert exported - {"by_name", "rule", "decoupled_momentum"} <= {
        case.name.split()[0] for case in CASES
    }
    assert "allreduce" in exported


@pytest.mark.slow
@every_case
@pytest.mark.parametrize("runner", ["checked", "several_a_device"])
def test_a_scan_gives_the_same_values_however_it_is_placed(case, runner):
    run = mapped(functools.partial(train, case.make(N, momentum())), N, runner)
    assert_close(run(START, TARGET), baseline(case))
    assert np.abs(baseline(case)[:, -1] - START).max() > 0.01


@pytest.mark.slow
@every_case
def test_mixed_trees_keep_their_types_and_trace_once(case):
    tx, workers, traces = case.make(N, momentum()), place(N, "one_a_device"), []
    assert isinstance(tx, optax.GradientTransformationExtraArgs)

    def mixed(x):
        return {"wide": x, "narrow": (x.astype(jnp.bfloat16), None), "scalar": x[..., 0, 0]}

    @workers.map
    def step(params, state, target):
        traces.append(None)
        updates, new_state = tx.update(pull_to(params, target), state, params)
        # An update in bfloat16 could not lead all workers to their mean.
        like = optax.tree.cast(params, "float32") if case.reaches_a_mean else params
        assert jax.tree.map(jnp.result_type, updates) == jax.tree.map(jnp.result_type, like)
        assert jax.tree.map(jax.typeof, new_state) == jax.tree.map(jax.typeof, state)
        return optax.apply_updates(params, updates), new_state

    params = mixed(START[0])
    state = tx.init(params)  # Outside any mapped function, as TrainState.create does it.
    params, state = workers.replicate((params, state))
    for _ in range(STEPS):
        params, state = step(params, state, workers.shard(mixed(TARGET)))
    assert len(traces) == 1
    assert_close(params["wide"], baseline(case)[:, -1])
    error = np.asarray(params["narrow"][0], np.float32) - params["wide"]
    assert np.abs(error).mean() < 0.05


@pytest.mark.slow
@every_case
def test_works_inside_optax_combinators(case):
    def make(rate):
        return case.make(N, momentum(rate))

    parts = {"ours": make(0.1), "theirs": optax.set_to_zero()}
    combined = {
        "chain": optax.chain(optax.identity(), make(0.1), optax.identity()),
        "masked": optax.masked(make(0.1), {"a": True, "b": False}),
        "partition": optax.partition(parts, {"a": "ours", "b": "theirs"}),
        "inject": optax.inject_hyperparams(make)(0.1),
        "nothing": optax.chain(optax.masked(make(0.1), {"a": False, "b": False}), make(0.1)),
    }

    def run(start, target):
        start, target = ({"a": x, "b": x} for x in (start, target))
        return {name: train(tx, start, target)["a"] for name, tx in combined.items()}

    result = mapped(run, N, "one_device")(START, TARGET)
    assert_close(result, dict.fromkeys(combined, baseline(case)))


@pytest.mark.slow
@every_case
def test_one_object_trains_two_models_and_passes_extra_arguments_on(case):
    def scale_by_argument(updates, state, params=None, *, factor, **_):
        return jax.tree.map(lambda u: factor * u, updates), state

    scaled = optax.GradientTransformationExtraArgs(optax.init_empty_state, scale_by_argument)
    tx = case.make(N, optax.chain(momentum(0.4), scaled))

    def run(start, target):
        def step(models, _):
            result = []
            for (x, state), goal in zip(models, (target, [target[0]]), strict=True):
                updates, state = tx.update(pull_to(x, goal), state, x, factor=0.25, unused=1)
                result.append((optax.apply_updates(x, updates), state))
            return result, result[0][0]

        return jax.lax.scan(step, [(x, tx.init(x)) for x in (start, [start[0]])], length=STEPS)[1]

    assert_close(mapped(run, N, "one_device")(START, TARGET), baseline(case))


@pytest.mark.parametrize(
    "case", [case for case in CASES if not case.differs_alone], ids=lambda case: case.name
)
def test_one_worker_equals_the_plain_optimizer(case):
    run = dj.Workers(1).map(functools.partial(train, case.make(1, optax.adam(0.1))))
    assert_close(run(START[:1], TARGET[:1])[0], plain_adam())


@functools.cache
def plain_adam():
    return train(optax.adam(0.1), START[0], TARGET[0])


@every_case
def test_refuses_the_summed_gradient_of_a_replicated_parameter(case):
    tx = case.make(N, momentum())

    def step(x, target):
        grads = jax.grad(lambda x: jnp.sum((x - target[0]) ** 2))(x)
        return tx.update(grads, tx.init(x), x)[0][None]

    mesh = jax.sharding.Mesh(jax.devices()[:N], ("workers",))
    rows = jax.P("workers")
    run = jax.shard_map(step, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
    with pytest.raises(ValueError, match=r"already summed.*pcast"):
        jax.eval_shape(run, START[0], TARGET)


@every_case
def test_optax_can_map_and_read_the_state(case):
    tx = optax.inject_hyperparams(lambda learning_rate: case.make(N, momentum(learning_rate)))(0.1)
    state = tx.init({"w": START[0]})
    if case.name != "auto":  # optax calls init without the shapes that a plan depends on.
        marked = optax.tree_map_params(tx, lambda x: None, state)
        assert all(leaf.shape[-2:] != START[0].shape for leaf in jax.tree.leaves(marked))
    state = optax.tree.set(state, learning_rate=jnp.array(0.5))
    assert optax.tree.get(state, "learning_rate") == 0.5


@every_case
def test_narrow_gradients_do_not_narrow_the_updates(case):
    tx = case.make(N, momentum())

    def step(x):
        return tx.update(x.astype(jnp.float16), tx.init(x), x)[0]

    assert jax.eval_shape(jax.vmap(step, axis_name="workers"), START).dtype == jnp.float32

"""`auto` under `fit`, `Trainer` and `sweep`, in one process."""

import logging

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import decentjax as dj
from decentjax.transforms import Plan
from tests.helpers import assert_close, collectives_of, place
from tests.processes import launch, write_script

pytestmark = pytest.mark.filterwarnings("ignore:The workers ended far apart")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(256, 64)).astype(np.float32)
DATA, START = (X, X @ RNG.normal(size=(64, 64)).astype(np.float32)), np.zeros((64, 64), np.float32)
#: For 4 workers.
EXACT, BITS, ROUNDS, RARER = 24576, 7000, 520, 50


def losses(w, batch):
    return ((batch[0] @ w - batch[1]) ** 2).mean(-1)


def auto(budget):
    return dj.auto(optax.inject_hyperparams(optax.adam)(0.03), bytes_per_step=budget)


def fit(tx, steps, n=4, **options):
    options = {"batch_size": 32, "workers": place(n, "one_device"), "log_every": 6} | options
    return dj.fit(losses, START, tx, DATA, steps=steps, **options)


def plan_of(result):
    return Plan(**result.snapshot.manifest["plans"][0]["plan"])


def test_in_one_process_no_budget_is_the_exact_mean_and_the_log_says_how_to_repeat_it(caplog):
    with caplog.at_level(logging.INFO, "decentjax"):
        result = fit(optax.chain(optax.clip(9.0), dj.auto(optax.sgd(0.5))), 6)
    assert caplog.messages == [f"dj.auto: allreduce(optimizer), as with bytes_per_step={EXACT}"]
    expected = fit(optax.chain(optax.clip(9.0), dj.allreduce(optax.sgd(0.5))), 6)
    assert_close(result.params, expected.params, 0)
    assert result.history["bytes_sent"][-1] == 6 * EXACT


def test_evaluate_sees_the_last_round_but_the_result_has_every_step():
    seen = []
    result = fit(auto(ROUNDS), 7, log_every=1, evaluate=lambda w: seen.append(np.array(w)) or {})
    assert plan_of(result).every == 4
    assert not np.any(seen[:3]) and np.any(seen[3])
    assert_close(seen[4:6], [seen[3]] * 2, 0)
    own = np.asarray(result.worker_params)
    assert_close([seen[6], result.params], [own.mean(0)] * 2)
    distances = result.history["consensus_distance"]
    assert distances[3] < distances[2] / 2  # After a round, only kept unsent progress differs.
    assert distances[6] == pytest.approx(np.linalg.norm(own - own.mean(0)) / 2, rel=0.25)


@pytest.mark.parametrize(("n", "budget"), [(2, RARER), (4, ROUNDS)])
def test_the_result_has_the_unsent_progress_also_right_after_a_round(n, budget):
    result = fit(auto(budget), 16, n=n)
    assert 16 % plan_of(result).every == 0
    assert_close(result.params, np.asarray(result.worker_params).mean(0))


def test_flattened_rounds_give_a_result():
    result = fit(optax.flatten(auto(ROUNDS)), 5)
    assert_close(result.params, np.asarray(result.worker_params).mean(0))


@pytest.mark.parametrize(
    "options", [{"batch_size": dj.damping.noise_scale(32)}, {"order": "cd_grab"}], ids=str
)
def test_what_sends_whole_gradients_beside_a_budget_is_refused(options):
    tx = dj.auto(optax.chain(optax.sgd(0.1), dj.damping.scale_by_damper()), bytes_per_step=ROUNDS)
    with pytest.raises(ValueError, match=f"uncompressed, which auto's bytes_per_step={ROUNDS} "):
        fit(tx, 4, **options)


@pytest.mark.slow
def test_workers_that_go_on_under_another_optimizer_start_alike(tmp_path):
    first = fit(dj.auto(optax.adam(0.03), bytes_per_step=ROUNDS), 6, checkpoint_dir=tmp_path)
    second = fit(dj.auto(optax.adabelief(0.0)), 7, checkpoint_dir=tmp_path, resize=True)
    assert_close(second.worker_params, np.stack([first.params] * 4))


@pytest.mark.slow
def test_a_sweep_of_budgets_gives_fits_runs():
    options = {"steps": 10, "batch_size": 32, "workers": 4, "log_every": 6}
    options["evaluate"] = lambda w: {"norm": (w**2).sum()}
    budgets = [float(EXACT), float(ROUNDS)]
    swept = dj.sweep(losses, START, auto, DATA, grid={"budget": budgets}, seeds=1, **options)
    for i, budget in enumerate(budgets):
        history = dj.fit(losses, START, auto(budget), DATA, **options).history
        for name in ("loss", "norm", "bytes_sent"):
            np.testing.assert_allclose(swept.history[name][i, 0], history[name], rtol=1e-2)
    with pytest.raises(ValueError, match="needs bytes_per_step"):
        dj.sweep(losses, START, auto, DATA, grid={"budget": [None]}, seeds=1, **options)


@pytest.mark.parametrize("budget", [None, pytest.param(ROUNDS, marks=pytest.mark.slow)])
def test_a_resumed_run_keeps_its_plan(tmp_path, budget):
    fit(auto(ROUNDS), 6, checkpoint_dir=tmp_path)
    resumed, whole = fit(auto(budget), 12, checkpoint_dir=tmp_path), fit(auto(ROUNDS), 12)
    stored = {"every": 4, "bits": 2, "one_in": None, "gathers": False, "local_size": 1}
    assert plan_of(resumed) == Plan(**stored, block_size=256)
    assert_close(resumed.worker_params, whole.worker_params, 0)


@pytest.mark.slow
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_resumed_run_takes_each_new_budget(tmp_path, in_memory):
    result, sent = None, 0
    for i, budget in enumerate([ROUNDS, RARER, BITS, EXACT, ROUNDS, EXACT], 1):
        where = {"resume_from": result} if in_memory else {"checkpoint_dir": tmp_path}
        result = fit(auto(budget), 30 * i + 1, **where)
        before, sent = sent, result.history["bytes_sent"][-1]
        assert 0.5 * 30 * budget < sent - before < 1.2 * 30 * budget
        if budget >= BITS:  # Nothing would bring them together later.
            assert np.ptp(np.asarray(result.worker_params), axis=0).max() == 0
    loss = result.history["loss"][::6]
    assert (np.diff(loss) < 0).all()


@pytest.mark.slow
def test_another_number_of_workers_gets_a_plan_of_its_own(tmp_path):
    first = fit(auto(ROUNDS), 30, checkpoint_dir=tmp_path)
    second = fit(auto(ROUNDS), 60, n=2, checkpoint_dir=tmp_path, resize=True)
    assert plan_of(second) == plan_of(fit(auto(ROUNDS), 1, n=2)) != plan_of(first)
    assert second.history["loss"][5] < first.history["loss"][-1]


@pytest.mark.slow
def test_a_trainer_and_a_loop_of_your_own_restore_the_plan(tmp_path):
    workers = place(4, "one_a_device")
    trainer = dj.Trainer(losses, auto(ROUNDS), workers=workers)
    state = trainer.init(START)
    for _ in range(6):
        state, _ = trainer.step(state, DATA)
    with dj.Checkpoints(tmp_path / "a", workers) as saves:
        saves.save(6, state)
        other = dj.Trainer(losses, auto(None), workers=workers)
        restored = saves.restore(other.init(START)).state
    assert restored["optimizer"].plan == state["optimizer"].plan
    with dj.Checkpoints(tmp_path / "b", workers) as saves:
        saves.save(6, [state["params"], state["optimizer"]])
        like = [state["params"], workers.map(auto(EXACT).init)(state["params"])]
        with pytest.raises(ValueError, match='under "params"'):
            saves.restore(like)
    assert_close(other.step(restored, DATA)[0]["params"], trainer.step(state, DATA)[0]["params"], 0)


def test_an_nnx_optimizer_goes_on_under_a_budget_that_has_rounds(tmp_path):
    workers = dj.Workers(4, jax.devices()[:1])

    @workers.map
    def step(state, batch):
        model, optimizer = state["params"], state["optimizer"]
        optimizer.update(model, nnx.grad(lambda m: ((m(batch[0]) - batch[1]) ** 2).mean())(model))
        return state

    for steps, budget in enumerate([EXACT * 2, ROUNDS], 1):
        model = nnx.Sequential(
            nnx.Linear(64, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0, rngs=nnx.Rngs(0))
        )
        tx = dj.auto(optax.sgd(0.1), bytes_per_step=budget, workers=4)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        state = workers.replicate({"params": model, "optimizer": optimizer})
        with dj.Checkpoints(tmp_path, workers) as saves:
            state = restored.state if (restored := saves.restore(state)) else state
            saves.save(steps, step(state, workers.replicate(DATA)))
    expected = nnx.clone(model)
    optimizer = nnx.Optimizer(expected, optax.sgd(0.1), wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(expected, nnx.grad(lambda m: ((m(X) - DATA[1]) ** 2).mean())(expected))
    assert_close(dj.load(tmp_path, model)(X), expected(X), 1e-4)


def test_a_new_plan_keeps_both_of_lookaheads_copies():
    def state_of(budget):
        tx = dj.auto(optax.lookahead(optax.sgd(1.0), 2, 0.5), bytes_per_step=budget, workers=4)
        return tx.init(optax.LookaheadParams.init_synced(START))

    new = state_of(EXACT).with_plan(state_of(ROUNDS).plan, optax.tree.zeros_like)
    assert jax.tree.structure(new.state) == jax.tree.structure(state_of(ROUNDS).state)


@pytest.mark.slow
def test_workers_that_no_longer_share_a_machine_get_a_new_plan(tmp_path):
    script = write_script(
        tmp_path,
        """
        import sys, numpy as np, optax, decentjax as dj
        dj.initialize()
        tx, data = dj.auto(optax.sgd(0.1), bytes_per_step=500), np.ones((12, 4096), "f")
        options = {"batch_size": 12, "workers": 6, "steps": int(sys.argv[1])}
        losses = lambda w, x: x @ w
        result = dj.fit(losses, 0 * data[0], tx, data, checkpoint_dir=sys.argv[2], **options)
        print(result.snapshot.manifest["plans"][0]["plan"]["local_size"])
        """,
    )
    for n in (2, 3):
        assert launch(script, n, tmp_path / "saves", n=n).lines(0)[-1] == str(6 // n)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [jax.P("model"), jax.P(None, "model")], ids=str)
@pytest.mark.parametrize(
    ("n", "plan"),
    [
        (3, Plan(bits=4)),
        (4, Plan(local_size=2)),
        (4, Plan(bits=4, local_size=2)),
        (4, Plan(1, one_in=8, gathers=True, local_size=2)),
        (3, Plan(1, one_in=8)),
    ],
    ids=str,
)
def test_no_plan_gathers_a_sharded_leaf(n, plan, spec):
    mesh = jax.make_mesh((n, 2), ("workers", "model"), devices=jax.devices()[: 2 * n])
    workers, tx = dj.Workers(mesh=mesh), dj.auto(optax.sgd(1.0), bytes_per_step=np.inf)
    start = jax.device_put(np.zeros((256, 512), np.float32), jax.NamedSharding(mesh, spec))
    grads = RNG.normal(size=(n, 256, 512)).astype(np.float32)

    def update(grads, params):
        state = tx.init(params).with_plan(plan, optax.tree.zeros_like)
        return tx.update(grads, state, params)[0]

    lifted = workers.lift(
        optax.GradientTransformation(lambda _: (), lambda g, s, p: (update(g, p), s))
    )
    params = workers.replicate(start)
    arguments = jax.device_put(grads, params.sharding), (), params
    compiled = jax.jit(lifted.update).lower(*arguments).compile()
    largest = max(size for _, results in collectives_of(compiled) for _, size in results)
    assert largest < 0.55 * start.size
    step = np.asarray(compiled(*arguments)[0])[0]
    assert np.corrcoef(step.ravel(), -grads.mean(0).ravel())[0, 1] > (0.3 if plan.one_in else 0.98)


def test_workers_whose_losses_stall_at_different_times_still_count_alike():
    targets = np.repeat(np.float32([0, 0, 0, 4]), 16)
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=3, accumulation_size=16)
    tx = dj.auto(optax.chain(optax.sgd(5.0), plateau), bytes_per_step=200)
    options = {"shards": np.split(np.arange(64), 4), "batch_size": 64, "steps": 800}
    result = dj.fit(
        lambda w, x: ((w - x[:, None]) ** 2).mean(1), np.zeros(512), tx, targets, **options
    )
    np.testing.assert_allclose(result.params, 1, atol=0.1)

"""allreduce, gossip, tracking, the penalty and drop_nonfinite, against known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special

import decentjax as dj
from tests.helpers import PLACEMENTS, assert_close, mapped, place
from tests.transforms.common import (
    bluefog_cases,
    pull_to,
    replay_bluefog,
    torch_optimizer,
    trajectory,
)

T = dj.topology
ATC, AWC = "adapt_then_combine", "adapt_with_combine"


def recorded_topology(case):
    """Our own builder's graph, so that its weights are checked too."""
    communication = case.get("communication", "neighbor")
    if communication != "neighbor":
        return {
            "allreduce": T.complete(4),
            "one_peer": T.one_peer_exponential(4),
            "hierarchical": T.hierarchical(T.ring(2), 2),
        }[communication]
    if case["topology"] == "star" and not case["is_weighted"]:
        return T.from_matrix(case["W"])
    return {"ring": T.ring, "exp2": T.exponential, "star": T.star}[case["topology"]](4)


def recorded_rule(case):
    algorithm = case["algorithm"]
    optimizer = optax.sgd(case["lr"]) if "lr" in case else torch_optimizer(case["optimizer"])
    optimizer = dj.share_state(optimizer, None)
    if algorithm == "gradient_allreduce":
        return dj.allreduce(optimizer)
    if algorithm == "gradient_tracking":
        return dj.gradient_tracking(recorded_topology(case), optimizer)
    return dj.neighbor_average(
        recorded_topology(case),
        optimizer,
        mode=AWC if algorithm == "awc" else ATC,
        every=case.get("num_steps_per_communication", 1),
    )


@pytest.mark.filterwarnings("ignore:.*doesn't preserve the mean")  # BlueFog's uniform star
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_bluefogs_trajectories(placement, x64):
    cases = bluefog_cases("awc", "atc", "gradient_allreduce", "diffusion", "gradient_tracking")
    cases = [case for case in cases if case.get("loop") != "accumulate"]
    assert len(cases) >= 39
    assert_close(*replay_bluefog(cases, recorded_rule, placement), atol=1e-10)


def chain_and_wrapper(rule, optimizer, position):
    parts = (rule(None), optimizer) if position == "before" else (optimizer, rule(None))
    return optax.chain(*parts), rule(optimizer)


def test_a_link_equals_its_wrapper_where_promised_and_not_elsewhere(x64):
    static, varying = T.exponential(5), T.one_peer_exponential(5)
    sgd, momentum, adam = optax.sgd(0.1), optax.sgd(0.1, 0.9), optax.adam(0.1)
    # An int32 count would make the rate a float32, which two programs may round differently.
    decay = optax.linear_schedule(0.1, 0.01, 8)
    adamw = optax.adamw(lambda count: decay(count.astype(float)), weight_decay=0.5)

    def gossip(topology, mode, every=1):
        return lambda inner: dj.neighbor_average(topology, inner, mode=mode, every=every)

    def tracking(topology):
        return lambda inner: dj.gradient_tracking(topology, inner)

    promised = [
        (gossip(static, ATC), adamw, "after"),
        (gossip(static, ATC), sgd, "before"),
        (gossip(static, AWC), adam, "after"),
        (gossip(static, AWC), sgd, "before"),
        (gossip(varying, ATC, 2), adamw, "after"),
        (gossip(varying, AWC, 2), adam, "after"),
        (gossip(varying, ATC, 2), sgd, "before"),
        (gossip(varying, AWC, 2), sgd, "before"),
        (tracking(static), momentum, "after"),
        (tracking(static), sgd, "before"),
        (tracking(varying), sgd, "after"),
        (tracking(varying), sgd, "before"),
    ]
    not_promised = [(gossip(static, ATC), adam, "before"), (gossip(static, AWC), adamw, "after")]

    def gaps(start, target):
        runs = [
            [trajectory(tx, pull_to, start, target, 8) for tx in chain_and_wrapper(*row)]
            for row in promised + not_promised
        ]
        return jnp.stack([jnp.abs(link - wrapper).max() for link, wrapper in runs])

    rng = np.random.default_rng(0)
    start = rng.normal(size=(1, 3)).repeat(5, 0)
    gap = np.max(mapped(gaps, 5, "vmap")(start, rng.normal(size=(5, 3))), 0)
    np.testing.assert_array_less(gap[: len(promised)], 1e-12)
    np.testing.assert_array_less(1e-4, gap[len(promised) :])


@pytest.mark.parametrize("runner", ["checked", "explicit", "pmap", "vmap"])
def test_dense_numpy_on_a_directed_graph_of_odd_size(runner, x64):
    topology, rng = T.exponential(5), np.random.default_rng(1)
    start, target = rng.normal(size=(2, 5, 3))
    rules = {
        "gossip": dj.neighbor_average(topology, optax.sgd(0.1)),
        "tracking": dj.gradient_tracking(topology, optax.sgd(0.1)),
        "penalty": optax.chain(dj.consensus_penalty(topology, 3.0), optax.sgd(0.1)),
    }

    def run(start, target):
        return {name: trajectory(tx, pull_to, start, target, 6)[-1] for name, tx in rules.items()}

    W, x = topology.matrix(), dict.fromkeys(rules, start)
    y = previous = np.zeros_like(start)
    for _ in range(6):
        g = {name: x[name] - target for name in x}
        y, previous = W @ y + g["tracking"] - previous, g["tracking"]
        x = {
            "gossip": W @ (x["gossip"] - 0.1 * g["gossip"]),
            "tracking": W @ x["tracking"] - 0.1 * y,
            "penalty": x["penalty"] - 0.1 * (g["penalty"] + 3 * (np.eye(5) - W) @ x["penalty"]),
        }
    assert_close(mapped(run, 5, runner)(start, target), x, atol=1e-12)


def test_tracking_reaches_the_central_optimum_where_gossip_stalls(x64):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(8, 20, 5))
    labels = np.sign(np.einsum("wed,wd->we", features, rng.normal(size=(8, 5))))
    signed = features * labels[..., None]

    def central_gradient(w):
        rows = signed.reshape(-1, 5)
        return 0.05 * w - scipy.special.expit(-rows @ w) @ rows / len(rows)

    optimum = scipy.optimize.root(central_gradient, np.zeros(5), tol=1e-14).x
    assert np.abs(central_gradient(optimum)).max() < 1e-14

    def loss(w, rows):
        return jax.nn.softplus(-rows @ w).mean() + 0.025 * w @ w

    def run(rows):
        return [
            trajectory(rule(T.ring(8), optax.sgd(0.1)), jax.grad(loss), jnp.zeros(5), rows, 3000)
            for rule in (dj.gradient_tracking, dj.neighbor_average)
        ]

    tracking, gossip = map(np.asarray, mapped(run, 8, "one_device")(signed))
    assert np.abs(tracking[:, -1] - optimum).max() < 1e-10
    assert np.abs(gossip[:, -1] - optimum).max() > 1e-2
    assert np.abs(gossip[:, -1] - gossip[:, -500]).max() < 1e-10


def test_tracking_needs_a_smaller_step_on_a_directed_ring():
    def distance(direction, rate, target):
        tx = dj.gradient_tracking(T.ring(16, direction), optax.sgd(rate))
        return jnp.abs(trajectory(tx, pull_to, 0 * target, target, 3000)[-1] - dj.mean(target))

    def run(target):
        settings = [("both", 0.1), ("forward", 0.1), ("forward", 0.005)]
        return jnp.stack([distance(*setting, target) for setting in settings])

    two_way, directed, slower = np.max(mapped(run, 16, "vmap")(np.sin(np.arange(16.0))), 0)
    assert two_way < 1e-3 and slower < 1e-3
    assert not directed < 1e3


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_local_steps_run_no_exchange(placement):
    """Under vmap, a per-worker counter would turn the branch into a select that runs both."""
    tx, workers = dj.neighbor_average(T.ring(4), optax.sgd(0.1), every=3), place(4, placement)
    step = workers.map(lambda x, state: tx.update(x, state, x))
    text = step.lower(*workers.replicate((jnp.ones(7), tx.init(jnp.ones(7))))).compile().as_text()
    entry = text[text.index("ENTRY") :]
    assert " conditional(" in entry and "collective-permute" not in entry


def test_a_bad_gradient_is_dropped_where_apply_if_finite_spoils_the_mean():
    gossip = dj.neighbor_average(T.ring(4), optax.sgd(1.0))
    grads = np.array([[1, 1], [np.nan, 2], [3, 3], [4, np.inf]], np.float32)

    def run(g):
        x, tx = jnp.zeros(2), optax.chain(dj.drop_nonfinite(), gossip)
        theirs = optax.apply_if_finite(gossip, 5)
        updates, state = tx.update(g, tx.init(x), x)
        return updates, state[0].dropped, theirs.update(g, theirs.init(x), x)[0]

    updates, dropped, theirs = mapped(run, 4, "vmap")(grads)
    assert_close(updates, -T.ring(4).matrix() @ [[1, 1], [0, 0], [3, 3], [0, 0]])
    assert dropped.tolist() == [0, 1, 0, 1]
    assert not np.isfinite(theirs).all()


def test_injected_integers_work_or_name_the_cure():
    def run(make, **options):
        tx = optax.inject_hyperparams(make)(**options)
        return mapped(lambda x: trajectory(tx, pull_to, x, x, 2), 2, "vmap")(np.array([0.0, 2.0]))

    def periodic(every):
        return dj.neighbor_average(T.ring(2), optax.sgd(0.0), every=every)

    assert run(periodic, every=2).tolist() == [[0, 1], [2, 1]]
    with pytest.raises(TypeError, match=r"static_args=\('local_size',\)"):
        run(lambda local_size: dj.allreduce(local_size=local_size), local_size=1)


def test_a_checked_shard_map_accepts_what_is_not_a_summed_gradient():
    twice = optax.chain(dj.allreduce(), dj.allreduce(optax.sgd(1.0)))

    def step(x, target):
        own = jax.lax.pcast(x, "workers", to="varying")
        grads = jax.grad(lambda x: jnp.sum((x - target[0]) ** 2) / 2)(own)
        constant = dj.allreduce().update(np.ones(3), dj.allreduce().init(x))[0]
        return x + twice.update(grads, twice.init(x), x)[0], constant[None]

    mesh, rows = jax.sharding.Mesh(jax.devices()[:4], ("workers",)), jax.P("workers")
    run = jax.shard_map(step, mesh=mesh, in_specs=(jax.P(), rows), out_specs=(jax.P(), rows))
    target = np.arange(12.0).reshape(4, 3)
    assert_close(jax.jit(run)(np.zeros(3), target), (target.mean(0), np.ones((4, 3))))


ROWS_ONLY = T.from_matrix([[0.5, 0.5], [0.25, 0.75]])
COLUMNS_ONLY = T.from_matrix([[0.5, 0.25], [0.5, 0.75]])


def step_of(tx, n=4, x=1.0, with_params=True):
    def step(x):
        return tx.update(x, tx.init(x), x if with_params else None)[0]

    return dj.Workers(n).map(step).lower(np.full(n, x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: step_of(dj.neighbor_average(T.ring(8))), ValueError, "8 workers.*runs 4"),
        (lambda: step_of(dj.allreduce(axis_name="batch")), NameError, "no worker axis.*'batch'"),
        (
            lambda: step_of(dj.neighbor_average(T.ring(4), optax.sgd(1.0)), with_params=False),
            ValueError,
            r"tx.update\(grads, state, params\)",
        ),
        (lambda: step_of(dj.allreduce(), x=1), TypeError, "floating.*optax.masked"),
        (lambda: dj.gradient_tracking(ROWS_ONLY), ValueError, "doubly stochastic.*push_diging"),
        (lambda: dj.neighbor_average(COLUMNS_ONLY), ValueError, "rows sum to 1.*push_sum"),
        (lambda: dj.neighbor_average(np.eye(2)), TypeError, "from_matrix"),
        (lambda: dj.neighbor_average(optax.sgd(1.0), T.ring(2)), TypeError, "must be a Topology"),
        (lambda: dj.neighbor_average(T.ring(2), optax.sgd), TypeError, r"optax.sgd\(0.1\)"),
        (lambda: dj.neighbor_average(T.ring(2), mode="atc"), ValueError, "mode must be one of"),
        (lambda: dj.neighbor_average(T.ring(2), every=0), ValueError, "every must be at least 1"),
        (lambda: dj.neighbor_average(T.ring(2), every=1.5), TypeError, "every must be an integer"),
        (lambda: dj.consensus_penalty(T.ring(2), -1), ValueError, "strength must be at least 0"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("rule", [dj.neighbor_average, dj.consensus_penalty])
@pytest.mark.parametrize(
    ("topology", "message"),
    [(T.from_matrix(np.eye(2)), "disconnected"), (ROWS_ONLY, "doesn't preserve the mean")],
)
def test_doubtful_graphs_get_a_warning_at_the_users_line(rule, topology, message):
    with pytest.warns(UserWarning, match=message) as caught:
        rule(topology)
    assert [warning.filename for warning in caught] == [__file__]

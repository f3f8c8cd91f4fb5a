"""Flax NNX and Linen, in a user's own loop and in `fit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState

import decentjax as dj
from tests.helpers import PLACEMENTS, assert_close, place

N = 4
_rng = np.random.default_rng(0)
X = (_rng.normal(size=(16, 3)) + np.arange(16)[:, None] / 4).astype(np.float32)
Y = _rng.normal(size=(16, 2)).astype(np.float32)
KERNEL = _rng.normal(size=(3, 2)).astype(np.float32)
SHARDS = np.split(np.arange(16), N)
BATCH = (X.reshape(N, 4, 3), Y.reshape(N, 4, 2))
ONE_STEP_AN_EPOCH = {"batch_size": 16, "shards": SHARDS, "order": None}


def linear():
    return nnx.Linear(3, 2, kernel_init=lambda *_: jnp.asarray(KERNEL), rngs=nnx.Rngs(0))


def losses(model, batch):
    return ((model(batch[0]) - batch[1]) ** 2).sum(-1) / 2


def nnx_step(carry, batch, **extra):
    model, optimizer = carry
    optimizer.update(model, nnx.grad(lambda model: losses(model, batch).mean())(model), **extra)
    return model, optimizer


def linen_step(state, batch):
    def loss(params):
        return losses(functools.partial(state.apply_fn, {"params": params}), batch).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def starts(tx):
    model, params = linear(), {"kernel": jnp.asarray(KERNEL), "bias": jnp.zeros(2)}
    state = TrainState.create(apply_fn=nn.Dense(2).apply, params=params, tx=tx)
    return (model, nnx.Optimizer(model, tx, wrt=nnx.Param)), state


def dense_gossip(matrices, rates):
    """The kernel with the bias as a last row, on each worker."""
    w = np.tile(np.vstack([KERNEL, np.zeros(2)]), (N, 1, 1))
    x = np.concatenate([BATCH[0], np.ones((N, 4, 1))], -1)
    for matrix, rate in zip(matrices, rates, strict=True):
        w = np.tensordot(matrix, w - rate * x.mT @ (x @ w - BATCH[1]) / 4, 1)
    return {"kernel": w[:, :3], "bias": w[:, 3]}


def weights(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Param))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_an_own_loop_is_dense_gossip(placement):
    workers, topology = place(N, placement), dj.topology.one_peer_exponential(N)
    traces = []

    @workers.map
    def step(with_nnx, with_linen, batch):
        traces.append(1)
        return nnx_step(with_nnx, batch), linen_step(with_linen, batch)

    both = workers.replicate(starts(dj.neighbor_average(topology, optax.sgd(0.05))))
    for _ in range(3):
        both = step(*both, workers.shard(BATCH))
    (model, optimizer), state = both
    expected = dense_gossip(map(topology.matrix, range(3)), [0.05] * 3)
    assert_close((weights(model), state.params), (expected, expected))
    assert_close(weights(workers.average(model)), jax.tree.map(lambda w: w.mean(0), expected))
    assert optimizer.step[...].tolist() == state.step.tolist() == [3] * N
    assert len(traces) == 1


def test_nnx_optimizer_passes_a_dampers_scale():
    workers, ring = place(N, "one_device"), dj.topology.ring(N)
    tx = dj.neighbor_average(ring, optax.chain(optax.sgd(0.1), dj.damping.scale_by_damper()))
    step = workers.map(functools.partial(nnx_step, lr_scale=0.25))
    model, _ = step(workers.replicate(starts(tx)[0]), BATCH)
    assert_close(weights(model), dense_gossip([ring.matrix()], [0.025]))


def transformations():
    """One of each kind of state."""
    inner, C = optax.sgd(0.05, momentum=0.5), dj.compression
    names = ["exact_diffusion", "push_sum", "push_diging", "win_put", "choco"]
    return {name: dj.by_name(name, N, inner) for name in names} | {
        "diloco": dj.by_name("diloco", N, inner, every=2),
        "qadam": dj.qadam(0.05, warmup_steps=2),
        "quasi_global_momentum": dj.by_name("quasi_global_momentum", N, 0.05),
        "links": optax.chain(
            dj.drop_nonfinite(),
            dj.consensus_penalty(dj.topology.ring(N)),
            dj.gradient_tracking(dj.topology.ring(N)),
            optax.adam(0.05),
        ),
        "accumulate": dj.accumulate(dj.allreduce(inner, compressor=C.power_sgd(1)), 2),
    }


@pytest.mark.slow
def test_every_transformation_gives_flax_what_it_gives_a_dict():
    """`nnx.Optimizer` wraps and unwraps the state, so each kind of state must survive that."""
    workers = place(N, "one_device")

    def three_steps(tx, with_nnx, state, batch):
        def step(carry, _):
            return (nnx_step(carry[0], batch), linen_step(carry[1], batch)), None

        (model, _), state = jax.lax.scan(step, (with_nnx, state), length=3)[0]
        return weights(model), state.params

    for name, tx in transformations().items():
        run = workers.map(functools.partial(three_steps, tx))
        with_nnx, with_dict = workers.gather(run(*workers.replicate(starts(tx)), BATCH))
        assert np.abs(with_dict["kernel"] - KERNEL).max() > 1e-3, name
        assert_close(with_nnx, with_dict)


def test_fit_trains_a_copy_and_reports_each_epoch():
    model, ring, calls = linear(), dj.topology.ring(N), []
    result = dj.fit(
        losses,
        model,
        dj.neighbor_average(ring, optax.sgd(0.05)),
        (X, Y),
        epochs=2,
        evaluate=lambda model: {"bias": model.bias[0]},
        callback=lambda epoch, record: calls.append((epoch, record["bias"])),
        **ONE_STEP_AN_EPOCH,
    )
    first, second = (dense_gossip([ring.matrix()] * k, [0.05] * k) for k in (1, 2))
    assert_close(weights(result.model), jax.tree.map(lambda w: w.mean(0), second))
    biases = [first["bias"][:, 0].mean(), second["bias"][:, 0].mean()]
    assert_close(np.array(calls), np.array([[1, biases[0]], [2, biases[1]]]))
    assert_close(result.history["bias"], np.array(biases))
    assert_close(weights(model), {"kernel": KERNEL, "bias": np.zeros(2)}, atol=0)
    assert result.model_state is None


class Normed(nnx.Module):
    def __init__(self, axis_name=None):
        self.linear = linear()
        self.norm = nnx.BatchNorm(2, momentum=0.5, axis_name=axis_name, rngs=nnx.Rngs(0))

    def __call__(self, x, mask=None):
        return self.norm(self.linear(x), mask=mask)


def normed_step(groups):
    """A step of SGD at rate 0.1 without Flax; each group of rows shares its statistics."""

    def loss(kernel):
        hidden = [X[rows] @ kernel for rows in groups]
        outputs = [(h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-5) for h in hidden]
        return ((jnp.concatenate(outputs) - Y[np.concatenate(groups)]) ** 2).sum(-1).mean() / 2

    hidden = [X[rows] @ KERNEL for rows in groups]
    mean = np.mean([h.mean(0) for h in hidden], 0) / 2
    variance = (1 + np.mean([h.var(0) for h in hidden], 0)) / 2
    return KERNEL - 0.1 * jax.jit(jax.grad(loss))(KERNEL), mean, variance


def normed_weights(model):
    return model.linear.kernel[...], model.norm.mean[...], model.norm.var[...]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_synchronised_statistics_are_those_of_the_whole_batch(placement):
    workers = place(N, placement)
    result = dj.fit(
        losses,
        Normed(workers.axis_name),
        dj.allreduce(optax.sgd(0.1)),
        (X, Y),
        epochs=1,
        workers=workers,
        evaluate=lambda model: {"first": model(X[:1])[0, 0]},
        **ONE_STEP_AN_EPOCH,
    )
    expected = normed_step([np.arange(16)])
    assert_close(normed_weights(result.model), expected)
    kernel, mean, variance = expected
    norm = result.model.norm
    output = (X[0] @ kernel - mean) / np.sqrt(variance + 1e-5) * norm.scale[...] + norm.bias[...]
    assert_close(result.history["first"], output[:1], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("order", [None, "pair_grab"])
def test_local_statistics_leave_out_what_the_mask_marks(order):
    groups = np.split(np.arange(16), [3, 8, 12])

    def masked(model, batch, mask):
        return losses(functools.partial(model, mask=mask[:, None]), batch)

    tx = dj.allreduce(optax.sgd(0.1))
    result = dj.fit(
        masked, Normed(), tx, (X, Y), batch_size=16, epochs=1, shards=groups, order=order
    )
    assert_close(normed_weights(result.model), normed_step(groups), atol=1e-4)


class Kept(nnx.Variable):
    pass


class Recorder(nnx.Module):
    """Keeps the last two masks of two dropout layers with streams, and of one without."""

    def __init__(self):
        self.linear, rngs = linear(), nnx.Rngs(0)
        self.drops = nnx.List([nnx.Dropout(0.5, rngs=rngs) for _ in range(2)] + [nnx.Dropout(0.5)])
        self.masks, self.calls = Kept(jnp.zeros((2, 3, 256))), Kept(jnp.zeros((), jnp.int32))

    def masks_now(self, rngs=None):
        ones = jnp.ones(256)
        return jnp.stack([self.drops[0](ones), self.drops[1](ones), self.drops[2](ones, rngs=rngs)])

    def __call__(self, x, rngs):
        self.masks[...] = jnp.stack([self.masks[1], self.masks_now(rngs) / 2])
        self.calls[...] += 1
        self.inputs = nnx.Intermediate(x)
        return self.linear(x)


def test_dropout_differs_by_worker_step_and_layer_and_survives_a_checkpoint(tmp_path):
    def run(epochs, **options):
        return dj.fit(
            lambda model, batch, rngs: losses(functools.partial(model, rngs=rngs), batch),
            Recorder(),
            dj.allreduce(optax.sgd(0.01)),
            (X, Y),
            epochs=epochs,
            workers=place(N, "one_device"),
            evaluate=lambda model: {"least": model.masks_now().min()},
            **ONE_STEP_AN_EPOCH,
            **options,
        )

    result = run(2)
    shares = np.asarray(result.model.masks[...]).reshape(6, 256)
    # The mean of four independent coins has variance 1/16; of one coin four times, 1/4.
    assert_close(np.cov(shares), np.eye(6) / 16, atol=0.02)
    assert result.model.calls[...] == 2
    assert result.history["least"].tolist() == [1, 1]
    assert not result.model.drops[0].deterministic

    run(1, checkpoint_dir=tmp_path)
    resumed = run(2, checkpoint_dir=tmp_path)
    assert_close((resumed.params, resumed.model_state), (result.params, result.model_state), atol=0)


def test_linen_batch_norm_goes_in_model_state():
    workers = place(N, "several_a_device")
    norm = nn.BatchNorm(use_running_average=False, momentum=0.5, axis_name=workers.axis_name)
    model = nn.Sequential([nn.Dense(2, kernel_init=lambda *_: KERNEL), norm])
    variables = model.init(jax.random.key(0), X)

    def loss_fn(params, state, batch, key, mask):
        outputs, state = model.apply({"params": params, **state}, batch[0], mutable=list(state))
        return ((outputs - batch[1]) ** 2).sum(-1) / 2, state

    result = dj.fit(
        loss_fn,
        variables.pop("params"),
        dj.allreduce(optax.sgd(0.1)),
        (X, Y),
        model_state=variables,
        epochs=1,
        workers=workers,
        **ONE_STEP_AN_EPOCH,
    )
    statistics = result.model_state["batch_stats"]["layers_1"]
    found = result.params["layers_0"]["kernel"], statistics["mean"], statistics["var"]
    assert_close(found, normed_step([np.arange(16)]))


@pytest.mark.parametrize(
    ("loss_fn", "model", "options", "error", "message"),
    [
        (losses, linear, {"model_state": {}}, ValueError, "carries its own state"),
        (losses, lambda: [nnx.BatchNorm(3, rngs=nnx.Rngs(0))], {}, TypeError, "nnx.List"),
        (losses, lambda: dict.fromkeys("ab", linear()), {}, TypeError, "tied weights"),
        (losses, linear, {"trainable": (nnx.Param, nnx.Cache)}, TypeError, "names Cache"),
        (losses, lambda: nnx.Dropout(0.5), {}, ValueError, "no nnx.Param"),
        (lambda model, rngs, batch: 0, linear, {}, TypeError, r"loss_fn\(model, batch, rngs\)"),
        (lambda *args: losses(*args).mean(), linear, {}, ValueError, "Drop the mean"),
    ],
)
def test_fit_refuses(loss_fn, model, options, error, message):
    tx = dj.allreduce(optax.sgd(0.1))
    with pytest.raises(error, match=message):
        dj.fit(loss_fn, model(), tx, (X, Y), epochs=1, **ONE_STEP_AN_EPOCH, **options)


def test_a_mask_that_the_user_has_bound_is_kept():
    def masked(model, batch, mask):
        return (mask * (model(batch[0]) - batch[1]) ** 2).sum(-1)

    loss = functools.partial(masked, mask=np.array([1, 0]))
    result = dj.fit(loss, linear(), optax.sgd(0.1), (X, Y), epochs=1, **ONE_STEP_AN_EPOCH)
    assert_close(result.history["loss"][0], ((X @ KERNEL - Y)[:, 0] ** 2).mean())

"""Check decentjax on the default back end, such as one GPU or TPU, and time a step there.

    make test-accelerator

It needs no network and no pytest. A check that needs a missing package is skipped, and says so.
All is in float32 and under the compiler's default options, as in a user's run.
"""

import functools
import sys
import tempfile
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.testing import assert_allclose, assert_array_equal

import decentjax as dj
from tests.transforms import dense, named
from tests.transforms.common import pull_to, trajectory

C, M, N = dj.compression, dj.mixers, named.N
#: Rounding can tip an entry over to the next of 255 levels.
EIGHT_BITS = ("choco", "bytegrad", "low_precision_decentralized")
RUNS = np.random.default_rng(0).normal(size=(24, 64)).astype(np.float32)
X = np.random.default_rng(1).normal(size=(64, 3)).astype(np.float32)
TIMED = ("empty", "allreduce", "neighbor_average", "gradient_tracking", "streaming_diloco")
TIMED += ("bytegrad", "sparse_loco")


def workers():
    return dj.Workers(N, jax.local_devices()[:1])


def path_of(tx, steps=named.STEPS):
    """Four workers' parameters after each step on unequal quadratics."""
    run = workers().map(lambda *data: trajectory(tx, pull_to, *data, steps))
    return np.asarray(run(named.START, named.TARGET))


def check_rule(name):
    tolerance = 5e-3 if name in EIGHT_BITS else 1e-4
    assert_allclose(path_of(named.named(name)), named.expected(name), atol=tolerance)


def check_accumulate_and_drop_nonfinite():
    tx = optax.chain(dj.drop_nonfinite(), dj.accumulate(dj.allreduce(optax.sgd(0.1)), 2))
    x = named.START - 0.1 * (named.START - named.TARGET.mean(0))
    assert_allclose(path_of(tx, 2), np.stack([named.START, x], 1), atol=1e-5)


def check_share_state():
    shared = dj.share_state(optax.sgd(0.1, momentum=0.5), M.mean(), "trace")
    first = named.START - named.TARGET
    x = named.START - 0.1 * first
    x -= 0.1 * (x - named.TARGET + 0.5 * first.mean(0))
    assert_allclose(path_of(shared, 2)[:, -1], x, atol=1e-5)


def round_trip(compressor):
    """Blocks are runs of 64 entries only in a matrix of few rows, so those compressors get one."""
    key = {"key": jax.random.key(0)} if compressor.needs_key else {}
    run = jax.jit(lambda x: compressor.decode(compressor.encode(x, **key), x))
    return np.reshape(run(RUNS.reshape(3, -1) if compressor.by_blocks else RUNS), RUNS.shape)


def in_levels(x, top):
    scale = np.abs(x).max(1, keepdims=True)
    return np.round(x / scale * top) / top * scale


def projected(x, rank):
    """One power iteration from the largest rows."""
    left = np.linalg.qr(x @ x[np.argsort(-np.abs(x).sum(1))[:rank]].T)[0]
    return left @ left.T @ x


def check_compressor(compressor, expected):
    assert_allclose(round_trip(compressor), expected, atol=1e-4)


def check_two_bits():
    # The best three levels would lose 0.19.
    assert ((round_trip(C.blockwise(2)) - RUNS) ** 2).mean() < 0.14


def check_block_max():
    sets = np.float32(jnp.bfloat16(RUNS[:4].reshape(8, 32)))  # Their lowest bits don't count.
    result = jax.jit(lambda x: C.block_max(8).decode(C.block_max(8).encode(x), x))(sets.ravel())
    assert_array_equal((sets * np.sign(result).reshape(8, 32)).sum(0), np.abs(sets).max(0))


def check_sparse_rounds():
    """What `auto` has sent, and what it still owes, add up to the mean of the steps."""
    tx = dj.auto(optax.sgd(1.0), bytes_per_step=12)

    def run(grads):
        def step(carry, _):
            updates, state = tx.update(grads, carry[1], carry[0])
            return (carry[0] + updates, state), None

        (x, state), _ = jax.lax.scan(step, (0 * grads, tx.init(grads)), length=16)
        return x, optax.tree.get(state, "anchor"), optax.tree.get(state, "residual")

    x, sent, owed = dj.Workers(2, jax.local_devices()[:1]).map(run)(grads := RUNS.reshape(2, -1))
    assert 0 < np.count_nonzero(sent[0]) < sent[0].size / 2
    assert_allclose(x.mean(0) + owed.mean(0), -16 * grads.mean(0), atol=1e-3)


def check_random_k():
    result = round_trip(C.random_k(0.25))
    assert (result != 0).sum() == RUNS.size // 4
    assert_array_equal(result, (result != 0) * RUNS)


def check_qsgd():
    step = np.linalg.norm(RUNS) / 100
    multiples = round_trip(C.qsgd(100, unbiased=True)) / step
    assert_allclose(multiples, multiples.round(), atol=1e-3)
    assert np.abs(multiples - RUNS / step).max() < 1


def fit(steps, **options):
    """Full-batch gradient descent towards the data's mean."""
    tx, options = dj.allreduce(optax.sgd(0.1)), options | {"workers": workers(), "progress": False}
    losses = lambda w, x: ((w - x) ** 2).sum(-1) / 2  # noqa: E731
    return dj.fit(losses, jnp.zeros(3), tx, X, batch_size=64, steps=steps, **options).params


def after(steps):
    return (1 - 0.9**steps) * X.mean(0)


def check_fit():
    assert_allclose(fit(20), after(20), atol=1e-5)


def check_checkpoint():
    import tensorstore  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        fit(7, checkpoint_dir=folder)
        assert_allclose(dj.load(folder), after(7), atol=1e-5)
        assert_allclose(fit(20, checkpoint_dir=folder), after(20), atol=1e-5)


def check_island():
    import obstore  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        island = dj.Island(folder, every=5, delay=0, outer=None, compressor=None)
        assert_allclose(fit(20, island=island), after(20), atol=1e-5)


def time_step(name):
    from decentjax import _language as language

    is_cpu = jax.default_backend() == "cpu"
    width, context, rows, steps = (64, 32, 2, 16) if is_cpu else (1024, 256, 8, 64)
    model = language.Transformer(context=context, width=width, layers=2, heads=width // 64)
    batch = np.random.default_rng(0).integers(256, size=(N * rows, context + 1))
    trainer = dj.Trainer(
        lambda model, rows: language.token_losses(model, rows).mean(-1),
        dj.by_name(name, N, optax.adamw(1e-3)),
        workers=workers(),
    )
    state, first = jax.block_until_ready(trainer.step(trainer.init(model), batch))
    began = time.perf_counter()
    for _ in range(steps):
        state, last = trainer.step(state, batch)
    jax.block_until_ready(state)
    milliseconds = 1e3 * (time.perf_counter() - began) / steps
    assert trainer.reduce(last)["loss"] < trainer.reduce(first)["loss"]
    return (
        f"{milliseconds:.3g} ms for {N} workers, of width {width} and {rows * context} tokens each"
    )


def checks():
    yield from ((name, functools.partial(check_rule, name)) for name in dj.algorithm_names())
    yield "accumulate and drop_nonfinite", check_accumulate_and_drop_nonfinite
    yield "share_state", check_share_state
    for name, compressor, expected in [
        ("bfloat16", C.bfloat16(), RUNS.astype(jnp.bfloat16).astype(np.float32)),
        ("minmax_uint8", C.minmax_uint8(), dense.uint8(RUNS)),
        ("scaled_sign", C.scaled_sign(), dense.sign(RUNS)),
        ("top_k", C.top_k(0.25), dense.top_quarter(RUNS)),
        ("block_top_k", C.block_top_k(0.25, 64), dense.each(dense.top_quarter, RUNS)),
        ("power_sgd", C.power_sgd(2), projected(RUNS, 2)),
        ("blockwise(4)", C.blockwise(4), in_levels(RUNS, 7)),
        ("blockwise(8)", C.blockwise(8), in_levels(RUNS, 127)),
    ]:
        yield f"compression.{name}", functools.partial(check_compressor, compressor, expected)
    yield "compression.blockwise(2)", check_two_bits
    yield "compression.block_max", check_block_max
    yield "auto's sparse rounds", check_sparse_rounds
    yield "compression.random_k", check_random_k
    yield "compression.qsgd", check_qsgd
    yield from (("fit", check_fit), ("a checkpoint", check_checkpoint), ("an island", check_island))
    yield from ((f"a step of {name}", functools.partial(time_step, name)) for name in TIMED)


def main():
    print(f"JAX {jax.__version__} on {jax.local_devices()[0].device_kind}")
    counts = {"passed": 0, "failed": 0, "skipped": 0}
    for name, check in checks():
        try:
            outcome, note = "passed", check()
        except ModuleNotFoundError as missing:
            outcome, note = "skipped", f"it needs the package {missing.name}"
        except Exception:
            outcome, note = "failed", f"\n{traceback.format_exc()}"
        counts[outcome] += 1
        print(f"{outcome:8}{name}{f': {note}' if note else ''}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())

"""What each name of `by_name` means on four workers, in NumPy, around SGD with a rate of 0.1."""

import numpy as np
import optax
import scipy.fft

import decentjax as dj
from tests.transforms.dense import Choco, PowerSGD, TwoPassMean, each, sign, uint8

N, RATE, STEPS = 4, 0.1, 17
_rng = np.random.default_rng(0)
#: The gradient is `x - TARGET`.
START, TARGET = _rng.normal(size=(1, 12, 12)).repeat(N, 0), _rng.normal(size=(N, 12, 12))


def named(name, n=N, **options):
    optimizer = RATE if name in dj.transforms.TAKE_A_RATE else optax.sgd(RATE)
    return dj.by_name(name, n, optimizer, **options)


def hearing(*hops):
    """Equal weights on a worker and on those that are so many ranks behind it."""
    return lambda x, t=0: np.mean([np.roll(x, hop, 0) for hop in (0, *hops)], 0)


alone, ring, exponential, everyone = hearing(), hearing(1, -1), hearing(1, 2), hearing(1, 2, 3)


def one_peer(x, t):
    return hearing(2 ** (t % 2))(x)


def local(x):
    return -RATE * (x - TARGET)


def largest(x, count):
    return np.where(np.abs(x) >= np.sort(np.abs(x), axis=None)[-count], x, 0)


# Each rule yields the parameters after each step.


def stateless(step):
    x = START
    for t in range(STEPS):
        yield (x := step(x, t))


def mean_of_gradients(mean):
    return stateless(lambda x, t: x - RATE * mean(x - TARGET))


def then_mix(mix):
    return stateless(lambda x, t: mix(x + local(x), t))


def with_mix(mix):
    return stateless(lambda x, t: mix(x, t) + local(x))


def tracking(mix, steps_first=False):
    x, y, previous = START, 0 * START, 0
    for _ in range(STEPS):
        y, previous = mix(y) + x - TARGET - previous, x - TARGET
        yield (x := mix(x - RATE * y) if steps_first else mix(x) - RATE * y)


def exact_diffusion():
    x = previous = START
    for _ in range(STEPS):
        corrected, previous = 2 * x + local(x) - previous, x + local(x)
        yield (x := (corrected + ring(corrected)) / 2)


def quasi_global_momentum():
    x, m = START, 0
    for t in range(STEPS):
        new = one_peer(x + local(x) - RATE * 0.9 * m, t)
        m = 0.9 * m + 0.1 * (x - new) / RATE
        yield (x := new)


def outer_loop(rate, momentum, nesterov=False, mix=everyone, first=8):
    x, z, m = START, START, 0
    for t in range(STEPS):
        x = x + local(x)
        if (t + 1 - first) % 8 == 0:
            gap = z - mix(x, t // 8)
            m = momentum * m + gap
            x = z = z - rate * (gap + momentum * m if nesterov else m)
        yield x


def random_pairs(x, t):
    return np.tensordot(dj.topology.random_matchings(N, 16).matrix(t), x, 1)


def sparse_loco():
    # Its two-bit format has tests of its own.
    codec, x, z, error = dj.compression.block_top_k(1 / 32, 4096, bits=2), START, START, 0
    for t in range(STEPS):
        x = x + local(x)
        if t % 8 == 7:
            error = 0.95 * error + z - x
            sent = each(lambda row: codec.decode(codec.encode(row), row), error)
            error, z = error - sent, z - sent.mean(0)
            x = z
        yield x


def choco(compress=uint8, rate=1.0):
    gossip = Choco(ring(np.eye(N)), compress, rate)
    return then_mix(lambda x, t: gossip(x))


def decoupled_momentum():
    x, e = START, 0
    for _ in range(STEPS):
        e = 0.999 * e + RATE * scipy.fft.dctn(x - TARGET, axes=(1, 2), norm="ortho")
        sent = each(lambda row: largest(row, 32), e)
        e, mean = e - sent, sent.sum(0) / np.maximum((sent != 0).sum(0), 1)
        yield (x := x - RATE * np.sign(scipy.fft.idctn(mean, norm="ortho")))


def adam(of_gradients, mix, every):
    """Its moments advance once in `every` steps, on those steps' mean gradient."""
    x, m, v, grads = START, 0, 0, []
    for t in range(STEPS):
        grads.append(g := of_gradients(x - TARGET))
        first = (0.9 * m + 0.1 * g) / (1 - 0.9 ** (t // every + 1))
        second = (0.999 * v + 0.001 * g**2) / (1 - 0.999 ** (t // every + 1))
        if (t + 1) % every == 0:
            g = np.mean(grads[-every:], 0)
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        if (t + 1) % 8 == 0:  # The second moment is shared.
            v = mix(v, t // 8)
        yield (x := mix(x, t) - RATE * first / (np.sqrt(second) + 1e-8))


RULES = {
    "allreduce gradient_allreduce horovod auto": lambda: mean_of_gradients(everyone),
    "parameter_allreduce decentralized hierarchical_neighbor_allreduce": lambda: with_mix(everyone),
    "neighbor_average push_sum": lambda: then_mix(one_peer),
    "gossip_pga": lambda: then_mix(lambda x, t: everyone(x) if t % 8 == 7 else ring(x)),
    "consensus_penalty": lambda: with_mix(lambda x, t: x - RATE * (x - ring(x))),
    "gradient_tracking": lambda: tracking(ring),
    "push_diging": lambda: tracking(exponential, steps_first=True),
    "exact_diffusion": exact_diffusion,
    "quasi_global_momentum": quasi_global_momentum,
    "neighbor_allreduce win_put pull_get": lambda: with_mix(exponential),
    "empty": lambda: with_mix(alone),
    "local_sgd": lambda: outer_loop(1, 0),
    "slowmo": lambda: outer_loop(1, 0.5),
    "diloco": lambda: outer_loop(0.8, 0.5, nesterov=True),
    # The only leaf is the first of two fragments.
    "streaming_diloco": lambda: outer_loop(0.8, 0.5, nesterov=True, first=4),
    "noloco": lambda: outer_loop(0.7, 0.5, mix=random_pairs),
    "sparse_loco": sparse_loco,
    "power_sgd": lambda: mean_of_gradients(PowerSGD(12, 4)),
    "scaled_sign": lambda: choco(sign, 0.3),
    "top_k": lambda: mean_of_gradients(TwoPassMean(lambda chunk: largest(chunk, 2))),
    "bytegrad": lambda: mean_of_gradients(TwoPassMean(uint8, feedback=False)),
    "choco": choco,
    "low_precision_decentralized": lambda: stateless(
        lambda x, t: x + each(uint8, local(x) + ring(x) - x)
    ),
    "decoupled_momentum": decoupled_momentum,
    "qadam": lambda: adam(everyone, alone, 1),  # All of these steps are in its warm-up.
    "accum_adam": lambda: adam(alone, one_peer, 4),
}
RULES = {name: rule for names, rule in RULES.items() for name in names.split()}


def expected(name):
    """The parameters, as [worker, step, ...]."""
    return np.stack(list(RULES[name]()), 1)

import jax
import numpy as np
import optax
import pytest

import decentjax as dj
from tests.helpers import assert_close, bytes_per_worker, place, with_bytes
from tests.transforms.quadratic import heavy_ball, problem, run_all

T = dj.topology
N, SGD = 6, optax.sgd(0.1, 0.5)


def test_in_lockstep_it_is_adapt_with_combine(x64):
    optimizer, rules = optax.adamw(0.1, weight_decay=0.5), {}
    for graph, every in [(T.star(N), 1), (T.base_graph(N), 2)]:
        rules[graph.name, 0] = dj.win_put(graph, optimizer, every=every)
        rules[graph.name, 1] = dj.neighbor_average(
            graph, optimizer, mode="adapt_with_combine", every=every
        )
    ours = run_all(rules, *problem(N), 12)
    for name, _ in rules:
        assert_close(ours[name, 0], ours[name, 1], atol=1e-12)


def replay(graph, links, every, send, delay, steps):
    """`box[i, j]` is worker i's mailbox for worker j."""
    x, target = problem(N)
    box, history, step, result = np.repeat(x[:, None], N, 1), [], heavy_ball(0.1, 0.5), []
    for t in range(steps):
        grads, turn = x - target, t // every
        if (t + 1) % every == 0:
            history.append(x)
            for i, j in zip(*links.matrix(turn).nonzero(), strict=True):
                if send(turn, j):
                    age = delay(turn, j)
                    box[i, j] = history[turn - age][j] if age <= turn else problem(N)[0][j]
            box[range(N), range(N)] = x
            x = np.einsum("ij,ijd->id", graph.matrix(turn), box)
        x = x + step(grads)
        result.append(x)
    return np.array(result)


@pytest.mark.parametrize("placement", ["one_device", "several_a_device"])
def test_missing_and_late_messages(x64, placement):
    rng, grid, directed = np.random.default_rng(0), T.grid(2, 3), T.exponential(N)
    sends, delays = rng.random((5, N)) < 0.6, rng.integers(0, 3, (4, N))
    sends[3] = True
    rules = {
        "tables": dj.win_put(grid, SGD, every=2, send=sends.tolist(), delay=delays),
        "functions": dj.win_put(
            directed,
            SGD,
            send=lambda step, rank: (step + rank) % 4 > 0,
            delay=lambda step, rank: rank - 1,
            max_delay=np.int64(2),
            links=T.one_peer(directed),
        ),
    }
    expected = {
        "tables": replay(
            grid, grid, 2, lambda t, j: sends[t % 5, j], lambda t, j: delays[t % 4, j], 24
        ),
        "functions": replay(
            directed,
            T.one_peer(directed),
            1,
            lambda t, j: (t + j) % 4 > 0,
            lambda t, j: np.clip(j - 1, 0, 2),
            24,
        ),
    }
    assert_close(run_all(rules, *problem(N), 24, placement), expected, atol=1e-12)


def test_links_save_bytes_and_local_steps_send_none():
    graph, x = T.exponential(N), np.ones((N, 100), np.float32)
    rules = [
        dj.win_put(graph, SGD),
        dj.win_put(graph, SGD, links=T.one_peer(graph)),
        dj.win_put(graph, SGD, every=2),
    ]

    def first_step(x):
        return [with_bytes(tx.update)(x, tx.init(x), x)[1] for tx in rules]

    sent = place(N, "one_device").map(first_step)(x)
    assert list(map(bytes_per_worker, sent)) == [1200, 400, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"send": [True] * 3}, ValueError, r"one a worker \(shape \(4,\)\)"),
        ({"send": 0.5}, TypeError, "send must be booleans"),
        ({"send": [0, 1, 2, 3]}, ValueError, "whether it sends"),
        ({"delay": -1}, ValueError, "delay must be at least 0"),
        ({"delay": 1.5}, TypeError, "delay must be integers"),
        ({"delay": 3, "max_delay": 2}, ValueError, "max_delay must be at least 3"),
        ({"delay": lambda step, rank: 1}, ValueError, "pass max_delay"),
        ({"every": 0}, ValueError, "every must be at least 1"),
        ({"links": T.ring(4, "forward")}, ValueError, "worker 1 never writes to worker 0"),
        ({"links": T.complete(4)}, ValueError, "has no mailbox"),
        ({"links": T.ring(5)}, ValueError, "links has 5 workers"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        dj.win_put(T.ring(4), SGD, **options)


def test_a_mailbox_that_is_never_written_is_refused():
    ring = T.ring(4)
    with pytest.raises(ValueError, match="worker 2 never writes to worker 1's"):
        dj.win_put(ring, SGD, send=[True, True, False, True])
    # Worker 0 speaks on even exchanges, and those all go to worker 1.
    halves = [[True] * 4, [False, True, True, True]]
    with pytest.raises(ValueError, match="worker 0 never writes to worker 3's"):
        dj.win_put(ring, SGD, send=halves, links=T.one_peer(ring))
    dj.win_put(ring, SGD, send=[*halves, halves[1]], links=T.one_peer(ring))


def test_an_injected_delay_names_the_cure():
    tx = optax.inject_hyperparams(dj.win_put)(T.ring(4), SGD)
    with pytest.raises(TypeError, match=r"static_args=\('delay',\)"):
        jax.jit(tx.init)(1.0)

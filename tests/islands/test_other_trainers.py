"""The code of docs/other-trainers.md: PyTorch and Keras as islands."""

import functools
import types

import jax
import numpy as np
import optax
import pytest

import decentjax as dj
from decentjax.cli import main
from decentjax.islands._status import status
from tests.islands.helpers import together
from tests.test_manual import OTHER_TRAINERS, python_blocks

pytestmark = pytest.mark.slow
JOINS_AT = 25


def run_page(library, folder):
    """Run the page's first block and that of one library, and return what they define."""
    first, *others = python_blocks(OTHER_TRAINERS)
    assert len(others) == 2, "A new block needs a test."
    (own,) = (block for block in others if f"\nimport {library}\n" in block)
    namespace = {"__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for block in (first, own):
            exec(compile(block, OTHER_TRAINERS, "exec"), namespace)
    return types.SimpleNamespace(**namespace, folder=folder)


@pytest.fixture(scope="module")
def torch_page(tmp_path_factory):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # More only wait for each other, on a busy machine.
    yield run_page("torch", tmp_path_factory.mktemp("torch"))
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def keras_page(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras_home")))
        pytest.importorskip("keras")
    return run_page("keras", tmp_path_factory.mktemp("keras"))


def begin_run(url, params):
    """Leave a run at step `JOINS_AT`, with these parameters."""
    with dj.Island(url) as island:
        params = island.join(params)
        for _ in range(JOINS_AT):
            params = island.step(params)
        island.finish(params)


def weights_of(model):
    return {name: x.detach().numpy().copy() for name, x in model.named_parameters()}


def assert_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_transformers_loads_what_the_pytorch_island_has_learnt(torch_page, tmp_path):
    page, batch = torch_page, torch_page.torch.from_numpy(torch_page.tokens)
    assert main(["export", str(page.folder / "torch-run"), f"{tmp_path}/model.safetensors"]) == 0
    page.config.save_pretrained(tmp_path)
    loaded = page.transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_equal(weights_of(loaded), weights_of(page.llama))
    assert loaded(batch, labels=batch).loss.item() < 0.5 * np.log(page.config.vocab_size)


def test_a_late_pytorch_island_takes_the_runs_model_and_schedule(torch_page, url):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    page, rates, weights = torch_page, [], []
    late = page.transformers.LlamaForCausalLM(page.config)

    def record(optimizer, *_):
        rates.append(optimizer.param_groups[0]["lr"])
        weights.append(weights_of(late))

    begin_run(url, weights_of(page.llama))
    with register_optimizer_step_pre_hook(record), dj.Island(url) as island:
        page.train_torch(late, page.tokens, island)
    assert rates == [float(page.rate(step)) for step in range(JOINS_AT, page.STEPS)]
    assert_equal(weights[0], weights_of(page.llama))


def test_the_keras_island_learns_and_ends_with_the_runs_model(keras_page):
    page = keras_page
    assert int(page.network.optimizer.iterations.numpy()) == page.STEPS
    assert_equal(dj.load(page.folder / "keras-run"), page.network.get_weights())
    assert page.network.evaluate(page.x, page.y, verbose=0) < 0.1 * np.mean(page.y**2)


def test_a_late_keras_island_takes_the_runs_model_and_schedule(keras_page, url):
    """The bias has a gradient of -1, so under SGD it ends as its start plus the rates used."""
    page, keras = keras_page, keras_page.keras
    late = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    late.compile(keras.optimizers.SGD(7.0), lambda _, predicted: -predicted)
    begin_run(url, [np.ones((4, 1), "f"), np.full(1, 0.5, "f")])
    with dj.Island(url, compressor=None) as island:
        callback = page.OnIsland(island, 16)
        late.fit(0 * page.x[:64], page.y[:64], 16, epochs=1000, verbose=0, callbacks=[callback])
    rates = [page.rate(step) for step in range(JOINS_AT, page.STEPS)]
    assert int(late.optimizer.iterations.numpy()) == len(rates)
    np.testing.assert_allclose(late.get_weights()[1], 0.5 + sum(rates), atol=1e-6)


def test_a_keras_island_obeys_another_callback_and_leaves_a_finished_run_alone(keras_page, url):
    page, keras = keras_page, keras_page.keras
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    network.compile(keras.optimizers.SGD(), "mse")

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training |= batch == 3

    def train(*callbacks):
        with dj.Island(url) as island:
            callbacks = [*callbacks, page.OnIsland(island, 16)]
            network.fit(page.x, page.y, 16, epochs=1000, verbose=0, callbacks=callbacks)
        return island.steps

    assert (train(Stop()), train()) == (4, page.STEPS)
    finished = dj.load(url)
    assert train() == page.STEPS
    assert_equal([dj.load(url), network.get_weights()], [finished, finished])


def test_a_pytorch_island_and_a_jax_island_train_one_model(torch_page, url):
    """Each has half of the vocabulary, so the loss on both halves falls only if both count."""
    page, torch = torch_page, torch_page.torch

    class Bigrams(torch.nn.Module):
        device = "cpu"

        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(16, 32), torch.nn.Linear(32, 16)

        def forward(self, rows, labels):
            logits = self.head(self.embed(rows[:, :-1])).transpose(1, 2)
            loss = torch.nn.functional.cross_entropy(logits, labels[:, 1:])
            return types.SimpleNamespace(loss=loss)

    def token_losses(w, rows):
        logits = w["embed.weight"][rows[:, :-1]] @ w["head.weight"].T + w["head.bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:])

    joining = functools.partial(dj.Island, url, every=4, delay=1, min_islands=2, grace=60)

    def in_torch():
        with joining(name="torch") as island:
            page.train_torch(model, halves[0], island)
        return weights_of(model)

    def in_jax():
        losses = lambda w, rows: dj.Loss(token_losses(w, rows))  # noqa: E731
        options = {"batch_size": 8, "steps": page.STEPS, "workers": 1, "progress": False}
        tx, island = optax.adamw(page.rate), joining(name="jax")
        return dj.fit(losses, start, tx, halves[1], island=island, **options).params

    torch.manual_seed(0)
    model, start, halves = Bigrams(), weights_of(Bigrams()), [page.tokens % 8, page.tokens % 8 + 8]
    first = weights_of(model)
    of_torch, of_jax = together(in_torch, in_jax)
    assert_equal(of_torch, of_jax)
    assert_equal(dj.load(url), of_jax)
    shares = {island["name"]: island["share"] for island in status(url)["islands"]}
    assert shares == pytest.approx({"torch": 0.5, "jax": 0.5}, abs=0.1)
    for rows in halves:
        before = min(token_losses(weights, rows).mean() for weights in (first, start))
        assert token_losses(of_jax, rows).mean() < 0.5 * before

"""One host's side of the race in language.py. Each side imports only its own framework."""

import contextlib
import itertools
import json
import sys

import numpy as np

from benchmarks import torchft_peer, transformer

#: The model is scored after every so many steps, from the second number on. No run is done sooner.
CHECK_EVERY, FIRST_PAUSE = 40, 760


def jax_side(stack, method, settings, weights, addresses, rank):
    import jax
    import optax

    import decentjax as dj
    from decentjax import _language as language

    def losses(model, rows):
        return language.token_losses(model, rows).mean(-1)

    tx, island = transformer.jax_adamw(settings["rate"]), None
    if method == "island":
        island = stack.enter_context(dj.Island(settings["store"]))
    else:
        dj.initialize(coordinator=f"{addresses[0]}:29500", num_processes=2, process_id=rank)
        tx = dj.by_name(method, 2, tx)
    trainer, model = dj.Trainer(losses, tx, local_data=True), transformer.jax_model(weights)
    state = trainer.init(model)
    state = island.join(state) if island else state

    def train(batches):
        nonlocal state
        for rows in batches:
            state, metrics = trainer.step(state, rows)
            state = island.step(state, rows.size, loss=metrics["loss"]) if island else state
        jax.block_until_ready(state)

    def score(rows):
        shared = island.shared(state)["params"] if island else optax.tree.get(state, "anchor")
        params = state["params"] if shared is None else shared
        leaves = [np.array(x.addressable_data(0))[0] for x in jax.tree.leaves(params)]
        return language.held_out_loss(jax.tree.unflatten(jax.tree.structure(model), leaves), rows)

    return train, score


def torch_side(stack, method, settings, weights, addresses, rank):
    import torch

    settings = dict(settings)
    plain = model = transformer.torch_model(weights)
    inner = transformer.torch_adamw(model.parameters(), settings.pop("rate"))
    schedule, shared = transformer.torch_warm_up(inner), None
    if method == "torchft":
        ends = addresses[rank], addresses[0]
        diloco = stack.enter_context(torchft_peer.diloco(model, inner, *ends, **settings))
        shared = torchft_peer.shared_parameters(model, diloco)
    else:
        from benchmarks.speed import peers

        peers.join(f"tcp://{addresses[0]}:29500", rank, 2)
        model, inner = peers.ddp(model, inner, **settings)

    def train(batches):
        for rows in batches:
            model(rows).backward()
            for call in (inner.step, schedule.step, inner.zero_grad):
                call()

    @torch.no_grad()
    def score(rows):
        """The better of this host's model, and the one that the hosts last agreed on."""
        models = filter(lambda x: x is not None, [{}, shared])
        return min(torch.func.functional_call(plain, x, (rows,)).item() for x in models)

    return train, score


def main(folder, method, settings, addresses, rank, seed):
    """It says when it reaches each mark. At those that are scored, it pauses and gives its loss."""
    rows, held_out, weights = transformer.load(folder, rank)
    side = torch_side if method in ("torchft", "DDP") else jax_side
    with contextlib.ExitStack() as stack:
        train, score = side(stack, method, settings, weights, addresses, rank)
        stream, done = transformer.batches(rows, [seed, rank]), 0
        for steps in marks():
            train(itertools.islice(stream, steps - done))
            print("> reached", flush=True)
            if (done := steps) >= FIRST_PAUSE:
                input()
                print(">", score(held_out), flush=True)
                input()


def marks():
    return itertools.chain([1, CHECK_EVERY], itertools.count(FIRST_PAUSE, CHECK_EVERY))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

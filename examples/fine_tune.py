"""Fine-tune a Llama or Qwen model from Hugging Face, on one machine or on several.

pip install ".[fine-tune]"
python examples/fine_tune.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl --out model

To train on several machines, run the same command on each, with `--store s3://bucket/run`.
To resume, run it again.
"""

import argparse
import contextlib
import functools
import math
import sys
from pathlib import Path

import jax
import optax
from fine_tuning import data, folders, llama, reading
from tensorboardX import SummaryWriter

import decentjax as dj


def positive(kind):
    def number(text):
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return value

    return number


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, count = parser.add_argument, functools.partial(parser.add_argument, type=positive(int))
    add("model", help="a name on Hugging Face, or a folder")
    add("data", type=Path, help="a text file, a .jsonl file of texts or chats, or a folder of them")
    add("--out", type=Path, required=True, help="the folder for the model, checkpoints and logs")
    add("--store", help="a bucket's URL or a shared folder, to train with other machines")
    add("--all-weights", action="store_true", help="train every weight, in place of LoRA")
    count("--rank", default=16, help="the rank of the LoRA adapters (default: 16)")
    layers = {"nargs": "+", "choices": llama.PROJECTIONS, "default": llama.PROJECTIONS}
    add("--targets", **layers, metavar="LAYER", help="such as q_proj (default: all linear layers)")
    add("--rate", type=positive(float), help="AdamW's peak rate (default: 2e-4; all weights: 2e-5)")
    count("--steps", help="the length of the run (default: about one pass over the data)")
    count("--context", default=1024, help="tokens in a row (default: 1024)")
    count("--batch-size", help="rows in a step (default: 8, or one a device if that is more)")
    count("--microbatch-size", default=2, help="rows on a device at once (default: 2)")
    add("--dtype", choices=["bfloat16", "float32"], help="of the weights (default: as stored)")
    count("--held-out", default=256, help="the most examples to hold out (default: 256)")
    count("--log-every", default=50, help="steps between evaluations and saves (default: 50)")
    add("--checkpoint-dir", help="a folder or a bucket's URL (default: OUT/checkpoints)")
    return parser


def show(message):
    """Print once for the whole job. The progress bar keeps standard error above itself."""
    if jax.process_index() == 0:
        print(message, file=sys.stderr, flush=True)


def read_examples(args, model):
    """The examples to train on, and those held out."""
    if args.context > (longest := model.config.max_position_embeddings):
        raise ValueError(f"--context can be at most {longest} for {args.model}.")
    documents = reading.read(args.data, model.tokenizer)
    if (largest := max(x.tokens.max() for x in documents)) >= model.config.vocab_size:
        raise ValueError(f"{args.data} has token {largest}, for which the model has no embedding.")
    if cut := sum(x.is_answer is not None and len(x.tokens) > args.context + 1 for x in documents):
        show(f"{cut:,} chats are longer than --context {args.context}, and are cut off there.")
    return data.split(data.examples(documents, args.context), args.held_out)


def evaluator(config, batches):
    """A function of the parameters that gives the mean loss of the batches' counted tokens."""
    tokens = sum(int(batch["weights"].sum()) for batch in batches)

    @jax.jit
    def total(params, batch):
        return llama.token_losses(config, params, batch).sum(where=batch["weights"])

    def evaluate(params):
        params = jax.device_put(params)
        return {"held_out_loss": sum(float(total(params, batch)) for batch in batches) / tokens}

    return evaluate


@contextlib.contextmanager
def reporter(folder):
    """Yield a callback for `fit` that prints each entry, and writes it for TensorBoard."""
    if jax.process_index() != 0:
        yield lambda step, entry: None
        return

    def report(step, entry):
        line = f"step {step}: held-out loss {entry['held_out_loss']:.4f}"
        if step:
            line += f", training loss {entry['loss']:.4f}, {entry['bytes_sent'] / 1e6:.1f} MB sent"
        show(line)
        for name, value in entry.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(str(folder)) as writer:
        yield report


def train(args, config, params, training, evaluate):
    """The trained parameters. With a store, they are those of the model that all machines share."""
    batch_size = args.batch_size or max(8, jax.device_count())
    tokens = sum(len(example["tokens"]) for example in training)
    steps = args.steps or math.ceil(tokens / (batch_size * args.context))
    trainable = {name: args.all_weights or name.startswith(llama.ADAPTER) for name in params}
    size = sum(params[name].size for name in params if trainable[name])
    show(f"Training {size:,} parameters for {steps:,} steps, on {len(training):,} examples.")

    rate = args.rate or (2e-5 if args.all_weights else 2e-4)
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 20, steps, rate / 10)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.0))
    island = dj.Island(args.store) if args.store else None

    def losses(params, batch):
        return dj.Loss(llama.token_losses(config, params, batch), batch["weights"])

    def batches(epoch):  # `fit` calls this after the island has joined, and so has its own seed.
        return data.packed(training, args.context, batch_size, island.seed if island else 0)

    with reporter(args.out / "logs") as report:
        report(0, evaluate(params))
        return dj.fit(
            losses,
            params,
            dj.auto(adamw),
            batches,
            trainable=trainable,
            batch_size=batch_size,
            microbatch_size=args.microbatch_size,
            steps=steps,
            log_every=args.log_every,
            evaluate=evaluate,
            callback=report,
            checkpoint_dir=args.checkpoint_dir or args.out / "checkpoints",
            keep=2,
            island=island,
        ).params


def main(argv=None):
    parser = make_parser()
    args = parser.parse_args(argv)
    dj.initialize()  # Before anything else that uses JAX.
    try:
        model = folders.open_model(args.model)
        if args.out.resolve() == model.folder:
            raise ValueError("--out would overwrite the model. Give another folder.")
        training, held_out = read_examples(args, model)
        params = folders.read_weights(model, args.dtype)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    if not args.all_weights:
        params |= llama.new_adapters(model.config, args.rank, args.targets)

    evaluate = evaluator(model.config, list(data.packed(held_out, args.context, batch_size=1)))
    params = train(args, model.config, params, training, evaluate)
    loss = evaluate(params)["held_out_loss"]
    if jax.process_index() == 0:
        folders.write(model, params, args.out)
        print(f"Wrote {args.out}, with a held-out loss of {loss:.4f}.")


if __name__ == "__main__":
    main()

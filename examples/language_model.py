"""Train a transformer on any folder of text, a byte a token, under any algorithm.

    python language_model.py
    python language_model.py --text my/books --algorithm diloco --every 20
    decentjax launch -n 2 language_model.py --algorithm neighbor_average

With several processes, each needs the same text at the same path.
"""

import argparse

import jax

import decentjax as dj

# The model and the text that `decentjax demo` uses: plain NNX and NumPy, to copy and change.
from decentjax import _language as language


def losses(model, rows):
    return dj.Loss(language.token_losses(model, rows))


def algorithm(args, workers):
    optimizer, schedule = language.adamw(args.rate, args.steps)
    options = {} if args.every is None else {"every": args.every}
    # Some algorithms are optimizers themselves.
    takes_a_rate = args.algorithm in ("qadam", "decoupled_momentum", "accum_adam")
    inner = schedule if takes_a_rate else optimizer
    return dj.by_name(args.algorithm, workers.size, inner, **options)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--text", help="a UTF-8 file, or a folder of them (default: Python's own sources)")
    add("--algorithm", default="auto", choices=dj.algorithm_names(), metavar="NAME")
    add("--every", type=int, help="steps between exchanges, for an algorithm that has a period")
    add("--workers", type=int, help="(default: one a device, or 4 on a single device)")
    add("--steps", type=int, default=1500)
    add("--rate", type=float, default=0.008, help="AdamW's peak learning rate")
    add("--rows", type=int, default=4, help="rows of text in each worker's batch")
    add("--context", type=int, default=64, help="bytes in a row")
    add("--width", type=int, default=64)
    add("--layers", type=int, default=2)
    add("--heads", type=int, default=2)
    add("--prompt", help="the start of the sample (default: some held-out text)")
    add("--checkpoint-dir", help="a folder that every host can reach, to save to and resume from")
    add("--short", action="store_true", help="a few steps of a tiny model")
    args = parser.parse_args(argv)
    if args.short:
        vars(args).update(steps=20, context=16, width=16, layers=1)
    for name in ("workers", "steps", "rate", "rows", "context", "width", "layers", "heads"):
        if vars(args)[name] is not None and not vars(args)[name] > 0:
            parser.error(f"--{name} must be positive.")

    dj.initialize()  # Before anything else that uses JAX.
    try:
        training, held_out = language.split_windows(language.read_text(args.text), args.context)
        model = language.Transformer(
            context=args.context, width=args.width, layers=args.layers, heads=args.heads
        )
        workers = dj.Workers(args.workers or (4 if jax.device_count() == 1 else None))
        tx = algorithm(args, workers)
    except (OSError, TypeError, ValueError) as error:
        parser.error(str(error))

    def show(*values):
        if jax.process_index() == 0:
            print(*values, flush=True)

    def report(step, entry):
        show(
            f"step {step:6}  loss {entry['loss']:.3f}  held out {entry['held_out_loss']:.3f}  "
            f"sent {entry['bytes_sent'] / 1e6:.1f} MB a worker"
        )

    show(
        f"{sum(leaf.size for leaf in jax.tree.leaves(model)):,} parameters, {workers.size} "
        f"workers, {args.algorithm}, {training.size:,} bytes of "
        f"{args.text or language.STANDARD_LIBRARY}"
    )
    result = dj.fit(
        losses,
        model,
        tx,
        training,
        workers=workers,
        batch_size=args.rows * workers.size,
        steps=args.steps,
        log_every=max(args.steps // 10, 1),
        evaluate=lambda model: {"held_out_loss": language.held_out_loss(model, held_out)},
        callback=report,
        checkpoint_dir=args.checkpoint_dir,
        progress=False,
    )
    prompt = args.prompt.encode() if args.prompt else held_out[len(held_out) // 2].tobytes()
    show("\n" + language.readable(language.sample(result.model, prompt, 300)))
    return result


if __name__ == "__main__":
    main()

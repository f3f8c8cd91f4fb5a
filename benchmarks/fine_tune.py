"""Two islands fine-tune SmolLM2-135M with `examples/fine_tune.py`, through a local S3 server.

    python -m benchmarks.fine_tune [lora] [all-weights]

`lora` kills one island and starts it again, and has `transformers` and PEFT check the result.
`all-weights` measures the memory, the bytes and the time of a round. Each island has one core.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import logging
import os
import re
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import s3

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, HELD_OUT = 128, 12
SHORT_ROWS = ["--context", CONTEXT, "--batch-size", 1, "--held-out", HELD_OUT]
#: We compute in bfloat16, and the check is in float32.
TOLERANCE = 0.02
PATIENCE = 1800
MODULES = "os os.path math statistics itertools functools operator shutil heapq bisect inspect"
MODULES += " random time calendar json re textwrap base64 locale signal socket tempfile ast"

sys.path.append(str(ROOT / "examples"))


def write_chats(path):
    """Questions about the standard library's functions, which their docstrings answer."""
    with path.open("w") as file:
        for module in MODULES.split():
            for name, function in inspect.getmembers(importlib.import_module(module), callable):
                if not name.startswith("_") and (doc := inspect.getdoc(function)):
                    turns = {"system": "Be brief.", "user": f"What does {module}.{name} do?"}
                    turns["assistant"] = " ".join(doc.split("\n\n")[0].split())
                    messages = [{"role": role, "content": text} for role, text in turns.items()]
                    print(json.dumps({"messages": messages}), file=file)
    return path


class Rounds(logging.Handler):
    def emit(self, record):
        if hasattr(record, "markers"):
            # In one write, since the training thread prints too.
            line = json.dumps({"time": record.created, "markers": record.markers})
            sys.stdout.write(f"\nround {line}\n")


def run_example():
    """Run the example in this process, and also print its rounds and its peak memory."""
    logger = logging.getLogger("decentjax.islands")
    logger.setLevel(logging.INFO)
    logger.addHandler(Rounds())
    runpy.run_path(str(ROOT / "examples/fine_tune.py"), run_name="__main__")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}")


class Island:
    """A process that runs the example, on one core. `setup` is Python to run before that."""

    def __init__(self, number, folder, arguments, setup=""):
        self.out, self._log = folder / f"model-{number}", folder / f"log-{number}"
        cores = sorted(os.sched_getaffinity(0))
        code = f"import os; os.sched_setaffinity(0, [{cores[number % len(cores)]}])\n{setup}\n"
        code += "from benchmarks.fine_tune import run_example; run_example()"
        self._command = [sys.executable, "-uc", code, *map(str, arguments), "--out", self.out]
        self.start()

    def start(self):
        # With the compiled programs cached, an island comes back before the short run is over.
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(self._log.with_name("programs"))}
        with self._log.open("w") as log:
            options = {"stdout": log, "stderr": log, "cwd": ROOT, "env": env}
            self._process = subprocess.Popen(self._command, **options)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def wait(self, condition=None):
        """Until the condition holds, or without one, until the process has ended well."""
        deadline = time.monotonic() + PATIENCE
        while not (condition() if condition else self._process.poll() == 0):
            code = self._process.poll()
            if code or (code == 0 and condition) or time.monotonic() > deadline:
                text = re.sub(r"\nround .*\n", "", self._log.read_text())
                raise RuntimeError(
                    f"An island has failed or hangs. Its exit code is {code}:\n{text}"
                )
            time.sleep(0.1)

    def find(self, pattern):
        return re.findall(pattern, self._log.read_text(), re.MULTILINE)

    def losses(self):
        """The held-out loss by step, since the last start."""
        found = self.find(r"step (\d+): held-out loss ([\d.]+)")
        return {int(step): float(loss) for step, loss in found}

    def final_loss(self):
        return float(self.find(r"with a held-out loss of (\d+\.\d+)")[0])

    def shared_rounds(self):
        """The rounds that took the progress of two islands."""
        rounds = map(json.loads, self.find(r"^round (.*)\n"))
        return [x for x in rounds if sum(bool(marker["factor"]) for marker in x["markers"]) == 2]


def names(round_):
    return {marker["island"] for marker in round_["markers"]}


@contextlib.contextmanager
def two_islands(*arguments):
    islands = [Island(number, *arguments) for number in range(2)]
    try:
        yield islands
    finally:
        for island in islands:
            island.kill()


def kill_and_return(folder, arguments, setup=""):
    """Kill the second island once it has a checkpoint and has been in a round, and restart it."""
    with two_islands(folder, arguments, setup) as (steady, killed):
        # A checkpoint is written in the background after an evaluation, and is whole by the next.
        killed.wait(lambda: len(killed.losses()) > 2 and killed.shared_rounds())
        killed.kill()
        step, pair = max(killed.losses()), names(killed.shared_rounds()[0])
        killed.start()
        steady.wait()
        killed.wait()
    # An island gets a new name at each start.
    again = [names(x) != pair for x in steady.shared_rounds()]
    print(f"One island was killed after step {step}.")
    print(f"The two shared {again.count(False)} rounds before that, and {sum(again)} after.")
    assert any(again), "The islands didn't train together again."
    return steady, killed


def loss_in_transformers(out, chats, context, held_out):
    """The held-out loss of the folder `out` in float32, on one unpacked example at a time."""
    import torch
    import transformers
    from fine_tuning import data, reading

    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    documents = reading.read(chats, transformers.AutoTokenizer.from_pretrained(out))
    losses = []
    for example in data.split(data.examples(documents, context), held_out)[1]:
        tokens, targets = (torch.tensor(example[name]).long() for name in ("tokens", "targets"))
        with torch.no_grad():
            logits = model(tokens[None]).logits[0]
        each = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        losses.extend(each.numpy()[example["weights"]])
    return float(np.mean(losses))


def check(islands, *data):
    """Both results load, and have the loss that was reported, which has fallen."""
    for name, island in zip(("steady", "killed"), islands, strict=True):
        start, ours = island.losses()[0], island.final_loss()
        theirs = loss_in_transformers(island.out, *data)
        print(f"The {name} island's held-out losses by step were {island.losses()}.")
        print(f"It wrote a model with {ours:.4f}, for which transformers gets {theirs:.4f}.")
        assert abs(ours - theirs) < TOLERANCE, "transformers gets another loss."
        assert ours < start - 10 * TOLERANCE, "The loss has not fallen."


def lora(model, chats, folder):
    options = ["--store", "s3://runs/lora", "--steps", 48, "--log-every", 8, "--rate", 2e-3]
    options += ["--targets", "q_proj", "v_proj"]  # Fewer tensors compile sooner.
    islands = kill_and_return(folder, [model, chats, *SHORT_ROWS, *options])
    check(islands, chats, CONTEXT, HELD_OUT)


def all_weights(model, chats, folder):
    options = ["--store", "s3://runs/all", "--all-weights", "--steps", 24, "--log-every", 24]
    with two_islands(folder, [model, chats, *SHORT_ROWS, *options]) as islands:
        for island in islands:
            island.wait()
    rounds = [x for x in island.shared_rounds() if not any("is_last" in m for m in x["markers"])]
    markers = [min(x["markers"], key=lambda marker: marker["island"]) for x in rounds]
    figures = {
        "GB of memory at the peak": [int(x.find(r"peak memory (\d+)")[0]) / 1e9 for x in islands],
        "MB that an island uploads in a round": np.diff([m["figures"]["sent"] for m in markers])
        / 1e6,
        "steps of a fragment's progress in a round": [m["steps"] for m in markers],
        "steps from one round to the next": np.diff([m["step"] for m in markers]),
        "seconds from one round to the next": np.diff([x["time"] for x in rounds]),
        "seconds a step": [x for m in markers if (x := m["figures"]["step_seconds"])],
    }
    print(f"{len(rounds)} shared rounds, with {sorted({m['compressor'] for m in markers})}.")
    for name, values in figures.items():
        print(f"{np.median(values):8.2f} {name} ({min(values):.2f} to {max(values):.2f})")
    print(f"The held-out loss went from {island.losses()[0]} to {island.final_loss()}.")


RUNS = {"lora": lora, "all-weights": all_weights}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help="lora or all-weights (default: both)"
    )
    parser.add_argument("--inside", nargs=2, type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.runs) - RUNS.keys():
        parser.error(f"There is no run {min(unknown)}.")
    if args.inside:
        model, folder = args.inside
        s3.Server(folder / "server")
        for name in args.runs or RUNS:
            print(f"\n{name}", flush=True)
            (folder / name).mkdir()
            RUNS[name](model, write_chats(folder / "chats.jsonl"), folder / name)
        return
    if reason := s3.unavailable():
        sys.exit(f"Can't run the S3 server: {reason}.")
    from fine_tuning import folders

    # The server's namespace has no network, so the model is downloaded first.
    folders.read_weights(model := folders.open_model(MODEL))
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            __spec__.name,
            *args.runs,
            "--inside",
            model.folder,
            folder,
        ]
        environment = os.environ | s3.environment() | {"JAX_PLATFORMS": "cpu"}
        sys.exit(subprocess.run([*s3.ISOLATED, *command], env=environment, cwd=ROOT).returncode)


if __name__ == "__main__":
    main()

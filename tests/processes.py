"""Run a script in real processes, under `decentjax launch`.

job = launch(write_script(tmp_path, SOURCE), "an argument", n=2, devices=2)
job.lines(0)            # what process 0 printed

with start(script, n=2, options=["--max-restarts", 1]) as job:
    job.wait_for("epoch 3")
    ...
    assert job.wait() == 0, job.output
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import jax

# Only a hang should reach this, however loaded the machine is.
TIMEOUT = 400
SECRET = "the secret of the tests' jobs"
_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"  # The other core is busy with another test.
if jax.__version_info__ < (0, 11):  # Later versions refuse it.
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
#: The tests are small, so their time is compile time.
QUICK_COMPILER = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
    "XLA_FLAGS": _FLAGS,
}
# `make test-all` sets this for the tests marked `optimized`, to run them under the users' compiler.
if os.environ.get("TEST_OPTIMIZED"):
    QUICK_COMPILER = {}


class Job:
    """A running command. Leaving the `with` block kills it; its output stays readable."""

    def __init__(self, command, env=None, cwd=None):
        self._files = contextlib.ExitStack()
        self._path = Path(self._files.enter_context(tempfile.TemporaryDirectory()), "output")
        self._final_output = None
        with self._path.open("ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(env),
                cwd=cwd,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._final_output = self.output
        self._files.close()

    @property
    def returncode(self):
        return self.process.poll()

    @property
    def output(self):
        """Standard output and standard error so far, together."""
        if self._final_output is not None:
            return self._final_output
        return self._path.read_text(errors="replace")

    def lines(self, process_id):
        """The lines that one process wrote, without their prefix."""
        return re.findall(rf"^\[{process_id}\] (.*)$", self.output, re.MULTILINE)

    def wait(self, timeout=TIMEOUT):
        """Wait for the end and return the exit code."""
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"Still running after {timeout} s:\n{self.output}") from None

    def wait_for(self, pattern, count=1, timeout=TIMEOUT):
        """Wait until a regular expression has `count` matches in the output, and return them."""
        deadline = time.monotonic() + timeout
        while True:
            over = self.returncode is not None or time.monotonic() > deadline
            matches = re.findall(pattern, self.output, re.MULTILINE)
            if len(matches) >= count:
                return matches
            assert not over, f"Expected {count} of {pattern!r} in:\n{self.output}"
            time.sleep(0.02)


def environment(extra=None):
    """This process's environment, on CPUs, without any trace of a cluster around the tests."""
    foreign = ("DECENTJAX_", "OMPI_", "PMIX_", "SLURM_", "TPU_", "MEGASCALE_", "JAX_", "XLA_")
    foreign += ("PMI_", "MPI_", "TORCHELASTIC_", "MASTER_", "WORLD_SIZE", "CUDA_VISIBLE_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    env.update(QUICK_COMPILER, JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="0")
    env["DECENTJAX_SECRET"] = SECRET
    return env | {name: str(value) for name, value in (extra or {}).items()}


def write_script(folder, source, name="script.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source))
    return path


def start(script, *args, n=2, devices=None, options=(), prefix=(), env=None, cwd=None):
    """Start `n` processes of `devices` devices each. `options` are the launcher's."""
    if devices is not None:
        options = ["--devices-per-process", devices, *options]
    launcher = [sys.executable, "-m", "decentjax", "launch", "-n", n, *options]
    return Job([*prefix, *launcher, script, *args], env, cwd)


def launch(script, *args, check=True, timeout=TIMEOUT, **kwargs):
    """Like `start`, but wait for the end. With `check`, the job must succeed."""
    with start(script, *args, **kwargs) as job:
        code = job.wait(timeout)
    assert code == 0 or not check, f"Exit code {code}:\n{job.output}"
    return job


@contextlib.contextmanager
def reserved_address():
    """A loopback `host:port` that refuses connections until a job of ours listens on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        if sys.platform != "linux":  # Only Linux lets another socket listen on a port we hold.
            holder.close()
        yield address

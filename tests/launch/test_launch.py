"""The launcher on one node. Most scripts import no JAX, which keeps these tests cheap."""

import argparse
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from decentjax.cli import _launch as cli
from decentjax.cluster import SCRIPT
from decentjax.launch import _launch
from decentjax.launch._launch import share_of
from tests.processes import TIMEOUT, start, write_script

PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
me = int(os.environ["DECENTJAX_PROCESS_ID"])
restarts = int(os.environ["DECENTJAX_RESTART_COUNT"])
here = pathlib.Path(__file__).parent

def meet():
    (here / f"ready-{restarts}-{me}").touch()
    while len(list(here.glob(f"ready-{restarts}-*"))) < int(os.environ["DECENTJAX_NUM_PROCESSES"]):
        time.sleep(0.01)
"""
STUBBORN = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
helper = subprocess.Popen(["sleep", "1000"])
print("pids", os.getpid(), helper.pid)
meet()
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def script(tmp_path):
    return lambda *parts: write_script(tmp_path, "\n".join([PRELUDE, *parts]))


def run(*words):
    """The launcher in this process, which saves importing JAX again."""
    parser = argparse.ArgumentParser()
    cli.add_arguments(parser)
    return cli.run(parser.parse_args([str(word) for word in words]))


def assert_all_end(output):
    pids = [pid for line in output.splitlines() if "] pids " in line for pid in line.split()[2:]]
    assert len(pids) == 4
    deadline = time.monotonic() + TIMEOUT
    while True:
        ps = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True)
        if all(state.startswith(b"Z") for state in ps.stdout.split()):
            return
        assert time.monotonic() < deadline, f"Some of {pids} are still running."
        time.sleep(0.05)


def test_a_script_runs_as_it_would_under_python(script, tmp_path, capfd):
    write_script(tmp_path, "VALUE = 7", "sibling.py")
    path = script(
        "import sibling",
        "ours = {k[10:]: v for k, v in os.environ.items() if k.startswith('DECENTJAX_')}",
        "devices = os.environ['JAX_NUM_CPU_DEVICES']",
        "print(json.dumps([__name__, sys.argv, sibling.VALUE, sys.stdin.read(), devices, ours]))",
    )
    arguments = ["--n", "3", "-h", "--", "two words", "$(touch x); *", ""]
    assert run("--nproc_per_node", 2, "--devices-per-process", 3, path, *arguments) == 0
    lines = sorted(capfd.readouterr().out.splitlines())
    assert [line[:4] for line in lines] == ["[0] ", "[1] "]
    coordinators = set()
    for index, line in enumerate(lines):
        *seen, env = json.loads(line[4:])
        assert seen == ["__main__", [str(path), *arguments], 7, "", "3"]
        assert env["PROCESS_ID"] == env["LOCAL_PROCESS_ID"] == str(index)
        assert (env["NUM_PROCESSES"], env["RESTART_COUNT"]) == ("2", "0")
        coordinators.add(env["COORDINATOR"])
    [coordinator] = coordinators
    assert coordinator.startswith("127.0.0.1:")


def test_a_module_runs_from_the_working_folder(tmp_path, monkeypatch, capfd):
    write_script(tmp_path, "import sys; print(__name__, sys.argv[1:])", "trainer.py")
    monkeypatch.chdir(tmp_path)
    assert run("-m", "trainer", "-n") == 0
    assert capfd.readouterr().out == "[0] __main__ ['-n']\n"


@pytest.mark.parametrize("target", ["job/__main__.py", "job", "job.zip", "-m job"])
def test_what_a_script_saves_after_its_last_line_is_kept(tmp_path, monkeypatch, target):
    source = """
        import atexit, pickle, sys
        class Result: pass
        left_open = open("log", "w")
        atexit.register(lambda: left_open.write(pickle.loads(pickle.dumps(Result)).__name__))
        sys.exit()
    """
    monkeypatch.chdir(tmp_path)
    os.mkdir("job")
    write_script("job", source, "__main__.py")
    shutil.make_archive("job", "zip", "job")
    assert run(*target.split()) == 0
    assert (tmp_path / "log").read_text() == "Result"


def test_a_missing_module_is_named(capfd):
    assert run("-m", "no_such_trainer") == 1
    assert "No module named no_such_trainer" in "".join(capfd.readouterr())


def test_output_arrives_whole_and_prefixed(script, capfdbinary):
    path = script(
        "meet()",
        "for i in range(2000): os.write(1, b'%d ' % i); os.write(1, b'x' * 100 + b'\\n')",
        "os.write(2, b'10%\\r20%\\r\\n\\xff no newline')",
    )
    assert run("-n", 2, path) == 0
    out, err = capfdbinary.readouterr()
    for prefix in (b"[0] ", b"[1] "):
        lines = [line[4:] for line in out.splitlines() if line.startswith(prefix)]
        assert lines == [b"%d " % i + b"x" * 100 for i in range(2000)]
        lines = [line[4:] for line in err.splitlines(keepends=True) if line.startswith(prefix)]
        assert lines == [b"10%\r", b"20%\r\n", b"\xff no newline\n"]


@pytest.mark.parametrize(
    ("failure", "code", "explanation"),
    [
        (
            "raise KeyError('lost')",
            1,
            ["exited with code 1:", 'script.py", line', "KeyError: 'lost'"],
        ),
        ("sys.exit('no data')", 1, ["exited with code 1:\n    no data"]),
        ("raise SystemExit(3)", 3, ["exited with code 3"]),
        ("print('oh', file=sys.stderr); os._exit(4)", 4, ["exited with code 4:\n    oh"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, ["was killed by SIGKILL"]),
    ],
)
def test_a_failure_stops_the_rest_and_comes_through(script, capfd, failure, code, explanation):
    assert run("-n", 3, script("meet()", f"if me == 1: {failure}", "time.sleep(1000)")) == code
    summary = capfd.readouterr().err.split("the job ended because process 1 ")[1]
    assert all(part in summary for part in explanation), summary
    assert "runpy" not in summary
    assert "_child" not in summary


def test_processes_that_are_stuck_or_cannot_exit_are_killed(script, capfd):
    path = script(
        STUBBORN, "import atexit; atexit.register(time.sleep, 1000)", "raise SystemExit(5 * me)"
    )
    assert run("-n", 2, path) == 5
    assert_all_end(capfd.readouterr().out)


def test_a_victim_is_not_blamed_even_if_it_is_seen_first(script, capfd):
    path = script(
        "signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))",
        "meet()",
        "if me == 0: raise ValueError('Gloo all-reduce failed: Connection closed by peer')",
        "time.sleep(1000)",
    )
    assert run("-n", 2, path) == 137
    assert "because process 1 was killed by SIGKILL" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("quiet_end", "named"),
    [
        ("sys.exit()", "ended with code 0 while the others still needed it"),
        ("os._exit(0)", "ended with code 0 while the others still needed it"),
        pytest.param("os.kill(os.getpid(), signal.SIGSTOP)", "was stopped", marks=linux),
    ],
)
def test_a_process_that_left_or_was_stopped_is_named(script, capfd, monkeypatch, quiet_end, named):
    monkeypatch.setattr(_launch, "_FAILURE_GRACE", 0.2)
    path = script(
        "meet()",
        f"if me == 1: {quiet_end}",
        "time.sleep(1); raise ValueError('Gloo all-reduce failed: Connection closed by peer')",
    )
    assert run("-n", 2, path) == 1
    assert f"the job ended because process 1 {named}" in capfd.readouterr().err


def test_a_process_that_ends_without_joining_is_not_waited_for(script, capfd):
    path = script(
        "import runpy",
        f"child = runpy.run_path({SCRIPT!r})",
        "if me == 0: child['report'](child['JOINING']); time.sleep(1000)",
    )
    assert run("-n", 2, path) == 1
    assert "process 1 ended with code 0 before it called dj.initialize()" in capfd.readouterr().err


def test_a_process_may_finish_long_before_another(script, capfd):
    assert run("-n", 2, script("if me: sys.exit()", "time.sleep(0.5); print('last')")) == 0
    assert capfd.readouterr().out == "[0] last\n"


@pytest.mark.parametrize(("allowed", "code"), [(1, 7), (2, 0), (5, 0)])
def test_restarts(script, capfd, allowed, code):
    path = script(
        "print('attempt', restarts); meet()",
        "if restarts < 2: time.sleep(1000) if me else sys.exit(7)",
    )
    assert run("-n", 2, "--max-restarts", allowed, path) == code
    attempts = range(min(allowed, 2) + 1)
    expected = [f"[{me}] attempt {attempt}" for me in (0, 1) for attempt in attempts]
    assert sorted(capfd.readouterr().out.splitlines()) == expected


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_lets_the_processes_save_and_restarts_nothing(script, capfd, number):
    if signal.getsignal(number) == signal.SIG_IGN and number == signal.SIGHUP:
        pytest.skip("the tests run under nohup")
    seconds = 3.5 if number == signal.SIGTERM else 0  # Longer than a failure would allow.
    path = script(
        f"def save(*_): time.sleep({seconds} * me); print('saved'); sys.exit(143)",
        "signal.signal(signal.SIGTERM, save)",
        "meet()",
        f"if me == 0: os.kill(os.getppid(), {int(number)})",
        "time.sleep(1000)",
    )
    before = signal.getsignal(number)
    assert run("-n", 2, "--max-restarts", 3, path) == 128 + number
    out, err = capfd.readouterr()
    assert sorted(out.splitlines()) == ["[0] saved", "[1] saved"]
    assert err.endswith(f"the job ended because the launcher received {number.name}\n")
    assert signal.getsignal(number) == before


@pytest.mark.parametrize(("grace", "presses"), [(0.2, 1), (1000, 2)])
def test_ctrl_c_ends_processes_that_ignore_it(script, capfd, grace, presses):
    press = "os.kill(os.getppid(), signal.SIGINT); time.sleep(0.5)"
    path = script(STUBBORN, f"for _ in range({presses} * me): {press}", "time.sleep(1000)")
    assert run("-n", 2, "--grace-period", grace, path) == 130
    out, err = capfd.readouterr()
    assert ("the grace period is over; killed process 0, 1" in err) == (presses == 1)
    assert_all_end(out)


def test_a_signal_whose_handler_outlasts_the_launchers_wait_is_no_hang(script):
    path = script("for _ in range(3): os.kill(os.getppid(), signal.SIGUSR1); time.sleep(0.2)")
    calls = itertools.count(1)

    def handler(*_):
        assert next(calls) <= 3, "The launcher hung."
        time.sleep(0.1)

    before = signal.signal(signal.SIGUSR1, handler)
    rescue = threading.Timer(60, os.kill, [os.getpid(), signal.SIGUSR1])
    rescue.start()
    try:
        assert run("-n", 1, path) == 0
    finally:
        rescue.cancel()
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.slow
def test_a_killed_launcher_leaves_nothing_behind(script):
    with start(script(STUBBORN, "time.sleep(1000)")) as job:
        job.wait_for("pids", count=2)
        job.process.kill()
        assert_all_end(job.output)


@linux
@pytest.mark.parametrize("tuned", [False, True])
def test_pinning_and_scheduling(script, capfd, tuned):
    path = script(
        "cores = sorted(os.sched_getaffinity(0))",
        "print(json.dumps([cores, os.sched_getscheduler(0)]))",
    )
    assert run("-n", 2, *["--pin-cores", "--sched-batch"] * tuned, path) == 0
    first, second = (json.loads(line[4:]) for line in capfd.readouterr().out.splitlines())
    cores = sorted(os.sched_getaffinity(0))
    if tuned:
        assert len(first[0]) == len(second[0]) == max(1, len(cores) // 2)
        assert set(first[0]).isdisjoint(second[0]) or len(cores) == 1
        assert first[1] == second[1] == os.SCHED_BATCH
    else:
        assert first == second == [cores, os.sched_getscheduler(0)]


def test_shares_of_cores():
    assert [share_of([2, 3, 6, 7, 9], i, 2) for i in range(2)] == [[2, 3], [6, 7]]
    assert [share_of([4, 5], i, 3) for i in range(3)] == [[4], [5], [4]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-n 0", "-n must be at least 1"),
        ("--devices-per-process 0", "--devices-per-process must be at least 1"),
        ("--max-restarts -1", "--max-restarts must be at least 0"),
        ("--join-timeout 0", "--join-timeout must be at least 1"),
        ("--heartbeat-timeout nan", "--heartbeat-timeout must be finite"),
        ("--grace-period -1", "--grace-period must be at least 0"),
        ("--nnodes 2 --node-rank 0", "--coordinator HOST:PORT"),
        ("--nnodes 2 --coordinator 127.0.0.1:0", "a port from 1 to 65535"),
        ("--coordinator 127.0.0.1", "must be HOST:PORT"),
        ("--node-rank 1", "below --nnodes (1), got 1"),
        ("python", "There is no script 'python'"),
    ],
)
def test_bad_options_start_nothing(script, capfd, options, message):
    assert run(*options.split(), script("print('started')")) == 2
    out, err = capfd.readouterr()
    assert not out
    assert message in err


def test_the_script_is_required(capfd):
    assert run("-n", 2) == 2
    assert "Name the script" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("given", "folder"),
    [
        ({}, "home/.cache/decentjax"),
        ({"XDG_CACHE_HOME": "caches"}, "caches/decentjax"),
        ({"JAX_COMPILATION_CACHE_DIR": "own"}, "own"),
    ],
)
def test_a_restarted_job_finds_its_programs(script, tmp_path, given, folder):
    path = script(
        "import jax",
        "jax.monitoring.register_event_listener(print)",
        "jax.jit(jax.numpy.sin)(1.0)",
        "sys.exit(1 - restarts)",
    )
    env = {"HOME": tmp_path / "home", "XDG_CACHE_HOME": "", "JAX_ENABLE_COMPILATION_CACHE": 1}
    env |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0} | given
    with start(path, n=1, options=["--max-restarts", 1], env=env, cwd=tmp_path) as job:
        assert job.wait() == 0, job.output
    assert re.findall(r"cache_(hits|misses)", job.output) == ["misses", "hits"]
    assert any((tmp_path / folder).iterdir())

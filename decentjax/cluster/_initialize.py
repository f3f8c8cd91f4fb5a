"""Join the processes that a launcher started into one JAX job."""

import contextlib
import dataclasses
import importlib.util
import math
import os

import jax

from decentjax import _checks
from decentjax.cluster import _child, _environment, _exit, _gloo, _gpus, _launchers
from decentjax.cluster._address import LOOPBACK, Address
from decentjax.cluster._launchers import Place
from decentjax.collectives import expect_one_host


def initialize(
    *,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    join_timeout: float | None = None,
    heartbeat_timeout: float | None = None,
) -> None:
    """Join the other processes of this job, so that `jax.devices()` lists the devices of all.

    Call it first, after any `jax.config.update` and before anything that makes an array. It knows
    `decentjax launch`, torchrun, Open MPI, MPICH, Intel MPI, Slurm, Kubeflow and TPU pods by their
    environment variables. A lone process only takes its `DECENTJAX_DEVICES_PER_PROCESS`, and in
    one that has already joined nothing happens.

    >>> import decentjax as dj, jax
    >>> dj.initialize()
    >>> jax.process_count()
    1

    Beyond calling `jax.distributed.initialize`, it gives each process of a host its own GPUs,
    starts the backend, leaves SIGTERM to your handlers, and wraps `sys.excepthook` and `sys.exit`
    so that a process that fails exits within seconds and does not wait for the others.

    Each argument defaults to the environment variable of its name, as in `DECENTJAX_COORDINATOR`.

    Args:
        coordinator: `"host:port"`, where process 0 listens.
        num_processes: how many processes there are, where no launcher says so.
        process_id: which of them this is, from 0.
        join_timeout: seconds to wait for all processes to get here; 600 by default.
        heartbeat_timeout: seconds of silence after which a process counts as dead; 60 by default.
            A busy process is not silent.

    Raises:
        ValueError: if there are signs of a job, but not enough is known to join it.
        RuntimeError: if JAX's backend has already started, or spans a TPU pod that was not
            announced.
        TimeoutError: if the coordinator cannot be reached.
    """
    join = _environment.timeout("join_timeout", join_timeout, _environment.JOIN_TIMEOUT)
    heartbeat = _environment.timeout(
        "heartbeat_timeout", heartbeat_timeout, _environment.HEARTBEAT_TIMEOUT
    )
    if jax.distributed.is_initialized():
        return
    pid = str(os.getpid())
    if num_processes is None and os.environ.get(_environment.JOINED, pid) != pid:
        return
    place = _place(num_processes, process_id)
    if place is None and coordinator is not None:
        raise ValueError(
            "A coordinator is given, but no launcher says which process this is. "
            "Pass num_processes and process_id too."
        )
    if place is None and not _launchers.is_tpu_pod():
        _refuse_unknown_job()
        place = Place(1, 0, gpus=_gpus.share(1))
    if place is not None and place.num_processes == 1:
        _run_alone(place)
        return

    _refuse_started_backend()
    _refuse_ignored_tls()
    is_on_one_host = False
    # That service takes SIGTERM for itself, and then neither saves nor exits.
    jax.config.update("jax_enable_preemption_service", False)
    if place is None:
        jax.distributed.initialize(
            initialization_timeout=math.ceil(join), heartbeat_timeout_seconds=math.ceil(heartbeat)
        )
    else:
        address = _address(coordinator, place)
        is_on_one_host = address.is_loopback
        if num_processes is None:  # Then every process that was launched has to come.
            _child.report(_child.JOINING)
        _join(place, address, join, heartbeat)
    os.environ[_environment.JOINED] = pid
    _exit.exit_promptly_on_failure()
    connections, listeners = None, _gloo.listeners()
    # Starting the backend is itself a meeting with a time limit, so hold it while all are here.
    with _gloo.listening_on_loopback() if is_on_one_host else contextlib.nullcontext():
        backend = jax.default_backend()
    if backend == "cpu" and place is not None:
        if not is_on_one_host:
            _gloo.warn_of_loopback_name()
        connections = _gloo.connect(listeners)
        if not connections.span_hosts:
            expect_one_host()
    _exit.wait_for_all_at_exit(connections)


def _refuse_unknown_job() -> None:
    if sign := _launchers.sign_of_a_job():
        raise ValueError(
            f"{sign} says that this process is part of a job, but no launcher that dj.initialize() "
            "knows says which part, and each process would train alone. Set DECENTJAX_COORDINATOR, "
            "DECENTJAX_NUM_PROCESSES and DECENTJAX_PROCESS_ID, or pass them as arguments. To run "
            "alone, set the last two to 1 and 0."
        )


def _run_alone(place: Place) -> None:
    if devices := _environment.devices_per_process():
        jax.config.update("jax_num_cpu_devices", devices)
        if ids := _gpus.ids(place.gpus, place.local_process_id):
            for kind in ("cuda", "rocm"):
                jax.config.update(f"jax_{kind}_visible_devices", ",".join(map(str, ids)))
    # Only a started backend knows of a pod, so leave it unstarted where there can be no TPU.
    has_libtpu = os.environ.get("TPU_LIBRARY_PATH") or importlib.util.find_spec("libtpu")
    may_use_tpus = has_libtpu and "tpu" in (jax.config.values["jax_platforms"] or "tpu")
    if may_use_tpus and not os.environ.get("DECENTJAX_TPU_POD") and jax.process_count() > 1:
        raise RuntimeError(
            f"This is one of {jax.process_count()} hosts of a TPU pod. Its runtime has joined "
            "them, but without JAX's coordinator, which checkpoints and clean exits need. Set "
            "DECENTJAX_TPU_POD=1 on every host, and start the script without another launcher."
        )


def _place(num_processes: int | None, process_id: int | None) -> Place | None:
    if (num_processes is None) != (process_id is None):
        raise ValueError("Pass num_processes and process_id together, or neither.")
    place = _launchers.find_place()
    if num_processes is not None:
        count = _checks.integer("num_processes", num_processes)
        index = _checks.integer("process_id", process_id, 0)
        place = dataclasses.replace(
            place or Place(count, index, gpus=_gpus.share(1)), num_processes=count, process_id=index
        )
    if place and not 0 <= place.process_id < place.num_processes:
        raise ValueError(
            f"The process id must be at least 0 and below the number of processes "
            f"({place.num_processes}), got {place.process_id}."
        )
    return place


def _address(coordinator: str | None, place: Place) -> Address:
    if coordinator is None:
        env = os.environ
        coordinator = env.get("DECENTJAX_COORDINATOR") or env.get("JAX_COORDINATOR_ADDRESS") or None
    address = place.coordinator if coordinator is None else Address.parse(coordinator)
    if address is None:
        raise ValueError(
            f"This is process {place.process_id} of {place.num_processes}, but nothing says where "
            "process 0 is. Set DECENTJAX_COORDINATOR=HOST:PORT in every process (Open MPI: "
            "-x DECENTJAX_COORDINATOR=HOST:PORT; MPICH and Intel MPI pass on what you export), or "
            "pass coordinator=."
        )
    return address if place.spans_hosts or address.is_loopback else address._replace(host=LOOPBACK)


def _refuse_ignored_tls() -> None:
    """JAX reads these variables itself, where it has mutual TLS."""
    given = [name for name in os.environ if name.startswith("JAX_MTLS_") and os.environ[name]]
    if ignored := [name for name in given if name.lower() not in jax.config.values]:
        raise RuntimeError(
            f"{ignored[0]} is set, but JAX {jax.__version__} would ignore it, and admit any "
            "process. Mutual TLS needs JAX 0.12.1."
        )


def _refuse_started_backend() -> None:
    """Fail before any waiting. JAX looks at the backend first, and then refuses this empty job."""
    try:
        with contextlib.suppress(ValueError):
            jax.distributed.initialize(num_processes=0, cluster_detection_method="deactivate")
    except RuntimeError:
        raise RuntimeError(
            "dj.initialize() came too late: JAX's backend has already started, with this process's "
            "devices only. Call it before anything that makes an array or a key or asks for "
            "devices, also at the top level of a module that you import."
        ) from None


def _join(place: Place, address: Address, timeout: float, heartbeat: float) -> None:
    if devices := _environment.devices_per_process():
        jax.config.update("jax_num_cpu_devices", devices)
    # JAX meets each failure below with a crash that names no address, or shares a port in silence.
    (address.bind() if place.process_id == 0 else address.connect(timeout)).close()
    give_up = _exit.exit_after(
        timeout,
        1,
        f"dj.initialize(): not all {place.num_processes} processes reached the coordinator at "
        f"{address} within {timeout:g} s. Each must call dj.initialize(), before any slow work.\n",
    )
    try:
        jax.distributed.initialize(
            coordinator_address=str(address),
            coordinator_bind_address=str(address.listening),
            num_processes=place.num_processes,
            process_id=place.process_id,
            local_device_ids=_gpus.ids(place.gpus, place.local_process_id),
            cluster_detection_method="deactivate",
            initialization_timeout=math.ceil(timeout) + 30,
            heartbeat_timeout_seconds=math.ceil(heartbeat),
        )
    finally:
        give_up.cancel()

"""What a job shows to the network, to other users and in its errors."""

import os
import shutil
import stat
import subprocess
import time

import jax
import pytest

import decentjax as dj
from decentjax.launch import _cache
from tests.processes import SECRET, launch, reserved_address, start, write_script


def test_a_job_on_one_node_listens_on_loopback_only(tmp_path):
    """In a network namespace whose host name has another address, where Gloo would listen."""
    setup = "ip link set lo up && ip address add 10.9.8.7/32 dev lo && hostname 10.9.8.7"
    prefix = ["unshare", "--net", "--uts", "sh", "-c", f'{setup} && exec "$@"', "-"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*prefix, "true"], capture_output=True).returncode
    ):
        pytest.skip("It needs root and iproute2.")
    source = """
    import subprocess
    import decentjax as dj

    dj.initialize()
    workers = dj.Workers()
    meet = lambda: workers.gather(workers.map(dj.mean)(workers.shard([1.0, 3.0])))
    meet()
    for line in subprocess.check_output(["ss", "-Hltn"], text=True).splitlines():
        print("listens at", line.split()[3].rpartition(":")[0])
    meet()
    """
    job = launch(write_script(tmp_path, source), prefix=prefix)
    hosts = [line.split()[-1] for line in job.lines(0) if line.startswith("listens at")]
    assert len(hosts) >= 3, job.output
    assert set(hosts) <= {"127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"}


def node(rank, script, address, **kwargs):
    options = ["--nnodes", 2, "--node-rank", rank, "--coordinator", address]
    return start(script, n=1, options=options, **kwargs)


def test_several_nodes_need_a_secret(tmp_path):
    script = write_script(tmp_path, "")
    with (
        reserved_address() as address,
        node(0, script, address, env={"DECENTJAX_SECRET": ""}) as job,
    ):
        assert job.wait() != 0 and "set the variable DECENTJAX_SECRET" in job.output


@pytest.mark.slow
def test_a_node_with_another_secret_is_refused_and_the_job_goes_on(tmp_path):
    script, other = write_script(tmp_path, "import os; print('ran', os.environ)"), "x" * 16
    with reserved_address() as address, node(0, script, address) as first:
        with node(1, script, address, env={"DECENTJAX_SECRET": other}) as stranger:
            assert stranger.wait() == 1 and "another DECENTJAX_SECRET" in stranger.output
        with node(1, script, address) as second:
            assert (first.wait(), second.wait()) == (0, 0), first.output
    assert "] ran" in first.output and "] ran" not in stranger.output
    assert not any(x in job.output for x in (SECRET, other) for job in (first, second, stranger))


@pytest.mark.slow
def test_a_node_with_another_script_is_refused(tmp_path):
    scripts = [write_script(tmp_path, f"print('ran', {i})", f"{i}.py") for i in range(2)]
    with (
        reserved_address() as at,
        node(0, scripts[0], at) as first,
        node(1, scripts[1], at) as second,
    ):
        assert (first.wait(), second.wait()) == (1, 1)
    assert "The script" in second.output and "] ran" not in first.output + second.output


HAS_TLS = "jax_mtls_cert_file" in jax.config.values


@pytest.mark.skipif(HAS_TLS, reason="This JAX has mutual TLS.")
def test_certificates_that_jax_would_ignore_are_refused(tmp_path):
    script = write_script(tmp_path, "import decentjax as dj; dj.initialize()")
    job = launch(script, env={"JAX_MTLS_CA_FILE": "ca.pem"}, check=False)
    assert job.returncode == 1 and "would ignore it" in job.output


@pytest.mark.skipif(not (HAS_TLS and shutil.which("openssl")), reason="It needs JAX 0.12.1.")
def test_mutual_tls_refuses_a_client_without_a_certificate(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext"
    names = "subjectAltName=DNS:localhost,IP:127.0.0.1"
    subprocess.run(
        [*request.split(), names, "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    source = """
    import os, socket, ssl
    import decentjax as dj

    dj.initialize()
    host, port = os.environ["DECENTJAX_COORDINATOR"].rsplit(":", 1)

    def is_admitted(has_certificate):
        context = ssl.create_default_context(cafile=os.environ["JAX_MTLS_CA_FILE"])
        context.set_alpn_protocols(["h2"])
        if has_certificate:
            context.load_cert_chain(*(os.environ[f"JAX_MTLS_{x}_FILE"] for x in ("CERT", "KEY")))
        plain = socket.create_connection((host, port), 30)
        try:
            with context.wrap_socket(plain, server_hostname=host) as tls:
                return bool(tls.recv(1))
        except OSError:
            return False

    print("admitted", is_admitted(True), is_admitted(False))
    """
    files = {"CERT": certificate, "KEY": key, "CA": certificate}
    job = launch(
        write_script(tmp_path, source), env={f"JAX_MTLS_{k}_FILE": v for k, v in files.items()}
    )
    assert "admitted True False" in job.lines(1), job.output


def test_the_cache_is_private_and_pruned(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_cache, "_MOST_BYTES", 25)
    (folder := tmp_path / "decentjax").mkdir(mode=0o755)
    for days, size in [(0, 10), (1, 10), (2, 10), (40, 0)]:
        (path := folder / f"{days}-cache").write_bytes(b"x" * size)
        os.utime(path, (time.time() - days * 86400,) * 2)
    assert _cache.private_cache() == folder
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert sorted(path.name for path in folder.iterdir()) == ["0-cache", "1-cache"]


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hunter2@bucket/run",
        "https://me:hunter2@host/run",
        "ftp://host/hunter2",
        "gs://b/r?key=hunter2",
    ],
)
def test_errors_repeat_no_secret_of_a_url(url):
    for open_ in (
        lambda: dj.Checkpoints(url, dj.Workers(1)),
        lambda: dj.load(url),
        lambda: dj.Island(url, every=1),
    ):
        with pytest.raises(ValueError, match="store") as caught:
            open_()
        assert "hunter2" not in str(caught.value)

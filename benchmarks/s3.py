"""A real S3 server, SeaweedFS, for tests and benchmarks.

Its other ports have no authentication, so it runs only in a network namespace: put `ISOLATED`
before the command that starts it, or start it on a host of `network.py`.
"""

import functools
import json
import os
import secrets
import shutil
import subprocess
import time

#: A network with only a loopback. Whatever was started inside ends with the command.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "-"]
KEYS = {"accessKey": "tester", "secretKey": "only-for-this-test"}
PORT = 8333
#: For so many seconds after its start, the server holds writes back.
WARM_UP = 16
#: With the master's default gRPC port, each part is redirected to the master that it has reached.
#: Its two connections then race, and in some starts the server keeps a core busy for good.
_PORTS = ("master.port", "master.port.grpc", "filer.port", "volume.port", "s3.port.grpc")


def environment(address="127.0.0.1", port=PORT):
    """With these, no client looks for credentials or for a cloud."""
    return {
        "AWS_ENDPOINT_URL": f"http://{address}:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEYS["accessKey"],
        "AWS_SECRET_ACCESS_KEY": KEYS["secretKey"],
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": address,
    }


@functools.cache
def unavailable():
    """Why the server can't run on this machine, or None if it can."""
    if not shutil.which("weed"):
        return "needs SeaweedFS (conda-forge: seaweedfs)"
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        return "making a network namespace is not allowed here"
    return None


class Server:
    """Has the bucket `runs`, and keeps it in `folder`. `prefix` is that of a host."""

    def __init__(self, folder, address="127.0.0.1", prefix=()):
        self.folder, self.address, self.prefix = folder, address, prefix
        folder.mkdir(exist_ok=True)
        identity = {"name": "tester", "credentials": [KEYS], "actions": ["Admin"]}
        (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
        # Its parts talk through sockets in /tmp that are named by their ports. With the usual
        # ports, servers in different namespaces would reach each other.
        first = 10_000 + len(_PORTS) * secrets.randbelow(2000)
        self.ports = {name: first + i for i, name in enumerate(_PORTS)}
        self.start()
        master, grpc, filer, *_ = self.ports.values()
        shell = [*prefix, "weed", "shell", f"-master={address}:{master}.{grpc}"]
        shell += [f"-filer={address}:{filer}"]
        command = b"s3.bucket.create -name runs\n"
        subprocess.run(shell, input=command, check=True, capture_output=True)

    def start(self):
        folder, log = self.folder, self.folder / "log"
        options = [f"-ip={self.address}", f"-ip.bind={self.address}", "-master.telemetry=false"]
        options += ["-master.volumeSizeLimitMB=512", "-volume.max=64", "-volume.minFreeSpace=0"]
        options += ["-s3", f"-s3.config={folder}/identities.json", f"-dir={folder}"]
        options += [f"-{name}={port}" for name, port in self.ports.items()]
        with log.open("w") as file:
            command = [*self.prefix, "weed", "server", *options]
            self.process = subprocess.Popen(command, cwd=folder, stderr=file)
        while "Start Seaweed S3 API" not in log.read_text():
            if self.process.poll() is not None:
                raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.2)

    def kill(self):
        self.process.kill()
        self.process.wait()

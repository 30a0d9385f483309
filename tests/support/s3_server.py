"""A real S3 server, SeaweedFS, on loopback and with made-up credentials."""

import contextlib
import json
import os
import secrets
import socket
import subprocess

from commands import wait_until

HOST, BUCKET = "127.0.0.1", "bucket"
SERVICES = "master", "volume", "filer", "s3"
IDENTITIES = {"owner": ["Admin"], "user": ["Read", "Write", "List"], "reader": ["Read", "List"]}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def environment(port, identity="user"):
    """Variables that keep a client from the machine's own credentials and from any other host."""
    inherited = [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]
    return dict.fromkeys(inherited) | {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": identity,
        "AWS_SECRET_ACCESS_KEY": f"secret-of-{identity}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_CONFIG_DIR": os.devnull,
        "no_proxy": HOST,
    }


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


@contextlib.contextmanager
def serving(folder):
    """Yields the port of a server that has one empty bucket."""
    identities = [
        {"name": n, "credentials": [{"accessKey": n, "secretKey": f"secret-of-{n}"}], "actions": a}
        for n, a in IDENTITIES.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = ports | {
        "ip": HOST,
        "ip.bind": HOST,
        "dir": ".",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 100,
        "volume.minFreeSpace": "10MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("w") as log:
        env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        wait_until(lambda: _listens(ports["s3.port"]) or server.poll() is not None)
        assert server.poll() is None, (folder / "log").read_text()
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()


class Place:
    """A new folder in the bucket, as its owner sees it."""

    def __init__(self, port):
        import s3fs  # The other tests run without it.

        self.url = f"s3://{BUCKET}/{secrets.token_hex(4)}"
        self.setting = f"checkpoint.dir={self.url}"
        self.fs = s3fs.S3FileSystem(
            key="owner",
            secret="secret-of-owner",
            endpoint_url=f"http://{HOST}:{port}",
            use_listings_cache=False,
        )
        self.fs.makedirs(BUCKET, exist_ok=True)

    def files(self, run, folder="checkpoints"):
        home = f"{self.url}/{run.summary['id']}/{folder}".removeprefix("s3://")
        return {path.removeprefix(f"{home}/"): path for path in self.fs.find(home)}

    def steps(self, run):
        """Returns the steps that have any file, and those that have a manifest."""
        names = [name.partition("/") for name in self.files(run)]
        published = [int(step) for step, _, name in names if name == "manifest.json"]
        return sorted({int(step) for step, _, _ in names}), sorted(published)

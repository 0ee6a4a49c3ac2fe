"""SeaweedFS, a real S3 server, on loopback."""

import json
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
import httpx
from botocore.config import Config

from .programs import program
from .server import wait_until

KEY, SECRET = "test-key", "test-secret"
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


class SeaweedFS:
    def __init__(self, process, endpoint, folder):
        self._process = process
        # Nothing is taken from the machine's own AWS settings, or from a metadata service.
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "absent"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "absent"),
            "no_proxy": "127.0.0.1",
        }

    def connect(self):
        """Once `environment` is set."""
        self.client = boto3.Session().client("s3", config=Config(retries={"max_attempts": 0}))
        self.client.create_bucket(Bucket="bucket")

    def put(self, key, data):
        self.client.put_object(Bucket="bucket", Key=key, Body=data)

    def upload(self, folder, prefix):
        for file in sorted(folder.iterdir(), key=lambda file: file.name == "manifest.json"):
            self.put(f"{prefix}/{file.name}", file.read_bytes())

    def keys(self, prefix):
        found = self.client.list_objects_v2(Bucket="bucket", Prefix=f"{prefix}/")
        return {each["Key"].removeprefix(f"{prefix}/") for each in found.get("Contents", ())}

    @contextmanager
    def frozen(self):
        """The worst outage: connections are accepted, and never answered."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def has_unread_request(self):
        port = f":{httpx.URL(self.environment['AWS_ENDPOINT_URL']).port:04X}"
        sockets = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
        return any(row[1].endswith(port) and int(row[4].split(":")[1], 16) for row in sockets)


@contextmanager
def running_seaweedfs(folder):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
        ports = {name: each.getsockname()[1] for name, each in zip(_PORTS, sockets, strict=True)}
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    options = ports | {
        "ip": "127.0.0.1",
        "dir": folder,
        "s3": "true",
        "s3.config": folder / "users.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
        "master.telemetry": "false",
        "master.peers": "none",  # or else the first write waits 15 s for an election
        "master.volumeSizeLimitMB": 256,
        "volume.max": 30,
        "volume.minFreeSpace": "1MiB",
    }
    command = [program("weed"), "server", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"

    def answers():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(httpx.TransportError):
            return client.get(endpoint)

    try:
        with httpx.Client(trust_env=False) as client:
            wait_until(answers)
        yield SeaweedFS(process, endpoint, folder)
    finally:
        process.kill()
        process.wait()

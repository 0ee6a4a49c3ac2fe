"""A real Ray cluster that contacts nothing beyond this machine."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

ON_LOOPBACK = {
    # Ray then takes 127.0.0.1 as the node's address, and seeks no route to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",  # It would query a Prometheus on port 9090.
    "TPU_VISIBLE_CHIPS": "",  # A TPU's type would be asked of Google's metadata address.
    "CUDA_VISIBLE_DEVICES": "99",  # Ray allows a node one GPU then, and no real one is used.
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_REGION": "us-east-1",
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_CONFIG_FILE": os.devnull,
    "RAY_AUTH_MODE": "token",
    "RAY_memory_monitor_refresh_ms": "0",  # Other tests' memory must not cost a worker its life.
}


@dataclass
class LocalCluster:
    environment: dict[str, str]  # for its drivers
    keeper: subprocess.Popen
    answers: object
    address: str = ""
    raylets: list[psutil.Process] = field(default_factory=list)

    def add_node(self, **options):
        print(json.dumps(options), file=self.keeper.stdin, flush=True)
        self.address, raylet = self.answers.readline().split()
        self.raylets.append(psutil.Process(int(raylet)))
        return self.raylets[-1]

    def remove_node(self, raylet):
        raylet.terminate()
        # Its parent collects it only at the end.
        while raylet.is_running() and raylet.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)

    def processes(self):
        return psutil.Process(self.keeper.pid).children(recursive=True)


@contextmanager
def local_cluster(nodes=2, **variables):
    # Short, since Ray keeps its sockets there.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "AWS_"))}
        own = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex()}
        environment = inherited | ON_LOOPBACK | own | variables
        reading, writing = os.pipe()
        command = [sys.executable, "-P", Path(__file__).with_name("ray_nodes.py"), str(writing)]
        options = {"stdin": subprocess.PIPE, "text": True, "pass_fds": [writing], "cwd": folder}
        with (
            subprocess.Popen(command, env=environment, **options) as keeper,
            os.fdopen(reading) as answers,
        ):
            os.close(writing)
            cluster = LocalCluster(environment, keeper, answers)
            try:
                for _ in range(nodes):
                    cluster.add_node()
                yield cluster
            finally:
                started = cluster.processes()
                keeper.stdin.close()
                keeper.wait()
                for process in psutil.wait_procs(started, timeout=1)[1]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()

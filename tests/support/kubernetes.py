"""A real Kubernetes API server on loopback. It has no nodes, so it admits pods and starts none."""

import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import yaml

from support.programs import program
from support.server import PATIENCE, wait_until


@contextmanager
def api_server(folder):
    """Yields a function that runs kubectl against it, and against no cluster of the user's."""
    store, peer, port = _free_ports(3)
    token, key = secrets.token_hex(), folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    make_key = ["ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key]
    subprocess.run([program("openssl"), *make_key], check=True)
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(yaml.safe_dump(config))
    client = [program("kubectl"), f"--kubeconfig={folder}/config", f"--cache-dir={folder}/cache"]

    def kubectl(*arguments, text="", succeeds=True):
        done = subprocess.run(
            [*client, *arguments], input=text, capture_output=True, text=True, timeout=PATIENCE
        )
        assert succeeds in (None, done.returncode == 0), done.stderr
        return done

    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": f"http://127.0.0.1:{store}",
        "advertise-client-urls": f"http://127.0.0.1:{store}",
        "listen-peer-urls": f"http://127.0.0.1:{peer}",
        "unsafe-no-fsync": "true",
    }
    api = {
        "etcd-servers": f"http://127.0.0.1:{store}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "service-account-issuer": f"https://127.0.0.1:{port}",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.0.0.0/24",
        "endpoint-reconciler-type": "none",
    }
    with _running("etcd", etcd), _running("kube-apiserver", api) as server:

        def is_ready():
            assert server.poll() is None, "The API server exited."
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)):
                    return False
            return kubectl("get", "--raw=/readyz", succeeds=None).returncode == 0

        wait_until(is_ready)
        yield kubectl


@contextmanager
def _running(name, options):
    words = [program(name), *(f"--{key}={value}" for key, value in options.items())]
    with subprocess.Popen(words) as process:
        try:
            yield process
        finally:
            process.kill()


def _free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]

import gzip
import json
import resource
import signal
import subprocess
import tarfile
from contextlib import closing

import httpx
import pytest

from support.server import COMMAND, PATIENCE, running_server, wait_until


def is_listening(server):
    try:
        server.connect().close()
    except ConnectionError:
        return False
    return True


def test_sigterm_turns_unready_then_drains_and_exits_zero(start_gated, images, assert_answers):
    with start_gated("--shutdown-grace", 600) as gated:
        server = gated.server
        with gated.stalled(images[0]) as first:
            server.process.terminate()
            wait_until(lambda: server.client.get("/readyz").status_code == 503)
            assert server.client.get("/healthz").headers["connection"] == "close"
            late = gated.send(images[1])
            gated.wait_for_queue(2)
            server.process.terminate()  # A second signal ends the grace.
            wait_until(lambda: not is_listening(server))
        assert_answers(gated.reply(first)[1], images[0])
        assert_answers(gated.reply(late)[1], images[1])
        assert server.process.wait(PATIENCE) == 0


def send_slow_archive(gated, state):
    """Returns once it has arrived, and its check, which takes many seconds, is under way."""
    archive = gzip.compress(tarfile.TarInfo("a.png").tobuf() * 1000) * 900
    archive += gzip.compress(bytes(1024))
    connection = gated.send(archive, "/v1/jobs")
    wait_until(lambda: len(archive) in [each.stat().st_size for each in archives(state)])
    return connection


def archives(state):
    return list(state.glob("jobs/*/archive"))


def test_those_who_leave_get_no_job_and_what_the_drain_cannot_finish_is_told_to_retry(
    start_gated, images, tmp_path
):
    def assert_turned_away(connection):
        with closing(connection):
            response = connection.getresponse()
            assert response.status == 503
            assert json.load(response)["error"]["code"] == "shutting_down"
            assert response.headers["Retry-After"]
            assert response.headers["X-Request-ID"]

    with start_gated("--drain-timeout", 0.1, "--state-dir", tmp_path) as gated:
        server = gated.server
        send_slow_archive(gated, tmp_path).close()
        wait_until(lambda: '"path":"/v1/jobs"' in server.output())
        assert '"path":"/v1/jobs","status":499' in server.output()
        assert server.client.get("/v1/jobs").json() == {"jobs": []}

        with gated.stalled(images[0]) as in_engine:
            waiting = [gated.send(images[1]), send_slow_archive(gated, tmp_path)]
            for path in ("/v1/predict", "/v1/jobs"):
                waiting.append(gated.send(b"a start", path, {"Content-Length": "99"}))
            wait_until(lambda: len(archives(tmp_path)) == 2)
            gated.wait_for_queue(2)
            server.process.terminate()
            for connection in waiting:
                assert_turned_away(connection)
            assert "timeout graceful shutdown exceeded" not in server.output()
            assert_turned_away(in_engine)
        assert server.process.wait(PATIENCE) == 0
        assert not archives(tmp_path)


def test_it_starts_under_kubernetes_and_ctrl_c_skips_the_grace(tiny_bundle):
    env = {
        "LAPLACE_SERVE_PORT": "tcp://127.0.0.1:8000",
        "LAPLACE_SERVE_SERVICE_HOST": "127.0.0.1",
        "LAPLACE_SERVE_SHUTDOWN_GRACE": "600",
    }
    command = ("sh", "-c", 'ulimit -Sn 200 && exec "$@"', "sh", *COMMAND)
    with running_server(tiny_bundle, env=env, command=command) as server:
        if hasattr(resource, "prlimit"):
            assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)[0] > 200
        wait_until(lambda: f"curl -F file=@photo.jpg {server.url}/v1/predict" in server.output())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.output()


@pytest.mark.parametrize("fault", ["port", "bundle"])
def test_a_failed_start_is_one_line(server, tiny_bundle, tmp_path, fault):
    port, bundle, cause = {
        "port": (httpx.URL(server.url).port, tiny_bundle, "in use"),
        "bundle": (0, tmp_path / "absent", "absent"),
    }[fault]
    command = [*COMMAND, "serve", str(bundle), "--port", str(port)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert finished.returncode != 0
    [line] = finished.stderr.splitlines()
    assert cause in line

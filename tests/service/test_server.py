import signal
import subprocess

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


def test_what_the_drain_cannot_finish_is_told_to_retry(start_gated, images):
    with start_gated("--drain-timeout", 0.1) as gated:
        with gated.stalled(images[0]) as first:
            waiting = gated.send(images[1])
            gated.wait_for_queue(2)
            gated.server.process.terminate()
            status, reply = gated.reply(waiting)
        first.close()
        assert (status, reply["error"]["code"]) == (503, "shutting_down")
        assert gated.server.process.wait(PATIENCE) == 0


def test_it_starts_under_kubernetes_and_ctrl_c_skips_the_grace(tiny_bundle):
    env = {
        "LAPLACE_SERVE_PORT": "tcp://127.0.0.1:8000",
        "LAPLACE_SERVE_SERVICE_HOST": "127.0.0.1",
        "LAPLACE_SERVE_SHUTDOWN_GRACE": "600",
    }
    with running_server(tiny_bundle, env=env) as server:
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

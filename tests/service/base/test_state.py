import json
import os
from contextlib import contextmanager

import pytest

from laplace_serve.service.base.settings import Settings
from laplace_serve.service.base.state import StateFolder
from support.jobs import ended, numbered, refusal, submit
from support.server import running_server, wait_until


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def sharing_server(bundle, *options):
    return running_server(bundle, *options, env={"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]})


@contextmanager
def claim(bundle, port):
    state = StateFolder(Settings(bundle=bundle, port=port))
    yield state.path
    state.release()


def test_the_folder_of_a_release_is_found(tmp_path):
    folder = tmp_path / "state/laplace-serve/server-3"
    folder.mkdir(parents=True)
    last = {"host": "127.0.0.1", "port": 8000, "bundle": "/models"}
    (folder / "server.json").write_text(json.dumps(last))
    with claim("/models", 8000) as found:
        assert found == folder


def test_a_server_finds_its_folder_again_by_port_or_else_by_bundle():
    with claim("a", 8000) as first, claim("a", 8001) as second, claim("b", 8002) as third:
        assert len({first, second, third}) == 3
    for bundle, port, expected in [("a", 8001, second), ("c", 8000, first), ("b", 9000, third)]:
        with claim(bundle, port) as folder:
            assert folder == expected
    with claim("d", 9001) as folder:
        assert folder not in (first, second, third)


def test_two_servers_with_default_settings_keep_their_own_jobs(tiny_bundle, images):
    with sharing_server(tiny_bundle) as first, sharing_server(tiny_bundle) as second:
        assert "its jobs are not visible here" in second.output()
        for server in (first, second):
            job = ended(server, submit(server, numbered(images)))
            assert server.client.get("/v1/jobs").json() == {"jobs": [job]}


def test_a_restart_during_the_drain_waits_for_the_jobs(tiny_bundle, images):
    with sharing_server(tiny_bundle, "--shutdown-grace", 600) as old:
        job = ended(old, submit(old, numbered(images)))
        old.process.terminate()
        with sharing_server(tiny_bundle) as new:
            assert refusal(new.client.get("/v1/jobs")) == (503, "jobs_unavailable")
            old.process.terminate()
            wait_until(lambda: new.client.get("/v1/jobs").is_success)
            assert new.client.get("/v1/jobs").json() == {"jobs": [job]}


def test_a_server_with_no_jobs_hands_its_folder_on_too(tiny_bundle, tmp_path):
    with sharing_server(tiny_bundle, "--max-jobs", 0, "--shutdown-grace", 600) as old:
        [folder] = tmp_path.glob("state/*/server-*")
        old.process.terminate()
        wait_until((folder / "stopping").exists)
        assert StateFolder(Settings(bundle=tiny_bundle)).path == folder
        old.process.terminate()


def test_a_server_takes_over_a_folder_once_the_other_lets_go(tiny_bundle, tmp_path):
    other = StateFolder(Settings(bundle=tiny_bundle, state_dir=tmp_path))
    other.claim()
    with running_server(tiny_bundle, "--state-dir", tmp_path) as server:
        assert "Another server is using" in server.client.get("/v1/jobs").text
        other.release()
        wait_until(lambda: server.client.get("/v1/jobs").status_code == 200)


@pytest.mark.parametrize(("max_jobs", "remedy"), [(1, "--state-dir"), (0, "--max-jobs")])
def test_predictions_are_served_without_a_writable_home(
    tiny_bundle, tmp_path, images, max_jobs, remedy
):
    (tmp_path / "file").touch()  # Not even root can make a folder inside it.
    env = {"HOME": str(tmp_path / "file"), "XDG_STATE_HOME": ""}
    with running_server(tiny_bundle, "--max-jobs", max_jobs, env=env) as server:
        assert server.client.post("/v1/predict", content=images[0]).status_code == 200
        response = server.client.post("/v1/jobs", content=numbered(images))
        assert refusal(response) == (503, "jobs_unavailable")
        assert remedy in response.text
        assert "Traceback" not in server.output()

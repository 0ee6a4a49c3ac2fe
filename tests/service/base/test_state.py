import json
import os
import shutil

import pytest
from starlette.testclient import TestClient

from laplace_serve.service import create_app
from laplace_serve.service.base.settings import Settings
from laplace_serve.service.base.state import state_folder
from support.jobs import ended, numbered, refusal, submit
from support.server import running_server, wait_until


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def sharing_server(bundle, *options):
    return running_server(bundle, *options, env={"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]})


def folder_of(bundle, port):
    return state_folder(Settings(bundle=bundle, port=port))


def test_the_folders_of_the_first_release_are_found(tmp_path):
    root = tmp_path / "state/laplace-serve"
    notes = ["{", "[1]", *(("/a", 8000), ("/b", 8000), ("/c", 8001), ("/d", 0))]
    for number, note in enumerate(notes, 1):
        (root / f"server-{number}").mkdir(parents=True)
        if isinstance(note, tuple):
            note = json.dumps({"host": "127.0.0.1", "port": note[1], "bundle": note[0]})
        (root / f"server-{number}/server.json").write_text(note)
    for bundle, port, name in [
        ("/a", 8000, "server-3"),
        ("/b", 8000, "server-4"),
        ("/refitted", 8001, "server-5"),
        ("/d", 0, "server-6"),
        ("/b", 0, "server-4"),  # `create_app` noted the default port.
        ("/a", 9000, "port-9000"),
    ]:
        assert folder_of(bundle, port) == root / name


def test_a_folder_goes_by_the_port_or_with_none_by_the_bundle():
    assert folder_of("a", 8000) == folder_of("b", 8000)
    servers = [("a", 8000), ("a", 8001), ("a", 0), ("b", 0)]
    assert len({folder_of(*server) for server in servers}) == 4
    assert folder_of("/models", 0).name == "bundle-8452a47cea3c"  # Users' jobs are under this name.


def test_two_embedded_applications_keep_their_own_jobs(tiny_bundle, tmp_path, images):
    bundles = tiny_bundle, shutil.copytree(tiny_bundle, tmp_path / "other")
    first, second = (TestClient(create_app(bundle, device="cpu")) for bundle in bundles)
    with first, second:
        for client in (first, second):
            job = client.post("/v1/jobs", content=numbered(images[:1])).json()
            assert [each["id"] for each in client.get("/v1/jobs").json()["jobs"]] == [job["id"]]


def test_a_restart_during_the_drain_waits_for_the_jobs(tiny_bundle, images):
    with sharing_server(tiny_bundle, "--shutdown-grace", 600) as old:
        job = ended(old, submit(old, numbered(images)))
        old.process.terminate()
        with sharing_server(tiny_bundle) as new:
            assert refusal(refused := new.client.get("/v1/jobs")) == (503, "jobs_unavailable")
            assert "Another server is using" in refused.text
            old.process.terminate()
            wait_until(lambda: new.client.get("/v1/jobs").is_success)
            assert new.client.get("/v1/jobs").json() == {"jobs": [job]}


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
        assert ("Retry-After" in response.headers) == bool(max_jobs)
        assert "Traceback" not in server.output()

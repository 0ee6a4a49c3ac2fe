import shutil
import sqlite3
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from laplace_serve.models.predictor import Predictor
from laplace_serve.service import create_app
from laplace_serve.service.base.errors import StoreLostError
from laplace_serve.service.jobs.runner import Runner
from laplace_serve.service.jobs.store import Store, take_snapshot
from laplace_serve.service.registry.catalog import Models
from support.archives import tar_of
from support.jobs import (
    FAULTY_COMMAND,
    ended,
    numbered,
    refusal,
    results,
    submit,
    wait_for_progress,
)
from support.server import PATIENCE, running_server, wait_until
from support.toy import fit_toy

# Schema 1, left by a server that was killed during its second job. Never make it again.
FROZEN_STORE = Path(__file__).parents[2] / "fixtures" / "job-store-1.tar.gz"


@pytest.fixture
def options(tmp_path):
    return ["--state-dir", tmp_path / "state", "--batch-size", 4, "--workers", 2]


@pytest.fixture
def start(tiny_bundle, tmp_path, options):
    def start(bundle=tiny_bundle, **env):
        env["GATE"] = str(tmp_path / "gate")
        return running_server(bundle, *options, env=env, command=FAULTY_COMMAND)

    return start


def names(count):
    return [f"{number}.png" for number in range(count)]


def test_jobs_outlive_a_kill_and_their_bundle(
    start, tiny_bundle, tmp_path, images, predictor, assert_answers
):
    bundle = shutil.copytree(tiny_bundle, tmp_path / "served")
    newer = fit_toy(tmp_path / "newer", val_count=100)
    sent = images * 10 + [images[0] + b"WAIT"] + images * 10
    (tmp_path / "gate").touch()
    with start(bundle) as server:
        running, queued = submit(server, numbered(sent)), submit(server, numbered(images))
        wait_for_progress(server, running)
        before = results(server, running, partial=True)
        server.process.kill()
    (tmp_path / "gate").unlink()
    shutil.copytree(newer, bundle, dirs_exist_ok=True)  # in place, as `cp` does
    with (tmp_path / "state" / running.removeprefix("/v1/") / "results.jsonl").open("a") as file:
        file.write('{"written": "but never counted"}\n{"half')

    with start(bundle) as server:
        assert server.client.post("/v1/predict", content=sent[0]).json()["version"] != (
            predictor.version
        )
        for path, expected in [(running, sent), (queued, images)]:
            assert ended(server, path)["summary"]["scored"] == len(expected)
            lines = results(server, path)
            assert [line["input"] for line in lines] == names(len(expected))
            assert {line["version"] for line in lines} == {predictor.version}
            for line, image in zip(lines, expected, strict=True):
                assert_answers(line, image)
        assert results(server, running)[: len(before)] == before

        wait_until(lambda: not list(tmp_path.glob("state/jobs/*.bundle")))
        (bundle / "head.safetensors").write_bytes(b"half copied")
        response = server.client.post("/v1/jobs", content=numbered(images))
        assert refusal(response) == (409, "bundle_changed")


def test_a_job_goes_on_after_an_orderly_stop(start, tmp_path, images):
    sent = images * 10 + [images[0] + b"WAIT"] + images * 50
    (tmp_path / "gate").touch()
    with start() as server:
        path = submit(server, numbered(sent))
        wait_for_progress(server, path)
        server.process.terminate()
        with closing(sqlite3.connect(tmp_path / "state/jobs/jobs.sqlite")) as store:
            wait_until(lambda: store.execute("SELECT state FROM jobs").fetchall() == [("queued",)])
        (tmp_path / "gate").unlink()
        assert server.process.wait(PATIENCE) == 0
    with start() as server:
        assert ended(server, path)["summary"]["scored"] == len(sent)
        assert [line["input"] for line in results(server, path)] == names(len(sent))


def test_images_that_kill_the_process_cause_no_crash_loop(
    start, tiny_bundle, tmp_path, options, images
):
    fatal = images[0] + b"FATAL"
    (tmp_path / "gate").touch()
    with start() as server:
        submit(server, numbered([images[0] + b"WAIT"]))
        hopeless = submit(server, numbered([*images, fatal, *images, *[fatal] * 5]))
        innocent = submit(server, numbered(images))
        (tmp_path / "gate").unlink()
        server.process.wait(PATIENCE)
    command = [*FAULTY_COMMAND, "serve", tiny_bundle, "--port", 0, "--device", "cpu", *options]
    for _ in range(4):  # twice for each of the first two
        death = subprocess.run(list(map(str, command)), capture_output=True, timeout=PATIENCE)
        assert death.returncode == -9

    with start() as server:
        assert ended(server, innocent)["summary"]["scored"] == len(images)
        job = ended(server, hopeless)
        assert (job["state"], job["error"]["code"]) == ("failed", "crashed")
        assert "'25.png'" in job["error"]["message"]
        lines = results(server, hopeless, partial=True)
        codes = [line.get("error", {}).get("code") for line in lines]
        assert codes == [None] * 12 + ["crashed"] + [None] * 12


def test_a_full_disk_harms_no_other_job(start, tmp_path, images):
    (tmp_path / "gate").touch()
    with start(FILE_LIMIT=str(2**19)) as server:
        first = submit(server, numbered([images[0] + b"WAIT"]))
        too_many_results = submit(server, tar_of([(f"{0:0400}.png", b"")] * 2000, "gz"))
        last = submit(server, numbered(images))
        response = server.client.post("/v1/jobs", content=numbered(images * 100))
        assert refusal(response) == (507, "disk_full")
        (tmp_path / "gate").unlink()

        job = ended(server, too_many_results)
        assert (job["state"], job["error"]["code"]) == ("failed", "disk_full")
        assert len(results(server, too_many_results, partial=True)) == job["progress"]["done"] > 0
        assert [ended(server, path)["state"] for path in (first, last)] == ["succeeded"] * 2


def test_the_store_of_the_first_release_still_opens(start, tmp_path, options):
    with tarfile.open(FROZEN_STORE) as archive:
        archive.extractall(tmp_path / "state", filter="data")
    options += ["--job-retention", 1e12]
    with start() as server:
        cut_off, finished = server.client.get("/v1/jobs").json()["jobs"]
        assert (finished["state"], finished["summary"]["errors"]) == ("succeeded", 1)
        assert [line["input"] for line in results(server, f"/v1/jobs/{finished['id']}")] == names(3)

        path = f"/v1/jobs/{cut_off['id']}"
        assert ended(server, path)["summary"]["scored"] == 40
        lines = results(server, path)
        assert [line["input"] for line in lines] == names(40)
        # All are one image. The first result was in the store, and the last is of today.
        for field in ("version", "label", "confidence", "ood_p_value"):
            assert lines[-1][field] == pytest.approx(lines[0][field], abs=1e-5)


def test_jobs_that_no_key_can_reach_step_aside_until_they_expire(start, tmp_path, options, images):
    with tarfile.open(FROZEN_STORE) as archive:  # Its jobs were made with no key.
        archive.extractall(tmp_path / "state", filter="data")
    options += ["--job-retention", 1e12, "--max-jobs", 1]
    with start(LAPLACE_SERVE_API_KEYS="a-key-of-some-length") as server:
        server.client.headers["X-API-Key"] = "a-key-of-some-length"
        assert "can reach: 2, of which 1 are unfinished" in server.output()
        assert ended(server, submit(server, numbered(images)))["state"] == "succeeded"
        assert server.metric("laplace_serve_jobs", state="queued") == 1

    with closing(Store(tmp_path / "state", [None])) as store:
        store.expire(0)
        assert store.queue()
    with closing(Store(tmp_path / "state", ["another"])) as store:
        store.expire(0)
        assert not any(store.counts.values())


def test_an_emptied_table_is_noticed_and_a_closed_store_asks_for_a_retry(tmp_path):
    with closing(Store(tmp_path, [None])) as store:
        store.delete("none")
        assert store.is_in_place()
        (tmp_path / "jobs/jobs.sqlite").write_bytes(b"")
        assert not store.is_in_place()
    with pytest.raises(StoreLostError):
        store.queue()


def test_a_newer_store_is_refused_and_left_alone(start, tmp_path, images):
    file = tmp_path / "state/jobs/jobs.sqlite"
    file.parent.mkdir(parents=True)
    with closing(sqlite3.connect(file)) as store:
        store.execute("PRAGMA user_version = 999")
    before = file.read_bytes()
    with start() as server:
        response = server.client.get("/v1/jobs")
        assert refusal(response) == (503, "jobs_unavailable")
        assert "Upgrade laplace-serve" in response.text
        assert server.client.post("/v1/predict", content=images[0]).status_code == 200
    assert file.read_bytes() == before


def test_only_files_that_cannot_be_overwritten_are_linked(tiny_bundle, tmp_path):
    bundle = shutil.copytree(tiny_bundle, tmp_path / "served")
    (bundle / "backbone.onnx").chmod(0o444)
    take_snapshot(Predictor.load(bundle, device="cpu"), tmp_path / "kept.bundle")
    links = {file.name: file.stat().st_nlink for file in (tmp_path / "kept.bundle").iterdir()}
    assert links == {"backbone.onnx": 2, "head.safetensors": 1, "manifest.json": 1}


def test_a_job_that_is_cancelled_while_its_model_loads_has_not_failed(
    tiny_bundle, tmp_path, images, caplog, monkeypatch
):
    def cancel_and_load(self, name, folder):
        (running,) = client.get("/v1/jobs").json()["jobs"]
        client.post(f"/v1/jobs/{running['id']}/cancel")  # which deletes the folder
        cancelled.append(running)
        return load_copy(self, name, folder)

    load_copy, cancelled = Models.load_copy, []
    monkeypatch.setattr(Models, "load_copy", cancel_and_load)
    monkeypatch.setattr(Runner, "_working_predictor", lambda *_: None)
    with TestClient(create_app(tiny_bundle, device="cpu", state_dir=tmp_path)) as client:
        client.post("/v1/jobs", content=numbered(images))
        wait_until(lambda: cancelled)
    assert "failed" not in caplog.text

"""A server with two models, whose engines and state folder fail under it."""

import base64
import copy
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from laplace_serve.service.registry import health
from support.jobs import FAULTY_COMMAND, ended, numbered, refusal, results, submit
from support.server import running_server, wait_until

PROBES = ("/healthz", "/v2/health/live", "/readyz", "/v2/health/ready")
WELL = (200, 200, 200, 200)
ONE_DOWN = (200, 200, 200, 503)
LOST = (503, 503, 503, 503)


@pytest.fixture(scope="module")
def folders(tiny_bundle, tmp_path_factory):
    root = tmp_path_factory.mktemp("health")
    for name in "ab":
        shutil.copytree(tiny_bundle, root / "models" / name)
    (root / "faults").mkdir()
    return SimpleNamespace(**{name: root / name for name in ("models", "faults", "state", "gate")})


@pytest.fixture(scope="module")
def running(folders):
    env = {"ENGINE_FAULTS": str(folders.faults), "GATE": str(folders.gate)}
    options = ["--state-dir", folders.state, "--default-model", "a", "--poll-interval", 0.1]
    options += ["--processes", 1]  # The faults wrap a local engine. test_processes.py has the rest.
    with running_server(folders.models, *options, env=env, command=FAULTY_COMMAND) as server:
        yield server


@pytest.fixture
def server(running, folders):
    yield running
    mend(running, folders)


def mend(server, folders):
    for file in [*folders.faults.iterdir(), folders.gate]:
        file.unlink(missing_ok=True)
    wait_until(lambda: probes(server) == WELL)


def probes(server):
    return tuple(server.client.get(path).status_code for path in PROBES)


def predict(server, image, model="a"):
    return server.client.post(f"/v1/models/{model}/predict", content=image)


def batch(server, images, **headers):
    texts = [base64.b64encode(image).decode() for image in images]
    return server.client.post("/v1/predict/batch", json={"images": texts}, headers=headers)


def infer(server, value):
    data = np.full(3 * 16 * 16, value).tolist()
    tensor = {"name": "pixels", "datatype": "FP32", "shape": [1, 3, 16, 16], "data": data}
    return server.client.post("/v2/models/a/infer", json={"inputs": [tensor]})


def test_bad_images_never_put_an_engine_down(server, images):
    for _ in range(5):
        assert predict(server, images[0][:40]).status_code == 422
        assert batch(server, [b"text", images[0][:40]]).status_code == 200
        assert infer(server, 3e38).status_code == 422  # It overflows.
        assert infer(server, 77.0).status_code == 500  # It makes the engine raise.
        assert probes(server) == WELL
    assert "has failed" not in server.output()


def test_a_reload_mends_an_engine(server, folders, images, assert_answers):
    (folders.faults / "a").write_text("old")
    assert refusal(predict(server, images[0])) == (503, "model_unavailable")
    wait_until(lambda: probes(server) == WELL)
    assert_answers(predict(server, images[0]).json(), images[0])


def test_a_lost_device_fails_every_probe_and_jobs_wait(server, folders, images, assert_answers):
    for name in "ab":
        (folders.faults / name).write_text("raise")
    job = submit(server, numbered(images))
    wait_until(lambda: probes(server) == LOST)  # though nothing was asked of b

    assert predict(server, images[0]).headers["retry-after"]
    assert infer(server, 0.0).status_code == 503
    for reply in (
        batch(server, images),
        batch(server, [b"text", *images]),
        batch(server, images, accept="application/x-ndjson"),
    ):
        assert refusal(reply) == (503, "model_unavailable")
    waiting = server.client.get(job).json()
    assert (waiting["finished"], waiting["progress"]["done"]) == (None, 0)

    mend(server, folders)
    assert ended(server, job)["state"] == "succeeded"
    for result, image in zip(results(server, job), images, strict=True):
        assert_answers(result, image)


def test_one_model_that_gives_nan_leaves_the_other_in_service(server, folders, images):
    (folders.faults / "b").write_text("nan")
    failures = server.output().count("reloading did not help")
    assert refusal(predict(server, images[0], "b")) == (503, "model_unavailable")
    wait_until(lambda: server.output().count("reloading did not help") > failures)
    assert probes(server) == ONE_DOWN
    assert predict(server, images[0]).status_code == 200
    assert server.client.get("/v2/models/a/ready").status_code == 200
    reply = server.client.get("/v2/models/b/ready")
    assert (reply.status_code, reply.json()) == (503, {"name": "b", "ready": False})
    assert "has failed" in server.client.get("/v1/models/b").json()["load_errors"][0]
    assert server.metric("laplace_serve_model_load_failing", model="b") == 1


def test_a_fatal_cuda_error_fails_liveness_though_another_model_works(server, folders, images):
    (folders.faults / "b").write_text("raise")
    assert refusal(predict(server, images[0], "b")) == (503, "model_unavailable")
    wait_until(lambda: probes(server) == (503, 503, 200, 503))


def test_an_engine_that_hangs_fails_every_probe(server, folders, images):
    (folders.faults / "a").write_text("hang")
    job = submit(server, numbered(images[:1]))
    wait_until(lambda: probes(server) == LOST)
    mend(server, folders)
    assert ended(server, job)["state"] == "succeeded"


@pytest.mark.parametrize(
    ("earlier", "size", "pause", "noticed"),
    [
        ([], 1, 0, 300),  # A first call may have to warm up.
        ([0.01], 8, 0, 30),
        ([0.01], 8, 3600, 28),
        ([2], 1, 0, 40),
        ([2], 4, 0, 160),
        ([2], 64, 0, 300),
        ([10, 0.01], 1, 0, 190),
        ([10] + [0.01] * 100, 1, 0, 30),
    ],
)
def test_a_hang_is_told_by_the_earlier_batches(
    predictor, monkeypatch, caplog, earlier, size, pause, noticed
):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(health, "time", clock)
    judge, model = health.Health(), copy.copy(predictor)

    def hangs_within(seconds):
        for step in np.diff([*np.arange(0, seconds, 0.25), seconds]):
            clock.now += step
            is_hung = judge.is_hung()
        return is_hung

    for seconds in earlier:
        with judge.engine_call(model, 1):
            assert not hangs_within(seconds)
    with judge.engine_call(model, size):
        clock.now += pause
        assert not hangs_within(noticed - 1)
        assert hangs_within(2)
    assert not judge.is_hung()
    assert caplog.text.count("An engine hangs") == 1


def test_a_model_that_does_not_load_fails_only_the_protocol_s_readiness(server, folders):
    damaged = folders.models / "c"
    shutil.copytree(folders.models / "a", damaged, ignore=shutil.ignore_patterns("head.*"))
    wait_until(lambda: probes(server) == ONE_DOWN)
    shutil.rmtree(damaged)


def delete(paths):
    for path in list(paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def assert_jobs_work_again(server, images):
    def accepted():
        reply = server.client.post("/v1/jobs", content=numbered(images))
        assert reply.status_code == 202 or refusal(reply) == (503, "jobs_unavailable")
        return reply.headers.get("location")

    job = wait_until(accepted)
    assert ended(server, job)["state"] == "succeeded"
    assert len(results(server, job)) == len(images)


@pytest.mark.parametrize(
    ("deleted", "status"),
    [
        ("state", 404),
        ("state/jobs/*", 404),
        ("state/jobs/jobs.sqlite", 404),
        ("state/lock", 200),
        ("state/jobs/jobs.sqlite-journal", 200),
        ("state/jobs/*/results.jsonl", 410),
    ],
)
def test_jobs_recover_from_deleted_files(server, folders, images, deleted, status):
    earlier = submit(server, numbered(images[:2]))
    ended(server, earlier)
    wait_until(lambda: not list(folders.state.glob("jobs/*.[bp]*")))  # Its snapshot has gone.
    delete(folders.state.parent.glob(deleted))
    assert_jobs_work_again(server, images[:2])
    assert server.client.get(f"{earlier}/results").status_code == status
    assert (folders.state / "lock").exists()


@pytest.mark.parametrize("deleted", ["state/jobs/" + "?" * 32, "state"])
def test_unfinished_jobs_end_when_their_files_are_deleted(server, folders, images, deleted):
    folders.gate.touch()
    jobs = [submit(server, numbered([images[0] + b"WAIT"])) for _ in range(2)]
    wait_until(lambda: server.client.get(jobs[0]).json()["state"] == "running")
    delete(folders.state.parent.glob(deleted))
    folders.gate.unlink()
    assert_jobs_work_again(server, images[:2])
    codes = {server.client.get(job).json()["error"]["code"] for job in jobs}
    assert codes == {"job_not_found" if deleted == "state" else "job_files_lost"}


def test_an_upload_whose_folder_is_deleted_is_told_to_come_again(server, folders, images):
    archive = numbered(images)

    def body():
        yield archive[:100]
        wait_until(lambda: list(folders.state.glob("jobs/*/archive")))
        shutil.rmtree(folders.state)
        yield archive[100:]

    assert refusal(server.client.post("/v1/jobs", content=body())) == (503, "jobs_unavailable")
    assert_jobs_work_again(server, images[:2])

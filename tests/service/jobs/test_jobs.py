import csv
import io
import json
import resource
import sys

import psutil
import pyarrow.parquet
import pytest

from laplace_serve.service.api.jobs import PARQUET, as_parquet
from laplace_serve.service.base.errors import FormatUnavailableError
from support.archives import tar_of, zip_of
from support.jobs import (
    FAULTY_COMMAND,
    ended,
    numbered,
    refusal,
    results,
    submit,
)
from support.server import running_server, wait_until

KEYS = ("first-key-of-some-length", "second-key-of-some-length")


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def server(tiny_bundle, state):
    options = ["--state-dir", state, "--max-jobs", 2, "--workers", 2, "--upload-timeout", 3]
    options += ["--max-archive-bytes", "4MiB", "--max-unpacked-bytes", "8MiB"]
    options += ["--max-archive-entries", 1000, "--batch-size", 4]
    env = {"GATE": str(state / "gate"), "LAPLACE_SERVE_API_KEYS": ",".join(KEYS)}
    with running_server(tiny_bundle, *options, env=env, command=FAULTY_COMMAND) as server:
        server.client.headers["X-API-Key"] = KEYS[0]
        yield server
        assert "Traceback" not in server.output()


@pytest.fixture
def held_job(server, state, images):
    """A running job, of which a part is done."""
    (state / "gate").touch()
    path = submit(server, numbered(images * 10 + [images[0] + b"WAIT"] + images * 20))
    wait_until(lambda: server.client.get(path).json()["progress"]["done"] == 96)  # three chunks
    # The held image has opened the gate's file, which it could not do in a shortage of files.
    process = psutil.Process(server.process.pid)
    wait_until(lambda: any(file.path.endswith("/gate") for file in process.open_files()))
    yield path
    server.client.delete(path)
    (state / "gate").unlink(missing_ok=True)


def leftovers(state):
    return [*state.glob("jobs/*/archive"), *state.glob("jobs/*.bundle")]


def test_a_job_gives_each_image_its_answer_in_order(server, state, images, assert_answers):
    files = [(f"ü/{number % 7}.png", image) for number, image in enumerate(images * 20)]
    archive = tar_of([("notes.txt", b"hello"), ("bad.png", images[0][:50]), *files], "gz")
    path = submit(server, archive, false_flag_rate=0.4, input="monday")
    job = ended(server, path)
    bad, *lines = results(server, path)

    assert (bad["input"], bad["error"]["code"]) == ("bad.png", "invalid_image")
    for line, (name, image) in zip(lines, files, strict=True):
        assert_answers(line, image)
        assert line["input"] == name
    flagged = sum(line["ood_p_value"] <= 0.4 for line in lines)
    assert 0 < flagged < 240
    assert (job["state"], job["input"], job["error"]) == ("succeeded", "monday", None)
    assert job["progress"] == {"total": 241, "done": 241}
    assert job["summary"] == {
        **{"scored": 240, "errors": 1, "skipped": 1, "false_flag_rate": 0.4},
        **{"ood": flagged, "ood_rate": flagged / 240},
        "mean_confidence": pytest.approx(sum(line["confidence"] for line in lines) / 240),
    }
    wait_until(lambda: not leftovers(state))


def test_csv_holds_the_same_results_and_no_formula(server, images):
    path = submit(server, zip_of([("=1+1.png", images[0]), ('a,"b"\n.png', images[1])]), top_k=2)
    ended(server, path)
    by_query = server.client.get(f"{path}/results?format=csv")
    assert (
        by_query.text == server.client.get(f"{path}/results", headers={"Accept": "text/csv"}).text
    )
    rows = list(csv.DictReader(io.StringIO(by_query.text)))
    assert [row["input"] for row in rows] == ["'=1+1.png", 'a,"b"\n.png']
    assert [len(json.loads(row["top"])) for row in rows] == [2, 2]
    assert [row["id"] for row in rows] == [line["id"] for line in results(server, path)]


@pytest.mark.parametrize("beyond_first_block", [0, 3, 9, 10, 5000])
def test_a_form_is_unwrapped_wherever_its_end_falls(server, images, beyond_first_block):
    start = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.zip"\r\n\r\n'

    def form(padding):
        archive = zip_of([("1.png", images[0]), ("padding", bytes(padding))], method=0)
        return start + archive + b"\r\n--edge--\r\n"

    body = form(2**20 + beyond_first_block - len(form(0)))
    response = server.client.post(
        "/v1/jobs",
        content=iter([body[: 2**20], body[2**20 :]]),
        headers={"Content-Type": "multipart/form-data; boundary=edge"},
    )
    job = ended(server, response.headers["location"])
    assert (job["input"], job["summary"]["scored"]) == ("a.zip", 1)


def test_parquet_holds_the_same_results_and_leaves_no_file(server, state, images):
    path = submit(server, numbered([b"\x89PNG broken", *images]))
    ended(server, path)
    before = set(state.glob("jobs/" + "?" * 32))
    reply = server.client.get(f"{path}/results?format=parquet")
    assert reply.headers["content-type"] == PARQUET
    assert reply.headers["content-disposition"].endswith('.parquet"')
    assert (
        server.client.get(f"{path}/results", headers={"Accept": PARQUET}).content == reply.content
    )
    rows = pyarrow.parquet.read_table(io.BytesIO(reply.content)).to_pylist(maps_as_pydicts="strict")
    lines = results(server, path)
    assert [{key: row[key] for key in line} for row, line in zip(rows, lines, strict=True)] == lines
    wait_until(lambda: set(state.glob("jobs/" + "?" * 32)) == before)


def test_parquet_without_its_extra_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(FormatUnavailableError, match="extra `parquet`"):
        as_parquet(io.BytesIO(), 0, tmp_path)
    assert not list(tmp_path.iterdir())


def test_bad_uploads_are_refused_and_leave_nothing(server, state, images):
    good, before = numbered(images), server.client.get("/v1/jobs").json()
    folders = set(state.glob("jobs/*/"))
    for request, expected in [
        ({"content": b""}, (422, "invalid_request")),
        ({"content": images[0]}, (422, "invalid_archive")),
        ({"content": good[:-30]}, (422, "invalid_archive")),
        ({"content": zip_of([("inner.zip", good)])}, (422, "invalid_archive")),
        ({"content": bytes(5 * 2**20)}, (413, "archive_too_large")),
        ({"content": iter([bytes(2**20)] * 5)}, (413, "archive_too_large")),
        ({"content": numbered([b""] * 1001)}, (413, "archive_too_large")),
        ({"content": numbered([bytes(9 * 2**20)])}, (413, "archive_too_large")),
        ({"files": {"archive": good}}, (422, "invalid_request")),
        ({"files": [("file", good), ("file", good)]}, (422, "invalid_request")),
        ({"content": good, "params": {"model": "other"}}, (404, "model_not_found")),
        ({"content": good, "params": {"modle": "other"}}, (422, "invalid_request")),
        ({"content": good, "params": {"top_k": -1}}, (422, "invalid_request")),
    ]:
        assert refusal(server.client.post("/v1/jobs", **request)) == expected
    assert server.client.get("/v1/jobs").json() == before
    assert set(state.glob("jobs/*/")) <= folders


def test_an_upload_that_stalls_or_is_abandoned_leaves_nothing(server, state):
    start = (
        f"POST /v1/jobs HTTP/1.1\r\nHost: a\r\nX-API-Key: {KEYS[0]}\r\nContent-Length: 99\r\n\r\n"
    )
    with server.connect() as stalled:
        with server.connect() as abandoned:
            stalled.sendall(start.encode())
            abandoned.sendall(start.encode())
            wait_until(lambda: leftovers(state))
        assert stalled.recv(100).startswith(b"HTTP/1.1 408")
    wait_until(lambda: not leftovers(state))


def test_a_cancelled_job_keeps_its_results_so_far(server, held_job):
    assert refusal(server.client.get(f"{held_job}/results")) == (409, "job_incomplete")
    job = server.client.post(f"{held_job}/cancel").json()
    assert job["state"] == "cancelled"
    assert job["progress"]["done"] == 96
    assert refusal(server.client.get(f"{held_job}/results")) == (409, "job_incomplete")
    names = [line["input"] for line in results(server, held_job, partial=True)]
    assert names == [f"{number}.png" for number in range(job["progress"]["done"])]
    assert server.client.post(f"{held_job}/cancel").json() == job


def test_a_running_job_can_be_deleted_and_the_next_one_runs(server, state, held_job, images):
    waiting = submit(server, numbered(images))
    assert refusal(server.client.post("/v1/jobs", content=b"")) == (429, "too_many_jobs")
    assert len(list(state.glob("jobs/*.bundle"))) == 1
    assert server.client.post("/v1/predict", content=images[0]).status_code == 200

    assert server.client.delete(held_job).status_code == 204
    assert refusal(server.client.get(held_job)) == (404, "job_not_found")
    assert not (state / held_job.removeprefix("/v1/")).exists()
    assert ended(server, waiting)["state"] == "succeeded"


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_job_waits_out_a_shortage_of_open_files(server, state, held_job):
    usual = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
    try:
        wait_until(lambda: "Jobs are waiting" in server.output())
        assert refusal(server.client.get(held_job)) == (503, "jobs_unavailable")
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, usual)
    (state / "gate").unlink()
    assert ended(server, held_job)["state"] == "succeeded"
    assert [line["input"] for line in results(server, held_job)] == [f"{n}.png" for n in range(361)]


def test_the_suggested_command_has_a_place_for_the_key(server):
    wait_until(lambda: "curl" in server.output())
    assert "curl -H 'X-API-Key: KEY' -F" in server.output()


def test_a_job_belongs_to_its_key(server, held_job):
    other = {"X-API-Key": KEYS[1]}
    assert server.client.get("/v1/jobs", headers=other).json() == {"jobs": []}
    for method, suffix in [("GET", ""), ("GET", "/results"), ("POST", "/cancel"), ("DELETE", "")]:
        response = server.client.request(method, held_job + suffix, headers=other)
        assert refusal(response) == (404, "job_not_found")
    assert server.client.get(held_job).json()["state"] == "running"


def test_the_list_is_newest_first_and_in_pages(server, images):
    ids = [ended(server, submit(server, numbered(images[:1])))["id"] for _ in range(3)]
    page = server.client.get("/v1/jobs?limit=2&offset=1").json()["jobs"]
    assert [job["id"] for job in page] == [ids[1], ids[0]]
    assert refusal(server.client.get("/v1/jobs?limit=0")) == (422, "invalid_request")


def test_old_jobs_expire(tiny_bundle, tmp_path, images):
    with running_server(tiny_bundle, "--state-dir", tmp_path, "--job-retention", 0.2) as server:
        path = submit(server, numbered(images))
        wait_until(lambda: server.client.get(path).status_code == 404)
        wait_until(lambda: not list(tmp_path.glob("jobs/*/")))

"""A repository, through a real server."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from laplace_serve.models import Predictor
from support.command import run
from support.jobs import ended, numbered, refusal, submit
from support.repository import damage, write_version
from support.server import running_server, wait_until

LOADS, FAILING = "laplace_serve_model_loads_total", "laplace_serve_model_load_failing"


@pytest.fixture(scope="module")
def root(tiny_bundle, tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_version(tiny_bundle, root / "plain", 0)
    write_version(tiny_bundle, root / "broken/v1", 0)
    damage(root / "broken/v1")
    return root


@pytest.fixture(scope="module")
def served(root):
    with running_server(root, "--poll-interval", 0.02, "--no-access-log") as server:
        yield server
        assert "Traceback" not in server.output()


@pytest.fixture
def publish(served, root, tiny_bundle):
    def publish(name, number):
        version = write_version(tiny_bundle, root / name / f"v{number}", number)
        wait_until(lambda: describe(served, name).get("version") == version)
        return version

    return publish


def describe(server, name):
    return server.client.get(f"/v1/models/{name}").json()


def predict(server, name, image, **query):
    return server.client.post(f"/v1/models/{name}/predict", content=image, params=query)


def test_one_broken_model_does_not_stop_the_others(served, root, images):
    assert predict(served, "plain", images[0]).json()["model"] == "plain"
    refused = predict(served, "broken", images[0])
    assert refusal(refused) == (503, "model_unavailable")
    [model] = served.client.get("/v1/models").json()["unavailable"]
    assert model["name"] == "broken"
    assert "broken/v1 is damaged" in model["load_errors"][0]
    assert str(root) not in refused.text + str(model)
    assert (served.metric(FAILING, model="broken"), served.metric(FAILING, model="plain")) == (1, 0)
    assert served.output().count("broken/v1 is damaged") == 1
    assert "--default-model" in served.client.post("/v1/predict", content=images[0]).text


def test_swaps_fail_no_request_and_leave_few_series(served, root, publish, images):
    versions, answered, results = [publish("busy", 1)], set(), []
    stop = threading.Event()

    def keep_asking(image):
        while not stop.is_set():
            result = predict(served, "busy", image).raise_for_status().json()
            results.append((image, result))
            answered.add(result["version"])

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(keep_asking, image) for image in images[:3]]
        try:
            for number in range(2, 14):
                wait_until(lambda: versions[-1] in answered)
                versions.append(publish("busy", number))
        finally:
            stop.set()
            for client in clients:
                client.result()
    loaded = [Predictor.load(folder, device="cpu") for folder in (root / "busy").iterdir()]
    expected = {
        (each.version, image): each.predict(image) for each in loaded for image in images[:3]
    }
    for image, result in results:
        confidence = expected[result["version"], image]["confidence"]
        assert result["confidence"] == pytest.approx(confidence, abs=1e-5)
    counts = [
        served.metric("laplace_serve_predictions_total", model="busy", version=each)
        for each in versions
    ]
    assert [count is not None for count in counts] == [False] * 4 + [True] * 9
    assert served.metric(LOADS, model="busy", outcome="success") == 13


def test_a_damaged_bundle_is_reported_once_and_the_old_one_serves(
    served, root, publish, tiny_bundle, tmp_path, images
):
    old = publish("hurt", 1)
    bad = write_version(tiny_bundle, tmp_path / "v2", 2)
    damage(tmp_path / "v2")
    (tmp_path / "v2").rename(root / "hurt/v2")
    wait_until(lambda: served.metric(FAILING, model="hurt") == 1)
    assert predict(served, "hurt", images[0]).json()["version"] == old
    assert predict(served, "hurt", images[0], version=bad).status_code == 503
    assert "SHA-256" in describe(served, "hurt")["load_errors"][0]
    publish("hurt", 3)
    wait_until(lambda: served.metric(FAILING, model="hurt") == 0)
    assert served.metric(LOADS, model="hurt", outcome="failure") == 1
    assert served.output().count("hurt/v2 is damaged") == 1


def test_pinned_versions_load_once_and_only_a_few_stay(served, root, publish, images):
    first, second, third, newest = [publish("pins", number) for number in range(1, 5)]
    assert describe(served, "pins")["versions"] == [newest, third, second, first]

    def loads_for(*versions):
        before = served.metric(LOADS, model="pins")
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(
                lambda each: predict(served, "pins", images[0], version=each), versions
            )
            assert [reply.json()["version"] for reply in replies] == list(versions)
        return served.metric(LOADS, model="pins") - before

    assert loads_for(first, first, first, second) == 2
    assert loads_for(first, newest) == 0
    assert loads_for(third) == 1
    assert loads_for(first) == 0
    assert loads_for(second) == 1
    shutil.rmtree(root / "pins/v2")
    wait_until(lambda: predict(served, "pins", images[0], version=second).status_code == 404)
    assert predict(served, "pins", images[0], version="../v1").status_code == 404


def test_the_query_names_a_model_and_never_an_empty_one(served, images):
    assert (
        served.client.post("/v1/predict?model=plain", content=images[0]).json()["model"] == "plain"
    )
    assert predict(served, "plain", images[0], model="plain", source="", mode="a").is_success
    for query in ({"model": "broken"}, {"model": ""}, {"version": ""}, {"model_name": "plain"}):
        assert refusal(predict(served, "plain", images[0], **query)) == (422, "invalid_request")


def test_a_job_takes_a_pinned_version_from_memory_and_its_files_from_any_whole_copy(
    served, root, publish, tiny_bundle, images
):
    old, _ = publish("moved", 1), publish("moved", 2)
    predict(served, "moved", images[0], version=old).raise_for_status()
    write_version(tiny_bundle, root / "moved/copy", 1)
    damage(root / "moved/v1")
    publish("moved", 3)  # So the server has seen both.
    loads = served.output().count("Running on")
    job = ended(served, submit(served, numbered(images), model="moved", version=old))
    assert (job["state"], job["version"]) == ("succeeded", old)
    assert served.output().count("Running on") == loads > 0


def test_rolling_back_is_one_command(served, root, publish):
    old, new = publish("back", 1), publish("back", 2)
    run("activate", root / "back", "--previous")
    wait_until(lambda: describe(served, "back")["version"] == old)
    run("activate", root / "back", "--newest")
    wait_until(lambda: describe(served, "back")["version"] == new)


def test_a_lone_model_stays_the_default_and_pinning_can_be_off(tiny_bundle, tmp_path, images):
    old = write_version(tiny_bundle, tmp_path / "dogs/v1", 1)
    write_version(tiny_bundle, tmp_path / "dogs/v2", 2)
    with running_server(tmp_path, "--poll-interval", 0.02, "--max-pinned-versions", 0) as server:
        write_version(tiny_bundle, tmp_path / "cats", 3)
        wait_until(lambda: predict(server, "cats", images[0]).is_success)
        assert server.client.post("/v1/predict", content=images[0]).json()["model"] == "dogs"
        assert predict(server, "dogs", images[0], version=old).status_code == 404

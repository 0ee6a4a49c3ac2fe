"""A server of several processes is still one server."""

import asyncio
import http.client
import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from laplace_serve.models.base.errors import DeviceError, SettingsError
from laplace_serve.models.bundle.repository import read_model_folder, write_active
from laplace_serve.models.predictor import Predictor
from laplace_serve.service.base.settings import load_settings
from laplace_serve.service.server import run as run_module
from laplace_serve.service.server.engines import Engines, RemoteEngine
from laplace_serve.service.server.supervisor import Supervisor
from support.command import run
from support.jobs import FAULTY_COMMAND, ended, numbered, results, submit
from support.repository import write_version
from support.server import PATIENCE, running_server, wait_until
from support.toy import fit_toy, png

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several processes need Linux")


def children(server, role=""):
    found = []
    for child in psutil.Process(server.process.pid).children():
        with suppress(psutil.Error):
            found += [child] * "".join(child.cmdline()[-1:]).startswith(f"laplace-serve {role}")
    return found


def connections(server):
    """How many each front end has."""
    return [len(each.net_connections("tcp")) for each in children(server, "front end")]


def post(server, image, path="/v1/predict"):
    """On a new connection."""
    with httpx.Client(verify=False, trust_env=False, timeout=PATIENCE) as client:
        return client.post(server.url + path, content=image)


def wait_for_both(server):
    """Until new connections reach two front ends."""

    def are_spread():
        with ExitStack() as stack:
            for _ in range(4):
                connection = stack.enter_context(server.connect())
                connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
                connection.recv(1)
            counts = connections(server)
            return len(counts) == 2 and min(counts) > 0

    wait_until(are_spread)


@pytest.fixture(scope="module")
def folder(tiny_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    shutil.copytree(tiny_bundle, folder / "models/toy/first")
    return folder


@pytest.fixture(scope="module")
def several(folder):
    options = ["--processes", 2, "--device", "cpu,cpu", "--poll-interval", 0.1]
    options += ["--state-dir", folder / "state", "--flagged-dir", folder / "flagged"]
    options += ["--max-queue-images", 8, "--max-decode-bytes", "256MiB"]
    env = {"GATE": str(folder / "gate")}
    with running_server(folder / "models", *options, env=env, command=FAULTY_COMMAND) as server:
        yield server


def test_answers_are_those_of_one_process_and_are_counted_at_once(several, images, assert_answers):
    before = several.metric("laplace_serve_predictions_total")
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda image: post(several, image).json(), images))
    assert several.metric("laplace_serve_predictions_total") == before + len(images)
    for reply, image in zip(replies, images, strict=True):
        assert_answers(reply, image)
    assert several.client.get("/v1/models/toy/drift").json()["images"] >= len(images)
    assert len(children(several, "engine")) == 2
    assert post(several, b"", "/v1/models/absent/predict").status_code == 404
    assert post(several, b"no image").json()["error"]["code"] == "invalid_image"
    assert several.metric("laplace_serve_errors_total", code="invalid_image") == 1


def test_connections_are_spread_evenly(several):
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(several.connect())
        wait_until(lambda: sum(connections(several)) >= 20)
        assert min(connections(several)) >= 9


def test_a_flagged_image_is_stored_and_takes_its_label(several):
    noise = png(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype="uint8"))
    result = post(several, noise).json()
    assert result["ood"]
    receipt = several.client.post("/v1/feedback", json={"id": result["id"], "class_index": 0})
    assert receipt.json()["stored"]
    assert several.client.get(f"/v1/flagged/{result['id']}/image").content == noise


def test_the_queue_is_one_and_a_killed_front_end_costs_only_its_own(several, folder, images):
    (folder / "gate").touch()
    with ThreadPoolExecutor(8) as pool:
        held = [pool.submit(post, several, images[0] + b"WAIT") for _ in range(8)]
        try:
            wait_until(lambda: several.metric("laplace_serve_queue_images") == 8)
            assert [post(several, images[0]).status_code for _ in range(4)] == [429] * 4
            counted = several.metric("laplace_serve_predictions_total")
            cpu_seconds = several.metric("process_cpu_seconds_total")
            victim = children(several, "front end")[0]
            victim.kill()
            wait_until(lambda: "A front end ended" in several.output())
            left = several.metric("laplace_serve_queue_images")
        finally:
            (folder / "gate").unlink()
    answered = [each.result().status_code for each in held if not each.exception()]
    assert 0 < left < 8
    assert answered == [200] * int(left)
    assert several.metric("laplace_serve_predictions_total") == counted + left
    assert several.metric("process_cpu_seconds_total") >= cpu_seconds
    wait_for_both(several)


def test_a_killed_engine_gives_503_until_it_is_back(several, images, assert_answers):
    slow = http.client.HTTPConnection(several.url.removeprefix("http://"), timeout=PATIENCE)
    slow.request("POST", "/v1/predict", images[0][:9], {"Content-Length": str(len(images[0]))})
    wait_until(lambda: several.metric("laplace_serve_queue_bytes") == 9)
    children(several, "engine")[0].kill()
    wait_until(lambda: several.client.get("/readyz").status_code == 503)
    statuses = set()

    def answer():
        reply = post(several, images[0])
        statuses.add(reply.status_code)
        return reply.is_success and reply.json()

    assert_answers(wait_until(answer), images[0])
    assert statuses == {200, 503}
    assert several.client.get("/readyz").status_code == 200
    assert len(children(several, "engine")) == 2
    assert "did not help" not in several.output()
    with closing(slow):
        slow.send(images[0][9:])
        assert slow.getresponse().status in (200, 503)


def test_a_hung_engine_fails_liveness_until_it_dies_and_is_then_replaced(
    several, folder, images, assert_answers
):
    hung, mended = children(several, "engine"), several.output().count("works again")
    for engine in hung:
        engine.suspend()
    (gate := folder / "gate").write_text("undying")
    with ThreadPoolExecutor(1) as pool:
        try:
            reply = pool.submit(post, several, images[0] + b"HASTY")
            wait_until(lambda: several.client.get("/healthz").status_code == 503)
            gate.write_text("")
            assert reply.result().status_code == 503
        finally:
            gate.unlink()
    assert "An engine hangs" in several.output()
    wait_until(lambda: several.output().count("works again") > mended)
    assert_answers(post(several, images[0]).json(), images[0])
    assert not any(engine.is_running() for engine in hung)
    wait_until(lambda: several.client.get("/healthz").is_success)


def test_an_engine_process_unloads_a_network_with_its_predictor(tiny_bundle):
    engines = Engines(load_settings(bundle=tiny_bundle, device="cpu"))
    try:
        kept, dropped = engines.open(tiny_bundle), engines.open(tiny_bundle)
        outsider = RemoteEngine(dropped.engine.placement)  # as a front end has it
        outsider.check()
        del dropped

        def is_unloaded():
            with suppress(DeviceError):
                return outsider.check()
            return True

        wait_until(is_unloaded)
        kept.warm_up()
    finally:
        engines.kill(for_good=True)


def test_a_poisoned_engine_is_replaced_and_a_dead_gpu_leaves_the_other_serving(
    tiny_bundle, tmp_path, images, assert_answers
):
    env = {"GPU_FAULTS": str(tmp_path), "CUDA_VISIBLE_DEVICES": "4,7"}
    options = ["--processes", 2, "--device", "auto", "--poll-interval", 0.1]
    shutil.copytree(tiny_bundle, (models := tmp_path / "models") / "a")
    with running_server(models, *options, env=env, command=FAULTY_COMMAND) as server:

        def survivors(gpu, fault):
            before = set(children(server, "engine"))
            (tmp_path / "next").write_text(fault)
            (tmp_path / "next").rename(tmp_path / gpu)
            mended = server.output().count("works again")
            wait_until(lambda: post(server, images[0]).status_code == 503)
            wait_until(lambda: server.output().count("works again") > mended)
            for image in images:
                assert_answers(post(server, image).json(), image)
            return before & set(children(server, "engine"))

        assert len(survivors("7", "once")) == 1
        assert "Leaving" not in server.output()
        assert len(survivors("4", "dead")) == 1
        assert "Leaving cuda:0 unused" in server.output()
        assert "did not help" not in server.output()
        shutil.copytree(tiny_bundle, tmp_path / "b").rename(models / "b")
        wait_until(lambda: post(server, images[0], "/v1/models/b/predict").is_success)
        assert [server.client.get(f"/v1/models/{n}").json()["device"] for n in "ab"] == [
            "cuda:1"
        ] * 2


def test_a_job_outlasts_an_image_that_kills_front_ends(several, images, assert_answers):
    deaths = several.output().count("A front end ended")

    def job_ids():
        with suppress(httpx.TransportError):
            return {job["id"] for job in several.client.get("/v1/jobs").json()["jobs"]}

    wait_until(lambda: job_ids() is not None)
    earlier = job_ids()
    with suppress(httpx.TransportError):  # The job may kill the front end that holds this reply.
        submit(several, numbered([images[0], images[1] + b"FATAL", *images]))
    wait_until(lambda: several.output().count("A front end ended") == deaths + 3)
    wait_for_both(several)
    (job_id,) = wait_until(job_ids) - earlier
    path = f"/v1/jobs/{job_id}"

    def has_ended():
        with suppress(httpx.TransportError):
            return ended(several, path)

    assert wait_until(has_ended)["state"] == "succeeded"
    first, fatal, *others = results(several, path)
    assert fatal["error"]["code"] == "crashed"
    for result, image in zip([first, *others], [images[0], *images], strict=True):
        assert_answers(result, image)
    wait_for_both(several)


def test_front_ends_share_the_memory_for_decoding(several, folder):
    large = png(np.zeros((4000, 4000, 3), np.uint8)) + b"HOLD"  # Two do not fit in the budget.
    (gate := folder / "gate").touch()
    with ThreadPoolExecutor(2) as pool:
        held = [pool.submit(post, several, large) for _ in range(2)]
        try:
            wait_until(lambda: several.metric("laplace_serve_queue_images") == 2)
            wait_until(gate.read_text)
            assert post(several, png(np.zeros((2000, 2000, 3), np.uint8))).is_success
            assert gate.read_text() == "holding\n"
        finally:
            gate.unlink()
    assert [each.result().status_code for each in held] == [200, 200]


def test_all_front_ends_switch_together_and_the_old_version_is_freed(several, folder, images):
    def shared_memory():
        files = Path(f"/proc/{several.process.pid}/fd").iterdir()
        with suppress(FileNotFoundError):
            return len({file.stat().st_ino for file in files if "memfd" in str(file.readlink())})

    before, old = wait_until(shared_memory), post(several, images[0]).json()["version"]
    (folder / "fit").mkdir()
    second = fit_toy(folder / "fit", false_flag_rate=0.1).rename(folder / "models/toy/second")
    new = Predictor.load(second, device="cpu").version
    write_active(second.parent, "second")
    wait_until(lambda: several.client.get("/v1/models/toy").json()["version"] == new)
    assert {post(several, images[0]).json()["version"] for _ in range(6)} == {new}
    wait_until(lambda: shared_memory() == before)
    assert post(several, images[0], f"/v1/predict?version={old}").json()["version"] == old


def test_front_ends_hear_when_a_pinned_version_comes_in_as_the_candidate(tiny_bundle, tmp_path):
    model = tmp_path / "toy"
    older, _ = (write_version(tiny_bundle, model / f"v{number}", number) for number in (1, 2))
    parent = Supervisor(load_settings(bundle=tmp_path, device="cpu"), 2, listener=None)
    models = parent.backend.models
    try:
        asyncio.run(models.find(version=older))
        run("release", model / "v1", model, "--shadow")
        seen = []
        for _ in range(3):  # It is found, then loaded, and then nothing changes.
            models.rollout().update(read_model_folder(model))
            seen.append((parent.generation(), len(models.candidates())))
        assert seen == [(1, 0), (2, 1), (2, 1)]
    finally:
        parent.engines.kill(for_good=True)


def test_kill_9_of_the_parent_leaves_nothing(several):
    family, names = children(several), set(Path("/dev/shm").iterdir())
    assert len(family) == 4
    assert not any("/dev/shm" in area.path for each in family for area in each.memory_maps())
    for each in family[1:]:
        each.suspend()
    several.process.kill()

    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, family)))
    assert not {name for name in set(Path("/dev/shm").iterdir()) - names if "laplace" in str(name)}


def test_one_drain_answers_what_it_can_and_turns_the_rest_away(start_gated, images, assert_answers):
    with start_gated("--processes", 2, "--drain-timeout", 0.5) as gated:
        server, family = gated.server, children(gated.server)
        with gated.stalled(images[0]) as in_engine:
            uploads = [
                gated.send(b"a start", path, {"Content-Length": "99"})
                for path in ("/v1/predict", "/v1/feedback")
            ]
            wait_until(lambda: server.metric("laplace_serve_queue_bytes") == len(images[0]) + 14)
            for process in (server.process, *family):  # as an init system does
                os.kill(process.pid, signal.SIGTERM)
            for upload in uploads:
                with closing(upload):
                    assert json.load(upload.getresponse())["error"]["code"] == "shutting_down"
        assert_answers(gated.reply(in_engine)[1], images[0])
        assert server.process.wait(PATIENCE) == 0
        assert not any(each.is_running() for each in family)
        assert "error" not in server.output()


@pytest.mark.parametrize(
    ("cpus", "gibibytes", "gpus", "device", "count"),
    [
        (2, 64, 0, "auto", 1),
        (16, 64, 0, "auto", 4),
        (16, 64, 1, "cpu", 4),
        (16, 64, 1, "auto", 16),
        (16, 2, 1, "auto", 4),
        (64, 64, 2, "cuda", 16),
        (64, 64, 2, "auto", 32),
        (1, 64, 2, "cuda:0,cuda:1", 2),
    ],
)
def test_the_default_follows_the_machine(monkeypatch, cpus, gibibytes, gpus, device, count):
    monkeypatch.setattr(run_module, "available_cpus", lambda: cpus)
    monkeypatch.setattr(run_module, "memory_limit", lambda: gibibytes * 2**30)
    monkeypatch.setattr(run_module, "gpu_count", lambda: gpus)
    monkeypatch.setattr(run_module, "has_nvidia_device", lambda: gpus > 0)
    assert run_module.front_end_count(load_settings(bundle="b", device=device)) == count


def test_several_devices_in_one_process_are_refused():
    with pytest.raises(SettingsError, match="Leave --processes out"):
        run_module.front_end_count(load_settings(bundle="b", device="cuda:0,cuda:1", processes=1))

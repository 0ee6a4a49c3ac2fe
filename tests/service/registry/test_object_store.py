"""Bundles in an object store: the server, the commands and the jobs, against SeaweedFS."""

import asyncio
import gc
import json
import pickle
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from laplace_serve.calibration_jobs import recalibrate
from laplace_serve.cli.release import activate, promote, release, withdraw
from laplace_serve.models.base.errors import LaplaceServeError
from laplace_serve.models.bundle.bundle import read_bundle
from laplace_serve.models.bundle.mirror import Mirror
from laplace_serve.models.bundle.repository import read_model_folder
from laplace_serve.models.io import stores
from laplace_serve.models.io.stores import Store, StoreError
from laplace_serve.models.predictor import Predictor
from laplace_serve.service.base.errors import ModelUnavailableError
from laplace_serve.service.base.settings import load_settings
from laplace_serve.service.registry import loader as loading
from laplace_serve.service.registry.catalog import Models
from laplace_serve.service.registry.loader import opener
from laplace_serve.service.registry.watcher import Watcher
from support.jobs import ended, numbered, submit
from support.repository import write_version
from support.s3 import s3_server
from support.seaweedfs import running_seaweedfs
from support.server import running_server, wait_until
from support.toy import fit_toy

FILES = ("backbone.onnx", "head.safetensors", "manifest.json")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with (
        running_seaweedfs(tmp_path_factory.mktemp("store")) as store,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in store.environment.items():
            patch.setenv(name, value)
        store.connect()
        yield store
        store.client.close()


@pytest.fixture(scope="module")
def bundles(tiny_bundle, tmp_path_factory):
    """Three folders by their versions, the oldest first."""
    folders = [tmp_path_factory.mktemp("bundle") for _ in range(3)]
    return {write_version(tiny_bundle, each, at): each for at, each in enumerate(folders)}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def watch(url):
    settings = load_settings(bundle=url, device="cpu")
    return Watcher(settings, opener(settings))


def copied(scratch):
    return {file.parent.name for file in scratch.rglob("backbone.onnx")}


def test_a_server_follows_the_store_and_outlives_it(store, bundles, images, scratch, capsys):
    (old, first, second), model = bundles, Path("s3://bucket/live/cats")
    store.upload(bundles[old], "live/cats/v0")
    store.upload(bundles[first], "live/cats/v1")
    options = ("--processes", 2, "--poll-interval", 0.1)
    with running_server("s3://bucket/live", *options, env={"TMPDIR": str(scratch)}) as server:

        def answer(query=""):
            reply = server.client.post(f"/v1/predict{query}", content=images[0])
            return reply.raise_for_status().json()["version"]

        assert (answer(), copied(scratch)) == (first, {"v1"})
        assert answer(f"?version={old}") == old
        release(bundles[second], model, shadow=True)
        wait_until(lambda: f"{second} is a shadow" in server.output())
        assert answer() == first
        promote(model, force=True)
        wait_until(lambda: answer() == second)
        assert f"serving {second} from s3://bucket/live/cats/{second}" in server.output()
        assert ended(server, submit(server, numbered(images[:2])))["state"] == "succeeded"
        activate(model, previous=True)
        wait_until(lambda: answer() == first)
        assert "activate s3://bucket/live/cats --newest" in capsys.readouterr().out
        assert not [key for key in store.keys("live/cats") if "candidate" in key]

        with store.frozen():
            wait_until(store.has_unread_request)
            began = time.monotonic()
            assert answer() == first
            server.process.terminate()
            assert server.process.wait() == 0
            assert time.monotonic() - began < stores.TIMEOUT_SECONDS - 5
        assert "Traceback" not in server.output()
    assert not list(scratch.iterdir())


def test_an_outage_is_reported_once_and_empties_nothing(store, bundles, monkeypatch, caplog):
    old, first, second = bundles
    store.upload(bundles[old], "outage/cats/v0")
    store.upload(bundles[first], "outage/cats/v1")
    monkeypatch.setenv("LAPLACE_SERVE_BUNDLE", "s3://bucket/outage/")
    settings = load_settings(device="cpu", poll_interval=0.05)
    models = Models(settings, opener(settings))
    monkeypatch.setattr(loading.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(loading.logger, "propagate", False)

    refreshes, refresh = [], Mirror.refresh

    def counted_refresh(mirror):
        refreshes.append(mirror)
        refresh(mirror)

    async def follow():
        async with models.watching():
            with store.frozen(), monkeypatch.context() as patch:
                patch.setattr(stores, "TIMEOUT_SECONDS", 0.2)
                (error,) = await until(lambda: models.errors(models.rollout()))
                assert "s3://bucket/outage: no answer within" in error
                patch.setattr(Mirror, "refresh", counted_refresh)
                await until(lambda: len(refreshes) > 2)
                assert (await models.find()).version == first
                read_bundle(models.get().folder)
                with pytest.raises(ModelUnavailableError, match="s3://bucket/outage"):
                    await models.find(version=old)
            await until(lambda: not models.errors(models.rollout()))
            assert [each.levelname for each in caplog.records].count("ERROR") == 1

            # As `aws s3 sync` may send them.
            for name in FILES[1:]:
                store.put(f"outage/cats/v2/{name}", (bundles[second] / name).read_bytes())
            (error,) = await until(lambda: models.errors(models.rollout()))
            assert "s3://bucket/outage/cats/v2 is damaged" in error
            assert models.get().version == first
            store.upload(bundles[second], "outage/cats/v2")
            await until(lambda: models.get().version == second)

    asyncio.run(follow())


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


def test_the_exit_does_not_wait_for_a_download(store, bundles):
    for at, folder in enumerate(bundles.values()):
        store.upload(folder, f"exit/cats/v{at}")
    watcher = watch("s3://bucket/exit")
    with store.frozen(), ThreadPoolExecutor(1) as loader:
        with watcher.source.following():
            pinning = loader.submit(watcher.rollouts["cats"].pin, next(iter(bundles)))
            wait_until(lambda: any(each.name == "download" for each in threading.enumerate()))
        assert "stopping" in str(pinning.exception(timeout=5))


def test_the_room_of_retired_versions_and_dead_servers_is_given_back(
    store, bundles, scratch, monkeypatch
):
    for at, folder in enumerate(bundles.values()):
        store.upload(folder, f"room/cats/v{at}")
    (dead := scratch / "laplace-serve-store-dead").mkdir()
    (dead / "held").touch()
    watcher = watch("s3://bucket/room")
    assert not dead.exists()
    pinned = watcher.rollouts["cats"].pin(next(iter(bundles)))
    alone = watch("s3://bucket/room/cats/v1")
    assert alone.rollouts["toy"].serving.version == list(bundles)[1]
    monkeypatch.setattr(loading, "_KEEP_SECONDS", 0)
    watcher.poll()
    assert copied(scratch) == {"v0", "v1", "v2"}
    del pinned
    gc.collect()
    watcher.poll()
    assert copied(scratch) == {"v1", "v2"}


def test_every_write_leaves_a_whole_version_and_a_whole_candidate(
    store, bundles, tmp_path, monkeypatch
):
    (old, first, second), model = bundles, Path("s3://bucket/kills/cats")
    store.upload(bundles[old], "kills/cats/v0")
    mirror, states = Mirror("s3://bucket/kills/cats", tmp_path), []

    def look():
        """What a server would find after a kill at this point."""
        mirror.refresh()
        found = read_model_folder(mirror.root)
        needed = [found.choices()[0], *([found.candidate_bundle] if found.candidate else [])]
        for stored in needed:
            mirror.fill(stored.folder)
        states.append(tuple(read_bundle(each.folder).manifest.version for each in needed))

    for name in ("write", "delete"):
        real = getattr(Store, name)
        monkeypatch.setattr(Store, name, lambda *given, real=real: (real(*given), look()))

    write_version(bundles[first], Path("s3://bucket/kills/cats/v1"), 1)
    assert states == [(old,), (old,), (first,)]
    activate(model, "v1")
    states.clear()
    release(bundles[second], model, canary=0.1)
    assert states == [*[(first,)] * 3, (first, second)]
    states.clear()
    withdraw(model)
    assert states == [(first,)] * 4
    release(bundles[second], model, shadow=True)
    states.clear()
    promote(model, force=True)
    assert states == [*[(first, second)] * 3, (second, second), *[(second,)] * 4]
    # What a killed `release` has left.
    store.put(f"kills/cats/.candidate-{old}/backbone.onnx", b"")
    withdraw(model)
    activate(model, newest=True)
    assert store.keys("kills/cats") == {f"{f}/{n}" for f in ("v0", "v1", second) for n in FILES}


def test_the_next_command_clears_what_a_killed_promotion_left(store, bundles):
    old, new, _ = bundles
    before = {f"v0/{name}" for name in FILES}
    after = before | {f"{new}/{name}" for name in FILES}

    def killed(place, copied, named):
        """The states that the test above passes through."""
        store.upload(bundles[old], f"{place}/v0")
        store.upload(bundles[new], f"{place}/.candidate-{new}")
        for name in copied:
            store.put(f"{place}/{new}/{name}", (bundles[new] / name).read_bytes())
        if named:
            store.put(f"{place}/candidate.json", json.dumps({"version": new, "share": 0}).encode())
        return Path("s3://bucket", place)

    withdraw(killed("half/cats", FILES[:1], named=True))
    assert store.keys("half/cats") == before
    for at, state in enumerate([(FILES[:1], True), (FILES, True), (FILES, False)]):
        promote(killed(f"again{at}/cats", *state), force=True)
        assert store.keys(f"again{at}/cats") == after
    with pytest.raises(LaplaceServeError, match="s3://bucket/late/cats already serves"):
        withdraw(killed("late/cats", FILES, named=True))
    assert store.keys("late/cats") == after
    activate(killed("back/cats", FILES, named=False), previous=True)
    assert store.keys("back/cats") == after | {"active"}


def test_fit_and_recalibrate_write_there(store, tmp_path, images):
    store.put("jobs/v1/backbone.onnx", b"left by an upload that was cut off")
    first = fit_toy(tmp_path, out="s3://bucket/jobs/v1")
    new = recalibrate(first, tmp_path / "inputs/val.npz", out="s3://bucket/jobs/v2").manifest
    predictor = pickle.loads(pickle.dumps(Predictor.load("s3://bucket/jobs/v2", device="cpu")))
    assert predictor.predict(images[0])["version"] == new.version
    with pytest.raises(
        LaplaceServeError, match=r"s3://bucket/jobs/v1 already holds manifest\.json"
    ):
        fit_toy(tmp_path, out=first)


def test_keys_that_are_no_paths_stay_out_of_the_copy(store, tiny_bundle, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    keys = [
        "../active",
        "../../active",
        "/active",
        "v1/manifest.json/active",
        "x" * 300 + "/active",
    ]
    with s3_server() as moto:  # SeaweedFS tidies such keys, and Amazon keeps them.
        monkeypatch.setenv("AWS_ENDPOINT_URL", moto.endpoint)
        url = moto.upload(tiny_bundle, "odd/v1").removesuffix("/v1")
        for key in keys:
            moto.put(f"odd/{key}", b"v1")
        assert set(keys) < Store(url).objects().keys()
        mirror = Mirror(url, scratch)
        mirror.refresh()
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [
        mirror.root / "v1/manifest.json"
    ]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://bucket/nothing", "^s3://bucket/nothing holds no bundle"),
        ("s3://absent/models", "s3://absent/models: The specified bucket does not exist"),
        ("s3://name:secret@bucket/models", "^(?!.*secret).*in the environment"),
        ("s3://bucket/../models", "s3://BUCKET/FOLDER"),
    ],
)
def test_a_wrong_url_is_explained(store, url, message):
    with pytest.raises(LaplaceServeError, match=message):
        watch(url)


def test_an_unreachable_store_is_explained(store, monkeypatch):
    with store.frozen(), monkeypatch.context() as patch:
        patch.setattr(stores, "TIMEOUT_SECONDS", 0.2)
        with pytest.raises(StoreError, match=r"s3://bucket/models: no answer within 0\.2 s"):
            watch("s3://bucket/models")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(StoreError, match="s3://bucket/models/cats: Could not connect"):
            withdraw(Path("s3://bucket/models/cats"))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(LaplaceServeError, match=r'pip install "\.\[s3\]"'):
        watch("s3://bucket/models")

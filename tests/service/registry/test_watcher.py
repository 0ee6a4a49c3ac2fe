"""What each poll of a repository does, one poll at a time."""

import gc
import logging
import resource
import shutil
import weakref

import pytest

from laplace_serve.models.base.errors import BundleError, SettingsError
from laplace_serve.models.predictor import Predictor
from laplace_serve.service.base.settings import load_settings
from laplace_serve.service.registry import loader as loading
from laplace_serve.service.registry.watcher import Watcher
from support.repository import damage, write_version


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def put(tiny_bundle, root):
    return lambda path, number, **options: write_version(
        tiny_bundle, root / path, number, **options
    )


@pytest.fixture
def reads(monkeypatch):
    """The folders whose large files were read."""
    folders, load = [], Predictor.load

    def noted_load(folder, **options):
        folders.append(folder.name)
        return load(folder, **options)

    monkeypatch.setattr(Predictor, "load", noted_load)
    return folders


def watch(folder, **options):
    settings = load_settings(bundle=folder, device="cpu", **options)
    return Watcher(settings, loading.opener(settings))


def serving(watcher, polls=3):
    for _ in range(polls):
        watcher.poll()
    return {name: each.serving and each.serving.version for name, each in watcher.rollouts.items()}


def test_a_copy_is_left_unread_while_it_grows_and_read_once_if_it_stalls(root, put, reads):
    old = put("cats/v1", 1)
    watcher = watch(root)
    new = put("cats/v2", 2)
    whole = damage(root / "cats/v2")
    for size in range(200, 700, 100):
        (root / "cats/v2/backbone.onnx").write_bytes(whole[:size])
        assert serving(watcher, 1) == {"cats": old}
    assert (reads, watcher.rollouts["cats"].errors) == (["v1"], ())

    assert serving(watcher, 9) == {"cats": old}
    assert reads == ["v1", "v2"]
    (root / "cats/v2/backbone.onnx").write_bytes(whole)
    assert serving(watcher, 9) == {"cats": new}
    assert (reads, watcher.rollouts["cats"].errors) == (["v1", "v2", "v2"], ())


def test_a_passing_failure_is_retried_but_reported_once(root, put, monkeypatch):
    old = put("cats/v1", 1)
    watcher = watch(root)
    new = put("cats/v2", 2)
    monkeypatch.setattr(loading, "_RETRY_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "warm_up", lambda _: bytearray(2**62))
        assert serving(watcher, 5) == {"cats": old}
    assert "MemoryError" in watcher.rollouts["cats"].errors[0]
    assert serving(watcher) == {"cats": new}
    assert watcher.rollouts["cats"].loader.failures == 1


def test_a_retired_version_is_freed_with_no_help_from_the_collector(root, put):
    put("cats/v1", 1)
    watcher = watch(root)
    engine = weakref.ref(watcher.rollouts["cats"].serving.engine)
    new = put("cats/v2", 2)
    gc.disable()
    try:
        assert serving(watcher) == {"cats": new}
        assert engine() is None
    finally:
        gc.enable()


def test_damage_in_place_keeps_what_serves_and_removal_rolls_back(root, put):
    older, old = put("cats/v1", 1), put("cats/v2", 2)
    watcher = watch(root)
    put("cats/v2", 3, backbone=b"hashes that match, but no network")
    assert serving(watcher) == {"cats": old}
    assert "does not load" in watcher.rollouts["cats"].errors[0]
    shutil.rmtree(root / "cats/v2")
    assert serving(watcher, 1) == {"cats": old}
    assert serving(watcher) == {"cats": older}


def test_damage_to_the_serving_files_is_reported_until_a_whole_copy_is_there(root, put, reads):
    put("cats/v1", 1)
    version = put("cats/v2", 2)
    watcher = watch(root)
    cats = watcher.rollouts["cats"]
    damage(root / "cats/v2")
    assert serving(watcher, 9) == {"cats": version}
    assert "v2 is damaged" in cats.errors[0]
    put("cats/restored", 2)
    assert serving(watcher) == {"cats": version}
    assert (cats.errors, cats.loader.failures, reads) == ((), 1, ["v2"])


def test_a_shortage_of_open_files_is_not_taken_for_a_missing_bundle(root, put, caplog, monkeypatch):
    version = put("cats/v1", 1)
    watcher = watch(root)
    monkeypatch.setattr(logging.getLogger("laplace_serve"), "propagate", True)
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, usual[1]))
    try:
        found = serving(watcher)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    assert (found, watcher.rollouts["cats"].errors) == ({"cats": version}, ())
    # A set, since pytest may catch one record at two loggers.
    assert len({each for each in caplog.records if "Too many open files" in each.message}) == 1


def test_an_edit_of_active_does_not_let_the_newest_in(root, put):
    chosen, _ = put("cats/v1", 1), put("cats/v2", 2)
    (root / "cats/active").write_text("v1")
    watcher = watch(root)
    (root / "cats/active").unlink()
    assert serving(watcher, 1) == {"cats": chosen}
    (root / "cats/active").write_text("v7")
    assert serving(watcher, 9) == {"cats": chosen}
    assert watcher.rollouts["cats"].loader.failures == 1


def test_a_lone_bundle_is_followed_through_refits(root, put):
    put("", 1)
    watcher = watch(root)
    new = put("", 2)
    assert serving(watcher) == {"toy": new}


@pytest.mark.parametrize(
    "linked", [["cats"], ["manifest.json", "backbone.onnx", "head.safetensors"]]
)
def test_a_kubernetes_volume_is_followed_through_its_links(root, put, linked):
    name, inner = ("cats", "cats/v1") if linked == ["cats"] else ("toy", "")
    put(f"..first/{inner}", 1)
    (root / "..data").symlink_to("..first")
    for entry in linked:
        (root / entry).symlink_to(f"..data/{entry}")
    watcher = watch(root)
    new = put(f"..second/{inner}", 2)
    (root / "..data_tmp").symlink_to("..second")
    (root / "..data_tmp").replace(root / "..data")
    shutil.rmtree(root / "..first")
    assert serving(watcher) == {name: new}


@pytest.mark.parametrize(("volume", "leaves_folder"), [("", False), ("", True), ("cats", True)])
def test_a_missing_volume_unloads_nothing(root, put, reads, volume, leaves_folder):
    versions = {"cats": put("cats/v1", 1), "dogs": put("dogs", 2)}
    watcher = watch(root)
    away = (root / volume).rename(root.with_name("away"))
    if leaves_folder:
        (root / volume).mkdir()
    assert serving(watcher, 100) == versions
    assert watcher.rollouts["cats"].errors
    away.rename(root / volume)
    assert serving(watcher) == versions
    assert (reads, watcher.rollouts["cats"].errors) == (["v1", "dogs"], ())


def test_models_come_at_once_and_go_after_a_while(root, put):
    cats = put("cats/v1", 1)
    watcher = watch(root)
    dogs = put("dogs/v1", 2)
    assert serving(watcher) == {"cats": cats, "dogs": dogs}
    shutil.rmtree(root / "cats")
    assert serving(watcher, 29) == {"cats": cats, "dogs": dogs}
    assert serving(watcher, 1) == {"dogs": dogs}


def test_at_the_start_a_damaged_bundle_yields_to_an_older_one_unless_it_is_active(root, put):
    old = put("cats/v1", 1)
    put("cats/v2", 2)
    (root / "cats/v2/manifest.json").unlink()
    assert serving(watch(root), 0) == {"cats": old}
    (root / "cats/active").write_text("v2")
    with pytest.raises(BundleError, match=r"no manifest\.json"):
        watch(root)


def test_a_start_that_cannot_be_what_was_meant_is_refused(root, put):
    root.mkdir()
    with pytest.raises(BundleError, match="holds no bundle"):
        watch(root)
    put("cats/v1", 1)
    with pytest.raises(SettingsError, match=r"'cat', but .* has cats"):
        watch(root, default_model="cat")
    (root / "cats/active").write_text("v1")
    with pytest.raises(BundleError, match="one model's folder"):
        watch(root / "cats")

import csv
import errno
import io
import itertools
import json
import os
import random
import shutil
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from laplace_serve.calibration_jobs import update
from laplace_serve.calibration_jobs.data import image_tables
from laplace_serve.calibration_jobs.data.class_lists import ClassList
from laplace_serve.calibration_jobs.data.labels import class_indices
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.models import results
from laplace_serve.models.head.guard import is_over_budget
from laplace_serve.models.results import make_id
from laplace_serve.service.monitoring.flagged import folder, sample
from laplace_serve.service.monitoring.flagged import images as writer
from laplace_serve.service.monitoring.flagged import store as store_module
from laplace_serve.service.monitoring.flagged.export import export
from laplace_serve.service.monitoring.flagged.records import (
    Change,
    LabelConflictError,
    MixedExportError,
    Record,
    Selection,
    SourceState,
    StoreUnavailableError,
    TrueLabel,
    UnknownImageError,
)
from laplace_serve.service.monitoring.flagged.store import Limits, Store
from support import release
from support.archives import zip_of
from support.toy import fit_toy, png, toy_images

RIGHT, WRONG = TrueLabel("across", 0, True, "0"), TrueLabel("down", 1, True, "1")
SAMPLE, WEEK = Selection(kept_for="sample"), 7 * 24 * 3600


def open_store(root, size=2**30, images=1000, retention=None, **more):
    store = Store(root, Limits(size, images, retention), **more)
    store.refresh()
    return store


def held(store, **filters):
    store.catch_up()
    return [entry.id for entry in store.select(Selection(**{"kept_for": "any"} | filters))[0]][::-1]


def label(store, ids, label=RIGHT):
    return store.set_labels([Change(id, label) for id in ids])


def take(store, count, selection=SAMPLE, labeller="ann"):
    return [entry.id for entry in store.hand_out(selection, labeller, count)[0]]


def figures(store):
    return store.summary(SAMPLE).sample


def full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def certifying(store):
    return sample.certifying(store.table, store.state_of, SAMPLE)


def for_update(store):
    return sample.by_source(store.table, store.state_of, "toy")[""].for_update


@pytest.fixture(autouse=True)
def flushed(monkeypatch):
    """The files that were to be flushed. Doing so would take most of these tests' time."""
    inodes = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.add(os.fstat(descriptor).st_ino))
    return inodes


@pytest.fixture
def add(predictor, images, monkeypatch):
    result = predictor.predict(images[0]) | {"decision": "accept"}
    monkeypatch.setattr(results, "_random", random.Random(0))

    def add(store, size=0, age=0, version="00000000", kept_for=("flagged",), **more):
        id, time = make_id("toy", version, 0, 0.5), datetime.now(UTC) - timedelta(seconds=age)
        fields = {"source": "", "result": result | {"id": id, "version": version}} | more
        record = Record(time=time, suffix="png", kept_for=kept_for, **fields)
        return store.add(record, images[0].ljust(size)) and id

    return add


@pytest.fixture
def sampled(add):
    return lambda store, count, **more: [
        add(store, kept_for=["sample"], **more) for _ in range(count)
    ]


@pytest.mark.parametrize("limit", [{"size": 35_000}, {"images": 3}])
def test_the_oldest_unlabelled_make_room_until_labels_fill_the_store(tmp_path, add, limit):
    store = open_store(tmp_path, **limit)
    label(store, [first := add(store, 10_000)])
    ids = [add(store, 10_000) for _ in range(5)]
    assert {path.name for path in tmp_path.glob("images/*")} == {first, *ids[-2:]}
    assert not store.is_full()
    label(store, ids[-2:])
    assert (store.is_full(), add(store, 10_000)) == (True, False)
    assert store.dropped == {"evicted": 3, "store_full": 1}
    assert held(open_store(tmp_path, images=1, size=1)) == [first, *ids[-2:]]


@pytest.mark.parametrize("limit", [{"size": 92_000}, {"images": 8}])
def test_no_flood_takes_the_share_of_another_kind(tmp_path, add, limit):
    store = open_store(tmp_path, **limit)
    kinds = ("review", "sample", "flagged")
    doubtful, drawn, flagged = (
        [add(store, 10_000, kept_for=[k]) for _ in range(12)] for k in kinds
    )
    assert {doubtful[-1], *drawn[-4:], flagged[-1]} < set(held(store))
    assert len(held(store)) == 8


def test_an_image_over_the_whole_limit_removes_nothing(tmp_path, add):
    store = open_store(tmp_path, size=5000)
    id = add(store)
    assert not add(store, 5000)
    assert (held(store), store.dropped) == ([id], {"too_large": 1})


def test_only_a_retention_that_was_set_expires_a_label(tmp_path, add):
    store = open_store(tmp_path)
    labelled, _, fresh = (add(store, age=age) for age in (WEEK + 2, WEEK + 1, 60))
    label(store, [labelled])
    store.refresh()
    assert (held(store), store.dropped) == ([labelled, fresh], {"expired": 1})
    assert held(open_store(tmp_path, retention=WEEK)) == [fresh]


def test_a_label_is_flushed_with_its_image_or_else_refused(tmp_path, add, flushed, monkeypatch):
    store = open_store(tmp_path)
    first, second = add(store), add(store)
    label(store, [first])
    place = tmp_path / "images" / first
    assert {path.stat().st_ino for path in (place.parent, place, *place.iterdir())} <= flushed

    with monkeypatch.context() as patch:
        patch.setattr(folder, "_write", full)
        assert {type(e) for e in label(store, [first, second], WRONG)} == {StoreUnavailableError}
    assert store.get(first).label == RIGHT
    assert not label(store, [second])[0].was_counted


def test_a_deletion_that_fails_half_way_is_not_shown_as_undone(tmp_path, add, monkeypatch):
    store = open_store(tmp_path)
    id = add(store)

    def fails(path, ignore_errors=False):
        if not ignore_errors:
            raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", fails)
        with pytest.raises(OSError, match="Input/output"):
            store.delete(id)
    assert held(store) == []


@pytest.mark.parametrize("way", ["expire", "delete"])
def test_on_a_full_disk_the_sample_holds_up_no_other_image(tmp_path, add, monkeypatch, way):
    store = open_store(tmp_path)
    both = [add(store, age=2 * WEEK, kept_for=["flagged", "sample"]) for _ in range(25)]
    label(store, both[:-1])
    add(store, age=WEEK + 1)
    monkeypatch.setattr(folder, "_write", full)
    with pytest.raises(OSError, match="No space"):
        store.refresh() if way == "expire" else store.delete_all(Selection())
    assert held(store) == both


def test_a_request_does_not_wait_for_ever_behind_a_disk_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_LOCK_SECONDS", 0.01)
    store = open_store(tmp_path)
    with store.folder.locked(), pytest.raises(OSError, match="has been busy"):
        store.catch_up()
    assert held(store) == []


def test_feedback_counts_once_over_replicas_also_with_no_image(tmp_path, add):
    store, other = open_store(tmp_path), open_store(tmp_path)
    ids = add(store), add(store), make_id("toy", "00000000", 0, 0.5)
    assert [each[:2] for each in label(store, ids)] == [(False, False)] * 3
    store.delete(ids[1])
    assert isinstance(store.set_labels([Change(ids[1], RIGHT, None)])[0], UnknownImageError)
    assert [each[:2] for each in label(other, ids)] == [(True, True)] * 3
    assert [each[:2] for each in label(store, ids, WRONG)] == [(True, False)] * 3


@pytest.mark.parametrize("damaged", ["record.json", "label.json", "image.png"])
def test_what_cannot_be_read_is_set_aside_and_other_files_are_left(tmp_path, add, damaged):
    store = open_store(tmp_path)
    label(store, ids := [add(store), add(store)])
    (tmp_path / "images" / ids[0] / damaged).write_text("")
    for name in ("holiday", "0" * 64, "images/.work"):
        (tmp_path / name).mkdir()
    store = open_store(tmp_path)
    assert (held(store), store.folder.set_aside) == (ids[1:], 1)
    assert len(list(tmp_path.glob(f"set-aside/{ids[0]}*/*"))) == 3
    assert [(tmp_path / name).exists() for name in ("holiday", "0" * 64, "images/.work")] == [
        1,
        1,
        0,
    ]


def test_replicas_at_once_share_a_limit_and_never_an_image(tmp_path, add, sampled, monkeypatch):
    monkeypatch.setattr(folder, "_RING", 16)  # So they also fall behind by more than it holds.

    def work(store):
        sampled(store, 15)
        return take(store, 5, labeller=str(id(store)))

    stores = [open_store(tmp_path, images=20) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        taken = {id for ids in pool.map(work, stores) for id in ids}
    assert len(taken) == 15
    assert taken < set(held(stores[0]))
    assert held(stores[0]) == held(stores[1]) == held(stores[2])
    assert len(held(stores[0])) == 20


def test_a_label_that_was_not_seen_is_neither_replaced_nor_undone(tmp_path, add):
    store, other = open_store(tmp_path), open_store(tmp_path)
    id, anns = add(store), replace(RIGHT, labeller="ann")
    [first] = store.set_labels([Change(id, anns, None)])
    for refusal in other.set_labels([Change(id, WRONG, None), Change(id, None, None)]):
        assert isinstance(refusal, LabelConflictError)
        assert "'ann' has labelled this image 'across'" in str(refusal)
    assert other.set_labels([Change(id, anns, None)])[0].stored.time == first.stored.time
    assert other.set_labels([Change(id, WRONG, first.stored.time)])[0].replaced.labeller == "ann"


def test_picked_labels_count_only_once_a_draw_reaches_them(tmp_path, add, sampled):
    store = open_store(tmp_path)
    hard = [add(store, kept_for=["sample", "flagged"]) for _ in range(30)]
    sampled(store, 90)
    label(store, take(store, 30, Selection()), WRONG)
    assert figures(store).drawn == 0
    drawn = take(store, 45)
    assert (take(store, 45), figures(store).drawn) == (drawn, 0)
    label(store, drawn)
    assert 0 < sum(map(store.counts_as_sample, hard)) < 30
    assert figures(store).accuracy["low"] < 0.75 < figures(store).accuracy["high"] < 0.9
    label(store, take(store, 100))
    assert (figures(store).labelled, figures(store).accuracy["value"]) == (120, 0.75)


def test_a_script_s_run_goes_on_counting_when_people_join_in(tmp_path, sampled):
    store = open_store(tmp_path)
    label(store, sampled(store, 60)[20:45])
    assert figures(store).labelled == 25
    drawn = take(store, 20)
    assert figures(store).drawn == 25
    label(store, drawn)
    assert figures(store).labelled == figures(store).drawn == 45


@pytest.mark.parametrize("way", ["skip", "delete", "pass over"])
def test_leaving_out_the_hard_images_widens_the_interval(tmp_path, sampled, way):
    store = open_store(tmp_path)
    sampled(store, 60)
    drawn = take(store, 50)
    label(store, drawn[10:])
    for id in drawn[:10] if way != "pass over" else ():
        if way == "skip":
            store.skip(id, "ann")
        else:
            store.delete(id)
    found = figures(open_store(tmp_path))
    assert (found.drawn, found.labelled, found.skipped) == (50, 40, 10)
    assert found.accuracy["low"] < 0.8 < found.accuracy["value"]
    assert found.accepted_errors["high"] > 0.2
    assert certifying(store) == set()
    tally = for_update(store)
    assert (tally.lacking(40), tally.lacking(200), tally.to_revisit(200)) == (150, 160, 0)
    assert tally.to_revisit(40) == (8 if way == "skip" else 0)
    assert len(list(tmp_path.rglob("image.png"))) == (50 if way == "delete" else 60)


def test_figures_are_weighted_by_rate_and_by_how_much_of_a_source_was_drawn(tmp_path, sampled):
    store = open_store(tmp_path)
    sampled(store, 40, source="dock", sample_rate=0.1)
    sampled(store, 100, source="gate", sample_rate=1)
    label(store, take(store, 50, Selection(kept_for="sample", source="gate")), WRONG)
    assert figures(store).accuracy["high"] > 0.8, "Nothing is known of most traffic."
    label(store, take(store, 10, Selection(kept_for="sample", source="dock")))
    assert figures(store).accuracy["value"] == pytest.approx(400 / 500)


def test_an_update_certifies_on_the_present_at_one_rate(tmp_path, sampled):
    state = SourceState(changed_since=time.time() - 50)
    store = open_store(tmp_path, state_of=lambda *_: state)
    before, since = sampled(store, 30, age=100, sample_rate=0.1), sampled(store, 60)
    assert set(take(store, 60, Selection(kept_for="sample", source=""))) == set(since)
    label(store, since + before)
    assert certifying(store) == set(since)
    assert for_update(store).labels == 60
    state = SourceState()
    label(store, after := sampled(store, 30, sample_rate=0.1))
    found = certifying(store)
    assert {*before, *after} < found
    assert len(found & set(since)) < 15


def test_the_summary_has_the_overviews_figures_unless_it_names_a_time(tmp_path, sampled):
    state = SourceState(changed_since=time.time() - 50)
    store = open_store(tmp_path, state_of=lambda *_: state)
    sampled(store, 40, age=100)
    sampled(store, 60, source_had_changed=True)
    label(store, take(store, 40, Selection(kept_for="sample", source="")))
    assert figures(store) == sample.by_source(store.table, store.state_of, "toy")[""].sample
    assert figures(store).accuracy["low"] > 0.9
    assert store.summary(Selection(until=datetime.now(UTC))).sample.accuracy["low"] < 0.6


def test_the_labels_of_a_repair_count_for_the_next_update_unless_the_change_ended(
    tmp_path, sampled
):
    store = open_store(tmp_path, state_of=lambda *_: SourceState("new", is_updated=True))
    sampled(store, 30, age=300, sample_rate=0.05, head="old")
    changed = sampled(store, 60, age=200, head="old", source_had_changed=True)
    repaired = sampled(store, 5, sample_rate=0.05, head="new")
    label(store, drawn := take(store, 65, Selection(kept_for="sample", source="")))
    assert certifying(store) == set(drawn) == {*changed, *repaired}
    assert for_update(store).labels == 65
    sampled(store, 1, age=100, sample_rate=0.05, head="old")
    assert len(certifying(store) & set(changed)) < 15


def test_eviction_makes_no_sample_and_no_stop_of_picked_labels(tmp_path, sampled):
    store = open_store(tmp_path, images=160)
    ids = sampled(store, 160)
    label(store, ids[:125:5], WRONG)
    label(store, ids[130:])
    sampled(store, 120)
    store = open_store(tmp_path)
    counting = {id for id in ids if store.counts_as_sample(id)}
    assert set(ids[130:]) == counting
    accepted, wrong = sample.for_audit(store.table)
    assert is_over_budget(np.ones(25, bool), 0.25)
    assert not any(wrong.get(entry.id) for entry in accepted)


@pytest.mark.parametrize("name", ["0.1.0", "dcccef7"])  # Later ones have today's layout.
def test_a_release_s_store_moves_in_whole_after_any_kill_and_by_two_at_once(
    tmp_path, name, monkeypatch
):
    old = release.unpack(tmp_path, name) / "flagged"
    kinds, labels = {}, {}
    for file in old.rglob("record.json"):
        place = file.parent
        kinds.setdefault(place.name, set()).add(
            "flagged" if place.parent == old else place.parent.name
        )
        if (place / "label.json").exists():
            labels[place.name] = json.loads((place / "label.json").read_text())["name"]

    def assert_whole(root):
        store = open_store(root, retention=release.CENTURY)
        entries = store.select(Selection(kept_for="any"))[0]
        assert {entry.id: set(entry.kept_for) for entry in entries} == kinds
        assert {entry.id: entry.label.name for entry in entries if entry.label} == labels
        assert len(list(root.rglob("image.*"))) == len(kinds)
        assert not any(path.stat().st_mode & 0o077 for path in root.glob("images/**/*"))

    class Killed(BaseException): ...

    steps = itertools.count()

    def mortal(step):
        def dies_after_every_third(*arguments):
            step(*arguments)
            if next(steps) % 3 == 0:
                raise Killed

        return dies_after_every_third

    killed = shutil.copytree(old, tmp_path / "killed")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", mortal(Path.rename))
        patch.setattr(Path, "replace", mortal(Path.replace))
        for _ in range(4 * len(kinds)):
            with suppress(Killed):
                open_store(killed, retention=release.CENTURY)
                break
    assert next(steps) > len(kinds)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(assert_whole, [old, old, killed]))


def test_the_queue_is_bounded_in_bytes_for_each_lane():
    idle = writer.Writer()
    sizes = [writer.MAX_BYTES - 1, 2, 1]
    assert [bool(idle.submit(lambda: None, size)) for size in sizes] == [True, False, True]
    assert idle.submit(lambda: None, writer.MAX_BYTES, "sample")


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (("tench, Tinca tinca", 'a;b "c"', "猫"), None),
        (("../up", "a/b", "train"), None),
        (("=1+1", "@home", "-x"), None),
        (("crane", "crane", "owl"), None),
        (("crane", "crane", "owl"), ("2", "0", "1")),
        (("-1", "0", "1"), None),
        (("1", "2", "3"), None),
        (("two\nlines", " padded", "x"), None),
        *[((word, "b", "c"), None) for word in sorted(image_tables._NO_VALUE)],
    ],
)
def test_any_class_comes_back_from_the_export_and_is_no_formula(tmp_path, add, names, ids):
    store = open_store(tmp_path / "store")
    for index, name in enumerate(names):
        code = ids[index] if ids else str(index)
        label(store, [add(store)], TrueLabel(name, index, names.count(name) == 1, code))
    add(store)
    zipfile.ZipFile(io.BytesIO(b"".join(export(store, Selection(), lambda _: ())))).extractall(
        tmp_path / "out"
    )
    table = tmp_path / "out/labels.csv"
    assert class_indices(open_dataset(table), ClassList(names, ids)).tolist() == [0, 1, 2, -1]
    cells = [row[1] for row in csv.reader(table.read_text("utf-8-sig").splitlines())]
    assert [cell for cell in cells if cell.startswith(("=", "@", "-")) and cell != "-1"] == []


def test_classes_named_like_no_value_are_taught_from_an_export(tmp_path, predictor):
    names, (pixels, truth) = ("NA", "null", "EU"), toy_images(150, 7)
    for name in ("train", "val"):
        images, labels = toy_images(200, len(name))
        np.savez(tmp_path / f"{name}.npz", images=images, labels=labels, classes=names)
    bundle = fit_toy(tmp_path, data=tmp_path / "train.npz", val=tmp_path / "val.npz")
    store, result = open_store(tmp_path / "store"), predictor.predict(pixels[0])
    for image, index in zip(pixels, truth.tolist(), strict=True):
        own = result | {"id": make_id("toy", result["version"], 0, 0.5)}
        record = Record(
            time=datetime.now(UTC), suffix="png", kept_for=["flagged"], source="", result=own
        )
        store.add(record, png(image.swapaxes(0, 1)))  # turned, so that there is something to learn
        label(store, [own["id"]], TrueLabel(names[index], index, True, str(index)))
    (tmp_path / "export.zip").write_bytes(b"".join(export(store, Selection(), lambda _: names)))
    done = update(bundle, tmp_path / "export.zip", out=tmp_path / "new")
    assert (done.manifest.classes, done.manifest.updated.labels) == (names, 150)

    # A labeller writes the names, and R's word for no label.
    with zipfile.ZipFile(tmp_path / "export.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    for index, name in enumerate(("NA", "null", "<NA>")):
        files["labels.csv"] = files["labels.csv"].replace(b",%d\r" % index, f",{name}\r".encode())
    (tmp_path / "named.zip").write_bytes(zip_of(files.items()))
    done = update(bundle, tmp_path / "named.zip", out=tmp_path / "newer")
    assert done.manifest.updated.labels == (truth < 2).sum()


def test_indices_of_different_versions_are_not_mixed(tmp_path, add):
    store = open_store(tmp_path)
    for version in ("00000001", "00000002"):
        label(store, [add(store, version=version)], TrueLabel("crane", 1, False, "1"))
    with pytest.raises(MixedExportError, match=r"\?version=00000001"):
        export(store, Selection(), lambda _: ())
    assert b"labels.csv" in b"".join(export(store, Selection(version="00000001"), lambda _: ()))


def test_an_image_deleted_during_an_export_is_left_out_of_its_tables(tmp_path, add):
    store = open_store(tmp_path)
    kept, deleted = add(store), add(store)
    pieces = export(store, Selection(), lambda _: ())
    store.delete(deleted)
    archive = zipfile.ZipFile(io.BytesIO(b"".join(pieces)))
    assert archive.namelist() == [f"{kept}.png", "labels.csv", "details.csv"]
    assert archive.read("labels.csv").decode("utf-8-sig").split() == ["path,label", f"{kept}.png,"]

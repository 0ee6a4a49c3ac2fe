import csv
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from laplace_serve.calibration_jobs.data import ClassList, class_indices, image_tables, open_dataset
from laplace_serve.models.prediction_ids import make_id
from laplace_serve.service.monitoring.flagged import writer
from laplace_serve.service.monitoring.flagged.errors import MixedExportError
from laplace_serve.service.monitoring.flagged.export import export
from laplace_serve.service.monitoring.flagged.records import Record, Selection, TrueLabel
from laplace_serve.service.monitoring.flagged.sample_accuracy import SampleAccuracy
from laplace_serve.service.monitoring.flagged.store import Store
from support.server import wait_until


def open_store(folder, max_bytes=2**30, max_images=1000):
    return Store(folder, max_bytes=max_bytes, max_images=max_images, retention=3600)


def held(store, **filters):
    return [entry.id for entry in store.select(Selection(**filters))][::-1]


@pytest.fixture
def add(predictor, images):
    result = predictor.predict(images[0])

    def add(store, size=0, age=0, version="00000000", kept_for=("flagged",)):
        id, time = make_id("toy", version, 0, 0.5), datetime.now(UTC) - timedelta(seconds=age)
        changed = result | {"id": id, "version": version}
        record = Record(time=time, source="", suffix="png", result=changed)
        return store.add(record, images[0].ljust(size), kept_for) and id

    return add


@pytest.mark.parametrize("limit", [{"max_bytes": 35_000}, {"max_images": 3}])
def test_the_oldest_make_room_before_a_limit_is_passed(tmp_path, add, limit):
    store, ids = open_store(tmp_path, **limit), []
    for _ in range(6):
        ids.append(add(store, 10_000))
        assert {path.name for path in tmp_path.iterdir()} == set(ids[-3:])
    assert store.size == sum(file.stat().st_size for file in tmp_path.glob("*/*"))
    assert held(open_store(tmp_path, max_images=2)) == ids[-2:]


@pytest.mark.parametrize("limit", [{"max_bytes": 92_000}, {"max_images": 8}])
def test_no_flood_pushes_out_the_images_kept_for_another_reason(tmp_path, add, limit):
    store = open_store(tmp_path, **limit)

    def flood(*kept_for, count=10):
        return [add(store, 10_000, kept_for=kept_for) for _ in range(count)]

    early, sample = flood("flagged"), flood("sample", "flagged", count=2)
    assert held(store) == early[-4:] + sample
    doubtful, flagged = flood("review"), flood("flagged")
    assert len(list(tmp_path.rglob("image.png"))) == store.images == 8
    assert held(store, kept_for="any") == sample + doubtful[-2:] + flagged[-4:]
    sample = flood("sample")
    expected = doubtful[-2:] + flagged[-2:] + sample[-4:]
    assert held(open_store(tmp_path, **limit), kept_for="any") == expected


def test_the_sample_expires_and_its_accuracy_follows_other_replicas(tmp_path, add):
    store, other = open_store(tmp_path), open_store(tmp_path)
    accuracy = SampleAccuracy(store.sample)

    def figures():
        store.refresh()
        accuracy.follow_other_replicas()
        return [each.value for family in accuracy.collect() for each in family.samples]

    right, wrong, _, _ = (add(other, age=age, kept_for=["sample"]) for age in (0, 0, 0, 3601))
    assert figures() == [3, 0]
    other.set_label(right, TrueLabel("across", 0, True, "0"))
    other.set_label(wrong, TrueLabel("down", 1, True, "1"))
    assert figures() == [3, 2, 0.5]
    other.remove_label(wrong)
    assert figures() == [3, 1, 1]


def test_an_image_over_the_whole_limit_removes_nothing(tmp_path, add):
    store = open_store(tmp_path, max_bytes=5000)
    id = add(store)
    assert not add(store, 5000)
    assert held(store) == [id]


def test_an_expired_image_is_not_shown_and_leaves_the_disk_unasked(tmp_path, add):
    store = open_store(tmp_path)
    fresh, expired = add(store, age=3000), add(store, age=3601)
    assert store.record(fresh)
    assert store.record(expired) is None
    writer.Writer(store.refresh).start()
    wait_until(lambda: [path.name for path in tmp_path.iterdir()] == [fresh])


def test_what_a_crash_left_is_cleared_and_other_files_are_not(tmp_path, add):
    store = open_store(tmp_path)
    torn, _ = add(store), add(store)
    (tmp_path / torn / "record.json").write_text("")
    others = {"holiday", "0" * len(torn), ".flagged-notes", f".flagged-{'1' * 16}"}
    for name in (*others, f".flagged-{'0' * 16}"):
        (tmp_path / name).mkdir()
        if "1" not in name:  # That one is another replica's write in progress.
            os.utime(tmp_path / name, (0, 0))
    store = open_store(tmp_path)
    assert [store.delete(id) for id in (*held(store), "holiday")] == [True, False]
    assert {path.name for path in tmp_path.iterdir()} == others


def test_replicas_that_write_at_once_settle_on_one_limit(tmp_path, add):
    def work(store):
        for _ in range(60):
            store.set_label(add(store), TrueLabel("down", 1, True, "1"))
            store.refresh()

    stores = [open_store(tmp_path, max_images=5) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, stores))
    assert 0 < len(held(stores[0])) <= 5
    assert held(stores[1]) == held(stores[2])


def test_the_queue_is_bounded_in_bytes_for_each_lane():
    idle = writer.Writer(lambda: None)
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
        store.set_label(add(store), TrueLabel(name, index, names.count(name) == 1, code))
    add(store)
    zipfile.ZipFile(io.BytesIO(b"".join(export(store, Selection())))).extractall(tmp_path / "out")
    table = tmp_path / "out/labels.csv"
    assert class_indices(open_dataset(table), ClassList(names, ids)).tolist() == [0, 1, 2, -1]
    cells = [row[1] for row in csv.reader(table.read_text("utf-8-sig").splitlines())]
    assert [cell for cell in cells if cell.startswith(("=", "@", "-")) and cell != "-1"] == []


def test_indices_of_different_versions_are_not_mixed(tmp_path, add):
    store = open_store(tmp_path)
    for version in ("00000001", "00000002"):
        store.set_label(add(store, version=version), TrueLabel("crane", 1, False, "1"))
    with pytest.raises(MixedExportError, match=r"\?version=00000001"):
        export(store, Selection())
    assert b"labels.csv" in b"".join(export(store, Selection(version="00000001")))


def test_an_image_deleted_during_an_export_is_left_out_of_its_tables(tmp_path, add):
    store = open_store(tmp_path)
    kept, deleted = add(store), add(store)
    pieces = export(store, Selection())
    store.delete(deleted)
    archive = zipfile.ZipFile(io.BytesIO(b"".join(pieces)))
    assert archive.namelist() == [f"{kept}.png", "labels.csv", "details.csv"]
    assert archive.read("labels.csv").decode("utf-8-sig").split() == ["path,label", f"{kept}.png,"]

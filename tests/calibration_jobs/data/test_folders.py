import os

import pytest

from laplace_serve.calibration_jobs.data.class_lists import ClassList
from laplace_serve.calibration_jobs.data.labels import class_indices, classes_from_data
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.models.base.errors import DataError, ImageError
from support.archives import zip_of

PNG = b"\x89PNG\r\n\x1a\n"


def make(root, *names, content=None):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content or PNG + os.fsencode(name))
    return root


def test_class_folders_label_everything_below_them_in_sorted_order(tmp_path):
    data = open_dataset(make(tmp_path, "dog/b.JPEG", "dog/a.png", "cat/2020/z.jpg"))
    assert list(data.names) == ["cat/2020/z.jpg", "dog/a.png", "dog/b.JPEG"]
    assert list(data.labels) == ["cat", "dog", "dog"]
    assert list(data.items(1)) == [PNG + b"dog/a.png", PNG + b"dog/b.JPEG"]
    assert data.item(0) == PNG + b"cat/2020/z.jpg"


def test_a_flat_folder_and_a_single_image_are_unlabelled(tmp_path):
    make(tmp_path, "a.png", "b")
    assert open_dataset(tmp_path).labels is None
    for name in ("a.png", "b"):
        single = open_dataset(tmp_path / name)
        assert (list(single.names), single.labels) == ([name], None)


def test_clutter_vanishes_and_other_files_are_reported(tmp_path):
    make(tmp_path, "cat/a.png", "cat/no_suffix", "cat/wrong.txt")
    make(tmp_path, ".DS_Store", "cat/._a.png", "cat/Thumbs.db", "__MACOSX/cat/a.png")
    make(tmp_path, "cat/.ipynb_checkpoints/a.png")
    make(tmp_path, "README.md", "cat/bmi.txt", content=b"BMI is not an image")
    data = open_dataset(tmp_path)
    assert list(data.names) == ["cat/a.png", "cat/no_suffix", "cat/wrong.txt"]
    assert list(data.ignored) == ["README.md", "cat/bmi.txt"]


def test_a_folder_and_its_zip_hold_the_same_images(tmp_path):
    images = ["cat/.b.png", "cat/a.png", "dog/c.png"]
    clutter = ["lost+found/d.png", "cat/._a.png", "cat/.e", "cat/.old/f.png", "dog/Thumbs.db"]
    names = [*images, *clutter, "$Recycle.Bin/g.png", "dog/__pycache__/h.png"]
    (tmp_path / "all.zip").write_bytes(zip_of([(name, PNG) for name in names]))
    for data in map(open_dataset, (make(tmp_path / "all", *names), tmp_path / "all.zip")):
        assert (list(data.names), list(data.ignored)) == (images, [])


def test_a_folder_and_its_zip_tell_an_image_by_the_same_first_bytes(tmp_path):
    files = {"icon": b"\0\0\1\0\1\0", "floats": b"Pf 1 1", "notes": b"BM, and so on"}
    (tmp_path / "all.zip").write_bytes(zip_of(files.items()))
    for name, content in files.items():
        make(tmp_path / "all", name, content=content)
    for data in map(open_dataset, (tmp_path / "all", tmp_path / "all.zip")):
        assert (list(data.names), list(data.ignored)) == (["floats", "icon"], ["notes"])


def test_links_are_followed_but_never_back_up(tmp_path):
    make(tmp_path, "store/a.png", "data/dog/b.png", "beside/c.png")
    (tmp_path / "data/cat").symlink_to(tmp_path / "store")
    (tmp_path / "data/dog/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/dog/up").symlink_to(tmp_path)
    (tmp_path / "data/dog/itself").symlink_to("itself")
    assert list(open_dataset(tmp_path / "data").names) == ["cat/a.png", "dog/b.png"]


def test_a_name_that_is_not_utf8_is_spelled_out(tmp_path):
    try:
        make(tmp_path, os.fsdecode(b"caf\xe9.png"))
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    data = open_dataset(tmp_path)
    assert list(data.names) == ["caf\\xe9.png"]
    assert data.item(0).startswith(PNG)
    assert data.fingerprint


def test_unreadable_files_become_errors_in_place(tmp_path):
    make(tmp_path, "d.png")
    (tmp_path / "a.png").symlink_to("gone")
    os.mkfifo(tmp_path / "b.png")
    with (tmp_path / "c.png").open("wb") as sparse:
        sparse.truncate(200 << 20)
    *bad, good = open_dataset(tmp_path).items()
    assert [type(item) for item in bad] == [ImageError] * 3
    assert "200 MB is not an image" in str(bad[2])
    assert good == PNG + b"d.png"


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["cat/a.png", "dog/b.png", "stray.png"], "loose image.*stray.png"),
        (["train/cat/a.png", "val/cat/b.png"], "splits of a data set"),
        (["Train/a.png", "Test/b.png"], "splits of a data set"),
        (["train/cat/a.png", "train/dog/b.png"], "splits of a data set"),
    ],
)
def test_an_unclear_layout_can_be_scored_but_gives_no_labels(tmp_path, names, cause):
    data = open_dataset(make(tmp_path, *names))
    assert len(data) == len(names)
    with pytest.raises(DataError, match=cause):
        class_indices(data, ClassList(("cat", "dog")))
    with pytest.raises(DataError, match=cause):
        classes_from_data([data], 2)


def test_a_train_among_other_classes_is_a_vehicle(tmp_path):
    data = open_dataset(make(tmp_path, "bus/a.png", "train/b.png"))
    assert class_indices(data, ClassList(("train", "bus"))).tolist() == [1, 0]


def test_the_fingerprint_follows_the_files(tmp_path):
    make(tmp_path, "a.png", "b.png")
    before = open_dataset(tmp_path).fingerprint
    assert open_dataset(tmp_path).fingerprint == before
    os.utime(tmp_path / "b.png", ns=(1, 1))
    assert open_dataset(tmp_path).fingerprint != before


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gone", "No such file"), ("", "no images.*x.npy"), ("x.zip", "Unpack"), ("x.npy", r"\.npz")],
)
def test_what_is_not_data_is_refused_with_the_cause(tmp_path, name, cause):
    make(tmp_path, "x.zip", "x.npy", content=b"something")
    with pytest.raises(DataError, match=cause):
        open_dataset(tmp_path / name)


def test_all_real_formats_are_listed(real_data):
    data = open_dataset(real_data / "formats")
    assert len(data) == 217
    assert all(name.startswith("licenses/") for name in data.ignored)

import tarfile
import tracemalloc
import zipfile
from functools import partial

import pytest

from laplace_serve.calibration_jobs.data import files as archives
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.models.base.errors import DataError, ImageError
from laplace_serve.models.io.archives import Limits
from support.archives import tar_of, zip_of

FILES = [("dog/1.png", b"third"), ("cat/é/2.png", b"second"), ("cat/1.png", b"first")]
OTHERS = [("notes.txt", b"text"), ("cat/._1.png", b"fork"), (".DS_Store", b"\0")]
PACKERS = {
    "zip": zip_of,
    "tar": tar_of,
    "tar.gz": partial(tar_of, compression="gz"),
    "tar.bz2": partial(tar_of, compression="bz2"),
    "txz": partial(tar_of, compression="xz"),
}


@pytest.fixture
def archive(tmp_path):
    def archive(files, suffix="zip", **options):
        path = tmp_path / f"data.{suffix}"
        path.write_bytes(files if isinstance(files, bytes) else PACKERS[suffix](files))
        return open_dataset(path, **options)

    return archive


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("wrapper", ["", "./", "pets/train/"])
def test_an_archive_reads_as_the_folder_that_it_holds(archive, suffix, wrapper):
    data = archive([(wrapper + name, content) for name, content in FILES + OTHERS], suffix)
    shown = wrapper.removeprefix("./")
    assert list(data.names) == [shown + name for name, _ in FILES[::-1]]
    assert (data.labels, data.label_fault) == (["cat", "cat", "dog"], None)
    assert data.ignored == [f"{shown}notes.txt"]
    assert list(data.items(1)) == [b"second", b"third"]
    assert [data.item(2), *data.items_at([0, 0])] == [b"third", b"first", b"first"]


def test_one_folder_of_images_is_unlabelled(archive):
    assert archive([("photos/1.png", b"a"), ("photos/2.png", b"b")]).labels is None


def test_splits_are_not_taken_for_classes(archive):
    data = archive([("pets/train/cat/1.png", b"a"), ("pets/val/cat/1.png", b"b")])
    assert "holds the splits" in data.label_fault
    assert "such as its folder val." in data.label_fault


def test_the_fingerprint_follows_the_archive(archive):
    assert archive(FILES).fingerprint != archive(FILES[:2]).fingerprint


def test_a_damaged_file_or_a_link_is_an_error_in_its_place(archive):
    damaged = zip_of(FILES, zipfile.ZIP_STORED).replace(b"first", b"worst")
    link = tarfile.TarInfo("cat/1.png")
    link.type, link.linkname = tarfile.SYMTYPE, "../dog/1.png"
    for data in (archive(damaged), archive([*FILES[:2], (link, b"")], "tar")):
        error, *others = data.items()
        assert isinstance(error, ImageError)
        assert others == [b"second", b"third"]


@pytest.mark.parametrize("suffix", ["zip", "tar", "tar.gz"])
def test_a_cut_archive_is_refused(archive, suffix):
    whole = PACKERS[suffix](FILES)
    with pytest.raises(DataError, match=r"truncated or damaged.*Unpack it"):
        archive(whole[: min(len(whole) - 9, 2048)], suffix)


def test_limits_and_ray_ask_for_a_folder(archive, monkeypatch):
    with pytest.raises(DataError, match="--ray does not read"):
        archive(FILES, stores=True)
    with pytest.raises(DataError, match="holds no images"):
        archive(OTHERS)
    monkeypatch.setattr(archives, "_LARGEST_IMAGE_BYTES", 5)
    assert "too large" in str(archive(FILES).item(1))
    monkeypatch.setattr(archives, "_LIMITS", Limits(2, 2**20))
    with pytest.raises(DataError, match=r"limit of 2 entries\. Unpack it"):
        archive(FILES)


@pytest.mark.parametrize("suffix", ["zip", "tar.gz"])
def test_memory_does_not_hold_the_images(archive, suffix):
    path = archive([(f"{at}.png", bytes(1 << 17)) for at in range(64)], suffix).path
    tracemalloc.start()
    try:
        assert sum(map(len, open_dataset(path).items())) == 8 << 20
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()

import pytest

from laplace_serve.calibration_jobs.data.load import open_dataset, text_at_top, with_export_labels
from laplace_serve.models.base.errors import DataError
from support.archives import tar_of, zip_of

FILES = {
    "a.png": b"first",
    "b.png": b"second",
    "c.png": b"third",
    "labels.csv": "path,label\r\nc.png,chat é\r\nb.png,\r\na.png,dog\r\n".encode("utf-8-sig"),
    "details.csv": b"path,network_guess\r\n",
    "sample.json": b"{}",
}


def open_with_labels(path):
    return with_export_labels(open_dataset(path))


def write(folder, form, files=FILES):
    if form == "folder":
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return folder
    if form == "zip":
        (path := folder / "export.zip").write_bytes(zip_of(files.items()))
    else:
        packed_again = [(f"export/{name}", content) for name, content in files.items()]
        (path := folder / "export.tar.gz").write_bytes(tar_of(packed_again, compression="gz"))
    return path


@pytest.mark.parametrize("form", ["folder", "zip", "tar"])
def test_an_export_has_the_labels_of_its_table_and_its_note(tmp_path, form):
    path = write(tmp_path, form)
    data = open_with_labels(path)
    labels = dict(zip(data.items(), data.labels, strict=True))
    assert labels == {b"first": "dog", b"second": None, b"third": "chat é"}
    assert list(data.ignored) == []
    assert text_at_top(data, "sample.json") == "{}"
    assert text_at_top(data, "other.json") is None

    plain = open_dataset(path)
    assert plain.labels is None
    assert sorted(name.split("/")[-1] for name in plain.ignored) == ["details.csv", "labels.csv"]


def test_the_note_says_nothing_of_another_table(tmp_path):
    write(tmp_path, "folder", FILES | {"best.csv": b"path,label\na.png,dog\n"})
    assert text_at_top(open_with_labels(tmp_path / "labels.csv"), "sample.json") == "{}"
    assert text_at_top(open_with_labels(tmp_path / "best.csv"), "sample.json") is None


def test_class_folders_win_over_a_table(tmp_path):
    files = {"cat/1.png": b"a", "dog/1.png": b"b", "labels.csv": b"cat\ndog\n"}
    assert open_with_labels(write(tmp_path, "zip", files)).labels == ["cat", "dog"]


def test_a_table_of_other_images_is_refused(tmp_path):
    files = FILES | {"labels.csv": b"path,label\nz.png,dog\n"}
    with pytest.raises(DataError, match=r"paths in .*export\.zip, labels\.csv leads to a file"):
        open_with_labels(write(tmp_path, "zip", files))

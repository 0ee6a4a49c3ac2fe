import pytest

from laplace_serve.calibration_jobs.data import object_store, open_dataset
from laplace_serve.models.base.errors import DataError, ImageTooLargeError
from support.s3 import s3_server

FILES = {
    "cat/1.png": "one",
    "dog/2.png": "a larger one",
    "dog/notes.md": "",
    "dog/.DS_Store": "",
    "list.csv": "path,label\ndog/2.png,dog\ncat/gone.png,cat\n",
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for name, content in FILES.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(content)
    with s3_server() as s3, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        object_store._store.cache_clear()
        yield s3.upload(root, "small")
        object_store._store.cache_clear()


def test_a_folder_is_labelled_by_its_subfolders(url):
    dataset = open_dataset(url, stores=True)
    assert (dataset.labels, dataset.ignored) == (["cat", "dog"], ["dog/notes.md", "list.csv"])
    assert list(dataset.items()) == [b"one", b"a larger one"]
    assert list(dataset.items(1)) == [b"a larger one"]


def test_a_missing_image_of_a_table_is_an_error_in_its_place(url):
    found, missing = open_dataset(f"{url}/list.csv", stores=True).items()
    assert found == b"a larger one"
    assert f"There is no file at {url}/cat/gone.png" in str(missing)


def test_large_files_are_refused(url, monkeypatch):
    monkeypatch.setattr(object_store, "MAX_FILE_BYTES", 5)
    assert isinstance(open_dataset(f"{url}/dog/2.png", stores=True).item(0), ImageTooLargeError)
    with pytest.raises(DataError, match="Split it into several files"):
        open_dataset(f"{url}/list.csv", stores=True)

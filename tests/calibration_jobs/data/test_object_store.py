import os
import re
import socket

import pytest

from laplace_serve.calibration_jobs.data import object_store
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.models.base.errors import DataError, ImageTooLargeError
from laplace_serve.models.io import stores
from laplace_serve.models.io.stores import Store
from support.s3 import s3_server

FILES = {
    "cat/1.png": "one",
    "dog/2.png": "a larger one",
    "dog/notes.md": "",
    "dog/.DS_Store": "",
    "list.csv": "path,label\ndog/2.png,dog\ncat/gone.png,cat\nno/such.png,cat\n",
}


@pytest.fixture(scope="module")
def s3():
    with s3_server() as s3, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield s3


@pytest.fixture(scope="module")
def url(s3, tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for name, content in FILES.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(content)
    return s3.upload(root, "small")


@pytest.fixture
def deaf_endpoint():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{deaf.getsockname()[1]}"


def test_a_folder_is_labelled_by_its_subfolders(url):
    dataset = open_dataset(url, stores=True)
    assert (dataset.labels, dataset.ignored) == (["cat", "dog"], ["dog/notes.md", "list.csv"])
    assert list(dataset.items()) == [b"one", b"a larger one"]
    assert list(dataset.items(1)) == [b"a larger one"]


def test_a_missing_image_of_a_table_is_an_error_in_its_place(url):
    found, missing, _ = open_dataset(f"{url}/list.csv", stores=True).items()
    assert found == b"a larger one"
    assert f"There is no file at {url}/cat/gone.png" in str(missing)


def test_a_table_may_give_whole_urls(s3, url):
    s3.put("whole/why?.png", b"asked")
    s3.put("whole.csv", f"{url}/cat/1.png,cat\ns3://bucket/whole/why?.png,dog\n".encode())
    assert list(open_dataset("s3://bucket/whole.csv", stores=True).items()) == [b"one", b"asked"]


@pytest.mark.parametrize("place", ["changing", "changing.csv"])
def test_the_fingerprint_follows_the_content_of_the_objects(s3, place):
    def fingerprint(content):
        s3.put("changing/cat/1.png", content)
        return open_dataset(f"s3://bucket/{place}", stores=True).fingerprint

    s3.put("changing.csv", b"changing/cat/1.png,cat\n")
    assert fingerprint(b"old") == fingerprint(b"old") != fingerprint(b"new")


@pytest.mark.parametrize("size", [0, 3, 4, 5, 9])
def test_a_file_of_any_size_is_read_whole_and_a_small_one_in_one_request(s3, size, monkeypatch):
    monkeypatch.setattr(stores, "_PART_BYTES", 4)
    s3.put("sizes/a.png", data := bytes(range(size)))
    dataset = open_dataset("s3://bucket/sizes", stores=True)
    s3.requests.clear()
    assert dataset.item(0) == data
    assert size != 3 or len(s3.requests) == 1


def test_large_files_are_refused(url, monkeypatch):
    monkeypatch.setattr(stores, "_PART_BYTES", 4)
    monkeypatch.setattr(object_store, "MAX_FILE_BYTES", 5)
    assert isinstance(open_dataset(f"{url}/dog/2.png", stores=True).item(0), ImageTooLargeError)
    with pytest.raises(DataError, match="Split it into several files"):
        open_dataset(f"{url}/list.csv", stores=True)


def test_a_whole_bucket_a_public_one_and_a_wrong_one(s3, url):
    assert f"{url}/cat/1.png" in open_dataset("s3://bucket", stores=True).files
    s3.requests.clear()
    assert len(open_dataset(url.replace("//", "//anonymous@"), stores=True)) == 2
    assert {request.signature for request in s3.requests} == {""}
    with pytest.raises(DataError, match="There is nothing at s3://bucket/sma"):
        open_dataset("s3://bucket/sma", stores=True)
    with pytest.raises(DataError, match="s3://absent: The specified bucket does not exist"):
        open_dataset("s3://absent/small", stores=True)


@pytest.mark.parametrize("given_in", ["variables", "profile"])
def test_data_and_bundles_read_the_same_settings(
    s3, url, deaf_endpoint, given_in, monkeypatch, tmp_path
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", deaf_endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.endpoint)
    if given_in == "variables":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ours")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-1")
        monkeypatch.setenv("AWS_REGION", "eu-north-1")
    else:
        (tmp_path / "config").write_text(
            "[profile lab]\nregion=eu-north-1\naws_access_key_id=ours\naws_secret_access_key=test\n"
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_PROFILE", "lab")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    s3.requests.clear()
    assert open_dataset(url, stores=True).item(0) == b"one"
    assert Store(url).objects().keys() == FILES.keys()
    for request in s3.requests:
        assert re.search(r"Credential=ours/\d+/eu-north-1/", request.signature)


def test_a_large_upload_is_one_request_of_which_a_kill_leaves_no_parts(s3):
    s3.requests.clear()
    Store("s3://bucket/large").write("backbone.onnx", bytes(100 * 2**20))
    assert [request.method for request in s3.requests] == ["PUT"]
    Store("s3://bucket/large").delete("backbone.onnx")

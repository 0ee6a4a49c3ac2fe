import onnx
import pytest
from onnx import numpy_helper

from laplace_serve.calibration_jobs.sources import onnx_file
from laplace_serve.calibration_jobs.sources.class_names import metadata_classes
from laplace_serve.calibration_jobs.sources.onnx_file import read_onnx
from laplace_serve.models.base.errors import ModelError

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture
def path(build, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(build(), path, save_as_external_data=True, location="side.data", size_threshold=0)
    return path


def weights(model):
    return [numpy_helper.to_array(tensor).tolist() for tensor in model.graph.initializer]


def test_weights_in_a_side_file_are_pulled_in(path, build):
    model = read_onnx(path)
    path.with_name("side.data").unlink()
    assert weights(model) == weights(build())


def test_files_linked_as_in_a_hugging_face_cache_are_read(path, tmp_path, build):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for name in ("model.onnx", "side.data"):
        (snapshot / name).symlink_to((tmp_path / name).rename(tmp_path / f"blob-{name}"))
    assert weights(read_onnx(snapshot / "model.onnx")) == weights(build())


def test_a_side_file_linked_away_from_the_model_is_refused_with_the_remedy(path, tmp_path):
    side, elsewhere = path.with_name("side.data"), tmp_path / "elsewhere"
    elsewhere.mkdir()
    side.symlink_to(side.rename(elsewhere / side.name))
    with pytest.raises(ModelError, match="as plain files in one folder"):
        read_onnx(path)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.onnx", None, "is missing"),
        ("model.onnx", b"", "not an ONNX model"),
        ("model.onnx", b"PK\x03\x04 a torch checkpoint", "not an ONNX model"),
        ("model.onnx", LFS_POINTER, "git lfs pull"),
        ("side.data", None, r"side\.data, which is missing"),
        ("side.data", LFS_POINTER, "git lfs pull"),
        ("side.data", b"cut short", "side file"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(file, content, cause, path):
    path.with_name(file).unlink()
    if content is not None:
        path.with_name(file).write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        read_onnx(path)


def test_the_size_limit_counts_the_side_file(path, monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_BYTES", path.stat().st_size + 1)
    with pytest.raises(ModelError, match="up to 2 GB"):
        read_onnx(path)


@pytest.mark.parametrize(
    ("metadata", "classes"),
    [
        ({"names": "{0: 'cat', 1: \"dog's, bed\"}"}, ["cat", "dog's, bed"]),
        ({"id2label": '{"1": "dog", "0": "cat"}'}, ["cat", "dog"]),
        ({"Classes": '["cat", "dog"]'}, ["cat", "dog"]),
        ({"labels": "cat, dog"}, ["cat", "dog"]),
        ({"labels": "cat, tabby\r\ndog\r\n"}, ["cat, tabby", "dog"]),
        ({"classes": "2", "class_names": "0,1"}, ["0", "1"]),
        ({"names": "{1: 'cat', 2: 'dog'}"}, ["cat", "dog"]),
        ({"names": "{1: 'cat', 3: 'dog'}"}, None),
        ({"names": "['cat', 'dog"}, None),
        ({"labels": "labels.txt"}, None),
        ({"author": "Ada, Grace"}, None),
    ],
)
def test_class_names_are_read_from_metadata(metadata, classes):
    found = metadata_classes(metadata)
    assert (found and list(found.names)) == classes

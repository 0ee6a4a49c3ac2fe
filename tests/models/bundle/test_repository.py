import os

import pytest

from laplace_serve.models.base.errors import BundleError
from laplace_serve.models.bundle.repository import read_model_folder, read_repository
from support.repository import write_version


@pytest.fixture
def model(tiny_bundle, tmp_path):
    # Written newest first, and named so that neither times nor names give the order.
    for number, name in [(3, "v10"), (2, "v9"), (1, "été 1")]:
        write_version(tiny_bundle, tmp_path / "cats" / name, number)
    return tmp_path / "cats"


def choices(model):
    return [each.folder.name for each in read_model_folder(model).choices()]


def test_the_time_of_the_fit_gives_the_order(model):
    assert choices(model) == ["v10", "v9", "été 1"]


def test_clutter_is_no_bundle(model, tiny_bundle):
    write_version(tiny_bundle, model / ".v11.1a2b.partial", 9)
    write_version(tiny_bundle, model.parent / "..data" / "dogs", 9)
    (model / "notes").mkdir()
    (model / "README.md").touch()
    (model / "loop").symlink_to("loop")
    (model.parent / "lost+found").mkdir()
    assert list(read_repository(model.parent)) == ["cats"]
    assert choices(model) == ["v10", "v9", "été 1"]


@pytest.mark.parametrize(
    ("name", "content", "chosen"),
    [
        ("active", b"v9", "v9"),
        ("active", b"\xef\xbb\xbf v9 \r\n\r\n", "v9"),
        ("active", b'"v9" \r\n', "v9"),
        ("active", b"# v10 is too slow\n./v9/  # for now\n", "v9"),
        ("active", b"models\\cats\\v9\\", "v9"),
        ("active", "e\u0301te\u0301 1\n".encode(), "été 1"),
        ("Active.txt", b"v9\n", "v9"),
    ],
)
def test_active_is_read_as_people_save_it(model, name, content, chosen):
    (model / name).write_bytes(content)
    assert choices(model) == [chosen]


def test_active_may_be_a_version_or_a_link(model):
    version = read_model_folder(model).bundles[1].version
    (model / "active").write_text(version)
    assert choices(model) == ["v9"]
    (model / "active").unlink()
    (model / "active").symlink_to("v9")
    assert [each.version for each in read_model_folder(model).choices()] == [version]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "0 lines"),
        ("v\x009\x00", "Save the file as UTF-8"),
        ("v9\nv10\n", "2 lines"),
        ("v8", "no bundle 'v8'. Its bundles: v10, v9"),
        ("../dogs/v9", "no bundle '../dogs/v9'"),
        pytest.param("v9" + " " * 2**16, "not a short text file", id="long"),
    ],
)
def test_an_unclear_choice_is_never_taken_as_the_newest(model, content, cause):
    (model / "active").write_text(content)
    with pytest.raises(BundleError, match=cause):
        choices(model)


def test_a_name_that_no_url_can_hold_is_a_fault(model):
    model.rename(model.with_name(os.fsdecode(b"caf\xe9")))
    [(name, model_folder)] = read_repository(model.parent).items()
    assert name == r"caf\xe9"
    assert "Rename" in model_folder.fault

import pytest

from laplace_serve.cli.release import activate
from laplace_serve.models.base.errors import LaplaceServeError
from support.repository import damage, write_version


@pytest.fixture
def model(tiny_bundle, tmp_path):
    for number in range(1, 5):
        write_version(tiny_bundle, tmp_path / "cats" / f"v{number}", number)
    damage(tmp_path / "cats/v2")
    return tmp_path / "cats"


def test_previous_steps_back_over_damaged_bundles(model):
    for expected in ("v3\n", "v1\n"):
        activate(model, previous=True)
        assert (model / "active").read_text() == expected
    with pytest.raises(LaplaceServeError, match="no whole bundle older"):
        activate(model, previous=True)


def test_the_list_marks_what_serves(model, capsys):
    activate(model, f"{model}/v3/")
    capsys.readouterr()
    activate(model)
    _, *rows = capsys.readouterr().out.splitlines()
    assert [(row[:2], "serves" in row) for row in rows] == [
        (name, name == "v3") for name in ("v4", "v3", "v2", "v1")
    ]


@pytest.mark.parametrize(
    ("place", "options", "cause"),
    [
        ("cats", {"bundle": "v2"}, "damaged"),
        ("cats", {"bundle": "v7"}, "Its bundles: v4, v3"),
        ("cats", {"bundle": "v3", "newest": True}, "only one"),
        ("cats/v3", {}, "is one bundle"),
        ("", {"previous": True}, "such as .*cats"),
        ("dogs", {"newest": True}, "no folder"),
    ],
)
def test_a_wrong_choice_changes_nothing(model, place, options, cause):
    (model / "active").write_text("v1")
    with pytest.raises(LaplaceServeError, match=cause):
        activate(model.parent / place, **options)
    assert [file.read_text() for file in model.parent.rglob("*active*")] == ["v1"]


def test_a_damaged_manifest_in_the_models_own_folder_does_not_stop_a_rollback(model):
    (model / "manifest.json").write_text("{")
    activate(model, "v3")
    assert (model / "active").read_text() == "v3\n"

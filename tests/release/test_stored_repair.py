"""What a repair leaves: heads, stops, labellers' work and exports. And a bundle with int8."""

import shutil

import pytest

from support import release as pinned
from support.release import RELEASES, assert_holds, predictions, recorded

ANSWERS = {release: recorded("answers", release) for release in RELEASES}
pytestmark = pytest.mark.parametrize("release", [r for r in RELEASES if "repair" in ANSWERS[r]])


def test_a_source_keeps_its_head_and_its_new_class(stored, release):
    answers = predictions(stored[release], "repair/repository/toy", "gate")
    assert_holds(answers, ANSWERS[release]["heads"]["gate"])


def test_an_export_teaches_a_head_that_remembers_its_labels(stored, release, tmp_path):
    again = pinned.updated_again(stored[release], tmp_path / "new")
    assert again == ANSWERS[release]["updated again"]


def test_stops_and_labels_outlast_the_upgrade(stored, release):
    with pinned.serve(stored[release] / "repair") as server:
        server.client.headers["X-API-Key"] = pinned.KEY
        assert_holds(pinned.repair_answers(server), ANSWERS[release]["repair"])


def test_a_new_replica_finds_the_doubt_in_the_store(release, tmp_path):
    folder = pinned.unpack(tmp_path, release) / "repair"
    shutil.rmtree(folder / "state")
    [doubt] = folder.glob("flagged/guard/*.json")
    doubt.touch()  # After 90 days with no image, it would be taken for abandoned.
    with pinned.serve(folder) as server:
        server.client.headers["X-API-Key"] = pinned.KEY
        assert pinned.repair_answers(server)["reasons"]["moved"] == "source_changed"


def test_the_int8_graph_still_runs(stored, release, caplog):
    answers = predictions(stored[release], "int8")
    assert "Running in float" not in caplog.text
    for answer, released in zip(answers, ANSWERS[release]["int8"], strict=True):
        assert answer["label"] == released["label"]
        # Another CPU may round a level otherwise.
        assert answer["confidence"] == pytest.approx(released["confidence"], abs=0.02)

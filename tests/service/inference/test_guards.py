"""The table of sources, under more names than it has slots."""

import os
import time

import pytest

from laplace_serve.service.inference import guards as module
from laplace_serve.service.inference.guards import Guards

USUAL, ODD = -1.0, 1e6


@pytest.fixture
def send(predictor):
    def send(guards, source, score, count=1):
        results = [
            {"class_index": at % 3, "ood_score": score, "decision": "accept", "review_reason": None}
            for at in range(count)
        ]
        guards.judge(predictor, source, results, counts=True)
        return [result["review_reason"] for result in results]

    return send


def test_a_flood_of_names_frees_no_source_and_holds_no_neighbour(tmp_path, send, predictor):
    guards = Guards(tmp_path)
    send(guards, "dock", USUAL)
    assert send(guards, "gate", ODD, 30)[-1] == "source_changed"
    for number in range(40_000):
        send(guards, f"camera {number}", USUAL)
        if number % 2000 == 0:  # Its evidence adds up all the same.
            send(guards, "slow", ODD, 3)
    assert list(guards.doubts(predictor)) == ["gate", "slow"]
    assert send(guards, "gate", USUAL) == ["source_changed"]
    assert send(guards, "dock", USUAL) == [None]
    assert len(list((tmp_path / "guard").iterdir())) == 2


@pytest.mark.parametrize("images_a_name", [1, 8])
def test_a_new_name_for_every_few_images_does_not_escape(tmp_path, send, images_a_name):
    guards = Guards(tmp_path)
    send(guards, "dock", USUAL)
    reasons = [send(guards, f"request {number}", ODD, images_a_name) for number in range(100)]
    assert reasons[20:] == [["source_changed"] * images_a_name] * 80
    assert send(guards, "dock", USUAL) == [None]
    assert send(guards, "new camera", USUAL, 5)[-1] is None

    restarted = Guards(tmp_path)
    restarted.restore()
    assert send(restarted, "request 100", ODD) == ["source_changed"]


def test_with_every_slot_held_no_doubt_is_lost_and_others_are_not_trusted(monkeypatch, send):
    monkeypatch.setattr(module, "_BUCKETS", 1)
    guards = Guards(None)
    for number in range(20):
        assert send(guards, str(number), ODD, 30)[-1] == "source_changed"
    assert {send(guards, str(number), USUAL)[0] for number in range(20)} == {"source_changed"}


def test_the_stores_copy_of_a_doubt_lasts_only_while_its_source_sends(tmp_path, send, predictor):
    def age(days, *folders):
        for file in (file for folder in folders for file in folder.glob("*.json")):
            os.utime(file, (time.time() - days * 86400,) * 2)

    shared, live, gone = tmp_path / "shared", Guards(tmp_path / "live"), Guards(tmp_path / "gone")
    for guards, source in ((live, "gate"), (gone, "dock")):
        send(guards, source, ODD, 30)
        guards.publish(shared)
    age(89, shared)
    live.publish(shared)
    (new := Guards(None)).inherit(shared)
    silent = {source: doubt.is_silent for source, doubt in new.doubts(predictor).items()}
    assert silent == {"gate": False, "dock": True}

    age(91, shared)
    for guards in (live, new):
        guards.publish(shared)
    assert list(new.doubts(predictor)) == ["gate"]
    age(91, shared, tmp_path / "live/guard")  # as when its version has been replaced
    for _ in range(2):
        live.publish(shared)
        assert not list(shared.iterdir())


def test_a_state_folder_that_cannot_be_written_costs_no_answer(tmp_path, send, caplog):
    (tmp_path / "guard").write_text("in the way")
    guards = Guards(tmp_path)
    guards.restore()
    assert send(guards, "gate", ODD, 30)[-1] == "source_changed"
    assert "A restart would lose that" in caplog.text

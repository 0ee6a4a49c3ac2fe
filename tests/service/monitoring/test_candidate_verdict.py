"""The verdict's rules, on made-up pairs of answers."""

import numpy as np
import pytest

from laplace_serve.models.bundle.bundle import read_manifest
from laplace_serve.models.bundle.manifest import SourceHead
from laplace_serve.models.head.update import Trial
from laplace_serve.service.inference.shadows import Answer, Pair
from laplace_serve.service.monitoring import candidates as tallies
from laplace_serve.service.monitoring.candidates import Sources, Tally, judge

COUNT = 1000
RANDOM = {"validation": "random sample"}
TRUTH = np.arange(COUNT) % 3


@pytest.fixture(scope="module")
def old(tiny_bundle):
    manifest = read_manifest(tiny_bundle)
    after = manifest.validation.after.model_copy(update={"accuracy": 0.9})
    changes = {"false_flag_interval": (0.033, 0.071), "images": 500, "after": after}
    settings = manifest.settings.model_copy(update={"max_error": 0.05})
    validation = manifest.validation.model_copy(update=changes)
    return manifest.model_copy(update={"validation": validation, "settings": settings})


def successor(old, source="", **changes):
    head = old.model_copy(update={"version": "new", "previous_head": old.version} | changes)
    if not source:
        return head
    record = {name: getattr(head, name) for name in SourceHead.model_fields}
    heads = {source: SourceHead(**record | {"head_version": "gate's"})}
    return old.model_copy(update={"version": "new", "head_version": old.version, "heads": heads})


def answers(flags=0.05, confidence=0.9, wrong=0.1, accepts=0, count=COUNT):
    """The first images are the flagged ones, the next the accepted, and the last the wrong."""
    return [
        Answer(
            int(TRUTH[at] + (at >= (1 - wrong) * count) * (1 + at // 3 % 2)) % 3,
            confidence,
            at < flags * count,
            "accept" if flags * count <= at < (flags + accepts) * count else "review",
        )
        for at in range(count)
    ]


def fill(tally, serving, candidate, labelled=False, source="", taught=False):
    for at, pair in enumerate(zip(serving, candidate, strict=True)):
        tally.add(Pair(id := f"{source} {tally.images}", *pair, source, taught))
        if labelled:
            tally.label(id, int(TRUTH[at]), tally.classes[TRUTH[at]])
    return tally


def trial(before, after, labels=TRUTH[:200]):
    rows = [
        [(*each[:3], each.decision == "accept") for each in answers(**side, count=200)]
        for side in (before, after)
    ]
    kinds = (int, float, bool, bool)
    return Trial(labels, *(np.array(rows)[..., at].astype(kind) for at, kind in enumerate(kinds)))


def said(tally, trials=None, **sources):
    verdict, reasons, notes = judge(tally, trials or {"": None}, Sources(**sources))
    return " ".join([verdict, *reasons, *notes])


@pytest.mark.parametrize(
    ("serving", "candidate", "labelled", "provenance", "reason"),
    [
        ({}, {"flags": 0.035}, True, {}, None),
        ({"flags": 0.56}, {}, False, {}, "takes for usual 91%"),
        ({"flags": 0.56}, {}, True, {}, "takes for usual"),
        ({"flags": 0.56}, {}, False, RANDOM, None),
        ({}, {"flags": 0}, False, {}, "takes for usual 100%"),
        ({}, {"flags": 0.3}, False, RANDOM, "false-flag rate rose from 5.0% to 30.0%"),
        ({}, {"wrong": 0.02}, False, {}, "another label to 8%"),
        ({}, {"wrong": 0.02, "confidence": 0.98}, True, {}, None),
        ({}, {"wrong": 0.13}, True, RANDOM, "accuracy fell from 90.0% to 87.0%"),
        ({"confidence": 0.7}, {}, False, {}, "higher by 0.20"),
        ({"confidence": 0.7}, {}, True, {}, None),
        ({}, {"confidence": 0.6}, True, RANDOM, "Brier"),
        ({}, {"accepts": 0.95}, True, {}, "error rate of accepted images rose"),
        ({"accepts": 0.1}, {"accepts": 0.88}, True, {}, None),
        ({"accepts": 0.8}, {}, False, RANDOM, "share accepted fell from 80.1% to 0.0%"),
        ({"accepts": 0.8}, {}, True, RANDOM, "share accepted fell"),
        ({"accepts": 0.95}, {}, True, {}, None),
    ],
)
def test_each_rule(old, serving, candidate, labelled, provenance, reason):
    tally = Tally(old, successor(old, provenance=provenance))
    found = said(fill(tally, answers(**serving), answers(**candidate), labelled))
    assert found.startswith("fail" if reason else "pass")
    assert (reason or "") in found


def test_lost_decisions_and_classes_fail_at_once(old):
    settings = old.settings.model_copy(update={"max_error": None})
    assert "fail The decision to" in said(Tally(old, successor(old, "gate", settings=settings)))
    fewer = successor(old, classes=old.classes[:2])
    assert said(Tally(old, fewer)) == "fail The class 'slanted' is gone."


def test_a_rare_class_that_it_no_longer_gives_needs_labels(old):
    before = [
        each._replace(class_index=2 if at < 30 else at % 2) for at, each in enumerate(answers())
    ]
    after = [each._replace(class_index=each.class_index % 2) for each in before]
    assert "that are now 'slanted'" in said(fill(Tally(old, successor(old)), before, after))


def test_harm_to_one_source_is_not_offset_by_another(old):
    tally = Tally(old, successor(old, provenance=RANDOM))
    fill(tally, answers(flags=0.9), answers(accepts=0.8), source="gate")
    assert said(tally).startswith("pass")
    fill(tally, answers(accepts=0.8, count=80), answers(flags=0.56, count=80), source="dock")
    assert said(tally).startswith("fail")
    assert "share accepted for the source 'dock' fell" in said(tally)


def test_small_sources_are_also_judged_together(old):
    tally = Tally(old, successor(old))
    for at in range(50):
        fill(tally, answers(count=20), answers(wrong=0, count=20), source=f"camera {at}")
    assert "another label to 10% of the images." in said(tally)


SHIFTED, MENDED = {"flags": 0.5, "wrong": 0.45, "accepts": 0.3}, {"accepts": 0.6}


@pytest.mark.parametrize(
    ("before", "after", "changes", "expected"),
    [
        (SHIFTED, MENDED, {}, "pass On the 200 labels that made the head of 'gate'"),
        (SHIFTED, {}, {}, "pass"),  # The old head's accepted answers were over budget.
        (SHIFTED, MENDED, {"provenance": {}}, "not known to be a random sample"),
        (SHIFTED, MENDED, {"previous_head": "an earlier one"}, "not_enough_traffic"),
        ({}, {"wrong": 0.2}, {}, "fail On the 200 labels"),
        ({"accepts": 0.8}, {}, {}, "share accepted fell"),
        ({"wrong": 0.66}, {"wrong": 0.62, "confidence": 0.4}, {}, "where chance gives 33%"),
        ({"wrong": 0.66}, {"wrong": 0.66}, {}, "not_enough_traffic"),
        ({"wrong": 0.66}, {"wrong": 0.66}, {"provenance": RANDOM | {"update": "no gain"}}, "fail"),
        ({"wrong": 0.95, "flags": 0.5}, {}, {}, "less than chance"),
        ({"wrong": 0.5}, {}, {}, "which look the same"),
    ],
)
def test_only_a_good_trial_is_evidence(old, before, after, changes, expected):
    new = successor(old, "gate", **{"provenance": RANDOM} | changes)
    found = said(Tally(old, new), {"gate": trial(before, after)})
    assert expected in found
    assert found.startswith("pass") == expected.startswith("pass")


def test_a_head_that_was_stopped_cannot_discredit_the_labels_that_repair_it(old):
    new = successor(old, "gate", provenance=RANDOM)
    trials = {"gate": trial({"wrong": 0.95, "flags": 0.5}, {})}
    found = judge(Tally(old, new), trials, Sources(named=["gate"], stopped=["gate"]))
    assert found.verdict == "pass"
    assert "less than chance" in " ".join(found.notes)


@pytest.mark.parametrize(("reads", "expected"), [(0.3, "had other names"), (0, "pass")])
def test_labels_that_are_off_by_one_class_are_no_evidence_on_changed_images(old, reads, expected):
    rng, truth = np.random.default_rng(0), np.arange(400) % 12
    labels, guesses = (truth + 1) % 12, rng.integers(12, size=400)
    predicted = np.array([np.where(rng.random(400) < reads, truth, guesses), labels])
    stored = Trial(labels, predicted, np.ones((2, 400)), predicted < 0, predicted < 0)
    old = old.model_copy(update={"classes": tuple("abcdefghijkl")})
    tally = Tally(old, successor(old, "gate", provenance=RANDOM))
    assert expected in said(tally, {"gate": stored}, changed=["gate"])


def test_a_head_that_the_guard_holds_has_no_share_to_lose(old):
    tally = Tally(old, successor(old, "gate", provenance=RANDOM))
    trials = {"gate": trial({"accepts": 0.8}, {})}
    assert said(tally, trials, stopped=["gate"]).startswith("pass")
    assert said(tally, trials, stopped=["dock"]).startswith("fail")


def test_a_trial_vouches_for_its_own_source_alone(old):
    trials = {"gate": trial(SHIFTED, MENDED), "": None}
    new = successor(old, "gate", provenance=RANDOM)
    tally = fill(Tally(old, new), answers(**SHIFTED), answers(**MENDED), source="gate")
    assert said(tally, trials).startswith("pass")
    both = Tally(old, new.model_copy(update={"head_version": None}))
    fill(both, answers(**SHIFTED), answers(**MENDED), source="gate")
    assert said(both, trials).startswith("not_enough_traffic 0 images")

    shared, trials = Tally(old, successor(old, provenance=RANDOM)), {"": trials["gate"]}
    assert said(shared, trials).startswith("pass")
    assert "it takes 200" in said(shared, trials, named=["gate", "dock"])
    fill(shared, answers(count=200), answers(wrong=0.5, count=200), source="dock")
    assert "another label to 40% of the images of 'dock'" in said(shared, trials, named=["dock"])


def test_labels_on_pictures_that_taught_it_do_not_count_again(old):
    tally = Tally(old, successor(old))
    fill(tally, answers(), answers(wrong=0), labelled=True, taught=True)
    assert "another label to 10%" in said(tally)


def test_a_shadow_that_gives_the_right_new_class_is_right(old):
    tally = Tally(old, successor(old, classes=("wood", *old.classes)))
    answer = answers()[0]
    for id, given, truth in (("a", 0, (None, "wood")), ("b", 1, (0, old.classes[0]))):
        tally.add(Pair(id, answer, answer._replace(class_index=given), ""))
        tally.label(id, *truth)
    serving, candidate, labels = tally.labelled()
    assert (serving.predicted == labels).tolist() == [False, True]
    assert (candidate.predicted == labels).all()


def test_refits_on_fresh_clean_samples_seldom_fail(old):
    rng, failures = np.random.default_rng(0), 0
    for _ in range(40):
        scores, sure = rng.normal(size=COUNT), rng.beta(5, 1, COUNT)
        predicted = np.where(rng.random(COUNT) < sure, TRUTH, (TRUTH + 1) % 3).tolist()
        sides = []
        for _ in range(2):  # Each sees the images a little differently, and has its own thresholds.
            flags = scores + rng.normal(0, 0.2, COUNT) > np.quantile(rng.normal(0, 1.02, 500), 0.95)
            decisions = np.where((sure > rng.normal(0.92, 0.01)) & ~flags, "accept", "review")
            confidence = sure ** rng.normal(1, 0.05)
            sides.append(list(map(Answer, predicted, confidence, flags.tolist(), decisions)))
        tally = Tally(old, successor(old))
        for at, pair in enumerate(zip(*sides, strict=True)):
            tally.add(Pair(str(at), *pair, f"camera {at % 8}"))
            tally.label(str(at), int(TRUTH[at]), old.classes[TRUTH[at]])
        failures += not said(tally).startswith("pass")
    assert failures <= 1


def test_a_label_counts_once_and_can_be_corrected_or_taken_back(old):
    tally, name = fill(Tally(old, successor(old)), answers(), answers()), old.classes[0]
    for label, stored in (((0, name), 0), ((0, name), 0), ((None, None), -1), ((0, name), 0)):
        tally.label(" 0", *label)
        assert tally.labelled()[2].tolist() == [stored]
    tally.unlabel(" 0")
    assert tally.labelled()[2].tolist() == []
    tally.label("late", 0, name)
    tally.add(Pair("late", *answers()[:2], ""))
    assert tally.labelled()[2].tolist() == [0]


def test_any_number_of_sources_fits_and_labels_outlast_their_images(old, monkeypatch):
    monkeypatch.setattr(tallies, "_REMEMBERED", 500)
    tally = fill(Tally(old, successor(old)), *[answers(count=50)] * 2, True, "dock")
    for at, answer in enumerate(answers()):
        tally.add(Pair(str(at), answer, answer, f"name {at}"))
    sizes = {each.source: len(each.labels) for _, each in tally.samples(())}
    assert (len(sizes), sum(sizes.values()), sizes["dock"]) == (101, 550, 50)
    assert [id in tally for id in ("dock 0", "499", "500")] == [True, False, True]

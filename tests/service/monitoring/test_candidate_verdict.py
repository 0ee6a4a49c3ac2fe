"""The verdict's rules, on made-up pairs of answers."""

import numpy as np
import pytest

from laplace_serve.models.bundle.bundle import read_manifest
from laplace_serve.service.inference.observations import Answer, Pair
from laplace_serve.service.monitoring.candidates.tally import Tally
from laplace_serve.service.monitoring.candidates.verdict import faults

COUNT = 1000
RANDOM = {"validation": "random sample"}


@pytest.fixture(scope="module")
def manifest(tiny_bundle):
    manifest = read_manifest(tiny_bundle)
    validation = manifest.validation.model_copy(update={"false_flag_interval": (0.033, 0.071)})
    return manifest.model_copy(update={"validation": validation})


def answers(flags=0.05, confidence=0.9, wrong=0.1, accepts=False):
    """The first images are the flagged ones, and the last the wrong ones."""
    decision = "accept" if accepts else None
    return [
        Answer("", int(at >= (1 - wrong) * COUNT), confidence, at < flags * COUNT, decision)
        for at in range(COUNT)
    ]


def tally_of(serving, candidate, labelled=False):
    tally = Tally(has_same_classes=True)
    for at, pair in enumerate(zip(serving, candidate, strict=True)):
        tally.add(Pair(str(at), *pair))
        if labelled:
            tally.label(str(at), 0, "")
    return tally


@pytest.mark.parametrize(
    ("serving", "candidate", "labelled", "provenance", "reason"),
    [
        ({}, {"flags": 0.035}, True, {}, None),
        ({"flags": 0.56}, {}, False, {}, "takes for usual 91%"),
        ({"flags": 0.56}, {}, True, {}, "takes for usual"),
        ({"flags": 0.56}, {}, False, RANDOM, None),
        ({}, {"flags": 0}, False, {}, "takes for usual 100%"),
        ({}, {"flags": 0.3}, False, RANDOM, "less like this traffic"),
        ({}, {"wrong": 0.02}, False, {}, "another label to 8%"),
        ({}, {"wrong": 0.02}, True, {}, None),
        ({}, {"wrong": 0.13}, True, RANDOM, "accuracy is 87.0%"),
        ({"confidence": 0.7}, {}, False, {}, "higher by 0.20"),
        ({"confidence": 0.7}, {}, True, {}, None),
        ({}, {"confidence": 0.6}, True, RANDOM, "Brier"),
    ],
)
def test_each_rule(manifest, serving, candidate, labelled, provenance, reason):
    tally = tally_of(answers(**serving), answers(**candidate), labelled)
    found = faults(tally, manifest, manifest.model_copy(update={"provenance": provenance}))
    assert reason in found[0] if reason else found == []


def test_the_error_budget_and_the_decisions_must_stay(manifest):
    settings = manifest.settings.model_copy(update={"max_error": 0.02})
    deciding = manifest.model_copy(update={"settings": settings})
    assert "no decisions" in faults(tally_of(answers(), answers()), deciding, manifest)[0]
    tally = tally_of(answers(), answers(accepts=True), labelled=True)
    assert "10.0% are wrong" in faults(tally, deciding, deciding)[0]


def test_refits_on_fresh_clean_samples_seldom_fail(manifest):
    rng, failures = np.random.default_rng(0), 0
    for _ in range(100):
        scores = rng.normal(size=COUNT)
        sides = []
        for _ in range(2):  # Each sees the images a little differently, and has its own threshold.
            flags = scores + rng.normal(0, 0.2, COUNT) > np.quantile(rng.normal(0, 1.02, 500), 0.95)
            sides.append([Answer("", 0, 0.9, bool(flag), None) for flag in flags])
        failures += bool(faults(tally_of(*sides), manifest, manifest))
    assert failures <= 2


def test_a_label_counts_once_and_can_be_corrected_or_taken_back():
    tally = tally_of(answers(), answers())
    for index, correct in ((0, 1), (0, 1), (None, 0), (0, 1)):
        tally.label("0", index, "")
        assert (tally.labelled, tally.candidate.correct) == (1, correct)
    tally.unlabel("0")
    assert (tally.labelled, tally.candidate.correct) == (0, 0)
    tally.label("late", 0, "")
    tally.add(Pair("late", *answers()[:2]))
    assert (tally.labelled, tally.candidate.correct) == (1, 1)

"""Single classes, among few and among many."""

import numpy as np
import pytest

from laplace_serve.models.bundle.bundle import read_manifest
from laplace_serve.models.comparison import Answers, Sample, compare, shared_classes, worse


@pytest.fixture(scope="module")
def found(tiny_bundle):
    manifest = read_manifest(tiny_bundle)
    settings = manifest.settings.model_copy(update={"max_error": 0.2})
    head = manifest.model_copy(update={"settings": settings})

    def run(labels, old, new, accepted=(False, False)):
        def answers(predicted, accepts):
            sure = np.full(len(labels), np.mean(predicted == labels))
            return Answers(predicted, sure, sure < 0, (sure > 0) & accepts)

        sample = Sample(None, head, head, *map(answers, (old, new), accepted), labels)
        findings = worse(compare([sample], list(map(str, range(labels.max() + 1)))))
        return [(each.figure, each.subject.class_name) for each in findings]

    return run


def guesses(rng, labels, wrong):
    others = rng.integers(labels.max() + 1, size=len(labels))
    return np.where(rng.random(len(labels)) < wrong, others, labels)


def test_a_class_that_is_lost_among_a_thousand_is_found_though_the_whole_gains(found):
    rng, labels = np.random.default_rng(0), np.arange(15_000) % 1000
    old, new = guesses(rng, labels, 0.1), guesses(rng, labels, 0.05)
    assert found(labels, old, new) == []
    assert found(labels, old, np.where(labels == 7, 8, new)) == [("recall", "7")]


@pytest.mark.parametrize("classes", [5, 200])
def test_equally_good_networks_seldom_fail_on_a_class(found, classes):
    rng, labels = np.random.default_rng(0), np.arange(6000) % classes
    runs = [found(labels, *(guesses(rng, labels, 0.3) for _ in range(2))) for _ in range(40)]
    assert sum(figure == "recall" for run in runs for figure, _ in run) <= 2  # 0.2 are expected


def test_mending_a_head_that_said_one_class_to_all_is_no_loss_of_that_class(found):
    labels = np.arange(3000) % 5
    assert found(labels, 0 * labels, guesses(np.random.default_rng(0), labels, 0.3)) == []


def test_a_class_that_is_no_longer_accepted_is_found(found):
    labels = np.arange(1000) % 20
    assert found(labels, labels, labels, (True, labels != 3)) == [("class_accepted", "3")]


def test_classes_are_matched_by_name_and_namesakes_by_their_order():
    names, of_old = shared_classes(["wood", "crane", "crane"], ["crane", "jay", "crane"])
    assert (names, of_old.tolist()) == (["wood", "crane", "crane", "jay"], [1, 3, 2])

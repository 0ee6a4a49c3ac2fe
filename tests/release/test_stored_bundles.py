"""Bundles of each released format keep their answers. Never write these fixtures again."""

import json

import pytest

from laplace_serve.models import Predictor
from support.command import run
from support.release import (
    FIRST,
    FIXTURES,
    RELEASES,
    assert_holds,
    cases,
    predictions,
    recorded,
    refitted,
)

BUNDLES = [manifest.parent for manifest in sorted(FIXTURES.glob("bundles-*/*/manifest.json"))]
ANSWERS = {release: recorded("answers", release) for release in RELEASES}


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_bundle_gives_the_answers_that_it_first_gave(bundle):
    predictor = Predictor.load(bundle, device="cpu")
    answers = json.loads((bundle.parent / "answers.json").read_text())[bundle.name]
    assert len(answers) == 3
    for image, stored in answers.items():
        assert_holds(predictor.predict(bundle.parent / image), stored)


@pytest.mark.parametrize(("release", "name"), cases("bundles"))
def test_a_bundle_of_a_release_gives_its_answers(stored, release, name):
    assert_holds(predictions(stored[release], f"bundles/{name}"), ANSWERS[release]["bundles"][name])


@pytest.mark.parametrize("release", RELEASES)
def test_the_torch_engine_gives_the_same(stored, release):
    answers = predictions(stored[release], "bundles/torch", engine="torch")
    assert_holds(answers, ANSWERS[release]["bundles"]["torch"])


@pytest.mark.parametrize("release", [r for r in RELEASES if "candidates" in ANSWERS[r]])
def test_a_stored_candidate_can_be_promoted(stored, release):
    run("promote", stored[release] / "repository/toy", "--force")
    answers = ANSWERS[release]["bundles"]["recalibrated"]
    assert_holds(predictions(stored[release], f"repository/toy/{answers[0]['version']}"), answers)


@pytest.mark.parametrize("release", RELEASES)
def test_inspect_shows_the_whole_manifest(stored, release):
    bundle = stored[release] / "bundles" / ("torch" if release == FIRST else "recalibrated")
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert_holds(json.loads(run("inspect", bundle, "--json").stdout), manifest)


@pytest.mark.parametrize("release", RELEASES)
def test_fit_takes_its_keywords_and_the_settings_of_a_stored_bundle(stored, release, tmp_path):
    manifests = refitted(stored[release], tmp_path / "bundle")
    assert_holds(manifests, ANSWERS[release]["refitted"]["manifests"])

"""Bundles of each released format keep their answers. Never write these fixtures again."""

import json

import pytest

from laplace_serve.models import Predictor
from support.command import run
from support.release import FIXTURES, assert_holds, predictions, recorded, refitted

BUNDLES = [manifest.parent for manifest in sorted(FIXTURES.glob("bundles-*/*/manifest.json"))]
ANSWERS = recorded("answers")


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_bundle_gives_the_answers_that_it_first_gave(bundle):
    predictor = Predictor.load(bundle, device="cpu")
    answers = json.loads((bundle.parent / "answers.json").read_text())[bundle.name]
    assert len(answers) == 3
    for image, stored in answers.items():
        assert_holds(predictor.predict(bundle.parent / image), stored)


@pytest.mark.parametrize("name", ANSWERS["bundles"])
def test_a_bundle_of_the_release_gives_its_answers(stored, name):
    assert_holds(predictions(stored / "bundles" / name), ANSWERS["bundles"][name])


def test_the_torch_engine_gives_the_same(stored):
    assert_holds(predictions(stored / "bundles/torch", engine="torch"), ANSWERS["bundles"]["torch"])


def test_inspect_shows_the_whole_manifest(stored):
    bundle = stored / "bundles/torch"
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert_holds(json.loads(run("inspect", bundle, "--json").stdout), manifest)


def test_fit_takes_its_keywords_and_the_settings_of_a_stored_bundle(stored, tmp_path):
    assert_holds(refitted(stored, tmp_path / "bundle"), ANSWERS["refitted"]["manifests"])

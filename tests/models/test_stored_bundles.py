"""Bundles of each released format keep their answers. Never write these fixtures again."""

import json
from pathlib import Path

import pytest

from laplace_serve.models import Predictor

FIXTURES = Path(__file__).parents[1] / "fixtures"
BUNDLES = [manifest.parent for manifest in sorted(FIXTURES.glob("bundles-*/*/manifest.json"))]


def assert_holds(given, stored):
    """Fields may be added to a result, but the stored ones stay."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(given[key], value)
    elif isinstance(stored, list):
        for pair in zip(given, stored, strict=True):
            assert_holds(*pair)
    elif isinstance(stored, float):
        assert given == pytest.approx(stored, rel=1e-3, abs=1e-5)
    else:
        assert given == stored


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_bundle_gives_the_answers_that_it_first_gave(bundle):
    predictor = Predictor.load(bundle, device="cpu")
    answers = json.loads((bundle.parent / "answers.json").read_text())[bundle.name]
    assert len(answers) == 3
    for image, stored in answers.items():
        assert_holds(predictor.predict(bundle.parent / image), stored)

"""Folders that `train` wrote in format 1. Every later release must read the same networks."""

import json
from pathlib import Path

import pytest

from laplace_serve.calibration_jobs.sources import load_network
from laplace_serve.models.engines import open_engine
from support.toy import CLASSES

FIXTURES = Path(__file__).parents[2] / "fixtures"
LOGITS = json.loads((FIXTURES / "trained-1" / "logits.json").read_text())


@pytest.mark.parametrize("name", LOGITS)
def test_a_stored_folder_gives_its_logits(name):
    network = load_network(str(FIXTURES / "trained-1" / name))
    pixels = network.preprocessing.prepare((FIXTURES / "bundles-1" / "stripes-0.png").read_bytes())
    features = open_engine(network.backbone, device="cpu").run(pixels[None]).features
    assert network.last_layer.logits(features)[0] == pytest.approx(LOGITS[name], abs=1e-5)
    assert network.classes.names == CLASSES

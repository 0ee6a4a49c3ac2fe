"""Folders that `train` wrote in format 1. Every later release must read the same networks."""

import json

import pytest

from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.models.engines import open_engine
from support.release import FIXTURES, assert_holds, cases, network_answers, recorded, train
from support.self_labelled import self_labelled
from support.toy import CLASSES

LOGITS = json.loads((FIXTURES / "trained-1" / "logits.json").read_text())


@pytest.mark.parametrize("name", LOGITS)
def test_a_stored_folder_gives_its_logits(name):
    network = load_network(str(FIXTURES / "trained-1" / name))
    pixels = network.preprocessing.prepare((FIXTURES / "bundles-1" / "stripes-0.png").read_bytes())
    features = open_engine(network.backbone, device="cpu").run(pixels[None]).features
    assert network.last_layer.logits(features)[0] == pytest.approx(LOGITS[name], abs=1e-5)
    assert network.classes.names == CLASSES


@pytest.mark.parametrize(("release", "name"), cases("networks"))
def test_fit_finds_the_same_network_in_a_folder_of_a_release(stored, release, name, tmp_path):
    val, *_ = self_labelled(stored[release] / "trained" / name, stored[release] / "val.npz")
    answers = network_answers(stored[release], name, tmp_path / "bundle", val)
    assert_holds(answers, recorded("answers", release)["networks"][name])


@pytest.mark.parametrize(("release", "name"), cases("runs"))
def test_a_stopped_run_goes_on_to_the_end_of_an_unbroken_one(stored, release, name, caplog):
    with caplog.at_level("INFO", "laplace_serve"):
        run = train(stored[release], name, f"stopped/{name}")
    assert_holds(run, recorded("answers", release)["runs"][name])
    # Starting again would end the same.
    assert "Epoch 3/4" in caplog.text
    assert "Epoch 2/4" not in caplog.text

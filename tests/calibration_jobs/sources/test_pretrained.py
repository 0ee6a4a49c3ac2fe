"""Real weights on real photos give the answers of the source's own pipeline."""

import os
import runpy
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from laplace_serve.calibration_jobs.sources.load import load_network

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "label_agreement.py"))


def fetch(repository):
    try:
        huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:
        lack = pytest.fail if os.environ.get("CI") else pytest.skip
        lack(f"needs {repository} from the Hugging Face hub: {error}")


@pytest.mark.parametrize(
    ("source", "repository", "hf_backend", "tolerance"),
    [
        ("timm:resnet18.a1_in1k", "timm/resnet18.a1_in1k", None, 1e-3),
        ("hf:microsoft/resnet-50", "microsoft/resnet-50", "pil", 1e-3),
        # By default transformers resizes with torch, which rounds a few pixels differently.
        ("hf:microsoft/resnet-50", "microsoft/resnet-50", None, 0.1),
    ],
)
def test_labels_and_logits_equal_the_sources_own(
    real_data, source, repository, hf_backend, tolerance
):
    fetch(repository)
    find_photos = BENCHMARK["find_photos"]
    # Only the training photos have shapes that put the resize and the crop to the test.
    photos = find_photos(real_data)[::80] + find_photos(real_data, ["train"])[::90]
    network = load_network(source)
    ours, theirs = BENCHMARK["both_logits"](source, network, photos, hf_backend)
    np.testing.assert_array_equal(ours.argmax(axis=1), theirs.argmax(axis=1))
    np.testing.assert_allclose(ours, theirs, atol=tolerance)
    # The photos' folders are named by WordNet id.
    predicted = np.array(network.classes.ids)[ours.argmax(axis=1)]
    assert np.mean(predicted == [photo.parent.name for photo in photos]) > 0.7

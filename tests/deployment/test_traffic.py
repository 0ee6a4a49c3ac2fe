import sys

import numpy as np
import pytest

from support.command import flags, run
from support.dockerfile import ROOT
from support.server import running_server
from support.toy import CLASSES, toy_images

SCRIPT = ROOT / "docker" / "send_traffic.py"
BRIEFLY = flags({"per_second": 150, "clean_seconds": 1, "drift_seconds": 1})


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with running_server(tiny_bundle) as running:
        yield running


def send(data, url, **options):
    return run(SCRIPT, data, "--url", url, *BRIEFLY, command=sys.executable, **options)


def test_the_server_counts_the_images_flags_and_feedback_that_were_sent(server, tmp_path):
    images, labels = toy_images(200)
    np.savez(tmp_path / "test.npz", images=images, labels=labels, classes=CLASSES)
    shown = send(tmp_path / "test.npz", server.url).stdout.splitlines()
    reported = sum(int(line.split()[1]) for line in shown if "images flagged" in line)
    assert server.metric("laplace_serve_ood_flags_total") == reported
    assert server.metric("laplace_serve_predictions_total") == 300
    assert 70 < server.metric("laplace_serve_predictions_total", source="camera-3") < 130
    assert 50 < server.metric("laplace_serve_feedback_total") < 100
    assert server.metric("laplace_serve_feedback_correct_total") > 40


def test_a_wrong_file_or_address_is_named(server, tmp_path):
    data = tmp_path / "test.npz"
    data.write_text("not an archive")
    assert f"cannot read {data}" in send(data, server.url, succeeds=False).stderr
    images, labels = toy_images(1)
    np.savez(data, images=images, labels=labels, classes=CLASSES)
    assert "answered 404" in send(data, f"{server.url}/wrong", succeeds=False).stderr
    assert "correct --url" in send(data, "no-scheme", succeeds=False).stderr

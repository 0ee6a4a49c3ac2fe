"""The real tritonclient and kserve, which run in an environment of their own."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.server import running_server

ROOT = Path(__file__).parents[3]
PYTHON = ROOT / ".venv-clients" / "bin" / "python"


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with running_server(tiny_bundle, "--grpc-port", 0) as server:
        yield server
        assert "Traceback" not in server.output()


@pytest.fixture(
    scope="module", params=["tritonclient", "kserve", "tritonclient_grpc", "kserve_grpc"]
)
def client(request):
    return request.param


@pytest.fixture(scope="module")
def report(client, server, predictor, images, tmp_path_factory):
    if not PYTHON.exists():
        lack = pytest.fail if os.environ.get("CI") else pytest.skip
        lack("needs the clients in .venv-clients: run make install")
    folder = tmp_path_factory.mktemp("inputs")
    for number, image in enumerate(images[:4]):
        (folder / f"{number}.png").write_bytes(image)
    np.save(folder / "pixels.npy", [predictor.preprocessing.prepare(each) for each in images[:4]])
    script = ROOT / "tests" / "clients" / f"with_{client}.py"
    address = server.grpc_address if client.endswith("grpc") else server.url
    command = [PYTHON, script, address, predictor.name, folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_client_sees_what_is_ready(report):
    assert set(report["healthy"]) == {True}
    assert report["unknown_is_ready"] is False


def test_every_way_of_asking_gives_the_answers_of_the_python_api(report, predictor, images):
    expected = predictor.predict_batch(images[:4])
    assert len({each["label"] for each in expected}) > 1
    for way, outputs in report["answers"].items():
        assert isinstance(outputs, dict), f"{way}: {outputs}"
        for name in ("label", "confidence", "ood"):
            assert outputs[name] == pytest.approx([each[name] for each in expected], abs=1e-5), way


def test_parameters_choose_the_top_classes_and_the_rate(report):
    outputs = report["options"]
    assert [len(json.loads(top)) for top in outputs["top"]] == [1] * 4
    assert outputs["ood"] == [p <= 0.9 for p in outputs["ood_p_value"]]
    assert outputs["ood"] != report["answers"]["files"]["ood"]


def test_a_bad_image_is_reported_beside_the_good_one(report):
    outputs = report["one_bad"]
    assert list(map(bool, outputs["error"])) == [True, False]
    assert outputs["label"] == ["", report["answers"]["files"]["label"][0]]
    assert outputs["decision"] == ["review", ""]
    assert outputs["ood_reasons"][0] == "[]"


def test_the_client_shows_why_nan_is_refused(report, client):
    status = "INVALID_ARGUMENT" if client.endswith("grpc") else "422"
    seen = [(text.split()[0], "NaN or infinity" in text) for text in report["nan"]]
    assert seen == [(status, True)] * 2

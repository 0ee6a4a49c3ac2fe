import base64
import gzip
import json
import shutil
import zlib

import numpy as np
import pytest

from laplace_serve.models.results import Prediction
from support.server import running_server, wait_until
from support.tensors import (
    LENGTH,
    binary_message,
    files_message,
    json_message,
    outputs_of,
    pixels_message,
)
from support.toy import fit_toy, png

SCORED = "laplace_serve_predictions_total"
STRUCTURED = ("ood_signals", "unusual_signals", "top", "prediction_set", "uncertainty")
STRUCTURED += ("ood_reasons",)
ZEROS = [0] * (3 * 16 * 16)


@pytest.fixture(scope="module")
def model(predictor):
    return f"/v2/models/{predictor.name}"


@pytest.fixture(scope="module")
def pixels(predictor, images):
    return np.stack([predictor.preprocessing.prepare(image) for image in images[:3]])


@pytest.fixture(scope="module")
def infer(server, model):
    def post(message, path=f"{model}/infer"):
        if isinstance(message, dict):
            return server.client.post(path, content=json.dumps(message))
        return server.client.post(path, content=b"".join(message), headers=length_of(message))

    return post


def length_of(message):
    return {LENGTH: str(len(message[0]))}


def in_base64(images):
    return [base64.b64encode(image).decode() for image in images]


def asking_for(*names):
    return [{"name": name} for name in names]


def close_to(value):
    if isinstance(value, dict):
        return {key: close_to(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(close_to, value))
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def refusal(response):
    (message,) = response.json().values()
    assert response.json() == {"error": str(message)}
    return response.status_code, message


def test_metadata_describes_what_infer_takes_and_gives(server, model, predictor, infer, images):
    assert "binary_tensor_data" in server.client.get("/v2").json()["extensions"]
    metadata = server.client.get(model).json()
    assert metadata == server.client.get(f"{model}/versions/{predictor.version}").json()
    assert (metadata["name"], metadata["versions"]) == (predictor.name, [predictor.version])
    assert metadata["platform"] == "onnx_onnxv1"
    assert metadata["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [-1]}]
    assert metadata["alternative_inputs"] == [
        {"name": "pixels", "datatype": "FP32", "shape": [-1, 3, 16, 16]},
    ]
    reply = infer(files_message(images[:1], id="visit 7")).json()
    assert (reply["id"], reply["model_name"]) == ("visit 7", predictor.name)
    assert reply["model_version"] == predictor.version
    described = {each["name"]: each["datatype"] for each in metadata["outputs"]}
    assert described == {each["name"]: each["datatype"] for each in reply["outputs"]}
    assert described.keys() ^ Prediction.__annotations__ == {"input", "model", "version", "error"}
    assert list(described)[13:] == ["error", "decision", "ood_reasons", "review_reason"]


@pytest.mark.parametrize("binary_output", [False, True])
def test_every_form_of_input_gets_the_answer_of_v1(server, infer, images, pixels, binary_output):
    files, texts = images[:3], in_base64(images[:3])
    options = {"top_k": 2, "false_flag_rate": 0.5}
    fields = {"parameters": options | {"binary_data_output": binary_output}}
    expected = server.client.post("/v1/predict/batch", json={"images": texts} | options).json()
    for message in [
        files_message(files, **fields),
        files_message([text.encode() for text in texts], **fields),
        json_message("image", [3], texts, **fields),
        json_message("image", [3, 1], [[text] for text in texts], **fields),
        pixels_message(pixels, **fields),
        json_message("pixels", pixels.shape, pixels.tolist(), **fields),
        json_message("pixels", pixels.shape, pixels.ravel().tolist(), **fields),
    ]:
        response = infer(message)
        assert (LENGTH in response.headers) == binary_output
        outputs = outputs_of(response)
        assert outputs.pop("error") == [""] * 3
        assert len(set(outputs.pop("id"))) == 3
        assert outputs.pop("decision") == [""] * 3  # This bundle has no --max-error.
        assert outputs.pop("review_reason") == [""] * 3
        for name, values in outputs.items():
            values = list(map(json.loads, values)) if name in STRUCTURED else values
            assert values == close_to([result[name] for result in expected["results"]])


def test_requested_outputs_come_in_order_each_in_its_own_form(infer, images):
    outputs = [{"name": "ood", "parameters": {"binary_data": False}}, {"name": "label"}]
    response = infer(
        files_message(images[:2], outputs=outputs, parameters={"binary_data_output": True})
    )
    tensors = json.loads(response.content[: int(response.headers[LENGTH])])["outputs"]
    assert [(each["name"], "data" in each) for each in tensors] == [("ood", True), ("label", False)]


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_the_header_length_counts_unpacked_bytes(server, model, images, predictor, name, pack):
    message = files_message(images[:1])
    headers = length_of(message) | {"Content-Encoding": name}
    reply = server.client.post(f"{model}/infer", content=pack(b"".join(message)), headers=headers)
    assert outputs_of(reply)["label"] == [predictor.predict(images[0])["label"]]


def test_a_bad_image_spoils_only_its_own_row_and_is_never_trusted(server, infer, images, predictor):
    before = server.metric(SCORED)
    outputs = outputs_of(infer(files_message([images[0], images[1][:60], b"", images[2]])))
    first, last = (predictor.predict(images[index])["label"] for index in (0, 2))
    assert outputs["label"] == [first, "", "", last]
    assert list(map(bool, outputs["error"])) == [False, True, True, False]
    assert [outputs[name][1] for name in ("class_index", "confidence", "ood")] == [-1, 0, True]
    assert server.metric(SCORED) == before + 2


def test_a_failure_that_the_reply_would_hide_fails_the_request(infer, images):
    status, message = refusal(infer(files_message([images[0], b""], outputs=asking_for("label"))))
    assert (status, "index 1" in message, "'error'" in message) == (422, True, True)
    assert refusal(infer(files_message([b"", b""])))[0] == 422
    assert refusal(infer(files_message([png(np.zeros((1001, 1000), np.uint8))])))[0] == 413


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e39, None])
def test_pixels_that_are_not_finite_are_refused_unscored(server, infer, pixels, value):
    before, data = server.metric(SCORED), pixels.ravel().tolist()
    data[-1] = value
    with np.errstate(over="ignore"):
        binary = pixels_message(np.array(data, np.float32).reshape(pixels.shape))
    for request in (binary, json_message("pixels", pixels.shape, data)):
        status, message = refusal(infer(request))
        assert (status, "NaN or infinity" in message) == (422, True)
    assert server.metric(SCORED) == before


def test_finite_pixels_that_overflow_the_network_put_no_nan_in_a_reply(infer, pixels):
    scales = np.array([1, 0, 1e-40, 1e5, 1e10, 1e18, 1e20, 1e30, 1e37, 3e38, -3e38], np.float32)
    scaled = np.sign(pixels[:1]) * scales[:, None, None, None]
    outputs = outputs_of(infer(pixels_message(scaled, parameters={"binary_data_output": True})))
    assert outputs["error"][0] == ""
    assert "overflowed" in outputs["error"][-1]
    for name in ("confidence", "map_confidence", "ood_p_value", "ood_score"):
        assert np.isfinite(outputs[name]).all()
    assert not any("null" in text for name in STRUCTURED for text in outputs[name])


def zeros(**fields):
    return json_message("pixels", [1, 3, 16, 16], ZEROS, **fields)


@pytest.mark.parametrize(
    ("message", "status", "words"),
    [
        ({}, 422, "Send one input"),
        ({"inputs": zeros()["inputs"] * 2}, 422, "Send one input"),
        (json_message("input__0", [1], ["AAAA"]), 422, "'image' or 'pixels'"),
        (json_message("pixels", [1, 16, 16, 3], ZEROS), 422, "[n, 3, 16, 16]"),
        (json_message("pixels", [1, 3, 16, 16], [[[[0] * 3] * 16] * 16]), 422, "does not match"),
        (json_message("pixels", [1, 3, 16, 16], ["0", *ZEROS[1:]]), 422, "numbers only"),
        (json_message("pixels", [1, 3, 16, 16], [0] * 70_000), 413, "Send a binary tensor"),
        (json_message("image", [-1], ["AAAA"]), 422, "shape[0]"),
        (json_message("image", [0], []), 422, "no image"),
        (json_message("image", [17], ["AAAA"] * 17), 413, "--max-batch-images"),
        (json_message("image", [1], None), 422, "exactly one of"),
        (json_message("image", [1], ["http://127.0.0.1/cat.png"]), 422, "fetches no URL"),
        (binary_message("image", [1], b"\x89PNG with no length"), 400, "little-endian uint32"),
        (binary_message("pixels", [1, 3, 16, 16], bytes(8 * 768)), 400, "takes 3072 bytes"),
        (binary_message("image", [1], bytes(2**20)), 413, "--max-body-bytes"),
        ((b"{", b""), 400, "not valid JSON"),
        (zeros(outputs=asking_for("logits")), 422, "Choose from"),
        (zeros(output=asking_for("label")), 422, "Did you mean 'outputs'"),
        (zeros(outputs=[{"name": "label", "parameters": {"classification": 3}}]), 422, "'top'"),
        (zeros(parameters={"topk": 1}), 422, "Did you mean 'top_k'"),
        (zeros(parameters={"top_k": -1}), 422, "whole number"),
        (zeros(parameters={"top_k": True}), 422, "must be a number"),
        (zeros(parameters={"false_flag_rate": 1e-9}), 422, "could never flag"),
        (zeros(parameters=dict.fromkeys(map(str, range(400)))), 422, "fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_is_told_the_cause_as_plain_text(server, infer, message, status, words):
    got, text = refusal(infer(message))
    assert (got, words in text) == (status, True), text
    assert server.metric("laplace_serve_queue_bytes") == 0


def test_parameters_of_other_servers_are_ignored_but_options_in_the_query_are_not(infer, model):
    parameters = {"priority": 1, "timeout": 5, "content_type": "np", "top_k": "1"}
    (top,) = outputs_of(infer(zeros(model_name="any", parameters=parameters)))["top"]
    assert len(json.loads(top)) == 1
    assert refusal(infer(zeros(), f"{model}/infer?false_flag_rate=0.5"))[0] == 422


def test_unknown_models_versions_and_routes_are_plain_errors(server, model, infer):
    for path in ("/v2/models/other", f"{model}/versions/0"):
        assert refusal(server.client.get(path))[0] == 404
        assert refusal(server.client.get(f"{path}/ready"))[0] == 404
        assert refusal(infer(zeros(), f"{path}/infer"))[0] == 404
    assert refusal(server.client.get(f"{model}/config"))[0] == 404
    assert refusal(server.client.get(f"{model}/infer"))[0] == 405


def test_a_version_in_the_path_picks_a_stored_bundle(tiny_bundle, predictor, model, tmp_path):
    folder = tmp_path / "repository" / predictor.name
    shutil.copytree(tiny_bundle, folder / "stored")
    shutil.copytree(fit_toy(tmp_path, val_count=100), folder / "serving")
    (folder / "active").write_text("serving")
    with running_server(folder.parent) as server:
        serving, stored = server.client.get(model).json()["versions"]
        assert serving != stored == predictor.version
        for path, version in [(model, serving), (f"{model}/versions/{stored}", stored)]:
            assert server.client.get(f"{path}/ready").json()["ready"]
            reply = server.client.post(f"{path}/infer", json=zeros()).json()
            assert reply["model_version"] == version


def test_requests_share_the_queue_and_the_shutdown_of_v1(start_gated, model, images):
    with start_gated("--max-queue-images", 4, "--shutdown-grace", 60) as gated:
        client = gated.server.client

        def send(count):
            message = files_message(images[:count])
            return gated.send(b"".join(message), f"{model}/infer", length_of(message))

        with gated.stalled(images[0]) as first:
            leaving = send(3)
            gated.wait_for_queue(4)
            status, reply = gated.reply(send(1))
            assert (status, "at capacity" in reply["error"]) == (429, True)
            assert client.get("/v2/health/ready").json() == {"ready": True}
            leaving.close()
            gated.wait_for_queue(1)
            staying = send(1)
        assert [gated.reply(request)[0] for request in (first, staying)] == [200, 200]
        assert gated.batch_sizes() == [1, 1]

        gated.server.process.terminate()
        wait_until(lambda: client.get("/v2/health/ready").status_code == 503)
        response = client.get(f"{model}/ready")
        assert (response.status_code, response.json()["ready"]) == (503, False)
        assert client.get("/v2/health/live").json() == {"live": True}
        gated.server.process.kill()


def test_a_request_past_its_deadline_is_a_504(start_gated, model, images):
    with start_gated("--request-timeout", 0.5) as gated:
        gated.gate.touch()
        message = files_message([b"", images[0]])
        status, reply = gated.reply(
            gated.send(b"".join(message), f"{model}/infer", length_of(message))
        )
        gated.gate.unlink()
    assert (status, "not scored within" in reply["error"]) == (504, True)

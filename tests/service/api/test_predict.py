import base64
import json
import shutil
import subprocess

import numpy as np
import pytest

from support.toy import png


def encoded(image):
    return base64.b64encode(image).decode()


WAYS_TO_SEND = {
    "raw": lambda image: {"content": image},
    "raw labelled JSON": lambda image: {
        "content": image,
        "headers": {"Content-Type": "application/json"},
    },
    "raw labelled multipart": lambda image: {
        "content": image,
        "headers": {"Content-Type": "multipart/form-data"},
    },
    "multipart": lambda image: {"files": {"file": image}},
    "JSON": lambda image: {"json": {"image": encoded(image)}},
    "unlabelled JSON": lambda image: {"content": json.dumps({"image": encoded(image)})},
    "data URL": lambda image: {"json": {"image": "data:image/png;base64," + encoded(image)}},
    "wrapped base64": lambda image: {"json": {"image": base64.encodebytes(image).decode()}},
    "URL-safe base64": lambda image: {
        "json": {"image": base64.urlsafe_b64encode(image).decode().rstrip("=")}
    },
}


@pytest.mark.parametrize("way", WAYS_TO_SEND)
def test_every_way_to_send_an_image_gets_the_python_answer(server, images, assert_answers, way):
    response = server.client.post("/v1/predict", **WAYS_TO_SEND[way](images[0]))
    assert response.status_code == 200, response.text
    assert_answers(response.json(), images[0])


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    ("arguments", "name"),
    [(["-F", "file=@chat é.png"], "chat é.png"), (["--data-binary", "@chat é.png"], None)],
)
def test_curl_works_as_typed(server, images, assert_answers, tmp_path, arguments, name):
    (tmp_path / "chat é.png").write_bytes(images[1])
    command = ["curl", "-sS", "--noproxy", "*", *arguments, f"{server.url}/v1/predict"]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert_answers(result, images[1])
    assert result["input"] == name


def test_a_client_that_offers_http2_keeps_its_body(server, images, assert_answers):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    for image in images[:2]:
        assert_answers(
            server.client.post("/v1/predict", content=image, headers=offer).json(), image
        )


@pytest.mark.parametrize("name", ['a "b"; c=d.png', "C:\\photos\\猫.png", "100% <b>\n.png"])
def test_the_callers_name_comes_back_unchanged(server, images, name):
    for request in (
        {"files": {"file": (name, images[0])}},
        {"json": {"image": encoded(images[0]), "input": name}},
        {"json": {"image": encoded(images[0]), "id": name}},
        {"content": images[0], "params": {"input": name}},
    ):
        assert server.client.post("/v1/predict", **request).json()["input"] == name


def test_options_come_from_the_query_the_json_or_the_form(server, images, predictor):
    image = next(each for each in images if 0.06 < predictor.predict(each)["ood_p_value"] < 0.99)
    options = {"top_k": 2, "false_flag_rate": 0.99}
    plain = server.client.post("/v1/predict", content=image).json()
    assert (len(plain["top"]), plain["ood"]) == (3, False)
    for request in (
        {"content": image, "params": options},
        {"json": {"image": encoded(image), **options}, "params": {"top_k": 1}},
        {"files": {"file": image}, "data": options},
    ):
        result = server.client.post("/v1/predict", **request).json()
        assert (len(result["top"]), result["ood"]) == (2, True)


def test_a_batch_answers_in_order_with_errors_in_place(server, images, assert_answers):
    too_large = png(np.zeros((1001, 1000, 3), np.uint8))
    sent = [images[0], b"not an image", too_large, b"", *images[1:]]
    files = [("files", (f"{index}.png", image)) for index, image in enumerate(sent)]
    response = server.client.post("/v1/predict/batch", files=files)
    assert response.status_code == 200
    results = response.json()["results"]
    assert [result["input"] for result in results] == [f"{i}.png" for i in range(len(sent))]
    codes = [result["error"]["code"] for result in results[1:4]]
    assert codes == ["invalid_image", "image_too_large", "invalid_image"]
    for result, image in zip(results[:1] + results[4:], images, strict=True):
        assert_answers(result, image)


@pytest.mark.parametrize("accept", ["application/json", "application/x-ndjson"])
def test_a_json_batch_survives_entries_that_are_no_images(server, images, assert_answers, accept):
    entries = [None, "é!", {"imgae": ""}, {"image": encoded(images[0]), "input": 7}]
    response = server.client.post(
        "/v1/predict/batch", json={"images": entries}, headers={"Accept": accept}
    )
    assert response.headers["content-type"] == accept
    lines = [json.loads(line) for line in response.iter_lines()]
    *bad, good = lines if accept.endswith("ndjson") else lines[0]["results"]
    assert [result["error"]["code"] for result in bad] == ["invalid_image"] * 3
    assert good["input"] == "7"
    assert_answers(good, images[0])


def test_a_model_is_described_and_reached_by_name(server, images, predictor):
    path = f"/v1/models/{predictor.name}"
    model = server.client.get(path).json()
    assert server.client.get("/v1/models").json() == {"models": [model], "unavailable": []}
    assert (model["version"], model["classes"]) == (predictor.version, list(predictor.classes))
    assert model["input_shape"] == [3, 16, 16]
    assert model["validation"]
    pinned = {"version": predictor.version}
    assert server.client.post(f"{path}/predict", content=images[0], params=pinned).is_success
    assert server.client.post(f"{path}/predict/batch", files={"files": images[0]}).is_success


@pytest.mark.parametrize(
    ("route", "request_", "status", "code", "hint"),
    [
        ("GET /v1/nothing", {}, 404, "not_found", "/docs"),
        ("GET /v1/predict", {}, 405, "method_not_allowed", "POST"),
        ("GET /v1/models/other", {}, 404, "model_not_found", "'other'"),
        ("POST /v1/models/other/predict", {}, 404, "model_not_found", "'other'"),
        ("POST /v1/predict?version=0", {}, 404, "model_not_found", "version '0'"),
        ("POST /v1/predict", {}, 422, "invalid_request", "no image"),
        ("POST /v1/predict", {"content": b"photo.jpg"}, 422, "invalid_image", "@"),
        ("POST /v1/predict?top_k=-1", {}, 422, "invalid_request", "top_k"),
        ("POST /v1/predict?top_k=inf", {}, 422, "invalid_request", "top_k"),
        ("POST /v1/predict?topk=1", {}, 422, "invalid_request", "Did you mean 'top_k'"),
        ("POST /v1/predict?false_flag_rate=nan", {}, 422, "invalid_request", "between 0 and 1"),
        ("POST /v1/predict?false_flag_rate=1e-9", {}, 422, "invalid_request", "never flag"),
        ("POST /v1/predict", {"json": {"image": "", "top_k": []}}, 422, "invalid_request", "top_k"),
        ("POST /v1/predict", {"content": b'{"image": '}, 400, "malformed_body", "JSON"),
        ("POST /v1/predict", {"json": [1]}, 422, "invalid_request", "not an object"),
        ("POST /v1/predict", {"json": {"img": ""}}, 422, "invalid_request", "'img'"),
        ("POST /v1/predict", {"files": {"photo": b"1"}}, 422, "invalid_request", '"file"'),
        ("POST /v1/predict", {"files": [("file", b"1")] * 2}, 422, "invalid_request", "batch"),
        ("POST /v1/predict", {"files": [("source", b"a")] * 2}, 422, "invalid_request", "2 times"),
        ("GET /v1/jobs?limit=1&limit=2", {}, 422, "invalid_request", "2 times"),
        ("GET /v1/models/toy/drift?window=1h&window=1d", {}, 422, "invalid_request", "2 times"),
        ("POST /v1/predict", {"params": [("a", "1")] * 101}, 422, "invalid_request", "over 100"),
        ("POST /v1/predict/batch", {"content": b"1"}, 422, "invalid_request", '"files"'),
        ("POST /v1/predict/batch", {"json": {"images": []}}, 422, "invalid_request", "no image"),
        ("POST /v1/predict/batch", {"json": {"images": ""}}, 422, "invalid_request", "list"),
    ],
)
def test_errors_have_one_shape_and_name_the_cause(server, route, request_, status, code, hint):
    response = server.client.request(*route.split(), **request_)
    message = response.json()["error"]["message"]
    assert response.json() == {"error": {"code": code, "message": message}}
    assert response.status_code == status
    assert hint in message


def test_neither_a_url_nor_a_path_is_followed(server, images, tmp_path):
    (tmp_path / "a.png").write_bytes(images[0])
    entries = [f"{server.url}/healthz", (tmp_path / "a.png").as_uri(), str(tmp_path / "a.png")]
    results = server.client.post("/v1/predict/batch", json={"images": entries}).json()["results"]
    assert [result["error"]["code"] for result in results] == ["invalid_image"] * 3
    assert "fetches no URL" in results[0]["error"]["message"]


def test_flags_are_counted_by_image_at_the_bundles_own_rate(server, images, predictor):
    def counts():
        labels = {"model": predictor.name, "version": predictor.version}
        names = ("laplace_serve_predictions_total", "laplace_serve_ood_flags_total")
        return np.array([server.metric(name, **labels) for name in names])

    sent = [*images, png(np.full((16, 16, 3), 255, np.uint8))]
    flagged = sum(predictor.predict(image)["ood"] for image in sent)
    before = counts()
    files = [("files", image) for image in [*sent, b"broken"]]
    reply = server.client.post("/v1/predict/batch?false_flag_rate=0.99", files=files).json()
    assert 0 < flagged < sum(result.get("ood", 0) for result in reply["results"])
    assert list(counts() - before) == [len(sent), flagged]


def test_openapi_types_every_body_result_and_error(server, images):
    description = server.client.get("/openapi.json").json()
    schemas = description["components"]["schemas"]
    result = server.client.post("/v1/predict", content=images[0]).json()
    assert set(schemas["Prediction"]["required"]) == result.keys()
    assert "HTTPValidationError" not in schemas
    posts = [item["post"] for path, item in description["paths"].items() if "/predict" in path]
    assert len(posts) == 4
    for post in posts:
        assert {"multipart/form-data", "application/json"} <= post["requestBody"]["content"].keys()
        for status in ("200", "413", "422", "429"):
            reference = post["responses"][status]["content"]["application/json"]["schema"]["$ref"]
            assert reference.rpartition("/")[2] in schemas


def test_a_form_with_only_text_in_place_of_files_is_refused(server):
    response = server.client.post("/v1/predict/batch", files={"files": (None, "cat.jpg")})
    assert response.status_code == 422
    assert "@FILE" in response.text


def test_a_form_whose_boundary_was_lost_gets_the_remedy(server, images):
    headers = {"Content-Type": "multipart/form-data"}
    response = server.client.post("/v1/predict", files={"file": images[0]}, headers=headers)
    assert response.status_code == 400
    assert "Let the HTTP client set Content-Type" in response.text

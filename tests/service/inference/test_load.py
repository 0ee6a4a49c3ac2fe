import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.server import wait_until

SCORED = "laplace_serve_predictions_total"


@pytest.fixture(scope="module")
def gated(start_gated):
    with start_gated("--max-queue-images", 6, "--max-queue-bytes", "100kB") as gated:
        assert gated.server.metric(SCORED) == 0
        assert gated.server.metric("laplace_serve_ood_flags_total") == 0
        yield gated


def batch(images):
    return json.dumps({"images": [base64.b64encode(image).decode() for image in images]})


def test_waiting_requests_share_a_batch_that_a_bad_one_does_not_spoil(
    gated, images, assert_answers
):
    with gated.stalled(images[0]) as first:
        requests = [gated.send(image) for image in images[1:5]]
        gated.wait_for_queue(5)
        # The one free worker decodes in order, so after this reply the four are decoded.
        assert gated.reply(gated.send(images[5][:60]))[0] == 422
    for request, image in zip([first, *requests], images, strict=False):
        assert_answers(gated.reply(request)[1], image)
    assert gated.batch_sizes() == [1, 4]


def test_a_full_queue_refuses_at_once_while_probes_answer(gated, images):
    client = gated.server.client
    with gated.stalled(images[0]) as first:
        waiting = gated.send(batch(images[:4]), "/v1/predict/batch")
        gated.wait_for_queue(5)
        assert client.post("/v1/predict/batch", content=batch(images[:2])).status_code == 429
        last = gated.send(images[0])
        gated.wait_for_queue(6)

        response = client.post("/v1/predict", content=images[0])
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert response.json()["error"]["code"] == "overloaded"
        assert gated.reply(gated.send(None, headers={"Content-Length": "9"}))[0] == 429
        assert client.get("/healthz").json() == {"live": True}
        assert client.get("/readyz").json() == {"ready": True}
    assert [gated.reply(request)[0] for request in (first, waiting, last)] == [200] * 3
    assert client.post("/v1/predict", content=images[0]).status_code == 200


def test_the_queue_is_bounded_in_bytes_too(gated, images):
    heavy = images[0] + bytes(60_000)
    with gated.stalled(heavy) as first:
        assert gated.reply(gated.send(None, headers={"Content-Length": "60000"}))[0] == 429
        assert gated.server.client.post("/v1/predict", content=iter([heavy])).status_code == 429
        light = gated.send(images[0])
    assert [gated.reply(request)[0] for request in (first, light)] == [200, 200]


def test_what_could_never_fit_the_queue_is_not_told_to_retry(gated, images):
    client = gated.server.client
    assert client.post("/v1/predict/batch", content=batch(images[:7])).status_code == 413
    assert client.post("/v1/predict", content=bytes(100_001)).status_code == 413


@pytest.mark.parametrize("accept", ["application/json", "application/x-ndjson"])
def test_images_whose_client_has_left_are_not_scored(gated, images, accept):
    with gated.stalled(images[0]) as first:
        leaving = gated.send(batch(images[:3]), "/v1/predict/batch", {"Accept": accept})
        gated.wait_for_queue(4)
        leaving.close()
        gated.wait_for_queue(1)
        staying = gated.send(images[1])
    assert [gated.reply(request)[0] for request in (first, staying)] == [200, 200]
    assert gated.batch_sizes() == [1, 1]


def test_a_stream_gives_its_first_line_before_the_last_is_scored(gated, images, assert_answers):
    with gated.stalled(images[0]) as first:
        accept = {"Accept": "application/x-ndjson"}
        request = gated.send(batch([b"broken", images[1]]), "/v1/predict/batch", accept)
        stream = request.getresponse()
        assert json.loads(stream.readline())["error"]["code"] == "invalid_image"
    assert_answers(json.loads(stream.read()), images[1])
    request.close()
    assert gated.reply(first)[0] == 200


def test_good_clients_are_unharmed_by_malformed_and_leaving_ones(server, images, assert_answers):
    def good(image):
        assert_answers(server.client.post("/v1/predict", content=image).json(), image)

    def mixed_batch(image):
        reply = server.client.post("/v1/predict/batch", content=batch([image[:70], image]))
        broken, whole = reply.json()["results"]
        assert broken["error"]["code"] == "invalid_image"
        assert_answers(whole, image)

    def malformed(image):
        assert server.client.post("/v1/predict", content=b"{" + image).status_code in (400, 413)

    def leaves(image, sent=None):
        head = b"POST /v1/predict HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(image)
        with server.connect() as connection:
            connection.sendall(head + image[:sent])

    def leaves_early(image):
        leaves(image, sent=20)

    def speaks_no_http(image):
        with server.connect() as connection:
            connection.sendall(image)
            assert connection.recv(12) == b"HTTP/1.1 400"

    kinds = [good, good, mixed_batch, malformed, leaves, leaves_early, speaks_no_http]
    visits = [(kind, image) for kind in kinds for image in images] * 2
    random.Random(0).shuffle(visits)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda visit: visit[0](visit[1]), visits))
    wait_until(lambda: server.metric("laplace_serve_queue_bytes") == 0)
    assert server.metric("laplace_serve_queue_images") == 0
    assert "Traceback" not in server.output()

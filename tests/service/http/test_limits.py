import gzip
import zlib
from contextlib import suppress

import numpy as np
import pytest

from support.server import wait_until
from support.toy import png

LIMIT = 2**20  # the shared server's


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("gzip", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:50]) + gzip.compress(data[50:])),
        ("deflate", zlib.compress),
    ],
)
def test_compressed_bodies_are_unpacked(server, images, assert_answers, encoding, pack):
    # The padding after the PNG's end takes several steps to unpack.
    body = pack(images[0] + bytes(LIMIT - len(images[0])))
    chunks = iter([body[:1], body[1:40], body[40:]])
    headers = {"Content-Encoding": encoding}
    response = server.client.post("/v1/predict", content=chunks, headers=headers)
    assert_answers(response.json(), images[0])


@pytest.mark.parametrize(
    ("encoding", "body", "expected"),
    [
        ("identity", lambda: bytes(LIMIT + 1), (413, "body_too_large")),
        ("identity", lambda: iter([bytes(LIMIT), b"1"]), (413, "body_too_large")),
        ("gzip", lambda: gzip.compress(bytes(LIMIT + 1)), (413, "body_too_large")),
        ("gzip", lambda: gzip.compress(b"abc" * 99)[:-4], (400, "malformed_body")),
        ("gzip", lambda: b"\xff" * 9, (400, "malformed_body")),
        ("deflate", lambda: zlib.compress(b"abc", wbits=-15), (400, "malformed_body")),
        ("br", lambda: b"abc", (415, "unsupported_encoding")),
    ],
)
def test_oversized_and_broken_bodies_are_refused(server, encoding, body, expected):
    headers = {"Content-Encoding": encoding}
    assert refusal(server.client.post("/v1/predict", content=body(), headers=headers)) == expected
    wait_until(lambda: server.metric("laplace_serve_queue_bytes") == 0)


def test_a_body_declared_too_large_is_refused_unsent(server):
    with server.connect() as connection:
        connection.sendall(b"POST /v1/predict HTTP/1.1\r\nContent-Length: 9999999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_client_that_asks_to_close_still_reads_its_refusal(server):
    size = 32 * LIMIT  # more than the sockets' buffers hold
    head = b"POST /v1/predict HTTP/1.1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % size
    with server.connect() as connection, connection.makefile("rb") as reply:
        connection.sendall(head + bytes(size))
        assert reply.read().startswith(b"HTTP/1.1 413")


def test_too_many_pixels_are_refused(server):
    image = png(np.zeros((1001, 1000, 3), np.uint8))
    assert refusal(server.client.post("/v1/predict", content=image)) == (413, "image_too_large")


@pytest.mark.parametrize(
    "request_",
    [
        {"files": [("files", b"1")] * 17},
        {"json": {"images": [""] * 17}},
        {"json": {"images": [[[]] * 100_000]}},
    ],
)
def test_too_many_images_are_refused(server, request_):
    assert refusal(server.client.post("/v1/predict/batch", **request_)) == (413, "too_many_images")


def test_a_form_cut_short_is_refused(server, images):
    form = server.client.build_request("POST", "/v1/predict", files={"file": images[0]})
    headers = {"Content-Type": form.headers["content-type"]}
    response = server.client.post("/v1/predict", content=form.read()[:-20], headers=headers)
    assert refusal(response) == (400, "malformed_body")


def test_endless_headers_are_cut_off(server):
    with server.connect() as connection, suppress(ConnectionError):
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX: " + b"x" * 2**22 + b"\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 400"


@pytest.fixture(scope="module")
def impatient(start_gated):
    times = ["--upload-timeout", 0.3, "--request-timeout", 0.3, "--idle-timeout", 1]
    with start_gated(*times) as gated:
        yield gated


def test_a_slow_upload_is_cut_off(impatient):
    with impatient.server.connect() as connection:
        connection.sendall(b"POST /v1/predict HTTP/1.1\r\nContent-Length: 99\r\n\r\nabc")
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_headers_that_never_end_do_not_hold_a_connection(impatient):
    with impatient.server.connect() as connection, suppress(ConnectionResetError):
        connection.sendall(b"POST /v1/predict HTTP/1.1\r\nContent-")
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    "head", [b"POST /absent HTTP/1.1\r\nContent-Length: 99999", b"GET /healthz HTTP/1.1"]
)
def test_a_trickle_after_a_reply_does_not_hold_a_connection(impatient, head):
    with impatient.server.connect() as connection:
        connection.sendall(head + b"\r\n\r\n")
        assert connection.recv(9) == b"HTTP/1.1 "
        with pytest.raises(ConnectionError):
            wait_until(lambda: connection.sendall(b"\r\n"))


@pytest.mark.parametrize("path", ["/v1/predict", "/v1/predict/batch"])
def test_a_request_past_its_deadline_is_told_so(impatient, images, path):
    impatient.gate.touch()
    try:
        files = {"file": images[0]}
        response = impatient.server.client.post(path, files=files, headers={"Connection": "close"})
    finally:
        impatient.gate.unlink()
    assert refusal(response) == (504, "deadline_exceeded")

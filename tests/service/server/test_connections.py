"""Requests as bytes on a socket, for what the usual clients never send."""

import asyncio
import http.client
import json
import socket
from contextlib import ExitStack
from functools import partial

import pytest
from starlette.responses import Response

from laplace_serve.service.base.settings import Settings
from laplace_serve.service.server.connections import HttpServer, listen
from support.server import PATIENCE


def post(image, headers=b""):
    return b"POST /v1/predict HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n%b" % (
        headers,
        len(image),
        image,
    )


def read_reply(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return json.load(response)


@pytest.mark.parametrize("cut", [20, 60, None])
def test_an_offer_of_http_2_is_declined_and_the_body_kept(server, images, assert_answers, cut):
    request = post(images[0], b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n")
    with server.connect() as connection:
        for _ in range(2):
            connection.sendall(request[:cut])
            server.client.get("/healthz")  # By its answer, the first part has been read alone.
            connection.sendall(request[cut or len(request) :])
            assert_answers(read_reply(connection), images[0])


def test_pipelined_requests_are_answered_in_order(server, images):
    requests = [post(images[0]), post(b"no image"), post(images[1], b"Connection: close\r\n")]
    with server.connect() as connection, connection.makefile("rb") as replies:
        connection.sendall(b"".join(requests))
        statuses = [each[:3] for each in replies.read().split(b"HTTP/1.1 ")[1:]]
    assert statuses == [b"200", b"422", b"200"]


def test_a_client_that_expects_100_is_told_to_go_on(server, images, assert_answers):
    request = post(images[0], b"Expect: 100-continue\r\n")
    with server.connect() as connection:
        connection.sendall(request.removesuffix(images[0]))
        assert connection.recv(99).startswith(b"HTTP/1.1 100")
        connection.sendall(images[0])
        assert_answers(read_reply(connection), images[0])


def test_a_crowd_of_new_connections_is_taken_in_one_step():
    async def answer(listener, crowd):
        server = HttpServer(Response(), Settings(bundle="none"), lifespan="off")
        server.accept_waiting(listener)
        return await asyncio.to_thread(lambda: {each.recv(99)[:12] for each in crowd})

    with listen("127.0.0.1", 0) as listener, ExitStack() as stack:
        connect = partial(socket.create_connection, listener.getsockname(), PATIENCE)
        crowd = [stack.enter_context(connect()) for _ in range(100)]
        for connection in crowd:
            connection.sendall(b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert asyncio.run(answer(listener, crowd)) == {b"HTTP/1.1 200"}


def test_what_is_not_http_is_refused(server):
    with server.connect() as connection, connection.makefile("rb") as reply:
        connection.sendall(b"\x16\x03\x01 a TLS greeting")
        assert reply.read().startswith(b"HTTP/1.1 400")

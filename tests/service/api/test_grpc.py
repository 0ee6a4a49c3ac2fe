"""gRPC against real servers. test_oip_clients.py has tritonclient and kserve."""

import json
import socket
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from laplace_serve.models.base.errors import MissingExtraError, SettingsError
from laplace_serve.service.api.grpc_routes import decode, encode
from laplace_serve.service.server.connections import GrpcPort
from support.server import PATIENCE, wait_until
from support.unfinished_calls import UnfinishedCalls

KEY = "0123456789abcdef-grpc"
WITH_KEY = (("x-api-key", KEY),)
SERVICE = "/inference.GRPCInferenceService"
INFER = f"{SERVICE}/ModelInfer"


@pytest.fixture(scope="module")
def start(start_gated, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(KEY)

    @contextmanager
    def start(*options):
        with start_gated("--grpc-port", 0, "--api-key-file", keys, *options) as gated:
            server = gated.server
            server.client.headers["X-API-Key"] = KEY
            with grpc.insecure_channel(server.grpc_address) as channel:

                def send(body, path=INFER, metadata=WITH_KEY, timeout=PATIENCE):
                    return channel.unary_unary(path).future(body, timeout, metadata)

                yield SimpleNamespace(gated=gated, server=server, channel=channel, send=send)

    return start


@pytest.fixture(scope="module")
def site(start):
    limits = ("--max-body-bytes", "1MiB", "--max-batch-images", 3, "--max-queue-images", 4)
    with start(*limits, "--request-timeout", 2, "--upload-timeout", 1) as site:
        yield site


@pytest.fixture(scope="module")
def message(predictor):
    def message(files, **fields):
        tensor = {"name": "image", "datatype": "BYTES", "shape": [len(files)]}
        inputs = [tensor | {"contents": {"bytes_contents": files}}]
        return encode(
            "ModelInferRequest", **{"model_name": predictor.name, "inputs": inputs} | fields
        )

    return message


@contextmanager
def stalled(site, body):
    """With one call stuck in the engine. Gives that call."""
    gate = site.gated.gate
    site.gated.wait_for_queue(0)
    gate.with_suffix(".calls").write_text("")
    gate.touch()
    try:
        first = site.send(body)
        wait_until(site.gated.batch_sizes)
        yield first
    finally:
        gate.unlink()


def confidences(call):
    reply = decode("ModelInferResponse", call.result())
    index = [each.name for each in reply.outputs].index("confidence")
    return np.frombuffer(reply.raw_output_contents[index], "<f8").tolist()


def counted(site, status):
    labels = {"route": INFER, "status": str(status)}
    return site.server.metric("laplace_serve_requests_total", **labels) or 0


def test_a_call_is_counted_and_logged(site, message, images):
    before = counted(site, 200)
    call = site.send(message(images[:2]), metadata=(*WITH_KEY, ("x-request-id", "mine")))
    assert len(confidences(call)) == 2
    assert dict(call.trailing_metadata())["x-request-id"] == "mine"
    assert counted(site, 200) == before + 1
    lines = wait_until(lambda: [s for s in site.server.output().splitlines() if '"mine"' in s])
    line = json.loads(lines[0])
    assert (line["path"], line["status"], line["client"]) == (INFER, 200, "127.0.0.1")
    assert "key_id" in line


def test_all_but_health_needs_a_key(site, message, images):
    for method in ("ModelInfer", "ModelMetadata", "ModelReady", "ServerMetadata"):
        for metadata in ((), (("x-api-key", "wrong"),)):
            call = site.send(b"", f"{SERVICE}/{method}", metadata)
            assert call.code() == StatusCode.UNAUTHENTICATED
    bearer = (("authorization", f"Bearer {KEY}"), ("x-bin", b"\xff"))
    assert confidences(site.send(message(images[:1]), metadata=bearer))
    for method in ("ServerLive", "ServerReady"):
        assert decode("YesOrNo", site.send(b"", f"{SERVICE}/{method}", ()).result()).answer
    check = HealthStub(site.channel).Check
    assert check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
    assert check.future(HealthCheckRequest(service="other")).code() == StatusCode.NOT_FOUND


def test_neither_port_has_the_routes_of_the_other(site, message, images):
    assert site.send(images[0], "/v1/predict").code() == StatusCode.UNIMPLEMENTED
    assert site.server.client.post(INFER, content=message(images[:1])).status_code == 404


def test_a_bad_request_is_explained(site, message, images):
    one = images[:1]
    slip = [{"key": "topk", "value": {"int64_param": 1}}]
    for body, code, text in [
        (message(one, model_name="other"), "model_not_found", "no model 'other'"),
        (message(one, model_version="other"), "model_not_found", "no version 'other'"),
        (b"\xff", "malformed_body", "not one that this method takes"),
        (message(one, inputs=[]), "invalid_request", "has 0 inputs"),
        (message(one, raw_input_contents=[b"x"]), "invalid_request", "exactly one place"),
        (message(one, parameters=slip), "invalid_request", "Did you mean 'top_k'"),
        (message(one, outputs=[{}] * 40_000), "invalid_request", "besides one tensor"),
        (message(images[:4]), "too_many_images", "--max-batch-images"),
        (message([b"\x89PNG" + bytes(2**17)]), "invalid_image", ""),
    ]:
        call = site.send(body)
        is_unknown = code == "model_not_found"
        assert call.code() == (StatusCode.NOT_FOUND if is_unknown else StatusCode.INVALID_ARGUMENT)
        assert text in call.details()
        assert dict(call.trailing_metadata())["x-error-code"] == code


def test_a_message_over_the_limit_is_refused(site, message):
    call = site.send(message([bytes(2**20)]))
    assert call.code() == StatusCode.RESOURCE_EXHAUSTED
    assert str(2**20) in call.details()


def test_a_message_that_never_comes_is_given_up(site):
    def nothing():
        wait_until(lambda: counted(site, 408))
        yield from ()

    call = site.channel.stream_unary(INFER).future(nothing(), PATIENCE, WITH_KEY)
    assert call.code() == StatusCode.DEADLINE_EXCEEDED
    assert "did not arrive" in call.details()


def test_unfinished_messages_are_bounded_and_keep_nobody_out(start, message, images):
    size, check = 4 * 2**20, "/grpc.health.v1.Health/Check"
    with (
        start("--max-body-bytes", size, "--max-queue-bytes", 2 * size) as site,
        closing(UnfinishedCalls(site.server.grpc_address)) as first,
        closing(UnfinishedCalls(site.server.grpc_address)) as second,
    ):
        for calls in (first, second) * 5:
            for path, key in [(INFER, WITH_KEY), (INFER, ()), (check, ()), ("/no/Such", ())]:
                calls.begin(path, size, key)
        held = []

        def push_until(condition):
            wait_until(lambda: held.append(first.push() + second.push()) or condition())

        push_until(lambda: held[-1] > 2 * size)
        large = site.send(message([images[0] + bytes(size // 2)]))
        probe = site.send(b"", check, ())
        push_until(lambda: large.done() and probe.done() and len(held) > 20)
        assert max(held) <= 4 * size + 40 * 2**16
        assert confidences(large)
        assert probe.code() == StatusCode.OK
        assert counted(site, 429) > 0


def test_the_queue_is_bounded_and_is_freed_by_those_who_leave(site, message, images):
    left = counted(site, 499)
    with stalled(site, message(images[:1])) as first:
        waiting = site.send(message(images[:3]))
        site.gated.wait_for_queue(4)
        refused = site.send(message(images[:1]))
        assert refused.code() == StatusCode.RESOURCE_EXHAUSTED
        assert dict(refused.trailing_metadata())["retry-after"] == "1"
        waiting.cancel()
        wait_until(lambda: counted(site, 499) == left + 1)
        assert site.send(message(images[:1]), timeout=0.3).code() == StatusCode.DEADLINE_EXCEEDED
        wait_until(lambda: counted(site, 499) == left + 2)
        assert first.code() == StatusCode.DEADLINE_EXCEEDED
        assert "not scored within 2 s" in first.details()
    assert confidences(site.send(message(images[:2])))
    assert sum(site.gated.batch_sizes()) == 3  # None of those who left was scored.


@pytest.mark.parametrize("processes", [1, 2])
def test_a_server_from_its_start_to_its_drain(
    start, message, images, predictor, processes, monkeypatch
):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    trace = "ab" * 16
    metadata = (*WITH_KEY, ("traceparent", f"00-{trace}-{'cd' * 8}-01"))
    with start("--processes", processes, "--shutdown-grace", 1) as site:
        address = site.server.grpc_address
        with pytest.raises(SettingsError, match=r"is in use.*another --grpc-port"):
            GrpcPort("127.0.0.1", int(address.rpartition(":")[2]))
        expected = [each["confidence"] for each in predictor.predict_batch(images[:2])]
        for _ in range(8):  # Each connection may reach another process.
            with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
                call = channel.unary_unary(INFER).future(message(images[:2]), PATIENCE, metadata)
                assert confidences(call) == pytest.approx(expected, abs=1e-5)
        assert counted(site, 200) == 8
        asked = encode("ModelRequest", name=predictor.name)
        described = site.send(asked, f"{SERVICE}/ModelMetadata").result()
        assert decode("ModelMetadataResponse", described).versions == [predictor.version]

        watch = HealthStub(site.channel).Watch(HealthCheckRequest(), timeout=PATIENCE)
        assert next(watch).status == HealthCheckResponse.SERVING
        with stalled(site, message(images[:2])) as in_progress:
            site.server.process.terminate()
            assert next(watch).status == HealthCheckResponse.NOT_SERVING
            assert watch.code() == StatusCode.UNAVAILABLE  # once the port closes
            wait_until(lambda: site.send(b"").code() == StatusCode.UNAVAILABLE)
        assert confidences(in_progress) == pytest.approx(expected, abs=1e-5)
        assert site.server.process.wait(PATIENCE) == 0
        assert site.server.output().count(f'"trace_id":"{trace}"') == 8


def test_the_port_is_held_while_no_front_end_listens():
    port = GrpcPort("127.0.0.1", 0)
    try:
        port.share()
        number = int(port.address.rpartition(":")[2])
        with pytest.raises(SettingsError, match="is in use"):
            GrpcPort("127.0.0.1", number)
        socket.create_server(("127.0.0.1", number), reuse_port=True).close()
    finally:
        port.close()


def test_without_grpcio_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[grpc\]"'):
        GrpcPort("127.0.0.1", 0)

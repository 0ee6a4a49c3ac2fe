"""Traces, from real servers to real collectors."""

import json
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from laplace_serve.service.api.grpc_routes import encode
from support.programs import program
from support.server import PATIENCE, running_server, wait_until

CALLER = "00f067aa0ba902b7"
INFER = "inference.GRPCInferenceService/ModelInfer"
STEPS = ["queue", "decode", "queue", "engine"]
ONLY_AT_SHUTDOWN = {"OTEL_BSP_SCHEDULE_DELAY": "600000"}


def within(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{CALLER}-{flags}"}


def logged(server):
    return [json.loads(line) for line in server.output().splitlines() if line.startswith("{")]


def warnings(server):
    return [line["message"] for line in logged(server) if line["level"] != "info"]


def stop(server):
    began = time.monotonic()
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0
    return time.monotonic() - began


def free_addresses(count):
    with ExitStack() as held:
        taken = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in taken]


@pytest.fixture
def jaeger(tmp_path):
    """The variables that lead to it, and a function that fetches a trace's spans."""
    servers = ["collector.zipkin", "query.http-server", "query.grpc-server", "admin.http"]
    servers += ["collector.grpc-server", "collector.http-server", "http-server"]
    options = [f"--{each}.host-port" for each in servers]
    for each in ("jaeger-binary", "jaeger-compact", "zipkin-compact"):
        options.append(f"--processor.{each}.server-host-port")
    addresses = zipkin, query, *_ = free_addresses(len(options))
    words = [program("jaeger-all-in-one"), *map("{}={}".format, options, addresses)]
    with (
        (tmp_path / "jaeger.log").open("wb") as log,
        subprocess.Popen(words, stderr=log) as process,
        httpx.Client(base_url=f"http://{query}/api", trust_env=False) as client,
    ):

        def spans(number):
            found = client.get(f"/traces/{number:032x}").json()["data"]
            return sorted(found[0]["spans"], key=lambda span: span["startTime"]) if found else []

        try:
            wait_until(lambda: '"status":"ready"' in (tmp_path / "jaeger.log").read_text())
            endpoint = {"OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"http://{zipkin}/api/v2/spans"}
            yield endpoint | {"OTEL_TRACES_EXPORTER": "zipkin_json"}, spans
        finally:
            process.kill()


def test_jaeger_gets_the_spans_of_every_process_by_shutdown(tiny_bundle, jaeger, images, predictor):
    variables, spans = jaeger
    env = variables | ONLY_AT_SHUTDOWN | {"FASTAPI_OTEL_AUTO_CONFIGURE": "true"}
    with running_server(tiny_bundle, "--processes", 2, "--grpc-port", 0, env=env) as server:
        tensor = {"name": "image", "datatype": "BYTES", "shape": [1]}
        inputs = [tensor | {"contents": {"bytes_contents": images[:1]}}]
        call = encode("ModelInferRequest", model_name=predictor.name, inputs=inputs)
        with grpc.insecure_channel(server.grpc_address) as channel:
            channel.unary_unary(f"/{INFER}")(call, PATIENCE, tuple(within(7).items()))
        post = server.client.post
        post("/v1/predict", content=images[0], headers=within(5, flags="00"))
        server.client.get("/readyz", headers=within(6))
        reply = post("/v1/predict", content=images[0], headers=within(1))
        post("/v1/predict/batch", files=[("files", each) for each in images * 9], headers=within(2))
        post("/v1/predict", content=images[0][:60], headers=within(3))
        server.client.get("/v1/models", headers=within(4))
        assert post("/v1/predict", content=images[0], headers={"traceparent": "x"}).is_success
        stop(server)
        assert not warnings(server)
        ids = [line.get("trace_id") for line in logged(server) if line["message"] == "request"]
    assert Counter(ids) > Counter([None, *(f"{number:032x}" for number in (1, 2, 3, 4, 5, 7))])

    def tags(span):
        return {tag["key"]: tag["value"] for tag in span["tags"]}

    def names(found):
        return [span["operationName"] for span in found]

    wait_until(lambda: spans(4))  # The parent is the last to stop.
    request, *steps = spans(1)
    assert names([request, *steps]) == ["POST /v1/predict", *STEPS]
    assert request["references"][0]["spanID"] == CALLER
    assert tags(request)["laplace_serve.request_id"] == reply.headers["x-request-id"]
    assert {step["references"][0]["spanID"] for step in steps} == {request["spanID"]}
    ends = [span["startTime"] + span["duration"] for span in (*steps, request)]
    assert ends == sorted(ends)

    request, *steps = spans(2)
    assert tags(request)["laplace_serve.images"] == "108"
    decoded = {tags(s)["laplace_serve.image"] for s in steps if s["operationName"] == "decode"}
    assert (len(decoded), decoded > {"0", "107"}, len(steps) <= 32) == (8, True, True)

    request, *steps = spans(3)
    assert (names(steps), tags(steps[1])["error.type"]) == (STEPS[:2], "invalid_image")
    assert "error.type" not in tags(request)
    assert names(spans(4)) == ["GET /v1/models"]
    assert names(spans(7)) == [INFER, *STEPS]
    assert spans(5) == spans(6) == []


def test_otlp_shows_where_a_request_ran_out_of_time(start_gated, images, monkeypatch):
    received = []

    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.extend(request.resource_spans)
            return otlp.ExportTraceServiceResponse()

    with ThreadPoolExecutor(1) as pool, ExitStack() as held:
        collector = grpc.server(pool)
        otlp_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
        port = collector.add_insecure_port("127.0.0.1:0")
        collector.start()
        held.callback(lambda: collector.stop(0).wait())
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        monkeypatch.setenv("OTEL_SERVICE_NAME", "doorbell")
        with start_gated("--request-timeout", 0.5) as gated, gated.stalled(images[0]) as first:
            assert gated.reply(first)[0] == 504
    [sent] = [each for each in received if each.scope_spans]
    resource = {each.key: each.value.string_value for each in sent.resource.attributes}
    assert resource["service.name"] == "doorbell"
    spans = sorted(sent.scope_spans[0].spans, key=lambda span: span.start_time_unix_nano)
    assert [span.name for span in spans] == ["POST /v1/predict", *STEPS]
    assert [span.name for span in spans if span.status.code] == ["POST /v1/predict", "engine"]
    assert spans[-1].end_time_unix_nano - spans[-1].start_time_unix_nano > 0.2e9


def test_a_silent_collector_delays_nothing_and_is_reported(tiny_bundle, images):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://user:secret@{address}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
            "OTEL_BSP_SCHEDULE_DELAY": "10",
        }
        with running_server(tiny_bundle, "--processes", 2, env=env) as server:
            for image in images[:4]:  # on new connections, so that both front ends have spans
                reply = server.client.post(
                    "/v1/predict", content=image, headers={"Connection": "close"}
                )
                assert reply.is_success
            assert stop(server) < 10
            of_each_front_end = warnings(server)
            assert len(of_each_front_end) == 2
            assert all("did not reach the collector" in each for each in of_each_front_end)
            assert "secret" not in server.output()


def test_a_collector_that_is_down_does_not_fill_the_log(tiny_bundle, images):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://user:secret@{free_addresses(1)[0]}",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "0.01",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1",
    }
    with running_server(tiny_bundle, env=env) as server:
        assert all(server.client.post("/v1/predict", content=each).is_success for each in images)
        stop(server)
        assert 1 <= len(warnings(server)) <= 3
        assert "secret" not in server.output()


MOUNTED = """
import sys
from laplace_serve.service import create_app
{before}
app = create_app(sys.argv[1], device="cpu", access_log=False)
from fastapi import FastAPI
from starlette.testclient import TestClient
host = FastAPI()
host.mount("/vision", app)
with TestClient(host) as client:
    assert client.post("/vision/v1/predict", content=sys.stdin.buffer.read()).is_success
print("sdk" if sys.modules.get("opentelemetry.sdk") else "no sdk")
"""


def mounted(bundle, image, before=""):
    words = [sys.executable, "-P", "-c", MOUNTED.format(before=before), bundle]
    done = subprocess.run(words, input=image, capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


def test_a_host_with_its_own_span_gets_only_the_steps(tiny_bundle, images, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    own_provider = (
        "from opentelemetry import trace; from opentelemetry.sdk.trace import TracerProvider;"
        "trace.set_tracer_provider(TracerProvider())"
    )
    printed, _ = mounted(tiny_bundle, images[0], own_provider)
    assert re.findall(r'^    "name": "(.*)"', printed, re.MULTILINE) == STEPS
    assert len(set(re.findall(r'"parent_id": "(0x.*)"', printed))) == 1


def test_injected_variables_do_not_stop_a_server_without_the_extra(
    tiny_bundle, images, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{free_addresses(1)[0]}")
    monkeypatch.setenv("OTEL_PROPAGATORS", "tracecontext,baggage,unheard-of")
    _, log = mounted(tiny_bundle, images[0], "sys.modules['opentelemetry.sdk'] = None")
    assert 'pip install ".[otel]"' in log
    assert "'unheard-of' in OTEL_PROPAGATORS is ignored" in log


def test_nothing_is_loaded_while_traces_are_off(tiny_bundle, images, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "no reason to trace")
    assert mounted(tiny_bundle, images[0])[0] == "no sdk\n"

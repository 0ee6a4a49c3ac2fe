import json
import re

import httpx
import pytest
from starlette.testclient import TestClient

from laplace_serve.service import create_app
from laplace_serve.service.base.settings import load_settings
from laplace_serve.service.http import access
from support.server import running_server, wait_until

KEY, OTHER_KEY = "key-of-the-environment", "key-of-the-file-012345"
WITH_KEY = {"X-API-Key": KEY}
PROBES = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
PAGES = ["/", "/docs", "/openapi.json", "/static/try-it.js", "/static/swagger-ui-bundle.js"]


@pytest.fixture(scope="module")
def locked(tiny_bundle, tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys.txt"
    file.write_text(f"{OTHER_KEY}\n")
    env = {"LAPLACE_SERVE_API_KEYS": KEY}
    with running_server(tiny_bundle, "--api-key-file", file, env=env) as server:
        yield server
        assert "Traceback" not in server.output()


def logged(server, reply):
    """The access line of a reply."""
    pattern = f'.*"{reply.headers["x-request-id"]}".*\n'
    return json.loads(wait_until(lambda: re.search(pattern, server.output()))[0])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": f"bearer  {OTHER_KEY}"}, 200),
        ({"Authorization": "Bearer of-a-gateway", "X-API-Key": KEY}, 200),
        ({}, 401),
        ({"X-API-Key": ""}, 401),
        ({"X-API-Key": KEY[:-1]}, 401),
        ({"X-API-Key": KEY.upper()}, 401),
        ({"X-API-Key": "clé".encode()}, 401),
        ({"Authorization": f"Basic {KEY}"}, 401),
    ],
)
def test_only_a_right_key_gets_an_answer(locked, images, headers, status):
    reply = locked.client.post("/v1/predict", content=images[0], headers=headers)
    assert reply.status_code == status
    if status == 401:
        assert reply.json()["error"]["code"] == "unauthorized"
        assert reply.headers["www-authenticate"] == "Bearer"


def test_every_route_but_the_probes_needs_a_key_and_is_described_so(locked):
    description = locked.client.get("/openapi.json", headers=WITH_KEY).json()
    schemes = description["components"]["securitySchemes"]
    assert PROBES | {"/metrics", "/v1/predict"} < description["paths"].keys()
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            reply = locked.client.request(method, re.sub(r"{\w+}", "toy", path))
            if path in PROBES:
                assert (reply.status_code, operation.get("security")) == (200, None)
                continue
            assert reply.status_code == 401, path
            assert "401" in operation["responses"]
            assert operation["security"] == [{scheme: []} for scheme in schemes]
            assert isinstance(reply.json()["error"], str) == path.startswith("/v2")
    for path in [*PAGES, "/absent", "/healthz/%2e%2e/metrics"]:
        assert locked.client.get(path).status_code == 401, path


def test_the_refusal_comes_before_the_body(locked):
    with locked.connect() as connection:
        connection.sendall(
            b"POST /v1/predict HTTP/1.1\r\nContent-Length: 99999\r\nExpect: 100-continue\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_the_cookie_opens_the_pages_and_nothing_else(locked, images):
    with httpx.Client(base_url=locked.url, trust_env=False) as browser:
        assert KEY not in browser.get("/docs", headers=WITH_KEY).headers["set-cookie"]
        assert {browser.get(path).status_code for path in PAGES} == {200}
        assert {browser.get(path).status_code for path in ("/v1/models", "/metrics")} == {401}
        assert browser.post("/v1/predict", content=images[0]).status_code == 401
    forged = {"Cookie": "laplace_serve_pages=é".encode()}
    assert locked.client.get("/docs", headers=forged).status_code == 401


@pytest.mark.parametrize(
    ("option", "opened"), [("--open-metrics", ["/metrics"]), ("--open-docs", PAGES)]
)
def test_a_setting_opens_its_own_routes_and_a_key_keeps_its_id(locked, tiny_bundle, option, opened):
    with running_server(tiny_bundle, option, env={"LAPLACE_SERVE_API_KEYS": KEY}) as server:
        paths = [*PAGES, "/metrics", "/v1/models"]
        assert [path for path in paths if server.client.get(path).is_success] == opened
        ids = [
            logged(each, each.client.get("/v1/models", headers={"X-API-Key": key}))["key_id"]
            for each, key in [(server, KEY), (locked, KEY), (locked, OTHER_KEY)]
        ]
    assert ids[0] == ids[1] != ids[2]


def test_no_key_reaches_the_log(locked):
    replies = [
        locked.client.get(f"/v1/models?api_key={KEY}"),
        locked.client.get(f"/v1/models&api_key={KEY}"),
        locked.client.get(f"/v1/models/{OTHER_KEY}", headers=WITH_KEY),
        locked.client.get("/v1/models", headers=WITH_KEY | {"X-Request-ID": KEY}),
        locked.client.get("/v1/models", headers={"X-API-Key": "key-of-another-server"}),
    ]
    assert [logged(locked, reply)["status"] for reply in replies] == [401, 401, 404, 200, 401]
    assert "key-of" not in locked.output()


@pytest.mark.parametrize(
    ("host", "keys", "warning"),
    [
        ("0.0.0.0", None, "no API key"),
        ("[::]", None, "no API key"),
        ("0.0.0.0", "hunter2", "can be guessed"),
        ("0.0.0.0", KEY, None),
        ("127.0.0.2", None, None),
        ("[::1]", None, None),
        ("localhost", None, None),
    ],
)
def test_an_exposed_server_warns(monkeypatch, host, keys, warning):
    warnings = []
    monkeypatch.setattr(access.logger, "warning", lambda text, *args: warnings.append(text % args))
    settings = load_settings(bundle="b", host=host, api_keys=keys)
    access.warn_of_exposure(settings)  # Nothing listens.
    assert [warning in text for text in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("options", "from_afar"), [({}, 403), ({"open_store": True}, 200), ({"api_keys": KEY}, 200)]
)
def test_with_no_key_other_machines_get_answers_and_no_stored_image(
    tiny_bundle, images, tmp_path, options, from_afar
):
    folders = {"flagged_dir": tmp_path / "store", "state_dir": tmp_path / "state"}
    app = create_app(tiny_bundle, device="cpu", sample_rate=1, **folders, **options)
    # The test client opens no socket. Its URL is the address at which the request arrives.
    here, afar = "http://127.0.0.1", "http://192.0.2.7"
    with TestClient(app, headers=WITH_KEY | {"X-Forwarded-For": "127.0.0.1"}) as client:
        id = client.post(f"{afar}/v1/predict", content=images[0]).json()["id"]
        wait_until(lambda: client.get(f"{here}/v1/flagged/{id}/image").status_code == 200)
        for path in ("?kept_for=any", ".zip?kept_for=any", f"/{id}/image", f"/{id}/preview"):
            reply = client.get(f"{afar}/v1/flagged{path}", headers={"Host": "localhost"})
            assert reply.status_code == from_afar, path
        assert (id in client.get(f"{afar}/v1/overview").text) == (from_afar == 200)
        deleted = client.delete(f"{afar}/v1/flagged?kept_for=any")
        is_kept = client.get(f"{here}/v1/flagged/{id}/image").status_code == 200
    assert (deleted.status_code, is_kept) == (from_afar, from_afar == 403)
    assert ("--open-store" in deleted.text) == is_kept


def test_a_root_path_of_a_slash_does_not_open_the_store(tiny_bundle, tmp_path):
    folders = {"flagged_dir": tmp_path / "store", "state_dir": tmp_path / "state"}
    with TestClient(create_app(tiny_bundle, device="cpu", **folders), root_path="/") as client:
        assert client.get("http://127.0.0.1/v1/flagged").status_code == 200
        assert client.get("http://192.0.2.7/v1/flagged").status_code == 403


@pytest.mark.parametrize(
    ("address", "is_far"),
    [("::1", False), ("::ffff:127.0.0.1", False), ("::ffff:192.0.2.7", True), ("fe80::1%e", True)],
)
def test_the_forms_of_ipv6_are_told_apart(address, is_far):
    assert access._came_over_network({"server": (address, 8000)}) == is_far

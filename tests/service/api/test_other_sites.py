"""What a page elsewhere can do to a server with no key, and who must not be taken for one."""

import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from laplace_serve.models.base.errors import SettingsError
from laplace_serve.service import create_app
from laplace_serve.service.base.settings import load_settings

PUBLIC = {"Host": "vision.example.com"}
CROSS_SITE, UNKNOWN_HOST = "cross_site_request", "unknown_host"


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Sec-Fetch-Site": "cross-site", "Origin": "https://a.example"}, CROSS_SITE),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://127.0.0.1:1"}, CROSS_SITE),
        ({"Origin": "http://a.example"}, CROSS_SITE),
        ({"Origin": "null"}, CROSS_SITE),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}, None),
        ({"Host": "10.0.0.7:80", "Origin": "http://10.0.0.7:80"}, None),
        ({"X-Forwarded-Host": "proxy.example", "Origin": "http://proxy.example"}, None),
        (PUBLIC, UNKNOWN_HOST),
        ({"Host": "localhost.example.:80"}, UNKNOWN_HOST),
        ({"Host": "127.0.0.1.example"}, UNKNOWN_HOST),
        (PUBLIC | {"X-Forwarded-For": "10.0.0.7"}, None),
        (PUBLIC | {"Via": "1.1 proxy", "Connection": "keep-alive"}, None),
        *(({"Host": host}, None) for host in ("LOCALHOST:1", "[::1]:1", "laplace-serve:8000")),
        *(({"Host": host}, None) for host in ("host.docker.internal:1", "a.localhost")),
    ],
)
def test_who_is_refused(server, images, headers, code):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/predict", images[0], headers)
    reply = connection.getresponse()
    error = json.load(reply).get("error", {})
    connection.close()
    assert (reply.status, error.get("code")) == (403 if code else 200, code)
    assert not code or "--allowed-" in error["message"]


def test_probes_and_links_pass(server):
    assert server.client.get("/readyz", headers=PUBLIC).is_success
    assert server.client.get("/review", headers={"Sec-Fetch-Site": "cross-site"}).is_success


def test_the_remedies_work_in_a_mounted_application(tiny_bundle, tmp_path, images):
    allowed = {"allowed_hosts": "Vision.example.com", "allowed_origins": ["https://a.example/"]}
    outer = FastAPI()
    outer.mount("/x", create_app(tiny_bundle, device="cpu", state_dir=tmp_path, **allowed))
    with TestClient(outer) as client:
        statuses = [
            client.post("/x/v1/predict", content=images[0], headers=headers).status_code
            for headers in (
                *({}, PUBLIC, {"Origin": "https://a.example", "Sec-Fetch-Site": "cross-site"}),
                *({"Host": "b.example"}, {"Origin": "https://b.example"}),
            )
        ]
    assert statuses == [200, 200, 200, 403, 403]
    for wrong in ({"allowed_hosts": "https://a.example"}, {"allowed_origins": "a.example"}):
        with pytest.raises(SettingsError, match="must be written like"):
            load_settings(bundle="b", **wrong)


@pytest.fixture
def other_site(server):
    """A blank page, and under /vision a proxy that rewrites Host and adds nothing, as nginx."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            status, headers, body = 200, {"content-type": "text/html"}, b"<body>"
            if self.path.startswith("/vision/"):
                sent = {name: value for name, value in self.headers.items() if name != "Host"}
                content = self.rfile.read(int(self.headers.get("content-length", 0)))
                path = self.path.removeprefix("/vision")
                reply = server.client.request(self.command, path, content=content, headers=sent)
                status, headers, body = reply.status_code, reply.headers, reply.content
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site.server_port
        site.shutdown()


def test_in_a_browser(server, visit, other_site, images):
    file = {"name": "a.png", "mimeType": "image/png", "buffer": images[0]}
    renamed = server.url.replace("127.0.0.1", "rebound.test")
    with visit(SimpleNamespace(url=f"http://proxy.test:{other_site}/vision")) as page:
        with page.expect_response("**/predict") as own:
            page.set_input_files("input[type=file]", file)
        assert own.value.status == 200

        with page.context.browser.new_context() as context:
            page = context.new_page()
            for site in ("127.0.0.1", "other.test"):
                for target in (server.url, f"http://proxy.test:{other_site}/vision"):
                    page.goto(f"http://{site}:{other_site}/")
                    page.set_content(
                        f'<form method=post action="{target}/v1/predict" '
                        "enctype=multipart/form-data><input type=file name=file><button>"
                    )
                    page.set_input_files("input", file)
                    with page.expect_navigation() as posted:
                        page.click("button")
                    assert posted.value.json()["error"]["code"] == CROSS_SITE

            assert page.goto(f"{renamed}/v1/models").status == 403
            page.goto(f"{renamed}/healthz")  # Now the page has the origin of a rebound one.
            as_proxy = {"X-Forwarded-For": "10.0.0.7", "Via": "1.1 a", "Connection": "close"}
            as_proxy["Sec-Fetch-Site"] = "same-origin"
            forged = f"fetch('/v1/models', {{headers: {as_proxy}}}).then((reply) => reply.status)"
            assert page.evaluate(forged) == 403

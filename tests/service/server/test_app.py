"""The application with no server process of ours around it."""

from contextlib import nullcontext

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from laplace_serve.service import create_app
from support.archives import zip_of
from support.server import wait_until

KEY = "a-key-that-is-long-enough"


@pytest.mark.parametrize("with_lifespan", [True, False])
def test_it_answers_under_the_test_client(
    tiny_bundle, tmp_path, images, assert_answers, with_lifespan
):
    client = TestClient(create_app(tiny_bundle, device="cpu", state_dir=tmp_path))
    with client if with_lifespan else nullcontext():
        for image in images[:2]:
            assert_answers(client.post("/v1/predict", files={"file": image}).json(), image)
        assert client.get("/v1/jobs").json() == {"jobs": []}
        assert 'route="/v1/predict",status="200"} 2.0' in client.get("/metrics").text


def test_it_works_mounted_in_a_users_app(tiny_bundle, tmp_path, images, assert_answers):
    outer = FastAPI()
    outer.mount("/vision", create_app(tiny_bundle, device="cpu", state_dir=tmp_path, api_keys=KEY))
    with TestClient(outer) as client:
        assert client.get("/vision/readyz").status_code == 200
        assert isinstance(client.get("/vision/v2").json()["error"], str)
        assert client.post("/vision/v1/predict", content=images[0]).status_code == 401

        client.headers["X-API-Key"] = KEY
        assert_answers(client.post("/vision/v1/predict", content=images[0]).json(), images[0])
        created = client.post("/vision/v1/jobs", content=zip_of([("a.png", images[0])]))
        wait_until(lambda: client.get(created.headers["location"]).json()["state"] == "succeeded")
        for prefix, expected in (("/ml/", "/ml/vision/v1/"), ("//example.com", "/vision/v1/")):
            job = {"content": zip_of([("a.png", images[0])])}
            created = client.post("/vision/v1/jobs", **job, headers={"X-Forwarded-Prefix": prefix})
            assert created.headers["location"].startswith(expected)
        assert client.get("/vision/absent").json()["error"]["code"] == "not_found"
        assert client.get("/vision/docs").status_code == 200
        metrics = client.get("/vision/metrics").text
        assert 'route="/v1/predict",status="200"} 1.0' in metrics
        assert "/vision" not in metrics

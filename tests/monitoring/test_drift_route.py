import numpy as np
import pytest
from scipy import stats

from support.command import run
from support.jobs import ended, numbered, submit
from support.server import running_server
from support.toy import SIZE, png, toy_images

BLANK = png(np.full((SIZE, SIZE, 3), 255, np.uint8))
BOUND = stats.beta.ppf(0.98, 10, 191)  # Of 200 validation images at 5%, the tenth sets the flag.


def send(server, images, **query):
    files = [("files", image) for image in images]
    reply = server.client.post("/v1/predict/batch", files=files, params=query)
    return sum(result["ood_p_value"] <= 0.05 for result in reply.json()["results"])


def drift(server):
    (model,) = server.client.get("/v1/models").json()["models"]
    return server.client.get(f"/v1/models/{model['name']}/drift").json()


def test_the_verdict_follows_live_traffic_and_names_the_source(tiny_bundle):
    with running_server(tiny_bundle) as server:
        assert ended(server, submit(server, numbered([BLANK] * 30)))["progress"]["done"] == 30
        idle = drift(server)
        assert (idle["verdict"], idle["images"], idle["ood_rate"]) == (
            "not_enough_traffic",
            0,
            None,
        )
        assert idle["false_flag_rate_bound"] == pytest.approx(BOUND)

        assert send(server, [BLANK] * 3) == 3
        assert drift(server)["verdict"] == "not_enough_traffic"

        # The caller's own rate must not count.
        flags = send(server, map(png, toy_images(200)[0]), source="dock", false_flag_rate=0.9)
        clean = drift(server)
        assert (clean["verdict"], clean["images"], clean["flags"]) == ("no_drift", 203, flags + 3)

        send(server, [BLANK] * 15, source="gate")
        local = drift(server)
        assert local["verdict"] == "no_drift"
        verdicts = {name: each["verdict"] for name, each in local["sources"].items()}
        assert verdicts == {"dock": "no_drift", "gate": "drift"}

        send(server, [BLANK] * 50)
        assert drift(server)["verdict"] == "drift"
        assert server.client.get("/v1/models/unknown/drift").status_code == 404
        assert server.client.get(f"/v1/models/{idle['model']}/drift?version=0").status_code == 404


def test_the_margins_reach_the_verdict_and_the_gauges(tiny_bundle):
    with running_server(tiny_bundle, "--drift-burst", 30, "--drift-margin", 0.1) as server:
        bound = server.metric("laplace_serve_false_flag_rate_bound")
        assert bound == drift(server)["false_flag_rate_bound"] == pytest.approx(BOUND + 0.1)
        assert server.metric("laplace_serve_drift_burst_images") == 30
        assert send(server, [BLANK] * 60) == 60
        assert drift(server)["verdict"] == "not_enough_traffic"
        send(server, [BLANK] * 240)
        assert drift(server)["verdict"] == "drift"


@pytest.mark.parametrize(("option", "value"), [("--drift-burst", 0.5), ("--drift-margin", 2)])
def test_a_senseless_margin_is_refused(tiny_bundle, option, value):
    assert option in run("serve", tiny_bundle, option, value, succeeds=False).stderr

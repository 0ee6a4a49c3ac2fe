from collections import Counter

import numpy as np
import pytest
from scipy import stats

from laplace_serve.models import Predictor
from support.command import run
from support.jobs import ended, numbered, submit
from support.server import running_server, wait_until
from support.toy import SIZE, png, toy_images

BLANK = png(np.full((SIZE, SIZE, 3), 255, np.uint8))
BOUND = stats.beta.ppf(0.98, 10, 191)  # Of 200 validation images at 5%, the tenth sets the flag.


def send(server, images, **query):
    files = [("files", image) for image in images]
    reply = server.client.post("/v1/predict/batch", files=files, params=query)
    return sum(result["ood_p_value"] <= 0.05 for result in reply.json()["results"])


def drift(server, **query):
    (model,) = server.client.get("/v1/models").json()["models"]
    return server.client.get(f"/v1/models/{model['name']}/drift", params=query).json()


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

        send(server, [BLANK] * 9, source="gate")  # Enough for its flags, and too few for the guard.
        local = drift(server)
        assert (local["verdict"], local["guard"]) == ("no_drift", "trusted")
        verdicts = {name: each["verdict"] for name, each in local["sources"].items()}
        assert verdicts == {"dock": "no_drift", "gate": "drift"}

        send(server, [BLANK] * 50)
        assert drift(server)["verdict"] == "drift"
        assert server.client.get("/v1/models/unknown/drift").status_code == 404
        assert server.client.get(f"/v1/models/{idle['model']}/drift?version=0").status_code == 404


@pytest.fixture(scope="module")
def fogged(tiny_bundle):
    """A server, and the bundle's own answers to what each source sent it."""
    predictor, pictures = Predictor.load(tiny_bundle, device="cpu"), toy_images(100)[0]
    streams = {"dock": pictures, "gate": pictures // 8, "yard": pictures[:29] // 8}
    with running_server(tiny_bundle) as server:
        # Rates under and over the bundle's, which must change no count.
        for (source, images), rate in zip(streams.items(), (0.9, 0.005, 0.05), strict=True):
            send(server, map(png, images), source=source, false_flag_rate=rate)
        answers = {source: predictor.predict_batch(images) for source, images in streams.items()}
        yield server, predictor.manifest.accuracy_estimator, answers


def test_each_source_has_its_reasons_and_its_estimate(fogged):
    server, estimator, answers = fogged
    report = drift(server)
    everything = [each for results in answers.values() for each in results]
    by_source = [(report["sources"][source], results) for source, results in answers.items()]
    for judged, results in [(report, everything), *by_source]:
        reasons = Counter(reason for each in results for reason in each["ood_reasons"])
        assert judged["ood_reasons"] == reasons
        squares = sum(each["confidence"] ** 2 for each in results)
        estimate = estimator.estimate(
            len(results), squares, Counter(r["class_index"] for r in results)
        )
        assert judged["estimated_accuracy"] == (estimate and pytest.approx(estimate, abs=1e-4))
    dock, gate, yard = (judged for judged, _ in by_source)
    assert gate["ood_reasons"]["darker"] > 90
    assert gate["estimated_accuracy"]["value"] + 0.2 < dock["estimated_accuracy"]["low"]
    assert yard["estimated_accuracy"] is None


def test_the_window_is_chosen_in_seconds_or_with_a_unit(fogged):
    server = fogged[0]
    wait_until(lambda: drift(server, window=1)["images"] == 0)
    assert drift(server, window=1)["estimated_accuracy"] is None
    usual = drift(server)
    for window, seconds in {
        "": 300,
        900: 900,
        "90s": 90,
        "15m": 900,
        "1.5h": 5400,
        "1d": 86400,
        "7d": 604800,
    }.items():
        assert drift(server, window=window) == usual | {"window_seconds": seconds}


@pytest.mark.parametrize(
    "window",
    ["0", "-5", "604801", "169h", "8d", "1w", "h", "nan", "9" * 5000],
    ids=lambda text: text[:5],
)
def test_a_bad_window_is_refused_with_what_is_allowed(fogged, window):
    error = drift(fogged[0], window=window)["error"]
    assert error["code"] == "invalid_request"
    assert "one week" in error["message"]


def test_the_margins_reach_the_verdict_and_the_gauges(tiny_bundle):
    with running_server(tiny_bundle, "--drift-burst", 30, "--drift-margin", 0.1) as server:
        bound = server.metric("laplace_serve_false_flag_rate_bound")
        assert bound == drift(server)["false_flag_rate_bound"] == pytest.approx(BOUND + 0.1)
        assert server.metric("laplace_serve_drift_burst_images") == 30
        assert send(server, [BLANK] * 60) == 60
        assert drift(server)["verdict"] == "not_enough_traffic"
        send(server, [BLANK] * 240)
        assert drift(server)["verdict"] == "drift"
        assert drift(server)["estimated_accuracy"] is None  # Ten runs are too few.


@pytest.mark.parametrize(("option", "value"), [("--drift-burst", 0.5), ("--drift-margin", 2)])
def test_a_senseless_margin_is_refused(tiny_bundle, option, value):
    assert option in run("serve", tiny_bundle, option, value, succeeds=False).stderr

"""No Grafana runs here. Its part, putting values in place of variables, is done by `expand`."""

import json
import math
import re
import runpy
import shutil
import time
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from laplace_serve.models.bundle.bundle import read_bundle
from laplace_serve.models.bundle.repository import release
from support.archives import zip_of
from support.prometheus import SHIPPED, program, running_prometheus
from support.repository import write_version
from support.server import running_server, wait_until
from support.toy import SIZE, fit_toy, png, toy_images

GRAFANA = SHIPPED.parent / "grafana"
COMMITTED = (GRAFANA / "dashboards" / "laplace-serve.json").read_text()
DASHBOARD = json.loads(COMMITTED)
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
MODEL, LOOKALIKE, DARKENED = "toy.v1", "toy-v1", "darkened"
KEY = "a-key-for-the-dashboard-test"


def expand(expression, version=".*"):
    values = {"$model": MODEL, "$version": version, "$__rate_interval": "5m"}
    return re.sub(r"\$\w+", lambda variable: values[variable[0]], expression)


def shown(prometheus, title, target=0, version=".*"):
    return prometheus.values(expand(PANELS[title]["targets"][target]["expr"], version))


def send(server, images, model=MODEL, **query):
    files = [("files", image) for image in images]
    reply = server.client.post(f"/v1/models/{model}/predict/batch", files=files, params=query)
    return reply.json()["results"]


def firing(prometheus):
    alerts = prometheus.query('ALERTS{alertstate="firing"}')
    return {(labels["alertname"], labels["model"], labels.get("source")) for labels, _ in alerts}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Two replicas that got clean traffic for one model, and drifting traffic for the others."""
    program("prometheus")
    folder = tmp_path_factory.mktemp("stack")
    bundle = fit_toy(folder, max_error=0.25)
    manifest = read_bundle(shutil.copytree(bundle, folder / "models" / MODEL / "1")).manifest
    write_version(bundle, folder / "models" / LOOKALIKE / "1", 1)
    write_version(bundle, folder / "models" / DARKENED / "1", 2)
    write_version(bundle, folder / "candidate", 3)
    release(folder / "candidate", folder / "models" / MODEL, share=0)
    with ExitStack() as running:
        options = folder / "models", "--sample-rate", 1, "--flagged-dir"
        replicas = [
            running.enter_context(
                running_server(*options, folder / store, env={"LAPLACE_SERVE_API_KEYS": KEY})
            )
            for store in ("first-store", "second-store")
        ]
        for replica in replicas:
            replica.client.headers["X-API-Key"] = KEY
            # This starts the source's series at 0, for rate(). Those of the others start later.
            send(replica, [b"not an image"], source="dock")
        prometheus = running.enter_context(running_prometheus(folder, replicas, KEY))
        wait_until(lambda: prometheus.values("up") == [1, 1])

        results, correct = [], []
        blank = png(np.full((SIZE, SIZE, 3), 255, np.uint8))
        for seed, (replica, count) in enumerate(zip(replicas, (150, 90), strict=True)):
            images, labels = toy_images(count, seed)
            answers = send(replica, map(png, images), source="dock")
            pairs = list(zip(answers, labels.tolist(), strict=True))
            feedback = [{"id": each["id"], "class_index": label} for each, label in pairs]
            replica.client.post("/v1/feedback", json=feedback).raise_for_status()
            correct += [each["class_index"] == label for each, label in pairs]
            results += answers
            send(replica, [b"not an image"])
            replica.client.post(f"/v1/models/{MODEL}/predict", content=b"not an image")
            # Too few to alert on one replica alone.
            send(replica, [blank] * 5, LOOKALIKE, source="gate")
            send(replica, map(png, images[:60] // 8), DARKENED, source="yard")
        archive = zip_of((f"{number}.png", blank) for number in range(60))
        replicas[0].client.post(f"/v1/jobs?model={MODEL}", content=archive).raise_for_status()

        wait_until(lambda: prometheus.values("sum(laplace_serve_predictions_total)") == [430])
        # Until both replicas' last scrapes have gone through the rules, and the `for` time is over.
        settled = time.time() + 4
        wait_until(lambda: prometheus.values(f"timestamp(ALERTS) > {settled}"))
        yield SimpleNamespace(
            prometheus=prometheus,
            version=manifest.version,
            estimator=manifest.accuracy_estimator,
            replicas=replicas,
            results=results,
            correct=correct,
        )


# The SDK deprecates the classic format, which is the one that older Grafanas read too.
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2:DeprecationWarning")
def test_the_committed_dashboard_is_what_the_script_builds():
    assert runpy.run_path(str(GRAFANA / "build_dashboard.py"))["build"]() == COMMITTED


def test_no_panel_shows_the_lack_of_data_in_a_colour_of_health():
    """Grafana gives the text for no value the colour of the first threshold."""
    steps = {
        title: panel["fieldConfig"]["defaults"]["thresholds"]["steps"]
        for title, panel in PANELS.items()
        if panel["type"] in ("stat", "gauge", "bargauge")
    }
    assert {each[0]["color"] for each in steps.values()} == {"text"}
    judged = [(step["value"], step["color"]) for step in steps["Drift alerts firing"][1:]]
    assert judged == [(0, "green"), (1, "red")]


def test_every_query_uses_the_provisioned_data_source():
    file = GRAFANA / "provisioning" / "datasources" / "prometheus.yml"
    (source,) = yaml.safe_load(file.read_text())["datasources"]
    queries = [target for panel in PANELS.values() for target in panel["targets"]]
    used = [each["datasource"] for each in (*queries, *DASHBOARD["templating"]["list"])]
    assert {(each["type"], each["uid"]) for each in used} == {(source["type"], source["uid"])}


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_returns_numbers(stack, title):
    for target in range(len(PANELS[title]["targets"])):
        for version in (".*", stack.version):
            values = shown(stack.prometheus, title, target, version)
            assert values
            assert all(map(math.isfinite, values))


def test_the_variables_list_the_models_and_one_model_s_versions(stack):
    listed = {}
    for variable in DASHBOARD["templating"]["list"]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found = stack.prometheus.get(f"label/{label}/values", **{"match[]": expand(series)})
        listed[variable["name"]] = set(found)
    assert listed == {"model": {MODEL, LOOKALIKE, DARKENED}, "version": {stack.version}}


def test_the_first_panel_shows_the_live_traffic_of_both_replicas(stack):
    title = next(iter(PANELS))
    (rate,), (limit,), (expected,) = (shown(stack.prometheus, title, each) for each in range(3))
    assert rate == sum(each["ood"] for each in stack.results) / 240 > 0
    assert expected == 0.05
    assert max(rate, expected) < limit < 0.2


def test_the_candidates_figures_add_up_over_replicas(stack):
    accuracy = sum(stack.correct) / len(stack.correct)
    values = shown(stack.prometheus, "Candidate's accuracy and calibration", 0, ".*")
    assert values == pytest.approx([accuracy] * 2)


def test_the_heat_maps_have_ten_rows(stack):
    assert [len(shown(stack.prometheus, each)) for each in ("OOD p-values", "Confidence")] == [
        10
    ] * 2


def test_live_accuracy_adds_up_over_replicas(stack):
    # increase() stretches each replica's counts by a slightly different factor.
    accuracy = shown(stack.prometheus, "Accuracy and confidence")
    assert accuracy == [pytest.approx(np.mean(stack.correct), abs=0.02)]
    on_sample = shown(stack.prometheus, "Accuracy on the random sample")
    assert on_sample == [pytest.approx(np.mean(stack.correct))]


def test_the_estimate_and_its_interval_add_up_over_replicas(stack):
    squares = sum(r["confidence"] ** 2 for r in stack.results)
    expected = stack.estimator.estimate(
        240, squares, Counter(r["class_index"] for r in stack.results)
    )
    lines = [shown(stack.prometheus, "Estimated accuracy", target)[0] for target in range(5)]
    assert lines[:3] == pytest.approx([expected[name] for name in ("value", "low", "high")])
    assert lines[3:] == [pytest.approx(np.mean(stack.correct), abs=0.02), stack.estimator.accuracy]
    assert shown(stack.prometheus, "Estimated accuracy by source") == pytest.approx(lines[:1])


def test_the_review_rate_and_the_reasons_are_shares_of_live_images(stack):
    reviews = np.mean([each["decision"] == "review" for each in stack.results])
    for target in (0, 1):
        assert shown(stack.prometheus, "Review rate", target) == [pytest.approx(reviews, abs=0.02)]
    reasons = np.mean([len(each["ood_reasons"]) for each in stack.results])
    assert sum(shown(stack.prometheus, "Reasons by source")) == pytest.approx(reasons, rel=0.3)


def test_the_accuracy_alert_says_how_far_it_fell_and_where(stack):
    alerts = {
        each["labels"]["alertname"]: each for each in stack.prometheus.get("alerts")["alerts"]
    }
    summary = alerts["LaplaceServeSourceAccuracyDrop"]["annotations"]["summary"]
    words = r"The accuracy of darkened has fallen from (\d+)% to about (\d+)% on yard\."
    before, now = (int(each) / 100 for each in re.fullmatch(words, summary).groups())
    estimate = stack.prometheus.values(
        'scope:laplace_serve_estimated_accuracy:value5m{source="yard"}'
    )
    assert [before, now] == pytest.approx([stack.estimator.accuracy, *estimate], abs=0.0051)


def test_only_the_drifting_model_and_source_fire(stack):
    assert firing(stack.prometheus) == {
        ("LaplaceServeDrift", LOOKALIKE, None),
        ("LaplaceServeSourceDrift", LOOKALIKE, "gate"),
        ("LaplaceServeDrift", DARKENED, None),
        ("LaplaceServeSourceDrift", DARKENED, "yard"),
        ("LaplaceServeAccuracyDrop", DARKENED, None),
        ("LaplaceServeSourceAccuracyDrop", DARKENED, "yard"),
    }
    assert shown(stack.prometheus, "Drift alerts firing") == [0]
    expression = PANELS["Drift alerts firing"]["targets"][0]["expr"].replace("$model", LOOKALIKE)
    assert stack.prometheus.values(expand(expression)) == [2]


def test_the_guard_s_panel_and_alert_agree_with_each_replica_s_verdict(stack):
    expression = PANELS["Guard by source"]["targets"][0]["expr"].replace("$model", DARKENED)
    states = {
        each.get("source"): state for each, state in stack.prometheus.query(expand(expression))
    }
    assert states == {None: 0, "other": 0, "dock": 0, "gate": 0, "yard": 1}
    assert set(shown(stack.prometheus, "Guard by source")) == {0}
    for replica in stack.replicas:
        yard = replica.client.get(f"/v1/models/{DARKENED}/drift").json()["sources"]["yard"]
        assert (yard["guard"], yard["verdict"]) == ("source_changed", "drift")
    reviews = shown(stack.prometheus, "Reviews by reason")
    assert sum(reviews) == pytest.approx(shown(stack.prometheus, "Review rate")[0], abs=0.02)


def test_the_rules_read_only_metrics_that_the_server_has(stack):
    read = set(re.findall(r"(?<!:)laplace_serve_\w+", (SHIPPED / "rules.yml").read_text()))
    assert read - set(stack.prometheus.get("label/__name__/values")) == set()
    groups = stack.prometheus.get("rules")["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}

"""What /metrics says about the traffic that a real server was sent."""

import base64
import os
import shutil
import subprocess
import time
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.openmetrics import parser as open_parser
from prometheus_client.parser import text_string_to_metric_families

from laplace_serve.models.base.errors import SettingsError
from laplace_serve.models.bundle.bundle import read_bundle, write_bundle
from laplace_serve.service.base.settings import load_settings
from laplace_serve.service.monitoring.metrics import OTHER_CLASSES, class_labels
from support import jobs
from support.repository import write_version
from support.server import running_server, wait_until
from support.tensors import LENGTH, files_message
from support.toy import png, toy_images

HOSTILE = 'a"b\\n} 1 # <i>\u2028é'


class Scrape(dict):
    """Values by name and labels. One scrape minus another gives the rises."""

    @classmethod
    def of(cls, server):
        families = text_string_to_metric_families(server.client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        scrape = cls(
            ((each.name.removeprefix("laplace_serve_"), frozenset(each.labels.items())), each.value)
            for each in samples
        )
        assert len(scrape) == len(samples), "A series is there twice."
        return scrape

    def __sub__(self, earlier):
        rises = ((key, value - earlier.get(key, 0)) for key, value in self.items())
        return Scrape((key, rise) for key, rise in rises if rise)

    def by(self, name, label, **wanted):
        sums = Counter()
        for (found, labels), value in self.items():
            if found == name and wanted.items() <= labels:
                sums[dict(labels).get(label)] += value
        return dict(sums)

    def sum(self, name, **wanted):
        return sum(self.by(name, None, **wanted).values())


@pytest.fixture(scope="module")
def served(tiny_bundle, tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    options = ("--sources", f"gate, 7,{HOSTILE}", "--state-dir", state)
    with running_server(tiny_bundle, *options) as server:
        yield server
        assert "Traceback" not in server.output()


@pytest.fixture(scope="module")
def mixed():
    """Ordinary images, and some that are flagged."""
    pictures = toy_images(40, seed=5)[0]
    return [png(each) for each in [*pictures, *(pictures[:8] // 8)]]


def predict(server, image, **query):
    return server.client.post("/v1/predict", content=image, params=query)


def predict_batch(server, images, **query):
    files = [("files", image) for image in images]
    reply = server.client.post("/v1/predict/batch", files=files, params=query)
    return reply.raise_for_status().json()["results"]


def test_counters_and_histograms_agree_with_the_answers(served, mixed, predictor):
    before = Scrape.of(served)
    results = predict_batch(served, mixed, source="gate", false_flag_rate=0.9)
    rise = Scrape.of(served) - before

    flags = sum(each["ood_p_value"] <= predictor.false_flag_rate for each in results)
    assert 0 < flags < sum(each["ood"] for each in results)
    assert rise.by("predictions_total", "source", traffic="live") == {"gate": len(mixed)}
    assert rise.by("ood_flags_total", "source", traffic="live") == {"gate": flags}
    reasons = Counter(name for r in predictor.predict_batch(mixed) for name in r["ood_reasons"])
    assert rise.by("ood_reasons_total", "reason", source="gate") == reasons
    squares = pytest.approx(sum(each["confidence"] ** 2 for each in results))
    assert rise.by("squared_confidence_total", "source") == {"gate": squares}
    assert before.by("decisions_total", "decision") == {}  # This bundle has no --max-error.
    assert rise.by("predicted_classes_total", "class_name") == Counter(r["label"] for r in results)
    assert rise.sum("batch_size_sum") == len(mixed)
    for name, values in {
        "confidence": [each["confidence"] for each in results],
        "ood_p_value": [each["ood_p_value"] for each in results],
        "prediction_set_size": [len(each["prediction_set"]) for each in results],
    }.items():
        assert rise.sum(f"{name}_sum") == pytest.approx(sum(values))
        for edge in before.by(f"{name}_bucket", "le"):
            assert rise.sum(f"{name}_bucket", le=edge) == sum(v <= float(edge) for v in values)
    assert {"0.01", "0.05"} < before.by("ood_p_value_bucket", "le").keys()


def test_gauges_describe_the_model_and_the_queue(served, predictor):
    now, version = Scrape.of(served), {"model": predictor.name, "version": predictor.version}
    assert now.sum("false_flag_rate", **version) == predictor.false_flag_rate
    assert now.sum("calibration_images", **version) == 200
    constants = dict(predictor.manifest.accuracy_estimator)
    for index, share in enumerate(constants.pop("class_shares")):
        assert now.sum("accuracy_estimator_class_share", class_index=str(index), **version) == share
    for name, value in constants.items():
        assert now.sum(f"accuracy_estimator_{name}", **version) == value
    assert now.sum("model_info", **version, engine="onnxruntime", device="cpu", role="serving") == 1
    assert (now.sum("queue_limit_images"), now.sum("queue_limit_bytes")) == (1024, 512 * 2**20)


def test_a_job_never_counts_as_live(served, mixed):
    before = Scrape.of(served)
    job = jobs.submit(served, jobs.numbered([*mixed, b"broken"]), source="gate")
    assert jobs.ended(served, job)["state"] == "succeeded"
    rise = Scrape.of(served) - before

    flags = sum(each.get("ood", 0) for each in jobs.results(served, job))
    assert rise.by("predictions_total", "traffic") == {"job": len(mixed)}
    assert rise.by("ood_flags_total", "traffic") == {"job": flags}
    assert rise.by("jobs", "state") == {"succeeded": 1}
    by_version = {name for name, labels in rise if "version" in dict(labels)}
    others = {name for name in by_version if not name.startswith("batch_size")}
    assert others == {"predictions_total", "ood_flags_total"}


def test_a_source_may_be_named_wherever_options_go(served, images, predictor):
    image, post = images[0], served.client.post
    text = base64.b64encode(image).decode()
    head, tensor = files_message([image], parameters={"source": HOSTILE})
    length = {LENGTH: str(len(head))}
    before = Scrape.of(served)
    for reply in (
        predict(served, image, source=HOSTILE),
        post("/v1/predict?source=gate", files={"file": image}, data={"source": HOSTILE}),
        post("/v1/predict/batch", json={"images": [text], "source": f" {HOSTILE} "}),
        post(f"/v2/models/{predictor.name}/infer", content=head + tensor, headers=length),
        post("/v1/predict", json={"image": text, "source": 7}),
        predict(served, image, source="Gate"),
        predict(served, image, resource="a gateway's own"),
    ):
        assert reply.status_code == 200, reply.text
    counts = (Scrape.of(served) - before).by("predictions_total", "source")
    assert counts == {HOSTILE: 4, "7": 1, "other": 1, "": 1}


@pytest.mark.parametrize("source", ["x" * 65, "two\nlines", "\0", ["gate"], True, 1.5])
def test_a_source_that_is_no_name_is_refused(served, images, source):
    body = {"image": base64.b64encode(images[0]).decode(), "source": source}
    reply = served.client.post("/v1/predict", json=body)
    assert reply.status_code == 422
    assert "at most 64 characters" in reply.json()["error"]["message"]


def test_the_list_of_sources_is_read_from_the_environment_and_checked(monkeypatch):
    monkeypatch.setenv("LAPLACE_SERVE_SOURCES", "gate , dock 2,")
    assert load_settings(bundle="b").sources == ("gate", "dock 2")
    with pytest.raises(SettingsError, match=r"--sources.*at most 64"):
        load_settings(bundle="b", sources="gate," + "x" * 65)


def test_with_no_list_the_first_sources_get_both_counters(tiny_bundle, images):
    longest = "😀" * 64
    with running_server(tiny_bundle, "--max-sources", 2) as server:
        assert predict(server, images[0], source="refused", top_k=-1).status_code == 422
        for source in ("other", longest, "b", "c", "d", longest):
            server.client.post("/v1/predict", files={"file": images[0]}, data={"source": source})
        now = Scrape.of(server)
    assert now.by("predictions_total", "source") == {"": 0, longest: 2, "b": 1, "other": 3}
    assert now.by("ood_flags_total", "source").keys() == {"", longest, "b", "other"}


def test_replicas_have_the_same_series_from_the_start_whatever_they_see(
    tiny_bundle, tmp_path, mixed
):
    bundle = read_bundle(tiny_bundle)
    manifest = bundle.manifest.model_copy(update={"classes": (OTHER_CLASSES, HOSTILE, HOSTILE)})
    write_bundle(replace(bundle, manifest=manifest), tmp_path / "odd")
    options = (tmp_path / "odd", "--sources", "a,b", "--max-class-series", 2, "--max-jobs", 0)
    with running_server(*options) as one, running_server(*options) as two:
        fresh = Scrape.of(one)
        for server, order in ((one, "abcd"), (two, "dcba")):
            for source in order:
                results = predict_batch(server, sorted(mixed, reverse=server is two), source=source)
        first, second = Scrape.of(one), Scrape.of(two)
    assert first.keys() == second.keys() == fresh.keys()
    count = Counter(each["class_index"] for each in results * 4)
    assert len(count) == 3
    for now in (first, second):
        assert now.by("predictions_total", "source") == {"": 0, "a": 48, "b": 48, "other": 96}
        assert now.by("predicted_classes_total", "class_name") == {
            f"{OTHER_CLASSES} #0": count[0],
            f"{HOSTILE} #1": count[1],
            OTHER_CLASSES: count[2],
        }


@given(st.lists(st.sampled_from(["a", "a #0", "a #1", "a #1 #1", "", "#0", "#1", OTHER_CLASSES])))
def test_no_two_classes_share_a_label(classes):
    labels = class_labels(classes)
    assert len({*labels, OTHER_CLASSES, ""}) == len(classes) + 2
    plain = {name for name in classes if classes.count(name) == 1} - {OTHER_CLASSES, ""}
    assert all(label == name for name, label in zip(classes, labels, strict=True) if name in plain)


def test_requests_count_by_template_and_code_and_probes_do_not(served, images, predictor):
    before = Scrape.of(served)
    for number in range(3):
        served.client.get(f"/absent/{number}")
        served.client.post(f"/v1/models/absent{number}/predict", content=images[0])
        served.client.post(f"/v2/models/{predictor.name}/versions/{number}/infer", content=b"{}")
    for probe in ("/healthz", "/readyz", "/v2/health/ready", f"/v2/models/{predictor.name}/ready"):
        served.client.get(probe).raise_for_status()
    served.client.get("/v1/predict")
    predict(served, b"broken")
    predict_batch(served, [images[0], b"broken", b"broken"])
    now = Scrape.of(served)
    rise = now - before

    assert rise.by("requests_total", "route", status="404") == {
        "unmatched": 3,
        "/v1/models/{name}/predict": 3,
        "/v2/models/{name}/versions/{version}/infer": 3,
    }
    assert rise.by("requests_total", "status") == {"404": 9, "405": 1, "422": 1, "200": 1}
    errors = {"not_found": 3, "model_not_found": 6, "method_not_allowed": 1, "invalid_image": 1}
    assert rise.by("errors_total", "code") == errors
    assert rise.by("image_errors_total", "code") == {"invalid_image": 3}
    assert {name for name, _ in now.keys() - before.keys()} <= {"requests_total"}
    assert "absent" not in str(now)


def test_a_refused_key_counts_also_where_a_page_asks_for_one(tiny_bundle, images):
    env = {"LAPLACE_SERVE_API_KEYS": "a-key-for-this-test-only"}
    with running_server(tiny_bundle, "--open-metrics", env=env) as server:
        before = Scrape.of(server)
        predict(server, images[0], source="stranger")
        server.client.get("/", headers={"Accept": "text/html"})
        now = Scrape.of(server)
    assert (now - before).by("errors_total", "code") == {"unauthorized": 2}
    assert "stranger" not in str(now)


def test_waiting_shows_in_its_own_stage_and_a_full_queue_in_the_errors(start_gated, images):
    with start_gated("--max-queue-images", 2) as gated:
        server, before = gated.server, Scrape.of(gated.server)
        with gated.stalled(images[0]) as first:
            second = gated.send(images[1])
            gated.wait_for_queue(2)
            began = time.monotonic()
            for _ in range(50):  # Together they take far longer than any stage does by itself.
                assert predict(server, images[2]).status_code == 429
            held = time.monotonic() - began
        assert gated.reply(first)[0] == gated.reply(second)[0] == 200
        now = Scrape.of(server)
    assert (now - before).by("errors_total", "code") == {"overloaded": 50}
    assert now.keys() == before.keys()
    assert set(now.by("stage_duration_seconds_count", "stage").values()) == {2}
    seconds = now.by("stage_duration_seconds_sum", "stage")
    # One image was held in the engine and one before it. The second's decoding may overlap that.
    assert seconds["inference"] >= held
    assert seconds["queue"] + seconds["decode"] >= held
    assert 0 < seconds["decode"] <= seconds["total"] - seconds["queue"] - seconds["inference"]


def test_images_past_their_deadline_are_errors(start_gated, images):
    with start_gated("--request-timeout", 1) as gated, gated.stalled(images[0]) as first:
        assert gated.reply(first)[0] == 504
        now = Scrape.of(gated.server)
    assert now.sum("image_errors_total", code="deadline_exceeded") == 1
    assert now.sum("errors_total", code="deadline_exceeded") == 1
    assert now.sum("requests_total", route="/v1/predict", status="504") == 1


def test_series_stay_bounded_over_versions_and_say_which_are_loaded(tiny_bundle, tmp_path, images):
    versions = [write_version(tiny_bundle, tmp_path / f"toy/v{n}", n) for n in range(13)]
    with running_server(tmp_path, "--max-pinned-versions", 1, "--poll-interval", 0.1) as server:
        for version in versions:
            predict(server, images[0], version=version, source="gate").raise_for_status()
        now = Scrape.of(server)
        assert {dict(labels).get("version") for _, labels in now} == {None, *versions[3:]}
        assert now.by("model_info", "version", role="pinned") == {versions[-2]: 1}
        assert now.by("model_info", "version", role="serving") == {versions[-1]: 1}
        assert now.sum("model_info") == 2

        new = write_version(tiny_bundle, tmp_path / "toy/v13", 13)
        wait_until(lambda: server.metric("laplace_serve_model_info", version=new))
        assert Scrape.of(server).by("ood_flags_total", "source", version=new)["gate"] == 0


def test_promtool_and_a_strict_openmetrics_parser_accept_a_scrape(served, mixed):
    if not shutil.which("promtool"):
        lack = pytest.fail if os.environ.get("CI") else pytest.skip
        lack("needs promtool, from Debian's prometheus package")
    predict_batch(served, [*mixed, b"broken"], source=HOSTILE)
    text = served.client.get("/metrics").content
    check = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert (check.returncode, check.stdout + check.stderr) == (0, b"")

    reply = served.client.get("/metrics", headers={"Accept": "application/openmetrics-text"})
    families = {each.name: each for each in open_parser.text_string_to_metric_families(reply.text)}
    assert HOSTILE in {s.labels["source"] for s in families["laplace_serve_predictions"].samples}

"""What the release offered beside HTTP is still there. More may be added."""

import json

import pytest

from support import surface
from support.release import assert_holds, evaluation, recorded, score_file
from support.surface import assert_kept, key_facts

SURFACE = recorded("surface")


def test_python_names_and_arguments():
    assert_kept(surface.python_facts(), SURFACE["python"])


def test_commands_flags_and_choices():
    assert_kept(surface.command_facts(), SURFACE["commands"])


def test_environment_variables(tmp_path):
    named = surface.variables_at_fault(SURFACE["variables"], tmp_path)
    assert named >= set(SURFACE["checked variables"]), f"serve named only {sorted(named)}"


def test_alerts_and_recording_rules():
    assert_kept(surface.rule_facts(), SURFACE["rules"])


def test_result_files(stored, tmp_path):
    released = recorded("answers")["scored"]
    files = {suffix: score_file(stored, tmp_path / f"results.{suffix}") for suffix in released}
    assert_kept(key_facts(files), SURFACE["result files"])
    assert_holds(files, released)


def test_metrics_json(stored):
    released = json.loads((stored / "review/metrics.json").read_text())
    metrics = evaluation(stored)
    assert_kept(key_facts(metrics), key_facts(released))
    for section in ("passed", "methods", "flag", "sets", "classes", "scale"):
        assert_holds(metrics[section], released[section], section)


@pytest.mark.parametrize(
    ("released", "demand"),
    [
        ("fit", "fit --new"),
        ("score", "score argument 2"),
        ("laplace_serve.models.Predictor.load", "laplace_serve.models.Predictor.load new"),
        ("GET /v1/jobs", "GET /v1/jobs query:new"),
        ("POST /a takes application/json", "POST /a takes application/json $.new"),
        ("POST /a takes application/json $.all", "POST /a takes application/json $.all[].new"),
    ],
)
def test_only_what_is_new_may_require_more(released, demand):
    facts = ["other", released, demand + surface.REQUIRED]
    assert_kept(facts, ["other"])
    with pytest.raises(AssertionError, match="did not ask for"):
        assert_kept(facts, [released])

"""What the latest release offered beside HTTP is still there. More may be added."""

import json

import pytest

from support import surface
from support.release import LATEST, RELEASES, assert_holds, evaluation, recorded, score_file
from support.surface import assert_kept, key_facts

SURFACE = recorded("surface", LATEST)


def test_python_names_and_arguments():
    assert_kept(surface.python_facts(), SURFACE["python"])


def test_commands_flags_and_choices():
    assert_kept(surface.command_facts(), SURFACE["commands"])


def test_environment_variables(tmp_path):
    # An unknown variable is named alone, so those that may have gone are left out.
    stepped = set().union(*surface.upgrade_steps())
    named = surface.variables_at_fault(set(SURFACE["variables"]) - stepped, tmp_path)
    assert named >= set(SURFACE["checked variables"]) - stepped, f"serve named only {sorted(named)}"


def test_alerts_and_recording_rules():
    assert_kept(surface.rule_facts(), SURFACE["rules"])


@pytest.mark.parametrize("release", RELEASES)
def test_result_files(stored, release, tmp_path):
    released = recorded("answers", release)["scored"]
    files = {suffix: score_file(stored[release], tmp_path / f"a.{suffix}") for suffix in released}
    assert_holds(files, released)
    if release == LATEST:
        assert_kept(key_facts(files), SURFACE["result files"])


@pytest.mark.parametrize("release", RELEASES)
def test_metrics_json(stored, release):
    released = json.loads((stored[release] / "review/metrics.json").read_text())
    metrics = evaluation(stored[release])
    assert_kept(key_facts(metrics), key_facts(released))
    if reasons := released["flag"].get("reasons"):  # This one is now also given beside others.
        assert metrics["flag"]["reasons"]["unfamiliar_content"] >= reasons.pop("unfamiliar_content")
    for section in ("passed", "methods", "flag", "sets", "classes", "scale"):
        assert_holds(metrics[section], released[section], section)

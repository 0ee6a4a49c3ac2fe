import json

import numpy as np
import pytest

from support.command import flags, run
from support.toy import fit_toy, toy_images

LENIENT = {"min_accuracy": 0.5, "max_ece": 0.5, "max_nll": 3, "max_brier": 1, "min_coverage": 0.5}
LENIENT |= {"max_false_flag_rate": 0.5, "min_auroc": 0.2, "max_far_confidence": 1}


@pytest.fixture
def command(tiny_bundle, tmp_path):
    images, labels = toy_images(150, seed=5)
    np.savez(tmp_path / "test.npz", images=images, labels=labels)
    data = tmp_path / "test.npz"
    return "evaluate", tiny_bundle, "--data", data, "--ood", f"[b]={data}", "--out", tmp_path


def test_gates_that_are_met_exit_with_zero(command):
    printed = run(*command, *flags(LENIENT)).stdout
    assert printed.count("Passed --") == len(LENIENT)
    assert "Temperature scaling" in printed
    assert "\n[b] " in printed


def test_missed_gates_exit_with_three_after_writing_both_files(command, tmp_path):
    strict = {name: int(name.startswith("min")) for name in LENIENT}
    done = run(*command, *flags(strict), succeeds=False)
    assert done.returncode == 3
    assert done.stdout.count("MISSED --") == len(strict)
    assert json.loads((tmp_path / "metrics.json").read_text())["passed"] is False
    assert "0 of 8 gates passed" in (tmp_path / "report.html").read_text("utf-8")


def test_the_promise_of_the_decision_is_printed_and_gated(command, tmp_path):
    bundle = fit_toy(tmp_path / "deciding", max_error=0.25)
    done = run("evaluate", bundle, *command[2:], "--max-error", 0, succeeds=False)
    assert done.returncode == 3
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    errors, accepted = (metrics["decision"][key]["value"] for key in ("errors", "accepted"))
    assert f"MISSED --max-error 0: error rate among accepted images is {errors:.4g}" in done.stdout
    assert f"estimated at about {metrics['estimated_accuracy']['value']:.0%}" in done.stdout
    rows = {words[0]: words for line in done.stdout.splitlines() if (words := line.split())}
    assert rows["[b]"][2] == f"{accepted:.1%}"
    assert rows["underexposed"][-1] == "darker"


def test_what_got_worse_is_printed_first_and_exits_with_three(command, tiny_bundle, tmp_path):
    eager = fit_toy(tmp_path / "eager", false_flag_rate=0.4)
    options = "--baseline", tiny_bundle, "--no-worse"
    done = run("evaluate", eager, *command[2:], *options, succeeds=False)
    assert done.returncode == 3
    assert "false-flag rate rose from" in done.stdout.splitlines()[0]
    assert "\nMISSED --no-worse: " in done.stdout


@pytest.mark.parametrize(("option", "cause"), [("pets", "NAME=DATA"), ("[b]=more", "own name")])
def test_a_wrong_ood_option_is_an_error_and_no_missed_gate(command, option, cause):
    done = run(*command, "--ood", option, succeeds=False)
    assert done.returncode == 1
    assert cause in done.stderr

import json

import numpy as np
import pytest

from support.command import flags, run
from support.toy import toy_images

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


@pytest.mark.parametrize(("option", "cause"), [("pets", "NAME=DATA"), ("[b]=more", "own name")])
def test_a_wrong_ood_option_is_an_error_and_no_missed_gate(command, option, cause):
    done = run(*command, "--ood", option, succeeds=False)
    assert done.returncode == 1
    assert cause in done.stderr

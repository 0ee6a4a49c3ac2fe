"""What the offline jobs take from the machine, and leave on it."""

import subprocess

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from laplace_serve.calibration_jobs.base import options
from laplace_serve.calibration_jobs.fitting import statistics
from support.command import COMMAND
from support.server import PATIENCE, wait_until
from support.toy import fit_toy


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


@pytest.mark.parametrize(("quota", "chosen"), [(2, 8), (8, 2)])
def test_fit_keeps_blas_within_the_quota_and_the_users_choice(quota, chosen, tmp_path, monkeypatch):
    seen, curvature_sum = [], statistics.curvature_sum

    def watched(*arguments):
        seen.append(blas_threads())
        return curvature_sum(*arguments)

    monkeypatch.setattr(statistics, "curvature_sum", watched)
    monkeypatch.setattr(options, "available_cpus", lambda: quota)
    with threadpool_limits(chosen, user_api="blas"):
        fit_toy(tmp_path)
        assert (seen, blas_threads()) == ([{2}], {chosen})


def test_score_leaves_no_file_on_sigterm(tiny_bundle, tmp_path):
    np.savez_compressed(tmp_path / "many.npz", images=np.zeros((2_000_000, 2, 2), np.uint8))
    out = tmp_path / "out"
    words = [COMMAND, "score", tiny_bundle, tmp_path / "many.npz", "--out", out / "results.csv"]
    with subprocess.Popen(words, stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: any(file.stat().st_size for file in out.glob(".*.partial")))
            process.terminate()
            _, said = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert (process.returncode, list(out.iterdir())) == (143, [])
    assert b"Traceback" not in said

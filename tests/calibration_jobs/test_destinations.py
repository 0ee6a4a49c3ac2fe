"""What all jobs do with the place that they are to write to."""

import os
import pickle
import shutil

import numpy as np
import pytest

from laplace_serve.calibration_jobs import evaluate, recalibrate, score
from laplace_serve.models import LaplaceServeError, Predictor
from support.toy import toy_images


@pytest.fixture
def data(tmp_path):
    images, labels = toy_images(20, seed=7)
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    return tmp_path / "data.npz"


def test_a_tilde_is_the_home_folder(tiny_bundle, data, tmp_path, monkeypatch, caplog):
    shutil.copytree(tiny_bundle, tmp_path / "home/v1")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LaplaceServeError, match="is the bundle itself"):
        recalibrate(tmp_path / "home/v1", data, out="~/v1")
    [warning, *_] = recalibrate("~/v1", data, out="~/v2").manifest.validation.warnings
    score("~/v2", data, out="~/rows.csv")
    evaluate("~/v2", data, out="~/review")
    assert {each.name for each in tmp_path.glob("home/*")} == {"review", "rows.csv", "v1", "v2"}
    assert f"From the fit: {warning}" in caplog.messages
    predictor = Predictor.load("~/v2")
    assert pickle.loads(pickle.dumps(predictor)).version == predictor.version

    score("~/v2", data, out="~no such user.csv")
    with pytest.raises(LaplaceServeError, match=r"Cannot open ~no such user\.png"):
        score("~/v2", "~no such user.png", out="rows.csv")
    assert {each.name for each in tmp_path.iterdir()} == {"data.npz", "home", "~no such user.csv"}


def test_a_place_that_cannot_be_looked_into_is_refused_in_words(data, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(LaplaceServeError, match="Choose another place"):
        evaluate("no bundle is read yet", data, out=tmp_path / "loop/review")


@pytest.mark.parametrize(
    ("job", "out", "protected"),
    [
        (recalibrate, "v2", "v2"),
        (score, "rows.csv", "rows.csv"),
        (evaluate, "review", "review/metrics.json"),
    ],
)
def test_what_is_read_only_is_not_replaced(
    job, out, protected, tiny_bundle, data, tmp_path, monkeypatch
):
    shutil.copytree(tiny_bundle, tmp_path / "v2")
    (tmp_path / "rows.csv").touch()
    (tmp_path / "review").mkdir()
    (tmp_path / "review/metrics.json").write_text('{"generator": "laplace-serve evaluate"}')
    # No mode keeps root out, and the tests may run as root.
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path / protected)
    with pytest.raises(LaplaceServeError, match=f"{protected} is read-only"):
        job(tiny_bundle, data, out=tmp_path / out)

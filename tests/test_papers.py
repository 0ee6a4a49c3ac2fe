"""The commands that reproduce the papers, on sets that are too small to mean anything."""

import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.command import run
from support.toy import toy_images


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    small = tmp_path_factory.mktemp("data") / "small"
    small.mkdir()
    labelled = ["mnist-train", "mnist-test", "cifar10-train", "cifar10-val", "cifar10-test"]
    for seed, name in enumerate(labelled):
        images, labels = toy_images(128, seed)
        np.savez(small / name, images=images, labels=labels)
    for name, level in (("notmnist", 0), ("fashion-mnist", 255)):
        np.savez(small / name, images=np.full((8, 16, 16, 3), level, np.uint8))
    return small.parent


def tables(*arguments, out):
    """Each table by its first heading, and each row by its first cell."""
    words = ("-m", "benchmarks.papers", *arguments, "--epochs", 1, "--out", out)
    shown = run(*words, command=sys.executable, cwd=Path(__file__).parents[1]).stdout
    found = {}
    for block in shown.split("\n\n"):
        if block.startswith("|"):
            header, _, *rows = (
                [c.strip() for c in line.split("|")[1:-1]] for line in block.splitlines()
            )
            found[header[0]] = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    return found


def test_the_toy_posteriors_keep_the_labels_and_lower_far_confidence(tmp_path):
    for rows in tables("toy", out=tmp_path).values():
        assert rows["Laplace"]["Labels changed"] == "0.0%" != rows["ACET"]["Labels changed"]
        assert float(rows["Laplace"]["Far: mean"]) < float(rows["MAP"]["Far: mean"])
    for name in ("figure-1", "figure-3", "figure-4", "overview"):
        with Image.open(tmp_path / "toy-1-epochs" / f"{name}.png") as picture:
            assert np.std(picture.convert("L")) > 30


def test_the_mnist_tables_stand_beside_the_papers(data, tmp_path):
    found = tables("mnist", data, "--seeds", 1, "--jobs", 1, out=tmp_path)
    assert list(found["MMC"])[:5] == ["MAP", "CEDA", "ACET", "Temperature scaling", "LLLA"]
    assert found["AUROC"]["LLLA"]["Fashion-MNIST"].endswith("(0.995)")
    assert float(found["AUROC"]["Ours: `ood_score`"]["notMNIST"]) > 0.9


def test_the_cooling_tables_stand_beside_the_papers(data, tmp_path):
    found = tables("cooling", data, "--seeds", 1, "--jobs", 1, out=tmp_path)
    assert found["Test accuracy"]["CReLU, constant"]["no Cooling"].endswith("(71.8)")
    plain, rescaled = (
        found[t]["ReLU, cosine"] for t in ("Test NLL", "NLL after temperature scaling")
    )
    assert plain["last-layer"] == rescaled["last-layer"] == plain["distributed"]
    assert (tmp_path / "cooling-1-epochs" / "cooling-curves.png").exists()

"""`evaluate`, `fit` and `train` on a server's export."""

import pytest

from laplace_serve.calibration_jobs import evaluate, fit, train
from support.archives import zip_of
from support.toy import CLASSES, png, toy_images, write_toy

IMAGES, LABELS = toy_images(40)
ROWS = [f"{at}.png,{CLASSES[label] if at else ''}" for at, label in enumerate(LABELS)]


def export(folder, rows=ROWS, zipped=False):
    files = {f"{at}.png": png(image) for at, image in enumerate(IMAGES)}
    files["labels.csv"] = "\n".join(["path,label", *rows]).encode()
    if zipped:
        (folder / "export.zip").write_bytes(zip_of(files.items()))
        return folder / "export.zip"
    (folder / "export").mkdir()
    for name, content in files.items():
        (folder / "export" / name).write_bytes(content)
    return folder / "export"


@pytest.mark.parametrize("zipped", [False, True])
def test_both_jobs_read_its_labels(tiny_bundle, tmp_path, zipped, caplog):
    data = export(tmp_path, zipped=zipped)
    assert evaluate(tiny_bundle, data, out=tmp_path / "report")["data"]["labelled"] == 39
    fit(**write_toy(tmp_path) | {"val": data}, out=tmp_path / "bundle", shift_aware=False)
    assert "Left out 1 validation image(s) with no label" in caplog.text


@pytest.mark.parametrize("zipped", [False, True])
def test_train_reads_its_labels(tmp_path, zipped, caplog):
    data = export(tmp_path, zipped=zipped)
    caplog.set_level("INFO", "laplace_serve")
    train("mlp", data, data, out=tmp_path / "network", epochs=1, width=4, device="cpu")
    assert "on 39 images of 3 classes" in caplog.text


@pytest.mark.parametrize("rows", [ROWS[:9], [*ROWS[1:], "0.png,zebra"]], ids=["few", "unknown"])
def test_a_table_of_no_use_does_not_stop_an_evaluation(tiny_bundle, tmp_path, rows, caplog):
    metrics = evaluate(tiny_bundle, export(tmp_path, rows), out=tmp_path / "report")
    assert metrics["data"]["labelled"] == 0
    assert "labels.csv of" in caplog.text

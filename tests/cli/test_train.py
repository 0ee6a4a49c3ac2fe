import json
import shlex
import subprocess
from xml.etree import ElementTree

from support.command import COMMAND, flags, run
from support.server import wait_until
from support.toy import write_toy

EPOCHS = 40


def test_a_killed_run_goes_on_and_the_command_that_it_prints_fits_it(tmp_path):
    toy = write_toy(tmp_path)
    options = {"arch": "lenet", "data": toy["data"], "val": toy["val"], "epochs": EPOCHS}
    words = ["train", *map(str, flags(options | {"width": 4, "cooling": "last-layer"}))]
    words += ["--out", "lenet"]
    history = tmp_path / "lenet" / "history.jsonl"
    with subprocess.Popen([COMMAND, *words], cwd=tmp_path, stderr=subprocess.DEVNULL) as first:
        try:
            wait_until(history.exists)
        finally:
            first.kill()
    before = history.read_text().splitlines()
    assert 0 < len(before) < EPOCHS

    done = run(*words, cwd=tmp_path)
    assert "Epoch 1/" not in done.stderr
    assert f"Epoch {EPOCHS}/{EPOCHS}" in done.stderr
    lines = history.read_text().splitlines()
    assert lines[: len(before)] == before
    epochs = [json.loads(line) for line in lines]
    assert [epoch["epoch"] for epoch in epochs] == list(range(1, EPOCHS + 1))
    assert {"val_accuracy", "val_ece", "grad_norm", "tau"} < epochs[0].keys()
    curves = ElementTree.parse(history.with_suffix(".svg")).iterfind(".//{*}polyline")
    assert sum(len(curve.get("points").split()) == EPOCHS for curve in curves) == 9

    fitting = run(*shlex.split(done.stdout.splitlines()[-1])[1:], cwd=tmp_path)
    assert f"{epochs[-1]['val_accuracy']:.1%}" in fitting.stdout

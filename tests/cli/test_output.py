import json
import os
import subprocess
import sys

from support.command import run
from support.toy import fit_toy, write_toy


def test_names_that_the_terminal_cannot_show_are_spelled_out(tmp_path):
    inputs = write_toy(tmp_path / "named")
    model = inputs["model"].rename(tmp_path / "猫.onnx")
    bundle = fit_toy(tmp_path, model=model)
    shown = run("inspect", bundle, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert r"\u732b.onnx" in shown


def test_a_model_file_name_that_is_not_utf8_is_spelled_out_in_the_manifest(tmp_path):
    model = write_toy(tmp_path / "named")["model"].rename(tmp_path / os.fsdecode(b"caf\xe9.onnx"))
    manifest = json.loads(run("inspect", fit_toy(tmp_path, model=model), "--json").stdout)
    assert r"caf\xe9.onnx" in manifest["provenance"].values()


def test_tifffile_does_not_log_to_the_terminal():
    code = (
        "import logging; from laplace_serve.cli.output import show_logs; show_logs(); "
        "logging.getLogger('tifffile').error('odd tag')"
    )
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr

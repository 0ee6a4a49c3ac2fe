import hashlib
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from laplace_serve.models import Predictor
from laplace_serve.models.base.errors import BundleError, SettingsError
from laplace_serve.models.bundle.bundle import content_version, read_bundle, write_bundle
from laplace_serve.models.io import files
from support.toy import fit_toy


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


def edit_manifest(bundle, reseal=False, **changes):
    record = json.loads((bundle / "manifest.json").read_text()) | changes
    if reseal:
        record["files"] = {
            name: hashlib.sha256((bundle / name).read_bytes()).hexdigest()
            for name in record["files"]
        }
        record["version"] = content_version(record)
    (bundle / "manifest.json").write_text(json.dumps(record))


def edit_arrays(bundle, name, change):
    """As a faulty writer would: the hashes match, and the content is wrong."""
    arrays = safetensors.numpy.load((bundle / "head.safetensors").read_bytes())
    changed = change(arrays.pop(name))
    arrays |= {} if changed is None else {name: np.ascontiguousarray(changed)}
    (bundle / "head.safetensors").write_bytes(safetensors.numpy.save(arrays))
    edit_manifest(bundle, reseal=True)


def rewrite(file, change):
    file.write_bytes(change(file.read_bytes()))


def not_safetensors(bundle):
    (bundle / "head.safetensors").write_bytes(b"something else")
    edit_manifest(bundle, reseal=True)


DAMAGE = {
    "no such folder": shutil.rmtree,
    "has no manifest.json": lambda b: (b / "manifest.json").unlink(),
    "not valid JSON": lambda b: rewrite(b / "manifest.json", lambda data: data[:200]),
    "no format_version": lambda b: (b / "manifest.json").write_text("[]"),
    "has format 99.*Upgrade": lambda b: edit_manifest(b, format_version=99, new_field=1),
    "bad preprocessing": lambda b: edit_manifest(b, preprocessing={}),
    "changed after the fit": lambda b: edit_manifest(b, classes=["down", "across", "slanted"]),
    "lists the wrong files": lambda b: edit_manifest(b, files={"../elsewhere": "0"}),
    "backbone.onnx is missing": lambda b: (b / "backbone.onnx").unlink(),
    "backbone.onnx does not match": lambda b: rewrite(b / "backbone.onnx", lambda data: data[:-9]),
    "head.safetensors does not match": lambda b: rewrite(
        b / "head.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1])
    ),
    "Git LFS pointer": lambda b: (b / "backbone.onnx").write_text("version https://git-lfs.x/v1"),
    "manifest describes .*[Hh]eader": not_safetensors,
    "layer.bias holds NaN": lambda b: edit_arrays(b, "layer.bias", lambda a: a * np.nan),
    "layer.bias has shape": lambda b: edit_arrays(b, "layer.bias", lambda a: a[:1]),
    "class_values has shape": lambda b: edit_arrays(b, "posterior.class_values", lambda a: a[1:]),
    "not those that the manifest": lambda b: edit_arrays(b, "tails.knots", lambda a: None),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_each_kind_of_damage_is_named(bundle, cause):
    DAMAGE[cause](bundle)
    with pytest.raises(BundleError, match=cause):
        Predictor.load(bundle)


def test_a_manifest_with_other_line_ends_still_opens(bundle, tiny_bundle):
    rewrite(bundle / "manifest.json", lambda data: data.replace(b"\n", b"\r\n"))
    assert read_bundle(bundle).manifest == read_bundle(tiny_bundle).manifest


def test_the_version_follows_the_content(tiny_bundle, tmp_path):
    version = read_bundle(tiny_bundle).manifest.version
    assert read_bundle(fit_toy(tmp_path)).manifest.version == version
    assert read_bundle(fit_toy(tmp_path, false_flag_rate=0.1)).manifest.version != version


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_new_bundle_replaces_an_old_one_and_leaves_nothing(bundle, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(files, "_exchange", lambda *paths: False)
    opened = read_bundle(bundle)
    (bundle / "backbone.onnx").write_bytes(b"old")
    write_bundle(opened, bundle)
    assert read_bundle(bundle).backbone == opened.backbone
    assert list(bundle.parent.iterdir()) == [bundle]


def test_a_folder_with_other_files_is_never_replaced(bundle):
    (bundle / "notes.txt").write_text("mine")
    with pytest.raises(SettingsError, match=r"holds notes\.txt"):
        write_bundle(read_bundle(bundle), bundle)
    assert (bundle / "notes.txt").read_text() == "mine"


KILLED_WRITER = """
import os, signal, sys
from pathlib import Path
from laplace_serve.models.bundle.bundle import read_bundle, write_bundle
syncs = iter(range(int(sys.argv[2]), -1, -1))
os.fsync = lambda file: next(syncs) or os.kill(os.getpid(), signal.SIGKILL)
write_bundle(read_bundle(Path(sys.argv[1])), Path(sys.argv[3]))
"""


@pytest.mark.parametrize("files_written", [0, 2])
@pytest.mark.parametrize("target", ["bundle", "new"])
def test_a_kill_while_writing_leaves_the_old_bundle_or_none(bundle, files_written, target):
    before = {file.name: file.read_bytes() for file in bundle.iterdir()}
    arguments = [bundle, str(files_written), bundle.with_name(target)]
    killed = subprocess.run([sys.executable, "-c", KILLED_WRITER, *arguments], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert {file.name: file.read_bytes() for file in bundle.iterdir()} == before
    assert not bundle.with_name("new").exists()

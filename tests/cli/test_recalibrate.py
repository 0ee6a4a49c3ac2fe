import json
import os
import re

from support.command import run
from support.toy import CLASSES, png, toy_images


def test_an_unzipped_export_gives_figures_and_the_next_command_without_torch(tiny_bundle, tmp_path):
    (export := tmp_path / "export").mkdir()
    rows = ["path,label"]
    for at, (image, label) in enumerate(zip(*toy_images(50), strict=True)):
        (export / f"{at}.png").write_bytes(png(image // 2))
        rows.append(f"{at}.png,{CLASSES[label]}")
    (export / "labels.csv").write_text("\n".join(rows))
    (export / "sample.json").write_text(
        json.dumps({"model": "bolts", "sampled": 99, "labelled": 50})
    )
    out, env = tmp_path / "my bundle", os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}

    done = run(
        "recalibrate", tiny_bundle, "--val", export, "--out", out, "--device", "cpu", env=env
    )
    before, after = re.search(
        r"flagged +([\d.]+)% \(\S+\) +([\d.]+)% \(\S+\) +better +5%", done.stdout
    ).groups()
    assert float(before) > 50 > float(after)
    assert done.stdout.rstrip().endswith(f"laplace-serve release '{out}' MODEL_FOLDER --shadow")
    assert "Warning: Only 50 of the 99 images" in done.stderr
    assert "traffic of the model 'bolts'" in done.stderr
    imported = set(re.findall(r"^import time:.*\| +(\S+)$", done.stderr, re.M))
    assert imported & {"scipy", "torch"} == {"scipy"}

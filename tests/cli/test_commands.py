import csv
import json

import pyarrow.parquet
import pytest

from support.command import flags, run
from support.toy import CLASSES, png, toy_images, toy_logits, write_toy


def test_fit_ends_with_figures_and_the_next_command(tmp_path):
    done = run(
        "fit", *flags(write_toy(tmp_path)), "--out", tmp_path / "my bundle", "--prior", "2.5"
    )
    assert all(word in done.stdout for word in ("accuracy", "ECE", "NLL", "before", "after"))
    assert done.stdout.rstrip().endswith(f"laplace-serve serve '{tmp_path}/my bundle'")
    assert "Running on" in done.stderr
    manifest = json.loads(run("inspect", tmp_path / "my bundle", "--json").stdout)
    assert manifest["fitted"]["prior_precision"] == 2.5


@pytest.mark.parametrize(
    "command",
    [
        "evaluate {bundle} --data {inputs}/val.npz --out",
        "fit --model {inputs}/toy.onnx --data {inputs}/val.npz --like {bundle} --out new --cache",
        "serve {bundle} --port 0 --flagged-dir",
        "serve {bundle} --port 0 --state-dir",
        "demo --no-serve --out",
    ],
)
def test_a_url_is_not_taken_for_a_local_folder(tiny_bundle, tmp_path, command):
    places = {"bundle": tiny_bundle, "inputs": tiny_bundle.parent / "inputs"}
    words = [word.format(**places) for word in command.split()]
    refusal = run(*words, "s3://bucket/folder", succeeds=False, cwd=tmp_path).stderr
    assert f"{words[-1]} must be a path on this machine" in refusal
    assert not list(tmp_path.iterdir())


def test_inspect_shows_what_a_bundle_holds(tiny_bundle):
    shown = run("inspect", tiny_bundle).stdout
    assert "3: across, down, slanted" in shown
    assert "all match their hashes" in shown


READERS = {
    "jsonl": lambda file: [json.loads(line) for line in file.read_text().splitlines()],
    "csv": lambda file: list(csv.DictReader(file.read_text("utf-8-sig").splitlines())),
    "parquet": lambda file: pyarrow.parquet.read_table(file).to_pylist(),
}


@pytest.mark.parametrize("suffix", READERS)
def test_score_writes_a_row_an_image_in_input_order(tiny_bundle, tmp_path, suffix):
    images, _ = toy_images(150)
    names = [f"{index}.png" for index in range(150)]
    for name, image in zip(names, images, strict=True):
        (tmp_path / name).write_bytes(png(image))
    (tmp_path / "list.csv").write_text("\n".join(["path", "absent.png", *names]))
    done = run("score", tiny_bundle, tmp_path / "list.csv", "--out", tmp_path / f"out.{suffix}")
    rows = READERS[suffix](tmp_path / f"out.{suffix}")
    assert [row["input"] for row in rows] == ["absent.png", *names]
    assert [row["label"] for row in rows[1:]] == [CLASSES[c] for c in toy_logits(images).argmax(1)]
    assert "150 scored" in done.stdout
    assert "1 unreadable" in done.stdout


def test_score_never_overwrites_its_input(tiny_bundle, tmp_path):
    (tmp_path / "a.png").write_bytes(png(toy_images(1)[0][0]))
    listing = tmp_path / "list.csv"
    listing.write_text("path\na.png\n")
    assert (
        "overwrite" in run("score", tiny_bundle, listing, "--out", listing, succeeds=False).stderr
    )
    assert listing.read_text() == "path\na.png\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": "cuda:99"}, "cuda"),
        ({"size": "big"}, "HEIGHTxWIDTH"),
        ({"mean": "red"}, "0.485,0.456,0.406"),
        ({"data": "nowhere"}, "nowhere"),
        ({"model": "nothing.onnx"}, "nothing.onnx"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, change, message):
    options = write_toy(tmp_path) | {"out": tmp_path / "bundle"} | change
    last_line = run("fit", *flags(options), succeeds=False).stderr.splitlines()[-1]
    assert last_line.startswith("Error: ")
    assert message in last_line

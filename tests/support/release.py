"""The pinned releases' fixtures, and how the tests and their recorder alike read them back.

Everything here goes through public entrances, so that private modules are free to move.
"""

import base64
import csv
import io
import json
import tarfile
import zipfile
from contextlib import chdir, suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlencode

import pytest
from PIL import Image

from laplace_serve import calibration_jobs
from laplace_serve.models import Predictor

from .jobs import ended, results
from .server import running_server

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = ("0.1.0", "dcccef7", "0.2.0")  # The oldest first.
FIRST, LATEST = RELEASES[0], RELEASES[-1]
KEY = "the-key-that-owns-the-stored-jobs"
CENTURY = 100 * 365 * 24 * 3600

# Between them, these pass every keyword that `fit`, `evaluate` and `train` take through `**`.
FIT_SETTINGS = {"structure": "kron", "damping": "exact", "link": "shared", "prior": "nll"}
FIT_SETTINGS |= {"ood_score": "fused", "false_flag_rate": 0.1, "coverage": 0.8}
FIT_SETTINGS |= {"class_offsets": False, "per_class": False, "shift_aware": True, "max_error": 0.4}
BINARY_SETTINGS = {"decision_threshold": 0.4, "max_far_confidence": 0.95}
GATES = {"min_accuracy": 0.5, "max_ece": 0.001, "max_nll": 5, "max_brier": 1, "min_coverage": 0.5}
GATES |= {"max_false_flag_rate": 0.5, "min_auroc": 0.1, "max_far_confidence": 1}
RUNS = {
    "built-in": {"arch": "vgg", "width": 2, "size": 8, "optimizer": "adam", "schedule": "cosine"}
    | {"cooling": "periodic", "cooling_period": 3, "augment": "crop-flip", "objective": "ceda"},
    "factory": {"arch": "stripes_net.py:build", "size": 16, "optimizer": "sgd"}
    | {"schedule": "linear", "cooling": "distributed", "warmup": 1, "weight_decay": 0.001},
}
_EVERY_RUN = {"epochs": 4, "batch_size": 16, "learning_rate": 0.01, "seed": 1, "device": "cpu"}


def white(kind):
    file = io.BytesIO()
    Image.new("RGB", (16, 16), "white").save(file, kind)
    return file.getvalue()


# An ordinary image, a doubtful one, and one that is flagged.
IMAGES = [(FIXTURES / "bundles-1" / name).read_bytes() for name in ("stripes-0.png", "noise.png")]
IMAGES.append(white("PNG"))


def fixture_folder(release):
    return FIXTURES / f"release-{release}"


@cache
def recorded(name, release=FIRST):
    return json.loads((fixture_folder(release) / f"{name}.json").read_text())


def cases(section):
    """Each release with each name in that section of its answers."""
    return [
        (each, name) for each in RELEASES for name in recorded("answers", each).get(section, ())
    ]


def unpack(folder, release=FIRST):
    with tarfile.open(fixture_folder(release) / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_holds(given, stored, where="answer"):
    """Fields may be added to an answer, but the stored ones stay."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in given, f"{where}.{key} is gone"
            assert_holds(given[key], value, f"{where}.{key}")
    elif isinstance(stored, list):
        assert len(given) == len(stored), f"{where} is {given}, and was {stored}"
        for at, pair in enumerate(zip(given, stored, strict=True)):
            assert_holds(*pair, f"{where}[{at}]")
    else:
        expected = pytest.approx(stored, 1e-3, 1e-5) if isinstance(stored, float) else stored
        assert given == expected, f"{where} is {given!r}, and was {stored!r}"


def without(answer, *keys):
    """At any depth."""
    if isinstance(answer, dict):
        return {key: without(value, *keys) for key, value in answer.items() if key not in keys}
    return [without(each, *keys) for each in answer] if isinstance(answer, list) else answer


def table(content):
    """A CSV's rows, with numbers and JSON parsed so that they compare within a tolerance."""

    def parsed(column, cell):
        with suppress(ValueError):
            # A hash such as 1234e567 is no number.
            return cell if column in ("id", "version") else json.loads(cell)
        return cell

    rows = csv.DictReader(io.StringIO(content.decode("utf-8-sig")))
    return [{column: parsed(column, cell) for column, cell in row.items()} for row in rows]


def predictions(stored, bundle, source=None, **options):
    """Too few images for a stream to show a change, so that each answer stands by itself."""
    images = [*IMAGES, *(file.read_bytes() for file in sorted(stored.glob("probes/*")))]
    predictor = Predictor.load(stored / bundle, device="cpu", threads=1, **options)
    return [without(predictor.predict(image, source=source), "id") for image in images]


def refitted(stored, out):
    """The manifests of fits with every setting, and with those of a stored bundle."""
    data = {"data": "train.npz", "val": "val.npz", "out": out, "device": "cpu"}
    with chdir(stored):
        given = calibration_jobs.fit("toy.onnx", like="bundles/cropped", **data, **FIT_SETTINGS)
        like = calibration_jobs.fit("toy.onnx", like="bundles/isotropic-probit", **data)
        data |= {"data": "binary.npz", "val": None, "false_flag_rate": 0.25, "coverage": 0.7}
        binary = calibration_jobs.fit("binary.onnx", mean=0.5, std=0.25, **data, **BINARY_SETTINGS)
    kept = {"name", "classes", "preprocessing", "settings"}
    return [each.model_dump(mode="json", include=kept) for each in (given, like, binary)]


def score_file(stored, out):
    with chdir(stored):
        summary = calibration_jobs.score("bundles/kron-shared", "images", out=out, device="cpu")
    if out.suffix == ".parquet":
        from pyarrow import parquet

        rows = parquet.read_table(out).to_pylist()
    elif out.suffix == ".csv":
        rows = table(out.read_bytes())
    else:
        rows = [json.loads(line) for line in out.read_text().splitlines()]
    return {"counts": [summary.scored, summary.flagged, summary.failed], "rows": rows}


def evaluation(stored):
    """Into the folder of the release's own metrics.json, which it must take for its own."""
    with chdir(stored):
        manifest = json.loads(Path("bundles/kron-shared/manifest.json").read_text())
        budget = {"max_error": 1} if manifest["settings"].get("max_error") else {}
        calibration_jobs.evaluate(
            *("bundles/kron-shared", "val.npz"),
            out="review",
            ood={"others": "images"},
            baseline="bundles/cropped",
            device="cpu",
            **GATES | budget,
        )
    return json.loads((stored / "review" / "metrics.json").read_text())


def train(stored, name, out):
    """The history, and each tensor's norm and first values."""
    from safetensors.numpy import load_file

    with chdir(stored):
        options = _EVERY_RUN | RUNS[name]
        history = calibration_jobs.train(data="train.npz", val="val.npz", out=out, **options)
    weights = {
        key: [float((tensor**2).sum() ** 0.5), *tensor.ravel()[:2].tolist()]
        for key, tensor in load_file(stored / out / "weights.safetensors").items()
    }
    return {"history": history, "weights": weights}


def network_answers(stored, name, out, val):
    """What a trained folder's network says by itself, whatever a later `fit` adds to it."""
    with chdir(stored):
        calibration_jobs.fit(f"trained/{name}", "train.npz", val, out=out, device="cpu")
    return [[result["label"], result["map_confidence"]] for result in predictions(stored, out)]


def serve(stored, *options, env=None, **arguments):
    settings = {"API_KEYS": KEY, "DEFAULT_MODEL": "toy"}
    settings |= {"STATE_DIR": stored / "state", "FLAGGED_DIR": stored / "flagged"}
    settings |= {"JOB_RETENTION": CENTURY, "FLAGGED_RETENTION": CENTURY}
    env = {f"LAPLACE_SERVE_{name}": str(value) for name, value in settings.items()} | (env or {})
    return running_server(stored / "repository", *options, env=env, **arguments)


def reply(server, path, **request):
    response = server.client.request("POST" if request else "GET", path, **request)
    assert response.is_success, f"{path}: {response.text}"
    return response


def job_answers(server, id):
    path = f"/v1/jobs/{id}"
    reply(server, path)
    job = ended(server, path)
    rows = table(reply(server, f"{path}/results?format=csv&partial=true").content)
    return {
        "job": job,
        "results": results(server, path, partial=True),
        "csv": {row["input"]: row for row in rows},
    }


def kept_images(server, **filters):
    """The store's entries by id, and the tables of their export by path."""
    query = "?" + urlencode({"model": "toy"} | filters)
    listed = {entry["id"]: entry for entry in reply(server, f"/v1/flagged{query}").json()["images"]}
    answers = {"list": listed, "summary": reply(server, f"/v1/flagged/summary{query}").json()}
    with zipfile.ZipFile(io.BytesIO(reply(server, f"/v1/flagged.zip{query}").content)) as export:
        for name in ("labels.csv", "details.csv"):
            answers[name] = {row["path"]: row for row in table(export.read(name))}
        if "sample.json" in export.namelist():
            answers["sample.json"] = json.loads(export.read("sample.json"))
    return answers


def candidate_answers(server, model):
    report = reply(server, f"/v1/models/{model}/candidate").json()
    versions = {role: report[role]["version"] for role in ("serving", "candidate")}
    return versions | {"share": report["share"]}


def repair_answers(server):
    """Of the server on `repair/`. A trial leaves each guard as it is."""
    trial = {"content": IMAGES[0], "headers": {"X-Laplace-Serve-Trial": "1"}}
    reasons = {
        source: reply(server, f"/v1/predict?source={source}", **trial).json()["review_reason"]
        for source in ("moved", "belt", "gate")
    }
    new_classes = reply(server, "/v1/flagged/new-classes?kept_for=any").json()
    kept = without(kept_images(server, kept_for="any"), "result", "details.csv")
    return {"reasons": reasons, "new classes": new_classes} | kept


def updated_again(stored, out):
    """From a stored export, a head that must remember the labels which have taught it."""
    folder = stored / "repair"
    new = calibration_jobs.update(
        folder / "repository/toy", folder / "gate.zip", out=out, new_classes=["wood"], device="cpu"
    )
    head = json.loads((out / "manifest.json").read_text())["heads"]["gate"]
    return {"learnt": new.learnt, "labels": head["updated"]["labels"], "new": head["added_classes"]}


def oip_answers(server):
    data = [base64.b64encode(file).decode() for file in [*IMAGES, b"no image"]]
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(data)], "data": data}
    request = {"inputs": [tensor], "parameters": {"top_k": 2, "false_flag_rate": 0.1}}
    answer = reply(server, "/v2/models/toy/infer", json=request).json()
    for output in answer["outputs"]:
        if output["name"] in ("id", "error"):  # Random, or for people.
            output["data"] = list(map(bool, output["data"]))
        elif output["datatype"] == "BYTES" and output["data"][0].startswith(("[", "{")):
            output["data"] = list(map(json.loads, output["data"]))
    metadata = reply(server, "/v2/models/toy").json()
    for each in (answer, metadata):
        for side in each.keys() & {"inputs", "outputs"}:
            each[side] = {tensor["name"]: tensor for tensor in each[side]}
    return {"infer": {key: answer[key] for key in answer.keys() - {"id"}}, "metadata": metadata}

"""Makes a release's fixtures with the installed laplace-serve, which must be that release.

PYTHONPATH=tests python tests/release/record.py NAME

Then add NAME to RELEASES in tests/support/release.py.
"""

import json
import logging
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx

from laplace_serve.calibration_jobs import fit, recalibrate, update
from laplace_serve.client import Client
from laplace_serve.models import Predictor
from support import release, surface
from support.command import run
from support.jobs import FAULTY_COMMAND, ended, numbered, results, submit, wait_for_progress
from support.release import IMAGES, KEY, RUNS, reply, white, without
from support.self_labelled import self_labelled
from support.server import wait_until
from support.toy import CLASSES, png, toy_images, toy_model, write_toy

FACTORY = """from torch import nn


def build():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, bias=False), nn.BatchNorm2d(6), nn.Tanh(),
        nn.Conv2d(6, 8, 3, stride=2), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3),
    )
"""
BUDGET = {"max_error": 0.1}  # On the toy, its threshold turns some unflagged images away.
# With the default, each posterior and each link at least once.
VARIANTS = {
    "kron-shared": {"structure": "kron"} | BUDGET,
    "diag-shared": {"structure": "diag", "class_offsets": True} | BUDGET,
    "factored-probit": {"structure": "kron", "damping": "factored", "link": "probit"} | BUDGET,
    "isotropic-probit": {"structure": "isotropic", "link": "probit", "prior": 2.0},
    "feature-covariance-mc": {"structure": "feature-covariance", "link": "mc"},
}
NONE_OF_THESE, TAKEN_BACK = object(), object()
KEPT_FOR = ("flagged", "sample", "review")
EXPORTS = {"sample.zip": "kept_for=sample", "flagged.zip": "kept_for=flagged"}


def make_inputs(stored):
    for name, arguments in {"train": (32, 1), "val": (40, 2), "binary": (24, 3, 2)}.items():
        images, labels = toy_images(*arguments)
        if name != "val":  # It halves their size in the archive, and makes them unusual.
            images &= 0xF0
        classes = CLASSES[: labels.max() + 1]
        np.savez(stored / f"{name}.npz", images=images, labels=labels, classes=classes)
    onnx.save(toy_model(3), stored / "toy.onnx")
    onnx.save(toy_model(1), stored / "binary.onnx")
    (stored / "stripes_net.py").write_text(FACTORY)
    (stored / "images").mkdir()
    for number, image in enumerate([*IMAGES, IMAGES[0][:100]]):
        (stored / "images" / f"{number}.png").write_bytes(image)


def make_probes(stored):
    """An image that the serving bundle accepts, and an unflagged one that it does not."""
    (stored / "probes").mkdir()
    files = [png(image) for image in toy_images(200, seed=4)[0]]
    # A predictor each, so that no image's decision depends on those before it.
    load = partial(Predictor.load, stored / "bundles/kron-shared", device="cpu")
    for decision in ("accept", "review"):
        results = ((file, load().predict(file)) for file in files)
        found = next(file for file, r in results if r["decision"] == decision and not r["ood"])
        (stored / "probes" / f"{decision}.png").write_bytes(found)


def make_runs(stored):
    """Each run whole, and once more stopped halfway. Gives what the whole ones came to."""

    def stop(record):
        if record.getMessage().startswith("Epoch 2/"):
            raise KeyboardInterrupt

    whole = {name: release.train(stored, name, f"trained/{name}") for name in RUNS}
    logger, handler = logging.getLogger("laplace_serve"), logging.Handler()
    handler.emit = stop
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    for name in RUNS:
        with suppress(KeyboardInterrupt):
            release.train(stored, name, f"stopped/{name}")
        assert not (stored / "stopped" / name / "network.json").exists()
    logger.removeHandler(handler)
    return whole


def make_bundles(stored, scratch, own):
    toy, binary = (write_toy(scratch / str(count), count, 400) for count in (3, 1))
    crop = scratch / "crop.json"
    crop.write_text(json.dumps({"resize": "crop", "resize_to": 20, "filter": "bicubic"}))
    bundles = {name: toy | settings for name, settings in VARIANTS.items()} | {
        "default": toy | BUDGET,
        "binary": binary | BUDGET | {"decision_threshold": 0.6},
        "per-class": toy | BUDGET | {"per_class": True},
        "cropped": toy | {"preprocess": crop, "reduced_jpeg": True, "shift_aware": False},
        "torch": {"model": "trained/built-in", "data": "train.npz", "val": own["built-in"]},
    }
    with chdir(stored):
        for name, arguments in bundles.items():
            fit(**arguments, out=f"bundles/{name}", device="cpu")
        later = toy_images(400, seed=5)
        recalibrate("bundles/kron-shared", later, out="bundles/recalibrated", device="cpu")
        update("bundles/kron-shared", turned(200, 6), out="bundles/updated", device="cpu")
        fit(**toy | BUDGET, int8=True, out="int8", device="cpu")


def turned(count, seed, new_class=None):
    """From a camera on its side. The images of a new class are smooth."""
    images, labels = toy_images(count, seed)
    images, names = images.swapaxes(1, 2).copy(), [CLASSES[label] for label in labels]
    for at in range(0, count, 4) if new_class else ():
        images[at], names[at] = images[at, 0, 0], new_class
    return images, names


def make_repair(stored):
    """A head for one source, and a server that has stopped two others and has a labeller."""
    folder, first = stored / "repair", stored / "bundles/kron-shared"
    options = {"source": "gate", "new_classes": ["plain"], "device": "cpu"}
    update(first, turned(200, 7, "plain"), out=folder / "repository/toy", **options)
    pictures = toy_images(30, seed=8)[0]
    with release.serve(folder, "--sample-rate", 1) as server:
        moved, belt, client = (
            Client(server.url, api_key=KEY, source=name) for name in ("moved", "belt", "gate")
        )
        moved.predict_batch(pictures // 4)
        for result in belt.predict_batch(pictures):
            belt.feedback(result["id"], CLASSES[result["class_index"] - 1])
        for source in ("moved", "belt"):  # So that no image shows why they were stopped.
            client.delete_images(source=source, kept_for="any", max_labels=None)

        images, names = turned(48, 9, "wood")
        ids = [result["id"] for result in client.predict_batch(images)]
        skipped, *drawn = client.next_images("ana", len(ids), source="gate", kept_for="sample")
        client.skip_image(skipped["id"], labeller="ana")
        for image in drawn:
            name = names[ids.index(image["id"])]
            client.feedback(image["id"], name, labeller="ana", new_class=name == "wood")
        client.export_images(folder / "gate.zip", kept_for="any", source="gate", feedback="given")
        client.delete_image(drawn[0]["id"], max_labels=None)  # It leaves a gap in the sample.
        wait_until(lambda: list(folder.glob("flagged/guard/*.json")))


def make_repository(stored):
    places = {"toy/old": "kron-shared", "toy/new": "diag-shared", "retired/only": "factored-probit"}
    for place, name in (places | {"parts/only": "default"}).items():
        shutil.copytree(stored / "bundles" / name, stored / "repository" / place)
    with chdir(stored):
        run("activate", "repository/toy", "old")
        run("release", "bundles/recalibrated", "repository/toy", "--shadow")
        run("release", "bundles/per-class", "repository/parts", "--canary", 0.25)


def make_image_store(stored):
    """Images of each kind and of two kinds, with every state of a label, and the exports."""

    def send(file, *labels, **query):
        id = reply(server, "/v1/predict", content=file, params=query).json()["id"]
        for label in labels:
            if label is TAKEN_BACK:
                server.client.delete(f"/v1/feedback/{id}").raise_for_status()
            else:
                body = {"none_of_these": True} if label is NONE_OF_THESE else {"label": label}
                assert reply(server, "/v1/feedback", json={"id": id} | body).json()["stored"]

    doubtful = (stored / "probes/review.png").read_bytes()
    # Next to no image is drawn at this rate, yet the doubtful ones are kept.
    with release.serve(stored, "--sample-rate", 1e-12) as server:
        server.client.headers["X-API-Key"] = KEY
        send(white("PNG"), "down", source="gate", input="größe.png")
        send(white("JPEG"), "across", "slanted", input="white.jpg")
        send(white("PNG"), "down", TAKEN_BACK, input="taken-back.png")
        send(doubtful, source="dock")
        send(doubtful, "across", source="Tor Süd/2")
    with release.serve(stored, "--sample-rate", 1) as server:
        server.client.headers["X-API-Key"] = KEY
        send(white("PNG"), "slanted", source="gate")
        send(IMAGES[1], NONE_OF_THESE, source="gate")
        send(doubtful, "down", source="dock")
        send(IMAGES[0])
        sources = cycle(("gate", "dock", "Tor Süd/2"))
        for image, label in zip(*toy_images(24, seed=4), strict=True):
            send(png(image), CLASSES[label], source=next(sources))
        (stored / "exports").mkdir()
        for name, query in EXPORTS.items():
            export = reply(server, f"/v1/flagged.zip?{query}")
            (stored / "exports" / name).write_bytes(export.content)


def make_job_store(stored, gate):
    """By a server that is killed during a job. Gives the jobs, and the ids that they had given."""
    options = ("--batch-size", 4, "--workers", 2)
    with release.serve(stored, *options, env={"GATE": str(gate)}, command=FAULTY_COMMAND) as server:
        server.client.headers["X-API-Key"] = KEY
        jobs = {"finished": submit(server, numbered([*IMAGES, b"no image"]), input="monday.zip")}
        ended(server, jobs["finished"])
        gate.touch()
        # Results are stored 32 at a time.
        held = numbered([*IMAGES * 11, IMAGES[0] + b"WAIT", *IMAGES])
        jobs["half-done"] = submit(server, held, model="retired", top_k=1, false_flag_rate=0.2)
        wait_for_progress(server, jobs["half-done"])
        jobs["queued"], jobs["cancelled"] = (submit(server, numbered(IMAGES)) for _ in range(2))
        reply(server, f"{jobs['cancelled']}/cancel", content=b"")
        ids = {
            name: [line.get("id") for line in results(server, path, partial=True)]
            for name, path in jobs.items()
        }
        server.process.kill()
    shutil.rmtree(stored / "repository" / "retired")  # Only the store's own copy is left.
    assert len(ids["half-done"]) == 32
    return {name: path.split("/")[-1] for name, path in jobs.items()}, ids


def pack(stored, file):
    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
        return None if member.name.endswith(("__pycache__", "report.html")) else member

    with tarfile.open(file, "w:xz") as archive:
        for path in sorted(stored.iterdir()):
            archive.add(path, path.name, filter=anonymous)


def lasting(job, ids):
    """Less what a job that goes on makes anew: its end, and its later ids and decisions."""
    job = without(job, "message", "error_message")
    if len(ids) < len(job["results"]):
        job["job"] = without(job["job"], "finished", "expires", *(() if ids else ["started"]))
    table = list(job["csv"].values())
    for rows in (job["results"], table):
        assert [row.get("id") or None for row in rows[: len(ids)]] == ids
        rows[len(ids) :] = without(rows[len(ids) :], "id", "decision", "review_reason")
    return job | {"csv": {row["input"]: row for row in table[:2] + table[-2:]}}


def write(file, sections):
    """An entry a line, for search and for diffs."""

    def lines(value):
        if isinstance(value, dict):
            entries = (f"{json.dumps(key)}: {json.dumps(each)}" for key, each in value.items())
            return "{\n" + ",\n".join(entries) + "\n}"
        return json.dumps(value, indent=0)

    rounded = json.loads(json.dumps(sections), parse_float=lambda text: float(f"{float(text):.6g}"))
    parts = (f'"{name}": {lines(value)}' for name, value in rounded.items())
    file.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def main(name, scratch):
    out = release.fixture_folder(name)
    out.mkdir()  # Never over the fixtures of an earlier release.
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    (made := scratch / "made").mkdir()
    make_inputs(made)
    answers = {"runs": make_runs(made)}
    own = {name: self_labelled(made / "trained" / name, made / "val.npz")[0] for name in RUNS}
    make_bundles(made, scratch, own)
    make_repository(made)
    make_probes(made)
    release.evaluation(made)
    make_image_store(made)
    make_repair(made)
    jobs, ids = make_job_store(made, scratch / "gate")
    pack(made, out / "stored.tar.xz")

    stored = release.unpack(scratch / "stored", name)
    bundles = sorted((stored / "bundles").iterdir())
    answers["bundles"] = {bundle.name: release.predictions(stored, bundle) for bundle in bundles}
    answers["refitted"] = {"manifests": release.refitted(stored, scratch / "bundle")}
    answers["networks"] = {
        n: release.network_answers(stored, n, scratch / "bundle", own[n]) for n in RUNS
    }
    answers["heads"] = {"gate": release.predictions(stored, "repair/repository/toy", "gate")}
    answers["int8"] = release.predictions(stored, "int8")
    answers["updated again"] = release.updated_again(stored, scratch / "again")
    with release.serve(stored / "repair") as server:
        server.client.headers["X-API-Key"] = KEY
        answers["repair"] = release.repair_answers(server)
    scored = {
        s: release.score_file(stored, scratch / f"a.{s}") for s in ("jsonl", "csv", "parquet")
    }
    answers["scored"] = without(scored, "id", "message", "error_message")
    commands = set(surface.command_facts())
    flags = [fact[8:] for fact in commands if fact.startswith("serve --") and fact.count(" ") == 1]
    names = ["bundle", "api-keys", *(f for f in flags if f != "help" and not f.startswith("no-"))]
    variables = [f"LAPLACE_SERVE_{name.upper().replace('-', '_')}" for name in names]
    facts = {
        "python": surface.python_facts(),
        "commands": commands,
        "variables": variables,
        "checked variables": surface.variables_at_fault(variables, scratch),
        "rules": surface.rule_facts(),
        "result files": surface.key_facts(scored),
    }
    with release.serve(stored) as server:
        server.client.headers["X-API-Key"] = KEY
        answers["jobs"] = {n: lasting(release.job_answers(server, jobs[n]), ids[n]) for n in jobs}
        for kind in KEPT_FOR:  # With the test's own `until`, which the sample's figures follow.
            until = reply(server, f"/v1/flagged?model=toy&kept_for={kind}").json()["images"][0][
                "time"
            ]
            answers[kind] = release.kept_images(server, kept_for=kind, until=until)
        answers["candidates"] = {m: release.candidate_answers(server, m) for m in ("toy", "parts")}
        answers["oip"] = release.oip_answers(server)
        facts["routes"] = set(surface.route_facts(server))
        facts["traffic"] = set(surface.traffic_facts(server))
    write(out / "answers.json", answers)
    write(out / "surface.json", {name: sorted(set(each)) for name, each in facts.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))

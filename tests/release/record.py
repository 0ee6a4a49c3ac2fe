"""Makes a release's fixtures with the installed laplace-serve, which must be that release.

PYTHONPATH=tests python tests/release/record.py tests/fixtures/release-VERSION
"""

import itertools
import json
import logging
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import onnx

from laplace_serve.calibration_jobs import fit
from support import release, surface
from support.command import run
from support.jobs import FAULTY_COMMAND, ended, numbered, results, submit, wait_for_progress
from support.release import IMAGES, KEY, RUNS, reply, white, without
from support.server import wait_until
from support.toy import CLASSES, toy_images, toy_model, write_toy

FACTORY = """from torch import nn


def build():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, bias=False), nn.BatchNorm2d(6), nn.Tanh(),
        nn.Conv2d(6, 8, 3, stride=2), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3),
    )
"""
POSTERIORS = {
    name: {"structure": name}
    for name in ("kron", "full", "diag", "isotropic", "feature-covariance")
} | {"factored": {"structure": "kron", "damping": "factored"}}
# Five, against three links, so that each meets several posteriors and links.
EXTRAS = [
    {},
    {"per_class": True},
    {"class_offsets": True},
    {"per_class": True, "class_offsets": True, "prior": 2.0},
    {"prior": "mmc", "false_flag_rate": 0.1, "coverage": 0.8},
]


def make_inputs(stored):
    for name, arguments in {"train": (32, 1), "val": (40, 2), "binary": (24, 3, 2)}.items():
        images, labels = toy_images(*arguments)
        images &= 0xF0  # Halves their size in the archive.
        classes = CLASSES[: labels.max() + 1]
        np.savez(stored / f"{name}.npz", images=images, labels=labels, classes=classes)
    onnx.save(toy_model(3), stored / "toy.onnx")
    onnx.save(toy_model(1), stored / "binary.onnx")
    (stored / "stripes_net.py").write_text(FACTORY)
    (stored / "images").mkdir()
    for number, image in enumerate([*IMAGES, IMAGES[0][:100]]):
        (stored / "images" / f"{number}.png").write_bytes(image)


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


def make_bundles(stored, scratch):
    toys = {count: write_toy(scratch / str(count), count, 100) for count in (1, 2, 3)}
    grid = itertools.product(POSTERIORS, ("shared", "probit", "mc"))
    bundles = {
        f"{posterior}-{link}": toys[3] | POSTERIORS[posterior] | {"link": link} | extras
        for (posterior, link), extras in zip(grid, itertools.cycle(EXTRAS))
    }
    crop = scratch / "crop.json"
    crop.write_text(json.dumps({"resize": "crop", "resize_to": 20, "filter": "bicubic"}))
    unbiased = onnx.load(toys[3]["model"])
    del unbiased.graph.node[-1].input[2], unbiased.graph.initializer[-1]
    onnx.save(unbiased, scratch / "unbiased.onnx")
    bundles |= {
        "one-logit-capped": toys[1] | {"max_far_confidence": 0.95},
        "one-logit-mc": toys[1] | {"link": "mc", "structure": "diag", "ood_score": "snr"},
        "two-logits": toys[2] | {"link": "probit", "decision_threshold": 0.7},
        "no-bias": toys[3] | {"model": scratch / "unbiased.onnx", "ood_score": "mahalanobis"},
        "cropped": toys[3] | {"preprocess": crop, "reduced_jpeg": True, "false_flag_rate": 0.3},
        "torch": {"model": "trained/built-in", "data": "train.npz", "val": "val.npz"},
    }
    with chdir(stored):
        for name, arguments in bundles.items():
            fit(**arguments, out=f"bundles/{name}", device="cpu")
    places = {"toy/old": "kron-shared", "toy/new": "diag-shared", "retired/only": "factored-probit"}
    for place, name in places.items():
        shutil.copytree(stored / "bundles" / name, stored / "repository" / place)
    run("activate", stored / "repository" / "toy", "old")


def make_stores(stored, gate):
    """By a server that is killed during a job. Gives the jobs, and the ids that they had given."""
    options = ("--batch-size", 4, "--engine-workers", 2)
    with release.serve(stored, *options, env={"GATE": str(gate)}, command=FAULTY_COMMAND) as server:
        server.client.headers["X-API-Key"] = KEY
        flag_and_label(server)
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


def flag_and_label(server):
    sent = [
        (white("PNG"), {"source": "gate", "input": "größe.png"}, ["down"]),
        (white("JPEG"), {"input": "white.jpg"}, ["across", "slanted"]),
        (white("PNG"), {}, []),
    ]
    for file, query, labels in sent:
        result = reply(server, "/v1/predict", content=file, params=query).json()
        assert result["ood"], result
        id = result["id"]
        wait_until(lambda id=id: server.client.get(f"/v1/flagged/{id}").is_success)
        for label in labels:
            assert reply(server, "/v1/feedback", json={"id": id, "label": label}).json()["stored"]


def pack(stored, file):
    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
        return None if member.name.endswith(("__pycache__", "report.html")) else member

    with tarfile.open(file, "w:xz") as archive:
        for path in sorted(stored.iterdir()):
            archive.add(path, path.name, filter=anonymous)


def lasting(job, ids):
    """Less what a job that goes on makes anew: its end, and the ids of its later results."""
    job = without(job, "message", "error_message")
    if len(ids) < len(job["results"]):
        job["job"] = without(job["job"], "finished", "expires", *(() if ids else ["started"]))
    table = list(job["csv"].values())
    for rows in (job["results"], table):
        assert [row.get("id") or None for row in rows[: len(ids)]] == ids
        rows[len(ids) :] = without(rows[len(ids) :], "id")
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


def main(out, scratch):
    out.mkdir()  # Never over the fixtures of an earlier release.
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    (made := scratch / "made").mkdir()
    make_inputs(made)
    answers = {"runs": make_runs(made)}
    make_bundles(made, scratch)
    release.evaluation(made)
    jobs, ids = make_stores(made, scratch / "gate")
    pack(made, out / "stored.tar.xz")

    stored = release.unpack(scratch / "stored", out)
    bundles = sorted((stored / "bundles").iterdir())
    answers["bundles"] = {bundle.name: release.predictions(bundle) for bundle in bundles}
    answers["refitted"] = {"manifests": release.refitted(stored, scratch / "bundle")}
    answers["networks"] = {n: release.network_answers(stored, n, scratch / "bundle") for n in RUNS}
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
        answers["flagged"] = release.flagged_answers(server)
        answers["oip"] = release.oip_answers(server)
        facts["routes"] = set(surface.route_facts(server))
        facts["traffic"] = set(surface.traffic_facts(server))
    write(out / "answers.json", answers)
    write(out / "surface.json", {name: sorted(set(each)) for name, each in facts.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).absolute(), Path(folder))

"""From a changed camera to its repair, against one running server with two sources."""

import csv
import io
import itertools
import os
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from laplace_serve.cli.main import app
from laplace_serve.client import Client, ServerError
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.models.bundle.bundle import read_bundle, read_manifest
from laplace_serve.models.bundle.repository import read_candidate, read_model_folder
from support.command import COMMAND
from support.release import without
from support.repository import write_version
from support.s3 import s3_server
from support.server import running_server, wait_until
from support.toy import CLASSES, SIZE, fit_toy, png, toy_images

KEY = "a-key-that-is-long-enough"
USUAL = toy_images(40, 5)[0]


def dimmed(count, seed):
    images, labels = toy_images(count, seed)
    return images // 4 * 3, [CLASSES[at] for at in labels]


def checked(count, seed):
    squares = np.indices((SIZE, SIZE)).sum(axis=0) % 2 * 90 + 80
    noise = np.random.default_rng(seed).normal(0, 20, (count, SIZE, SIZE, 3))
    return (squares[..., None] + noise).clip(0, 255).astype(np.uint8)


def command(*words, key=KEY):
    env = {"LAPLACE_SERVE_API_KEYS": key}
    return CliRunner().invoke(app, list(map(str, words)), env=env, catch_exceptions=False)


def refuses(message, *words, **options):
    with pytest.raises(LaplaceServeError, match=message):
        command(*words, **options)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return fit_toy(tmp_path_factory.mktemp("fit"), max_error=0.25, val_count=400)


@pytest.fixture(scope="module")
def served(bundle, tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_version(bundle, root / "toy/first", 0)
    write_version(bundle, root / "belt", 0)  # A model's folder that is itself a bundle.
    options = "--flagged-dir", root / ".store", "--sample-rate", 1, "--poll-interval", 0.05
    with running_server(root, *options, env={"LAPLACE_SERVE_API_KEYS": KEY}) as server:
        server.client.headers["X-API-Key"] = KEY
        yield server, root
        assert "Traceback" not in server.output()


def predict(server, images, source, model="toy"):
    with Client(server.url, KEY, model=model, source=source) as client:
        results = client.predict_batch(map(png, images))
    server.client.get("/v1/flagged?limit=1")  # It waits for the store.
    return results


def label(server, results, names, **more):
    body = [{"id": r["id"], "label": name, **more} for r, name in zip(results, names, strict=True)]
    receipts = server.client.post("/v1/feedback", json=body).json()["results"]
    assert all(each["stored"] for each in receipts)
    return receipts


def guards(server):
    sources = server.client.get("/v1/models/toy/drift").json()["sources"]
    return {name: each["guard"] for name, each in sources.items()}


def serving(model):
    return read_bundle(read_model_folder(model).choices()[0].folder).manifest.version


def wait_for(server, model):
    url = f"/v1/models/{model.name}"
    wait_until(lambda: server.client.get(url).json()["version"] == serving(model))


def as_kills_would_leave(model, copies, *words):
    """Runs a command, and gives copies of the model's folder from before each change to it."""
    states = {}

    def watched(change):
        def copy_first(*arguments, **keywords):
            names = tuple(sorted(map(str, model.rglob("*"))))
            if names not in states:
                states[names] = copies / str(next(numbers)) / model.name
                shutil.copytree(model, states[names])
            return change(*arguments, **keywords)

        return copy_first

    numbers = itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        done = command(*words)
    assert done.exit_code == 0, done.output
    return list(states.values()), done.stdout


def test_a_changed_source_is_stopped_labelled_and_repaired_and_the_other_never_notices(
    served, tmp_path, monkeypatch
):
    server, model = served[0], served[1] / "toy"
    update = "update", model, "--server", server.url, "--source", "gate"
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()

    def check_dock():
        """One image at a time, since a batch's size moves the last digits."""
        for image in itertools.islice(usual, 8):
            answers = predict(server, [image], "dock"), [first_version.predict(png(image))]
            assert without(answers[0], "id", "version") == without(answers[1], "id", "version")
        assert guards(server)["dock"] == "trusted"

    usual, old = iter(toy_images(200, 6)[0]), serving(model)
    first_version = Predictor.load(model / "first", device="cpu", threads=1)
    check_dock()
    images, names = dimmed(300, 1)
    # Apart, since the images of one request reach the store in any order, and the labels must not
    # have gaps there.
    predict(server, images[:100], "gate")
    results = predict(server, images[100:], "gate")
    assert guards(server)["gate"] == "source_changed"
    assert {each["decision"] for each in results[-100:]} == {"review"}
    refuses(r"no labelled image of the source 'gate'.*/review\?model=toy&source=gate", *update)
    label(server, results[-3:], names[-3:])
    refuses("needs at least .* Label more", *update)
    label(server, results, names[100:])

    # A real kill, while it has the images.
    env = os.environ | {"LAPLACE_SERVE_API_KEYS": KEY, "TMPDIR": str(scratch)}
    with subprocess.Popen([COMMAND, *update], stderr=subprocess.PIPE, env=env) as process:
        said = b""
        while b"running the network" not in said:
            line = process.stderr.readline()
            assert line, said.decode()
            said += line
        process.kill()
    assert [file for file in scratch.rglob("*") if file.is_file()] == []

    states, _ = as_kills_would_leave(model, tmp_path / "first", *update)
    first = read_candidate(model).version
    later, printed = as_kills_would_leave(model, tmp_path / "again", *update)
    assert f"in place of {first}" in printed
    assert printed.endswith(f"laplace-serve promote {model} --server {server.url}\n")
    assert [file for file in scratch.rglob("*") if file.is_file()] == []
    new = read_candidate(model)
    assert len(later) > 5
    with monkeypatch.context() as patch:  # The same labels teach the same, so that is done once.
        patch.setattr("laplace_serve.cli.update._update_each", lambda *_: (new.folder(model), []))
        for state in (*states, *later):
            assert serving(state) == old
            assert command("update", state, *update[2:]).exit_code == 0
            left = {each.name for each in state.iterdir() if each.is_dir()}
            assert (left, read_candidate(state)) == ({"first", new.folder(model).name}, new)

    # The shadow sees traffic, and nobody labels any more.
    assert {each["decision"] for each in predict(server, dimmed(100, 4)[0], "gate")} == {"review"}
    check_dock()
    promote = "promote", model, "--server", server.url
    for state in as_kills_would_leave(model, tmp_path / "promote", *promote)[0]:
        assert serving(state) in (old, new.version)
        if read_candidate(state):
            assert command("promote", state, "--force").exit_code == 0
        assert serving(state) == new.version

    wait_for(server, model)
    images, names = dimmed(200, 2)
    results = predict(server, images, "gate")
    right = np.array([each["label"] for each in results]) == names
    accepted = np.array([each["decision"] == "accept" for each in results])
    assert min(right.mean(), right[accepted].mean()) > 0.75
    assert accepted.mean() > 0.5
    assert guards(server)["gate"] == "trusted"
    check_dock()

    # The labels are all on answers of the earlier version, and still come along.
    assert command(*update).exit_code == 0
    assert read_manifest(read_candidate(model).folder(model)).heads["gate"].updated.labels == 200
    assert command("withdraw", model).exit_code == 0

    assert command("activate", model, "--previous").exit_code == 0
    wait_for(server, model)
    refuses(f"make version {new.version} again.* activate .* {new.version}$", *update)
    assert read_candidate(model) is None


def test_a_new_class_is_named_on_purpose_and_each_source_learns_from_its_own_labels(served):
    server, model = served[0], served[1] / "belt"
    update = "update", model, "--server", server.url
    images, labels = toy_images(60, 7)
    for source, count in (("left", 60), ("right", 60), ("few", 2), (None, 30), ("other", 2)):
        results = predict(server, images[:count], source, "belt")
        label(server, results, [CLASSES[at] for at in labels[:count]])
    odd = predict(server, checked(21, 0), "left", "belt")
    with Client(server.url, KEY) as client:
        with pytest.raises(ServerError, match="new_class"):
            client.feedback(odd[0]["id"], "chess board")
        for name in ("Down", "a_cross", "slánted", "down, far", "02", "NA", "=1", " ", "x" * 101):
            with pytest.raises(ServerError, match=r"no new class|cannot name a class"):
                client.feedback(odd[0]["id"], name, new_class=True)
        with pytest.raises(ServerError, match="no class_index"):
            client.feedback(odd[0]["id"], class_index=3, new_class=True)
        client.feedback(odd[0]["id"], none_of_these=True)
        receipt = client.feedback(odd[0]["id"], "chess board", new_class=True)
        client.feedback(odd[20]["id"], none_of_these=True)
    assert receipt | {"status": "corrected", "class_index": None, "correct": False} == receipt
    label(server, odd[:20], ["chess board"] * 20, new_class=True)
    new_classes = "/v1/flagged/new-classes?model=belt&kept_for=any"
    assert server.client.get(new_classes).json() == {"classes": ["chess board"]}

    refuses("add --new-class 'chess board'$", *update)
    update += ("--new-class", "chess board")
    refuses("is labelled 'wood'", *update, "--new-class", "wood")
    done = command(*update)
    assert "'other' cannot have a head" in done.stderr
    for words in ("from 5 sources", "with no source are left out", "'few' is left as it is"):
        assert words in done.stderr
    candidate = read_candidate(model)
    heads = read_manifest(candidate.folder(model)).heads
    assert {name: each.added_classes for name, each in heads.items()} == {
        "left": ("chess board",),
        "right": (),
    }
    before, after = (Predictor.load(each) for each in (model, candidate.folder(model)))
    assert after.head_version("few") == before.head_version("few")
    refuses("already has the candidate", *update[:4], "--source", "right")
    assert label(server, odd[:1], ["Chess board"])[0]["label"] == "chess board"

    assert command("promote", model, "--force").exit_code == 0
    wait_for(server, model)
    results = [odd[0], *predict(server, checked(1, 1), "left", "belt")]
    for more in ({}, {"new_class": True}):
        receipts = label(server, results, ["chess board"] * 2, **more)
        assert [(each["class_index"], each["correct"]) for each in receipts] == [(3, 0), (3, 1)]
        assert receipts[0]["status"] == "repeated"
    assert server.client.get(new_classes).json() == {"classes": []}


def test_only_labels_in_a_row_are_the_random_sample(served):
    server = served[0]
    predict(server, np.tile(USUAL // 8, (5, 1, 1, 1)), "dark")
    # In the store's order, as the review page shows them. Batches may overtake each other.
    results = server.client.get("/v1/flagged?source=dark&limit=200").json()["images"][::-1]
    picked, in_a_row = results[5:140:7], results[-40:]
    label(server, picked + in_a_row, ["down"] * 60)
    server.client.post("/v1/feedback", json={"id": results[-9]["id"], "none_of_these": True})

    def marked(column, **query):
        query = {"model": "toy", "source": "dark", "kept_for": "any", "feedback": "given"} | query
        export = zipfile.ZipFile(
            io.BytesIO(server.client.get("/v1/flagged.zip", params=query).content)
        )
        rows = list(csv.DictReader(io.StringIO(export.read("details.csv").decode("utf-8-sig"))))
        assert len(rows) == 60
        return {row["path"].removesuffix(".png") for row in rows if row[column] == "true"}

    assert marked("random_sample") == {each["id"] for each in in_a_row}
    assert marked("none_of_these") == {results[-9]["id"]}
    assert marked("random_sample", kept_for="flagged") == set(), "The flag has picked these."


def test_a_folder_in_an_object_store(served, tmp_path, monkeypatch):
    server, model = served[0], served[1] / "toy"
    images, names = dimmed(40, 3)
    label(server, predict(server, images, "far"), names)
    with s3_server() as s3:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setattr("laplace_serve.cli.server._LOAD_SECONDS", 0.1)
        url = s3.upload(model, "models/toy")
        update = "update", url, "--server", server.url, "--source", "far"
        assert f"promote {url} --server" in command(*update).stdout
        again = command(*update)  # The server reads the folder that this one is a copy of.
        assert "in place of" in again.stdout
        assert "has not loaded the new version" in again.stderr
        version = command("promote", url, "--force").stdout.split()[1]
        assert "far" in read_manifest(Path(f"{url}/{version}")).heads
        refuses(f"serves version {serving(model)}, and {url} says that {version}", *update)


def test_mistakes_are_explained_and_change_nothing(served, bundle, tmp_path):
    server, model = served[0], shutil.copytree(served[1] / "toy", tmp_path / "toy")
    update = "update", model, "--server", server.url, "--source", "spare"
    label(server, predict(server, USUAL[:2], "spare"), CLASSES[:2])
    refuses("Give --labels DATA and --out NEW", "update", model)
    refuses("Give --out NEW", "update", model, "--labels", "a.zip")
    refuses("Leave out --labels", *update, "--labels", "a.zip")
    refuses("Leave out --out", *update, "--out", "new")
    refuses("Set LAPLACE_SERVE_API_KEYS", *update, key="another-key-that-is-long")
    refuses("does not serve .* Check --server", "update", model, "--server", f"{server.url}/x")
    refuses("not like http", "update", model, "--server", "ftp://")
    refuses("one version of a model", "update", model / "first", *update[2:])
    write_version(bundle, tmp_path / "refit", 1)
    assert command("release", tmp_path / "refit", model, "--shadow").exit_code == 0
    candidate = read_candidate(model)
    refuses("already has the candidate .*withdraw", *update)
    assert read_candidate(model) == candidate


def test_a_server_of_one_bundle_with_no_store(bundle):
    with running_server(bundle) as server:
        refuses("keeps no images.* --flagged-dir", "update", bundle, "--server", server.url)

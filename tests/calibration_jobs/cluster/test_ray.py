"""The commands, on a real cluster of two nodes."""

import json
import shutil
from contextlib import suppress

import numpy as np
import psutil
import pytest

from laplace_serve.calibration_jobs import fit, recalibrate, score
from laplace_serve.models import Predictor
from laplace_serve.models.base.errors import LaplaceServeError
from support.command import flags, run
from support.ray_cluster import local_cluster
from support.s3 import s3_server
from support.toy import CLASSES, png, toy_images, write_toy


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(s3):
    with local_cluster(AWS_ENDPOINT_URL=s3.endpoint) as started:
        yield started


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Class folders of uneven sizes, with clutter, a broken file, and a table in another order."""
    root = tmp_path_factory.mktemp("photos")
    for number, (image, label) in enumerate(zip(*toy_images(330, seed=5), strict=True)):
        if label or number % 3 == 0:
            (root / "train" / CLASSES[label]).mkdir(parents=True, exist_ok=True)
            (root / "train" / CLASSES[label] / f"{number:03d}.png").write_bytes(png(image))
    (root / "train/down/broken é #1.png").write_bytes(b"\x89PNG and no more")
    (root / "train/down/notes.txt").write_text("no image")
    (root / "train/down/._000.png").write_text("clutter")
    names = sorted((str(f.relative_to(root)) for f in root.rglob("[!.]*.png")), reverse=True)
    names.insert(140, "train/gone.png")
    (root / "list.csv").write_text("\ufeffpath\r\n" + "\r\n".join(names), "utf-8")
    return root


def on(cluster, *arguments, **options):
    done = run(*arguments, "--ray", cluster.address, env=cluster.environment, **options)
    for noise in ("INFO", "WARNING", "ERROR", "Deprecat", ".cc:", ".py:", "pid="):
        assert noise not in done.stdout + done.stderr
    return done


def kill_workers_at(key, s3, cluster):
    """When this file is asked for, some of its shard has been through the network already."""
    killed = []

    def kill():
        for process in cluster.processes():
            with suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).startswith("ray::MapWorker"):
                    process.kill()
                    killed.append(process.pid)

    s3.before_download[key] = kill
    return killed


def sums(head):
    posterior, signals = head.predictive.posterior, head.flag.signals
    yield (posterior.class_vectors * posterior.class_values) @ posterior.class_vectors.T
    yield (posterior.feature_vectors * posterior.feature_values) @ posterior.feature_vectors.T
    yield signals.mean_features
    for gaussians in (signals.features, signals.stages):
        yield from (gaussians.means, gaussians.scales)
        yield gaussians.directions @ gaussians.directions.T


def assert_same_fit(one, other):
    first, second = Predictor.load(one), Predictor.load(other)
    for ours, theirs in zip(sums(first.head), sums(second.head), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6 * np.abs(theirs).max())
    for name in ("fit_images", "images", "warnings"):
        assert getattr(first.manifest.validation, name) == getattr(second.manifest.validation, name)
    images = toy_images(100, seed=7)[0]
    assert_same_results(first.predict_batch(images), second.predict_batch(images))


def assert_same_results(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        for field in ("input", "label", "ood", "prediction_set"):
            assert one.get(field) == other.get(field)
        assert one.get("error", {}).get("code") == other.get("error", {}).get("code")
        assert [each["probability"] for each in one.get("top", ())] == pytest.approx(
            [each["probability"] for each in other.get("top", ())], abs=1e-6
        )


def read(results):
    return [json.loads(line) for line in results.read_bytes().splitlines()]


def test_a_fit_equals_that_of_one_process_and_gives_its_warnings(cluster, tmp_path):
    arguments = write_toy(tmp_path)
    del arguments["val"]
    # Copies lie far apart, so the warning needs every worker's part.
    with np.load(arguments["data"]) as train:
        twice = {name: np.concatenate([train[name]] * 2) for name in ("images", "labels")}
    np.savez_compressed(arguments["data"], **twice)
    alone = fit(**arguments, out=tmp_path / "alone")
    done = on(cluster, "fit", *flags(arguments), "--out", tmp_path / "ray")
    assert_same_fit(tmp_path / "ray", tmp_path / "alone")
    assert "are also in --data" in alone.validation.warnings[1]
    assert "2 node(s), with 2 CPU worker(s)" in done.stderr


def test_a_fit_from_s3_survives_the_loss_of_a_node(cluster, s3, photos, tmp_path):
    arguments = write_toy(tmp_path) | {"data": photos / "train"}
    fit(**arguments, out=tmp_path / "alone")
    arguments["data"] = s3.upload(photos / "train", "fit set")
    # It claims a GPU, and so gets all the work, and holds the validation features when it dies.
    nodes = [cluster.add_node(num_gpus=1)]

    def replace_the_node():
        for process in (nodes[0], *nodes[0].children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        nodes.append(cluster.add_node(num_gpus=1))

    key = f"fit set/slanted/{max((photos / 'train/slanted').iterdir()).name}"
    s3.before_download[key] = replace_the_node
    try:
        words = ("fit", *flags(arguments), "--out", tmp_path / "ray", "--ray", cluster.address)
        done = run(*words, env=cluster.environment)
    finally:
        cluster.remove_node(nodes[-1])
    assert "with 1 GPU worker(s)" in done.stderr
    assert "A Ray worker failed" in done.stderr
    assert "The features of 200 images were lost" in done.stderr
    assert s3.downloads[key] == 2  # once by the lost node, and once for all the sums
    assert_same_fit(tmp_path / "ray", tmp_path / "alone")
    assert "Skipped 2 unreadable file(s) in s3://bucket/fit set:" in done.stderr
    assert "down/broken é #1.png" in done.stderr


def test_scores_keep_their_order_when_workers_are_killed(
    cluster, s3, photos, tiny_bundle, tmp_path
):
    # The workers must use the head of the source, which answers unlike the bundle's own.
    (images, labels), bundle = toy_images(100, seed=3), tmp_path / "bundle"
    recalibrate(tiny_bundle, (images // 2, labels), out=bundle, source="gate")
    score(bundle, photos / "list.csv", out=tmp_path / "alone.jsonl", source="gate")
    alone = read(tmp_path / "alone.jsonl")
    url = s3.upload(photos, "scored")
    killed = kill_workers_at(f"scored/{alone[250]['input']}", s3, cluster)
    options = "--source", "gate", "--out", tmp_path / "ray.jsonl"
    done = on(cluster, "score", bundle, f"{url}/list.csv", *options)
    assert killed
    assert "A Ray worker failed" in done.stderr
    assert_same_results(read(tmp_path / "ray.jsonl"), alone)
    assert "2 unreadable" in done.stdout


def test_files_that_a_worker_cannot_see_stop_the_job(cluster, photos, tiny_bundle, tmp_path):
    shutil.copy(next(photos.rglob("0*.png")), tmp_path / "here.png")
    # Each process has a working folder of its own, as each machine has a disk.
    (tmp_path / "list.csv").write_text("path\n/proc/self/cwd/here.png\n")
    words = ("score", tiny_bundle, "list.csv", "--out", "out.csv")
    done = on(cluster, *words, cwd=tmp_path, succeeds=False)
    assert "Every node needs the data at the same path" in done.stderr
    assert not (tmp_path / "out.csv").exists()


def test_a_web_server_is_not_taken_for_a_cluster(s3, tiny_bundle, tmp_path):
    with pytest.raises(LaplaceServeError, match="perhaps Ray's dashboard"):
        score(tiny_bundle, tmp_path, out=tmp_path / "a.csv", ray=s3.endpoint.split("//")[1])


def test_a_node_without_the_package_is_named(cluster, photos, tiny_bundle, tmp_path):
    (tmp_path / "laplace_serve.py").write_text("raise ModuleNotFoundError('not installed')")
    raylet = cluster.add_node(env_vars={"PYTHONPATH": str(tmp_path)})
    try:
        words = ("score", tiny_bundle, photos / "train", "--out", tmp_path / "out.csv")
        done = on(cluster, *words, succeeds=False)
    finally:
        cluster.remove_node(raylet)
    assert "node 127.0.0.1 lacks laplace-serve" in done.stderr

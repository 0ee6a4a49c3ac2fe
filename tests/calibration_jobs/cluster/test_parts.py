"""What needs no running cluster."""

import socket
import sys
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pytest

from laplace_serve.calibration_jobs import score
from laplace_serve.calibration_jobs.base.rows import Rows
from laplace_serve.calibration_jobs.cluster.connection import Cluster, plan_workers
from laplace_serve.calibration_jobs.cluster.workers import make_shards
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.calibration_jobs.fitting.statistics import fit_statistics
from laplace_serve.models.base.choices import Structure
from laplace_serve.models.base.errors import LaplaceServeError
from laplace_serve.models.bundle.manifest import FitSettings
from support.layers import World


@dataclass(frozen=True)
class RowsInParts(Rows):
    def accumulate(self, description, empty):
        total, parts = empty(), np.digitize(np.arange(len(self)), [1, 300])
        for part in range(3):
            total.merge(Rows(self.read, parts == part).accumulate(description, empty))
        return total


@pytest.mark.parametrize("structure", get_args(Structure))
def test_merged_sums_equal_one_sum(structure):
    world, settings = World(), FitSettings(structure=structure)
    drawn = world.draw(1000)[0]
    whole, merged = (
        fit_statistics(world.layer, kind.of(drawn), settings) for kind in (Rows, RowsInParts)
    )
    np.testing.assert_allclose(
        merged.posterior.logit_variances(drawn.features),
        whole.posterior.logit_variances(drawn.features),
        rtol=1e-9,
    )
    np.testing.assert_allclose(
        merged.signals.features.distances(drawn.features),
        whole.signals.features.distances(drawn.features),
        rtol=1e-6,
    )


def test_a_worker_reads_the_shards_of_an_npz_in_any_order(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(600, 4, 4), dtype=np.uint8)
    np.savez_compressed(tmp_path / "a.npz", images=images)
    shards = list(make_shards(open_dataset(tmp_path / "a.npz"), workers=2))
    for shard in (shards[at] for at in (1, 2, 4, 0, 3, 3)):
        np.testing.assert_array_equal(list(shard.items()), images[shard.start :][:128])


def test_a_worker_refuses_another_npz_at_the_same_path(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.zeros((2, 4, 4), np.uint8))
    (shard,) = make_shards(open_dataset(tmp_path / "a.npz"), workers=2)
    np.savez(tmp_path / "a.npz", images=np.ones((2, 4, 4), np.uint8))
    with pytest.raises(LaplaceServeError, match="is another file"):
        list(shard.items())


def test_workers_get_a_gpu_each_when_the_device_allows():
    nodes = [{"CPU": 4}, {"CPU": 24, "GPU": 4}, {"CPU": 32, "GPU": 1}]
    assert plan_workers(nodes, "cuda") == Cluster(60, 5, "cuda:0", cpus_each=6, gpus_each=1)
    assert plan_workers(nodes, "auto").gpus_each == 1
    assert plan_workers(nodes, "cpu") == Cluster(60, 60, "cpu", cpus_each=1, gpus_each=0)
    assert plan_workers(nodes[:1], "auto").device == "cpu"
    for offered, device, message in [
        (nodes[:1], "cuda", "offers a GPU"),
        (nodes, "cuda:1", "Ray picks"),
        ([], "auto", "offers a CPU"),
    ]:
        with pytest.raises(LaplaceServeError, match=message):
            plan_workers(offered, device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ray": "127.0.0.1:{port}"}, "No Ray cluster answers at 127.0.0.1"),
        ({"ray": "ray://127.0.0.1:{port}"}, "HOST:PORT, or auto"),
        ({"data": "s3://bucket/images"}, "s3://bucket/images is in an object store.*--ray"),
        ({"data": "s3://name:secret@bucket/images"}, "^(?!.*secret).*in the environment"),
        ({"out": "s3://bucket/out.csv"}, "--out must be a path on this machine"),
        ({"out": "az://bucket/out.csv"}, "--out must be a path on this machine"),
    ],
)
def test_a_wrong_address_is_explained(tiny_bundle, tmp_path, options, message):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        given = {name: text.format(port=deaf.getsockname()[1]) for name, text in options.items()}
        with pytest.raises(LaplaceServeError, match=message):
            score(tiny_bundle, **{"data": tmp_path, "out": tmp_path / "out.csv"} | given)


def test_the_missing_extra_is_named(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(LaplaceServeError, match=r'pip install "\.\[ray\]"'):
        score(tiny_bundle, tmp_path, out=tmp_path / "out.csv", ray="auto")

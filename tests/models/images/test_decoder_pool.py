"""Decoding in processes, as `run_in_order` does it."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from laplace_serve.models.base.errors import ImageError, ImageTooLargeError
from laplace_serve.models.base.processes import ARE_SUPPORTED
from laplace_serve.models.engines import pipeline
from laplace_serve.models.engines.pipeline import Batching, run_in_order
from laplace_serve.models.images import batches, memory
from laplace_serve.models.images.batches import Unread
from laplace_serve.models.images.preprocessing import Preprocessing
from support import readers
from support.server import PATIENCE, wait_until
from support.toy import png

pytestmark = pytest.mark.skipif(not ARE_SUPPORTED, reason="needs Linux")

RULE = Preprocessing(size=8, mean=0.5, std=0.25)
FILES = [png(x) for x in np.random.default_rng(0).integers(256, size=(8, 20, 30, 3), dtype="u1")]
HANGING = """
import sys
sys.path[:] = sys.argv[2:]
from laplace_serve.models.engines.pipeline import Batching, run_in_order
from laplace_serve.models.images.batches import Unread
from laplace_serve.models.images.preprocessing import Preprocessing
from support.readers import hang
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
rule = Preprocessing(size=8, mean=0, std=1)
list(run_in_order([(0, Unread(hang, sys.argv[1]))], rule, len, Batching(processes=1)))
"""


def decoded(sources, processes):
    """Each image's error or pixels, in batches of four."""
    batching = Batching(2, 4 * 3 * 8 * 8, processes=processes)
    return [
        (key, repr(row) if isinstance(row, ImageError) else batch.output[row])
        for batch in run_in_order(enumerate(sources), RULE, lambda pixels: pixels, batching)
        for key, row in batch.rows
    ]


def assert_same(found, expected):
    assert [key for key, _ in found] == [key for key, _ in expected]
    for (_, ours), (_, theirs) in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)


def test_processes_give_what_threads_give_and_then_end(caplog, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)  # as in conda's Python
    grey, deep = np.full((9, 9), 7, np.uint8), np.full((9, 9), 700, np.uint16)
    sources = [*FILES[:3], grey, b"text", deep, *FILES[3:5], *[ImageTooLargeError("big")] * 4]
    before = set(psutil.Process().children())
    found = decoded(3 * sources, processes=2)
    assert_same(found, decoded(3 * sources, processes=0))
    assert [found[at][1].dtype for at in (3, 5)] == [np.uint8, np.float32]
    assert set(psutil.Process().children()) <= before
    assert not caplog.records


def test_only_an_image_that_ends_its_process_twice_is_lost(tmp_path):
    (tmp_path / "unlucky").write_bytes(FILES[3])
    faulty = [Unread(readers.die, ""), FILES[2], Unread(readers.die_once, f"{tmp_path}/unlucky")]
    expected = [FILES[0], ImageError(batches.CRASHED), *FILES[2:]]
    assert_same(decoded([FILES[0], *faulty, *FILES[4:]], 1), decoded(expected, 0))


def test_a_fault_that_is_no_image_s_ends_the_run():
    with pytest.raises(KeyError, match="name"):
        decoded([Unread(readers.fail, "name")], processes=1)


@pytest.mark.parametrize("interpreter", ["/bin/false", "/no/such/file"])
def test_threads_take_over_where_processes_do_not_start(monkeypatch, caplog, interpreter):
    monkeypatch.setattr(sys, "executable", interpreter)
    assert_same(decoded(FILES, processes=2), decoded(FILES, processes=0))
    assert caplog.text.count("Decoding on threads") == 1


def test_processes_wait_for_this_process_s_budget(monkeypatch):
    budget, claimed = memory.Budget(2**20), []
    acquire = budget.acquire

    def noting(claim):
        claimed.append(claim.size)
        acquire(claim)

    monkeypatch.setattr(memory, "DEFAULT_BUDGET", budget)
    monkeypatch.setattr(budget, "acquire", noting)
    small, large = np.zeros((9, 9, 3), np.uint8), png(np.zeros((600, 600, 3), np.uint8))
    decoded([*[small] * 5, large, large[:99], large], processes=1)
    # Once a batch and once for the larger pictures. A share that was kept would block the next.
    assert sorted(size == budget.largest for size in claimed) == [False, False, True]
    with memory.Claim() as everything:
        everything.reserve(budget.largest)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_decoder_ends_with_its_parent(tmp_path, ending):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    command = [sys.executable, "-c", HANGING, tmp_path / "busy", *sys.path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as parent:
        try:
            wait_until((tmp_path / "busy").exists)
            (decoder,) = psutil.Process(parent.pid).children()
            decoder.suspend()
            parent.send_signal(ending)
            parent.wait(PATIENCE)
        finally:
            parent.kill()
    wait_until(lambda: has_ended(decoder))


@pytest.mark.parametrize(
    ("device", "cpus", "gigabytes", "side", "images", "processes"),
    [
        ("cuda:0", 16, 64, 224, 5000, 16),
        ("cuda:0", 16, 2, 224, 5000, 4),
        ("cuda:0", 16, 64, 224, 300, 0),
        ("cuda:0", 2, 64, 224, 5000, 0),
        ("cpu", 16, 64, 224, 5000, 0),
        ("cpu", 16, 64, 32, 5000, 16),
    ],
)
def test_processes_are_used_where_they_pay(
    monkeypatch, device, cpus, gigabytes, side, images, processes
):
    monkeypatch.setattr(pipeline, "available_cpus", lambda: cpus)
    monkeypatch.setattr(pipeline, "memory_limit", lambda: gigabytes << 30)
    engine, rule = SimpleNamespace(device=device), Preprocessing(size=side, mean=0, std=1)
    batching = Batching.for_one_thread(engine)
    assert batching.processes == 0
    assert batching.with_processes(engine, rule, images).processes == processes

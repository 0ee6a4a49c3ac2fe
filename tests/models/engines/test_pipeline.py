import threading
from itertools import count, islice

import numpy as np
import pytest

from laplace_serve.models.base.errors import ImageError
from laplace_serve.models.engines.pipeline import Batching, run_in_order
from laplace_serve.models.images.batches import Unread
from laplace_serve.models.images.preprocessing import Preprocessing

RULE = Preprocessing(size=1, channels="gray", mean=0, std=1 / 255)
PATIENCE = 60
BATCHINGS = [Batching(1, 4), Batching(2, 4), Batching(3, 4, decodes_ahead=False)]


def numbered(numbers):
    return ((number, np.full((1, 1), number % 256, np.uint8)) for number in numbers)


def levels(pixels):
    return pixels.ravel().round().tolist()


@pytest.mark.parametrize("batching", BATCHINGS)
def test_every_image_keeps_its_place_among_unreadable_ones(batching):
    bad = {1, 4, 5, 6, 7, 49}
    unreadable = [b"text", ImageError("gone")]
    images = [(n, unreadable[n % 2] if n in bad else image) for n, image in numbered(range(50))]
    found = [
        (key, None if isinstance(row, ImageError) else batch.output[row])
        for batch in run_in_order(images, RULE, levels, batching)
        for key, row in batch.rows
    ]
    assert found == [(n, None if n in bad else n) for n in range(50)]


@pytest.mark.parametrize("batching", BATCHINGS)
def test_without_processes_the_callers_thread_reads_the_files(batching):
    readers = []

    def read(file):
        readers.append(threading.current_thread())
        return ImageError(file)

    list(run_in_order([(n, Unread(read, "gone")) for n in range(9)], RULE, len, batching))
    assert readers == [threading.current_thread()] * 9


def test_a_gpu_gets_batches_that_need_no_padding():
    batches = run_in_order(numbered(range(70)), RULE, len, Batching(2, 49, in_powers_of_two=True))
    assert [batch.output for batch in batches] == [32, 32, 6]


def test_later_batches_pass_a_slow_one_and_still_come_after_it():
    last_has_run = threading.Event()

    def run(pixels):
        first = levels(pixels)[0]
        if first == 0:
            assert last_has_run.wait(PATIENCE)
        if first == 12:
            last_has_run.set()
        return first

    batches = run_in_order(numbered(range(16)), RULE, run, Batching(2, 4, decodes_ahead=False))
    assert [batch.output for batch in batches] == [0, 4, 8, 12]


def test_the_next_batch_is_decoded_while_the_only_call_runs(monkeypatch):
    decoded, calls, decode = threading.Event(), threading.Lock(), Preprocessing.decode

    def noting(self, image, claim):
        if image.item() == 7:
            decoded.set()
        return decode(self, image, claim=claim)

    def run(pixels):
        assert calls.acquire(blocking=False)
        assert decoded.wait(PATIENCE)
        threading.Event().wait(0.02)  # Room for a second call to enter, if it could.
        calls.release()

    monkeypatch.setattr(Preprocessing, "decode", noting)
    assert len(list(run_in_order(numbered(range(12)), RULE, run, Batching(1, 4)))) == 3


@pytest.mark.parametrize("batching", BATCHINGS)
def test_an_endless_stream_is_read_a_few_batches_ahead_and_leaves_no_thread(batching):
    numbers, threads = count(), set(threading.enumerate())
    batches = run_in_order(numbered(numbers), RULE, levels, batching)
    assert len(list(islice(batches, 10))) == 10
    batches.close()
    assert next(numbers) <= 4 * (10 + 2 * batching.calls)
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("batching", BATCHINGS)
def test_a_failure_of_the_engine_reaches_the_caller(batching):
    def run(pixels):
        raise MemoryError

    with pytest.raises(MemoryError):
        list(run_in_order(numbered(range(99)), RULE, run, batching))

"""The engines' tests for a GPU, as plain functions, since that machine may lack pytest."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier
from typing import Any
from unittest import mock

import numpy as np

from laplace_serve.models.base.backbone import Activations
from laplace_serve.models.base.errors import DeviceError
from laplace_serve.models.bundle.load_check import TOLERANCE, run_load_check
from laplace_serve.models.engines import Engine
from laplace_serve.models.engines.batcher import PaddedEngine

from .subjects import NORMALISATION, Subject, normalise

# That of float32 is tight enough that TF32 fails.
LIMITS = {"float32": 5e-5, "float16": TOLERANCE}


def assert_close(engine: Engine, given: Activations, expected: Activations) -> None:
    for ours, theirs in zip(given, expected, strict=True):
        np.testing.assert_equal((ours.shape, ours.dtype), (theirs.shape, np.float32))
        error = (np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max()
        if not error <= LIMITS[engine.precision]:
            raise AssertionError(f"relative error {error:.1e}, over {LIMITS[engine.precision]}")


def the_probes_are_reproduced(engine: Engine, subject: Subject) -> None:
    run_load_check(engine, subject.reference_inputs, subject.pixels.shape[1:], normalise)


def other_features_are_refused(engine: Engine, subject: Subject) -> None:
    other = replace(subject.reference_inputs, features=subject.reference_inputs.features * 1.02)
    try:
        run_load_check(engine, other, subject.pixels.shape[1:], normalise)
    except DeviceError:
        return
    raise AssertionError("the engine passed probes that are 2% off")


def padded_and_split_batches_give_plain_torchs_answers(engine: Engine, subject: Subject) -> None:
    for count in (1, 3, 8, 9, 17, 66):
        pixels, expected = subject.batch(count, first=count)
        assert_close(engine, engine.run(pixels), expected)


def threads_get_their_own_answers(engine: Engine, subject: Subject) -> None:
    batches = [subject.batch(1 + index % 3, first=index) for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(engine.run, [pixels for pixels, _ in batches]))
    for answer, (_, expected) in zip(answers, batches, strict=True):
        assert_close(engine, answer, expected)


def uint8_is_normalised_on_the_device(engine: PaddedEngine, subject: Subject) -> None:
    for count in (1, 9, 66):
        levels, expected = subject.batch_of_levels(count, first=count)
        assert_close(engine, engine.run(levels, NORMALISATION), expected)
    levels, expected = subject.batch_of_levels(3)
    swapped = np.ascontiguousarray(levels[..., ::-1])
    assert_close(engine, engine.run(swapped, NORMALISATION._replace(is_bgr=True)), expected)


def callers_that_wait_are_joined_into_batches(engine: PaddedEngine, subject: Subject) -> None:
    callers, upload, batches = 16, engine._runner.upload, []
    start = Barrier(callers)

    def slow_upload(*arguments: Any) -> Any:
        batches.append(None)
        time.sleep(0.05 * (len(batches) <= 2))  # However fast the device is, the others now wait.
        return upload(*arguments)

    def call(index: int) -> None:
        # Some send float32, which must not join the uint8 of the others.
        normalisation = NORMALISATION if index % 4 else None
        batch = subject.batch_of_levels if normalisation else subject.batch
        pixels, expected = batch(1 + index % 3, first=index)
        start.wait()
        assert_close(engine, engine.run(pixels, normalisation), expected)

    with (
        mock.patch.object(engine._runner, "upload", slow_upload),
        ThreadPoolExecutor(callers) as pool,
    ):
        list(pool.map(call, range(callers)))
    if len(batches) >= callers:
        raise AssertionError(f"{callers} calls at once ran as {len(batches)} batches")


def an_overflowing_image_harms_no_other(engine: Engine, subject: Subject) -> None:
    pixels, expected = subject.batch(5)
    pixels[0] = 3e38
    others = (Activations(*(part[1:] for part in each)) for each in (engine.run(pixels), expected))
    assert_close(engine, *others)


CHECKS = (
    the_probes_are_reproduced,
    other_features_are_refused,
    padded_and_split_batches_give_plain_torchs_answers,
    threads_get_their_own_answers,
    uint8_is_normalised_on_the_device,
    callers_that_wait_are_joined_into_batches,
    an_overflowing_image_harms_no_other,
)

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.calibration_jobs.fitting.features import FeatureExtractor
from laplace_serve.calibration_jobs.fitting.spoiled_copies import (
    KINDS,
    CopyPlan,
    SpoiledCopies,
    for_scaled_images,
    spoil,
)
from laplace_serve.models import LaplaceServeError
from laplace_serve.models.images.preprocessing import Preprocessing
from support.toy import PREPROCESSING, png, toy_images


@pytest.mark.parametrize("kind", KINDS)
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3]), st.floats(0, 1))
def test_a_copy_of_any_shape_keeps_it_in_eight_bits(kind, height, width, channels, strength):
    rng = np.random.default_rng(0)
    image = rng.random((height, width, channels), np.float32)
    copy = spoil(image, kind, strength, rng)
    assert (copy.shape, copy.dtype) == (image.shape, np.uint8)


@pytest.mark.parametrize("kind", KINDS)
def test_a_greater_strength_spoils_more(kind):
    images = toy_images(20)[0]

    def damage(strength):
        rng = np.random.default_rng(0)
        copies = [spoil(image / np.float32(255), kind, strength, rng) for image in images]
        return np.abs(np.subtract(copies, images, dtype=float)).mean()

    assert damage(0.05) < damage(0.6)


@given(st.integers(19, 20_000), st.integers(1, 100_000))
def test_the_plan_is_even_and_costs_less_than_the_fit_itself(validation, fit):
    plan = CopyPlan.draw(validation, fit)
    assert len(plan.kinds) <= max(min(0.6 * (validation + fit), 4000), 240)
    assert np.ptp(np.bincount(plan.originals, minlength=validation)) <= 1
    streams = Counter(zip(plan.kinds.tolist(), (3 * plan.strengths).astype(int), strict=True))
    assert len(streams) == 3 * len(KINDS)
    assert max(streams.values()) - min(streams.values()) <= 2


def test_the_bars_of_a_letterbox_are_not_spoiled(tmp_path):
    np.savez(tmp_path / "wide.npz", images=toy_images(30)[0][:, :8])
    rule = Preprocessing(**PREPROCESSING, resize="letterbox", pad=0.5)
    copies = SpoiledCopies(open_dataset(tmp_path / "wide.npz"), rule, CopyPlan.draw(30, 30))
    plain = for_scaled_images(FeatureExtractor(None, "", rule, tmp_path)).preprocessing
    inputs = np.stack([plain.scaled(copy) for copy in copies.items()])
    assert (np.delete(inputs, np.s_[4:12], axis=2) == 0.5).all()
    assert (inputs[:, :, 4:12] != 0.5).all()


def test_copies_are_the_same_from_an_npz_from_files_and_after_a_resume(tmp_path):
    images, plan = toy_images(30)[0], CopyPlan.draw(30, 30)
    np.savez_compressed(tmp_path / "set.npz", images=images)
    (tmp_path / "files").mkdir()
    for index, image in enumerate(images):
        (tmp_path / "files" / f"{index:02}.png").write_bytes(png(image))
    packed, files = (
        SpoiledCopies(open_dataset(tmp_path / name), Preprocessing(**PREPROCESSING), plan)
        for name in ("set.npz", "files")
    )
    whole = np.stack(list(packed.items()))
    np.testing.assert_array_equal(list(files.items()), whole)
    np.testing.assert_array_equal(list(packed.items(101)), whole[101:])
    np.testing.assert_array_equal(packed.item(7), whole[7])

    (tmp_path / "files" / "03.png").unlink()
    with pytest.raises(LaplaceServeError, match=r"03\.png changed during the fit"):
        list(files.items())


@pytest.mark.parametrize(("kind", "times"), [("zoom in", 1 / 2), ("zoom out", 2)])
def test_half_a_zoom_halves_or_doubles_the_stripes_in_view(kind, times):
    stripes = np.broadcast_to(np.float32(np.arange(128) // 8 % 2)[:, None], (96, 128, 3))
    row = spoil(stripes, kind, 0.5, np.random.default_rng(0))[40, :, 0] > 127
    assert np.count_nonzero(np.diff(row)) == pytest.approx(15 * times, abs=2)

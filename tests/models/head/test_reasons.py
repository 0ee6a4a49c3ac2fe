import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter, uniform_filter

from laplace_serve.models.images.preprocessing import Preprocessing
from laplace_serve.models.images.reasons import (
    PixelRanges,
    PixelStatistics,
    measure_pixels,
    reason_names,
)


def scenes(count, seed, side=48, channels=3):
    """Smooth shapes with some fine texture, in varying light."""
    rng = np.random.default_rng(seed)
    shapes = gaussian_filter(rng.normal(size=(count, 1, side, side)), (0, 0, 2, 2))
    light, tint = rng.uniform(0.4, 0.6, (count, 1, 1, 1)), rng.normal(0, 0.01, (count, channels))
    grain = rng.normal(0, 0.015, (count, channels, side, side))
    return (light + np.tanh(8 * shapes) / 4 + tint[:, :, None, None] + grain).clip(0, 1)


def statistics(images):
    return measure_pixels(images.clip(0, 1).astype(np.float32), (0,), (1,))


CHANGES = {
    "darker": lambda images: images / 4,
    "brighter": lambda images: images + 0.3,
    "low_contrast": lambda images: 0.5 + (images - 0.5) / 4,
    "blurrier": lambda images: uniform_filter(images, (1, 1, 7, 7)),
    "noisier": lambda images: images + np.random.default_rng(0).normal(0, 0.1, images.shape),
    "colour_shift": lambda images: images * np.array([1.3, 1, 0.7])[:, None, None],
    "blank": lambda images: np.full_like(images, 0.5),
    "unfamiliar_content": lambda images: images[..., ::-1],
}


@pytest.mark.parametrize("reason", CHANGES)
def test_each_change_gets_its_own_reason_first(reason):
    usual = PixelRanges.of(statistics(scenes(300, 0)))
    strengths = usual.strengths(statistics(CHANGES[reason](scenes(100, 1))))
    least = 0.6 if reason == "unfamiliar_content" else 0.95
    assert np.mean([reason_names(row)[0] == reason for row in strengths]) >= least


@pytest.mark.parametrize("reason", ["darker", "blurrier", "noisier", "blank"])
def test_what_the_validation_images_share_is_no_reason(reason):
    change = CHANGES[reason]
    usual = PixelRanges.of(statistics(change(scenes(300, 0))))
    strengths = usual.strengths(statistics(change(scenes(100, 1))))
    assert np.mean([reason in reason_names(row) for row in strengths]) < 0.2


@pytest.mark.parametrize("pad", [0, 0.447])
@pytest.mark.parametrize("part", [np.s_[..., :27, :], np.s_[..., :30]], ids=["wide", "tall"])
def test_the_bars_of_a_letterbox_hide_no_reason(pad, part):
    rule = Preprocessing(size=48, resize="letterbox", pad=pad, mean=0.5, std=0.25)

    def boxed(images):
        levels = (255 * images[part].clip(0, 1)).round().astype(np.uint8).transpose(0, 2, 3, 1)
        return rule.pixel_statistics(np.stack([rule.prepare(image) for image in levels]))

    usual = PixelRanges.of(boxed(scenes(200, 0)))
    for reason in ("darker", "blurrier", "blank"):
        strengths = usual.strengths(boxed(CHANGES[reason](scenes(20, 1))))
        assert {reason_names(row)[0] for row in strengths} == {reason}


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 3]))
def test_any_size_is_measured_alike_in_any_batch_and_under_any_normalisation(rows, columns, depth):
    images = np.random.default_rng(0).random((3, depth, rows, columns), np.float32)
    plain = statistics(images)
    assert plain.shape == (3, len(PixelStatistics._fields))
    assert np.isfinite(plain).all()
    images[0, :, : rows // 2] = images[0, :, rows // 2 + 1 :] = images[2] = 0
    assert np.isfinite(measure_pixels(images, (0,), (1,), pad=(0,))).all()
    alone = measure_pixels((images[1:2] - 0.4) / 0.2, (0.4,), (0.2,))
    np.testing.assert_allclose(alone[0], plain[1], atol=2e-3)


def test_brightness_and_contrast_are_the_mean_and_deviation_of_the_grey_level():
    images = scenes(4, 0)
    measured, grey = PixelStatistics(*statistics(images).T), images.mean(axis=1)
    np.testing.assert_allclose(np.exp(measured.brightness) - 0.02, grey.mean(axis=(1, 2)), 1e-4)
    np.testing.assert_allclose(np.exp(measured.contrast), grey.std(axis=(1, 2)), 1e-3)


def test_a_flagged_image_has_a_reason_even_if_its_statistics_overflowed():
    usual = PixelRanges.of(statistics(scenes(50, 0)))
    (strengths,) = usual.strengths(np.full((1, len(PixelStatistics._fields)), np.nan))
    assert reason_names(strengths) == ["unfamiliar_content"]


def first_reasons(images, surprise=3.0):
    usual, measured = PixelRanges.of(statistics(scenes(300, 0))), statistics(images)
    surprises = np.full((len(images), 8), surprise)
    strengths = usual.with_content(usual.strengths(measured), measured, surprises)
    return [reason_names(row)[0] for row in strengths]


@pytest.mark.parametrize("reason", ["darker", "brighter", "blurrier", "noisier"])
def test_a_real_fault_stays_first_unless_the_network_is_far_more_surprised(reason):
    images = CHANGES[reason](scenes(100, 1))
    assert first_reasons(images).count(reason) >= 95
    assert set(first_reasons(images, surprise=200)) == {"unfamiliar_content"}


@pytest.mark.parametrize(
    ("moved", "expected"),
    [
        ({"brightness": 3, "grain": -100}, ["unfamiliar_content", "brighter"]),
        ({"brightness": 3, "grain": -100, "shadows": 4}, ["brighter"]),
        ({"brightness": 3, "grain": -100, "contrast": -0.9}, ["brighter"]),
        ({"brightness": 3}, ["brighter"]),
        ({"grain": 2}, ["unfamiliar_content", "noisier"]),
        ({"grain": 2, "detail": 2}, ["noisier"]),
    ],
    ids=["white paper", "lifted", "washed out", "a scene", "wood", "noise"],
)
def test_content_that_only_looks_like_a_fault_is_unfamiliar_first(moved, expected):
    usual = PixelRanges.of(statistics(scenes(300, 0)))
    steps = np.array([[moved.get(name, 0) for name in PixelStatistics._fields]])
    measured = usual.middle + steps * np.where(steps < 0, usual.below, usual.above)
    (strengths,) = usual.with_content(usual.strengths(measured), measured, np.full((1, 8), 3.0))
    assert reason_names(strengths) == expected

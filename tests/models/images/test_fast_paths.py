import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from laplace_serve.models.base.errors import ImageError, ImageTooLargeError, SettingsError
from laplace_serve.models.images import decoding as images
from laplace_serve.models.images import resizing
from laplace_serve.models.images.decoding import small_plain_png
from laplace_serve.models.images.preprocessing import Preprocessing, build_preprocessing

RULES = {
    "stretch": {"size": (20, 45)},
    "crop": {"size": 32, "resize": "crop", "resize_to": 35, "filter": "bicubic"},
    "letterbox": {"size": (40, 32), "resize": "letterbox", "pad": 0.5, "channels": "gray"},
}


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def waves(width, height, mode="RGB", orientation=1, **options):
    """A JPEG that is smooth enough to survive reduction, and steep enough to show any shift."""
    y, x = np.mgrid[:height, :width]
    planes = [np.sin(14 * x / width), np.sin(14 * y / height + 1), np.sin(9 * (x + y) / width)]
    image = Image.fromarray((128 + 120 * np.dstack(planes)).astype(np.uint8)).convert(mode)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(image, "JPEG", quality=98, subsampling=0, exif=exif, **options)


def full_and_reduced(**settings):
    return [Preprocessing(mean=0, std=1, reduced_jpeg=on, **settings) for on in (False, True)]


def assert_differs_only_a_little(data, **settings):
    full, reduced = (rule.scaled(data) for rule in full_and_reduced(**settings))
    assert 0 < 255 * np.abs(full - reduced).mean() < 1


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("rule", RULES)
def test_reduced_decoding_moves_nothing_in_any_orientation(rule, orientation):
    # One pixel past a multiple of 8, so the last reduced row and column are nearly all spare.
    assert_differs_only_a_little(waves(569, 401, orientation=orientation), **RULES[rule])


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("mode", ["L", "CMYK"])
def test_grey_and_cmyk_are_reduced_too(mode, progressive):
    assert_differs_only_a_little(waves(569, 401, mode, 6, progressive=progressive), **RULES["crop"])


def test_nothing_moves_where_only_the_cropped_part_is_resized(monkeypatch):
    monkeypatch.setattr(resizing, "_MAX_RESIZED_PIXELS", 100)
    assert_differs_only_a_little(waves(569, 401, orientation=3), **RULES["crop"])


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 8), st.integers(1, 12))
def test_a_picture_is_reduced_as_far_as_the_resize_allows(width, height, orientation, least):
    data = waves(width, height, "L", orientation)
    upright = images.read_picture(data)[0].size
    picture, reduction = images.read_picture(
        data, lambda *_: (3 * least, 6 * least), max_pixels=10**6, deep_colour=False
    )
    # A third more than the resize needs.
    fitting = [s for s in (2, 4, 8) if upright[0] >= 8 * least * s and upright[1] >= 4 * least * s]
    scale = max(fitting, default=1)
    assert picture.size == tuple(-(-side // scale) for side in upright)
    assert (reduction and reduction.size) == (upright if fitting else None)


def test_small_jpegs_and_other_formats_keep_their_pixels():
    full, reduced = full_and_reduced(**RULES["crop"])
    large = Image.open(io.BytesIO(waves(400, 300)))
    for image in (waves(130, 93), saved(large, "PNG"), large):
        np.testing.assert_array_equal(reduced.prepare(image), full.prepare(image))


def test_a_lossless_jpeg_is_not_reduced():
    codecs = pytest.importorskip("imagecodecs")
    data = bytes(codecs.jpeg8_encode(np.tri(200, dtype=np.uint8) * 200, lossless=True))
    full, reduced = full_and_reduced(size=16)
    np.testing.assert_array_equal(reduced.prepare(data), full.prepare(data))


def test_reduced_decoding_still_refuses_truncated_and_oversized_files():
    data, rule = waves(400, 300), full_and_reduced(size=16)[1]
    with pytest.raises(ImageError, match="truncated"):
        rule.prepare(data[: len(data) // 2])
    with pytest.raises(ImageTooLargeError, match="400x300"):
        rule.prepare(data, max_pixels=100_000)


@pytest.mark.parametrize("name", ["nearest", "opencv-bilinear"])
def test_filters_that_do_not_average_are_refused(name):
    with pytest.raises(SettingsError, match="--no-reduced-jpeg"):
        build_preprocessing({"size": 8, "mean": 0, "std": 1, "filter": name, "reduced_jpeg": True})


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3)])
def test_the_png_shortcut_agrees_with_pillow_on_every_damaged_copy(shape, monkeypatch):
    def outcome(data):
        try:
            return np.asarray(images.read_picture(data)[0]).tolist()
        except ImageError as error:
            return str(error)

    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    data = saved(Image.fromarray(pixels), "PNG")
    np.testing.assert_array_equal(small_plain_png(data, 35), pixels)
    assert small_plain_png(data, 34) is None
    copies = [data[:at] for at in range(len(data))]
    copies += [data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :] for at in range(len(data))]
    quick = list(map(outcome, copies))
    monkeypatch.setattr(images, "small_plain_png", lambda *_: None)
    assert quick == list(map(outcome, copies))


@pytest.mark.parametrize("channels", ["rgb", "bgr", "gray"])
@pytest.mark.parametrize("resize", [{}, {"resize": "crop", "resize_to": 9}])
@pytest.mark.parametrize("form", [np.asarray, lambda image: saved(image, "PNG")])
def test_an_array_or_png_of_the_networks_size_is_prepared_like_its_picture(channels, resize, form):
    rule = Preprocessing(size=(5, 7), channels=channels, mean=0.4, std=0.3, **resize)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8))
    np.testing.assert_array_equal(rule.prepare(form(picture)), rule.prepare(picture))
    with pytest.raises(ImageTooLargeError):
        rule.prepare(form(picture), max_pixels=34)

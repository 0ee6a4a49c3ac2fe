import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from laplace_serve.models.base.errors import ImageError, ImageTooLargeError
from laplace_serve.models.images.preprocessing import Preprocessing

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
sides = st.integers(1, 70)
sizes = st.tuples(sides, sides)
filters = st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"])


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def plain(**options):
    return Preprocessing(**{"mean": 0, "std": 1} | options)


def levels(rule, image):
    return np.rint(rule.scaled(image) * 255).astype(int)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def transforms():
    return pytest.importorskip("torchvision.transforms")


@settings(max_examples=200)
@given(source=sizes, size=sizes, resize_to=st.none() | sides | sizes, filter=filters)
def test_pixels_equal_torchvisions(transforms, source, size, resize_to, filter):
    image = Image.fromarray(noise(*source, 3))
    steps = [
        transforms.Resize(resize_to or size, transforms.InterpolationMode(filter)),
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
    resize = "crop" if resize_to else "stretch"
    rule = plain(size=size, resize=resize, resize_to=resize_to, filter=filter, mean=MEAN, std=STD)
    pixels = rule.prepare(image)
    assert (pixels.dtype, pixels.shape, pixels.flags.c_contiguous) == (np.float32, rule.shape, True)
    np.testing.assert_allclose(pixels, transforms.Compose(steps)(image).numpy(), atol=1e-6)


@pytest.mark.parametrize(("rounding", "kept"), [("round", [2, 3]), ("floor", [1, 2])])
def test_an_odd_margin_is_halved_as_asked(rounding, kept):
    rule = plain(size=2, resize="crop", crop_rounding=rounding)
    assert levels(rule, np.array([range(5)] * 2, np.uint8))[0, 0].tolist() == kept


@given(source=sizes, size=sizes)
def test_a_crop_without_resize_to_covers_the_input(source, size):
    assert plain(size=size, resize="crop").scaled(np.full(source, 255, np.uint8)).min() == 1


def test_letterbox_centres_the_whole_image_on_the_pad_colour():
    rule = plain(size=(5, 4), resize="letterbox", pad=(0.2, 0.4, 0.6))
    pixels = levels(rule, np.full((4, 8), 255, np.uint8))
    assert (pixels[:, 1:3] == 255).all()
    assert (pixels[:, [0, 3, 4]].T == [51, 102, 153]).all()


def test_opencv_bilinear_equals_cv2_resize():
    source = (np.arange(15).reshape(3, 5) ** 2 * 37 % 256).astype(np.uint8)
    from_cv2 = [[12, 148, 79], [81, 69, 118], [121, 91, 123], [119, 208, 92]]
    rule = plain(size=(4, 3), filter="opencv-bilinear")
    assert levels(rule, source)[0].tolist() == from_cv2
    np.testing.assert_allclose(levels(rule, source.astype(np.uint16) * 257)[0], from_cv2, atol=1)


@pytest.mark.parametrize("shape", [(1, 60_000), (60_000, 1)])
@pytest.mark.parametrize("filter", ["bilinear", "opencv-bilinear"])
def test_a_thin_strip_is_not_enlarged_whole(shape, filter, monkeypatch):
    resize = Image.Image.resize

    def resize_within_reason(image, size, *arguments):
        assert size[0] * size[1] < 1e6
        return resize(image, size, *arguments)

    monkeypatch.setattr(Image.Image, "resize", resize_within_reason)
    strip = np.zeros(60_000, np.uint8)
    strip[29_995:30_005] = 255
    rule = plain(size=224, resize="crop", resize_to=256, filter=filter)
    assert rule.scaled(strip.reshape(shape)).min() == 1


def test_mean_and_std_follow_the_networks_channel_order():
    red = np.array([[[255, 0, 0]]], np.uint8)
    rule = plain(size=1, channels="bgr", mean=(0.1, 0.2, 0.3), std=0.5)
    np.testing.assert_allclose(rule.prepare(red).ravel(), [-0.2, -0.4, 1.4], rtol=1e-6)


def test_grey_is_pillows_luma_at_either_depth():
    colour, rule = noise(9, 7, 3), plain(size=(5, 4), channels="gray")
    expected = np.asarray(Image.fromarray(colour).convert("L").resize((4, 5), Image.BILINEAR))
    np.testing.assert_array_equal(levels(rule, colour), expected[None])
    np.testing.assert_allclose(levels(rule, colour.astype(np.uint16) * 257), expected[None], atol=1)


@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 2), (9, 7, 3), (9, 7, 4)])
def test_bytes_arrays_and_pillow_images_agree(shape):
    pixels, rule = noise(*shape), plain(size=5)
    for same in (png(pixels), Image.open(io.BytesIO(png(pixels))), np.atleast_3d(pixels)):
        np.testing.assert_array_equal(rule.prepare(same), rule.prepare(pixels))
        with pytest.raises(ImageTooLargeError):
            rule.prepare(same, max_pixels=62)


def test_12_bit_images_keep_their_depth_through_resizing():
    pixels = np.array([[1000, 1001]], np.uint16)
    rule = plain(size=1, channels="gray", intensity_range=(0, 4095))
    for image in (pixels, png(pixels), Image.fromarray(pixels.astype(np.float32))):
        assert rule.scaled(image).item() * 4095 == pytest.approx(1000.5, abs=1e-3)


def test_the_intensity_range_clips_deep_images_and_leaves_8_bit_ones_alone():
    rule = plain(size=(1, 3), channels="gray", intensity_range=(1000, 2000))
    assert levels(rule, np.array([[5, 1200, 9000]], np.uint16)).ravel().tolist() == [0, 51, 255]
    assert levels(rule, np.array([[5, 120, 250]], np.uint8)).ravel().tolist() == [5, 120, 250]


def test_normalise_takes_a_batch_and_neither_clips_nor_changes_it():
    batch = np.full((2, 3, 1, 1), 2000, np.float32)
    normalised = plain(size=1, mean=MEAN, std=STD).normalise(batch)
    np.testing.assert_allclose(normalised[1].ravel(), (2000 - np.array(MEAN)) / STD, rtol=1e-6)
    assert (batch == 2000).all()


@pytest.mark.parametrize(
    ("image", "advice"),
    [
        (noise(3, 32, 32), "height, width, channels"),
        (noise(0, 4), "empty"),
        (np.zeros((4, 4), np.float32), "uint8"),
        ("cat.jpg", "read_bytes"),
    ],
)
def test_what_is_not_one_image_is_refused(image, advice):
    with pytest.raises(ImageError, match=advice):
        plain(size=4).prepare(image)


def test_the_rule_survives_json_and_describes_itself():
    rule = plain(size=(224, 192), resize="crop", resize_to=256, mean=MEAN, std=0.5)
    assert Preprocessing.model_validate_json(rule.model_dump_json()) == rule
    assert rule.describe() == (
        "shorter side to 256 (bilinear), centre crop 224x192, RGB, mean 0.485,0.456,0.406, std 0.5"
    )

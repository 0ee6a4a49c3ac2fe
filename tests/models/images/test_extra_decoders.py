import io
import sys

import numpy as np
import pytest
from PIL import Image

from laplace_serve.models.base.errors import ImageError, ImageTooLargeError
from laplace_serve.models.images.decoding import decode_image
from laplace_serve.models.images.preprocessing import Preprocessing

imagecodecs = pytest.importorskip("imagecodecs")
tifffile = pytest.importorskip("tifffile")

UNIT = np.random.default_rng(0).random((20, 24, 5))
RGB_12_BITS = (UNIT[..., :3] * 4095).astype(np.uint16)


def tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


def assert_shows(data, unit):
    shown = np.asarray(decode_image(data).convert("RGB"))
    np.testing.assert_allclose(shown, np.broadcast_to(unit * 255, shown.shape), atol=2.5)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
@pytest.mark.parametrize("bands", [1, 2, 3, 4])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_tiffs_read_alike_in_every_byte_order_and_layout(dtype, white, bands, compression):
    unit = UNIT[..., :bands]
    samples = (unit * white).astype(dtype)
    options = {"photometric": "rgb" if bands > 2 else "minisblack", "compression": compression}
    if bands in (2, 4):
        options["extrasamples"] = ["unassalpha"]
        unit = unit[..., :-1] * unit[..., -1:] + 1 - unit[..., -1:]
    for order in "<>":
        assert_shows(tiff(samples.squeeze(), byteorder=order, **options), unit)
        if bands > 1:
            planes = samples.transpose(2, 0, 1)
            assert_shows(tiff(planes, byteorder=order, planarconfig="separate", **options), unit)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1), ("f8", 1)])
def test_a_tiff_whose_zero_is_white_is_inverted(dtype, white):
    data = tiff((UNIT[..., 0] * white).astype(dtype), photometric="miniswhite")
    assert_shows(data, 1 - UNIT[..., :1])


def test_a_float_tiff_is_turned_upright():
    data = tiff(UNIT[..., :3], photometric="rgb", extratags=[(0x0112, "H", 1, 6)])
    assert_shows(data, np.rot90(UNIT[..., :3], -1))


def test_a_multispectral_tiff_is_refused():
    with pytest.raises(ImageError, match="5 bands"):
        decode_image(tiff(UNIT, photometric="minisblack", planarconfig="contig"))


@pytest.fixture(params=["TIFF", "JPEG"])
def beyond_pillow(request):
    if request.param == "TIFF":
        return tiff(UNIT[..., :3], photometric="rgb")
    return imagecodecs.jpeg8_encode(RGB_12_BITS, bitspersample=12)


def test_rare_kinds_are_refused_when_truncated_or_too_large(beyond_pillow):
    assert decode_image(beyond_pillow).size == (24, 20)
    with pytest.raises(ImageError, match="truncated"):
        decode_image(beyond_pillow[:-40])
    with pytest.raises(ImageTooLargeError):
        decode_image(beyond_pillow, max_pixels=479)


def test_rare_kinds_without_the_extra_give_the_install_command(beyond_pillow, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ImageError, match=r'pip install ".\[codecs\]"'):
        decode_image(beyond_pillow)


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, lambda a: tiff(a, photometric="rgb")])
def test_an_intensity_range_keeps_the_depth_of_colour_files(encode):
    rule = Preprocessing(size=(20, 24), mean=0, std=1, intensity_range=(0, 4095))
    expected = RGB_12_BITS.transpose(2, 0, 1) / 4095
    np.testing.assert_allclose(rule.scaled(encode(RGB_12_BITS)), expected, atol=1e-6)


def test_heic_is_turned_upright_once_and_held_to_the_pixel_limit():
    pillow_heif = pytest.importorskip("pillow_heif")
    image = Image.new("RGB", (96, 64))
    image.paste("white", (0, 0, 48, 64))
    image.getexif()[0x0112] = 6
    file = io.BytesIO()
    pillow_heif.encode("RGB", image.size, image.tobytes(), file, exif=image.getexif().tobytes())
    pixels = np.asarray(decode_image(file.getvalue()))
    assert pixels.shape == (96, 64, 3)
    assert pixels[:40].min() > 240 > 15 > pixels[56:].max()
    with pytest.raises(ImageTooLargeError):
        decode_image(file.getvalue(), max_pixels=1000)

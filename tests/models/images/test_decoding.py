import io
import struct
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile, ImageOps

from laplace_serve.models.base.errors import ImageError, ImageTooLargeError
from laplace_serve.models.images.decoding import decode_image
from laplace_serve.models.io.files import IMAGE_SUFFIXES

NOISE = np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8)
FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO"]
WHITE = [255, 255, 255]


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, format, **options)
    return file.getvalue()


def shown(data):
    return np.asarray(decode_image(data).convert("RGB"))


def exif(orientation):
    block = Image.Exif()
    block[0x0112] = orientation
    return block.tobytes()


def png(width, height, bits, colour_type, rows, transparent=None):
    """What Pillow cannot write: other depths, and headers that promise more than follows."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0),
        *([b"tRNS" + transparent] if transparent else []),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND",
    ]
    framed = [(len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("format", FORMATS)
def test_ordinary_files_give_the_pixels_of_a_training_pipeline(format):
    data = saved(NOISE, format)
    np.testing.assert_array_equal(shown(data), Image.open(io.BytesIO(data)).convert("RGB"))


def test_an_rgb_profile_is_ignored_as_in_training():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ")
    profile = red_for_blue.replace(b"?XYZ", b"bXYZ")
    np.testing.assert_array_equal(shown(saved(NOISE, icc_profile=profile)), NOISE)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_turned_upright_once(format, orientation):
    data = saved(NOISE, format, exif=exif(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(ImageOps.exif_transpose(decode_image(data)), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("block", [b"junk", b"MM\0*\xff\xff\xff\xff", b"II*\0\x08\0\0\0\x09\0ab"])
def test_a_damaged_exif_block_does_not_cost_the_picture(format, block):
    data = saved(NOISE, format, exif=b"Exif\0\0" + block)
    np.testing.assert_array_equal(shown(data), shown(saved(NOISE, format)))


def test_orientation_survives_damage_after_it_without_a_warning():
    promises_nine_entries = exif(6).replace(b"\0\x01\x01\x12", b"\0\x09\x01\x12")
    data = saved(NOISE, "JPEG", exif=promises_nine_entries)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert decode_image(data).size == (40, 56)
        filters = list(warnings.filters)
        with ThreadPoolExecutor(4) as pool:
            assert {image.size for image in pool.map(decode_image, [data] * 16)} == {(40, 56)}
        assert warnings.filters == filters
    assert not seen


def test_alpha_is_composited_on_white():
    pixels = np.array([[[9, 9, 9, 0], [0, 0, 0, 51], [200, 10, 20, 255]]], np.uint8)
    assert shown(saved(pixels)).tolist() == [[WHITE, [204] * 3, [200, 10, 20]]]
    assert shown(saved(pixels[..., 2:])).tolist() == [[WHITE, [204] * 3, [20] * 3]]


def test_palette_transparency_is_composited_on_white():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([0, 0, 0, 200, 10, 20])
    assert shown(saved(image, transparency=b"\x33\xff")).tolist() == [[[204] * 3, [200, 10, 20]]]
    assert shown(saved(image, "GIF", transparency=0)).tolist() == [[WHITE, [200, 10, 20]]]


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "transparent"),
    [
        (2, 0, bytes([0b10_01_0000]), b"\0\x02"),
        (4, 0, b"\x35", b"\0\x03"),
        (8, 0, b"\x03\x55", b"\0\x03"),
        (16, 0, b"\x12\x34\x55\x55", b"\x12\x34"),
        (16, 2, b"\x12\x34" * 3 + b"\x55" * 6, b"\x12\x34" * 3),
    ],
)
def test_a_transparent_colour_turns_white_at_every_depth(bits, colour_type, row, transparent):
    assert shown(png(2, 1, bits, colour_type, [row], transparent)).tolist() == [[WHITE, [85] * 3]]


@pytest.mark.parametrize("profile", [None, b"damaged"])
def test_cmyk_keeps_its_colour(profile):
    data = saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", icc_profile=profile)
    assert shown(data)[0, 0].tolist() == [255, 0, 0]


def test_cmyk_follows_its_profile():
    # The least ICC profile: one table, by which every mix of inks leaves the paper white.
    curve, matrix = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
    table = (
        b"mft1"
        + bytes([0, 0, 0, 0, 4, 3, 2, 0])
        + matrix
        + curve * 4
        + b"\xff\x80\x80" * 16
        + curve * 3
    )
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    data = saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", icc_profile=profile)
    np.testing.assert_allclose(shown(data), 255, atol=2)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM", "JPEG2000"])
def test_16_bit_grey_is_scaled_not_clipped(format):
    data = saved(NOISE[..., 0].astype(np.uint16) * 257, format)
    np.testing.assert_array_equal(decode_image(data), NOISE[..., 0])


@pytest.mark.parametrize(("value", "cause"), [(900, "intensity_range"), (np.nan, "NaN")])
def test_floats_on_an_unknown_scale_are_refused(value, cause):
    with pytest.raises(ImageError, match=cause):
        decode_image(saved(np.array([[0, value]], np.float32), "TIFF"))


@pytest.mark.parametrize("format", ["GIF", "PNG", "TIFF"])
def test_the_first_frame_is_read(format):
    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    data = saved(red, format, save_all=True, append_images=[blue])
    assert shown(data)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("pillow_pads", [False, True])
def test_a_truncated_file_is_refused(format, pillow_pads, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", pillow_pads)
    data = saved(NOISE, format)
    with pytest.raises(ImageError, match="damaged"):
        decode_image(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("format", FORMATS)
def test_the_pixel_limit_holds_in_every_format(format):
    data = saved(NOISE[:32, :32], format)
    decode_image(data, max_pixels=32 * 32)
    with pytest.raises(ImageTooLargeError, match="32x32"):
        decode_image(data, max_pixels=32 * 32 - 1)


@pytest.mark.parametrize("side", [12_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(side):
    header_only = png(side, side, 8, 0, [])
    icon = struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(header_only), 22)
    for data in (header_only, icon + header_only):
        with pytest.raises(ImageTooLargeError, match="Scale it down"):
            decode_image(data)


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        (b"", "empty"),
        (b"II*\0" + bytes(124) + b"DICM", "dcmj2pnm"),
        (b"%PDF-1.7\n", "pdftoppm"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "PostScript"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (b"<!DOCTYPE html><svg/>", "HTML"),
        (b"\0\0\0\x18ftypmp42", "video"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"/9j/4AAQSkZJRg", "base64"),
        (b"BMW.jpg", "text"),
        (saved(NOISE, "PCX"), "known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_for_what_they_are(data, advice):
    with pytest.raises(ImageError, match=advice):
        decode_image(data)


def test_heic_without_its_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r'pip install ".\[heic\]"'):
        decode_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


@pytest.mark.parametrize("format", FORMATS)
@given(changes=st.dictionaries(st.integers(0, 199), st.integers(0, 255), max_size=6))
@example(changes={134: 0})  # a TIFF from which tifffile reads no samples
def test_damage_raises_nothing_but_image_errors(format, changes):
    data = bytearray(saved(NOISE[:16, :16], format))
    for position, value in changes.items():
        data[position] = value
    try:
        image = decode_image(bytes(data), max_pixels=10_000)
    except ImageError:
        return
    assert image.mode in ("L", "RGB")


def test_real_files_of_every_format_are_read(real_data):
    for module in ("pillow_heif", "imagecodecs", "tifffile"):
        pytest.importorskip(module)
    files = [path for path in real_data.glob("formats/*/*") if path.suffix in IMAGE_SUFFIXES]
    refused = {}
    for path in files:
        try:
            decode_image(path.read_bytes())
        except ImageError as error:
            refused[path.name] = str(error)
    assert len(files) == 217
    assert list(refused) == ["simple_osm_tile_alpha.avif"]
    assert "compact header" in refused["simple_osm_tile_alpha.avif"]


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        *((f"exif/Portrait_{turn}.jpg", "exif/Portrait_1.jpg") for turn in (2, 5, 8)),
        ("pngsuite/tbbn0g04.png", "pngsuite/tbwn0g16.png"),
        ("jpeg/testorig12.jpg", "jpeg/testorig.jpg"),
        ("tiff/hpredict_cmyk.tiff", "tiff/hpredict.tiff"),
    ],
)
def test_real_files_of_one_picture_look_alike(real_data, name, twin):
    pytest.importorskip("imagecodecs")
    first, second = (shown((real_data / "formats" / n).read_bytes()) for n in (name, twin))
    assert np.abs(first.astype(np.int16) - second).mean() < 5

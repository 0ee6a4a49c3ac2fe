import tracemalloc

import numpy as np
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from laplace_serve.models.images import resizing
from laplace_serve.models.images.resizing import Span, resize_window, resizing_bytes

SHARES = st.floats(0, 1)


def noise(width, height, levels):
    """With two levels, sums overshoot both ends, and at whole ratios they fall on halves."""
    steps = np.random.default_rng(width).integers(levels, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(steps * (255 // (levels - 1)))


def span(resized, start, length):
    offset = int(start * (resized - 1))
    return Span(resized, offset, max(int(length * (resized - offset)), 1))


@st.composite
def sizes(draw):
    width = draw(st.integers(97, 2000))
    height = draw(st.integers(max(-(-(256**2) // width), 97), 640 * 480 // width))
    narrower = draw(st.integers(1, width - 96))
    lower = draw(st.integers(1, min(height - 96, 2 * narrower - 1)))
    return (width, height), (width - narrower, height - lower)


@settings(max_examples=100)
@given(
    sizes(),
    st.sampled_from([2, 256]),
    st.tuples(SHARES, SHARES, SHARES, SHARES),
    st.none() | st.tuples(*[st.integers(0, 7)] * 4),
)
@example(((256, 256), (235, 235)), 256, (0, 1, 0, 1), None)
@example(((448, 448), (224, 224)), 2, (0, 1, 0, 1), None)
@example(((300, 375), (224, 224)), 256, (0, 1, 0, 1), None)
@example(((300, 375), (224, 224)), 256, (0, 1, 0, 1), (7, 0, 7, 0))
def test_every_pixel_is_pillow_s(both, levels, shares, eighths):
    (width, height), resized = both
    assume(resizing.matrices_suit(*both, "bicubic"))
    image, box = noise(width, height, levels), None
    if eighths:  # as a reduced JPEG has
        left, top, right, bottom = (each / 8 for each in eighths)
        box = (left, top, width - right, height - bottom)
    columns, rows = span(resized[0], *shares[:2]), span(resized[1], *shares[2:])
    expected = np.asarray(image.resize(resized, Image.Resampling.BICUBIC, box))
    found = resize_window(image, rows, columns, "bicubic", box)
    assert_array_equal(found, expected[np.ix_(rows.kept, columns.kept)])


def test_a_picture_that_pillow_may_resize_downward_first_is_left_to_it():
    image = noise(260, 700, 256)
    found = resize_window(image, Span(224, 0, 224), Span(224, 0, 224), "bicubic")
    assert_array_equal(found, image.resize((224, 224), Image.Resampling.BICUBIC))


def test_it_takes_no_more_memory_than_is_reserved():
    image = noise(256, 256, 256)
    tracemalloc.start()
    try:
        resize_window(image, Span(255, 0, 255), Span(255, 0, 255), "bicubic")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 24 * 256**2 < peak <= resizing_bytes(256, 256, 255, "bicubic", may_shrink=False)

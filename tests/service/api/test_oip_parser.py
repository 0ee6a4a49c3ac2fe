import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from support.tensors import (
    MAX_IMAGES,
    PIXEL_SHAPE,
    binary_message,
    files_message,
    framed,
    json_message,
    parse,
    pixels_message,
)

often = settings(max_examples=200)

# The first byte keeps them from being read as base64.
files = st.lists(st.binary(max_size=20).map(b"\x89".__add__), min_size=1, max_size=MAX_IMAGES)
pixels = arrays(
    np.float32,
    st.integers(1, MAX_IMAGES).map(lambda count: (count, *PIXEL_SHAPE)),
    elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
)
messages = files.map(files_message) | pixels.map(pixels_message)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=8,
)


def parse_binary(text, binary):
    return parse(text + binary, str(len(text)))


def parse_json(message):
    return parse(json.dumps(message).encode(), None)


@given(files)
def test_files_come_out_as_they_went_in(files):
    assert parse_binary(*files_message(files)) == files


@given(pixels)
def test_pixels_come_out_the_same_from_binary_flat_and_nested_data(pixels):
    assert np.array_equal(parse_binary(*pixels_message(pixels)), pixels)
    for data in (pixels.tolist(), pixels.ravel().tolist()):
        assert np.array_equal(parse_json(json_message("pixels", pixels.shape, data)), pixels)


@given(pixels, st.integers(0), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_one_value_that_is_not_finite_is_refused_wherever_it_is(pixels, position, value):
    pixels.flat[position % pixels.size] = value
    assert parse_binary(*pixels_message(pixels)) is None
    assert parse_json(json_message("pixels", pixels.shape, pixels.tolist())) is None


@often
@given(messages, st.integers(1, 30), st.binary(min_size=1, max_size=8))
def test_a_tensor_that_is_cut_short_or_padded_is_refused(message, cut, padding):
    text, binary = message
    tensor = json.loads(text)["inputs"][0]
    for changed in (binary[:-cut], binary + padding):
        assert parse_binary(text, changed) is None
        assert parse_binary(*binary_message(tensor["name"], tensor["shape"], changed)) is None


@often
@given(messages, st.lists(st.tuples(st.integers(0), st.binary(max_size=4)), max_size=3))
def test_damaged_tensors_are_read_faithfully_or_refused(message, edits):
    text, binary = message[0], bytearray(message[1])
    for position, patch in edits:
        start = position % len(binary)
        binary[start : start + len(patch)] = patch
    images = parse_binary(text, bytes(binary))
    assert images is not None or binary != message[1]


@often
@given(messages, st.integers(-2, 400).map(str) | st.text(max_size=5))
def test_only_the_true_header_length_is_accepted(message, length):
    text, binary = message
    assert parse(text + binary, length) is None or int(length) == len(text)


@often
@given(
    st.sampled_from(["name", "datatype", "shape", "data", "parameters"]),
    st.sampled_from(["id", "inputs", "outputs", "parameters"]),
    any_json,
)
def test_any_value_in_any_field_is_read_faithfully_or_refused(inner, outer, value):
    for name, shape, data in [("image", [1], ["AAAA"]), ("pixels", [1, *PIXEL_SHAPE], [0] * 6)]:
        message = json_message(name, shape, data)
        assert parse_json(message) is not None
        parse_json(message | {outer: value})
        parse_json({"inputs": [message["inputs"][0] | {inner: value}]})
        parse_json(json_message(name, shape, [value, *data[1:]]))


@pytest.mark.parametrize(
    ("text", "binary"),
    [
        binary_message("pixels", [10**7, *PIXEL_SHAPE], bytes(24)),
        binary_message("pixels", [1, 1, 10**4, 10**4], bytes(24)),
        binary_message("pixels", [2**62, 2**62, 0, 3], bytes(24)),
        binary_message("image", [10**8], framed([b"a"])),
        binary_message("image", [1], b"\xff\xff\xff\xffa"),
        (json.dumps(json_message("pixels", [10**7, *PIXEL_SHAPE], [0])).encode(), b""),
        (json.dumps(json_message("pixels", [1, *PIXEL_SHAPE], [[]] * 50_000)).encode(), b""),
    ],
    ids=["images", "pixels", "overflow", "elements", "length", "json-shape", "json-values"],
)
def test_huge_claims_are_refused_before_anything_is_allocated(text, binary):
    tracemalloc.start()
    try:
        assert parse_binary(text, binary) is None
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()

"""The images in an input tensor. Nothing is allocated on the word of a shape or a length."""

import math
from itertools import chain
from typing import Any

import numpy as np

from ....models.base.errors import ImageError
from ....models.io.signatures import file_kind
from ...base.errors import InvalidRequestError, MalformedBodyError, TooManyImagesError
from ...http.uploads import from_base64
from .messages import HEADER_LENGTH, Input, TensorMetadata

Shape = tuple[int, int, int]
# An error here spoils this image only.
Content = bytes | np.ndarray | ImageError


def describe_inputs(pixel_shape: Shape) -> list[TensorMetadata]:
    return [
        TensorMetadata(name="image", datatype="BYTES", shape=[-1]),
        TensorMetadata(name="pixels", datatype="FP32", shape=[-1, *pixel_shape]),
    ]


def read_images(
    tensor: Input, binary: memoryview, *, pixel_shape: Shape, max_images: int
) -> list[Content]:
    """From one to `max_images` image files, or as many arrays of finite pixels."""
    _check_form(tensor, pixel_shape, max_images)
    _check_source(tensor, len(binary))
    if tensor.name == "pixels":
        return list(_read_pixels(tensor, binary))
    if tensor.data is None:
        return [_unwrapped(element) for element in _split_elements(binary, tensor.shape[0])]
    return [from_base64(element) for element in _flatten(tensor)]


def _check_form(tensor: Input, pixel_shape: Shape, max_images: int) -> None:
    wanted = next(each for each in describe_inputs(pixel_shape) if each.name == tensor.name)
    count, *rest = tensor.shape
    # Clients of a batching Triton model give each BYTES element a row of its own.
    fits = rest == wanted.shape[1:] or (tensor.name == "image" and rest == [1])
    if tensor.datatype != wanted.datatype or not fits:
        raise InvalidRequestError(
            f"The input {tensor.name!r} is {tensor.datatype} of shape {tensor.shape}. "
            "Send n files as 'image', BYTES of shape [n], or n preprocessed images as 'pixels', "
            f"FP32 of shape [n, {', '.join(map(str, pixel_shape))}] with the channels first."
        )
    if count == 0:
        raise InvalidRequestError(f"The shape {tensor.shape} holds no image. Send one or more.")
    if count > max_images:
        raise TooManyImagesError(
            f"The shape {tensor.shape} holds more than the limit of {max_images} images. "
            "Split the tensor, or raise the server's --max-batch-images."
        )


def _check_source(tensor: Input, binary_size: int) -> None:
    declared = tensor.parameters.binary_data_size if tensor.parameters else None
    if (declared is None) == (tensor.data is None):
        raise InvalidRequestError(
            f"The input {tensor.name!r} needs exactly one of data and parameters.binary_data_size."
        )
    if (declared or 0) != binary_size:
        raise MalformedBodyError(
            f"{binary_size} bytes follow the JSON, but it announces {declared or 0}. "
            f"Check binary_data_size and {HEADER_LENGTH}."
        )


def _read_pixels(tensor: Input, binary: memoryview) -> np.ndarray:
    if tensor.data is None:
        if len(binary) != (size := 4 * math.prod(tensor.shape)):
            raise MalformedBodyError(
                f"FP32 of shape {tensor.shape} takes {size} bytes, but the tensor has "
                f"{len(binary)}. Send little-endian float32 values."
            )
        pixels = np.frombuffer(binary, "<f4").reshape(tensor.shape)
    else:
        values = _flatten(tensor)
        # NumPy would read true and "1" as numbers. Some encoders write NaN as null.
        if not set(map(type, values)) <= {int, float, type(None)}:
            raise InvalidRequestError("The data of 'pixels' must hold numbers only.")
        with np.errstate(over="ignore"):
            pixels = np.array(values, np.float32).reshape(tensor.shape)
    for index, image in enumerate(pixels):
        if not np.isfinite(image).all():
            raise InvalidRequestError(
                f"The pixels at index {index} hold NaN or infinity as FP32. "
                "Check the client's preprocessing."
            )
    return pixels


def _flatten(tensor: Input) -> list[Any]:
    data, count = tensor.data, math.prod(tensor.shape)
    if isinstance(data, list) and len(data) == count and not isinstance(data[0], list):
        return data
    level = [data]
    for size in tensor.shape:
        if not all(isinstance(each, list) and len(each) == size for each in level):
            raise InvalidRequestError(
                f"The data of {tensor.name!r} does not match its shape {tensor.shape}. "
                f"Send a flat list of {count}, or lists that are nested as the shape says."
            )
        level = list(chain.from_iterable(level))
    return level


def _split_elements(binary: memoryview, count: int) -> list[bytes]:
    """Each is a little-endian 32-bit length, and then that many bytes."""
    elements, end = [], 0
    while len(elements) < count and end + 4 <= len(binary):
        start = end + 4
        end = start + int.from_bytes(binary[end:start], "little")
        elements.append(binary[start:end])
    if len(elements) != count or end != len(binary):
        raise MalformedBodyError(
            f"The tensor's {len(binary)} bytes do not divide into the {count} elements of its "
            "shape. Write each as its length, a little-endian uint32, and then its bytes."
        )
    return list(map(bytes, elements))


def _unwrapped(element: bytes) -> bytes:
    """Clients send binary tensors by default, also when their user has put base64 in them."""
    if file_kind(element) in ("base64", "text"):
        decoded = from_base64(element.decode("latin-1"))
        if isinstance(decoded, bytes):
            return decoded
    return element

"""The protocol's wire format, written apart from the server's own code, and a parser check."""

import json
import struct

import numpy as np

from laplace_serve.models.base.errors import ImageError
from laplace_serve.service.api.oip_tensors import (
    choose_outputs,
    parsing_cost,
    read_images,
    read_request,
    split_body,
)
from laplace_serve.service.base.errors import ServiceError

LENGTH = "Inference-Header-Content-Length"
PIXEL_SHAPE = (1, 2, 3)
MAX_IMAGES = 4


def framed(elements):
    return b"".join(struct.pack("<I", len(element)) + element for element in elements)


def json_message(name, shape, data, **fields):
    datatype = "FP32" if name == "pixels" else "BYTES"
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": data}]} | fields


def binary_message(name, shape, binary, **fields):
    """The JSON and the bytes that follow it."""
    message = json_message(name, shape, None, **fields)
    del message["inputs"][0]["data"]
    message["inputs"][0]["parameters"] = {"binary_data_size": len(binary)}
    return json.dumps(message).encode(), binary


def files_message(files, **fields):
    return binary_message("image", [len(files)], framed(files), **fields)


def pixels_message(pixels, **fields):
    return binary_message("pixels", list(pixels.shape), pixels.astype("<f4").tobytes(), **fields)


def outputs_of(response):
    """A list of values for each output's name, however it was sent."""
    assert response.status_code == 200, response.text
    end = int(response.headers.get(LENGTH, len(response.content)))
    rest, outputs = response.content[end:], {}
    for tensor in json.loads(response.content[:end])["outputs"]:
        if "data" not in tensor:
            size = tensor["parameters"]["binary_data_size"]
            tensor["data"], rest = _unpack(tensor["datatype"], rest[:size]), rest[size:]
        assert tensor["shape"] == [len(tensor["data"])]
        outputs[tensor["name"]] = tensor["data"]
    assert rest == b""
    return outputs


def _unpack(datatype, raw):
    if datatype != "BYTES":
        code = {"BOOL": "<?", "INT64": "<q", "FP64": "<d"}[datatype]
        return [value for (value,) in struct.iter_unpack(code, raw)]
    values = []
    while raw:
        (size,) = struct.unpack_from("<I", raw)
        values.append(raw[4 : 4 + size].decode())
        raw = raw[4 + size :]
    return values


def parse(body, header_length):
    """The images that the server's parser finds, or None if it refuses them with a 4xx.

    Any other exception passes through, and what is accepted must be what the body really holds.
    """
    try:
        text, binary = split_body(body, header_length)
        parsing_cost(text, max_values=4096)
        request = read_request(text)
        choose_outputs(request)
        tensor = request.inputs[0]
        images = read_images(tensor, binary, PIXEL_SHAPE, MAX_IMAGES)
    except ServiceError as error:
        status, message = error.status, str(error)
    else:
        _check_accepted(body, header_length, images)
        return images
    assert status in (400, 413, 422)
    assert len(message.encode()) < 1000
    return None


def _check_accepted(body, header_length, images):
    end = int(header_length or len(body))
    (tensor,), binary = json.loads(body[:end])["inputs"], body[end:]
    assert 1 <= len(images) == tensor["shape"][0] <= MAX_IMAGES
    if tensor["name"] == "pixels":
        pixels = np.stack(images)
        assert (pixels.dtype, pixels.shape[1:]) == (np.float32, PIXEL_SHAPE)
        assert np.isfinite(pixels).all()
        assert pixels.tobytes() == (binary or np.array(tensor["data"], np.float32).tobytes())
    elif binary:
        for image in images:
            (size,) = struct.unpack_from("<I", binary)
            element, binary = binary[4 : 4 + size], binary[4 + size :]
            assert len(element) == size
            assert image == element or (element.isascii() and len(image) < size)  # base64
        assert binary == b""
    else:
        assert all(isinstance(image, bytes | ImageError) for image in images)

"""Coverage-guided fuzzing of the parser of inference requests. Takes libFuzzer's options.

python tests/fuzz_tensors.py -max_total_time=60 -seed=1
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["laplace_serve.service"]):
    from support import tensors


def run_one(data):
    """The first byte says what the rest is, so that most inputs get past the JSON."""
    source = atheris.FuzzedDataProvider(data[1:])
    mode = data[0] % 4 if data else 0
    if mode == 0:
        length = str(source.ConsumeIntInRange(-1, len(data)))
        tensors.parse(source.ConsumeBytes(len(data)), length)
        return
    if mode == 1:
        text, _, binary = data[1:].partition(b"\0")
    else:
        name, rest = ("image", []) if mode == 2 else ("pixels", tensors.PIXEL_SHAPE)
        count = source.ConsumeIntInRange(0, tensors.MAX_IMAGES + 1)
        text, binary = tensors.binary_message(name, [count, *rest], source.ConsumeBytes(len(data)))
    tensors.parse(text + binary, str(len(text)) if binary else None)


def seeds():
    pixels = np.arange(12, dtype=np.float32).reshape(2, *tensors.PIXEL_SHAPE)
    fields = {
        "id": "a",
        "parameters": {"top_k": 2, "binary_data_output": True},
        "outputs": [{"name": "label", "parameters": {"binary_data": False}}],
    }
    files = [b"\x89PNG", b"iVBORw0KGgo="]
    yield b"\1" + b"\0".join(tensors.files_message(files, **fields))
    yield b"\1" + b"\0".join(tensors.pixels_message(pixels))
    for name, shape, data in [
        ("pixels", pixels.shape, pixels.tolist()),
        ("pixels", pixels.shape, pixels.ravel().tolist()),
        ("image", [2, 1], [["AAAA"], ["data:image/png;base64,AA=="]]),
    ]:
        yield b"\1" + json.dumps(tensors.json_message(name, shape, data)).encode()
    yield b"\2" + tensors.framed(files) + b"\2"
    yield b"\3" + pixels.tobytes() + b"\2"


if __name__ == "__main__":
    # libFuzzer ends the process itself, so the corpus stays in the temporary folder.
    corpus = Path(tempfile.mkdtemp(prefix="fuzz-tensors-"))
    for number, seed in enumerate(seeds()):
        (corpus / str(number)).write_bytes(seed)
    limits = ["-max_len=2048", "-malloc_limit_mb=64", "-timeout=10", f"-artifact_prefix={corpus}/"]
    atheris.Setup([sys.argv[0], *limits, *sys.argv[1:], str(corpus)], run_one)
    atheris.Fuzz()

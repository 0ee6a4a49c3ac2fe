"""At the default limits: what users really send works, and what is far past them costs little."""

import gzip
import io
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.server import running_server


@pytest.fixture(scope="module")
def stock(tiny_bundle):
    with running_server(tiny_bundle) as server:
        yield server


def saved(picture, *format, **options):
    file = io.BytesIO()
    picture.save(file, *format, **options)
    return file.getvalue()


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_what_is_far_past_a_limit_is_refused_in_little_memory(stock):
    piece = bytes(2**24)
    requests = [
        {"content": gzip.compress(piece) * 64, "headers": {"Content-Encoding": "gzip"}},
        {"content": iter([piece] * 20)},
        {"content": saved(Image.new("1", (16_000, 16_000)), "PNG")},
    ]
    before = peak_bytes(stock)
    for request in requests:
        assert stock.client.post("/v1/predict", **request).status_code == 413
    assert peak_bytes(stock) - before < 160 * 2**20


def test_a_50_megapixel_phone_photo_is_scored(stock, assert_answers):
    grain = np.random.default_rng(0).integers(256, size=(1536, 2040, 3), dtype=np.uint8)
    picture = Image.fromarray(grain).resize((8160, 6144), Image.Resampling.BILINEAR)
    photo = saved(picture, "JPEG", quality=92)
    assert len(photo) > 15e6
    assert_answers(stock.client.post("/v1/predict", files={"file": photo}).json(), photo)

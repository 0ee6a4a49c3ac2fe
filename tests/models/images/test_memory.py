"""What decoding reserves against what it takes, and how the budget is shared."""

import io
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from laplace_serve.models.base.errors import ImageError
from laplace_serve.models.base.machine import memory_limit
from laplace_serve.models.engines.pipeline import run_in_order
from laplace_serve.models.images.memory import Budget, Claim
from laplace_serve.models.images.preprocessing import Preprocessing
from support.server import wait_until

SIDE = 1000
# Prints each file's peak and reservation in bytes, from a process of its own.
MEASURE = """
import json, os, re, sys
from pathlib import Path
import imagecodecs, pillow_heif, tifffile
from PIL import Image
from laplace_serve.models.images.memory import Claim
from laplace_serve.models.images.preprocessing import Preprocessing

def memory(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

class Noted(Claim):
    def reserve(self, size):
        self.most = max(size, getattr(self, "most", 0))

Image.init()
for file in Path(sys.argv[1]).iterdir():
    if not os.fork():
        filter = "opencv-bilinear" if "opencv" in file.name else "lanczos"
        settings = Preprocessing(size=224, mean=0, std=1, filter=filter, intensity_range=(0, 9))
        data, claim, before = file.read_bytes(), Noted(), memory("VmRSS")
        libraries = memory("RssFile")
        settings.decode(data, claim=claim)
        peak = memory("VmHWM") - before - (memory("RssFile") - libraries)
        print(json.dumps([file.name, peak, claim.most]), flush=True)
        os._exit(0)
    os.wait()
"""


def write_dearest_files(folder):
    """Of each decoder, the kinds that take the most."""
    y, x = np.mgrid[:SIDE, :SIDE]
    levels = np.dstack([x // 4, y // 4, (x + y) // 8, 255 - x // 8]).astype(np.uint8)
    rgba, deep = Image.fromarray(levels), levels.astype(np.uint16) * 257
    rgb, turned = rgba.convert("RGB"), Image.Exif()
    turned[274] = 6
    for name, image, options in [
        ("upright.jpg", rgb, {}),
        ("opencv.jpg", rgb, {"exif": turned}),
        ("progressive.jpg", rgb, {"progressive": True, "subsampling": 0}),
        ("inks.jpg", rgb.convert("CMYK"), {"exif": turned}),
        ("alpha.png", rgba, {"exif": turned, "compress_level": 1}),
        ("grey.png", Image.fromarray(deep[..., 0]), {"transparency": 0, "compress_level": 1}),
        ("tall.png", Image.new("RGB", (10, 300_000)), {}),
        ("wide.png", Image.new("L", (300_000, 1)), {}),
        ("clear.gif", rgb.convert("L"), {"transparency": 1}),
        ("lossless.webp", rgb, {"lossless": True, "method": 0, "exif": turned}),
        ("alpha.webp", rgba, {"lossless": True, "method": 0, "exif": turned}),
        ("alpha.avif", rgba, {"speed": 10, "subsampling": "4:4:4", "exif": turned}),
        ("colour.jp2", rgb, {}),
        ("blocks.jp2", rgb.convert("L"), {"codeblock_size": (4, 4)}),
        ("strip.tif", rgb, {"compression": "tiff_lzw", "strip_size": 2**30, "exif": turned}),
        ("strips.tif", rgba, {"compression": "tiff_lzw", "exif": turned}),
    ]:
        image.save(folder / name, **options)
    pillow_heif.from_pillow(rgba).save(folder / "alpha.heic", enc_params={"preset": "ultrafast"})
    (folder / "deep.png").write_bytes(imagecodecs.png_encode(deep, level=1))
    twelve_bits = imagecodecs.jpeg8_encode(deep[..., :3] >> 4, bitspersample=12)
    (folder / "deep.jpg").write_bytes(twelve_bits)
    packed = {"photometric": "rgb", "compression": "zlib", "compressionargs": {"level": 1}}
    tifffile.imwrite(folder / "float.tif", levels / 255, extrasamples=[2], **packed)
    tifffile.imwrite(folder / "tile.tif", levels[:16, :16, :3], tile=(2048, 2048), **packed)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_no_format_takes_more_than_it_reserves(tmp_path):
    write_dearest_files(tmp_path)
    command = [sys.executable, "-c", MEASURE, tmp_path]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    measured = list(map(json.loads, lines))
    assert len(measured) == len(list(tmp_path.iterdir()))
    fixed_costs = 2 * 2**20
    assert [each for each in measured if each[1] > each[2] + fixed_costs] == []


def test_large_pictures_leave_room_for_ordinary_ones_and_are_not_starved():
    budget, order = Budget(100), []

    def decode(size):
        with Claim(budget) as claim:
            claim.reserve(size)
            order.append(size)

    with ThreadPoolExecutor(2) as pool:
        with Claim(budget) as first, Claim(budget) as second:
            first.reserve(20)
            second.reserve(20)
            pool.submit(decode, 1000)  # Past the whole budget, so it waits for all that it can get.
            wait_until(lambda: len(budget._claims) == 3)
            pool.submit(decode, 20)  # It would fit, were no room kept for the large one.
            wait_until(lambda: len(budget._claims) == 4)
            assert order == []
        wait_until(lambda: len(order) == 2)
        with Claim(budget) as large:
            large.reserve(1000)
            pool.submit(decode, 25).result(60)


def test_claims_of_any_size_and_order_never_hold_more_than_the_budget():
    budget, held, totals = Budget(100), {}, []

    def decode(number, size):
        with Claim(budget) as claim:
            claim.reserve(size)
            held[number] = size
            os.sched_yield()
            totals.append(sum(held.copy().values()))
            del held[number]

    sizes = np.random.default_rng(0).choice([5, 20, 25, 26, 40, 75], 2000).tolist()
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(decode, range(len(sizes)), sizes, timeout=60))
    assert max(totals) <= 100


def test_the_first_pictures_of_a_process_share_one_budget():
    program = """
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from laplace_serve.models.images.memory import Claim

together = Barrier(8)

def first_budget(_):
    together.wait()
    return Claim().budget

print(len(set(ThreadPoolExecutor(8).map(first_budget, range(8)))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"


def test_offline_decoders_share_a_budget_and_a_bad_file_gives_its_share_back(monkeypatch):
    budget, was_alone, lock = Budget(2**22), [], threading.Lock()
    monkeypatch.setattr("laplace_serve.models.images.memory.DEFAULT_BUDGET", budget)
    resize = Image.Image.resize

    def watched_resize(*arguments):
        was_alone.append(lock.acquire(blocking=False))
        try:
            return resize(*arguments)
        finally:
            lock.release()

    monkeypatch.setattr(Image.Image, "resize", watched_resize)
    file = io.BytesIO()
    Image.new("RGB", (SIDE, SIDE)).save(file, "JPEG")
    files = [file.getvalue()[:2000], file.getvalue()] * 6
    batches = run_in_order(enumerate(files), Preprocessing(size=16, mean=0, std=1), len)
    failed = [isinstance(row, ImageError) for batch in batches for _, row in batch.rows]
    assert failed == [True, False] * 6
    assert was_alone == [True] * 6


@pytest.mark.parametrize(
    ("group", "file"),
    [
        ("0::/pod/server", "pod/memory.max"),
        ("0::/", "memory.max"),
        ("4:memory:/unmounted", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_limit_is_the_container_s(tmp_path, group, file):
    machine = memory_limit(tmp_path)
    limit = tmp_path / "sys/fs/cgroup" / file
    for path, text in [(tmp_path / "proc/self/cgroup", group), (limit, "max\n")]:
        path.parent.mkdir(parents=True)
        path.write_text(text)
    assert memory_limit(tmp_path) == machine
    limit.write_text(f"{2**28}\n")
    assert memory_limit(tmp_path) == 2**28

"""Send a server ordinary images with some feedback, and then let one camera fail.

python docker/send_traffic.py laplace-demo/test.npz
"""

import argparse
import io
import itertools
import json
import sys
import time
import urllib.error
import urllib.request
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

# The failed camera's images are negatives.
CAMERAS = ("camera-1", "camera-2", "camera-3")
FEEDBACK_SHARE = 0.25
REPORT_SECONDS = 30


@dataclass
class Sender:
    url: str
    examples: Iterator[tuple[np.ndarray, str]]
    per_second: float
    rng: np.random.Generator

    def run(self, phase: str, seconds: float, failed_camera: str | None = None) -> None:
        total = round(seconds * self.per_second)
        step = max(round(REPORT_SECONDS * self.per_second), 1)
        for sent in range(0, total, step):
            answers = [self._send(failed_camera) for _ in range(min(step, total - sent))]
            flags = sum(result["ood"] for _, result in answers)
            last = {camera: result["review_reason"] for camera, result in answers}
            stopped = ", ".join(sorted(c for c in last if last[c] == "source_changed")) or "none"
            flagged = f"{flags} of {len(answers)} images flagged"
            print(f"{phase}: {flagged}; stopped by the guard: {stopped}", flush=True)

    def _send(self, failed_camera: str | None) -> tuple[str, Any]:
        next_at = time.monotonic() + 1 / self.per_second
        (image, label), camera = next(self.examples), self.rng.choice(CAMERAS)
        pixels = 255 - image if camera == failed_camera else image
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        result = self._post(f"/v1/predict?source={camera}", file.getvalue(), "image/png")
        if self.rng.random() < FEEDBACK_SHARE:
            feedback = {"id": result["id"], "label": label}
            self._post("/v1/feedback", json.dumps(feedback).encode(), "application/json")
        time.sleep(max(next_at - time.monotonic(), 0))
        return camera, result

    def _post(self, route: str, body: bytes, kind: str) -> Any:
        # Docker may pass in a proxy, which would not know the server's name.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            request = urllib.request.Request(self.url + route, body, {"Content-Type": kind})
            with opener.open(request, timeout=60) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            sys.exit(f"Error: {route} answered {error.code}: {error.read(500).decode('latin-1')}")
        except (OSError, ValueError) as error:
            sys.exit(f"Error: no answer from {self.url} ({error}). Start it, or correct --url.")


def read_examples(path: str) -> list[tuple[np.ndarray, str]]:
    try:
        with zipfile.ZipFile(path), np.load(path) as data:
            labels = map(str, data["classes"][data["labels"]])
            return list(zip(data["images"], labels, strict=True))
    except (OSError, KeyError, ValueError, IndexError, zipfile.BadZipFile) as error:
        sys.exit(f"Error: cannot read {path} ({error}). Give the test.npz of laplace-serve demo.")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("data", help="an .npz with images, labels and classes")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server")
    parser.add_argument("--per-second", type=int, default=10, help="images a second")
    parser.add_argument("--clean-seconds", type=int, default=180, help="before the camera fails")
    parser.add_argument("--drift-seconds", type=int, default=600, help="after it")
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if options.per_second < 1 or min(options.clean_seconds, options.drift_seconds) < 0:
        parser.error("--per-second must be at least 1, and the times at least 0")
    examples = itertools.cycle(read_examples(options.data))
    url, rng = options.url.rstrip("/"), np.random.default_rng(0)
    sender = Sender(url, examples, options.per_second, rng)
    sender.run("clean", options.clean_seconds)
    print(f"From now on, {CAMERAS[-1]} sends negatives.", flush=True)
    sender.run("drift", options.drift_seconds, failed_camera=CAMERAS[-1])


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)

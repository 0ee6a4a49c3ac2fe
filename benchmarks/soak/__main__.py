"""python -m benchmarks.soak BUNDLE [--seconds 600] [--processes N]. Linux only."""

import argparse
import io
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import uvloop
from PIL import Image

from laplace_serve.models.base.errors import LaplaceServeError

from ..light_client import WrongReplyError
from ..process_table import ENGINE
from .capacity import QUEUE_IMAGES, measure_capacity
from .kills import Kills
from .run import Soak
from .versions import Versions
from .visitors import BODY_LIMIT
from .wire import PATIENCE

_IMAGE_COUNT = 24


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--seconds", type=float, default=600, help="of overload")
    parser.add_argument("--images", type=Path, help="JPEG or PNG files; else made-up pictures")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=1, help="with several, some are killed")
    parser.add_argument("--kill-every", type=float, default=15, help="seconds; 0 kills none")
    arguments = parser.parse_args()
    if arguments.processes < 1:
        parser.error("--processes must be at least 1")
    if not arguments.seconds >= 1:
        parser.error("--seconds must be at least 1")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    images = _read_images(arguments.images) if arguments.images else _make_images()
    with tempfile.TemporaryDirectory(prefix="soak-") as work:
        try:
            versions = Versions(arguments.bundle, images, Path(work), arguments.device)
        except LaplaceServeError as error:
            sys.exit(f"Error: {error}")
        faults = _soak(versions, images, Path(work) / "log", arguments)
    for fault, count in faults.most_common(20):
        print(f"FAILED, {count} times: {fault}")
    if faults:
        sys.exit(1)
    print("Passed: no wrong answer, no failure but by a kill, flat memory and a clean end.")


def _soak(
    versions: Versions, images: list[bytes], log: Path, arguments: argparse.Namespace
) -> Counter[str]:
    folder, version = versions.publish()
    options = {
        "host": "127.0.0.1",
        "port": 0,
        "device": arguments.device,
        "processes": arguments.processes,
        "poll-interval": 0.25,
        "max-pinned-versions": 1,
        "max-queue-images": QUEUE_IMAGES,
        "max-body-bytes": BODY_LIMIT,
        "shutdown-grace": 0,
        "state-dir": log.with_name("state"),
    }
    command = [Path(sys.executable).with_name("laplace-serve"), "serve", versions.folder.parent]
    command += [f"--{name}={value}" for name, value in options.items()]
    env = {key: value for key, value in os.environ.items() if not key.startswith("LAPLACE_SERVE_")}
    with log.open("wb") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    kills, seconds = Kills(server.pid), arguments.seconds
    kill_every = arguments.kill_every if arguments.processes > 1 else 0
    try:
        port, labelled = _port(server, log), list(zip(images, versions.classes(), strict=True))
        capacity = measure_capacity(port, labelled, min(10, seconds / 8))
        soak = Soak(port, versions, images, seconds, kills)
        faults = uvloop.run(
            soak.run(capacity, (folder.name, version), kill_every, server.terminate)
        )
        if code := server.wait(PATIENCE):
            faults[f"the server exited with {code}"] += 1
        faults.update("a process was left" for _ in kills.survivors())
    except subprocess.TimeoutExpired:
        faults["the server did not exit"] += 1
    except (OSError, EOFError) as error:
        faults = Counter([f"the server stopped answering ({error!r})"])
    except WrongReplyError as error:
        faults = Counter([str(error)])
    finally:
        server.kill()
        server.wait()
    lost_an_engine = any(outage.role == ENGINE for outage in kills.outages)
    with log.open(errors="replace") as lines:
        for line in lines:
            if "Traceback" in line and not (lost_an_engine and "EngineGoneError" in line):
                faults[f"in the log: {line[:2000]}"] += 1
    return faults


def _port(server: "subprocess.Popen[bytes]", log: Path) -> int:
    deadline = time.monotonic() + PATIENCE
    while not (ready := re.search(r"Ready at http://\S+:(\d+) ", log.read_text())):
        if server.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"The server did not start:\n{log.read_text()}")
        time.sleep(0.1)
    return int(ready[1])


def _read_images(folder: Path) -> list[bytes]:
    files = [file for file in folder.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png")]
    # A batch of them, in base64, must be within the limit on bodies.
    files = sorted(file for file in files if file.stat().st_size < BODY_LIMIT // 8)
    if not files:
        sys.exit(f"Error: {folder} has no JPEG or PNG file under 1 MiB.")
    return [file.read_bytes() for file in files[:_IMAGE_COUNT]]


def _make_images() -> list[bytes]:
    images = []
    for blotches in np.random.default_rng(0).integers(256, size=(_IMAGE_COUNT, 9, 12, 3)):
        file = io.BytesIO()
        Image.fromarray(blotches.astype(np.uint8)).resize((640, 480)).save(file, "JPEG")
        images.append(file.getvalue())
    return images


if __name__ == "__main__":
    main()

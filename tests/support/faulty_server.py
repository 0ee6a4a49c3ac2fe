"""The real command, with faults that bytes at the end of an image set off.

WAIT holds the image up while the file $GATE exists, and FATAL kills the process. HOLD waits too,
but once it has its memory, and says so in that file. No file may grow past $FILE_LIMIT bytes,
which stands in for a full disk. After HASTY, its process takes any engine call for hung, for as
long as $GATE exists. While that file says `undying`, the server cannot kill its children.

A file in the folder $ENGINE_FAULTS breaks the engines of the bundle folder of its name. It says
how: `raise`, `nan`, `hang`, or `old` to spare those that are opened after it was written.

With the folder $GPU_FAULTS, the CPU stands in for GPUs. A file named as CUDA_VISIBLE_DEVICES
says `dead`, or `once` for an error after which only that process fails for good.
"""

import os
import resource
import runpy
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from laplace_serve.models.base.errors import DeviceError
from laplace_serve.models.engines import factory
from laplace_serve.models.images.preprocessing import Preprocessing
from laplace_serve.models.predictor import Predictor

decode, kill = Preprocessing.decode, subprocess.Popen.kill


def wait_at_gate(note=""):
    # By this very file, since the next test may make a new one before the next look.
    with suppress(FileNotFoundError), Path(os.environ["GATE"]).open("r+") as gate:
        gate.seek(0, os.SEEK_END)
        print(note, end="", file=gate, flush=True)
        while os.fstat(gate.fileno()).st_nlink:
            time.sleep(0.005)


def be_hasty():
    with patch("laplace_serve.service.registry.health.HUNG_SECONDS", 0):
        wait_at_gate()


def faulty_kill(self):
    with suppress(KeyError, FileNotFoundError):
        if Path(os.environ["GATE"]).read_text() == "undying":
            return
    kill(self)


def faulty_decode(self, image, **options):
    if image.endswith(b"FATAL"):
        os.kill(os.getpid(), signal.SIGKILL)
    if image.endswith(b"WAIT"):
        wait_at_gate()
    if image.endswith(b"HASTY"):
        threading.Thread(target=be_hasty, daemon=True).start()
    if image.endswith(b"HOLD"):
        claim, reserve = options["claim"], options["claim"].reserve
        claim.reserve = lambda size: (reserve(size), wait_at_gate("holding\n"))
    return decode(self, image, **options)


class FaultyEngine:
    def __init__(self, engine, file):
        self.name, self.device, self.precision = engine.name, engine.device, engine.precision
        self.engine, self.file = engine, file
        self.is_spared = self.fault() == "old"

    def fault(self):
        with suppress(FileNotFoundError):
            return self.file.read_text()

    def run(self, pixels):
        fault = self.fault()
        if fault == "raise" or (fault == "old" and not self.is_spared) or (pixels == 77).any():
            raise RuntimeError("CUDA failure 719: unspecified launch failure")
        if fault == "hang":
            with patch("laplace_serve.service.registry.health.HUNG_SECONDS", 0):
                while self.fault():
                    time.sleep(0.005)
        activations = self.engine.run(pixels)
        if fault == "nan":
            return activations._replace(features=activations.features * float("nan"))
        return activations


def faulty_init(self, bundle, engine, folder):
    init(self, bundle, FaultyEngine(engine, Path(engine_faults, folder.name)), folder)


class FaultyGpu:
    name, device, precision, is_poisoned = "onnxruntime", "cuda:0", "float32", False

    def __init__(self, device, request):
        assert device == "cuda:0"
        self.file = Path(gpu_faults, os.environ["CUDA_VISIBLE_DEVICES"])
        if self.file.exists() and self.file.read_text() == "dead":
            raise DeviceError(f"ONNX Runtime cannot use {device}: no CUDA-capable device.")
        self.engine = open_on("cpu", request)

    def run(self, pixels):
        with suppress(FileNotFoundError):
            if self.file.read_text() == "once":
                self.file.unlink(missing_ok=True)
            FaultyGpu.is_poisoned = True
        if self.is_poisoned:
            raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
        return self.engine.run(pixels)


if gpu_faults := os.environ.get("GPU_FAULTS"):
    open_on, factory.has_nvidia_device = factory._open_on, lambda: True
    factory._open_on = lambda on, request: (open_on if on == "cpu" else FaultyGpu)(on, request)
if engine_faults := os.environ.get("ENGINE_FAULTS"):
    init, Predictor.__init__ = Predictor.__init__, faulty_init
if limit := os.environ.get("FILE_LIMIT"):
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
Preprocessing.decode, subprocess.Popen.kill = faulty_decode, faulty_kill
if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).with_name("patched.py")))["run_patched"](__file__)

"""The engine that rebuilds a bundle's network in torch. The host program's settings stay."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError

from ..base.backbone import Activations, Backbone, Floats, Normalisation
from ..base.choices import Precision
from ..base.errors import BundleError, DeviceError, ModelError
from ..base.machine import gpu_number
from ..networks.recipe import HookPoint, Recipe, as_features, as_peak, as_stage
from ..networks.weights import load_weights

logger = logging.getLogger("laplace_serve")

_Result = TypeVar("_Result")
_Forward = Callable[[torch.Tensor], tuple[torch.Tensor, ...]]

_MOST_CALLERS = 256  # Threads start only as calls overlap.
_changing_threads = threading.Lock()
_changing_tf32 = threading.Lock()
# Starting a capture waits for the whole device, which would break another in progress.
_capturing = threading.Lock()


class TorchEngine:
    """For a GPU, one thread that does nothing else must make it and run it."""

    name = "torch"

    def __init__(
        self,
        backbone: Backbone,
        *,
        device: str,
        threads: int,
        precision: Precision = "float32",
        channels_last: bool = False,
    ) -> None:
        if backbone.torch_recipe is None or backbone.torch_weights is None:
            raise DeviceError("This bundle has no torch network. Use --engine onnxruntime.")
        if device != "cpu":
            _limit_this_thread(threads)
            check_cuda(device)
            torch.cuda.set_device(device)
        self.device, self.precision, self._threads = device, precision, threads
        self.fixed_batch: int | None = None
        self._form: dict[str, Any] = {
            "dtype": getattr(torch, precision),
            "memory_format": torch.channels_last if channels_last else torch.contiguous_format,
        }
        # Hooks run on the thread that runs the network, so each call collects its own tensors.
        self._call = threading.local()
        recipe = Recipe.from_json(backbone.torch_recipe)
        self._stage_count = len(recipe.stages)
        self._within_limit(partial(self._build, recipe, backbone.torch_weights))
        self._graphs = None if device == "cpu" else CudaGraphs(device)
        # Each priority has its own pool, so no graph is ever captured on this stream.
        self._copy_stream = None if device == "cpu" else torch.cuda.Stream(device, priority=-1)

    def _within_limit(self, work: Callable[[], _Result]) -> _Result:
        if self.device != "cpu":
            return work()
        return _pool(self._threads, os.getpid()).submit(work).result()

    def _build(self, recipe: Recipe, weights: bytes) -> None:
        try:
            self._network = recipe.architecture.build()
            load_weights(self._network, safetensors.torch.load(weights))
            self._collect("features", recipe.features, as_features)
            for index, point in enumerate(recipe.stages):
                is_final = index == self._stage_count - 1
                self._collect(index, point, as_peak if is_final else as_stage)
        except (ModelError, SafetensorError, AttributeError, RuntimeError) as error:
            raise BundleError(
                f"The torch engine cannot rebuild {recipe.architecture.name} with the installed "
                f"libraries. Use --engine onnxruntime, or fit again. Cause: {error}"
            ) from error
        self._network.eval().to(self.device, **self._form)

    def host_buffer(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if self._copy_stream:  # Else this thread would open a context on the first GPU too.
            torch.cuda.set_device(self.device)
        # torch keeps freed pinned memory for reuse, so only the first buffer of a size is slow.
        kind = getattr(torch, dtype.name)
        return torch.empty(shape, dtype=kind, pin_memory=self.device != "cpu").numpy()

    def upload(self, pixels: np.ndarray, normalisation: Normalisation | None) -> torch.Tensor:
        with torch.cuda.stream(self._copy_stream) if self._copy_stream else nullcontext():
            batch = torch.from_numpy(pixels).to(self.device, non_blocking=True)
            if normalisation:
                mean, std = _on_device(normalisation, self.device)
                planes = batch.permute(0, 3, 1, 2)
                batch = ((planes.flip(1) if normalisation.is_bgr else planes) / 255 - mean) / std
            self._wait_for_stream()
        return batch

    def _wait_for_stream(self) -> None:
        """Asleep. CUDA's own way is to spin, which takes a whole core."""
        if self._copy_stream:
            done = torch.cuda.Event(blocking=True)
            done.record(torch.cuda.current_stream(self.device))
            done.synchronize()

    def _collect(
        self, key: str | int, point: HookPoint, reduce: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        call = self._call
        point.attach(self._network, lambda tensor: call.tensors.update({key: reduce(tensor)}))

    def run(self, pixels: Floats | torch.Tensor) -> Activations:
        if isinstance(pixels, np.ndarray):
            is_usable = pixels.flags.writeable and min(pixels.strides) >= 0
            pixels = torch.from_numpy(pixels if is_usable else pixels.copy())
        return self._within_limit(partial(self._run, pixels))

    def _run(self, batch: torch.Tensor) -> Activations:
        with torch.inference_mode():
            outputs = (
                self._graphs.run(self._forward, batch) if self._graphs else self._forward(batch)
            )
            self._wait_for_stream()
            return Activations(*(part.cpu().numpy() for part in outputs))

    def _forward(self, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tensors = self._call.tensors = {}
        with nullcontext() if self.device == "cpu" else _without_tf32():
            # Always copied, since the network may work in place.
            self._network(batch.to(**self._form, copy=True))
        features = tensors["features"]
        stages = [tensors[index] for index in range(self._stage_count)]
        pooled = torch.cat(stages, dim=1) if stages else features[:, :0]
        return features.float(), pooled.float()


def check_cuda(device: str) -> None:
    if not torch.cuda.is_available():
        remedy = (
            "this build of torch has no CUDA support. Install a CUDA build (see pytorch.org)"
            if torch.version.cuda is None
            else "torch finds no GPU. Check nvidia-smi, CUDA_VISIBLE_DEVICES and, in Docker, --gpus"
        )
        raise DeviceError(f"{device} was asked for, but {remedy}, or pass --device cpu.")
    count = torch.cuda.device_count()
    if gpu_number(device) >= count:
        raise DeviceError(
            f"{device} was asked for, but the last GPU is cuda:{count - 1}. Pass that to --device."
        )
    try:  # A build with no kernels for this GPU finds it all the same.
        ones = torch.ones(1, 1, 3, 3, device=device)
        torch.nn.functional.conv2d(ones, ones).cpu()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(
            f"torch cannot compute on {device} ({cause}). Check its free memory with nvidia-smi, "
            "install a build of torch for that GPU (see pytorch.org), or pass --device cpu."
        ) from error


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: torch.Tensor
    outputs: tuple[torch.Tensor, ...]


class CudaGraphs:
    """Replays a network's kernels in one launch. Eager torch waits for the GIL before each.

    A graph for each input shape. For one thread, which must read each result before the next.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._graphs: dict[torch.Size, _CapturedGraph | None] = {}
        self._pool = torch.cuda.graph_pool_handle()  # shared, since no two run at once
        self._stream = torch.cuda.Stream(device)  # A freed block is reused only on its own stream.

    def run(self, forward: _Forward, batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.cuda.device(self._device):
            if batch.shape not in self._graphs:
                self._graphs[batch.shape] = self._capture(
                    forward, batch.to(self._device, copy=True)
                )
            if (captured := self._graphs[batch.shape]) is None:
                return forward(batch.to(self._device))
            captured.batch.copy_(batch, non_blocking=True)
            captured.graph.replay()
            return captured.outputs

    def _capture(self, forward: _Forward, batch: torch.Tensor) -> _CapturedGraph | None:
        forward(batch)  # cuDNN chooses its kernels now, which it cannot do during a capture.
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        # "thread_local" lets other models serve meanwhile.
        capture = torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local")
        try:
            with _capturing, torch.cuda.stream(stream), capture:
                outputs = forward(batch)
        except RuntimeError as error:  # The network reads a value back, for one.
            logger.warning("Running without a CUDA graph, and so more slowly: %s", error)
            return None
        return _CapturedGraph(graph, batch, outputs)


@lru_cache(64)
def _on_device(normalisation: Normalisation, device: str) -> list[torch.Tensor]:
    parts = (normalisation.mean, normalisation.std)
    return [
        torch.tensor(part, dtype=torch.float32, device=device).reshape(-1, 1, 1) for part in parts
    ]


def _limit_this_thread(threads: int) -> None:
    """For a new thread of our own. Torch keeps a count for each, and a default for new ones."""
    with _changing_threads:
        default = torch.get_num_threads()
        torch.set_num_threads(threads)
        # That set the default too, and only another thread can put it back without undoing ours.
        other = threading.Thread(target=torch.set_num_threads, args=(default,))
        other.start()
        other.join()


@cache
def _pool(threads: int, _process: int) -> ThreadPoolExecutor:
    """By process, since a forked one has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_CALLERS, "torch", _limit_this_thread, (threads,))


@contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 keeps ten bits of mantissa, which is enough to change a close label.

    Torch has only switches for the whole process. A CUDA graph replays the kernels that were
    chosen as it was recorded, so the switches seldom change.
    """
    backends: Any = torch.backends
    with _changing_tf32:
        switches = (backends.cuda.matmul, backends.cudnn.conv)
        changed = [switch for switch in switches if switch.fp32_precision == "tf32"]
        for switch in changed:
            switch.fp32_precision = "ieee"
        try:
            yield
        finally:
            for switch in changed:
                switch.fp32_precision = "tf32"

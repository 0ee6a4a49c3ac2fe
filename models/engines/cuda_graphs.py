"""Replays a network's kernels in one launch.

Eager torch launches some hundred kernels a batch, and waits for the GIL before each.
"""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch

logger = logging.getLogger("laplace_serve")

Forward = Callable[[torch.Tensor], tuple[torch.Tensor, ...]]

# Starting a capture waits for the whole device, which would break another in progress.
_capturing = threading.Lock()


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: torch.Tensor
    outputs: tuple[torch.Tensor, ...]


class CudaGraphs:
    """A graph for each input shape. For one thread, which must read each result before the next."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._graphs: dict[torch.Size, _CapturedGraph | None] = {}
        self._pool = torch.cuda.graph_pool_handle()  # shared, since no two run at once
        self._stream = torch.cuda.Stream(device)  # A freed block is reused only on its own stream.

    def run(self, forward: Forward, batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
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

    def _capture(self, forward: Forward, batch: torch.Tensor) -> _CapturedGraph | None:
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

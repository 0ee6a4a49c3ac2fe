"""Turn failures inside torch or the user's network into errors that name a remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...models.base.errors import DeviceError, ModelError
from ..sources.torch_source import located


@contextmanager
def explain_errors() -> Iterator[None]:
    """For the whole job."""
    try:
        yield
    except ModelError as error:
        # The readers of networks word their remedies for `fit`.
        raise ModelError(str(error).replace("--model ", "--arch ")) from error
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        raise DeviceError(
            "Training ran out of memory. Lower --batch-size, --size or --width."
        ) from error


@contextmanager
def explain_network_errors() -> Iterator[None]:
    """For the epochs, which run the user's code in training mode for the first time."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        if _is_out_of_memory(error):
            raise
        raise ModelError(
            f"The network failed in training with {located(error)}. Check that it takes batches "
            "of this --batch-size and --size in training mode, and has weights to train."
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate" in str(error)

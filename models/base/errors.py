"""Faults that a user can mend. Each message names the cause and the remedy."""

import errno
import importlib
from types import ModuleType


class LaplaceServeError(Exception):
    """Base of every error that is shown as one message, with no traceback."""

    code = "error"


class SettingsError(LaplaceServeError):
    """An option or a settings file is wrong."""

    code = "invalid_setting"


class MissingExtraError(LaplaceServeError):
    """An optional package is not installed."""

    code = "missing_extra"


class ImageError(LaplaceServeError):
    """One image cannot be read or scored."""

    code = "invalid_image"


class ImageTooLargeError(ImageError):
    """An image has more pixels than the limit."""

    code = "image_too_large"


class DataError(LaplaceServeError):
    """A data set, table or class list cannot be used."""

    code = "invalid_data"


class ModelError(LaplaceServeError):
    """A network cannot be loaded, or is not one that can be calibrated."""

    code = "invalid_model"


class DivergenceError(LaplaceServeError):
    """Training has left the range in which it can learn."""

    code = "training_diverged"


class DeviceError(LaplaceServeError):
    """The device or engine that was asked for is not available."""

    code = "device_unavailable"


class BundleError(LaplaceServeError):
    """A bundle is missing, damaged or too new."""

    code = "invalid_bundle"


def quoted(text: object) -> str:
    """A caller's text, short enough to repeat in a message."""
    text = str(text)
    return repr(text if len(text) <= 60 else text[:60] + "…")


def find_resource_error(error: BaseException | None) -> OSError | None:
    """The lack of open files or memory that led to `error`, which then says nothing of the data."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            return error
        error = error.__context__
    return None


def raise_if_out_of_resources(error: BaseException) -> None:
    if cause := find_resource_error(error):
        raise OSError(cause.errno, cause.strerror) from None


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, which the install option `extra` brings and `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module} ({error}). "
            f'In the laplace-serve folder, run: pip install ".[{extra}]"'
        ) from error

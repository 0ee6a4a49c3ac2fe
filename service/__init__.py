"""The HTTP service. docs/architecture.md follows a request through its folders."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["create_app"]

_Path = str | os.PathLike[str]


def create_app(
    bundle: _Path | None = None,
    *,
    host: str | None = None,
    port: int | None = None,
    device: str | None = None,
    api_key_file: _Path | None = None,
    api_keys: str | None = None,
    flagged_dir: _Path | None = None,
    state_dir: _Path | None = None,
    default_model: str | None = None,
    poll_interval: float | None = None,
    max_pinned_versions: int | None = None,
    grpc_port: int | None = None,
    open_metrics: bool | None = None,
    open_docs: bool | None = None,
    open_store: bool | None = None,
    allowed_hosts: str | Sequence[str] | None = None,
    allowed_origins: str | Sequence[str] | None = None,
    log_level: str | None = None,
    log_format: str | None = None,
    access_log: bool | None = None,
    sources: str | Sequence[str] | None = None,
    max_sources: int | None = None,
    max_class_series: int | None = None,
    drift_burst: float | None = None,
    drift_margin: float | None = None,
    sample_rate: float | None = None,
    max_flagged_bytes: int | str | None = None,
    max_flagged_images: int | None = None,
    flagged_retention: float | None = None,
    max_jobs: int | None = None,
    job_retention: float | None = None,
    max_archive_bytes: int | str | None = None,
    max_unpacked_bytes: int | str | None = None,
    max_archive_entries: int | None = None,
    archive_timeout: float | None = None,
    max_body_bytes: int | str | None = None,
    max_pixels: int | None = None,
    max_batch_images: int | None = None,
    max_queue_images: int | None = None,
    max_queue_bytes: int | str | None = None,
    max_decode_bytes: int | str | None = None,
    upload_timeout: float | None = None,
    request_timeout: float | None = None,
    idle_timeout: float | None = None,
    shutdown_grace: float | None = None,
    drain_timeout: float | None = None,
    engine: str | None = None,
    precision: str | None = None,
    processes: int | None = None,
    workers: int | None = None,
    engine_threads: int | None = None,
    batch_size: int | None = None,
) -> "FastAPI":
    """The service as an ASGI application, to test, to mount or to run with another server.

    It loads the models before it returns, and runs in this one process. The port, the limits on
    connections and the shutdown are the concern of the server that runs it.

    Each keyword is the option of that name in `laplace-serve serve --help`, which gives its unit
    and default. One that is None is taken from its LAPLACE_SERVE_* variable, or else that default.

    Args:
        bundle: A bundle or a repository of them, as a folder or a URL such as `s3://…`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        api_key_file: A file with one API key a line. With no key, anyone may call.
        api_keys: Further keys, with commas between them.
        flagged_dir: Where to keep flagged images for review.
        state_dir: Where to keep batch jobs and the guard's doubts.

    Returns:
        The application. Its threads and jobs start with its lifespan, or else its first request.

    Raises:
        LaplaceServeError: A setting, a variable or a key is wrong, or no model can be loaded.
    """
    options = dict(locals())

    from .base.settings import load_settings
    from .server.app import embedded_app  # Here, so that `--help` need not import FastAPI.

    return embedded_app(load_settings(**options))

"""laplace-serve serve"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from ..service.core import Core

_THREADS, _LIMITS, _TIMES = "Threads and batching", "Limits", "Times, in seconds"
_MODELS, _ACCESS, _JOBS = "Models", "Access and logs", "Batch jobs"
_FLAGGED = "Flagged images"


def _option(help: str, default: str, panel: str | None = None, metavar: str | None = None) -> Any:
    # The defaults are the settings' own. Here each is None, so that the environment has its turn.
    return typer.Option(help=help, show_default=default, rich_help_panel=panel, metavar=metavar)


def serve(
    context: typer.Context,
    bundle: Annotated[
        Path | None, typer.Argument(help="A bundle, or a repository of them.")
    ] = None,
    host: Annotated[str | None, _option("0.0.0.0 serves other machines too.", "127.0.0.1")] = None,
    port: Annotated[int | None, _option("0 takes any free port.", "8000")] = None,
    device: Annotated[str | None, _option("auto, cpu, cuda or cuda:N.", "auto")] = None,
    engine: Annotated[str | None, _option("auto, onnxruntime or torch.", "auto")] = None,
    precision: Annotated[str | None, _option("float32, or float16 for a GPU.", "float32")] = None,
    default_model: Annotated[
        str | None, _option("The one that /v1/predict uses.", "the only one", _MODELS)
    ] = None,
    poll_interval: Annotated[
        float | None, _option("Seconds between looks for new bundles; 0 never looks.", "2", _MODELS)
    ] = None,
    max_pinned_versions: Annotated[
        int | None, _option("Other versions kept loaded for clients that pin one.", "2", _MODELS)
    ] = None,
    api_key_file: Annotated[
        Path | None, _option("One key a line; or set LAPLACE_SERVE_API_KEYS.", "no keys", _ACCESS)
    ] = None,
    open_metrics: Annotated[bool | None, _option("/metrics needs no key.", "off", _ACCESS)] = None,
    open_docs: Annotated[
        bool | None, _option("/docs and the try-it page load with no key.", "off", _ACCESS)
    ] = None,
    log_level: Annotated[
        str | None, _option("debug, info, warning or error.", "info", _ACCESS)
    ] = None,
    log_format: Annotated[
        str | None, _option("json or text.", "text on a terminal, else json", _ACCESS)
    ] = None,
    access_log: Annotated[bool | None, _option("Log a line a request.", "on", _ACCESS)] = None,
    sources: Annotated[
        str | None, _option("Those with series, as in gate,dock.", "the first seen", "Metrics")
    ] = None,
    max_sources: Annotated[int | None, _option("With no --sources.", "20", "Metrics")] = None,
    max_class_series: Annotated[
        int | None, _option("A model's first classes, counted by name.", "100", "Metrics")
    ] = None,
    state_dir: Annotated[
        Path | None, _option("Where jobs are kept.", "under ~/.local/state/laplace-serve", _JOBS)
    ] = None,
    max_archive_bytes: Annotated[
        str | None, _option("Of one upload.", "8GiB", _JOBS, "SIZE")
    ] = None,
    max_archive_entries: Annotated[int | None, _option("Of one archive.", "1000000", _JOBS)] = None,
    max_unpacked_bytes: Annotated[
        str | None, _option("Of one archive.", "32GiB", _JOBS, "SIZE")
    ] = None,
    max_jobs: Annotated[int | None, _option("Unfinished; 0 turns jobs off.", "100", _JOBS)] = None,
    job_retention: Annotated[
        float | None, _option("Seconds that a finished job is kept.", "7 days", _JOBS)
    ] = None,
    archive_timeout: Annotated[
        float | None, _option("Seconds for an archive to arrive.", "3600", _JOBS)
    ] = None,
    drift_burst: Annotated[
        float | None, _option("Images that come as one run of near copies.", "1", "Drift")
    ] = None,
    drift_margin: Annotated[
        float | None, _option("A share of extra flags that is not drift, as in 0.02.", "0", "Drift")
    ] = None,
    flagged_dir: Annotated[
        Path | None, _option("Keep the flagged live images here.", "none are kept", _FLAGGED)
    ] = None,
    max_flagged_bytes: Annotated[
        str | None, _option("Past this, the oldest go.", "1GiB", _FLAGGED, "SIZE")
    ] = None,
    max_flagged_images: Annotated[int | None, _option("The same.", "10000", _FLAGGED)] = None,
    flagged_retention: Annotated[
        float | None, _option("Seconds that an image is kept.", "7 days", _FLAGGED)
    ] = None,
    workers: Annotated[
        int | None, _option("Threads that decode and score.", "one a CPU", _THREADS)
    ] = None,
    engine_workers: Annotated[
        int | None, _option("Batches in the engine at once.", "one a CPU; fewer on a GPU", _THREADS)
    ] = None,
    engine_threads: Annotated[
        int | None, _option("Threads for each batch.", "1; all for a lone batch", _THREADS)
    ] = None,
    batch_size: Annotated[
        int | None, _option("Most images in one engine call.", "by model and device", _THREADS)
    ] = None,
    max_body_bytes: Annotated[
        str | None, _option("Of one request, also once unpacked.", "64MiB", _LIMITS, "SIZE")
    ] = None,
    max_pixels: Annotated[int | None, _option("Of one image.", "120000000", _LIMITS)] = None,
    max_decode_bytes: Annotated[
        str | None, _option("Of all images being decoded.", "half the memory", _LIMITS, "SIZE")
    ] = None,
    max_batch_images: Annotated[int | None, _option("In one request.", "256", _LIMITS)] = None,
    max_queue_images: Annotated[
        int | None, _option("Of all requests in progress.", "1024", _LIMITS)
    ] = None,
    max_queue_bytes: Annotated[
        str | None, _option("Of all requests in progress.", "512MiB", _LIMITS, "SIZE")
    ] = None,
    upload_timeout: Annotated[float | None, _option("For a body to arrive.", "60", _TIMES)] = None,
    request_timeout: Annotated[
        float | None, _option("From the end of the upload to the answer.", "60", _TIMES)
    ] = None,
    idle_timeout: Annotated[
        float | None, _option("For a connection's next request.", "75", _TIMES)
    ] = None,
    shutdown_grace: Annotated[
        float | None, _option("To go on serving, unready, after SIGTERM.", "5", _TIMES)
    ] = None,
    drain_timeout: Annotated[
        float | None, _option("To finish the requests in progress after that.", "20", _TIMES)
    ] = None,
) -> None:
    """Serve a bundle, or a repository of models and versions, over HTTP.

    Each option is also an environment variable: --max-pixels is LAPLACE_SERVE_MAX_PIXELS.
    """
    from ..service.settings import load_settings

    settings = load_settings(**context.params)

    from ..service.server import run

    run(settings, _announce)


def _announce(url: str, core: "Core") -> None:
    for predictor in core.models:
        engine = predictor.engine
        typer.echo(f"{predictor.name} {predictor.version}: {engine.name} on {engine.device}")
    typer.echo(f"Ready at {url} (API documentation at /docs). Try:")
    route = "/v1" if core.models.default_name else f"/v1/models/{next(iter(core.models)).name}"
    key = " -H 'X-API-Key: KEY'" if core.settings.accepted_keys else ""
    typer.echo(f"  curl{key} -F file=@photo.jpg {url}{route}/predict")

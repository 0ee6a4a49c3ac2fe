"""The server's settings. Each is an option of `serve`, and a variable named LAPLACE_SERVE_*."""

import re
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
)

from ...models.base.choices import MAX_PIXELS, EngineName, Precision
from ...models.base.source_names import source_names
from .keys import keys_in_file, keys_in_list

PREFIX = "LAPLACE_SERVE_"
_WEEK = 7 * 24 * 3600


def _setting(panel: str | None, default: Any, help: str, shown: str = "", **limits: Any) -> Any:
    """`panel` is its place in --help, and `shown` the default there, where words say it better."""
    extra: dict[str, Any] = {"panel": panel, "shown": shown}
    return Field(default, description=help, json_schema_extra=extra, **limits)


def _list_of(pattern: str, example: str) -> BeforeValidator:
    def read(value: Any) -> tuple[str, ...]:
        parts = value.split(",") if isinstance(value, str) else value
        entries = tuple(filter(None, (part.strip().lower().rstrip("/") for part in parts)))
        if wrong := [entry for entry in entries if not re.fullmatch(pattern, entry, re.ASCII)]:
            raise ValueError(f"{wrong[0]!r} must be written like {example}")
        return entries

    return BeforeValidator(read)


_Hosts = Annotated[tuple[str, ...], _list_of(r"[\w.-]+", "vision.example.com, with no port")]
_Origins = Annotated[
    tuple[str, ...], _list_of(r"[\w-]+://[\w.:\[\]-]+", "https://app.example.com, with no path")
]

_common = partial(_setting, None)
_models = partial(_setting, "Models")
_access = partial(_setting, "Access and logs")
_metrics = partial(_setting, "Metrics and drift")
_flagged = partial(_setting, "Flagged images")
_jobs = partial(_setting, "Batch jobs")
_tuning = partial(_setting, "Tuning: engine, threads and batching")
_limit = partial(_setting, "Limits", gt=0)
_seconds = partial(_setting, "Times, in seconds")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, validate_default=True)

    bundle: Path
    # Never an option: a command line shows in the list of processes.
    api_keys: SecretStr | None = None

    host: str = _common("127.0.0.1", "0.0.0.0 serves other machines too.")
    port: int = _common(8000, "0 takes any free port.", ge=0, le=65535)
    grpc_port: int | None = _common(
        None, "Also serve gRPC here; 0 takes any free port.", "no gRPC", ge=0, le=65535
    )
    device: str = _common("auto", "auto, cpu, cuda, cuda:N, or several, as in cuda:0,cuda:1.")
    processes: int | None = _common(
        None, "That parse, decode and reply.", "by the CPUs and the device", gt=0, le=256
    )
    api_key_file: Path | None = _common(
        None, "One key a line; or set LAPLACE_SERVE_API_KEYS.", "no keys"
    )
    flagged_dir: Path | None = _common(None, "Keep the flagged live images here.", "none are kept")

    default_model: str | None = _models(None, "The one that /v1/predict uses.", "the only one")
    poll_interval: float = _models(2, "Seconds between looks for new bundles; 0 never looks.", ge=0)
    max_pinned_versions: int = _models(2, "Others kept loaded for clients that pin one.", ge=0)

    open_metrics: bool = _access(False, "/metrics needs no key.", "off")
    open_docs: bool = _access(False, "The pages and /docs load with no key.", "off")
    allowed_hosts: _Hosts = _access((), "With no key: its only public names.", "none on loopback")
    allowed_origins: _Origins = _access((), "With no key: other sites that may post.", "none")
    log_level: Literal["debug", "info", "warning", "error"] = _access(
        "info", "debug, info, warning or error."
    )
    log_format: Literal["auto", "json", "text"] = _access(
        "auto", "json or text.", "text on a terminal, else json"
    )
    access_log: bool = _access(True, "Log a line a request.", "on")

    sources: Annotated[tuple[str, ...], BeforeValidator(source_names)] = _metrics(
        (), "Cameras or clients with series, as in gate,dock.", "the first seen"
    )
    max_sources: int = _metrics(20, "With no --sources.", ge=0)
    max_class_series: int = _metrics(100, "A model's first classes, counted by name.", ge=0)
    drift_burst: float = _metrics(1, "Images that come as one run of near copies.", ge=1)
    drift_margin: float = _metrics(0, "A share of extra flags that is not drift.", ge=0, lt=1)

    sample_rate: float = _flagged(
        0, "Also keep this random share of live images, and those sent to review.", ge=0, le=1
    )
    max_flagged_bytes: ByteSize = _flagged("1GiB", "Past this, the oldest with no label go.", gt=0)
    max_flagged_images: int = _flagged(10_000, "The same.", gt=0)
    flagged_retention: float | None = _flagged(
        None, "Seconds that an image is kept, even with a label.", "7 days; labelled for ever", gt=0
    )

    state_dir: Path | None = _jobs(None, "Where jobs are kept.", "in ~/.local/state/laplace-serve")
    max_archive_bytes: ByteSize = _jobs("8GiB", "Of one upload.", gt=0)
    max_archive_entries: int = _jobs(1_000_000, "Of one archive.", gt=0)
    max_unpacked_bytes: ByteSize = _jobs("32GiB", "Of one archive.", gt=0)
    max_jobs: int = _jobs(100, "Unfinished; 0 turns jobs off.", ge=0)
    job_retention: float = _jobs(_WEEK, "Seconds that a finished job is kept.", "7 days", gt=0)
    archive_timeout: float = _jobs(3600, "Seconds for an archive to arrive.", gt=0)

    engine: EngineName = _tuning("auto", "auto, onnxruntime or torch.")
    precision: Precision = _tuning("float32", "float32, or float16 for a GPU.")
    # None follows the processors, the device and the model: see inference/capacity.py.
    workers: int | None = _tuning(
        None, "Threads that decode and score, in each process.", "one a CPU", gt=0
    )
    engine_workers: int | None = _tuning(
        None, "Batches in the engine at once.", "one a CPU; fewer on a GPU", gt=0
    )
    engine_threads: int | None = _tuning(None, "For each batch.", "1; all for a lone batch", gt=0)
    batch_size: int | None = _tuning(None, "Most images in one engine call.", "by model", gt=0)

    max_body_bytes: ByteSize = _limit("64MiB", "Of one request, also once unpacked.")
    max_pixels: int = _limit(MAX_PIXELS, "Of one image.")
    max_decode_bytes: ByteSize | None = _limit(None, "Of all being decoded.", "half the memory")
    max_batch_images: int = _limit(256, "In one request.")
    max_queue_images: int = _limit(1024, "Of all requests in progress.")
    max_queue_bytes: ByteSize = _limit("512MiB", "Of all requests in progress.")

    upload_timeout: float = _seconds(60, "For a body to arrive.", gt=0)
    request_timeout: float = _seconds(60, "From the end of the upload to the answer.", gt=0)
    # Above the 60 s of most load balancers, which must be the first to close a connection.
    idle_timeout: float = _seconds(75, "For a connection's next request.", gt=0)
    # Together within the 30 s that Kubernetes allows.
    shutdown_grace: float = _seconds(5, "To go on serving, unready, after SIGTERM.", ge=0)
    drain_timeout: float = _seconds(20, "To finish the requests in progress after that.", gt=0)

    # A request that the empty queue could not hold is too large, and not one to retry.
    @property
    def body_limit(self) -> int:
        return min(self.max_body_bytes, self.max_queue_bytes)

    @property
    def threads_a_call(self) -> int | None:
        """None adapts to the load, which torch cannot: it has one setting for the process."""
        return self.engine_threads or (1 if self.engine == "torch" else None)

    @property
    def image_limit(self) -> int:
        return min(self.max_batch_images, self.max_queue_images)

    @cached_property
    def accepted_keys(self) -> tuple[str, ...]:
        """The API keys of both sources. With none, the server is open."""
        keys = keys_in_file(self.api_key_file) if self.api_key_file else []
        if self.api_keys is not None:
            keys += keys_in_list(self.api_keys.get_secret_value(), variable("api_keys"))
        return tuple(dict.fromkeys(keys))

    @field_validator("device", "engine", "precision", "log_level", "log_format", mode="before")
    @classmethod
    def _any_letter_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value


def variable(setting: str) -> str:
    return PREFIX + setting.upper()

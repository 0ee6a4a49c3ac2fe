"""The server's settings. Each is an option of `serve`, and a variable named LAPLACE_SERVE_*."""

import difflib
import os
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
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from ...models.base.arguments import source_name
from ...models.base.choices import MAX_PIXELS, EngineName, Precision
from ...models.base.errors import SettingsError
from ...models.io.stores import check_local
from .keys import keys_in_file, keys_in_list

PREFIX = "LAPLACE_SERVE_"
# Kubernetes sets these for each Service whose name is, or starts with, laplace-serve.
_INJECTED_NAME = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)$")
_INJECTED_VALUE = re.compile(r"(tcp|udp|sctp)://")


def _setting(panel: str | None, default: Any, help: str, shown: str = "", **limits: Any) -> Any:
    """`panel` is its place in --help, and `shown` the default there, where words say it better."""
    extra: dict[str, Any] = {"panel": panel, "shown": shown}
    return Field(default, description=help, json_schema_extra=extra, **limits)


def _source_names(value: object) -> object:
    """The names in a list with commas."""
    return tuple(filter(None, map(source_name, value.split(",")))) if type(value) is str else value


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
_models = partial(_setting, "Models and protocols")
_access = partial(_setting, "Access and logs")
_metrics = partial(_setting, "Metrics and drift")
_flagged = partial(_setting, "Stored images")
_jobs = partial(_setting, "Batch jobs")
_limit = partial(_setting, "Limits", gt=0)
_timeout = partial(_setting, "Timeouts and shutdown")
_tuning = partial(_setting, "Tuning (the defaults follow the machine)")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, validate_default=True)

    bundle: Path
    # Never an option: a command line shows in the list of processes.
    api_keys: SecretStr | None = None

    host: str = _common("127.0.0.1", "Listen on this address. 0.0.0.0 or :: serves other machines.")
    port: int = _common(8000, "Serve HTTP on this port. 0 takes any free one.", ge=0, le=65535)
    device: str = _common(
        "auto",
        "Run the network on auto, cpu, cuda (the first GPU), cuda:N, or a list such as "
        "cuda:0,cuda:1. With several processes, auto takes every GPU.",
    )
    api_key_file: Path | None = _common(
        None,
        "Require a key from this file, which has one a line and comments after #. "
        "LAPLACE_SERVE_API_KEYS may list keys too, with commas between them.",
        "no key is needed",
    )
    flagged_dir: Path | None = _common(
        None, "Keep the flagged live images in this folder, for review.", "none are kept"
    )
    state_dir: Path | None = _common(
        None,
        "Keep batch jobs and the guard's doubts in this folder. Give each server its own.",
        "under $XDG_STATE_HOME or ~/.local/state",
    )

    default_model: str | None = _models(
        None, "Answer /v1/predict with this model of a repository.", "the only one at the start"
    )
    poll_interval: float = _models(
        2, "Wait this many seconds between looks for new bundles. 0 never looks.", ge=0
    )
    max_pinned_versions: int = _models(
        2, "Keep this many further versions loaded for ?version=. 0 turns pinning off.", ge=0
    )
    grpc_port: int | None = _models(
        None, "Also serve gRPC on this port. 0 takes any free one.", "no gRPC", ge=0, le=65535
    )

    open_metrics: bool = _access(False, "Serve /metrics with no API key.", "off")
    open_docs: bool = _access(
        False, "Serve the pages and /openapi.json with no API key. Their calls need one.", "off"
    )
    open_store: bool = _access(
        False, "With no API key, let other machines see and delete the stored images.", "off"
    )
    allowed_hosts: _Hosts = _access(
        (),
        "With no API key, answer to these public names only, as in a.example.com,b.example.com.",
        "none on loopback, else any",
    )
    allowed_origins: _Origins = _access(
        (), "With no API key, let pages of these sites post, as in https://app.example.com.", "none"
    )
    log_level: Literal["debug", "info", "warning", "error"] = _access(
        "info", "Log from this level up: debug, info, warning or error."
    )
    log_format: Literal["auto", "json", "text"] = _access(
        "auto", "Write the log as json, text, or auto: text on a terminal, and else json."
    )
    access_log: bool = _access(True, "Log a line at level info when each request ends.", "on")

    sources: Annotated[tuple[str, ...], BeforeValidator(_source_names)] = _metrics(
        (),
        "Count these cameras or clients by name, as in gate,dock. Set it if there are replicas.",
        "the first seen",
    )
    max_sources: int = _metrics(
        20, "With no --sources, count this many sources by name, and the rest as `other`.", ge=0
    )
    max_class_series: int = _metrics(
        100, "Count this many classes of a model by name: its first.", ge=0
    )
    drift_burst: float = _metrics(
        1, "Count a run of this many near copies as one image: 30 for a second of video.", ge=1
    )
    drift_margin: float = _metrics(
        0, "Allow this share of extra flags before it is drift: 0.02 for two points.", ge=0, lt=1
    )

    sample_rate: float = _flagged(
        0,
        "Also keep this random share of live images in --flagged-dir, and those sent to review.",
        ge=0,
        le=1,
    )
    max_flagged_bytes: ByteSize = _flagged(
        "1GiB", "Past this size, the oldest stored images with no label make room.", gt=0
    )
    max_flagged_images: int = _flagged(
        10_000, "Past this number, the oldest stored images with no label make room.", gt=0
    )
    flagged_retention: float | None = _flagged(
        None,
        "Delete a stored image after this many seconds, even if it has a label.",
        "7 days, but labelled ones never",
        gt=0,
    )

    max_jobs: int = _jobs(100, "Take at most this many unfinished jobs. 0 turns jobs off.", ge=0)
    job_retention: float = _jobs(604_800, "Keep a job for this many seconds after it ends.", gt=0)
    max_archive_bytes: ByteSize = _jobs(
        "8GiB", "Refuse a job whose archive is larger than this.", gt=0
    )
    max_unpacked_bytes: ByteSize = _jobs(
        "32GiB", "Refuse a job whose archive unpacks to more than this.", gt=0
    )
    max_archive_entries: int = _jobs(
        1_000_000, "Refuse a job whose archive holds more files and folders than this.", gt=0
    )
    archive_timeout: float = _jobs(
        3600,
        "Give an archive this many seconds to arrive. No pause may outlast --upload-timeout.",
        gt=0,
    )

    max_body_bytes: ByteSize = _limit(
        "64MiB", "Answer 413 to a body larger than this, as sent or unpacked."
    )
    max_pixels: int = _limit(MAX_PIXELS, "Answer 413 to an image with more pixels than this.")
    max_batch_images: int = _limit(256, "Answer 413 to a request with more images than this.")
    max_queue_images: int = _limit(1024, "Answer 429 while this many images are in progress.")
    max_queue_bytes: ByteSize = _limit(
        "512MiB", "Answer 429 while the bodies in progress have this size."
    )
    max_decode_bytes: ByteSize | None = _limit(
        None,
        "Decode all images within this memory. Others wait, and one that cannot fit gets 413.",
        "half of the container's or machine's",
    )

    upload_timeout: float = _timeout(
        60, "Answer 408 if a body takes over this many seconds to arrive.", gt=0
    )
    request_timeout: float = _timeout(
        60, "Answer 504 if scoring takes over this many seconds, from the end of the upload.", gt=0
    )
    # Above the 60 s of most load balancers, which must be the first to close a connection.
    idle_timeout: float = _timeout(
        75,
        "Close a connection after this many idle seconds. Keep it above a load balancer's.",
        gt=0,
    )
    # Together within the 30 s that Kubernetes allows.
    shutdown_grace: float = _timeout(
        5, "After SIGTERM, serve on for this many seconds while /readyz answers 503.", ge=0
    )
    drain_timeout: float = _timeout(
        20, "After --shutdown-grace, give the requests in progress this many seconds to end.", gt=0
    )

    engine: EngineName = _tuning(
        "auto", "Run the network in onnxruntime, torch, or auto: torch only if a GPU needs it."
    )
    precision: Precision = _tuning("float32", "Run the network in float32, or float16 on a GPU.")
    # None follows the processors, the device and the model: see `Capacity` and `front_end_count`.
    processes: int | None = _tuning(
        None,
        "Parse, decode and reply in this many processes. Outside Linux there is only one.",
        "one for 4 CPUs; with a GPU one a CPU, up to 16 a GPU; 512 MiB for each",
        gt=0,
        le=256,
    )
    workers: int | None = _tuning(
        None,
        "Decode and score on this many threads in each process.",
        "one a CPU, at least 2; with a GPU, a quarter more",
        gt=0,
    )
    engine_threads: int | None = _tuning(
        None,
        "Run each batch on this many threads. Setting it saves a second copy of the network.",
        "1, but all CPUs for a lone batch",
        gt=0,
    )
    batch_size: int | None = _tuning(
        None,
        "Put at most this many images into one engine call.",
        "64 on a GPU; on a CPU, from 32 down to 5 for 224 x 224",
        gt=0,
    )

    # A request that the empty queue could not hold is too large, and not one to retry.
    @cached_property
    def body_limit(self) -> int:
        return min(self.max_body_bytes, self.max_queue_bytes)

    @property
    def threads_per_call(self) -> int | None:
        """None adapts to the load, which torch cannot: it has one setting for the process."""
        return self.engine_threads or (1 if self.engine == "torch" else None)

    @cached_property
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


class _WithEnvironment(Settings, BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, enable_decoding=False
    )

    @field_validator("port", "grpc_port", mode="before")
    @classmethod
    def _ignore_injected_port(cls, value: Any, info: ValidationInfo) -> Any:
        default = cls.model_fields[str(info.field_name)].default
        return default if _INJECTED_VALUE.match(str(value)) else value


def load_settings(**options: object) -> Settings:
    """The options that are not None, then the environment, then the defaults."""
    _refuse_unknown_variables()
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    try:
        settings = _WithEnvironment(**given)
    except ValidationError as error:
        raise SettingsError(" ".join(_explain(fault, given) for fault in error.errors())) from None
    for name in ("flagged_dir", "state_dir"):
        check_local(getattr(settings, name) or "", _source(name, given))
    if settings.sample_rate and settings.flagged_dir is None:
        raise SettingsError(
            f"{_source('sample_rate', given)} is set, but there is no folder to keep the sample "
            "in. Add --flagged-dir FOLDER."
        )
    if not settings.accepted_keys:  # Read here, so that a bad file fails before the model loads.
        _refuse_empty_key_variables()
    return settings


def _refuse_unknown_variables() -> None:
    for name, value in os.environ.items():
        setting = name.lower().removeprefix(PREFIX.lower())
        if not name.upper().startswith(PREFIX) or setting in Settings.model_fields:
            continue
        if _INJECTED_NAME.search(name) or _INJECTED_VALUE.match(value):
            continue
        close = difflib.get_close_matches(setting, Settings.model_fields, n=1)
        hint = f"Did you mean {variable(close[0])}?" if close else "See laplace-serve serve --help."
        raise SettingsError(f"The environment variable {name} is not a setting. {hint}")


def _refuse_empty_key_variables() -> None:
    """Elsewhere, empty means unset. Here it is likely a secret that failed to arrive."""
    for name in os.environ:
        if name.upper() in (variable("api_keys"), variable("api_key_file")):
            raise SettingsError(f"{name} is empty. Fill it, or unset it to serve with no API key.")


def _source(setting: str, given: dict[str, Any]) -> str:
    return f"--{setting.replace('_', '-')}" if setting in given else variable(setting)


def _explain(fault: Any, given: dict[str, Any]) -> str:
    setting = fault["loc"][0]
    if fault["type"] == "missing":
        return f"Name what to serve: laplace-serve serve BUNDLE, or set {variable(setting)}."
    source = _source(setting, given)
    if fault["type"] == "value_error":
        return f"In {source}, {fault['ctx']['error']}."
    return f"{source} is {fault['input']!r}: {fault['msg'][0].lower()}{fault['msg'][1:]}."

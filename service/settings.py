"""The server's settings. Each is also an environment variable, LAPLACE_SERVE_*."""

import difflib
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from ..models.base.choices import EngineName, Precision
from ..models.base.errors import SettingsError
from ..models.images.decoding import MAX_PIXELS
from ..models.images.memory import default_budget
from .keys import keys_in_file, keys_in_list
from .sources import source_names

PREFIX = "LAPLACE_SERVE_"
DEFAULT_PORT = 8000

# Kubernetes sets these for each Service whose name is, or starts with, laplace-serve.
_INJECTED_NAME = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)$")
_INJECTED_VALUE = re.compile(r"(tcp|udp|sctp)://")

Bytes = Annotated[ByteSize, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    bundle: Path
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = DEFAULT_PORT
    device: str = "auto"
    engine: EngineName = "auto"
    precision: Precision = "float32"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"
    access_log: bool = True

    default_model: str | None = None
    poll_interval: Annotated[float, Field(ge=0)] = 2
    max_pinned_versions: Annotated[int, Field(ge=0)] = 2

    # Never an option: a command line shows in the list of processes.
    api_keys: SecretStr | None = None
    api_key_file: Path | None = None
    open_metrics: bool = False
    open_docs: bool = False

    sources: Annotated[tuple[str, ...], NoDecode, BeforeValidator(source_names)] = ()
    max_sources: Annotated[int, Field(ge=0)] = 20
    max_class_series: Annotated[int, Field(ge=0)] = 100

    state_dir: Path | None = None
    max_archive_bytes: Bytes = ByteSize(8 * 2**30)
    max_archive_entries: PositiveInt = 1_000_000
    max_unpacked_bytes: Bytes = ByteSize(32 * 2**30)
    max_jobs: Annotated[int, Field(ge=0)] = 100
    job_retention: Seconds = 7 * 24 * 3600
    archive_timeout: Seconds = 3600

    flagged_dir: Path | None = None
    max_flagged_bytes: Bytes = ByteSize(2**30)
    max_flagged_images: PositiveInt = 10_000
    flagged_retention: Seconds = 7 * 24 * 3600

    drift_burst: Annotated[float, Field(ge=1)] = 1
    drift_margin: Annotated[float, Field(ge=0, lt=1)] = 0

    # None follows the processors, the device and the model: see capacity.py.
    workers: PositiveInt | None = None
    engine_workers: PositiveInt | None = None
    engine_threads: PositiveInt | None = None
    batch_size: PositiveInt | None = None

    max_body_bytes: Bytes = ByteSize(64 * 2**20)
    max_pixels: PositiveInt = MAX_PIXELS
    max_decode_bytes: Bytes | None = None
    max_batch_images: PositiveInt = 256
    max_queue_images: PositiveInt = 1024
    max_queue_bytes: Bytes = ByteSize(512 * 2**20)

    upload_timeout: Seconds = 60
    request_timeout: Seconds = 60
    # Above the 60 s of most load balancers, which must be the first to close a connection.
    idle_timeout: Seconds = 75
    # Together within the 30 s that Kubernetes allows.
    shutdown_grace: Annotated[float, Field(ge=0)] = 5
    drain_timeout: Seconds = 20

    # A request that the empty queue could not hold is too large, and not one to retry.
    @property
    def body_limit(self) -> int:
        return min(self.max_body_bytes, self.max_queue_bytes)

    @property
    def decode_limit(self) -> int:
        return self.max_decode_bytes or default_budget().total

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

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_injected_port(cls, value: Any) -> Any:
        return DEFAULT_PORT if _INJECTED_VALUE.match(str(value)) else value

    @field_validator("device", "engine", "precision", "log_level", "log_format", mode="before")
    @classmethod
    def _any_letter_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value


def load_settings(**options: Any) -> Settings:
    """The options that are not None, then the environment, then the defaults."""
    _refuse_unknown_variables()
    given = {name: value for name, value in options.items() if value is not None}
    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise SettingsError(" ".join(_explain(fault, given) for fault in error.errors())) from None
    if not settings.accepted_keys:  # Read here, so that a bad file fails before the model loads.
        _refuse_empty_key_variables()
    return settings


def variable(setting: str) -> str:
    return PREFIX + setting.upper()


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


def _explain(fault: Any, given: dict[str, Any]) -> str:
    setting = fault["loc"][0]
    if fault["type"] == "missing":
        return f"Name what to serve: laplace-serve serve BUNDLE, or set {variable(setting)}."
    source = f"--{setting.replace('_', '-')}" if setting in given else variable(setting)
    if fault["type"] == "value_error":
        return f"In {source}, {fault['ctx']['error']}."
    return f"{source} is {fault['input']!r}: {fault['msg'][0].lower()}{fault['msg'][1:]}."

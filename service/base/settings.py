"""The server's settings. Each is an option of `serve`, and a variable named LAPLACE_SERVE_*.

API keys, read from the environment and from a file. No message here repeats a key.

Reads the settings from options and the environment, and explains what is wrong with them.
"""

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

from ...models.base.arguments import source_names
from ...models.base.choices import MAX_PIXELS, EngineName, Precision
from ...models.base.errors import SettingsError
from ...models.io.text import decode_text

_MAX_FILE_BYTES = 2**20
_COMMENT = re.compile(r"(^|\s)#.*")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
# Refuses what suggests more than a key: a title, a name beside it, NAME=value, a ruler, a list.
_KEY = re.compile(r"""(?=.*[A-Za-z0-9])(?!.*(["',;]|=[^=]|:$))[!-~]+""")
_RULE = "A key is printable ASCII with no space, quote, comma or semicolon, and = only at its end."
_NOT_A_KEY = re.compile(
    r"""(?!\{[-\da-fA-F]{36}\}) \$? (\[.*\] | <.*> | \(.*\) | \{.*\})  # in brackets, unless a GUID
    | (?P<mark>[*`]+ | --+ | __+) [A-Za-z][\w.-]{0,40} (?P=mark) | ```[a-z]*  # Markdown
    | \$[A-Z_]+ | %[A-Z_]+%  # a variable that was not filled in""",
    re.VERBOSE,
)
# staging, QA, WebTeam, iOS or team1. Each is so narrow that a random key hardly ever fits it.
_WORD = r"""(?: [A-Z]{1,15}+ | (?:(?:API)?[A-Z]?[a-z]{2,15}+ | [a-z])
    (?:[A-Z][a-z]{2,15}+ | API | [A-Z]{2,3}(?![A-Za-z])){0,3} ) (?:20\d\d | \d\d?)?"""
_WORDS = re.compile(
    rf"""(?!(?i:.*[b-df-hj-np-tv-xz]{{6}})) \W* {_WORD} ([_./-] ({_WORD} | \d{{1,4}})){{0,5}} \W*
    | [\w.+-]+@[\w-]+\.[a-z.]+  # an email address""",
    re.VERBOSE,
)
_LONGEST_HEADING = 20  # unless it is only two words: a passphrase has more
_LONG_KEY = 16


def keys_in_list(text: str, source: str) -> list[str]:
    """Separated by commas or line breaks."""
    entries = [entry for entry in map(str.strip, re.split(r"[,\n]", _unquoted(text))) if entry]
    if not entries:
        raise SettingsError(f"{source} holds no key. Give it one, or unset it to serve with none.")
    return [
        _checked(_unquoted(entry), f"Entry {number} of {source}", "Separate keys by commas.")
        for number, entry in enumerate(entries, 1)
    ]


def keys_in_file(path: Path) -> list[str]:
    """One a line, with comments after #. What is in quotes is never taken for a heading."""
    keys: list[str] = []
    heading, is_short = 0, False
    for number, line in enumerate(_read(path).split("\n"), 1):
        if not (entry := _COMMENT.sub("", line).strip()):
            continue
        key = _unquoted(entry)
        where, is_quoted = f"Line {number} of {path}", key != entry
        keys.append(_checked(key, where, "Put any remark after a #.", is_meant=is_quoted))
        is_word = _is_heading_like(key)
        if heading and len(key) >= _LONG_KEY and (is_short or not is_word):
            raise SettingsError(
                f"Line {heading} of {path} is a word above a long key, like a heading. "
                "Put a # before it, or quotation marks around it if it is a key."
            )
        if is_word and not is_quoted and not is_short:
            heading, is_short = number, len(key) < _LONG_KEY
    if not keys:
        raise SettingsError(
            f"{path} holds no API key. Write one a line, "
            "or leave out --api-key-file to serve with none."
        )
    return keys


def _read(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(
            f"Cannot read the API keys in {path}: {error.strerror}. Check that path."
        ) from None
    if len(data) > _MAX_FILE_BYTES:
        raise SettingsError(f"{path} is over 1 MiB, too large for API keys. Check that path.")
    return decode_text(data, path, SettingsError)


def _checked(key: str, where: str, remedy: str, *, is_meant: bool = False) -> str:
    if not _KEY.fullmatch(key):
        raise SettingsError(f"{where} is not one key. {remedy} {_RULE}")
    if not is_meant and (_NOT_A_KEY.fullmatch(key) or _is_empty_assignment(key)):
        raise SettingsError(
            f"{where} holds no key, but a heading, a placeholder or a name with no value. Delete "
            "it, or write the key alone. In a key file, what is in quotation marks is a key."
        )
    return key


def _is_heading_like(key: str) -> bool:
    is_brief = len(key) <= _LONGEST_HEADING or len(re.findall("[_/-]", key)) < 2
    return is_brief and not key.endswith("=") and _WORDS.fullmatch(key) is not None


def _is_empty_assignment(key: str) -> bool:
    """NAME=, as against base64, which is random and is padded to a multiple of four."""
    if not re.fullmatch(r"[A-Za-z_][\w.-]*=", key):
        return False
    is_snake_case = "_" in key and (key.isupper() or key.islower())
    is_badly_padded = len(key) < _LONG_KEY and len(key) % 4 != 0
    return is_snake_case or is_badly_padded or _WORDS.fullmatch(key) is not None


def _unquoted(text: str) -> str:
    """Docker's --env-file keeps the quotes that a shell would remove."""
    quoted = _QUOTED.fullmatch(text)
    return quoted[2] if quoted and quoted[1] not in quoted[2] else text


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


# Kubernetes sets these for each Service whose name is, or starts with, laplace-serve.
_INJECTED_NAME = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)$")
_INJECTED_VALUE = re.compile(r"(tcp|udp|sctp)://")


class _WithEnvironment(Settings, BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, enable_decoding=False
    )

    @field_validator("port", "grpc_port", mode="before")
    @classmethod
    def _ignore_injected_port(cls, value: Any, info: ValidationInfo) -> Any:
        default = cls.model_fields[str(info.field_name)].default
        return default if _INJECTED_VALUE.match(str(value)) else value


def load_settings(**options: Any) -> Settings:
    """The options that are not None, then the environment, then the defaults."""
    _refuse_unknown_variables()
    given = {name: value for name, value in options.items() if value is not None}
    try:
        settings = _WithEnvironment(**given)
    except ValidationError as error:
        raise SettingsError(" ".join(_explain(fault, given) for fault in error.errors())) from None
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

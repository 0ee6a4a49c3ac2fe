"""The server's settings. Each is an option of `serve`, and a variable named LAPLACE_SERVE_*.

The API keys among them come from a variable or a file. No message here repeats a key.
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

from ...models.base.arguments import source_name
from ...models.base.choices import MAX_PIXELS, EngineName, Precision
from ...models.base.errors import SettingsError
from ...models.io.stores import check_local
from ...models.io.text import decode_text

PREFIX = "LAPLACE_SERVE_"
# Kubernetes sets these for each Service whose name is, or starts with, laplace-serve.
_INJECTED_NAME = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)$")
_INJECTED_VALUE = re.compile(r"(tcp|udp|sctp)://")

# A heading or a placeholder that passed for an API key would be one that anybody can guess, so what
# looks like one stops the start. The patterns are narrow so as to spare real keys: taking letters
# with digits after them for a word would refuse 7% of random keys of 16 letters and digits.
_MAX_KEY_FILE_BYTES = 2**20
_COMMENT = re.compile(r"(^|\s)#.*")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
# Refuses what suggests more than a key: a title, a name beside it, NAME=value, a ruler, a list.
_KEY = re.compile(r"""(?=.*[A-Za-z0-9])(?!.*(["',;]|=[^=]|:$))[!-~]+""")
_KEY_RULE = (
    "A key is printable ASCII with no space, quote, comma or semicolon, and = only at its end."
)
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


def keys_in_list(text: str, source: str) -> list[str]:
    """Separated by commas or line breaks."""
    entries = [entry for entry in map(str.strip, re.split(r"[,\n]", _unquoted(text))) if entry]
    if not entries:
        raise SettingsError(f"{source} holds no key. Give it one, or unset it to serve with none.")
    return [
        _checked_key(_unquoted(entry), f"Entry {number} of {source}", "Separate keys by commas.")
        for number, entry in enumerate(entries, 1)
    ]


def keys_in_file(path: Path) -> list[str]:
    """One a line, with comments after #. What is in quotes is never taken for a heading."""
    keys: list[str] = []
    heading, is_short = 0, False
    for number, line in enumerate(_read_key_file(path).split("\n"), 1):
        if not (entry := _COMMENT.sub("", line).strip()):
            continue
        key = _unquoted(entry)
        where, is_quoted = f"Line {number} of {path}", key != entry
        keys.append(_checked_key(key, where, "Put any remark after a #.", is_meant=is_quoted))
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


def _read_key_file(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MAX_KEY_FILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(
            f"Cannot read the API keys in {path}: {error.strerror}. Check that path."
        ) from None
    if len(data) > _MAX_KEY_FILE_BYTES:
        raise SettingsError(f"{path} is over 1 MiB, too large for API keys. Check that path.")
    return decode_text(data, path, SettingsError)


def _checked_key(key: str, where: str, remedy: str, *, is_meant: bool = False) -> str:
    if not _KEY.fullmatch(key):
        raise SettingsError(f"{where} is not one key. {remedy} {_KEY_RULE}")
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

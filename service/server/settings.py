"""Reads the settings from options and the environment, and explains what is wrong with them."""

import difflib
import os
import re
from typing import Any

from pydantic import ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from ...models.base.errors import SettingsError
from ..base.settings import PREFIX, Settings, variable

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

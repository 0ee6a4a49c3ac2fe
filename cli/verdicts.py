"""Asks a server for its verdict on a model's candidate."""

import json
import os
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

from ..models.base.errors import SettingsError
from ..models.bundle.bundle import read_manifest
from ..models.bundle.repository import is_bundle
from ..service.base.keys import keys_in_file, keys_in_list
from ..service.base.settings import variable

_TIMEOUT_SECONDS = 15


def fetch_verdict(server: str, model: Path, version: str) -> dict[str, Any]:
    server = (server if "://" in server else f"http://{server}").rstrip("/")
    status, reply = _get(server, Path(os.path.abspath(model)).name)  # noqa: PTH100
    if _error_code(reply) == "model_not_found" and is_bundle(model):  # It is served alone.
        status, reply = _get(server, read_manifest(model).name)
    if status == 200 and reply.get("candidate", {}).get("version") == version:
        return reply
    if status == 200 or _error_code(reply) == "no_candidate":
        reason = f"{server} has not loaded {version} yet. Check that it serves this repository."
        return {"verdict": "not_enough_traffic", "reasons": [reason]}
    if status == 401:
        raise SettingsError(f"{server} needs one of its API keys. Set {variable('api_keys')}.")
    cause = reply["error"]["message"] if _error_code(reply) else "Check --server."
    raise SettingsError(f"{server} answered {status}. {cause}")


def _get(server: str, name: str) -> tuple[int, dict[str, Any]]:
    try:
        if not server.lower().startswith(("http://", "https://")):
            raise ValueError("it is not an HTTP address")
        request = Request(f"{server}/v1/models/{quote(name, safe='')}/candidate")
        if key := _api_key():
            request.add_unredirected_header("X-API-Key", key)
        try:
            response = urlopen(request, timeout=_TIMEOUT_SECONDS)
        except HTTPError as refusal:
            response = refusal
        with response:
            return response.status or 0, dict(json.load(response))
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError):
        raise SettingsError(
            f"{server} does not answer as laplace-serve does. Check --server."
        ) from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        raise SettingsError(f"Cannot reach {server}: {cause}. Check --server.") from None


def _error_code(reply: dict[str, Any]) -> str | None:
    error = reply.get("error")
    return error.get("code") if isinstance(error, dict) else None


def _api_key() -> str | None:
    if listed := os.environ.get(variable("api_keys")):
        return keys_in_list(listed, variable("api_keys"))[0]
    file = os.environ.get(variable("api_key_file"))
    return keys_in_file(Path(file))[0] if file else None

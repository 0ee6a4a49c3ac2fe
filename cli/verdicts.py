"""Asks a server for its verdict on a model's candidate."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..client.connection import Connection
from ..client.errors import ServerError
from ..models.base.errors import SettingsError
from ..models.bundle.bundle import read_manifest
from ..models.bundle.repository import is_bundle
from ..service.base.keys import keys_in_file, keys_in_list
from ..service.base.settings import variable

_TIMEOUT_SECONDS = 15


def fetch_verdict(server: str, model: Path, version: str) -> dict[str, Any]:
    with closing(Connection(server, _api_key(), _TIMEOUT_SECONDS, retry_for=0)) as connection:
        server = connection.address
        try:
            reply = _ask(connection, model)
            if reply.get("candidate", {}).get("version") == version:
                return reply
        except ServerError as error:
            if error.status == 401:
                remedy = f"Set {variable('api_keys')}."
                raise SettingsError(f"{server} needs one of its API keys. {remedy}") from None
            if error.code != "no_candidate":
                raise
    reason = f"{server} has not loaded {version} yet. Check that it serves this repository."
    return {"verdict": "not_enough_traffic", "reasons": [reason]}


def _ask(connection: Connection, model: Path) -> dict[str, Any]:
    def about(name: str) -> dict[str, Any]:
        return connection.call("GET", f"/v1/models/{quote(name, safe='')}/candidate")

    try:
        return about(Path(os.path.abspath(model)).name)  # noqa: PTH100
    except ServerError as error:
        if error.code == "model_not_found" and is_bundle(model):  # It is served alone.
            return about(read_manifest(model).name)
        raise


def _api_key() -> str | None:
    if listed := os.environ.get(variable("api_keys")):
        return keys_in_list(listed, variable("api_keys"))[0]
    file = os.environ.get(variable("api_key_file"))
    return keys_in_file(Path(file))[0] if file else None

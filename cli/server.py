"""What the commands ask a server about a model: the verdict on its candidate, and its labels."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, urlencode

from ..client.connection import Connection, ServerError
from ..models.base.errors import DataError, LaplaceServeError, SettingsError
from ..models.bundle.bundle import read_manifest
from ..models.bundle.repository import is_bundle
from ..service.base.keys import keys_in_file, keys_in_list
from ..service.base.settings import variable

_TIMEOUT_SECONDS = 15
_LOAD_SECONDS = 20
_EXPORT_SECONDS = 120  # It reads each image's label before it answers.


def fetch_verdict(server: str, model: Path, version: str) -> dict[str, Any]:
    with _connected(server, _TIMEOUT_SECONDS) as connection:
        try:
            reply = _ask(connection, model, "/candidate")
            if reply.get("candidate", {}).get("version") == version:
                return reply
        except ServerError as error:
            if error.code != "no_candidate":
                raise
    reason = (
        f"{connection.address} has not loaded {version} yet. Check that it serves this repository."
    )
    return {"verdict": "not_enough_traffic", "reasons": [reason]}


def fetch_labels(server: str, model: Path, version: str, source: str | None, to: IO[bytes]) -> str:
    """Writes the export of all labelled images, if `version` serves. Gives the server's address."""
    with _connected(server, _EXPORT_SECONDS) as connection:
        address = connection.address
        try:
            served = _ask(connection, model, "")
        except ServerError as error:
            if error.status != 404:
                raise
            raise SettingsError(
                f"{address} does not serve {model}. Check --server and the folder. It says: {error}"
            ) from None
        if served.get("version") != version:
            raise SettingsError(
                f"{address} serves version {served.get('version')}, and {model} says that "
                f"{version} should serve. Give the folder that this server reads. If it is, allow "
                f"a few seconds after a change. {' '.join(served.get('load_errors', ()))}".strip()
            )
        chosen = {"model": served["name"], "source": source}
        query = chosen | {"kept_for": "any", "feedback": "given"}
        try:
            connection.download("/v1/flagged.zip", query, "application/zip", to)
        except ServerError as error:
            if error.code == "flagged_store_off":
                raise SettingsError(
                    f"{address} keeps no images, so it has no labels. Run `serve --flagged-dir "
                    "FOLDER --sample-rate 0.05`, or give your own images with --labels and --out."
                ) from None
            if error.code == "flagged_not_found":
                whose = f"the source {source!r}" if source else f"the model {served['name']!r}"
                page = urlencode({name: value for name, value in chosen.items() if value})
                raise DataError(
                    f"{address} has no labelled image of {whose}. Check the name, and label "
                    f"about 200 in a row at {address}/review?{page}"
                ) from None
            raise
    return address


def loads_soon(server: str, model: Path, version: str, *, to_serve: bool = False) -> bool:
    """Waits until the server has this version: in any role, or as the one that answers."""
    query, deadline = {} if to_serve else {"version": version}, time.monotonic() + _LOAD_SECONDS
    with _connected(server, _TIMEOUT_SECONDS) as connection:
        while time.monotonic() < deadline:
            with suppress(LaplaceServeError):
                if _ask(connection, model, "", **query).get("version") == version:
                    return True
            time.sleep(0.2)
    return False


@contextmanager
def _connected(server: str, timeout: float) -> Iterator[Connection]:
    with closing(Connection(server, _api_key(), timeout, retry_for=0)) as connection:
        try:
            yield connection
        except ServerError as error:
            if error.status != 401:
                raise
            raise SettingsError(
                f"{connection.address} needs one of its API keys. Set {variable('api_keys')}."
            ) from None


def _ask(connection: Connection, model: Path, route: str, **query: str) -> dict[str, Any]:
    def about(name: str) -> dict[str, Any]:
        return connection.call("GET", f"/v1/models/{quote(name, safe='')}{route}", query)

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

"""The query string of a request that scores images."""

from urllib.parse import parse_qsl

from ...models.base.errors import quoted
from ..base.errors import InvalidRequestError, closest
from ..inference.options import Options

_QUERY_NAMES = (*Options._fields, "input", "model", "version")
NOT_SLIPS = {"resource", "mode"}  # Close to ours, but words that gateways use.


def read_query(query_string: bytes) -> dict[str, str]:
    if not query_string:
        return {}
    pairs = parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True)
    for name in ("model", "version"):
        if (name, "") in pairs:  # An unset variable must not quietly choose another model.
            raise InvalidRequestError(f"{name} is empty. Give one, or leave the parameter out.")
    query = {name: value for name, value in pairs if value}
    # Gateways add parameters of their own, so only what looks like a slip is refused.
    for name in query.keys() - _QUERY_NAMES - NOT_SLIPS:
        meant = "model" if closest(name, ["model_name"]) else closest(name, _QUERY_NAMES)
        if meant:
            raise InvalidRequestError(
                f"There is no query parameter {quoted(name)}. Did you mean {meant!r}?"
            )
    return query


def model_name(query: dict[str, str], in_path: str | None) -> str | None:
    name = query.get("model", in_path)
    if in_path not in (None, name):
        raise InvalidRequestError(
            f"The path names the model {quoted(in_path)}, and the query {quoted(name)}. Give one."
        )
    return name

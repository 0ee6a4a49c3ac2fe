"""Query strings. None of their parameters is ever passed over in silence."""

from collections import Counter
from collections.abc import Iterable
from urllib.parse import parse_qsl

from starlette.requests import Request

from ...models.base.errors import quoted
from ..base.errors import InvalidRequestError, closest
from ..inference.options import Options

_QUERY_NAMES = (*Options._fields, "input", "model", "version")
NOT_SLIPS = {"resource", "mode"}  # Close to ours, but words that gateways use.


def read_query(query_string: bytes) -> dict[str, str]:
    if not query_string:
        return {}
    pairs = parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True)
    _refuse_repeats(name for name, _ in pairs if name in _QUERY_NAMES)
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


async def each_parameter_once(request: Request) -> None:
    """A dependency, for routes whose query FastAPI reads: it would take the last."""
    _refuse_repeats(name for name, _ in request.query_params.multi_items())


def _refuse_repeats(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidRequestError(
                f"The query has {quoted(name)} {count} times. Give it once, and make a request "
                "for each value."
            )


def model_name(query: dict[str, str], in_path: str | None) -> str | None:
    name = query.get("model", in_path)
    if in_path not in (None, name):
        raise InvalidRequestError(
            f"The path names the model {quoted(in_path)}, and the query {quoted(name)}. Give one."
        )
    return name

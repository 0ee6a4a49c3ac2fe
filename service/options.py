"""What a caller may choose for one request, in the query string or beside the images."""

from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from ..models.base.errors import SettingsError
from ..models.predictor import TOP_K, Predictor
from .errors import InvalidRequestError, closest, quoted
from .sources import UNNAMED, source_name


class Options(NamedTuple):
    top_k: int = TOP_K
    false_flag_rate: float | None = None
    source: str = UNNAMED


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


def read_options(given: dict[str, Any], predictor: Predictor) -> Options:
    """`given` holds text from a query string or a form, or values from JSON."""
    top_k, rate = TOP_K, None
    if "top_k" in given:
        number = _number(given, "top_k")
        if not (number >= 0 and number.is_integer()):
            raise InvalidRequestError(f"top_k is {number:g}, but must be a whole number from 0 up.")
        top_k = int(min(number, len(predictor.classes)))
    if "false_flag_rate" in given:
        rate = _number(given, "false_flag_rate")
        try:
            predictor.check_rate(rate)
        except SettingsError as error:
            raise InvalidRequestError(str(error)) from None
    try:
        source = source_name(given["source"]) if "source" in given else UNNAMED
    except ValueError as error:
        raise InvalidRequestError(f"{error}.") from None
    return Options(top_k, rate, source)


def _number(given: dict[str, Any], name: str) -> float:
    value = given[name]
    if type(value) in (str, int, float):
        with suppress(ValueError):
            return float(value)
    raise InvalidRequestError(f"{name} is {quoted(value)}, but must be a number.")

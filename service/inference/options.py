"""What a caller may choose for one request."""

from contextlib import suppress
from typing import Any, NamedTuple

from ...models.base.errors import SettingsError, quoted
from ...models.base.source_names import UNNAMED, source_name
from ...models.predictor import TOP_K, Predictor
from ..base.errors import InvalidRequestError


class Options(NamedTuple):
    top_k: int = TOP_K
    false_flag_rate: float | None = None
    source: str = UNNAMED


DEFAULT_OPTIONS = Options()


def read_options(given: dict[str, Any], predictor: Predictor) -> Options:
    """`given` holds text from a query string or a form, or values from JSON."""
    try:
        source = source_name(given["source"]) if "source" in given else UNNAMED
    except ValueError as error:
        raise InvalidRequestError(f"{error}.") from None
    top_k, rate, predictor = TOP_K, None, predictor.for_source(source)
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
    return Options(top_k, rate, source)


def _number(given: dict[str, Any], name: str) -> float:
    value = given[name]
    if type(value) in (str, int, float):
        with suppress(ValueError):
            return float(value)
    raise InvalidRequestError(f"{name} is {quoted(value)}, but must be a number.")

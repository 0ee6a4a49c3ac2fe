"""Holding a list of classes to the order that the model itself records."""

import re

from ...models.errors import DataError
from ..data import ClassList


def check_same_order(given: ClassList, recorded: ClassList, origin: str, remedy: str) -> None:
    """Other names may replace the model's, but none of its own may move to another output."""
    ours, theirs = _spellings(given), _spellings(recorded)
    if recorded.names == tuple(map(str, range(len(theirs)))) and set(given.names) != set(
        recorded.names
    ):
        return  # An exporter's placeholders, which say nothing of a list such as 1 to 5.
    aliases = recorded.aliases or [()] * len(theirs)
    agrees = [
        bool(own & (other | set(map(_plain, more))))
        for own, other, more in zip(ours, theirs, aliases, strict=True)
    ]
    # A name that is also in its right place is a namesake.
    places = {name: at for at, names in enumerate(theirs) if not agrees[at] for name in names}
    for at, names in enumerate(ours):
        if not agrees[at] and (moved := sorted(names & places.keys())):
            raise DataError(
                f"{origin} has {given.names[at]!r} as output {at}, but the model's own list has it "
                f"as output {places[moved[0]]}, and {recorded.names[at]!r} as {at}. {remedy} "
                "If the model's list is the wrong one, save the model without it."
            )


def _spellings(classes: ClassList) -> list[set[str]]:
    ids = classes.ids or classes.names
    # A number among the ids only counts the lines of a file.
    return [
        {_plain(name), _plain(name if identifier.isdecimal() else identifier)}
        for name, identifier in zip(classes.names, ids, strict=True)
    ]


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()

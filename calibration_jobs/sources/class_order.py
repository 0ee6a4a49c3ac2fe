"""Check a class list against the order that the model itself records."""

import re

from ...models.base.errors import DataError
from ..data import ClassList
from ..data.tables import whole_number
from .class_names import are_placeholders


def matched_by_id(given: ClassList, recorded: ClassList, origin: str) -> ClassList | None:
    """The list in the model's order, if the model's names are numbers and those are its ids."""
    wanted = list(map(whole_number, recorded.names))
    if None in wanted or len(set(wanted)) < len(wanted) or are_placeholders(recorded.names):
        return None
    if given.ids is None:
        counted = list(range(len(wanted)))
        if given.is_numbered and wanted != counted and set(wanted) == set(counted):
            raise DataError(
                f"The model's classes are named by numbers, in another order than its outputs, so "
                f"the numbers in {origin} may mean either. Give a CSV file with the columns index "
                "(the output), id (the model's name for it) and name."
            )
        return None
    places = {whole_number(identifier): at for at, identifier in enumerate(given.ids)}
    if places.keys() != set(wanted):
        return None
    order = [places[number] for number in wanted]
    return ClassList(
        tuple(given.names[at] for at in order),
        tuple(given.ids[at] for at in order),
        given.aliases and tuple(given.aliases[at] for at in order),
    )


def check_same_order(given: ClassList, recorded: ClassList, origin: str, remedy: str) -> None:
    """Other names may replace the model's, but none of its own may move to another output."""
    if are_placeholders(recorded.names) and set(given.names) != set(recorded.names):
        return  # They say nothing of a list such as 1 to 5.
    ours, theirs = _spellings(given), _spellings(recorded)
    aliases = recorded.aliases or [()] * len(theirs)
    agrees = [
        bool(own & (other | set(map(_normalise, more))))
        for own, other, more in zip(ours, theirs, aliases, strict=True)
    ]
    # A name that is also in its right place is a duplicate, and has not moved.
    places = {name: at for at, names in enumerate(theirs) if not agrees[at] for name in names}
    for at, names in enumerate(ours):
        if not agrees[at] and (moved := sorted(names & places.keys())):
            raise DataError(
                f"{origin} has {given.names[at]!r} as output {at}, but the model's own list has it "
                f"as output {places[moved[0]]}, and {recorded.names[at]!r} as {at}. {remedy} "
                "If the model's list is the wrong one, save the model without it."
            )


def _spellings(classes: ClassList) -> list[set[str]]:
    line_numbers = tuple(str(at + 1) for at in range(len(classes.names)))
    ids = classes.ids if classes.ids and classes.ids != line_numbers else classes.names
    return [set(map(_normalise, pair)) for pair in zip(classes.names, ids, strict=True)]


def _normalise(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()

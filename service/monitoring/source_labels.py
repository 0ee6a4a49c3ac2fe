"""The metric label that a camera's or client's name becomes, of which there must be few."""

from collections.abc import Iterable, Sequence

from ...models.base.source_names import UNNAMED

OTHER = "other"


class SourceLabels:
    """Those that are allowed, or with no such list the first `limit` that are seen.

    A source with a head of its own has a label beside those, so that no label mixes two heads.
    """

    def __init__(self, allowed: Sequence[str], limit: int) -> None:
        self.labels = dict.fromkeys([UNNAMED, OTHER, *allowed])  # an ordered set
        self._free = 0 if allowed else limit

    def add_heads(self, sources: Iterable[str]) -> None:
        self.labels |= dict.fromkeys(sources)

    def label(self, name: str) -> str:
        if name not in self.labels:
            if not self._free:
                return OTHER
            self._free -= 1
            self.labels[name] = None
        return name

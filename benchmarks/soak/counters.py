"""Read /metrics, and notice a counter that falls."""

from prometheus_client.parser import text_string_to_metric_families

_Series = tuple[str, tuple[tuple[str, str], ...]]


class Scrape:
    def __init__(self, body: bytes) -> None:
        self.values: dict[str, float] = {}  # for the names that have one series
        self._counters: dict[_Series, float] = {}
        for family in text_string_to_metric_families(body.decode()):
            for sample in family.samples:
                self.values[sample.name] = sample.value
                if family.type in ("counter", "histogram"):
                    self._counters[sample.name, tuple(sample.labels.items())] = sample.value

    def fallen_since(self, earlier: "Scrape") -> set[str]:
        """Only against the last scrape: a retired version's series go, and may start again."""
        before = earlier._counters
        return {key[0] for key, value in self._counters.items() if value < before.get(key, 0)}

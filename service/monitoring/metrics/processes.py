"""Prometheus's usual `process_*` metrics, added up over all the processes of the server."""

from collections.abc import Callable, Iterable

from prometheus_client import ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

_CPU = "process_cpu_seconds_total"
_SUMMED = ("process_resident_memory_bytes", "process_virtual_memory_bytes")


class ProcessMetrics(Collector):
    def __init__(self, children: Callable[[], Iterable[int]]) -> None:
        self._children, self._own = children, ProcessCollector(registry=None)
        self._cpu_seconds: dict[int, float] = {}  # of each child, at the last scrape
        self._cpu_total = 0.0  # of all children, also the dead, so that it never falls

    def collect(self) -> Iterable[Metric]:
        children = {pid: _values(pid) for pid in self._children()}
        before = self._cpu_seconds
        self._cpu_seconds = {p: each.get(_CPU, before.get(p, 0)) for p, each in children.items()}
        self._cpu_total += sum(
            max(now - before.get(p, 0), 0) for p, now in self._cpu_seconds.items()
        )
        added = {name: sum(each.get(name, 0) for each in children.values()) for name in _SUMMED}
        added[_CPU] = self._cpu_total
        for family in self._own.collect():
            family.samples = [
                s._replace(value=s.value + added.get(s.name, 0)) for s in family.samples
            ]
            yield family


def _values(pid: int) -> dict[str, float]:
    families = ProcessCollector(pid=lambda: pid, registry=None).collect()
    return {sample.name: sample.value for family in families for sample in family.samples}

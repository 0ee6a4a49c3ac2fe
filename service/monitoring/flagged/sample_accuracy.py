"""The accuracy on the labelled random sample, as metrics.

They are read from the store, so they outlast a restart and follow every correction.
"""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ..metrics.families import VERSION, gauge
from .folder import ImageFolder
from .records import Entry

# A shared volume may take milliseconds for each file, and new images wait meanwhile.
_READS_A_TURN = 500


class SampleAccuracy(Collector):
    """The writer's thread does all the reading, so that a scrape never waits for the disk."""

    def __init__(self, sample: ImageFolder) -> None:
        self._sample = sample
        self._is_correct: dict[str, bool] = {}  # of the labelled images, by id
        self._due: list[str] = []
        self._has_read_all = False

    def follow_other_replicas(self) -> None:
        """Read all labels the first time, and from then on the next few."""
        if not self._due:
            self._due = [entry.id for entry in self._sample.entries()]
            for id in self._is_correct.keys() - self._due:
                del self._is_correct[id]
        count = _READS_A_TURN if self._has_read_all else len(self._due)
        turn, self._due = self._due[:count], self._due[count:]
        for id in turn:
            self.read(id)
        self._has_read_all = True

    def read(self, id: str) -> None:
        if label := self._sample.label(id):
            self._is_correct[id] = label.confirms(id)
        else:
            self._is_correct.pop(id, None)

    def errors(self) -> dict[str, bool]:
        """Whether each labelled image's prediction was wrong, by id."""
        return {id: not is_correct for id, is_correct in self._is_correct.items()}

    def of_model(self, model: str) -> list[tuple[Entry, bool | None]]:
        """Its sampled images from the oldest, and whether each was right: None with no label."""
        entries = self._sample.entries() if self._is_correct else ()
        return [(e, self._is_correct.get(e.id)) for e in sorted(entries) if e.model == model]

    def collect(self) -> Iterator[Metric]:
        images, labelled, correct = (Counter[tuple[str, ...]]() for _ in range(3))
        for entry in self._sample.entries():
            key, is_correct = (entry.model, entry.version), self._is_correct.get(entry.id)
            images[key] += 1
            labelled[key] += is_correct is not None
            correct[key] += bool(is_correct)
        accuracy = {key: correct[key] / count for key, count in labelled.items() if count}
        yield gauge("sample_images", "Images of the random sample in the store.", VERSION, images)
        yield gauge("sample_labelled_images", "Those of them with a label.", VERSION, labelled)
        yield gauge("sample_accuracy", "Accuracy on the labelled ones.", VERSION, accuracy)

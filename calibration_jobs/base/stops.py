"""The guard on one run through a data set: where it stopped accepting, and why."""

from collections import Counter
from collections.abc import Sequence

from typing_extensions import TypedDict

from ...models.base.choices import Reason
from ...models.head.guard import ChangeTest, Stream

_DESCRIBED = 5


class Stop(TypedDict):
    """A stretch of images that the guard found changed. Rows count from 1, in the data's order."""

    first_row: int
    first_input: str | None
    last_row: int
    trusted_again: bool  # after `last_row`
    ood_reasons: dict[Reason, int]  # its flagged images by their first reason


class GuardedRun:
    def __init__(self, test: ChangeTest) -> None:
        self.stops: list[Stop] = []
        self._test, self._stream = test, Stream()

    def add(
        self, row: int, input: str | None, class_index: int, score: float, reasons: Sequence[Reason]
    ) -> bool:
        """Whether the stream is in doubt at this image. Only a flagged one has `reasons`."""
        was_in_doubt = self._stream.has_changed
        if not self._test.add(self._stream, class_index, score):
            if was_in_doubt:
                self.stops[-1]["trusted_again"] = True
            return False
        if not was_in_doubt:
            self.stops.append(
                Stop(
                    first_row=row,
                    first_input=input,
                    last_row=row,
                    trusted_again=False,
                    ood_reasons={},
                )
            )
        stop = self.stops[-1]
        stop["last_row"] = row
        for reason in reasons[:1]:
            stop["ood_reasons"][reason] = stop["ood_reasons"].get(reason, 0) + 1
        return True


def describe_stops(stops: Sequence[Stop], *, decides: bool) -> list[str]:
    """A sentence a stop. `decides` is whether the bundle has an error budget."""
    sentences = []
    for stop in stops[:_DESCRIBED]:
        name = f" ({stop['first_input']})" if stop["first_input"] else ""
        where = f"at row {stop['first_row']:,}{name}"
        start = f"Stopped accepting {where}, because the images changed"
        commonest = Counter(stop["ood_reasons"]).most_common(1)
        cause = "".join(f", mostly: {reason.replace('_', ' ')}" for reason, _ in commonest)
        end = "They are still unusual at the end."
        if stop["trusted_again"]:
            end = f"They are usual again after row {stop['last_row']:,}."
        start = start if decides else f"The images changed {where}"
        sentences.append(f"{start} (source_changed{cause}). {end}")
    if more := len(stops) - len(sentences):
        sentences.append(f"They changed {more:,} more time(s).")
    return sentences

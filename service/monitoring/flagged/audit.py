"""Holds each source to its error budget, by the labels on the random sample.

The evidence against a source is copied to the state folder. So it outlasts the images, and only
corrected labels or another head end the stop.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from pydantic import BaseModel, ValidationError

from ....models.head.guard import is_over_budget
from ....models.io.folders import write_file
from ...inference.guards import Guards, SourceKey
from ...registry.catalog import Models
from .records import Entry

logger = logging.getLogger(__name__)


class _Evidence(BaseModel):
    format_version: int = 1
    key: SourceKey
    since: float
    budget: float
    # The sampled images that were accepted, by id: their time, and whether a label says "wrong".
    answers: dict[str, tuple[float, bool]]

    def shows_too_many_errors(self) -> bool:
        """In the order of time, as scripts label, or of the ids, by which the server draws."""
        by_time = np.array([wrong for _, wrong in sorted(self.answers.values())], bool)
        by_lot = np.array([self.answers[id][1] for id in sorted(self.answers)], bool)
        return is_over_budget(by_time, self.budget) or is_over_budget(
            by_lot, self.budget, one_bet=True
        )


class Audit:
    """Once made, it is used from the store's thread only."""

    def __init__(self, models: Models, guards: Guards) -> None:
        self._models, self._guards = models, guards
        self._folder = guards.state_folder and guards.state_folder / "audit"
        self._stopped: dict[SourceKey, _Evidence] = {}
        for file in self._folder.glob("*.json") if self._folder else ():
            try:
                evidence = _Evidence.model_validate_json(file.read_bytes())
            except (OSError, ValidationError):
                logger.warning("The audit's file %s cannot be read, and is passed over", file)
            else:
                self._stopped[evidence.key] = evidence
                guards.set_over_budget(evidence.key, evidence.since, file.stat().st_mtime)

    def judge(self, sample: Iterable[Entry], wrong: Mapping[str, bool]) -> None:
        """`sample` is its accepted images. `wrong` has their labels, and any just come or gone."""
        accepted = defaultdict[SourceKey, dict[str, tuple[float, bool]]](dict)
        for entry in sample:
            key = SourceKey(entry.model, entry.head, entry.source)
            accepted[key][entry.id] = entry.time, wrong.get(entry.id, False)
        for key in accepted.keys() | self._stopped.keys():
            if old := self._stopped.get(key):
                kept = {id: (at, wrong.get(id, was)) for id, (at, was) in old.answers.items()}
                new = old.model_copy(update={"answers": kept})
                if not new.shows_too_many_errors():  # Later labels may.
                    # A deleted image comes again as a gap, with its time and another id.
                    times = {at for at, _ in kept.values()}
                    more = {id: each for id, each in accepted[key].items() if each[0] not in times}
                    new = old.model_copy(update={"answers": kept | more})
            elif any(is_wrong for _, is_wrong in accepted[key].values()) and (
                budget := self._budget(key)
            ):
                new = _Evidence(key=key, since=time.time(), budget=budget, answers=accepted[key])
            else:
                continue
            self._settle(key, old, new if new.shows_too_many_errors() else None)

    def _budget(self, key: SourceKey) -> float | None:
        for predictor in (*self._models, *self._models.candidates()):
            if SourceKey.of(predictor, key.source) == key:
                return predictor.manifest.settings.max_error
        return None

    def _settle(self, key: SourceKey, old: _Evidence | None, new: _Evidence | None) -> None:
        self._guards.set_over_budget(key, new and new.since)
        if new == old:
            return
        if new is None:
            del self._stopped[key]
            logger.info("Source %r of %s: its labels meet the budget again", key.source, key.model)
        else:
            self._stopped[key] = new
        if old is None:
            logger.warning("Source %r of %s: its errors are over budget", key.source, key.model)
        if self._folder is None:
            return
        try:
            if new is None:
                (self._folder / key.file_name).unlink(missing_ok=True)
            else:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_file(self._folder / key.file_name, new.model_dump_json().encode())
        except OSError as error:
            logger.error(
                "%s cannot be written (%s). Check its volume.", self._folder, error.strerror
            )

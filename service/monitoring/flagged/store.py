"""The kept images, on one shelf for each reason to keep them. All methods block.

ROOT holds the flagged images, ROOT/sample the random sample and ROOT/review the doubtful ones. An
image with two reasons is on two shelves, so nothing that happens to the flagged ones can bias the
sample, and a release that knows only ROOT still finds flagged images alone.
"""

import tempfile
from collections.abc import Collection
from pathlib import Path

from ....models.base.errors import SettingsError
from ...base.errors import InvalidRequestError
from .records import Earlier, Entry, KeptFor, Record, Selection, TrueLabel
from .shelf import Shelf


class Store:
    def __init__(self, root: Path, *, max_bytes: int, max_images: int, retention: float) -> None:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
        except OSError as error:
            raise SettingsError(
                f"Flagged images cannot be written to {root}: {error.strerror}. "
                "Give --flagged-dir a writable folder."
            ) from None
        self._root = root
        self.sample = Shelf(root / "sample", max_bytes // 2, (max_images + 1) // 2, retention)
        review = Shelf(root / "review", max_bytes // 4, max_images // 4, retention)
        self._flagged = Shelf(root, max_bytes, max_images, retention, (self.sample, review))
        # The flagged come last, as they get the room that the others leave.
        self._shelves: dict[KeptFor, Shelf] = {
            "sample": self.sample,
            "review": review,
            "flagged": self._flagged,
        }

    @property
    def images(self) -> int:
        return sum(shelf.images for shelf in self._shelves.values())

    @property
    def size(self) -> int:
        return sum(shelf.size for shelf in self._shelves.values())

    def add(
        self, record: Record, image: bytes, kept_for: Collection[KeptFor] = ("flagged",)
    ) -> bool:
        """False if some shelf could not make room for it."""
        added = [self._shelves[name].add(record, image) for name in kept_for]
        self._flagged.trim()
        return all(added)

    def refresh(self) -> None:
        """Catch up with other replicas and with people, and apply the limits."""
        self._root.mkdir(mode=0o700, exist_ok=True)  # Deleting it is one way to empty it.
        for shelf in self._shelves.values():
            shelf.refresh()

    def select(self, selection: Selection) -> list[Entry]:
        """The newest first."""
        return sorted(self._holders(selection), reverse=True)

    def labels(self, selection: Selection) -> dict[Entry, TrueLabel | None]:
        """The oldest first. It reads a file for each image."""
        holders = self._holders(selection)
        return {entry: holders[entry].label(entry.id) for entry in sorted(holders)}

    def kept_for(self, id: str) -> list[KeptFor]:
        return sorted(name for name, shelf in self._shelves.items() if shelf.holds(id))

    def record(self, id: str) -> Record | None:
        """None if there is no such image, or it has expired."""
        return next(filter(None, (shelf.record(id) for shelf in self._shelves.values())), None)

    def image(self, id: str, record: Record) -> bytes | None:
        copies = (shelf.image(id, record) for shelf in self._shelves.values())
        return next(filter(None, copies), None)

    def label(self, id: str) -> TrueLabel | None:
        return next(filter(None, (shelf.label(id) for shelf in self._shelves.values())), None)

    def set_label(self, id: str, label: TrueLabel) -> Earlier | None:
        """None if the image is not here."""
        copies = [shelf.set_label(id, label) for shelf in self._shelves.values()]
        return next(filter(None, copies), None)

    def remove_label(self, id: str) -> None:
        for shelf in self._shelves.values():
            shelf.remove_label(id)

    def delete(self, id: str) -> bool:
        """From every shelf. Whether the image was here."""
        return sum(shelf.delete(id) for shelf in self._shelves.values()) > 0

    def delete_all(self, selection: Selection) -> int:
        """Only from the shelves that the selection names."""
        shelves = self._named(selection)
        if selection.feedback and self.sample in shelves:
            raise InvalidRequestError(
                "Deleting from the random sample by its labels would bias it. Leave `feedback` "
                "out, or choose kept_for=flagged or kept_for=review."
            )
        ids = [entry.id for entry in self._holders(selection)]
        return len({id for id in ids for shelf in shelves if shelf.delete(id)})

    def _named(self, selection: Selection) -> list[Shelf]:
        return [each for name, each in self._shelves.items() if selection.kept_for in (name, "any")]

    def _holders(self, selection: Selection) -> dict[Entry, Shelf]:
        """Each image that matches, with the first shelf that has it."""
        self.refresh()
        shelves = reversed(self._named(selection))
        found = {e: shelf for shelf in shelves for e in shelf.entries() if selection.takes(e)}
        if selection.feedback is None:
            return found
        return {e: shelf for e, shelf in found.items() if selection.takes_label(shelf.label(e.id))}

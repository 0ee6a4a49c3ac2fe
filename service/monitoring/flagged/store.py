"""The kept images, in one folder for each reason to keep them. All methods block.

ROOT holds the flagged images, ROOT/sample the random sample and ROOT/review the doubtful ones. An
image with two reasons is in two folders, so nothing that happens to the flagged ones can bias the
sample, and a release that knows only ROOT still finds flagged images alone.
"""

import tempfile
from collections.abc import Collection, Container
from pathlib import Path

from ....models.base.errors import SettingsError
from ...base.errors import InvalidRequestError
from .folder import ImageFolder
from .records import Earlier, Entry, KeptFor, Record, Selection, TrueLabel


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
        self.sample = ImageFolder(root / "sample", max_bytes // 2, (max_images + 1) // 2, retention)
        review = ImageFolder(root / "review", max_bytes // 4, max_images // 4, retention)
        self._flagged = ImageFolder(root, max_bytes, max_images, retention, (self.sample, review))
        # The flagged come last, as they get the room that the others leave.
        self._folders: dict[KeptFor, ImageFolder] = {
            "sample": self.sample,
            "review": review,
            "flagged": self._flagged,
        }

    @property
    def images(self) -> int:
        return sum(folder.images for folder in self._folders.values())

    @property
    def size(self) -> int:
        return sum(folder.size for folder in self._folders.values())

    def add(
        self, record: Record, image: bytes, kept_for: Collection[KeptFor] = ("flagged",)
    ) -> bool:
        """False if some folder could not make room for it."""
        added = [self._folders[name].add(record, image) for name in kept_for]
        self._flagged.trim()
        return all(added)

    def refresh(self) -> None:
        """Catch up with other replicas and with people, and apply the limits."""
        self._root.mkdir(mode=0o700, exist_ok=True)  # Deleting it is one way to empty it.
        for folder in self._folders.values():
            folder.refresh()

    def select(self, selection: Selection) -> list[Entry]:
        """The newest first."""
        return sorted(self._holders(selection), reverse=True)

    def labels(self, selection: Selection) -> dict[Entry, TrueLabel | None]:
        """The oldest first. It reads a file for each image."""
        holders = self._holders(selection)
        return {entry: holders[entry].label(entry.id) for entry in sorted(holders)}

    def labels_of(self, ids: Container[str]) -> dict[str, TrueLabel | None]:
        """Of those that are here."""
        folders = self._folders.values()
        holders = {e.id: folder for folder in folders for e in folder.entries() if e.id in ids}
        return {id: folder.label(id) for id, folder in holders.items() if folder.holds(id)}

    def kept_for(self, id: str) -> list[KeptFor]:
        return sorted(name for name, folder in self._folders.items() if folder.holds(id))

    def record(self, id: str) -> Record | None:
        """None if there is no such image, or it has expired."""
        return next(filter(None, (folder.record(id) for folder in self._folders.values())), None)

    def image(self, id: str, record: Record) -> bytes | None:
        copies = (folder.image(id, record) for folder in self._folders.values())
        return next(filter(None, copies), None)

    def label(self, id: str) -> TrueLabel | None:
        return next(filter(None, (folder.label(id) for folder in self._folders.values())), None)

    def set_label(self, id: str, label: TrueLabel) -> Earlier | None:
        """None if the image is not here."""
        copies = [folder.set_label(id, label) for folder in self._folders.values()]
        return next(filter(None, copies), None)

    def remove_label(self, id: str) -> None:
        for folder in self._folders.values():
            folder.remove_label(id)

    def delete(self, id: str) -> bool:
        """From every folder. Whether the image was here."""
        return sum(folder.delete(id) for folder in self._folders.values()) > 0

    def delete_all(self, selection: Selection) -> int:
        """Only from the folders that the selection names."""
        folders = self._named(selection)
        if selection.feedback and self.sample in folders:
            raise InvalidRequestError(
                "Deleting from the random sample by its labels would bias it. Leave `feedback` "
                "out, or choose kept_for=flagged or kept_for=review."
            )
        ids = [entry.id for entry in self._holders(selection)]
        return len({id for id in ids for folder in folders if folder.delete(id)})

    def _named(self, selection: Selection) -> list[ImageFolder]:
        return [each for name, each in self._folders.items() if selection.kept_for in (name, "any")]

    def _holders(self, selection: Selection) -> dict[Entry, ImageFolder]:
        """Each image that matches, with the first folder that has it."""
        self.refresh()
        folders = reversed(self._named(selection))
        found = {e: folder for folder in folders for e in folder.entries() if selection.takes(e)}
        if selection.feedback is None:
            return found
        return {
            e: folder for e, folder in found.items() if selection.takes_label(folder.label(e.id))
        }

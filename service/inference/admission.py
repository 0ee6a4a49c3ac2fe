"""The bound on what live requests may hold at once. Used from the event loop only."""

from array import array
from dataclasses import dataclass
from typing import Self

from ..base.errors import OverloadedError
from ..base.settings import Settings


class Admission:
    def __init__(self, settings: Settings, table: memoryview | None = None, row: int = 0) -> None:
        """Processes share a `table` of images and bytes, in which each writes only its own row."""
        self.max_images, self.max_bytes = settings.max_queue_images, settings.max_queue_bytes
        table = table or memoryview(array("q", [0, 0]))
        self._images, self._sizes, self._row = table[0::2], table[1::2], row

    @property
    def images(self) -> int:
        return sum(self._images)

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(self._sizes)

    def ticket(self) -> "Ticket":
        """A request's empty share. Refused at once when not one more image fits."""
        self.check(images=1)
        return Ticket(self)

    def check(self, *, images: int = 0, size: int = 0) -> None:
        if self.images + images > self.max_images or self.size + size > self.max_bytes:
            raise self.refusal()

    def refusal(self) -> OverloadedError:
        return OverloadedError(
            f"The server is at capacity, with {self.images} images and {self.size} bytes "
            "in its queue. Retry in a moment, or send fewer requests at a time."
        )

    def add(self, images: int, size: int) -> None:
        self._images[self._row] += images
        self._sizes[self._row] += size

    def clear(self) -> None:
        """For the row of a process that has died."""
        self._images[self._row] = self._sizes[self._row] = 0


@dataclass(slots=True)
class Ticket:
    """What one request holds, all of which is given back when its `with` block ends."""

    admission: Admission
    images: int = 0
    size: int = 0

    def take(self, *, images: int = 0, size: int = 0) -> None:
        # Added before the check, so that two processes cannot both take the last place.
        admission = self.admission
        admission.add(images, size)
        if (images and admission.images > admission.max_images) or (
            size and admission.size > admission.max_bytes
        ):
            admission.add(-images, -size)
            raise admission.refusal()
        self.images += images
        self.size += size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.admission.add(-self.images, -self.size)
        self.images = self.size = 0

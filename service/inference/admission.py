"""The bound on what live requests may hold at once. Used from the event loop only."""

from dataclasses import dataclass
from typing import Self

from ..base.errors import OverloadedError


@dataclass
class Admission:
    max_images: int
    max_bytes: int
    images: int = 0
    size: int = 0  # in bytes

    def ticket(self) -> "Ticket":
        """A request's empty share. Refused at once when not one more image fits."""
        self.check(images=1)
        return Ticket(self)

    def check(self, *, images: int = 0, size: int = 0) -> None:
        if self.images + images > self.max_images or self.size + size > self.max_bytes:
            raise OverloadedError(
                f"The server is at capacity, with {self.images} images and {self.size} bytes "
                "in its queue. Retry in a moment, or send fewer requests at a time."
            )


@dataclass(slots=True)
class Ticket:
    """What one request holds, all of which is given back when its `with` block ends."""

    admission: Admission
    images: int = 0
    size: int = 0

    def take(self, *, images: int = 0, size: int = 0) -> None:
        self.admission.check(images=images, size=size)
        self._add(images, size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._add(-self.images, -self.size)

    def _add(self, images: int, size: int) -> None:
        self.images += images
        self.size += size
        self.admission.images += images
        self.admission.size += size

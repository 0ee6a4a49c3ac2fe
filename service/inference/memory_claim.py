"""The server's terms for the memory that decoding takes."""

from collections.abc import Callable

from ...models.base.errors import ImageError, ImageTooLargeError
from ...models.images.memory import Budget, Claim


class NotHereError(ImageError):
    """Stops a decoder before it allocates. The image is decoded elsewhere, or not wanted."""


class ServerClaim(Claim):
    """Refuses what can never fit, where offline work would try it alone."""

    def __init__(self, budget: Budget, *, takes_large: bool, is_wanted: Callable[[], bool]) -> None:
        super().__init__(budget)
        self._takes_large, self._is_wanted = takes_large, is_wanted

    def reserve(self, size: int) -> None:
        if size > self.budget.largest:
            raise ImageTooLargeError(
                f"Decoding the image would take {size / 2**20:,.0f} MiB of memory, and the server "
                f"allows one image {self.budget.largest / 2**20:,.0f} MiB. Scale it down first, "
                "or give the server more memory or a higher --max-decode-bytes."
            )
        if size > self.budget.ordinary and not self._takes_large:
            raise NotHereError
        super().reserve(size)
        if not self._is_wanted():  # The wait may have been long.
            raise NotHereError

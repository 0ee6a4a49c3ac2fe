"""Any number of images, in requests that the server takes."""

from collections.abc import Callable, Iterable, Iterator

from ..models.base.errors import ImageError
from ..models.results import Failure, Prediction, failure
from .errors import ServerError
from .uploads import Upload

Result = Prediction | Failure
Send = Callable[[list[Upload]], list[Result]]

# Errors in place of an image that are no fault of that image.
_PASSING = ("shutting_down", "model_unavailable", "deadline_exceeded")


class Batcher:
    """The server does not publish its limits. They are learned from its refusals, and kept."""

    def __init__(self) -> None:
        self._max_images, self._max_bytes = 64, 8 * 2**20

    def score(self, uploads: Iterable[Upload], send: Send) -> Iterator[Result]:
        batch, size = list[Upload](), 0
        for upload in uploads:
            if batch and (len(batch) >= self._max_images or size + _size(upload) > self._max_bytes):
                yield from self._score_batch(batch, send)
                batch, size = [], 0
            batch.append(upload)
            size += _size(upload)
        yield from self._score_batch(batch, send)

    def _score_batch(self, batch: list[Upload], send: Send) -> Iterator[Result]:
        results = self._request([each for each in batch if isinstance(each.content, bytes)], send)
        for name, content in batch:
            result = failure(name, content) if isinstance(content, ImageError) else next(results)
            result["input"] = name  # The server has only what a header can hold.
            yield result

    def _request(self, files: list[Upload], send: Send) -> Iterator[Result]:
        try:
            results = send(files) if files else []
        except ServerError as error:
            if error.code == "invalid_image" or (error.status == 413 and len(files) == 1):
                yield from (failure(each.input, error) for each in files)
                return
            if error.code == "too_many_images":
                self._max_images = len(files) // 2
            elif error.status == 413:  # the server's limit on bytes, or a proxy's
                self._max_bytes = sum(map(_size, files)) // 2
            else:
                raise
            yield from self.score(files, send)
            return
        missed = [each for each, result in zip(files, results, strict=True) if _is_missed(result)]
        if len(missed) == len(files):  # Only progress bounds the rounds.
            yield from results
            return
        again = self._request(missed, send)  # Lazy, so that its failure costs no earlier result.
        for result in results:
            yield next(again) if _is_missed(result) else result


def _size(upload: Upload) -> int:
    """With room for its part's headers."""
    return len(upload.content) + 256 if isinstance(upload.content, bytes) else 0


def _is_missed(result: Result) -> bool:
    return "error" in result and result["error"]["code"] in _PASSING

"""`Client`: a method for each route of a server, and the batching of images into requests."""

import io
import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, Unpack
from urllib.parse import quote

from ..models.base.arguments import check_types
from ..models.base.errors import DataError, ImageError, SettingsError
from ..models.io.files import REFUSALS, file_kind
from ..models.results import Failure, Prediction, failure
from .connection import CallError, Connection, ServerError
from .replies import Filters, Job, Receipt, StoredImage

if TYPE_CHECKING:
    from ..models.images.inputs import AnyImage

_JOBS_A_PAGE = _IMAGES_A_PAGE = 1000
_SLOWEST_POLL_SECONDS = 2
# What a server that restarts, or a proxy before it, answers meanwhile.
_TRANSIENT_STATUSES = (429, 502, 503, 504)
# Errors in place of an image that are no fault of that image.
_TRANSIENT_CODES = ("shutting_down", "model_unavailable", "deadline_exceeded")


class _Upload(NamedTuple):
    place: int  # among the images of a call
    input: str | None
    content: bytes

    @property
    def size(self) -> int:
        """With room for its part's headers."""
        return len(self.content) + 256


class Client:
    """A laplace-serve server. Threads and processes may share one, and its pickle holds its key.

    Every call raises ServerError for an error reply, and UnreachableError if no reply comes.

    Args:
        url: The address, which may end in a path prefix.
        api_key: One of the server's keys, if it has any.
        model: The model that scores the images. The default is the server's.
        version: The version that scores them. The default is the serving one.
        source: The camera or client that they come from. `model`, `version` and `source` are also
            the default filters of stored images.
        timeout: How many seconds the server may be silent.
        retry_for: For how many seconds to repeat a request that is refused with Retry-After.

    Raises:
        SettingsError: The address, the key or a time is not valid.
    """

    @check_types
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        model: str | None = None,
        version: str | None = None,
        source: str | None = None,
        timeout: float = 90,
        retry_for: float = 60,
    ) -> None:
        self._connection = Connection(url, api_key, timeout, retry_for)
        self._query = {"model": model, "version": version, "source": source}
        # The server does not publish its limits on a request. They are learnt from its refusals.
        self._max_images, self._max_bytes = 64, 8 * 2**20

    def close(self) -> None:
        """End the connections, as the end of a `with` block does."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def predict(
        self, image: "AnyImage", *, top_k: int | None = None, false_flag_rate: float | None = None
    ) -> Prediction:
        """Score one image.

        Args:
            image: A path, an open file, bytes, a Pillow image, or a uint8 array or tensor. A file
                is sent as it is, and pixels as 8-bit PNG.
            top_k: How many classes `top` lists. The default is the server's.
            false_flag_rate: The share of ordinary images to flag. The default is the bundle's.

        Returns:
            The label, its confidence, the flag and the decision.

        Raises:
            ImageError: The image cannot be read here.
            ServerError: The server cannot read it (`invalid_image`).
        """
        name, content = _read_image(image)
        if isinstance(content, ImageError):
            raise content
        query = self._options(top_k, false_flag_rate) | {"input": _header_safe(name)}
        # As the whole body, an empty file would pass for no image, and a JSON file for a request.
        is_refused = file_kind(content) in REFUSALS
        body: Any = {"files": {"file": content}} if is_refused else {"content": content}
        return self._connection.call("POST", "/v1/predict", query, **body) | {"input": name}

    def predict_batch(
        self,
        images: Iterable["AnyImage"],
        *,
        top_k: int | None = None,
        false_flag_rate: float | None = None,
    ) -> list[Prediction | Failure]:
        """Score any number of images, which are read and sent a batch at a time.

        Args:
            images: Each is as `predict` takes it.
            top_k: How many classes `top` lists. The default is the server's.
            false_flag_rate: The share of ordinary images to flag. The default is the bundle's.

        Returns:
            The results in order, with `{"input", "error"}` in place of a bad image.

        Raises:
            ServerError, UnreachableError: The server failed part-way. The error's `results` are
                those of the first images.
        """
        from ..models.images.inputs import check_many  # Late, since it imports NumPy.

        check_many(images)
        query = self._options(top_k, false_flag_rate)
        results: list[Any] = []  # None while an image waits
        batch: list[_Upload] = []
        try:
            for place, (name, content) in enumerate(map(_read_image, images)):
                results.append(failure(name, content) if isinstance(content, ImageError) else None)
                if isinstance(content, bytes):
                    batch.append(_Upload(place, name, content))
                if self._fitting(batch) < len(batch):
                    self._score(batch[:-1], query, results)
                    del batch[:-1]
            self._score(batch, query, results)
        except CallError as error:
            if finished := list(itertools.takewhile(bool, results)):
                error.results = finished
                error.add_note(f"This error's .results has those of the first {len(finished)}.")
            raise
        return results

    @check_types
    def feedback(
        self,
        id: str,
        label: str | None = None,
        *,
        class_index: int | None = None,
        none_of_these: bool = False,
        new_class: bool = False,
        labeller: str | None = None,
        overwrite: bool = True,
    ) -> Receipt:
        """Give the true class of a scored image, in one of three ways.

        Args:
            id: The `id` of its result.
            label: The name of the class.
            class_index: The index of the class.
            none_of_these: Whether the image shows none of the classes.
            new_class: Whether `label` may be a class that the model lacks, for `update` to teach.
            labeller: Who gives the label.
            overwrite: Whether to replace a label that the stored image already has.

        Returns:
            What the server counted and stored.

        Raises:
            ServerError: The id or the class is unknown, or a label may not be overwritten
                (`label_conflict`).
        """
        index = None if class_index is None else int(class_index)  # JSON takes no NumPy number.
        fields = {
            "label": label,
            "class_index": index,
            "none_of_these": bool(none_of_these) or None,
            "new_class": bool(new_class) or None,
            "labeller": labeller,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        unseen = {} if overwrite else {"replaces": None}
        return self._connection.call("POST", "/v1/feedback", json={"id": id} | given | unseen)

    def stored_images(
        self, *, limit: int | None = None, **filters: Unpack[Filters]
    ) -> list[StoredImage]:
        """List the images that the server keeps. `input=NAME` finds one by your own name.

        Args:
            limit: The most to list. The default is all.
            **filters: Which images, by the keys of `Filters`.

        Returns:
            The images with their results and labels, newest first.

        Raises:
            ServerError: The server keeps no images (`flagged_store_off`), or refuses a filter.
        """
        query, found = self._filters(filters), dict[str, StoredImage]()
        while (wanted := _IMAGES_A_PAGE if limit is None else limit - len(found)) > 0:
            query["limit"] = min(wanted, _IMAGES_A_PAGE)
            page = self._connection.call("GET", "/v1/flagged", query)["images"]
            found |= {image["id"]: image for image in page}
            if len(page) < query["limit"]:
                break
            # From a time, since each new or deleted image would shift an offset.
            query["until"] = until = page[-1]["time"]
            query["offset"] = sum(image["time"] == until for image in found.values())
        return list(found.values())

    def next_images(
        self, labeller: str, count: int = 1, **filters: Unpack[Filters]
    ) -> list[StoredImage]:
        """Take unlabelled images, which no other labeller gets for some minutes.

        Args:
            labeller: Who is to label them.
            count: The most to take.
            **filters: Which images, by the keys of `Filters`.

        Returns:
            The images, or an empty list when none is left.

        Raises:
            ServerError: The server keeps no images (`flagged_store_off`), or refuses a filter.
        """
        query = self._filters(filters) | {"labeller": labeller, "count": count}
        return self._connection.call("POST", "/v1/flagged/next", query)["images"]

    @check_types
    def skip_image(self, id: str, *, labeller: str | None = None) -> None:
        """Take a stored image out of the queue. In the random sample, it counts as unknown.

        Args:
            id: The `id` of its result.
            labeller: Who skips it.

        Raises:
            ServerError: The store lacks the image (`flagged_not_found`).
        """
        self._connection.call("POST", _path("flagged", id, "/skip"), {"labeller": labeller})

    def image_file(self, id: str) -> bytes:
        """Download a stored image.

        Args:
            id: The `id` of its result.

        Returns:
            The file as it was uploaded.

        Raises:
            ServerError: The store lacks the image (`flagged_not_found`).
        """
        file = io.BytesIO()
        kinds = "image/", "application/octet-stream"
        self._connection.download(_path("flagged", id, "/image"), {}, kinds, file)
        return file.getvalue()

    def export_images(self, path: str | os.PathLike[str], **filters: Unpack[Filters]) -> Path:
        """Download stored images and their labels, as `update`, `evaluate` and `train` read them.

        Args:
            path: The zip to write. It is written whole or not at all.
            **filters: Which images, by the keys of `Filters`.

        Returns:
            That path.

        Raises:
            DataError: The file cannot be written.
            ServerError: No image matches (`flagged_not_found`).
        """
        path, query = Path(path), self._filters(filters)
        try:
            with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
                with (draft := Path(folder, path.name)).open("wb") as file:
                    self._connection.download("/v1/flagged.zip", query, "application/zip", file)
                draft.replace(path)
        except OSError as error:
            raise DataError(f"Cannot write {path}: {error.strerror}. Give another file.") from None
        return path

    @check_types
    def delete_image(self, id: str, *, max_labels: int | None = 0) -> None:
        """Delete a stored image for good.

        Args:
            id: The `id` of its result.
            max_labels: Give 1 or None to delete it even if it has a label.

        Raises:
            ServerError: The store lacks the image (`flagged_not_found`), or it has a label that may
                not go (`label_conflict`).
        """
        self._connection.call("DELETE", _path("flagged", id), {"max_labels": max_labels})

    def delete_images(self, *, max_labels: int | None = 0, **filters: Unpack[Filters]) -> int:
        """Delete the stored images that match, for good.

        Args:
            max_labels: How many labels may go with them, such as the number that you exported, so
                that none that came since is lost. None allows any number.
            **filters: Which images, by the keys of `Filters`. For all, give `kept_for="any"`.

        Returns:
            How many were deleted.

        Raises:
            SettingsError: There is no filter.
            ServerError: More labels would go (`label_conflict`), so nothing was deleted.
        """
        if not filters:
            raise SettingsError('Give a filter. To delete every image, give kept_for="any".')
        query = self._filters(filters) | {"max_labels": max_labels}
        return self._connection.call("DELETE", "/v1/flagged", query)["deleted"]

    @check_types
    def drift(self, window: str | int | None = None) -> dict[str, Any]:
        """Ask whether the model's live traffic has changed.

        Args:
            window: How far back to look, in seconds or like "1h" or "7d".

        Returns:
            The verdict and its figures, for the whole model and for each source.

        Raises:
            SettingsError: Neither the client nor the server names a model.
        """
        query = {"window": window, "version": self._query["version"]}
        return self._connection.call("GET", f"{self._model_path()}/drift", query)

    def candidate(self) -> dict[str, Any]:
        """Ask how the model's shadow or canary compares with the serving version.

        Returns:
            The verdict, its reasons, and the figures of both versions.

        Raises:
            ServerError: The model has no candidate (`no_candidate`).
        """
        return self._connection.call("GET", f"{self._model_path()}/candidate")

    @check_types
    def submit_job(
        self,
        archive: str | os.PathLike[str],
        *,
        top_k: int | None = None,
        false_flag_rate: float | None = None,
    ) -> Job:
        """Upload an archive of images, to be scored in the background.

        Args:
            archive: The path of a zip or tar.
            top_k: How many classes `top` lists. The default is the server's.
            false_flag_rate: The share of ordinary images to flag. The default is the bundle's.

        Returns:
            The new job, whose `id` the other calls take.

        Raises:
            DataError: The file cannot be read.
        """
        path, query = Path(archive), self._options(top_k, false_flag_rate)
        try:
            with path.open("rb") as file:
                files = {"file": (_header_safe(path.name), file)}
                return self._connection.call("POST", "/v1/jobs", query, files=files)
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}. Give a zip or tar.") from None

    def job(self, id: str) -> Job:
        """Look a job up.

        Args:
            id: The job's `id`.

        Returns:
            Its state, progress and summary.

        Raises:
            ServerError: There is no such job (`job_not_found`).
        """
        return self._connection.call("GET", _path("jobs", id))

    def jobs(self) -> list[Job]:
        """List the jobs of this API key.

        Returns:
            All of them, newest first.
        """
        found: dict[str, Job] = {}  # A new job shifts the pages.
        for offset in itertools.count(0, _JOBS_A_PAGE):
            query = {"limit": _JOBS_A_PAGE, "offset": offset}
            page = self._connection.call("GET", "/v1/jobs", query)["jobs"]
            found |= {job["id"]: job for job in page}
            if len(page) < _JOBS_A_PAGE:
                break
        return list(found.values())

    @check_types
    def wait_for_job(self, id: str, *, timeout: float | None = None) -> Job:
        """Wait until a job has ended.

        A job outlasts a restart, so the server may be away for `retry_for` seconds at a time.

        Args:
            id: The job's `id`.
            timeout: The most seconds to wait. The default is no limit.

        Returns:
            The job, whose `state` says whether it succeeded.

        Raises:
            TimeoutError: It has not ended after `timeout`.
            ServerError: There is no such job (`job_not_found`).
        """
        deadline, pause = time.monotonic() + (float("inf") if timeout is None else timeout), 0.05
        path, away_since = _path("jobs", id), None
        while True:
            try:
                job, away_since = self._connection.call("GET", path, retries=False), None
            except CallError as error:
                away_since = away_since or time.monotonic()
                is_final = (
                    isinstance(error, ServerError) and error.status not in _TRANSIENT_STATUSES
                )
                if is_final or time.monotonic() - away_since >= self._connection.retry_for:
                    raise
                state, cause = "out of reach", error
            else:
                if job["state"] not in ("queued", "running"):
                    return job
                state, cause = job["state"], None
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"Job {id} is still {state} after {timeout:g} s.") from cause
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, _SLOWEST_POLL_SECONDS)

    def job_results(self, id: str, *, partial: bool = False) -> Iterator[Prediction | Failure]:
        """Download a job's results, all before it returns.

        Args:
            id: The job's `id`.
            partial: Whether to take those so far of a job that has not succeeded.

        Returns:
            An iterator of them, in the order of the archive.

        Raises:
            ServerError: There is no such job, or it has not succeeded and `partial` is off.
        """
        results = self._results(_path("jobs", id, "/results"), partial)
        first = list(itertools.islice(results, 1))  # Now, since the job may be deleted next.
        return itertools.chain(first, results)

    def cancel_job(self, id: str) -> Job:
        """Stop a job, and keep its results so far.

        Args:
            id: The job's `id`.

        Returns:
            The job as it now stands.

        Raises:
            ServerError: There is no such job (`job_not_found`).
        """
        return self._connection.call("POST", _path("jobs", id, "/cancel"))

    def delete_job(self, id: str) -> None:
        """Delete a job and its results.

        Args:
            id: The job's `id`.

        Raises:
            ServerError: There is no such job (`job_not_found`).
        """
        self._connection.call("DELETE", _path("jobs", id))

    def _results(self, path: str, partial: bool) -> Iterator[Prediction | Failure]:
        """Through a file, since the server hangs up on a reader that pauses for long."""
        with tempfile.TemporaryFile() as file:
            self._connection.download(path, {"partial": partial}, "application/x-ndjson", file)
            file.seek(0)
            yield from map(json.loads, file)

    def _fitting(self, uploads: list[_Upload]) -> int:
        """How many of the first go in one request. One always does."""
        sizes = itertools.accumulate(each.size for each in uploads[: self._max_images])
        return max(sum(size <= self._max_bytes for size in sizes), 1)

    def _score(self, waiting: list[_Upload], query: dict[str, Any], results: list[Any]) -> None:
        """Puts the result of each in its place, in as many requests as the server wants."""
        while batch := waiting[: self._fitting(waiting)]:
            files = [("files", (_header_safe(each.input), each.content)) for each in batch]
            try:
                reply = self._connection.call("POST", "/v1/predict/batch", query, files=files)
            except ServerError as error:
                if error.status == 413 and len(batch) > 1:
                    if error.code == "too_many_images":
                        self._max_images = len(batch) // 2
                    else:  # the server's limit on bytes, or a proxy's
                        self._max_bytes = sum(each.size for each in batch) // 2
                    continue
                if error.status != 413 and error.code != "invalid_image":
                    raise
                reply = {"results": [failure(None, error) for _ in batch]}
            # Only progress bounds the rounds.
            has_progress, again = not all(map(_is_transient, reply["results"])), []
            for upload, result in zip(batch, reply["results"], strict=True):
                if has_progress and _is_transient(result):
                    again.append(upload)
                else:  # The server has only as much of the name as a header can hold.
                    results[upload.place] = result | {"input": upload.input}
            waiting = again + waiting[len(batch) :]

    def _options(self, top_k: int | None, false_flag_rate: float | None) -> dict[str, Any]:
        return self._query | {"top_k": top_k, "false_flag_rate": false_flag_rate}

    def _filters(self, filters: Filters) -> dict[str, Any]:
        query: dict[str, Any] = self._query | {"kept_for": "any"}
        for name, value in filters.items():
            if not isinstance(value, str | datetime):  # A None must not widen a deletion.
                raise SettingsError(f"The filter {name} is {value!r}. Give text, or leave it out.")
            query[name] = value.isoformat() if isinstance(value, datetime) else value
        query["input"] = _header_safe(query.get("input"))  # as `predict` sent it
        return query

    def _model_path(self) -> str:
        if (name := self._query["model"]) is None:
            models = self._connection.call("GET", "/v1/models")["models"]
            if not (name := next((each["name"] for each in models if each["default"]), None)):
                raise SettingsError("There is no default model. Give Client(url, model=NAME).")
        return f"/v1/models/{quote(name, safe='')}"


def _path(route: str, id: str, ending: str = "") -> str:
    if not (isinstance(id, str) and id.strip(".")):  # It would name another route.
        raise SettingsError('That is no id. Give the ["id"] of a job or of a result.')
    return f"/v1/{route}/{quote(id, safe='')}{ending}"


def _read_image(image: "AnyImage") -> tuple[str | None, bytes | ImageError]:
    """With its name. A file goes as it is, and pixels as PNG, which loses nothing at 8 bits."""
    # Late, since they import NumPy and Pillow.
    from ..models.images.decoding import decode_image
    from ..models.images.inputs import image_content, image_name

    name, content = image_name(image), image_content(image)
    if isinstance(content, bytes | ImageError):
        return name, content
    file = io.BytesIO()
    try:
        decode_image(content).save(file, "PNG", compress_level=1)
    except ImageError as error:
        return name, error
    return name, file.getvalue()


def _header_safe(name: str | None) -> str | None:
    """As valid UTF-8, and short enough for a header."""
    return name and name[-255:].encode(errors="replace").decode()


def _is_transient(result: Prediction | Failure) -> bool:
    return "error" in result and result["error"]["code"] in _TRANSIENT_CODES

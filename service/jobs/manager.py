"""Batch jobs as a part of the running server: keeping the store open, and taking jobs in."""

import asyncio
import logging
import sqlite3
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from anyio.to_thread import run_sync
from filelock import Timeout

from ...models.base.errors import LaplaceServeError, quoted
from ...models.io.archives import ArchiveError, ArchiveTooLargeError, Limits, is_image, read_entries
from ...models.predictor import Predictor
from ..base.errors import (
    InvalidArchiveError,
    JobsOffError,
    JobsUnavailableError,
    OversizedArchiveError,
    ServiceError,
    StoreLostError,
)
from ..base.settings import Settings
from ..inference.items import Options
from ..registry.catalog import Models
from .runner import JobScorer, Runner
from .store import STATES, Job, State, Store, faults_explained

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


class Jobs:
    def __init__(
        self,
        settings: Settings,
        state_folder: Path | None,
        models: Models,
        scorer: JobScorer,
        owners: Callable[[], Iterable[str | None]],
    ) -> None:
        """`owners` gives all who can ask this server for a job."""
        self._settings, self._state_folder = settings, state_folder
        self._models, self._scorer, self._owners = models, scorer, owners
        self._store: Store | None = None
        self._why_unavailable = "The job store is not open yet. Retry in a moment."
        self._check_slots = asyncio.Semaphore(2)

    @property
    def store(self) -> Store:
        if not self._settings.max_jobs:
            raise JobsOffError("Jobs are turned off. Start the server with --max-jobs above 0.")
        if (store := self._store) is None:
            raise JobsUnavailableError(self._why_unavailable)
        if not store.is_in_place():
            raise StoreLostError
        return store

    def counts(self) -> dict[State, int]:
        """Jobs by state, from memory."""
        return self._store.counts if self._store else dict.fromkeys(STATES, 0)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Never fails for want of a store: predictions must be served all the same."""
        self._open()
        maintenance = asyncio.create_task(self._maintain())
        try:
            yield
        finally:
            maintenance.cancel()
            await self._close()

    async def create(
        self,
        predictor: Predictor,
        options: Options,
        *,
        save: Callable[[Path], Awaitable[str | None]],
        disconnect: Callable[[], Awaitable[ServiceError]],
        owner: str | None,
    ) -> Job:
        """`save` writes the upload and gives its name. `disconnect` waits for the client to go."""
        store, id = self.store, uuid.uuid4().hex
        copies = self._models.rollout(predictor.name).folders(predictor.version)
        try:
            with faults_explained():
                await run_sync(store.begin_draft, id, predictor, copies, self._settings.max_jobs)
                name = await save(store.archive(id))
                images, skipped = await self._check(store.archive(id), disconnect)
                job = Job(
                    id=id,
                    owner=owner,
                    input=name,
                    model=predictor.name,
                    version=predictor.version,
                    top_k=options.top_k,
                    false_flag_rate=options.false_flag_rate or predictor.false_flag_rate,
                    source=options.source,
                    images=images,
                    skipped=skipped,
                    created=time.time(),
                )
                await run_sync(store.accept, job)
                self._runner.wake()
                return job
        except FileNotFoundError:
            raise JobsUnavailableError(
                "The upload was deleted from the server's state folder. Send it again."
            ) from None
        finally:
            with suppress(OSError, JobsUnavailableError):  # The next start tidies up.
                await run_sync(store.end_draft, id)

    async def _check(
        self, archive: Path, disconnect: Callable[[], Awaitable[ServiceError]]
    ) -> tuple[int, int]:
        """How many images and other files it has. Only an archive that is whole passes."""
        limits = Limits(self._settings.max_archive_entries, self._settings.max_unpacked_bytes)
        has_left = asyncio.ensure_future(disconnect())
        try:
            async with self._check_slots:
                archive.stat()  # The reader would blame the archive for having been deleted.
                images, skipped, example = await run_sync(_count, archive, limits, has_left.done)
            if has_left.done():
                raise has_left.result()
        except ArchiveTooLargeError as error:
            raise OversizedArchiveError(str(error)) from None
        except ArchiveError as error:
            raise InvalidArchiveError(str(error)) from None
        finally:
            has_left.cancel()
        if not images:
            others = f", only other or hidden files such as {quoted(example)}" if skipped else ""
            raise InvalidArchiveError(
                f"The archive holds no image{others}. Pack the image files themselves."
            )
        return images, skipped

    def _open(self) -> None:
        if not self._settings.max_jobs:
            return
        try:
            if self._state_folder is None:
                raise FileNotFoundError("there is no home folder")
            self._store = store = Store(self._state_folder, self._owners())
        except Timeout:
            reason = (
                f"Another server is using the state folder {self._state_folder}. This one takes "
                "its jobs over once it has stopped. To run both, give each its own --state-dir."
            )
        except LaplaceServeError as error:
            reason = str(error)
        except (OSError, sqlite3.Error) as error:
            reason = (
                f"The job store cannot be opened ({error}). Mend or move the folder `jobs` in "
                "the server's state folder, or set --state-dir to another, writable folder."
            )
        else:
            logger.info("Jobs are kept in %s", store.folder)
            self._runner = Runner(store, self._models, self._scorer, self._settings.body_limit)
            return
        if reason != self._why_unavailable:
            logger.warning("Jobs are unavailable: %s", reason)
        self._why_unavailable = reason

    async def _close(self) -> None:
        if store := self._store:
            await self._runner.stop()
            self._store = None
            store.close()

    async def _maintain(self) -> None:
        """Remove old jobs, and open the store again whenever it is lost or free."""
        retention, expiry_due = self._settings.job_retention, 0.0
        while True:
            if self._store and not await run_sync(self._store.is_in_place):
                logger.warning("Files in %s were deleted or emptied", self._state_folder)
                await self._close()
            if self._store is None:
                self._open()
            if self._store and time.monotonic() >= expiry_due:
                expiry_due = time.monotonic() + min(retention / 4, 60)
                try:
                    await run_sync(self._store.expire, retention)
                except (LaplaceServeError, OSError, sqlite3.Error) as error:
                    logger.warning("Old jobs could not be removed: %s", error)
            await asyncio.sleep(_POLL_SECONDS)


def _count(archive: Path, limits: Limits, is_unwanted: Callable[[], bool]) -> tuple[int, int, str]:
    """The images, the other files, and the name of the first of those."""
    images, skipped, example = 0, 0, ""
    with closing(read_entries(archive, limits)) as entries:
        for entry in entries:
            if is_unwanted():
                break
            if is_image(entry):
                images += 1
            elif not entry.is_folder:
                skipped, example = skipped + 1, example or entry.name
    return images, skipped, example

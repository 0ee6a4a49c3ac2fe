"""Batch jobs as a part of the running server: opening the store, and taking jobs in."""

import asyncio
import logging
import os
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from pathlib import Path

from anyio.to_thread import run_sync

from ...models.base.errors import LaplaceServeError, quoted
from ...models.io.archives import ArchiveError, ArchiveTooLargeError, Limits, is_image, read_entries
from ...models.predictor import Predictor
from ..base.errors import (
    InvalidArchiveError,
    JobsUnavailableError,
    OversizedArchiveError,
    ServiceError,
    StoreLostError,
    TooManyJobsError,
)
from ..base.settings import Settings
from ..base.state import LOCK, StateFolder
from ..inference.items import Options
from ..registry.catalog import Models
from .runner import JobScorer, Runner
from .store import STATES, Job, State, Store, shortage_explained

logger = logging.getLogger(__name__)

_REOPEN_SECONDS = 2
_POLL_SECONDS = 0.5


class Jobs:
    def __init__(
        self,
        settings: Settings,
        state: StateFolder,
        models: Models,
        scorer: JobScorer,
        owners: Callable[[], Iterable[str | None]],
    ) -> None:
        """`owners` gives all who can ask this server for a job."""
        self._settings, self._models, self._scorer, self._owners = settings, models, scorer, owners
        self._state, self._is_draining = state, False
        self._store: Store | None = None
        self._why_unavailable = "Jobs are turned off. Start the server with --max-jobs above 0."
        self._held_files = HeldFiles()
        self._arriving = 0
        self._check_slots = asyncio.Semaphore(2)

    @property
    def store(self) -> Store:
        if self._store is None:
            raise JobsUnavailableError(self._why_unavailable)
        if not self._held_files.are_in_place():
            raise StoreLostError
        return self._store

    def counts(self) -> dict[State, int]:
        """Jobs by state, from memory."""
        return dict(self._store.table.counts) if self._store else dict.fromkeys(STATES, 0)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Never fails for want of a store: predictions must be served all the same."""
        async with AsyncExitStack() as held:
            if not self._settings.max_jobs:
                yield
                return
            self._open(held)
            maintenance = asyncio.create_task(self._maintain(held))
            try:
                yield
            finally:
                maintenance.cancel()
                while self._arriving:  # They have been told to end, and need the store to tidy up.
                    await asyncio.sleep(0.01)

    def begin_drain(self) -> None:
        self._is_draining = True

    async def create(
        self,
        predictor: Predictor,
        options: Options,
        *,
        save: Callable[[Path], Awaitable[str | None]],
        disconnect: Callable[[], Awaitable[ServiceError]],
        owner: str | None,
        input: str | None,
    ) -> Job:
        """`save` writes the upload and gives its file name. `disconnect` waits for the client."""
        store = self.store
        async with self._draft(store, predictor) as id:
            filename = await save(store.archive(id))
            images, skipped = await self._count_files(store.archive(id), disconnect)
            job = Job(
                id=id,
                owner=owner,
                input=input or filename,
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

    @asynccontextmanager
    async def _draft(self, store: Store, predictor: Predictor) -> AsyncIterator[str]:
        counts, limit = self.counts(), self._settings.max_jobs
        unfinished = counts["queued"] + counts["running"] - len(store.unfinished_orphans)
        if unfinished + self._arriving >= limit:
            raise TooManyJobsError(
                f"The server has its limit of {limit} unfinished jobs. "
                "Retry when one has ended, or raise --max-jobs."
            )
        copies = self._models.rollout(predictor.name).folders(predictor.version)
        self._arriving += 1
        try:
            with shortage_explained():
                id = await run_sync(store.begin_draft, predictor, copies)
                try:
                    yield id
                finally:
                    await run_sync(store.end_draft, id)
        except FileNotFoundError:
            raise JobsUnavailableError(
                "The upload was deleted from the server's state folder. Send it again."
            ) from None
        finally:
            self._arriving -= 1

    async def _count_files(
        self, path: Path, disconnect: Callable[[], Awaitable[ServiceError]]
    ) -> tuple[int, int]:
        settings, abandoned = self._settings, threading.Event()
        limits = Limits(settings.max_archive_entries, settings.max_unpacked_bytes)
        interrupted = asyncio.ensure_future(disconnect())
        interrupted.add_done_callback(lambda _: abandoned.set())
        try:
            async with self._check_slots:
                path.stat()  # The reader would blame the archive for having been deleted.
                counts = await run_sync(_count_files, path, limits, abandoned)
            if counts is None or interrupted.done():
                raise interrupted.result()
            return counts
        except ArchiveTooLargeError as error:
            raise OversizedArchiveError(str(error)) from None
        except ArchiveError as error:
            raise InvalidArchiveError(str(error)) from None
        finally:
            interrupted.cancel()

    def _open(self, held: AsyncExitStack) -> None:
        try:
            with ExitStack() as opened:
                folder = self._state.claim()
                store = Store(folder / "jobs")
                opened.callback(store.table.close)
                held_files = HeldFiles(folder / LOCK, store.table_file)
                store.sweep()
                orphans = store.set_aside_orphans(self._owners())
                held.enter_context(opened.pop_all())
        except LaplaceServeError as error:
            self._report(str(error))
        except (OSError, sqlite3.Error) as error:
            self._report(
                f"The job store cannot be opened ({error}). Mend or move the folder `jobs` in "
                "the server's state folder, or give another --state-dir."
            )
        else:
            logger.info("Jobs are kept in %s", store.folder)
            if orphans:
                logger.warning(
                    "Jobs that no key of this server can reach: %d, of which %d are unfinished and "
                    "will not run. To get them before they expire, restart with the API keys, or "
                    "the lack of keys, that they were made with.",
                    len(orphans),
                    len(store.unfinished_orphans),
                )
            self._held_files = held_files
            self._runner = Runner(store, self._models, self._scorer, self._settings.body_limit)
            self._store = store
            held.push_async_callback(self._runner.stop)

    def _report(self, reason: str) -> None:
        if reason != self._why_unavailable:
            logger.warning("Jobs are unavailable: %s", reason)
        self._why_unavailable = reason

    async def _maintain(self, held: AsyncExitStack) -> None:
        while not self._is_draining:
            if self._store is None:  # In a rolling update, the old server lets go in the end.
                await asyncio.sleep(_REOPEN_SECONDS)
            else:
                await self._expire_old_jobs(self._store)
                logger.warning("Files in %s were deleted or emptied", self._store.folder.parent)
                self._store, self._why_unavailable = None, str(StoreLostError())
                await held.aclose()
            if not self._is_draining:
                self._state.release()  # Its lock file may be among the deleted.
                self._open(held)

    async def _expire_old_jobs(self, store: Store) -> None:
        """Remove old jobs, for as long as the store's files are in place."""
        retention, due = self._settings.job_retention, 0.0
        pause = min(max(retention / 4, 0.1), 60)
        while await run_sync(self._held_files.are_in_place):
            if time.monotonic() >= due:
                due = time.monotonic() + pause
                try:
                    await run_sync(store.expire, retention)
                except (LaplaceServeError, OSError, sqlite3.Error) as error:
                    logger.warning("Old jobs could not be removed: %s", error)
            await asyncio.sleep(min(pause, _POLL_SECONDS))


class HeldFiles:
    """Files that are kept open and never shrink, which someone may delete or empty meanwhile."""

    def __init__(self, *paths: Path) -> None:
        self._found = {path: path.stat() for path in paths}

    def are_in_place(self) -> bool:
        try:
            pairs = [(path.stat(), old) for path, old in self._found.items()]
        except OSError:
            return False
        return all(os.path.samestat(now, old) and now.st_size >= old.st_size for now, old in pairs)


def _count_files(path: Path, limits: Limits, abandoned: threading.Event) -> tuple[int, int] | None:
    """Images and other files, or None if abandoned. Only an archive that is whole passes."""
    images, skipped, example = 0, 0, ""
    with closing(read_entries(path, limits)) as entries:
        for entry in entries:
            if abandoned.is_set():
                return None
            if is_image(entry):
                images += 1
            elif not entry.is_folder:
                skipped += 1
                example = example or f", only other or hidden files such as {quoted(entry.name)}"
    if not images:
        raise ArchiveError(f"The archive holds no image{example}. Pack the image files themselves.")
    return images, skipped

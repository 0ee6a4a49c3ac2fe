"""Batch jobs as a part of the running server: opening the store, and taking jobs in."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from ...models.base.errors import LaplaceServeError
from ...models.io.archive_entries import Limits
from ...models.predictor import Predictor
from ..access import possible_owners
from ..bodies import interruption
from ..core import Core
from ..options import Options
from ..state import LOCK, HeldFiles, announce_release, claimed_state_folder
from .disk import shortage_explained
from .errors import JobsUnavailableError, StoreLostError, TooManyJobsError
from .intake import Census, receive_archive, take_census
from .runner import Runner
from .store import Store
from .table import STATES, Job, State

logger = logging.getLogger(__name__)

_REOPEN_SECONDS = 2
_LOOK_SECONDS = 0.5


class Jobs:
    def __init__(self, core: Core) -> None:
        self.core = core
        self._store: Store | None = None
        self._obstacle = "Jobs are turned off. Start the server with --max-jobs above 0."
        self._held_files = HeldFiles()
        self._arriving = 0
        self._census_turn = asyncio.Semaphore(2)

    @property
    def store(self) -> Store:
        if self._store is None:
            raise JobsUnavailableError(self._obstacle)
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
            if not self.core.settings.max_jobs:
                yield
                return
            self._open(held)
            housekeeping = asyncio.create_task(self._keep_house(held))
            try:
                yield
            finally:
                housekeeping.cancel()
                while self._arriving:  # They have been told to end, and need the store to tidy up.
                    await asyncio.sleep(0.01)

    async def create(
        self,
        request: Request,
        predictor: Predictor,
        options: Options,
        *,
        owner: str | None,
        input: str | None,
    ) -> Job:
        store = self.store
        async with self._draft(store, predictor) as id:
            filename = await receive_archive(request, store.archive(id), self.core.settings)
            census = await self._census(request, store.archive(id))
            job = Job(
                id=id,
                owner=owner,
                input=input or filename,
                model=predictor.name,
                version=predictor.version,
                top_k=options.top_k,
                false_flag_rate=options.false_flag_rate or predictor.false_flag_rate,
                images=census.images,
                skipped=census.skipped,
                created=time.time(),
            )
            await run_in_threadpool(store.accept, job)
            self._runner.wake()
        return job

    @asynccontextmanager
    async def _draft(self, store: Store, predictor: Predictor) -> AsyncIterator[str]:
        counts, limit = self.counts(), self.core.settings.max_jobs
        if counts["queued"] + counts["running"] - len(store.stranded) + self._arriving >= limit:
            raise TooManyJobsError(
                f"The server has its limit of {limit} unfinished jobs. "
                "Retry when one has ended, or raise --max-jobs."
            )
        copies = self.core.models.rollout(predictor.name).folders(predictor.version)
        self._arriving += 1
        try:
            with shortage_explained():
                id = await run_in_threadpool(store.begin_draft, predictor, copies)
                try:
                    yield id
                finally:
                    await run_in_threadpool(store.end_draft, id)
        except FileNotFoundError:
            raise JobsUnavailableError(
                "The upload was deleted from the server's state folder. Send it again."
            ) from None
        finally:
            self._arriving -= 1

    async def _census(self, request: Request, path: Path) -> Census:
        settings, abandoned = self.core.settings, threading.Event()
        limits = Limits(settings.max_archive_entries, settings.max_unpacked_bytes)
        interrupted = asyncio.create_task(interruption(request))
        interrupted.add_done_callback(lambda _: abandoned.set())
        try:
            async with self._census_turn:
                path.stat()  # The reader would blame the archive for having been deleted.
                census = await run_in_threadpool(take_census, path, limits, abandoned)
            if census is None or interrupted.done():
                raise interrupted.result()
            return census
        finally:
            interrupted.cancel()

    def _open(self, held: AsyncExitStack) -> None:
        try:
            with ExitStack() as opened:
                folder = opened.enter_context(claimed_state_folder(self.core.settings))
                store = Store(folder / "jobs")
                opened.callback(store.table.close)
                held_files = HeldFiles(folder / LOCK, store.table_file)
                store.sweep()
                strangers = store.set_aside_strangers(possible_owners(self.core.settings))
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
            if strangers:
                logger.warning(
                    "Jobs that no key of this server can reach: %d, of which %d are unfinished and "
                    "will not run. To get them before they expire, restart with the API keys, or "
                    "the lack of keys, that they were made with.",
                    len(strangers),
                    len(store.stranded),
                )
            release = partial(announce_release, folder)
            self.core.on_drain.append(release)
            held.callback(self.core.on_drain.remove, release)
            self._held_files = held_files
            self._store, self._runner = store, Runner(self.core, store)
            held.push_async_callback(self._runner.stop)

    def _report(self, obstacle: str) -> None:
        if obstacle != self._obstacle:
            logger.warning("Jobs are unavailable: %s", obstacle)
        self._obstacle = obstacle

    async def _keep_house(self, held: AsyncExitStack) -> None:
        while not self.core.draining:
            if self._store is None:  # In a rolling update, the old server lets go in the end.
                await asyncio.sleep(_REOPEN_SECONDS)
            else:
                await self._tend(self._store)
                logger.warning("Files in %s were deleted or emptied", self._store.folder.parent)
                self._store, self._obstacle = None, str(StoreLostError())
                await held.aclose()
            if not self.core.draining:
                self._open(held)

    async def _tend(self, store: Store) -> None:
        """Remove old jobs, for as long as the store's files are in place."""
        retention, due = self.core.settings.job_retention, 0.0
        pause = min(max(retention / 4, 0.1), 60)
        while await run_in_threadpool(self._held_files.are_in_place):
            if time.monotonic() >= due:
                due = time.monotonic() + pause
                try:
                    await run_in_threadpool(store.expire, retention)
                except (LaplaceServeError, OSError, sqlite3.Error) as error:
                    logger.warning("Old jobs could not be removed: %s", error)
            await asyncio.sleep(min(pause, _LOOK_SECONDS))

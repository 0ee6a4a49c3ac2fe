"""A bundle's files, kept for the jobs that began with it."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...models.base.errors import BundleError, raise_if_out_of_resources
from ...models.bundle.bundle import MANIFEST, read_manifest
from ...models.predictor import Predictor
from .disk import check_room, sync_folders
from .errors import BundleChangedError


def take_snapshot(predictor: Predictor, target: Path, others: Sequence[Path] = ()) -> None:
    """From its own folder, or else from the first of the others that has the version whole."""
    for source in dict.fromkeys([predictor.folder, *others]):
        try:
            return _copy(predictor, source, target)
        except (FileNotFoundError, NotADirectoryError, BundleError) as error:
            raise_if_out_of_resources(error)
    raise BundleChangedError(
        f"The files of {predictor.name!r} {predictor.version} have changed or gone since it "
        "was loaded, so a job could not outlive a restart. If a new version is on its way, retry "
        "once it serves. Otherwise put a whole copy back in the model's folder."
    )


def has_all_files(predictor: Predictor, folder: Path) -> bool:
    return all((folder / name).exists() for name in (MANIFEST, *predictor.manifest.files))


def _copy(predictor: Predictor, source: Path, target: Path) -> None:
    """All or nothing, and checked to be the version that the predictor holds in memory."""
    staging = target.with_suffix(".partial")
    try:
        staging.mkdir(parents=True)
        for name in (MANIFEST, *predictor.manifest.files):
            _keep(source / name, staging / name)
        _verify(staging, predictor)
        sync_folders(staging)
        staging.rename(target)
        sync_folders(target.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _keep(source: Path, target: Path) -> None:
    status = source.stat()
    # `cp` over a writable file changes its content in place, and so that of every hard link.
    if not status.st_mode & 0o222:
        with suppress(OSError):
            target.hardlink_to(source.resolve())
            return
    check_room(target.parent, status.st_size)
    shutil.copyfile(source, target)
    with target.open("r+b") as file:
        os.fsync(file.fileno())


def _verify(folder: Path, predictor: Predictor) -> None:
    if read_manifest(folder).version != predictor.version:
        raise BundleError("another version")
    for name, digest in predictor.manifest.files.items():
        with (folder / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                raise BundleError("another file")

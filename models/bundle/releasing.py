"""Brings a candidate into a model's folder, promotes it or withdraws it.

Each step is one rename. So after a kill a whole version serves, and the command can be run again.
For an object store these steps change a copy, which `Mirror.push` then uploads.
"""

import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from ..base.errors import BundleError
from ..io.files import write_file, write_folder
from ..io.stores import shown
from .bundle import MANIFEST, file_reader, read_bundle, read_manifest
from .manifest import Manifest
from .repository import (
    CANDIDATE,
    FOLDER_PREFIX,
    Candidate,
    find_active,
    read_candidate,
    read_model_folder,
    write_active,
)


def release(bundle: Path, model: Path, share: float, replacing: str | None = None) -> Candidate:
    """Giving the same bundle again changes only its share. `replacing` is a candidate's version."""
    manifest = read_bundle(bundle).manifest
    candidate, found = Candidate(version=manifest.version, share=share), read_model_folder(model)
    if found.choices()[0].version == candidate.version:
        raise BundleError(
            f"Version {candidate.version} already serves in {model}. To try it first, go back with "
            "`laplace-serve activate --previous`, and release it then."
        )
    if (earlier := read_candidate(model)) and earlier.version not in (candidate.version, replacing):
        raise BundleError(
            f"{model} already has the candidate {earlier.version}. Promote it, or run "
            "`laplace-serve withdraw` on that folder."
        )
    folder = candidate.folder(model)
    read = file_reader(bundle)
    write_folder(folder, {name: read(name) for name in (*manifest.files, MANIFEST)})
    if read_bundle(folder).manifest.version != candidate.version:
        raise BundleError(f"{shown(bundle)} changed while it was copied. Run the command again.")
    write_file(model / CANDIDATE, candidate.model_dump_json().encode() + b"\n", concurrent=True)
    _remove_candidate_folders(model, but=folder)
    return candidate


def replaceable_candidate(model: Path, serving: Manifest, sources: Collection[str]) -> str | None:
    """The version of a shadow that is an earlier update of these sources. Any other is refused."""
    found = read_model_folder(model)
    if (candidate := read_candidate(model)) is None:
        return None
    if found.candidate_bundle and not candidate.share:
        earlier = read_manifest(found.candidate_bundle.folder)
        changed = [
            name
            for name in ("", *earlier.heads)
            if earlier.version_of_head(name) != serving.version_of_head(name)
        ]
        if serving.heads.keys() <= earlier.heads.keys() and all(
            name in sources
            and earlier.for_source(name).previous_head == serving.version_of_head(name)
            for name in changed
        ):
            return candidate.version
    raise BundleError(
        f"{model} already has the candidate {candidate.version}, and the update would undo it. "
        "First run `laplace-serve promote` or `laplace-serve withdraw` on that folder."
    )


def promote(model: Path, candidate: Candidate, fetch: Callable[[Path], None]) -> Path:
    """Gives the folder that then serves. `fetch` brings a folder's large files from a store."""
    if (stored := read_model_folder(model).candidate_bundle) is None:
        raise BundleError(
            f"The bundle of {candidate.version} is gone from {model}. Release it again."
        )
    folder, copy = stored.folder, model / candidate.version
    if (copy / MANIFEST).exists():  # In a store, a run that was cut off may have made it.
        fetch(copy)
        with suppress(BundleError):
            if read_bundle(copy).manifest.version == candidate.version:
                folder = copy
    fetch(folder)
    read_bundle(folder)
    if folder == candidate.folder(model):
        folder = folder.rename(_unused_name(model, candidate.version))
    # With no `active` file, bundles that are dropped in later go on serving by themselves.
    if find_active(model) or read_model_folder(model).bundles[0].version != candidate.version:
        write_active(model, folder.name)
    withdraw(model)
    return folder


def finish_promotion(model: Path) -> bool:
    """Whether the candidate serves already. It must then not come back after a rollback."""
    found = read_model_folder(model)
    with suppress(BundleError):
        serving = found.choices()[0].version
        # In a store, the candidate's folder outlasts the file that names it.
        left = (model / f"{FOLDER_PREFIX}{serving}").exists()
        if found.candidate.version == serving if found.candidate else left:
            withdraw(model)
            return True
    return False


def withdraw(model: Path) -> None:
    (model / CANDIDATE).unlink(missing_ok=True)
    _remove_candidate_folders(model)


def _remove_candidate_folders(model: Path, but: Path | None = None) -> None:
    for folder in {*model.glob(f"{FOLDER_PREFIX}*"), *model.glob(f".{FOLDER_PREFIX}*")} - {but}:
        shutil.rmtree(folder, ignore_errors=True)  # Those with two dots were being written.


def _unused_name(model: Path, version: str) -> Path:
    folder = model / version
    while folder.exists():
        folder = folder.with_name(f"{folder.name}_")
    return folder

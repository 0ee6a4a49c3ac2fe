"""The folders that a server follows: what they hold, and how a version is released into one.

ROOT/MODEL/ANY-NAME/              a bundle; the newest serves, unless there is an `active`
ROOT/MODEL/active                 the folder's name or the version that serves
ROOT/MODEL/candidate.json         {"format_version": 1, "version": "3f9c1a7e", "share": 0.1}
ROOT/MODEL/.candidate-3f9c1a7e/   a version on trial; hidden, so never taken for the newest

Each change is one rename, so after a kill a whole version serves, and the command can be run again.
For an object store these steps change a copy, which `Mirror.push` then uploads.
"""

import os
import re
import shutil
import unicodedata
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from ..base.errors import BundleError, raise_if_out_of_resources
from ..io.files import write_file, write_folder
from ..io.stores import shown
from ..io.text import decode_text
from .bundle import MANIFEST, file_reader, read_bundle, read_manifest
from .manifest import NAME_PATTERN, Manifest

ACTIVE = "active"
SPELLINGS = (ACTIVE, "active.txt")  # Notepad and TextEdit add the suffix unasked.
_MAX_ACTIVE_BYTES = 2**16

CANDIDATE = "candidate.json"
FOLDER_PREFIX = ".candidate-"
_MAX_CANDIDATE_BYTES = 2**12

# Any one of these makes a folder a bundle: in a copy, the manifest may be the last to arrive.
_MARKERS = {MANIFEST, "backbone.onnx", "head.safetensors"}
_CLUTTER = {"lost+found", "__MACOSX", "@eaDir", "#recycle"}


class Candidate(BaseModel, frozen=True, extra="forbid"):
    format_version: Literal[1] = 1
    version: str = Field(pattern="^[0-9a-f]{8}$")
    share: float = Field(ge=0, lt=1)  # of requests that it answers; 0 for a shadow

    def folder(self, model: Path) -> Path:
        return model / f"{FOLDER_PREFIX}{self.version}"


class _FileStamp(NamedTuple):
    size: int
    modified: float
    changed: float  # also by chmod, and by a copy that keeps the time of modification
    inode: int


@dataclass(frozen=True)
class BundleFolder:
    """A snapshot of a bundle's folder. Two are equal only if no file changed between them."""

    folder: Path
    version: str | None  # as the manifest claims; None where that cannot be read
    created: float  # by the manifest, or else when the folder was last written to
    stamps: frozenset[tuple[str, _FileStamp]]


@dataclass(frozen=True)
class ModelFolder:
    """A snapshot of a model's folder."""

    folder: Path
    bundles: tuple[BundleFolder, ...] = ()  # newest first
    active: str | None = None
    fault: str | None = None  # why it is not known what should serve
    candidate: Candidate | None = None
    candidate_bundle: BundleFolder | None = None
    candidate_fault: str | None = None

    def named(self, choice: str) -> list[BundleFolder]:
        """The bundles that a folder's name or a version stands for."""
        found = [each for each in self.bundles if _is_same_name(each.folder.name, choice)]
        found = found or [each for each in self.bundles if each.version == choice.lower()]
        if not found:
            there = ", ".join(each.folder.name for each in self.bundles[:10]) or "none"
            raise BundleError(f"{self.folder} has no bundle {choice!r}. Its bundles: {there}.")
        return found

    def choices(self) -> list[BundleFolder]:
        """What should serve, best first. There is no falling back from an explicit choice."""
        if self.fault:
            raise BundleError(self.fault)
        if self.active is None:
            return list(self.bundles)
        try:
            return self.named(self.active)
        except BundleError as error:
            raise BundleError(f"{error} Mend or delete the `active` file there.") from None


def read_repository(root: Path) -> dict[str, ModelFolder]:
    """By the name of each model's folder. Raises OSError if `root` cannot be listed."""
    models = {}
    for folder in _subfolders(root):
        model = read_model_folder(folder)
        if (model.bundles or model.fault) and not re.fullmatch(NAME_PATTERN, folder.name):
            fault = f"Rename {folder}: a model's name has only letters, digits, '.', '_' and '-'."
            model = ModelFolder(folder, fault=fault)
        # As text that any log, label or reply can hold, whatever bytes the name has.
        models[os.fsencode(folder.name).decode(errors="backslashreplace")] = model
    return models


def read_model_folder(folder: Path) -> ModelFolder:
    """The model's folder may itself be a bundle. Raises OSError only for lack of resources."""
    try:
        stored = filter(None, map(read_bundle_folder, [folder, *_subfolders(folder)]))
        bundles = sorted(stored, key=lambda each: (each.created, each.folder.name), reverse=True)
        active_file = find_active(folder)
    except OSError as error:
        raise_if_out_of_resources(error)
        fault = f"Cannot list {folder}: {error.strerror}. Check its volume."
        return ModelFolder(folder, fault=fault)
    found = ModelFolder(folder, tuple(bundles))
    try:
        found = replace(found, active=active_file and _read_active(active_file))
    except BundleError as error:
        raise_if_out_of_resources(error)
        found = replace(found, fault=str(error))
    try:
        if (candidate := read_candidate(folder)) is None:
            return found
    except BundleError as error:
        raise_if_out_of_resources(error)
        return replace(found, candidate_fault=str(error))
    # Halfway through its promotion, it is among the others.
    places = [read_bundle_folder(candidate.folder(folder)), *bundles]
    stored = next((each for each in places if each and each.version == candidate.version), None)
    return replace(found, candidate=candidate, candidate_bundle=stored)


def read_bundle_folder(folder: Path) -> BundleFolder | None:
    """None if the folder has nothing of a bundle."""
    try:
        if not os.access(folder, os.R_OK | os.X_OK):  # It may be one, and loading says why not.
            return BundleFolder(folder, None, folder.stat().st_mtime, frozenset())
        stamps = _stamps(folder) if is_bundle(folder) else {}
    except OSError as error:
        raise_if_out_of_resources(error)
        return None
    if not stamps:
        return None
    version, created = None, max(stamp.modified for stamp in stamps.values())
    try:
        version, created, files = _manifest_summary(folder, stamps.get(MANIFEST))
    except BundleError as error:
        raise_if_out_of_resources(error)
    else:
        # Until all are there, a copying tool's temporary files show that it is still at work.
        if files <= stamps.keys():
            stamps = {name: stamps[name] for name in files}
    return BundleFolder(folder, version, created, frozenset(stamps.items()))


def is_bundle(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _MARKERS)


def read_candidate(model: Path) -> Candidate | None:
    file = model / CANDIDATE
    try:
        with file.open("rb") as stream:
            text = decode_text(stream.read(_MAX_CANDIDATE_BYTES), file, BundleError)
        return Candidate.model_validate_json(text)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise BundleError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None
    except (BundleError, ValidationError):
        raise BundleError(
            f"{file} is damaged, or from a newer release. Run `laplace-serve withdraw` on its "
            "folder, and release the bundle again."
        ) from None


def find_active(model: Path) -> Path | None:
    return next(iter(_active_files(model)), None)


def write_active(model: Path, choice: str) -> None:
    """In one step, so that no server reads half of it."""
    write_file(find_active(model) or model / ACTIVE, os.fsencode(choice) + b"\n", concurrent=True)


def clear_active(model: Path) -> None:
    for file in reversed(_active_files(model)):
        file.unlink()


def folder_name(text: str, model: Path) -> str:
    """Takes `v1/`, `./v1` and a path through the model's folder as `v1`."""
    path = PurePosixPath(text.replace("\\", "/"))
    is_here = len(path.parts) == 1 or path.parent.name == model.absolute().name
    return path.name if is_here else text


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
        while copy.exists():
            copy = copy.with_name(f"{copy.name}_")
        folder = folder.rename(copy)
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


def _read_active(file: Path) -> str:
    """A folder's name or a version."""
    remedy = "Write one folder's name in it, or delete it to serve the newest bundle."
    try:
        if file.is_dir():  # `ln -s v1 active`
            return file.name
        if not file.is_file() or file.stat().st_size > _MAX_ACTIVE_BYTES:
            raise BundleError(f"{file} is not a short text file. {remedy}")
        text = decode_text(file.read_bytes(), file, BundleError)
    except OSError as error:
        raise BundleError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None
    lines = [line.strip(" \ufeff\u200b\x1a") for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    if len(lines) != 1:
        raise BundleError(f"{file} has {len(lines)} lines of text. {remedy}")
    return folder_name(lines[0].split(" #")[0].strip().strip("\"'“”‘’"), file.parent)


def _is_same_name(first: str, second: str) -> bool:
    # macOS stores an accent apart from its letter.
    return unicodedata.normalize("NFC", first) == unicodedata.normalize("NFC", second)


def _active_files(model: Path) -> list[Path]:
    files = (file for file in model.iterdir() if file.name.lower() in SPELLINGS)
    return sorted(files, key=lambda file: (len(file.name), file.name != ACTIVE))


@lru_cache(maxsize=4096)
def _manifest_summary(folder: Path, _: _FileStamp | None) -> tuple[str, float, set[str]]:
    manifest = read_manifest(folder)
    return manifest.version, manifest.created.timestamp(), {MANIFEST, *manifest.files}


def _stamps(folder: Path) -> dict[str, _FileStamp]:
    stamps = {}
    for file in folder.iterdir():
        with suppress(OSError):
            stat = file.stat()  # Through links, so that swapping one shows.
            stamps[file.name] = _FileStamp(stat.st_size, stat.st_mtime, stat.st_ctime, stat.st_ino)
    return stamps


def _subfolders(folder: Path) -> list[Path]:
    """Hidden ones are those of `fit`, rsync and Kubernetes at work."""
    with os.scandir(folder) as entries:
        return sorted(
            folder / entry.name
            for entry in entries
            if not entry.name.startswith(".") and entry.name not in _CLUTTER and _is_folder(entry)
        )


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link in a loop, say, must not hide its neighbours.
        return False

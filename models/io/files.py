"""Files: telling an image from anything else, and writing so that readers never see a part."""

import ctypes
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..base.errors import SettingsError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".webp", ".bmp", ".ico"}
    | {".tif", ".tiff", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".dcm", ".dicom", ".jxl"}
)
_SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}
_SIGNATURES = {
    # First, because the 128 free bytes before the mark may hold a TIFF header.
    "DICOM": rb".{128}DICM",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    "camera RAW": rb"II\*\0....CR\x02|....ftypcrx |FUJIFILMCCD-RAW|IIRO|IIU\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "ICO": rb"\0\0\x01\0[^\0]\0",
    "compact AVIF": rb"....ftypmif3avif",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,5}avi[fs])",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1|mif3)",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
    "PNM": rb"P[1-6f]\s+[#\d]",
    "video": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ",
    "PDF": rb"%PDF-",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "Photoshop": rb"8BPS",
    "archive": rb"PK\x03\x04|\x1f\x8b",
    "HTML": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)",
    "SVG": rb"(\xef\xbb\xbf)?\s*(?=<).*<svg",
    "Git LFS": rb"version https://git-lfs",
    "base64": rb"data:image/|/9j/|iVBORw0KGgo",
    "URL": rb"https?://",
    "text": rb"[^\0-\x08\x0e-\x1f]+\Z",
}
_PATTERNS = {kind: re.compile(pattern, re.DOTALL) for kind, pattern in _SIGNATURES.items()}

_EXPORT = "Export it as PNG or JPEG."
REFUSALS = {
    "empty": "The file is empty (0 bytes). Send or copy the image again.",
    "DICOM": (
        "This is a DICOM file, whose pixels depend on a window that only you can choose. Convert "
        "it as the training images were, for instance with DCMTK: dcmj2pnm +on +Wm in.dcm out.png"
    ),
    "compact AVIF": (
        "This AVIF has the new compact header (a 'mini' box), which Pillow's decoder does not "
        f"read. {_EXPORT}"
    ),
    "camera RAW": f"This is a camera RAW file, which has to be developed first. {_EXPORT}",
    "JPEG XL": "This is a JPEG XL file, which is not read. Convert it: djxl in.jxl out.png",
    "video": "This is a video, not an image. Extract a frame: ffmpeg -i in -frames:v 1 out.png",
    "PDF": "This is a PDF document, not an image. Render its pages: pdftoppm -png in.pdf page",
    "PostScript": f"This is a PostScript (EPS) drawing, not a raster image. {_EXPORT}",
    "Photoshop": f"This is a Photoshop document. {_EXPORT}",
    "archive": "This is a ZIP or gzip archive, not an image. Unpack it first.",
    "HTML": "This is an HTML page, not an image, as a failed download leaves. Fetch it again.",
    "SVG": f"This is an SVG drawing, not a raster image. {_EXPORT}",
    "Git LFS": "This is a Git LFS pointer, not the image itself. Run: git lfs pull",
    "base64": "This is an image written as base64 text. Decode it, and use the bytes.",
    "URL": "This is a URL, and URLs are not fetched. Download the image, and use its bytes.",
    "text": "This is text, not an image. Give an image's content; with curl, that is @FILE.",
    "unknown": (
        "This is not an image in a known format. Use JPEG, PNG, WebP, AVIF, HEIC, TIFF, GIF, BMP, "
        "ICO, JPEG 2000 or PNM."
    ),
}


def file_kind(data: bytes) -> str:
    """The name of an image format that is read, or else a key of REFUSALS."""
    if not data:
        return "empty"
    head = data[:1024]
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.match(head)), "unknown")


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_clutter(relative_path: str) -> bool:
    """What systems leave among pictures, in a folder, an archive or an object store alike.

    The path of a folder ends with a slash.
    """
    *folders, name = relative_path.split("/")
    for folder in folders:
        if (folder.startswith(".") and folder.strip(".")) or folder.lower() in _SYSTEM_FOLDERS:
            return True
    if name.startswith("."):
        return name.startswith("._") or not has_image_suffix(name)
    return name.lower() in _SYSTEM_FILES


def expanded(path: str | os.PathLike[str]) -> Path:
    """With the home folder for a ~ that no shell has seen, as in Python or in --out=~/x."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  pathlib's fails on a name like ~old


def check_replaceable(path: Path, own_names: Set[str], marker: str, kind: str) -> None:
    """Refuse a place that cannot be written, or where the user's other files would be lost."""
    if path.is_dir():
        names = {entry.name for entry in path.iterdir()} - {".DS_Store", "Thumbs.db"}
        foreign = sorted(names - own_names if marker in names else names)
        if foreign:
            raise SettingsError(
                f"{path} holds {foreign[0]}, which would be lost when the {kind} replaces the "
                f"folder. Give a new folder, such as {path / kind}."
            )
    elif path.exists():
        raise SettingsError(f"{path} is a file, and a {kind} is a folder. Give another name.")
    check_writable(path)


def check_writable(path: Path) -> None:
    """The folders that lead to it need not exist yet."""
    # pathlib's own tests raise in a folder that is shut, and at a loop of links.
    folder = next(filter(os.path.lexists, Path(os.path.realpath(path)).parents))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        cause = "is read-only" if folder.is_dir() else "is a file"
        raise SettingsError(f"Cannot write {path}: {folder} {cause}. Choose another place.")
    if path.exists() and not os.access(path, os.W_OK):  # A rename would replace it all the same.
        raise SettingsError(f"{path} is read-only, so it is not replaced. Choose another place.")


@contextmanager
def replacing(path: Path, *, concurrent: bool = False) -> Iterator[IO[bytes]]:
    """A file that becomes `path` at the block's end. After a kill, that is old or new, and whole.

    The next write reuses what a kill left behind, unless writers may be `concurrent`.
    """
    partial = path.with_name(f".{uuid.uuid4().hex[:12] if concurrent else path.name}.partial")
    try:
        with _open_synced(partial) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, data: bytes, *, concurrent: bool = False) -> None:
    with replacing(path, concurrent=concurrent) as file:
        file.write(data)


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    path = path.resolve()
    staging = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        staging.mkdir(parents=True)
        for name, data in files.items():
            with _open_synced(staging / name) as file:
                file.write(data)
        if not path.exists():
            staging.rename(path)
        elif not _exchange(staging, path):
            _replace_in_two_steps(staging, path)
    except OSError as error:
        raise SettingsError(
            f"Cannot write {path}: {error.strerror}. Free some space or give another folder; "
            "nothing there was changed."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _open_synced(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    if sys.platform == "win32":
        return False
    libc = ctypes.CDLL(None)
    at_cwd, swap = -100, 2
    if hasattr(libc, "renameat2"):
        return libc.renameat2(at_cwd, bytes(first), at_cwd, bytes(second), swap) == 0
    if hasattr(libc, "renamex_np"):
        return libc.renamex_np(bytes(first), bytes(second), swap) == 0
    return False


def _replace_in_two_steps(staging: Path, path: Path) -> None:
    """A kill between the two renames leaves the old folder whole, under a hidden name."""
    retired = staging.with_suffix(".old")
    path.rename(retired)
    try:
        staging.rename(path)
    except BaseException:
        retired.rename(path)
        raise
    shutil.rmtree(retired, ignore_errors=True)

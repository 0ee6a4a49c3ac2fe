"""A version on trial. Its bundle is in a hidden folder, which no server ever takes for the newest.

MODEL/candidate.json         {"format_version": 1, "version": "3f9c1a7e", "share": 0.1}
MODEL/.candidate-3f9c1a7e/   its bundle
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from ..base.errors import BundleError
from ..io.text import decode_text

CANDIDATE = "candidate.json"
FOLDER_PREFIX = ".candidate-"
_MAX_BYTES = 2**12


class Candidate(BaseModel, frozen=True, extra="forbid"):
    format_version: Literal[1] = 1
    version: str = Field(pattern="^[0-9a-f]{8}$")
    share: float = Field(ge=0, lt=1)  # of requests that it answers; 0 for a shadow

    def folder(self, model: Path) -> Path:
        return model / f"{FOLDER_PREFIX}{self.version}"


def read_candidate(model: Path) -> Candidate | None:
    file = model / CANDIDATE
    try:
        with file.open("rb") as stream:
            text = decode_text(stream.read(_MAX_BYTES), file, BundleError)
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

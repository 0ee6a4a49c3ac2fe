"""The folder where one server keeps what must outlive its process."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

from ...models.io.files import expanded
from .settings import Settings

logger = logging.getLogger(__name__)


def state_folder(settings: Settings) -> Path | None:
    """`--state-dir`, or else the port's own folder. None if there is no home folder to hold that.

    A server with no fixed port goes by the path of its bundle. The folder may not exist yet.
    """
    if settings.state_dir:
        return expanded(settings.state_dir).absolute()
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    try:
        root = (base if base.is_absolute() else Path.home() / ".local/state") / "laplace-serve"
    except RuntimeError:
        logger.warning("With no home folder, nothing outlasts a restart. Set --state-dir.")
        return None
    port, bundle = settings.port, str(settings.bundle.absolute())
    if port:
        own = _numbered_folder(root, port=port, bundle=bundle) or _numbered_folder(root, port=port)
        return own or root / f"port-{port}"
    digest = hashlib.sha256(os.fsencode(bundle)).hexdigest()[:12]
    return _numbered_folder(root, bundle=bundle) or root / f"bundle-{digest}"


def _numbered_folder(root: Path, **server: object) -> Path | None:
    """Version 0.1.0 numbered its folders, and noted in each the server that had it last."""
    for note in sorted(root.glob("server-*/server.json")):
        with suppress(OSError, ValueError, TypeError):
            if server.items() <= dict(json.loads(note.read_bytes())).items():
                return note.parent
    return None

"""Lets the commands that change a model's folder work on one in an object store."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from ..models.base.errors import LaplaceServeError
from ..models.io.stores import url_of

# Makes sure that a bundle's folder has its large files.
Fetch = Callable[[Path], None]


@contextmanager
def opened(model: Path) -> Iterator[tuple[Path, Fetch]]:
    """The folder itself, or a copy of it whose changes are uploaded if the block succeeds."""
    from ..models.bundle.mirror import Mirror

    if not (url := url_of(model)):
        yield model, lambda _: None
        return
    with tempfile.TemporaryDirectory(prefix="laplace-serve-") as scratch:
        mirror, printed = Mirror(url, Path(scratch)), io.StringIO()
        mirror.refresh()
        try:
            with redirect_stdout(printed):  # Nothing is called done before it is in the store.
                yield mirror.root, mirror.fill
        except BaseException as error:
            print(mirror.named(printed.getvalue()), end="")
            if isinstance(error, LaplaceServeError):
                error.args = (mirror.named(str(error)),)
            raise
        mirror.push()
        print(mirror.named(printed.getvalue()), end="")

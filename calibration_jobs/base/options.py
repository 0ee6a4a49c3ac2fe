"""What the jobs share before their work starts: reading options, and the `public_job` decorator."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from threadpoolctl import threadpool_info, threadpool_limits

from ...models.base.arguments import Arguments, Result, check_types, checked_source
from ...models.base.errors import SettingsError
from ...models.base.machine import available_cpus
from ...models.bundle.manifest import Manifest
from ...models.images.preprocessing import read_preprocessing_file
from .progress import log, shown_in_notebook

PathLike = str | os.PathLike[str]
Settings = TypeVar("Settings", bound=BaseModel)


def public_job(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Check the arguments' types, keep within the CPU quota, and show the log in a notebook."""
    return check_types(_within_cpu_quota()(shown_in_notebook()(function)))


def parse_settings(kind: type[Settings], given: Mapping[str, Any]) -> Settings:
    """Settings from a command's options, of which None stands for the default."""
    try:
        return kind(**without_none(given))
    except ValidationError as error:
        errors = error.errors()
        name = str(errors[0]["loc"][0])
        rules = [each["msg"] for each in errors if each["loc"][0] == name]
        wanted = ", or ".join(rule.removeprefix("Input should be ") for rule in rules)
        message = f"{option_name(name)} is {given[name]!r}, and must be {wanted}."
        raise SettingsError(message) from None


def option_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def preprocessing_settings(
    given: Mapping[str, Any], file: PathLike | None, like: Manifest | None
) -> dict[str, Any]:
    """Options overrule the file, and the file takes the place of an earlier bundle's settings."""
    if file is not None:
        return read_preprocessing_file(Path(file)) | without_none(given)
    inherited = {} if like is None else like.preprocessing.model_dump()
    if given["size"] is not None:
        for tied_to_size in ("resize", "resize_to"):
            inherited.pop(tied_to_size, None)
    return without_none(inherited) | without_none(given)


def without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def head_name(manifest: Manifest, source: str | None) -> str:
    """The --source of a job, with a warning where it may be misspelt or forgotten."""
    name = checked_source(source)
    if manifest.heads and name not in manifest.heads:
        log.warning(
            "The bundle's own head answers, as %s. Those with a head are %s.",
            f"the source {name!r} has none" if name else "there is no --source",
            ", ".join(map(repr, list(manifest.heads)[:10])) + ", …" * (len(manifest.heads) > 10),
        )
    return name


@contextmanager
def _within_cpu_quota() -> Iterator[None]:
    """BLAS counts the machine's cores, and threads beyond a container's quota throttle them all.

    This never raises a count that the user has set lower, and puts each back at the end.
    """
    counts = [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]
    with threadpool_limits(min([available_cpus(), *counts]), user_api="blas"):
        yield

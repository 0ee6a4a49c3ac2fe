"""laplace-serve activate"""

from contextlib import suppress
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..models.base.errors import BundleError, SettingsError
from .model_folder import Fetch, opened
from .output import command_line, print_table

if TYPE_CHECKING:
    from ..models.bundle.repository import BundleFolder, ModelFolder


def activate(
    model: Annotated[Path, typer.Argument(help="A model's folder in a repository: ROOT/NAME.")],
    bundle: Annotated[
        str | None, typer.Argument(help="The folder or version that is to serve.")
    ] = None,
    previous: Annotated[
        bool, typer.Option("--previous", help="Roll back to the next older bundle.")
    ] = False,
    newest: Annotated[
        bool, typer.Option("--newest", help="Serve the newest bundle again, now and in future.")
    ] = False,
) -> None:
    """Choose which of a model's bundles serves. With no choice, list them."""
    if (bundle is not None) + previous + newest > 1:
        raise SettingsError("Give only one of a bundle, --previous and --newest.")
    with opened(model) as (folder, fetch):
        _activate(folder, bundle, previous, newest, fetch)


def _activate(model: Path, bundle: str | None, previous: bool, newest: bool, fetch: Fetch) -> None:
    from ..models.bundle.active_file import clear_active, folder_name, write_active
    from ..models.bundle.bundle import read_bundle
    from ..models.bundle.releasing import finish_promotion
    from ..models.bundle.repository import read_model_folder

    found = read_model_folder(model)
    _check_is_model(found)
    if newest or previous or bundle is not None:
        finish_promotion(model)
    if newest:
        clear_active(model)
        print(f"The newest whole bundle in {model} serves.")
    elif previous or bundle is not None:
        check_is_no_repository(found)
        if bundle is None:
            chosen = _previous(found, fetch)
        else:
            chosen = found.named(folder_name(bundle, model))[0]
        fetch(chosen.folder)
        read_bundle(chosen.folder)
        # A link to a bundle, such as `latest`, may later lead elsewhere.
        by_version = chosen.folder.is_symlink() and chosen.version
        write_active(model, by_version or chosen.folder.name)
        print(f"Activated {chosen.folder} (version {chosen.version}). Newer bundles wait until:")
        print(f"\n  {command_line('activate', model, '--newest')}")
        print(f"\nThis holds for servers of the repository {model.absolute().parent}.")
    else:
        _list(found, fetch)


def _check_is_model(found: "ModelFolder") -> None:
    from ..models.bundle.repository import read_repository

    folder = found.folder
    if not folder.is_dir():
        raise BundleError(f"There is no folder {folder}. Give a model's folder, ROOT/NAME.")
    if not found.bundles:
        models = [each.folder for each in read_repository(folder).values() if each.bundles]
        example = models[0] if models else "ROOT/NAME"
        raise BundleError(f"{folder} holds no bundle. Give a model's folder, such as {example}.")
    if [each.folder for each in found.bundles] == [folder]:
        command = command_line("activate", folder.absolute().parent, folder.absolute().name)
        raise BundleError(f"{folder} is one bundle. If it is a version of a model, run: {command}")


def check_is_no_repository(found: "ModelFolder") -> None:
    """ROOT/NAME and NAME/VERSION are laid out alike, so only the bundles can tell them apart."""
    from ..models.bundle.active_file import ACTIVE, find_active
    from ..models.bundle.bundle import read_manifest
    from ..models.bundle.repository import is_bundle, read_repository

    folder, manifests = found.folder, {}
    for stored in found.bundles:
        with suppress(BundleError):
            manifests[stored.folder.name] = read_manifest(stored.folder)
    names = {each.name for each in manifests.values()}
    if not manifests or find_active(folder) or names == {folder.absolute().name}:
        return
    classes = [set(each.classes) for each in manifests.values()]
    if any(
        each.bundles and not is_bundle(each.folder) for each in read_repository(folder).values()
    ):
        sign = "it holds a folder of versions"
    elif all(name == each.name for name, each in manifests.items()):
        sign = "each bundle's folder has its model's name"
    elif any(2 * len(a & b) < min(len(a), len(b)) for a, b in combinations(classes, 2)):
        sign = "its bundles have different classes"
    else:
        return
    raise BundleError(
        f"{folder} looks like a repository, since {sign}, and a server refuses one that has an "
        "`active` file. Give a model's folder, ROOT/NAME, or choose among models with "
        f"`serve --default-model`. If it is one model's, write the choice in {folder / ACTIVE}."
    )


def _previous(found: "ModelFolder", fetch: Fetch) -> "BundleFolder":
    # Even if it is damaged: a server that loaded it before then still serves it.
    current = found.choices()[0]
    older = [
        each
        for each in found.bundles[found.bundles.index(current) :]
        if each.version != current.version
    ]
    if whole := _first_whole(older, fetch):
        return whole
    raise BundleError(f"There is no whole bundle older than {current.folder} to roll back to.")


def _first_whole(bundles: "list[BundleFolder]", fetch: Fetch) -> "BundleFolder | None":
    from ..models.bundle.bundle import read_bundle

    for stored in bundles:
        fetch(stored.folder)
        try:
            read_bundle(stored.folder)
        except BundleError:
            continue
        return stored
    return None


def _list(found: "ModelFolder", fetch: Fetch) -> None:
    try:
        choices, fault = found.choices(), None
    except BundleError as error:
        choices, fault = [], error
    current = _first_whole(choices, fetch)
    passed_over = choices[: choices.index(current)] if current else choices
    states = dict.fromkeys(passed_over, "damaged or incomplete")
    if current:
        states[current] = (
            "serves, as the newest whole one" if found.active is None else "serves, as activated"
        )
    print_table(
        ["folder", "version", "created (UTC)", ""],
        [
            [
                each.folder.name,
                each.version or "?",
                f"{datetime.fromtimestamp(each.created, UTC):%Y-%m-%d %H:%M:%S}",
                states.get(each, ""),
            ]
            for each in found.bundles
        ],
    )
    if passed_over:
        print("\nA server that loaded a bundle before its damage serves it until it is replaced.")
    if on_trial := found.candidate:
        role = (
            f"a canary for {on_trial.share * 100:g}% of requests" if on_trial.share else "a shadow"
        )
        print(f"\nThe candidate {on_trial.version} is {role}.")
    if fault:
        raise fault

"""The commands that change which bundle serves: `release`, `promote`, `withdraw` and `activate`."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from ..models.base.errors import BundleError, LaplaceServeError, SettingsError
from ..models.io.stores import shown, url_of
from .output import command_line, print_table

if TYPE_CHECKING:
    from ..models.bundle.repository import BundleFolder, ModelFolder

_NOT_PROMOTED = 3  # the exit status
_FIGURES = {
    "ood_rate": "flagged",
    "review_rate": "sent to review",
    "mean_confidence": "mean confidence",
    "accuracy": "accuracy",
    "ece": "calibration error",
}
# Makes sure that a bundle's folder has its large files.
Fetch = Callable[[Path], None]


def release(
    bundle: Path, model_folder: Path, *, shadow: bool = False, canary: float | None = None
) -> None:
    """Try a bundle on live traffic, beside the version that serves.

    Arguments:
        bundle: Try this bundle as the model's candidate.

    Options:
        shadow: Let the candidate score live images, but answer none.
        canary SHARE: Let the candidate answer this share of requests, such as 0.1.
    """
    from ..models.bundle import repository

    if shadow == (canary is not None):
        raise SettingsError("Give one of --shadow and --canary SHARE.")
    if canary is not None and not 0 < canary < 1:
        raise SettingsError(
            f"--canary is {canary:g}. Give a share between 0 and 1, such as 0.1 for 10%."
        )
    with open_model(model_folder) as (folder, _):
        candidate = repository.release(bundle, folder, canary or 0)
    print(f"Version {candidate.version} is now {_role(candidate.share)}.")
    print("Its verdict takes 1,000 live images, unless its own labels vouch for it. Run one of:\n")
    print(f"  {command_line('promote', model_folder, '--server', 'http://localhost:8000')}")
    print(f"  {command_line('withdraw', model_folder)}")


def promote(model_folder: Path, *, server: str | None = None, force: bool = False) -> None:
    """Give all traffic to a model's candidate, if its verdict is `pass`.

    It returns once the --server has switched. With any other verdict nothing changes, and the exit
    status is 3. An API key is read from LAPLACE_SERVE_API_KEYS or LAPLACE_SERVE_API_KEY_FILE.

    Options:
        server URL: Ask this server, which has seen the traffic, for the verdict.
        force: Promote without asking for the verdict.
    """
    from .server import loads_soon

    with open_model(model_folder) as (folder, fetch):
        new = _promote(folder, server, force, fetch)
    # Only now has a change reached an object store.
    if server and new and not force and not loads_soon(server, model_folder, new, to_serve=True):
        print("\nThe server has not switched yet. It does when it next reads the folder.")


def _promote(model_folder: Path, server: str | None, force: bool, fetch: Fetch) -> str | None:
    """Gives the version that it has promoted."""
    from ..models.bundle import repository
    from .server import fetch_verdict

    if (candidate := repository.read_candidate(model_folder)) is None:
        if repository.finish_promotion(model_folder):
            print("The candidate already serves. What its promotion had left behind is removed.")
            return None
        raise BundleError(
            f"{model_folder} has no candidate: it was promoted or withdrawn, or never released. "
            "`laplace-serve activate` on that folder shows what serves."
        )
    # Then an earlier run got its verdict, and was cut off.
    earlier = repository.read_model_folder(model_folder).choices()[0].version
    serves_already = earlier == candidate.version
    if not (force or serves_already):
        if server is None:
            raise SettingsError("Give --server URL to ask for the verdict, or --force.")
        report = fetch_verdict(server, model_folder, candidate.version)
        _print_verdict(report)
        if report["verdict"] != "pass":
            print("\nNothing was changed. --force promotes it all the same.")
            raise typer.Exit(_NOT_PROMOTED)
    folder = repository.promote(model_folder, candidate, fetch)
    print(f"Version {candidate.version} now serves, from {folder}.")
    if earlier and not serves_already:
        print(f"To go back:\n\n  {command_line('activate', model_folder, earlier)}")
    if repository.find_active(model_folder):
        print("\nThe `active` file names it, so bundles that are dropped in later will wait.")
    return candidate.version


def _print_verdict(report: dict[str, Any]) -> None:
    if report.get("images"):
        sides = report["serving"], report["candidate"]
        rows = [
            [title, *("-" if side[key] is None else f"{side[key]:.1%}" for side in sides)]
            for key, title in _FIGURES.items()
        ]
        images = f"{report['images']} images, {report['labelled']} labelled"
        print_table(
            [images, f"serving {sides[0]['version']}", f"candidate {sides[1]['version']}"], rows
        )
        print()
    print(f"Verdict: {report['verdict']}")
    for sentence in (*report["reasons"], *report.get("notes", ())):
        print(f"- {sentence}")


def withdraw(model_folder: Path) -> None:
    """Remove a model's candidate. The serving version answers all requests again."""
    from ..models.bundle import repository

    with open_model(model_folder) as (folder, _):
        serves = repository.finish_promotion(folder)
        had_one = (folder / repository.CANDIDATE).exists()
        repository.withdraw(folder)
    place = shown(model_folder)
    if serves:  # Only now, since an error would keep the changes from a store.
        raise BundleError(
            f"The candidate of {place} already serves: its promotion was cut off at the end. "
            f"Choose another version from the list of `{command_line('activate', model_folder)}`."
        )
    print(f"The candidate of {place} is withdrawn." if had_one else f"{place} has no candidate.")


def activate(
    model_folder: Path, bundle: str | None = None, *, previous: bool = False, newest: bool = False
) -> None:
    """Choose which of a model's bundles serves. With no choice, list them.

    Arguments:
        bundle: Serve the bundle with this folder name or version.

    Options:
        previous: Roll back to the next older bundle.
        newest: Serve the newest bundle again, now and in future.
    """
    from ..models.bundle import repository
    from ..models.bundle.bundle import read_bundle

    if (choices := (bundle is not None) + previous + newest) > 1:
        raise SettingsError("Give only one of a bundle, --previous and --newest.")
    with open_model(model_folder, only_lists=not choices) as (model, fetch):
        found, place = repository.read_model_folder(model), model.absolute()
        if [each.folder for each in found.bundles] == [model]:
            command = command_line("activate", place.parent, place.name)
            raise BundleError(f"{model} is one bundle. If it is a model's version, run: {command}")
        if not choices:
            _print_bundles(found, fetch)
            return
        repository.finish_promotion(model)
        if newest:
            repository.clear_active(model)
            print(f"The newest whole bundle in {model} serves.")
            return
        if bundle is None:
            chosen = _previous(found, fetch)
        else:
            chosen = found.named(repository.folder_name(bundle, model))[0]
            fetch(chosen.folder)
            read_bundle(chosen.folder)
        # A link to a bundle, such as `latest`, may later lead elsewhere.
        by_version = chosen.folder.is_symlink() and chosen.version
        repository.write_active(model, by_version or chosen.folder.name)
        print(f"Activated {chosen.folder} (version {chosen.version}). Newer bundles wait until:")
        print(f"\n  {command_line('activate', model, '--newest')}")
        print(f"\nThis holds for servers of the repository {place.parent}.")


def _previous(found: "ModelFolder", fetch: Fetch) -> "BundleFolder":
    # Even if it is damaged: a server that loaded it before then still serves it.
    current = found.choices()[0]
    older = found.bundles[found.bundles.index(current) :]
    if whole := _first_whole([each for each in older if each.version != current.version], fetch):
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


def _print_bundles(found: "ModelFolder", fetch: Fetch) -> None:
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
    rows = []
    for each in found.bundles:
        created = f"{datetime.fromtimestamp(each.created, UTC):%Y-%m-%d %H:%M:%S}"
        rows.append([each.folder.name, each.version or "?", created, states.get(each, "")])
    print_table(["folder", "version", "created (UTC)", ""], rows)
    if passed_over:
        print("\nA server that loaded a bundle before its damage serves it until it is replaced.")
    if on_trial := found.candidate:
        print(f"\nThe candidate {on_trial.version} is {_role(on_trial.share)}.")
    if fault:
        raise fault


def _role(share: float) -> str:
    return f"a canary for {share * 100:g}% of requests" if share else "a shadow"


@contextmanager
def open_model(model: Path, *, only_lists: bool = False) -> Iterator[tuple[Path, Fetch]]:
    """A model's folder, or a copy of one in an object store, uploaded if the block succeeds."""
    from ..models.bundle.mirror import Mirror

    if not (url := url_of(model)):
        _check_is_model(model, only_lists)
        yield model, lambda _: None
        return
    with tempfile.TemporaryDirectory(prefix="laplace-serve-") as scratch:
        mirror, printed = Mirror(url, Path(scratch)), io.StringIO()
        mirror.refresh()
        try:
            _check_is_model(mirror.root, only_lists)
            with redirect_stdout(printed):  # Nothing is called done before it is in the store.
                yield mirror.root, mirror.fill
        except BaseException as error:
            print(mirror.named(printed.getvalue()), end="")
            if isinstance(error, LaplaceServeError):
                error.args = (mirror.named(str(error)),)
            raise
        mirror.push()
        print(mirror.named(printed.getvalue()), end="")


def _check_is_model(folder: Path, only_lists: bool) -> None:
    """ROOT/NAME and NAME/VERSION are laid out alike, so only the bundles can tell them apart."""
    from ..models.bundle import repository
    from ..models.bundle.bundle import read_manifest

    if not folder.is_dir():
        raise BundleError(f"There is no folder {folder}. Give a model's folder, ROOT/NAME.")
    bundles = repository.read_model_folder(folder).bundles
    models = [each.folder for each in repository.read_repository(folder).values() if each.bundles]
    if not bundles:
        raise BundleError(
            f"{folder} holds no bundle. Give a model's folder, such as "
            f"{models[0] if models else 'ROOT/NAME'}. A model's first bundle is copied there."
        )
    if only_lists:  # The rest is a guess, which is worth a refusal only before a change.
        return
    manifests = {each.folder: read_manifest(each.folder) for each in bundles if each.version}
    place, names = folder.absolute(), {each.name for each in manifests.values()}
    if folder in manifests and manifests[folder].name == place.parent.name != place.name:
        raise BundleError(
            f"{folder} is one version of a model. Give the model's folder, {place.parent}."
        )
    if repository.is_bundle(folder) or repository.find_active(folder) or names <= {place.name}:
        return
    classes = [set(each.classes) for each in manifests.values()]
    if not all(map(repository.is_bundle, models)):
        sign = "it holds a folder of versions"
    elif all(path.name == each.name for path, each in manifests.items()):
        sign = "each bundle's folder has its model's name"
    elif any(2 * len(a & b) < min(len(a), len(b)) for a, b in combinations(classes, 2)):
        sign = "its bundles have different classes"
    else:
        return
    raise BundleError(
        f"{folder} looks like a repository, since {sign}, and a server refuses one that has an "
        "`active` file. Give a model's folder, ROOT/NAME, or choose among models with "
        "`serve --default-model`. If it is one model's, write the choice in "
        f"{folder / repository.ACTIVE}."
    )

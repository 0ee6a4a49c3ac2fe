"""laplace-serve release, promote and withdraw"""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..models.base.errors import BundleError, SettingsError
from ..models.io.stores import shown
from .activate import check_is_no_repository
from .model_folder import Fetch, opened
from .output import command_line, print_table

_REFUSED = 3
_Model = Annotated[Path, typer.Argument(help="A model's folder in a repository: ROOT/NAME.")]
_FIGURES = {
    "ood_rate": "flagged",
    "review_rate": "sent to review",
    "mean_confidence": "mean confidence",
    "accuracy": "accuracy",
    "ece": "calibration error",
}


def release(
    bundle: Annotated[Path, typer.Argument(help="The new version.")],
    model_folder: _Model,
    shadow: Annotated[
        bool, typer.Option("--shadow", help="It scores live images, but answers none.")
    ] = False,
    canary: Annotated[
        float | None, typer.Option(help="It answers this share of requests, such as 0.1.")
    ] = None,
) -> None:
    """Try a bundle on live traffic, beside the version that serves."""
    from ..models.bundle import releasing

    if shadow == (canary is not None):
        raise SettingsError("Give one of --shadow and --canary SHARE.")
    if canary is not None and not 0 < canary < 1:
        raise SettingsError(
            f"--canary is {canary:g}. Give a share between 0 and 1, such as 0.1 for 10%."
        )
    with opened(model_folder) as (folder, _):
        check_is_model(folder)
        candidate = releasing.release(bundle, folder, canary or 0)
    role = f"a canary for {canary * 100:g}% of requests" if canary else "a shadow"
    print(f"Version {candidate.version} is now {role}.")
    print("Its verdict takes 1,000 live images, unless its own labels vouch for it. Run one of:\n")
    print(f"  {command_line('promote', model_folder, '--server', 'http://localhost:8000')}")
    print(f"  {command_line('withdraw', model_folder)}")


def promote(
    model_folder: _Model,
    server: Annotated[
        str | None, typer.Option(help="The URL of a server that has seen the traffic.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Whatever the verdict.")] = False,
) -> None:
    """Give all traffic to the candidate, if its verdict is `pass`. Otherwise exit with status 3.

    An API key is read from LAPLACE_SERVE_API_KEYS or LAPLACE_SERVE_API_KEY_FILE.
    """
    with opened(model_folder) as (folder, fetch):
        _promote(folder, server, force, fetch)


def _promote(model_folder: Path, server: str | None, force: bool, fetch: Fetch) -> None:
    from ..models.bundle import releasing
    from ..models.bundle.active_file import find_active
    from ..models.bundle.candidate import read_candidate
    from ..models.bundle.repository import read_model_folder
    from .server import fetch_verdict

    check_is_model(model_folder)
    if (candidate := read_candidate(model_folder)) is None:
        if releasing.finish_promotion(model_folder):
            print("The candidate already serves. What its promotion had left behind is removed.")
            return
        raise BundleError(
            f"{model_folder} has no candidate: it was promoted or withdrawn, or never released. "
            "`laplace-serve activate` on that folder shows what serves."
        )
    # Then an earlier run got its verdict, and was cut off.
    earlier = read_model_folder(model_folder).choices()[0].version
    serves_already = earlier == candidate.version
    if not (force or serves_already):
        if server is None:
            raise SettingsError("Give --server URL to ask for the verdict, or --force.")
        report = fetch_verdict(server, model_folder, candidate.version)
        _print_report(report)
        if report["verdict"] != "pass":
            print("\nNothing was changed. --force promotes it all the same.")
            raise typer.Exit(_REFUSED)
    folder = releasing.promote(model_folder, candidate, fetch)
    print(f"Version {candidate.version} now serves, from {folder}.")
    if earlier and not serves_already:
        print(f"To go back:\n\n  {command_line('activate', model_folder, earlier)}")
    if find_active(model_folder):
        print("\nThe `active` file names it, so bundles that are dropped in later will wait.")


def withdraw(model_folder: _Model) -> None:
    """Remove a model's candidate. The serving version answers all requests again."""
    from ..models.bundle import releasing
    from ..models.bundle.candidate import CANDIDATE

    with opened(model_folder) as (folder, _):
        check_is_model(folder)
        serves = releasing.finish_promotion(folder)
        had_one = (folder / CANDIDATE).exists()
        releasing.withdraw(folder)
    place = shown(model_folder)
    if serves:  # Only now, since an error would keep the changes from a store.
        raise BundleError(
            f"The candidate of {place} already serves: its promotion was cut off at the end. "
            f"Choose another version from the list of `{command_line('activate', model_folder)}`."
        )
    print(f"The candidate of {place} is withdrawn." if had_one else f"{place} has no candidate.")


def check_is_model(folder: Path) -> None:
    from ..models.bundle.bundle import read_manifest
    from ..models.bundle.repository import is_bundle, read_model_folder

    found = read_model_folder(folder)
    if not found.bundles:
        raise BundleError(
            f"{folder} holds no bundle, so there is no version to compare with. Give a model's "
            "folder, ROOT/NAME. A model's first bundle is simply copied there."
        )
    if not is_bundle(folder):
        return check_is_no_repository(found)
    place = folder.absolute()
    if read_manifest(folder).name == place.parent.name != place.name:
        raise BundleError(
            f"{folder} is one version of a model. Give the model's folder, {place.parent}."
        )
    return None


def _print_report(report: dict[str, Any]) -> None:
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

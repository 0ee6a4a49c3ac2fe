"""The commands that repair a bundle from labels: `update` and `recalibrate`."""

import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from .. import calibration_jobs
from ..models.base.errors import BundleError, DataError, SettingsError
from ..models.io.stores import shown
from .output import command_line, print_blocks
from .release import open_model

if TYPE_CHECKING:
    from ..calibration_jobs import Recalibration, Update
    from ..calibration_jobs.data.dataset import Dataset

log = logging.getLogger(__name__)


def update(
    bundle: Path,
    *,
    labels: Path | None = None,
    out: Path | None = None,
    server: str | None = None,
    source: str | None = None,
    new_class: list[str] | None = None,
    device: str = "auto",
) -> None:
    """Teach a bundle's last layer from a few labels, and calibrate it on them.

    The exit status is 0 whenever a bundle is written, even one that accepts nothing yet. An API key
    is read from LAPLACE_SERVE_API_KEYS or LAPLACE_SERVE_API_KEY_FILE.

    Arguments:
        bundle: Update this bundle, or with --server this model's folder, ROOT/NAME.

    Options:
        labels: Learn from these labelled images: a server's export, class folders, a CSV of path
            and label, or an .npz. All but an export are taken for a random sample of today's
            traffic. About 200 are enough.
        out: Write the new bundle to this folder. Keep it outside a served model's folder, where it
            would take all traffic at once.
        server URL: Take the labels from this server's store, and release the result as a shadow. It
            stands in for --labels and --out.
        source NAME: Change only the answers to this camera or client, which gets a head of its own.
            With '', change the bundle's own head, which answers every source that has none.
            [default: the sources that a server's labels are from, else '']
        new_class NAME: Teach a class that the model lacks. The option may be repeated.
    """
    if server is not None:
        if labels or out:
            raise SettingsError(
                "--server takes the labels from the server, and puts the result in the model's "
                f"folder. Leave out {'--labels' if labels else '--out'}, or leave out --server."
            )
        return _update_served(bundle, server, source, new_class or [], device)
    if not (labels and out):
        lack = "--out NEW" if labels else "--labels DATA" if out else "--labels DATA and --out NEW"
        raise SettingsError(
            f"Give {lack}. For a model that a server keeps labels of, give --server URL alone."
        )

    result = calibration_jobs.update(
        bundle, labels, out=out, source=source, new_classes=new_class or (), device=device
    )
    _print_update(result)
    return _print_next_step(result, out)


def _update_served(
    model: Path, server: str, source: str | None, new_classes: list[str], device: str
) -> None:
    """Only the last step changes the model's folder, so the command can always be run again."""
    from ..calibration_jobs.data.load import DownloadedExport
    from ..calibration_jobs.updating.labels import sources_to_update
    from ..models.base.arguments import checked_source
    from ..models.bundle import repository
    from ..models.bundle.bundle import read_manifest
    from .server import fetch_labels, loads_soon

    source = source and checked_source(source)
    with tempfile.TemporaryDirectory(prefix="laplace-serve-") as scratch:
        with open_model(model) as (folder, fetch), tempfile.TemporaryFile() as file:
            repository.finish_promotion(folder)
            old = read_manifest(bundle := repository.read_model_folder(folder).choices()[0].folder)
            address = fetch_labels(server, folder, old.version, source, file)
            labels = DownloadedExport(file, f"the store of {address}")
            sources = sources_to_update(labels, old, new_classes)
            repository.replaceable_candidate(folder, old, sources)
            fetch(bundle)
            drafts = Path(scratch, folder.resolve().name)  # A bundle goes by its model's folder.
            bundle, results = _update_each(bundle, labels, sources, drafts, device)
        # Read again, since somebody may have changed the folder meanwhile.
        with open_model(model) as (folder, _):
            found, new = repository.read_model_folder(folder), read_manifest(bundle).version
            if found.choices()[0].version != old.version:
                raise BundleError(f"Another version now serves in {folder}. Run the command again.")
            if any(each.version == new for each in found.bundles):
                raise DataError(
                    f"These labels make version {new} again, which is rolled back. Correct or add "
                    f"some. To serve it after all, run: {command_line('activate', model, new)}"
                )
            earlier = repository.replaceable_candidate(folder, old, sources)
            candidate = repository.release(bundle, folder, 0, replacing=earlier)
    for result in results:
        _print_update(result)
    if not loads_soon(server, model, candidate.version):
        log.warning(
            "%s has not loaded the new version yet. Check that it reads this folder.", address
        )
    place = f", in place of {earlier}" if earlier else ""
    print(f"\nVersion {candidate.version} is now a shadow{place}. To let it answer:\n")
    print(f"  {command_line('promote', model, '--server', address)}")


def _update_each(
    bundle: Path, labels: "Dataset", sources: dict[str, list[str]], scratch: Path, device: str
) -> tuple[Path, list["Update"]]:
    """Update the sources one after the other. Gives the last bundle, which has all new heads."""
    from ..calibration_jobs.updating.labels import TooFewLabelsError

    results = []
    for source, new in sources.items():
        out = scratch / str(len(results) % 2)  # Two folders take turns as input and output.
        try:
            results.append(
                calibration_jobs.update(
                    bundle, labels, out=out, source=source, new_classes=new, device=device
                )
            )
        except TooFewLabelsError as error:
            if len(sources) == 1:
                raise
            log.warning("The source %r is left as it is. %s", source, error)
        else:
            bundle = out
    if not results:
        raise DataError(
            "No source has enough labels of its own. Label more, or teach all sources together: "
            "give /v1/flagged.zip?kept_for=any&feedback=given as --labels."
        )
    return bundle, results


def recalibrate(
    bundle: Path, *, val: Path, out: Path, source: str | None = None, device: str = "auto"
) -> None:
    """Calibrate a bundle again on labelled images. Unlike `update`, it changes no label.

    Options:
        val: Calibrate on this labelled random sample of today's traffic: a server's export, class
            folders, a CSV of path and label, or an .npz.
        out: Write the new bundle to this folder. Keep it outside a served model's folder, where it
            would take all traffic at once.
        source NAME: Change only the answers to this camera or client, or with '' the bundle's own
            head. [default: the one source that an export is from, else '']
    """
    result = calibration_jobs.recalibrate(bundle, val, out=out, source=source, device=device)
    _print_result(result)
    _print_next_step(result, out)


def _print_next_step(result: "Recalibration", out: Path) -> None:
    manifest = result.manifest
    print(f"\nWrote {shown(out)} (model {manifest.name}, version {manifest.version}).")
    print("Put straight into a served model's folder, it would take all traffic. Try it first:")
    print(f"\n  {command_line('release', out, 'MODEL_FOLDER', '--shadow')}")


def _print_update(result: "Update") -> None:
    _print_result(result)
    if not result.learnt:
        print("\nThe labels show no gain, so the last layer was left alone and only recalibrated.")


def _print_result(result: "Recalibration") -> None:
    print_blocks(result.describe())
    if result.source:
        print(f"\nOnly the answers to the source {result.source!r} change.")
    if count := len(result.manifest.validation.warnings):
        print(f"\nRead the {count} warning(s) above. `inspect` shows them again.")

"""The `demo` command: what it prints of the demo's model, and the server that it leaves running."""

import shlex
import shutil
import threading
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..models.base.errors import LaplaceServeError
from .output import command_line, print_blocks, print_table

if TYPE_CHECKING:
    from ..calibration_jobs.demo import Demo
    from ..models import Failure, Prediction
    from ..models.predictor import Predictor

_GIVEN_LABELS, _AT_ONCE = 180, 20  # for each camera


def demo(
    *,
    out: Path = Path("laplace-demo"),
    host: str = "127.0.0.1",
    port: int = 8000,
    serve: bool = True,
    device: str = "auto",
) -> None:
    """Train a small ResNet on digits, fit it, stop and repair a changed camera, and serve.

    Options:
        out: Work in this folder. A second run reuses the model in it.
        host: Listen on this address.
        port: Listen on this port.
        serve: Leave the server running at the end.
    """
    from ..calibration_jobs.demo import prepare_demo
    from ..calibration_jobs.fitting.report import validation_report
    from ..models.predictor import Predictor

    made = prepare_demo(out, device)
    predictor = Predictor.load(made.bundle, device=device)
    print_blocks(validation_report(made.manifest))
    print()
    _print_examples(predictor, made)
    print("\nWhen the light fails, the estimate needs no labels to show it:\n")
    _print_streams(predictor, made)
    print("\nA camera is knocked askew:\n")
    _print_repair(predictor, Predictor.load(made.repaired, device=device), made)
    if serve:
        _serve(made, out, host, port, device)
    else:
        print(f"\nNext:\n\n  {command_line('serve', made.bundle)}")


def _print_examples(predictor: "Predictor", made: "Demo") -> None:
    rows = []
    for example in made.examples:
        result = predictor.predict(example)
        confidences = (f"{result[key]:.1%}" for key in ("map_confidence", "confidence"))
        flag, reasons = "yes" if result["ood"] else "no", ", ".join(result["ood_reasons"][:2])
        decision = result["decision"] or "-"
        rows.append([example.name, result["label"], *confidences, flag, decision, reasons])
    print_table(["image", "label", "softmax", "confidence", "flagged", "decision", "reasons"], rows)


def _print_streams(predictor: "Predictor", made: "Demo") -> None:
    from ..calibration_jobs.base.metrics import estimate_accuracy
    from ..models.head.accuracy import describe

    rows, estimator = [], made.manifest.accuracy_estimator
    for name, images in made.streams.items():
        results = [each for each in predictor.predict_batch(images) if "error" not in each]
        flagged = [each["ood_reasons"][0] for each in results if each["ood"]]
        # A few flags are the false ones that were asked for, and have no common cause.
        reason = Counter(flagged).most_common(1)[0][0] if len(flagged) > len(results) / 2 else ""
        predicted = [each["class_index"] for each in results]
        estimate = estimate_accuracy(estimator, [each["confidence"] for each in results], predicted)
        accuracy = (made.labels == predicted).mean()
        share, guess = f"{len(flagged) / len(results):.0%}", describe(estimate) if estimate else "-"
        rows.append([name, share, reason, guess, f"{accuracy:.0%}"])
    print_table(
        [f"{len(made.labels)} images", "flagged", "reason", "estimated accuracy", "true"], rows
    )


def _print_repair(old: "Predictor", new: "Predictor", made: "Demo") -> None:
    from ..calibration_jobs.demo import CAMERA, LABELS

    def wrong_of_accepted(results: list["Prediction"]) -> str:
        pairs = zip(results, made.labels, strict=False)
        wrong = [each["class_index"] != at for each, at in pairs if each["decision"] == "accept"]
        return f"{sum(wrong)} of {len(wrong)}"

    def answers(results: Iterable["Prediction | Failure"]) -> list["Prediction"]:
        return [each for each in results if "error" not in each]

    stages = [("upright", old, made.upright), ("askew", old, made.askew)]
    rows, stops, reasons = [], [], []
    for name, predictor, images in [*stages, ("askew, updated", new, made.askew)]:
        guarded = answers(predictor.predict_batch(images, source=CAMERA))
        unguarded = answers(predictor.for_source(CAMERA).stream((None, x) for x in images))
        right = made.labels[: len(guarded)] == [each["class_index"] for each in guarded]
        counts = map(wrong_of_accepted, (unguarded, guarded))
        rows.append([name, str(len(images)), f"{right.mean():.0%}", *counts])
        if "source_changed" in (reasons := [each["review_reason"] for each in guarded]):
            count = reasons.index("source_changed") + 1
            stops.append(f"After {count} {name} images, the guard stops accepting from it.")
    header = ["camera", "images", "accuracy", "wrong of accepted: no guard", "with the guard"]
    print_table(header, rows)
    print("", *stops, sep="\n")
    print(f"`update` then learns from {LABELS} other images of it, and changes no other camera:")
    labelled = made.repaired.with_name("labelled.npz")
    options = ("--labels", labelled, "--source", CAMERA, "--out", made.repaired)
    print(f"\n  {command_line('update', made.bundle, *options)}")
    if "source_changed" not in reasons:
        print("\nWith that head, the camera is trusted again.")


def _serve(made: "Demo", out: Path, host: str, port: int, device: str) -> None:
    from ..service.base.settings import load_settings
    from ..service.server.run import run

    # A copy, so that `promote` leaves the fitted bundle where it is.
    if not (model := out / "models" / made.manifest.name).exists():
        shutil.copytree(made.bundle, draft := out / "copying", dirs_exist_ok=True)
        model.parent.mkdir(exist_ok=True)
        draft.rename(model)
    kept = {"flagged_dir": out / "store", "state_dir": out / "state", "sample_rate": 1}
    settings = load_settings(
        bundle=model.parent, host=host, port=port, device=device, access_log=False, **kept
    )

    def when_ready(url: str) -> None:
        try:
            _send_cameras(made, url, next(iter(settings.accepted_keys), None))
        except LaplaceServeError as error:
            print(f"\nThe cameras' images could not be sent. {error}")
        print(f"\nReady at {url} (Ctrl-C stops it). See what two cameras need:\n\n  {url}/overview")
        upload = shlex.quote(f"file=@{made.examples[-1].absolute()}")
        print(f"\nOr from another terminal:\n\n  curl -F {upload} {url}/v1/predict\n", flush=True)

    run(
        settings,
        lambda url, *_: threading.Thread(target=when_ready, args=[url], daemon=True).start(),
    )


def _send_cameras(made: "Demo", url: str, api_key: str | None) -> None:
    """An upright camera and the askew one, with so many true labels that few are left to give."""
    from ..calibration_jobs.demo import CAMERA
    from ..client import Client

    print("\nSending the images of two cameras, and some of their labels.", flush=True)
    for source, images in {"dock": made.streams["digits"], CAMERA: made.askew}.items():
        with Client(url, api_key, source=source) as client:
            is_first_run = not client.stored_images(limit=1)
            results = client.predict_batch(images)
            if not is_first_run:
                continue
            pairs = zip(results, made.labels, strict=True)
            truth = {each["id"]: label for each, label in pairs if "error" not in each}
            for _ in range(_GIVEN_LABELS // _AT_ONCE):
                for image in client.next_images("demo", _AT_ONCE, kept_for="sample"):
                    client.feedback(image["id"], class_index=truth[image["id"]], labeller="demo")

"""What an evaluation tells the user: a summary and warnings in plain words, and one HTML page.

All comes from metrics.json, but for the small pictures. The page needs no network and no scripts.
"""

import base64
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image

from ...models.base.backbone import Floats, Ints
from ...models.head.accuracy import FEWEST_IMAGES, describe
from ...models.head.guard import describe_stops
from ...models.images.reasons import reason_names
from ...models.predictor import Predictor
from ..base.charts import Axis, Series, Style, chart, share_axis, steps
from .baseline import verdict_cells, verdict_sentences
from .gates import as_typed
from .measures import Section
from .records import FAR_AWAY, Run, ScoredSet, read_again

TITLES = {"map": "MAP", "temperature": "Temperature scaling", "bundle": "Bundle"}
# style.css gives each colour a light and a dark value.
_STYLES = {
    "map": Style("var(--map)", "7 3"),
    "temperature": Style("var(--temperature)", "2 3"),
    "bundle": Style("var(--bundle)"),
}
# A bin of a few images is noise, and would draw the eye.
_MIN_IN_BIN = 10

_ROW = 8
_LONGEST_SIDE = 112

_MAX_NAMED_CLASSES = 5


def summarise(metrics: Section, validation_accuracy: float) -> list[str]:
    lead = verdict_sentences(metrics["baseline"]) if metrics["baseline"] else []
    sentences = (
        _confidence_sentence(metrics),
        _estimate_sentence(validation_accuracy, metrics),
        _decision_sentence(metrics),
        _flag_sentence(metrics),
        _sets_sentence(metrics),
        _detection_sentence(metrics),
        _far_away_sentence(metrics),
        _baseline_sentence(metrics),
    )
    return [*lead, *filter(None, sentences)]


def data_warnings(metrics: Section) -> Iterator[str]:
    """What this data shows to be wrong, or makes the figures less sure."""
    decision, verdicts = metrics["decision"], _promise_verdicts(metrics)
    yield from describe_stops(metrics["stops"], decides=bool(decision))
    if decision and not decision["accepted"]["count"]:
        yield (
            "No image is accepted: all would go to review, as changed, flagged or not confident "
            "enough. If this is normal traffic, fit again with validation images like it, or "
            "with a larger --max-error."
        )
    if verdicts.get("errors") == "broken":
        yield (
            "Accepted images are wrong clearly more often than promised. The promise holds only "
            "for images like the validation set: check these labels, and if this is normal "
            "traffic, fit again with validation images like it."
        )
    estimate, data = metrics["estimated_accuracy"], metrics["data"]
    # The estimate is of all images, and those that were given labels may be no fair sample.
    if estimate and data["labelled"] == data["images"]:
        low, high = metrics["methods"]["bundle"]["accuracy"]["interval"]
        if estimate["high"] < low or high < estimate["low"]:
            yield (
                "The accuracy estimated without labels is clearly too "
                f"{'high' if high < estimate['low'] else 'low'} on this data. On traffic like it, "
                "measure accuracy from labels."
            )
    if verdicts["flag"] == "broken":
        yield (
            "The flag fires clearly more often than promised, so this data differs from the "
            "validation set. If it is normal traffic, fit again with validation images like it."
        )
    if verdicts["sets"] == "broken":
        yield "Prediction sets hold the true class less often than promised."
    rate, rows = 3 * metrics["flag"]["promised"], metrics["classes"]
    if names := [c["class"] for c in rows if c["overflagged"] and c["flagged"]["value"] > rate]:
        named, rest = ", ".join(names[:_MAX_NAMED_CLASSES]), len(names[_MAX_NAMED_CLASSES:])
        more = f" and {rest} more" if rest else ""
        yield f"Flagged at over three times the promised rate: {named}{more}."
    for source in (data, *metrics["ood"].values()):
        if skipped := source["skipped"]:
            count = _counted(len(skipped), "unreadable image")
            yield f"Skipped {count} of {source['path']}, such as {skipped[0]['input']}."
    if 0 < data["labelled"] < 200:
        few = _counted(data["labelled"], "image has a label", "images have labels")
        yield f"Only {few}. Read the intervals, not the values."


def commonest_reason(counts: dict[str, int]) -> str:
    """In plain words; empty if no image was flagged."""
    reason = max(counts, key=counts.__getitem__)
    return reason.replace("_", " ") if counts[reason] else ""


def galleries(predictor: Predictor, run: Run) -> list[tuple[str, list[Section]]]:
    order = np.argsort(run.data.records.ood_score, kind="stable")
    chosen = [
        ("Most unusual in the data", run.data, order[::-1][: 2 * _ROW]),
        ("Least unusual in the data", run.data, order[:_ROW]),
    ]
    for name, scored in run.ood.items():
        rows = np.argsort(scored.records.ood_score, kind="stable")[:_ROW]
        chosen.append((f"Hardest to catch in {name}", scored, rows))
    return [(title, _thumbnails(predictor, scored, rows)) for title, scored, rows in chosen]


def render_report(metrics: Section, galleries: list[tuple[str, list[Section]]]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shown": format, "setting": _setting, "counted": _counted}
    environment.filters |= {"as_typed": as_typed, "cells": verdict_cells}
    environment.globals["promised"] = _promise_verdicts(metrics)
    page = environment.get_template("report.html")
    charts = (_histogram, _reliability, _risk_coverage, _scale)
    figures = {each.__name__.removeprefix("_"): each for each in charts}
    return page.render(metrics, galleries=galleries, figures=figures, titles=TITLES)


def _reliability(methods: Section) -> Markup:
    series = [Series("", Style("var(--muted)"), [(0, 0), (1, 1)])]
    for method, figures in methods.items():
        total = sum(each["images"] for each in figures["reliability"])
        fewest = min(_MIN_IN_BIN, total / 100)
        bins = [each for each in figures["reliability"] if each["images"] >= fewest]
        points = [(each["confidence"], each["accuracy"]) for each in bins]
        radii = [1.8 + 5 * math.sqrt(each["images"] / total) for each in bins]
        series.append(Series(TITLES[method], _STYLES[method], points, radii))
    return chart("Reliability diagram", share_axis("Confidence"), share_axis("Accuracy"), series)


def _risk_coverage(methods: Section) -> Markup:
    series = []
    for method, figures in methods.items():
        curve = figures["risk_coverage"]
        points = list(zip(curve["coverage"], curve["risk"], strict=True))
        series.append(Series(TITLES[method], _STYLES[method], points))
    highest = max(risk for each in series for _, risk in each.points)
    x = share_axis("Share of images kept, most confident first")
    return chart("Risk against coverage", x, share_axis("Errors among them", highest), series)


def _scale(points: list[Section]) -> Markup:
    radii = [2.5] * len(points)
    series = [
        Series(TITLES[method], style, [(p["scale"], p[method]) for p in points], radii)
        for method, style in _STYLES.items()
    ]
    x = Axis("Input scale δ", 1, 10_000, [10**power for power in range(5)], ",", math.log)
    return chart("Confidence against input scale", x, share_axis("Mean confidence"), series)


def _histogram(counts: Section) -> Markup:
    edges = counts["edges"]
    series = []
    for key, name, method in (("data", "Data", "bundle"), ("ood", "This set", "map")):
        total = sum(counts[key])
        outline = steps(edges, [count / total for count in counts[key]])
        series.append(Series(name, _STYLES[method], outline, filled=True))
    highest = max(height for each in series for _, height in each.points)
    ticks = _score_ticks(edges[0], edges[-1])
    x = Axis("Score (higher is more unusual)", edges[0], edges[-1], ticks, "g", math.asinh)
    return chart("Score histograms", x, share_axis("Share of images", highest), series, (320, 220))


def _score_ticks(low: float, high: float) -> list[float]:
    """Round values that stand well apart on an asinh axis."""
    room = 6.5 if high < 10_000 else 4.5  # for this many labels, which grow with the scores
    gap = (math.asinh(high) - math.asinh(low)) / room
    sizes = [digit * 10.0**power for digit in (1, 3, 2, 5) for power in range(39)]
    ticks: list[float] = []
    for tick in (0.0, *sizes, *(-size for size in sizes)):
        apart = all(abs(math.asinh(tick) - math.asinh(other)) >= gap for other in ticks)
        if low <= tick <= high and apart:
            ticks.append(tick)
    return ticks


def _thumbnails(predictor: Predictor, scored: ScoredSet, rows: Ints) -> list[Section]:
    records, preprocessing = scored.records.select(rows), predictor.preprocessing
    pictures = read_again(scored.dataset, records.position, preprocessing)
    if preprocessing.channels == "bgr":
        pictures = pictures[:, ::-1]
    wrong = (records.label >= 0) & (records.label != records.predicted)
    return [
        {
            "source": _data_url(picture),
            "name": scored.dataset.names[int(records.position[row])],
            "label": predictor.classes[int(records.predicted[row])],
            "truth": predictor.classes[int(records.label[row])] if wrong[row] else None,
            "confidence": records.confidence[row, -1],
            "p_value": records.p_value[row],
            "flagged": records.flagged[row],
            "reasons": reason_names(records.reason_strengths[row]),
            "signal": predictor.head.flag.names[int(records.strongest_signal[row])],
            "accepted": records.accepted[row],
        }
        for row, picture in enumerate(pictures)
    ]


def _data_url(planes: Floats) -> str:
    pixels = (planes.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)
    image = Image.fromarray(pixels[..., 0] if len(planes) == 1 else pixels)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def _setting(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.4g}"
    return "–" if value is None else str(value)


def _promise_verdicts(metrics: Section) -> dict[str, str]:
    """For each promise that the bundle makes: kept, within_noise, broken or not_checked."""
    decision, flag, sets = metrics["decision"], metrics["flag"], metrics["sets"]
    errors = decision and {"errors": _promise_verdict(decision["errors"], decision["promised"])}
    return (errors or {}) | {
        # The promise is itself uncertain, as it rests on one validation set.
        "flag": _promise_verdict(flag["rate"], flag["promised_interval"][1]),
        "sets": _promise_verdict(sets["coverage"], sets["promised"], sign=-1),
    }


def _promise_verdict(share: Section | None, limit: float, sign: int = 1) -> str:
    """`limit` is the most that was promised, or with a `sign` of -1 the least."""
    if not share:
        return "not_checked"
    if all(sign * (end - limit) > 0 for end in share["interval"]):
        return "broken"
    return "within_noise" if sign * (share["value"] - limit) > 0 else "kept"


def _confidence_sentence(metrics: Section) -> str:
    if not metrics["methods"]:
        return "The data has no labels, so accuracy, calibration and set coverage are not measured."
    plain, scaled, bundle = metrics["methods"].values()
    return (
        f"The network is right on {bundle['accuracy']['value']:.1%} of "
        f"{metrics['data']['labelled']:,} labelled images. On its own it claims "
        f"{plain['mean_confidence']['value']:.1%}; the bundle claims "
        f"{bundle['mean_confidence']['value']:.1%}. The calibration error (ECE) is "
        f"{bundle['ece']['value']:.3f}, against {plain['ece']['value']:.3f} for the network alone "
        f"and {scaled['ece']['value']:.3f} for temperature scaling."
    )


def _estimate_sentence(validation_accuracy: float, metrics: Section) -> str | None:
    if not (estimate := metrics["estimated_accuracy"]):
        too_few = metrics["data"]["images"] < FEWEST_IMAGES
        if too_few and metrics["bundle"]["settings"]["shift_aware"]:
            return f"Estimating accuracy without labels takes {FEWEST_IMAGES} images or more."
        return None
    methods = metrics["methods"]
    truth = f"; the labels give {methods['bundle']['accuracy']['value']:.1%}" if methods else ""
    return (
        f"From confidence alone, accuracy is estimated at {describe(estimate)}{truth}. "
        f"On the validation set it was {validation_accuracy:.0%}."
    )


def _decision_sentence(metrics: Section) -> str | None:
    if not (decision := metrics["decision"]):
        return None
    accepted = f"The bundle accepts {decision['accepted']['value']:.1%} of this data"
    promise = f"at most {100 * decision['promised']:g}%"
    if not (errors := decision["errors"]):
        return (
            f"{accepted}. No accepted image has a label, so the promise that {promise} of them "
            "are wrong is not checked."
        )
    low, high = errors["interval"]
    return (
        f"{accepted}. Of {decision['labelled']:,} accepted images with labels, "
        f"{errors['value']:.1%} are wrong (95% interval {low:.1%} to {high:.1%}), where {promise} "
        "was promised."
    )


def _flag_sentence(metrics: Section) -> str:
    flag = metrics["flag"]
    low, high = flag["rate"]["interval"]
    reason = commonest_reason(flag["reasons"])
    why = f" Its commonest reason is “{reason}”." if reason else ""
    return (
        f"The flag fires on {flag['rate']['value']:.1%} of this data (95% interval {low:.1%} to "
        f"{high:.1%}), where {100 * flag['promised']:g}% was promised.{why}"
    )


def _sets_sentence(metrics: Section) -> str | None:
    sets = metrics["sets"]
    return sets["coverage"] and (
        f"Prediction sets hold the true class {sets['coverage']['value']:.1%} of the time, where "
        f"at least {100 * sets['promised']:g}% was promised, with {sets['mean_size']:.2f} classes "
        "on average."
    )


def _detection_sentence(metrics: Section) -> str:
    sets = metrics["ood"] or metrics["built_in"]
    caught = [f"{s['flagged']['value']:.0%} of {name}" for name, s in sets.items() if s["images"]]
    lack = "" if metrics["ood"] else " No real unusual images were given; they may be harder."
    accepted = [
        f"{s['accepted']['value']:.1%} of {name}"
        for name, s in metrics["ood"].items()
        if s["accepted"]
    ]
    slipped = f" The bundle accepts {', '.join(accepted)}." if accepted else ""
    return f"Of unusual images, the flag catches {', '.join(caught) or 'none'}.{slipped}{lack}"


def _far_away_sentence(metrics: Section) -> str | None:
    methods = metrics["built_in"][FAR_AWAY]["methods"]
    return methods and (
        f"Far from any image (noise × 2000) the network is {methods['map']['mmc']:.0%} confident, "
        f"temperature scaling {methods['temperature']['mmc']:.0%}, and the bundle "
        f"{methods['bundle']['mmc']:.0%}."
    )


def _baseline_sentence(metrics: Section) -> str | None:
    if not (changes := metrics["baseline"]):
        return None
    old, labels, flags = changes["bundle"], changes["labels"], changes["flags"]
    outcome = f" ({labels['now_right']:,} now right, {labels['now_wrong']:,} now wrong)"
    decided = ""
    if decisions := changes["decisions"]:
        decided = (
            f" {decisions['now_accepted']:,} are newly accepted and "
            f"{decisions['now_reviewed']:,} newly go to review."
        )
    return (
        f"Since {old['name']} {old['version']}, {labels['changed']:,} of {changes['images']:,} "
        f"labels changed{outcome if changes['labelled'] and labels['changed'] else ''}; "
        f"{flags['raised']:,} images are newly flagged and {flags['cleared']:,} no longer are."
        f"{decided}"
    )

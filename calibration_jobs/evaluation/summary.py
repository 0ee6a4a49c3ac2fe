"""The findings in plain words, for a reader who will not study the charts."""

from functools import partial

from ...models.head.accuracy import FEWEST_IMAGES, describe
from ..base.metrics import describe_stops
from .baseline import verdict_sentences
from .measures import Section
from .records import FAR_AWAY

_NAMED = 5


def summarise(metrics: Section, validation_accuracy: float) -> list[str]:
    estimate = partial(_estimate, validation_accuracy)
    parts = (_confidence, estimate, _decision, _flag, _sets, _detection, _far_away, _baseline)
    lead = verdict_sentences(metrics["baseline"]) if metrics["baseline"] else []
    return lead + [sentence for part in parts if (sentence := part(metrics))]


def promise_verdicts(metrics: Section) -> dict[str, str]:
    """For each promise that the bundle makes: kept, within_noise, broken or not_checked."""
    decision, flag, sets = metrics["decision"], metrics["flag"], metrics["sets"]
    verdicts = {"errors": _verdict(decision["errors"], decision["promised"])} if decision else {}
    return verdicts | {
        # The promise is itself uncertain, as it rests on one validation set.
        "flag": _verdict(flag["rate"], flag["promised_interval"][1]),
        "sets": _verdict(sets["coverage"], sets["promised"], sign=-1),
    }


def _verdict(share: Section | None, limit: float, sign: int = 1) -> str:
    """`limit` is the most that was promised, or with a `sign` of -1 the least."""
    if not share:
        return "not_checked"
    if all(sign * (end - limit) > 0 for end in share["interval"]):
        return "broken"
    return "within_noise" if sign * (share["value"] - limit) > 0 else "kept"


def data_warnings(metrics: Section) -> list[str]:
    """What this data shows to be wrong, or makes the figures less sure."""
    found = describe_stops(metrics["stops"], decides=bool(metrics["decision"]))
    found += filter(None, (_broken_decision(metrics), _missed_estimate(metrics)))
    flag, verdicts = metrics["flag"], promise_verdicts(metrics)
    if verdicts["flag"] == "broken":
        found.append(
            "The flag fires clearly more often than promised, so this data differs from the "
            "validation set. If it is normal traffic, fit again with validation images like it."
        )
    if verdicts["sets"] == "broken":
        found.append("Prediction sets hold the true class less often than promised.")
    rate = 3 * flag["promised"]
    overflagged = [
        c for c in metrics["classes"] if c["overflagged"] and c["flagged"]["value"] > rate
    ]
    if overflagged:
        names = ", ".join(row["class"] for row in overflagged[:_NAMED])
        more = f" and {len(overflagged) - _NAMED} more" if len(overflagged) > _NAMED else ""
        found.append(f"Flagged at over three times the promised rate: {names}{more}.")
    for source in (metrics["data"], *metrics["ood"].values()):
        if skipped := source["skipped"]:
            images = "image" if len(skipped) == 1 else "images"
            found.append(
                f"Skipped {len(skipped):,} unreadable {images} of {source['path']}, "
                f"such as {skipped[0]['input']}."
            )
    if 0 < (labelled := metrics["data"]["labelled"]) < 200:
        few = "1 image has a label" if labelled == 1 else f"{labelled} images have labels"
        found.append(f"Only {few}. Read the intervals, not the values.")
    return found


def commonest_reason(counts: dict[str, int]) -> str:
    """In plain words; empty if no image was flagged."""
    reason = max(counts, key=counts.__getitem__)
    return reason.replace("_", " ") if counts[reason] else ""


def _broken_decision(metrics: Section) -> str | None:
    if not (decision := metrics["decision"]):
        return None
    if not decision["accepted"]["count"]:
        return (
            "No image is accepted: all would go to review, as changed, flagged or not confident "
            "enough. If this is normal traffic, fit again with validation images like it, or "
            "with a larger --max-error."
        )
    if promise_verdicts(metrics)["errors"] == "broken":
        return (
            "Accepted images are wrong clearly more often than promised. The promise holds only "
            "for images like the validation set: check these labels, and if this is normal "
            "traffic, fit again with validation images like it."
        )
    return None


def _missed_estimate(metrics: Section) -> str | None:
    estimate, data = metrics["estimated_accuracy"], metrics["data"]
    # The estimate is of all images, and those that were given labels may be no fair sample.
    if not estimate or data["labelled"] < data["images"]:
        return None
    low, high = metrics["methods"]["bundle"]["accuracy"]["interval"]
    if low <= estimate["high"] and estimate["low"] <= high:
        return None
    return (
        f"The accuracy estimated without labels is clearly too "
        f"{'high' if estimate['low'] > high else 'low'} on this data. On traffic like it, "
        "measure accuracy from labels."
    )


def _confidence(metrics: Section) -> str:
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


def _estimate(usual: float, metrics: Section) -> str | None:
    if not (estimate := metrics["estimated_accuracy"]):
        too_few = metrics["data"]["images"] < FEWEST_IMAGES
        if too_few and metrics["bundle"]["settings"]["shift_aware"]:
            return f"Estimating accuracy without labels takes {FEWEST_IMAGES} images or more."
        return None
    methods = metrics["methods"]
    truth = f"; the labels give {methods['bundle']['accuracy']['value']:.1%}" if methods else ""
    return (
        f"From confidence alone, accuracy is estimated at {describe(estimate)}{truth}. "
        f"On the validation set it was {usual:.0%}."
    )


def _decision(metrics: Section) -> str | None:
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


def _flag(metrics: Section) -> str:
    flag = metrics["flag"]
    low, high = flag["rate"]["interval"]
    reason = commonest_reason(flag["reasons"])
    why = f" Its commonest reason is “{reason}”." if reason else ""
    return (
        f"The flag fires on {flag['rate']['value']:.1%} of this data (95% interval {low:.1%} to "
        f"{high:.1%}), where {100 * flag['promised']:g}% was promised.{why}"
    )


def _sets(metrics: Section) -> str | None:
    sets = metrics["sets"]
    return sets["coverage"] and (
        f"Prediction sets hold the true class {sets['coverage']['value']:.1%} of the time, where "
        f"at least {100 * sets['promised']:g}% was promised, with {sets['mean_size']:.2f} classes "
        "on average."
    )


def _detection(metrics: Section) -> str:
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


def _far_away(metrics: Section) -> str | None:
    methods = metrics["built_in"][FAR_AWAY]["methods"]
    return methods and (
        f"Far from any image (noise × 2000) the network is {methods['map']['mmc']:.0%} confident, "
        f"temperature scaling {methods['temperature']['mmc']:.0%}, and the bundle "
        f"{methods['bundle']['mmc']:.0%}."
    )


def _baseline(metrics: Section) -> str | None:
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

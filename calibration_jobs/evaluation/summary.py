"""The findings in plain words, for a reader who will not study the charts."""

from .sections import Section
from .synthetic import FAR_AWAY

_NAMED = 5


def summarise(metrics: Section) -> list[str]:
    parts = (_confidence, _flag, _sets, _detection, _far_away, _baseline)
    return [sentence for part in parts if (sentence := part(metrics))]


def cautions(metrics: Section) -> list[str]:
    """What this data shows to be wrong, or makes the figures less sure."""
    found = []
    flag, sets = metrics["flag"], metrics["sets"]
    # The promise is itself uncertain, as it rests on one validation set.
    if flag["rate"]["interval"][0] > flag["promised_interval"][1]:
        found.append(
            "The flag fires clearly more often than promised, so this data differs from the "
            "validation set. If it is normal traffic, fit again with validation images like it."
        )
    if sets["coverage"] and sets["coverage"]["interval"][1] < sets["promised"]:
        found.append("Prediction sets hold the true class less often than promised.")
    rate = 3 * flag["promised"]
    eager = [c for c in metrics["classes"] if c["overflagged"] and c["flagged"]["value"] > rate]
    if eager:
        names = ", ".join(row["class"] for row in eager[:_NAMED])
        more = f" and {len(eager) - _NAMED} more" if len(eager) > _NAMED else ""
        found.append(f"Flagged at over three times the promised rate: {names}{more}.")
    for source in (metrics["data"], *metrics["ood"].values()):
        if skipped := source["skipped"]:
            found.append(
                f"Skipped {len(skipped):,} unreadable image(s) of {source['path']}, "
                f"such as {skipped[0]['input']}."
            )
    if 0 < (labelled := metrics["data"]["labelled"]) < 200:
        found.append(f"Only {labelled} images have labels. Read the intervals, not the values.")
    return found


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


def _flag(metrics: Section) -> str:
    flag = metrics["flag"]
    low, high = flag["rate"]["interval"]
    return (
        f"The flag fires on {flag['rate']['value']:.1%} of this data (95% interval {low:.1%} to "
        f"{high:.1%}), where {100 * flag['promised']:g}% was promised."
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
    return f"Of unusual images, the flag catches {', '.join(caught) or 'none'}.{lack}"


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
    return (
        f"Since {old['name']} {old['version']}, {labels['changed']:,} of {changes['images']:,} "
        f"labels changed{outcome if changes['labelled'] and labels['changed'] else ''}; "
        f"{flags['raised']:,} images are newly flagged and {flags['cleared']:,} no longer are."
    )

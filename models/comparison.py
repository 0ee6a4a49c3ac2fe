"""Whether one version is worse than another. `evaluate`, `update` and the server all ask here.

1. Each figure is a mean of one term an image, so one paired test serves them all (`Difference`).
2. Equally good versions differ by the draw of the test images, and also by that of their validation
   images, which moves every threshold. `judge` allows for both, and for the number of figures.
3. `compare` does so for two versions' answers: in all, for each source and for each class.
   `judge_trial` applies that to the out-of-fold answers that `update` stores with a head.

McNemar (1947), Note on the sampling error of the difference between correlated proportions or
percentages. DeLong et al. (1988), Comparing the areas under two or more correlated receiver
operating characteristic curves. Tarone (1990), A modified Bonferroni method for discrete data.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import bdtrc, ndtri

from .base.backbone import Bools, Floats, Ints
from .bundle.manifest import Manifest
from .head.update import Trial

ECE_BINS = 15

Verdict = Literal["worse", "better", "within_noise"]
VERDICTS: tuple[Verdict, ...] = ("worse", "better", "within_noise")
WORSE, BETTER, WITHIN_NOISE = VERDICTS

# That any figure of an equally good version is called worse: of the whole, and of its parts.
_RISKS = {"whole": 0.05, "source": 0.01, "class": 0.01}
# A fit on fewer images is noisier still, but that must not excuse a bad bundle.
_MIN_VALIDATION_IMAGES = 200

NO_CLASS, UNLABELLED = -1, -2
_OVER_BUDGET_BY_CHANCE = 0.1

_MIXED_UP_RISK = 0.01  # that right labels are taken for mixed up
_MIN_KAPPA = 0.2
# An accuracy that falls by more, on images that look the same, has more likely met wrong labels.
_MAX_UNSEEN_LOSS = 0.25


class Figure(NamedTuple):
    title: str  # {} stands for an unusual set or a class
    format: str
    higher_is_better: bool
    # At a value of the figure: its standard deviation over fits on n validation images, times √n.
    # None for a share that no calibration moves, which gets McNemar's exact test.
    spread: Callable[[float], float] | None
    least_noise: float = 0.005


def _binomial(times: float) -> Callable[[float], float]:
    # `abs` extends it to set sizes, which are at least 1 and steady there.
    return lambda value: times * math.sqrt(abs(value * (1 - value)))


def _loss_spread(value: float) -> float:
    # Rounding can take a perfect bundle's loss just below 0.
    return 0.2 * math.sqrt(abs(value))


# The most important first. A threshold is a quantile of the validation set, so the false-flag rate
# and the coverage are binomial. The other spreads are rules of thumb: see docs/evaluate.md.
FIGURES = {
    "has_class": Figure("the class {}", ".0f", True, None),
    "decides": Figure("the decision to accept or review", ".0f", True, None),
    "accuracy": Figure("accuracy", ".1%", True, None, least_noise=0),
    "flagged": Figure("detection of {}", ".1%", True, _binomial(2)),
    "recall": Figure("accuracy on {}", ".1%", True, None, least_noise=0.05),
    "false_flag_rate": Figure("false-flag rate", ".1%", False, _binomial(1)),
    "ece": Figure("ECE", ".3f", False, lambda _: 0.15),
    "nll": Figure("NLL", ".3f", False, _loss_spread),
    "brier": Figure("Brier score", ".3f", False, _loss_spread),
    "confidence_brier": Figure("Brier score of the confidence", ".3f", False, _loss_spread),
    "accepted_errors": Figure("error rate of accepted images", ".1%", False, _binomial(1)),
    "accepted": Figure("share accepted", ".1%", True, _binomial(2)),
    "class_accepted": Figure("share of {} accepted", ".1%", True, _binomial(4)),
    "coverage": Figure("set coverage", ".1%", True, _binomial(1)),
    "mean_set_size": Figure("set size", ".2f", False, _binomial(2.5), least_noise=0.02),
    "auroc": Figure("AUROC on {}", ".3f", True, lambda _: 0.12),
    "unusual_accepted": Figure("share of {} accepted", ".1%", False, _binomial(3)),
    "mmc": Figure("confidence on {}", ".1%", False, _binomial(2), least_noise=0.05),
}
_IMPORTANCE = {name: place for place, name in enumerate(FIGURES)}


class Difference(NamedTuple):
    old: float
    new: float
    error: float  # the standard error of new − old, were the versions alike
    one_image: float  # the most that a single image adds to new − old
    images: int


class Subject(NamedTuple):
    """The images that a figure is of. With nothing set, all the data."""

    source: str | None = None
    class_name: str | None = None
    set: str | None = None  # of unusual images
    built_in: bool = False


class Change(NamedTuple):
    figure: str
    difference: Difference
    refit: float  # see `refit_variance`
    subject: Subject = Subject()
    budget: float | None = None  # for `accepted_errors`


class Finding(NamedTuple):
    figure: str
    subject: Subject
    images: int
    old: float
    new: float
    noise: float  # the largest change that is no finding
    verdict: Verdict

    @property
    def gain(self) -> float:
        return (self.new - self.old) * (1 if FIGURES[self.figure].higher_is_better else -1)

    @property
    def title(self) -> str:
        source, class_name, name, built_in = self.subject
        name = f"built-in {name}" if built_in else name or repr(class_name)
        title = FIGURES[self.figure].title.format(name)
        if source is None:
            return title
        return f"{title} for the source {source!r}" if source else f"{title} with no source"

    @property
    def phrase(self) -> str:
        if not self.images:
            return f"{self.title} is gone"
        form, verb = FIGURES[self.figure].format, "rose" if self.new > self.old else "fell"
        return f"{self.title} {verb} from {self.old:{form}} to {self.new:{form}}"


class Answers(NamedTuple):
    """One version's, a row an image."""

    predicted: Ints  # in the list of classes that both versions share
    confidence: Floats
    flagged: Bools
    accepted: Bools


class Sample(NamedTuple):
    """Images that one head of each version has answered."""

    source: str | None  # None if they are of no one source
    old_head: Manifest
    new_head: Manifest
    old: Answers
    new: Answers
    labels: Ints  # or NO_CLASS, or UNLABELLED
    is_stopped: bool = False  # The old head is not to be trusted here, as its guard says.

    @property
    def old_is_over_budget(self) -> bool:
        budget = self.old_head.settings.max_error
        wrong = (self.old.predicted != self.labels)[self.old.accepted & (self.labels != UNLABELLED)]
        count = int(wrong.sum())
        return bool(budget and is_too_many(count, len(wrong), budget, _OVER_BUDGET_BY_CHANCE))

    @property
    def may_accept_less(self) -> bool:
        """Whether it does, and the old head has no right to what it accepts."""
        is_less = bool(self.new.accepted.sum() < self.old.accepted.sum())
        return is_less and (self.is_stopped or self.old_is_over_budget)


class TrialResult(NamedTuple):
    findings: list[Finding]  # the worse first
    faults: list[str]  # why the new head should not serve
    doubt: str | None  # why the labels prove nothing, either way
    old_is_over_budget: bool
    caution: str | None  # what to check all the same


def compare(
    samples: Sequence[Sample], classes: Sequence[str], more: Iterable[Change] = ()
) -> list[Finding]:
    """The worse first. `more` are further figures, which share the allowance for chance.

    A source or a class is listed only where the versions differ on it.
    """
    changes = [*more]
    if samples := [each for each in samples if len(each.labels)]:
        changes += [*_of_answers(samples, Subject()), *_of_classes(samples, classes)]
    for each in samples if len(samples) > 1 else ():
        if each.source is not None:
            found = _of_answers([each], Subject(each.source))
            changes += [change for change in found if change.difference.error]
    findings = worst_first(judge(changes))
    if any(each.figure == "accepted" for each in worse(findings)):  # Each class would repeat it.
        return [each for each in findings if each.figure != "class_accepted"]
    return findings


def judge(changes: Iterable[Change]) -> list[Finding]:
    """By Bonferroni's rule. In each scope, accuracy keeps half of the risk to itself."""
    families = defaultdict[tuple[str, bool], list[Change]](list)
    for change in changes:
        source, class_name, *_ = change.subject
        scope = "class" if class_name is not None else "whole" if source is None else "source"
        families[scope, FIGURES[change.figure].spread is None].append(change)
    findings = []
    for (scope, is_exact), family in families.items():
        risk = _RISKS[scope] / 2
        risk /= _able_to_fail(family, risk) if is_exact else len(family)
        findings += [_finding(change, risk) for change in family]
    return findings


def judge_trial(
    trial: Trial, old: Manifest, new: Manifest, *, has_changed: bool, is_stopped: bool
) -> TrialResult:
    """The last two are the guard's: the images are new to the old head, and it is not trusted."""
    columns = trial.predicted, trial.confidence, trial.flagged, trial.accepted
    before, after = (Answers(*(each[row] for each in columns)) for row in (0, 1))
    sample = Sample(None, old, new, before, after, trial.labels, is_stopped)
    findings = compare([sample], new.classes)
    faults = [each.phrase for each in worse(findings)]
    rows = trial.labels >= 0
    right, chance = _agreement(after.predicted[rows], trial.labels[rows])
    doubt, caution = _mixed_up(sample, has_changed), None
    if is_stopped:  # Then the old head is known to have failed, and is no witness.
        doubt, caution = None, doubt
    if not has_random_sample(new):
        doubt = "they are not known to be a random sample of the traffic"
    # With few images of all but one class, no head could show more than chance.
    if (1 - chance) * rows.sum() >= 10 and right - chance < _MIN_KAPPA * (1 - chance):
        cause = "wrong or the network cannot read these images"
        agrees = f"it agrees with {right:.0%} of the labels, where chance gives {chance:.0%}"
        if only_recalibrates(trial, new):  # Then a low confidence is simply the truth.
            doubt = f"they are {cause}: {agrees}"
        else:
            faults.append(f"{agrees}, so they are {cause}")
    return TrialResult(findings, faults, doubt, sample.old_is_over_budget, caution)


def losses(source: str | None, old: Manifest, new: Manifest) -> list[Finding]:
    """What the new head cannot do at all, which takes no image to show."""
    names, _ = shared_classes(new.classes, old.classes)
    lost = [("has_class", Subject(source, name)) for name in names[len(new.classes) :]]
    if old.settings.max_error is not None and new.settings.max_error is None:
        lost.append(("decides", Subject(source)))
    return [Finding(figure, subject, 0, 1, 0, 0, WORSE) for figure, subject in lost]


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    def order(each: Finding) -> tuple[int, int, bool, bool, float]:
        subject, place = each.subject, VERDICTS.index(each.verdict)
        is_part = subject.source is not None
        return place, _IMPORTANCE[each.figure], subject.built_in, is_part, -abs(each.gain)

    return sorted(findings, key=order)


def worse(findings: Iterable[Finding]) -> list[Finding]:
    return [each for each in findings if each.verdict == WORSE]


def nearly_worse(findings: Iterable[Finding]) -> Finding | None:
    """With few images the noise is wide, and a loss that it hides should still be read."""
    quiet = (f for f in findings if f.verdict == WITHIN_NOISE and f.subject.class_name is None)
    return next((each for each in quiet if -each.gain > each.noise / 2), None)


def pooled(samples: Sequence[Sample]) -> Sample:
    """Of sources that the same two heads answer."""
    old, new, labels, _ = _joined(samples)
    return Sample(None, samples[0].old_head, samples[0].new_head, old, new, labels)


def changed_heads(old: Manifest, new: Manifest) -> dict[str, tuple[Manifest, Manifest]]:
    """By source. "" stands for all those that have a head in neither version."""
    sources = dict.fromkeys(["", *old.heads, *new.heads])
    heads = {source: (old.for_source(source), new.for_source(source)) for source in sources}
    return {
        source: (was, now)
        for source, (was, now) in heads.items()
        if was.version_of_head() != now.version_of_head()
    }


def shared_classes(new: Sequence[str], old: Sequence[str]) -> tuple[list[str], Ints]:
    """The new classes and then those that only `old` has, and the place of each old one there."""

    def keys(names: Sequence[str]) -> Iterator[tuple[str, int]]:
        seen = Counter[str]()  # Two classes may have one name.
        for name in names:
            seen[name] += 1
            yield name, seen[name]

    places = {key: place for place, key in enumerate(keys(new))}
    of_old = [places.setdefault(key, len(places)) for key in keys(old)]
    return [name for name, _ in places], np.array(of_old)


def has_random_sample(head: Manifest) -> bool:
    """Whether it was calibrated on a labelled random sample of live images."""
    return head.provenance.get("validation") == "random sample"


def only_recalibrates(trial: Trial, head: Manifest) -> bool:
    """Whether nothing tried to learn from the labels."""
    return np.array_equal(*trial.predicted) and head.provenance.get("update") != "no gain"


def refit_variance(old: Manifest, new: Manifest) -> float:
    """1/n of each validation set, summed. It is 0 if only the user's settings tell them apart."""
    # The network's own figures are equal only for the same network on the same images.
    if old.validation.before == new.validation.before and old.settings != new.settings:
        return 0.0
    return sum(1 / max(each.validation.images, _MIN_VALIDATION_IMAGES) for each in (old, new))


def is_too_many(count: int, trials: int, chance: float, risk: float) -> bool:
    return count > 0 and bool(bdtrc(count - 1, trials, chance) < risk)


def of_means(old: Bools | Ints | Floats, new: Bools | Ints | Floats) -> Difference:
    """For shares this gives McNemar's test, and `one_image` is its continuity correction."""
    terms = np.subtract(new, old, dtype=np.float64) / len(old)
    # Not centred: three images that all changed one way must not look like certainty.
    error = float(np.linalg.norm(terms))
    return Difference(
        float(old.mean()), float(new.mean()), error, float(abs(terms).max()), len(old)
    )


def of_error_rates(wrong: tuple[Bools, Bools], accepted: tuple[Bools, Bools]) -> Difference:
    """Errors among accepted images, old and new. Each version accepts its own, and at least one."""
    pairs = list(zip(wrong, accepted, strict=True))
    old, new = (float(errors[kept].mean()) for errors, kept in pairs)
    terms = (kept * (errors - (old + new) / 2) / kept.mean() for errors, kept in pairs)
    return of_means(*terms)._replace(old=old, new=new)


def of_auroc(inliers: tuple[Floats, Floats], outliers: tuple[Floats, Floats]) -> Difference:
    """From the old and new scores of each side, as in DeLong's test: both sides are samples."""
    outside = of_means(*map(_share_below, outliers, inliers))
    inside = of_means(*map(_share_below, inliers, outliers))
    return outside._replace(error=math.hypot(outside.error, inside.error))


def confidence_bins(confidence: Floats) -> Ints:
    return np.clip(np.ceil(confidence * ECE_BINS).astype(np.int64) - 1, 0, ECE_BINS - 1)


def ece_terms(confidence: Floats, correct: Bools) -> Floats:
    """Their mean is the gap between confidence and accuracy, over equally wide bins."""
    bins, gaps = confidence_bins(confidence), confidence - correct
    return gaps * np.sign(np.bincount(bins, gaps))[bins]


def _share_below(scores: Floats, others: Floats) -> Floats:
    ordered = np.sort(others)
    below, not_above = ordered.searchsorted(scores, "left"), ordered.searchsorted(scores, "right")
    return (below + not_above) / (2 * len(others))


def _finding(change: Change, risk: float) -> Finding:
    figure, (old, new, error, one_image, images) = FIGURES[change.figure], change.difference
    if figure.spread is None:
        differing = _differing(change)
        noise = (2 * _most_by_chance(differing, 0.5, risk) - differing) / images
    else:
        from_refit = figure.spread((old + new) / 2) * math.sqrt(change.refit)
        noise = -float(ndtri(risk)) * math.hypot(error, from_refit) + one_image
    if change.budget is not None and new > old:
        # Errors within the budget are the price of accepting more.
        within_budget = _most_by_chance(images, change.budget, risk) / images - old
        noise = max(within_budget, noise if old > change.budget else 0)
    noise = max(noise, figure.least_noise)
    found = Finding(change.figure, change.subject, images, old, new, noise, WITHIN_NOISE)
    if abs(found.gain) <= noise + 1e-12:
        return found
    return found._replace(verdict=BETTER if found.gain > 0 else WORSE)


def _differing(change: Change) -> int:
    return round((change.difference.error * change.difference.images) ** 2)


def _able_to_fail(family: Sequence[Change], risk: float) -> int:
    """Tarone's rule: a class on which few answers differ can never fail, so it takes no risk."""
    smallest = np.sort([0.5 ** _differing(change) for change in family])
    return next(k for k in range(1, len(family) + 1) if smallest.searchsorted(risk / k) <= k)


def _most_by_chance(trials: int, chance: float, risk: float) -> int:
    """The largest binomial count that is not too many."""
    counts = range(1, trials + 1)
    return bisect_left(counts, True, key=lambda count: is_too_many(count, trials, chance, risk))


def _joined(samples: Sequence[Sample]) -> tuple[Answers, Answers, Ints, float]:
    old = Answers(*map(np.concatenate, zip(*(each.old for each in samples), strict=True)))
    new = Answers(*map(np.concatenate, zip(*(each.new for each in samples), strict=True)))
    refit = max(refit_variance(each.old_head, each.new_head) for each in samples)
    return old, new, np.concatenate([each.labels for each in samples]), refit


def _deciding(samples: Sequence[Sample]) -> list[Sample]:
    """Those on which the new head should accept as much as the old."""
    return [
        each
        for each in samples
        if each.old_head.settings.max_error
        and each.new_head.settings.max_error
        and not each.may_accept_less
    ]


def _of_answers(samples: Sequence[Sample], subject: Subject) -> Iterator[Change]:
    if deciding := _deciding(samples):
        old, new, _, refit = _joined(deciding)
        difference = of_means(old.accepted, new.accepted)
        yield Change("accepted", difference, _unless_all_lost(difference, refit), subject)
    old, new, labels, refit = _joined(samples)
    if (inliers := labels != NO_CLASS).any():
        flags = of_means(old.flagged[inliers], new.flagged[inliers])
        yield Change("false_flag_rate", flags, refit, subject)
    if not (known := labels != UNLABELLED).any():
        return
    old, new = (Answers._make(part[known] for part in each) for each in (old, new))
    right = old.predicted == labels[known], new.predicted == labels[known]
    yield Change("accuracy", of_means(*right), refit, subject)
    gaps = map(ece_terms, (old.confidence, new.confidence), right)
    yield Change("ece", of_means(*gaps), refit, subject)
    # Elsewhere, a version that is surely wrong would beat one that is probably right.
    if (same := old.predicted == new.predicted).any():
        squares = (np.square(each.confidence - right[0])[same] for each in (old, new))
        yield Change("confidence_brier", of_means(*squares), refit, subject)
    if new.accepted.any():
        rate = float(np.mean(~right[1][new.accepted]))
        errors = Difference(0, rate, rate, 0, 0)
        if old.accepted.any():
            errors = of_error_rates((~right[0], ~right[1]), (old.accepted, new.accepted))
        heads = [head for each in samples for head in (each.old_head, each.new_head)]
        budget = min(head.settings.max_error or 1 for head in heads)
        errors = errors._replace(images=int(new.accepted.sum()))
        yield Change("accepted_errors", errors, refit, subject, budget)


def _of_classes(samples: Sequence[Sample], classes: Sequence[str]) -> Iterator[Change]:
    def shares(groups: Ints, old: Bools, new: Bools) -> Iterator[tuple[int, Difference]]:
        """`of_means` within each class on which the two differ, for all classes at once."""
        kinds = (old, new, old != new, np.ones(len(groups), bool))
        counts = [np.bincount(groups[each & (groups >= 0)], None, len(classes)) for each in kinds]
        for at in np.flatnonzero(counts[2]).tolist():
            was, now, differing, n = (int(each[at]) for each in counts)
            yield at, Difference(was / n, now / n, math.sqrt(differing) / n, 1 / n, n)

    old, new, labels, refit = _joined(samples)
    was, now = (_f1(each.predicted, labels, len(classes)) for each in (old, new))
    for at, recall in shares(labels, old.predicted == labels, new.predicted == labels):
        # A head that takes everything for one class is never wrong on it, and its repair is.
        if recall.new >= recall.old or now[at] < was[at]:
            yield Change("recall", recall, refit, Subject(class_name=classes[at]))
    if deciding := _deciding(samples):
        old, new, labels, refit = _joined(deciding)
        # By the old answer unless a label denies it, so that it needs none.
        groups = np.where((labels == UNLABELLED) | (labels == old.predicted), old.predicted, -1)
        for at, share in shares(groups, old.accepted, new.accepted):
            subject = Subject(class_name=classes[at])
            yield Change("class_accepted", share, _unless_all_lost(share, refit), subject)


def _unless_all_lost(accepted: Difference, refit: float) -> float:
    """No luck with the validation images excuses accepting none in place of most."""
    return 0 if accepted.new == 0 and accepted.old >= 0.5 else refit


def _f1(predicted: Ints, labels: Ints, classes: int) -> Floats:
    hits = np.bincount(labels[predicted == labels], minlength=classes)
    said = np.bincount(predicted[labels != UNLABELLED], minlength=classes)
    true = np.bincount(labels[labels >= 0], minlength=classes)
    return 2 * hits / np.maximum(said + true, 1)


def _mixed_up(sample: Sample, has_changed: bool) -> str | None:
    rows = (sample.labels >= 0) & (sample.labels < len(sample.old_head.classes))
    if not (count := int(rows.sum())):
        return None
    # A head learns swapped labels as well as right ones. Only the old head can tell.
    right, chance = _agreement(sample.old.predicted[rows], sample.labels[rows])
    validation, errors = sample.old_head.validation, round(count * (1 - right))
    expected = validation.after.accuracy
    flags = int(sample.old.flagged[rows].sum())
    has_changed |= is_too_many(flags, count, validation.false_flag_interval[1], _MIXED_UP_RISK)
    agrees = f"they may be mixed up: the old head agrees with {right:.0%} of them"
    if right < 0.75 * chance and is_too_many(errors, count, 1 - chance, _MIXED_UP_RISK):
        return f"{agrees}, which is less than chance"
    renamed, kept = _renaming(sample.old.predicted[rows], sample.labels[rows])
    if right - chance < _MIN_KAPPA / 2 and renamed - right > 0.2 and kept < 0.2 * renamed:
        return f"{agrees}, and would with {renamed:.0%} if its classes had other names"
    if not has_changed and is_too_many(errors, count, min(1 - expected + _MAX_UNSEEN_LOSS, 1), 0.5):
        return f"{agrees}, against {expected:.0%} on its validation images, which look the same"
    return None


def _renaming(predicted: Ints, labels: Ints) -> tuple[float, float]:
    """The share that is right if each answer means its commonest label, and with no new name."""
    counts = Counter(zip(predicted.tolist(), labels.tolist(), strict=True))
    best = {said: (true, count) for (said, true), count in reversed(counts.most_common())}
    kept = sum(count for said, (true, count) in best.items() if said == true)
    return sum(count for _, count in best.values()) / len(labels), kept / len(labels)


def _agreement(predicted: Ints, labels: Ints) -> tuple[float, float]:
    """The share that is right, and what it would be with the answers shuffled."""
    classes = max(predicted.max(initial=0), labels.max(initial=0)) + 1
    said, true = (np.bincount(each, None, classes) for each in (predicted, labels))
    count = max(len(labels), 1)
    return float((predicted == labels).sum() / count), float(said @ true / count**2)

"""Stop a fit whose network does not answer as production does (--expect), or as the labels say,
or that may calibrate on the network's own training images."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from ...models.base.backbone import Bools, Floats, Ints, LastLayer
from ...models.base.errors import DataError, ImageError, ModelError, SettingsError
from ...models.bundle.manifest import FitSettings
from ...models.engines import Engine
from ...models.head.head import decide
from ...models.head.laplace import class_logits, softmax
from ..base.metrics import chance_margin
from ..base.progress import log
from ..base.rows import LabelledRows, sample_mask
from ..data.class_lists import ClassList
from ..data.dataset import Dataset
from ..data.image_tables import LABEL_TITLES, ImageTable, holds_numbers
from ..data.labels import ClassFinder, class_indices, gap_labels
from ..data.tables import Row, header_key, whole_number
from ..sources.network import Network
from .features import DatasetFeatures, Split

# Beside a prediction, a column headed "label" is the truth, which the model need not reproduce.
_PREDICTION_TITLES = (
    *("expected", "expectedlabel", "prediction", "predicted", "predictedlabel", "predictedclass"),
    *("pred", "predlabel", "predclass", "ypred", "productionlabel", "top1"),
)
_LOGIT_TITLE = re.compile(r"logits?[\W_]*(.*?)[\])]?|(.*?)[\W_]+logits?", re.IGNORECASE)
_SUMMARY_TITLE = re.compile(r"^(max|min|mean|top1?)logit$|^logit(max|min|mean|std)$")
_OUTPUT_TITLE = re.compile(r"(?:output|out|score|class|l|z|f)?(\d+)")

# Up to this share of errors, images may well be those that the network was trained on.
MEMORISED = 0.02
_GIVE_VAL = (
    "Give --val labelled images that the network has never seen. If it has never seen --data, give "
    "that as --val too, and a part is held out."
)

# Engines differ by about 1e-5 of the largest logit, and TF32 on a GPU by about 1e-3.
_RELATIVE_TOLERANCE = 5e-3
_TRIED_IMAGES = 128
_COMMON_NORMALISATIONS = (
    ((0,), (1,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((0.5,), (0.5,)),
    ((0,), (0.00392156863,)),
)
_ONLY_LOGITS = (
    'Return only the logits, or a dict with them under "logits"; if the tensors differ in width, '
    "--classes tells them apart."
)
_REMEDY = (
    "Check the weights, the class order (--classes), any --decision-threshold, and the "
    "preprocessing: --size, --mean and --std, and with --preprocess the resize rule and filter."
)


@dataclass(frozen=True, eq=False)
class Expectations:
    dataset: Dataset
    # -1 where a row gives no label.
    class_indices: np.ndarray | None
    # One column a class, or a single column for a model with one logit.
    logits: np.ndarray | None
    # The most by which writing the logits down can have rounded one.
    tolerance: float


def read_expectations(path: str | Path, classes: ClassList) -> Expectations:
    """Read a table of paths with labels, logits or both."""
    table = ImageTable.read(Path(path))
    count = len(classes.names)
    label_column, logit_columns = (
        _columns_by_title(table, classes) if table.header else _columns_by_position(table, count)
    )
    if logit_columns and len(logit_columns) not in ((1, 2) if count == 2 else (count,)):
        raise DataError(
            f"{path} has {len(logit_columns)} column(s) of logits, but the model has {count} "
            "classes. Write one column for each of its outputs."
        )
    rows = list(table.rows())
    dataset = table.dataset(rows, label_column)
    if set(dataset.labels or ()) <= {None, *gap_labels(dataset, classes)}:
        dataset.labels = None
    if dataset.labels is None and not logit_columns:
        raise DataError(
            f"{path} gives neither labels nor logits. Add a column headed 'label', "
            "or columns headed 'logit_0', 'logit_1' and so on."
        )
    indices = None if dataset.labels is None else class_indices(dataset, classes)
    if not logit_columns:
        return Expectations(dataset, indices, None, 0.0)
    return Expectations(dataset, indices, *_read_logits(Path(table.path), rows, logit_columns))


def _columns_by_position(table: ImageTable, class_count: int) -> tuple[int | None, list[int]]:
    """The label comes before the logits, if there is one."""
    columns = table.other_columns
    if columns and (class_count == 2 or len(columns) != class_count):
        cells = filter(None, (row.cell(columns[0]) for row in table.sample))
        if not holds_numbers(table.sample, columns[0]) or None not in map(whole_number, cells):
            return columns[0], columns[1:]
    return None, columns


def _columns_by_title(table: ImageTable, classes: ClassList) -> tuple[int | None, list[int]]:
    label = table.column((*_PREDICTION_TITLES, *LABEL_TITLES))
    titles = {column: table.header[column] for column in table.other_columns if column != label}
    # The part of each title that says whose logit it is: "3" in "logit_3".
    owners = {
        column: match[1] or match[2] or ""
        for column, title in titles.items()
        if (match := _LOGIT_TITLE.fullmatch(title)) and not _SUMMARY_TITLE.search(header_key(title))
    }
    if len(owners) == 1:
        return label, list(owners)
    finder = ClassFinder(classes)
    if not owners:
        named = {column: title for column, title in titles.items() if finder.find(title)}
        numbered = {
            column: match[1]
            for column, title in titles.items()
            if (match := _OUTPUT_TITLE.fullmatch(header_key(title)))
        }
        owners = max(named, numbered, key=len)
        if len(owners) < 2:
            return label, []
    return label, _in_class_order(Path(table.path), owners, finder)


def _in_class_order(path: Path, owners: dict[int, str], finder: ClassFinder) -> list[int]:
    """Columns sorted by their numbers or class names, since logit_10 may stand before logit_2."""
    numbers = {whole_number(owner): column for column, owner in owners.items()}
    for first in (0, 1):
        if set(numbers) == set(range(first, first + len(owners))):
            return [numbers[first + at] for at in range(len(owners))]
    columns: dict[int, int] = {}
    for column, owner in owners.items():
        free = [index for index in finder.find(owner) if index not in columns]
        if not free:
            raise DataError(
                f"{path}: it is unclear whose logit column {column + 1} ({owner!r}) holds. "
                "Head the columns 'logit_0', 'logit_1' and so on, with no gap."
            )
        columns[free[0]] = column
    return [columns[index] for index in sorted(columns)]


def _read_logits(path: Path, rows: Sequence[Row], columns: list[int]) -> tuple[np.ndarray, float]:
    logits = np.empty((len(rows), len(columns)))
    finest_place, most_digits = 0, 1
    for at, row in enumerate(rows):
        numbers = [_decimal(path, row, column) for column in columns]
        logits[at] = [float(number) for number in numbers]
        for _, digits, place in map(Decimal.as_tuple, numbers):
            finest_place = min(finest_place, int(place))
            most_digits = max(most_digits, len(digits))
    # Writers keep a number of decimals or a number of digits, and drop zeros at the end. So a
    # short "1.5" says nothing, while the finest place and the longest number bound the rounding.
    leading_place = Decimal(float(np.abs(logits).max())).adjusted()
    return logits, 0.5 * 10.0 ** max(finest_place, leading_place + 1 - most_digits)


def _decimal(path: Path, row: Row, column: int) -> Decimal:
    cell = row.cell(column)
    try:
        number = Decimal(cell.replace(",", ".").replace("\u2212", "-"))
        if number.is_finite() and math.isfinite(number):
            return number
    except InvalidOperation:
        pass
    raise DataError(
        f"{path}, line {row.line}, column {column + 1}: {cell!r} is not a finite number. "
        "Write every logit, like -1.25, or delete the row."
    )


def check_expectations(
    expected: Expectations,
    extracted: DatasetFeatures,
    layer: LastLayer,
    classes: ClassList,
    threshold: float | None,
) -> None:
    dataset = expected.dataset
    for index, cause in extracted.skipped.items():
        raise ModelError(f"Cannot check --expect on {dataset.locate(index)}: {cause}")
    logits = np.concatenate([layer.logits(batch.features) for batch in extracted.rows.batches()])
    if expected.class_indices is not None:
        wanted, ours = expected.class_indices, decide(logits, threshold)
        wrong = np.flatnonzero((wanted >= 0) & (wanted != ours))
        if len(wrong):
            first = wrong[0]
            raise ModelError(
                f"{len(wrong)} of {len(dataset)} labels differ from {dataset.path}. For "
                f"{dataset.names[first]} it has {classes.names[wanted[first]]!r}, and this "
                f"pipeline gives {classes.names[ours[first]]!r}. {_REMEDY}"
            )
    if expected.logits is not None:
        _check_logits(expected, expected.logits, logits)
    checked = "labels; no column was read as logits" if expected.logits is None else "logits"
    log.info("Reproduced all %d answers in %s, by their %s", len(dataset), dataset.path, checked)


def check_guessed_output(layer: LastLayer, validation: LabelledRows) -> None:
    """With no class names, an embedding may pass for the logits, and hit one class by luck."""
    if np.isin(_predicted(layer, validation), validation.labels).mean() < 0.5:
        raise ModelError(
            "The network returns several tensors, and the one taken as its logits mostly answers "
            f"with classes that no validation image has. {_ONLY_LOGITS}"
        )


def check_accuracy(
    network: Network,
    engine: Engine,
    dataset: Dataset,
    split: Split,
    classes: ClassList,
    settings: FitSettings,
) -> None:
    """Stop where the answers have nothing to do with the labels, and look for the cause."""
    layer, truth = network.last_layer, split.validation.labels
    answers = _predicted(layer, split.validation)
    accuracy, count = float(np.mean(answers == truth)), len(truth)
    shares = np.bincount(truth, minlength=layer.class_count) / count
    # What the same answers would score in any order. One class alone shows nothing of that.
    chance = float(shares[answers].mean()) if shares.max() < 1 else 1 / layer.class_count
    # A weak network is real if it beats chance surely, and a small set cannot show that it does.
    margin = min(chance_margin(chance), 2.33 * (chance * (1 - chance) / count) ** 0.5)
    cause = _renumbering(answers, truth, classes.names) if accuracy < 0.6 else None
    if cause is None:
        if accuracy > chance + margin:
            return
        cause = _other_preprocessing(network, engine, dataset, split, answers)
        # A real network may seldom answer with a rare class, and still rank its images first.
        even = 1 / np.count_nonzero(shares)
        is_skewed = shares.max() > even + chance_margin(even) or settings.decision_threshold
        if (
            cause is None
            and is_skewed
            and even < 1
            and _mean_class_auroc(layer, split.validation) > 0.6
        ):
            return
    guessed = f" The network returns several tensors. {_ONLY_LOGITS}" * network.output_is_guessed
    cause = cause or (
        "Renumbered labels, swapped channels, another normalisation or size, or untrained weights "
        f"would explain it. {_REMEDY}"
    )
    level = "near chance" if accuracy < chance + chance_margin(chance) else "not far above chance"
    raise ModelError(
        f"The network is right for {accuracy:.1%} of the {count} validation images, {level} "
        f"({chance:.1%}){' or below it' * (accuracy < chance)}, so no bundle is written. "
        f"{cause}{guessed}"
    )


def check_budget_has_val(settings: FitSettings) -> None:
    """For a fit with no --val."""
    if settings.max_error is not None:
        raise SettingsError(
            "--max-error needs --val. A budget that is proven on the network's training images "
            f"does not hold for new ones. {_GIVE_VAL}"
        )


def check_not_memorised(layer: LastLayer, held_out: LabelledRows, threshold: float | None) -> None:
    """For a fit with no --val."""
    correct = _predicted(layer, held_out, threshold) == held_out.labels
    if error_share(correct, held_out.labels) <= MEMORISED:
        raise DataError(
            f"There is no --val, and the network is right for {correct.mean():.1%} of the images "
            "held out of --data, as if it was trained on them. The confidence would then be too "
            f"high and the flag fire too often, so no bundle is written. {_GIVE_VAL}"
        )


def error_share(correct: Bools, labels: Ints) -> float:
    """Few errors prove little where one class is most of the set: at 98:2, guessing makes 2%."""
    at_stake = min(len(labels), 2 * int(len(labels) - np.bincount(labels).max()))
    return int((~correct).sum()) / max(at_stake, 1)


def _check_logits(expected: Expectations, wanted: Floats, ours: Floats) -> None:
    if np.all((wanted >= 0) & (wanted <= 1)):
        # A deployed graph that ends in Softmax or Sigmoid writes probabilities.
        probabilities = softmax(ours)[:, -wanted.shape[1] :]
        if np.abs(probabilities - wanted).max() <= _RELATIVE_TOLERANCE + expected.tolerance:
            return
    # Adding one number to all logits, as LogSoftmax does, changes no answer.
    gaps = class_logits(wanted) - class_logits(ours)
    gaps = np.abs(gaps - gaps.mean(axis=1, keepdims=True)).max(axis=1)
    allowed = _RELATIVE_TOLERANCE * np.abs(ours).max() + 2 * expected.tolerance
    if gaps.max() > allowed:
        dataset = expected.dataset
        raise ModelError(
            f"The logits of {(gaps > allowed).sum()} of {len(dataset)} images differ from "
            f"{dataset.path}: by {gaps.max():.3g} for {dataset.names[int(gaps.argmax())]}, where "
            f"rounding explains {allowed:.2g}. {_REMEDY}"
        )


def _predicted(layer: LastLayer, validation: LabelledRows, threshold: float | None = None) -> Ints:
    batches = validation.rows.batches()
    return np.concatenate([decide(layer.logits(each.features), threshold) for each in batches])


def _is_clear_gain(before: float, after: float, count: int) -> bool:
    return after - before > max(0.15, 1.5 / count**0.5)


def _renumbering(answers: Ints, truth: Ints, names: tuple[str, ...]) -> str | None:
    """Learnt on half of the images and judged on the rest, since some order always fits a few."""
    learnt = sample_mask(len(truth), min(len(truth) // 2, 5000))
    labels, rows = np.unique(truth[learnt], return_inverse=True)
    outputs, columns = np.unique(answers[learnt], return_inverse=True)
    table = np.zeros((len(labels), len(outputs)), np.int32)
    np.add.at(table, (rows, columns), 1)
    rows, columns = linear_sum_assignment(table, maximize=True)
    order = np.arange(len(names))
    order[labels[rows]] = outputs[columns]
    before, after = (np.mean((answers == each)[~learnt]) for each in (truth, order[truth]))
    if before > 0.6 * after or not _is_clear_gain(before, after, int((~learnt).sum())):
        return None
    moved = np.flatnonzero(order != np.arange(len(names)))
    shown = ", ".join(f"{names[at]!r} is output {order[at]}" for at in moved[:5])
    return (
        f"It is right for {after:.0%} if the labels are renumbered: {shown}"
        f"{', …' * (len(moved) > 5)}. Give --classes in the order of the outputs, or renumber "
        "labels that are bare numbers. If the classes differ in colour, swapped channels look the "
        "same: set `channels` in a --preprocess file."
    )


def _other_preprocessing(
    network: Network, engine: Engine, dataset: Dataset, split: Split, answers: Ints
) -> str | None:
    own = network.preprocessing
    trials = {}  # by the remedy that each stands for
    for mean, std in _COMMON_NORMALISATIONS:
        if len(mean) <= own.shape[0]:
            remedy = f"--mean {','.join(map(str, mean))} --std {','.join(map(str, std))}"
            trials[remedy] = own.model_copy(update={"mean": mean, "std": std})
    if other := {"rgb": "bgr", "bgr": "rgb"}.get(own.channels):
        remedy = f"swapped channels: `channels: {other}` in a --preprocess file"
        trials[remedy] = own.model_copy(update={"channels": other})
    tried = sample_mask(len(answers), _TRIED_IMAGES)
    truth, right = split.validation.labels[tried], dict.fromkeys(trials, 0)
    log.info("Accuracy is near chance. Trying other preprocessing on %d images", len(truth))
    for item, label in zip(dataset.items_at(split.positions[tried].tolist()), truth, strict=True):
        if not isinstance(item, ImageError):
            features = engine.run(np.stack([x.prepare(item) for x in trials.values()])).features
            guesses = decide(network.last_layer.logits(features), None)
            for remedy, answer in zip(trials, guesses, strict=True):
                right[remedy] += int(answer == label)
    best = max(right, key=right.__getitem__)
    before, after = np.mean(answers[tried] == truth), right[best] / len(truth)
    is_better = _is_clear_gain(before, after, len(truth))
    return f"It is right for {after:.0%} with {best}." if is_better else None


def _mean_class_auroc(layer: LastLayer, validation: LabelledRows) -> float:
    """The mean over the classes of the chance that one of its images outranks another image."""
    from scipy.stats import rankdata  # It is slow to import, and seldom needed.

    kept = sample_mask(len(validation.labels), 5000)
    truth = validation.labels[kept]
    ranks = rankdata(softmax(layer.logits(validation.rows.select(kept).load().features)), axis=0)
    areas = [
        (ranks[truth == at, at].mean() - (count + 1) / 2) / max(len(truth) - count, 1)
        for at, count in zip(*np.unique(truth, return_counts=True), strict=True)
    ]
    return float(np.mean(areas))

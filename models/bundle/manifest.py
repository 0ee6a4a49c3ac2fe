"""manifest.json: all of a bundle that is not an array or a network."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from ..base.choices import Damping, Link, OodScore, PriorRule, Signal, Structure
from ..head.accuracy import AccuracyEstimator
from ..images.preprocessing import Preprocessing

FORMAT_VERSION = 3
INT8_FILE = "int8.safetensors"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"

Share = Annotated[float, Field(gt=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class FitSettings(_Record):
    """What the user asked for. Each field is the `fit` option of the same name."""

    structure: Literal["auto", Structure] = "auto"
    damping: Damping = "exact"
    link: Link = "shared"
    prior: PriorRule | Positive = "nll"
    ood_score: OodScore = "fused"
    false_flag_rate: Share = 0.05
    coverage: Share = 0.9
    decision_threshold: Share | None = None
    max_far_confidence: Annotated[float, Field(gt=0.5, lt=1)] | None = None
    class_offsets: bool = False
    per_class: bool = False
    shift_aware: bool = False  # as in a bundle of format 1; `fit` turns it on unless told otherwise
    max_error: Annotated[float, Field(ge=1e-6, lt=1)] | None = None

    @property
    def tunes_temperature(self) -> bool:
        """The default link and prior do. Any other is the paper's method."""
        return self.link == "shared" and self.prior == "nll"


class Fitted(_Record):
    """What the fit chose."""

    structure: Structure
    prior_precision: Positive
    temperature: Positive
    covariance_scale: Positive
    signals: Annotated[tuple[Signal, ...], Field(min_length=1)]
    # Of plain temperature scaling on the same validation set; only for comparison in reports.
    baseline_temperature: Positive
    accept_threshold: float | None = None


class Quality(_Record):
    accuracy: float
    nll: float
    ece: float
    mean_confidence: float


class Validation(_Record):
    fit_images: int
    images: int
    before: Quality
    after: Quality
    # Where the false-flag rate on new images lies, with 95% probability.
    false_flag_interval: tuple[float, float]
    warnings: tuple[str, ...] = ()


class Updated(_Record):
    """How labels have taught a head's last layer."""

    labels: int
    fit_weight: float  # γ
    ridge: float  # τ
    temperature: float  # T, which the network's own logits had before any label


class SourceHead(_Record):
    """One source's head. Each field stands in for the manifest's own, which see."""

    head_version: str
    created: datetime
    provenance: dict[str, str]
    added_classes: tuple[str, ...]
    settings: FitSettings
    fitted: Fitted
    validation: Validation
    accuracy_estimator: AccuracyEstimator | None
    updated: Updated | None
    previous_head: str | None


class Manifest(_Record):
    """The fields describe the bundle's own head, which answers every source that has none."""

    format_version: int = FORMAT_VERSION
    name: Annotated[str, Field(pattern=NAME_PATTERN)]
    version: str = ""
    created: datetime
    provenance: dict[str, str]
    classes: tuple[str, ...]
    # Other ways in which data may name each class: WordNet ids, and synonyms.
    class_ids: tuple[str, ...] | None = None
    class_aliases: tuple[tuple[str, ...], ...] | None = None
    preprocessing: Preprocessing
    settings: FitSettings
    fitted: Fitted
    validation: Validation
    accuracy_estimator: AccuracyEstimator | None = None
    torch_recipe: dict[str, Any] | None = None
    files: dict[str, str] = {}  # SHA-256 by file name
    # It stays while only other heads change. None stands for `version`.
    head_version: str | None = None
    previous_head: str | None = None  # the version of the one that this replaced
    updated: Updated | None = None
    # The last of `classes`, which the network lacks. Each head has the first so many of one list.
    added_classes: tuple[str, ...] = ()
    heads: dict[str, SourceHead] = {}  # by source

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """As the value of a notebook's cell, where all the fields would bury the fit's report."""
        printer.text(f"<Manifest of {self.name}, version {self.version}>")

    @property
    def network_temperature(self) -> float:
        return self.updated.temperature if self.updated else self.fitted.baseline_temperature

    def for_source(self, source: str) -> Self:
        """As if the head that answers this source were the only one."""
        if (head := self.heads.get(source)) is None:
            return self.model_copy(update={"heads": {}})
        return self.with_added_classes(head.added_classes).model_copy(
            update=vars(head) | {"heads": {}}
        )

    def version_of_head(self, source: str = "") -> str:
        """Of the one that answers this source."""
        return self.heads.get(source, self).head_version or self.version

    def with_all_classes(self) -> Self:
        """With the classes of all heads, each at the index that results give it."""
        lists = (each.added_classes for each in (self, *self.heads.values()))
        return self.with_added_classes(max(lists, key=len))

    def with_added_classes(self, added: tuple[str, ...]) -> Self:
        count = len(self.classes) - len(self.added_classes)
        ids, aliases = self.class_ids, self.class_aliases
        changes = {
            "classes": self.classes[:count] + added,
            "class_ids": ids and ids[:count] + added,
            "class_aliases": aliases and aliases[:count] + ((),) * len(added),
            "added_classes": added,
        }
        return self.model_copy(update=changes)

"""Which transform holds for a job, and whether the bundle's preprocessing equals it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ....models.base.errors import SettingsError
from ....models.base.extras import require
from ....models.images.preprocessing import Preprocessing
from ...base.progress import log
from ...data import Dataset
from ...data.in_memory.dataset import MemoryDataset
from ...data.in_memory.examples import Transformed
from .steps import refuse_random, refuse_unknown, unknown_steps

if TYPE_CHECKING:
    from .samples import Sample

_GIVE_PREPROCESS = (
    "Give preprocess= the transform that you evaluate with. The data's own is then left out."
)
_LEAVE_IT_OUT = (
    "The bundle prepares images itself, so give the data without a transform. To try changed "
    "images, change them first, and give those."
)


@dataclass(frozen=True)
class Transforms:
    """The user's transforms for a fit. With none, it has no settings and checks nothing."""

    settings: dict[str, Any] = field(default_factory=dict)
    samples: Sequence[tuple[str, list["Sample"]]] = ()  # under the title of each transform

    def check(self, preprocessing: Preprocessing) -> None:
        for title, samples in self.samples:
            remedy = (
                "Check that data and val have one transform, that size=, mean= and std= agree "
                "with it, and that without a Resize all images have one size. Or give preprocess= "
                "a transform with Resize and CenterCrop."
            )
            _check(preprocessing, samples, title, remedy)
            log.info("%s gives the same pixels as serving on %d images.", title, len(samples))


def read_transforms(preprocess: Any, datasets: Sequence[Dataset]) -> Transforms:
    """Of `preprocess`, or if that is None, of the data sets themselves."""
    owned = _own_transforms(datasets)
    if preprocess is None and not owned:
        return Transforms()
    if preprocess is None:
        named, remedy = [(title, own.transform) for title, own in owned], _GIVE_PREPROCESS
    elif callable(preprocess):
        named = [("preprocess=", preprocess)]
        remedy = "Give the transform that you evaluate with, without that."
    else:
        raise SettingsError(
            f"fit() got preprocess={type(preprocess).__name__}(…). Give a torchvision or timm "
            "transform, or the path of a settings file."
        )
    for title, transform in named:
        refuse_random(transform, title, remedy)
        refuse_unknown(transform, title, remedy)

    require("torch", extra="torch", purpose="Reading a transform")
    from .reading import read_settings
    from .samples import own_samples, samples_through

    if preprocess is None:
        samples = [(title, own_samples(own, title)) for title, own in owned]
    else:
        samples = [("preprocess=", samples_through(preprocess, datasets[-1]))]
    title, transform = named[-1]
    return Transforms(read_settings(transform, samples[-1][1][0].image, title), samples)


def check_own_transforms(preprocessing: Preprocessing, datasets: Sequence[Dataset]) -> None:
    """For a bundle that exists. To pass over another transform would answer another question."""
    for title, own in _own_transforms(datasets):
        refuse_random(own.transform, title, _LEAVE_IT_OUT)
        require("torch", extra="torch", purpose="Checking a transform")
        from .samples import own_samples

        unknown = " and ".join(unknown_steps(own.transform))
        remedy = f"It uses {unknown}. {_LEAVE_IT_OUT}" if unknown else _LEAVE_IT_OUT
        _check(preprocessing, own_samples(own, title), title, remedy)


def _own_transforms(datasets: Sequence[Dataset]) -> list[tuple[str, Transformed]]:
    return [
        (f"The transform of {dataset.path}", own)
        for dataset in datasets
        if isinstance(dataset, MemoryDataset)
        for own in dataset.transformed
    ]


def _check(preprocessing: Preprocessing, samples: list["Sample"], title: str, remedy: str) -> None:
    from .samples import disagreement

    if fault := disagreement(preprocessing, samples):
        raise SettingsError(
            f"{title} does not do what serving will ({preprocessing.describe()}): {fault}. {remedy}"
        )

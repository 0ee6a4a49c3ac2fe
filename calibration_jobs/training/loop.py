"""The epochs of a run: their settings, steps, validation and Cooling.

The loss is the cross-entropy, alone or with the term of CEDA or ACET (Hein et al. 2019).
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self, TypedDict

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from ...models.base.choices import Augmentation, CoolingMode, Objective, Optimizer, Schedule
from ...models.base.errors import DivergenceError, SettingsError
from ...models.head.laplace import softmax
from ...models.networks.weights import Weights
from ..base.metrics import Outcomes
from ..base.progress import progress
from .classifier import Classifier, evaluating
from .cooling import DEFAULT_PERIOD, Cooling
from .examples import Examples, augmented

_ATTACK_STEPS = 10
_ATTACK_STEP_SIZE = 0.0075
_ATTACK_RADIUS = 0.3
_MOMENTUM = 0.9
# Times the loss of guessing. Ordinary spikes stay far below it.
_DIVERGED = 1000
_Count = Annotated[int, Field(ge=1)]
_DEFAULT_RATES = {"adam": 1e-3, "sgd": 1e-2}
# Each schedule takes the share of the steps after warm-up that are done.
_CURVES: dict[Schedule, Callable[[float], float]] = {
    "none": lambda _: 1.0,
    "piecewise": lambda done: 0.1 ** sum(done >= drop for drop in (0.5, 0.75, 0.95)),
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential-fast": lambda done: 1e-3**done,
    "exponential-slow": lambda done: 1e-2**done,
    "linear": lambda done: 1 - done,
}


class TrainSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    epochs: _Count
    batch_size: _Count = 64
    optimizer: Optimizer = "adam"
    learning_rate: Annotated[float, Field(gt=0, le=1e12)] = _DEFAULT_RATES["adam"]
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    schedule: Schedule = "cosine"
    warmup: Annotated[float, Field(ge=0)] = 0.0  # in epochs
    augment: Augmentation = "none"
    objective: Objective = "plain"
    cooling: Literal["none", CoolingMode] = "none"
    cooling_period: _Count = DEFAULT_PERIOD
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def check(self) -> None:
        if self.warmup > self.epochs:
            raise SettingsError(
                f"--warmup counts epochs, and {self.warmup:g} is more than --epochs. Lower it."
            )
        if "cooling_period" in self.model_fields_set and self.cooling != "periodic":
            raise SettingsError("--cooling-period is for --cooling periodic. Leave it out.")

    def with_defaults(self, *, pretrained: bool) -> Self:
        """With the defaults that depend on other choices, where the user gave no value."""
        defaults = {"learning_rate": _DEFAULT_RATES[self.optimizer] / (10 if pretrained else 1)}
        if pretrained:
            defaults["batch_size"] = 32
        unset = {key: value for key, value in defaults.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)


class Epoch(TypedDict):
    """Validation figures are those of the network as the epoch left it, after Cooling."""

    epoch: int
    val_accuracy: float
    val_ece: float
    grad_norm: float
    tau: float
    val_nll: float
    val_ece_before_cooling: float
    train_loss: float
    train_accuracy: float
    learning_rate: float


class Trainer:
    def __init__(
        self,
        classifier: Classifier,
        train: Examples,
        validation: Examples,
        settings: TrainSettings,
        device: str = "cpu",
    ) -> None:
        self._classifier = classifier.to(device)
        self._train, self._validation = train, validation
        self._settings, self._device = settings, device
        self._steps_an_epoch = math.ceil(len(train) / settings.batch_size)
        sgd = partial(torch.optim.SGD, momentum=_MOMENTUM)
        optimizer = torch.optim.Adam if settings.optimizer == "adam" else sgd
        self._optimizer = optimizer(classifier.parameters(), weight_decay=settings.weight_decay)
        self._cooling = None
        if settings.cooling != "none":
            example, _ = train.batch(np.array([0, -1]), device)
            period = settings.cooling_period
            self._cooling = Cooling(classifier, example, settings.cooling, period=period)

    def run_epoch(self, epoch: int) -> Epoch:
        """Epochs count from 1. Each has its own seed, so a resumed run takes the same course."""
        with seeded(self._settings.seed, epoch, self._device):
            loss, accuracy, grad_norm = self._take_steps(epoch)
        logits = self._validation_logits(epoch)
        labels = self._validation.labels
        tau = self._cooling.step(logits, torch.from_numpy(labels)) if self._cooling else 1.0
        before, after = (
            Outcomes.of(softmax(factor * logits.numpy()), logits.numpy().argmax(axis=1), labels)
            for factor in (1.0, tau)
        )
        return Epoch(
            epoch=epoch,
            val_accuracy=float(after.correct.mean()),
            val_ece=after.ece(),
            grad_norm=grad_norm,
            tau=tau,
            val_nll=after.nll(),
            val_ece_before_cooling=before.ece(),
            train_loss=loss,
            train_accuracy=accuracy,
            learning_rate=self._optimizer.param_groups[0]["lr"],
        )

    def finish(self) -> None:
        if self._cooling:
            self._cooling.finish()
        self._classifier.cpu().eval()

    def state(self) -> tuple[Weights, dict[str, Any]]:
        """All that the next epoch depends on: tensors, and plain values."""
        tensors = self._classifier.state_dict()
        for index, moments in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in moments.items()}
        return tensors, self._cooling.state_dict() if self._cooling else {}

    def restore(self, tensors: Weights, values: dict[str, Any]) -> None:
        weights, moments = {}, {}
        for key, tensor in tensors.items():
            if key.startswith("optimizer."):
                _, index, name = key.split(".")
                moments.setdefault(int(index), {})[name] = tensor
            else:
                weights[key] = tensor
        self._classifier.load_state_dict(weights)
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        if self._cooling:
            self._cooling.load_state_dict(values)

    def _take_steps(self, epoch: int) -> tuple[float, float, float]:
        """The means of the cross-entropy, the accuracy and the gradient's norm."""
        settings, count = self._settings, self._steps_an_epoch
        # Batches of even size: batch norm cannot work on a last one of a single image.
        batches = np.array_split(torch.randperm(len(self._train)).numpy(), count)
        sums, warmup = np.zeros(3), round(settings.warmup * count)
        self._classifier.train()
        with progress(f"Epoch {epoch}/{settings.epochs}", len(self._train)) as advance:
            for step, rows in enumerate(batches, (epoch - 1) * count):
                share = rate_share(settings.schedule, step, settings.epochs * count, warmup)
                self._optimizer.param_groups[0]["lr"] = settings.learning_rate * share
                sums += len(rows) * np.array(self._step(rows, epoch))
                advance(len(rows))
        loss, accuracy, grad_norm = (sums / len(self._train)).tolist()
        return loss, accuracy, grad_norm

    def _step(self, rows: np.ndarray, epoch: int) -> list[float]:
        pixels, labels = self._train.batch(rows, self._device)
        pixels = augmented(pixels, self._settings.augment)
        loss = batch_loss(self._classifier, pixels, labels, self._settings.objective)
        self._optimizer.zero_grad()
        loss.total.backward()
        gradients = [each.grad for each in self._classifier.parameters() if each.grad is not None]
        accuracy = (loss.logits.argmax(dim=1) == labels).float().mean()
        norm = torch.nn.utils.get_total_norm(gradients)
        figures = torch.stack([loss.cross_entropy.detach(), accuracy, norm]).tolist()
        if not figures[0] < _DIVERGED * math.log(self._classifier.class_count):
            raise self._diverged(epoch, f"the loss reached {figures[0]:.3g}")
        if not math.isfinite(figures[2]):
            raise self._diverged(epoch, "the gradient is not finite")
        self._optimizer.step()
        return figures

    def _validation_logits(self, epoch: int) -> Tensor:
        count, size = len(self._validation), self._settings.batch_size
        pieces = []
        with evaluating(self._classifier), progress("Validating", count) as advance:
            for rows in np.split(np.arange(count), range(size, count, size)):
                pixels, _ = self._validation.batch(rows, self._device)
                pieces.append(self._classifier(pixels).cpu())
                advance(len(rows))
        logits = torch.cat(pieces).double()
        if not logits.isfinite().all():
            raise self._diverged(epoch, "the network gives NaN or infinity")
        alike = (logits - logits[0]).abs().max() <= 1e-6 * logits.abs().max()
        if alike and np.ptp(self._validation.labels):
            raise self._diverged(epoch, "the network gives every image the same logits")
        return logits

    def _diverged(self, epoch: int, sign: str) -> DivergenceError:
        cooling = " Or change --cooling." if self._cooling and epoch > 1 else ""
        return DivergenceError(
            f"Training diverged in epoch {epoch}: {sign}. Start again with --restart and a lower "
            f"--learning-rate (it was {self._settings.learning_rate:g}), or with a longer --warmup."
            + cooling
        )


@contextmanager
def seeded(seed: int, stream: int, device: str = "cpu") -> Iterator[None]:
    """Random numbers that depend only on the two numbers. The caller's own go on afterwards."""
    gpus = [] if device == "cpu" else [torch.device(device).index]
    with torch.random.fork_rng(gpus):
        start = int(np.random.SeedSequence([seed, stream]).generate_state(1)[0])
        torch.default_generator.manual_seed(start)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(start)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield


def rate_share(schedule: Schedule, step: int, steps: int, warmup_steps: int) -> float:
    """The learning rate as a share of its peak, for the step with this index, counted from 0."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return _CURVES[schedule]((step - warmup_steps) / (steps - warmup_steps))


class Loss(NamedTuple):
    total: Tensor
    cross_entropy: Tensor
    logits: Tensor  # of the labelled images


def batch_loss(classifier: nn.Module, pixels: Tensor, labels: Tensor, objective: Objective) -> Loss:
    """`pixels` go from 0 to 1, and so does the noise."""
    if objective != "plain":
        noise = torch.rand_like(pixels)
        if objective == "acet":
            noise = most_confident_near(classifier, noise)
        # In one batch, or batch norm would scale the noise in a way that it cannot when serving.
        pixels = torch.cat([pixels, noise])
    logits = classifier(pixels)
    labelled, of_noise = logits[: len(labels)], logits[len(labels) :]
    cross_entropy = nn.functional.cross_entropy(labelled, labels)
    penalty = _log_confidence(of_noise).mean() if len(of_noise) else 0
    return Loss(cross_entropy + penalty, cross_entropy, labelled)


def most_confident_near(classifier: nn.Module, noise: Tensor) -> Tensor:
    """Projected gradient ascent on the confidence, within a box around each image."""
    lowest, highest = (noise - _ATTACK_RADIUS).clamp(min=0), (noise + _ATTACK_RADIUS).clamp(max=1)
    was_training = classifier.training
    classifier.eval()  # The search must leave batch norm's statistics alone.
    for _ in range(_ATTACK_STEPS):
        noise = noise.detach().requires_grad_()
        (slope,) = torch.autograd.grad(_log_confidence(classifier(noise)).sum(), noise)
        noise = (noise.detach() + _ATTACK_STEP_SIZE * slope.sign()).clamp(lowest, highest)
    classifier.train(was_training)
    return noise


def _log_confidence(logits: Tensor) -> Tensor:
    return logits.log_softmax(dim=1).amax(dim=1)

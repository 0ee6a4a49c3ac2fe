"""One epoch of training: the steps, the validation after them, and Cooling."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.base.errors import DivergenceError
from ...models.head.links import softmax
from ...models.networks.weights import Weights
from ..base.metrics import Outcomes
from ..base.progress import progress
from .classifier import Classifier
from .cooling import Cooling
from .examples import Examples, augmented
from .history import Epoch
from .layers import evaluating
from .objectives import batch_loss
from .settings import TrainSettings, rate_share

_MOMENTUM = 0.9
# Times the loss of guessing. Ordinary spikes stay far below it.
_DIVERGED = 1000


@contextmanager
def seeded(seed: int, stream: int, device: str = "cpu") -> Iterator[None]:
    """Random numbers that depend only on the two numbers. The caller's own go on afterwards."""
    gpus = [] if device == "cpu" else [torch.device(device).index]
    with torch.random.fork_rng(gpus):
        start = int(np.random.SeedSequence([seed, stream]).generate_state(1)[0])
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in gpus),
        ):
            generator.manual_seed(start)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield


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
        self._optimizer = _optimizer(classifier, settings)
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
        sums = np.zeros(3)
        self._classifier.train()
        with progress(f"Epoch {epoch}/{settings.epochs}", len(self._train)) as advance:
            for step, rows in enumerate(batches, (epoch - 1) * count):
                self._set_rate(step)
                sums += len(rows) * np.array(self._step(rows, epoch))
                advance(len(rows))
        loss, accuracy, grad_norm = (sums / len(self._train)).tolist()
        return loss, accuracy, grad_norm

    def _set_rate(self, step: int) -> None:
        settings, count = self._settings, self._steps_an_epoch
        steps, warmup = settings.epochs * count, round(settings.warmup * count)
        rate = settings.learning_rate * rate_share(settings.schedule, step, steps, warmup)
        self._optimizer.param_groups[0]["lr"] = rate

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


def _optimizer(classifier: Classifier, settings: TrainSettings) -> torch.optim.Optimizer:
    parameters = classifier.parameters()
    if settings.optimizer == "adam":
        return torch.optim.Adam(parameters, weight_decay=settings.weight_decay)
    return torch.optim.SGD(parameters, momentum=_MOMENTUM, weight_decay=settings.weight_decay)

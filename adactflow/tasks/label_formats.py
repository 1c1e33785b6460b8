"""What depends on whether a `Classifier`'s rows have one class each, or any number of labels."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adactflow.data.targets import LabelIndex
from adactflow.errors import UsageError, make_unknown_choice_error
from adactflow.optim.classification_losses import (
    BinaryCrossEntropy,
    SmoothedLoss,
    WeightedCrossEntropy,
)
from adactflow.tasks import classification_metrics
from adactflow.tasks.model import PerRowScores

MIN_PROBABILITY = 1e-12
# Half-precision probabilities, as from mixup, add up to 1 only this closely.
PROBABILITY_SUM_TOLERANCE = 0.02


class LabelFormat(abc.ABC):
    """The targets, loss and predictions of a type of classification.

    Attributes:
        class_weights: A float64 weight for each class on the CPU, or None.
    """

    primary_metric: str
    min_output_count: int

    def __init__(self, label_smoothing: float) -> None:
        self.label_smoothing = label_smoothing
        self.class_weights: Tensor | None = None

    @abc.abstractmethod
    def check_targets(self, targets: Tensor) -> None: ...

    @abc.abstractmethod
    def prepare_targets(self, targets: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def compute_balanced_weights(self, class_fractions: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def compute_row_losses(self, logits: Tensor, targets: Tensor) -> Tensor: ...

    def compute_row_weights(self, targets: Tensor) -> Tensor | None:
        """Return the weights whose sum divides that of the losses, or None if all are 1."""
        return None

    @abc.abstractmethod
    def create_row_loss(self, class_fractions: Tensor | None) -> SmoothedLoss:
        """Return the loss with its derivatives, for an optimizer that runs the model itself."""

    @abc.abstractmethod
    def compute_probabilities(self, logits: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def compute_constant_logits(self, class_fractions: Tensor) -> Tensor:
        """Return the logits with the lowest loss on rows with these `class_fractions`."""

    @abc.abstractmethod
    def compare_labels(self, logits: Tensor, targets: Tensor) -> PerRowScores:
        """Return each row's "target", its predicted "guess" and its "accuracy"."""

    @abc.abstractmethod
    def compute_metrics(self, scores: PerRowScores) -> dict[str, float]:
        """Return the metrics other than the loss."""

    @abc.abstractmethod
    def compute_error(self, scores: PerRowScores, metrics: dict[str, float]) -> float:
        """Return the error that selects the best checkpoint."""

    def check_logits(self, logits: Tensor) -> None:
        if logits.ndim != 2 or logits.shape[1] < self.min_output_count:
            raise UsageError(
                f"The network's output has shape {tuple(logits.shape)}, but a Classifier needs a "
                "logit for each class, as (rows, classes)."
            )
        if self.class_weights is not None and len(self.class_weights) != logits.shape[1]:
            raise UsageError(
                f"class_weight has {len(self.class_weights)} weights, but the network has "
                f"{logits.shape[1]} outputs."
            )

    def _get_weights_like(self, tensor: Tensor) -> Tensor | None:
        weights = self.class_weights
        return None if weights is None else weights.to(tensor, non_blocking=True)

    def _get_weights_or_one(self) -> Tensor:
        return torch.ones(1).double() if self.class_weights is None else self.class_weights


class SingleLabel(LabelFormat):
    """Targets are class indices or, as from mixup, class probabilities."""

    primary_metric = "accuracy"
    min_output_count = 2

    def check_targets(self, targets: Tensor) -> None:
        if targets.numel() != len(targets):
            row_sums = targets.flatten(1).float().sum(1)
            if ((row_sums - 1).abs() > PROBABILITY_SUM_TOLERANCE).any():
                raise UsageError(
                    f"The targets have shape {tuple(targets.shape)}, but are not probabilities "
                    "that add up to 1. For several labels per row, pass multilabel=True to the "
                    "Classifier, or set the data's task to multilabel."
                )
        elif targets.is_floating_point() and (targets != targets.round()).any():
            raise UsageError("A Classifier's targets must be class indices. Use a Regressor.")

    def prepare_targets(self, targets: Tensor) -> Tensor:
        if targets.numel() == len(targets):
            return targets.flatten().long()
        return targets if targets.is_floating_point() else targets.float()

    def compute_balanced_weights(self, class_fractions: Tensor) -> Tensor:
        is_present = class_fractions > 0
        return torch.where(is_present, 1 / (is_present.sum() * class_fractions), 1)

    def compute_row_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights, smoothing = self._get_weights_like(logits), self.label_smoothing
        return F.cross_entropy(
            logits, targets, weights, reduction="none", label_smoothing=smoothing
        )

    def compute_row_weights(self, targets: Tensor) -> Tensor | None:
        if self.class_weights is None or targets.ndim > 1:
            return None
        return self.class_weights.to(targets.device, non_blocking=True)[targets]

    def create_row_loss(self, class_fractions: Tensor | None) -> SmoothedLoss:
        weights = self._get_weights_or_one()
        # The optimizers divide by the row count, where PyTorch divides by the rows' total weight.
        mean_weight = (
            weights.mean() if class_fractions is None else (weights * class_fractions).sum()
        )
        return WeightedCrossEntropy(weights / mean_weight, self.label_smoothing)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def compute_constant_logits(self, class_fractions: Tensor) -> Tensor:
        smoothed = class_fractions.lerp(class_fractions.mean(), self.label_smoothing)
        # In float32, balanced classes tie exactly.
        return (smoothed * self._get_weights_or_one()).float().clamp_min(MIN_PROBABILITY).log()

    def compare_labels(self, logits: Tensor, targets: Tensor) -> PerRowScores:
        true_classes = targets if targets.ndim == 1 else targets.argmax(1)
        predicted_classes = logits.argmax(1)
        accuracies = (predicted_classes == true_classes).double()
        return {"target": true_classes, "guess": predicted_classes, "accuracy": accuracies}

    def compute_metrics(self, scores: PerRowScores) -> dict[str, float]:
        return classification_metrics.compute_single_label_metrics(
            scores["target"], scores["guess"], scores.get("logits")
        )

    def compute_error(self, scores: PerRowScores, metrics: dict[str, float]) -> float:
        weights = self.compute_row_weights(scores["target"])
        if weights is None or not weights.any():
            return 1 - metrics["accuracy"]
        return 1 - (weights @ scores["accuracy"] / weights.sum()).item()


class MultiLabel(LabelFormat):
    """Targets have a 0 or 1 for each label or, as from mixup, a probability."""

    primary_metric = "average_precision"
    min_output_count = 1

    def check_targets(self, targets: Tensor) -> None:
        low, high = targets.float().aminmax() if targets.numel() else (0, 1)
        if not 0 <= low <= high <= 1:
            raise UsageError(f"Multi-label targets must be 0 or 1, got {low:g} to {high:g}.")

    def prepare_targets(self, targets: Tensor) -> Tensor:
        return (targets.flatten(1) if targets.ndim > 1 else targets[:, None]).float()

    def compute_balanced_weights(self, class_fractions: Tensor) -> Tensor:
        has_both_values = (class_fractions > 0) & (class_fractions < 1)
        return torch.where(has_both_values, (1 - class_fractions) / class_fractions, 1)

    def compute_row_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        if logits.shape != targets.shape:
            raise UsageError(
                f"The network has {logits.shape[1]} outputs, but the targets have "
                f"{targets.shape[1]} labels."
            )
        smoothed = targets.to(logits.dtype) * (1 - self.label_smoothing) + self.label_smoothing / 2
        losses = F.binary_cross_entropy_with_logits(
            logits, smoothed, reduction="none", pos_weight=self._get_weights_like(logits)
        )
        return losses.mean(1)

    def create_row_loss(self, class_fractions: Tensor | None) -> SmoothedLoss:
        return BinaryCrossEntropy(self._get_weights_or_one(), self.label_smoothing)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def compute_constant_logits(self, class_fractions: Tensor) -> Tensor:
        smoothed = class_fractions * (1 - self.label_smoothing) + self.label_smoothing / 2
        positive, negative = (smoothed * self._get_weights_or_one()).float(), (1 - smoothed).float()
        return (positive.clamp_min(MIN_PROBABILITY) / negative.clamp_min(MIN_PROBABILITY)).log()

    def compare_labels(self, logits: Tensor, targets: Tensor) -> PerRowScores:
        true_labels, predicted_labels = targets > 0.5, logits > 0
        accuracies = (predicted_labels == true_labels).double().mean(1)
        return {"target": true_labels, "guess": predicted_labels, "accuracy": accuracies}

    def compute_metrics(self, scores: PerRowScores) -> dict[str, float]:
        return classification_metrics.compute_multilabel_metrics(scores["target"], scores["logits"])

    def compute_error(self, scores: PerRowScores, metrics: dict[str, float]) -> float:
        # Accuracy would favor a model that predicts no rare label.
        return 1 - metrics.get("average_precision", 0)


def parse_class_weights(
    class_weight: Sequence[float] | Mapping[Any, float], classes: Sequence[Any] | None
) -> list[float]:
    """Return a weight for each of `classes`. Those that a mapping omits get 1."""
    if isinstance(class_weight, Mapping):
        if classes is None:
            raise UsageError("class_weight by label needs a description; pass a list instead.")
        weights, label_index = [1.0] * len(classes), LabelIndex(classes)
        for label, weight in class_weight.items():
            if (index := label_index.find_index(label)) < 0:
                raise make_unknown_choice_error("class_weight label", label, [*map(str, classes)])
            weights[index] = weight
        return weights
    if classes is not None and len(class_weight) != len(classes):
        raise UsageError(
            f"class_weight has {len(class_weight)} weights, but there are {len(classes)} classes."
        )
    return list(class_weight)

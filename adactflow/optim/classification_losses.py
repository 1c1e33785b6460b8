"""Cross-entropies with class weights and label smoothing, as PyTorch defines them.

Pickled optimizers name these classes, so their names and this module's are stable.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from adactflow import distributed
from adactflow.optim.losses import RowLoss, compute_weighted_mean, search_temperature


@dataclasses.dataclass
class SmoothedLoss(RowLoss):
    """A loss on logits. `class_weights` has one element per output, or one for all of them."""

    class_weights: Tensor
    label_smoothing: float = 0.0

    def fit_temperature(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> float:
        # As in Platt scaling, a few rows with no misclassification must not give certainty.
        row_count = sum(distributed.all_gather(len(targets)))
        smoothing = self.label_smoothing + (1 - self.label_smoothing) / (row_count + 2)
        loss = dataclasses.replace(self, label_smoothing=smoothing)

        def sum_losses(temperature: float) -> Tensor:
            local_sum = (weights * loss(outputs / temperature, targets)).sum(dtype=torch.float64)
            return distributed.all_reduce_sum([local_sum])[0]

        return search_temperature(sum_losses)


class WeightedCrossEntropy(SmoothedLoss):
    """Softmax cross-entropy of logits against class indices."""

    def encode_targets(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the coefficient of each class's log-probability."""
        class_count = outputs.shape[-1]
        one_hot = F.one_hot(targets, class_count).to(outputs.dtype)
        smoothed = one_hot * (1 - self.label_smoothing) + self.label_smoothing / class_count
        return smoothed * self.class_weights.to(outputs)

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Transposed, because a softmax over a few classes on the last axis does not vectorize.
        return -(outputs.mT.log_softmax(-2) * self.encode_targets(outputs, targets).T).sum(-2)

    def compute_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        coefficients = self.encode_targets(outputs, targets).T
        return (outputs.mT.softmax(-2) * coefficients.sum(0) - coefficients).mT

    def apply_hessian_root(self, outputs: Tensor, tangents: Tensor, targets: Tensor) -> Tensor:
        probabilities = outputs.softmax(-1)
        row_weights = self.encode_targets(outputs, targets).sum(-1, keepdim=True)
        centered_tangents = tangents - (probabilities * tangents).sum(-1, keepdim=True)
        return (row_weights * probabilities).sqrt() * centered_tangents

    def fit_constant(self, encoded_targets: Tensor, weights: Tensor) -> Tensor:
        return (compute_weighted_mean(encoded_targets, weights) + 1 / len(weights)).log()


class BinaryCrossEntropy(SmoothedLoss):
    """The mean over independent labels of 0 or 1. `class_weights` apply to the positive terms."""

    def encode_targets(self, outputs: Tensor, targets: Tensor) -> Tensor:
        labels = super().encode_targets(outputs, targets)
        return labels * (1 - self.label_smoothing) + self.label_smoothing / 2

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        positive, negative = self._compute_coefficients(self.encode_targets(outputs, targets))
        return -(positive * F.logsigmoid(outputs) + negative * F.logsigmoid(-outputs)).mean(-1)

    def compute_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        positive, negative = self._compute_coefficients(self.encode_targets(outputs, targets))
        return ((positive + negative) * outputs.sigmoid() - positive) / outputs.shape[-1]

    def apply_hessian_root(self, outputs: Tensor, tangents: Tensor, targets: Tensor) -> Tensor:
        positive, negative = self._compute_coefficients(self.encode_targets(outputs, targets))
        curvatures = (positive + negative) * outputs.sigmoid() * (-outputs).sigmoid()
        return (curvatures / outputs.shape[-1]).sqrt() * tangents

    def fit_constant(self, encoded_targets: Tensor, weights: Tensor) -> Tensor:
        fractions = compute_weighted_mean(encoded_targets, weights)
        positive, negative = self._compute_coefficients(fractions)
        return ((positive + 1 / len(weights)) / (negative + 1 / len(weights))).log()

    def _compute_coefficients(self, encoded_targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coefficients of the log-probabilities of 1 and of 0."""
        return encoded_targets * self.class_weights.to(encoded_targets), 1 - encoded_targets

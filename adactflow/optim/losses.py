"""Per-row losses with their derivatives in the outputs, and temperature scaling.

Outputs have the shape (..., rows, outputs). Pickled optimizers name the loss classes, so their
names and this module's are stable.
"""

import abc
import bisect
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from adactflow import distributed
from adactflow.errors import UsageError

OUTPUT_RESET_ITERATIONS = 3
MAX_LOG_MEAN = 20.0
# Scores from output reset need about 0.2, and overconfident logits well above 1.
TEMPERATURE_GRID = [2 ** (step / 8) for step in range(-40, 33)]


class RowLoss(abc.ABC):
    """The loss of each row. The `weights` of the methods have one element per row."""

    # Scaling the outputs' errors by c scales the loss by about c to this power. It is 0 for logits,
    # which need no rescaling.
    scale_exponent = 0

    def encode_targets(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return `targets` as (rows, outputs), in the dtype of `outputs`."""
        encoded_targets = targets[:, None] if targets.ndim == 1 else targets
        if encoded_targets.shape != outputs.shape[-2:]:
            raise UsageError(
                f"The outputs have shape {tuple(outputs.shape[-2:])} and the targets "
                f"{tuple(targets.shape)}; match them, or choose a loss for class labels."
            )
        return encoded_targets.to(outputs.dtype)

    @abc.abstractmethod
    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the losses, with shape (..., rows)."""

    @abc.abstractmethod
    def compute_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def apply_hessian_root(self, outputs: Tensor, tangents: Tensor, targets: Tensor) -> Tensor:
        """Map output tangents U to R such that R'R = U'LU, where L is the loss's Hessian."""

    @abc.abstractmethod
    def fit_constant(self, encoded_targets: Tensor, weights: Tensor) -> Tensor:
        """Return the constant outputs with the lowest weighted loss. They must be finite."""

    def estimate_scale(self, encoded_targets: Tensor, constant: Tensor, weights: Tensor) -> float:
        """Return the outputs' typical distance from `constant`, if there is a `scale_exponent`."""
        residuals = encoded_targets - constant
        return compute_weighted_mean(residuals.square(), weights).mean().sqrt().item()

    def fit_temperature(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> float:
        """Return the divisor that calibrates held-out `outputs`. This is a collective."""
        return 1.0

    def fit_offset(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the summand that calibrates each held-out output. This is a collective."""
        return outputs.new_zeros(outputs.shape[-1])


class SquaredError(RowLoss):
    """The squared error, summed over the outputs as in the AdAct paper."""

    scale_exponent = 2

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (self.encode_targets(outputs.detach(), targets) - outputs).square().sum(-1)

    def compute_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return 2 * (outputs - self.encode_targets(outputs, targets))

    def apply_hessian_root(self, outputs: Tensor, tangents: Tensor, targets: Tensor) -> Tensor:
        return math.sqrt(2) * tangents

    def fit_constant(self, encoded_targets: Tensor, weights: Tensor) -> Tensor:
        return compute_weighted_mean(encoded_targets, weights)


class PinballLoss(RowLoss):
    """The loss whose minimum is at the targets' `quantile`, summed over the outputs."""

    scale_exponent = 1

    def __init__(self, quantile: float) -> None:
        self.quantile = quantile

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = outputs - self.encode_targets(outputs, targets)
        return (errors * self.compute_gradient(outputs.detach(), targets)).sum(-1)

    def compute_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs > self.encode_targets(outputs, targets)).to(outputs.dtype) - self.quantile

    def apply_hessian_root(self, outputs: Tensor, tangents: Tensor, targets: Tensor) -> Tensor:
        raise UsageError(
            "loss 'quantile' has no curvature for this optimizer to use; choose anneal or adam."
        )

    def fit_constant(self, encoded_targets: Tensor, weights: Tensor) -> Tensor:
        return compute_weighted_quantile(encoded_targets, weights, self.quantile)

    def estimate_scale(self, encoded_targets: Tensor, constant: Tensor, weights: Tensor) -> float:
        # A median, since outliers should affect neither a quantile nor the size of its steps.
        magnitudes = (encoded_targets - constant).abs().mean(1, keepdim=True)
        return compute_weighted_quantile(magnitudes, weights * (magnitudes[:, 0] > 0), 0.5).item()

    def fit_offset(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        # A network fits its training rows more closely than new ones, so it would cover too few.
        residuals = self.encode_targets(outputs, targets) - outputs
        shards = distributed.all_gather((residuals.cpu(), weights.cpu()))
        return self.fit_constant(*map(torch.cat, zip(*shards, strict=True))).to(outputs)


class PoissonDeviance(RowLoss):
    """The Poisson deviance, summed over the outputs, which are the logarithms of the means."""

    scale_exponent = 2

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        counts = self.encode_targets(outputs, targets)
        half_deviances = torch.xlogy(counts, counts) - counts * (outputs + 1)
        return 2 * (half_deviances + self.compute_means(outputs)).sum(-1)

    @staticmethod
    def compute_means(outputs: Tensor) -> Tensor:
        """Return the exponential, continued by its tangent where it could overflow."""
        bounded = outputs.clamp_max(MAX_LOG_MEAN)
        return bounded.exp() * (1 + (outputs - bounded))

    def compute_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return 2 * (outputs.clamp_max(MAX_LOG_MEAN).exp() - self.encode_targets(outputs, targets))

    def apply_hessian_root(self, outputs: Tensor, tangents: Tensor, targets: Tensor) -> Tensor:
        return (2 * self.compute_means(outputs)).sqrt() * tangents

    def fit_constant(self, encoded_targets: Tensor, weights: Tensor) -> Tensor:
        return compute_weighted_mean(encoded_targets, weights).log().clamp_min(-MAX_LOG_MEAN)

    def estimate_scale(self, encoded_targets: Tensor, constant: Tensor, weights: Tensor) -> float:
        # The relative deviation is that of the logarithms, as long as it is small.
        ratios = encoded_targets / constant.exp()
        return min(super().estimate_scale(ratios, torch.ones_like(constant), weights), 1)


class OutputReset(SquaredError):
    """Squared error from +1 and -1, less any error that does not affect the predicted class."""

    def encode_targets(self, outputs: Tensor, targets: Tensor) -> Tensor:
        signs = 2 * F.one_hot(targets, outputs.shape[-1]).to(outputs.dtype) - 1
        excess_margin = torch.zeros_like(outputs)
        for _ in range(OUTPUT_RESET_ITERATIONS):
            row_shift = (outputs - signs - excess_margin).mean(-1, keepdim=True)
            residuals = outputs - signs - row_shift
            excess_margin = torch.where(signs * residuals > 0, residuals, 0)
        return signs + row_shift + excess_margin


class CrossEntropy(RowLoss):
    """Softmax cross-entropy of logits against class indices."""

    def encode_targets(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.one_hot(targets, outputs.shape[-1]).to(outputs.dtype)

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Transposed, because a softmax over a few classes on the last axis does not vectorise.
        log_probabilities = outputs.mT.log_softmax(-2)
        return -log_probabilities.gather(-2, targets.expand(*outputs.shape[:-2], 1, -1)).squeeze(-2)

    def compute_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        classes = torch.arange(outputs.shape[-1], device=outputs.device)[:, None]
        return (outputs.mT.softmax(-2) - (classes == targets).to(outputs.dtype)).mT

    def apply_hessian_root(self, outputs: Tensor, tangents: Tensor, targets: Tensor) -> Tensor:
        probabilities = outputs.softmax(-1)
        return probabilities.sqrt() * (tangents - (probabilities * tangents).sum(-1, keepdim=True))

    def fit_constant(self, encoded_targets: Tensor, weights: Tensor) -> Tensor:
        return (compute_weighted_mean(encoded_targets, weights) + 1 / len(weights)).log()

    def fit_temperature(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> float:
        # As in Platt scaling the targets are smoothed, so that a few rows with no misclassification
        # do not give certainty.
        smoothing = 1 / (sum(distributed.all_gather(len(targets))) + 2)
        dtype = torch.promote_types(outputs.dtype, torch.float32)

        def sum_losses(temperature: float) -> Tensor:
            log_probabilities = (outputs / temperature).T.log_softmax(0, dtype)
            terms = log_probabilities.gather(0, targets[None]), log_probabilities.mean(0)
            sums = [-(weights * term).sum(dtype=torch.float64) for term in terms]
            hard_sum, uniform_sum = distributed.all_reduce_sum(sums)
            return hard_sum.lerp(uniform_sum, smoothing)

        return search_temperature(sum_losses)


LOSSES: dict[str, RowLoss] = {
    "squared_error": SquaredError(),
    "output_reset": OutputReset(),
    "cross_entropy": CrossEntropy(),
}


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the mean over the first axis."""
    return weights @ values / weights.sum()


def compute_weighted_quantile(values: Tensor, weights: Tensor, quantile: float) -> Tensor:
    """Return each column's lowest value at or below which lies that fraction of the weight."""
    sorted_values, order = values.sort(0)
    cumulative_weights = weights.double()[order].cumsum(0)
    indices = (cumulative_weights < quantile * cumulative_weights[-1]).sum(0, keepdim=True)
    return sorted_values.gather(0, indices)[0]


def search_temperature(compute_loss: Callable[[float], Tensor]) -> float:
    """Return the element of `TEMPERATURE_GRID` at which a cross-entropy is lowest."""

    def is_increasing(index: int) -> bool:
        low, high = TEMPERATURE_GRID[index : index + 2]
        return bool(compute_loss(high) >= compute_loss(low))

    # The loss has one minimum, because it is convex in the inverse of the temperature.
    best_index = bisect.bisect(range(len(TEMPERATURE_GRID) - 1), False, key=is_increasing)
    return TEMPERATURE_GRID[best_index]

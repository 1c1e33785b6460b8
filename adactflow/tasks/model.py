"""The computation of a task: input scaling, the network and the loss, without Trainer hooks.

Pickled tasks name `Standardize` and `EvaluationResult`, so those import paths are stable.
"""

import abc
import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from adactflow.data.metadata import Description, compute_canonical_order
from adactflow.errors import UsageError
from adactflow.optim.config import OptimizerConfig
from adactflow.optim.curves import record_missing_initial_values
from adactflow.optim.losses import RowLoss
from adactflow.plugins import protocols

# Tensors by name, such as "loss", each with one entry per scored row.
PerRowScores = dict[str, Tensor]


class EvaluationResult(NamedTuple):
    """The result of one validation or test epoch, over the rows of all ranks."""

    metrics: dict[str, float]
    constant_metrics: dict[str, float]  # of a baseline that predicts the training mean
    row_scores: PerRowScores


class Standardize(nn.Module):
    """Subtracts `mean` and divides by `std` along axis 1.

    Float64 inputs are scaled in float64, since float32 would round away a large offset's remainder.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], trailing_axes: int = 0) -> None:
        super().__init__()
        shape = [-1] + [1] * trailing_axes
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float64).view(shape))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float64).view(shape))

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        return (x.to(dtype) - self.mean.to(dtype)) / self.std.to(dtype)

    def invert(self, x: Tensor) -> Tensor:
        return x.to(self.mean.dtype) * self.std + self.mean


class TaskModel(LightningModule, abc.ABC):
    """The part of a task that its training strategy uses. `SupervisedModule` adds the hooks."""

    feature_order: Tensor | None

    def __init__(
        self, network: nn.Module, optimizer_config: OptimizerConfig, description: Description | None
    ) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise UsageError(f"network must be an nn.Module, got {type(network).__name__}.")
        self.optimizer_config = optimizer_config
        self.description = description
        self.scale_inputs = None
        if description is not None and not description.is_text:
            self.scale_inputs = _create_input_scaling(network, description)
        self.network = network
        record_missing_initial_values(network)
        kernels = [weight for weight in network.parameters() if weight.ndim == 4]
        self._is_channels_last = bool(kernels) and all(k.stride(1) == 1 for k in kernels)
        feature_order = compute_canonical_order(description) if description else None
        self.register_buffer("feature_order", feature_order, persistent=False)
        self.selection_score: float | None = None  # The best checkpoint has the lowest.

    def prepare_inputs(self, inputs: Tensor) -> Tensor:
        """Convert a batch of `inputs` to the network's scale, dtype and layout."""
        dtype = next(self.network.parameters(), inputs).dtype
        if self.scale_inputs is None:  # Integers may be indices into an embedding.
            return inputs.to(dtype) if inputs.is_floating_point() else inputs
        scaled = self.scale_inputs(inputs).to(dtype)
        if scaled.ndim == 4 and self._is_channels_last:
            return scaled.contiguous(memory_format=torch.channels_last)
        if self.feature_order is not None:
            return scaled.index_select(1, self.feature_order)
        return scaled.contiguous()

    def forward(self, inputs: Tensor) -> Tensor:
        """Return logits, or regression outputs that are standardized if there is a description."""
        return self.apply_temperature(self.network(self.prepare_inputs(inputs)))

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Also accept the masks of `torch.nn.utils.prune` for weights that are not pruned here."""
        state: Any = copy.copy(state_dict)  # Unlike dict(), this keeps the layers' versions.
        for name, _ in self.named_parameters(remove_duplicate=False):
            if f"{name}_orig" in state and f"{name}_mask" in state:
                state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")
        return super().load_state_dict(state, *args, **kwargs)

    def apply_temperature(self, outputs: Tensor) -> Tensor:
        return outputs

    def set_temperature(self, value: float) -> None:
        """Set the divisor of the logits. Tasks without logits ignore it."""

    @property
    @abc.abstractmethod
    def second_order_loss(self) -> str | RowLoss:
        """The `loss` argument of an optimizer that runs the model itself."""

    @abc.abstractmethod
    def prepare_targets(self, targets: Tensor) -> Tensor:
        """Convert a batch of `targets` to what the network is trained to output."""

    def prepare_second_order_targets(self, targets: Tensor) -> Tensor:
        """Convert a batch of `targets` to those of `second_order_loss`."""
        return self.prepare_targets(targets)

    @abc.abstractmethod
    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of the `outputs` of `forward`, given unprepared `targets`."""

    def compute_training_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of a batch, for a first-order optimizer to minimize."""
        return self.compute_loss(self(inputs), targets)

    def compute_loss_weight(self, targets: Tensor) -> Tensor | int:
        """Return the denominator of that mean, which weights it among other batches' means."""
        return len(targets)

    @abc.abstractmethod
    def compute_predictions(self, outputs: Tensor) -> Tensor:
        """Convert the `outputs` of `forward` to class probabilities, or to the targets' units."""

    @abc.abstractmethod
    def compute_constant_outputs(self, outputs: Tensor) -> Tensor | None:
        """Return the best constant baseline in the shape of `outputs`, given a description."""


def _create_input_scaling(network: nn.Module, description: Description) -> Standardize:
    """Use the data's statistics, or for images those that pretrained weights expect."""
    mean, std = description.input_mean, description.input_std
    expected = protocols.get_input_statistics(network)
    if expected is not None and description.pixels and len(expected[0]) == len(mean):
        mean, std = ([255 * value for value in values] for values in expected)
    return Standardize(mean, std, trailing_axes=len(description.input_shape) - 1)

"""The form in which `Anneal` trains an ensemble, and its conversion to and from the network.

It differs from the network in three ways, which are folded into the weights on writing: every
feature has a learned scale, the curves are centred on the data, and the targets are rescaled. A
curve is represented by its increments between evenly spaced grid points.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from adactflow.activations.adact import AdAct
from adactflow.backbones.committee import Committee
from adactflow.errors import UsageError
from adactflow.optim.curves import evaluate_curves, map_initial_values

DEFAULT_GRID_SIZE = 65

# The first axis is the member. The keys, which checkpoints store, are "curves", "scale", "layer 0",
# "layer 1" and so on.
EnsembleValues = dict[str, Tensor]


class SampledCurves:
    """Any activation, trained in its own parameters and differentiated by autograd.

    Values have the shape (members, curves per member, values per curve).
    """

    def __init__(self, network: Committee, grid_size: int = DEFAULT_GRID_SIZE) -> None:
        self.activation = network.activation
        self.curves_shape = network.members, network.curve_count // network.members
        points = torch.linspace(
            -network.input_bound, network.input_bound, grid_size, dtype=torch.float64
        )
        # Half of the curves take the negated quantile. Every grid ascends in the quantile itself.
        signs = network.signs.sign().repeat_interleave(len(network.ranks.columns), 0)
        self.grid = signs * points.to(signs)
        self.parameters = [p for p in self.activation.parameters() if p.requires_grad]
        if any(network.curve_count not in p.shape for p in self.parameters):
            raise UsageError(
                f"anneal needs a curve for each of the {network.curve_count} channels; "
                "do not share the activation's parameters."
            )

    def evaluate_on_grid(self) -> Tensor:
        """Return the network's curves as (members, curves per member, grid points)."""
        return evaluate_curves(self.activation, self.grid).unflatten(0, self.curves_shape)

    def read_values(self) -> Tensor:
        return self._pack_tensors(self.parameters)

    def read_initial_values(self) -> Tensor | None:
        """Return the values before training, or None if they were 0, as the built-in ones are."""
        if not (recorded := map_initial_values(self.activation)):
            return None
        return self._pack_tensors([recorded.get(p, p * 0).to(p) for p in self.parameters])

    def write_values(self, values: Tensor) -> None:
        self._write_members(values, slice(None))

    def compute_increments(self, values: Tensor, members: slice) -> Tensor:
        """Return the increments of the curves of `members`, which have the given `values`."""
        self._write_members(values, members)
        with torch.enable_grad():
            self._last_increments = self.evaluate_on_grid()[members].diff()
        return self._last_increments.detach()

    def compute_gradient(self, grad_increments: Tensor, members: slice) -> Tensor:
        """Backpropagate through the last call of `compute_increments`."""
        gradients: Sequence[Tensor] = []
        if self.parameters:
            gradients = torch.autograd.grad(
                self._last_increments, self.parameters, grad_increments, materialize_grads=True
            )
        return self._pack_tensors(gradients)[members]

    def _write_members(self, values: Tensor, members: slice) -> None:
        start = 0
        for parameter in self.parameters:
            view = self._view_by_member(parameter)[members]
            size = view.shape[2:].numel()
            view.copy_(values.narrow(2, start, size).reshape(view.shape))
            start += size

    def _view_by_member(self, tensor: Tensor) -> Tensor:
        channel_dim = tensor.shape.index(len(self.grid))
        return tensor.movedim(channel_dim, 0).unflatten(0, self.curves_shape)

    def _pack_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        blocks = [self._view_by_member(t).reshape(*self.curves_shape, -1) for t in tensors]
        return torch.cat([self.grid.new_zeros(*self.curves_shape, 0), *blocks], 2)


class IncrementCurves(SampledCurves):
    """AdAct with its hinges on the grid, trained in the learned part of each increment.

    One value shifts all of the curve to its right, so sparse values give a curve with few steps.
    """

    activation: AdAct

    def __init__(self, network: Committee, grid_size: int) -> None:
        super().__init__(network, grid_size)
        self.is_descending = (self.grid[:, :1] > 0).unflatten(0, self.curves_shape)
        initial_knot_values = self.activation.start.unflatten(0, self.curves_shape)
        self.initial_increments = self._flip_descending(initial_knot_values).diff()

    def read_values(self) -> Tensor:
        return self._flip_descending(super().read_values()).diff()

    def write_values(self, values: Tensor) -> None:
        super().write_values(self._flip_descending(F.pad(values.cumsum(2), (1, 0))))

    def compute_increments(self, values: Tensor, members: slice) -> Tensor:
        return self.initial_increments[members] + values

    def compute_gradient(self, grad_increments: Tensor, members: slice) -> Tensor:
        return grad_increments

    def _flip_descending(self, knot_values: Tensor) -> Tensor:
        return torch.where(self.is_descending, knot_values.flip(2), knot_values)


def parameterize_curves(network: Committee) -> SampledCurves:
    """Return `IncrementCurves` if the activation allows it. Raise if members share their curves."""
    activation = network.activation
    if type(activation) is AdAct and activation.base is None and activation.offset.requires_grad:
        curves = IncrementCurves(network, activation.hinges.shape[1])
        if torch.allclose(activation.hinges, curves.grid[0], atol=1e-5):
            return curves
    return SampledCurves(network)


class EnsembleParameterization:
    """Reads `EnsembleValues` from a network, and writes them back.

    Attributes:
        target_scale: Roughly the targets' standard deviation. Training divides by it, so that the
            same learning rates and penalties suit any targets.
        mean_basis: For each column and grid segment, the fraction of the segment that lies below
            the input, averaged over `sample`. Subtracting it centres the curves.
    """

    def __init__(self, network: Committee, sample: Tensor, target_scale: float = 1.0) -> None:
        self.network = network
        self.target_scale = target_scale
        self.curves = parameterize_curves(network)
        self.layer_names = [f"layer {index}" for index in range(len(network.weights))]
        self.column_count = len(network.ranks.columns)
        self.segment_count = self.curves.grid.shape[1] - 1
        self.curves_per_member = network.curve_count // network.members
        # The network orders a member's curves by copy and then by column; training transposes that.
        indices = torch.arange(network.weights[0].shape[2], device=network.weights[0].device)
        curve_indices, other_indices = indices.tensor_split([self.curves_per_member])
        transposed = curve_indices.view(-1, self.column_count).T.flatten()
        self.feature_order = torch.cat([transposed, other_indices])
        positions, _ = self.transform_inputs(sample)
        means = [(positions - start).clamp_(0, 1).mean(1) for start in range(self.segment_count)]
        self.mean_basis = torch.stack(means, 1)

    def transform_inputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the quantiles in grid segments, and the whitened inputs, as (columns, rows)."""
        columns = inputs.flatten(1).T.contiguous()
        grid_positions = (self.network.ranks(columns) + 1) * (self.segment_count / 2)
        return grid_positions, self.network.whitened(columns)

    def read_values(self) -> EnsembleValues:
        weights = [weight.clone() for weight in self.network.weights]
        weights[0][..., -1] += self._compute_mean_curve_input()
        self._scale_outputs(weights[0], weights[-1], 1 / self.target_scale)
        weights[0] = weights[0][..., self.feature_order]
        values = dict(zip(self.layer_names, weights, strict=True))
        values["scale"] = weights[0].new_ones(len(weights[0]), 1, len(self.feature_order))
        values["curves"] = self.curves.read_values()
        return values

    def write_values(self, values: EnsembleValues) -> None:
        self.curves.write_values(values["curves"])
        first_layer, *later_layers = self.network.weights
        first_layer[..., self.feature_order] = values[self.layer_names[0]] * values["scale"]
        for weight, name in zip(later_layers, self.layer_names[1:], strict=True):
            weight.copy_(values[name])
        self._scale_outputs(first_layer, later_layers[-1], self.target_scale)
        first_layer[..., -1] -= self._compute_mean_curve_input()

    def _scale_outputs(self, first_layer: Tensor, last_layer: Tensor, factor: float) -> None:
        first_layer[:, self.network.hidden :] *= factor  # the bypass weights
        last_layer *= factor

    def _compute_mean_curve_input(self) -> Tensor:
        """Return the curves' mean contribution to the first layer, as (members, units)."""
        grid_values = self.curves.evaluate_on_grid().unflatten(1, (-1, self.column_count))
        grid_values = grid_values * self.network.gain
        means = grid_values[..., 0] + (grid_values.diff() * self.mean_basis).sum(3)
        curve_weights = self.network.weights[0][..., : self.curves_per_member]
        return (curve_weights * means.flatten(1)[:, None]).sum(2)

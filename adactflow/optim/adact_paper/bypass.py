"""The paper's `Bypass` network: its detection, initialisation (net control) and penalty."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adactflow import distributed
from adactflow.backbones.bypass import Bypass
from adactflow.modules import preserve_training_modes
from adactflow.optim.base import DEFAULT_CHUNK_SIZE, FullBatch
from adactflow.optim.curves import evaluate_curves, space_knots_evenly
from adactflow.optim.losses import RowLoss
from adactflow.optim.objective import ParameterFunction
from adactflow.optim.sharded_batch import ShardedBatch

# In the paper, every unit's mean pre-activation. Otherwise, the standard deviation of those means.
PREACTIVATION_MEAN = 0.5
# These are relative to the penalty on the input weights.
OUTPUT_WEIGHT_PENALTY = 100.0
CURVE_PENALTY = 10.0
# The points at which an activation without knots is penalised.
DEFAULT_PENALTY_GRID = (-4.0, 4.0, 17)


class NetControlOptimizer(FullBatch):
    """An optimizer for any network, which initialises an untrained `Bypass` by net control."""

    is_paper_preset = True

    def __init__(
        self,
        model: nn.Module,
        loss: str | RowLoss = "squared_error",
        chunk_size: int = DEFAULT_CHUNK_SIZE,
    ) -> None:
        super().__init__(model, loss, chunk_size)
        self.parameter_count = sum(p.numel() for p in self.trainable_parameters.values())
        self.bypass_network = detect_plain_bypass(model)

    def _initialize_model(self, batch: ShardedBatch) -> None:
        super()._initialize_model(batch)
        if self.bypass_network is not None and self.bypass_network.has_initial_weights():
            apply_net_control(self.bypass_network, batch, self.is_paper_preset)


def detect_plain_bypass(model: nn.Module) -> Bypass | None:
    """Return `model` if the closed forms for the paper's network are certain to hold for it."""
    if not (isinstance(model, Bypass) and type(model).forward is Bypass.forward):
        return None
    is_unmodified = (
        type(model.hidden) is type(model.output) is nn.Linear
        and model.hidden.bias is not None
        and model.output.in_features == model.hidden.in_features + model.hidden.out_features
        and not any(
            module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
            for module in (model, model.hidden, model.output)
        )
    )
    return model if is_unmodified and _has_elementwise_activation(model) else None


def _has_elementwise_activation(network: Bypass) -> bool:
    """Return whether the activation commutes with a random selection between two inputs."""
    weight = network.hidden.weight
    generator = torch.Generator().manual_seed(0)
    first, second, noise = torch.randn(3, 16, len(weight), generator=generator).to(weight)
    mixed_inputs = torch.where(noise > 0, first, second)
    with torch.no_grad(), preserve_training_modes(network):
        activation = network.eval().activation
        expected = torch.where(noise > 0, activation(first), activation(second))
        return torch.allclose(activation(mixed_inputs), expected, rtol=1e-4, atol=1e-6)


def append_bias_column(inputs: Tensor) -> Tensor:
    return F.pad(inputs.flatten(1), (0, 1), value=1.0)


def get_hidden_output_weights(network: Bypass) -> Tensor:
    """Return the output layer's weights on the hidden units, without the bypass weights."""
    return network.output.weight[:, network.hidden.in_features :]


def compute_activations_and_slopes(network: Bypass, augmented: Tensor) -> tuple[Tensor, Tensor]:
    """Return the hidden activations and their derivatives, for inputs with a bias column."""
    preactivations = network.hidden(augmented[:, :-1]).detach().requires_grad_()
    with torch.enable_grad():
        activations = network.activation(preactivations.clone())  # the module may work in place
        (slopes,) = torch.autograd.grad(activations, preactivations, torch.ones_like(activations))
    return activations.detach(), slopes


def apply_net_control(network: Bypass, batch: ShardedBatch, is_paper_preset: bool) -> None:
    """Scale each unit's pre-activation to a standard deviation of 1, and set its mean.

    With `is_paper_preset`, also space each unit's hinges over the range of its pre-activation.
    """
    weight, bias = network.hidden.weight, network.hidden.bias
    weight.copy_(distributed.broadcast(weight))
    # Normal quantiles replace a random draw, because the units are already in random order.
    quantiles = torch.special.ndtri((torch.arange(len(bias)).to(bias) + 0.5) / len(bias))
    target_means = PREACTIVATION_MEAN * (torch.ones_like(bias) if is_paper_preset else quantiles)
    (mean,) = batch.compute_means(lambda chunk: [(chunk.inputs.flatten(1) @ weight.T).sum(0)])
    (variance,) = batch.compute_means(
        lambda chunk: [(chunk.inputs.flatten(1) @ weight.T - mean).square().sum(0)]
    )
    scale = torch.where(variance > 0, variance.rsqrt(), 1)
    weight.mul_(scale[:, None])
    bias.copy_(target_means - scale * mean)
    if not is_paper_preset:
        return
    maxima = bias.new_full((2, len(bias)), -torch.inf)  # the minima are negated, for one all_max
    for chunk in batch.iterate_chunks():
        preactivations = network.hidden(chunk.inputs.flatten(1))
        if len(preactivations):
            maxima = maxima.maximum(torch.stack([-preactivations.amin(0), preactivations.amax(0)]))
    negated_low, high = distributed.all_reduce_max(maxima)
    space_knots_evenly(network.activation, -negated_low, high)


def compute_penalty_points(network: Bypass) -> Tensor:
    """Return evenly spaced points over each unit's knots, as (units, points)."""
    weight = network.hidden.weight
    knots = getattr(network.activation, "knots", torch.linspace(*DEFAULT_PENALTY_GRID)[None])
    knots = knots.to(weight)
    point_count = max(knots.shape[1], 3)
    fractions = torch.linspace(0, 1, point_count, dtype=weight.dtype, device=weight.device)
    return torch.lerp(knots[:, :1], knots[:, -1:], fractions).expand(len(weight), -1)


def build_penalty(network: Bypass, strength: float, initial_curves: Tensor) -> ParameterFunction:
    """Penalise the hidden units' weights, and the size and roughness of the curves' change."""
    points = compute_penalty_points(network)
    spacing = points[:, 1:2] - points[:, :1]

    def compute_residuals(parameters: Mapping[str, Tensor]) -> Tensor:
        activation_parameters = {
            name.removeprefix("activation."): value
            for name, value in parameters.items()
            if name.startswith("activation.")
        }
        change = evaluate_curves(network.activation, points, activation_parameters) - initial_curves
        output_weights = parameters["output.weight"][:, network.hidden.in_features :]
        terms = (
            parameters["hidden.weight"],
            OUTPUT_WEIGHT_PENALTY**0.5 * output_weights,
            (CURVE_PENALTY * spacing).sqrt() * change,
            (CURVE_PENALTY / spacing**3).sqrt() * change.diff(n=2),
        )
        return strength**0.5 * torch.cat([term.flatten() for term in terms])

    return compute_residuals

"""The AdAct paper's optimizers for one hidden layer: MOLF, and Algorithm 1, which extends it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adactflow import distributed
from adactflow.activations.parameters import mark_learnable_activation
from adactflow.backbones.bypass import Bypass
from adactflow.errors import UsageError, check_choice
from adactflow.optim.adact_paper import bypass, output_weights
from adactflow.optim.base import DEFAULT_CHUNK_SIZE, FullBatch, check_least_squares_loss
from adactflow.optim.curves import evaluate_curves
from adactflow.optim.losses import RowLoss
from adactflow.optim.minibatch import FACTOR_DAMPING, LayerMOLF, get_trainable_curve_names
from adactflow.optim.objective import Objective, require_finite, scale_direction
from adactflow.optim.sharded_batch import BatchChunk, ShardedBatch
from adactflow.optim.solvers import solve_damped
from adactflow.plugins import registry

DEFAULT_PENALTY_BY_PRESET = {"penalised": 0.03, "paper": 0.0}
MAX_PENALTY_TRIALS = 8
# A whitening matrix costs the square of the inputs, so the units of a wider network share one.
MAX_INPUTS_FOR_UNIT_WHITENING = 32
UNIT_WHITENING_RIDGE = 1e-9
SHARED_WHITENING_RIDGE = 1e-6


class UnitMOLF(FullBatch):
    """A learning factor for each hidden unit's input weights, then OWO. The curves stay fixed.

    On an untrained network, the first step applies net control to the hidden layer's weights.

    Args:
        model: A `Bypass` network.
        loss: "squared_error", or "classification" with class indices as the targets.
        preset: "penalised" whitens the directions, damps the factors and penalises the weights.
            "paper" does none of that, and spaces the hinges over each unit's range.
        penalty: The strength of the penalty. By default the preset's.
        chunk_size: The rows in memory at a time. It affects only rounding.

    Example:
        >>> objective = UnitMOLF(Bypass([4], outputs=2)).step(x, y)
    """

    classification_loss = "output_reset"

    def __init__(
        self,
        model: nn.Module,
        loss: str | RowLoss = "squared_error",
        preset: str = "penalised",
        penalty: float | None = None,
        chunk_size: int = DEFAULT_CHUNK_SIZE,
    ) -> None:
        check_choice("preset", preset, DEFAULT_PENALTY_BY_PRESET)
        check_least_squares_loss(self, loss)
        network = bypass.detect_plain_bypass(model)
        if network is None:
            raise UsageError(
                f"{type(self).__name__} needs an unmodified Bypass network with an elementwise "
                f"activation, got a {type(model).__name__}; use the bypass backbone, or olf."
            )
        if penalty is not None and not 0 <= penalty < torch.inf:
            raise UsageError(f"penalty must be finite and not negative, got {penalty!r}.")
        output_weights.check_output_layer_size(network.output)
        super().__init__(model, loss, chunk_size)
        mark_learnable_activation(network.activation)  # it may be a user's module of any type
        self.network = network
        self.is_paper_preset = preset == "paper"
        self._initial_penalty = DEFAULT_PENALTY_BY_PRESET[preset] if penalty is None else penalty
        self._can_reduce_penalty = penalty is None

    @property
    def penalty(self) -> float:
        return self.memory.get("penalty", self._initial_penalty)

    def _initialize_model(self, batch: ShardedBatch) -> None:
        if self.network.has_initial_weights():
            bypass.apply_net_control(self.network, batch, self.is_paper_preset)
        elif self._can_reduce_penalty and self.penalty:
            self._reduce_penalty(batch)

    def _reduce_penalty(self, batch: ShardedBatch) -> None:
        """Lower the default penalty until a trial step does not raise a trained network's loss."""
        unpenalised = Objective(self.model, self.loss, batch)
        loss_before = unpenalised.compute_value()
        snapshot = [(p, p.clone()) for p in self.trainable_parameters.values()]
        for trial in range(MAX_PENALTY_TRIALS):
            self.memory["penalty"] = self._initial_penalty / 4**trial
            self._iterate(batch)
            loss_after = unpenalised.compute_value()
            for parameter, previous_value in snapshot:
                parameter.copy_(previous_value)
            del self.memory["curves"]
            if loss_after <= loss_before:
                return
        self.memory["penalty"] = 0.0

    def _iterate(self, batch: ShardedBatch) -> dict[str, float]:
        network = self.network
        is_first_iteration = "curves" not in self.memory
        if is_first_iteration:
            points = bypass.compute_penalty_points(network)
            self.memory["curves"] = evaluate_curves(network.activation, points)
        penalty = bypass.build_penalty(network, self.penalty, self.memory["curves"])
        objective = Objective(network, self.loss, batch, penalty if self.penalty else None)
        before = require_finite(objective.compute_value())
        value = self._update_output_weights(objective, before) if is_first_iteration else before

        directions, descent_rates = compute_unit_directions(
            network, self.loss, batch, self.penalty, whiten=not self.is_paper_preset
        )
        curvature = compute_unit_curvature(network, batch, self.penalty, directions)
        damping = 0.0 if self.is_paper_preset else FACTOR_DAMPING
        factors = solve_damped(curvature, descent_rates, damping)
        change = factors[:, None] * directions
        step = {"hidden.weight": change[:, :-1], "hidden.bias": change[:, -1]}
        value, step_fraction = objective.apply_step(step, value)
        report = {"factor": step_fraction * factors.mean().item()}
        value = self._update_curves(objective, value, report)
        value = self._update_output_weights(objective, value)
        report["multiplies"] = self._count_multiplies(batch.row_count)
        return self._finish_iteration(before, value, **report)

    def _update_curves(self, objective: Objective, value: float, report: dict[str, float]) -> float:
        """Train the activation, add to `report`, and return the objective's new `value`."""
        return value

    def _update_output_weights(self, objective: Objective, value: float) -> float:
        ridge = torch.zeros_like(self.network.output.weight[0])
        ridge[self.network.hidden.in_features :] = bypass.OUTPUT_WEIGHT_PENALTY * self.penalty
        return output_weights.solve_output_weights(objective, "output", value, ridge)

    def _count_layer_multiplies(self) -> int:
        """Count the multiplies of one row's forward pass, with one for each bias."""
        layers = self.network.hidden, self.network.output
        return sum(layer.out_features * (layer.in_features + 1) for layer in layers)

    def _count_multiplies(self, row_count: int) -> float:
        hidden, output = self.network.hidden, self.network.output
        fan_in, unit_count = hidden.in_features + 1, hidden.out_features
        # Per row: the gradient's forward pass and four more (the initial objective, two
        # backtracking trials and the basis for OWO), the backward pass, and the curvature.
        row_multiplies = (
            5 * self._count_layer_multiplies()
            + unit_count * (output.out_features + 1 + fan_in)
            + unit_count * (2 * fan_in + 1 + (unit_count + 1) / 2)
        )
        total = row_count * row_multiplies
        if not self.is_paper_preset:
            whitening_count = unit_count if fan_in <= MAX_INPUTS_FOR_UNIT_WHITENING else 1
            total += whitening_count * fan_in**2 * (row_count + fan_in / 6)
        total += unit_count**2 * (output.out_features + unit_count / 6)  # to solve for the factors
        return total + output_weights.count_owo_multiplies(output, row_count)


class AdActAlgorithm(UnitMOLF):
    """Algorithm 1 of the AdAct paper: MOLF, an optimal step for the curves, then OWO.

    It trains a `Bypass` with any elementwise activation. An untrained one starts with net control.

    Args:
        model: A `Bypass` network.
        loss: "squared_error", or "classification" with class indices as the targets.
        preset: "penalised" whitens the directions, damps the factors, and penalises the weights and
            curves. "paper" does none of that, and spaces the hinges over each unit's range.
        penalty: The strength of the penalty. By default the preset's.
        chunk_size: The rows in memory at a time. It affects only rounding.

    Example:
        >>> network = adactflow.convert(Bypass([4], outputs=2), "adact", x)
        >>> objective = AdActAlgorithm(network).step(x, y)
    """

    def _update_curves(self, objective: Objective, value: float, report: dict[str, float]) -> float:
        names = self._get_curve_names()
        if not names:
            return value
        _, gradient = objective.compute_gradient(names)
        direction = scale_direction(gradient, -1)
        (factor,) = objective.compute_optimal_factors(gradient, [direction])
        value, step_fraction = objective.apply_step(scale_direction(direction, factor), value)
        report["curve_factor"] = step_fraction * factor.item()
        return value

    def _get_curve_names(self) -> list[str]:
        names = get_trainable_curve_names(self.model)
        return [name for name in names if name in self.trainable_parameters]

    def _count_multiplies(self, row_count: int) -> float:
        total = super()._count_multiplies(row_count)
        curve_size = sum(self.trainable_parameters[n].numel() for n in self._get_curve_names())
        if curve_size:
            unit_multiplies = 2 * self.network.output.out_features + 4
            curve_multiplies = self.network.hidden.out_features * unit_multiplies
            total += row_count * (3 * self._count_layer_multiplies() + curve_multiplies)
        return total + 2 * curve_size


def molf(
    model: nn.Module, loss: str | RowLoss = "squared_error", **options: Any
) -> UnitMOLF | LayerMOLF:
    """Create the optimizer with multiple optimal learning factors (MOLF) that suits `model`.

    In the one-hidden-layer network with bypass weights, each unit has a factor, each step is an
    iteration over all the rows followed by OWO, and the options are those of `adact`: preset,
    penalty and chunk_size. In any other network each layer or group has a factor, each step takes a
    minibatch, and the options are those of `olf`: groups, lr and max_factor.

    Args:
        model: Any network.
        loss: "squared_error", or "classification" with class indices as the targets.
        **options: As above.

    Returns:
        A `UnitMOLF` or a `LayerMOLF`.

    Example:
        >>> objective = molf(model).step(x, y)
    """
    optimizer_type = LayerMOLF if bypass.detect_plain_bypass(model) is None else UnitMOLF
    registry.check_arguments("optimizer", "molf", optimizer_type, options)
    return optimizer_type(model, loss, **options)


molf.backbone = UnitMOLF.backbone  # type: ignore[attr-defined]


def compute_unit_directions(
    network: Bypass, loss: RowLoss, batch: ShardedBatch, penalty: float, whiten: bool
) -> tuple[Tensor, Tensor]:
    """Return each unit's search direction, with its bias last, and the descent rate along it."""
    penalised_weights = F.pad(network.hidden.weight.double(), (0, 1))  # biases are not penalised
    fan_in = penalised_weights.shape[1]
    hidden_output_weights = bypass.get_hidden_output_weights(network)
    whiten_each_unit = whiten and fan_in <= MAX_INPUTS_FOR_UNIT_WHITENING

    def sum_chunk(chunk: BatchChunk) -> list[Tensor]:
        inputs = bypass.append_bias_column(chunk.inputs)
        activations, slopes = bypass.compute_activations_and_slopes(network, inputs)
        outputs = network.output(torch.cat([inputs[:, :-1], activations], 1))
        errors = loss.encode_targets(outputs, chunk.targets) - outputs
        sums = [((errors @ hidden_output_weights) * slopes).T @ inputs]
        inputs = inputs.double()
        if whiten_each_unit:
            outer_products = (inputs[:, :, None] * inputs[:, None]).flatten(1)
            sums.append(slopes.double().square().T @ outer_products)
        elif whiten:
            sums.append(inputs.T @ inputs)
        return sums

    error_correlation, *moments = batch.compute_means(sum_chunk)
    negative_gradient = 2 * (error_correlation - penalty * penalised_weights / batch.row_count)
    identity = torch.eye(fan_in).to(penalised_weights)
    if whiten_each_unit:
        unit_gains = hidden_output_weights.square().sum(0)[:, None, None]
        matrices = unit_gains * moments[0].unflatten(1, identity.shape)
        penalty_hessian = penalty * F.pad(identity[:, :-1], (0, 1)) / batch.row_count
        matrices += penalty_hessian + UNIT_WHITENING_RIDGE * identity
        directions = torch.linalg.solve(matrices, negative_gradient)
    elif whiten:
        matrix = moments[0] + SHARED_WHITENING_RIDGE * identity
        directions = torch.linalg.solve(matrix, negative_gradient.T).T
    else:
        directions = negative_gradient
    directions = distributed.broadcast(directions)
    return directions, (negative_gradient * directions).sum(1)


def compute_unit_curvature(
    network: Bypass, batch: ShardedBatch, penalty: float, directions: Tensor
) -> Tensor:
    """Return the Gauss-Newton Hessian in the units' learning factors."""

    def sum_chunk(chunk: BatchChunk) -> list[Tensor]:
        inputs = bypass.append_bias_column(chunk.inputs)
        _, slopes = bypass.compute_activations_and_slopes(network, inputs)
        tangents = slopes * (inputs.double() @ directions.T)
        return [tangents.T @ tangents]

    (gram,) = batch.compute_means(sum_chunk)
    weights = bypass.get_hidden_output_weights(network).double()
    ridge = penalty * directions[:, :-1].square().sum(1) / batch.row_count
    return 2 * ((weights.T @ weights) * gram + ridge.diag())

"""OLF and MOLF for any network, on minibatches."""

import abc
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from adactflow.activations.parameters import curve_parameters
from adactflow.errors import UsageError
from adactflow.modules import get_trainable_parameters, is_matching_name
from adactflow.optim.base import SecondOrder
from adactflow.optim.losses import RowLoss
from adactflow.optim.objective import Direction, Objective, compute_dot, scale_direction
from adactflow.optim.sharded_batch import ShardedBatch

FACTOR_DAMPING = 0.01
MAX_MINIBATCH_TRIALS = 4


class _AdamWithLearningFactors(SecondOrder, torch.optim.Adam):  # type: ignore[misc]
    """Adam, with the update of each group of parameters scaled by an optimal factor."""

    def __init__(
        self,
        model: nn.Module,
        loss: str | RowLoss = "squared_error",
        groups: str | Sequence[str] | None = None,
        lr: float = 1e-3,
        max_factor: float = 10.0,
    ) -> None:
        if not max_factor > 0:
            raise UsageError(f"max_factor must be positive, got {max_factor!r}.")
        super().__init__(model, loss, lr=lr)
        self.groups = self._select_groups(groups)
        self.max_factor = max_factor

    @abc.abstractmethod
    def _select_groups(self, patterns: str | Sequence[str] | None) -> list[list[str]]:
        """Return the parameter names in each group."""

    def _iterate(self, batch: ShardedBatch) -> dict[str, float]:
        objective = Objective(self.model, self.loss, batch)
        value, gradient = objective.compute_gradient(list(self.trainable_parameters))
        updates = self._compute_adam_updates(gradient)
        directions = [{name: updates.pop(name) for name in group} for group in self.groups]
        factor, pass_count = self._update_groups(objective, value, gradient, directions)
        for name, update in updates.items():  # the parameters that are in no group
            self.trainable_parameters[name].add_(update)
        multiplies = batch.row_count * self._count_forward_multiplies(objective) * (3 + pass_count)
        return {"objective": value, "factor": factor, "multiplies": multiplies}

    def _compute_adam_updates(self, gradient: Direction) -> dict[str, Tensor]:
        """Advance Adam's moments and return its updates, leaving the parameters unchanged."""
        previous_values, updates = {}, {}
        for name, parameter in self.trainable_parameters.items():
            previous_values[name] = parameter.clone()
            parameter.grad = torch.empty_like(parameter).copy_(gradient[name])
        torch.optim.Adam.step(self)
        self.zero_grad()
        for name, parameter in self.trainable_parameters.items():
            updates[name] = parameter - previous_values[name]
            parameter.copy_(previous_values[name])
        return updates

    def _update_groups(
        self, objective: Objective, value: float, gradient: Direction, updates: Sequence[Direction]
    ) -> tuple[float, int]:
        """Scale and apply each group's update. Return the mean factor and the forward passes."""
        pass_count = 0
        if len(updates) == 1:  # a single factor is often at a bound, which needs no curvature
            descent_rate = -compute_dot(updates[0], gradient).item()
            if descent_rate <= 0:
                return 0.0, pass_count
            if self.memory.get("capped"):
                pass_count += 1
                # A parabola is still decreasing where its mean slope is half its initial slope.
                max_value = value - descent_rate * self.max_factor / 2
                max_step = scale_direction(updates[0], self.max_factor)
                if objective.apply_step(max_step, max_value, max_trials=1).step_fraction:
                    return self.max_factor, pass_count
        damping = FACTOR_DAMPING if len(updates) > 1 else 0.0
        factors = objective.compute_optimal_factors(gradient, updates, damping)
        factors = factors.clamp(0, self.max_factor)  # the optimum for one minibatch overfits it
        step: dict[str, Tensor] = {}
        for update, factor in zip(updates, factors, strict=True):
            step |= scale_direction(update, factor)
        result = objective.apply_step(step, value, MAX_MINIBATCH_TRIALS)
        mean_factor = result.step_fraction * factors.mean().item()
        self.memory["capped"] = mean_factor == self.max_factor
        return mean_factor, pass_count + 3 * len(updates) + 1


class OLF(_AdamWithLearningFactors):
    """Adam, with one optimal learning factor on the update of a group of parameters.

    `step` returns the minibatch's loss before the step.

    Args:
        model: Any network.
        loss: "squared_error", or "classification" with class indices as the targets.
        groups: Patterns for the names of the group's parameters or modules, such as "layer4.*".
            By default the learnable activations, or every parameter if there are none.
        lr: Adam's learning rate.
        max_factor: The largest multiple of Adam's update.

    Example:
        >>> objective = OLF(model, lr=0.01).step(x, y)
    """

    def _select_groups(self, patterns: str | Sequence[str] | None) -> list[list[str]]:
        if patterns is None:
            return [get_trainable_curve_names(self.model) or list(self.trainable_parameters)]
        return [[name for group in _group_by_pattern(self.model, patterns) for name in group]]


class LayerMOLF(_AdamWithLearningFactors):
    """Adam, with jointly optimal learning factors on the updates of the layers or groups.

    Args:
        model: Any network.
        loss: "squared_error", or "classification" with class indices as the targets.
        groups: A pattern for each group's parameters or modules; the rest take Adam's update. By
            default each layer is a group, with the normalisation and activation that follow it.
        lr: Adam's learning rate.
        max_factor: The largest multiple of Adam's update.

    Example:
        >>> objective = LayerMOLF(model).step(x, y)
    """

    def _select_groups(self, patterns: str | Sequence[str] | None) -> list[list[str]]:
        if patterns is not None:
            return _group_by_pattern(self.model, patterns)
        groups: list[list[str]] = []
        for name, parameter in self.trainable_parameters.items():
            if not groups or (name.endswith("weight") and parameter.ndim > 1):
                groups.append([])
            groups[-1].append(name)
        return groups


def get_trainable_curve_names(model: nn.Module) -> list[str]:
    """Return the names of the trainable parameters of the learnable activations."""
    curves = set(curve_parameters(model))
    return [name for name, p in get_trainable_parameters(model).items() if p in curves]


def _group_by_pattern(model: nn.Module, patterns: str | Sequence[str]) -> list[list[str]]:
    """Return the parameter names that each pattern is the first to match."""
    if isinstance(patterns, str | int):  # YAML parses a module name such as "0" as an integer
        patterns = [patterns]
    if not patterns:
        raise UsageError("groups is empty; pass a pattern, or None for the default.")
    remaining_names = list(get_trainable_parameters(model))
    groups = []
    for pattern in patterns:
        group = [name for name in remaining_names if is_matching_name(name, str(pattern))]
        if not group:
            raise UsageError(
                f"The pattern {pattern!r} in groups matches no parameter outside earlier groups. "
                f"Parameter names include {', '.join(list(get_trainable_parameters(model))[:4])}."
            )
        groups.append(group)
        remaining_names = [name for name in remaining_names if name not in group]
    return groups

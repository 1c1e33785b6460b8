"""Operations on a learnable activation of any type, and weight decay for its parameters."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from adactflow import distributed
from adactflow.activations.parameters import find_activation_modules
from adactflow.activations.spline import Spline
from adactflow.activations.state import INITIAL_VALUES_ATTRIBUTE, is_reused, record_initial_values
from adactflow.optim.update_hooks import add_update_context

DECAY_MARKER_ATTRIBUTE = "_adactflow_decay_hooks"


def evaluate_curves(
    activation: nn.Module, points: Tensor, parameters: Mapping[str, Tensor] | None = None
) -> Tensor:
    """Evaluate at `points` of shape (channels, n), with `parameters` in place of the module's."""
    if parameters is None:
        return activation(points.T).T
    return torch.func.functional_call(activation, dict(parameters), points.T).T


def space_knots_evenly(activation: nn.Module, low: Tensor, high: Tensor) -> None:
    """Move each channel's knots to span `low` to `high`, if `activation` is a new `Spline`."""
    if not isinstance(activation, Spline) or is_reused(activation):
        return
    if len(activation.knots) == 1:  # shared by all channels
        low, high = low.amin(0, keepdim=True), high.amax(0, keepdim=True)
    high = torch.where(high > low, high, low + 1)
    fractions = torch.linspace(0, 1, activation.knots.shape[1]).to(low)
    activation.move_knots(torch.lerp(low[:, None], high[:, None], fractions))


def record_missing_initial_values(model: nn.Module) -> None:
    """Record the current values of the plugin activations that `convert` did not insert."""
    covered_modules: set[nn.Module] = set()
    for activation in find_activation_modules(model):
        if activation not in covered_modules and INITIAL_VALUES_ATTRIBUTE not in vars(activation):
            record_initial_values(activation)
        covered_modules.update(activation.modules())


def map_initial_values(model: nn.Module) -> dict[Tensor, Tensor]:
    """Map each activation parameter that did not start at 0 to its initial value, on the CPU."""
    initial_values: dict[Tensor, Tensor] = {}
    for activation in find_activation_modules(model):
        recorded = vars(activation).get(INITIAL_VALUES_ATTRIBUTE, {})
        for name, parameter in activation.named_parameters():
            if name in recorded and recorded[name].shape == parameter.shape:
                initial_values.setdefault(parameter, recorded[name])
    return initial_values


def decay_towards_initial_values(optimizer: Optimizer, model: nn.Module) -> None:
    """Make `weight_decay` pull the learnable activations of `model` to their initial values.

    The built-in activations learn an offset from their initial values. During a step, `optimizer`
    sees any other activation's parameters as such offsets too, so its type of decay is irrelevant.
    """
    record_missing_initial_values(model)
    if DECAY_MARKER_ATTRIBUTE in vars(optimizer) or not map_initial_values(model):
        return
    vars(optimizer)[DECAY_MARKER_ATTRIBUTE] = True

    @functools.cache
    def get_initial_values() -> dict[Tensor, Tensor]:
        """Return rank 0's values. They are read at the first step, after a checkpoint's load."""
        return {
            parameter: _distribute_like(distributed.broadcast(value.to(parameter)), parameter)
            for parameter, value in map_initial_values(model).items()
        }

    @contextlib.contextmanager
    def subtract_initial_values() -> Iterator[None]:
        initial_values = get_initial_values()
        groups = [group for group in optimizer.param_groups if group.get("weight_decay")]
        decayed = [
            p for g in groups for p in g["params"] if p.requires_grad and p in initial_values
        ]
        for parameter in decayed:
            parameter.detach().sub_(initial_values[parameter])
        yield
        for parameter in decayed:
            parameter.detach().add_(initial_values[parameter])

    add_update_context(optimizer, subtract_initial_values)


def _distribute_like(value: Tensor, parameter: Any) -> Tensor:
    """Shard `value` in the same way if FSDP has sharded `parameter`."""
    if not hasattr(parameter, "device_mesh"):
        return value
    from torch.distributed.tensor import distribute_tensor  # slow to import

    return distribute_tensor(value, parameter.device_mesh, parameter.placements)

"""Let Torch-Pruning remove channels of piecewise activations. Importing this applies it.

Torch-Pruning has no global registry of pruners, so each new dependency graph is given one.
"""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch_pruning import BasePruningFunc, DependencyGraph

from adactflow.activations.parameters import find_activation_modules
from adactflow.activations.piecewise import Piecewise
from adactflow.activations.state import INITIAL_VALUES_ATTRIBUTE
from adactflow.conversion.replacement import REPLACEMENTS_ATTRIBUTE, get_replacements
from adactflow.conversion.runtime import FALLBACK_ATTRIBUTE, PerCallSite

NORM_LAYERS = _NormBase | nn.GroupNorm | nn.LayerNorm

_build_dependency = DependencyGraph.build_dependency


class PiecewisePruner(BasePruningFunc):
    """Removes the curves of pruned channels from the piecewise activations of `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def prune_out_channels(self, layer: Piecewise, idxs: Sequence[int]) -> Piecewise:
        if layer.channels > 1:
            _select_channels(layer, sorted(set(range(layer.channels)) - set(idxs)))
            _update_conversion_records(self.model, layer)
        return layer

    def get_out_channels(self, layer: Piecewise) -> int | None:
        return layer.channels if layer.channels > 1 else None  # one curve fits any width

    prune_in_channels = prune_out_channels
    get_in_channels = get_out_channels


@torch.no_grad()
def _select_channels(activation: Piecewise, indices: list[int]) -> None:
    """Keep the rows at `indices` of each tensor that has one row for each channel."""
    leading_shape = (activation.channels,)
    for name, parameter in list(activation.named_parameters(recurse=False)):
        if parameter.shape[:1] == leading_shape:
            selected = nn.Parameter(parameter[indices], parameter.requires_grad)
            selected.grad = None if parameter.grad is None else parameter.grad[indices]
            setattr(activation, name, selected)
    for name, buffer in list(activation.named_buffers(recurse=False)):
        if buffer.shape[:1] == leading_shape:
            setattr(activation, name, buffer[indices])
    state = vars(activation)
    if INITIAL_VALUES_ATTRIBUTE in state:
        state[INITIAL_VALUES_ATTRIBUTE] = {
            name: values[indices] if values.shape[:1] == leading_shape else values
            for name, values in state[INITIAL_VALUES_ATTRIBUTE].items()
        }
    activation.channels = len(indices)
    if "_arguments" in state:  # `reset_parameters` calls the constructor with these
        args, kwargs = activation._arguments
        arguments = inspect.signature(type(activation)).bind(*args, **kwargs)
        arguments.arguments["channels"] = len(indices)
        activation._arguments = arguments.args, arguments.kwargs
        state.pop("_settings", None)


def _update_conversion_records(model: nn.Module, activation: Piecewise) -> None:
    """Store the channel count of `activation` where `convert` recorded it."""
    for module in model.modules():
        if REPLACEMENTS_ATTRIBUTE not in vars(module):
            continue
        replacements = get_replacements(module)
        specs = replacements[-1].specs
        for index, member in enumerate(module if isinstance(module, PerCallSite) else [module]):
            if activation not in member.modules() or (spec := specs[index]) is None:
                continue
            specs[index] = spec._replace(channels=activation.channels)
            vars(module)[REPLACEMENTS_ATTRIBUTE] = [item.to_dict() for item in replacements]
            if fallback := vars(module).get(FALLBACK_ATTRIBUTE):
                vars(module)[FALLBACK_ATTRIBUTE] = activation.channels, *fallback[1:]


def _hide_operators(_: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    """Return `y` as one elementwise operator, without those that compute the tables."""
    return inputs[0] + (y - inputs[0]).detach()


def _copy_output(_: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    """Give a norm that ends with an activation, as in timm, an output node of its own."""
    return y.clone()


@functools.wraps(_build_dependency)
def _build_dependency_with_pruner(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    pruner = PiecewisePruner(model)
    # Torch-Pruning walks the autograd graph, and identifies a layer by the node of its output.
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Piecewise):
                if type(module) not in self.CUSTOMIZED_PRUNERS:
                    self.register_customized_layer(type(module), pruner)
                hooks.enter_context(module.register_forward_hook(_hide_operators))
            elif isinstance(module, NORM_LAYERS) and find_activation_modules(module):
                hooks.enter_context(module.register_forward_hook(_copy_output))
        return _build_dependency(self, model, *args, **kwargs)


DependencyGraph.build_dependency = _build_dependency_with_pruner

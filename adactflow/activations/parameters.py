"""Find the learnable activations in a model, and group their parameters for an optimizer."""

from typing import Any

from torch import nn

from adactflow.activations.piecewise import Piecewise
from adactflow.activations.state import INITIAL_VALUES_ATTRIBUTE, record_initial_values
from adactflow.plugins import registry

ACTIVATION_MARKER_ATTRIBUTE = "_adactflow_curve"
PEFT_WRAPPER_CHILD_NAMES = {"original_module", "modules_to_save"}


def mark_learnable_activation(module: nn.Module) -> None:
    """Mark `module`, which may have any type, and record its initial values if it has none."""
    vars(module)[ACTIVATION_MARKER_ATTRIBUTE] = True
    if INITIAL_VALUES_ATTRIBUTE not in vars(module):  # `module` may already be trained.
        record_initial_values(module)


def find_activation_modules(model: nn.Module) -> list[nn.Module]:
    """Return the piecewise, marked and plugin activations in `model`, with their submodules."""
    plugin_targets = registry.get_plugin_names_by_target("activation")
    activations = (
        module
        for module in model.modules()
        if isinstance(module, Piecewise)
        or ACTIVATION_MARKER_ATTRIBUTE in vars(module)
        # Fixed activations such as nn.ReLU are plugins too.
        or (registry.format_target(type(module)) in plugin_targets and list(module.parameters()))
    )
    return list(dict.fromkeys(m for activation in activations for m in activation.modules()))


def find_active_activation_modules(model: nn.Module) -> list[nn.Module]:
    """Return `find_activation_modules`, without the originals that PEFT has replaced by copies."""
    wrappers = [m for m in model.modules() if m._modules.keys() == PEFT_WRAPPER_CHILD_NAMES]
    originals = {
        m for wrapper in wrappers for m in wrapper.get_submodule("original_module").modules()
    }
    return [module for module in find_activation_modules(model) if module not in originals]


def curve_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of the learnable activations in `model`, including frozen ones.

    This covers both the activations that `convert` inserted and those that `model` was built with.

    Args:
        model: Any module.

    Returns:
        The distinct parameters, in module order.

    Example:
        >>> parameters = adactflow.curve_parameters(model)
        >>> optimizer = torch.optim.Adam(parameters, lr=0.02)  # trains only the activations
    """
    modules = find_active_activation_modules(model)
    return list(dict.fromkeys(p for module in modules for p in module.parameters(recurse=False)))


def parameter_groups(
    model: nn.Module,
    lr: float | None = None,
    curve_lr: float | None = None,
    weight_decay: float | None = None,
) -> list[dict[str, Any]]:
    """Split the trainable parameters into optimizer groups named "weights" and "curves".

    An empty group is omitted. For an argument that is None, the optimizer's default applies.

    Args:
        model: Any module.
        lr: The learning rate.
        curve_lr: The learning rate of the learnable activations. It defaults to `lr`.
        weight_decay: The decay of the weights. If it is set, the activations get a decay of 0.

    Returns:
        The groups, to pass as the first argument of any torch optimizer.

    Example:
        >>> optimizer = torch.optim.AdamW(adactflow.parameter_groups(model, lr=1e-3, curve_lr=2e-2))
    """
    activation_parameters = set(curve_parameters(model))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = [parameter for parameter in trainable if parameter not in activation_parameters]
    curves = [parameter for parameter in trainable if parameter in activation_parameters]
    curve_lr = lr if curve_lr is None else curve_lr
    curve_decay = None if weight_decay is None else 0.0
    groups: list[dict[str, Any]] = [
        {"name": "weights", "params": weights, "lr": lr, "weight_decay": weight_decay},
        {"name": "curves", "params": curves, "lr": curve_lr, "weight_decay": curve_decay},
    ]
    groups = [group for group in groups if group["params"]]
    return [{key: value for key, value in group.items() if value is not None} for group in groups]

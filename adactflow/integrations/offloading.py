"""Access the weights that Accelerate has offloaded, which are on the meta device between calls."""

from typing import Any

import torch
from torch import Tensor, nn


def get_execution_device(module: nn.Module) -> torch.device | None:
    """Return the device on which `module` runs if its weights are offloaded, and otherwise None."""
    hook = _get_offload_hook(module)
    return torch.device(hook.execution_device) if hook else None


def read_offloaded_tensor(module: nn.Module, name: str) -> Tensor | None:
    """Return the value of the tensor `name` of `module`, or None if it is not offloaded."""
    hook = _get_offload_hook(module)
    return hook.weights_map[name] if hook and getattr(module, name).is_meta else None


def write_offloaded_tensor(module: nn.Module, name: str, value: Tensor) -> None:
    """Make `module` load `value` from memory in place of its offloaded tensor `name`."""
    weights = _get_offload_hook(module).weights_map
    weights.dataset.state_dict[weights.prefix + name] = value


def _get_offload_hook(module: nn.Module) -> Any:
    hook = vars(module).get("_hf_hook")
    hooks = getattr(hook, "hooks", [hook])  # a SequentialHook combines several
    return next((hook for hook in hooks if getattr(hook, "offload", False)), None)

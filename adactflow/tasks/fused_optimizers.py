"""Use PyTorch's fused optimizers, which update all the parameters in a few kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from adactflow.ops.operands import is_plain_tensor
from adactflow.optim.config import OptimizerConfig
from adactflow.optim.muon import Muon, match_strides
from adactflow.readback import DelayedScalar
from adactflow.tasks.model import TaskModel

FUSABLE_TYPES = Adam, AdamW, SGD, Muon


def build_first_order_optimizer(
    config: OptimizerConfig, module: TaskModel, groups: list[dict[str, Any]], row_count: int
) -> Optimizer:
    """Build the optimizer for `groups` of the parameters of `module`, fused if possible."""
    fused_args = {"fused": True} if _can_fuse(config, module) else {}
    optimizer = config.build_optimizer(
        groups, row_count=row_count, network=module.network, **fused_args
    )
    if type(optimizer) in FUSABLE_TYPES:
        # Lightning does not clip gradients for an optimizer that would unscale them itself.
        optimizer._step_supports_amp_scaling = False
        optimizer.register_load_state_dict_post_hook(_adapt_loaded_state)
    if type(optimizer) is SGD:
        for group in optimizer.param_groups:
            if group["fused"] and group["momentum"] and not group["dampening"]:
                # Fused SGD fails on a parameter whose first gradient comes after the first step.
                for parameter in group["params"]:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def is_fused(optimizer: Optimizer) -> bool:
    # The groups decide, since a run that resumes from an unfused optimizer's state stays unfused.
    return type(optimizer) in FUSABLE_TYPES and all(g["fused"] for g in optimizer.param_groups)


def skip_step_if(optimizer: Optimizer, flag: Tensor) -> None:
    """Make the next fused step a no-op if the float32 scalar `flag` is 1, as GradScaler does."""
    if isinstance(optimizer, Muon):  # It reads the flag once the backward pass has been queued.
        optimizer.skip_flag = DelayedScalar(flag)
    else:
        optimizer.found_inf = flag  # type: ignore[attr-defined]


def _can_fuse(config: OptimizerConfig, module: nn.Module) -> bool:
    parameters = [p for p in module.parameters() if p.requires_grad]
    is_sharded = not all(map(is_plain_tensor, parameters))
    return (
        config.factory in FUSABLE_TYPES
        and not config.optimizer_args.keys() & {"fused", "foreach", "differentiable", "dampening"}
        and not (config.factory is SGD and is_sharded)  # DTensor has no rule for fused SGD.
        and all(map(_is_dense_float, parameters))
        and not any(getattr(layer, "sparse", False) is True for layer in module.modules())
    )


def _is_dense_float(parameter: Tensor) -> bool:
    return parameter.is_floating_point() and (
        parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    )


def _adapt_loaded_state(optimizer: Optimizer) -> None:
    """Make a state usable that was saved with another `fused` setting or memory format."""
    if not optimizer.defaults["fused"]:
        for group in optimizer.param_groups:
            group["fused"] = optimizer.defaults["fused"]
    # The fused kernels pair a parameter's elements with its state's by their order in memory.
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                state[name] = match_strides(value, parameter)

"""FSDP training that writes the same checkpoints as an unsharded run."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from adactflow import distributed
from adactflow.activations.parameters import curve_parameters
from adactflow.callbacks.optimization import separate_parameters
from adactflow.modules import iterate_named_tensors
from adactflow.tasks.model import TaskModel

# A block with fewer parameters is gathered together with its parent module.
MIN_BLOCK_PARAMETERS = 1_000_000


class FullyShardedStrategy(DDPStrategy):
    """Shards a module's weights, gradients and optimizer state with `fully_shard`.

    Learnable activations are replicated, because they are small and are read outside the forward
    pass. Lightning's FSDPStrategy would flatten them together with the weights, and it does not run
    on CPUs, where this strategy is tested.
    """

    def configure_ddp(self) -> None:
        module: Any = self.lightning_module
        options: dict[str, Any] = {}
        if isinstance(module, TaskModel):
            roots = [module.network]
        else:
            for _, tensor in iterate_named_tensors(module):  # the user may not have seeded them
                tensor.detach().copy_(distributed.broadcast(tensor))
            if module.automatic_optimization:
                self.model = _StepCaller(module)
                roots = [self.model]
            else:  # the step updates the weights, so they cannot stay gathered throughout it
                roots = list(_find_callable_children(module))
                options["reshard_after_forward"] = True
        curves = set(curve_parameters(module))
        unshardable = curves | {p for p in module.parameters() if p.ndim == 0}
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        for root in roots:
            root.to(memory_format=torch.contiguous_format)
            for block in (*reversed(_find_large_blocks(root)), root):  # children before parents
                fully_shard(block, mesh=mesh, ignored_params=unshardable, **options)
                _follow_requires_grad(block)
        self.replicated_parameters = {p for p in module.parameters() if not isinstance(p, DTensor)}
        for parameter in self.replicated_parameters:
            if parameter.is_floating_point():  # a frozen one may be unfrozen later
                was_trainable = parameter.requires_grad
                parameter.requires_grad_().register_post_accumulate_grad_hook(_average_gradient)
                parameter.requires_grad_(was_trainable)
        module.clip_gradients = _clip_gradients
        precision = self.precision_plugin
        if isinstance(precision, MixedPrecision) and precision.scaler is not None:
            scaler = PartlyShardedGradScaler(self.root_device.type)
            scaler.load_state_dict(precision.scaler.state_dict())
            precision.scaler = scaler

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        if not isinstance(self.lightning_module, TaskModel):
            for optimizer in self.optimizers:  # a GPU's kernels cannot update both types at once
                separate_parameters(optimizer, self.replicated_parameters)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return _gather_state(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        return _gather_state(super().optimizer_state(optimizer))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for index, state in stored["state"].items():
                state.update({k: _shard_like(v, parameters[index]) for k, v in state.items()})
        super().load_optimizer_state_dict(checkpoint)


class _StepCaller(nn.Module):
    """Lightning runs each step through this wrapper, as it does through DDP's.

    The weights are thus gathered for the whole step, however the step reaches them.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class PartlyShardedGradScaler(torch.amp.GradScaler):
    """Accepts sharded and replicated gradients in one optimizer, unlike PyTorch's scalers."""

    @torch.no_grad()
    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: Tensor,
        found_inf: Tensor,
        allow_fp16: bool,
    ) -> dict[torch.device, Tensor]:
        for gradient in itertools.chain(*_get_gradient_groups(optimizer)):
            local_shard = gradient.to_local() if isinstance(gradient, DTensor) else gradient
            torch._amp_foreach_non_finite_check_and_unscale_([local_shard], found_inf, inv_scale)
        # If the shard of one rank has overflowed, all ranks must skip the step.
        return {found_inf.device: distributed.all_reduce_max(found_inf)}


def _find_large_blocks(network: nn.Module) -> list[nn.Module]:
    container_types = nn.Sequential | nn.ModuleList
    layer_class_names = getattr(network, "_no_split_modules", None) or ()  # as in transformers
    return [
        block
        for module in network.modules()
        if isinstance(module, container_types)
        for block in module.children()
        if not isinstance(block, container_types)
        if any(cls.__name__ in layer_class_names for cls in type(block).__mro__)
        or sum(p.numel() for p in block.parameters()) >= MIN_BLOCK_PARAMETERS
    ]


def _find_callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _find_callable_children(child)
        elif list(child.parameters()):
            yield child


def _follow_requires_grad(block: nn.Module) -> None:
    """FSDP reads `requires_grad` only once, so a weight that is unfrozen later would not train."""
    shards = [
        (layer, name, parameter)
        for layer in block.modules()
        for name, parameter in layer.named_parameters(recurse=False)
    ]

    def update_gathered_parameters(*_: Any) -> None:
        for layer, name, shard in shards:
            getattr(layer, name).requires_grad = shard.requires_grad

    block.register_forward_pre_hook(update_gathered_parameters)


def _shard_like(value: Any, parameter: Tensor) -> Any:
    if not (isinstance(parameter, DTensor) and getattr(value, "shape", None) == parameter.shape):
        return value
    full_tensor = value.to(parameter.device).contiguous()
    return distribute_tensor(full_tensor, parameter.device_mesh, parameter.placements)


def _get_gradient_groups(optimizer: torch.optim.Optimizer) -> list[list[Tensor]]:
    """Return the sharded gradients and the replicated ones."""
    gradients = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
    return [[g for g in gradients if isinstance(g, DTensor) == flag] for flag in (True, False)]


def _clip_gradients(
    optimizer: torch.optim.Optimizer,
    gradient_clip_val: float | None = None,
    gradient_clip_algorithm: str | None = None,
) -> None:
    if not gradient_clip_val:
        return
    groups = _get_gradient_groups(optimizer)
    if gradient_clip_algorithm == "value":
        for gradient in itertools.chain(*groups):
            gradient.clamp_(-gradient_clip_val, gradient_clip_val)
        return
    # One norm for each group, because PyTorch cannot mix sharded and replicated gradients.
    norms = [nn.utils.get_total_norm(group) for group in groups if group]
    total_norm = torch.stack(tree_map_only(DTensor, DTensor.full_tensor, norms)).norm()
    scale = (gradient_clip_val / (total_norm + 1e-6)).clamp(max=1)
    for gradient in itertools.chain(*groups):
        gradient.mul_(scale)


def _average_gradient(parameter: Tensor) -> None:
    assert parameter.grad is not None
    (total,) = distributed.all_reduce_sum([parameter.grad])
    parameter.grad.copy_(total / distributed.get_world_size())


def _gather_state(state: Any) -> Any:
    return tree_map_only(DTensor, lambda tensor: tensor.full_tensor().cpu(), state)

"""PyTorch's Muon and AdamW, combined into one optimizer for a whole network."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from adactflow.errors import UsageError
from adactflow.optim.parameter_roles import find_hidden_matrices
from adactflow.readback import DelayedScalar

MUON_SETTINGS = ("lr", "weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn")
ADAMW_SETTINGS = ("lr", "weight_decay", "betas", "eps", "fused")
DEFAULT_ADAMW_LR_RATIO = 0.5


class Muon(Optimizer):
    """`torch.optim.Muon` for the hidden weight matrices, and AdamW for all other parameters.

    A convolution's filters form one matrix, with a row for each output channel. AdamW takes the
    embeddings, the head, the norms, the biases and the learnable activations.

    Args:
        params: The parameters of `network`, or groups of them. A group's own `lr` applies to all
            its parameters. Its matrices move to a new group, named "matrices".
        network: The network, whose layers tell which parameters are hidden matrices.
        lr: Muon's learning rate.
        adamw_lr: AdamW's learning rate; by default half of `lr`.
        weight_decay: The decoupled weight decay of both.
        momentum: Muon's momentum.
        nesterov: Whether that is Nesterov momentum.
        ns_steps: The number of Newton-Schulz iterations that orthogonalize an update.
        adjust_lr_fn: How `lr` scales with a matrix's shape: "original" or "match_rms_adamw".
        betas: AdamW's coefficients for the averages of the gradient and of its square.
        eps: The term that AdamW adds to its denominator.
        fused: Use AdamW's fused kernel.

    Example:
        >>> optimizer = Muon(adactflow.parameter_groups(model, curve_lr=0.02), model, lr=0.02)
    """

    skip_flag: DelayedScalar | None = None  # While its value is not 0, a step changes nothing.

    def __init__(
        self,
        params: Iterable[Any],
        network: nn.Module,
        lr: float = 0.02,
        adamw_lr: float | None = None,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str = "original",
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        fused: bool | None = None,
    ) -> None:
        if adamw_lr is not None and not adamw_lr >= 0:
            raise UsageError(f"adamw_lr must not be negative, got {adamw_lr}.")
        self.adamw_lr = lr * DEFAULT_ADAMW_LR_RATIO if adamw_lr is None else adamw_lr
        self.output_axes = find_hidden_matrices(network)
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "betas": tuple(betas),
            "eps": eps,
            "fused": fused,
        }
        # Their constructors validate the settings.
        torch.optim.Muon([torch.zeros(1, 1)], **_select(defaults, MUON_SETTINGS))
        torch.optim.AdamW([torch.zeros(1)], **_select(defaults, ADAMW_SETTINGS))
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | _select(vars(self), ("adamw_lr", "output_axes"))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add the group's hidden matrices and its other parameters as separate groups."""
        super().add_param_group({"lr": None, **param_group})
        group = self.param_groups.pop()
        for is_muon, default_lr in ((True, self.defaults["lr"]), (False, self.adamw_lr)):
            is_member = [(p in self.output_axes) == is_muon for p in group["params"]]
            members = {
                key: [item for item, flag in zip(group[key], is_member, strict=True) if flag]
                for key in group.keys() & {"params", "param_names"}
            }
            settings = {"is_muon": is_muon, "lr": param_group.get("lr", default_lr)}
            if is_muon and "name" in group:  # LearningRateMonitor requires distinct names.
                settings["name"] = f"{group['name']}/matrices"
            if any(is_member):
                self.param_groups.append(group | members | settings)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients, and return the result of `closure`."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self.skip_flag is not None and self.skip_flag.read():
            return loss
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                (self._step_muon if group["is_muon"] else self._step_adamw)(parameters, group)
        return loss

    def _step_adamw(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        adamw = torch.optim.AdamW(parameters, **_select(group, ADAMW_SETTINGS))
        adamw.state = self.state
        adamw.step()

    def _step_muon(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """PyTorch's Muon takes only matrices, so it updates views of the weights and the state."""
        state_by_matrix = {}
        for weight in weights:
            assert weight.grad is not None
            state = self.state[weight]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(weight)
            # These may have another memory format than `weight`, after loading or casting.
            state["momentum_buffer"] = match_strides(state["momentum_buffer"], weight)
            gradient = match_strides(weight.grad, weight)
            matrix, matrix.grad, momentum = (
                _view_as_matrix(tensor.detach(), self.output_axes[weight])
                for tensor in (weight, gradient, state["momentum_buffer"])
            )
            state_by_matrix[matrix] = {"momentum_buffer": momentum}
        muon = torch.optim.Muon(list(state_by_matrix), **_select(group, MUON_SETTINGS))
        muon.state.update(state_by_matrix)
        is_adapted = _avoids_bfloat16(weights[0]) or hasattr(weights[0], "device_mesh")
        with _OrthogonalizationInput() if is_adapted else contextlib.nullcontext():
            muon.step()


class _OrthogonalizationInput(TorchFunctionMode):
    """Replaces the cast to bfloat16 with which PyTorch's Newton-Schulz iteration begins.

    It chooses the dtype, and gathers a sharded update once, since each of the iteration's products
    would otherwise communicate.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (func is Tensor.bfloat16 or kwargs.get("dtype") is torch.bfloat16):
            return func(*args, **kwargs)
        update = args[0]
        full_dtype = torch.promote_types(update.dtype, torch.float32)
        update = update.to(full_dtype if _avoids_bfloat16(update) else torch.bfloat16, copy=True)
        if hasattr(update, "device_mesh"):
            from torch.distributed.tensor import Replicate  # slow to import

            return update.redistribute(placements=[Replicate()] * update.device_mesh.ndim)
        return update


def _avoids_bfloat16(tensor: Tensor) -> bool:
    """Most CPUs emulate bfloat16, several times more slowly than float32."""
    return tensor.is_cpu or tensor.dtype == torch.float64


def match_strides(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Return `tensor`, copied if necessary into the memory format of `parameter`."""
    is_matching = tensor.stride() == parameter.stride()
    return tensor if is_matching else torch.empty_like(parameter).copy_(tensor)


def _view_as_matrix(tensor: Tensor, output_axis: int) -> Tensor:
    if tensor.ndim == 2:
        return tensor.T if output_axis else tensor
    # The order of the columns does not affect the update, so they keep their order in memory.
    inner_axes = sorted(range(1, tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(0, *inner_axes).view(len(tensor), -1)


def _select(settings: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: settings[name] for name in names}

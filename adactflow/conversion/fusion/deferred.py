"""The functions that fused methods call in place of `layer(x)`, `a + b` and `a * b`.

Calling a norm returns a `Deferred` in place of its output. If a piecewise activation consumes it,
one kernel computes both; any other consumer gets a tensor from `materialize`. Each call decides
anew, so hooks and layers that are added after conversion take effect.

These functions run for every layer in every step, so they avoid further Python calls.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.nn import Module

from adactflow.activations.piecewise import Piecewise
from adactflow.integrations.vision import NORM_CHILD_NAMES
from adactflow.ops import Norm, dispatch, piecewise
from adactflow.ops.backends import has_kernels
from adactflow.ops.statistics import compute_statistics
from adactflow.ops.torch_internals import (
    can_bypass_module_call,
    get_execution_mode,
    get_tensor_attributes,
    is_valid_norm_input,
)

# The attribute of a fused `forward` that holds a variant which takes and returns a `Deferred`.
DEFERRED_FORWARD_ATTRIBUTE = "_adactflow_deferred_forward"
KERNEL_CONTEXTS = ("eager", "traced")

# Layers are identified by their `forward`, which excludes subclasses that override it.
BATCH_NORM_FORWARD = nn.BatchNorm2d.forward
PIECEWISE_FORWARD = Piecewise.forward
IDENTITY_FORWARD = nn.Identity.forward
# These return a new tensor, and keep no reference to it.
LINEAR_FORWARDS = (nn.Conv2d.forward, nn.Linear.forward, nn.Conv1d.forward, nn.Conv3d.forward)


class Deferred:
    """An immutable stand-in for `norm(x) + residual`, for `activation(x)`, or for `x` alone.

    It is evaluated in the gradient mode of its creation, which any call can change in between.
    """

    __slots__ = "activation", "is_grad_enabled", "is_private", "norm", "residual", "x"

    def __init__(
        self,
        x: Tensor,
        is_private: bool,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        activation: Piecewise | None = None,
    ) -> None:
        self.x = x
        self.is_private = is_private  # no other code has its tensors, so none can modify them
        self.norm = norm
        self.residual = residual
        self.activation = activation
        if norm is not None or activation is not None:
            self.is_grad_enabled = is_grad_enabled()


def materialize(value: Any) -> Any:
    """Evaluate `value` if it is a `Deferred`, and otherwise return it unchanged."""
    if type(value) is not Deferred:
        return value
    norm = value.norm
    if norm is None and value.activation is None:
        return value.x
    if value.is_grad_enabled != is_grad_enabled():
        with torch.set_grad_enabled(value.is_grad_enabled):
            return materialize(value)
    if norm is None:
        return value.activation.forward_fused(value.x)  # type: ignore[union-attr]
    normalized = _apply_norm(value.x, norm)
    return normalized if value.residual is None else normalized + value.residual


def materialize_if_shared(value: Any) -> Any:
    """Evaluate `value` if it is a `Deferred` whose tensors other code could modify in place."""
    return value if type(value) is not Deferred or value.is_private else materialize(value)


def call_layer(layer: Any, argument: Any) -> Any:
    """Return `layer(argument)`, possibly as a `Deferred`. `layer` can be any callable."""
    if not (isinstance(layer, Module) and can_bypass_module_call(layer)):
        return layer(materialize(argument))
    forward = type(layer).forward
    if forward is PIECEWISE_FORWARD:
        return _call_piecewise(layer, argument)  # type: ignore[arg-type]
    if forward is IDENTITY_FORWARD:
        return argument if type(argument) is Deferred else layer(argument)
    if type(argument) is not Deferred:
        if type(argument) is not Tensor or get_execution_mode() not in KERNEL_CONTEXTS:
            return layer(argument)
        x = argument
        is_private = False
    elif argument.norm is None and argument.activation is None:
        x = argument.x
        is_private = argument.is_private
    else:
        x = materialize(argument)
        is_private = True
    if forward in LINEAR_FORWARDS:
        y = forward(layer, x)
        return Deferred(y, True) if type(y) is Tensor else y
    if forward is BATCH_NORM_FORWARD and has_kernels(x) and _is_valid_batch_norm_input(layer, x):
        return Deferred(x, is_private, _prepare_batch_norm(layer, x))
    if (deferred_forward := getattr(forward, DEFERRED_FORWARD_ATTRIBUTE, None)) is not None:
        return deferred_forward(layer, Deferred(x, True) if is_private else x)
    return layer(x)


def add(left: Any, right: Any) -> Any:
    """Return `left + right`, as a `Deferred` if one operand is a deferred norm."""
    if _can_take_residual(left):
        right = materialize(right)
        if _has_same_layout(left.x, right):
            return Deferred(left.x, False, left.norm, right)
        return materialize(left) + right
    left = materialize(left)
    if _can_take_residual(right) and _has_same_layout(right.x, left):
        return Deferred(right.x, False, right.norm, left)
    return left + materialize(right)


def add_in_place(left: Any, right: Any) -> Any:
    """Return the result of `left += right`. A deferred norm has no alias that needs updating."""
    right = materialize(right)
    if _can_take_residual(left) and _has_same_layout(left.x, right):
        return Deferred(left.x, False, left.norm, right)
    return operator.iadd(materialize(left), right)


def multiply(left: Any, right: Any) -> Any:
    """Return `left * right`, from one kernel if an operand is a deferred activation."""
    is_left_gated = type(left) is Deferred and left.activation is not None
    gated = left if is_left_gated else right
    gate = materialize(right if is_left_gated else left)
    is_gated = type(gated) is Deferred and gated.activation is not None
    if is_gated and gated.is_grad_enabled == is_grad_enabled() and _has_same_layout(gated.x, gate):
        return gated.activation.forward_fused(gated.x, gate=gate)
    return materialize(gated) * gate if is_left_gated else gate * materialize(gated)


def defer_norm(layer: Any, argument: Any, is_frozen: bool) -> Any:
    """Replace `forward` of a norm from `integrations.vision`. Return None if `forward` must run."""
    if type(argument) is Deferred and argument.norm is None and argument.activation is None:
        x = argument.x
        is_private = argument.is_private
    else:
        x = materialize(argument)
        is_private = type(argument) is Deferred
        if not _can_defer(x):
            return None
    is_valid_input = _is_valid_frozen_norm_input if is_frozen else _is_valid_batch_norm_input
    if not (has_kernels(x) and is_valid_input(layer, x)):
        return None
    norm = _prepare_frozen_norm(layer) if is_frozen else _prepare_batch_norm(layer, x)
    result = Deferred(x, is_private, norm)
    for name in NORM_CHILD_NAMES:
        if (child := getattr(layer, name, None)) is not None:
            result = call_layer(child, result)
    return result


def _call_piecewise(activation: Piecewise, argument: Any) -> Any:
    is_fusable = activation.base is None or activation.fused_base is not None
    if is_fusable and type(argument) is Deferred and argument.norm is not None:
        x = argument.x
        has_same_axis = activation.channels == 1 or activation.channel_dim in (1, 1 - x.ndim)
        if has_same_axis and argument.is_grad_enabled == is_grad_enabled():
            return activation.forward_fused(x, argument.norm, argument.residual)
    if type(argument) is not Deferred:
        if is_fusable and _can_defer(argument):
            return Deferred(argument, False, activation=activation)
        return activation(argument)
    x = materialize(argument)
    if not (is_fusable and has_kernels(x)):
        return activation(x)
    # `x` is a new tensor if `materialize` had anything to compute.
    return Deferred(x, argument.is_private or x is not argument.x, activation=activation)


def _can_defer(x: Any) -> bool:
    """Return False for tensor subclasses, tracers and transforms, which must see each operator."""
    return type(x) is Tensor and has_kernels(x) and get_execution_mode() in KERNEL_CONTEXTS


def _can_take_residual(value: Any) -> bool:
    return (
        type(value) is Deferred
        and value.norm is not None
        and value.residual is None
        and value.is_grad_enabled == is_grad_enabled()
    )


def _has_same_layout(x: Tensor, other: Any) -> bool:
    # With different strides, PyTorch could give the unfused result another memory format.
    return (
        type(other) is Tensor
        and dispatch.is_fusable_operand(x, other)
        and x.stride() == other.stride()
    )


def _is_valid_batch_norm_input(layer: Any, x: Tensor) -> bool:
    """Return False if `layer` must run on `x` itself, to give its own result or error."""
    return is_valid_norm_input(layer, x) and x.shape[1] == layer.num_features < x.numel()


def _is_valid_frozen_norm_input(layer: Any, x: Tensor) -> bool:
    # For an input of another dtype, the libraries return different dtypes.
    return x.ndim == 4 and x.shape[1] == layer.weight.shape[0] and x.dtype == layer.weight.dtype


def _prepare_frozen_norm(layer: Any) -> Norm:
    return Norm(layer.running_mean, layer.running_var, layer.weight, layer.bias, layer.eps, False)


def _prepare_batch_norm(layer: Any, x: Tensor) -> Norm:
    """Compute and update statistics as `layer(x)` does, without computing its output."""
    mean, variance, batch_count, weight, bias = get_tensor_attributes(
        layer, ("running_mean", "running_var", "num_batches_tracked"), ("weight", "bias")
    )
    is_training = layer.training
    uses_batch_statistics = is_training or mean is None
    if is_training and layer.track_running_stats:
        momentum = layer.momentum
        if momentum is None:  # the running statistics are a cumulative average
            momentum = 0.0 if batch_count is None else 1 / (float(batch_count) + 1)
        mean, variance = compute_statistics(x, 1, momentum, (mean, variance, batch_count))
    elif uses_batch_statistics:
        mean, variance = compute_statistics(x, 1)
    elif is_grad_enabled():  # a call in training mode could update the buffers before backward
        mean, variance = mean.clone(), variance.clone()
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    # This is faster than `Norm(...)`, whose constructor is a Python function.
    return tuple.__new__(Norm, (mean, variance, weight, bias, layer.eps, uses_batch_statistics))


def _apply_norm(x: Tensor, norm: Norm) -> Tensor:
    """Compute `norm(x)` with the piecewise operator and the identity function."""
    is_eager = get_execution_mode() == "eager"
    get_tables = _get_cached_identity_tables if is_eager else _create_identity_tables
    return piecewise(x, *get_tables(norm[0].dtype, x.device), norm=norm)


def _create_identity_tables(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    knots = torch.arange(2, dtype=dtype, device=device).unsqueeze(0)
    return knots, knots.detach()


@functools.cache
def _get_cached_identity_tables(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):  # a later call may save the tables for backward
        # A copy from the CPU is synchronous, so the tables are ready on every stream.
        knots, knot_values = _create_identity_tables(dtype, torch.device("cpu"))
        return knots.to(device), knot_values.to(device)

"""Wrappers for every private PyTorch API that a forward or backward call uses.

If a PyTorch release lacks an API, its wrapper returns a value that is always correct. The wrapper
warns if that value selects the reference implementation, which is slower.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting
from torch.nn import Module
from torch.nn.modules import module as global_state
from torch.utils import _python_dispatch

from adactflow.ops.backends import warn_of_fallback

# - "eager": no tracer or transform is active.
# - "traced": torch.compile or a dispatch mode is active, so a kernel must be a custom operator.
# - "forward_ad": forward-mode AD is active, without tracing and with gradients disabled.
# - "transformed": any other state, in which only standard operators are correct.
ExecutionMode = Literal["eager", "traced", "forward_ad", "transformed"]


def get_execution_mode() -> ExecutionMode:
    """Return which kind of tracer or transform is active."""
    try:
        # Exported programs must run where this package is not installed.
        if is_exporting() or _C._are_functorch_transforms_active():
            return "transformed"
        is_traced = is_compiling()
        if not is_traced and _C._is_tracing():  # the TorchScript ONNX exporter
            return "transformed"
        # The flag also covers pre-dispatch modes, which are not on the stack.
        is_traced = (
            is_traced
            or _C._len_torch_dispatch_stack() > 0
            or _python_dispatch._is_in_torch_dispatch_mode
        )
        if forward_ad._current_level < 0:
            return "traced" if is_traced else "eager"
    except AttributeError as error:
        _warn_of_missing_api(error)
        return "transformed"
    # The forward-mode derivatives of a custom operator are silently zero.
    return "transformed" if is_traced or torch.is_grad_enabled() else "forward_ad"


def has_storage(grad: Tensor) -> bool:
    """Return False if `grad` is batched by vmap or is a zero tensor, since those have no data."""
    try:
        return _C._has_storage(grad) and not grad._is_zerotensor()
    except AttributeError as error:
        _warn_of_missing_api(error)
        return False


def get_native_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Return `function.apply` without its slow setup for torch.func. It needs the eager mode."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def make_tensor_guard(tensors: tuple[Tensor, ...]) -> Callable[..., bool] | None:
    """Return a native predicate for whether its arguments have the metadata of `tensors`.

    It compares types, dtypes, devices, shapes, strides, `requires_grad` and dispatch keys. It
    ignores dispatch modes. The result is None if no guard can pass, as when a tensor is repeated.
    """
    guard_type = getattr(_C._dynamo.guards, "TensorGuards", None)
    if guard_type is None:
        return None
    guard = guard_type(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return guard if guard(*tensors) else None


def can_bypass_module_call(module: Module) -> bool:
    """Return whether calling `module` runs only its class's `forward`, with no hook or wrapper."""
    try:
        state = module.__dict__  # `Module.__getattr__` makes even ordinary attributes slow
        return not (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or global_state._global_forward_hooks
            or global_state._global_forward_pre_hooks
            or global_state._global_backward_hooks
            or global_state._global_backward_pre_hooks
            or state.get("_compiled_call_impl") is not None
            or "forward" in state
            or type(module).__call__ is not Module.__call__
        )
    except (AttributeError, KeyError) as error:
        _warn_of_missing_api(error)
        return False


def get_tensor_attributes(
    module: Module, buffer_names: tuple[str, ...], parameter_names: tuple[str, ...]
) -> list[Any]:
    """Return the named buffers, then parameters, several times as fast as `getattr` does."""
    try:
        state = module.__dict__
        buffers, parameters = state["_buffers"], state["_parameters"]
        return [buffers[n] for n in buffer_names] + [parameters[n] for n in parameter_names]
    except KeyError:  # pruning and parametrizations make a parameter an ordinary attribute
        return [getattr(module, name) for name in buffer_names + parameter_names]


def is_valid_norm_input(batch_norm: Any, x: Tensor) -> bool:
    """Return whether `batch_norm` accepts an input with the number of axes of `x`."""
    try:
        batch_norm._check_input_dim(x)
    except ValueError:
        return False
    except AttributeError as error:
        _warn_of_missing_api(error)
        return False
    return True


def _warn_of_missing_api(error: Exception) -> None:
    warn_of_fallback(f"on torch {torch.__version__} ({error}); upgrade adactflow.")

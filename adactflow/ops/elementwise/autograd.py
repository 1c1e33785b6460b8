"""The autograd node of a compiled formula. It saves only the formula's inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adactflow.ops import torch_internals
from adactflow.ops.operands import TensorTuple, is_plain_tensor


class CompiledFormula(NamedTuple):
    """Each function takes the formula's inputs, which are tensors and sizes."""

    formula: Callable[..., Sequence[Tensor]]  # in standard operators
    forward: Callable[..., Sequence[Tensor]]
    backward: Callable[..., Sequence[Tensor | None]]  # takes the output's gradient first
    gradient_indices: list[int]  # the index of the input for each result of `backward`


def compute_gradients(
    formula: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Any],
    indices: Sequence[int],
    grad_y: Tensor,
) -> TensorTuple:
    """Return the gradients of the `inputs` at `indices`. In grad mode, they are differentiable."""
    if not indices:
        return ()
    with torch.enable_grad():
        # One input may depend on another, and the aliases keep the derivatives partial.
        aliases = {i: inputs[i].view_as(inputs[i]).requires_grad_() for i in indices}
        (y,) = formula(*(aliases.get(index, value) for index, value in enumerate(inputs)))
    if not y.requires_grad:
        return (None,) * len(indices)
    return torch.autograd.grad(
        y, list(aliases.values()), grad_y, create_graph=torch.is_grad_enabled(), allow_unused=True
    )


class CompiledFunction(torch.autograd.Function):
    """Its arguments are the inputs of a formula, and then its `CompiledFormula`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.compiled = arguments
        (y,) = ctx.compiled.forward(*inputs)
        tensors = [value if isinstance(value, Tensor) else None for value in inputs]
        ctx.save_for_backward(*tensors)
        ctx.sizes = [value if t is None else None for value, t in zip(inputs, tensors, strict=True)]
        ctx.input_strides, ctx.output_strides = _get_strides(tensors), y.stride()
        return y

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> TensorTuple:
        (grad_y,) = grad_outputs
        formula, _, backward, indices = ctx.compiled
        tensors = ctx.saved_tensors
        inputs = [size if t is None else t for size, t in zip(ctx.sizes, tensors, strict=True)]
        if (
            not torch.is_grad_enabled()
            and torch_internals.get_execution_mode() == "eager"
            and torch_internals.has_storage(grad_y)
            and is_plain_tensor(grad_y)
            and _get_strides(tensors) == ctx.input_strides  # Saved-tensor hooks can change them.
        ):
            if grad_y.stride() != ctx.output_strides:
                grad_y = grad_y.new_empty_strided(grad_y.shape, ctx.output_strides).copy_(grad_y)
            gradients = backward(grad_y, *inputs)
        else:
            gradients = compute_gradients(formula, inputs, indices, grad_y)
        gradients_by_index = dict(zip(indices, gradients, strict=True))
        return tuple(map(gradients_by_index.get, range(len(inputs) + 1)))


def _get_strides(tensors: Sequence[Tensor | None]) -> list[tuple[int, ...]]:
    return [tensor.stride() for tensor in tensors if tensor is not None]


apply_compiled = torch_internals.get_native_apply(CompiledFunction)

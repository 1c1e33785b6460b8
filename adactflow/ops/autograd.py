"""The autograd interfaces of the kernels: Functions in eager mode, and custom operators in traces.

A custom operator costs tens of microseconds more for each call, so eager calls avoid it.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from adactflow.ops import plans, reference, torch_internals
from adactflow.ops.operands import (
    INPUT_COUNT,
    OperatorOptions,
    PiecewiseInputs,
    TensorTuple,
    is_plain_tensor,
)
from adactflow.ops.plans import PiecewisePlan

_TENSOR_SCHEMA = ", ".join(
    f"Tensor? {name}" if name in PiecewiseInputs._field_defaults else f"Tensor {name}"
    for name in PiecewiseInputs._fields
)
_SCHEMA = f"{_TENSOR_SCHEMA}, int channel_dim, str? base, float eps, bool from_batch"
_KNOTS_INDEX = PiecewiseInputs._fields.index("knots")
_START_INDEX = PiecewiseInputs._fields.index("start")


def get_op_arguments(tensors: TensorTuple, options: OperatorOptions) -> tuple[Any, ...]:
    """Return the flat arguments of `forward_op`."""
    return *tensors, options.channel_dim, options.base, options.eps, options.from_batch


@torch.library.custom_op("adactflow::curve", mutates_args=(), schema=f"({_SCHEMA}) -> Tensor")
def forward_op(*arguments: Any) -> Tensor:
    return _run_forward(arguments[:INPUT_COUNT], OperatorOptions(*arguments[INPUT_COUNT:]))


@torch.library.custom_op(
    "adactflow::curve_backward", mutates_args=(), schema=f"(Tensor grad, {_SCHEMA}) -> Tensor[]"
)
def _backward_op(grad: Tensor, *arguments: Any) -> list[Tensor]:
    options = OperatorOptions(*arguments[INPUT_COUNT:])
    return [t for t in _run_backward(arguments[:INPUT_COUNT], grad, options) if t is not None]


def _run_forward(tensors: TensorTuple, options: OperatorOptions) -> Tensor:
    return plans.get_plan(PiecewisePlan, tensors, options).forward(tensors)


def _run_backward(tensors: TensorTuple, grad_y: Tensor, options: OperatorOptions) -> TensorTuple:
    return plans.get_plan(PiecewisePlan, tensors, options).backward(tensors, grad_y)


@forward_op.register_fake
def _allocate_fake_output(x: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(x)


@_backward_op.register_fake
def _allocate_fake_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return [t for t in plans.allocate_gradients(arguments[:INPUT_COUNT]) if t is not None]


def _save_op_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:INPUT_COUNT])
    ctx.options = OperatorOptions(*inputs[INPUT_COUNT:])


def _differentiate_op(ctx: Any, grad_y: Tensor) -> TensorTuple:
    gradients = _compute_traceable_gradients(ctx, ctx.saved_tensors, grad_y, ctx.options)
    return *gradients, None, None, None, None


forward_op.register_autograd(_differentiate_op, setup_context=_save_op_context)


def _compute_traceable_gradients(
    ctx: Any, inputs: TensorTuple, grad_y: Tensor, options: OperatorOptions
) -> TensorTuple:
    """Return a gradient for each of the `inputs`, using only operators that PyTorch dispatches."""
    if is_grad_enabled() or not torch_internals.has_storage(grad_y):  # as in double backward
        return reference.compute_gradients(PiecewiseInputs(*inputs), grad_y, options)
    outputs = iter(_backward_op(grad_y, *get_op_arguments(inputs, options)))
    differentiable = plans.select_differentiable(inputs)
    gradients = tuple(None if tensor is None else next(outputs) for tensor in differentiable)
    return _map_gradients_to_inputs(ctx, inputs, gradients)


def _map_gradients_to_inputs(ctx: Any, inputs: TensorTuple, gradients: TensorTuple) -> TensorTuple:
    """Convert `PiecewiseGradients` to one gradient for each field of `PiecewiseInputs`."""
    # The gradient of the preactivation z is also that of the residual.
    grad_x, grad_z, grad_gate, grad_table, grad_derivatives, grad_weight, grad_bias = gradients
    needs_grad = ctx.needs_input_grad
    grad_knots = None
    if needs_grad[_KNOTS_INDEX]:
        grad_knots = _compute_knot_gradient(PiecewiseInputs(*inputs).coefficients, grad_table)
    grad_start = grad_table if needs_grad[_START_INDEX] else None
    return (
        grad_x, grad_knots, grad_table, grad_start, grad_derivatives,
        grad_z, grad_gate, None, None, grad_weight, grad_bias,
    )  # fmt: skip


def _compute_knot_gradient(coefficients: Tensor, grad_table: Tensor) -> Tensor:
    """Return minus the sum of grad * slope over each piece, since a knot translates its piece."""
    slope_sums = coefficients[..., 1] * grad_table[..., 0]
    for power in range(2, coefficients.shape[2]):
        slope_sums.addcmul_(coefficients[..., power], grad_table[..., power - 1], value=power)
    return F.pad(slope_sums.neg_(), (0, 1))


class PiecewiseFunction(torch.autograd.Function):
    """The eager operator. Its arguments are the `PiecewiseInputs`, and then their plan."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs = arguments[:-1]
        plan = ctx.plan = arguments[-1]
        ctx.save_for_backward(*inputs)  # the backward pass recomputes the output of the norm
        return plan.forward(inputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> TensorTuple:
        inputs = ctx.saved_tensors
        (grad_y,) = grad_outputs
        if not is_grad_enabled() and torch_internals.get_execution_mode() == "eager":
            # The forward plan may not fit, since saved-tensor hooks such as offloading can change
            # the strides.
            plan = ctx.plan.backward_plans.get(None, inputs + grad_outputs)
            if plan is None and torch_internals.has_storage(grad_y) and is_plain_tensor(grad_y):
                plan = plans.get_plan(PiecewisePlan, inputs, ctx.plan.options)
                ctx.plan.backward_plans.add(None, inputs + grad_outputs, plan)
            if plan is not None:
                return *_map_gradients_to_inputs(ctx, inputs, plan.backward(inputs, grad_y)), None
        return *_compute_traceable_gradients(ctx, inputs, grad_y, ctx.plan.options), None


apply_eager = torch_internals.get_native_apply(PiecewiseFunction)


class ForwardADFunction(torch.autograd.Function):
    """The operator for forward-mode AD under `no_grad`, with fixed knots and no fused operands."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, knots: Tensor, table: Tensor, options: OperatorOptions) -> Any:
        ctx.save_for_forward(x, knots, table)
        ctx.set_materialize_grads(False)
        ctx.options = options
        return _run_forward(PiecewiseInputs(x, knots, table), options)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x, knots, table = ctx.saved_tensors
        x_tangent, _, table_tangent, _ = tangents
        terms: list[Any] = []
        if x_tangent is not None:  # the backward pass multiplies its gradient by the slope
            terms.append(_run_backward(PiecewiseInputs(x, knots, table), x_tangent, ctx.options)[0])
        if table_tangent is not None:  # the curve is linear in its coefficients
            without_base = OperatorOptions(ctx.options.channel_dim)
            terms.append(_run_forward(PiecewiseInputs(x, knots, table_tangent), without_base))
        return functools.reduce(Tensor.add_, terms)

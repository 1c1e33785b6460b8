"""Validate a call, and choose the fastest implementation that the execution mode allows."""

import operator

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.autograd import forward_ad

from adactflow.ops import autograd, plans, reference, torch_internals
from adactflow.ops.autograd import apply_eager
from adactflow.ops.backends import has_kernels
from adactflow.ops.operands import Norm, OperatorOptions, PiecewiseInputs, is_plain_tensor
from adactflow.ops.plans import GuardedCache, PiecewisePlan
from adactflow.ops.tables import convert_to_polynomials, expand_tables
from adactflow.ops.torch_internals import ExecutionMode

MAX_KERNEL_TERMS = 4
_NO_NORM = None, None, None, None, 0.0, False

# The plans of eager calls whose arguments were valid and needed no conversion.
_validated_plans = GuardedCache[PiecewisePlan]()


def piecewise(
    x: Tensor,
    knots: Tensor,
    coefficients: Tensor,
    channel_dim: int = 1,
    base: str | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    start: Tensor | None = None,
    derivatives: Tensor | None = None,
) -> Tensor:
    """Apply one piecewise polynomial to each channel: `curve(norm(x) + residual) * gate`.

    Piece p covers `knots[c, p] <= x < knots[c, p + 1]`, and there it is
    `sum(coefficients[c, p, d] * (x - knots[c, p]) ** d)`. The end pieces extend to infinity.

    Args:
        x: A floating-point tensor of any shape and memory format.
        knots: Non-decreasing, of shape (channels, pieces + 1).
        coefficients: Of shape (channels, pieces, degree + 1). Or, in the shape of `knots`, values
            at distinct knots to interpolate linearly. A table with one channel serves all channels.
        channel_dim: The axis of `x` that holds the channels.
        base: A function to add to the curve, by its name in `reference.BASES`.
        norm: A BatchNorm to apply first, on the same axis.
        residual: A tensor of x's shape and dtype, to add before the curve.
        gate: A tensor of x's shape and dtype, to multiply the result by.
        start: A table of the shape of `coefficients`, to add to it.
        derivatives: Of shape (channels, degree): the derivatives of orders 0 to degree - 1, at 0,
            of the polynomial left of the first knot. `coefficients` is then the derivative of
            order `degree` on each piece, of shape (channels, pieces), which is 0 beyond the knots.
    """
    mean, variance, weight, bias, eps, from_batch = _NO_NORM if norm is None else norm
    tensors = (
        x, knots, coefficients, start, derivatives, residual, gate, mean, variance, weight, bias
    )  # fmt: skip
    mode = torch_internals.get_execution_mode()
    if mode == "eager":
        key = (
            x.numel(), get_num_threads(), channel_dim, base, eps, from_batch,
            start is None, derivatives is None, residual is None, gate is None, norm is None,
        )  # fmt: skip
        plan = _validated_plans.get(key, tensors)
        if plan is not None:
            return apply_eager(*tensors, plan) if is_grad_enabled() else plan.forward(tensors)

    inputs = PiecewiseInputs(*tensors)
    _validate_tables(inputs)
    _validate_operands(inputs, channel_dim, base)
    inputs = _convert_inputs(inputs, mode)
    is_per_channel = norm is not None or knots.shape[0] > 1
    options = OperatorOptions(channel_dim % x.ndim if is_per_channel else -1, base, eps, from_batch)
    if mode == "eager" and _has_kernel_for(inputs, options) and all(map(is_plain_tensor, inputs)):
        plan = plans.get_plan(PiecewisePlan, inputs, options)
        if all(map(operator.is_, inputs, tensors)):
            _validated_plans.add(key, tensors, plan)
        return apply_eager(*inputs, plan) if is_grad_enabled() else plan.forward(inputs)
    return _evaluate_without_plan(inputs, options, mode)


def is_fusable_operand(x: Tensor, operand: Tensor) -> bool:
    """Return whether `operand` can be the `residual` or the `gate` of `x`."""
    return operand.shape == x.shape and operand.dtype == x.dtype and operand.device == x.device


def _has_kernel_for(inputs: PiecewiseInputs, options: OperatorOptions) -> bool:
    # The base functions of the kernels are accurate only to float32.
    if options.base is not None and inputs.x.dtype == torch.float64:
        return False
    return has_kernels(inputs.x) and inputs.term_count <= MAX_KERNEL_TERMS


def _evaluate_without_plan(
    inputs: PiecewiseInputs, options: OperatorOptions, mode: ExecutionMode
) -> Tensor:
    if mode == "transformed":
        return reference.evaluate_fused(inputs, options)
    x, knots, coefficients = inputs.x, inputs.knots, inputs.coefficients
    is_unfused = inputs.residual is None and inputs.gate is None and inputs.mean is None
    if _has_kernel_for(inputs, options):
        if mode == "traced":
            return autograd.forward_op(*autograd.get_op_arguments(inputs, options))
        can_use_kernels = mode == "forward_ad" and is_unfused and all(map(is_plain_tensor, inputs))
        if can_use_kernels and forward_ad.unpack_dual(knots).tangent is None:
            return autograd.ForwardADFunction.apply(x, knots, coefficients, options)
    elif is_unfused and options.base and x.dtype == torch.float64:
        # A kernel can still evaluate the curve, and PyTorch adds the base.
        start, derivatives = inputs.start, inputs.derivatives
        y = piecewise(
            x, knots, coefficients, options.channel_dim, start=start, derivatives=derivatives
        )
        return y + reference.BASES[options.base](x)
    return reference.evaluate_fused(inputs, options)


def _convert_inputs(inputs: PiecewiseInputs, mode: ExecutionMode) -> PiecewiseInputs:
    """Convert the tables and the norm to the dtype, strides and form that the kernels read."""
    x, knots, coefficients, start, derivatives, residual, gate, *norm_tensors = inputs
    dtype = reference.get_compute_dtype(x)
    knots, coefficients = knots.to(dtype), coefficients.to(dtype)
    start = None if start is None else start.to(dtype)
    derivatives = None if derivatives is None else derivatives.to(dtype).contiguous()
    norm_tensors = [None if t is None else t.to(dtype).contiguous() for t in norm_tensors]
    has_mismatched_strides = start is not None and start.stride() != coefficients.stride()
    # The gradient of the knots and forward-mode AD are implemented only for expanded tables.
    if knots.requires_grad or mode == "forward_ad" or has_mismatched_strides:
        knots, coefficients = expand_tables(knots, coefficients, start, derivatives)
        start = derivatives = None
    if knots.requires_grad:  # the slopes between knot values depend on the knots
        coefficients = convert_to_polynomials(knots, coefficients)
    return PiecewiseInputs(
        x, knots, coefficients, start, derivatives, residual, gate, *norm_tensors
    )


# The kernels index raw memory, so these checks must reject every inconsistent argument.
def _validate_tables(inputs: PiecewiseInputs) -> None:
    knots, start, derivatives = inputs.knots, inputs.start, inputs.derivatives
    shape = inputs.coefficients.shape
    has_row_per_piece = len(shape) >= 2 and knots.shape == (shape[0], shape[1] + 1)
    if derivatives is None:
        has_knot_values = len(shape) == 2 and shape[1] >= 2 and knots.shape == shape
        is_valid = has_knot_values or (has_row_per_piece and len(shape) == 3 and shape[2] >= 2)
        expected_shape = "(channels, pieces, degree + 1)"
    else:
        is_valid = has_row_per_piece and len(shape) == 2
        expected_shape = "(channels, pieces)"
    if 0 in shape or not is_valid:
        raise ValueError(
            "Expected `knots` of shape (channels, pieces + 1) and `coefficients` of shape "
            f"{expected_shape}, got {tuple(knots.shape)} and {tuple(shape)}."
        )
    if start is not None and start.shape != shape:
        raise ValueError(f"Expected `start` of shape {tuple(shape)}, got {tuple(start.shape)}.")
    if derivatives is not None and not (
        derivatives.ndim == 2 and derivatives.shape[0] == shape[0] and derivatives.shape[1] > 0
    ):
        raise ValueError(
            f"Expected `derivatives` of shape ({shape[0]}, degree), got {tuple(derivatives.shape)}."
        )
    for name in ("knots", "coefficients", "start", "derivatives"):
        table = getattr(inputs, name)
        if table is not None and table.device != inputs.x.device:
            raise ValueError(
                f"The input is on {inputs.x.device} and `{name}` on {table.device}; move them to "
                "one device."
            )


def _validate_operands(inputs: PiecewiseInputs, channel_dim: int, base: str | None) -> None:
    x = inputs.x
    if not x.is_floating_point():
        raise TypeError(f"The input has dtype {x.dtype}; convert it to a floating-point dtype.")
    channel_count = inputs.knots.shape[0]
    has_channel_axis = -x.ndim <= channel_dim < x.ndim
    if channel_count > 1 and not (has_channel_axis and x.shape[channel_dim] == channel_count):
        raise ValueError(
            f"Expected {channel_count} channels on axis {channel_dim}, got an input of shape "
            f"{tuple(x.shape)}; check `channels` and `channel_dim`."
        )
    if base is not None and base not in reference.BASES:
        raise ValueError(f"Unknown base {base!r}; choose from {', '.join(reference.BASES)}.")
    for name, operand in (("residual", inputs.residual), ("gate", inputs.gate)):
        if operand is not None and not is_fusable_operand(x, operand):
            raise ValueError(
                f"`{name}` must have the input's shape, dtype and device ({_describe_tensor(x)}), "
                f"got {_describe_tensor(operand)}."
            )
    if inputs.mean is None:
        return
    for name in ("mean", "variance", "weight", "bias"):
        vector = getattr(inputs, name)
        if vector.shape != (x.shape[channel_dim],) or vector.device != x.device:
            raise ValueError(
                f"The input has {x.shape[channel_dim]} channels on {x.device}, but `norm.{name}` "
                f"has shape {tuple(vector.shape)} on {vector.device}."
            )


def _describe_tensor(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)}, {tensor.dtype}, {tensor.device}"

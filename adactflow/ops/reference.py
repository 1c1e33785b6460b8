"""The operator in standard PyTorch operators. It defines the results of the kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_exporting

from adactflow.ops import relu_sum
from adactflow.ops.operands import OperatorOptions, PiecewiseInputs, TensorTuple
from adactflow.ops.tables import convert_to_polynomials, expand_tables

# The functions that the kernels can add to a curve in the same pass.
BASES: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "hardswish": F.hardswish,
    "relu6": F.relu6,
    "silu": F.silu,
}


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype to evaluate `x` in. Half precision is too coarse to resolve the knots."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def evaluate_curve(
    x: Tensor, knots: Tensor, coefficients: Tensor, channel_dim: int, base: str | None = None
) -> Tensor:
    """Return `curve(x) + base(x)`. `channel_dim` may be negative only for a shared curve."""
    z = x.to(get_compute_dtype(x))
    if coefficients.ndim == 2 and coefficients.shape[1] <= relu_sum.MAX_KNOTS and is_exporting():
        curve = relu_sum.ReluSum.from_knot_values(knots, coefficients)
        y = relu_sum.evaluate_relu_sum(z, curve, channel_dim)
    else:
        shape = [len(knots) if axis == channel_dim else 1 for axis in range(x.ndim)]
        y = _evaluate_by_lookup(z, knots, convert_to_polynomials(knots, coefficients), shape)
    if torch.onnx.is_in_onnx_export():
        z = z.float()  # ONNX Runtime lacks some bases in float64
    return (y if base is None else y + BASES[base](z)).to(x.dtype)


def evaluate_fused(inputs: PiecewiseInputs, options: OperatorOptions) -> Tensor:
    """Return `curve(norm(x) + residual) * gate`, rounded to the dtype of x only at the end."""
    x, knots, table, start, derivatives, residual, gate, mean, variance, weight, bias = inputs
    knots, coefficients = expand_tables(knots, table, start, derivatives)
    z = x.to(get_compute_dtype(x))
    if mean is not None:
        assert variance is not None
        mean, variance = (None, None) if options.from_batch else (mean.detach(), variance.detach())
        z = z.movedim(options.channel_dim, 0).unsqueeze(0)  # a batch of one sample
        z = F.batch_norm(z, mean, variance, weight, bias, options.from_batch, eps=options.eps)
        z = z.squeeze(0).movedim(0, options.channel_dim)
    if residual is not None:
        z = z + residual
    y = evaluate_curve(z, knots, coefficients, options.channel_dim, options.base)
    return (y if gate is None else y * gate).to(x.dtype)


def compute_gradients(
    inputs: PiecewiseInputs, grad_y: Tensor, options: OperatorOptions
) -> TensorTuple:
    """Return a differentiable gradient for each of the `inputs`, or None for an absent one."""
    present_inputs = {name: value for name, value in inputs._asdict().items() if value is not None}

    def evaluate_inputs(tensors: dict[str, Any]) -> Tensor:
        return evaluate_fused(PiecewiseInputs(**tensors), options)

    compute_vjp = torch.func.vjp(evaluate_inputs, present_inputs)[1]
    (gradients,) = compute_vjp(grad_y)
    return tuple(map(gradients.get, PiecewiseInputs._fields))


def compute_statistics(
    x: Tensor, channel_dim: int, momentum: float, running: TensorTuple
) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance of each channel, and update `running`."""
    rows = x.detach().to(get_compute_dtype(x)).movedim(channel_dim, 0).unsqueeze(-1).flatten(1)
    variance, mean = torch.var_mean(rows, 1, correction=0)
    update_running_statistics(x, mean, variance, momentum, running)
    return mean, variance


def update_running_statistics(
    x: Tensor, mean: Tensor, variance: Tensor, momentum: float, running: TensorTuple
) -> None:
    """Update the optional buffers in `running` from the statistics of `x`, as BatchNorm does."""
    running_mean, running_variance, batch_count = running
    if batch_count is not None:
        batch_count.add_(1)
    # Autograd may have saved these buffers. Like BatchNorm, `data` leaves their version unchanged.
    if running_mean is not None:
        running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
    if running_variance is not None:
        count = x.numel() // len(mean)
        unbiased_variance = variance * (count / (count - 1))
        running_variance.data.lerp_(unbiased_variance.to(running_variance.dtype), momentum)


def _evaluate_by_lookup(z: Tensor, knots: Tensor, coefficients: Tensor, shape: list[int]) -> Tensor:
    channel_count, piece_count, _ = coefficients.shape
    first_piece = torch.arange(0, channel_count * piece_count, piece_count, device=z.device)
    origins = knots[:, :-1].flatten()
    piece = _search_piece(z, origins, first_piece.reshape(shape), piece_count)

    offset = z - _gather_values(origins, piece)
    columns = coefficients.flatten(0, 1).unbind(1)
    constant_term, *higher_terms = (_gather_values(column, piece) for column in columns)
    increment = torch.zeros_like(offset)
    for coefficient in reversed(higher_terms):
        increment = (increment + coefficient) * offset
    # A constant tail keeps its value at infinity, where 0 * inf would give NaN.
    is_constant = _gather_values((coefficients[..., 1:] == 0).all(-1).flatten(), piece)
    return constant_term + torch.where(is_constant & z.isinf(), 0.0, increment)


def _gather_values(table: Tensor, index: Tensor) -> Tensor:
    # ONNX Runtime runs `gather` several times as fast, but it loses the memory format of `index`.
    return table.gather(0, index.flatten()).view(index.shape) if is_exporting() else table[index]


def _search_piece(z: Tensor, origins: Tensor, piece: Tensor, piece_count: int) -> Tensor:
    """Bisect from `piece` for the last piece that starts at or before `z`, or the last for NaN.

    `searchsorted` would need the channel axis first, and ONNX has no such operator.
    """
    while piece_count > 1:
        half = piece_count // 2
        piece = torch.where(z < _gather_values(origins, piece + half), piece, piece + half)
        piece_count -= half
    return piece

"""A continuous piecewise-linear curve as a line plus a ReLU for each inner knot, for export."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Up to this number of knots, ONNX Runtime evaluates a sum of ReLUs faster than a binary search.
MAX_KNOTS = 17
# With fewer knots, convolutions do not repay moving the channel axis of a sequence.
MIN_SEQUENCE_CONVOLUTION_KNOTS = 6


class ReluSum(NamedTuple):
    """`slope * x + intercept + sum(slope_changes * relu(x - knots))`, for each channel."""

    slope: Tensor  # (channels,)
    intercept: Tensor
    knots: Tensor  # (channels, terms), increasing
    slope_changes: Tensor

    @classmethod
    def from_knot_values(cls, knots: Tensor, values: Tensor) -> "ReluSum":
        slopes = values.diff() / knots.diff()
        slope = slopes[:, 0]
        return cls(slope, values[:, 0] - slope * knots[:, 0], knots[:, 1:-1], slopes.diff())


class NestedRelus(NamedTuple):
    """`sign * t`, after `t = relu(weights[i] * x + biases[i] + t)` for each i, from `t = 0`."""

    sign: Tensor  # (channels,)
    weights: Tensor  # (terms, channels)
    biases: Tensor


def nest_relus(curve: ReluSum) -> list[NestedRelus]:
    """Rewrite the ReLU terms of `curve` as a sum of a few `NestedRelus`.

    ONNX Runtime evaluates `relu(convolution(x) + t)` in one pass over memory, in its blocked
    format, whereas a term of a plain sum takes two passes. Terms with the same sign nest: for
    j <= k, `a * relu(x - j) + b * relu(x - k)` is `relu(a * (x - j) + relu(b * (x - k)))`. At least
    half of any channel's terms have the same sign, so the sizes of the groups, such as 4, 2 and 1
    for seven terms, do not depend on the values.
    """
    knots, slope_changes = curve.knots, curve.slope_changes
    groups = []
    while term_count := knots.shape[1]:
        size = (term_count + 1) // 2
        sign = torch.where((slope_changes >= 0).sum(1) >= size, 1.0, -1.0)
        indices = torch.arange(term_count, device=knots.device)
        order = (indices + term_count * (sign[:, None] * slope_changes < 0)).argsort(1)
        knots, slope_changes = knots.gather(1, order), slope_changes.gather(1, order)
        weights = slope_changes[:, :size].abs().T.flip(0)
        groups.append(NestedRelus(sign, weights, -weights * knots[:, :size].T.flip(0)))
        knots, slope_changes = knots[:, size:], slope_changes[:, size:]
    return groups


def evaluate_relu_sum(z: Tensor, curve: ReluSum, channel_dim: int) -> Tensor:
    """Apply `curve` to a finite `z`. `channel_dim` is -1 for a shared curve."""
    if torch.onnx.is_in_onnx_export() and z.dtype == torch.float32:
        if z.ndim == 4 and channel_dim in (1, -1) and isinstance(z.shape[1], int):
            return _evaluate_convolutions(z, curve)
        has_many_knots = curve.knots.shape[1] + 2 >= MIN_SEQUENCE_CONVOLUTION_KNOTS
        if z.ndim == 3 and channel_dim == 2 and has_many_knots:
            image = z[:, None].permute(0, 3, 1, 2)
            return _evaluate_convolutions(image, curve).permute(0, 2, 3, 1).squeeze(1)
    # Reshape once for all the terms, because export time grows with the number of operators.
    shape = [len(curve.slope) if axis == channel_dim else 1 for axis in range(z.ndim)]
    term_count = curve.knots.shape[1]
    knots = curve.knots.T.reshape(term_count, *shape)
    slope_changes = curve.slope_changes.T.reshape(term_count, *shape)
    y = z * curve.slope.view(shape) + curve.intercept.view(shape)
    for term in range(term_count):
        y = y + slope_changes[term] * (z - knots[term]).relu()
    return y


def _evaluate_convolutions(image: Tensor, curve: ReluSum) -> Tensor:
    """Apply `curve` with 1x1 depthwise convolutions."""
    channel_count = image.shape[1]
    if len(curve.slope) == 1:
        curve = ReluSum(*(table.expand(channel_count, *table.shape[1:]) for table in curve))
    kernel_shape = channel_count, 1, 1, 1
    y = F.conv2d(image, curve.slope.reshape(kernel_shape), curve.intercept, groups=channel_count)
    for sign, weights, biases in nest_relus(curve):
        kernels = weights.reshape(-1, *kernel_shape)
        nested = F.conv2d(image, kernels[0], biases[0], groups=channel_count).relu()
        for term in range(1, len(kernels)):
            line = F.conv2d(image, kernels[term], biases[term], groups=channel_count)
            nested = (line + nested).relu()
        y = F.conv2d(nested, sign.reshape(kernel_shape), groups=channel_count) + y
    return y

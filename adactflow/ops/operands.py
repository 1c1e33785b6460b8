"""The arguments of the operator, and their description for the kernel backends."""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

_PLAIN_DISPATCH = Tensor.__torch_dispatch__

# Optional tensors in the field order of one of the named tuples below. The per-call code uses plain
# tuples, because named tuples are slower to construct.
TensorTuple = tuple[Any, ...]


class Norm(NamedTuple):
    """A BatchNorm before the curve: `(x - mean) / sqrt(variance + eps) * weight + bias`.

    Each tensor has one value for each channel. With `from_batch`, the mean and the variance are
    `batch_statistics(x)`, and the gradient flows through them to x. Otherwise they are constants.
    """

    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor
    eps: float
    from_batch: bool


class PiecewiseInputs(NamedTuple):
    """The tensor arguments of `piecewise`. The last four are the fields of its `norm`."""

    x: Tensor
    knots: Tensor
    coefficients: Tensor
    start: Tensor | None = None
    derivatives: Tensor | None = None
    residual: Tensor | None = None
    gate: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def term_count(self) -> int:
        """The polynomial degree of the pieces, plus one."""
        if self.derivatives is not None:
            return self.derivatives.shape[1] + 1
        return 2 if self.coefficients.ndim == 2 else self.coefficients.shape[2]


INPUT_COUNT = len(PiecewiseInputs._fields)


class OperatorOptions(NamedTuple):
    """The non-tensor arguments of a call. `channel_dim` is -1 if no tensor is per-channel."""

    channel_dim: int
    base: str | None = None
    eps: float = 0.0
    from_batch: bool = False
    momentum: float = 0.0  # of the running statistics


class PiecewiseGradients(NamedTuple):
    """The outputs of the backward pass. The gradient of an absent input is None."""

    grad_x: Tensor | None
    grad_preactivation: Tensor | None  # of the curve's input, and therefore of the residual
    grad_gate: Tensor | None
    grad_coefficients: Tensor
    grad_derivatives: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None


# A pass is one traversal of x:
# - "statistics" writes `mean` and `variance`, and updates the running statistics, if any.
# - "forward" writes `y`.
# - "backward" writes the `PiecewiseGradients`, and treats the norm's statistics as constants.
# - "norm_backward" writes `grad_x`, including the terms that come from the batch statistics.
PassName = Literal["statistics", "forward", "backward", "norm_backward"]

# The tensors that the launcher of each pass takes, in order. An absent tensor is None.
PASS_ARGUMENTS: dict[PassName, tuple[str, ...]] = {
    "statistics": ("x", "running_mean", "running_variance", "batch_count", "mean", "variance"),
    "forward": (*PiecewiseInputs._fields, "y"),
    "backward": (*PiecewiseInputs._fields, "grad_y", *PiecewiseGradients._fields),
    "norm_backward": (
        "x", "mean", "variance", "weight",
        "grad_preactivation", "grad_weight", "grad_bias", "grad_x",
    ),
}  # fmt: skip
PassLauncher = Callable[[TensorTuple], None]


class ChannelLayout(NamedTuple):
    """Dense memory viewed as (outer, channels, inner). Channels-last formats have inner = 1."""

    outer_size: int
    channel_count: int
    inner_size: int

    @classmethod
    def from_tensor(cls, x: Tensor, channel_dim: int) -> "ChannelLayout":
        """Describe a dense, non-empty `x` whose axes are in any order in memory."""
        channel_count = x.shape[channel_dim] if channel_dim >= 0 else 1
        inner_size = x.numel() if channel_count == 1 else x.stride(channel_dim)
        return cls(x.numel() // (channel_count * inner_size), channel_count, inner_size)


class TableStrides(NamedTuple):
    """Strides in elements. A channel stride is 0 if all the channels share one curve."""

    knot_channel_stride: int = 0
    knot_stride: int = 0
    coefficient_channel_stride: int = 0
    piece_stride: int = 0
    term_stride: int = 0
    derivative_channel_stride: int = 0


class KernelSpec(NamedTuple):
    """The properties of a curve and its fused operands that a kernel depends on."""

    piece_count: int  # includes the two tails that the "integral" form adds
    term_count: int
    table_form: Literal["polynomials", "knot_values", "integral"]
    base: str | None
    strides: TableStrides
    has_norm: bool
    has_residual: bool
    has_gate: bool

    @classmethod
    def from_arguments(cls, tensors: TensorTuple, base: str | None) -> "KernelSpec":
        """Describe the `PASS_ARGUMENTS` of the forward or the backward pass."""
        inputs = PiecewiseInputs(*tensors[:INPUT_COUNT])
        knots, coefficients, derivatives = inputs.knots, inputs.coefficients, inputs.derivatives
        is_shared = len(knots) == 1
        degree = inputs.term_count - 1
        strides = TableStrides(
            knot_channel_stride=0 if is_shared else knots.stride(0),
            knot_stride=knots.stride(1),
            coefficient_channel_stride=0 if is_shared else coefficients.stride(0),
            piece_stride=coefficients.stride(1),
            # In a table of knot values, the two values of a piece serve as its two terms.
            term_stride=coefficients.stride(-1),
            derivative_channel_stride=0 if is_shared or derivatives is None else degree,
        )
        spec = cls(
            piece_count=knots.shape[1] - 1,
            term_count=inputs.term_count,
            table_form="knot_values" if coefficients.ndim == 2 else "polynomials",
            base=base,
            strides=strides,
            has_norm=inputs.mean is not None,
            has_residual=inputs.residual is not None,
            has_gate=inputs.gate is not None,
        )
        if derivatives is None:
            return spec
        return spec._replace(piece_count=spec.piece_count + 2, table_form="integral")


def make_selector(tensors: TensorTuple) -> Callable[[TensorTuple], TensorTuple]:
    """Return a function that drops the items of a tuple at the indices where `tensors` has None."""
    indices = [index for index, tensor in enumerate(tensors) if tensor is not None]
    return operator.itemgetter(*indices) if len(indices) > 1 else operator.itemgetter(slice(1))


def match_strides(tensor: Tensor, template: Tensor) -> Tensor:
    """Return `tensor` with the strides of the dense `template`, copying it only if they differ."""
    if tensor.stride() == template.stride():
        return tensor
    return torch.empty_like(template).copy_(tensor)


def is_plain_tensor(tensor: Tensor | None) -> bool:
    """Return False for wrapper subclasses such as DTensor, whose `data_ptr` has no data."""
    return tensor is None or type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH

"""Rewrite the operators for which Inductor generates slow CPU code.

They are applied after differentiation, so they change only the rounding of a gradient.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

# Within the radius, the truncation error of the series is below the rounding error of float32.
EXPM1_SERIES_RADIUS = 0.5
EXPM1_SERIES_DEGREE = 8
TANH_SATURATION_INPUT = 10.0  # From here on, tanh rounds to 1 in float32.


def _restrict_to_float32(decomposition: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Any]:
    return lambda x: decomposition(x) if x.dtype == torch.float32 else NotImplemented


def _decompose_expm1(x: Tensor) -> Tensor:
    series = x * (1 / math.factorial(EXPM1_SERIES_DEGREE))
    for power in range(EXPM1_SERIES_DEGREE - 1, 0, -1):
        series = (series + 1 / math.factorial(power)) * x
    return torch.where(x.abs() < EXPM1_SERIES_RADIUS, series, x.exp() - 1)


def _decompose_sigmoid(x: Tensor) -> Tensor:
    return (x.neg().exp() + 1).reciprocal()


def _decompose_tanh(x: Tensor) -> Tensor:
    expm1 = _decompose_expm1(2 * x.clamp(max=TANH_SATURATION_INPUT))
    return expm1 / (expm1 + 2)


def _decompose_sum(x: Tensor, dim: list[int] | None, keepdim: bool = False, **kwargs: Any) -> Any:
    """Sum over the innermost axes first, which Inductor can fuse with the preceding store."""
    axes = {axis % x.ndim for axis in dim or ()} if x.ndim else set()
    order = [a for a in reversed(x.dim_order()) if not statically_known_true(x.shape[a] == 1)]
    summed_axes = [axis for axis in order if axis in axes]
    # With channels last, one axis at a time keeps the strided reads within the cache.
    inner_axes = list(itertools.takewhile(axes.__contains__, order)) or summed_axes[:1]
    if inner_axes == summed_axes:
        return NotImplemented
    return x.sum(inner_axes, keepdim=True, **kwargs).sum(dim, keepdim)


CPU_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    # Inductor inlines exp, but calls SLEEF for these. Its expm1 costs three times a whole GELU.
    aten.expm1.default: _restrict_to_float32(_decompose_expm1),
    aten.sigmoid.default: _restrict_to_float32(_decompose_sigmoid),
    aten.tanh.default: _restrict_to_float32(_decompose_tanh),
    aten.sum.dim_IntList: _decompose_sum,
}

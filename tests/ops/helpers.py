"""Random curves, and comparisons of a kernel's results with the float64 reference."""

import os
from typing import NamedTuple

import torch

from adactflow.ops import piecewise, reference

IS_INTERPRETED = "TRITON_INTERPRET" in os.environ

# An output is rounded to its dtype once. The rest is float32 or float64 arithmetic, whose error is
# a few units in the last place of the largest term.
OUTPUT_RTOL = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 0, torch.float64: 0}
MAX_ULPS = 32


class OperatorResults(NamedTuple):
    y: torch.Tensor
    grad_x: torch.Tensor
    grad_knots: torch.Tensor
    grad_coefficients: torch.Tensor


def make_random_tables(channel_count, piece_count, degree, dtype=torch.float32, device="cpu"):
    """Return nonuniform knots in about [-2, 2], and discontinuous polynomials of `degree`.

    If `degree` is "knot_values", the second table is instead the values at the knots.
    """
    widths = torch.rand(channel_count, piece_count + 1, dtype=dtype) + 0.1
    knots = widths.cumsum(1) * 4 / widths.sum(1, keepdim=True) - 2
    shape = knots.shape if degree == "knot_values" else (channel_count, piece_count, degree + 1)
    coefficients = torch.randn(shape, dtype=dtype)
    return knots.to(device).requires_grad_(), coefficients.to(device).requires_grad_()


def run_forward_and_backward(function, x, knots, coefficients, grad_y, *options):
    inputs = [tensor.detach().requires_grad_() for tensor in (x, knots, coefficients)]
    y = function(*inputs, *options)
    return OperatorResults(y.detach(), *torch.autograd.grad(y, inputs, grad_y))


def run_float64_reference(tensors, channel_dim=1, base=None):
    doubles = (tensor.double() for tensor in tensors)
    return run_forward_and_backward(reference.evaluate_curve, *doubles, channel_dim, base)


def assert_matches_reference(x, piece_count=8, degree=1, channel_dim=1, base=None, is_shared=False):
    """Compare `piecewise` with the reference for a random curve, and return its results."""
    dtype = reference.get_compute_dtype(x)
    channel_count = 1 if is_shared else x.shape[channel_dim]
    tables = make_random_tables(channel_count, piece_count, degree, dtype, x.device)
    tensors = x, *tables, torch.randn_like(x)
    actual = run_forward_and_backward(piecewise, *tensors, channel_dim, base)
    expected = run_float64_reference(
        tensors, channel_dim % x.ndim if channel_count > 1 else -1, base
    )

    assert [tensor.dtype for tensor in actual] == [x.dtype, x.dtype, dtype, dtype]
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_within_rounding(actual_tensor, expected_tensor)
    return actual


def assert_outputs_and_gradients_match(actual_y, expected_y, leaves):
    grad_y = torch.randn_like(actual_y)
    actual = actual_y, *torch.autograd.grad(actual_y, leaves, grad_y)
    expected = expected_y, *torch.autograd.grad(expected_y, leaves, grad_y.double())
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_within_rounding(actual_tensor, expected_tensor)


def assert_within_rounding(actual, expected):
    actual, expected = actual.detach(), expected.detach().double()
    eps = torch.finfo(reference.get_compute_dtype(actual)).eps
    atol = MAX_ULPS * eps * float(expected.abs().max())
    torch.testing.assert_close(actual.double(), expected, rtol=OUTPUT_RTOL[actual.dtype], atol=atol)

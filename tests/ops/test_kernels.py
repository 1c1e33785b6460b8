"""Compare the kernels with the reference. These tests also run in Triton's interpreter.

Each combination of dtype, degree, base, tiling and scan or lookup compiles two Numba kernels, so
the cases cover each value of those, and not their product.
"""

import math

import pytest
import torch

from adactflow.ops import piecewise, reference
from tests.ops.helpers import (
    IS_INTERPRETED,
    assert_matches_reference,
    assert_outputs_and_gradients_match,
    make_random_tables,
    run_float64_reference,
    run_forward_and_backward,
)

pytestmark = [pytest.mark.interpretable, pytest.mark.usefixtures("forbid_reference")]

PLANAR, COLUMNAR = (3, 4, 72), (70, 4)
# Each value is a function that makes the input from a `randn`, and the channel axis.
LAYOUTS = {
    "rows": (lambda randn: randn(67, 12), 1),
    "wide rows": (lambda randn: randn(5, 131), 1),
    "three channels": (lambda randn: randn(211, 3), 1),
    "nchw": (lambda randn: randn(3, 5, 8, 12), 1),
    "7x7": (lambda randn: randn(6, 3, 7, 7), 1),
    "2x2": (lambda randn: randn(9, 5, 2, 2), 1),
    "nhwc": (lambda randn: randn(2, 6, 5, 7).contiguous(memory_format=torch.channels_last), 1),
    "tokens": (lambda randn: randn(3, 11, 16), -1),
    "transposed": (lambda randn: randn(5, 40, 3).transpose(0, 2), 2),
    "strided": (lambda randn: randn(4, 6, 90)[:, ::2, 1:], 1),
    "unaligned": (lambda randn: randn(385)[1:].view(2, 3, 64), 1),
    "expanded": (lambda randn: randn(1, 4, 1).expand(3, 4, 40), 1),
    "vector": (lambda randn: randn(7), 0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernel_matches_reference_and_preserves_memory_format(device, layout):
    make_input, channel_dim = LAYOUTS[layout]
    x = make_input(lambda *shape: torch.randn(*shape, device=device) * 1.5)
    results = assert_matches_reference(x, piece_count=4, channel_dim=channel_dim)
    assert results.y.stride() == results.grad_x.stride() == torch.empty_like(x).stride()


@pytest.mark.parametrize("shape", [(), (1,), (3, 5, 37)], ids=str)
def test_shared_curve_matches_reference(device, shape):
    assert_matches_reference(torch.randn(shape, device=device), is_shared=True)


@pytest.mark.parametrize(
    ("shape", "piece_count", "degree"),
    [
        (PLANAR, 1, 1),
        (COLUMNAR, 1, 1),
        (COLUMNAR, 2, 1),
        (PLANAR, 22, 1),
        (COLUMNAR, 70, 1),
        (COLUMNAR, 24, 2),
        (PLANAR, 14, 3),
    ],
    ids=str,
)
def test_polynomial_table_matches_reference(device, shape, piece_count, degree):
    assert_matches_reference(torch.randn(shape, device=device) * 1.5, piece_count, degree)


@pytest.mark.parametrize(
    ("shape", "piece_count"), [(PLANAR, 8), (COLUMNAR, 1), ((9, 4, 3), 8), ((9, 4), 34)], ids=str
)
def test_knot_value_table_matches_reference(device, shape, piece_count):
    x = torch.randn(shape, device=device).requires_grad_()
    knots, values = make_random_tables(4, piece_count, "knot_values", device=device)
    y = piecewise(x, knots.detach(), values)
    expected = reference.evaluate_curve(x.double(), knots.double(), values.double(), 1)
    assert_outputs_and_gradients_match(y, expected, (x, values))


def test_knot_value_table_with_trainable_knots_matches_reference(device):
    assert_matches_reference(torch.randn(COLUMNAR, device=device), 8, "knot_values")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(COLUMNAR, torch.bfloat16), ((3, 4, 75), torch.float16), (COLUMNAR, torch.float64)],
    ids=str,
)
def test_dtype_matches_reference_and_preserves_nan(device, shape, dtype):
    if dtype == torch.bfloat16 and IS_INTERPRETED:
        pytest.skip("Triton's interpreter rounds bfloat16 incorrectly")
    x = torch.randn(shape, device=device).to(dtype)
    assert_matches_reference(x)
    x[-1, -1] = math.nan
    y = piecewise(x, *make_random_tables(4, 8, 1, device=device))
    assert torch.equal(y.isnan(), x.isnan())


@pytest.mark.parametrize("base", reference.BASES)
def test_base_matches_torch_value_and_slope(device, base):
    x = torch.randn(COLUMNAR, device=device) * 3
    assert_matches_reference(x, piece_count=2, base=base)

    x[:7, 0] = torch.tensor([-1e4, -100, -3, 0, 3, 6, 1e4])
    knots, coefficients = make_random_tables(4, 2, 1, device=device)
    tensors = x, knots, torch.zeros_like(coefficients), torch.ones_like(x)
    actual = run_forward_and_backward(piecewise, *tensors, 1, base)
    x_double = x.double().requires_grad_()
    expected_y = reference.BASES[base](x_double)
    (expected_slope,) = torch.autograd.grad(expected_y.sum(), x_double)
    torch.testing.assert_close(actual.y.double(), expected_y, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(actual.grad_x.double(), expected_slope, rtol=0, atol=2e-6)


@pytest.mark.parametrize(("piece_count", "degree"), [(8, 1), (34, 1), (8, 2)], ids=str)
def test_input_at_knot_uses_right_piece(device, piece_count, degree):
    knots, coefficients = make_random_tables(4, piece_count, degree, device=device)
    x = knots[:, :-1].T.contiguous()
    results = run_forward_and_backward(piecewise, x, knots, coefficients, torch.ones_like(x))
    torch.testing.assert_close(results.y, coefficients[..., 0].T)
    torch.testing.assert_close(results.grad_x, coefficients[..., 1].T)


@pytest.mark.parametrize(
    ("shape", "piece_count", "degree"),
    [(PLANAR, 8, 1), (COLUMNAR, 8, 1), (PLANAR, 34, 1), (COLUMNAR, 8, 2)],
    ids=str,
)
def test_nan_and_infinity_propagate_within_their_channel(device, shape, piece_count, degree):
    knots, coefficients = make_random_tables(4, piece_count, degree, device=device)
    coefficients.detach()[:, 0, 1:] = 0  # a constant left tail
    x = torch.randn(shape, device=device)
    x[0, 1], x[1, 1], x[2, 1] = math.nan, -math.inf, math.inf
    y, _, _, gradient = run_forward_and_backward(
        piecewise, x, knots, coefficients, torch.ones_like(x)
    )
    expected = reference.evaluate_curve(x, knots, coefficients, 1)
    torch.testing.assert_close(y, expected, equal_nan=True)
    assert y[0, 1].isnan().all()
    assert (y[1, 1] == coefficients[1, 0, 0]).all()
    assert y[2, 1].isinf().all()
    # A loss scaler detects an overflow by the non-finite gradient.
    assert gradient.isfinite().flatten(1).all(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("shape", "piece_count"), [(PLANAR, 8), (COLUMNAR, 22), (COLUMNAR, 34)], ids=str
)
def test_piece_without_inputs_gets_exactly_zero_gradient(device, shape, piece_count):
    # Adam would scale rounding noise in such a gradient up to full-sized steps.
    knots = torch.arange(piece_count + 1.0, device=device).expand(4, -1)
    even_pieces = torch.randint(piece_count // 2, shape, device=device) * 2
    x = even_pieces + 0.9 * torch.rand(shape, device=device)
    coefficients = torch.randn(4, piece_count, 2, device=device)
    results = run_forward_and_backward(piecewise, x, knots, coefficients, torch.randn_like(x))
    assert not results.grad_coefficients[:, 1::2].any()
    assert results.grad_coefficients[:, ::2].any()


@pytest.mark.parametrize(
    ("shape", "piece_count", "outlier"),
    [(PLANAR, 8, 1e8), (COLUMNAR, 8, -1e8), (COLUMNAR, 22, 1e8), (COLUMNAR, 22, -1e8)],
    ids=str,
)
def test_outlier_does_not_change_gradients_of_inner_knots(device, shape, piece_count, outlier):
    x, grad_y = torch.randn(2, *shape, device=device)
    knots, values = make_random_tables(4, piece_count, "knot_values", device=device)

    def compute_inner_gradient(first_x, first_grad):
        x[0], grad_y[0] = first_x, first_grad
        (gradient,) = torch.autograd.grad(piecewise(x, knots.detach(), values), values, grad_y)
        return gradient[:, 2:-2]

    assert torch.equal(compute_inner_gradient(outlier, 1e4), compute_inner_gradient(0.0, 0.0))


@pytest.mark.parametrize("piece_count", [8, 22])
def test_large_offset_of_inputs_and_knots_loses_no_precision(device, piece_count):
    knots, coefficients = make_random_tables(4, piece_count, 1, device=device)
    x = torch.randn(COLUMNAR, device=device) + 1e4
    tensors = x, knots + 1e4, coefficients, torch.randn_like(x)
    expected = tuple(tensor.float() for tensor in run_float64_reference(tensors))
    torch.testing.assert_close(tuple(run_forward_and_backward(piecewise, *tensors)), expected)


def test_backward_accepts_gradient_with_other_strides_than_input(device):
    x, grad_y = torch.randn(2, 3, 4, 6, 8, device=device)
    tables = make_random_tables(4, 2, 1, device=device)
    channels_last = grad_y.contiguous(memory_format=torch.channels_last)
    for strided_grad in (channels_last, grad_y[:1, :1].expand_as(x)):
        actual = run_forward_and_backward(piecewise, x, *tables, strided_grad)
        expected = run_forward_and_backward(piecewise, x, *tables, strided_grad.contiguous())
        torch.testing.assert_close(actual, expected)

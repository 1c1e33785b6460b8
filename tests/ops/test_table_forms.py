"""Test the tables that the kernels compute from `start` and `derivatives`."""

import math

import pytest
import torch
import torch.nn.functional as F

from adactflow.ops import Norm, batch_statistics, piecewise, reference
from tests.ops.helpers import assert_outputs_and_gradients_match, make_random_tables

pytestmark = [pytest.mark.interpretable, pytest.mark.usefixtures("forbid_reference")]

PLANAR, COLUMNAR = (2, 3, 72), (23, 19)


def sum_truncated_powers(x, knots, highest_derivatives, derivatives):
    """Evaluate the definition of the integral form in float64, with the channels on axis 1."""
    x = x.double().movedim(1, -1)
    degree = derivatives.shape[1]
    powers = (x[..., None] - knots.double()).relu() ** degree / math.factorial(degree)
    y = (-powers.diff() * highest_derivatives).sum(-1)
    for order in range(degree):
        y = y + derivatives[:, order] * x**order / math.factorial(order)
    return y.movedim(-1, 1)


@pytest.mark.parametrize(
    ("shape", "piece_count", "degree"),
    [
        (PLANAR, 8, "knot_values"),
        (COLUMNAR, 2, "knot_values"),
        (COLUMNAR, 8, "knot_values"),
        (COLUMNAR, 6, 2),
    ],
    ids=str,
)
def test_start_is_added_to_coefficients(device, shape, piece_count, degree):
    x = torch.randn(shape, device=device, requires_grad=True)
    knots, offset = make_random_tables(shape[1], piece_count, degree, device=device)
    start = torch.randn_like(offset).requires_grad_()
    y = piecewise(x, knots.detach(), offset, start=start)
    expected = reference.evaluate_curve(x.double(), knots.double(), start.double() + offset, 1)
    assert_outputs_and_gradients_match(y, expected, (x, offset, start))


@pytest.mark.parametrize(
    ("shape", "piece_count", "degree"),
    [(COLUMNAR, 22, 2), (COLUMNAR, 1, 2), (COLUMNAR, 5, 1), (PLANAR, 14, 3)],
    ids=str,
)
def test_integral_form_matches_truncated_powers(device, shape, piece_count, degree):
    x = (torch.randn(shape, device=device) * 1.5).requires_grad_()
    knots = make_random_tables(shape[1], piece_count, 1, device=device)[0].detach()
    offset, start, derivatives = (
        torch.randn(shape[1], count, device=device, requires_grad=True)
        for count in (piece_count, piece_count, degree)
    )
    y = piecewise(x, knots, offset, start=start, derivatives=derivatives)
    expected = sum_truncated_powers(x, knots, start.double() + offset, derivatives)
    assert_outputs_and_gradients_match(y, expected, (x, offset, derivatives))


def test_shared_integral_form_after_norm_matches_truncated_powers(device):
    x = torch.randn(COLUMNAR, device=device, requires_grad=True)
    knots = make_random_tables(1, 6, 1, device=device)[0].detach()
    coefficients, derivatives, weight, bias = (
        torch.randn(shape, device=device, requires_grad=True) for shape in ((1, 6), (1, 2), 19, 19)
    )
    norm = Norm(*batch_statistics(x), weight, bias, eps=1e-5, from_batch=True)
    y = piecewise(x, knots, coefficients, norm=norm, derivatives=derivatives)
    normalized = F.batch_norm(x.double(), None, None, weight.double(), bias.double(), True)
    expected = sum_truncated_powers(normalized, knots, coefficients, derivatives)
    assert_outputs_and_gradients_match(y, expected, (x, coefficients, derivatives, weight, bias))

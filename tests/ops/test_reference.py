"""Compare the reference implementation with SciPy."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import PPoly

from adactflow.ops import reference
from tests.ops.helpers import make_random_tables


@given(st.integers(1, 40), st.integers(1, 5), st.integers(0, 2**31))
def test_reference_values_and_slopes_match_scipy(piece_count, degree, seed):
    torch.manual_seed(seed)
    tables = make_random_tables(3, piece_count, degree, torch.float64)
    knots, coefficients = (table.detach() for table in tables)
    x = torch.cat([torch.randn(3, 50, dtype=torch.float64) * 2, knots], 1).requires_grad_()
    y = reference.evaluate_curve(x, knots, coefficients, 0)
    (slopes,) = torch.autograd.grad(y.sum(), x)
    for channel, points in enumerate(x.detach().numpy()):
        polynomial = PPoly(coefficients[channel].flip(1).T.numpy(), knots[channel].numpy())
        np.testing.assert_allclose(y[channel].detach(), polynomial(points), rtol=1e-11, atol=1e-12)
        np.testing.assert_allclose(slopes[channel], polynomial(points, 1), rtol=1e-11, atol=1e-12)

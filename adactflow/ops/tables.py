"""Convert between the forms of a coefficient table, with standard PyTorch operators."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def expand_tables(
    knots: Tensor, coefficients: Tensor, start: Tensor | None, derivatives: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Apply `start` and `derivatives`, as `piecewise` defines them, and return knots and table."""
    if start is not None:
        coefficients = start + coefficients
    if derivatives is None:
        return knots, coefficients
    # Add a piece of zero width at each end, which extends to infinity as the tail.
    first_knot, last_knot = knots[:, :1], knots[:, -1:]
    knots = torch.cat([first_knot, knots, last_knot], 1)
    widths = knots.diff()
    derivatives_at_zero = derivatives.to(knots.dtype).split(1, 1)
    # Integrate from the highest derivative down, to get each derivative at each knot. Unlike a sum
    # of truncated powers, this has no cancellation far from the knots.
    derivatives_at_knots = [F.pad(coefficients, (1, 1))]
    for order in reversed(range(len(derivatives_at_zero))):
        increments = _sum_taylor_series(derivatives_at_knots, widths, 1) * widths
        at_first_knot = _sum_taylor_series(derivatives_at_zero[order:], first_knot, 0)
        derivatives_at_knots.insert(0, increments.roll(1, 1).cumsum(1) + at_first_knot)
    terms = (d / math.factorial(n) if n > 1 else d for n, d in enumerate(derivatives_at_knots))
    return knots, stack_terms(*terms)


def convert_to_polynomials(knots: Tensor, coefficients: Tensor) -> Tensor:
    """Convert knot values to linear pieces. A table of polynomials is returned unchanged."""
    if coefficients.ndim == 3:
        return coefficients
    return torch.stack([coefficients[:, :-1], coefficients.diff() / knots.diff()], -1)


def stack_terms(*terms: Tensor) -> Tensor:
    """Stack terms of shape (channels, pieces), constant first, into a table of coefficients.

    The channel axis is innermost in memory, so that GPU threads read it with coalesced loads.
    """
    return torch.stack([term.T for term in terms], 1).permute(2, 0, 1)


def _sum_taylor_series(derivatives: Sequence[Tensor], step: Tensor, shift: int) -> Tensor:
    """Sum derivatives[i] * step^i / (i + shift)!, for a `shift` of 0 or 1."""
    result = derivatives[-1]
    for index in reversed(range(len(derivatives) - 1)):
        result = torch.addcmul(derivatives[index], result, step, value=1 / (index + 1 + shift))
    return result

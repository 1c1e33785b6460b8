"""The base class of activations whose knots are calibrated instead of trained, and knot grids."""

import abc
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from adactflow.activations.fixed_functions import ActivationFn
from adactflow.activations.piecewise import Piecewise
from adactflow.errors import UsageError
from adactflow.ops.reference import get_compute_dtype


class Spline(Piecewise):
    """A piecewise activation with its knots in a buffer. Subclasses implement `coefficients`.

    Args:
        channels: The number of curves.
        knots: Two or more increasing positions: one row for all the curves, or one row per curve.
        channel_dim: The channel axis of the input.
        base: A fixed function, or the name of one, to which the curves are added.

    Example:
        >>> class Absolute(adactflow.Spline):
        ...     def coefficients(self):
        ...         return self.knots.abs()  # the values at the knots
        >>> y = Absolute(8, torch.tensor([-1.0, 0.0, 1.0]))(torch.randn(32, 8))
    """

    knots: Tensor

    def __init__(
        self,
        channels: int,
        knots: Tensor,
        channel_dim: int = 1,
        base: str | ActivationFn | None = None,
    ) -> None:
        super().__init__(channels, channel_dim, base)
        knots = knots.detach().to(get_compute_dtype(torch.empty(0)))
        shape = tuple(knots.shape)
        if not shape or shape[:-1] not in ((), (1,), (channels,)) or shape[-1] < 2:
            raise UsageError(f"knots must have shape (n,) or ({channels}, n), n >= 2; got {shape}.")
        if not (knots.isfinite().all() and (knots.diff() > 0).all()):
            raise UsageError(f"knots must be finite and strictly increasing, got {knots}.")
        knots = knots.expand(channels, -1).to(torch.get_default_device())
        self.register_buffer("knots", knots.clone(memory_format=torch.contiguous_format))

    @abc.abstractmethod
    def coefficients(self) -> Tensor:
        """Return the values at the knots, or polynomials of shape (channels, pieces, degree + 1).

        Each polynomial is in powers of `x - knot`, for the left knot of its piece.
        """

    def tables(self) -> tuple[Tensor, Tensor]:
        return self.knots, self.coefficients()

    def move_knots(self, knots: Tensor) -> None:
        """Set calibrated `knots`. Override this to recompute any state that depends on them."""
        self.knots.copy_(knots)

    def calibration_output(self, x: Tensor, y: Tensor) -> Tensor:
        """Return what later layers receive during calibration, given the input and the output."""
        return y


def make_uniform_knots(knot_count: int, span: Sequence[float]) -> Tensor:
    """Return evenly spaced float64 knots. A symmetric `span` gives exactly symmetric knots."""
    try:
        low, high = map(float, span)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise UsageError(f"span must be two finite numbers in increasing order, got {span!r}.")
    indices = torch.arange(knot_count, dtype=torch.float64, device="cpu")
    return (low * indices.flip(0) + high * indices) / (knot_count - 1)


def snap_knot_to_zero(knots: Tensor) -> Tensor:
    """Move each curve's nearest inner knot to 0, and move the end knots to enclose 0 if needed."""
    if knots.shape[-1] < 3:
        return knots
    spacing = knots.diff().mean(-1, keepdim=True)
    nearest_index = knots.abs().argmin(-1, keepdim=True).clamp(1, knots.shape[-1] - 2)
    first, inner, last = knots.scatter(-1, nearest_index, 0.0).tensor_split([1, -1], -1)
    first = torch.where(first < -spacing / 100, first, -spacing)
    last = torch.where(last > spacing / 100, last, spacing)
    return torch.cat([first, inner, last], -1)

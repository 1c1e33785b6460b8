"""The base class of the activations that run on the fused operator."""

import abc

import torch
from torch import Tensor

from adactflow.activations.fixed_functions import ActivationFn, resolve_function
from adactflow.activations.state import ConstructorArgsMixin
from adactflow.errors import check_count
from adactflow.modules import trace_as_leaf
from adactflow.ops import Norm, piecewise
from adactflow.ops.reference import BASES
from adactflow.ops.tables import convert_to_polynomials

LIPSCHITZ_SAMPLES_PER_PIECE = 129
LIPSCHITZ_TAIL_WIDTH = 32.0  # The distance beyond the end knots over which a base is sampled.

# The operator's (knots, coefficients, start, derivatives). A NamedTuple would add host time.
TableOperands = tuple[Tensor, Tensor, Tensor | None, Tensor | None]

torch.fx.wrap("piecewise")  # `trace_as_leaf` does not apply when the activation is the root module.


class Piecewise(ConstructorArgsMixin, abc.ABC):
    """An activation that is one piecewise polynomial per channel. Subclasses implement `tables`.

    Args:
        channels: The number of curves. With 1, the curve is shared by all input channels.
        channel_dim: The channel axis of the input.
        base: A fixed function, or the name of one, to which the curves are added.

    Example:
        >>> layers = [m for m in model.modules() if isinstance(m, adactflow.Piecewise)]
        >>> values = layers[0].curves(torch.linspace(-3, 3, 50))
    """

    def __init__(
        self, channels: int, channel_dim: int = 1, base: str | ActivationFn | None = None
    ) -> None:
        super().__init__()
        check_count("channels", channels)
        self.channels = channels
        self.channel_dim = channel_dim
        self.fused_base = base if isinstance(base, str) and base in BASES else None
        self.base = None if base is None else resolve_function("base", base)

    @abc.abstractmethod
    def tables(self) -> tuple[Tensor, Tensor]:
        """Return the knots and the coefficients, as `adactflow.ops.piecewise` takes them."""

    def _get_operands(self) -> TableOperands:
        """Return the operator's table arguments.

        If the kernels can compute an activation's tables, its override returns the parameters and
        buffers unchanged, which needs no PyTorch operator and no cache.
        """
        return *self.tables(), None, None

    def compute_polynomials(self) -> tuple[Tensor, Tensor]:
        """Return the knots, and coefficients that always have shape (channels, pieces, terms)."""
        knots, coefficients = self.tables()
        return knots, convert_to_polynomials(knots, coefficients)

    def forward(self, x: Tensor) -> Tensor:
        proxy = trace_as_leaf(self, x)
        return self._evaluate_curves(x, self.channel_dim) if proxy is None else proxy

    def forward_fused(
        self,
        x: Tensor,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Compute `self(norm(x) + residual) * gate` in one kernel. Any base must be in `BASES`."""
        channel_dim = self.channel_dim if norm is None else 1
        knots, table, start, derivatives = self._get_operands()
        return piecewise(
            x, knots, table, channel_dim, self.fused_base, norm, residual, gate, start, derivatives
        )

    def curves(self, points: Tensor) -> Tensor:
        """Evaluate every curve at `points` of shape (n,) or (channels, n), giving (channels, n)."""
        return self._evaluate_curves(points.expand(self.channels, -1), 0)

    def _evaluate_curves(self, x: Tensor, channel_dim: int) -> Tensor:
        knots, table, start, derivatives = self._get_operands()
        y = piecewise(
            x, knots, table, channel_dim, self.fused_base, start=start, derivatives=derivatives
        )
        return y if self.base is None or self.fused_base else y + self.base(x).to(y.dtype)

    def outside_share(self, x: Tensor) -> Tensor:
        """Return the fraction of the elements of `x` that lie outside their curve's end knots."""
        knots = self.tables()[0].detach()
        x = x if self.channels == 1 else x.movedim(self.channel_dim, -1)
        return ((x < knots[:, 0]) | (x > knots[:, -1])).sum() / max(x.numel(), 1)

    def smoothness_penalty(self) -> Tensor:
        """Return the integral of the squared second derivative, averaged over the channels.

        The integral runs between the end knots. A jump in slope at a knot is spread over the mean
        piece width. The base, and variation of the curvature within a piece, are ignored.
        """
        knots, coefficients = self.compute_polynomials()
        widths = knots.diff()
        endpoints = torch.stack([torch.zeros_like(widths), widths], -1)
        left_slopes, right_slopes = _compute_slopes(coefficients, endpoints).unbind(-1)
        mean_width = widths.mean(1).detach()
        squared_jumps = (left_slopes[:, 1:] - right_slopes[:, :-1]).square().sum(1)
        knot_terms = squared_jumps / torch.where(mean_width > 0, mean_width, 1)
        piece_terms = (right_slopes - left_slopes).square() / torch.where(widths > 0, widths, 1)
        return (knot_terms + piece_terms.sum(1)).mean()

    def lipschitz(self, within_knots: bool = False) -> Tensor:
        """Return each curve's maximum absolute slope, over all inputs or between its end knots.

        The result is exact up to degree 2. With a higher degree or a base, slopes are sampled, so
        the result may be slightly too low.
        """
        knots, coefficients = (t.detach().cpu().double() for t in self.compute_polynomials())
        lower, upper = knots[:, :-1].clone(), knots[:, 1:].clone()
        if not within_knots:
            lower[:, 0] -= LIPSCHITZ_TAIL_WIDTH
            upper[:, -1] += LIPSCHITZ_TAIL_WIDTH
        fractions = torch.linspace(0, 1, LIPSCHITZ_SAMPLES_PER_PIECE, dtype=torch.float64)
        points = torch.lerp(lower[..., None], upper[..., None], fractions)
        slopes = _compute_slopes(coefficients, points - knots[:, :-1, None])
        if (base := self.base) is not None:
            slopes += torch.func.grad(lambda x: base(x).sum())(points)
        max_slopes = torch.where(upper > lower, slopes.abs().amax(-1), 0).amax(1)
        has_curved_tail = coefficients[:, [0, -1], 2:].flatten(1).any(1)
        return max_slopes if within_knots else torch.where(has_curved_tail, torch.inf, max_slopes)

    def extra_repr(self) -> str:
        base = f", base={self.fused_base!r}" if self.fused_base else ""
        return f"{self.channels}, channel_dim={self.channel_dim}{base}"


def _compute_slopes(coefficients: Tensor, offsets: Tensor) -> Tensor:
    """Return each piece's slope at `offsets` (channels, pieces, n) from its left knot."""
    slopes = torch.zeros_like(offsets)
    for power in range(coefficients.shape[2] - 1, 0, -1):
        slopes = slopes * offsets + power * coefficients[..., power, None]
    return slopes

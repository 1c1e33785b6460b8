"""SAAF: a smooth piecewise polynomial whose highest derivative is learned on each segment."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from adactflow.activations.fixed_functions import ActivationFn, is_same_function
from adactflow.activations.piecewise import TableOperands
from adactflow.activations.relu_squared import ReLUSquared
from adactflow.activations.spline import Spline, make_uniform_knots, snap_knot_to_zero
from adactflow.errors import UsageError, check_choice, check_count
from adactflow.ops.tables import expand_tables, stack_terms
from adactflow.ops.torch_internals import get_tensor_attributes


class SAAF(Spline):
    """The smooth adaptive activation function of Hou et al.

    It is the polynomial sum(v[j] x^j / j!), plus the `degree`-fold integral of a step function
    that is w[k] on segment k and 0 outside. Both are learned as offsets from initial values.

    Args:
        channels: The number of input channels.
        degree: The degree of the pieces. Lower derivatives are continuous. Degrees 1 to 3 use the
            fused kernels.
        segments: The number of equal segments.
        span: The positions of the first and last knot.
        channel_dim: The channel axis of the input.
        shared: Learn one curve for all the channels.
        init: "relu" for a smoothed ReLU, or "relu2" for exactly relu(x)^2, which needs degree 2.
            With "relu2", the knot nearest to 0 moves there, the integrals start at 0 instead of
            the first knot, and the end segments extend to infinity, so the tails are quadratic.

    Example:
        >>> y = adactflow.SAAF(8, degree=2)(torch.randn(32, 8))
    """

    w_start: Tensor
    init = "relu"  # A pickle from 0.9 or earlier lacks this attribute.
    free_arguments = (*Spline.free_arguments, "init")  # `_prepare_to_load` takes the stored one.

    def __init__(
        self,
        channels: int,
        degree: int = 2,
        segments: int = 22,
        span: Sequence[float] = (-1.1, 1.1),
        channel_dim: int = 1,
        shared: bool = False,
        *,
        init: str = "relu",
    ) -> None:
        check_count("degree", degree)
        check_choice("init", init, ("relu", "relu2"))
        check_count("segments", segments, 2 if init == "relu2" else 1)
        if init == "relu2" and degree != 2:
            raise UsageError(f"init='relu2' needs degree=2, got degree={degree}.")
        knots = make_uniform_knots(segments + 1, span)
        knots = snap_knot_to_zero(knots) if init == "relu2" else knots
        super().__init__(1 if shared else channels, knots, channel_dim)
        self.degree = degree
        self.init = init
        self.register_buffer("w_start", self._compute_initial_w())
        self.w_offset = nn.Parameter(torch.zeros(self.channels, segments))
        self.v = nn.Parameter(torch.zeros(self.channels, degree))

    @classmethod
    def arguments_to_match(
        cls, function: ActivationFn, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """Extend `arguments` so that `convert` initializes SAAF to equal a squared ReLU."""
        can_be_exact = arguments.get("degree", 2) == 2 and arguments.get("segments") != 1
        if cls is SAAF and can_be_exact and is_same_function(function, ReLUSquared()):
            return {"init": "relu2", **arguments}
        return arguments

    @property
    def w(self) -> Tensor:
        """The highest derivative on each segment."""
        return self.w_start + self.w_offset

    def l2_penalty(self) -> Tensor:
        """Return sum(w^2) + sum(v^2), the paper's penalty, which bounds the Lipschitz constant."""
        return self.w.square().sum() + self.v.square().sum()

    def coefficients(self) -> Tensor:
        return self.tables()[1]

    def tables(self) -> tuple[Tensor, Tensor]:
        if self.init == "relu2":
            return self.knots, _integrate_from_zero(self.knots, self.w, self.v)
        return expand_tables(self.knots, self.w, None, self.v)

    def _get_operands(self) -> TableOperands:
        if type(self) is SAAF and self.init == "relu":  # A subclass may override `tables`.
            tensors = get_tensor_attributes(self, ("knots", "w_start"), ("w_offset", "v"))
            knots, start, offset, derivatives = tensors
            return knots, offset, start, derivatives
        return super()._get_operands()

    def move_knots(self, knots: Tensor) -> None:
        super().move_knots(snap_knot_to_zero(knots))
        self.w_start.copy_(self._compute_initial_w())

    def _compute_initial_w(self) -> Tensor:
        """Return the w of relu(x)^2, or of ReLU outside the `degree` + 1 knots nearest to 0."""
        if self.init == "relu2":
            return _compute_relu2_w(self.knots)
        if self.knots.shape[1] <= self.degree:  # Too few knots, so use a truncated power.
            return (self.knots[:, 1:] > 0).to(self.knots)
        knots = self.knots.cpu().double()
        orders = torch.arange(self.degree + 1, device="cpu")
        first_index = knots.abs().argmin(1, keepdim=True) - self.degree // 2
        window = first_index.clamp(0, knots.shape[1] - len(orders)) + orders
        # Steps in w give sum(step * (x - knot)^degree) / degree!, which must equal x for large x.
        powers = (-knots.gather(1, window))[:, None] ** orders[:, None]
        targets = knots.new_zeros(len(orders))
        targets[self.degree - 1] = math.factorial(self.degree - 1)
        steps = torch.linalg.solve(powers, targets[:, None].expand(len(knots), -1, 1))[..., 0]
        w = torch.zeros_like(knots).scatter(1, window, steps).cumsum(1)[:, :-1]
        return w.to(self.knots)

    def _prepare_to_load(self, state: dict[str, Any], stored_settings: dict[str, Any]) -> str:
        """Also take the saved module's `init`, which gives its parameters their meaning."""
        mismatch = super()._prepare_to_load(state, stored_settings)
        knots, w_start = state.get("knots"), state.get("w_start")
        if mismatch or knots is None or w_start is None or w_start.is_meta:
            return mismatch
        # The settings are optional, and those of 0.9 or earlier lack `init`.
        is_relu2 = self.degree == 2 and w_start.equal(_compute_relu2_w(knots))
        init = stored_settings.get("init", "relu2" if is_relu2 else "relu")
        if init != self.init:
            args, kwargs = self._arguments
            self._arguments = args, kwargs | {"init": init}
            self._settings = self._settings | {"init": init}
            self.init = init
        return ""

    def extra_repr(self) -> str:
        settings = f"degree={self.degree}, segments={self.w_start.shape[1]}, init={self.init!r}"
        return f"{super().extra_repr()}, {settings}"


def _compute_relu2_w(knots: Tensor) -> Tensor:
    return 2 * (knots[:, 1:] > 0).to(knots)


def _integrate_from_zero(knots: Tensor, w: Tensor, v: Tensor) -> Tensor:
    """Return quadratic pieces with the second derivatives `w`, and the value and slope `v` at 0.

    A knot must be 0. An update of `w` then changes the curve only on the far side of its segment.
    """
    widths = knots.diff()
    is_negative = knots[:, :-1] < 0

    def accumulate_from_zero(increments: Tensor, value_at_zero: Tensor) -> Tensor:
        negative_sum = (increments * is_negative).sum(1, keepdim=True)
        return increments.cumsum(1) - increments + (value_at_zero - negative_sum)

    value_at_zero, slope_at_zero = v.split(1, 1)
    slope_increments = w * widths
    slopes = accumulate_from_zero(slope_increments, slope_at_zero)
    values = accumulate_from_zero(slopes.add(slope_increments, alpha=0.5) * widths, value_at_zero)
    return stack_terms(values, slopes, w / 2)

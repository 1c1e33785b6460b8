"""APL: ReLU plus hinges whose slopes and positions are both learned."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adactflow.activations.piecewise import Piecewise
from adactflow.errors import check_count
from adactflow.ops.tables import stack_terms


class APL(Piecewise):
    """The adaptive piecewise linear unit of Agostinelli et al.: relu(x) + sum(a * relu(b - x)).

    It is initialized to ReLU. `b` is learned as an offset from an even grid over (-2, 2).

    Args:
        channels: The number of input channels.
        hinges: The number of terms in the sum.
        channel_dim: The channel axis of the input.

    Example:
        >>> y = adactflow.APL(8, hinges=3)(torch.randn(32, 8))
    """

    b_start: Tensor

    def __init__(self, channels: int, hinges: int = 5, channel_dim: int = 1) -> None:
        super().__init__(channels, channel_dim)
        check_count("hinges", hinges)
        positions = (torch.arange(hinges) + 0.5) * 4 / hinges - 2
        self.register_buffer("b_start", positions.repeat(channels, 1))
        self.b_offset = nn.Parameter(torch.zeros(channels, hinges))
        self.a = nn.Parameter(torch.zeros(channels, hinges))

    @property
    def b(self) -> Tensor:
        """The positions of the hinges."""
        return self.b_start + self.b_offset

    def tables(self) -> tuple[Tensor, Tensor]:
        # The kink of relu(x) is an additional knot at 0, with a = 0. The sort order, instead of the
        # values, selects the active terms of a piece, so gradients are correct at equal knots.
        b, order = F.pad(self.b, (1, 0)).sort(dim=1)
        a = F.pad(self.a, (1, 0)).to(b.dtype).gather(1, order)
        relu_slopes = F.pad((order == 0).cumsum(1), (1, 0))
        left_knots = torch.cat([b[:, :1], b], 1)
        # A term is active in the pieces to the left of its knot, so these are suffix sums.
        active_a, active_ab = (F.pad(t.flip(1).cumsum(1).flip(1), (0, 1)) for t in (a, a * b))
        slopes = relu_slopes - active_a
        left_values = slopes * left_knots + active_ab
        return torch.cat([left_knots, b[:, -1:]], 1), stack_terms(left_values, slopes)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, hinges={self.a.shape[1]}"

"""PReLU: ReLU with a learned slope for negative inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adactflow.activations.piecewise import Piecewise
from adactflow.ops.tables import stack_terms


class PReLU(Piecewise):
    """The parametric ReLU of He et al., with its slope learned as an offset from `slope`.

    Args:
        channels: The number of input channels.
        slope: The initial slope for negative inputs.
        channel_dim: The channel axis of the input.

    Example:
        >>> y = adactflow.PReLU(8, slope=0.1)(torch.randn(32, 8))
    """

    start: Tensor

    def __init__(self, channels: int, slope: float = 0.25, channel_dim: int = 1) -> None:
        super().__init__(channels, channel_dim)
        self.register_buffer("start", torch.full((channels, 1), float(slope)))
        self.offset = nn.Parameter(torch.zeros(channels, 1))

    def tables(self) -> tuple[Tensor, Tensor]:
        slopes = F.pad(self.start + self.offset, (0, 1), value=1.0)
        knots = slopes.new_zeros(self.channels, 3)
        return knots, stack_terms(knots[:, :-1], slopes)

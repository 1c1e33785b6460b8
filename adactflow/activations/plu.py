"""PLU: the identity between -c and c, with a smaller slope outside."""

import torch
from torch import Tensor, nn

from adactflow.activations.piecewise import Piecewise
from adactflow.errors import UsageError
from adactflow.ops.tables import stack_terms


class PLU(Piecewise):
    """The piecewise linear unit of Nicolae, a three-piece approximation of tanh.

    Args:
        channels: The number of input channels.
        alpha: The slope of the tails.
        c: The distance from 0 at which the tails begin.
        trainable: Learn `alpha` and `c` for each channel, as offsets from these values.
        channel_dim: The channel axis of the input.

    Example:
        >>> y = adactflow.PLU(8, trainable=True)(torch.randn(32, 8))
    """

    start: Tensor
    free_arguments = (*Piecewise.free_arguments, "trainable")

    def __init__(
        self,
        channels: int,
        alpha: float = 0.1,
        c: float = 1.0,
        trainable: bool = True,
        channel_dim: int = 1,
    ) -> None:
        super().__init__(channels, channel_dim)
        if not c > 0:
            raise UsageError(f"c must be positive, got {c!r}.")
        self.register_buffer("start", torch.tensor([float(alpha), float(c)]).repeat(channels, 1))
        self.offset = nn.Parameter(torch.zeros(channels, 2), requires_grad=trainable)

    def tables(self) -> tuple[Tensor, Tensor]:
        alpha, c = (self.start + self.offset).split(1, 1)
        c = c.abs()  # A negative c would reverse the order of the knots.
        knots = torch.cat([-c, -c, c, c], 1)
        return knots, stack_terms(knots[:, :-1], torch.cat([alpha, torch.ones_like(c), alpha], 1))

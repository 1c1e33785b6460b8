"""Maxout: the maximum of several linear units."""

from torch import Tensor, nn

from adactflow.errors import check_count


class Maxout(nn.Module):
    """The maxout unit of Goodfellow et al. Its input is `pieces` times as wide as its output.

    Args:
        channels: The number of output channels.
        pieces: The number of adjacent input channels over which each output is the maximum.
        channel_dim: The channel axis of the input.

    Example:
        >>> y = adactflow.Maxout(4, pieces=2)(torch.randn(32, 8))
    """

    def __init__(self, channels: int, pieces: int = 2, channel_dim: int = 1) -> None:
        super().__init__()
        check_count("pieces", pieces, 2)
        self.channels = channels
        self.channel_dim = channel_dim
        self.widening = pieces  # `convert` widens the preceding layer by this factor.

    def forward(self, x: Tensor) -> Tensor:
        axis = self.channel_dim % x.ndim
        return x.unflatten(axis, (self.channels, self.widening)).max(axis + 1).values

    def extra_repr(self) -> str:
        return f"{self.channels}, pieces={self.widening}, channel_dim={self.channel_dim}"

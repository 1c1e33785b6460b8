"""A piecewise activation: it defines its knots and their values, and inherits the rest."""

import torch
from torch import Tensor, nn

from adactflow import Spline


class Monotone(Spline):
    """A piecewise-linear curve that is monotonically increasing, initialized to a leaky ReLU."""

    def __init__(self, channels: int, segments: int = 8, channel_dim: int = 1) -> None:
        super().__init__(channels, torch.linspace(-4, 4, segments + 1), channel_dim)
        self.log_gain = nn.Parameter(torch.zeros(channels, segments))

    def coefficients(self) -> Tensor:
        initial_values = nn.functional.leaky_relu(self.knots, 0.1)
        increments = initial_values.diff() * self.log_gain.exp()
        return torch.cat([initial_values[:, :1], increments], 1).cumsum(1)

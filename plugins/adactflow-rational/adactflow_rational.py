"""An activation that is not piecewise: a plugin can be any `nn.Module`."""

import torch
from torch import Tensor, nn

from adactflow import compile_elementwise


class Rational(nn.Module):
    """A cubic divided by 1 + |a quadratic|, so it has no poles. It is initialized near ReLU."""

    start: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        # Fit the numerator to ReLU on [-3, 3] by least squares, for the denominator 1 + x^2 / 4.
        x = torch.linspace(-3, 3, 61)[:, None]
        powers = x ** torch.arange(4) / (1 + x**2 / 4)
        numerator = (torch.linalg.pinv(powers) @ x.relu())[:, 0]
        self.register_buffer("start", torch.cat([numerator, torch.tensor([0, 0.25])])[:, None])
        self.offset = nn.Parameter(torch.zeros(6, channels))

    @compile_elementwise
    def forward(self, x: Tensor) -> Tensor:
        # Move the channels last. Compute in at least float32, since cubes overflow float16.
        z = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
        a0, a1, a2, a3, b1, b2 = self.start + self.offset
        y = (a0 + z * (a1 + z * (a2 + z * a3))) / (1 + (z * (b1 + z * b2)).abs())
        return y.movedim(-1, 1).to(x.dtype)

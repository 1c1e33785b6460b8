"""A backbone: built with ReLU modules, which adactflow replaces with the chosen activation."""

import math
from collections.abc import Sequence

from torch import Tensor, nn


class ResidualMLP(nn.Module):
    """Residual blocks of two linear layers, on the flattened input."""

    def __init__(
        self, input_shape: Sequence[int], outputs: int, width: int = 64, depth: int = 2
    ) -> None:
        super().__init__()
        self.stem = nn.Linear(math.prod(input_shape), width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
            for _ in range(depth)
        )
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x.flatten(1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)

"""The network of the AdAct paper."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from adactflow.backbones.base import InitialWeightsMixin
from adactflow.errors import check_count


class Bypass(InitialWeightsMixin):
    """An MLP with one hidden layer, and bypass weights from the flattened input to the outputs.

    Args:
        hidden: The number of hidden units.
    """

    def __init__(self, input_shape: Sequence[int], outputs: int, hidden: int = 30) -> None:
        super().__init__()
        check_count("hidden", hidden)
        input_count = math.prod(input_shape)
        self.hidden = nn.Linear(input_count, hidden)
        self.activation: nn.Module = nn.Tanh()
        self.output = nn.Linear(input_count + hidden, outputs)
        nn.init.normal_(self.hidden.weight, std=input_count**-0.5)
        self.record_initial_weights()

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        return self.output(torch.cat([x, self.activation(self.hidden(x))], 1))

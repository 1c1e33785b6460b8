"""A backbone plugin with a built-in AdAct, a reused activation module and a functional call."""

import torch.nn.functional as F
from torch import nn

from adactflow import AdAct


class Mixed(nn.Module):
    """The stored checkpoints depend on the names and the order of these submodules."""

    def __init__(self, input_shape, outputs):
        super().__init__()
        self.first = nn.Linear(input_shape[0], 4)
        self.own = AdAct(4, hinges=5)
        self.second = nn.Linear(4, 5)
        self.third = nn.Linear(5, 6)
        self.fourth = nn.Linear(6, 7)
        self.act = nn.ReLU()
        self.head = nn.Linear(7, outputs)

    def forward(self, x):
        x = self.act(self.third(self.act(self.second(self.own(self.first(x))))))
        return self.head(F.relu(self.fourth(x)))

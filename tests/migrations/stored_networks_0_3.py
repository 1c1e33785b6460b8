"""User code that pickle_0_3.pt, state_dict_0_3.pt and curves1.safetensors in `stored/` refer to.

Those files hold the names of these classes, methods and attributes. Do not rename or edit them.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn


class Layers(nn.Module):
    """Three layers and an activation, which each subclass calls differently."""

    def __init__(self, widths=(4, 6), act=None):
        super().__init__()
        first, second = widths
        self.a, self.b, self.c = nn.Linear(3, first), nn.Linear(first, second), nn.Linear(second, 3)
        self.act = act or nn.ReLU()


class Reusing(Layers):
    def forward(self, x):
        return self.c(self.act(self.b(self.act(self.a(x)))))


class Calling(Layers):
    def __init__(self):
        super().__init__()
        del self.act

    def forward(self, x):
        return self.c(self.b(F.relu(self.a(x), inplace=True)).tanh())


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 6), nn.Linear(6, 3)])
        self.act = nn.GELU()

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = self.act(layer(x))
        return self.layers[-1](x)


def block(layer, x):
    return F.silu(layer(x))


def logged(method):
    @functools.wraps(method)
    def wrapper(self, x):
        return method(self, x) + 1

    return wrapper


class Inheriting(Calling):
    """Has call sites in an inherited method, in a helper function, and under a decorator."""

    def __init__(self):
        super().__init__()
        self.d, self.e = nn.Linear(3, 5), nn.Linear(5, 3)

    @logged
    def forward(self, x):
        return self.e(block(self.d, super().forward(x)))


class Autoencoder(Layers):
    def encode(self, x):
        return self.act(self.a(x))

    def decode(self, z):
        return self.c(self.act(self.b(z)))

    def forward(self, x):
        return self.decode(self.encode(x))


class SideBySide(nn.Sequential):
    def forward(self, x):
        return torch.cat([model(x) for model in self], 1)

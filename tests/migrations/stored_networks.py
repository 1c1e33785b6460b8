"""User code that the pickles in `stored/` refer to. Do not rename or edit these classes."""

import torch
import torch.nn.functional as F
from torch import nn

import adactflow


class Reusing(nn.Module):
    """Calls one activation module at two call sites."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(3, 4), nn.Linear(4, 6), nn.Linear(6, 3)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.c(self.act(self.b(self.act(self.a(x)))))


class Calling(nn.Module):
    """Calls activation functions, one of them with an argument."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(3, 4), nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.c(self.b(F.leaky_relu(self.a(x), 0.3)).tanh())


class Looping(nn.Module):
    """Calls one activation module in a loop over layers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 6), nn.Linear(6, 3)])
        self.act = nn.GELU()

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = self.act(layer(x))
        return self.layers[-1](x)


def apply_layer(layer, x):
    return F.silu(layer(x))


class Inheriting(Calling):
    """Has call sites in an inherited method and in a helper function."""

    def forward(self, x):
        return apply_layer(self.a, super().forward(x))[:, :3]


class Branching(nn.Module):
    """Has a call site of another width that conversion does not execute."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.act = nn.Linear(3, 4), nn.Linear(3, 5), nn.ReLU()
        self.is_wide = False

    def forward(self, x):
        if self.is_wide:
            return self.act(self.b(x))
        return self.act(self.a(x))


class Mutating(nn.Module):
    """Reads the result of an in-place activation through its input."""

    def __init__(self):
        super().__init__()
        self.a, self.act = nn.Linear(3, 4), nn.ReLU(inplace=True)

    def forward(self, x):
        x = self.a(x)
        self.act(x)
        return x


class NormWithActivation(nn.BatchNorm1d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(super().forward(x))


class Residual(nn.Module):
    """Has a normalization, a residual and an activation that conversion fuses."""

    def __init__(self):
        super().__init__()
        self.a, self.norm, self.act = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU()
        self.last = NormWithActivation(3)

    def forward(self, x):
        out = self.norm(self.a(x))
        out += x
        return self.last(self.act(out))


class Scaled(nn.Module):
    """An activation plugin that takes no `channel_dim`."""

    def __init__(self, channels):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels))

    def forward(self, x):
        return torch.tanh(x * self.scale.view(-1, *[1] * (x.ndim - 2)))


class Tokens(nn.Module):
    """Has its channels on the last of three axes."""

    def __init__(self):
        super().__init__()
        self.a, self.act = nn.Linear(1, 4), nn.ReLU()

    def forward(self, x):
        return self.act(self.a(x[..., None])).flatten(1)


class Monotone(adactflow.Spline):
    """A subclass of a built-in activation."""

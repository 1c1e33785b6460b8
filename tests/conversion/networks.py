"""Small networks that each use their activations in another way, and helpers to convert them."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from adactflow import AdAct, convert, curve_parameters
from tests.helpers import perturb_parameters

INPUT = torch.randn(16, 3, generator=torch.Generator().manual_seed(0)) * 3


def get_adact_channels(model):
    """Return the channel count of each AdAct in `model`, by path."""
    return {path: m.channels for path, m in model.named_modules() if isinstance(m, AdAct)}


def convert_and_verify(model, x=INPUT, **options):
    """Convert `model`, and assert that its output for `x` does not change."""
    expected = model(x)
    assert convert(model, "adact", example_input=x, **options) is model
    assert_close(model(x), expected)
    return model


def convert_and_perturb(model, x=INPUT, **options):
    """Convert `model`, and give every learnable activation a different function."""
    convert(model, example_input=x, **options)
    perturb_parameters(nn.ParameterList(curve_parameters(model)))
    return model


class ThreeLayerBase(nn.Module):
    """Three layers and one activation module. Subclasses define `forward`."""

    def __init__(self, widths=(4, 6), act=None):
        super().__init__()
        self.fc1 = nn.Linear(3, widths[0])
        self.fc2 = nn.Linear(widths[0], widths[1])
        self.fc3 = nn.Linear(widths[1], 3)
        self.act = act or nn.ReLU()


class ReusedModuleNet(ThreeLayerBase):
    def forward(self, x):
        return self.fc3(self.act(self.fc2(self.act(self.fc1(x)))))


class FunctionalNet(ThreeLayerBase):
    def __init__(self):
        super().__init__()
        del self.act

    def forward(self, x):
        return self.fc3(self.fc2(F.relu(self.fc1(x), inplace=True)).tanh())


class LayerLoopNet(nn.Module):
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


def increment_output(method):
    @functools.wraps(method)
    def wrapper(self, x):
        return method(self, x) + 1

    return wrapper


class SubclassNet(FunctionalNet):
    """Has call sites in an inherited method, in a helper function, and under a decorator."""

    def __init__(self):
        super().__init__()
        self.fc4 = nn.Linear(3, 5)
        self.fc5 = nn.Linear(5, 3)

    @increment_output
    def forward(self, x):
        return self.fc5(apply_layer(self.fc4, super().forward(x)))


class Autoencoder(ThreeLayerBase):
    def encode(self, x):
        return self.act(self.fc1(x))

    def decode(self, latent):
        return self.fc3(self.act(self.fc2(latent)))

    def forward(self, x):
        return self.decode(self.encode(x))


class ConcatenatedNetworks(nn.Sequential):
    def forward(self, x):
        return torch.cat([network(x) for network in self], 1)


# Each of these needs a different type of source edit.
REWRITTEN_NETWORKS = (ReusedModuleNet, FunctionalNet, LayerLoopNet, SubclassNet)


def build_combined_network():
    """Return one model that contains each of `REWRITTEN_NETWORKS`."""
    return ConcatenatedNetworks(*(network_class() for network_class in REWRITTEN_NETWORKS))

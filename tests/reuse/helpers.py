import torch
from torch.testing import assert_close

from adactflow import convert, curve_parameters
from adactflow.activations.inspection import evaluate_activation, find_elementwise_activations
from adactflow.backbones.mlp import mlp

INPUT = torch.linspace(-2, 2, 12).view(4, 3)
POINTS = torch.linspace(-6, 6, 41)


def build_mlp(*widths, **options):
    return mlp((3,), 2, widths, **options)


def create_source(model, activation="adact", example=INPUT, **options):
    """Convert `model`, by default to shared AdActs, and give each curve other values."""
    if activation == "adact":
        options = {"shared": True} | options
    convert(model, activation, example, **options)
    for parameter in curve_parameters(model):
        parameter.detach().add_(0.3 * torch.randn_like(parameter))
    return model


def sample_curves(model):
    """Return each activation's values at `POINTS`, by path."""
    activations = find_elementwise_activations(model)
    return {path: evaluate_activation(module, POINTS) for path, module in activations.items()}


def assert_has_curves(model, source, indices):
    """Assert that the activations of `model` equal those of `source` with these `indices`."""
    expected = list(sample_curves(source).values())
    actual = list(sample_curves(model).values())
    assert_close(actual, [expected[index] for index in indices], rtol=0, atol=0)

"""Captum gives a newly converted model the attributions of the original."""

import copy

import pytest
import torch
import torchvision
from captum import attr
from torch import nn
from torch.testing import assert_close

from adactflow import convert
from tests.conversion.networks import INPUT, convert_and_perturb

pytestmark = pytest.mark.filterwarnings("ignore:Setting .* hooks")


@pytest.mark.parametrize(
    "create_method",
    [
        lambda model: attr.LayerGradCam(model, model.layer4[-1].relu),
        lambda model: attr.LayerGradientXActivation(model, model.layer4[-1].relu),
        lambda model: attr.GuidedGradCam(model, model.layer4),
        attr.Deconvolution,
    ],
)
def test_attribution_of_resnet_equals_original(create_method):
    plain = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]).eval()
    x = torch.randn(1, 3, 40, 40, requires_grad=True)
    model = convert(copy.deepcopy(plain), example_input=x)
    actual, expected = (create_method(m).attribute(x, target=1) for m in (model, plain))
    assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def test_deep_lift_attributions_sum_to_output_difference():
    model = convert_and_perturb(nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 1)))
    attributions = attr.DeepLift(model).attribute(INPUT.clone().requires_grad_())
    assert_close(attributions.sum(1, keepdim=True), model(INPUT) - model(torch.zeros_like(INPUT)))

"""Torch-Pruning removes the curves of the channels that it prunes."""

import copy

import pytest
import timm
import torch
import torch_pruning
import torchvision
from torch import nn
from torch.testing import assert_close

from adactflow import calibrate, convert, load_curves, save_curves
from tests.conversion.networks import INPUT, ThreeLayerBase, convert_and_perturb, get_adact_channels


def prune_outputs(model, layer, indices):
    graph = torch_pruning.DependencyGraph().build_dependency(model, example_inputs=INPUT)
    graph.get_pruning_group(layer, torch_pruning.prune_linear_out_channels, indices).prune()


@pytest.mark.parametrize(
    "options",
    [{}, {"shared": True}, {"activation": "saaf"}, {"activation": "apl"}, {"activation": "plu"}],
    ids=str,
)
def test_pruning_equals_zeroing_the_next_layers_weights(options):
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)).eval()
    calibrate(convert_and_perturb(model, **options), INPUT)
    indices = [1, 4, 5]
    model[3].weight.data[:, indices] = 0
    expected = model(INPUT)
    prune_outputs(model, model[0], indices)
    assert model[3].in_features == 5
    assert_close(model(INPUT), expected)
    model[2].reset_parameters()


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 2),
        lambda: timm.create_model("test_efficientnet", num_classes=2),
    ],
)
def test_converted_network_is_pruned_like_the_original(build_model, tmp_path):
    x = torch.randn(1, 3, 32, 32)
    plain = build_model().eval()
    model = convert(copy.deepcopy(plain), example_input=x)
    for network in (plain, model):
        *_, classifier = network.children()
        importance = torch_pruning.importance.GroupMagnitudeImportance()
        options = {"pruning_ratio": 0.5, "ignored_layers": [classifier]}
        torch_pruning.pruner.BasePruner(network, x, importance, **options).step()
    assert_close(model(x), plain(x))
    save_curves(model, tmp_path / "curves")
    assert get_adact_channels(load_curves(plain, tmp_path / "curves")) == get_adact_channels(model)


def test_unexecuted_call_site_uses_pruned_activation():
    class Model(ThreeLayerBase):
        def forward(self, x):
            return self.fc2(self.act(self.fc1(x)))

        def _apply_activation(self, x):
            return self.act(x)

    model = convert_and_perturb(Model())
    prune_outputs(model, model.fc1, [0])
    assert_close(model._apply_activation(INPUT), model.act(INPUT))

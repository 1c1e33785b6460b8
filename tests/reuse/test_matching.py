"""Which of a source's curves each activation gets."""

import re

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from adactflow import UsageError, conversion_report, convert
from adactflow.backbones.vgg import vgg
from tests.reuse.helpers import INPUT, assert_has_curves, build_mlp, create_source

pytestmark = pytest.mark.usefixtures("reference_operator")
IMAGES = torch.zeros(1, 3, 8, 8)


class Block(nn.Module):
    def __init__(self, width, activations):
        super().__init__()
        self.names = list(activations)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in activations)
        for name, activation_class in activations.items():
            setattr(self, name, activation_class())

    def forward(self, x):
        for name, layer in zip(self.names, self.layers, strict=True):
            x = getattr(self, name)(layer(x))
        return x


class BlockNet(nn.Module):
    def __init__(self, depth, width=4, **activations):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(3, width), nn.SiLU())
        self.blocks = nn.Sequential(*(Block(width, activations) for _ in range(depth)))
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


class LoopStage(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = F.gelu(layer(x))
        return x


def get_origins(model):
    return dict(re.findall(r"(\S+) .* from (\S+),", conversion_report(model)))


@pytest.mark.parametrize(
    ("source_depth", "indices"),
    [
        (3, [0, 1, 2]),
        (3, [0, 0, 1, 1, 2, 2]),
        (5, [0, 4]),
        (5, [0, 2, 4]),
        (2, [0, 0, 1]),
        (3, [1]),
        (1, [0, 0]),
    ],
)
def test_layer_gets_curve_at_nearest_relative_depth(source_depth, indices):
    source = create_source(build_mlp(*[4] * source_depth))
    model = build_mlp(*[7] * len(indices), batch_norm=True)
    assert_has_curves(convert(model, "reuse", INPUT, source=source), source, indices)


@pytest.mark.parametrize("names", [("attention", "gate"), ("act1", "act2")])
def test_roles_within_a_block_stay_apart(names):
    activations = dict.fromkeys(names, nn.SiLU)
    source = create_source(BlockNet(2, **activations))
    model = convert(BlockNet(4, width=6, **activations), "reuse", INPUT, source=source)
    assert_has_curves(model, source, [0, 1, 2, 1, 2, 3, 4, 3, 4])


@pytest.mark.parametrize(
    ("source_depth", "indices"), [(2, [0, 0, 1, 2, 2, 3]), (1, [0, 0, 0, 1, 1, 1])]
)
def test_loop_over_layers_counts_as_depth(source_depth, indices):
    source = create_source(nn.Sequential(LoopStage(source_depth), LoopStage(source_depth)))
    model = convert(nn.Sequential(LoopStage(3), LoopStage(3)), "reuse", INPUT, source=source)
    assert_has_curves(model, source, indices)


def test_resnet_keeps_stem_stage_and_position_in_block():
    def build_resnet(block_counts):
        return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, block_counts, 2)

    with torch.device("meta"):
        model = build_resnet([1, 4, 1, 1])
    source = create_source(build_resnet([1, 2, 1, 1]), example=IMAGES)
    origins = get_origins(convert(model, "reuse", IMAGES, source=source))
    assert origins["relu"] == "relu"
    assert origins["layer2.1.relu.1"] == "layer2.0.relu.1"
    assert origins["layer2.2.relu.0"] == "layer2.1.relu.0"
    assert origins["layer3.0.relu.0"] == "layer3.0.relu.0"


def test_vgg_keeps_dense_layer_apart_from_convolutions():
    source = create_source(vgg((3, 8, 8), 2, blocks=2), example=IMAGES)
    model = convert(vgg((3, 8, 8), 2, blocks=3, hidden=8), "reuse", IMAGES, source=source)
    assert_has_curves(model, source, [0, 1, 0, 1, 2, 3, 4])


def test_where_does_not_change_depths():
    source = create_source(build_mlp(4, 4, 4))
    model = convert(build_mlp(5, 5, 5), "reuse", INPUT, where="output", source=source)
    assert_has_curves(model, source, [2])


def test_activation_stays_fixed_where_the_source_was_fixed():
    source = create_source(build_mlp(4, 4), where="output")
    model = convert(build_mlp(5, 5, 5, 5), "reuse", INPUT, source=source)
    assert get_origins(model) == {"8": "5", "11": "5"}
    assert get_origins(convert(build_mlp(3, 3), "reuse", INPUT, source=model)) == {"5": "11"}
    with pytest.raises(UsageError, match="2 corresponds to 2, which was fixed"):
        convert(build_mlp(5, 5), "reuse", INPUT, where="2", source=source)


def test_wrapper_modules_are_ignored():
    source = create_source(BlockNet(2, gate=nn.SiLU))
    wrapper = nn.Sequential()
    wrapper.add_module("student", BlockNet(2, gate=nn.SiLU))
    convert(wrapper, "reuse", INPUT, source=nn.DataParallel(source))
    assert_has_curves(wrapper, source, [0, 1, 2])


@pytest.mark.parametrize(
    ("source_activations", "activations", "message"),
    [
        ({"gate": nn.SiLU}, {"query": nn.SiLU}, r"no activation like blocks\.0\.query, only like"),
        ({"gate": nn.SiLU}, {"gate": nn.GELU}, r"blocks\.0\.gate is gelu, but .* was silu"),
        ({"act1": nn.SiLU}, {"act1": nn.SiLU, "act2": nn.SiLU}, "one of 2 in its block"),
        ({"act1": nn.SiLU, "act2": nn.SiLU}, {"act2": nn.SiLU}, "one of 1 in its block"),
    ],
)
def test_other_role_or_function_raises_and_leaves_model_unchanged(
    source_activations, activations, message
):
    source = create_source(BlockNet(2, **source_activations))
    model = BlockNet(2, **activations)
    description = repr(model)
    with pytest.raises(UsageError, match=message):
        convert(model, "reuse", INPUT, source=source)
    assert repr(model) == description
    assert_has_curves(convert(model, "reuse", INPUT, where="stem", source=source), source, [0])

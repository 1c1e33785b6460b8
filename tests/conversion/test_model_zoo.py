"""Conversion of real architectures. scripts/sweep_models.py checks many more."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from adactflow import calibrate, convert, curve_parameters
from tests.conversion import zoo
from tests.conversion.networks import get_adact_channels
from tests.helpers import perturb_parameters

pytestmark = pytest.mark.filterwarnings("error::adactflow.ConversionWarning")

# To save time, deep architectures keep their types of block, but have fewer or narrower blocks.
MODEL_FACTORIES = {
    "resnet18": torchvision.models.resnet18,
    "resnet_bottleneck": lambda: timm.create_model("resnet26", channels=(8, 8, 16, 16)),
    "densenet": lambda: torchvision.models.DenseNet(8, (2, 2, 2), 16),
    "efficientnet": lambda: torchvision.models.EfficientNet(
        [
            torchvision.models.efficientnet.MBConvConfig(1, 3, 1, 16, 8, num_layers=1),
            torchvision.models.efficientnet.MBConvConfig(6, 3, 2, 8, 16, num_layers=2),
        ],
        dropout=0.2,
    ),
    "googlenet": lambda: torchvision.models.googlenet(init_weights=False),
    "mobilenet_v3": lambda: torchvision.models.mobilenet_v3_small(width_mult=0.25),
    "shufflenet": lambda: torchvision.models.ShuffleNetV2([2, 2, 2], [8, 16, 32, 64, 64]),
    "squeezenet": torchvision.models.squeezenet1_1,
    "swin": lambda: torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [7, 7]),
    "vgg11": lambda: torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["A"]),
    "timm_regnety": lambda: timm.create_model("regnety_002"),
    "timm_convnext": lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 2)),
    "timm_efficientnet": lambda: timm.create_model("test_efficientnet"),
    "timm_mobilevit": lambda: timm.create_model("mobilevitv2_050"),
    "timm_vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2),
}
ACTIVATION_COUNTS = {
    "resnet18": 17,
    "densenet": 16,
    "efficientnet": 10,
    "googlenet": 61,
    "mobilenet_v3": 33,
    "shufflenet": 17,
    "squeezenet": 26,
    "swin": 4,
    "timm_regnety": 53,
    "timm_convnext": 5,
    "timm_mobilevit": 34,
    "timm_vit": 2,
}


def create_images(count, size=64):
    return torch.randn(count, 3, size, size)


@pytest.mark.parametrize(("name", "activation_count"), ACTIVATION_COUNTS.items())
@torch.no_grad()
def test_conversion_and_calibration_preserve_output(name, activation_count):
    images = create_images(8)
    model = zoo.fit_batch_norm_statistics(MODEL_FACTORIES[name](), images)
    x = images[:2]
    expected = model(x)
    original_keys = set(model.state_dict())
    convert(model, "adact", example_input=x[:1])
    assert len(get_adact_channels(model)) == activation_count
    assert original_keys < set(model.state_dict())
    assert_close(model(x), expected, rtol=0, atol=1e-4)
    calibrate(model, x)
    assert_close(model(x), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    ["torchvision/resnet18", "timm/test_efficientnet"]
    + [f"diffusers/{name}" for name in ("AutoencoderKL", "UNet2DConditionModel")]
    + [f"transformers/{name}" for name in zoo.TRANSFORMERS_MODELS],
)
def test_every_hidden_activation_is_converted(name):
    assert zoo.check_conversion(name) > 1


@torch.no_grad()
def test_pretrained_resnet_keeps_output():
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    x = create_images(2)
    expected = model(x)
    calibrate(convert(model, example_input=x), x)
    assert_close(model(x), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("conv_mlp", "channel_dim"), [(True, 1), (False, -1)])
def test_channel_axis_of_four_dimensional_input_follows_layer(conv_mlp, channel_dim):
    model = timm.create_model("convnext_atto", depths=(1, 1, 1, 1), conv_mlp=conv_mlp)
    convert(model, example_input=create_images(2), where="stages.0.blocks.0")
    assert get_adact_channels(model) == {"stages.0.blocks.0.mlp.act": 160}
    assert model.stages[0].blocks[0].mlp.act.channel_dim == channel_dim


@pytest.mark.parametrize(
    ("name", "image_size", "expected"),
    [
        ("resnet18", 32, [f"layer4.{block}.relu.{call}" for block in "01" for call in "01"]),
        (
            "resnet_bottleneck",
            64,
            [f"layer4.{block}.act{call}" for block in "01" for call in "123"],
        ),
        ("vgg11", 64, ["17", "19"]),
        ("timm_convnext", 64, [f"stages.3.blocks.{block}.mlp.act" for block in "01"]),
        ("timm_vit", 64, ["blocks.1.mlp.act"]),
    ],
)
def test_last_stage_selects_final_resolution(name, image_size, expected):
    model = MODEL_FACTORIES[name]()
    convert(model, example_input=create_images(1, image_size), where="last_stage")
    assert list(get_adact_channels(model)) == expected


@pytest.mark.parametrize("name", ["resnet18", "timm_efficientnet"])
@torch.no_grad()
def test_copying_pickling_and_sync_batchnorm_preserve_output(name):
    x = create_images(8)
    model = convert(zoo.fit_batch_norm_statistics(MODEL_FACTORIES[name](), x), example_input=x)
    perturb_parameters(nn.ParameterList(curve_parameters(model)), 0.05)
    expected = model(x)
    for transformed in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)),
        timm.layers.convert_sync_batchnorm(copy.deepcopy(model)),
    ):
        assert_close(transformed.eval()(x), expected)

"""Transfer learning with the timm and torchvision backbones."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torchvision import transforms

import adactflow
from adactflow.backbones.timm_models import timm_model
from adactflow.backbones.torchvision_models import torchvision_model
from adactflow.data import Images
from adactflow.data.module import DataRequirements
from adactflow.plugins import protocols
from tests.commands import QUICK_RUN_FLAGS, get_checkpoint_path, load_run_model, read_run_config

FIT_PRETRAINED = "fit --config images --config pretrained --data.path photos"

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(scope="module")
def resnet18_weights():
    try:
        return timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    except OSError as error:
        pytest.skip(f"cannot download the weights: {error}")


def mock_torchvision_download(monkeypatch, name):
    """Serve random weights as the pretrained weights of the model `name`, and return them."""
    weights = torchvision.models.get_model(name).state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: weights)
    return weights


@pytest.mark.parametrize(
    ("factory", "name"),
    [
        (timm_model, "test_vit"),
        (timm_model, "test_resnet"),
        (torchvision_model, "squeezenet1_1"),
        (torchvision_model, "googlenet"),
    ],
)
def test_frozen_backbone_accepts_grayscale_and_trains_only_new_head(factory, name):
    network = factory((1, 48, 48), 7, name, freeze=True)
    assert network(torch.randn(2, 1, 48, 48)).shape == (2, 7)
    assert [len(p) for p in network.parameters() if p.requires_grad] == [7, 7]


def test_torchvision_loads_pretrained_weights_except_for_head(monkeypatch):
    weights = mock_torchvision_download(monkeypatch, "squeezenet1_1")
    network = torchvision_model((3, 64, 64), 1000, "squeezenet1_1", pretrained=True)
    changed_keys = [k for k, value in network.state_dict().items() if not value.equal(weights[k])]
    assert changed_keys == ["classifier.1.weight"]  # The bias is initialized to zero in both.
    assert network.input_statistics == ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def test_adapter_checkpoint_loads_mnasnet_with_versioned_state_dict(cli, photos, monkeypatch):
    weights = mock_torchvision_download(monkeypatch, "mnasnet0_5")
    run = cli(
        FIT_PRETRAINED,
        "--model.backbone torchvision --model.backbone_args.name mnasnet0_5",
        "--model.backbone_args.pretrained true --model.backbone_args.freeze true",
        "--model.activation null --data.image_size 32",
        *QUICK_RUN_FLAGS,
    )
    state = load_run_model(run, "adapter").network.state_dict()
    assert torch.equal(state["layers.0.weight"], weights["layers.0.weight"])


def test_timm_model_without_weights_is_rejected_before_data_loads(cli):
    pretrained_names = {name.partition(".")[0] for name in timm.list_pretrained()}
    name = min(set(timm.list_models()) - pretrained_names)
    assert "no weights" in cli(FIT_PRETRAINED, "--model.backbone_args.name", name, status=2).err


@pytest.mark.parametrize(
    ("factory", "arguments", "size", "interpolation"),
    [
        (timm_model, {"name": "test_resnet"}, 160, "bilinear"),
        (timm_model, {"name": "resnet18.tv_in1k"}, 224, "bilinear"),
        (timm_model, {"name": "resnet18", "image_size": 48}, 48, "bicubic"),
        (timm_model, {"name": "test_vit", "options": {"img_size": 32}}, 32, "bicubic"),
        (torchvision_model, {"name": "efficientnet_b2"}, 288, "bicubic"),
    ],
)
def test_image_files_are_resized_as_in_pretraining(photos, factory, arguments, size, interpolation):
    image_format = protocols.get_image_format(factory, {**arguments, "pretrained": True})
    data = Images(str(photos), val_fraction=0, test_fraction=0, augment=False)
    data = data.copy_for_run(DataRequirements(image_format=image_format))
    actual = data.splits["train"].inputs[0]
    resize = transforms.Resize(size, transforms.InterpolationMode(interpolation))
    with Image.open(photos / "blue/00.png") as image:
        assert np.array_equal(actual, transforms.functional.pil_to_tensor(resize(image)))


@pytest.mark.parametrize(("stretch", "expected_height"), [(False, 16), (True, 32)])
def test_resize_hook_pads_or_stretches_input(stretch, expected_height):
    network = timm_model((3, 4, 8), 2, "test_resnet", image_size=32, stretch=stretch)
    resized_inputs = []
    network.conv1.register_forward_pre_hook(lambda _, inputs: resized_inputs.extend(inputs))
    network(torch.ones(2, 3, 4, 8))
    (resized,) = resized_inputs
    assert resized.shape == (2, 3, 32, 32)
    assert (resized[0, 0, :, 0] > 0.99).sum() == expected_height


@pytest.mark.usefixtures("resnet18_weights")
def test_adapter_checkpoint_is_small_and_requires_same_pretrained_weights(cli, photos, monkeypatch):
    run = cli(FIT_PRETRAINED, "--config curves_only --data.image_size 32", *QUICK_RUN_FLAGS)
    full_path, adapter_path = get_checkpoint_path(run), get_checkpoint_path(run, "adapter")
    assert adapter_path.stat().st_size < full_path.stat().st_size / 50
    expected = adactflow.load(full_path).predict_outputs(photos)
    np.testing.assert_array_equal(adactflow.load(adapter_path).predict_outputs(photos), expected)

    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: None)
    assert "not those" in cli("predict --data.path photos --ckpt_path", adapter_path, status=2).err


def test_fine_tuning_freezes_running_statistics_and_applies_head_lr(cli, photos, resnet18_weights):
    flags = "--data.image_size 32 --model.schedule constant --model.optimizer_args.weight_decay 0"
    run = cli(FIT_PRETRAINED, flags, *QUICK_RUN_FLAGS)
    config = read_run_config(run)["model"]
    state = load_run_model(run).network.state_dict()
    assert all(state[key].equal(resnet18_weights[key]) for key in state if "running" in key)
    # The size of Adam's first step equals its learning rate.
    step = (state["conv1.weight"] - resnet18_weights["conv1.weight"]).abs().max().item()
    assert step == pytest.approx(config["optimizer_args"]["lr"], rel=0.1)
    max_initial_head_weight = 0.01 / 512**0.5
    max_head_weight = state["fc.weight"].abs().max().item()
    assert config["head_lr"] <= max_head_weight <= config["head_lr"] + max_initial_head_weight
    assert not get_checkpoint_path(run, "adapter").exists()


def test_frozen_transfer_trains_only_head_and_activations(cli, resnet18_weights, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
    np.savez("photos.npz", images, np.arange(40) % 2)
    run = cli(
        "fit --config transfer_resnet18 --data Arrays --data.path photos.npz",
        "--model.backbone_args.freeze true --model.backbone_args.image_size 64",
        *QUICK_RUN_FLAGS,
        "--trainer.max_epochs 2",
    )

    def fail_on_download(*args, **kwargs):
        pytest.fail("Loading a full checkpoint downloaded the pretrained weights.")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", fail_on_download)
    task = load_run_model(run)
    state = task.network.state_dict()
    changed_keys = [key for key, value in resnet18_weights.items() if not state[key].equal(value)]
    assert changed_keys == ["fc.weight", "fc.bias"]
    assert state["layer4.1.act2.offset"].any()
    assert task.scale_inputs.mean.flatten().tolist() == pytest.approx([123.675, 116.28, 103.53])

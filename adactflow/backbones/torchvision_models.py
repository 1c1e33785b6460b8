"""The backbone that builds any torchvision classification model."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torchvision import models

from adactflow.backbones import transfer
from adactflow.backbones.base import check_image_shape
from adactflow.errors import UsageError, check_choice
from adactflow.plugins.protocols import ImageFormat

# By default GoogLeNet and Inception return auxiliary outputs in training, and their weights expect
# a different input normalization.
INCEPTION_OPTIONS = {"aux_logits": False, "transform_input": True, "init_weights": True}
FIXED_SIZE_PREFIXES = ("vit_", "maxvit_")


def torchvision_model(
    input_shape: Sequence[int],
    outputs: int,
    name: str,
    pretrained: bool = False,
    freeze: bool = False,
    image_size: int | None = None,
    stretch: bool = False,
) -> nn.Module:
    """Build a torchvision model with a new head.

    Args:
        name: A name from `torchvision.models.list_models()`.
        pretrained: Download and load the default pretrained weights.
        freeze: Train only the head and the learnable activations.
        image_size: Resize images to a square of this size, instead of the pretraining size.
    """
    check_image_shape("torchvision", input_shape)
    if input_shape[0] not in (1, 3):
        raise UsageError(f"torchvision requires 1 or 3 channels, got {input_shape[0]}; use timm.")
    _check_model_name(name)
    options = INCEPTION_OPTIONS if name in ("googlenet", "inception_v3") else {}
    network = models.get_model(name, num_classes=outputs, **options)
    layers = [(p, m) for p, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    head_path, head = layers[-1]

    input_statistics = None
    if pretrained:
        weights = _get_default_weights(name)
        with transfer.translate_download_errors(name):
            # Load through the model builder, which handles the formats of older weight files.
            pretrained_state = models.get_model(name, weights=weights).state_dict()
        state = network.state_dict()  # Update this in place, since MNASNet needs its `_metadata`.
        state.update({k: pretrained_state[k] for k in state if not k.startswith(f"{head_path}.")})
        network.load_state_dict(state)
        input_statistics = weights.transforms().mean, weights.transforms().std
    size, interpolation = _get_image_format(name, image_size=image_size)
    resize_hook = transfer.ResizeHook(size, interpolation, stretch)
    return transfer.prepare_for_transfer(network, head, freeze, resize_hook, input_statistics)


def _get_default_weights(name: str) -> Any:
    weights = models.get_model_weights(name)
    # The default weights of vit_h_14 are for 518 pixels, and do not fit its default architecture.
    return weights.IMAGENET1K_SWAG_LINEAR_V1 if name == "vit_h_14" else weights.DEFAULT


def _get_image_format(
    name: str, pretrained: bool = False, image_size: int | None = None, **_: object
) -> ImageFormat:
    preprocessing = _get_default_weights(name).transforms()
    needs_native_size = pretrained or name.startswith(FIXED_SIZE_PREFIXES)
    default_size = preprocessing.crop_size[0] if needs_native_size else None
    size = transfer.make_square_size(image_size or default_size)
    return ImageFormat(size, preprocessing.interpolation.value)


def _check_model_name(name: str, **_: object) -> None:
    check_choice("torchvision model", name, models.list_models(models))


torchvision_model.precheck = _check_model_name  # type: ignore[attr-defined]
torchvision_model.image_format = _get_image_format  # type: ignore[attr-defined]

"""The backbone that builds any timm model."""

import difflib
from collections.abc import Sequence
from typing import Any

import timm
from torch import nn

from adactflow.backbones import transfer
from adactflow.backbones.base import check_image_shape
from adactflow.errors import UsageError, make_unknown_choice_error
from adactflow.plugins.protocols import ImageFormat


def timm_model(
    input_shape: Sequence[int],
    outputs: int,
    name: str,
    pretrained: bool = False,
    freeze: bool = False,
    image_size: int | None = None,
    options: dict[str, Any] | None = None,
    stretch: bool = False,
) -> nn.Module:
    """Build a timm model with a new head.

    Args:
        name: A name from `timm.list_models()`, with or without a tag, such as resnet18.a1_in1k.
        pretrained: Download and load the pretrained weights.
        freeze: Train only the head and the learnable activations.
        image_size: Resize images to a square of this size, instead of the pretraining size.
        options: Additional arguments for `timm.create_model`, such as drop_path_rate.
    """
    check_image_shape("timm", input_shape)
    _check_model_name(name, pretrained)
    channel_count = 3 if input_shape[0] == 1 else input_shape[0]  # `ResizeHook` expands grayscale.
    with transfer.translate_download_errors(name):
        network: Any = timm.create_model(
            name, pretrained, num_classes=outputs, in_chans=channel_count, **(options or {})
        )
    classifier = network.get_classifier()
    head = nn.ModuleList(classifier) if isinstance(classifier, tuple) else classifier
    config = network.pretrained_cfg
    input_statistics = (config["mean"], config["std"]) if pretrained else None
    size, interpolation = _get_image_format(name, image_size=image_size, options=options)
    resize_hook = transfer.ResizeHook(size, interpolation, stretch)
    return transfer.prepare_for_transfer(network, head, freeze, resize_hook, input_statistics)


def _get_image_format(
    name: str,
    pretrained: bool = False,
    image_size: int | None = None,
    options: dict[str, Any] | None = None,
    **_: object,
) -> ImageFormat:
    config: Any = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    size = transfer.make_square_size(image_size)
    if size is None and (pretrained or config.fixed_input_size):
        native = (options or {}).get("img_size") or config.input_size[1:]
        size = (native, native) if isinstance(native, int) else (native[0], native[1])
    return ImageFormat(size, config.interpolation)


def _check_model_name(name: str, pretrained: bool = False, **_: object) -> None:
    if not timm.is_model(str(name)):
        raise make_unknown_choice_error("timm model", name, timm.list_models())
    architecture, _dot, tag = name.partition(".")
    tagged_names = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in tagged_names:
        raise make_unknown_choice_error("timm model", name, tagged_names or [architecture])
    if pretrained and not getattr(timm.get_pretrained_cfg(name), "has_weights", False):
        candidates = tagged_names or timm.list_pretrained()
        suggestion = difflib.get_close_matches(name, candidates, n=1, cutoff=0)[0]
        raise UsageError(
            f"timm has no weights for {name}; choose a pretrained model such as {suggestion}, or "
            "set model.backbone_args.pretrained to false."
        )


timm_model.precheck = _check_model_name  # type: ignore[attr-defined]
timm_model.image_format = _get_image_format  # type: ignore[attr-defined]

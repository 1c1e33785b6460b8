"""The arguments that a plugin receives, and the optional attributes that it may declare.

A plugin is a factory, and needs no base class. Each optional attribute is read by exactly one
function in this module. docs/guides/plugins.md has examples.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

PluginType = Literal["activation", "optimizer", "backbone"]
PluginFactory = Callable[..., Any]

# adactflow passes these arguments to the factories, so users cannot set them.
RESERVED_ARGUMENTS: dict[PluginType, tuple[str, ...]] = {
    "activation": ("channels", "channel_dim"),
    "optimizer": ("params", "model", "loss", "curves", "network"),
    "backbone": (
        "input_shape",
        "outputs",
        "training_rows",
        "indicator_columns",
        "stretch",
        "generator",
        "architecture",
        "tokenizer",
    ),
}
DEFAULT_PRETRAINED_IMAGE_SIZE = 224


class ImageFormat(NamedTuple):
    """The size (height, width) and Pillow interpolation with which a backbone's images resize."""

    size: tuple[int, int] | None = None
    interpolation: str = "bilinear"


def filter_accepted_arguments(factory: PluginFactory, **arguments: Any) -> dict[str, Any]:
    """Return the `arguments` that the signature of `factory` names."""
    parameters = inspect.signature(factory).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


def get_penalty_methods(activation: object) -> dict[str, Callable[[], Any]]:
    """Return the methods `activation.NAME_penalty` by NAME. Each returns a scalar loss term."""
    names = (name for name in dir(activation) if name.endswith("_penalty"))
    return {name.removesuffix("_penalty"): getattr(activation, name) for name in names}


def get_widening_factor(activation: object) -> int | None:
    """Return `activation.widening`, the input channels per output channel, as for maxout."""
    return getattr(activation, "widening", None)


def get_matching_arguments(
    factory: PluginFactory, activation_fn: Any, arguments: dict[str, Any]
) -> dict[str, Any]:
    """Let `factory.arguments_to_match` extend `arguments` to initialize as `activation_fn`."""
    arguments_to_match = getattr(factory, "arguments_to_match", None)
    return arguments if arguments_to_match is None else arguments_to_match(activation_fn, arguments)


def has_model_parameter(factory: PluginFactory) -> bool:
    """Return whether an optimizer takes and runs `model`, instead of taking parameter groups."""
    return "model" in inspect.signature(factory).parameters


def get_preferred_backbone(factory: PluginFactory) -> str:
    """Return an optimizer's `factory.backbone`, the backbone name that `auto` resolves to."""
    return getattr(factory, "backbone", "mlp")


def run_precheck(factory: PluginFactory, arguments: Mapping[str, Any]) -> None:
    """Call a backbone's `factory.precheck`, which validates `arguments` before any data loads."""
    if precheck := getattr(factory, "precheck", None):
        precheck(**arguments)


def get_image_format(factory: PluginFactory | None, arguments: Mapping[str, Any]) -> ImageFormat:
    """Return a backbone's `factory.image_format(**arguments)`, or a default from `arguments`."""
    if image_format := getattr(factory, "image_format", None):
        return ImageFormat(*image_format(**arguments))
    default_size = DEFAULT_PRETRAINED_IMAGE_SIZE if arguments.get("pretrained") else None
    size = arguments.get("image_size") or default_size
    return ImageFormat(None if size is None else (size, size))


def get_tokenizer_name(factory: PluginFactory | None, arguments: Mapping[str, Any]) -> str | None:
    """Return a backbone's `factory.tokenizer_name(**arguments)`, the default for its text."""
    tokenizer_name = getattr(factory, "tokenizer_name", None)
    return None if tokenizer_name is None else tokenizer_name(**arguments)


def get_architecture(backbone: object) -> dict[str, Any] | None:
    """Return `backbone.resolved_architecture`, which a checkpoint passes back as `architecture`."""
    return getattr(backbone, "resolved_architecture", None)


def disable_pretrained(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with any `pretrained` false, for when a checkpoint has the weights."""
    return {name: False if name == "pretrained" else value for name, value in arguments.items()}


def get_site_patterns(backbone: object) -> str | Sequence[str]:
    """Return `backbone.sites`, the patterns for the activations that `where: all` converts."""
    return getattr(backbone, "sites", "all")


def get_batch_rows(backbone: object) -> int | None:
    """Return `backbone.batch_rows`, the batch size at which it predicts fastest."""
    return getattr(backbone, "batch_rows", None)


def get_head_names(backbone: object) -> Sequence[str]:
    """Return `backbone.head_names`, the parameters for `head_lr`. Empty means the last layer's."""
    return getattr(backbone, "head_names", ())


def get_input_statistics(backbone: object) -> tuple[Sequence[float], Sequence[float]] | None:
    """Return `backbone.input_statistics`, the (mean, std) that it expects of images in [0, 1]."""
    return getattr(backbone, "input_statistics", None)

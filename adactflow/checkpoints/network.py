"""Build and convert the network that a `ModelConfig` describes, for a dataset's shapes."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from adactflow.backbones import causal_models
from adactflow.checkpoints.model_config import ModelConfig
from adactflow.conversion.convert import convert_eligible
from adactflow.data.metadata import Description, compute_canonical_order
from adactflow.errors import UsageError
from adactflow.migrations.checkpoints import LegacyOptions
from adactflow.modules import freeze_running_statistics, preserve_model_state
from adactflow.plugins import protocols, registry

# Conversion runs the network several times, and needs only the shapes of its channels.
MAX_EXAMPLE_TOKEN_COUNT = 7


def build_network(
    config: ModelConfig,
    description: Description,
    legacy: LegacyOptions | None = None,
    architecture: dict[str, Any] | None = None,
) -> nn.Module:
    """Build the backbone, or copy the user's network, and replace its activations.

    Args:
        config: The `model` section.
        description: The metadata of the training data.
        legacy: The options of a checkpoint whose weights the network must fit.
        architecture: What that checkpoint stores of the backbone's resolved settings.
    """
    if isinstance(config.backbone, nn.Module):
        network = copy.deepcopy(config.backbone).cpu()
        if not network.training:  # otherwise layers that the user put in eval mode stay frozen
            network.train()
    else:
        network = build_backbone(config, description, architecture=architecture)
    if config.freeze_statistics:
        freeze_running_statistics(network)
    example = _create_example(network, description)
    try:
        _check_outputs(config.backbone_name, network, example, description)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UsageError(
            f"The backbone {config.backbone_name!r} cannot take inputs of shape "
            f"{tuple(description.input_shape)} ({error}). Change model.backbone or "
            f"model.backbone_args{'' if description.is_text else ', such as image_size'}."
        ) from error
    if config.activation is not None:
        where = protocols.get_site_patterns(network) if config.where == "all" else config.where
        is_eligible = None if legacy is None else legacy.conversion_filter
        convert_eligible(
            network, config.activation, example, where, config.activation_args, is_eligible
        )
    if example.ndim == 4:
        _try_channels_last(network, example)
    return network


def build_backbone(
    config: ModelConfig,
    description: Description,
    generator: torch.Generator | None = None,
    architecture: dict[str, Any] | None = None,
) -> nn.Module:
    """Build the named backbone, unconverted. If it takes `generator`, that draws its weights."""
    factory = config.load_plugin("backbone")
    indicator_columns = description.indicators
    if (column_order := compute_canonical_order(description)) is not None:
        indicator_columns = column_order.argsort()[indicator_columns].tolist()
    optional_arguments = protocols.filter_accepted_arguments(
        factory,
        training_rows=description.rows,
        indicator_columns=indicator_columns,
        stretch=not description.keeps_proportions,
        generator=generator,
        architecture=architecture,
        tokenizer=description.tokenizer,
    )
    if "tokenizer" in optional_arguments and not description.is_text:
        raise UsageError(
            f"The backbone {config.backbone_name!r} is a language model, but the task is "
            f"{description}; use the config text."
        )
    with registry.translate_argument_errors("backbone", config.backbone_name, config.backbone_args):
        return factory(
            input_shape=tuple(description.input_shape),
            outputs=description.outputs,
            **optional_arguments,
            **config.backbone_args,
        )


def _create_example(network: nn.Module, description: Description) -> Tensor:
    if description.is_text:
        token_count = min(description.input_shape[0], MAX_EXAMPLE_TOKEN_COUNT)
        return torch.ones(2, token_count, dtype=torch.int64)
    dtype = next(network.parameters(), torch.empty(0)).dtype
    return torch.zeros(2, *description.input_shape, dtype=dtype)


def _check_outputs(
    name: str, network: nn.Module, example: Tensor, description: Description
) -> None:
    output_count = description.outputs
    if description.is_text:
        causal_models.check_context_length(network, description.input_shape[0])
        causal_models.check_causal_model(network, output_count, description.tokenizer is None)
        return
    with preserve_model_state(network):
        output = network.eval()(example.clone())
    shape = getattr(output, "shape", None)
    is_squeezed = output_count == 1 and shape == (len(example),)
    if not is_squeezed and shape != (len(example), output_count):
        raise UsageError(
            f"The backbone {name!r} must return a tensor of shape (batch, {output_count})."
        )


def _try_channels_last(network: nn.Module, example: Tensor) -> None:
    """Use this faster layout unless the network fails in it, as `x.view(len(x), -1)` does."""
    network.to(memory_format=torch.channels_last)
    with preserve_model_state(network):
        try:
            network.eval()(example.contiguous(memory_format=torch.channels_last))
        except RuntimeError:
            network.to(memory_format=torch.contiguous_format)

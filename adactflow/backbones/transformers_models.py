"""The backbone that builds any causal language model of transformers."""

import dataclasses
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from adactflow.backbones.transfer import translate_download_errors
from adactflow.errors import UsageError, check_choice, make_unknown_choice_error
from adactflow.files import expand_home_directory

MAX_DEFAULT_PARAMETER_COUNT = 10**9
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "tokenizer.model")


def transformers_model(
    input_shape: Sequence[int],
    outputs: int,
    name: str,
    pretrained: bool = False,
    freeze: bool = False,
    tokenizer: dict[str, Any] | None = None,
    architecture: dict[str, Any] | None = None,
    **settings: Any,
) -> nn.Module:
    """Build a causal language model of transformers. Further arguments override its config.

    Args:
        name: A model type such as qwen3, a model's name on the Hugging Face Hub, or a directory.
        pretrained: Load the weights. The model's tokenizer is then the default for the text.
        freeze: Train only the learnable activations.
    """
    _check_installed()
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        if architecture is not None:
            config = AutoConfig.for_model(**architecture)
        elif pretrained:
            config = _create_pretrained_config(name, settings)
            _check_tokenizer(name, config, tokenizer, outputs)
        else:
            config = _create_new_config(name, settings, input_shape[0], outputs, tokenizer)
    except StrictDataclassError as error:
        raise ValueError(" ".join(str(error).split())) from error
    # The weights are float32 in any case, and trainer.precision decides in what they compute.
    try:
        if pretrained:
            network = _load_pretrained(name, config)
        else:
            network = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    except KeyError as error:  # for a name, such as hidden_act's, that is looked up only now
        if str(error) not in repr(settings):
            raise
        raise ValueError(f"transformers does not know {error}") from error
    # Unlike config.json, this includes the defaults, which a later transformers may change.
    resolved = json.loads(json.dumps(network.config.to_dict()))
    vars(network)["resolved_architecture"] = resolved | {"_name_or_path": ""}
    return network.requires_grad_(not freeze).train()


def _create_new_config(
    name: str,
    settings: dict[str, Any],
    context_length: int,
    vocabulary_size: int,
    tokenizer: dict[str, Any] | None,
) -> Any:
    """Return the config of a model with random weights, sized for the data."""
    config_class, values = _read_config(name, is_model_type_allowed=True)
    if "text_config" in config_class.sub_configs:
        raise UsageError(
            f"{name} is a multimodal model; set model.backbone_args.name to its text model's type, "
            f"{config_class().get_text_config().model_type}."
        )
    overrides = _check_settings(config_class, settings)
    derived = {
        "vocab_size": vocabulary_size,
        "max_position_embeddings": max(context_length, 2),  # the causality check takes two
        # The defaults belong to another vocabulary, and a padding token's embedding is not trained.
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": tokenizer and tokenizer["end_of_text_id"],
    }
    # Left alone, these would keep the values that suit the default width, such as 4,096.
    if head_count := settings.get("num_attention_heads"):
        derived["num_key_value_heads"] = head_count
        if "hidden_size" in settings:
            derived["head_dim"] = settings["hidden_size"] // head_count
    field_by_setting = _map_settings_to_fields(config_class)
    values |= {field_by_setting[key]: derived[key] for key in derived.keys() & field_by_setting}
    config = config_class(**values | overrides)
    size_settings = [key for key in ("hidden_size", "num_hidden_layers") if key in field_by_setting]
    given_fields = values.keys() | overrides.keys()
    if omitted := [key for key in size_settings if field_by_setting[key] not in given_fields]:
        _check_default_size(config, omitted)
    return config


def _check_default_size(config: Any, omitted_settings: Sequence[str]) -> None:
    """Most model types default to billions of parameters, which would exhaust the memory."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        parameter_count = AutoModelForCausalLM.from_config(config).num_parameters()
    if parameter_count > MAX_DEFAULT_PARAMETER_COUNT:
        raise UsageError(
            f"model.backbone_args omits {' and '.join(omitted_settings)}, so {config.model_type} "
            f"would have {parameter_count / 1e9:.1f} billion parameters; set its sizes."
        )


def _create_pretrained_config(name: str, settings: dict[str, Any]) -> Any:
    config_class, values = _read_config(name, is_model_type_allowed=False)
    overrides, stored = _check_settings(config_class, settings), config_class(**values)
    for key, value in overrides.items():
        # With other heads or fewer layers, the weights would load and compute something else.
        stored_value = getattr(stored, key, None)
        if type(value) is int and not isinstance(stored_value, float) and value != stored_value:
            raise UsageError(
                f"model.backbone_args sets {key} to {value}, but the pretrained {name} has "
                f"{stored_value}; remove its sizes, as the config text_pretrained does."
            )
    return config_class(**values | overrides)


def _read_config(name: str, is_model_type_allowed: bool) -> tuple[Any, dict[str, Any]]:
    """Return the config class of a causal model, and the values in its config.json, if any."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    values: dict[str, Any] = {"model_type": name}
    is_location = "/" in name or Path(name).is_dir()
    if not is_model_type_allowed or (is_location and name not in CONFIG_MAPPING):
        with translate_download_errors(name):
            values, _ = PreTrainedConfig.get_config_dict(expand_home_directory(name))
        if "model_type" not in values:
            raise UsageError(f"{name} has no config.json with a model_type.")
    model_type = values.pop("model_type")
    if model_type in CONFIG_MAPPING and model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise UsageError(f"{name} is not a causal language model; use a decoder, such as qwen3.")
    check_choice("causal model type", model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    return CONFIG_MAPPING[model_type], values


def _map_settings_to_fields(config_class: Any) -> dict[str, str]:
    """Map each field's name, and each alias such as GPT-2's hidden_size, to the field's name."""
    fields = {field.name: field.name for field in dataclasses.fields(config_class)}
    aliases = {alias: key for alias, key in config_class.attribute_map.items() if key in fields}
    return fields | aliases


def _check_settings(config_class: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` by field name. transformers would store an unknown one without effect."""
    field_by_setting = _map_settings_to_fields(config_class)
    del field_by_setting["dtype"]
    for key in settings.keys() - field_by_setting:
        raise make_unknown_choice_error(f"{config_class.model_type} setting", key, field_by_setting)
    return {field_by_setting[key]: value for key, value in settings.items()}


def _load_pretrained(name: str, config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    with translate_download_errors(name):
        result: Any = AutoModelForCausalLM.from_pretrained(
            expand_home_directory(name),
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
        )
    network, report = result
    if missing_names := sorted(report["missing_keys"]):  # transformers draws them at random
        raise UsageError(
            f"{name} has no weights for {missing_names[0]}; use a causal language model with its "
            "head, and with its own settings."
        )
    return network


def _check_tokenizer(
    name: str, config: Any, tokenizer: dict[str, Any] | None, vocabulary_size: int
) -> None:
    """Raise unless the data's tokens are those that the pretrained model `name` knows."""
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    if (tokenizer_name := _find_tokenizer(name, pretrained=True)) is None:
        is_matching = tokenizer or vocabulary_size == config.get_text_config().vocab_size
    else:
        with translate_download_errors(name):
            expected = AutoTokenizer.from_pretrained(tokenizer_name).get_vocab()
        is_matching = (
            tokenizer and Tokenizer.from_str(tokenizer["definition"]).get_vocab() == expected
        )
    if not is_matching:
        raise UsageError(
            f"The text is read {'with ' + tokenizer['name'] if tokenizer else 'as bytes'}, but the "
            f"pretrained {name} has other tokens; set data.tokenizer to its tokenizer."
        )


def _find_tokenizer(name: str, pretrained: bool = False, **_: object) -> str | None:
    """Return the location of a pretrained model's tokenizer, or None if it was saved without."""
    if not pretrained:
        return None
    from transformers.utils.hub import has_file

    location = expand_home_directory(name)
    with translate_download_errors(name):
        has_tokenizer = any(has_file(location, file_name) for file_name in TOKENIZER_FILES)
    return location if has_tokenizer else None


def _check_installed(**_: object) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("The transformers backbone needs that package; pip install transformers.")


transformers_model.precheck = _check_installed  # type: ignore[attr-defined]
transformers_model.tokenizer_name = _find_tokenizer  # type: ignore[attr-defined]

"""Separate the settings that construct a user's LightningModule from those of its conversion.

One `model` section holds both, but jsonargparse allows nothing beside `class_path` and `init_args`.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from adactflow.checkpoints import ModelConfig
from adactflow.errors import UsageError
from adactflow.run.config.schema import MODULE_SPEC_KEYS, UserModelConfig
from adactflow.run.config.sources import ConfigSource

OBJECT_KEY = "model.backbone"
CONVERSION_KEYS = {f.name for f in dataclasses.fields(UserModelConfig)}.difference(
    MODULE_SPEC_KEYS, ["backbone"]
)
LIGHTNING_CLI_KEYS = ("optimizer", "lr_scheduler", "weights_only")
BUILT_IN_KEYS = {field.name for field in dataclasses.fields(ModelConfig)}


class SplitSources(NamedTuple):
    run_sources: list[ConfigSource]
    module_sources: list[ConfigSource]  # empty if the module is an object


def has_user_module(sources: Sequence[ConfigSource]) -> bool:
    return any(_names_class(source) or has_module_object(source) for source in sources)


def has_module_object(source: ConfigSource) -> bool:
    """A LightningModule without a `training_step` is only a network."""
    module = source.objects.get(OBJECT_KEY)
    return isinstance(module, LightningModule) and is_overridden("training_step", module)


def split_sources(sources: Sequence[ConfigSource]) -> SplitSources:
    """Split `sources`. The settings of a built-in model before the user's module are dropped."""
    defining_sources = [s for s in sources if _names_class(s) or has_module_object(s)]
    is_object = has_module_object(defining_sources[-1])
    result = SplitSources([], [])
    is_before_module = True
    for source in sources:
        is_before_module &= source is not defining_sources[0]
        source = _remove_unset_cli_sections(source)
        section = source.settings.get("model")
        if isinstance(section, str):
            section = {"class_path": section}
        dropped_keys = BUILT_IN_KEYS if is_before_module else {"backbone"}
        own_settings, module_settings = {}, {}
        for key, value in (section or {}).items():
            if key.removesuffix("+") in CONVERSION_KEYS:
                own_settings[key] = value
            elif value is not None and value != {} and key not in dropped_keys:
                module_settings[key] = value
        if is_object:
            # The parser rejects any key but those that named the class that the object replaces.
            own_settings |= {k: v for k, v in module_settings.items() if k not in MODULE_SPEC_KEYS}
        elif module_settings:
            result.module_sources.append(_replace_settings(source, {"model": module_settings}, {}))
        if section is None:
            result.run_sources.append(source)
        elif own_settings or not source.flags:
            objects = {k: v for k, v in source.objects.items() if is_object or k != OBJECT_KEY}
            settings = source.settings | {"model": own_settings}
            result.run_sources.append(_replace_settings(source, settings, objects))
    return result


def _remove_unset_cli_sections(source: ConfigSource) -> ConfigSource:
    """Accept a config.yaml that LightningCLI saved, unless it uses one of that tool's sections."""
    for key in LIGHTNING_CLI_KEYS:
        if source.settings.get(key) is not None:
            raise UsageError(
                f"{key} is a setting of LightningCLI; remove it. The module's "
                "configure_optimizers must build its optimizers and schedulers."
            )
    settings = {k: v for k, v in source.settings.items() if k not in LIGHTNING_CLI_KEYS}
    return dataclasses.replace(source, settings=settings)


def _names_class(source: ConfigSource) -> bool:
    section = source.settings.get("model")
    if isinstance(section, str):  # as in --model package.Class, and unlike --model file.yaml
        return re.fullmatch(r"[\w.]+\.[A-Z]\w*", section) is not None
    return bool(source.get_section("model").get("class_path"))


def _replace_settings(
    source: ConfigSource, settings: dict[str, Any], objects: dict[str, Any]
) -> ConfigSource:
    return dataclasses.replace(source, settings=settings, objects=objects)

"""Merge and type-check config sources with jsonargparse, and shorten its errors to one line."""

import copy
import functools
import inspect
import pkgutil
import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields
from typing import Any, NoReturn

import jsonargparse
import yaml
from jsonargparse.typing import Path as ParserPath
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import LightningEnum

from adactflow import data as built_in_data
from adactflow.checkpoints import ModelConfig
from adactflow.checkpoints.model_config import is_placeholder
from adactflow.data.module import DataModule
from adactflow.errors import UsageError, make_unknown_choice_error
from adactflow.plugins import protocols
from adactflow.run.callbacks.tracking import WandbConfig
from adactflow.run.config import user_model
from adactflow.run.config.schema import (
    CheckpointingConfig,
    DataConfig,
    TrainerConfig,
    UserModelConfig,
)
from adactflow.run.config.sources import ConfigSource, is_plain

DEFAULT_MAX_EPOCHS = 20
DATA_CLASS_NAMES = {
    name
    for name, member in inspect.getmembers(built_in_data, inspect.isclass)
    if issubclass(member, DataModule) and not inspect.isabstract(member)
}
# Suggestions for names from other tools, and for options that only a plugin or a data class has.
OPTION_BY_ALIAS = {
    **dict.fromkeys(("lr", "learning_rate"), "model.optimizer_args.lr"),
    **{name: f"model.optimizer_args.{name}" for name in ("weight_decay", "momentum")},
    **{name: f"data.{name}" for name in ("path", "target", "batch_size", "image_size")},
    **dict.fromkeys(("resume", "checkpoint"), "ckpt_path"),
    "epochs": "trainer.max_epochs",
    "gpus": "trainer.devices",
    "hinges": "model.activation_args.hinges",
    "seed": "seed_everything",
}

# Timer's `interval` is typed as `str`, but its default is an enum, which YAML could not write.
yaml.representer.SafeRepresenter.add_multi_representer(
    LightningEnum, lambda dumper, member: dumper.represent_str(member.value)
)


class ConfigParser(LightningArgumentParser):
    """LightningCLI cannot be used: it builds the model before the data that decides its shape."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        flags = [flag for flag in self._option_string_actions if flag.startswith("--")]
        raise _translate_error(message, {flag[2:] for flag in flags if not flag.endswith("+")})


@dataclass(frozen=True)
class MergedSettings:
    """The validated values of all the sources, and the objects that no later source overrode."""

    parser: ConfigParser
    values: jsonargparse.Namespace
    objects: dict[str, Any]

    @property
    def has_user_module(self) -> bool:
        return "model.class_path" in self.values

    def get_objects(self, prefix: str) -> dict[str, Any]:
        """Return the objects whose keys start with `prefix`, by the rest of the key."""
        return {k.removeprefix(prefix): v for k, v in self.objects.items() if k.startswith(prefix)}

    def serialize(self) -> dict[str, Any]:
        """Return the values as a file holds them, with import paths for classes and functions."""
        return yaml.safe_load(self.parser.dump(self.values, skip_unset=False, skip_validation=True))

    def instantiate_sections(self) -> tuple[DataConfig, TrainerConfig]:
        """Construct the data module, and the callbacks and loggers that a config names."""
        serialized = self.serialize()
        data_spec, object_args = serialized["data"], self.get_objects("data.init_args.")
        if data_spec is None and "data" not in self.objects and not self.has_user_module:
            raise UsageError("No data is set; give a config such as digits, or set data.")
        for name, value in (data_spec or {}).get("init_args", {}).items():
            if is_placeholder(value):
                raise UsageError(
                    f"data.{name} was a Python object, {value}, and is not stored; set it again."
                )
        values, data_module = self.values.clone(), self.objects.get("data")
        if object_args:
            data = values.pop("data")
            arguments = data.init_args.as_dict() | data.get("dict_kwargs", {}) | object_args
            data_module = pkgutil.resolve_name(data.class_path)(**arguments)
        try:
            instances = self.parser.instantiate(values)
        except ValueError as error:
            raise UsageError(str(error.__cause__ or error)) from error
        if data_module is None:
            data_module = instances.data

        arguments = instances.trainer.as_dict()
        class_specs = {k: serialized["trainer"][k] for k in arguments if not is_plain(arguments[k])}
        trainer_config = TrainerConfig(class_specs=class_specs)
        return (
            DataConfig(data_module, object_args=object_args, **(data_spec or {})),
            trainer_config.replace_arguments(arguments | self.get_objects("trainer.")),
        )


def merge_sources(
    sources: Sequence[ConfigSource], has_user_module: bool, options_class: type | None = None
) -> MergedSettings:
    """Apply `sources` in order. The dataclass `options_class` adds top-level options."""
    _check_data_class_is_set(sources)
    parser = _build_parser(has_user_module, options_class)
    module_spec = {}
    if has_user_module:
        sources, module_sources = user_model.split_sources(sources)
        module_spec = _merge_module_spec(module_sources) if module_sources else {}
    values = parser.get_defaults()
    objects: dict[str, Any] = {}
    print_flags: list[str] = []
    # The parser warns whenever a change of the data class drops the previous class's arguments.
    with warnings.catch_warnings(action="ignore"):
        for source in _insert_plugin_resets(sources):
            if source.flags and source.flags[0].startswith("--print_config"):
                print_flags += source.flags  # it prints and exits, so it must be parsed last
                continue
            values = _apply_source(parser, values, source)
            objects = {k: v for k, v in objects.items() if not _sets_key(source, k)}
            objects |= source.objects
        for plugin_type in protocols.RESERVED_ARGUMENTS:
            key = f"model.{plugin_type}_args"
            if key in values:
                values[key] = {name: _parse_text(value) for name, value in values[key].items()}
        limits = values.trainer.max_epochs, values.trainer.max_time, values.trainer.max_steps
        if has_user_module and limits == (None, None, -1) and "trainer.max_time" not in objects:
            values.trainer.max_epochs = DEFAULT_MAX_EPOCHS
        for key, value in module_spec.items():
            values[f"model.{key}"] = value
        objects = {k: v for k, v in objects.items() if k in values and values[k] is None}
        # This adds the defaults of the data class and of any callbacks.
        values = parser.parse_args(print_flags, values, _skip_validation=True)
        merged = MergedSettings(parser, values.clone(with_meta=False), objects)
        validated_values = merged.values.clone()
        if merged.get_objects("data."):  # the parser would report those arguments as missing
            validated_values.data = None
        try:
            parser.validate(validated_values)
        except (TypeError, KeyError) as error:  # jsonargparse's errors for a value and for a key
            parser.error(str(error))
    return merged


def parse_options[T](
    sources: Sequence[ConfigSource], options_class: type[T]
) -> tuple[T, ConfigSource]:
    """Return the options that the dataclass `options_class` adds, and all other settings merged."""
    merged = merge_sources(sources, user_model.has_user_module(sources), options_class)
    settings = merged.serialize()
    options = {f.name: settings.pop(f.name) for f in fields(options_class)}  # type: ignore[arg-type]
    return options_class(**options), ConfigSource(settings, merged.objects)


def instantiate_class(base_class: type, section: str, spec: dict[str, Any]) -> Any:
    """Construct the subclass of `base_class` that `spec` names, and the classes nested in it."""
    parser = _build_class_parser(base_class, section)
    try:
        return parser.instantiate(parser.parse_object({section: copy.deepcopy(spec)}))[section]
    except ValueError as error:
        raise UsageError(f"{spec['class_path']}: {error.__cause__ or error}") from error


def contains_class_spec(value: Any) -> bool:
    """Return whether the parser would import a `class_path` from this value of type `Any`."""
    value = _parse_text(value)
    if isinstance(value, dict):
        return "class_path" in value or any(map(contains_class_spec, value.values()))
    return isinstance(value, list | tuple) and any(map(contains_class_spec, value))


def _merge_module_spec(sources: Sequence[ConfigSource]) -> dict[str, Any]:
    """Return the `class_path` and all the `init_args` of a user's LightningModule."""
    parser = _build_class_parser(LightningModule, "model")
    values = parser.get_defaults()
    with warnings.catch_warnings(action="ignore"):
        for source in sources:
            values = _apply_source(parser, values, source)
        values = parser.parse_args([], values)
    return yaml.safe_load(parser.dump(values, skip_unset=False))["model"]


@functools.cache
def _build_class_parser(base_class: type, section: str) -> ConfigParser:
    parser = ConfigParser(prog="adactflow", allow_abbrev=False)
    parser.add_subclass_arguments(base_class, section, fail_untyped=False)
    return parser


@functools.cache  # inspecting the signatures and docstrings takes most of the parsing time
def _build_parser(has_user_module: bool, options_class: type | None) -> ConfigParser:
    parser = ConfigParser(
        prog="adactflow", description="Every setting of a run.", allow_abbrev=False
    )
    add_option = parser.add_argument
    add_option("-c", "--config", action="config", help="A YAML file, or a shipped config's name.")
    add_option("--seed_everything", type=bool | int, default=0, help="The seed; true picks one.")
    add_option("--ckpt_path", type=str | None, help="The checkpoint to resume from or to score.")
    add_option("--init_from", type=str | None, help="A checkpoint whose weights start a new run.")
    if options_class is not None:
        parser.add_class_arguments(options_class, instantiate=False)
    # Typed as `str`, since `nn.Module` would let a config file import any class as the backbone.
    backbone_help = "The network; auto is the one that the optimizer is made for, or else mlp."
    backbone_default = None if has_user_module else ModelConfig.backbone
    add_option("--model.backbone", type=str, default=backbone_default, help=backbone_help)
    model_class = UserModelConfig if has_user_module else ModelConfig
    parser.add_class_arguments(model_class, "model", skip={"backbone"}, instantiate=False)
    parser.add_subclass_arguments(LightningDataModule, "data", required=False, fail_untyped=False)
    parser.add_class_arguments(
        Trainer,
        "trainer",
        skip={"devices", "num_nodes"},  # added below, since Lightning's types exclude None
        fail_untyped=False,
        instantiate=False,
        sub_configs=True,
    )
    devices_help = "A number or a list; by default the launcher's, or 1."
    add_option("--trainer.devices", type=int | list[int] | str | None, help=devices_help)
    add_option("--trainer.num_nodes", type=int | None, help="By default the launcher's, or 1.")
    parser.add_class_arguments(CheckpointingConfig, "checkpointing", instantiate=False)
    parser.add_class_arguments(WandbConfig, "wandb", instantiate=False)
    defaults = {"default_root_dir": "runs", "enable_model_summary": False}
    if not has_user_module:
        defaults["max_epochs"] = DEFAULT_MAX_EPOCHS
    parser.set_defaults({f"trainer.{name}": value for name, value in defaults.items()})
    return parser


def _apply_source(
    parser: ConfigParser, values: jsonargparse.Namespace, source: ConfigSource
) -> jsonargparse.Namespace:
    """Check types only: a later source may still supply a required argument."""
    if source.flags:
        return parser.parse_args(source.flags, values, defaults=False, _skip_validation=True)
    settings = copy.deepcopy(source.settings)  # the parser modifies its argument
    with ParserPath(source.path).relative_path_context() if source.path else nullcontext():
        return parser.parse_object(settings, values, defaults=False, _skip_validation=True)


def _sets_key(source: ConfigSource, key: str) -> bool:
    section_name, _, name = key.partition(".")
    return name in source.get_section(section_name)


def _insert_plugin_resets(sources: Sequence[ConfigSource]) -> list[ConfigSource]:
    """Make a change of plugin drop the arguments from earlier configs, but not those of flags."""
    plugin_names = {key: getattr(ModelConfig, key) for key in protocols.RESERVED_ARGUMENTS}
    result: list[ConfigSource] = []
    index_after_last_config = 0
    for source in sources:
        for plugin_type, current_name in plugin_names.items():
            new_name = source.get_section("model").get(plugin_type, current_name)
            if new_name != current_name:
                reset = ConfigSource({"model": {f"{plugin_type}_args": {}}})
                result.insert(index_after_last_config, reset)
                plugin_names[plugin_type] = new_name
        result.append(source)
        if not source.flags:
            index_after_last_config = len(result)
    return result


def _check_data_class_is_set(sources: Sequence[ConfigSource]) -> None:
    """Require a data class before the first source that sets one of its arguments."""
    for source in sources:
        data = source.settings.get("data")
        if isinstance(data, str) or source.get_section("data").keys() & {"class_path", "help"}:
            return
        if data:
            raise UsageError(
                "data.class_path is not set; first give a config such as table, images or text."
            )


def _parse_text(value: Any) -> Any:
    """Parse the value of a flag such as --model.activation_args.hinges=5, which stays text."""
    if not isinstance(value, str):
        return value
    try:
        parsed = jsonargparse.get_loader("yaml")(value)
    except yaml.YAMLError:
        return value
    return parsed if isinstance(parsed, bool | int | float | list | dict | None) else value


def _translate_error(message: str, option_names: Collection[str]) -> UsageError:
    """Reduce the parser's `message`, which can fill a page, to the cause and a hint."""
    text = message.replace("\\n", "\n").replace("\\", "")
    key = ".".join(re.findall(r'Parser key "(.+?)"', text))
    for pattern in (
        r"unrecognized arguments: -*([^\s=]+)",
        r"Group '(.+?)' does not accept option '(.+?)'",
        r"Option '(.+?)' is not accepted",
    ):
        if match := re.search(pattern, text):
            return _create_unknown_option_error(".".join(match.groups()), option_names)
    if key == "data" and (match := re.search(r"dot import path string: (\S+)", text)):
        return make_unknown_choice_error("data class", match[1], DATA_CLASS_NAMES)
    if match := re.search(r"No module named '[\w.]+'|module '[\w.]+' has no attribute '\w+'", text):
        return UsageError(f"{key}: a class_path cannot be imported: {match[0]}.")
    if match := re.search(r"arguments are required: (\w+)", text):
        return UsageError(f"{match[1]} is required, but is not set.")

    type_matches = re.findall(r"Expected an? (?:<class '(\w+)'>|typing.Literal\[(.*)\])", text)
    value_match = re.search(r"(?:Got|Given) value: (.*?)'?$", text, re.MULTILINE)
    if key not in ("", "data", "model") and type_matches and value_match:
        types = dict.fromkeys(name or values for name, values in type_matches if name != "NoneType")
        expected = " or ".join(types) or "other values"
        return UsageError(f"{key} cannot be {value_match[1]!r}; it takes {expected}.")
    # A class has its own parser, whose errors arrive here already translated.
    if match := re.search(r"Errors:\s+- (\w+ (?:is required|cannot be).*)", text):
        return UsageError(f"{key}.{match[1]}")
    match = re.search(r"Errors:\s+- (.*)", text)
    return UsageError(f"{key}: {match[1]}" if match else text)


def _create_unknown_option_error(name: str, option_names: Collection[str]) -> UsageError:
    """Prefer an option with the same last word, since a wrong section is the commonest error."""
    option_by_last_word = {option.rpartition(".")[2]: option for option in sorted(option_names)}
    last_word = name.rpartition(".")[2].replace("-", "_")
    suggestion = (option_by_last_word | OPTION_BY_ALIAS).get(last_word)
    is_class_parser = "trainer.devices" not in option_names
    if "model.backbone_args" not in option_names and str(suggestion).startswith("model.optimizer"):
        suggestion = option_by_last_word.get(last_word)  # a user's module has its own optimizer
    if suggestion in (None, name) or (is_class_parser and suggestion == f"data.{name}"):
        return make_unknown_choice_error("option", name, option_names)
    return UsageError(f"Unknown option {name!r}; did you mean {suggestion}?")

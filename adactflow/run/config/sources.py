"""The sources of a run's settings: YAML files, mappings from Python, and command-line flags."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader
from lightning.pytorch import LightningDataModule
from torch import nn

from adactflow.activations.parameters import curve_parameters
from adactflow.activations.state import is_reused
from adactflow.errors import UsageError, make_unknown_choice_error
from adactflow.plugins import protocols, registry
from adactflow.reuse.factory import reuse

CONFIG_FLAGS = ("--config", "-c")
MAX_SUGGESTED_FILES = 100


@dataclass(frozen=True)
class ConfigSource:
    """One file, mapping or flag. Later sources override earlier ones.

    Attributes:
        settings: Nested plain values, with None in the position of each of the `objects`.
        objects: Python objects by dotted key. The parser would reject or copy them.
        flags: For a flag, the words to parse. Its `settings` then only show which key it sets.
        path: For a file, its path, to which the paths of nested configs are relative.
    """

    settings: dict[str, Any]
    objects: dict[str, Any] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    path: Path | None = None

    def get_section(self, name: str) -> dict[str, Any]:
        section = self.settings.get(name)
        return section if isinstance(section, dict) else {}


SingleConfig = str | os.PathLike[str] | Mapping[str, Any] | ConfigSource
ConfigArgument = SingleConfig | Sequence[SingleConfig] | None


def collect_sources(config: ConfigArgument, **settings: Any) -> list[ConfigSource]:
    """Return a source for each config in `config`, and one for the `settings` that are not None."""
    configs: list[Any] = list(config) if isinstance(config, list | tuple) else [config]
    if overrides := {name: value for name, value in settings.items() if value is not None}:
        configs.append(overrides)
    return [_create_source(item) for item in configs if item is not None]


def split_command_line(argv: Sequence[str]) -> list[ConfigSource]:
    """Return a source for each option, whether it is written `--flag value` or `--flag=value`."""
    options: list[list[str]] = []
    for word in argv:
        follows_config = bool(options) and options[-1][0] in CONFIG_FLAGS and len(options[-1]) > 1
        if word.startswith("--") or word in CONFIG_FLAGS or follows_config or not options:
            options.append(word.split("=", 1))
        else:
            options[-1].append(word)
    return [_convert_option(*option) for option in options]


def read_config(name: str) -> ConfigSource:
    """Read the YAML file at the path `name`, or else the shipped config of that name."""
    path = _find_config(name)
    try:
        settings = get_loader("yaml")(path.read_text("utf-8"))
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {path} as YAML in UTF-8. {error}") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must map sections such as `model:` and `data:` to settings.")
    return ConfigSource(settings, path=path)


def find_shipped_configs() -> dict[str, Path]:
    """Return the paths of the configs that are installed with the package, by name."""
    root = Path(str(resources.files("adactflow.configs")))
    return {p.relative_to(root).with_suffix("").as_posix(): p for p in root.rglob("*.yaml")}


def is_plain(value: Any) -> bool:
    """Return whether `value` can be written to a config file."""
    if isinstance(value, Mapping):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    is_numpy_scalar = getattr(value, "ndim", None) == 0
    return is_numpy_scalar or isinstance(value, str | int | float | os.PathLike | None)


def _create_source(config: object) -> ConfigSource:
    if isinstance(config, ConfigSource):
        return config
    if isinstance(config, Mapping):
        return _convert_mapping(dict(config))
    if isinstance(config, str | os.PathLike):
        return read_config(os.fspath(config))
    raise UsageError(
        f"config must be a name, a path or a mapping, not a {type(config).__name__}. Pass a "
        "network as model= and a data module as data=."
    )


def _find_config(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped_configs = find_shipped_configs()
    if name.removesuffix(".yaml") in shipped_configs:
        return shipped_configs[name.removesuffix(".yaml")]
    sibling_files = itertools.islice(Path(name).parent.glob("*.yaml"), MAX_SUGGESTED_FILES)
    raise make_unknown_choice_error("config", name, {*shipped_configs, *map(str, sibling_files)})


def _convert_option(flag: str, *values: str) -> ConfigSource:
    if not (values and flag.startswith("-")):
        return ConfigSource({}, flags=(flag, *values))
    if flag in CONFIG_FLAGS:
        return read_config(values[0])
    settings: Any = None if values[0] == "null" else values[0]
    for key in reversed(flag.lstrip("-").split(".")):
        settings = {key: settings}
    return ConfigSource(settings, flags=(f"{flag}={values[0]}", *values[1:]))


def _convert_mapping(settings: dict[str, Any]) -> ConfigSource:
    """Separate the Python objects in `settings` from the values that the parser type-checks."""
    objects: dict[str, Any] = {}
    if isinstance(settings.get("model"), nn.Module):
        settings["model"] = {"backbone": settings["model"]}
    if isinstance(settings.get("data"), LightningDataModule):
        objects["data"] = settings["data"]
        settings["data"] = None
    for name in ("data", "model", "trainer", "checkpointing", "wandb"):
        if not isinstance(settings.get(name), Mapping | None):
            hint = ', such as {"path": ...}, or a LightningDataModule' if name == "data" else ""
            raise UsageError(
                f"{name} cannot be a {type(settings[name]).__name__}; give a mapping of "
                f"settings{hint}."
            )

    if settings.get("data") is not None:
        init_args = dict(settings["data"])
        init_args.update(init_args.pop("init_args", {}))
        data = {k: init_args.pop(k) for k in ("class_path", "dict_kwargs") if k in init_args}
        for name, value in init_args.items():
            is_in_memory_data = name == "path" and isinstance(value, Mapping | list)
            if is_in_memory_data or not is_plain(value):
                objects[f"data.init_args.{name}"] = value
                init_args[name] = None
        settings["data"] = {**data, "init_args": init_args}
    if settings.get("model"):
        model = settings["model"] = dict(settings["model"])
        if isinstance(model.get("backbone"), nn.Module):
            network = model["backbone"]
            if curve_parameters(network) or any(map(is_reused, network.modules())):
                model.setdefault("activation", None)  # the user has converted it already
            objects["model.backbone"] = model["backbone"]
            model["backbone"] = None
        arguments = model.get("activation_args")
        if isinstance(arguments, Mapping) and not is_plain(arguments.get("source")):
            model["activation_args"] = reuse.embed_arguments(arguments)  # a model or a Run
        for plugin_type in protocols.RESERVED_ARGUMENTS:
            if callable(model.get(plugin_type)):
                model[plugin_type] = registry.get_plugin_name(plugin_type, model[plugin_type])
    if settings.get("trainer"):
        trainer = settings["trainer"] = dict(settings["trainer"])
        for name, value in trainer.items():
            if not is_plain(value):
                objects[f"trainer.{name}"] = value
                trainer[name] = None
    return ConfigSource({k: _to_builtin_types(k, v) for k, v in settings.items()}, objects)


def _to_builtin_types(key: str, value: Any) -> Any:
    """Convert paths, tuples, NumPy values and string enums to the types that YAML gives."""
    if isinstance(value, Mapping):
        return {str(k): _to_builtin_types(f"{key}.{k}", v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtin_types(key, item) for item in value]
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fspath(value))
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) <= 1:
        return value.tolist()
    if isinstance(value, int | float | None):
        return value
    raise UsageError(
        f"{key} cannot be a {type(value).__name__}, which cannot be saved in a config; give a "
        "plugin's name or a plain value."
    )

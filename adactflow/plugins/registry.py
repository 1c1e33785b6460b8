"""Find activations, optimizers and backbones through entry points, built-in ones included."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from adactflow.errors import UsageError, check_choice, make_unknown_choice_error
from adactflow.plugins.protocols import RESERVED_ARGUMENTS, PluginFactory, PluginType


def list_entry_points(plugin_type: PluginType) -> tuple[EntryPoint, ...]:
    """Return the entry points of `plugin_type`, sorted by name, without importing them."""
    # Installing a package modifies a directory of sys.path, and so invalidates the cache.
    paths = [Path(path).absolute() for path in sys.path]
    path_state = tuple((path, path.stat().st_mtime_ns) for path in paths if path.exists())
    return _scan_entry_points(plugin_type, path_state)


@functools.lru_cache(maxsize=8)  # a scan reads the metadata of every installed package
def _scan_entry_points(plugin_type: PluginType, cache_key: object) -> tuple[EntryPoint, ...]:
    entries = entry_points(group=f"adactflow.{plugin_type}s")
    return tuple(sorted(entries, key=lambda entry: (entry.name, get_package_name(entry))))


def get_plugin_names_by_target(plugin_type: PluginType) -> dict[str, str]:
    """Map the `format_target` of each plugin that has been imported to its name."""
    names_by_target = {}
    for entry in list_entry_points(plugin_type):
        # The entry point may name a module that re-exports the factory. None is imported here.
        factory = sys.modules.get(entry.module)
        for attribute in entry.attr.split(".") if entry.attr else ():
            factory = getattr(factory, attribute, None)
        if hasattr(factory, "__qualname__"):
            names_by_target[format_target(factory)] = entry.name
    return names_by_target


def format_target(factory: object) -> str:
    """Return "module:object" for the module that defines `factory`."""
    return f"{getattr(factory, '__module__', '')}:{getattr(factory, '__qualname__', '')}"


def get_package_name(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def load_plugin(plugin_type: PluginType, name: str) -> PluginFactory:
    entries = list_entry_points(plugin_type)
    check_choice(plugin_type, name, {entry.name for entry in entries})
    matches = [entry for entry in entries if entry.name == name]
    packages = " and ".join(map(get_package_name, matches))
    if len(matches) > 1:
        raise UsageError(
            f"The {plugin_type} {name!r} is provided by {packages}; uninstall all but one."
        )
    try:
        return matches[0].load()
    except Exception as error:  # Importing third-party code can raise any exception.
        raise UsageError(
            f"The {plugin_type} {name!r} failed to import ({type(error).__name__}: {error}); "
            f"repair or reinstall {packages}."
        ) from error


def get_plugin_name(plugin_type: PluginType, plugin: str | PluginFactory) -> str:
    """Return the name of `plugin`, which is a name or an installed factory."""
    if isinstance(plugin, str):
        return plugin
    name = get_plugin_names_by_target(plugin_type).get(format_target(plugin))
    if name is None or load_plugin(plugin_type, name) is not plugin:
        raise UsageError(f"{plugin!r} is not an installed {plugin_type}; pass a plugin's name.")
    return name


def load_and_check_plugin(
    plugin_type: PluginType, name: str, arguments: Mapping[str, Any]
) -> PluginFactory:
    factory = load_plugin(plugin_type, name)
    check_arguments(plugin_type, name, factory, arguments)
    return factory


@contextlib.contextmanager
def translate_argument_errors(
    plugin_type: PluginType, name: str, arguments: Mapping[str, Any]
) -> Iterator[None]:
    """Raise a factory's `TypeError` or `ValueError` as a `UsageError` that names the config key."""
    try:
        yield
    except UsageError:
        raise
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The {plugin_type} {name!r} rejected the arguments {arguments} ({error}); "
            f"correct model.{plugin_type}_args."
        ) from error


def get_user_parameters(
    plugin_type: PluginType, factory: PluginFactory
) -> dict[str, inspect.Parameter]:
    """Return the named parameters of `factory` that a user may set."""
    return {
        name: parameter
        for name, parameter in inspect.signature(factory).parameters.items()
        if name not in RESERVED_ARGUMENTS[plugin_type]
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def check_arguments(
    plugin_type: PluginType, name: str, factory: PluginFactory, arguments: Mapping[str, Any]
) -> None:
    """Raise if `arguments` has an unknown or reserved name, or lacks a required one."""
    parameters = get_user_parameters(plugin_type, factory)
    kinds = {parameter.kind for parameter in inspect.signature(factory).parameters.values()}
    # A class that inherits the constructor of nn.Module has *args and **kwargs, but accepts none.
    accepts_any = (
        inspect.Parameter.VAR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds
    )
    for argument in arguments:
        is_accepted = accepts_any or argument in parameters
        if not is_accepted or argument in RESERVED_ARGUMENTS[plugin_type]:
            raise make_unknown_choice_error(f"{name} argument", argument, parameters)
    for argument, parameter in parameters.items():
        if parameter.default is parameter.empty and argument not in arguments:
            raise UsageError(f"The {plugin_type} {name!r} needs the argument {argument!r}.")

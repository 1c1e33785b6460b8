"""The `plugins` command."""

import argparse
import inspect

from adactflow.errors import check_choice
from adactflow.plugins import protocols, registry


def run_command(command: str, argv: list[str], description: str) -> None:
    parser = argparse.ArgumentParser(prog=f"adactflow {command}", description=description)
    parser.add_argument("name", nargs="?", help="the plugin to describe")
    name = parser.parse_args(argv).name
    entries_by_type = {key: registry.list_entry_points(key) for key in protocols.RESERVED_ARGUMENTS}
    if name is None:
        for plugin_type, entries in entries_by_type.items():
            print(f"{plugin_type}s")
            for entry in entries:
                print(f"  {entry.name:<15} {registry.get_package_name(entry)}")
        return

    check_choice("plugin", name, {e.name for entries in entries_by_type.values() for e in entries})
    for plugin_type, entries in entries_by_type.items():
        for entry in entries:
            if entry.name == name:
                _describe_plugin(plugin_type, name, registry.get_package_name(entry))


def _describe_plugin(plugin_type: protocols.PluginType, name: str, package_name: str) -> None:
    factory = registry.load_plugin(plugin_type, name)
    print(f"{name}: {plugin_type} from {package_name}\n\nmodel.{plugin_type}_args:")
    for argument, parameter in registry.get_user_parameters(plugin_type, factory).items():
        is_required = parameter.default is parameter.empty
        print(f"  {argument}", "(required)" if is_required else f"= {parameter.default!r}")
    docstring = inspect.getdoc(factory) or ""
    if factory.__module__.startswith("torch."):  # PyTorch's docstrings are pages of LaTeX
        docstring = docstring.partition("\n")[0]
    print(f"\n{docstring}")

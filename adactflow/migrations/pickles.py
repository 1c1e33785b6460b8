"""Resolve the import paths that pickles of older releases name.

`pickle` imports a class's module by name and offers a library no other hook, so each removed module
is served by an import finder. Importing `adactflow` installs it, before `pickle` reaches the
submodule. This module must not import torch.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each removed module or package, the migration module whose `PICKLED_NAMES` maps an old
# qualified name to the object that unpickling must use.
MIGRATION_BY_REMOVED_MODULE = {
    "adactflow.backbones.columns": "adactflow.migrations.backbones",
    "adactflow.backbones.images": "adactflow.migrations.backbones",
    "adactflow.data.description": "adactflow.migrations.tasks",
    "adactflow.data.labels": "adactflow.migrations.estimators",
    "adactflow.data.tables": "adactflow.migrations.estimators",
    "adactflow.integrations.transformers": "adactflow.migrations.conversion",
    "adactflow.surgery": "adactflow.migrations.conversion",
    "adactflow.training": "adactflow.migrations.tasks",
}


class RemovedModuleFinder:
    """Imports a removed module as one that has only the names that pickles refer to."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for removed_name, migration_name in MIGRATION_BY_REMOVED_MODULE.items():
            if name == removed_name or name.startswith(f"{removed_name}."):
                return ModuleSpec(name, self, loader_state=migration_name, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Use the default module type."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        migration = importlib.import_module(module.__spec__.loader_state)
        for qualified_name, replacement in migration.PICKLED_NAMES.items():
            module_name, _, name = qualified_name.rpartition(".")
            if module_name == module.__name__:
                setattr(module, name, replacement)


def install_finder() -> None:
    """Add the finder last, so that it never hides a module that exists."""
    sys.meta_path.append(RemovedModuleFinder())

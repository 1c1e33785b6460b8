"""Import the integration with a library as soon as both it and adactflow have been imported.

These libraries inspect a model without calling any of its code, so no model can trigger the import.
Importing `adactflow` installs the hooks. This module must not import torch.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each integration takes effect when its module is imported.
INTEGRATION_BY_LIBRARY: dict[str, str] = {
    "captum": "adactflow.integrations.captum",
    "opacus": "adactflow.integrations.opacus",
    "peft": "adactflow.integrations.pretrained",
    "torch.distributed.fsdp": "adactflow.integrations.fsdp",
    "torch_pruning": "adactflow.integrations.torch_pruning",
}


class IntegrationFinder:
    """Finds a library as the other finders do, and makes its loader also import the integration."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in INTEGRATION_BY_LIBRARY:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in later_finders)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _IntegrationLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _IntegrationLoader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _import_integration(module.__name__)


def install_import_hooks() -> None:
    sys.meta_path.insert(0, IntegrationFinder())
    for library in INTEGRATION_BY_LIBRARY:
        if library in sys.modules:
            _import_integration(library)


def _import_integration(library: str) -> None:
    try:
        importlib.import_module(INTEGRATION_BY_LIBRARY[library])
    except (AttributeError, ImportError) as error:  # an integration uses private names
        warnings.warn(
            f"adactflow does not support this version of {library} ({error}), which may therefore "
            "mishandle learnable activations; upgrade adactflow.",
            RuntimeWarning,
            stacklevel=1,
        )

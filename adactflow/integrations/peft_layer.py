"""The layer through which PEFT trains, saves and merges a learnable activation.

Pickles refer to `AdapterActivation` by name, so that name is stable.
"""

from typing import Any

from peft.utils import ModulesToSaveWrapper


class AdapterActivation(ModulesToSaveWrapper):
    """Holds one copy of an activation for each adapter, as PEFT does for `modules_to_save`.

    Unlike its base class, it also loads an adapter that has no copy, which then uses the model's.
    """

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        # PEFT calls this before `load_state_dict`, and would require each key of the result.
        self._loading_adapter_name = adapter_name
        return {}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Load the keys of a bare activation into the adapter being loaded, or else into all."""
        if adapter_name := vars(self).pop("_loading_adapter_name", None):
            paths = [f"modules_to_save.{adapter_name}"]
        else:
            paths = ["original_module", *(f"modules_to_save.{n}" for n in self.modules_to_save)]
        for name in self.original_module.state_dict():
            if (value := state_dict.pop(prefix + name, None)) is not None:
                state_dict.update({f"{prefix}{path}.{name}": value for path in paths})
        super()._load_from_state_dict(state_dict, prefix, *args)

"""Load a state dict of 0.3, which converted fewer activations than later releases do."""

import copy
from typing import Any

from torch import nn

from adactflow.activations.adact import AdAct
from adactflow.activations.state import read_stored_settings


def add_missing_activations(
    state_dict: dict[str, Any], model: nn.Module, prefix: str, paths: list[str]
) -> None:
    """If 0.3 wrote `state_dict`, add initial values for each AdAct under `paths` that it lacks."""
    activations = {f"{prefix}{p}.": m for p, m in model.named_modules() if isinstance(m, AdAct)}
    stored_prefixes = [key for key in activations if f"{key}offset" in state_dict]
    # Only 0.3 stored activations without their settings.
    if not stored_prefixes or any(read_stored_settings(state_dict, key) for key in stored_prefixes):
        return
    optional_prefixes = tuple(f"{prefix}{path}." for path in paths)
    for key, activation in activations.items():
        if key not in stored_prefixes and key.startswith(optional_prefixes):
            initial = copy.deepcopy(activation)
            initial.reset_parameters()
            state_dict.update(initial.state_dict(prefix=key))

"""Load the activations that 0.3 stored. It recorded no constructor arguments.

The activations call these functions, so this module must not import them.
"""

from typing import Any

from torch import Tensor


def upgrade_pickled_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Give an activation without `_arguments` empty settings, which match any state dict."""
    return attributes if "_arguments" in attributes else {**attributes, "_settings": {}}


def has_base_mismatch(stored_start: Tensor, has_base: bool, is_relu_like: bool) -> bool:
    """Return whether exactly one of an AdAct and a state dict without settings has a base.

    The `start` buffer is all zeros with a base, and is never all zeros with a ReLU-like `init`.
    """
    is_all_zeros = not stored_start.any()
    return not is_all_zeros if has_base else is_relu_like and is_all_zeros

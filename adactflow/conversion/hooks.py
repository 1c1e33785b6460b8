"""Move the hooks of a replaced activation to the module that replaces it."""

import copy
import functools
from collections import OrderedDict
from typing import Any

from torch import nn

from adactflow.conversion import runtime

HOOK_DICT_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# These mark a hook by its key, which is unique among all hooks.
OPTION_DICT_NAMES = (
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
)


def copy_without_hooks(activation: Any) -> Any:
    """Return `activation`, or a copy that has no hooks if it is a module with some."""
    if not (isinstance(activation, nn.Module) and _get_hook_dicts(activation)):
        return activation
    hookless = copy.copy(activation)
    vars(hookless).update({name: OrderedDict() for name in HOOK_DICT_NAMES + OPTION_DICT_NAMES})
    return hookless


def move_hooks(source: nn.Module, target: nn.Module) -> None:
    """Make `target` run the hooks of `source` before its own, until their handles remove them."""
    for name, hooks in _get_hook_dicts(source).items():
        # A handle refers to the dict, so `target` takes the dict itself. `source` may still be in
        # another attribute, where it must run these hooks, but none that `target` gets later.
        vars(source)[name] = OrderedDict(
            (key, functools.partial(runtime.call_registered_hook, hooks, key)) for key in hooks
        )
        hooks.update(vars(target)[name])
        vars(target)[name] = hooks
    for name in OPTION_DICT_NAMES:
        vars(target)[name].update(vars(source)[name])
    if source._backward_hooks:
        target._is_full_backward_hook = source._is_full_backward_hook


def _get_hook_dicts(module: nn.Module) -> dict[str, OrderedDict[int, Any]]:
    return {name: hooks for name in HOOK_DICT_NAMES if (hooks := vars(module)[name])}

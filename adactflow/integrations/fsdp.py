"""Make `fully_shard` keep the built-in activations in float32, in a parameter group of their own.

FSDP rejects a group with several dtypes, such as a bfloat16 block with its curves, and mixed
precision would round the curves and their gradients. It calls no code of a module before it forms
the groups, so importing this module wraps the private function that does.
"""

import functools
import importlib
import inspect
from typing import Any

from torch import nn

_fully_shard_module: Any = importlib.import_module(
    "torch.distributed.fsdp._fully_shard._fully_shard"
)
_init_param_group = _fully_shard_module._init_param_group


@functools.wraps(_init_param_group)
def init_param_groups(*args: Any, **kwargs: Any) -> None:
    curve_parameters = _find_curve_parameters([*args, *kwargs.values()])
    if not curve_parameters:
        return _init_param_group(*args, **kwargs)
    arguments = inspect.signature(_init_param_group).bind(*args, **kwargs).arguments
    parameters, policy = arguments["params"], arguments["mp_policy"]
    has_one_dtype = policy.param_dtype is None and len({p.dtype for p in parameters}) == 1
    # In a release with one group for each module, a second call would discard the first group.
    if has_one_dtype or not hasattr(arguments["state"], "_fsdp_param_groups"):
        return _init_param_group(*args, **kwargs)
    weights = [parameter for parameter in parameters if parameter not in curve_parameters]
    curves = [parameter for parameter in parameters if parameter in curve_parameters]
    curve_policy = type(policy)(
        output_dtype=policy.output_dtype, cast_forward_inputs=policy.cast_forward_inputs
    )
    _init_param_group(**arguments | {"params": weights})
    _init_param_group(**arguments | {"params": curves, "mp_policy": curve_policy})


def _find_curve_parameters(arguments: list[Any]) -> set[nn.Parameter]:
    """Return the parameters of the float32 activations in any tuple of modules in `arguments`."""
    # Importing the activations can import FSDP, and with it this module.
    from adactflow.activations.state import ConstructorArgsMixin

    items = [item for argument in arguments if isinstance(argument, tuple) for item in argument]
    modules = [module for item in items if isinstance(item, nn.Module) for module in item.modules()]
    activations = [module for module in modules if isinstance(module, ConstructorArgsMixin)]
    return {p for activation in activations for p in activation.parameters(recurse=False)}


_fully_shard_module._init_param_group = init_param_groups

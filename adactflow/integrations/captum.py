"""Let Captum's rules for activations apply to piecewise ones. Importing this applies it.

DeepLift and guided backpropagation select layers by type, and silently use the ordinary gradient of
any other layer.
"""

import functools
from typing import Any

from captum._utils.common import _register_backward_hook
from captum.attr._core import deep_lift
from captum.attr._core.guided_backprop_deconvnet import ModifiedReluGradientAttribution
from torch import nn

from adactflow.activations.piecewise import Piecewise

_is_non_linear = deep_lift.DeepLift._is_non_linear
_register_hooks = ModifiedReluGradientAttribution._register_hooks


@functools.wraps(_is_non_linear)
def _is_non_linear_or_piecewise(self: Any, module: nn.Module) -> bool:
    if isinstance(module, Piecewise):  # the rescale rule holds for any elementwise function
        deep_lift.SUPPORTED_NON_LINEAR.setdefault(type(module), deep_lift.nonlinear)
    return _is_non_linear(self, module)


@functools.wraps(_register_hooks)
def _register_hooks_on_piecewise(self: Any, module: nn.Module) -> None:
    _register_hooks(self, module)
    if isinstance(module, Piecewise) and module.base is None:  # a ReLU is converted without a base
        self.backward_hooks.extend(_register_backward_hook(module, self._backward_hook, self))


deep_lift.DeepLift._is_non_linear = _is_non_linear_or_piecewise
ModifiedReluGradientAttribution._register_hooks = _register_hooks_on_piecewise

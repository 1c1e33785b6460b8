"""Make the curves of a converted model a part of each of its PEFT adapters.

This module imports PEFT only for a model that has an adapter. Pickles refer to
`call_and_add_curves` by name, so that name is stable.
"""

import contextlib
import functools
import sys
from typing import Any

from torch import nn

from adactflow.activations.parameters import find_activation_modules
from adactflow.conversion.wrappers import hide_wrappers


def get_adapter_owner_classes() -> tuple[Any, ...]:
    """Return `PeftModel` and `BaseTuner`, if PEFT has been imported."""
    peft_model = sys.modules.get("peft.peft_model")
    return (peft_model.PeftModel, peft_model.BaseTuner) if peft_model else ()


def extend_adapter_methods(owner: nn.Module) -> None:
    """Make a `PeftModel` or a tuner add the curves to each adapter that it creates from now on."""
    # A tuner creates the adapters of most methods, but a `PeftModel` those of prompt learning.
    name = "inject_adapter" if hasattr(type(owner), "inject_adapter") else "add_adapter"
    vars(owner)[name] = functools.partial(call_and_add_curves, owner, name)


def call_and_add_curves(owner: Any, method_name: str, /, *args: Any, **kwargs: Any) -> None:
    getattr(type(owner), method_name)(owner, *args, **kwargs)
    add_curves_to_adapters(owner)


def has_adapters(module: nn.Module) -> bool:
    """Return whether `module` is a `PeftModel`, or a model into which adapters were injected."""
    return bool(vars(module).get("peft_config") or vars(module).get("_peft_config"))


def add_curves_to_adapters(owner: Any, is_trainable: bool = False) -> None:
    """Give each adapter of `owner` its own copy of every learnable activation.

    Args:
        is_trainable: Train the active adapter's copies even if it was loaded for inference.
    """
    from peft.utils.other import AuxiliaryTrainingWrapper

    from adactflow.integrations.peft_layer import AdapterActivation

    model = _get_base_model(owner)
    activations = set(find_activation_modules(model))
    active_name = get_active_adapter_name(owner)
    is_inference_mode = owner.peft_config[active_name].inference_mode and not is_trainable

    def wrap_activations(parent: nn.Module) -> None:
        for name, child in parent._modules.items():
            if child in activations and list(child.parameters()):
                wrapper = AdapterActivation(child, active_name).train(child.training)
                wrapper.set_adapter(active_name, inference_mode=is_inference_mode)
                parent._modules[name] = child = wrapper
            if isinstance(child, AdapterActivation):
                for adapter_name in owner.peft_config:
                    if adapter_name not in child.modules_to_save:
                        child.update(adapter_name)
            # PEFT already trains and saves everything inside the user's `modules_to_save`.
            elif child is not None and not isinstance(child, AuxiliaryTrainingWrapper):
                wrap_activations(child)

    wrap_activations(model)


def get_active_adapter_name(owner: Any) -> str:
    """Return the name of the first active adapter of a module for which `has_adapters` is true."""
    # A model with injected adapters records the name only in its layers.
    names = next(filter(None, map(_get_active_adapter_names, owner.modules())))
    return names if isinstance(names, str) else names[0]


def _get_active_adapter_names(module: nn.Module) -> Any:
    return vars(module).get("active_adapter") or vars(module).get("_active_adapter")


def hide_adapters(
    model: nn.Module, adapter_name: str | None = None
) -> contextlib.AbstractContextManager[nn.Module]:
    """Yield the model inside `model`, with the module paths that it has without PEFT.

    Its activations are the copies of `adapter_name`, or by default those of the active adapter.
    """
    if not get_adapter_owner_classes():
        return contextlib.nullcontext(model)
    return hide_wrappers(_get_base_model(model), functools.partial(_unwrap_layer, adapter_name))


def _unwrap_layer(adapter_name: str | None, layer: Any) -> nn.Module:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if isinstance(layer, BaseTunerLayer):
        return layer.get_base_layer()
    if not isinstance(layer, AuxiliaryTrainingWrapper):
        return layer
    copies: Any = layer._modules.get("modules_to_save") or {}
    names = [adapter_name] if adapter_name else layer.active_adapters
    return next((copies[name] for name in names if name in copies), layer.original_module)


def _get_base_model(model: Any) -> nn.Module:
    peft_model_class, tuner_class = get_adapter_owner_classes()
    if isinstance(model, peft_model_class):
        return model.get_base_model()
    return model.model if isinstance(model, tuner_class) else model

"""The initial parameter values and the constructor arguments of a learnable activation.

Plots compare an activation with its initial values. Only parameters with a nonzero value are
recorded, so an activation that learns an offset stores nothing. The constructor arguments reset an
activation, and reject a state dict that was saved with different arguments.
"""

import contextlib
import copy
import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from adactflow.activations.fixed_functions import describe_function
from adactflow.migrations.activations import upgrade_pickled_attributes
from adactflow.modules import iterate_named_tensors

INITIAL_VALUES_ATTRIBUTE = "_adactflow_start"
REUSED_VALUES_ATTRIBUTE = "_adactflow_reused"
# PyTorch's key for the entry that `get_extra_state` adds to a state dict.
SETTINGS_KEY = "_extra_state"
# The settings are padded to a multiple of this length, for loaders that require equal shapes.
SETTINGS_ALIGNMENT = 128

InitialValues = Mapping[str, Mapping[str, Tensor]]  # By module path, then by parameter name.


def record_initial_values(module: nn.Module) -> None:
    vars(module)[INITIAL_VALUES_ATTRIBUTE] = _copy_nonzero_parameters(module)


def record_reused_values(activation: nn.Module) -> None:
    """Make the current parameters and knots, which another model has learned, the initial ones."""
    record_initial_values(activation)
    for module in activation.modules():
        tensors = {name: tensor.detach().clone() for name, tensor in iterate_named_tensors(module)}
        vars(module)[REUSED_VALUES_ATTRIBUTE] = tensors


def is_reused(module: nn.Module) -> bool:
    """Return whether `module` started as another model's curve, whose knots must not move."""
    return REUSED_VALUES_ATTRIBUTE in vars(module)


def has_initial_values(module: nn.Module) -> bool:
    current = _copy_nonzero_parameters(module)
    initial = vars(module).get(INITIAL_VALUES_ATTRIBUTE, {})
    return current.keys() == initial.keys() and all(current[k].equal(initial[k]) for k in current)


@torch.no_grad()
def copy_with_initial_values(module: nn.Module) -> nn.Module | None:
    """Return a copy with the initial parameters and the current knots, or None if unknown."""
    initial_values = vars(module).get(INITIAL_VALUES_ATTRIBUTE)
    if initial_values is None:
        return None
    module_copy = copy.deepcopy(module)
    for name, parameter in module_copy.named_parameters():
        if name not in initial_values:
            parameter.zero_()
        elif initial_values[name].shape == parameter.shape:
            parameter.copy_(initial_values[name])
        else:
            return None
    return module_copy


def collect_initial_values(model: nn.Module) -> InitialValues:
    """Return the values for a checkpoint. Rebuilding `model` would draw new random values."""
    recorded = {path: vars(m).get(INITIAL_VALUES_ATTRIBUTE) for path, m in model.named_modules()}
    return {path: values for path, values in recorded.items() if values}


def restore_initial_values(model: nn.Module, initial_values: InitialValues) -> None:
    for path, module in model.named_modules():
        if path in initial_values:
            vars(module)[INITIAL_VALUES_ATTRIBUTE] = dict(initial_values[path])


def _copy_nonzero_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: parameter.detach().to("cpu", copy=True)
        for name, parameter in module.named_parameters()
        if not nn.parameter.is_lazy(parameter) and not parameter.is_meta and parameter.any()
    }


def is_low_precision(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize < 4


@contextlib.contextmanager
def _set_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    original_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(original_dtype)


def _wrap_constructor(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct_and_record(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        if "_arguments" in vars(self):  # A subclass is calling `super().__init__`.
            return constructor(self, *args, **kwargs)
        vars(self)["_arguments"] = args, kwargs
        default_tensor = torch.empty(0)
        with contextlib.ExitStack() as defaults:
            if default_tensor.is_meta:  # Computing and validating knots requires real values.
                defaults.enter_context(torch.device("cpu"))
            if is_low_precision(default_tensor):
                defaults.enter_context(_set_default_dtype(torch.float32))
            constructor(self, *args, **kwargs)
        record_initial_values(self)
        if default_tensor.is_meta:
            self.to("meta")

    return construct_and_record


class ConstructorArgsMixin(nn.Module):
    """Records the constructor arguments, to support the meta device and to validate state dicts."""

    # The arguments that may differ between the module that saves and the module that loads.
    free_arguments: tuple[str, ...] = ("channels", "channel_dim")
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _wrap_constructor(cls.__init__)  # type: ignore[method-assign]

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(upgrade_pickled_attributes(attributes))

    def reset_parameters(self) -> None:
        """Reset the parameters and the knots to the values that the constructor gives them."""
        self._reinitialize()

    def _create_new_instance(self) -> Self:
        args, kwargs = self._arguments
        return type(self)(*args, **kwargs)

    @torch.no_grad()
    def _reinitialize(self) -> None:
        with torch.device("cpu"):
            new_instance = self._create_new_instance()
        new_tensors = dict(iterate_named_tensors(new_instance))
        reused = vars(self).get(REUSED_VALUES_ATTRIBUTE)
        if reused and all(reused[name].shape == new_tensors[name].shape for name in new_tensors):
            new_tensors = reused
        else:
            vars(self)[INITIAL_VALUES_ATTRIBUTE] = vars(new_instance)[INITIAL_VALUES_ATTRIBUTE]
        for name, tensor in iterate_named_tensors(self):
            value = new_tensors[name].to(tensor.device, tensor.dtype)
            if mesh := getattr(tensor, "device_mesh", None):  # FSDP has sharded the tensor.
                from torch.distributed.tensor import distribute_tensor

                value = distribute_tensor(value, mesh, tensor.placements)  # type: ignore[attr-defined]
            tensor.copy_(value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep at least float32, and reinitialize after `to_empty`.

        Half precision rounds small updates away, and can merge knots. A model on the meta device
        may load an unconverted model's checkpoint, which has no values for this module.
        """

        def apply_in_full_precision(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device, torch.float32) if is_low_precision(result) else result

        was_meta = self._get_device().type == "meta"
        for child in self.children() if recurse else ():
            child._apply(fn)
        super()._apply(apply_in_full_precision, recurse=False)
        if was_meta and self._get_device().type != "meta":
            self._reinitialize()
        return self

    def _get_device(self) -> torch.device:
        devices = (tensor.device for _, tensor in iterate_named_tensors(self))
        return next(devices, torch.device("cpu"))

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        """The class name, and the constructor arguments that are scalars, strings or functions."""
        args, kwargs = self._arguments
        bound_arguments = inspect.signature(type(self)).bind(*args, **kwargs)
        bound_arguments.apply_defaults()
        settings: dict[str, Any] = {"family": type(self).__name__}
        for name, value in bound_arguments.arguments.items():
            value = describe_function(value) if callable(value) else value
            if isinstance(value, int | float | str | None) and name != "channel_dim":
                settings[name] = value
        return settings

    def get_extra_state(self) -> Tensor:
        """Return the settings as JSON in a tensor, as safetensors and weight averaging require."""
        text = json.dumps(self._settings, separators=(",", ":"))
        text += " " * (-len(text) % SETTINGS_ALIGNMENT)
        return torch.tensor(list(text.encode()), dtype=torch.int32, device=self._get_device())

    def set_extra_state(self, state: Any) -> None:
        """Do nothing: `_load_from_state_dict` has already compared the settings."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state = {key.removeprefix(prefix): value for key, value in state_dict.items()}
        if mismatch := self._prepare_to_load(state, read_stored_settings(state_dict, prefix)):
            error_messages = args[-1]
            error_messages.append(
                f"The activation parameters of {prefix[:-1] or 'the module'} are from another "
                f"conversion ({mismatch}); convert or build the model with the saved arguments."
            )
            return
        # With `assign=True`, a tensor of the state dict would keep its lower precision.
        upcast = {
            prefix + name: value.float()
            for name in (*self._parameters, *self._buffers)
            if isinstance(value := state.get(name), Tensor) and is_low_precision(value)
        }
        # The settings entry is optional, so do not report it as a missing key.
        state_dict = {prefix + SETTINGS_KEY: None, **state_dict, **upcast}
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _prepare_to_load(self, state: dict[str, Any], stored_settings: dict[str, Any]) -> str:
        """Return how the saved module differs from this one, or "" if `state` can be loaded."""
        return "; ".join(
            f"{name} is {stored_settings[name]!r} in the state dict and {value!r} in the model"
            for name, value in self._settings.items()
            if stored_settings.get(name, value) != value and name not in self.free_arguments
        )


def read_stored_settings(state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Return the settings stored under `prefix`, or {} if they are missing or unreadable."""
    try:
        # Weight averaging may have converted the bytes to floats, or corrupted them.
        codes = state_dict[prefix + SETTINGS_KEY].float().round().int()
        return dict(json.loads(bytes(codes.tolist())))
    except (KeyError, RuntimeError, TypeError, ValueError):
        return {}

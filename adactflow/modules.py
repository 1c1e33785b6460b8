"""Utilities that inspect and call an `nn.Module`, and that restore its state afterwards."""

import contextlib
import fnmatch
import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map_only


def is_matching_name(name: str, pattern: str) -> bool:
    """Return whether the glob `pattern` matches the dotted `name` or one of its ancestors."""
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def get_trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def iterate_named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(model.named_parameters(), model.named_buffers())


def get_devices(model: nn.Module) -> set[torch.device]:
    return {tensor.device for _, tensor in iterate_named_tensors(model)}


def freeze_running_statistics(model: nn.Module) -> None:
    """Make the BatchNorm layers of `model` use their running statistics during training."""
    for layer in model.modules():
        if getattr(layer, "track_running_stats", False):
            layer.training = False  # `eval()` would also disable dropout in the layer's children.


def trace_as_leaf(module: nn.Module, x: Any) -> Any:
    """Record `module(x)` as one node if torch.fx traces `module` as a submodule, else return None.

    The traced model then holds `module` itself, which can still be calibrated and plotted.
    """
    if isinstance(x, fx.Proxy) and (path := x.tracer.path_of_module(module)):  # type: ignore[attr-defined]
        return x.tracer.create_proxy("call_module", path, (x,), {})
    return None


def call_model(model: nn.Module, inputs: Any) -> Any:
    """Call `model` with a tensor, a tuple of arguments or a mapping of keyword arguments.

    The tensors in `inputs` are moved to the device of `model`, unless it has several devices.
    """
    devices = get_devices(model)
    is_dispatched = hasattr(model, "_hf_hook")  # Accelerate moves the inputs and the weights.
    device = devices.pop() if len(devices) == 1 and not is_dispatched else None
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    # The copy also protects the caller's tensors from a model that modifies its inputs in place.
    inputs = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), inputs)
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


@contextlib.contextmanager
def preserve_training_modes(model: nn.Module) -> Iterator[None]:
    training_flags = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, is_training in training_flags.items():
            module.training = is_training


@contextlib.contextmanager
def preserve_rng_state(model: nn.Module) -> Iterator[None]:
    """Restore the generators of Python, NumPy, the CPU and the model's accelerators on exit."""
    devices = [device for device in get_devices(model) if device.type not in ("cpu", "meta")]
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextlib.contextmanager
def preserve_model_state(model: nn.Module) -> Iterator[None]:
    """Disable gradients, and restore the training modes, buffers and RNG state on exit."""
    saved_buffers = [(b, b.clone()) for b in model.buffers() if not nn.parameter.is_lazy(b)]
    with torch.no_grad(), preserve_rng_state(model), preserve_training_modes(model):
        try:
            yield
        finally:
            for buffer, saved_values in saved_buffers:
                buffer.copy_(saved_values)


@contextlib.contextmanager
def restore_modules_on_error(model: nn.Module) -> Iterator[None]:
    """Restore every submodule's class, attributes, children and pre-hooks if the block raises."""
    classes = {module: type(module) for module in model.modules()}
    snapshots: list[tuple[Any, Any]] = [
        (mapping, dict(mapping))
        for module in classes
        for mapping in (vars(module), module._modules, module._forward_pre_hooks)
    ]
    try:
        yield
    except BaseException:
        for module, cls in classes.items():
            module.__class__ = cls
        for mapping, saved_items in snapshots:
            mapping.clear()
            mapping.update(saved_items)
        raise

"""The guard: saved weights whose shapes only a converted model accepts.

The `from_pretrained` of every library ignores the keys that a model lacks, and so would drop the
curves, but each one rejects a tensor of the wrong shape. A converted model therefore saves some of
its weights with a trailing axis of size 1. The guard is part of the weights, so it is copied,
uploaded and overwritten exactly when they are.

Pickles refer to `remove_guard` by name, so that name is stable.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from adactflow.activations.parameters import find_activation_modules
from adactflow.conversion.serialization import strip_wrapper_names
from adactflow.integrations import offloading

# An adapter holds none of the model's weights, so its guard is an empty tensor in place of one.
EMPTY_GUARD_SHAPE = (0, 1)


class Guard(NamedTuple):
    """Selects the tensors that get the extra axis, independently of the module paths."""

    name: str
    ndim: int

    def matches(self, key: str, value: object) -> bool:
        has_name = key.rpartition(".")[2] == self.name
        return has_name and isinstance(value, Tensor) and value.ndim == self.ndim


NO_GUARD = Guard(name="", ndim=0)  # no tensor has this name


def select_guard(model: nn.Module, state_dict: Mapping[str, Any]) -> Guard:
    """Prefer the scales of norms: they are small, in every block, and never split or quantized."""
    activations = set(find_activation_modules(model))
    paths = {strip_wrapper_names(p) for p, module in model.named_modules() if module in activations}
    guards = {
        Guard(name, value.ndim)
        for key, value in state_dict.items()
        if isinstance(value, Tensor) and value.is_floating_point() and value.ndim
        for path, _, name in [strip_wrapper_names(key).rpartition(".")]
        if path not in paths
    }
    ranked = sorted(guards, key=lambda g: (g.ndim, g.name != "weight", g.name != "bias", g.name))
    return ranked[0] if ranked else NO_GUARD


def add_guard(state_dict: Mapping[str, Any], guard: Guard) -> dict[str, Any]:
    return {k: v.unsqueeze(-1) if guard.matches(k, v) else v for k, v in state_dict.items()}


@contextlib.contextmanager
def guard_state_dicts(model: nn.Module, guard: Guard) -> Iterator[None]:
    """Add `guard` to every state dict that `model` or a submodule returns within the block."""

    def add_axis(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
        if guard.matches(key := prefix + guard.name, state_dict.get(key)):
            offloaded = offloading.read_offloaded_tensor(module, guard.name)
            state_dict[key] = (state_dict[key] if offloaded is None else offloaded).unsqueeze(-1)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_state_dict_post_hook(add_axis))
        yield


def remove_guard(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let a converted `model` load guarded weights, as a `load_state_dict` pre-hook."""
    for name, tensor in _iterate_tensors(model, recurse=True):
        stored_shape = getattr(state_dict.get(prefix + name), "shape", None)
        if stored_shape == (*tensor.shape, 1):
            state_dict[prefix + name] = state_dict[prefix + name].squeeze(-1)
        elif stored_shape == EMPTY_GUARD_SHAPE != tensor.shape:
            del state_dict[prefix + name]


@contextlib.contextmanager
def accept_guard(guard: Guard) -> Iterator[Callable[[nn.Module], None]]:
    """Yield a function that makes an unconverted model load guarded weights within the block.

    transformers and diffusers bypass `load_state_dict`, so no hook can edit the weights. Instead,
    the model's own tensors get the extra axis. The model may still be under construction.
    """
    guarded_modules: set[nn.Module] = set()

    def add_axes(model: nn.Module, *_: Any) -> None:
        matches = {
            module: tensor
            for module in model.modules()
            for name, tensor in _iterate_tensors(module, recurse=False)
            if guard.matches(name, tensor)
        }
        guarded_modules.update(matches)
        for tensor in set(matches.values()):
            tensor.data = tensor.data.unsqueeze(-1)

    def prepare_model(model: nn.Module) -> None:
        # A loader calls one of these methods after construction, before it reads any tensor.
        hooks.enter_context(model.register_state_dict_pre_hook(add_axes))
        hooks.enter_context(model.register_load_state_dict_pre_hook(add_axes))

    with contextlib.ExitStack() as hooks:
        yield prepare_model
    for module in guarded_modules:
        if (offloaded := offloading.read_offloaded_tensor(module, guard.name)) is not None:
            offloading.write_offloaded_tensor(module, guard.name, offloaded.squeeze(-1))
        tensor = getattr(module, guard.name)
        if tensor.ndim > guard.ndim:  # a tied tensor is visited more than once
            tensor.data = tensor.data.squeeze(-1)


def _iterate_tensors(module: nn.Module, recurse: bool) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters and buffers that have a shape, under each of their names."""
    for get_tensors in (module.named_parameters, module.named_buffers):
        for name, tensor in get_tensors(recurse=recurse, remove_duplicate=False):
            if not nn.parameter.is_lazy(tensor):
                yield name, tensor

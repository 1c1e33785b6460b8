"""Temporarily remove wrapper modules, so that a model has the module paths that files store."""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn

# The names that torch.compile, activation checkpointing and FSDP insert into module paths.
WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def hide_torch_wrappers(model: nn.Module) -> contextlib.AbstractContextManager[nn.Module]:
    """Yield `model` without the wrappers of `WRAPPER_NAMES`, in it or around it."""
    return hide_wrappers(_unwrap_torch_wrappers(model), _unwrap_torch_wrappers)


@contextlib.contextmanager
def hide_wrappers(
    model: nn.Module, unwrap: Callable[[nn.Module], nn.Module]
) -> Iterator[nn.Module]:
    """Yield `model`, with each of its submodules replaced by `unwrap(submodule)`."""
    swaps = []

    def unwrap_children(parent: nn.Module) -> None:
        for name, child in parent._modules.items():
            if child is not None:
                if (layer := unwrap(child)) is not child:
                    swaps.append((parent, name, child, layer))
                    parent._modules[name] = layer
                unwrap_children(layer)

    try:
        unwrap_children(model)
        yield model
    finally:
        for parent, name, child, layer in swaps:
            if parent._modules[name] is layer:  # otherwise the block has replaced it
                parent._modules[name] = child


def _unwrap_torch_wrappers(module: nn.Module) -> nn.Module:
    while names := WRAPPER_NAMES.intersection(module._modules):
        module = module.get_submodule(names.pop())
    return module

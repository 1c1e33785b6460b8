"""Let Opacus compute per-sample gradients of piecewise activations. Importing this applies it.

Opacus differentiates an unknown layer through a copy on the meta device, so it rejects a layer that
has, or contains a layer with, a buffer. Its concern is state that depends on private data, such as
running statistics. A piecewise activation's buffers are constants that no forward pass changes.
Registering a gradient sampler would not cover the activations inside such a copy, as in a ViT.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Self

from opacus.grad_sample.grad_sample_module import GradSampleHooks
from torch import Tensor, nn

from adactflow.activations.piecewise import Piecewise

_validate = GradSampleHooks.validate.__func__
_add_hooks = GradSampleHooks.add_hooks


class _UnlistedBuffers(dict[str, Tensor | None]):
    """An empty dict that looks names up in `buffers`, even from a deep copy of its module."""

    def __init__(self, buffers: dict[str, Tensor | None]) -> None:
        self.buffers = buffers

    def __contains__(self, name: object) -> bool:
        return name in self.buffers

    def __missing__(self, name: str) -> Tensor | None:
        return self.buffers[name]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


@contextlib.contextmanager
def _unlist_buffers(model: nn.Module) -> Iterator[None]:
    buffers = {
        module: module._buffers for module in model.modules() if isinstance(module, Piecewise)
    }
    for activation in buffers:
        activation._buffers = _UnlistedBuffers(activation._buffers)
    try:
        yield
    finally:
        for activation, original_buffers in buffers.items():
            activation._buffers = original_buffers


@functools.wraps(_validate)
def _validate_without_buffers(cls: Any, /, module: nn.Module, **options: Any) -> Any:
    with _unlist_buffers(module):
        return _validate(cls, module, **options)


@functools.wraps(_add_hooks)
def _add_hooks_without_buffers(self: Any, **options: Any) -> None:
    with _unlist_buffers(self._module):
        _add_hooks(self, **options)


GradSampleHooks.validate = classmethod(_validate_without_buffers)
GradSampleHooks.add_hooks = _add_hooks_without_buffers

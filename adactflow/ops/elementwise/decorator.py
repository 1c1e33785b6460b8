"""Choose between an activation's formula and its compiled kernels, for each call."""

import functools
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from adactflow.errors import UsageError
from adactflow.ops.backends import has_kernels
from adactflow.ops.torch_internals import get_execution_mode

# A smaller input gains less than a millisecond per call, which rarely repays the compilation. The
# choice must not depend on earlier calls, or a resumed run would round differently.
MIN_COMPILED_SIZE = 2**15
DECORATOR_MARKER_ATTRIBUTE = "_adactflow_compiled"


def compile_elementwise[Forward: Callable[..., Tensor]](forward: Forward) -> Forward:
    """Decorate the `forward` method of an activation, to compile it and its gradients.

    Values and gradients equal those of the formula up to rounding. The backward pass saves only
    the input and the parameters. The first input with at least 32,768 elements starts the
    compilation. Smaller inputs, tracers and `torch.func` run the formula unchanged.

    Args:
        forward: A method that returns one tensor. It must not modify its input or its module's
            tensors, draw random numbers, or branch on the values of a tensor.

    Returns:
        A method with the same signature.

    Example:
        >>> class Snake(torch.nn.Module):
        ...     @adactflow.compile_elementwise
        ...     def forward(self, x):
        ...         return x + x.sin().square()
        >>> y = Snake()(torch.randn(32, 8))
    """
    if isinstance(forward, type):
        raise UsageError(f"Decorate {forward.__name__}.forward, not the class.")

    @functools.wraps(forward)
    def dispatch_forward(*args: Any, **kwargs: Any) -> Tensor:
        if get_execution_mode() == "eager" and any(map(_is_large_input, (*args, *kwargs.values()))):
            return _get_compiled_forward(forward)(*args, **kwargs)
        return forward(*args, **kwargs)

    setattr(dispatch_forward, DECORATOR_MARKER_ATTRIBUTE, True)
    return cast(Forward, dispatch_forward)


def has_compiled_forward(module: nn.Module) -> bool:
    return hasattr(module.forward, DECORATOR_MARKER_ATTRIBUTE)


def _is_large_input(x: object) -> bool:
    return (
        type(x) is Tensor and x.numel() >= MIN_COMPILED_SIZE and has_kernels(x) and not x.is_nested
    )


@functools.cache
def _get_compiled_forward(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from adactflow.ops.elementwise import compiler  # Importing Inductor takes seconds.

    return compiler.compile_forward(forward)

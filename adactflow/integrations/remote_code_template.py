"""A transformers model with learned piecewise-polynomial activations, written by adactflow.

It needs only torch and transformers. Load it with an Auto class and `trust_remote_code=True`.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

# The weights are in a file that the unmodified architecture does not find. It would ignore the
# learned activations without an error.
WEIGHTS_VARIANT = "trust_remote_code"


class WeightsVariantMixin:
    """Makes `WEIGHTS_VARIANT` the default for loading and saving."""

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        parent: Any = super()
        return parent.from_pretrained(*args, **{"variant": WEIGHTS_VARIANT, **kwargs})

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        parent: Any = super()
        return parent.save_pretrained(*args, **{"variant": WEIGHTS_VARIANT, **kwargs})


class Curve(nn.Module):
    """Applies one piecewise polynomial to each channel, and adds `base` of the input.

    The buffers hold the bits of float32 values as int32, so that casting the model to half
    precision does not round them.
    """

    knots: Tensor
    coefficients: Tensor

    def __init__(
        self, shape: tuple[int, int, int], channel_dim: int, base: Callable[[Tensor], Tensor] | None
    ) -> None:
        super().__init__()
        channel_count, piece_count, _ = shape
        self.channel_dim = channel_dim if channel_count > 1 else 0
        self.base = base
        self.register_buffer("knots", torch.zeros(channel_count, piece_count, dtype=torch.int32))
        self.register_buffer("coefficients", torch.zeros(shape, dtype=torch.int32))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = *args, *kwargs.values()
        z = x.to(torch.promote_types(x.dtype, torch.float32))
        knots, coefficients = (t.view(torch.float32).to(z) for t in (self.knots, self.coefficients))
        channels_first = z.movedim(self.channel_dim, 0)
        rows = channels_first.reshape(len(knots), -1).contiguous()
        pieces = torch.searchsorted(knots[:, 1:].contiguous(), rows, right=True)
        offsets = rows - knots.gather(1, pieces)
        y = torch.zeros_like(rows)
        for term in reversed(coefficients.unbind(2)):
            y = y * offsets + term.gather(1, pieces)
        y = torch.empty_like(z).copy_(y.view(channels_first.shape).movedim(0, self.channel_dim))
        return (y if self.base is None else y + self.base(z)).to(x.dtype)


class Function(nn.Module):
    """Calls `function` with the input, followed by `args` and `kwargs`."""

    def __init__(self, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.function, self.args, self.kwargs = function, args, kwargs

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return self.function(*args, *kwargs.values(), *self.args, **self.kwargs)


class InPlace(nn.Module):
    """Writes the output of `activation` into its input."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return x.copy_(self.activation(x.clone()))


class Runtime:
    """The functions that edited methods call."""

    @staticmethod
    def select_activation(activations: nn.ModuleList, index: int) -> nn.Module:
        return activations[index]

    @staticmethod
    def add_fallback(activation: Any) -> Any:
        """Use the original function where the input has another width than the curves."""
        if "fallback" not in vars(activation):
            return activation
        channel_count, channel_dim, original = activation.fallback

        def call_with_fallback(x: Tensor) -> Tensor:
            is_match = x.ndim > max(channel_dim, 0) and x.shape[channel_dim] == channel_count
            return activation(x) if is_match else original(x)

        return call_with_fallback

    @staticmethod
    def follow_arguments(activation: Any, _: Any, values: Any, converted_values: Any) -> Any:
        if values != converted_values:
            raise ValueError(f"The activation was learned for {converted_values}, not {values}.")
        return activation

    @staticmethod
    def enumerate_layers(layers: Iterable[Any], *_: Any) -> Iterable[tuple[int, Any]]:
        return enumerate(layers)

    @staticmethod
    def enumerate_indices(indices: range) -> Iterable[tuple[int, int]]:
        return ((index, index) for index in indices)


def replace_activation(
    model: nn.Module,
    path: str,
    build: Callable[[Any], nn.Module],
    layout: tuple[int, int] | None = None,
) -> None:
    """Set `build(original)` at `path`. `layout` is the channel count and axis that it requires."""
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    original: Any = getattr(parent, name, None)
    activation = build(original)
    if layout is not None:
        vars(activation)["fallback"] = *layout, original
    setattr(parent, name, activation)


def bind_function(edited: Any, original_name: str, variables: Mapping[str, Any]) -> Any:
    """Give `edited` the globals, defaults and decorators of the function `original_name`."""
    decorated = pkgutil.resolve_name(original_name)
    original = inspect.unwrap(decorated)

    def copy_function(function: Any, code: Any, namespace: dict[str, Any], closure: Any) -> Any:
        result = FunctionType(code, namespace, None, function.__defaults__, closure)
        result.__kwdefaults__ = function.__kwdefaults__
        for name in (*functools.WRAPPER_ASSIGNMENTS, "__dict__"):
            setattr(result, name, getattr(function, name))
        return result

    def rebuild(function: Any) -> Any:
        if function is original:
            return copy_function(original, edited.__code__, original.__globals__ | variables, None)
        inner_cell = CellType(rebuild(function.__wrapped__))
        closure = tuple(
            inner_cell if cell.cell_contents is function.__wrapped__ else cell
            for cell in function.__closure__
        )
        return copy_function(function, function.__code__, function.__globals__, closure)

    return rebuild(decorated)


def override_methods(module: nn.Module, methods_by_class: Mapping[str, dict[str, Any]]) -> None:
    """Give `module` a class in which each set of methods precedes the class that defined them."""
    original = type(module)
    overrides = {pkgutil.resolve_name(name): methods for name, methods in methods_by_class.items()}
    bases = [
        type(base.__name__, (base,), {"__module__": base.__module__, **overrides[base]})
        for base in original.__mro__[1:]
        if base in overrides
    ]
    namespace = {"__module__": original.__module__, **overrides.get(original, {})}
    module.__class__ = type(original.__name__, (original, *bases), namespace)

"""Recognize fixed activations among a model's modules and functions, by their behavior."""

import functools
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adactflow.activations.fixed_functions import (
    evaluate_function,
    find_function_name,
    is_relu_like,
    is_transformers_xielu,
    make_hookless_function,
)
from adactflow.activations.parameters import find_activation_modules
from adactflow.conversion.analysis.source import get_nonlocal_values, get_referenced_names
from adactflow.modules import iterate_named_tensors

ActivationCategory = Literal["relu_like", "saturating", "other"]

RELU_LIKE_OPERATORS = {"gelu", "gelu_tanh", "hardswish", "leaky_relu", "relu", "relu6", "silu"}
SATURATING_OPERATORS = {"hardsigmoid", "hardtanh", "sigmoid", "softsign", "tanh"}
# Like the ReLU-like operators, these are used only as the activations of hidden layers.
ELU_LIKE_OPERATORS = {"celu", "elu", "mish", "rrelu", "selu"}
OPERATORS = RELU_LIKE_OPERATORS | SATURATING_OPERATORS | ELU_LIKE_OPERATORS | {"prelu", "softplus"}
FUNCTION_NAMES = OPERATORS | {f"{name}_" for name in OPERATORS}
CLASS_NAMES = {name for name in dir(nn) if name.lower() in {o.replace("_", "") for o in OPERATORS}}
# This holds ids, because a candidate for the lookup may be unhashable.
TORCH_FUNCTION_IDS = {
    id(getattr(namespace, name))
    for namespace in (torch, F, Tensor)
    for name in FUNCTION_NAMES
    if hasattr(namespace, name)
}
# Marks a module whose activations are neither converted nor reported, such as a loss network.
EXCLUDED_ATTRIBUTE = "_adactflow_excluded"


class ActivationAttribute(NamedTuple):
    """An attribute of `parent` that holds a fixed activation, as a module or a function."""

    parent: nn.Module
    name: str
    activation: Any


def find_activation_attributes(model: nn.Module) -> dict[str, ActivationAttribute]:
    """Return the fixed activations of `model` by path, except those inside another activation."""
    attributes = {}
    for path, parent in get_convertible_modules(model).items():
        for name, value in (vars(parent) | parent._modules).items():
            if is_activation(value):
                attributes[join_path(path, name)] = ActivationAttribute(parent, name, value)
    modules = {a.activation for a in attributes.values() if isinstance(a.activation, nn.Module)}
    return {path: a for path, a in attributes.items() if a.parent not in modules}


def get_convertible_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules of `model` by path, outside learnable activations and excluded modules."""
    roots = [m for m in find_activation_modules(model) if list(iterate_named_tensors(m))]
    roots += [module for module in model.modules() if EXCLUDED_ATTRIBUTE in vars(module)]
    excluded = {submodule for module in roots for submodule in module.modules()}
    return {path: module for path, module in model.named_modules() if module not in excluded}


def set_activation(parent: nn.Module, name: str, activation: Any) -> None:
    """Set an attribute of `parent`, which may change between a module and a function."""
    if not isinstance(activation, nn.Module):
        parent._modules.pop(name, None)
    setattr(parent, name, activation)


def join_path(*components: str) -> str:
    """Join module paths with dots. The path of the root module is empty."""
    return ".".join(filter(None, components))


def is_unquantized_float(tensor: Tensor) -> bool:
    """Return whether a learnable activation can use the dtype of `tensor`."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def is_torch_activation(candidate: Any) -> bool:
    """Return whether `candidate` is a PyTorch function such as `F.relu` or `torch.tanh_`."""
    return id(candidate) in TORCH_FUNCTION_IDS


def is_activation(candidate: Any) -> bool:
    """Return whether `candidate` computes a fixed, elementwise, nonlinear function."""
    if is_transformers_xielu(candidate):
        return not candidate.alpha_p.is_meta
    if not _is_safe_to_call(candidate):
        return False
    x = torch.linspace(-8, 8, 120, dtype=torch.float32, device="cpu")
    # An elementwise function gives the same values on a shuffled subset of another shape.
    subset = torch.arange(24, device="cpu") * 49 % 120
    try:
        function = make_hookless_function(candidate)
        y = evaluate_function(function, x.view(2, 3, 4, 5)).view(120)
        y_subset = evaluate_function(function, x[subset].view(1, 2, 3, 4)).view(24)
        with torch.random.fork_rng([]):
            function = make_hookless_function(candidate, training=True)
            y_training = evaluate_function(function, x.view(2, 3, 4, 5))
    except Exception:  # the candidate is user code, which may need other arguments or shapes
        return False
    # A candidate that differs in training may contain dropout, which conversion must keep.
    if not (isinstance(candidate, nn.RReLU) or torch.allclose(y_training.view(120), y)):
        return False
    is_nonlinear = bool(y.diff(n=2).abs().max() > 1e-3)
    return is_nonlinear and torch.allclose(y[subset], y_subset, rtol=1e-5, atol=1e-6)


def _is_safe_to_call(candidate: Any) -> bool:
    """Return whether `candidate` is stateless and resembles an activation."""
    if isinstance(candidate, nn.Module):
        return not (candidate._modules or list(iterate_named_tensors(candidate)))
    if isinstance(candidate, functools.partial):
        has_state = _has_state(*candidate.args, *candidate.keywords.values())
        return not has_state and _is_safe_to_call(candidate.func)
    if isinstance(candidate, FunctionType) and not is_torch_activation(candidate):
        defaults = candidate.__defaults__ or ()
        return (
            candidate.__code__.co_argcount - len(defaults) == 1
            and not get_referenced_names(candidate).isdisjoint(FUNCTION_NAMES | {"erf"})
            and not _has_state(*defaults, *get_nonlocal_values(candidate).values())
        )
    return is_torch_activation(candidate)


def _has_state(*values: Any) -> bool:
    return any(isinstance(value, nn.Module | Tensor) for value in values)


def classify_activation(activation: Any) -> ActivationCategory:
    function = make_hookless_function(activation)
    if find_function_name(function) in RELU_LIKE_OPERATORS or is_relu_like(function):
        return "relu_like"
    extremes = torch.tensor([-50.0, 50.0], dtype=torch.float32, device="cpu")
    return "saturating" if evaluate_function(function, extremes).abs().max() <= 1 else "other"


def classify_operator(name: str) -> ActivationCategory:
    if name in RELU_LIKE_OPERATORS:
        return "relu_like"
    return "saturating" if name in SATURATING_OPERATORS else "other"


def get_label(activation: Any) -> str:
    """Return the name of a function or class, without in-place or dunder underscores."""
    function = getattr(activation, "function", getattr(activation, "func", activation))
    return getattr(function, "__name__", type(function).__name__).strip("_<>")


def get_forward_function(activation: Any) -> Any:
    """Return a function that computes `activation` without running its hooks."""
    return activation.forward if isinstance(activation, nn.Module) else activation

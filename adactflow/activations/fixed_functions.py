"""Fixed activation functions, which initialize a learnable activation or serve as its base."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adactflow.errors import check_choice
from adactflow.modules import get_devices, preserve_training_modes
from adactflow.ops.reference import BASES
from adactflow.plugins.registry import format_target

ActivationFn = Callable[[Tensor], Tensor]


def compute_sin_cos(x: Tensor) -> Tensor:
    """Return sin(x) cos(x), which is close to x near 0 and has a period of pi."""
    return x.sin() * x.cos()


FUNCTIONS_BY_NAME: dict[str, ActivationFn] = {
    "identity": torch.clone,
    "leaky_relu": F.leaky_relu,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "sin_cos": compute_sin_cos,
    "tanh": torch.tanh,
    **BASES,
}


def resolve_function(argument: str, value: str | ActivationFn) -> ActivationFn:
    """Return `value` if it is callable, or else the function that it names."""
    if callable(value):
        return value
    check_choice(argument, value, FUNCTIONS_BY_NAME)
    return FUNCTIONS_BY_NAME[value]


def evaluate_function(activation_fn: ActivationFn, points: Tensor) -> Tensor:
    """Evaluate `activation_fn` on a copy of `points`, since it may modify its input in place."""
    values = activation_fn(_move_to_device(points.clone(), activation_fn))
    return torch.as_tensor(values, device=points.device).detach().to(points)


def make_hookless_function(activation_fn: ActivationFn, training: bool = False) -> ActivationFn:
    """Wrap a module so that calls use the mode `training` and bypass the module's hooks."""
    if not isinstance(activation_fn, nn.Module):
        return activation_fn

    def evaluate_without_hooks(x: Tensor) -> Tensor:
        with preserve_training_modes(activation_fn):
            return activation_fn.train(training).forward(_move_to_device(x, activation_fn))

    return evaluate_without_hooks


def is_same_function(first: ActivationFn, second: ActivationFn) -> bool:
    points = _make_test_points()
    actual, expected = evaluate_function(first, points), evaluate_function(second, points)
    return torch.allclose(actual, expected, rtol=1e-6, atol=2e-6)


def find_function_name(activation_fn: ActivationFn) -> str | None:
    """Return the name of the function in `FUNCTIONS_BY_NAME` that equals `activation_fn`."""
    names = (name for name, fn in FUNCTIONS_BY_NAME.items() if is_same_function(activation_fn, fn))
    return next(names, None)


def is_transformers_xielu(candidate: object) -> bool:
    """Return whether `candidate` is the only activation with parameters that `convert` replaces."""
    return format_target(type(candidate)) == "transformers.activations:XIELUActivation"


def describe_function(activation_fn: ActivationFn) -> str:
    """Return text that is equal for equal functions: a name, or else a few values."""
    if is_transformers_xielu(activation_fn):  # Its values change during training.
        return "xielu"
    activation_fn = make_hookless_function(activation_fn)
    points = torch.tensor([-3, -1, 0.5, 2, 12], dtype=torch.float64, device="cpu")
    try:
        values = evaluate_function(activation_fn, points) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        pairs = zip(points.tolist(), values.tolist(), strict=True)
        return find_function_name(activation_fn) or ", ".join(f"f({x:g})={y:.5g}" for x, y in pairs)
    except Exception:  # User code with weights, or with other arguments, can raise any exception.
        return "another function"


def is_relu_like(activation_fn: ActivationFn) -> bool:
    """Return whether `activation_fn` is two lines of different slope that meet at the origin."""
    points = _make_test_points()
    left_value, right_value = evaluate_function(activation_fn, points.new_tensor([-1.0, 1.0]))
    lines = torch.where(points < 0, -left_value * points, right_value * points)
    has_kink = bool(right_value != -left_value)
    return has_kink and torch.allclose(evaluate_function(activation_fn, points), lines)


def _move_to_device(x: Tensor, activation_fn: ActivationFn) -> Tensor:
    """Return `x` on the device of the tensors of `activation_fn`, if it has any."""
    devices = get_devices(activation_fn) if isinstance(activation_fn, nn.Module) else None
    return x.to(devices.pop()) if devices else x


def _make_test_points() -> Tensor:
    """Return points in about [-74, 74] that are densest near 0."""
    return torch.linspace(-5, 5, 101, dtype=torch.float32, device="cpu").sinh()

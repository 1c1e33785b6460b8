"""Conformance checks for the test suite of an activation plugin."""

import copy
import math
import pickle
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.testing import assert_close

from adactflow.conversion.replacement import build_activation
from adactflow.modules import get_trainable_parameters
from adactflow.ops.backends import FALLBACK_MESSAGE
from adactflow.ops.elementwise.decorator import MIN_COMPILED_SIZE, has_compiled_forward
from adactflow.plugins import protocols, registry

CHANNEL_COUNT = 4
# Output shapes, each with its channel axis.
TABULAR_LAYOUT = ((6, CHANNEL_COUNT), 1)
IMAGE_LAYOUT = ((2, CHANNEL_COUNT, 3, 5), 1)
SEQUENCE_LAYOUT = ((2, 3, CHANNEL_COUNT), -1)
# The error that compiled kernels may have in float32, relative to the largest expected value.
KERNEL_TOLERANCE = 1e-4

CaseFactory = Callable[[tuple[int, ...], int], tuple[nn.Module, Tensor]]


def check_activation(
    activation: str | protocols.PluginFactory, /, device: str = "cpu", **arguments: Any
) -> None:
    """Check an activation's shapes, dtypes, gradients, serialization and compilation.

    If it uses `compile_elementwise`, its kernels are compiled and compared with its formula.

    Args:
        activation: The name of an installed plugin, or a module factory.
        device: The device on which to run the checks.
        **arguments: Keyword arguments for the factory.

    Raises:
        AssertionError: A check failed. The message names the first failure.

    Example:
        >>> check_activation("prelu", slope=0.1)
    """
    if isinstance(activation, str):
        activation = registry.load_plugin("activation", activation)

    def make_case(output_shape: tuple[int, ...], channel_dim: int) -> tuple[nn.Module, Tensor]:
        """Return a module and an input. Bugs often cancel at the initial values, so add noise."""
        module = build_activation(activation, CHANNEL_COUNT, channel_dim, arguments)
        module.to(device).eval()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        widening = max(protocols.get_widening_factor(layer) or 1 for layer in module.modules())
        x = torch.randn(output_shape, device=device).repeat_interleave(widening, channel_dim)
        return module, x.normal_()

    checks = {
        "shapes": _check_shapes,
        "dtypes": _check_dtypes,
        "gradients": _check_gradients,
        "saving": _check_saving,
        "compilation": _check_compilation,
        "compile_elementwise": _check_elementwise_kernels,
    }
    with torch.random.fork_rng([device] if device.startswith("cuda") else []):
        torch.manual_seed(0)
        for name, check in checks.items():
            try:
                check(make_case)
            except Exception as error:  # Any exception from the plugin fails the check.
                raise AssertionError(f"The {name} check failed: {error}") from error


def _check_shapes(make_case: CaseFactory) -> None:
    for shape, channel_dim in (TABULAR_LAYOUT, IMAGE_LAYOUT, SEQUENCE_LAYOUT):
        module, x = make_case(shape, channel_dim)
        y = module(x.clone())
        assert y.shape == shape, f"expected an output of shape {shape}, got {tuple(y.shape)}"
        assert y.isfinite().all(), "the output is not finite"
        assert_close(module(x[:1].clone()), y[:1], msg="a row's output depends on other rows")
        assert_close(module(x.mT.contiguous().mT), y, msg="the output depends on the strides")


def _check_dtypes(make_case: CaseFactory) -> None:
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        module, x = make_case(*IMAGE_LAYOUT)
        if dtype != torch.float64:
            with torch.autocast(x.device.type, dtype):
                y = module(x.to(dtype))
            assert y.dtype == dtype, f"under autocast to {dtype}, the output is {y.dtype}"
        y = module.to(dtype)(x.to(dtype))
        assert y.dtype == dtype, f"after .to({dtype}), the output is {y.dtype}"


def _check_gradients(make_case: CaseFactory) -> None:
    module, x = make_case(*TABULAR_LAYOUT)
    parameters = get_trainable_parameters(module.double())

    def call_with_parameters(x: Tensor, *values: Tensor) -> Tensor:
        named_values = dict(zip(parameters, values, strict=True))
        return torch.func.functional_call(module, named_values, x.clone())

    inputs = x.double().requires_grad_(), *parameters.values()
    torch.autograd.gradcheck(call_with_parameters, inputs, nondet_tol=1e-10)
    torch.autograd.gradgradcheck(call_with_parameters, inputs, nondet_tol=1e-10)


def _check_saving(make_case: CaseFactory) -> None:
    module, x = make_case(*IMAGE_LAYOUT)
    reloaded, _ = make_case(*IMAGE_LAYOUT)
    reloaded.load_state_dict(module.state_dict())
    copies = {
        "deepcopy": copy.deepcopy(module),
        "pickle": pickle.loads(pickle.dumps(module)),
        "load_state_dict": reloaded,
    }
    for method, module_copy in copies.items():
        assert module_copy(x.clone()).equal(module(x.clone())), f"{method} changes the output"


def _check_compilation(make_case: CaseFactory) -> None:
    module, x = make_case(*IMAGE_LAYOUT)
    expected = _compute_output_and_gradients(module, x)
    torch.compiler.reset()  # Earlier checks may have reached Dynamo's recompilation limit.
    # A plugin can break only the tracing, and this backend needs no C++ compiler.
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_close(_compute_output_and_gradients(cast(nn.Module, compiled), x), expected)
    exported = torch.export.export(module, (x,)).module()
    assert_close(exported(x.clone()), module(x.clone()))


def _check_elementwise_kernels(make_case: CaseFactory) -> None:
    (_, *sample_shape), channel_dim = IMAGE_LAYOUT
    batch_size = math.ceil(MIN_COMPILED_SIZE / math.prod(sample_shape))
    module, x = make_case((batch_size, *sample_shape), channel_dim)
    if not any(map(has_compiled_forward, module.modules())):
        return
    with torch.compiler.set_stance("force_eager"):
        expected_results = _compute_output_and_gradients(module, x)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", FALLBACK_MESSAGE)
        results = _compute_output_and_gradients(module, x)
    for actual, expected in zip(results, expected_results, strict=True):
        assert_close(actual, expected, rtol=0, atol=KERNEL_TOLERANCE * expected.abs().max().item())


def _compute_output_and_gradients(module: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    x = x.detach().requires_grad_()
    y = module(x.clone())
    # Unequal weights reveal a gradient that is paired with the wrong element.
    grad_y = torch.linspace(1, 2, y.numel(), device=y.device).view(y.shape)
    return y, *torch.autograd.grad(y, [x, *get_trainable_parameters(module).values()], grad_y)

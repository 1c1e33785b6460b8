"""The behaviour that every `Piecewise` activation must have."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from adactflow import APL, PLU, SAAF, AdAct, PReLU, UsageError, calibrate
from adactflow.plugins import registry
from adactflow.testing import check_activation
from tests.helpers import has_state_dict, perturb_parameters

FACTORIES = {
    "adact": AdAct,
    "adact-clamped": functools.partial(AdAct, hinges=7, init="tanh", tails="clamp"),
    "adact-on-gelu": functools.partial(AdAct, base="gelu"),
    "saaf": SAAF,
    "apl": APL,
    "plu": PLU,
    "prelu": PReLU,
}
BUILT_IN_NAMES = [
    entry.name
    for entry in registry.list_entry_points("activation")
    if registry.get_package_name(entry) == "adactflow"
    and entry.name != "reuse"  # it needs a source
]


@pytest.fixture(params=FACTORIES)
def factory(request):
    return FACTORIES[request.param]


@pytest.fixture
def activation(factory, device):
    return perturb_parameters(factory(4), 0.1).to(device)


def compute_float64_reference(activation, x):
    """Evaluate under `vmap`, where the operator uses its reference implementation."""
    return torch.func.vmap(copy.deepcopy(activation).double())(x.double()[None])[0]


@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_built_in_activation_passes_check_activation(name, request):
    # The check compiles a kernel for each dtype and layout, so only AdAct runs it on the kernels.
    if name != "adact":
        request.getfixturevalue("reference_operator")
    check_activation(name)  # It raises AssertionError if a check fails.


def test_inputs_far_outside_knots_match_reference(activation, device):
    x = torch.tensor([[-100.0], [100.0]], device=device).repeat(1, 4).requires_grad_()
    y = activation(x)
    assert_close(y.double(), compute_float64_reference(activation, x), rtol=1e-5, atol=1e-4)
    gradients = torch.autograd.grad(y.sum(), [x, *activation.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_float16_parameter_gradients_do_not_overflow(activation, device):
    # The sums for the parameter gradients far exceed 65,504, the float16 maximum.
    x = (torch.randn(4096, 4, device=device) * 2000).half()
    y = activation(x)
    assert_close(y.double(), compute_float64_reference(activation, x), rtol=2**-10, atol=1e-3)
    y.backward(torch.full_like(y, 100))
    assert all(parameter.grad.isfinite().all() for parameter in activation.parameters())


def test_autocast_preserves_input_dtype(activation, device):
    x = torch.randn(8, 4, device=device)
    with torch.autocast(device, torch.float16):
        assert activation(x.half()).dtype == torch.float16
        y = activation(x)
    assert torch.equal(y, activation(x))


def test_half_keeps_parameters_and_buffers_in_float32(activation, device):
    expected = copy.deepcopy(activation.state_dict())
    assert activation.half()(torch.randn(8, 4, device=device).half()).dtype == torch.float16
    assert_close(activation.to(torch.bfloat16).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("activation_class", [AdAct, PLU, SAAF])
def test_default_dtype_of_bfloat16_builds_float32_activation(activation_class):
    expected = activation_class(4).state_dict()
    torch.set_default_dtype(torch.bfloat16)
    try:
        actual = activation_class(4).state_dict()
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(actual, expected, rtol=0, atol=0)


def test_assigning_bfloat16_state_dict_keeps_float32():
    activation = AdAct(4)
    activation.load_state_dict({"offset": torch.ones(4, 9).bfloat16()}, strict=False, assign=True)
    assert_close(activation.offset.data, torch.ones(4, 9))


def test_channels_last_strides_and_nan_are_preserved(activation, device):
    x = torch.randn(2, 4, 3, 3, device=device).contiguous(memory_format=torch.channels_last)
    x[1, 2, 0, 1] = math.nan
    y = activation(x)
    assert y.stride() == x.stride()
    assert torch.equal(y.isnan(), x.isnan())
    expected = compute_float64_reference(activation, x)
    assert_close(y.double(), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


def test_calibration_on_nan_raises_and_changes_nothing(activation, device):
    model = nn.Sequential(AdAct(4), nn.BatchNorm1d(4), activation).to(device)
    finite_batch, nan_batch = torch.randn(2, 16, 4)
    nan_batch[3, 1] = math.nan
    for module in (model, activation):
        original_state = copy.deepcopy(module.state_dict())
        with pytest.raises(UsageError, match="NaN or infinity, so nothing was calibrated"):
            calibrate(module, [finite_batch, nan_batch])
        assert has_state_dict(module, original_state)


def test_state_dict_includes_calibrated_knots(reference_operator, factory):
    source, destination = factory(4), factory(4)
    x = torch.randn(200, 4)
    calibrate(source, x * 10 + 3)
    calibrate(destination, x / 10)
    destination.load_state_dict(perturb_parameters(source).state_dict())
    assert torch.equal(destination(x * 10), source(x * 10))


def test_state_dict_with_other_arguments_is_rejected():
    message = "tails is 'clamp' in the state dict and 'linear' in the model"
    with pytest.raises(RuntimeError, match=message):
        AdAct(4).load_state_dict(AdAct(4, tails="clamp").state_dict(), strict=False)


@pytest.mark.parametrize(
    ("activation_type", "size_argument"), [(AdAct, "hinges"), (APL, "hinges"), (SAAF, "segments")]
)
def test_memory_per_input_is_independent_of_knot_count(activation_type, size_argument):
    x = torch.randn(2**17, 4, requires_grad=True)

    def measure_allocated_bytes(activation):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            torch.autograd.grad(activation(x), [x, *activation.parameters()], x)
        return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())

    default_bytes = measure_allocated_bytes(activation_type(4))
    large_bytes = measure_allocated_bytes(activation_type(4, **{size_argument: 68}))
    assert 2 * x.nbytes <= default_bytes < large_bytes < 2.25 * x.nbytes


def test_gradient_penalty_matches_finite_differences(activation, device):
    activation = activation.double()
    x = torch.randn(30, 4, dtype=torch.float64, device=device)

    def compute_gradient_penalty():
        inputs = x.clone().requires_grad_()
        (slopes,) = torch.autograd.grad(activation(inputs).sum(), inputs, create_graph=True)
        return slopes.square().sum()

    compute_gradient_penalty().backward()
    step = 1e-7
    for parameter in activation.parameters():
        direction = torch.randn_like(parameter)
        parameter.data += step * direction
        upper_value = compute_gradient_penalty().item()
        parameter.data -= 2 * step * direction
        lower_value = compute_gradient_penalty().item()
        parameter.data += step * direction
        expected = (upper_value - lower_value) / (2 * step)
        derivative = (parameter.grad * direction).sum().item()
        assert derivative == pytest.approx(expected, rel=1e-5, abs=1e-5)


def test_weight_decay_restores_initial_curve(factory):
    activation = perturb_parameters(factory(4))
    x = torch.randn(50, 4) * 2
    optimizer = torch.optim.AdamW(activation.parameters(), lr=0.5, weight_decay=1.0)
    for _ in range(40):
        (activation(x) * 0).sum().backward()
        optimizer.step()
    assert_close(activation(x), factory(4)(x))
    assert activation(x).std() > 0.3


def test_lipschitz_equals_maximum_slope(reference_operator, factory):
    activation = perturb_parameters(factory(4).double())
    points = torch.linspace(-12, 12, 48001, dtype=torch.float64)
    max_slopes = (activation.curves(points).diff() / points.diff()).abs().amax(1)
    assert_close(activation.lipschitz(), max_slopes, rtol=5e-3, atol=0)


def test_smoothness_penalty_decreases_under_gradient_descent(factory):
    activation = perturb_parameters(factory(4))
    optimizer = torch.optim.Adam(activation.parameters(), 0.01)
    initial_penalty = activation.smoothness_penalty().item()
    for _ in range(30):
        optimizer.zero_grad()
        activation.smoothness_penalty().backward()
        optimizer.step()
    assert 0 <= activation.smoothness_penalty().item() < 0.9 * initial_penalty


def test_smoothness_penalty_equals_integral_of_squared_curvature():
    # The hinges lie on a parabola with f'' = 2. The integral covers [-4, 4], except for the outer
    # halves of the two end segments.
    parabola = AdAct(3, 17, torch.square)
    assert parabola.smoothness_penalty().item() == pytest.approx(4 * 7.5)
    assert AdAct(3, init="identity").smoothness_penalty().item() == 0
    saaf = perturb_parameters(SAAF(3))
    assert_close(saaf.smoothness_penalty(), (saaf.w.square() * 0.1).sum(1).mean())


def test_outside_share_counts_inputs_beyond_end_knots():
    x = torch.tensor([[-5.0, 0.0], [4.0, 4.5], [0.0, 9.0], [1.0, 2.0]])
    assert AdAct(2).outside_share(x).item() == 3 / 8
    assert AdAct(2, channel_dim=0).outside_share(x.T).item() == 3 / 8

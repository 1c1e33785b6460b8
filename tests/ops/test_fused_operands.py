"""Compare the operator with a norm, residual and gate with separate PyTorch layers in float64."""

import pytest
import torch
import torch.nn.functional as F

from adactflow.ops import Norm, batch_statistics, piecewise, reference
from adactflow.ops.statistics import compute_statistics
from tests.ops.helpers import (
    IS_INTERPRETED,
    assert_outputs_and_gradients_match,
    assert_within_rounding,
    make_random_tables,
)

pytestmark = [pytest.mark.interpretable, pytest.mark.usefixtures("forbid_reference")]

EPS = 1e-3
# Each value makes the input from a `randn`.
LAYOUTS = {
    "rows": lambda randn: randn(67, 12),
    "few columns": lambda randn: randn(211, 3),
    "planes": lambda randn: randn(2, 3, 8, 16),
    "short planes": lambda randn: randn(7, 3, 7, 7),
    "2x2": lambda randn: randn(9, 5, 2, 2),
    "one channel": lambda randn: randn(5, 1, 37),
    "strided": lambda randn: randn(4, 6, 90)[:, ::2, 1:],
}


def run_fused_and_unfused(
    x, from_batch=True, piece_count=4, base=None, operand_names=("residual",), is_shared=False
):
    """Return the (actual, expected) pairs of the output and of each gradient."""
    channel_count = x.shape[1]
    dtype = reference.get_compute_dtype(x)
    curve_count = 1 if is_shared else channel_count
    knots, values = make_random_tables(curve_count, piece_count, "knot_values", dtype, x.device)
    knots = knots.detach()
    weight, bias = torch.randn(2, channel_count, dtype=dtype, device=x.device)
    weight[:3] = torch.tensor([-1.5, 0.0, 1.0])[:channel_count]
    leaves = {"x": x, "values": values, "weight": weight, "bias": bias}
    leaves |= {name: torch.randn(x.shape, device=x.device).to(x.dtype) for name in operand_names}
    mean, variance = batch_statistics(x)
    grad_y = torch.randn_like(x)

    inputs = {name: tensor.detach().requires_grad_() for name, tensor in leaves.items()}
    norm = Norm(mean, variance, inputs["weight"], inputs["bias"], EPS, from_batch)
    operands = {name: inputs[name] for name in operand_names}
    y = piecewise(inputs["x"], knots, inputs["values"], 1, base, norm, **operands)
    actual = y, *torch.autograd.grad(y, list(inputs.values()), grad_y)

    inputs = {name: tensor.detach().double().requires_grad_() for name, tensor in leaves.items()}
    running = (None, None) if from_batch else (mean.double(), variance.double())
    z = F.batch_norm(inputs["x"], *running, inputs["weight"], inputs["bias"], from_batch, eps=EPS)
    z = z + inputs.get("residual", 0)
    channel_dim = 1 if curve_count > 1 else -1
    y = reference.evaluate_curve(z, knots.double(), inputs["values"], channel_dim, base)
    y = y * inputs.get("gate", 1)
    expected = y, *torch.autograd.grad(y, list(inputs.values()), grad_y.double())
    return list(zip(actual, expected, strict=True))


def assert_fused_matches_unfused(x, **options):
    for actual, expected in run_fused_and_unfused(x, **options):
        assert_within_rounding(actual, expected)


@pytest.mark.parametrize(
    ("layout", "from_batch"),
    [(layout, True) for layout in LAYOUTS] + [("rows", False), ("short planes", False)],
)
def test_norm_and_residual_match_unfused_layers(device, layout, from_batch):
    x = LAYOUTS[layout](lambda *shape: torch.randn(*shape, device=device) * 2 + 1)
    assert_fused_matches_unfused(x, from_batch=from_batch)


@pytest.mark.parametrize("is_shared", [True, False])
def test_norm_without_residual_matches_unfused_layers(device, is_shared):
    x = torch.randn(70, 4, device=device)
    assert_fused_matches_unfused(x, operand_names=(), is_shared=is_shared)


def test_all_operands_with_base_and_many_pieces_match_unfused_layers(device):
    x = torch.randn(170, 4, device=device)
    assert_fused_matches_unfused(x, piece_count=50, base="silu", operand_names=("residual", "gate"))


def test_float64_norm_matches_unfused_layers(device):
    assert_fused_matches_unfused(torch.randn(70, 4, dtype=torch.float64, device=device))


def test_half_precision_norm_is_within_one_ulp(device):
    dtype = torch.float16 if IS_INTERPRETED else torch.bfloat16
    for actual, expected in run_fused_and_unfused(torch.randn(70, 4, device=device).to(dtype)):
        # The gradient of x is rounded twice, as it is between separate layers.
        assert (actual - expected).abs().max() <= torch.finfo(dtype).eps * expected.abs().max()


def test_norm_with_large_mean_loses_no_precision(device):
    assert_fused_matches_unfused(torch.randn(67, 12, device=device) + 1e4, from_batch=False)


def test_gate_without_norm_matches_unfused_layers(device):
    x, gate = (torch.randn(3, 11, 16, device=device, requires_grad=True) for _ in range(2))
    knots, values = make_random_tables(16, 8, "knot_values", device=device)
    y = piecewise(x, knots.detach(), values, -1, "silu", gate=gate)
    expected = reference.evaluate_curve(x.double(), knots.double(), values.double(), 2, "silu")
    assert_outputs_and_gradients_match(y, expected * gate, (x, gate, values))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("first_element", [1e5, 1e9])
def test_batch_statistics_are_accurate_with_large_mean_or_outlier(device, layout, first_element):
    x = LAYOUTS[layout](lambda *shape: torch.randn(*shape, device=device) + 1e5)
    x[(0, slice(None), *[0] * (x.ndim - 2))] = first_element
    variance, mean = torch.var_mean(x.double().transpose(0, 1).flatten(1), 1, correction=0)
    actual_mean, actual_variance = batch_statistics(x).double()
    # A norm divides by the standard deviation, so the error of the mean is relative to that too.
    assert ((actual_mean - mean).abs() <= 2e-7 * (mean + variance.sqrt())).all()
    torch.testing.assert_close(actual_variance, variance, rtol=1e-5, atol=0)


def test_batch_statistics_of_constant_channel_have_zero_variance(device):
    statistics = batch_statistics(torch.full((67, 12), 1234.567, device=device))
    assert torch.equal(statistics.cpu(), torch.tensor([[1234.567], [0]]).expand(2, 12))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 3, 72), torch.float32), ((23, 19), torch.float64)], ids=str
)
def test_running_statistics_match_batch_norm(device, shape, dtype):
    layer = torch.nn.BatchNorm1d(shape[1], device=device, dtype=torch.float64)
    running_mean = layer.running_mean.to(dtype, copy=True)
    running_variance = layer.running_var.to(dtype, copy=True)
    batch_count = layer.num_batches_tracked.clone()
    for momentum in (0.1, 0.1, 0.7):
        x = torch.randn(shape, device=device, dtype=dtype) * 3 + 2
        layer.momentum = momentum
        layer(x.double())
        compute_statistics(x, 1, momentum, (running_mean, running_variance, batch_count))
    assert_within_rounding(running_mean, layer.running_mean)
    assert_within_rounding(running_variance, layer.running_var)
    assert batch_count == 3

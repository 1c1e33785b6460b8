import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from adactflow import AdAct, UsageError, calibrate, refine
from tests.helpers import perturb_parameters


@pytest.mark.parametrize(
    ("tails", "expected_y", "expected_grad_x", "expected_grad_offset"),
    [
        ("clamp", [1, 1, -0.5, -1, 0, 3, 3], [0, -1, -1, 4, 4, 4, 0], [2.25, 2.5, 2.25]),
        ("linear", [2, 1, -0.5, -1, 0, 3, 7], [-1, -1, -1, 4, 4, 4, 4], [2.75, 1, 3.25]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_output_and_gradients_match_golden_values(
    device, dtype, tails, expected_y, expected_grad_x, expected_grad_offset
):
    activation = AdAct(1, [-2, 0, 1], torch.zeros_like, tails=tails)
    activation.load_state_dict({"offset": torch.tensor([[1.0, -1.0, 3.0]])}, strict=False)
    activation.to(device, dtype)
    x = torch.tensor([-3, -2, -0.5, 0, 0.25, 1, 2], dtype=dtype, device=device, requires_grad=True)
    y = activation(x[:, None])
    y.sum().backward()
    assert_close(y[:, 0], x.new_tensor(expected_y))
    assert_close(x.grad, x.new_tensor(expected_grad_x))
    assert_close(activation.offset.grad[0], x.new_tensor(expected_grad_offset))


def test_sigmoid_init_matches_example_in_paper(reference_operator):
    activation = AdAct(1, 7, "sigmoid")
    expected = [0.0180, 0.0650, 0.2086, 0.5, 0.7914, 0.9350, 0.9820]
    assert activation.heights[0].tolist() == pytest.approx(expected, abs=5e-5)
    assert activation(torch.tensor([[-1.0]])).item() == pytest.approx(0.2815, abs=5e-5)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(positions=st.lists(st.integers(-500, 500), min_size=2, max_size=30, unique=True))
def test_clamped_tails_match_numpy_interp(reference_operator, positions):
    torch.manual_seed(0)
    hinges = sorted(position / 64 for position in positions)
    activation = perturb_parameters(AdAct(1, hinges, "tanh", tails="clamp").double())
    x = torch.linspace(-9, 9, 200, dtype=torch.float64)
    expected = np.interp(x, activation.hinges[0], activation.heights[0].detach())
    np.testing.assert_allclose(activation(x).detach(), expected, atol=1e-12)


def test_default_init_is_bitwise_equal_to_relu(device):
    x = torch.randn(500, 4, device=device) * torch.tensor([1e-20, 1, 100, 1e5], device=device)
    assert torch.equal(AdAct(4).to(device)(x), x.relu())


@pytest.mark.parametrize(
    ("hinges", "span"), [(3, (-1, 7)), (4, (-4, 4)), (9, (0, 6)), (9, (-9, -2))]
)
@pytest.mark.parametrize(
    "init", [F.relu, functools.partial(F.leaky_relu, negative_slope=0.2), torch.abs]
)
def test_relu_like_init_is_exact_for_any_grid(reference_operator, init, hinges, span):
    x = torch.randn(200, 2) * 10
    assert_close(AdAct(2, hinges, init, span)(x), init(x))


@pytest.mark.parametrize(
    ("base", "expected_fn"), [("gelu", F.gelu), ("tanh", torch.tanh), (F.mish, F.mish)]
)
def test_initial_output_equals_base(base, expected_fn):
    x = torch.randn(200, 4) * 3
    assert_close(AdAct(4, base=base)(x), expected_fn(x))


def test_in_place_init_does_not_modify_hinges():
    assert AdAct(1, init=nn.ReLU(inplace=True)).hinges[0].tolist() == list(range(-4, 5))


@pytest.mark.parametrize("shared", [True, False])
def test_channels_have_equal_curves_only_if_shared(shared):
    y = perturb_parameters(AdAct(3, shared=shared))(torch.randn(50, 1).repeat(1, 3))
    assert torch.equal(y[:, 0], y[:, 2]) == shared


@pytest.mark.parametrize("tails", ["linear", "clamp"])
def test_refine_preserves_function_and_optimizer_keeps_training(reference_operator, tails):
    activation = AdAct(2, 5, tails=tails)
    x = torch.randn(4000, 2)
    calibrate(activation, x)
    optimizer = torch.optim.Adam(activation.parameters(), 0.02)

    def train_activation():
        for _ in range(60):
            optimizer.zero_grad()
            loss = F.mse_loss(activation(x), (3 * x).sin())
            loss.backward()
            optimizer.step()
        return loss.item()

    coarse_loss = train_activation()
    points = torch.linspace(-8, 8, 1000)
    coarse_values = activation.curves(points)
    activation.refine(100, optimizer)
    assert activation.hinges.shape == (2, 100)
    assert_close(activation.curves(points), coarse_values, rtol=0, atol=1e-4)
    assert train_activation() < coarse_loss / 5


def test_step_after_refine_does_not_change_segments_without_inputs(reference_operator):
    activation = perturb_parameters(AdAct(2, 5))
    optimizer = torch.optim.Adam(activation.parameters(), 0.1)
    activation.refine(100, optimizer)
    original_heights = activation.heights.detach()
    activation(torch.rand(64, 2)).square().sum().backward()
    optimizer.step()
    is_unused = (activation.hinges < -0.1) | (activation.hinges > 1.1)
    assert torch.equal(activation.heights[is_unused], original_heights[is_unused])
    assert not torch.equal(activation.heights, original_heights)


def test_refine_changes_no_activation_if_one_fails():
    model = nn.Sequential(AdAct(2, 5), AdAct(2, 17))
    with pytest.raises(UsageError, match="hinges must be an integer of at least 17, got 9"):
        refine(model, 9)
    assert model[0].hinges.shape == (2, 5)


def test_refine_without_adact_raises_usage_error():
    with pytest.raises(UsageError, match="model, a ReLU, has no AdAct"):
        refine(nn.ReLU(), 9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"channels": 0}, "channels must be an integer of at least 1, got 0"),
        ({"hinges": 1}, "hinges must be an integer of at least 2, got 1"),
        ({"hinges": 2.5}, "must be an integer"),
        ({"hinges": "many"}, "must be an integer"),
        ({"hinges": [0]}, r"n >= 2; got \(1,\)"),
        ({"hinges": [0, 1, 1]}, "strictly increasing"),
        ({"hinges": [0, float("inf")]}, "must be finite"),
        ({"span": (1, -1)}, r"increasing order, got \(1, -1\)"),
        ({"span": 4}, "two finite numbers"),
        ({"init": "rleu"}, "did you mean relu"),
        ({"init": torch.log}, "not finite at the hinge -4"),
        ({"tails": "clip"}, "clamp"),
        ({"init": "tanh", "base": "gelu"}, "only one of init and base"),
    ],
)
def test_invalid_argument_raises_usage_error(arguments, message):
    with pytest.raises(UsageError, match=message):
        AdAct(**{"channels": 2} | arguments)


def test_state_dict_with_fewer_hinges_from_set_hinges_loads_and_resets():
    saved = AdAct(2)
    knots = torch.tensor([[-1.0, 0, 2], [-2, 1, 3]])
    heights = torch.tensor([[3.0, 1, 2], [0, -1, 5]])
    saved.set_hinges(knots, heights)
    loaded = AdAct(2)
    loaded.load_state_dict(saved.state_dict())
    assert_close(loaded.curves(knots), heights)
    loaded.reset_parameters()
    assert_close(loaded.curves(knots), knots.relu())

"""SAAF, APL, PLU, PReLU and Maxout against golden values and their mathematical definitions."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from adactflow import APL, PLU, SAAF, Maxout, PReLU, calibrate
from tests.helpers import perturb_parameters

GOLDEN_POINTS = [-2, -1, -0.5, 0, 0.5, 1, 2]


def evaluate_at_golden_points(activation, **state):
    """Load one channel's parameters and buffers from `state`, and return y and dy/dx."""
    state_dict = {name: torch.tensor([values]) for name, values in state.items()}
    activation.double().load_state_dict(state_dict, strict=False)
    x = torch.tensor(GOLDEN_POINTS, dtype=torch.float64, requires_grad=True)
    y = activation(x)
    y.sum().backward()
    return y.tolist(), x.grad.tolist()


def assert_matches_definition(activation, definition):
    """Compare the outputs, and the gradients of the input and of every parameter."""
    x = (torch.randn(200, activation.channels, dtype=torch.float64) * 2).requires_grad_()
    inputs = [x, *activation.parameters()]
    grad_y = torch.randn_like(x)
    actual, expected = activation(x), definition(x)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y, inputs, grad_y) for y in (actual, expected)))


@pytest.mark.parametrize(
    ("v", "expected_y", "expected_grad_w", "expected_lipschitz"),
    [
        ([0.5], [0.5, 0.5, 1.5, 2.5, 2, 1.5, 1.5], [4.5, 2.5], 2),
        ([0.5, 1], [-1.5, -0.5, 0.25, 1.5, 2.875, 4, 6], [5.625, 2.125], 3),
    ],
)
def test_saaf_matches_golden_values(
    reference_operator, v, expected_y, expected_grad_w, expected_lipschitz
):
    saaf = SAAF(1, degree=len(v), segments=2, span=(-1, 1))
    y, grad_x = evaluate_at_golden_points(saaf, w_start=[2.0, -1.0], v=v)
    assert y == pytest.approx(expected_y)
    assert saaf.w_offset.grad[0].tolist() == pytest.approx(expected_grad_w)
    assert saaf.lipschitz().item() == pytest.approx(expected_lipschitz)
    assert saaf.l2_penalty().item() == pytest.approx(5 + sum(value**2 for value in v))
    if saaf.degree == 2:
        assert grad_x == pytest.approx([1, 1, 2, 3, 2.5, 2, 2])


def test_cubic_saaf_matches_golden_values(reference_operator):
    saaf = SAAF(1, degree=3, segments=2, span=(-1, 1))
    y, _ = evaluate_at_golden_points(saaf, w_start=[2.0, -1.0], v=[0.5, 1, -1])
    assert y == pytest.approx([-3.5, -1, -1 / 12, 5 / 6, 31 / 16, 19 / 6, 17 / 3])
    assert saaf.lipschitz(within_knots=True).item() == pytest.approx(2.5)
    assert saaf.lipschitz().item() == math.inf


@pytest.mark.parametrize("degree", [1, 2, 3, 4, 6])
def test_saaf_equals_sum_of_truncated_powers(reference_operator, degree):
    saaf = SAAF(3, degree, segments=7).double()
    calibrate(saaf, torch.randn(500, 3, dtype=torch.float64))

    def evaluate_definition(x):
        powers = (x[..., None] - saaf.knots).relu() ** degree / math.factorial(degree)
        polynomial = sum(saaf.v[:, j] * x**j / math.factorial(j) for j in range(degree))
        return polynomial - (saaf.w * powers.diff()).sum(-1)

    assert_matches_definition(perturb_parameters(saaf), evaluate_definition)


@pytest.mark.parametrize("degree", [1, 2, 3, 4])
def test_saaf_is_initialized_to_smoothed_relu(reference_operator, degree):
    x = torch.linspace(-1.1, 1.1, 221)
    error = (SAAF(1, degree)(x) - x.relu()).abs()
    assert error[x.abs() > 0.1 * (degree // 2) + 1e-3].max() < 1e-5
    assert error.max() <= 0.1 * degree / 8 + 1e-6


def test_saaf_has_no_cancellation_error_far_from_knots():
    saaf = perturb_parameters(SAAF(2))
    x = torch.tensor([[1e4, -1e4]])
    float32_y = saaf(x)
    assert_close(float32_y.double(), saaf.double()(x.double()), rtol=1e-5, atol=0)


def test_apl_matches_golden_values(reference_operator):
    y, _ = evaluate_at_golden_points(APL(1, 2), a=[0.5, -0.25], b_start=[0.0, 1.0])
    assert y == pytest.approx([0.25, 0, -0.125, -0.25, 0.375, 1, 2])


@pytest.mark.parametrize("has_equal_knots", [False, True])
def test_apl_matches_definition(has_equal_knots):
    apl = perturb_parameters(APL(3).double(), 1.0)
    if has_equal_knots:
        apl.b_start.copy_(torch.tensor([0, 0, 1, 1, -1]))
        apl.b_offset.data.zero_()

    def evaluate_definition(x):
        return x.relu() + (apl.a * (apl.b - x[..., None]).relu()).sum(-1)

    assert_matches_definition(apl, evaluate_definition)


def test_plu_matches_definition():
    plu = perturb_parameters(PLU(3).double(), 0.05)
    alpha, c = (plu.start + plu.offset).unbind(1)

    def evaluate_definition(x):
        return (alpha * (x + c) - c).maximum((alpha * (x - c) + c).minimum(x))

    assert_matches_definition(plu, evaluate_definition)


def test_plu_is_frozen_if_not_trainable():
    assert not any(parameter.requires_grad for parameter in PLU(3, trainable=False).parameters())


def test_prelu_matches_torch():
    prelu = perturb_parameters(PReLU(3).double())
    assert_matches_definition(prelu, lambda x: F.prelu(x, (prelu.start + prelu.offset)[:, 0]))


def test_maxout_matches_max_pool():
    x = torch.randn(5, 7, 12)
    assert torch.equal(Maxout(4, 3, channel_dim=-1)(x), F.max_pool1d(x, 3))

"""Test the validation of the arguments of `piecewise`, and the calls that have no kernel."""

import pytest
import torch
from torch import ones

from adactflow.ops import Norm, piecewise
from tests.ops.helpers import make_random_tables, run_forward_and_backward

VALID_ARGUMENTS = {"x": ones(2, 3), "knots": ones(3, 5), "coefficients": ones(3, 4, 2)}
SHORT_WEIGHT_NORM = Norm(ones(3), ones(3), ones(2), ones(3), eps=1e-5, from_batch=False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x": ones(2, 4)}, "3 channels on axis 1"),
        ({"x": ones(3)}, "3 channels on axis 1"),
        ({"x": ones(2, 3, device="meta")}, "on meta and `knots` on cpu"),
        ({"knots": ones(3, 4)}, r"pieces \+ 1"),
        ({"coefficients": ones(3, 4, 1)}, r"degree \+ 1"),
        ({"base": "mish"}, "'mish'; choose from gelu"),
        ({"start": ones(3, 4)}, r"`start` of shape \(3, 4, 2\), got \(3, 4\)"),
        ({"derivatives": ones(3, 2)}, r"shape \(channels, pieces\)"),
        ({"derivatives": ones(2, 2), "coefficients": ones(3, 4)}, r"`derivatives` of shape \(3,"),
        ({"gate": ones(1, 3)}, r"`gate` must have .* got \(1, 3\)"),
        ({"residual": ones(2, 3).double()}, "`residual` must have .* torch.float64"),
        ({"norm": SHORT_WEIGHT_NORM}, r"3 channels .* `norm.weight` has shape \(2,\)"),
    ],
)
def test_inconsistent_argument_raises_value_error(overrides, message):
    with pytest.raises(ValueError, match=message):
        piecewise(**VALID_ARGUMENTS | overrides)


def test_integer_input_raises_type_error():
    with pytest.raises(TypeError, match=r"torch\.int64; convert it to a floating-point"):
        piecewise(**VALID_ARGUMENTS | {"x": ones(2, 3, dtype=torch.int64)})


def test_degree_without_kernel_has_correct_gradients():
    x = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(piecewise, (x, *make_random_tables(3, 4, 5, torch.float64)))


def test_device_without_backend_returns_tensor_on_that_device():
    y = piecewise(torch.empty(5, 3, device="meta"), *make_random_tables(3, 4, 1, device="meta"))
    assert (y.shape, y.device.type) == ((5, 3), "meta")


@pytest.mark.parametrize("shape", [(0, 4), (2, 4, 0)], ids=str)
def test_empty_input_gives_zero_table_gradients(device, shape):
    x = torch.empty(shape, device=device)
    results = run_forward_and_backward(piecewise, x, *make_random_tables(4, 8, 1, device=device), x)
    assert results.y.shape == results.grad_x.shape == shape
    assert not results.grad_knots.any()
    assert not results.grad_coefficients.any()

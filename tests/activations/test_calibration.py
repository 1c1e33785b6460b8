import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from adactflow import SAAF, AdAct, UsageError, calibrate, convert
from adactflow.activations.calibration import CALIBRATION_METHODS
from tests.helpers import perturb_parameters


def test_even_hinges_span_all_batches(reference_operator):
    batches = [(torch.randn(8, 3, 5, 5) * scale, None) for scale in (1, 5, 2)]
    activation = AdAct(3, 5, "tanh")
    calibrate(activation, iter(batches), "even")
    values = torch.cat([x for x, _ in batches]).transpose(0, 1).flatten(1)
    expected = np.linspace(values.amin(1).numpy(), values.amax(1).numpy(), 5).T
    np.testing.assert_allclose(activation.hinges, expected, atol=1e-5)
    assert_close(activation.heights, activation.hinges.tanh())


@pytest.mark.parametrize(("init", "method"), [("sigmoid", "centered"), ("leaky_relu", "even")])
def test_three_hinges_are_min_zero_max_as_in_paper(reference_operator, init, method):
    activation = AdAct(2, 3, init)
    calibrate(activation, torch.tensor([[-0.5, -7.0], [10.0, 2.0], [1.0, 1.0]]), method)
    assert activation.hinges.tolist() == [[-0.5, 0, 10], [-7, 0, 2]]


def test_quantile_hinges_match_numpy():
    activation = AdAct(2, 9, "tanh", channel_dim=-1)
    x = torch.randn(4, 500, 2).exp()
    calibrate(activation, x)
    expected = np.quantile(x.flatten(0, 1), np.linspace(0, 1, 9), axis=0).T
    np.testing.assert_allclose(activation.hinges, expected, rtol=1e-5)


def test_sample_weights_early_and_late_batches_equally():
    activation = AdAct(512, 9, "tanh")
    calibrate(activation, (torch.rand(1000, 512) + shift for shift in range(8)))
    assert_close(activation.hinges.mean(0), torch.arange(9.0), rtol=0, atol=0.3)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    method=st.sampled_from(CALIBRATION_METHODS),
    hinge_count=st.integers(3, 25),
    scale=st.sampled_from([0, 1e-9, 1e-3, 1, 1e4]),
    mean=st.sampled_from([0, 1e-7, -3, 1e6]),
    has_ties=st.booleans(),
)
def test_hinges_are_increasing_and_relu_stays_exact_for_any_data(
    reference_operator, method, hinge_count, scale, mean, has_ties
):
    torch.manual_seed(0)
    noise = torch.randn(200, 2)
    x = mean + scale * (noise.relu().round() if has_ties else noise)
    relu, tanh = AdAct(2, hinge_count), AdAct(2, hinge_count, "tanh")
    points = torch.cat([x, torch.randn(50, 2)])
    for activation in (relu, tanh):
        calibrate(activation, x, method)
        assert (activation.hinges.diff() > 0).all()
        assert activation(points).isfinite().all()
    assert_close(relu(points), points.relu(), rtol=2e-7, atol=0)


def test_constant_channel_has_bounded_gradients():
    model = nn.Sequential(AdAct(2), SAAF(2))
    x = torch.randn(64, 2)
    x[:, 0] = 5
    calibrate(model, x)
    model(x).sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.abs().max() < 1e3 for p in model.parameters())


def test_later_layers_are_calibrated_on_unclamped_outputs(reference_operator):
    model = nn.Sequential(AdAct(1, 3, tails="clamp"), AdAct(1, 3, tails="clamp"))
    x = torch.linspace(-50, 50, 101)[:, None]
    calibrate(model, x, "centered")
    assert_close(model(x), x.relu())


def test_learned_offset_is_resampled_at_new_hinges(reference_operator):
    activation = perturb_parameters(AdAct(3, base="gelu"))
    original = copy.deepcopy(activation)
    calibrate(activation, torch.randn(100, 3))
    assert not torch.equal(activation.hinges, original.hinges)
    assert_close(activation.curves(activation.hinges), original.curves(activation.hinges))


def test_calibrated_saaf_equals_relu_away_from_zero():
    saaf = SAAF(2)
    x = torch.randn(2000, 2) * 5 + 1
    calibrate(saaf, x)
    is_far_from_zero = x.abs() > 1.5
    assert_close(saaf(x)[is_far_from_zero], F.relu(x)[is_far_from_zero], rtol=0, atol=1e-4)


def test_calibrate_changes_only_knots_and_start(device):
    model = nn.Sequential(
        nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout(), AdAct(4), nn.BatchNorm1d(4).eval()
    ).to(device)
    x = torch.randn(32, 4) * 30
    original_x = x.clone()
    original_state = copy.deepcopy(model.state_dict())
    original_rng_state = torch.get_rng_state()
    calibrate(model, [x])
    changed_keys = {k for k, v in model.state_dict().items() if not v.equal(original_state[k])}
    assert changed_keys == {"3.knots", "3.start"}
    assert model[3].hinges.abs().max() < 10  # BatchNorm used the batch statistics.
    assert [layer.training for layer in model] == [True, True, True, True, False]
    assert torch.equal(x, original_x)
    assert torch.equal(torch.get_rng_state(), original_rng_state)
    assert not model[3]._forward_hooks


def test_empty_batches_raise_usage_error():
    with pytest.raises(UsageError, match="no batches"):
        calibrate(AdAct(2), [])


def test_unknown_method_raises_usage_error():
    with pytest.raises(UsageError, match="did you mean quantile"):
        calibrate(AdAct(2), torch.ones(2, 2), "quantiles")


class ShiftedInputNet(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x, shift=0.0):
        return self.activation(x + shift)


class RequiredShiftNet(ShiftedInputNet):
    def forward(self, x, shift):
        return super().forward(x, shift)


@pytest.mark.parametrize(
    "make_batches",
    [
        lambda x, shift: (x, shift),
        lambda x, shift: [(x, shift)],
        lambda x, shift: ((x[:5], shift), (x[5:], shift)),
        lambda x, shift: [[x, shift, torch.zeros(len(x))]],
        lambda x, shift: [((x, shift), torch.zeros(len(x)))],
        lambda x, shift: {"x": x, "shift": shift},
    ],
)
def test_calibrate_passes_every_argument(make_batches):
    x, shift = torch.randn(20, 3), torch.full((3,), 0.5)
    converted = convert(ShiftedInputNet(nn.GELU()), example_input=(x, shift))
    wrapped = nn.DataParallel(RequiredShiftNet(AdAct(3, base="gelu")))
    for model in (converted, wrapped):
        calibrate(model, make_batches(x, shift), "even")
        (knots,) = (module.knots for module in model.modules() if isinstance(module, AdAct))
        assert_close(knots[:, -1].cpu(), x.amax(0) + shift)


@pytest.mark.parametrize("make_batches", [lambda x: [(x, x + 9)], lambda x: x.split(10)])
def test_calibrate_omits_optional_argument_that_example_input_lacked(make_batches):
    x = torch.randn(20, 3)
    model = convert(ShiftedInputNet(nn.GELU()), example_input=x)
    calibrate(model, make_batches(x), "even")
    assert_close(model.activation.knots[:, -1], x.amax(0))


def test_calibrate_rejects_tuple_whose_item_may_be_target_or_argument():
    x = torch.randn(20, 3)
    with pytest.raises(UsageError, match="target or an optional argument of ShiftedInputNet"):
        calibrate(ShiftedInputNet(AdAct(3)), [(x, x)])


def test_calibrate_passes_tuple_that_is_the_first_argument():
    class Model(ShiftedInputNet):
        def forward(self, pair, shift=0.0):
            return super().forward(pair[0] * pair[1], shift)

    x = torch.randn(20, 3)
    arguments = (x, torch.ones(3)), 0.5
    model = convert(Model(nn.GELU()), example_input=arguments)
    calibrate(model, [arguments], "even")
    assert_close(model.activation.knots[:, -1], x.amax(0) + 0.5)

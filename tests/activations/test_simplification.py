import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import adactflow
from adactflow import AdAct, UsageError, simplify
from adactflow.activations import simplification
from tests.helpers import has_state_dict, perturb_parameters


def create_network():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 2))


@pytest.fixture
def x():
    return 3 * torch.randn(400, 4)


@pytest.fixture
def model(x):
    return perturb_parameters(adactflow.convert(create_network(), "adact", x))


def test_simplify_is_exact_for_curves_with_few_changes_of_slope():
    activation = AdAct(2)
    corners = torch.tensor([[-2.0], [3.0]])
    activation.offset.data = 0.5 * (activation.hinges - corners).relu() - 0.1
    points = torch.linspace(-9, 9, 73)
    expected = activation.curves(points)

    report = simplify(activation, torch.randn(100, 2), hinges=4)

    assert activation.hinges.tolist() == [[-4, -2, 0, 4], [-4, 0, 3, 4]]
    torch.testing.assert_close(activation.curves(points), expected)
    assert report.output_error < 1e-6


def test_simplify_matches_best_least_squares_fit_when_removing_one_hinge(monkeypatch):
    monkeypatch.setattr(simplification, "HINGE_ERROR_WEIGHT", 1e-9)
    activation = perturb_parameters(AdAct(3))
    x = 3 * torch.randn(500, 3)
    targets = activation(x).detach()
    simplify(activation, x.split(200), hinges=8)
    errors = (activation(x).detach() - targets).square().sum(0)

    for inputs, outputs, error in zip(x.T.numpy(), targets.T.numpy(), errors, strict=True):
        designs = (
            np.column_stack([inputs**0, inputs, *(np.maximum(inputs - k, 0) for k in knots)])
            for knots in itertools.combinations(range(-3, 4), 6)
        )
        best_error = min(np.linalg.lstsq(design, outputs)[1].item() for design in designs)
        assert error.item() == pytest.approx(best_error, rel=1e-3)


def test_simplify_keeps_hinges_where_shared_curve_has_inputs():
    activation = AdAct(5, init=torch.square, shared=True)
    report = simplify(activation, 1.1 + 2.8 * torch.rand(200, 5), hinges=5)
    assert activation.hinges[0, 2:].tolist() == [2, 3, 4]
    assert report.output_error < 0.01


def test_simplify_reports_measured_errors_and_keeps_training_mode(model, x):
    original = copy.deepcopy(model).eval()
    report = simplify(model, ((batch, "target") for batch in x.split(150)), hinges=3)

    assert model.training
    for error, layer_count in ((report.output_error, 4), (report.curve_errors["1"], 2)):
        actual, expected = (m.eval()[:layer_count](x) for m in (model, original))
        assert error == pytest.approx(((actual - expected).norm() / expected.norm()).item(), 1e-3)


def test_simplified_model_loads_from_state_dict_and_file_of_curves(model, x, tmp_path):
    simplify(model.eval(), x, hinges=4)
    converted = adactflow.convert(create_network().eval(), "adact", x)
    converted.load_state_dict(model.state_dict())
    adactflow.save_curves(model, tmp_path / "curves.safetensors")
    loaded = adactflow.load_curves(create_network(), tmp_path / "curves.safetensors")

    assert converted(x).equal(model(x))
    assert loaded[1](model[0](x)).equal(model[:2](x))


@pytest.mark.parametrize(
    ("batches", "hinges", "message"),
    [
        (torch.ones(3, 4), 1, "hinges must be an integer of at least 2"),
        ([], 3, "`batches` is empty"),
        ([torch.ones(3, 4), torch.full((3, 4), torch.nan)], 3, "input of 1 contains NaN"),
    ],
)
def test_invalid_arguments_raise_usage_error_and_change_nothing(model, batches, hinges, message):
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(UsageError, match=message):
        simplify(model, batches, hinges)
    assert has_state_dict(model, state)


def test_model_without_adact_raises_usage_error(x):
    with pytest.raises(UsageError, match="Sequential has no AdAct"):
        simplify(create_network(), x, hinges=3)

"""The objective, its derivatives and the solvers, against golden values and finite differences."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special
from torch import nn
from torch.testing import assert_close

from adactflow import SAAF, AdAct
from adactflow.backbones.bypass import Bypass
from adactflow.optim.adact_paper import bypass
from adactflow.optim.adact_paper.levenberg_marquardt import (
    compute_bypass_block_hessian,
    compute_bypass_squared_error_hessian,
    compute_general_hessian,
)
from adactflow.optim.adact_paper.unit_factors import compute_unit_curvature, compute_unit_directions
from adactflow.optim.losses import LOSSES
from adactflow.optim.objective import Objective, scale_direction
from adactflow.optim.sharded_batch import ShardedBatch
from adactflow.optim.solvers import solve_damped, solve_orthogonal_least_squares
from tests.helpers import perturb_parameters
from tests.optim.problems import make_dataset


def to_float64(values):
    return torch.tensor(values, dtype=torch.float64)


def build_objective(model, x, y, loss="squared_error", penalty=None):
    return Objective(model.eval(), LOSSES[loss], ShardedBatch(x, y, x, chunk_size=40), penalty)


def build_scalar_network(activation, hidden_weights, hidden_biases, output_weights):
    """Return a `Bypass` with one input and one output, and no bypass weight or output bias."""
    model = Bypass([1], 1, len(hidden_weights))
    model.activation = activation
    model.double()
    with torch.no_grad():
        model.hidden.weight[:, 0] = to_float64(hidden_weights)
        model.hidden.bias[:] = to_float64(hidden_biases)
        model.output.weight[:] = to_float64([0, *output_weights])
        model.output.bias.zero_()
    return model


def compute_central_difference(function, parameters, direction, step=1e-6):
    """Differentiate `function()` along `direction`, and restore `parameters`."""

    def shift_parameters(distance):
        for name, change in direction.items():
            parameters[name].detach().add_(change, alpha=distance)

    shift_parameters(step)
    upper_value = function()
    shift_parameters(-2 * step)
    lower_value = function()
    shift_parameters(step)
    return (upper_value - lower_value) / (2 * step)


@pytest.fixture(params=["adact", "saaf"])
def model(request):
    model = Bypass([3], 2, 4)
    model.activation = AdAct(4, base="tanh") if request.param == "adact" else SAAF(4, 3, 5)
    return perturb_parameters(model.double())


def test_olf_step_matches_golden_values():
    model = build_scalar_network(AdAct(1, [-1, 0, 1]), [1], [0], [2])
    objective = build_objective(model, to_float64([[-0.5], [0.5], [1]]), to_float64([1, 0, 2]))
    before, gradient = objective.compute_gradient(["activation.offset"])
    direction = scale_direction(gradient, -1)
    assert_close(direction["activation.offset"], to_float64([[2 / 3, 0, -2 / 3]]))
    (factor,) = objective.compute_optimal_factors(gradient, [direction])
    after = objective.apply_step(scale_direction(direction, factor), before).value
    assert (before, factor.item(), after) == pytest.approx((2 / 3, 1 / 2, 4 / 9), abs=1e-11)
    assert_close(model.activation.heights, to_float64([[1 / 3, 0, 2 / 3]]))


@torch.no_grad()
def test_molf_step_matches_golden_values():
    model = build_scalar_network(nn.ReLU(), [1, -1], [0, 1.5], [1, 2])
    objective = build_objective(model, to_float64([[-1], [1], [2]]), to_float64([4, 3, 1]))
    directions, descent_rates = compute_unit_directions(
        model, objective.loss, objective.batch, penalty=0, whiten=False
    )
    assert_close(directions, to_float64([[-2 / 3, 0], [8 / 3, 0]]))
    assert_close(descent_rates, to_float64([4 / 9, 64 / 9]))
    curvature = compute_unit_curvature(model, objective.batch, 0, directions)
    assert_close(curvature, to_float64([[40, -64], [-64, 1024]]) / 27)
    factors = solve_damped(curvature, descent_rates)
    assert_close(factors, to_float64([2 / 3, 11 / 48]))
    step = {"hidden.weight": (factors[:, None] * directions)[:, :1]}
    result = objective.apply_step(step, objective.compute_value())
    assert result.value == pytest.approx(68 / 81, abs=1e-11)


def test_output_reset_matches_golden_values():
    targets = LOSSES["output_reset"].encode_targets(to_float64([[0, 1, -4]]), torch.tensor([0]))
    assert_close(targets, to_float64([[37 / 27, -17 / 27, -4]]))


@pytest.mark.parametrize("loss", ["squared_error", "cross_entropy"])
def test_gradient_and_curvature_match_finite_differences(model, loss):
    x, y = make_dataset(is_classification=loss == "cross_entropy")
    objective = build_objective(model, x, y, loss)
    parameters = dict(model.named_parameters())
    changes = {name: torch.randn_like(parameter) for name, parameter in parameters.items()}
    _, gradient = objective.compute_gradient(list(parameters))
    for name, change in changes.items():
        slope = compute_central_difference(objective.compute_value, parameters, {name: change})
        assert (gradient[name] * change).sum().item() == pytest.approx(slope, rel=1e-6, abs=1e-8)

    directions = [{name: change} for name, change in changes.items()]
    tangents = [compute_central_difference(lambda: model(x), parameters, d) for d in directions]
    tangents = torch.stack(tangents)
    loss_hessian = torch.autograd.functional.hessian(lambda z: LOSSES[loss](z, y).mean(), model(x))
    expected = torch.einsum("kpi,piqj,lqj->kl", tangents, loss_hessian, tangents)
    assert_close(objective.compute_curvature(directions), expected, rtol=1e-6, atol=1e-7)
    basis = torch.block_diag(*(change.flatten() for change in changes.values()))
    hessian = compute_general_hessian(objective, parameters, chunk_size=30)
    assert_close(basis @ hessian @ basis.T, expected, rtol=1e-6, atol=1e-7)


@torch.no_grad()
def test_bypass_hessians_match_general_hessian_for_squared_error():
    model = Bypass([3], 2, 4).double()
    objective = build_objective(model, *make_dataset())
    expected = compute_general_hessian(objective, objective.parameters, chunk_size=30)
    assert_close(compute_bypass_squared_error_hessian(model, objective.batch), expected)
    assert_close(compute_bypass_block_hessian(model, objective.loss, objective.batch, 30), expected)


@pytest.mark.parametrize(("class_count", "unit_count"), [(2, 1), (3, 4), (5, 2)])
@torch.no_grad()
def test_bypass_block_hessian_matches_general_hessian_for_cross_entropy(class_count, unit_count):
    model = Bypass([3], class_count, unit_count).double()
    x, _ = make_dataset()
    objective = build_objective(model, x, torch.arange(len(x)) % class_count, "cross_entropy")
    expected = compute_general_hessian(objective, objective.parameters, chunk_size=30)
    assert_close(compute_bypass_block_hessian(model, objective.loss, objective.batch, 30), expected)


@pytest.mark.parametrize("whiten", [False, True])
@torch.no_grad()
def test_unit_descent_rates_and_curvature_match_penalised_objective(model, whiten):
    strength = 0.7
    initial_curves = torch.zeros_like(bypass.compute_penalty_points(model))
    penalty = bypass.build_penalty(model, strength, initial_curves)
    objective = build_objective(model, *make_dataset(), penalty=penalty)
    unit_directions, descent_rates = compute_unit_directions(
        model, objective.loss, objective.batch, strength, whiten
    )
    directions = [
        {"hidden.weight": change[:, :-1], "hidden.bias": change[:, -1]}
        for change in torch.eye(4)[:, :, None] * unit_directions
    ]
    slopes = [
        compute_central_difference(objective.compute_value, objective.parameters, direction)
        for direction in directions
    ]
    assert_close(descent_rates, -to_float64(slopes), rtol=1e-5, atol=1e-7)
    curvature = compute_unit_curvature(model, objective.batch, strength, unit_directions)
    assert_close(curvature, objective.compute_curvature(directions))


@given(st.integers(1, 8), st.integers(0, 5), st.integers(0, 1000))
def test_orthogonal_least_squares_handles_dependent_columns(matrix_rank, dependent_count, seed):
    generator = torch.Generator().manual_seed(seed)
    independent, mixing, targets = (
        torch.randn(*shape, dtype=torch.float64, generator=generator)
        for shape in ((40, matrix_rank), (matrix_rank, dependent_count), (40, 2))
    )
    first_column = independent[:, :1]
    columns = torch.cat(
        [independent, independent @ mixing, 0 * first_column, 100 * first_column], 1
    )
    columns = columns[:, torch.randperm(columns.shape[1], generator=generator)]
    weights = solve_orthogonal_least_squares(columns.T @ columns, columns.T @ targets)
    expected = independent @ torch.linalg.lstsq(independent, targets).solution
    assert_close(columns @ weights, expected, rtol=1e-6, atol=1e-6)


def test_solve_damped_solves_singular_system():
    matrix = to_float64([[1, 1, 0], [1, 1 - 1e-9, 0], [0, 0, 0]])
    solution = solve_damped(matrix, to_float64([2, 2, 5]))
    assert solution[2] == 0
    assert_close(matrix @ solution, to_float64([2, 2, 0]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("true_temperature", [0.1, 1, 7])
def test_fit_temperature_matches_scipy(true_temperature):
    calibrated_logits = 2 * torch.randn(5000, 5).double()
    targets = torch.multinomial(calibrated_logits.softmax(1), 1)[:, 0]
    logits = true_temperature * calibrated_logits

    def compute_loss(temperature):
        log_probabilities = special.log_softmax(logits.numpy() / temperature, 1)
        return -log_probabilities[np.arange(len(targets)), targets].mean()

    expected = optimize.minimize_scalar(compute_loss, bounds=(0.03, 16)).x
    actual = LOSSES["cross_entropy"].fit_temperature(logits, targets, torch.ones(len(targets)))
    assert actual == pytest.approx(expected, rel=0.05)

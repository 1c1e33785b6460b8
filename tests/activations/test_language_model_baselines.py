"""Squared ReLU, xIELU and the SAAF that starts as squared ReLU."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import ApertusConfig, ApertusForCausalLM
from transformers.activations import ReLUSquaredActivation, XIELUActivation

import adactflow
from adactflow import SAAF, XIELU, ReLUSquared, UsageError, calibrate, convert
from tests.activations.test_definitions import assert_matches_definition
from tests.helpers import perturb_parameters

POINTS = torch.linspace(-3, 3, 61).sinh() * 3


def test_relu_squared_equals_transformers_activation():
    assert ReLUSquared()(POINTS).equal(ReLUSquaredActivation()(POINTS))


def test_xielu_matches_golden_values():
    x = torch.tensor([-1000, -1, 0, 2, 1000], dtype=torch.float64, requires_grad=True)
    y = XIELU()(x)
    y.sum().backward()
    assert y.tolist() == pytest.approx([299.2, 0.8 / math.e - 0.5, 0, 4.2, 800500])
    assert_close(x.grad.float(), torch.tensor([-0.3, 0.8 / math.e - 0.3, 0.5, 3.7, 1600.5]))


def test_xielu_matches_transformers_values_and_gradients():
    arguments = 0.6, 1.1, 0.25
    # With its default eps, transformers clamps the inputs in (-1e-6, 0].
    modules = XIELU(*arguments), XIELUActivation(*arguments, eps=0, dtype=torch.float32)
    x = torch.randn(100).mul(3).requires_grad_()
    results = []
    for module in modules:
        y = module(x)
        results.append((y, torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"alpha_p": 0}, "alpha_p.*got 0"), ({"alpha_n": 0.5}, "alpha_n.*beta=0.5, got 0.5")],
)
def test_xielu_rejects_coefficient_outside_softplus_range(arguments, message):
    with pytest.raises(UsageError, match=message):
        XIELU(**arguments)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"segments": 8, "span": (-4, 4)}, {"segments": 2}, {"segments": 5, "span": (1, 3)}],
)
def test_relu2_saaf_equals_relu_squared_before_and_after_calibration(reference_operator, arguments):
    saaf = SAAF(2, init="relu2", **arguments)
    expected = POINTS.relu().square().expand(2, -1)
    assert_close(saaf.curves(POINTS), expected)
    for method in ("quantile", "even", "centered"):
        calibrate(saaf, torch.randn(100, 2) + torch.tensor([0.5, -9]), method)
        assert_close(saaf.curves(POINTS), expected)


def test_relu2_saaf_equals_double_integral_from_zero(reference_operator):
    saaf = perturb_parameters(SAAF(3, segments=4, span=(-1, 2), init="relu2").double())
    lower, upper = saaf.knots[:, :-1].clone(), saaf.knots[:, 1:].clone()
    lower[:, 0], upper[:, -1] = -math.inf, math.inf

    def evaluate_definition(x):
        """Integrate (x - t) * w(t) over t from 0 to x."""
        z = x[..., None]
        start, end = torch.zeros_like(z).clamp(lower, upper), z.clamp(lower, upper)
        integrals = saaf.w * ((z - start) ** 2 - (z - end) ** 2) / 2
        return saaf.v[:, 0] + saaf.v[:, 1] * x + integrals.sum(-1)

    assert_matches_definition(saaf, evaluate_definition)


def test_relu2_saaf_lipschitz_and_penalties_match_golden_values():
    saaf = SAAF(1, segments=8, span=(-4, 4), init="relu2")
    assert saaf.lipschitz().item() == math.inf
    assert saaf.lipschitz(within_knots=True).item() == pytest.approx(8)
    assert saaf.smoothness_penalty().item() == pytest.approx(16)
    assert saaf.l2_penalty().item() == pytest.approx(16)


def test_relu2_saaf_runs_on_kernels(kernel_runs):
    y = SAAF(1, init="relu2")(POINTS)
    y.sum().backward()
    assert_close(y, POINTS.relu().square())
    assert kernel_runs == ["forward", "backward"]


@pytest.mark.parametrize("arguments", [{"degree": 3}, {"segments": 1}])
def test_relu2_saaf_rejects_arguments_that_cannot_be_exact(arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        SAAF(1, init="relu2", **arguments)


def make_mlp(activation):
    return nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, 2))


@pytest.mark.parametrize("name", ["adact", "saaf", "relu2"])
@pytest.mark.parametrize("activation_type", [ReLUSquared, ReLUSquaredActivation])
def test_conversion_of_relu_squared_preserves_function(reference_operator, name, activation_type):
    model, x = make_mlp(activation_type()), torch.randn(20, 3) * 5
    expected = model(x)
    original = model[1]
    assert_close(convert(model, name, x)(x), expected, rtol=1e-5, atol=1e-4)
    assert model[1] is not original


@pytest.mark.parametrize("has_settings", [True, False])
@pytest.mark.parametrize(("saved_init", "init"), [("relu", "relu2"), ("relu2", "relu")])
def test_saaf_takes_init_from_state_dict(reference_operator, saved_init, init, has_settings):
    saved, loaded = perturb_parameters(SAAF(1, init=saved_init)), SAAF(1, init=init)
    state_dict = saved.state_dict()
    if not has_settings:
        del state_dict["_extra_state"]
    loaded.load_state_dict(state_dict)
    assert loaded(POINTS).equal(saved(POINTS))
    assert_close(loaded.state_dict(), saved.state_dict())
    loaded.reset_parameters()
    assert loaded(POINTS).equal(SAAF(1, init=saved_init)(POINTS))


@pytest.mark.parametrize("name", ["adact", "xielu"])
def test_converted_apertus_keeps_trained_xielu_and_reloads(reference_operator, tmp_path, name):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "num_attention_heads": 1}
    config = ApertusConfig(num_hidden_layers=1, dtype=torch.float32, **sizes)
    original = perturb_parameters(ApertusForCausalLM(config), 0.5).eval()
    tokens = torch.arange(8)[None]
    model = convert(copy.deepcopy(original), name, tokens)
    assert "XIELUActivation to" in adactflow.conversion_report(model)
    assert_close(model(tokens).logits, original(tokens).logits)

    perturb_parameters(model.model.layers[0].mlp.act_fn, 0.5)
    model.save_pretrained(tmp_path)
    adactflow.save_curves(model, tmp_path / "curves")
    loaded, info = adactflow.from_pretrained(ApertusForCausalLM, tmp_path, output_loading_info=True)
    assert not info["missing_keys"]
    for reloaded in (loaded, adactflow.load_curves(original, tmp_path / "curves")):
        assert reloaded(tokens).logits.equal(model(tokens).logits)

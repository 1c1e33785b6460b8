"""Calls that pass their input by keyword, or that read other arguments from attributes."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

from adactflow import ConversionWarning, calibrate, convert, load_curves, save_curves
from tests.conversion.networks import (
    INPUT,
    ThreeLayerBase,
    convert_and_perturb,
    convert_and_verify,
    get_adact_channels,
)

pytestmark = pytest.mark.filterwarnings("error::adactflow.ConversionWarning")

FUNCTIONS_BY_NAME = {"relu": F.relu, "silu": F.silu}


class ConfigurableNet(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc1 = nn.Linear(3, 4)
        self.fc2 = nn.Linear(4, 2)
        self.function = function
        self.slope = 0.1
        self.function_name = "relu"

    def forward(self, x):
        return self.fc2(self.function(self, self.fc1(x)))


def apply_slope(net, x):
    return F.leaky_relu(x, net.slope)


def apply_slope_in_place(net, x):
    F.leaky_relu_(x, net.slope)
    return x


@pytest.mark.parametrize(
    "function",
    [
        apply_slope,
        apply_slope_in_place,
        lambda net, x: F.elu(input=x, alpha=2 * net.slope),
        lambda net, x: F.leaky_relu(F.leaky_relu(x, net.slope) - 1, net.slope / 2),
        lambda net, x: nn.LeakyReLU(net.slope)(x),
        lambda net, x: getattr(F, net.function_name)(x),
        lambda net, x: FUNCTIONS_BY_NAME[net.function_name](x),
        lambda net, x: next(map(FUNCTIONS_BY_NAME[net.function_name], [x])),
    ],
)
def test_converted_call_follows_changed_attribute(function):
    plain = ConfigurableNet(function)
    model = convert_and_verify(copy.deepcopy(plain))
    for network in (plain, model):
        network.slope = 0.9
        network.function_name = "silu"
    assert_close(model(INPUT), plain(INPUT))
    gradients = [torch.autograd.grad(m(INPUT).square().sum(), m.fc1.weight) for m in (model, plain)]
    assert_close(*gradients)


def test_changed_attribute_keeps_learned_offset(tmp_path):
    plain = ConfigurableNet(apply_slope)
    model = convert_and_perturb(copy.deepcopy(plain))
    learned_offset = model(INPUT) - plain(INPUT)
    save_curves(model, tmp_path / "curves")
    loaded = load_curves(copy.deepcopy(plain), tmp_path / "curves")
    plain.slope = model.slope = loaded.slope = 0.5
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for other in (loaded, pickle.loads(pickle.dumps(model)), fx.symbolic_trace(model), compiled):
        assert_close(other(INPUT) - plain(INPUT), learned_offset)


class Swish(nn.Module):
    def forward(self, hidden_states):
        return hidden_states * hidden_states.sigmoid()


class KeywordNet(ThreeLayerBase):
    def forward(self, x):
        return self.fc2(self.act(input=self.fc1(x)))

    def _apply_activation(self, x):
        return self.act(input=x)


class MixedCallNet(ThreeLayerBase):
    def forward(self, x):
        return self.act(input=self.fc3(self.act(self.fc2(self.act(input=self.fc1(x))))))


class KeywordLoopNet(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(hidden_states=x) if layer is self[1] else layer(x)
        return x


@pytest.mark.parametrize(
    ("build_model", "channels"),
    [
        (KeywordNet, {"act": 4}),
        (MixedCallNet, {"act.0": 4, "act.1": 6, "act.2": 3}),
        (lambda: MixedCallNet(act=torch.tanh), {"act.0": 4, "act.1": 6}),
        (lambda: KeywordLoopNet(nn.Linear(3, 4), Swish(), nn.Linear(4, 2)), {"1": 4}),
    ],
)
def test_call_with_keyword_input_is_converted(build_model, channels, tmp_path):
    plain = build_model()
    model = convert_and_verify(copy.deepcopy(plain))
    assert get_adact_channels(model) == channels
    calibrate(model, INPUT)
    save_curves(model, tmp_path / "curves")
    expected = plain(INPUT)
    assert_close(load_curves(plain, tmp_path / "curves")(INPUT), expected)
    assert_close(pickle.loads(pickle.dumps(model))(INPUT), expected)


@pytest.mark.parametrize("width", [4, 5])
def test_unexecuted_call_with_keyword_input_works_at_any_width(width):
    x = torch.randn(2, width)
    assert_close(convert_and_verify(KeywordNet())._apply_activation(x), x.relu())


def test_call_with_further_keyword_is_skipped_with_warning():
    class Model(ThreeLayerBase):
        def forward(self, x):
            return self.fc3(self.act(self.fc2(self.act(self.fc1(x))), negative_slope=0.5))

    model = Model(act=F.leaky_relu)
    expected = model(INPUT)
    with pytest.warns(ConversionWarning, match="further arguments"):
        convert(model, example_input=INPUT)
    assert_close(model(INPUT), expected)

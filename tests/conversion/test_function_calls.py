"""Which calls of activation functions `convert` replaces, and which it skips."""

import functools
from types import SimpleNamespace

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn, relu
from torch.testing import assert_close

from adactflow import ConversionWarning, UsageError, conversion_report, convert
from tests.conversion.networks import (
    INPUT,
    convert_and_perturb,
    convert_and_verify,
    get_adact_channels,
)

pytestmark = pytest.mark.filterwarnings("error::adactflow.ConversionWarning")

FUNCTIONS_BY_NAME = {"mish": F.mish}


class TwoLayerNet(nn.Module):
    """Calls `function(self, x)` between two layers."""

    def __init__(self, function=None):
        super().__init__()
        self.fc1 = nn.Linear(3, 4)
        self.fc2 = nn.Linear(4, 2)
        self.function = function
        self.slope = 0.2
        self.function_name = "mish"
        self.scale = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.fc2(self.function(self, self.fc1(x)))


class DoublingWrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def swish(x):
    return x * torch.sigmoid(x)


@pytest.mark.parametrize(
    ("function", "child_name"),
    [
        (lambda net, x: F.relu(x), "relu"),
        (lambda net, x: relu(x), "relu"),
        (lambda net, x: x.relu(), "relu"),
        (lambda net, x: (x + 1).relu_(), "relu"),
        (lambda net, x: torch.nn.functional.relu6(x, True), "relu6"),
        (lambda net, x: torch.tanh(x), "tanh"),
        (lambda net, x: F.dropout(x.sigmoid(), 0.0), "sigmoid"),
        (lambda net, x: F.gelu(x, approximate="tanh"), "gelu"),
        (lambda net, x: F.leaky_relu(x, net.slope), "leaky_relu"),
        (lambda net, x: F.elu_(x, alpha=2), "elu"),
        (lambda net, x: F.softplus(x), "softplus"),
        (lambda net, x: F.silu(x) * x, "silu"),
        (lambda net, x: swish(x), "swish"),
        (lambda net, x: nn.LeakyReLU(net.slope)(x), "leakyrelu"),
        (lambda net, x: getattr(F, net.function_name)(x), "mish"),
        (lambda net, x: FUNCTIONS_BY_NAME[net.function_name](x), "mish"),
    ],
)
def test_hidden_function_call_becomes_trainable_child(function, child_name):
    model = convert_and_verify(TwoLayerNet(function))
    assert get_adact_channels(model) == {child_name: 4}
    model(INPUT).sum().backward()
    assert model.get_submodule(child_name).offset.grad.any()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda net, x: x * torch.sigmoid(x.flip(1)), "a gate"),
        (lambda net, x: x * F.relu(net.scale), "applied to parameters"),
        (lambda net, x: x / (F.relu(x) + 1), "it keeps a value positive"),
        (lambda net, x: F.softplus(x).log(), "it keeps a value positive"),
        (lambda net, x: (5 * torch.tanh(x / 5)).softmax(-1), "a bound on an output"),
    ],
)
def test_non_hidden_function_call_is_skipped_with_reason(function, reason):
    model = convert_and_verify(nn.Sequential(TwoLayerNet(function), nn.ReLU()))
    assert get_adact_channels(model) == {"1": 2}
    assert conversion_report(model).endswith(reason)


def test_function_call_in_lightning_module_is_converted():
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.fc1 = nn.Linear(3, 4)
            self.fc2 = nn.Linear(4, 2)

        def forward(self, x):
            return self.fc2(F.relu(self.fc1(x)))

    assert get_adact_channels(convert_and_verify(Model())) == {"relu": 4}


def test_relu_in_hinge_loss_is_skipped():
    class Model(TwoLayerNet):
        def forward(self, x):
            return F.relu(1 - self.fc2(F.relu(self.fc1(x)))).mean()

    assert get_adact_channels(convert_and_verify(Model())) == {"relu": 4}


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: F.relu(x @ x.T) @ x,
        lambda net, x: F.relu(net.scale.expand(4, 4) @ x.T).T,
        lambda net, x: F.relu(x.flatten()).view(-1, 4),
    ],
)
def test_input_dependent_width_gets_one_channel(function):
    model = convert_and_verify(TwoLayerNet(function))
    assert get_adact_channels(model) == {"relu": 1}
    assert model(INPUT[:5]).shape == (5, 2)


def test_in_place_call_with_discarded_result_writes_to_input():
    def apply_in_place(net, x):
        F.relu(x, inplace=True)
        return x

    model = convert_and_perturb(TwoLayerNet(apply_in_place))
    assert_close(model(INPUT), model.fc2(model.relu.activation(model.fc1(INPUT))))


def test_in_place_call_on_slice_gives_correct_gradients():
    def apply_to_slice(net, x):
        x[:, :2].relu_()
        return x

    model = convert_and_perturb(TwoLayerNet(apply_to_slice))
    left, right = model.fc1(INPUT).chunk(2, 1)
    expected = model.fc2(torch.cat([model.relu.activation(left), right], 1))
    parameters = [*model.fc1.parameters(), *model.relu.parameters()]
    assert_close(
        torch.autograd.grad(model(INPUT).square().sum(), parameters),
        torch.autograd.grad(expected.square().sum(), parameters),
    )


def apply_input_dependent_slope(net, x):
    slope = 1 / len(x)
    return F.leaky_relu(x, slope)


@pytest.mark.parametrize(
    "function", [apply_input_dependent_slope, lambda net, x: F.leaky_relu(x, 0.1 * net.training)]
)
def test_call_with_varying_arguments_is_named_in_error(function):
    with pytest.raises(UsageError, match=r"Nothing was converted.*arguments vary.*leaky_relu\(\)"):
        convert(TwoLayerNet(function), example_input=INPUT)


def test_call_in_module_that_iterates_over_children_is_skipped_with_warning():
    class Model(TwoLayerNet):
        def forward(self, x):
            for child in self.children():
                x = F.relu(child(x))
            return x

    model = nn.Sequential(Model(), nn.Linear(2, 3), TwoLayerNet(lambda net, x: F.relu(x)))
    with pytest.warns(ConversionWarning, match=r"0.relu\(\)"):
        convert_and_verify(model)
    assert get_adact_channels(model) == {"2.relu": 4}


@pytest.mark.parametrize(
    ("inner", "path"),
    [(F.gelu, "1"), (swish, "1"), (functools.partial(F.elu, alpha=2), "1"), (nn.ReLU(), "1.inner")],
)
def test_wrapped_activation_is_converted_once(inner, path):
    model = nn.Sequential(nn.Linear(3, 4), DoublingWrapper(inner), nn.Linear(4, 2))
    assert get_adact_channels(convert_and_verify(model)) == {path: 4}
    with pytest.raises(UsageError, match="Nothing was converted"):
        convert(model, example_input=INPUT)


def test_dropout_in_activation_module_is_preserved():
    class ReluWithDropout(nn.Module):
        def forward(self, x):
            return F.dropout(F.relu(x), 1.0, self.training)

    model = convert_and_verify(nn.Sequential(nn.Linear(3, 4), ReluWithDropout()).eval())
    assert get_adact_channels(model) == {"1.relu": 4}
    assert not model.train()(INPUT).any()


def test_function_that_reads_parameter_is_skipped_and_parameter_still_trains():
    network = TwoLayerNet(lambda net, x: net.act(x))
    network.act = lambda x: F.relu(x) * network.scale[0]
    model = nn.Sequential(network, nn.ReLU())
    with pytest.warns(ConversionWarning, match=r"0.relu\(\)"):
        convert_and_verify(model)
    model(INPUT).sum().backward()
    assert network.scale.grad is not None


def test_model_that_checks_activation_type_raises_usage_error():
    model = TwoLayerNet(lambda net, x: net.act(x) * (2 if isinstance(net.act, nn.ReLU) else 1))
    model.act = nn.ReLU()
    with pytest.raises(UsageError, match=r"Tracing TwoLayerNet .* output changed"):
        convert(model, example_input=INPUT)


def test_failed_edit_warns_and_still_converts_activation_modules():
    def call_relu_of_other_type(net, x):
        wrapper = SimpleNamespace(relu=x.clone)
        return wrapper.relu()

    model = nn.Sequential(TwoLayerNet(call_relu_of_other_type), nn.ReLU())
    with pytest.warns(ConversionWarning, match="editing it raised TypeError.*not applied to a"):
        convert_and_verify(model)
    assert get_adact_channels(model) == {"1": 2}


def test_report_lists_converted_and_skipped_activations():
    network = TwoLayerNet(lambda net, x: F.gelu(x) * torch.sigmoid(x))
    model = convert(nn.Sequential(network, nn.ReLU()), "saaf", INPUT, where="0")
    assert conversion_report(model).splitlines() == [
        "Converted: 1",
        "  0.gelu       gelu to saaf, 4 channels on axis -1",
        "Left: 2",
        "  0.sigmoid()  a gate",
        "  1            not chosen by `where`",
    ]

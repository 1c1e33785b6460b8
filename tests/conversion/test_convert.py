"""`convert` on activation modules: initial values, channel axes, selection and errors."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from adactflow import SAAF, AdAct, ConversionWarning, Maxout, UsageError, calibrate, convert
from tests.conversion.networks import INPUT, convert_and_verify, get_adact_channels
from tests.helpers import has_state_dict, perturb_parameters

pytestmark = pytest.mark.filterwarnings("error::adactflow.ConversionWarning")


class LambdaNet(nn.Module):
    """Has the children `layers`, and computes `function(self, *args, **kwargs)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def apply_activation_twice(net, x):
    return net.act(net.fc2(net.act(net.fc1(x))))


def build_reusing_net(activation=None):
    activation = activation or nn.ReLU(inplace=True)
    layers = {"fc1": nn.Linear(3, 4), "fc2": nn.Linear(4, 6), "act": activation}
    return LambdaNet(apply_activation_twice, **layers)


def build_mlp(*activations):
    model = nn.Sequential(nn.Linear(3, 4))
    for activation in activations:
        model.extend([activation, nn.Linear(4, 4)])
    return model


@pytest.mark.parametrize(
    ("activation", "has_kernel"),
    [
        (nn.ReLU(inplace=True), True),
        (nn.LeakyReLU(0.3, inplace=True), True),
        (nn.ReLU6(inplace=True), True),
        (nn.Hardswish(inplace=True), True),
        (nn.GELU(), True),
        (nn.GELU("tanh"), True),
        (nn.SiLU(inplace=True), True),
        (nn.ELU(inplace=True), False),
        (nn.Mish(), False),
        (nn.Tanh(), False),
        (nn.Sigmoid(), False),
    ],
    ids=str,
)
def test_adact_equals_replaced_function_before_and_after_calibration(activation, has_kernel):
    model = build_mlp(activation)
    wide_input = INPUT * 5
    expected = model(wide_input)
    convert_and_verify(model)
    assert (model[1].base is None or model[1].fused_base is not None) == has_kernel
    calibrate(model, INPUT)
    assert_close(model(wide_input), expected)
    assert_close(pickle.loads(pickle.dumps(model))(wide_input), expected)


def test_explicit_init_overrides_replaced_function():
    model = convert(build_mlp(nn.GELU()), example_input=INPUT, init="tanh", hinges=5)
    assert has_state_dict(model[1], AdAct(4, 5, "tanh").state_dict())
    assert model[1].base is None


def test_reused_module_gets_one_activation_per_call_site():
    model = convert_and_verify(build_reusing_net())
    assert get_adact_channels(model) == {"act.0": 4, "act.1": 6}
    model(INPUT).sum().backward()
    assert all(parameter.grad.any() for parameter in model.act.parameters())


def test_module_in_two_attributes_gets_two_activations():
    shared = nn.ReLU()
    assert get_adact_channels(convert_and_verify(build_mlp(shared, shared))) == {"1": 4, "3": 4}


def test_recurrent_block_shares_one_activation_across_steps():
    def apply_cell_repeatedly(net, x):
        for _ in range(len(x)):
            x = net.cell(x)
        return x

    model = LambdaNet(apply_cell_repeatedly, cell=nn.Sequential(nn.Linear(3, 3), nn.ReLU()))
    assert get_adact_channels(convert_and_verify(model)) == {"cell.1": 3}


def test_sequential_wrapper_reused_at_two_widths_gets_two_activations():
    model = convert_and_verify(build_reusing_net(nn.Sequential(nn.ReLU())))
    assert get_adact_channels(model) == {"act.0.0": 4, "act.0.1": 6}


@pytest.mark.parametrize(
    ("transform", "channel_dim"),
    [
        (lambda y: y, 1),
        (lambda y: y.permute(0, 2, 3, 1), -1),
        (lambda y: y.permute(0, 2, 3, 1).contiguous() * 2, -1),
        (lambda y: y.flatten(2), 1),
        (lambda y: y.flatten(2).transpose(1, 2), -1),
        (lambda y: y.transpose(1, 2), 2),
        (lambda y: F.max_pool2d(y, 1) + y.mean((2, 3), keepdim=True), 1),
        (lambda y: y.mean((2, 3)), -1),
        (lambda y: torch.arange(6.0).flip(0)[(y > 0).long()], 1),
    ],
)
def test_channel_axis_is_tracked_when_all_axes_have_equal_size(transform, channel_dim):
    model = LambdaNet(
        lambda net, x: net.act(transform(net.conv(x))), conv=nn.Conv2d(4, 4, 1), act=nn.ReLU()
    )
    assert convert_and_verify(model, torch.randn(4, 4, 4, 4)).act.channel_dim == channel_dim


def test_gates_and_output_bounds_are_skipped():
    def compute_outputs(net, x):
        hidden = net.act(net.fc1(x))
        y = net.fc2(hidden * net.gate(net.squeeze(hidden)) * torch.sigmoid(hidden))
        return net.probability(y), net.variance(y)

    model = LambdaNet(
        compute_outputs,
        fc1=nn.Linear(3, 4),
        squeeze=nn.Linear(4, 4),
        fc2=nn.Linear(4, 2),
        act=nn.ReLU(),
        gate=nn.Sigmoid(),
        probability=nn.Sigmoid(),
        variance=nn.Softplus(),
    )
    assert get_adact_channels(convert_and_verify(model)) == {"act": 4}


def test_module_reused_as_output_bound_is_converted_only_at_hidden_call_site():
    model = convert_and_verify(build_reusing_net(nn.Sigmoid()))
    assert get_adact_channels(model) == {"act.0": 4}
    assert isinstance(model.act[1], nn.Sigmoid)


def test_prelu_and_unexecuted_activation_are_named_in_warning():
    body = nn.Sequential(nn.Linear(3, 4), nn.PReLU(), nn.Linear(4, 4), nn.ReLU())
    model = LambdaNet(lambda net, x: net.body(x), body=body, unused=nn.GELU())
    with pytest.warns(ConversionWarning, match=r"trained already\): body.1.prelu.*reached.*unused"):
        convert_and_verify(model)
    assert get_adact_channels(model) == {"body.3": 4}


def test_fully_converted_model_raises_usage_error():
    model = convert_and_verify(build_mlp(nn.Mish()))
    with pytest.raises(UsageError, match="No fixed activation"):
        convert(model, example_input=INPUT)


@pytest.mark.parametrize("activation", ["relu", nn.GELU()])
def test_transformer_encoder_fast_path_does_not_bypass_activations(activation):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, activation, batch_first=True)
    x = torch.randn(2, 5, 8)
    model = convert_and_verify(nn.TransformerEncoder(layer, 2).eval(), x)
    assert get_adact_channels(model) == {"layers.0.activation": 16, "layers.1.activation": 16}
    padding_mask = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = perturb_parameters(model)(x, src_key_padding_mask=padding_mask)
    with torch.no_grad():
        assert_close(model(x, src_key_padding_mask=padding_mask), expected)


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("output", {"head.1"}),
        ("body", {"body.act.0", "body.act.1"}),
        ("body.act.1", {"body.act.1"}),
        (["*.act.0", "head.*"], {"body.act.0", "head.1"}),
    ],
)
def test_where_selects_activations(where, expected):
    head = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 1))
    model = LambdaNet(lambda net, x: net.head(net.body(x)), body=build_reusing_net(), head=head)
    assert get_adact_channels(convert_and_verify(model, where=where)).keys() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": ["act", "layer4.*"]}, r"'layer4.\*' matches no activation.*act.0, act.1"),
        ({"activation": "adcat"}, "did you mean adact"),
        ({"activation": nn.PReLU()}, "instance of PReLU.*pass its class"),
        ({"hinge": 5}, "did you mean hinges"),
        ({"hinges": 1}, "at least 2"),
        ({"example_input": None}, "example_input"),
        ({"activation": "maxout"}, "wider layer"),
    ],
)
def test_invalid_option_raises_and_leaves_model_unchanged(options, message):
    model = build_reusing_net()
    original_repr = repr(model)
    with pytest.raises(UsageError, match=message):
        convert(model, **{"example_input": INPUT} | options)
    assert repr(model) == original_repr
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_convert_preserves_device_dtype_modes_state_dict_and_rng_state(device):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
    model.extend([nn.Linear(4, 4), nn.ReLU().eval()]).to(device, torch.float64)
    state_dict = copy.deepcopy(model.state_dict())
    rng_state = torch.get_rng_state()
    convert(model, lambda channels: perturb_parameters(SAAF(channels)), INPUT.double())
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert [layer.training for layer in model] == [True] * 5 + [False]
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {(device, torch.float64)}
    assert_close({key: model.state_dict()[key] for key in state_dict}, state_dict, rtol=0, atol=0)


@pytest.mark.parametrize("example_input", [(INPUT, 2.0), {"x": INPUT, "scale": 2.0}])
def test_example_input_can_hold_several_arguments(example_input):
    model = LambdaNet(lambda net, x, scale: net.body(x) * scale, body=build_mlp(nn.ReLU()))
    assert get_adact_channels(convert(model, example_input=example_input)) == {"body.1": 4}


def test_factory_without_channel_dim_receives_channels_on_axis_1():
    model = build_mlp(nn.ReLU())
    x = torch.randn(2, 7, 3)
    expected = model(x)
    convert(model, lambda channels: nn.PReLU(channels, init=0.0), x)
    assert_close(model(x), expected)


def test_maxout_widens_preceding_layer_and_norm():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))
    x = torch.randn(2, 3, 5, 5)
    convert(model, "maxout", x, pieces=3)
    assert (model[0].out_channels, model[1].num_features, type(model[2])) == (12, 12, Maxout)
    model(x).square().sum().backward()
    assert model[0].weight.grad.flatten(1).any(1).all()


def test_instance_is_a_template_for_each_call_site():
    layers = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 2)
    model, x = nn.Sequential(*layers), torch.randn(2, 4)

    learnable = convert(copy.deepcopy(model), AdAct(8, hinges=5), x)
    fixed = convert(model, nn.LeakyReLU(0.3), x)

    assert [learnable[index].offset.shape for index in (1, 3)] == [(8, 5), (6, 5)]
    assert fixed[1] is not fixed[3]
    assert fixed[3].negative_slope == 0.3

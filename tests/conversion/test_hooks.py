"""Hooks on an activation run as they do in the unconverted model."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from adactflow import ConversionWarning, calibrate, convert
from tests.conversion.networks import INPUT, LayerLoopNet, ReusedModuleNet, ThreeLayerBase

pytestmark = pytest.mark.filterwarnings("error::adactflow.ConversionWarning")


class SingleCallNet(ThreeLayerBase):
    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class OutputBoundNet(ThreeLayerBase):
    """The second call site is not converted."""

    def forward(self, x):
        return self.act(self.fc2(self.act(self.fc1(x))))


class TwoAttributeNet(ThreeLayerBase):
    def __init__(self, act=None):
        super().__init__(act=act)
        self.alias = self.act

    def forward(self, x):
        return self.fc3(self.alias(self.fc2(self.act(self.fc1(x)))))


def double_output(module, args, output):
    return 2 * output


def register_all_hooks(module, records):
    """Register one hook of each type, which records its tensor and then changes it."""

    def record_and_scale(tensor):
        records.append(tensor.detach().clone())
        return 1.5 * tensor

    return [
        module.register_forward_pre_hook(lambda _, args: record_and_scale(args[0])),
        module.register_forward_hook(lambda *args: record_and_scale(args[3]), with_kwargs=True),
        module.register_full_backward_pre_hook(lambda _, grads: (record_and_scale(grads[0]),)),
        module.register_full_backward_hook(lambda _, grads, __: (record_and_scale(grads[0]),)),
    ]


def compute_output_and_gradient(model):
    x = INPUT.clone().requires_grad_()
    output = model(x)
    return output, torch.autograd.grad(output.square().sum(), x)


@pytest.mark.parametrize(
    ("build_model", "is_registered_first"),
    [
        (ReusedModuleNet, False),
        (LayerLoopNet, False),
        (ReusedModuleNet, True),
        (SingleCallNet, True),
        (lambda: SingleCallNet(act=nn.Mish()), True),
        (lambda: OutputBoundNet(act=nn.Sigmoid()), True),
        (TwoAttributeNet, True),
    ],
)
def test_hooks_run_once_per_call_until_removed(build_model, is_registered_first):
    plain = build_model()
    model = copy.deepcopy(plain)
    expected_without_hooks = compute_output_and_gradient(plain)
    expected_records, records = [], []
    register_all_hooks(plain.act, expected_records)
    if is_registered_first:
        handles = register_all_hooks(model.act, records)
        convert(model, example_input=INPUT)
    else:
        handles = register_all_hooks(convert(model, example_input=INPUT).act, records)
    records.clear()
    expected = compute_output_and_gradient(plain)
    assert_close(compute_output_and_gradient(model), expected, rtol=1e-4, atol=1e-5)
    assert_close(records, expected_records, rtol=1e-4, atol=1e-5)

    for handle in handles:
        handle.remove()
    assert_close(compute_output_and_gradient(model), expected_without_hooks)


def test_hook_receives_the_module_in_the_attribute():
    model = convert(ReusedModuleNet(), example_input=INPUT)
    modules = []
    model.act.register_forward_hook(lambda module, *_: modules.append(module))
    model(INPUT)
    assert modules == [model.act, model.act]


@pytest.mark.parametrize("where", ["all", "act"])
def test_module_in_two_attributes_shares_only_earlier_hooks(where):
    model = TwoAttributeNet()
    model.act.register_forward_hook(double_output)
    expected = model(INPUT)
    convert(model, example_input=INPUT, where=where)
    calibrate(model, INPUT)  # its hook for 4 channels must not see the input with 6
    assert_close(pickle.loads(pickle.dumps(model))(INPUT), expected)


def test_failed_conversion_leaves_hooks_on_original_module():
    model = SingleCallNet()
    model.unused = nn.ReLU()
    handle = model.act.register_forward_hook(double_output)
    expected = model(INPUT)
    with pytest.raises(ConversionWarning, match="unused"):
        convert(model, example_input=INPUT)
    assert torch.equal(model(INPUT), expected)
    handle.remove()
    assert not model.act._forward_hooks


def test_compiled_model_runs_hook_on_reused_activation():
    model = convert(ReusedModuleNet(), example_input=INPUT)
    model.act.register_forward_hook(double_output)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(INPUT), model(INPUT))

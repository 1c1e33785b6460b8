"""A converted model works with copying, pickling, tracing, compiling and the meta device."""

import copy
import gc
import pickle
import re
import weakref

import accelerate
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import fx, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor

import adactflow
from adactflow import AdAct, convert, curve_parameters, parameter_groups
from tests.conversion import networks
from tests.conversion.networks import INPUT, convert_and_perturb, get_adact_channels
from tests.helpers import ROOT, perturb_parameters, run_python

PIECEWISE_PLUGINS = ["adact", "saaf", "apl", "plu", "prelu"]

FRESH_PROCESS_SCRIPT = """
import torch
from torch.testing import assert_close

pickled, x, expected = torch.load("pickled.pt", weights_only=False)
assert_close(pickled(x), expected)

import adactflow
from tests.conversion.networks import build_combined_network

model = adactflow.convert(build_combined_network(), example_input=x)
model.load_state_dict(torch.load("state_dict.pt"))
assert_close(model(x), expected)

model = build_combined_network()
model.load_state_dict(pickled.state_dict(), strict=False)
assert torch.equal(adactflow.load_curves(model, "curves.safetensors")(x), expected)

class CommandLineModel(torch.nn.Module):
    def forward(self, x):
        return self.fc(torch.relu(self.fc(torch.relu(self.fc(x)))))

model = CommandLineModel()
model.fc = torch.nn.Linear(3, 3)
print(adactflow.conversion_report(adactflow.convert(model, "gelu", x)))
"""


def compute_output_and_gradients(model):
    output = model(INPUT)
    return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))


@pytest.mark.parametrize(
    "transform",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model: torch.export.export(model, (INPUT,)).module(),
        lambda model: torch.export.export(model, (INPUT,), strict=True).module(),
        lambda model: copy.deepcopy(fx.symbolic_trace(model)),
        lambda model: pickle.loads(pickle.dumps(fx.symbolic_trace(model))),
    ],
    ids=["deepcopy", "pickle", "compile", "export", "strict-export", "fx", "fx-pickle"],
)
def test_transformed_model_gives_same_output(transform):
    torch.compiler.reset()
    model = convert_and_perturb(networks.build_combined_network())
    assert_close(transform(model)(INPUT), model(INPUT), rtol=1e-5, atol=1e-5)


def test_model_compiled_before_conversion_gives_eager_gradients():
    torch.compiler.reset()
    model = networks.SubclassNet()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(INPUT)
    convert_and_perturb(compiled)
    assert_close(compute_output_and_gradients(compiled), compute_output_and_gradients(model))


def test_deepcopy_shares_no_activation():
    model = convert_and_perturb(networks.FunctionalNet())
    expected = model(INPUT)
    perturb_parameters(copy.deepcopy(model))
    assert torch.equal(model(INPUT), expected)


def test_converted_model_can_be_garbage_collected():
    model = convert_and_perturb(networks.FunctionalNet())
    model(INPUT)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_pickle_names_only_runtime_module_of_conversion():
    in_place_network = networks.ReusedModuleNet(act=F.elu_)
    model = convert_and_perturb(networks.build_combined_network().append(in_place_network))
    content = pickle.dumps(model, protocol=2)
    module_names = set(re.findall(rb"adactflow\.(?:conversion|migrations)[\w.]*", content))
    assert module_names == {b"adactflow.conversion.runtime"}


def test_fresh_process_loads_saved_models_and_converts_command_line_source(tmp_path):
    """The scenarios share one process, because its imports take most of the time."""
    model = convert_and_perturb(networks.build_combined_network())
    adactflow.calibrate(model, INPUT)
    torch.save((model, INPUT, model(INPUT)), tmp_path / "pickled.pt")
    torch.save(model.state_dict(), tmp_path / "state_dict.pt")
    adactflow.save_curves(model, tmp_path / "curves.safetensors")
    result = run_python("-c", FRESH_PROCESS_SCRIPT, cwd=tmp_path, PYTHONPATH=ROOT)
    assert result.stdout.startswith("Converted: 2")


def test_deepcopy_of_transformer_decoder_keeps_activation():
    x = torch.randn(3, 2, 8)
    model = convert_and_perturb(nn.TransformerDecoderLayer(8, 2, 16, 0.0), (x, x))
    assert_close(copy.deepcopy(model)(x, x), model(x, x))


@pytest.mark.parametrize("activation", [*PIECEWISE_PLUGINS, lambda channels: nn.PReLU(channels)])
def test_fx_trace_keeps_activations_as_modules(activation):
    model = convert_and_perturb(networks.SubclassNet(), activation=activation)
    traced = fx.symbolic_trace(model)
    assert set(curve_parameters(traced)) == set(curve_parameters(model))
    assert_close(traced(INPUT), model(INPUT))


def test_fx_traces_activation_as_root_module():
    activation = perturb_parameters(AdAct(3, base="gelu"))
    assert_close(fx.symbolic_trace(activation)(INPUT), activation(INPUT))


def test_feature_extractor_finds_activations_by_path():
    x = torch.randn(2, 3, 32, 32)
    resnet = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
    model = convert_and_perturb(resnet.eval(), x)
    outputs = {}
    for path in ("layer1.0.relu.0", "layer3", "fc"):
        model.get_submodule(path).register_forward_hook(
            lambda module, inputs, output, path=path: outputs.update({path: output})
        )
    model(x)
    expected = dict(outputs)
    assert_close(create_feature_extractor(model, list(expected))(x), expected)


@pytest.mark.parametrize("activation", PIECEWISE_PLUGINS)
def test_model_converted_on_meta_device_can_be_materialized(activation):
    plain = networks.SubclassNet()
    with torch.device("meta"):
        meta_model = convert(networks.SubclassNet(), activation, torch.empty(2, 3))
    assert all(tensor.is_meta for tensor in meta_model.state_dict().values())

    model = copy.deepcopy(meta_model).to_empty(device="cpu")
    model.load_state_dict(plain.state_dict(), strict=False)
    assert_close(model(INPUT), convert(copy.deepcopy(plain), activation, INPUT)(INPUT))

    reference = convert_and_perturb(plain, activation=activation)
    meta_model.load_state_dict(reference.state_dict(), assign=True)
    assert_close(meta_model(INPUT), reference(INPUT))


@pytest.mark.parametrize("class_name", ["AdAct", "SAAF", "APL", "PLU", "PReLU"])
def test_to_empty_and_reset_parameters_restore_initial_values(class_name):
    activation_class = getattr(adactflow, class_name)
    expected = activation_class(3).state_dict()
    with torch.device("meta"):
        activation = activation_class(3)
    assert all(parameter.is_meta for parameter in activation.parameters())
    assert_close(activation.to_empty(device="cpu").state_dict(), expected)
    perturb_parameters(activation).reset_parameters()
    assert_close(activation.state_dict(), expected)


def test_each_activation_takes_device_and_dtype_of_its_layer():
    class Model(networks.ThreeLayerBase):
        def __init__(self):
            super().__init__()
            self.fc2.double()
            self.fc3.to("meta")

        def forward(self, x):
            x = self.act(self.fc2(self.act(self.fc1(x)).double()))
            return self.act(self.fc3(x.to("meta", torch.float32)))

    model = convert(Model(), example_input=INPUT)
    actual = [(act.offset.device.type, act.offset.dtype) for act in model.act]
    assert actual == [("cpu", torch.float32), ("cpu", torch.float64), ("meta", torch.float32)]
    assert model(INPUT).is_meta


def test_model_offloaded_by_accelerate_matches_ordinary_model():
    model = networks.SubclassNet()
    reference = convert(copy.deepcopy(model), example_input=INPUT)
    convert_and_perturb(accelerate.cpu_offload(model, torch.device("cpu")))
    for path in get_adact_channels(model):
        reference.get_submodule(path).load_state_dict(model.get_submodule(path).state_dict())
    assert_close(model(INPUT), reference(INPUT))


def test_refine_updates_optimizer_and_ema_copy():
    model = convert_and_perturb(networks.ReusedModuleNet(), hinges=5)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75))
    ema.update_parameters(model)
    points = INPUT[0]
    old_values = model.act[0].curves(points)
    new_values = perturb_parameters(model).act[0].curves(points)
    optimizer = torch.optim.SGD(model.parameters())
    adactflow.refine(model, 9, optimizer, copies=[ema])
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())
    ema.update_parameters(model)
    assert_close(ema.module.act[0].curves(points), 0.75 * old_values + 0.25 * new_values)


def test_loading_refined_state_dict_keeps_optimizer_attached():
    refined = convert_and_perturb(networks.ReusedModuleNet(), hinges=5)
    model = copy.deepcopy(refined)
    optimizer = torch.optim.SGD(curve_parameters(model))
    adactflow.refine(refined, 9)
    model.load_state_dict(perturb_parameters(refined).state_dict())
    assert_close(compute_output_and_gradients(model), compute_output_and_gradients(refined))
    model(INPUT).sum().backward()
    optimizer.step()
    assert not torch.equal(model.act[0].offset, refined.act[0].offset)


def test_parameter_groups_include_built_in_and_converted_activations():
    model = nn.Sequential(nn.Linear(3, 4), AdAct(4), nn.Linear(4, 4), nn.ReLU(), nn.BatchNorm1d(4))
    convert(model, lambda channels: nn.PReLU(channels), INPUT)
    expected = [model[1].offset, model[3].activation.weight]
    assert list(map(id, curve_parameters(model))) == list(map(id, expected))

    model[0].requires_grad_(False)
    groups = parameter_groups(model, lr=1e-3, curve_lr=2e-2, weight_decay=0.05)
    weight_group, curve_group = torch.optim.AdamW(groups).param_groups
    assert (weight_group["lr"], weight_group["weight_decay"]) == (1e-3, 0.05)
    assert (curve_group["lr"], curve_group["weight_decay"]) == (2e-2, 0)
    assert set(curve_group["params"]) == set(expected)
    assert set(weight_group["params"]) == {*model[2].parameters(), *model[4].parameters()}
    optimizer = torch.optim.SGD(parameter_groups(model), lr=0.5)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.5]

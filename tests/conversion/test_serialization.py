"""`save_curves`, `load_curves`, and the state dicts of converted models."""

import copy
import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import adactflow
from adactflow import SAAF, AdAct, UsageError, convert, load_curves, save_curves
from adactflow.conversion import curves_file, serialization
from tests.conversion import networks
from tests.conversion.networks import INPUT, FunctionalNet, ReusedModuleNet, convert_and_perturb
from tests.helpers import perturb_parameters


class SingleCallNet(networks.ThreeLayerBase):
    """Has the name and the layers of `ReusedModuleNet`, but other call sites."""

    def forward(self, x):
        return self.fc3(self.act(self.fc2(self.fc1(x))))


SingleCallNet.__name__ = ReusedModuleNet.__name__


@pytest.fixture
def curves_path(tmp_path):
    return tmp_path / "curves.safetensors"


def read_manifest(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["adactflow"])


def write_manifest(path, manifest):
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors, path, {"adactflow": json.dumps(manifest)})


@pytest.mark.parametrize(
    "options", [{}, {"activation": SAAF, "segments": 6}, {"hinges": torch.tensor([-1.0, 0, 2])}]
)
def test_load_curves_restores_output_without_running_model(options, curves_path):
    plain = networks.build_combined_network()
    model = convert_and_perturb(copy.deepcopy(plain), **options)
    adactflow.calibrate(model, INPUT)
    save_curves(model, curves_path)
    assert plain.state_dict().keys().isdisjoint(safetensors.torch.load_file(curves_path))
    with plain.register_forward_pre_hook(lambda *_: pytest.fail("load_curves ran the model")):
        assert load_curves(plain, curves_path) is plain
    assert torch.equal(plain(INPUT), model(INPUT))
    assert adactflow.conversion_report(plain) == adactflow.conversion_report(model)


def test_apply_conversion_accepts_json_and_then_state_dict():
    model = convert_and_perturb(networks.build_combined_network(), hinges=torch.arange(-4.0, 5))
    conversion = serialization.describe_conversion(model)
    assert json.loads(json.dumps(conversion)) == conversion
    loaded = networks.build_combined_network()
    serialization.apply_conversion(loaded, conversion, "last.ckpt")
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded(INPUT), model(INPUT))


def test_save_curves_writes_keys_of_format_2(curves_path):
    save_curves(convert(FunctionalNet(), example_input=INPUT, where="relu"), curves_path)
    manifest = read_manifest(curves_path)
    keys = "format", "replacements", "left", "model", "weights", "rows", "pretrained"
    assert tuple(manifest) == keys
    spec = {"channels": 4, "channel_dim": -1, "in_place": False, "weights": "../fc1/bias"}
    location = "F.relu in FunctionalNet.forward"
    site_keys = manifest["replacements"][0]["routes"][0].pop("keys")
    assert site_keys == ["relu() after fc1, among 1", "relu() 1 of 1 in forward", "relu() 1 of 1"]
    assert manifest["replacements"] == [
        {
            "path": "relu",
            "activation": "adact",
            "is_plugin": True,
            "arguments": {},
            "replaces": ["relu"],
            "curves": [{"label": "relu", **spec, "keyword": False}],
            "routes": [{"owner": "..", "location": location, "members": []}],
            "caller": None,
        }
    ]


def test_round_trip_of_wrapped_model_with_refined_reconverted_and_built_in_activations(curves_path):
    x = INPUT.double()
    plain = nn.Sequential(ReusedModuleNet(), AdAct(3), FunctionalNet()).double()
    model = copy.deepcopy(plain)
    convert(model[2], "gelu", x, where="relu")
    convert(model, "prelu", x, where="0.act.1")
    adactflow.refine(convert_and_perturb(model, x), 12)
    expected = model(x)
    model[0] = checkpoint_wrapper(model[0])
    save_curves(torch.compile(model), curves_path)
    assert torch.equal(load_curves(plain, curves_path)(x), expected)


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, torch.compile])
def test_conversion_and_curves_load_into_model_with_inner_wrappers(wrap, curves_path):
    def build_model():
        torch.manual_seed(0)
        return wrap(nn.Sequential(wrap(ReusedModuleNet()), wrap(FunctionalNet())))

    model = convert_and_perturb(build_model())
    save_curves(model, curves_path)
    described = build_model()
    serialization.apply_conversion(described, serialization.describe_conversion(model), "last.ckpt")
    described.load_state_dict(model.state_dict())
    with torch.compiler.set_stance("force_eager"):
        for loaded in (described, load_curves(build_model(), curves_path)):
            assert loaded.state_dict().keys() == model.state_dict().keys()
            assert torch.equal(loaded(INPUT), model(INPUT))


def test_round_trip_of_submodule_of_converted_model(curves_path):
    plain = networks.SubclassNet()
    submodule = convert_and_perturb(nn.Sequential(nn.Identity(), copy.deepcopy(plain)))[1]
    save_curves(submodule, curves_path)
    assert torch.equal(load_curves(plain, curves_path)(INPUT), submodule(INPUT))


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (networks.Autoencoder, "ReusedModuleNet in the file, but Autoencoder here"),
        (lambda: ReusedModuleNet((4, 5)), r"fc2.weight is \[6, 4\] in the file, but \[5, 4\] here"),
        (lambda: ReusedModuleNet(act=nn.GELU()), "act is relu in the file, but gelu here"),
        (lambda: ReusedModuleNet(act=nn.Identity()), "another architecture"),
        (SingleCallNet, "not in this model's source"),
        (lambda: convert_and_perturb(ReusedModuleNet()), "converted already"),
    ],
)
def test_load_curves_rejects_other_architecture_unchanged(build_model, message, curves_path):
    save_curves(convert_and_perturb(ReusedModuleNet()), curves_path)
    model = build_model()
    original_repr = repr(model)
    original_class = type(model)
    expected = model(INPUT)
    with pytest.raises(UsageError, match=message):
        load_curves(model, curves_path)
    assert repr(model) == original_repr
    assert type(model) is original_class
    assert torch.equal(model(INPUT), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "injected:make"}, "Unknown activation"),
        ({"arguments": {"base": "injected.make"}}, "Unknown base"),
        ({"path": "tanh if __import__('injected') else x"}, "damaged"),
        ({"path": 3}, "damaged"),
        ({"curves": 3}, "damaged"),
        ({"curves": [None, None], "replaces": ["tanh", "tanh"]}, "damaged"),
        ({"replaces": []}, "damaged"),
        ({"arguments": []}, "damaged"),
        ({"routes": [{"owner": "..", "location": "", "members": ["x"]}]}, "damaged"),
    ],
)
def test_load_curves_rejects_invalid_manifest_without_running_its_code(
    changes, message, curves_path, monkeypatch
):
    monkeypatch.syspath_prepend(curves_path.parent)
    curves_path.with_name("injected.py").write_text("raise SystemExit")
    save_curves(convert_and_perturb(FunctionalNet()), curves_path)
    manifest = read_manifest(curves_path)
    manifest["replacements"][-1] |= changes
    write_manifest(curves_path, manifest)
    model = FunctionalNet()
    with pytest.raises(UsageError, match=message):
        load_curves(model, curves_path)
    assert type(model) is FunctionalNet
    assert list(model._modules) == ["fc1", "fc2", "fc3"]


class OriginalSource(networks.ThreeLayerBase):
    def forward(self, x):
        out = self.act(self.fc1(x))
        out = self.act(self.fc2(out) * 2)
        out = self.fc3(self.act(out - 1))
        return self.fc1(F.relu(out) + 1).sum(1, keepdim=True) + self.fc1(F.relu(-out))


class InspectsActivation(OriginalSource):
    def forward(self, inputs):
        assert self.act is not None
        hidden = self.act(self.fc2(self.act(self.fc1(inputs)) if self.act else inputs) * 2)
        hidden = self.fc3(self.act(hidden - 1))
        return self.fc1(hidden.relu() + 1).sum(1, keepdim=True) + self.fc1(torch.relu(-hidden))


def compute_in_helper(network, x):
    out = network.act(network.fc2(network.act(network.fc1(x))) * 2)
    out = network.fc3(network.act(out - 1))
    return network.fc1(F.relu(out) + 1).sum(1, keepdim=True) + network.fc1(F.relu(-out))


class MovesCodeToHelper(OriginalSource):
    def forward(self, x):
        return self._forward_impl(x)

    def _forward_impl(self, x):
        return compute_in_helper(self, x)


class OriginalBranches(networks.ThreeLayerBase):
    def forward(self, x):
        first = self.act(self.fc1(x))
        second = self.act(self.fc2(F.pad(x, (0, 1))))
        return self.fc3(second) + self.fc3(self.fc2(first))


class ReordersBranches(OriginalBranches):
    def forward(self, x):
        second = self.act(self.fc2(F.pad(x, (0, 1))))
        first = self.act(self.fc1(x))
        return self.fc3(second) + self.fc3(self.fc2(first))


@pytest.mark.parametrize("edited_class", [InspectsActivation, MovesCodeToHelper, ReordersBranches])
def test_load_curves_survives_source_edit_that_changes_no_call(edited_class, curves_path):
    model = edited_class.__base__()
    edited = edited_class()
    edited.load_state_dict(model.state_dict())
    save_curves(convert_and_perturb(model), curves_path)
    assert len(adactflow.curve_parameters(model)) == (2 if edited_class is ReordersBranches else 5)
    assert_close(load_curves(edited, curves_path)(INPUT), model(INPUT))


def test_load_curves_rejects_missing_truncated_and_unrelated_files(curves_path):
    with pytest.raises(UsageError, match="Cannot read"):
        load_curves(FunctionalNet(), curves_path)
    save_curves(convert_and_perturb(FunctionalNet()), curves_path)
    for content in (b"", curves_path.read_bytes()[:-9], safetensors.torch.save({"x": INPUT})):
        curves_path.write_bytes(content)
        with pytest.raises(UsageError, match="damaged, or not from save_curves"):
            load_curves(FunctionalNet(), curves_path)


def test_load_curves_rejects_newer_format(curves_path):
    save_curves(convert_and_perturb(FunctionalNet()), curves_path)
    write_manifest(curves_path, {"format": curves_file.FORMAT_VERSION + 1})
    with pytest.raises(UsageError, match="later release"):
        load_curves(FunctionalNet(), curves_path)


def test_load_curves_does_not_report_unrelated_type_error_as_damage(curves_path, monkeypatch):
    save_curves(convert_and_perturb(FunctionalNet()), curves_path)
    monkeypatch.setattr(serialization, "fuse", None)
    with pytest.raises(TypeError, match="not callable"):
        load_curves(FunctionalNet(), curves_path)


def test_save_curves_rejects_unconverted_model(curves_path):
    with pytest.raises(UsageError, match="convert it first"):
        save_curves(FunctionalNet(), curves_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": lambda channels: SAAF(channels)}, "only installed plugins"),
        ({"init": torch.sin}, "give a name or numbers"),
        ({"activation": "maxout"}, "changes the weights"),
    ],
)
def test_save_curves_rejects_conversion_that_cannot_be_loaded(options, message, curves_path):
    model = convert(nn.Sequential(nn.Linear(3, 4), nn.ReLU()), example_input=INPUT, **options)
    with pytest.raises(UsageError, match=message):
        save_curves(model, curves_path)
    assert not curves_path.exists()


@pytest.mark.parametrize(
    ("saved_activation", "other_activation", "options"),
    [
        (nn.ReLU(), nn.GELU(), {}),
        (nn.GELU(), nn.GELU("tanh"), {}),
        (nn.ELU(), nn.ELU(2), {}),
        (nn.RReLU(), nn.ELU(), {}),
        (nn.ReLU(), nn.LeakyReLU(0.2), {}),
        (nn.ReLU(), nn.ReLU(), {"tails": "clamp"}),
        (nn.ReLU(), nn.ReLU(), {"hinges": 5}),
    ],
    ids=str,
)
def test_state_dict_loads_only_into_same_conversion(saved_activation, other_activation, options):
    saved = convert_and_perturb(ReusedModuleNet(act=saved_activation)).state_dict()
    state_dict = safetensors.torch.load(safetensors.torch.save(saved))
    same_model = convert_and_perturb(ReusedModuleNet(act=copy.deepcopy(saved_activation)))
    same_model.load_state_dict(state_dict)
    assert_close(same_model.state_dict(), saved)

    other_model = convert_and_perturb(ReusedModuleNet(act=other_activation), **options)
    expected = copy.deepcopy(other_model.act.state_dict())
    with pytest.raises(RuntimeError, match=r"another conversion|size mismatch"):
        other_model.load_state_dict(state_dict, strict=False)
    assert_close(other_model.act.state_dict(), expected)


def test_weighted_average_of_state_dicts_loads():
    model = convert_and_perturb(ReusedModuleNet())
    first = model.state_dict()
    second = perturb_parameters(copy.deepcopy(model)).state_dict()
    average = {key: 0.3 * first[key] + 0.7 * second[key] for key in first}
    model.load_state_dict(average)
    assert_close(model.act[0].offset.detach(), average["act.0.offset"])

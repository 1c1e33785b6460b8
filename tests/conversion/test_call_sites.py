"""Each call site calls its own activation. Outputs are compared with explicit calls of them."""

import copy
import importlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from adactflow import ConversionWarning, UsageError, conversion_report, convert
from tests.conversion import networks
from tests.conversion.networks import (
    INPUT,
    FunctionalNet,
    LayerLoopNet,
    ThreeLayerBase,
    convert_and_perturb,
    convert_and_verify,
    get_adact_channels,
)

pytestmark = pytest.mark.filterwarnings("error::adactflow.ConversionWarning")

MODEL_SOURCE = """
import torch, torch.nn.functional as F
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = torch.nn.Linear(3, 4)
        self.fc2 = torch.nn.Linear(4, 6)
        self.act = torch.nn.GELU()
    def forward(self, x):
        return self.act(self.fc2(F.relu(self.act(self.fc1(x)))))
"""


def apply_in_order(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


def test_methods_use_their_activations_in_any_call_order():
    model = convert_and_perturb(networks.Autoencoder())
    latent = apply_in_order(INPUT, model.fc1, model.act[0])
    output = apply_in_order(latent, model.fc2, model.act[1], model.fc3)
    cases = [(model.encode, INPUT, latent), (model.decode, latent, output), (model, INPUT, output)]
    for method, x, expected in random.Random(0).choices(cases, k=20):
        assert torch.equal(method(x), expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_call_site_gives_correct_gradients(use_reentrant):
    class Model(ThreeLayerBase):
        def forward(self, x):
            x = self.act(self.fc1(x))
            x = checkpoint(lambda h: self.act(self.fc2(h)), x, use_reentrant=use_reentrant)
            return self.act(self.fc3(x))

    model = convert_and_perturb(Model((4, 4)))
    reference = copy.deepcopy(model)
    model(INPUT).square().sum().backward()
    hidden = apply_in_order(INPUT, reference.fc1, reference.act[0], reference.fc2, reference.act[1])
    reference.act[2](reference.fc3(hidden)).square().sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


class OptionalBranchNet(ThreeLayerBase):
    def forward(self, x, skip_branch=False):
        x = self.act(self.fc1(x))
        if not skip_branch:
            x = x + self.act(self.fc2(x))
        return self.act(self.fc3(x))


def test_skipping_branch_does_not_shift_later_activations():
    model = convert_and_perturb(OptionalBranchNet((4, 4)))
    expected = apply_in_order(INPUT, model.fc1, model.act[0], model.fc3, model.act[2])
    assert_close(model(INPUT, skip_branch=True), expected)


def test_unexecuted_branch_warns_and_keeps_original_function():
    with pytest.warns(ConversionWarning, match=r"not reached.*self.act \(2 of 3\) in Optional"):
        model = convert_and_perturb(OptionalBranchNet((4, 4)), (INPUT, True))
    hidden = model.act[0](model.fc1(INPUT))
    assert_close(model(INPUT), model.act[1](model.fc3(hidden + model.fc2(hidden).relu())))


def test_exceptions_and_concurrent_calls_do_not_affect_output():
    model = convert_and_perturb(networks.ReusedModuleNet())
    expected = model(INPUT)
    with model.fc2.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(INPUT)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(output, expected) for output in pool.map(model, [INPUT] * 200))


class EnumerateLoopNet(LayerLoopNet):
    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index < 2:
                x = self.act(x)
        return x


class RangeLoopNet(LayerLoopNet):
    def forward(self, x):
        for index in range(len(self.layers) - 1):
            x = self.act(self.layers[index](x))
        return self.layers[2](x)


class ZipLoopNet(LayerLoopNet):
    def forward(self, x):
        for _, layer in zip(range(2), self.layers, strict=False):
            x = self.act(layer(x))
        return self.layers[2](x)


class TupleLoopNet(LayerLoopNet):
    def forward(self, x):
        for layer in (self.layers[0], self.layers[1]):
            x = self.act(layer(x))
        return self.layers[2](x)


@pytest.mark.parametrize(
    "network_class", [LayerLoopNet, EnumerateLoopNet, RangeLoopNet, ZipLoopNet, TupleLoopNet]
)
def test_loop_over_layers_gets_one_activation_per_layer(network_class):
    model = convert_and_perturb(network_class())
    assert get_adact_channels(model) == {"act.0": 4, "act.1": 6}
    fc1, fc2, fc3 = model.layers
    assert_close(model(INPUT), apply_in_order(INPUT, fc1, model.act[0], fc2, model.act[1], fc3))


class LayerDropNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x, dropped_indices=()):
        for index, layer in enumerate(self.layers):
            if index in dropped_indices:
                continue
            x = x + F.relu(layer(x))
        return x


def test_skipping_loop_iterations_does_not_shift_later_activations():
    model = convert_and_perturb(LayerDropNet())
    expected = INPUT + model.relu[2](model.layers[2](INPUT))
    assert_close(model(INPUT, dropped_indices=(0, 1)), expected)


def test_removing_layer_after_conversion_raises_usage_error():
    model = convert_and_perturb(LayerDropNet())
    del model.layers[0]
    with pytest.raises(UsageError, match="had 3 layers"):
        model(INPUT)


class RecurrentNet(ThreeLayerBase):
    def forward(self, x):
        x = self.fc1(x)
        for _ in range(len(x)):
            x = self.act(self.fc2(x))
        return self.fc3(x)


class ShuffledLayersNet(ThreeLayerBase):
    def forward(self, x):
        x = self.fc1(x)
        for layer in random.sample([self.fc2, self.fc2], 2):
            x = self.act(layer(x))
        return self.fc3(x)


class SharedMethodNet(ThreeLayerBase):
    def apply_layer(self, layer, x):
        return self.act(layer(x))

    def forward(self, x):
        return self.fc3(self.apply_layer(self.fc2, self.apply_layer(self.fc1, x)))


class DynamicAttributeNet(ThreeLayerBase):
    def forward(self, x, name="act"):
        return self.fc3(self.act(self.fc2(getattr(self, name)(self.fc1(x)))))


class CheckpointInLoopNet(LayerLoopNet):
    """The lambda runs again during backward, after the loop has finished."""

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = checkpoint(lambda h, layer=layer: self.act(layer(h)), x, use_reentrant=False)
        return self.layers[-1](x)


@pytest.mark.parametrize(
    ("build_model", "channels"),
    [
        (lambda: RecurrentNet((4, 4)), 4),
        (lambda: ShuffledLayersNet((4, 4)), 4),
        (lambda: SharedMethodNet((4, 4)), 4),
        (SharedMethodNet, 1),
        (DynamicAttributeNet, 1),
        (CheckpointInLoopNet, 1),
    ],
)
def test_indistinguishable_calls_share_one_activation(build_model, channels):
    model = build_model()
    reference = copy.deepcopy(model)
    assert get_adact_channels(convert_and_perturb(model)) == {"act": channels}
    reference.act = model.act
    assert_close(model(INPUT[:5]), reference(INPUT[:5]))


def test_activation_passed_as_argument_gets_own_activation():
    class Model(ThreeLayerBase):
        def forward(self, x):
            x = checkpoint(self.act, self.fc1(x), use_reentrant=False)
            return self.fc3(checkpoint(F.gelu, self.act(self.fc2(x)), use_reentrant=False))

    assert get_adact_channels(convert_and_verify(Model())) == {"act.0": 4, "act.1": 6, "gelu": 6}


def test_call_site_that_also_bounds_output_is_skipped():
    class Model(SharedMethodNet):
        def forward(self, x):
            return self.apply_layer(self.fc3, self.fc2(F.relu(self.apply_layer(self.fc1, x))))

    assert get_adact_channels(convert_and_verify(Model(act=nn.Sigmoid()))) == {"relu": 4}


def test_duplicate_call_sites_share_activation():
    class Model(ThreeLayerBase):
        def forward(self, x):
            x = self.act(self.fc1(x + 0)) if self.training else self.act(self.fc1(x))
            return self.fc3(F.gelu(self.fc2(self.act(x))))

        def extract_features(self, x):
            x = self.fc2(x)
            return F.gelu(x)

    model = convert_and_perturb(Model())
    assert get_adact_channels(model) == {"act.0": 4, "act.1": 4, "gelu": 6}
    assert_close(model.train()(INPUT), model.eval()(INPUT))
    hidden = apply_in_order(INPUT, model.fc1, model.act[0], model.act[1])
    assert_close(model.fc3(model.extract_features(hidden)), model(INPUT))


def test_duplicate_loop_shares_activations_and_other_call_site_warns():
    class Model(LayerLoopNet):
        def extract_features(self, x):
            for layer in self.layers[:-1]:
                x = self.act(layer(x))
            return x

        def extract_stem(self, x):
            return self.act(self.layers[0](x) + 1)

    with pytest.warns(ConversionWarning, match=r"input\): \[self.act in Model.extract_stem\]\.$"):
        model = convert_and_perturb(Model())
    assert_close(model.layers[2](model.extract_features(INPUT)), model(INPUT))


def test_training_branch_is_converted_without_running_on_model():
    class Model(FunctionalNet):
        step_count = 0

        def forward(self, x):
            hidden = F.relu(self.fc1(x))
            if self.training:
                self.step_count += 1
                return self.fc3(F.relu(self.fc2(hidden)))
            return hidden

    model = convert(Model(), example_input=INPUT)
    assert get_adact_channels(model) == {"relu.0": 4, "relu.1": 6}
    assert model.step_count == 0


def test_unexecuted_call_site_uses_single_activation_only_at_its_width():
    class Model(ThreeLayerBase):
        def forward(self, x):
            return self.fc2(self.act(self.fc1(x)))

        def apply_activation(self, x):
            return self.act(x)

    model = convert_and_perturb(Model())
    assert get_adact_channels(model) == {"act": 4}
    same_width_input = torch.randn(2, 4)
    assert_close(model.apply_activation(same_width_input), model.act(same_width_input))
    wider_input = torch.randn(2, 6)
    assert_close(model.apply_activation(wider_input), wider_input.relu())


def test_calling_per_call_site_list_raises_usage_error():
    model = convert_and_perturb(networks.ReusedModuleNet())
    with pytest.raises(UsageError, match="call one of them"):
        model.act(model.fc1(INPUT))


def test_module_assigned_after_conversion_is_used_at_every_call_site():
    model = convert_and_perturb(networks.ReusedModuleNet())
    model.act = nn.Tanh()
    assert_close(model(INPUT), model.fc3(model.fc2(model.fc1(INPUT).tanh()).tanh()))


def test_call_sites_in_base_class_helper_and_decorated_method_are_converted():
    model = convert_and_perturb(networks.SubclassNet())
    assert get_adact_channels(model) == {"relu": 4, "tanh": 6, "silu": 5}
    hidden = apply_in_order(INPUT, model.fc1, model.relu, model.fc2, model.tanh, model.fc3)
    assert_close(model(INPUT), apply_in_order(hidden, model.fc4, model.silu, model.fc5) + 1)


@pytest.mark.parametrize("network_class", networks.REWRITTEN_NETWORKS)
def test_conversion_changes_no_class_global_or_other_instance(network_class):
    namespaces = [*network_class.__mro__, networks, F, torch.Tensor]
    other = network_class()
    original_contents = [dict(vars(namespace)) for namespace in namespaces]
    expected = other(INPUT)
    model = convert_and_perturb(copy.deepcopy(other))
    assert [dict(vars(namespace)) for namespace in namespaces] == original_contents
    assert torch.equal(other(INPUT), expected)
    assert isinstance(model, network_class)
    assert type(model).__module__ == network_class.__module__
    assert type(model).__qualname__ == network_class.__qualname__
    assert type(type(model)()) is network_class


def test_rewriting_preserves_closures_mangled_names_defaults_and_assertions():
    scale = 2.0

    class Model(FunctionalNet):
        __factor = 1.0

        def forward(self, x, /, *, gain=3.0):
            assert x.ndim == 2
            super(Model, self).extra_repr()
            hidden = F.leaky_relu(input=self.fc1(x), negative_slope=scale / 10)
            return self.fc2(hidden) * self.__factor * gain

    assert get_adact_channels(convert_and_verify(Model())) == {"leaky_relu": 4}


def test_missing_source_shares_module_and_warns_about_function_call():
    namespace = {}
    exec(MODEL_SOURCE, namespace)
    with pytest.warns(ConversionWarning, match=r"source is not available.*relu\(\)"):
        assert get_adact_channels(convert_and_verify(namespace["Model"]())) == {"act": 1}


def test_source_file_edited_after_import_is_ignored(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source_path = tmp_path / "edited_after_import.py"
    source_path.write_text(MODEL_SOURCE)
    model = importlib.import_module(source_path.stem).Model()
    source_path.write_text(MODEL_SOURCE.replace("return", "return 2 *"))
    with pytest.warns(ConversionWarning, match="source is not available"):
        assert get_adact_channels(convert_and_verify(model)) == {"act": 1}


def test_later_conversions_replace_remaining_call_sites():
    model = networks.SubclassNet()
    for where in ("relu", "silu", "all"):
        convert_and_verify(model, where=where)
    assert get_adact_channels(model) == {"relu": 4, "silu": 5, "tanh": 6}
    assert conversion_report(model).endswith("Left: 0")

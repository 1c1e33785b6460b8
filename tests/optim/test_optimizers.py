"""The behaviour of the optimizers in a plain training loop."""

import copy
import io
import lzma
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from adactflow import SAAF, AdAct, convert
from adactflow.backbones.bypass import Bypass
from adactflow.backbones.committee import Committee
from adactflow.backbones.mlp import mlp
from adactflow.backbones.vgg import vgg
from adactflow.errors import Diverged, UsageError
from adactflow.optim import LM, OLF, OWO, AdActAlgorithm, Anneal, molf
from tests.helpers import has_state_dict
from tests.optim.problems import (
    ALL_OPTIMIZERS,
    FULL_BATCH_OPTIMIZERS,
    build_model_and_optimizer,
    make_dataset,
    train_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

# Written by release 0.7, and never regenerated. For each class: a "pickle" of an optimizer in
# mid-training on `make_dataset()`, its next two "objectives", and then its model's first "outputs".
STORED_OPTIMIZERS_PATH = Path(__file__).parent / "stored/optimizers_0_7.pkl.xz"
STORED_OPTIMIZERS = pickle.loads(lzma.decompress(STORED_OPTIMIZERS_PATH.read_bytes()))


@pytest.mark.parametrize("is_classification", [False, True])
@pytest.mark.parametrize("name", FULL_BATCH_OPTIMIZERS)
def test_objective_decreases_and_is_independent_of_chunk_size(name, is_classification):
    x, y = make_dataset(is_classification)
    state, objectives = train_model(name, x, y)
    assert objectives == sorted(objectives, reverse=True)
    assert objectives[-1] < objectives[0] or name == "owo"  # OWO converges in its first step
    chunked_state, _ = train_model(name, x, y, chunk_size=37)
    assert_close(chunked_state, state, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("name", ["adact", "molf"])
def test_objective_decreases_with_paper_preset(name):
    _, objectives = train_model(name, *make_dataset(), steps=30, preset="paper")
    assert objectives == sorted(objectives, reverse=True)
    assert objectives[-1] < 0.7 * objectives[0]


@pytest.mark.parametrize("name", ALL_OPTIMIZERS)
def test_optimizer_learns_to_classify(name):
    x, _ = make_dataset()
    labels = (x[:, 0] + x[:, 1] > 0).long()
    is_full_batch = name in FULL_BATCH_OPTIMIZERS
    options = {} if is_full_batch else {"lr": 0.03}
    model, optimizer = build_model_and_optimizer(name, is_classification=True, **options)
    for _ in range(4 if is_full_batch else 15):
        optimizer.step(x, labels)
    assert (model(x).argmax(1) == labels).double().mean() > 0.85


class AllocationRecorder(TorchFunctionMode):
    """Records the size of the largest tensor that is not a view."""

    max_element_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result._base is None:
            self.max_element_count = max(self.max_element_count, result.numel())
        return result


@pytest.mark.parametrize("name", [name for name in FULL_BATCH_OPTIMIZERS if name != "anneal"])
def test_working_memory_is_independent_of_row_count(name):
    def measure_largest_tensor(row_count):
        x, y = make_dataset(row_count=row_count)
        _, optimizer = build_model_and_optimizer(name, chunk_size=32)
        with AllocationRecorder() as recorder:
            optimizer.step(x, y)
        return recorder.max_element_count

    assert measure_largest_tensor(640) == measure_largest_tensor(64)


@pytest.mark.parametrize("name", ALL_OPTIMIZERS)
def test_diverged_step_is_rolled_back_and_state_dict_resumes_exactly(name):
    x, y = make_dataset()
    model, optimizer = build_model_and_optimizer(name)
    optimizer.step(x, y)
    assert optimizer.report["multiplies"] > len(x) * 20
    model_state = copy.deepcopy(model.state_dict())
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    with pytest.raises(Diverged):
        optimizer.step(x, y / 0)
    assert has_state_dict(model, model_state)

    resumed_model, resumed_optimizer = build_model_and_optimizer(name)
    resumed_model.load_state_dict(model_state)
    resumed_optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert resumed_optimizer.step(x, y) == optimizer.step(x, y)
    assert has_state_dict(resumed_model, model.state_dict())


@pytest.mark.parametrize("name", ALL_OPTIMIZERS)
def test_first_step_on_non_finite_data_is_rolled_back(name):
    model, optimizer = build_model_and_optimizer(name)
    initial_state = copy.deepcopy(model.state_dict())
    for tensor_index in (0, 1):
        for invalid_value in (torch.nan, torch.inf, 1e200):
            if (name, tensor_index, invalid_value) == ("anneal", 0, 1e200):
                continue  # the next test covers it
            dataset = make_dataset()
            dataset[tensor_index][0, 0] = invalid_value
            with pytest.raises(Diverged):
                optimizer.step(*dataset)
            assert has_state_dict(model, initial_state), (tensor_index, invalid_value)
    optimizer.step(*make_dataset())
    expected_state, _ = train_model(name, *make_dataset(), steps=1)
    assert has_state_dict(model, expected_state)


def test_anneal_trains_through_one_extreme_input():
    x, y = make_dataset()
    x[0, 0] = 1e200
    model, optimizer = build_model_and_optimizer("anneal")
    for _ in range(3):
        optimizer.step(x, y)
    assert (model(x[1:]) - y[1:]).square().mean() < y.var(0).mean() / 2


@pytest.mark.parametrize("name", ALL_OPTIMIZERS)
def test_deep_copy_and_pickle_train_independent_models(name):
    x, y = make_dataset()
    model, optimizer = build_model_and_optimizer(name)
    optimizer.step(x, y)
    state_when_copied = copy.deepcopy(model.state_dict())
    copies = copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))
    objectives = [copied_optimizer.step(x, y) for _, copied_optimizer in copies]
    assert has_state_dict(model, state_when_copied)
    assert objectives == [optimizer.step(x, y)] * 2
    for copied_model, _ in copies:
        assert has_state_dict(copied_model, model.state_dict())


@pytest.mark.parametrize("class_name", STORED_OPTIMIZERS)
def test_optimizer_pickled_by_release_0_7_continues_with_same_results(class_name):
    x, y = make_dataset()
    stored = STORED_OPTIMIZERS[class_name]
    optimizer = pickle.loads(stored["pickle"])
    objectives = [optimizer.step(x, y) for _ in range(2)]
    assert objectives == pytest.approx(stored["objectives"], rel=1e-8)
    expected_outputs = torch.tensor(stored["outputs"], dtype=torch.float64)
    assert_close(optimizer.model(x[:5]), expected_outputs, rtol=1e-8, atol=1e-8)


def test_anneal_discards_state_dict_of_release_0_5():
    _, optimizer = build_model_and_optimizer("anneal")
    state_dict = optimizer.state_dict()
    state_dict["state"] = {"memory": {"started": True, "search": {}}}
    optimizer.load_state_dict(state_dict)
    assert optimizer.memory == {}


@pytest.fixture(scope="module")
def adam_trained_states():
    """The state dicts of the `Committee` and of the `Bypass` after training by Adam."""
    x, y = make_dataset()
    states = {}
    for name in ("anneal", "adact"):
        model, _ = build_model_and_optimizer(name)
        adam = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(300):
            adam.zero_grad()
            (model(x) - y).square().mean().backward()
            adam.step()
        states[type(model)] = model.state_dict()
    return states


@pytest.mark.parametrize("pretraining", ["adam", "same optimizer"])
@pytest.mark.parametrize("name", FULL_BATCH_OPTIMIZERS)
def test_first_step_never_increases_trained_models_loss(name, pretraining, adam_trained_states):
    x, y = make_dataset()
    if pretraining == "adam":
        trained_state = adam_trained_states[Committee if name == "anneal" else Bypass]
    else:
        trained_state, _ = train_model(name, x, y, steps=8)
    model, optimizer = build_model_and_optimizer(name)
    model.load_state_dict(trained_state)
    error_before = (model(x) - y).square().mean()
    # The transforms must not be fitted again. Only their record of the inputs' range may change.
    range_names = "trend.", "whitened.low", "whitened.high", "whitened.output_bound"
    buffers_before = {
        k: v.clone() for k, v in model.named_buffers() if not k.startswith(range_names)
    }
    optimizer.step(x, y)
    assert (model(x) - y).square().mean() <= error_before
    assert_close({name: model.get_buffer(name) for name in buffers_before}, buffers_before)


def test_owo_matches_lstsq_on_dependent_inputs():
    x, y = make_dataset()
    x = torch.cat([x, x[:, :1] - x[:, 1:2], torch.ones_like(x[:, :1])], 1)
    model = nn.Linear(5, 2).double()
    OWO(model).step(x, y)
    assert_close(model(x), x @ torch.linalg.lstsq(x, y, driver="gelsd").solution)


def test_adact_algorithm_trains_saaf_and_molf_leaves_it_fixed():
    x, y = make_dataset()
    adact_model = Bypass([3], 2, 4)
    adact_model.activation = SAAF(4)
    molf_model = copy.deepcopy(adact_model.double())
    adact_optimizer = AdActAlgorithm(adact_model, preset="paper")
    molf_optimizer = molf(molf_model, preset="paper")
    for _ in range(10):
        adact_objective = adact_optimizer.step(x, y)
        molf_objective = molf_optimizer.step(x, y)
    assert adact_model.activation.w_offset.any()
    assert not molf_model.activation.w_offset.any()
    assert adact_objective < molf_objective


@pytest.mark.parametrize("init", ["sigmoid", "tanh", "relu", "leaky_relu"])
def test_adact_algorithm_fits_sine_with_one_unit(init):
    angles = 4 * torch.pi * torch.rand(500, 1).double()
    x = (angles - angles.mean()) / angles.std()
    model = Bypass([1], 1, hidden=1)
    model.activation = AdAct(1, 20, init=init, tails="clamp")
    optimizer = AdActAlgorithm(model.double(), preset="paper")
    assert any(optimizer.step(x, angles.sin()) < 5e-4 for _ in range(100))


def test_olf_minimises_loss_along_adam_update():
    x, y = make_dataset()
    model = nn.Linear(3, 2).double()
    initial_state = copy.deepcopy(model.state_dict())
    OLF(model, max_factor=1e6).step(x, y)
    (model(x) - y).square().sum().backward()
    slope = sum((p.grad * (p - initial_state[name])).sum() for name, p in model.named_parameters())
    assert not has_state_dict(model, initial_state)
    assert abs(slope) < 1e-8


@pytest.mark.parametrize("optimizer_factory", [OLF, molf])
def test_minibatch_step_replays_dropout_and_updates_batch_norm_once(optimizer_factory):
    x = torch.randn(16, 1, 4, 4)
    labels = torch.arange(16) % 2
    model = convert(vgg((1, 4, 4), 2, 1, 8, batch_norm=True, dropout=0.5), "adact", x)
    dropout = model.head[4]
    # With no input of 0, an output of 0 shows that the element was dropped.
    dropout.register_forward_pre_hook(lambda module, args: args[0] + 1)
    reference = copy.deepcopy(model)
    masks = []
    dropout.register_forward_hook(lambda module, args, output: masks.append(output.detach() == 0))
    torch.manual_seed(1)
    reference(x)
    rng_state_after_one_pass = torch.get_rng_state()

    torch.manual_seed(1)
    optimizer = optimizer_factory(model, "cross_entropy")
    first_loss = optimizer.step(x, labels)
    batch_masks = [mask for mask in masks if len(mask) == len(x)]
    assert len(batch_masks) >= 3
    assert all(torch.equal(mask, batch_masks[0]) for mask in batch_masks)
    assert torch.equal(torch.get_rng_state(), rng_state_after_one_pass)
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
    assert min(optimizer.step(x, labels) for _ in range(15)) < first_loss / 2


def test_olf_trains_transformer_attention():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(24, 1))
    x = torch.randn(10, 3, 8)
    optimizer = OLF(model, groups="0.self_attn")
    losses = [optimizer.step(x, x[:, 0, 0]) for _ in range(20)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: LM(Bypass([99], 1, 100)), "at most 48 hidden units"),
        (lambda: AdActAlgorithm(mlp([3], 1)), "use the bypass backbone"),
        (lambda: AdActAlgorithm(Bypass([3], 1), penalty=-1), "penalty must be .*, got -1"),
        (lambda: Anneal(mlp([3], 1)), "committee"),
        (lambda: Anneal(Committee([3], 1), "output_reset"), "got 'output_reset'"),
        (lambda: OLF(mlp([3], 1), groups="head"), "'head' in groups matches no parameter"),
        (lambda: OLF(mlp([3], 1), groups=[]), "groups is empty"),
        (lambda: OLF(mlp([3], 1), max_factor=0), "max_factor must be positive"),
        (lambda: OWO(nn.Linear(3, 2), "cross_entropy"), "use output_reset"),
        (lambda: OWO(nn.Linear(9000, 1)), "has 9,000"),
        (lambda: molf(Bypass([3], 1), lr=1), "Unknown molf argument 'lr'"),
        (
            lambda: OWO(nn.Sequential(nn.Linear(3, 2), nn.Tanh())).step(*make_dataset()),
            "last linear",
        ),
        (lambda: OWO(nn.Linear(3, 1)).step(*make_dataset()), "match them"),
        (lambda: OWO(nn.Linear(3, 1)).step(torch.ones(4, 3), torch.ones(5)), "targets has 5"),
    ],
)
def test_invalid_arguments_raise_usage_error(invalid_call, message):
    with pytest.raises(UsageError, match=message):
        invalid_call()


class ReorderedBypass(nn.Module):
    """Has the attributes of `Bypass`, but concatenates the features in another order."""

    def __init__(self, input_shape, outputs, hidden):
        super().__init__()
        self.hidden = nn.Linear(*input_shape, hidden)
        self.activation = nn.Tanh()
        self.output = nn.Linear(sum(input_shape) + hidden, outputs)

    def forward(self, x):
        return self.output(torch.cat([self.activation(self.hidden(x)), x], 1))


class OverriddenBypass(Bypass):
    forward = ReorderedBypass.forward


def build_bypass_with_hook(*sizes):
    model = Bypass(*sizes)
    model.hidden.register_forward_pre_hook(lambda module, args: 3 * args[0])
    return model


def build_bypass_with_softmax(*sizes):
    model = Bypass(*sizes)
    model.activation = nn.Softmax(1)
    return model


@pytest.mark.parametrize(
    "model_factory",
    [ReorderedBypass, OverriddenBypass, build_bypass_with_hook, build_bypass_with_softmax],
)
def test_closed_forms_are_not_used_for_modified_bypass(model_factory):
    model = model_factory([3], 2, 4).double()
    generic_model = nn.Sequential(copy.deepcopy(model))
    assert LM(model).step(*make_dataset()) == LM(generic_model).step(*make_dataset())
    with pytest.raises(UsageError, match="unmodified Bypass"):
        AdActAlgorithm(model)

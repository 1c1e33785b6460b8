"""Reused curves in a model that `convert` was called on."""

import copy
import pickle
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import adactflow
from adactflow import UsageError, convert, curve_parameters, load_curves, save_curves
from adactflow.checkpoints import ModelConfig
from adactflow.optim.curves import decay_towards_initial_values
from adactflow.plugins import registry
from adactflow.reuse.factory import reuse
from tests.reuse.helpers import INPUT, assert_has_curves, build_mlp, create_source, sample_curves

TOKENS = torch.arange(12).view(2, 6)
ACTIVATIONS = {
    "adact": ("adact", {}),
    "adact with options": ("adact", {"base": "gelu", "hinges": [-1, 0.5, 2], "tails": "clamp"}),
    "saaf": ("saaf", {"shared": True, "segments": 4}),
    "xielu": ("xielu", {}),
}


class ScaledTanh(nn.Module):
    """A plugin that takes `channels` but not `channel_dim`, and has nested parameters."""

    def __init__(self, channels):
        super().__init__()
        self.scales = nn.ParameterList([torch.ones(1)])

    def forward(self, x):
        return self.scales[0] * x.tanh()


def build_llama(width, depth):
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=width,
        num_hidden_layers=depth,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def take_steps(model, optimizer, loss_weight=1.0):
    for _ in range(3):
        optimizer.zero_grad()
        (loss_weight * model(INPUT).square().mean()).backward()
        optimizer.step()


@pytest.fixture(params=ACTIVATIONS)
def source(request, reference_operator):
    name, arguments = ACTIVATIONS[request.param]
    return create_source(build_mlp(4, 4), name, **arguments)


@pytest.mark.parametrize("trainable", [True, False])
def test_model_is_saved_and_loaded_without_its_source(source, trainable):
    save_curves(source, "source.safetensors")
    plain = build_mlp(6, 5, 7)
    options = {"source": "source.safetensors", "trainable": trainable}
    model = convert(copy.deepcopy(plain), "reuse", INPUT, **options)
    assert_has_curves(model, source, [0, 0, 1])
    Path("source.safetensors").unlink()
    take_steps(nn.Sequential(model), torch.optim.SGD([torch.ones(1), *curve_parameters(model)], 1))
    save_curves(model, "curves.safetensors")
    for loaded in (load_curves(plain, "curves.safetensors"), pickle.loads(pickle.dumps(model))):
        assert_close(loaded(INPUT), model(INPUT), rtol=0, atol=0)
        assert bool(curve_parameters(loaded)) == trainable
    assert b"source.safetensors" not in Path("curves.safetensors").read_bytes()


def test_fixed_curves_survive_unfreezing_and_weight_decay(source):
    model = convert(build_mlp(6, 5), "reuse", INPUT, source=source, trainable=False)
    take_steps(model.requires_grad_(), torch.optim.AdamW(model.parameters(), 0.1, weight_decay=1))
    assert_has_curves(model, source, [0, 1])


def test_weight_decay_pulls_towards_reused_curve(source):
    model = convert(build_mlp(6, 5), "reuse", INPUT, source=source)
    for parameter in curve_parameters(model):
        parameter.detach().add_(1)
    optimizer = torch.optim.SGD(model.parameters(), 1, weight_decay=1)
    if not isinstance(model[2], adactflow.AdAct):  # AdAct needs no help from `fit`
        decay_towards_initial_values(optimizer, model)
    take_steps(model, optimizer, loss_weight=0)
    assert_close(sample_curves(model), sample_curves(source))


def test_calibrate_and_reset_keep_reused_curves(source):
    model = convert(build_mlp(6, 5), "reuse", INPUT, source=source)
    adactflow.calibrate(model, INPUT)
    assert_has_curves(model, source, [0, 1])
    assert_has_curves(model.to("meta").to_empty(device="cpu"), source, [0, 1])


@pytest.mark.usefixtures("reference_operator")
def test_calibrated_and_refined_source_keeps_its_knots():
    source = create_source(build_mlp(4, 4))
    adactflow.calibrate(source, INPUT)
    adactflow.refine(source, 12)
    model = convert(build_mlp(6, 5), "reuse", INPUT, source=source, trainable=False)
    assert_has_curves(model, source, [0, 1])
    adactflow.refine(model, 14)
    other = convert(build_mlp(6, 5), "reuse", INPUT, source=source, trainable=False)
    other.load_state_dict(model.state_dict())
    assert_has_curves(other, model, [0, 1])
    assert not curve_parameters(other)


@pytest.mark.parametrize("trainable", [True, False])
def test_plugin_is_reused_across_channel_axes(monkeypatch, trainable):
    entries = registry.list_entry_points("activation")
    entry = type(entries[0])("scaled", f"{__name__}:ScaledTanh", "adactflow.activations")
    monkeypatch.setattr(registry, "list_entry_points", lambda _: (*entries, entry))
    source = create_source(build_llama(4, 1), "scaled", TOKENS)
    model = convert(build_llama(6, 2), "reuse", TOKENS, source=source, trainable=trainable)
    expected = source.model.layers[0].mlp.act_fn(INPUT[None])
    assert_close(model.model.layers[1].mlp.act_fn(INPUT[None]), expected, rtol=0, atol=0)


@pytest.mark.usefixtures("reference_operator")
def test_curves_per_channel_need_the_same_width():
    source = create_source(build_mlp(4, 4), shared=False)
    model = convert(build_mlp(4, 4, 4), "reuse", INPUT, source=source)
    assert_has_curves(model, source, [0, 0, 1])
    with pytest.raises(UsageError, match="each of 4 channels, but 5 has 6; train the source with"):
        convert(build_mlp(4, 6), "reuse", INPUT, source=source)


def test_fixed_curves_are_fused_with_norm_and_gate(kernel_runs):
    options = {"source": create_source(build_mlp(4)), "trainable": False}
    convert(build_mlp(6, batch_norm=True), "reuse", INPUT, **options)(INPUT)
    assert kernel_runs[-1] == "forward norm"
    options["source"] = create_source(build_llama(4, 1), example=TOKENS)
    convert(build_llama(6, 1), "reuse", TOKENS, **options)(TOKENS)
    assert kernel_runs[-1] == "forward gate"


@pytest.mark.usefixtures("reference_operator")
@pytest.mark.parametrize("trainable", [True, False])
def test_pretrained_model_and_adapter_load_without_source(trainable):
    source = create_source(build_llama(4, 2), example=TOKENS)
    build_llama(6, 3).save_pretrained("base")
    base = transformers.LlamaForCausalLM.from_pretrained("base")
    model = convert(base, "reuse", TOKENS, source=source, trainable=trainable)
    model.save_pretrained("whole")
    loaded = adactflow.from_pretrained(transformers.LlamaForCausalLM, "whole")
    assert_has_curves(loaded, source, [0, 0, 1])

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up_proj"]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.1)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    first_curves = (next(iter(sample_curves(m).values())) for m in (model, source))
    assert torch.equal(*first_curves) != trainable
    model.save_pretrained("adapter")
    loaded = adactflow.from_pretrained(transformers.LlamaForCausalLM, "adapter")
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.usefixtures("reference_operator")
def test_base_with_parameters_is_reused_too():
    def build_model(width):
        xielu = transformers.activations.XIELUActivation(dtype=torch.float32)
        return nn.Sequential(nn.Linear(3, width), xielu, nn.Linear(width, 2))

    source = create_source(build_model(4))
    model = convert(build_model(6), "reuse", INPUT, source=source, trainable=False)
    assert_has_curves(model, source, [0, 1])  # the curve and its base
    assert not curve_parameters(model)
    ModelConfig(
        activation="reuse", activation_args=reuse.embed_arguments({"source": source})
    ).validate()


def test_convert_draws_no_random_numbers():
    source, model = create_source(build_mlp(4)), build_mlp(5)
    state = torch.get_rng_state()
    convert(model, "reuse", INPUT, source=source)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("create_arguments", "message"),
    [
        (dict, "needs the argument 'source'"),
        (lambda: {"source": "absent.ckpt"}, "source absent.ckpt is not a file"),
        (lambda: {"source": sys.executable}, "damaged, or not from save_curves"),
        (lambda: {"source": 3}, "source must be a path, a model or a Run, got 3"),
        (lambda: {"source": ["a.ckpt"]}, r"source cannot be \['a.ckpt'\]"),
        (lambda: {"source": build_mlp(4)}, "a Sequential, has no converted, learnable"),
        (lambda: {"source": convert(build_mlp(4), "gelu", INPUT)}, "no converted, learnable"),
        (lambda: {"source": create_source(build_mlp(4)), "trainable": "no"}, "true or false"),
    ],
)
def test_invalid_arguments_raise_usage_error(create_arguments, message):
    with pytest.raises(UsageError, match=message):
        convert(build_mlp(4), "reuse", INPUT, **create_arguments())

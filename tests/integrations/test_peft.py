"""The curves as a part of a PEFT adapter."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from adactflow import (
    UsageError,
    convert,
    curve_parameters,
    from_pretrained,
    load_curves,
    save_curves,
)
from tests.conversion import networks
from tests.conversion.networks import convert_and_perturb
from tests.conversion.zoo import create_model
from tests.helpers import perturb_parameters

TOKENS = torch.arange(12).view(2, 6)


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    perturb_parameters(create_model("transformers/llama")[0]).save_pretrained(directory)
    return directory


@pytest.fixture
def base(base_directory):
    return AutoModelForCausalLM.from_pretrained(base_directory)


@pytest.fixture(params=["convert first", "adapter first"])
def build_model(request, base_directory):
    def build(config=None):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(base_directory)
        if request.param == "convert first":
            return peft.get_peft_model(convert(model, "adact", TOKENS), config or create_config())
        return convert(peft.get_peft_model(model, config or create_config()), "adact", TOKENS)

    return build


def create_config(**options):
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options)


def perturb_trainable_parameters(model):
    perturb_parameters(nn.ParameterList(p for p in model.parameters() if p.requires_grad))
    return model.eval()


def compute_logits(model):
    return model(TOKENS).logits.detach()


def test_trainer_trains_curves_and_resumes_them(build_model, tmp_path):
    def train_model(output_directory, **options):
        model = build_model()
        settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "report_to": []}
        arguments = transformers.TrainingArguments(output_directory, learning_rate=0.01, **settings)
        dataset = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]
        transformers.Trainer(model, arguments, train_dataset=dataset).train(**options)
        return model

    model = train_model(tmp_path / "full")
    assert [bool(parameter.any()) for parameter in curve_parameters(model)] == [True, True]
    checkpoint_path = str(tmp_path / "full/checkpoint-1")
    resumed = train_model(tmp_path / "resumed", resume_from_checkpoint=checkpoint_path)
    assert_close(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "config",
    [
        create_config(),
        create_config(modules_to_save=["layers.1.mlp"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["lora", "modules_to_save", "prompt"],
)
def test_saved_adapter_loads_whole_or_raises(build_model, config, base, tmp_path):
    model = perturb_trainable_parameters(build_model(copy.deepcopy(config)))
    assert all(parameter.any() for parameter in curve_parameters(model))
    model.save_pretrained(tmp_path)
    expected = compute_logits(model)
    for model_class in (AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        assert_close(compute_logits(from_pretrained(model_class, tmp_path)), expected)
    converted = convert(copy.deepcopy(base), "adact", TOKENS)
    assert_close(compute_logits(peft.PeftModel.from_pretrained(converted, tmp_path)), expected)
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(base, tmp_path)


def test_merged_model_keeps_curves_and_saves_them(build_model, tmp_path):
    model = perturb_trainable_parameters(build_model())
    expected = compute_logits(model)
    merged = pickle.loads(pickle.dumps(model)).merge_and_unload()
    assert_close(compute_logits(merged), expected, rtol=1e-4, atol=1e-4)
    merged.save_pretrained(tmp_path)
    loaded = from_pretrained(AutoModelForCausalLM, tmp_path)
    assert_close(compute_logits(loaded), compute_logits(merged))


def test_each_adapter_has_own_curves(build_model, base, tmp_path):
    model = perturb_trainable_parameters(build_model())
    expected = {"default": compute_logits(model)}
    model.add_adapter("second", create_config())
    model.set_adapter("second")
    assert_close(compute_logits(model), compute_logits(base))
    expected["second"] = compute_logits(perturb_trainable_parameters(model))
    with model.disable_adapter():
        assert_close(compute_logits(model), compute_logits(base))
    model.save_pretrained(tmp_path, safe_serialization=False)

    loaded = from_pretrained(AutoModelForCausalLM, tmp_path)
    assert not any(parameter.requires_grad for parameter in loaded.parameters())
    loaded.load_adapter(tmp_path / "second", "second")
    for name, logits in expected.items():
        loaded.set_adapter(name)
        assert_close(compute_logits(loaded), logits)
    with loaded.disable_adapter():
        assert_close(compute_logits(loaded), compute_logits(base))


def test_file_of_curves_is_same_with_and_without_adapter(build_model, base, tmp_path):
    model = build_model()
    perturb_parameters(nn.ParameterList(curve_parameters(model)))
    save_curves(model, tmp_path / "curves.safetensors")
    adapted = peft.get_peft_model(copy.deepcopy(base), create_config())
    for target in (base, adapted):
        load_curves(target, tmp_path / "curves.safetensors")
        assert_close(compute_logits(target), compute_logits(model))


def test_adapter_without_curves_uses_those_of_converted_base_model(base, tmp_path):
    peft.get_peft_model(copy.deepcopy(base), create_config()).save_pretrained(tmp_path)
    expected = compute_logits(convert_and_perturb(base, TOKENS))
    model = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
    assert_close(compute_logits(model), expected)
    assert all(parameter.requires_grad for parameter in curve_parameters(model))


def test_state_dict_with_bare_activations_loads_into_adapter(base):
    model = peft.get_peft_model(convert(base, "adact", TOKENS), create_config())
    state_dict = {
        key.replace(".original_module", ""): value.clone()
        for key, value in model.state_dict().items()
        if ".modules_to_save." not in key
    }
    state_dict["base_model.model.model.layers.0.mlp.act_fn.offset"] += 1
    model.load_state_dict(state_dict)
    assert [parameter.unique().item() for parameter in curve_parameters(model)] == [1, 0]


def test_adapter_loads_with_its_converted_base_model(base, tmp_path):
    convert_and_perturb(base, TOKENS).save_pretrained(tmp_path / "base")
    model = from_pretrained(AutoModelForCausalLM, tmp_path / "base")
    model = perturb_trainable_parameters(peft.get_peft_model(model, create_config()))
    model.save_pretrained(tmp_path / "adapter")
    loaded = from_pretrained(AutoModelForCausalLM, tmp_path / "adapter")
    assert_close(compute_logits(loaded), compute_logits(model))
    with loaded.disable_adapter():
        assert_close(compute_logits(loaded), compute_logits(base))


def test_unconverted_adapter_saved_over_converted_one_loads_only_as_unconverted(base, tmp_path):
    converted = convert(copy.deepcopy(base), "adact", TOKENS)
    peft.get_peft_model(converted, create_config()).save_pretrained(tmp_path)
    peft.get_peft_model(base, create_config()).save_pretrained(tmp_path)
    peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(UsageError, match="holds no converted model"):
        from_pretrained(AutoModelForCausalLM, tmp_path)


@pytest.mark.parametrize("is_converted_first", [True, False])
def test_add_adapter_of_transformers_trains_and_saves_curves(is_converted_first, base, tmp_path):
    steps = [lambda: convert(base, "adact", TOKENS), lambda: base.add_adapter(create_config())]
    for step in steps if is_converted_first else reversed(steps):
        step()
    perturb_trainable_parameters(base).save_pretrained(tmp_path)
    assert all(parameter.any() for parameter in curve_parameters(base))
    loaded = from_pretrained(AutoModelForCausalLM, tmp_path)
    assert_close(compute_logits(loaded), compute_logits(base))
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_adapter_of_model_with_edited_call_sites_loads_after_load_curves(tmp_path):
    plain = networks.build_combined_network()
    config = peft.LoraConfig(r=2, target_modules=["fc1"])
    model = peft.get_peft_model(convert(copy.deepcopy(plain), "adact", networks.INPUT), config)
    perturb_trainable_parameters(model).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="does not identify its base model"):
        from_pretrained(type(plain), tmp_path)
    load_curves(plain, tmp_path / "curves.safetensors")
    loaded = peft.PeftModel.from_pretrained(plain, tmp_path)
    assert_close(loaded(networks.INPUT), model(networks.INPUT))

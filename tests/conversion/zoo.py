"""Real architectures, and the conversion check that the tests and sweep_models.py run on them."""

import collections
import functools
import warnings

import timm
import torch
import torchvision
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from adactflow import AdAct, ConversionWarning, convert
from tests.conversion.diffusion_models import DIFFUSERS_MODELS, create_diffusers_model

SMALL_CONFIG = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
TEXT_CONFIG = SMALL_CONFIG | {"intermediate_size": 24, "vocab_size": 50}
GATED_CONFIG = TEXT_CONFIG | {"num_key_value_heads": 2, "head_dim": 8}
VIT_CONFIG = SMALL_CONFIG | {"intermediate_size": 24, "image_size": 32}
WHISPER_CONFIG = {"d_model": 16, "max_source_positions": 10, "num_mel_bins": 4} | {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
# The class name of each transformers model, and the config arguments that make it small.
TRANSFORMERS_MODELS = {
    "bert": ("BertForMaskedLM", TEXT_CONFIG),
    "gpt2": ("GPT2LMHeadModel", SMALL_CONFIG | {"vocab_size": 50}),
    "llama": ("LlamaForCausalLM", GATED_CONFIG),
    "gemma2": ("Gemma2ForCausalLM", GATED_CONFIG),
    "qwen3": ("Qwen3ForCausalLM", GATED_CONFIG),
    "t5": ("T5EncoderModel", {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2}),
    "vit": ("ViTForImageClassification", VIT_CONFIG),
    "whisper": ("WhisperForConditionalGeneration", WHISPER_CONFIG),
}
HIDDEN_ACTIVATION_NAMES = {
    "celu", "elu", "gelu", "hardswish", "leaky_relu", "mish", "relu", "relu6", "selu", "silu",
}  # fmt: skip
# The ReLUs of linear attention keep its denominator positive.
EXPECTED_FIXED_CALLS = {
    "diffusers/SanaTransformer2DModel": {f"relu in transformer_blocks.{i}.attn1" for i in (0, 1)}
}
# Substrings of the names of timm's small models, in order of preference.
SIZE_TAGS = ("atto", "nano", "tiny", "xxs", "small", "_t", "_s", "b0", "18", "26", "50", "base")


def list_model_names():
    names = [f"torchvision/{name}" for name in torchvision.models.list_models(torchvision.models)]
    names += [f"timm/{find_small_timm_model(module)}" for module in timm.models.list_modules()]
    names += [f"transformers/{name}" for name in TRANSFORMERS_MODELS]
    return names + [f"diffusers/{name}" for name in DIFFUSERS_MODELS]


def find_small_timm_model(module_name):
    names = timm.list_models(module=module_name)
    return next((name for tag in SIZE_TAGS for name in names if tag in name), names[0])


def create_model(qualified_name):
    """Return an untrained model such as "timm/resnet18", and an input with two samples."""
    library, name = qualified_name.split("/")
    if library == "transformers":
        return create_transformers_model(name)
    if library == "diffusers":
        return create_diffusers_model(name)
    if library == "timm":
        model = timm.create_model(name)
        config = model.pretrained_cfg
        shape = config["input_size"] if config["fixed_input_size"] else config.get("min_input_size")
        return model, torch.randn(2, *(shape or (3, 128, 128)))
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    model = torchvision.models.get_model(name, **options)
    size = {"inception": 299, "maxvit": 224, "vit": 224}.get(name.partition("_")[0], 64)
    return model, torch.randn(2, 3, size, size)


def create_transformers_model(name):
    import transformers

    class_name, config_arguments = TRANSFORMERS_MODELS[name]
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**config_arguments))
    tokens = torch.randint(50, (2, 7))
    if name == "whisper":
        return model, {"input_features": torch.randn(2, 4, 20), "decoder_input_ids": tokens}
    if name == "vit":
        return model, {"pixel_values": torch.randn(2, 3, 32, 32)}
    return model, tokens


def compute_output(model, x):
    """Return the first output of `model`. `x` is a tensor or a dict of keyword arguments."""
    return tree_leaves(model(**x) if isinstance(x, dict) else model(x))[0]


@torch.no_grad()
def fit_batch_norm_statistics(model, x):
    """Fit running statistics to `x`. Without them, a deep untrained network outputs zeros."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = None
    compute_output(model.train(), x)
    return model.eval()


class FixedActivationCounter(TorchFunctionMode):
    """Counts the calls of hidden activation functions that `model` makes outside an AdAct."""

    def __init__(self, model):
        super().__init__()
        self.call_counts = collections.Counter()
        self.stack = []  # the path and module of each call in progress
        for path, module in model.named_modules():
            module.register_forward_pre_hook(functools.partial(self.push_module, path))
            module.register_forward_hook(self.pop_module)

    def push_module(self, path, module, inputs):
        self.stack.append((path, module))

    def pop_module(self, *_):
        self.stack.pop()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "").strip("_")
        if name in HIDDEN_ACTIVATION_NAMES and not any(isinstance(m, AdAct) for _, m in self.stack):
            path, _ = self.stack[-1]
            self.call_counts[f"{name} in {path}"] += 1
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def check_conversion(qualified_name):
    """Assert that conversion keeps the output and misses nothing, and return the AdAct count."""
    torch.manual_seed(0)
    model, batch = create_model(qualified_name)
    # Untrained networks amplify rounding errors. In float64 those stay far below a real defect.
    model.double()
    batch = tree_map(lambda x: x.double() if x.is_floating_point() else x, batch)
    sample = tree_map(lambda x: x[:1], batch)
    for parameter in model.parameters():
        if parameter.ndim == 1 and parameter.abs().max() < 1e-3:  # a zero scale disables a branch
            parameter.normal_(0, 0.1)
    expected = compute_output(fit_batch_norm_statistics(model, batch), sample)
    original_keys = set(model.state_dict())
    with warnings.catch_warnings(action="error", category=ConversionWarning):
        convert(model, "adact", example_input=sample)
    with FixedActivationCounter(model) as counter:
        tolerance = 1e-6 * expected.abs().max().item()
        assert_close(compute_output(model, sample), expected, rtol=1e-6, atol=tolerance)
        compute_output(model.train(), batch)
    fixed_calls = counter.call_counts.keys()
    assert fixed_calls == EXPECTED_FIXED_CALLS.get(qualified_name, set()), f"fixed: {fixed_calls}"
    assert original_keys < set(model.state_dict())
    return sum(isinstance(module, AdAct) for module in model.modules())

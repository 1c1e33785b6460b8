import pytest
import torch
import transformers
from torch import nn

import adactflow
from adactflow import UsageError
from tests.conversion.zoo import GATED_CONFIG, TEXT_CONFIG, VIT_CONFIG, WHISPER_CONFIG
from tests.helpers import run_python

pytestmark = pytest.mark.xdist_group("remote_code")

TOKENS = torch.arange(14).view(2, 7) + 3
TEXT = {"input_ids": TOKENS}
IMAGES = {"pixel_values": torch.linspace(-2, 2, 6144).view(2, 3, 32, 32).sin()}
SPEECH = {"input_features": torch.arange(160.0).view(2, 4, 20).sin(), "decoder_input_ids": TOKENS}
DISTILBERT_CONFIG = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24, "vocab_size": 50}
RESNET_CONFIG = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
# The model class, its Auto class, its config, its inputs, and the arguments of `convert`.
CASES = {
    "llama": ("LlamaForCausalLM", "CausalLM", GATED_CONFIG, TEXT, {}),
    "experts": ("MixtralForCausalLM", "CausalLM", GATED_CONFIG, TEXT, {"shared": True}),
    "function_calls": (
        "WhisperForConditionalGeneration", "SpeechSeq2Seq", WHISPER_CONFIG, SPEECH, {},
    ),
    "partial": (
        "WhisperForConditionalGeneration", "SpeechSeq2Seq", WHISPER_CONFIG, SPEECH,
        {"where": "*encoder.gelu*"},
    ),
    "decorated_method": (
        "DistilBertForSequenceClassification", "SequenceClassification", DISTILBERT_CONFIG, TEXT,
        {},
    ),
    "unnamed_base": (
        "BertForMaskedLM", "MaskedLM", TEXT_CONFIG | {"hidden_act": "quick_gelu"}, TEXT, {},
    ),
    "renamed_weights": (
        "ViTForImageClassification", "ImageClassification", VIT_CONFIG, IMAGES, {"tails": "clamp"},
    ),
    "convolutions": (
        "ResNetForImageClassification", "ImageClassification", RESNET_CONFIG, IMAGES,
        {"activation": "saaf"},
    ),
}  # fmt: skip
LOADING_SCRIPT = """
import sys
sys.modules["adactflow"] = None
import torch, transformers

results = {}
for name, (auto_name, inputs) in torch.load("inputs.pt").items():
    auto_class = getattr(transformers, f"AutoModelFor{auto_name}")
    model, info = auto_class.from_pretrained(name, trust_remote_code=True, output_loading_info=True)
    assert not any(info.values()), info
    results[name] = model(**inputs).logits.detach()
    if name == "llama":
        results["generated"] = model.generate(**inputs, max_new_tokens=4, do_sample=False)
        model.save_pretrained("copy")
        model = auto_class.from_pretrained("copy", trust_remote_code=True, dtype=torch.bfloat16)
        results["bfloat16 copy"] = model(**inputs).logits.detach()
torch.save(results, "results.pt")
"""


def create_model(name):
    class_name, _, config, inputs, arguments = CASES[name]
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**config, initializer_range=0.3)).eval()
    adactflow.convert(model, example_input=inputs, **arguments)
    for parameter in adactflow.curve_parameters(model):
        nn.init.normal_(parameter, std=0.3)
    return model


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("standalone")


@pytest.fixture(scope="module")
def models(directory):
    models = {name: create_model(name) for name in CASES}
    for name, model in models.items():
        adactflow.save_standalone(model, directory / name)
    return models


@pytest.fixture(scope="module")
def results(directory, models):
    torch.save({name: (case[1], case[3]) for name, case in CASES.items()}, directory / "inputs.pt")
    run_python("-c", LOADING_SCRIPT, cwd=directory, HF_MODULES_CACHE=directory / "modules")
    return torch.load(directory / "results.pt")


@pytest.mark.parametrize("name", CASES)
def test_standalone_model_has_same_logits_without_adactflow(models, results, name):
    expected = models[name](**CASES[name][3]).logits
    torch.testing.assert_close(results[name], expected, rtol=1e-4, atol=1e-5)


def test_standalone_model_generates_same_tokens(models, results):
    expected = models["llama"].generate(**TEXT, max_new_tokens=4, do_sample=False)
    assert results["generated"].equal(expected)


def test_standalone_model_saves_again_and_loads_in_bfloat16(results):
    expected = results["llama"]
    assert results["bfloat16 copy"].dtype == torch.bfloat16
    assert (results["bfloat16 copy"] - expected).norm() < 0.05 * expected.norm()


@pytest.mark.usefixtures("models")
@pytest.mark.parametrize("class_name", ["AutoModelForCausalLM", "AutoModel", "LlamaForCausalLM"])
def test_loading_without_remote_code_raises_instead_of_dropping_curves(directory, class_name):
    with pytest.raises(OSError, match="no file named"):
        getattr(transformers, class_name).from_pretrained(directory / "llama")


def test_directory_of_another_save_raises_usage_error(models, tmp_path):
    models["llama"].save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"another save \(model.safetensors\)"):
        adactflow.save_standalone(models["llama"], tmp_path)


def test_unsupported_model_raises_usage_error_and_writes_nothing(tmp_path):
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**GATED_CONFIG))
    with pytest.raises(UsageError, match="not converted"):
        adactflow.save_standalone(plain, tmp_path)
    with pytest.raises(UsageError, match="is a Sequential, which no Auto class"):
        adactflow.save_standalone(nn.Sequential(plain), tmp_path)
    adactflow.convert(plain, lambda: nn.PReLU(), TEXT)
    with pytest.raises(UsageError, match=r"mlp\.act_fn is a PReLU; only piecewise"):
        adactflow.save_standalone(plain, tmp_path)
    assert not list(tmp_path.iterdir())

"""Saving and loading converted models of transformers, diffusers and the Hub mixin."""

import copy
import pickle

import diffusers
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from torch import nn
from torch.testing import assert_close

import adactflow
from adactflow import ConversionWarning, UsageError, curve_parameters, from_pretrained
from tests.conversion.networks import convert_and_perturb
from tests.conversion.zoo import compute_output, create_model
from tests.helpers import perturb_parameters

IMAGES = torch.linspace(-2, 2, 96).view(2, 3, 4, 4)
SIZE_MISMATCH = "size mismatch|expected shape|ignore_mismatched_sizes"


class HubNetwork(nn.Module, PyTorchModelHubMixin):
    """Has no norm, and runs a layer in its constructor."""

    def __init__(self, width=4, has_bias=True):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, width, 3, bias=has_bias), nn.ReLU())
        self.head = nn.Linear(self.features(IMAGES)[0].numel(), 1, bias=has_bias)

    def forward(self, x):
        return self.head(self.features(x).flatten(1))


class HubWrapper(nn.Module, PyTorchModelHubMixin):
    """Loads a transformers model in its constructor."""

    def __init__(self, backbone_directory):
        super().__init__()
        self.backbone = transformers.AutoModel.from_pretrained(backbone_directory)

    def forward(self, x):
        return self.backbone(x).last_hidden_state


def build_autoencoder():
    return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, latent_channels=2)


MODEL_BUILDERS = {
    "transformers": lambda: create_model("transformers/llama"),
    "diffusers": lambda: (build_autoencoder(), IMAGES),
    "mixin": lambda: (HubNetwork(), IMAGES),
    "mixin without bias": lambda: (HubNetwork(has_bias=False), IMAGES),
}


@pytest.fixture(params=MODEL_BUILDERS)
def models(request):
    """Return an unconverted model, a converted copy and an input."""
    plain, x = MODEL_BUILDERS[request.param]()
    perturb_parameters(plain, 0.05).eval()
    return plain, convert_and_perturb(copy.deepcopy(plain), x), x


@pytest.fixture
def llama(tmp_path):
    """Return a converted model that has been saved to `tmp_path`, and an input."""
    model, x = create_model("transformers/llama")
    convert_and_perturb(perturb_parameters(model).eval(), x).save_pretrained(tmp_path)
    return model, x


def assert_same_output(actual, expected, x):
    assert_close(compute_output(actual, x), compute_output(expected, x))


def test_saved_model_loads_whole_or_raises_after_config_is_overwritten(models, tmp_path):
    plain, model, x = models
    expected_state = copy.deepcopy(model.state_dict())
    plain.save_pretrained(tmp_path / "plain")
    model.save_pretrained(tmp_path / "converted")
    (tmp_path / "plain/config.json").replace(tmp_path / "converted/config.json")

    with pytest.raises((RuntimeError, ValueError), match=SIZE_MISMATCH):
        type(plain).from_pretrained(tmp_path / "converted")
    loaded = from_pretrained(type(plain), tmp_path / "converted")
    assert_same_output(loaded, model, x)
    assert_close(loaded.state_dict(), expected_state, rtol=0, atol=0)
    assert_close(model.state_dict(), expected_state, rtol=0, atol=0)


def test_last_save_to_directory_determines_what_loads(models, tmp_path):
    plain, model, x = models
    model.save_pretrained(tmp_path)
    plain.save_pretrained(tmp_path)
    assert_same_output(type(plain).from_pretrained(tmp_path), plain, x)
    with pytest.raises(UsageError, match="holds no converted model"):
        from_pretrained(type(plain), tmp_path)

    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    from_pretrained(type(plain), tmp_path).save_pretrained(tmp_path)
    assert_same_output(from_pretrained(type(plain), tmp_path), model, x)


def test_saved_weights_load_into_model_converted_in_same_way(models, tmp_path):
    plain, model, x = models
    model.save_pretrained(tmp_path)
    (path,) = tmp_path.glob("*model.safetensors")
    adactflow.convert(plain, example_input=x).load_state_dict(safetensors.torch.load_file(path))
    assert_same_output(plain, model, x)


def test_mixin_around_pretrained_backbone_saves_curves_of_submodule(tmp_path):
    backbone, x = create_model("transformers/gpt2")
    backbone.save_pretrained(tmp_path / "backbone")
    model = HubWrapper(str(tmp_path / "backbone")).eval()
    convert_and_perturb(model.backbone, x)
    model.save_pretrained(tmp_path / "wrapper")
    assert_same_output(from_pretrained(HubWrapper, tmp_path / "wrapper"), model, x)


def test_mixin_that_receives_converted_submodule_saves_guard(tmp_path):
    model = HubNetwork()
    model.features = convert_and_perturb(copy.deepcopy(model.features), IMAGES)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=SIZE_MISMATCH):
        HubNetwork.from_pretrained(tmp_path)


def test_pipeline_saves_each_variant_of_component_with_its_own_curves(tmp_path):
    plain = build_autoencoder().eval()
    models = {name: convert_and_perturb(copy.deepcopy(plain), IMAGES) for name in (None, "ema")}
    for variant, model in models.items():
        pipeline = diffusers.DDPMPipeline(unet=model, scheduler=diffusers.DDPMScheduler())
        pipeline.save_pretrained(tmp_path, variant=variant, safe_serialization=False)
    for variant, model in models.items():
        options = {"subfolder": "unet", "variant": variant, "use_safetensors": False}
        loaded, info = from_pretrained(type(plain), tmp_path, output_loading_info=True, **options)
        assert_same_output(loaded, model, IMAGES)
        assert not any(info.values())


def test_from_pretrained_reads_repository_in_hub_cache(llama, tmp_path):
    model, x = llama
    commit = "0" * 40
    model.save_pretrained(tmp_path / f"models--user--name/snapshots/{commit}", max_shard_size="4KB")
    options = {"cache_dir": tmp_path, "revision": commit, "local_files_only": True}
    loaded = from_pretrained(transformers.AutoModelForCausalLM, "user/name", **options)
    assert_same_output(loaded, model, x)


def test_from_pretrained_rejects_path_that_does_not_exist(tmp_path):
    with pytest.raises(UsageError, match="is not a directory"):
        from_pretrained(HubNetwork, tmp_path / "absent")


def test_from_pretrained_with_config_reports_no_curves_as_unexpected(llama, tmp_path):
    model, x = llama
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    loaded, info = from_pretrained(type(model), tmp_path, config=config, output_loading_info=True)
    assert_same_output(loaded, model, x)
    assert not any(info.values())


def test_from_pretrained_in_bfloat16_keeps_curves_in_float32(llama, tmp_path):
    model, _ = llama
    loaded = from_pretrained(type(model), tmp_path, dtype=torch.bfloat16)
    assert loaded.dtype == torch.bfloat16
    assert_close(curve_parameters(loaded), curve_parameters(model), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_offloaded_model_loads_and_saves(llama, tmp_path):
    model, x = llama
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "lm_head"], "cpu")
    device_map |= {"model.layers": "disk", "model.norm": "disk"}
    options = {"device_map": device_map, "offload_folder": tmp_path / "offload"}
    loaded = from_pretrained(type(model), tmp_path, **options)
    assert loaded.model.norm.weight.is_meta
    assert_same_output(loaded, model, x)
    loaded.save_pretrained(tmp_path / "copy")
    assert_same_output(from_pretrained(type(model), tmp_path / "copy"), model, x)


@pytest.mark.parametrize(
    ("saved_head", "loaded_head", "head_curve_count"),
    [
        ("ForMaskedLM", "ForSequenceClassification", 0),
        ("ForMaskedLM", "Model", 0),
        ("Model", "ForMaskedLM", 0),
        ("ForPreTraining", "ForMaskedLM", 1),
    ],
)
def test_from_pretrained_with_other_head_keeps_curves_of_shared_layers(
    saved_head, loaded_head, head_curve_count, tmp_path
):
    plain, x = create_model("transformers/bert")
    model = getattr(transformers, f"Bert{saved_head}")(plain.config).eval()
    convert_and_perturb(model, x).save_pretrained(tmp_path)
    loaded = from_pretrained(getattr(transformers, f"Bert{loaded_head}"), tmp_path)
    assert_close(loaded.base_model(x)[0], model.base_model(x)[0])
    assert len(curve_parameters(loaded)) == plain.config.num_hidden_layers + head_curve_count


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "vit", "whisper"])
def test_save_pretrained_loads_only_with_adactflow_from_pretrained(name, tmp_path):
    plain, x = create_model(f"transformers/{name}")
    model = convert_and_perturb(perturb_parameters(copy.deepcopy(plain)).eval(), x)
    copy.deepcopy(model).save_pretrained(tmp_path)
    loaded = from_pretrained(type(plain), tmp_path)
    assert_close(compute_output(loaded, x), compute_output(model, x))
    with pytest.raises(ValueError, match=r"load it with adactflow\.from_pretrained"):
        type(plain).from_pretrained(tmp_path)


def test_base_model_of_loaded_model_can_be_saved(tmp_path):
    model, x = create_model("transformers/gpt2")
    convert_and_perturb(model.eval(), x).save_pretrained(tmp_path / "full")
    loaded = from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "full")
    loaded.transformer.save_pretrained(tmp_path / "base")
    base_model = from_pretrained(transformers.AutoModel, tmp_path / "base")
    assert_close(compute_output(base_model, x), compute_output(model.transformer, x))


def test_unpickled_model_with_one_converted_submodule_saves_curves(tmp_path):
    model, x = create_model("transformers/gpt2")
    convert_and_perturb(model.eval().transformer.h[1].mlp, torch.randn(2, 16))
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    loaded = from_pretrained(type(model), tmp_path)
    assert_close(compute_output(loaded, x), compute_output(model, x))


def test_save_pretrained_with_unserializable_argument_warns_and_writes_guard(tmp_path):
    model, x = create_model("transformers/gpt2")
    convert_and_perturb(model, x, init=torch.sin)
    with pytest.warns(ConversionWarning, match="was not written"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="learned activations"):
        transformers.AutoModel.from_pretrained(tmp_path)


def test_trainer_checkpoint_loads_and_resumes(tmp_path):
    plain, x = create_model("transformers/gpt2")

    def train_model(output_directory, **options):
        model = adactflow.convert(copy.deepcopy(plain), example_input=x)
        settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "report_to": []}
        arguments = transformers.TrainingArguments(output_directory, learning_rate=0.01, **settings)
        dataset = [{"input_ids": tokens, "labels": tokens} for tokens in x]
        transformers.Trainer(model, arguments, train_dataset=dataset).train(**options)
        return model.eval()

    model = train_model(tmp_path / "full")
    assert all(parameter.any() for parameter in curve_parameters(model))
    loaded = from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "full/checkpoint-2")
    assert_close(compute_output(loaded, x), compute_output(model, x))
    checkpoint_path = str(tmp_path / "full/checkpoint-1")
    resumed = train_model(tmp_path / "resumed", resume_from_checkpoint=checkpoint_path)
    assert_close(resumed.state_dict(), model.state_dict())


def test_frozen_distilgpt2_trains_curves_and_saves_them_under_two_megabytes(tmp_path):
    try:
        plain = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    x = torch.randint(1000, (1, 12))
    model = adactflow.convert(copy.deepcopy(plain).requires_grad_(False), example_input=x)
    adactflow.calibrate(model, x)
    optimizer = torch.optim.Adam(adactflow.parameter_groups(model, curve_lr=1e-3))
    initial_loss = model(x, labels=x).loss
    initial_loss.backward()
    optimizer.step()
    output = model(x, labels=x)
    assert output.loss < initial_loss

    curves_path = tmp_path / "curves.safetensors"
    adactflow.save_curves(model, curves_path)
    assert curves_path.stat().st_size < 2_000_000
    assert torch.equal(adactflow.load_curves(plain, curves_path)(x).logits, output.logits)

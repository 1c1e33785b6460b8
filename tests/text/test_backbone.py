"""The `transformers` backbone: its settings, pretrained models, and rebuilding from checkpoints."""

import shutil
import sys

import pytest
import torch
import transformers

import adactflow
from adactflow import UsageError
from adactflow.checkpoints import ModelConfig, build_network
from adactflow.data import Text
from adactflow.optim.parameter_roles import find_hidden_matrices
from adactflow.tasks.factory import load_task
from tests.tasks.training import create_trainer, run_fit
from tests.text.corpora import generate_text, save_tokenizer, train_tokenizer, write_text
from tests.text.models import SIZES, TEXT_CONFIG, build_model, compute_reference_loss

TOKENS = torch.randint(256, (3, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def corpus_path(tmp_path):
    return str(write_text(tmp_path / "corpus.txt", generate_text(300)))


@pytest.fixture
def pretrained_path(tmp_path):
    tokenizer = train_tokenizer("byte_level")
    build_model("gpt2", len(tokenizer)).bfloat16().save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def build_for_text(corpus_path, backbone_args, tokenizer=None, context_length=12, **model):
    description = Text(corpus_path, tokenizer, context_length).description
    return build_network(ModelConfig("transformers", backbone_args, **model), description)


@pytest.mark.parametrize(
    ("name", "activation", "matrices_per_layer"),
    [
        ("qwen3", "adact", 7),
        ("llama", "adact", 7),
        ("gpt2", "adact", 4),
        ("gpt_neox", "adact", 4),
        ("arcee", "adact", 6),
        ("apertus", None, 6),
    ],
)
def test_model_type_is_sized_by_data_and_keeps_its_loss_when_converted(
    corpus_path, name, activation, matrices_per_layer
):
    settings = {"name": name, "n_inner" if name == "gpt2" else "intermediate_size": 24, **SIZES}
    torch.manual_seed(0)
    network = build_for_text(
        corpus_path, settings, activation=activation, activation_args={"shared": True}
    )
    torch.manual_seed(0)
    expected = compute_reference_loss(build_model(name), TOKENS)
    task = adactflow.LanguageModel(network).eval()
    loss = task.compute_loss(task(TOKENS[:, :-1]), TOKENS[:, 1:])
    assert loss.item() == pytest.approx(expected, rel=1e-6)
    embeddings = network.get_input_embeddings()
    assert (embeddings.weight.shape, embeddings.padding_idx) == ((256, 16), None)
    assert {parameter.dtype for parameter in network.parameters()} == {torch.float32}
    assert len(adactflow.curve_parameters(network)) == (2 if activation else 0)
    matrices = find_hidden_matrices(network)
    assert len(matrices) == 2 * matrices_per_layer
    assert max(max(matrix.shape) for matrix in matrices) <= 3 * 16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "qwen33"}, "did you mean qwen3"),
        ({"name": "t5"}, "t5 is not a causal language model"),
        ({"name": "gemma3"}, "gemma3_text"),
        ({"name": "bert"}, "not causal"),
        ({"hiden_size": 8}, "Unknown qwen3 setting 'hiden_size'; did you mean hidden_size"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_act": "sillu"}, "sillu"),
        ({"vocab_size": 100}, "has 100 tokens, but the data has 256"),
        ({"max_position_embeddings": 8}, "has only 8 positions"),
        ({"name": "missing/directory/model"}, "missing/directory/model"),
    ],
)
def test_invalid_settings_raise_usage_error(corpus_path, settings, message):
    with pytest.raises(UsageError, match=message):
        build_for_text(corpus_path, {"name": "qwen3", "intermediate_size": 24, **SIZES} | settings)


def test_model_type_without_sizes_is_refused_before_its_weights_are_allocated(corpus_path):
    with pytest.raises(UsageError, match=r"omits hidden_size and num_hidden_layers.* 6\.5 billion"):
        build_for_text(corpus_path, {"name": "llama"})


def test_backbone_and_data_of_different_tasks_raise_usage_error(tmp_path, corpus_path):
    with pytest.raises(UsageError, match="is a language model"):
        run_fit(
            tmp_path, "sine", model={"backbone": "transformers", "backbone_args": {"name": "x"}}
        )
    with pytest.raises(UsageError, match="'mlp' cannot take inputs"):
        run_fit(tmp_path, TEXT_CONFIG, data={"path": corpus_path}, model={"backbone": "mlp"})


def test_missing_transformers_raises_usage_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="pip install transformers"):
        ModelConfig("transformers", {"name": "qwen3"}).validate()


def test_pretrained_model_rejects_other_tokens_sizes_and_context(
    tmp_path, corpus_path, pretrained_path
):
    settings = {"name": pretrained_path, "pretrained": True}
    for tokenizer in (None, save_tokenizer("digit_groups", tmp_path)):
        with pytest.raises(UsageError, match="has other tokens"):
            build_for_text(corpus_path, settings, tokenizer)
    with pytest.raises(UsageError, match="sets n_head to 4"):
        build_for_text(corpus_path, settings | {"num_attention_heads": 4}, pretrained_path)
    with pytest.raises(UsageError, match="has only 12 positions"):
        build_for_text(corpus_path, settings, pretrained_path, context_length=13)
    with pytest.raises(UsageError, match="no weights for lm_head"):
        build_for_text(corpus_path, settings | {"tie_word_embeddings": False}, pretrained_path)


def test_pretrained_network_object_rejects_bytes(corpus_path, pretrained_path):
    network = transformers.AutoModelForCausalLM.from_pretrained(pretrained_path)
    with pytest.raises(UsageError, match="read as bytes"):
        build_network(ModelConfig(network), Text(corpus_path, None, 12).description)
    with pytest.raises(UsageError, match="read as bytes"):
        create_trainer().test(adactflow.LanguageModel(network), Text(corpus_path, None, 12))


def test_pretrained_model_without_tokenizer_reads_bytes(tmp_path, corpus_path):
    expected = build_model()
    expected.save_pretrained(tmp_path / "model")
    settings = {"name": str(tmp_path / "model"), "pretrained": True}
    assert ModelConfig("transformers", settings).find_tokenizer() is None
    network = build_for_text(corpus_path, settings, activation=None)
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_frozen_pretrained_model_trains_curves_and_loads_without_its_source(
    tmp_path, corpus_path, pretrained_path
):
    expected = transformers.AutoModelForCausalLM.from_pretrained(pretrained_path).float()
    model = {"backbone_args": {"name": pretrained_path, "pretrained": True, "freeze": True}}
    run = run_fit(tmp_path, TEXT_CONFIG, data={"path": corpus_path}, model=model)
    network = run.module.network
    assert run.module.description.tokenizer["name"] == pretrained_path
    assert network.lm_head.weight is network.transformer.wte.weight
    assert torch.equal(network.lm_head.weight, expected.lm_head.weight)
    assert all(parameter.any() for parameter in adactflow.curve_parameters(network))
    adapter = load_task(run.checkpoint.with_name("adapter.ckpt"))
    assert torch.equal(adapter(TOKENS), run.module(TOKENS))
    shutil.rmtree(pretrained_path)
    scores = adactflow.evaluate(run.checkpoint, verbose=False)
    assert scores["test_bits_per_byte"] == run.metrics["test_bits_per_byte"]


def test_checkpoint_ignores_later_defaults_of_transformers(tmp_path, corpus_path, monkeypatch):
    run = run_fit(tmp_path, TEXT_CONFIG, data={"path": corpus_path})
    monkeypatch.setattr(transformers.Qwen3Config, "default_theta", 3.0)
    assert build_model().config.rope_parameters["rope_theta"] == 3.0
    task = adactflow.LanguageModel.load_from_checkpoint(run.checkpoint)
    assert torch.equal(task(TOKENS), run.module(TOKENS))
    with pytest.raises(UsageError, match="holds a LanguageModel, not a Regressor"):
        adactflow.Regressor.load_from_checkpoint(run.checkpoint)

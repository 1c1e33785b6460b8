"""Using a trained language model: continuing prompts, scoring, and exporting."""

import pickle
import shutil

import pytest
import torch

import adactflow
from adactflow import UsageError
from adactflow.deploy.generation import TextGenerator
from tests.commands import skip_figures
from tests.text.corpora import generate_text, save_tokenizer, train_tokenizer, write_text

CONTEXT_LENGTH = 16
SENTENCE = "é the quick brown fox;"

pytestmark = pytest.mark.xdist_group("text_predict")


def fit_model(directory, text, step_count, tokenizer=None, **backbone_args):
    """Train GPT-2, whose learned positions fail on any input that is longer than the context."""
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    path = str(write_text(directory / "corpus/a.txt", text).parent)
    data = {"path": path, "tokenizer": tokenizer, "context_length": CONTEXT_LENGTH}
    config = {
        "data": {"class_path": "Text", "init_args": data},
        "model": {
            "backbone": "transformers",
            "backbone_args": {"name": "gpt2", **sizes, **backbone_args},
            "activation_args": {"shared": True},
            "optimizer_args": {"lr": 0.02},
        },
        "trainer": {"max_epochs": 1, "limit_train_batches": step_count},
    }
    with skip_figures():
        return adactflow.fit(config, trainer={"default_root_dir": directory}, verbose=False)


@pytest.fixture(scope="module")
def byte_run(tmp_path_factory):
    """A run that has memorized `SENTENCE`."""
    return fit_model(tmp_path_factory.mktemp("bytes"), SENTENCE * 1000, 80)


@pytest.fixture(scope="module")
def subword_run(tmp_path_factory):
    """A nearly untrained run with spare embeddings, whose tokenizer's files no longer exist."""
    directory = tmp_path_factory.mktemp("subwords")
    name = save_tokenizer("unsplit", directory)
    run = fit_model(directory, generate_text(2000), 1, name, vocab_size=1000)
    shutil.rmtree(name)
    return run


@pytest.mark.parametrize("prompt_length", [9, 14, 75])
def test_continuation_follows_the_text_beyond_the_context(byte_run, prompt_length):
    text = SENTENCE * 9
    expected = text[prompt_length:].encode()[:70].decode(errors="ignore")
    assert byte_run.predict(text[:prompt_length], max_new_tokens=70, temperature=0) == expected


def test_greedy_continuation_equals_recomputation_without_cache(subword_run):
    tokenizer = train_tokenizer("unsplit")
    token_ids = tokenizer.encode("the cat")
    for _ in range(8):
        logits = subword_run.module(torch.tensor([token_ids]))[0, -1, : len(tokenizer)]
        token_ids.append(int(logits.argmax()))
    predictor = adactflow.load(subword_run.checkpoint)
    assert "the cat" + predictor.predict("the cat", 8, 0) == tokenizer.decode(token_ids)


def test_sampling_depends_only_on_the_seed(byte_run):
    state = torch.get_rng_state()
    first, second = byte_run.predict(["", ""], max_new_tokens=30, temperature=100)
    assert torch.equal(torch.get_rng_state(), state)
    assert first == second != byte_run.predict("", max_new_tokens=30, temperature=100, seed=1)
    assert "\N{REPLACEMENT CHARACTER}" in first  # random bytes are not UTF-8


def test_sampling_covers_the_vocabulary_but_no_spare_embedding(subword_run, monkeypatch):
    generator = TextGenerator(subword_run.module)
    monkeypatch.setattr(generator.tokenizer, "end_of_text_id", None)
    assert max(generator._generate_tokens([1], 30, 100)) < len(train_tokenizer("unsplit"))


def test_continuation_keeps_its_leading_space_and_stops_at_end_of_text(subword_run):
    tokenizer = train_tokenizer("unsplit")
    forced_ids = iter([*tokenizer.encode("cat sat"), tokenizer.eos_token_id])

    def force_next_token(module, inputs, logits):
        logits[..., next(forced_ids)] += 1000

    predictor = adactflow.load(subword_run.checkpoint)
    predictor.module.trained.network.lm_head.register_forward_hook(force_next_token)
    assert predictor.predict("the") == " cat sat"


def test_pickled_predictor_continues_a_prompt_file(byte_run, tmp_path):
    predictor = pickle.loads(pickle.dumps(adactflow.load(byte_run.checkpoint)))
    path = write_text(tmp_path / "prompt.txt", "\ufeffthe quick ")
    assert predictor.predict(path, max_new_tokens=5, temperature=0) == "brown"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": b"the"}, "must be a string or a Path, got a bytes"),
        ({"data": "a\udce9"}, "not UTF-8 text, at character 1"),
        ({"data": "a", "max_new_tokens": 0}, "max_new_tokens must"),
        ({"data": "a", "temperature": -1}, "temperature must"),
        ({"data": "a", "seed": 0.5}, "seed must"),
    ],
)
def test_invalid_generation_argument_raises(byte_run, arguments, message):
    with pytest.raises(UsageError, match=message):
        byte_run.predict(**arguments)


def test_command_prints_or_writes_prompt_and_continuation(byte_run, cli, tmp_path):
    command = "predict --max_new_tokens 6 --temperature 0 --ckpt_path", byte_run.checkpoint
    assert cli(*command, "--prompt quick").out == "quick brown\n"
    assert not list(tmp_path.iterdir())
    cli(*command, "--output out.txt --data.path", write_text(tmp_path / "prompt.txt", "quick"))
    assert (tmp_path / "out.txt").read_text() == "quick brown"


def test_command_rejects_wrong_flags_and_protects_the_corpus(byte_run, cli):
    command = "predict --ckpt_path", byte_run.checkpoint
    assert "either --prompt" in cli(*command, status=2).err
    assert "does not apply" in cli(*command, "--prompt a --trainer.devices 2", status=2).err
    corpus_path = byte_run.folder.parent / "corpus/a.txt"
    assert "the training data" in cli(*command, "--prompt a --output", corpus_path, status=2).err


def test_evaluate_uses_the_stored_tokenizer_and_refuses_another(subword_run, tmp_path):
    scores = adactflow.evaluate(subword_run.checkpoint, verbose=False)
    assert scores == pytest.approx({name: subword_run.metrics[name] for name in scores})
    data = {"tokenizer": save_tokenizer("byte_level", tmp_path)}
    with pytest.raises(UsageError, match="fit no other tokenizer"):
        adactflow.evaluate(subword_run.checkpoint, data=data, verbose=False)


def test_run_from_a_checkpoint_recognizes_its_own_corpus(subword_run, tmp_path, no_figures):
    data = {"path": str(write_text(tmp_path / "new.txt", generate_text(500, seed=1)))}
    trainer = {"default_root_dir": tmp_path}
    run = adactflow.fit(init_from=subword_run.checkpoint, data=data, trainer=trainer, verbose=False)
    scores = adactflow.evaluate(run.checkpoint, verbose=False)
    assert scores["test_loss"] == pytest.approx(run.metrics["test_loss"])


def test_only_the_curves_can_be_exported(byte_run, tmp_path):
    adactflow.export(byte_run.checkpoint, tmp_path / "curves.json")
    assert "knots" in (tmp_path / "curves.json").read_text()
    with pytest.raises(UsageError, match=r"cannot be exported as \.onnx"):
        adactflow.export(byte_run.checkpoint, tmp_path / "model.onnx")
    with pytest.raises(UsageError, match="trained on a table"):
        byte_run.explain()

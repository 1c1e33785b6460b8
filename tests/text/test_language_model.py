"""`LanguageModel` under a plain Trainer, in `fit` and in `compare`."""

import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from scipy import stats
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader

import adactflow
from adactflow import UsageError
from adactflow.data import Text
from tests.cluster.fork_server import call_in_server, call_on_ranks, uses_fork_server
from tests.commands import read_csv_rows
from tests.experiments.reports import parse_table
from tests.tasks.training import create_trainer, run_fit
from tests.text.corpora import generate_text, save_tokenizer, write_text
from tests.text.models import TEXT_CONFIG, build_model, compute_reference_loss

TOKENS = torch.randint(256, (6, 12), generator=torch.Generator().manual_seed(0))
TEST_TEXT = generate_text(40, seed=1)


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return build_model(initializer_range=0.5)


@pytest.fixture
def corpus_path(tmp_path):
    write_text(tmp_path / "corpus/train.txt", generate_text(300))
    write_text(tmp_path / "corpus/val.txt", "the cat sat " * 11)
    write_text(tmp_path / "corpus/test.txt", TEST_TEXT)
    return str(tmp_path / "corpus")


def score(network, batches):
    (metrics,) = create_trainer().test(adactflow.LanguageModel(network), [batches], verbose=False)
    return metrics


@pytest.mark.parametrize(
    "create_batch",
    [
        lambda tokens: tokens.int(),
        lambda tokens: [tokens],
        lambda tokens: (tokens[:, :-1], tokens[:, 1:]),
        lambda tokens: {"input_ids": tokens},
    ],
)
def test_each_batch_format_gives_the_loss_of_transformers(network, create_batch):
    metrics = score(network, DataLoader(list(map(create_batch, TOKENS.split(4))), None))
    expected = compute_reference_loss(network, TOKENS)
    assert metrics == pytest.approx(
        {"test_loss": expected, "test_perplexity": math.exp(expected)}, rel=1e-5
    )


def test_padding_and_ignored_labels_are_not_scored(network):
    mask = torch.ones(2, 12, dtype=torch.int64)
    mask[0, :5] = mask[1, -3:] = 0
    labels = TOKENS[:2].clone()
    labels[1, :4] = -100
    batch = {"input_ids": TOKENS[:2], "labels": labels, "attention_mask": mask}
    loss_sums = [
        6 * compute_reference_loss(network, TOKENS[:1, 5:]),
        5 * compute_reference_loss(network, TOKENS[1:2, :9], labels=labels[1:, :9]),
    ]
    loader = DataLoader([batch], None)
    assert score(network, loader)["test_loss"] == pytest.approx(sum(loss_sums) / 11)
    (predictions,) = create_trainer().predict(adactflow.LanguageModel(network), loader)
    assert (-predictions).tolist() == pytest.approx(loss_sums)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (TOKENS.float(), "integer tokens"),
        ((TOKENS, TOKENS[:, 0]), "integer tokens"),
        ((TOKENS, TOKENS), "targets equal its inputs"),
        ({"input_ids": TOKENS, "position_ids": TOKENS}, "position_ids"),
        (TOKENS.repeat(1, 2), "only 12 positions"),
    ],
)
def test_invalid_batch_raises_usage_error(network, batch, message):
    with pytest.raises(UsageError, match=message):
        score(network, DataLoader([batch], None))


def test_non_causal_network_and_second_order_optimizer_raise_usage_error(network):
    loader = DataLoader(TOKENS, 3)
    with pytest.raises(UsageError, match="not causal"):
        create_trainer().fit(adactflow.LanguageModel(build_model("bert")), loader)
    with pytest.raises(UsageError, match="cannot train a language model"):
        create_trainer().fit(adactflow.LanguageModel(network, "olf"), loader)


@pytest.mark.parametrize("tokenizer_type", [None, "byte_level"])
def test_bits_per_byte_is_the_code_length_of_the_text(tmp_path, corpus_path, tokenizer_type):
    tokenizer = tokenizer_type and save_tokenizer(tokenizer_type, tmp_path)
    data = Text(corpus_path, tokenizer, context_length=7, batch_size=3)
    size = data.description.vocabulary_size
    bigram = nn.Embedding(size, size)
    batches = list(data.create_loader("test"))
    inputs, targets = (torch.cat(tensors).flatten() for tensors in zip(*batches, strict=True))
    inputs, targets = inputs[targets >= 0], targets[targets >= 0]
    nats = -bigram.weight.double().log_softmax(1)[inputs, targets].sum().item()
    module = adactflow.LanguageModel(bigram, description=data.description)
    create_trainer().test(module, data, verbose=False)
    result = module.evaluations["test"]
    assert result.metrics["loss"] == pytest.approx(nats / len(targets))
    bits_per_byte = nats / math.log(2) / len(TEST_TEXT.encode())
    assert result.metrics["bits_per_byte"] == pytest.approx(bits_per_byte)
    training_data = Text(corpus_path, tokenizer, context_length=1, batch_size=10_000)
    ((_, training_tokens),) = training_data.create_loader("train")
    counts = training_tokens.flatten().bincount(minlength=size) + 1
    constant_loss = -(counts / counts.sum())[targets].log().mean().item()
    assert result.constant_metrics["loss"] == pytest.approx(constant_loss)


def test_row_scores_are_bounded_and_give_the_standard_error_of_sequences():
    bigram, tokens = nn.Embedding(256, 256), torch.randint(256, (20_000, 4))
    losses = -bigram.weight.detach().log_softmax(1)[tokens[:, :-1], tokens[:, 1:]].mean(1)
    row_scores = []
    for batch_size in (20_000, 7000):
        module = adactflow.LanguageModel(bigram)
        create_trainer().test(module, DataLoader(tokens.split(batch_size), None), verbose=False)
        row_scores.append(module.evaluations["test"].row_scores)
    torch.testing.assert_close(*row_scores)
    assert len(row_scores[0]["loss"]) < 5000
    assert stats.sem(row_scores[0]["loss"]) == pytest.approx(stats.sem(losses), rel=0.05)


def test_training_loss_is_logged_as_the_mean_of_each_interval(tmp_path, network):
    module = adactflow.LanguageModel(copy.deepcopy(network), "sgd", {"lr": 0})
    logger = CSVLogger(tmp_path, "", "")
    trainer = create_trainer(1, logger=logger, log_every_n_steps=2, accumulate_grad_batches=2)
    trainer.fit(module, DataLoader(TOKENS, 1))
    logged = [float(row["train_loss"]) for row in read_csv_rows(tmp_path / "metrics.csv")]
    expected = [compute_reference_loss(network, tokens) for tokens in TOKENS.split(4)]
    assert logged == pytest.approx(expected)


def test_fit_command_learns_and_draws_figures(cli, corpus_path, tmp_path):
    flags = (
        f"--config {TEXT_CONFIG[0]} --data.path {corpus_path} --data.context_length 12 "
        "--data.batch_size 4 --model.backbone_args.num_hidden_layers 2 --model.where *.1.mlp "
        "--model.backbone_args.tie_word_embeddings true --trainer.log_every_n_steps 5"
    )
    run = cli("fit", flags)
    assert "no better" not in run.out
    assert "--model.activation null" in run.out
    assert {path.name for path in run.folder.glob("*.png")} == {"activations.png", "learning.png"}
    rows = read_csv_rows(run.folder / "metrics.csv")
    assert all(sum(bool(row[name]) for row in rows) >= 4 for name in ("train_loss", "val_loss"))
    outside_names = [name for name in rows[0] if name.startswith("outside/")]
    assert outside_names == ["outside/model.layers.1.mlp.act_fn"]


def train_in_float64(directory, corpus_path, strategy):
    """Return the scores, the logits, and the number of sharded modules."""
    sharded_counts = []

    class CountShards(Callback):
        def on_train_start(self, trainer, module):
            sharded_counts.append(sum(isinstance(m, FSDPModule) for m in module.modules()))

    trainer = {"precision": 64, "strategy": strategy, "gradient_clip_val": 0.5}
    settings = {**TEXT_CONFIG[1]["model"]["backbone_args"], "tie_word_embeddings": True}
    run = run_fit(
        directory,
        TEXT_CONFIG,
        trainer | {"callbacks": CountShards()},
        data={"path": corpus_path, "batch_size": 5},
        model={"backbone_args": settings | {"intermediate_size": 23}, "activation": "xielu"},
    )
    return run.metrics, run.module(TOKENS).detach(), sharded_counts[0]


def train_with_each_strategy(directory, corpus_path):
    return [train_in_float64(directory, corpus_path, strategy) for strategy in ("ddp", "fsdp")]


@uses_fork_server
def test_ddp_and_fsdp_match_one_process(tmp_path, corpus_path):
    # The ranks' shards of the batches and of the weights are unequal, and one is empty.
    assert Text(corpus_path, None, 12).split_sizes["val"] % 5 == 1
    metrics, logits, _ = call_in_server(train_in_float64, tmp_path, corpus_path, "auto")
    for ddp, fsdp in call_on_ranks(2, train_with_each_strategy, tmp_path, corpus_path):
        for result in (ddp, fsdp):
            assert result[0] == pytest.approx(metrics, rel=1e-6)
            torch.testing.assert_close(result[1], logits, atol=1e-5, rtol=0)
        assert fsdp[2] == 3  # each decoder layer, and the rest


def test_compare_pairs_seeds_on_bits_per_byte_against_the_fixed_activation(tmp_path, corpus_path):
    with mock.patch("adactflow.experiments.documents.write_figures"):
        comparison = adactflow.compare(
            TEXT_CONFIG,
            data={"path": corpus_path},
            trainer={"limit_train_batches": 1, "num_sanity_val_steps": 0},
            activations=["xielu", "relu2"],
            jobs=1,
            output=tmp_path / "comparison",
            verbose=False,
        )
    assert [row["seed"] for row in comparison.results] == [0, 1, 2] * 2
    baseline = parse_table(comparison.table)["relu2"]
    assert baseline["verdict"] == "baseline"
    assert "test_bits_per_byte" in baseline
    assert "over test rows" in (comparison.folder / "report.md").read_text()
    row = comparison.results[0]
    scores = np.load(comparison.folder / row["folder"] / "test_rows.npz")["bits_per_byte"]
    assert scores.mean() == pytest.approx(row["test_bits_per_byte"])

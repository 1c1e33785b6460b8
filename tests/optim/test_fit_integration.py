"""The second-order optimizers under `adactflow fit`."""

import numpy as np
import pytest
import torch

import adactflow
from adactflow.checkpoints.model_config import ModelConfig
from adactflow.data import Table
from adactflow.tasks.factory import build_task
from tests.commands import (
    QUICK_RUN_FLAGS,
    get_checkpoint_path,
    get_shared_data_path,
    load_run_model,
    read_logged_values,
    read_run_config,
)

FIT_HOUSES = "fit --config table --data.path houses.csv --data.target price"


pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.mark.parametrize("name", ["anneal", "adact", "cg"])
def test_fit_gives_same_weights_as_plain_loop(cli, table, name):
    run = cli(FIT_HOUSES, "--trainer.max_epochs 2 --model.optimizer", name)
    assert read_logged_values(run, "multiplies")[0] > 0

    config = ModelConfig(**read_run_config(run)["model"])
    data = Table(table, "price", val_fraction=0 if name == "anneal" else None)
    torch.manual_seed(0)
    task = build_task(config, data.description)
    if name != "anneal":
        task.double()
    inputs, targets = data.load_all_training_rows()
    optimizer = config.load_plugin("optimizer")(task.network)
    for _ in read_logged_values(run, "train_loss"):
        optimizer.step(task.prepare_inputs(inputs), task.prepare_targets(targets))
    torch.testing.assert_close(task.state_dict(), load_run_model(run).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("activation", ["relu", "saaf"])
def test_table_config_trains_with_other_activations(cli, table, activation):
    run = cli(FIT_HOUSES, "--trainer.max_epochs 3 --model.activation", activation)
    assert run.scores["test_loss"] < 0.1


def test_sine_config_reaches_published_error(cli):
    run = cli("fit --config sine --model.activation_args.init sigmoid --trainer.max_epochs 10")
    assert run.scores["test_mse"] < 5e-4


@pytest.mark.parametrize("optimizer", ["anneal", "adact"])
def test_class_probabilities_are_calibrated(cli, optimizer):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(2500, 2)).astype(np.float32)
    true_probabilities = 1 / (1 + np.exp(-2 * x[:, 0]))
    np.savez("logistic.npz", x=x, y=generator.random(len(x)) < true_probabilities)
    run = cli(
        "fit --config arrays --data.path logistic.npz --data.val_fraction 0.3",
        f"--model.backbone auto --model.optimizer {optimizer} --trainer.max_epochs 4",
    )
    probabilities = adactflow.load(get_checkpoint_path(run)).predict(x)["probability_True"]
    errors = probabilities - true_probabilities
    decile_errors = [errors[rows].mean() for rows in np.array_split(probabilities.argsort(), 10)]
    assert np.abs(decile_errors).mean() < 0.03


def test_few_separable_rows_do_not_give_certain_probabilities(cli, blobs):
    x, labels = blobs
    np.savez("few.npz", x[:40], labels[:40])
    run = cli(
        "fit --config arrays --data.path few.npz --model.optimizer anneal --model.backbone auto"
    )
    predictions = adactflow.load(get_checkpoint_path(run)).predict(x)
    confidence = np.max([predictions[f"probability_{label}"] for label in range(3)], 0)
    assert 0.8 < confidence.mean() < 0.99


def test_olf_gives_curves_higher_learning_rate_on_images(cli, photos):
    flags = "--model.optimizer olf --model.backbone_args.blocks 1"
    run = cli("fit --config images --data.path photos", flags, *QUICK_RUN_FLAGS)
    assert read_logged_values(run, "lr-OLF/pg2")[0] > read_logged_values(run, "lr-OLF/pg1")[0]


def test_table_config_beats_published_error_on_concrete(cli):
    path = get_shared_data_path("tables/Concrete_Data.xls")
    run = cli("fit --config table --data.target -1 --data.fold [0,5] --data.path", path)
    assert run.scores["test_mse"] < 30.7 * 2 / 3  # benchmarks/tables.py runs all ten folds
    validation = cli("validate --ckpt_path", get_checkpoint_path(run))
    assert validation.scores.items() <= run.scores.items()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("trainer.precision", "bf16-mixed"),
        ("trainer.accumulate_grad_batches", "2"),
        ("trainer.strategy", "fsdp"),
        ("model.compile", "true"),
        ("model.calibration", "even"),
    ],
)
def test_setting_that_conflicts_with_anneal_is_rejected(cli, table, key, value):
    assert key in cli(FIT_HOUSES, f"--{key}", value, status=2).err

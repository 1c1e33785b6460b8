"""`fit` and `compare` with data frames, data modules, networks and callbacks."""

import copy
import logging
import os
import random
import signal
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

import adactflow
from adactflow.backbones.mlp import mlp
from adactflow.data import Table
from adactflow.run.isolation import isolate_process_state
from adactflow.run.trainer import kill_ranks_on_interrupt
from tests.commands import load_run_model, read_csv_rows, read_logged_values
from tests.data.user_modules import FromFile, Rings
from tests.helpers import has_state_dict

pytestmark = pytest.mark.usefixtures("fast_run")

TWO_EPOCHS = {"max_epochs": 2}
SMALL_TABLE_CONFIG = [
    "table",
    {"model": {"backbone_args": {"members": 2, "hidden": 8}}, "trainer": {"max_epochs": 1}},
]
SMALL_TABLE_FLAGS = (
    "-c table --data.path houses.csv --model.backbone_args.members 2 "
    "--model.backbone_args.hidden 8 --trainer.max_epochs 1"
)


class TwoLayerNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(2, 16)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        return self.head(torch.relu(self.hidden(x)))


class InterruptInSecondEpoch(Callback):
    def on_train_epoch_end(self, trainer, task):
        if trainer.current_epoch == 1:
            raise KeyboardInterrupt


def get_process_state():
    loggers = [logging.getLogger(name) for name in (None, "lightning.pytorch", "lightning.fabric")]
    return {
        "warning filters": list(warnings.filters),
        "loggers": [(logger.level, list(logger.handlers)) for logger in loggers],
        "thread count": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "torch generator": torch.get_rng_state().tolist(),
        "numpy generator": np.random.get_state()[1].tolist(),
        "python generator": random.getstate(),
        "signal handlers": [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)],
        "environment": dict(os.environ),
    }


@pytest.mark.parametrize("target", ["price", "grade"])
def test_every_table_input_type_gives_same_weights_as_command(cli, table, target):
    command_run = cli("fit", SMALL_TABLE_FLAGS, "--data.target", target)
    expected_state = load_run_model(command_run, "best").state_dict()
    frame = pd.read_csv(table)
    reindexed_frame = frame.astype({"town": "category"}).set_index(frame.index[::-1] ** 2)
    paths = [table, frame, reindexed_frame, frame.to_dict("list")]
    for data in [{"path": path, "target": target} for path in paths] + [Table(frame, target)]:
        run = adactflow.fit(SMALL_TABLE_CONFIG, data=data)
        assert has_state_dict(run.module, expected_state)
        assert run.metrics == pytest.approx(command_run.scores, rel=1e-4)
    np.testing.assert_equal(run.predict(frame), adactflow.load(run.checkpoint).predict(table))


def test_network_and_data_module_give_same_weights_as_their_names(cli):
    command_run = cli(f"fit --data {Rings.__module__}.{Rings.__name__} --trainer.max_epochs 2")
    torch.manual_seed(0)
    run = adactflow.fit(data=Rings(), model={"backbone": mlp([2], 2)}, trainer=TWO_EPOCHS)
    assert has_state_dict(run.module, load_run_model(command_run, "best").state_dict())


def test_network_is_copied_and_must_be_passed_with_its_checkpoint(cli):
    network = TwoLayerNetwork()
    initial_state = copy.deepcopy(network.state_dict())
    run = adactflow.fit(model=network, data=Rings(), trainer=TWO_EPOCHS)
    repeated_run = adactflow.fit(model=network, data=Rings(), trainer=TWO_EPOCHS)
    assert has_state_dict(network, initial_state)
    assert has_state_dict(run.module, repeated_run.module.state_dict())
    assert adactflow.curve_parameters(run.module)[0].any()

    x = np.ones((3, 2), np.float32)
    predictor = adactflow.load(run.checkpoint, TwoLayerNetwork())
    np.testing.assert_equal(predictor.predict(x), run.predict(x))
    scores = adactflow.evaluate(run.checkpoint, data=Rings(), network=network, split="val")
    assert scores == run.metrics
    assert "Python object" in cli("export --ckpt_path", run.checkpoint, status=2).err
    last_path = run.checkpoint.with_name("last.ckpt")
    resumed_run = adactflow.fit(
        model=network, data=Rings(), trainer={"max_epochs": 3}, ckpt_path=last_path
    )
    assert set(read_logged_values(resumed_run, "epoch")) == {2}


def test_converted_network_keeps_its_activations():
    network = adactflow.convert(TwoLayerNetwork(), "saaf", torch.ones(2, 2))
    run = adactflow.fit(data=Rings(), model=network, trainer=TWO_EPOCHS)
    assert isinstance(run.module.network.relu, adactflow.SAAF)
    with pytest.raises(adactflow.UsageError, match="Nothing was converted"):
        adactflow.fit(data=Rings(), model={"backbone": network, "activation": "relu"})


def test_network_in_eval_mode_that_rejects_channels_last_is_trained():
    class FlattensWithView(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
            self.head = nn.Linear(144, 10)

        def forward(self, x):
            return self.head(self.body(x).view(len(x), -1))

    model = {"backbone": FlattensWithView().eval(), "activation": adactflow.SAAF}
    run = adactflow.fit("digits", model=model, trainer={"max_epochs": 4})
    assert run.metrics["test_accuracy"] > 0.8
    assert run.module.network.body[1].num_batches_tracked > 0


def test_trainer_objects_work_without_checkpoints(blobs):
    x, y = blobs
    early_stopping = EarlyStopping("val_loss", min_delta=10, patience=1)
    trainer = {
        "callbacks": [early_stopping],
        "strategy": SingleDeviceStrategy("cpu"),
        "accelerator": "cpu",
        "enable_checkpointing": False,
    }
    run = adactflow.fit("arrays", data={"path": {"x": x, "y": y}}, trainer=trainer)
    assert (early_stopping.stopped_epoch, run.checkpoint) == (1, None)
    assert len(run.predict(x)["prediction"]) == len(x)


def test_data_module_hooks_see_running_trainer():
    class RecordsStage(Rings):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            if self.trainer.training:
                training_epochs.add(self.trainer.current_epoch)
            return batch

    training_epochs = set()
    adactflow.fit(data=RecordsStage(), trainer=TWO_EPOCHS)
    assert training_epochs == {0, 1}


def test_interrupt_kills_ranks_that_setup_trainer_launched():
    setup_trainer = mock.Mock()
    trainer = Trainer(callbacks=InterruptInSecondEpoch(), max_epochs=2, logger=False)
    with isolate_process_state(), pytest.raises(SystemExit), kill_ranks_on_interrupt(setup_trainer):
        trainer.fit(BoringModel())
    setup_trainer.strategy.launcher.kill.assert_called_once_with(signal.SIGKILL)


def test_process_state_is_restored_and_verbose_false_prints_nothing(table, capsys, two_threads):
    settings = {"data": {"path": table, "target": "price"}, "verbose": False}
    one_trial = {"activations": ["adact"], "folds": 1, "jobs": 1}
    adactflow.compare(SMALL_TABLE_CONFIG, **one_trial, **settings)  # triggers all imports
    initial_state = get_process_state()
    with warnings.catch_warnings(action="error"), torch.no_grad():
        adactflow.fit(SMALL_TABLE_CONFIG, trainer={"deterministic": True}, **settings)
    adactflow.compare(SMALL_TABLE_CONFIG, seed_everything=1, **one_trial, **settings)
    trainer = {"callbacks": InterruptInSecondEpoch(), "max_epochs": 3}
    with pytest.raises(KeyboardInterrupt, match=r"ckpt_path=.*last\.ckpt"):
        adactflow.fit(SMALL_TABLE_CONFIG, trainer=trainer, **settings)
    assert get_process_state() == initial_state
    assert capsys.readouterr().out == ""


def test_compare_on_data_frame_matches_command_and_detects_changed_values(cli, table):
    def compare_errors():
        comparison = adactflow.compare(
            SMALL_TABLE_CONFIG,
            data={"path": frame, "target": "price"},
            activations=["adact"],
            folds=2,
            jobs=1,
        )
        assert str(comparison) in (comparison.folder / "report.md").read_text()
        return [row["test_mse"] for row in comparison.results]

    flags = "--data.target price --activations adact --folds 2 --jobs 1 --output command"
    cli("compare", SMALL_TABLE_FLAGS, flags)
    expected = [float(row["test_mse"]) for row in read_csv_rows("command/results.csv")]
    frame = pd.read_csv(table)
    assert compare_errors() == expected
    frame["price"] *= 2
    assert compare_errors() == pytest.approx(np.multiply(expected, 4))


def test_data_module_replaces_data_section_and_is_reusable(blobs):
    np.savez("rows.npz", *blobs)
    data = FromFile()
    run = adactflow.fit("arrays", data=data, trainer=TWO_EPOCHS)
    comparison = adactflow.compare("arrays", data=data, trainer=TWO_EPOCHS)
    assert comparison.results[0]["test_loss"] == run.metrics["test_loss"]


def test_compare_variant_replaces_network(blobs):
    comparison = adactflow.compare(
        "arrays",
        data={"path": {"x": blobs[0][:, :2], "y": blobs[1] == 0}},
        model=TwoLayerNetwork(),
        trainer=TWO_EPOCHS,
        variants={"narrow": "", "wide": {"model": mlp([2], 2, 50)}},
        folds=1,
    )
    assert [row["parameters"] for row in comparison.results] == [82 + 16 * 9, 252 + 50 * 9]

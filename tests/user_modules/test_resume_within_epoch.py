"""A user's LightningModule, resumed within an epoch."""

import os
import random
import signal

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric

from adactflow.run.isolation import isolate_process_state
from tests.run.interruptions import (
    SendSignal,
    assert_resumed_exactly,
    fit_quietly,
    fit_until_interrupted,
    read_plain_checkpoint,
)
from tests.user_modules.helpers import assert_equal_weights, build_config, build_trainer

pytestmark = [
    pytest.mark.usefixtures("no_figures"),
    pytest.mark.filterwarnings("ignore:Detected call of"),
]

ROWS = torch.randn(20, 2, generator=torch.Generator().manual_seed(0))


class NoisyStream(IterableDataset):
    def __iter__(self):
        for index in random.sample(range(len(ROWS)), len(ROWS)):
            yield ROWS[index] + torch.randn(2)


class StatefulLoader:
    """Continues over epochs, and so can be resumed only from its state."""

    def __init__(self):
        self.batch_count = 0

    def __len__(self):
        return 5

    def __iter__(self):
        for _ in range(5 - self.batch_count % 5):
            self.batch_count += 1
            yield ROWS[:4] * self.batch_count

    def state_dict(self):
        return {"batch_count": self.batch_count}

    def load_state_dict(self, state):
        self.batch_count = state["batch_count"]


LOADER_FACTORIES = {
    "stream": lambda: DataLoader(NoisyStream(), 4),
    "stateful": StatefulLoader,
    "workers": lambda: DataLoader(NoisyStream(), 4, num_workers=1, multiprocessing_context="fork"),
}


class SelfScheduled(LightningModule):
    """Accumulates two batches by hand, and changes stored state when an epoch starts."""

    def __init__(self, loader_name):
        super().__init__()
        self.automatic_optimization = False
        self.loader_name = loader_name
        self.network = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.3), nn.Linear(4, 2))
        self.mean_loss = MeanMetric()
        self.register_buffer("loss_scale", torch.ones(()))

    def train_dataloader(self):
        return LOADER_FACTORIES[self.loader_name]()

    def on_train_epoch_start(self):
        self.loss_scale *= 1 + random.random()
        self.lr_schedulers().step()

    def training_step(self, rows, batch_idx):
        loss = self.loss_scale * (self.network(rows) - rows).abs().mean()
        self.manual_backward(loss)
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        self.mean_loss.update(loss.detach())
        self.log("mean_loss", self.mean_loss, on_step=False, on_epoch=True)
        self.log("max_loss", loss, on_step=False, on_epoch=True, reduce_fx="max")

    def on_train_epoch_end(self):
        self.optimizers().zero_grad()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def build_self_scheduled_config(loader_name):
    model = {"backbone": SelfScheduled(loader_name), "activation": None}
    return {"model": model, "trainer": {"max_epochs": 2, "logger": False}}


@pytest.mark.parametrize(
    "config",
    [
        build_config(
            data_args={"has_own_generator": True},
            trainer={"max_epochs": 2, "val_check_interval": 2},
        ),
        build_self_scheduled_config("stream"),
        build_self_scheduled_config("stateful"),
    ],
    ids=["automatic", "stream", "stateful loader"],
)
def test_run_interrupted_in_each_epoch_resumes_exactly(config):
    path = fit_until_interrupted(config, SendSignal(1))
    path = fit_until_interrupted(config, SendSignal(8), ckpt_path=path)

    assert read_plain_checkpoint(path)["epoch"] == 1
    assert_resumed_exactly(fit_quietly(config, ckpt_path=path), fit_quietly(config))


@pytest.mark.parametrize("loader_name", ["stream", "workers"])
def test_saving_after_each_step_draws_what_a_plain_trainer_draws(loader_name):
    config = build_self_scheduled_config(loader_name)
    run = fit_quietly(config, checkpointing={"every_n_steps": 1})
    with isolate_process_state():
        seed_everything(0, workers=True)
        build_trainer(max_epochs=2).fit(module := config["model"]["backbone"])

    assert_equal_weights(run.module.state_dict(), module.state_dict())


def test_sigterm_to_workers_does_not_prevent_checkpoint():
    class SignalWorkers(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_index):
            if batch_index == 0 and trainer.current_epoch == 1:
                (worker,) = trainer.fit_loop._combined_loader._iterator.iterators[0]._workers
                os.system(f"kill -{signal.SIGTERM.value} {worker.pid}")  # from another process
                signal.raise_signal(signal.SIGTERM)

    config = build_self_scheduled_config("workers")
    path = fit_until_interrupted(config, SignalWorkers())

    assert read_plain_checkpoint(path)["global_step"] == 3
    assert_resumed_exactly(fit_quietly(config, ckpt_path=path), fit_quietly(config))

"""Time a user's LightningModule under `fit` and under the callbacks, against a plain Trainer."""

import functools
import tempfile
from typing import Any

import lightning
import segmentation_models_pytorch
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import adactflow
from adactflow.run.isolation import isolate_process_state
from benchmarks.timing import ResultTable, format_ratios, time_call

EPOCH_COUNT = 2
ROUND_COUNT = 3


class BinaryTask(lightning.LightningModule):
    def __init__(self, network: nn.Module, inputs: Tensor, batch_size: int) -> None:
        super().__init__()
        self.network = network
        self.dataset = TensorDataset(inputs, (inputs[:, :1] > 0).float())
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.dataset, self.batch_size, shuffle=True)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = functional.binary_cross_entropy_with_logits(self.network(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def build_mlp_task() -> BinaryTask:
    layers = nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
    return BinaryTask(nn.Sequential(*layers), torch.randn(32_000, 32), 64)


def build_unet_task() -> BinaryTask:
    network = segmentation_models_pytorch.Unet("resnet18", encoder_weights=None)
    return BinaryTask(network, torch.randn(120, 3, 64, 64), 8)


def train_with_trainer(module: BinaryTask, device: str, is_converted: bool) -> None:
    callbacks = [adactflow.ConvertActivations(), adactflow.ActivationMonitor()]
    with tempfile.TemporaryDirectory() as directory, isolate_process_state():
        lightning.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=EPOCH_COUNT,
            logger=CSVLogger(directory),
            callbacks=callbacks if is_converted else [],
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module)


def train_with_fit(module: BinaryTask, device: str, activation: str | None) -> None:
    with tempfile.TemporaryDirectory() as directory:
        trainer = {"accelerator": device, "max_epochs": EPOCH_COUNT, "logger": False}
        trainer["default_root_dir"] = directory
        model = {"backbone": module, "activation": activation}
        adactflow.fit(model=model, trainer=trainer, verbose=False)


def measure_fit(device: str) -> ResultTable:
    """Time whole calls, with conversion, checkpoints and figures. Each takes its fastest round."""
    yield ["a run of", "plain Trainer, s", "`fit`, unconverted", "`fit`, AdAct", "callbacks, AdAct"]
    routes = [
        functools.partial(train_with_trainer, is_converted=False),
        functools.partial(train_with_fit, activation=None),
        functools.partial(train_with_fit, activation="adact"),
        functools.partial(train_with_trainer, is_converted=True),
    ]
    cases = {"an MLP, 1,000 steps": build_mlp_task, "a U-Net, 30 steps": build_unet_task}
    for name, build_task in cases.items():
        rounds = [
            [time_call(functools.partial(route, build_task(), device)) for route in routes]
            for _ in range(ROUND_COUNT)
        ]
        plain_seconds, *other_seconds = map(min, zip(*rounds, strict=True))
        ratios = format_ratios(seconds / plain_seconds for seconds in other_seconds)
        yield [name, f"{plain_seconds:.1f}", *ratios]

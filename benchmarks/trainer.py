"""Time `fit` relative to a plain training loop, and OLF relative to Adam."""

import copy
import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor

import adactflow
from adactflow.data import Arrays
from adactflow.optim import OLF
from benchmarks.timing import ResultTable, TimedCall, format_ratios, time_call, time_relative

TIMED_EPOCH_COUNT = 4
BATCH_SIZE = 128
STEPS_PER_SAMPLE = 8
OFFLINE_WANDB_CONFIG = {"wandb": {"project": "benchmark", "offline": True}}


class InterleavedEpochTimer(Callback):
    """Runs an epoch of a plain loop before each epoch of `fit`, so both see the same load."""

    def __init__(self, run_plain_epoch: TimedCall) -> None:
        self.run_plain_epoch = run_plain_epoch
        self.plain_seconds: list[float] = []
        self.pause_times: list[float] = []
        self.resume_times: list[float] = []

    def on_train_epoch_start(self, *_: Any) -> None:
        self.pause_times.append(time.perf_counter())
        self.plain_seconds.append(time_call(self.run_plain_epoch))
        self.resume_times.append(time.perf_counter())

    def compute_median_ratio(self) -> float:
        """Return the time of `fit` over the plain loop's, without the epoch that compiles."""
        fit_seconds = np.subtract(self.pause_times[2:], self.resume_times[1:-1])
        return np.median(fit_seconds / self.plain_seconds[1:-1])


def make_image_data(image_count: int, **options: Any) -> Arrays:
    """Return noisy images whose brightness determines the class."""
    generator = np.random.default_rng(0)
    labels = generator.integers(10, size=image_count)
    pixels = generator.integers(200, size=(image_count, 32, 32, 3)) + labels[:, None, None, None]
    arrays = {"x": pixels.astype(np.uint8), "y": labels}
    return Arrays(arrays, val_fraction=0.04, test_fraction=0.01, **options)


def train_module(data: Arrays, config: dict[str, Any], device: str, **trainer: Any) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        trainer |= {"accelerator": device, "default_root_dir": directory}
        run = adactflow.fit(["cifar10", config], data=data, trainer=trainer, verbose=False)
    return run.module.to(device).train()


def make_plain_epoch(module: Any, data: Arrays, device: str) -> TimedCall:
    """Return a call that trains and validates `module` for one epoch, in a loop over tensors."""
    optimizer = torch.optim.Adam(module.parameters())
    x_train, y_train = (torch.as_tensor(array).to(device) for array in data.splits["train"])
    x_val, y_val = (torch.as_tensor(array).to(device) for array in data.splits["val"])

    def run_epoch() -> None:
        module.train()
        for indices in torch.randperm(len(x_train)).split(BATCH_SIZE):
            module.compute_loss(module(x_train[indices]), y_train[indices]).backward()
            optimizer.step()
            optimizer.zero_grad()
        module.eval()
        with torch.no_grad():
            for x, y in zip(x_val.split(BATCH_SIZE), y_val.split(BATCH_SIZE), strict=True):
                module.compute_loss(module(x), y).item()

    return run_epoch


def measure_epochs(device: str) -> ResultTable:
    yield ["an epoch of", "plain loop, s", "`fit` over that"]
    size = 50_000 if device == "cuda" else 3200
    cases = {
        "the 2-block VGG": (make_image_data(size), {}),
        "the same, augmented and tracked in W&B": (
            make_image_data(size, augment=True),
            OFFLINE_WANDB_CONFIG,
        ),
        "an MLP of 3072-128-128-10": (make_image_data(20_000), {"model": {"backbone": "mlp"}}),
    }
    for name, (data, config) in cases.items():
        module = train_module(data, config, device, max_steps=1)
        timer = InterleavedEpochTimer(make_plain_epoch(module, data, device))
        train_module(data, config, device, max_epochs=TIMED_EPOCH_COUNT + 1, callbacks=timer)
        image_count = sum(len(split.targets) for split in data.splits.values())
        yield [
            f"{name}, {image_count:,} images",
            f"{np.median(timer.plain_seconds):.1f}",
            f"{timer.compute_median_ratio():.2f}",
        ]


def measure_olf_step(device: str) -> ResultTable:
    """Each step gets a new batch, since its cost depends on whether `max_factor` is reached."""
    data = make_image_data(4000, batch_size=64)
    module = train_module(data, {}, device, max_steps=1)
    batches = [
        (module.prepare_inputs(x.to(device)), y.to(device)) for x, y in data.create_loader("train")
    ]
    adam = torch.optim.Adam(module.parameters())

    def run_adam_step(x: Tensor, y: Tensor) -> None:
        module.compute_loss(module.network(x), y).backward()
        adam.step()
        adam.zero_grad()

    def run_steps(run_step: Callable[..., object], batch_iterator: Iterator[Any]) -> None:
        for batch in itertools.islice(batch_iterator, STEPS_PER_SAMPLE):
            run_step(*batch)

    steps = [
        run_adam_step,
        OLF(copy.deepcopy(module.network), "cross_entropy").step,
        OLF(copy.deepcopy(module.network), "cross_entropy", max_factor=1e9).step,
    ]
    calls = [functools.partial(run_steps, step, itertools.cycle(batches)) for step in steps]
    yield ["`olf` over Adam", "with no cap on the factor"]
    yield format_ratios(time_relative(calls, device, sample_count=5)[1])

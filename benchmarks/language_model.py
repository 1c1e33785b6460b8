"""Time a language model's training step: converted over unconverted, and `fit` over a loop."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import adactflow
from adactflow.optim import Muon
from adactflow.run.config.resolution import resolve_config
from adactflow.run.config.sources import collect_sources
from adactflow.tasks.factory import build_task
from benchmarks.timing import (
    ResultTable,
    TimedCall,
    format_milliseconds,
    format_ratios,
    time_relative,
)
from benchmarks.trainer import InterleavedEpochTimer

FIT_STEP_COUNT = 30
SAMPLE_COUNT = 21


class ModelSize(NamedTuple):
    width: int
    layer_count: int
    head_count: int


# They replace the sizes in the config `text`.
SIZES = {
    "cpu": [ModelSize(64, 3, 2), ModelSize(256, 4, 4)],
    "cuda": [ModelSize(64, 3, 2), ModelSize(1024, 16, 16)],
}


class InterleavedStepTimer(InterleavedEpochTimer):
    on_train_batch_start = InterleavedEpochTimer.on_train_epoch_start

    def on_train_epoch_start(self, *_: Any) -> None:
        pass


def write_corpus(directory: str) -> dict[str, Any]:
    """Return the `data` section for a file of random letters."""
    path = Path(directory, "corpus.txt")
    np.random.default_rng(0).integers(ord("a"), ord("z"), 500_000, np.uint8).tofile(path)
    return {"path": str(path), "val_fraction": 0, "test_fraction": 0}


def make_step(data: dict[str, Any], size: ModelSize | None, device: str, **model: Any) -> TimedCall:
    """Return a call that runs the forward pass, the backward pass and Muon on one batch."""
    config = resolve_config(collect_sources("text", data=data))
    if size is not None:
        model["backbone_args"] = config.model.backbone_args | {
            "hidden_size": size.width,
            "intermediate_size": 3 * size.width,
            "num_hidden_layers": size.layer_count,
            "num_attention_heads": size.head_count,
        }
    text = config.data.module
    task = build_task(dataclasses.replace(config.model, **model), text.description).to(device)
    optimizer = Muon(adactflow.parameter_groups(task), task.network, lr=0.002, fused=True)
    inputs, targets = (tensor.to(device) for tensor in next(iter(text.create_loader("train"))))

    def run_step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = task.compute_loss(task(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def measure_steps(device: str) -> ResultTable:
    yield ["width", "layers", "unconverted, ms", "converted over that"]
    with tempfile.TemporaryDirectory() as directory:
        data = write_corpus(directory)
        for size in SIZES[device]:
            calls = [make_step(data, size, device, activation=None), make_step(data, size, device)]
            seconds, ratios = time_relative(calls, device, SAMPLE_COUNT)
            labels = str(size.width), str(size.layer_count)
            yield [*labels, format_milliseconds(seconds), *format_ratios(ratios)]


def measure_fit(device: str) -> ResultTable:
    """The plain loop reuses one batch, so the ratio includes the loading of the data."""
    yield ["a step of the plain loop, ms", "`fit` over that"]
    with tempfile.TemporaryDirectory() as directory:
        data = write_corpus(directory)
        timer = InterleavedStepTimer(make_step(data, None, device))
        trainer = {
            "accelerator": device,
            "callbacks": timer,
            "default_root_dir": directory,
            "max_steps": FIT_STEP_COUNT,
        }
        adactflow.fit("text", data=data, trainer=trainer, verbose=False)
    yield [
        format_milliseconds(np.median(timer.plain_seconds)),
        *format_ratios([timer.compute_median_ratio()]),
    ]

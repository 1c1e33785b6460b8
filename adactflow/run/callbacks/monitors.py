"""Callbacks that seed each epoch, record the activations' inputs, and check the last weights."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from adactflow import distributed, lightning_internals
from adactflow.activations.inspection import InputHistogram, compute_input_histograms
from adactflow.callbacks.monitor import CurveFigureLogger
from adactflow.data.batches import Batch
from adactflow.modules import preserve_rng_state
from adactflow.tasks import divergence


class EpochSeeder(Callback):
    """Seeds each epoch from its index, so that a resumed run equals an uninterrupted one."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seed_epoch(trainer.current_epoch)

    def seed_epoch(self, epoch: int) -> None:
        # The first seed shuffles the data, identically on all ranks. Each rank takes a later one.
        seed_sequence = np.random.SeedSequence([self.seed, epoch])
        rank_seed = int(seed_sequence.generate_state(2 + distributed.get_rank())[-1])
        torch.manual_seed(rank_seed)
        # Users' own transforms may draw from these.
        np.random.seed(rank_seed)
        random.seed(rank_seed)


class InputMonitor(Callback):
    """For each checkpoint, records a histogram of each activation's inputs for one fixed batch."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs
        self.histograms: dict[str, InputHistogram] = {}  # by module path
        self.figure_logger = CurveFigureLogger()

    def update_histograms(self, trainer: Trainer) -> None:
        task: Any = trainer.lightning_module
        with trainer.precision_plugin.forward_context():
            inputs = task.prepare_inputs(self.inputs.to(task.device))
            self.histograms = compute_input_histograms(task.network, inputs)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.update_histograms(trainer)
        for path, histogram in self.histograms.items():
            if histogram.outside is not None:
                pl_module.log_synchronized({f"outside/{path}": histogram.outside})
        self.figure_logger.log_if_due(trainer, pl_module.network, self.histograms)


class FinalValidation(Callback):
    """Validates the last weights, which could otherwise not become the best checkpoint."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        @contextlib.contextmanager
        def validate_if_final() -> Iterator[None]:
            is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
            is_final = trainer.global_step == trainer.max_steps or (
                is_last_epoch and lightning_internals.is_last_batch(trainer)
            )
            is_forced = is_final and lightning_internals.force_next_validation(trainer)
            # A run that is extended later must draw what it would without this validation.
            with preserve_rng_state(pl_module) if is_forced else contextlib.nullcontext():
                yield

        lightning_internals.wrap_loop_stage(trainer, "validation", validate_if_final)


class DivergenceCheck(Callback):
    """Fails a run whose last weights have a finite but huge loss on one training batch."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        with trainer.precision_plugin.forward_context():
            divergence.check_loss_magnitude(pl_module, self.batch, "the last weights")

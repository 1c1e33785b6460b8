"""Log a model's curves, and the distribution of their inputs."""

import contextlib
import functools
import time
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch import Tensor, nn

from adactflow.activations.inspection import (
    InputHistogram,
    compute_input_histogram,
    find_elementwise_activations,
)
from adactflow.errors import UsageError
from adactflow.modules import preserve_rng_state

# Figures are logged rarely enough to take at most this fraction of the training time.
MAX_FIGURE_TIME_FRACTION = 0.015


class CurveFigureLogger:
    """Draws the curves for each of a Trainer's loggers that is W&B's or TensorBoard's."""

    def __init__(self) -> None:
        self.next_log_time = 0.0

    def log_if_due(
        self, trainer: Trainer, model: nn.Module, histograms: Mapping[str, InputHistogram]
    ) -> bool:
        """Log unless the last figure is too recent, and return whether it was logged."""
        start_time = time.perf_counter()
        if start_time < self.next_log_time:
            return False
        self.log(trainer, model, histograms)
        duration = time.perf_counter() - start_time
        self.next_log_time = start_time + duration / MAX_FIGURE_TIME_FRACTION
        return True

    def log(
        self, trainer: Trainer, model: nn.Module, histograms: Mapping[str, InputHistogram]
    ) -> None:
        loggers = [x for x in trainer.loggers if isinstance(x, WandbLogger | TensorBoardLogger)]
        if not (trainer.is_global_zero and loggers and histograms):
            return
        from adactflow.plotting import curves  # Matplotlib is slow to import

        with preserve_rng_state(model):
            figure = curves.plot_activations(model, histograms)
            for logger in loggers:
                if isinstance(logger, TensorBoardLogger):
                    logger.experiment.add_figure("activations", figure, trainer.global_step)
                else:
                    import wandb

                    image: Any = wandb.Image(figure)
                    metrics = {"activations": image, "epoch": trainer.current_epoch}
                    logger.log_metrics(metrics, trainer.global_step)


class ActivationMonitor(Callback):
    """Logs the learnable activations of any LightningModule, over a histogram of their inputs.

    The figure goes to W&B or TensorBoard, as "activations". Every logger gets "outside/PATH", the
    fraction of each activation's inputs beyond its end knots. The inputs are those of the first
    validation batch or, without validation, of each epoch's first training batch.

    Example:
        >>> callbacks = [adactflow.ConvertActivations("adact"), adactflow.ActivationMonitor()]
    """

    def __init__(self) -> None:
        self.histograms: dict[str, InputHistogram] = {}  # by module path
        self._figure_logger = CurveFigureLogger()
        self._has_unlogged_changes = False
        self._recording: contextlib.ExitStack | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        is_replicated = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
        if not is_replicated or isinstance(strategy, DeepSpeedStrategy):
            raise UsageError(
                f"ActivationMonitor reads the curves on one rank, but {type(strategy).__name__} "
                "shards them; use ddp, or adactflow.fit with trainer.strategy fsdp."
            )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._has_unlogged_changes = True
        if batch_idx == 0 and not sum(trainer.num_val_batches):
            self._start_recording(pl_module)

    def on_train_batch_end(self, *_: Any) -> None:
        self._stop_recording()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if batch_idx == dataloader_idx == 0 and not trainer.sanity_checking:
            self._start_recording(pl_module)

    def on_validation_batch_end(self, *_: Any) -> None:
        self._stop_recording()

    def on_exception(self, *_: Any) -> None:
        self._stop_recording()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._log_histograms(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not sum(trainer.num_val_batches):
            self._log_histograms(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_unlogged_changes:
            self._figure_logger.log(trainer, pl_module, self.histograms)

    def _start_recording(self, module: nn.Module) -> None:
        """Hook the activations for one batch. All ranks do so, so that they run the same code."""
        if activations := find_elementwise_activations(module):
            self._recording = contextlib.ExitStack()
            self._recording.enter_context(torch.compiler.set_stance("force_eager"))
            for path, activation in activations.items():
                hook = functools.partial(self._record_input, path)
                self._recording.enter_context(activation.register_forward_pre_hook(hook))

    def _stop_recording(self) -> None:
        if self._recording is not None:
            self._recording.close()
            self._recording = None

    def _record_input(self, path: str, activation: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        with torch.no_grad():
            if histogram := compute_input_histogram(activation, inputs[0]):
                self.histograms[path] = histogram

    def _log_histograms(self, trainer: Trainer, module: nn.Module) -> None:
        metrics: dict[str, float] = {
            f"outside/{path}": histogram.outside
            for path, histogram in self.histograms.items()
            if histogram.outside is not None
        }
        for logger in trainer.loggers if metrics else ():
            logger.log_metrics(metrics | {"epoch": trainer.current_epoch}, trainer.global_step)
        if self._figure_logger.log_if_due(trainer, module, self.histograms):
            self._has_unlogged_changes = False

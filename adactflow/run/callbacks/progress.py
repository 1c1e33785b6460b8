"""Show the progress of a run, also within a full-batch step."""

import math
import time
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from adactflow.optim import FullBatch
from adactflow.progress import ProgressLine, format_remaining_time, print_message


def add_step_progress_hook(trainer: Trainer, hook: Callable[[float], None]) -> None:
    """Make a full-batch optimizer call `hook` with the completed fraction of its step."""
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, FullBatch):
            optimizer.progress_hooks.append(hook)


class ProgressLineCallback(ProgressBar):
    """Replaces Lightning's bars, which stall during a full-batch step and clutter a log file."""

    def __init__(self) -> None:
        super().__init__()
        self.line = ProgressLine()
        self.is_enabled = True

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.line = ProgressLine()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.first_epoch = trainer.current_epoch
        self.first_fraction: float | None = None  # of that epoch, which may have been resumed
        add_step_progress_hook(trainer, self._show_training_progress)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.epoch_start_time = time.monotonic()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.first_fraction is None:
            self.first_fraction = batch_idx / trainer.num_training_batches
            self.train_start_time = self.epoch_start_time = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if math.isfinite(trainer.num_training_batches):
            self._show_training_progress((batch_idx + 1) / trainer.num_training_batches)
        elif self.is_enabled and self.line.is_due:
            label = self._format_epoch(trainer.current_epoch)
            self.line.show(f"{label}: {batch_idx + 1:,} batches{self._format_metrics()}")

    def on_validation_start(self, *_: Any) -> None:
        self.line.start_time = time.monotonic()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        if not trainer.sanity_checking:
            self._show_evaluation_progress("Validating", batch_idx + 1, trainer.num_val_batches[0])

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        self._show_evaluation_progress("Testing", batch_idx + 1, trainer.num_test_batches[0])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.line.close()
        if self.is_enabled and self.line.prefix == "":
            label = self._format_epoch(trainer.current_epoch - 1)
            print_message(f"{label}: done{self._format_metrics()}")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.line.close()

    def on_exception(self, *_: Any) -> None:
        self.line.close()

    def _show_evaluation_progress(self, label: str, batch_count: int, total_count: float) -> None:
        if self.is_enabled and math.isfinite(total_count):
            self.line.update(label, batch_count / total_count)
        elif self.is_enabled and self.line.is_due:
            self.line.show(f"{label}: {batch_count:,} batches")

    def _show_training_progress(self, epoch_fraction: float) -> None:
        if not (self.is_enabled and self.line.is_due):
            return
        epoch = self.trainer.current_epoch
        now = time.monotonic()
        run_start = self.first_epoch + (self.first_fraction or 0)
        epoch_start = max(run_start - epoch, 0)
        timed_fraction = (epoch_fraction - epoch_start) / (1 - epoch_start)
        epoch_time_left = format_remaining_time(now - self.epoch_start_time, timed_fraction)
        text = f"{self._format_epoch(epoch)}: {epoch_fraction:.0%}, {epoch_time_left} left"
        total_epochs = self._count_epochs() - run_start
        if math.isfinite(total_epochs):
            run_fraction = (epoch + epoch_fraction - run_start) / total_epochs
            run_time_left = format_remaining_time(now - self.train_start_time, run_fraction)
            can_stop_early = any(isinstance(o, FullBatch) for o in self.trainer.optimizers)
            qualifier = "at most " if can_stop_early else ""
            text += f"; {qualifier}{run_time_left} in all"
        self.line.show(text + self._format_metrics())

    def _count_epochs(self) -> float:
        """Return the epochs that `max_epochs` and `max_steps` allow, or inf if neither is set."""
        trainer = self.trainer
        max_batches = trainer.max_steps * trainer.accumulate_grad_batches
        limits = trainer.max_epochs or 0, max_batches / trainer.num_training_batches
        return min((limit for limit in limits if limit > 0), default=math.inf)

    def _format_epoch(self, epoch: int) -> str:
        epoch_count = self._count_epochs()
        if math.isfinite(epoch_count):
            return f"Epoch {epoch}/{math.ceil(epoch_count - 1)}"
        return f"Epoch {epoch}"

    def _format_metrics(self) -> str:
        metrics = self.trainer.progress_bar_metrics
        return "".join(f"  {name} {value:.4g}" for name, value in metrics.items())

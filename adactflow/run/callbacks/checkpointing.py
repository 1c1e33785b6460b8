"""Write best.ckpt and last.ckpt, such that a failure never corrupts the existing files."""

import abc
import dataclasses
import math
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.plugins import TorchCheckpointIO

from adactflow import distributed, files, lightning_internals
from adactflow.checkpoints import (
    FORMAT_VERSION,
    METADATA_KEY,
    Checkpoint,
    CheckpointMetadata,
    read_checkpoint,
    write_checkpoint,
    write_run_record,
)
from adactflow.checkpoints.format import load_plain_values
from adactflow.errors import UsageError
from adactflow.run.callbacks.monitors import InputMonitor
from adactflow.tasks.divergence import check_finite_weights

# Relative to the run directory.
BEST_CHECKPOINT_PATH = Path("checkpoints", "best.ckpt")
LAST_CHECKPOINT_PATH = Path("checkpoints", "last.ckpt")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning writes to the temporary directory first, which may be on another file system."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(path).to_dict()


class BestAndLastCheckpoint(callbacks.Checkpoint, abc.ABC):
    """Saves both files into the run directory. A subclass decides when, and with which score.

    Lightning's ModelCheckpoint renews last.ckpt only when the best improves, loses the best score
    when a run resumes in a new directory, and leaves the other ranks waiting if a write fails.
    """

    def __init__(self, run_directory: Path, run_id: str) -> None:
        self.best_path = run_directory / BEST_CHECKPOINT_PATH
        self.last_path = run_directory / LAST_CHECKPOINT_PATH
        self.run_id = run_id
        self.best_score = math.inf
        self.last_save_time = time.monotonic()  # of last.ckpt

    @abc.abstractmethod
    def read_score(self, path: Path) -> float | None:
        """Return the score in a checkpoint of this run, or None if it has none or is another's."""

    def copy_checkpoint(self, source: Path, destination: Path) -> None:
        """Copy the bytes, which scripts/slurm compares to detect a job without progress."""
        files.write_file(destination, source.read_bytes())

    def inherit_best(self, resume_path: Path) -> str | None:
        """Copy the resumed run's checkpoints. Return a note if its best.ckpt cannot be read."""
        candidates = []
        note = None
        for path in filter(Path.is_file, {resume_path, resume_path.with_name("best.ckpt")}):
            try:
                if (score := self.read_score(path)) is not None:
                    candidates.append((score, path))
            except UsageError:
                note = f"{path} cannot be read, so the best epoch is chosen from here on."
        self.best_score, best_source = min(candidates, default=(math.inf, None))
        self.best_score = distributed.broadcast_object(self.best_score)
        with distributed.propagate_usage_errors():
            if distributed.get_rank() == 0:
                self.copy_checkpoint(resume_path, self.last_path)
                if best_source is not None:
                    self.copy_checkpoint(best_source, self.best_path)
        return note

    def find_best_path(self) -> Path | None:
        """Return rank 0's best.ckpt, or else its last.ckpt. Every rank must call this."""
        existing_paths = filter(Path.exists, (self.best_path, self.last_path))
        return distributed.broadcast_object(next(existing_paths, None))

    def save_if_best(self, trainer: Trainer, score: float | None) -> None:
        if score is not None and score < self.best_score:
            self.best_score = score
            self.save_checkpoint(trainer, self.best_path)

    def save_last(self, trainer: Trainer) -> None:
        self.save_checkpoint(trainer, self.last_path)
        self.last_save_time = time.monotonic()

    def save_last_if_epoch_complete(self, trainer: Trainer) -> None:
        """A truncated epoch was saved before its end hooks, which its resumption runs again."""
        if not lightning_internals.is_epoch_truncated(trainer):
            self.save_last(trainer)

    def save_checkpoint(self, trainer: Trainer, path: Path) -> None:
        checkpoint = lightning_internals.dump_checkpoint(trainer)
        with distributed.propagate_usage_errors():  # only rank 0 writes
            trainer.strategy.save_checkpoint(checkpoint, path)


class TaskCheckpoint(BestAndLastCheckpoint):
    """Saves a built-in task, and adds `metadata` to every checkpoint of the Trainer."""

    def __init__(
        self, run_directory: Path, metadata: CheckpointMetadata, monitor: InputMonitor
    ) -> None:
        assert metadata.run is not None
        super().__init__(run_directory, metadata.run.id)
        self.metadata = metadata
        self.monitor = monitor
        with distributed.propagate_usage_errors():
            if distributed.get_rank() == 0:
                write_run_record(metadata, run_directory)

    def read_score(self, path: Path) -> float | None:
        metadata = read_checkpoint(path).metadata
        is_same_run = metadata.run is not None and metadata.run.id == self.run_id
        return metadata.selection_score if is_same_run else None

    def copy_checkpoint(self, source: Path, destination: Path) -> None:
        if load_plain_values(source)[METADATA_KEY]["format"] == FORMAT_VERSION:
            super().copy_checkpoint(source, destination)
        else:  # rewriting omits the row hashes and the paths that an older format has
            write_checkpoint(read_checkpoint(source), destination)

    def load_best(self, trainer: Trainer) -> tuple[Path | None, Checkpoint]:
        """Return the best checkpoint's path and content, or None and the current weights.

        Every rank must call this. Only rank 0 reads, since the ranks may not share a file system.
        """
        path = self.find_best_path()
        metadata = dataclasses.replace(self.metadata, input_histograms=self.monitor.histograms)
        if path is None:
            return None, Checkpoint(metadata, trainer.strategy.lightning_module_state_dict())
        best = Checkpoint(metadata, state_dict={})
        with distributed.propagate_usage_errors():
            if trainer.is_global_zero:
                best = read_checkpoint(path)
        state_dict = distributed.broadcast_state_dict(best.state_dict, trainer.strategy.root_device)
        return path, Checkpoint(best.metadata, state_dict)

    def save_checkpoint(self, trainer: Trainer, path: Path) -> None:
        if _is_within_epoch(trainer):  # the hooks of the epoch's end do both otherwise
            task: Any = trainer.lightning_module
            task.strategy.check_last_loss()
            check_finite_weights(task)
            self.monitor.update_histograms(trainer)
        super().save_checkpoint(trainer, path)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[METADATA_KEY] = dataclasses.replace(
            self.metadata,
            input_histograms=self.monitor.histograms,
            selection_score=self._get_score(trainer),
        ).to_dict()
        for key in ("hyper_parameters", "hparams_name"):  # the metadata contains them
            checkpoint.pop(key, None)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not (trainer.sanity_checking or trainer.is_last_batch):
            self.save_if_best(trainer, self._get_score(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        score = self._get_score(trainer)
        if score is None and not sum(trainer.num_val_batches):
            score = -float(trainer.current_epoch)  # without validation, the latest is the best
        self.save_if_best(trainer, score)
        self.save_last_if_epoch_complete(trainer)

    def _get_score(self, trainer: Trainer) -> float | None:
        """Return the score of the current weights, or None if they have not been validated."""
        task: Any = trainer.lightning_module
        metric = self.metadata.model.monitored_metric
        is_stale = task.selection_score is None and sum(trainer.num_val_batches) > 0
        if metric is None or is_stale:
            return task.selection_score
        if _is_within_epoch(trainer) and "val" not in metric.name:
            is_logged = metric.name in trainer.callback_metrics
            if not (is_logged and trainer.validating):  # it may be logged when the epoch ends
                return None
        return metric.compute_score(trainer.callback_metrics)


def _is_within_epoch(trainer: Trainer) -> bool:
    return lightning_internals.get_processed_epoch_count(trainer) == trainer.current_epoch
